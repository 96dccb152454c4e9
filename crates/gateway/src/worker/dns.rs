//! The guest's resolver. It answers from the policy alone, and never sends a query anywhere.

use std::io;
use std::sync::Arc;

use hickory_proto::op::{Message, MessageType, Metadata, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UdpSocket;
use tokio::time::timeout;

use crate::limits;
use crate::name::{Name, NameError};
use crate::verdict::Kind;
use crate::verdict::{Reason, Verdict};
use crate::worker::names::Names;
use crate::worker::stream::Stream;

/// Room for the longest name, with EDNS options and padding.
const LONGEST_QUERY: usize = 1232;
const TTL_SECONDS: u32 = 60;

pub(crate) async fn serve_udp(names: Arc<Names>, socket: UdpSocket) {
    let mut buffer = [0; LONGEST_QUERY];
    loop {
        // An error concerns one datagram, and the guest will ask again.
        if let Ok((length, guest)) = socket.recv_from(&mut buffer).await
            && let Some(reply) = reply(&names, &buffer[..length]).await
        {
            let _ = socket.send_to(&reply, guest).await;
        }
    }
}

pub(crate) async fn serve_tcp(names: &Names, mut guest: Stream) -> io::Result<()> {
    while let Ok(Ok(query)) = timeout(limits::IDLE_TIME, read_query(&mut guest)).await
        && let Some(reply) = reply(names, &query).await
    {
        guest.write_all(&[&(reply.len() as u16).to_be_bytes(), &reply[..]].concat()).await?;
    }
    guest.shutdown().await
}

async fn read_query(guest: &mut Stream) -> io::Result<Vec<u8>> {
    let length = usize::from(guest.read_u16().await?);
    if length > LONGEST_QUERY {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut query = vec![0; length];
    guest.read_exact(&mut query).await?;
    Ok(query)
}

async fn reply(names: &Names, query: &[u8]) -> Option<Vec<u8>> {
    let query = Message::from_vec(query).ok()?;
    if query.metadata.message_type != MessageType::Query {
        return None;
    }
    let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
    reply.metadata = Metadata::response_from_request(&query.metadata);
    reply.metadata.recursion_available = true;
    let outcome = match (query.metadata.op_code, &query.queries[..]) {
        (OpCode::Query, [question]) => {
            reply.add_query(question.clone());
            answer(names, question).await
        }
        (OpCode::Query, _) => Err(ResponseCode::FormErr),
        _ => Err(ResponseCode::NotImp),
    };
    match outcome {
        Ok(record) => reply.answers.extend(record),
        Err(code) => reply.metadata.response_code = code,
    }
    reply.to_vec().ok()
}

/// An allowed name has one A record, and no record of any other type.
async fn answer(names: &Names, question: &Query) -> Result<Option<Record>, ResponseCode> {
    let sandbox = &names.sandbox;
    let name = name_of(question).map_err(|error| {
        let verdict = Verdict::new(Reason::InvalidName, error);
        sandbox.reporter.decision(Kind::Dns, question.name.to_ascii(), None, &verdict);
        ResponseCode::NXDomain
    })?;
    let log = |verdict: Verdict| sandbox.reporter.decision(Kind::Dns, &name, None, &verdict);
    let entry = sandbox.rules().decide_name(&name).cloned().map_err(|verdict| {
        // Suggest an `allow` entry only for address queries: none would help, say, apt's SRV query.
        let allow = verdict.allow.filter(|_| question.query_type.is_ip_addr());
        log(Verdict { allow, ..verdict });
        ResponseCode::NXDomain
    })?;
    if (question.query_type, question.query_class) != (RecordType::A, DNSClass::IN) {
        return Ok(None);
    }
    let address = names.address_of(&name).await.ok_or_else(|| {
        log(Verdict::new(Reason::InternalError, "the name's address could not be saved"));
        ResponseCode::ServFail
    })?;
    log(Verdict::new(Reason::Allowed, format!("answered with {address}")).by(entry));
    Ok(Some(Record::from_rdata(question.name.clone(), TTL_SECONDS, RData::A(address.into()))))
}

pub(crate) fn name_of(question: &Query) -> Result<Name, NameError> {
    // A label on the wire may hold any byte, even a dot.
    let text = |label| match str::from_utf8(label) {
        Ok(text) if text.is_ascii() && !text.contains('.') => Ok(text),
        _ => Err(NameError::Character),
    };
    question.name.iter().map(text).collect::<Result<Vec<_>, _>>()?.join(".").parse()
}
