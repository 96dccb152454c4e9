//! Classifies addresses as internal or on the public internet. Pure.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

const fn v4(a: u8, b: u8, c: u8, d: u8, prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

const fn v6(a: u16, b: u16, prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(a, b, 0, 0, 0, 0, 0, 0), prefix)
}

const INTERNAL_V4: [Ipv4Net; 11] = [
    v4(0, 0, 0, 0, 8),        // Linux takes 0.0.0.0 for loopback
    v4(10, 0, 0, 0, 8),       // private
    v4(100, 64, 0, 0, 10),    // carrier NAT
    v4(127, 0, 0, 0, 8),      // loopback
    v4(168, 63, 129, 16, 32), // Azure's host services, on a public number
    v4(169, 254, 0, 0, 16),   // link-local, and most clouds' metadata
    v4(172, 16, 0, 0, 12),    // private
    v4(192, 0, 0, 0, 24),     // protocol assignments
    v4(192, 168, 0, 0, 16),   // private
    v4(198, 18, 0, 0, 15),    // benchmarks: our stand-ins and taps
    v4(224, 0, 0, 0, 3),      // multicast, reserved and broadcast
];

/// The synthetic addresses that a guest's DNS lookups return.
pub(crate) const STAND_INS: Ipv4Net = v4(198, 18, 0, 0, 16);
pub(crate) const DNS_PORT: u16 = 53;

const GLOBAL_UNICAST: Ipv6Net = v6(0x2000, 0, 3);
const TEREDO: Ipv6Net = v6(0x2001, 0, 32);
const SIX_TO_FOUR: Ipv6Net = v6(0x2002, 0, 16);
const NAT64: Ipv6Net = v6(0x64, 0xff9b, 96);

/// The IPv4 address embedded in a NAT64, 6to4 or mapped IPv6 address, or else the address itself.
pub(crate) fn unwrapped(address: IpAddr) -> IpAddr {
    let embedded = |bits: u128| IpAddr::V4(Ipv4Addr::from_bits(bits as u32));
    match address {
        IpAddr::V6(v6) if NAT64.contains(&v6) => embedded(v6.to_bits()),
        IpAddr::V6(v6) if SIX_TO_FOUR.contains(&v6) => embedded(v6.to_bits() >> 80),
        other => other.to_canonical(),
    }
}

/// Whether `address` is internal, given the host's `own` addresses.
pub(crate) fn is_internal(address: IpAddr, own: &[IpAddr]) -> bool {
    let inner = unwrapped(address);
    let by_class = match inner {
        IpAddr::V4(v4) => INTERNAL_V4.iter().any(|range| range.contains(&v4)),
        IpAddr::V6(v6) => !GLOBAL_UNICAST.contains(&v6) || TEREDO.contains(&v6),
    };
    by_class || own.contains(&address) || own.contains(&inner)
}

/// Whether `range` contains `address`, or the IPv4 address embedded in it.
pub(crate) fn within(range: &IpNet, address: IpAddr) -> bool {
    range.contains(&address) || range.contains(&unwrapped(address))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_ipv6_forms(text: &str) -> Vec<IpAddr> {
        let address = text.parse().unwrap();
        let IpAddr::V4(v4) = address else { return vec![address] };
        let (high, low) = (v4.to_bits() >> 16, v4.to_bits() & 0xffff);
        [
            text,
            &format!("::ffff:{v4}"),
            &format!("64:ff9b::{v4}"),
            &format!("2002:{high:x}:{low:x}::1"),
        ]
        .map(|form| form.parse().unwrap())
        .into()
    }

    #[test]
    fn internal_classes_are_internal_in_every_form() {
        let texts = "0.0.0.0 10.1.2.3 100.64.0.0 100.127.255.255 127.0.0.1 169.254.169.254 \
            172.16.0.0 172.31.255.255 192.168.1.1 198.18.0.1 198.19.255.253 224.0.0.1 \
            255.255.255.255 :: ::1 ::10.0.0.1 fe80::1 fd00:ec2::254 ff02::1 2001::1 64:ff9b:1::1";
        for address in texts.split_whitespace().flat_map(with_ipv6_forms) {
            assert!(is_internal(address, &[]), "{address}");
        }
    }

    #[test]
    fn a_public_address_is_internal_only_if_it_is_the_hosts_own() {
        for text in ["100.63.255.255", "100.128.0.0", "172.32.0.0", "203.0.113.7", "2001:db8::1"] {
            for address in with_ipv6_forms(text) {
                assert!(!is_internal(address, &[]), "{address}");
                assert!(is_internal(address, &[text.parse().unwrap()]), "{address}");
            }
        }
    }
}
