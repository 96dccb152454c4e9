//! As much of nftables' netlink protocol as one table of fixed rules needs.
//!
//! Running `nft` takes longer than restoring a VM, and the libraries are copyleft or bind C. The
//! attributes' numbers are those of the kernel's `nf_tables.h`.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const TABLE: &str = "warren";
const HEADER_BYTES: usize = 16;
/// The one register that every expression here loads into, or reads from.
const REGISTER: i32 = libc::NFT_REG_1;

/// A property that a rule can match. Ports and flags are valid only after a `Protocol`.
#[derive(Clone, Copy)]
pub(crate) enum Match {
    Interface(&'static str),
    Source(Ipv4Addr),
    Destination(Ipv4Addr),
    Protocol(i32),
    DestinationPort(u16),
    /// SYN without ACK.
    Opening,
    /// Conntrack says that the packet's connection was rewritten by a `Redirect`.
    Redirected,
}

#[derive(Clone, Copy)]
pub(crate) enum Condition {
    Has(Match),
    Lacks(Match),
}

#[derive(Clone, Copy)]
pub(crate) enum Action {
    Accept,
    Drop,
    /// Rejects with ICMP "port unreachable".
    Reject,
    Reset,
    Redirect(u16),
}

/// Both chains hook IPv4 prerouting.
#[derive(Clone, Copy)]
pub(crate) enum Chain {
    /// The filter chain. It runs first, and drops any packet that no rule matches.
    Filter,
    Nat,
}

pub(crate) type Rule<'a> = (Chain, &'a [Condition], Action);

/// A netfilter netlink socket. Closing it may block while the kernel frees replaced rules.
pub(crate) struct Netfilter(OwnedFd);

impl Netfilter {
    /// Opens a socket in the calling thread's network namespace.
    pub(crate) fn open() -> io::Result<Self> {
        let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
        Ok(Self(rustix::net::socket_with(
            family,
            SocketType::RAW,
            flags,
            Some(netlink::NETFILTER),
        )?))
    }

    /// Replaces the table's rules in one atomic batch.
    pub(crate) fn replace_rules(&self, rules: &[Rule]) -> io::Result<()> {
        let table = text(1, TABLE);
        // Making the table first lets its deletion succeed in a fresh namespace.
        let mut changes = vec![
            (libc::NFT_MSG_NEWTABLE, libc::NLM_F_CREATE, table.clone()),
            (libc::NFT_MSG_DELTABLE, 0, table.clone()),
            (libc::NFT_MSG_NEWTABLE, libc::NLM_F_CREATE, table),
            (libc::NFT_MSG_NEWCHAIN, libc::NLM_F_CREATE, Chain::Filter.encode()),
            (libc::NFT_MSG_NEWCHAIN, libc::NLM_F_CREATE, Chain::Nat.encode()),
        ];
        let append = libc::NLM_F_CREATE | libc::NLM_F_APPEND;
        changes.extend(rules.iter().map(|rule| (libc::NFT_MSG_NEWRULE, append, encode(rule))));

        let mut batch = message(libc::NFNL_MSG_BATCH_BEGIN, 0, &[]);
        for (kind, flags, body) in &changes {
            let kind = libc::NFNL_SUBSYS_NFTABLES << 8 | kind;
            batch.extend(message(kind, flags | libc::NLM_F_ACK, body));
        }
        batch.extend(message(libc::NFNL_MSG_BATCH_END, 0, &[]));
        rustix::net::send(&self.0, &batch, SendFlags::empty())?;
        // The acknowledgements are already queued. An error for the whole batch comes first.
        changes.iter().try_for_each(|_| self.acknowledgement())
    }

    fn acknowledgement(&self) -> io::Result<()> {
        let mut reply = [0; HEADER_BYTES + 4];
        rustix::net::recv(&self.0, &mut reply, RecvFlags::DONTWAIT)?;
        let [.., a, b, c, d] = reply;
        match i32::from_ne_bytes([a, b, c, d]) {
            0 => Ok(()),
            code => Err(io::Error::from_raw_os_error(-code)),
        }
    }
}

impl Chain {
    fn name(self) -> &'static str {
        match self {
            Self::Filter => "screen",
            Self::Nat => "divert",
        }
    }

    fn encode(self) -> Vec<u8> {
        let (kind, priority, policy) = match self {
            Self::Filter => ("filter", libc::NF_IP_PRI_MANGLE, libc::NF_DROP),
            Self::Nat => ("nat", libc::NF_IP_PRI_NAT_DST, libc::NF_ACCEPT),
        };
        let hook = nested(4, &[number(1, libc::NF_INET_PRE_ROUTING), number(2, priority)]);
        [text(1, TABLE), text(3, self.name()), hook, number(5, policy), text(7, kind)].concat()
    }
}

