//! A checked HTTPS request on a new connection, against the same request sent straight to the site.
//! As in `relay`, there is no VM and no server, and no namespace has a route to the host's network.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use rustls::client::Resumption;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};
use serde_json::json;

use crate::gateway::{self, SECRET};
use crate::host::find_program;
use crate::namespaces::{Link, Namespace, SILENCE_LIMIT};
use crate::report::{Row, Target, millis};

/// The one name that every host resolves without a name server.
const SITE: &str = "localhost";
const STAND_IN: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const REQUESTS_PER_SAMPLE: u32 = 50;

pub(super) async fn measure(samples: u32) -> Result<Vec<Row>> {
    if let Err(why) = find_program("ip") {
        return Ok(vec![Row::skipped("https", &why.to_string())]);
    }
    let (sender, receiver) = tokio::sync::oneshot::channel();
    thread::spawn(move || drop(sender.send(measure_apart(samples))));
    Ok(vec![receiver.await??])
}

/// Moves this thread, and so the gateway's threads, out of the host's network namespace for good.
fn measure_apart(samples: u32) -> Result<Row> {
    let outside = Namespace::new()?;
    outside.enter()?;
    outside.ip("link set lo up")?;
    let site_root = start_site()?;

    let (runtime, link) = (tokio::runtime::Runtime::new()?, Link::new()?);
    let policy = json!({"allow": [SITE], "inject": [{"host": SITE, "value": "${secret:token}"}]});
    let starting = gateway::network(policy, Ipv4Addr::LOCALHOST, vec![site_root.clone()]);
    let (network, authority) = runtime.block_on(starting)?;
    let names = serde_json::from_value(json!({"version": 1, "names": [[SITE, STAND_IN]]}))?;
    runtime.block_on(network.restore_names(names))?;
    let _attachment = runtime.block_on(network.attach(link.vm.0.as_fd()))?;

    let (direct, checked) =
        (client(site_root)?, client(CertificateDer::from_pem_slice(authority.as_bytes())?)?);
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..=samples {
        ours.push(link.guest.within(|| sample(&checked, STAND_IN, "placeholder"))?);
        theirs.push(sample(&direct, Ipv4Addr::LOCALHOST, SECRET)?);
    }
    Ok(Row::new("https", "ms", &ours[1..]).against(
        "direct",
        &theirs[1..],
        Target::ratio(None, None),
    ))
}

#[allow(deprecated, reason = "ring is the provider that the workspace builds")]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn client(root: CertificateDer<'static>) -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add(root)?;
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.resumption = Resumption::disabled();
    Ok(config.into())
}

/// The mean time of a request.
fn sample(config: &Arc<ClientConfig>, address: Ipv4Addr, token: &str) -> Result<f64> {
    let began = Instant::now();
    for _ in 0..REQUESTS_PER_SAMPLE {
        let socket = TcpStream::connect_timeout(&(address, 443).into(), SILENCE_LIMIT)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(SILENCE_LIMIT))?;
        let mut tls =
            StreamOwned::new(ClientConnection::new(config.clone(), SITE.try_into()?)?, socket);
        tls.write_all(
            format!("GET / HTTP/1.1\r\nHost: {SITE}\r\nAuthorization: {token}\r\n\r\n").as_bytes(),
        )?;
        let mut status = [0; 12];
        tls.read_exact(&mut status)?;
        ensure!(status == *b"HTTP/1.1 204", "the site did not get its token");
    }
    Ok(millis(began.elapsed()) / f64::from(REQUESTS_PER_SAMPLE))
}

/// Returns its certificate. It serves until the process ends.
fn start_site() -> Result<CertificateDer<'static>> {
    let made = rcgen::generate_simple_self_signed([SITE.to_owned()])?;
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth();
    let config = Arc::new(config.with_single_cert(vec![made.cert.der().clone()], key)?);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 443))?;
    let answer = move |socket: TcpStream| {
        socket.set_nodelay(true)?;
        let mut tls = StreamOwned::new(ServerConnection::new(config.clone())?, socket);
        let head = BufReader::new(&mut tls).lines().map_while(Result::ok);
        let tokens = head.take_while(|line| !line.is_empty()).filter(|line| line.ends_with(SECRET));
        let status = if tokens.count() == 1 { 204 } else { 401 };
        anyhow::Ok(tls.write_all(format!("HTTP/1.1 {status} \r\n\r\n").as_bytes())?)
    };
    // The client notices any failure.
    thread::spawn(move || listener.incoming().flatten().for_each(|socket| drop(answer(socket))));
    Ok(made.cert.into())
}