fn encode((chain, conditions, action): &Rule) -> Vec<u8> {
    let tests = conditions.iter().map(|condition| condition.encode());
    let expressions: Vec<_> = tests.chain([action.encode()]).collect();
    [text(1, TABLE), text(2, chain.name()), nested(4, &expressions)].concat()
}

impl Condition {
    fn encode(self) -> Vec<u8> {
        const SYN: u8 = 0x02;
        const ACK: u8 = 0x10;
        const DESTINATION_NAT: [u8; 4] = 0x20_u32.to_ne_bytes();
        let (ip, transport) =
            (libc::NFT_PAYLOAD_NETWORK_HEADER, libc::NFT_PAYLOAD_TRANSPORT_HEADER);
        let load = |from, key| expression(from, &[number(1, REGISTER), number(2, key)]);

        let (relation, sought) = match self {
            Self::Has(sought) => (libc::NFT_CMP_EQ, sought),
            Self::Lacks(sought) => (libc::NFT_CMP_NEQ, sought),
        };
        let (loading, value): (_, Vec<u8>) = match sought {
            Match::Interface(name) => {
                (load("meta", libc::NFT_META_IIFNAME), format!("{name}\0").into())
            }
            Match::Source(address) => (payload(ip, 12, 4), address.octets().into()),
            Match::Destination(address) => (payload(ip, 16, 4), address.octets().into()),
            Match::Protocol(number) => (load("meta", libc::NFT_META_L4PROTO), vec![number as u8]),
            Match::DestinationPort(port) => (payload(transport, 2, 2), port.to_be_bytes().into()),
            Match::Opening => ([payload(transport, 13, 1), mask(&[SYN | ACK])].concat(), vec![SYN]),
            Match::Redirected => (
                [load("ct", libc::NFT_CT_STATUS), mask(&DESTINATION_NAT)].concat(),
                DESTINATION_NAT.into(),
            ),
        };
        let comparing = [number(1, REGISTER), number(2, relation), data(3, &value)];
        [loading, expression("cmp", &comparing)].concat()
    }
}

impl Action {
    fn encode(self) -> Vec<u8> {
        const PORT_UNREACHABLE: u8 = 3;
        let verdict = |code| {
            let verdict = nested(2, &[nested(2, &[number(1, code)])]);
            expression("immediate", &[number(1, libc::NFT_REG_VERDICT), verdict])
        };
        match self {
            Self::Accept => verdict(libc::NF_ACCEPT),
            Self::Drop => verdict(libc::NF_DROP),
            Self::Reject => expression(
                "reject",
                &[number(1, libc::NFT_REJECT_ICMP_UNREACH), attribute(2, &[PORT_UNREACHABLE])],
            ),
            Self::Reset => expression("reject", &[number(1, libc::NFT_REJECT_TCP_RST)]),
            Self::Redirect(port) => [
                expression("immediate", &[number(1, REGISTER), data(2, &port.to_be_bytes())]),
                expression("redir", &[number(1, REGISTER)]),
            ]
            .concat(),
        }
    }
}

fn payload(header: i32, offset: i32, bytes: i32) -> Vec<u8> {
    let place = [number(1, REGISTER), number(2, header), number(3, offset), number(4, bytes)];
    expression("payload", &place)
}

fn mask(bits: &[u8]) -> Vec<u8> {
    let (length, flipped) = (number(3, bits.len() as i32), data(5, &vec![0; bits.len()]));
    let masking = [number(1, REGISTER), number(2, REGISTER), length, data(4, bits), flipped];
    expression("bitwise", &masking)
}

fn expression(name: &str, arguments: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[text(1, name), nested(2, arguments)])
}

fn message(kind: i32, flags: i32, body: &[u8]) -> Vec<u8> {
    let subject = [libc::NFPROTO_IPV4 as u8, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8];
    let length = ((HEADER_BYTES + subject.len() + body.len()) as u32).to_ne_bytes();
    let [kind, flags] = [kind, flags | libc::NLM_F_REQUEST].map(|it| (it as u16).to_ne_bytes());
    [&length[..], &kind, &flags, &[0; 8], &subject, body].concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len();
    let mut bytes = [&(length as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(length.next_multiple_of(4), 0);
    bytes
}

fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, &attributes.concat())
}

fn data(kind: u16, value: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(1, value)])
}

fn number(kind: u16, value: i32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, format!("{value}\0").as_bytes())
}
