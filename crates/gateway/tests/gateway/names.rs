//! DNS, stand-in addresses, and what is not carried at all.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::atomic::Ordering;
use std::time::Duration;

use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::RecordType;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use warren_gateway::{Kind, Reason};
use warren_protocol::HOST_ADDRESS;

use crate::sites;
use crate::world::{assert_reset, isolated, within};

#[test]
fn without_a_policy_everything_is_refused_with_the_entry_that_it_needs() {
    isolated(async |world| {
        assert_eq!(world.vm.resolve("api.example.com").await, None);
        let lookup = world.logged(Reason::NotAllowed).await;
        assert_eq!((lookup.kind, lookup.allow.as_deref()), (Kind::Dns, Some("api.example.com")));

        for (url, entry) in [
            ("http://203.0.113.10", "203.0.113.10:80"),
            ("https://203.0.113.10", "203.0.113.10:443"),
        ] {
            assert_eq!(world.status(url).await, "403 not_allowed");
            assert!(world.curl(url).await.ends_with(&format!("--allow {entry}")));
        }
        assert_reset(&mut world.vm.connect_to(sites::ADDRESS, sites::GREETER).await.unwrap()).await;
        assert!(world.sites.take_seen().is_empty());

        world.set_policy(json!({"allow": ["203.0.113.10:80"]})).await;
        assert_eq!(world.status("http://203.0.113.10").await, "200");
    });
}

#[test]
fn a_service_lookup_is_refused_without_naming_an_entry() {
    isolated(async |world| {
        world.set_policy(json!({"allow": ["api.example.com"]})).await;
        let mut query = Message::query();
        let service = "_http._tcp.api.example.com.".parse().unwrap();
        query.add_query(Query::query(service, RecordType::SRV));
        let query = query.to_vec().unwrap();

        let mut resolver = world.vm.connect_to(sites::ADDRESS, 53).await.unwrap();
        resolver.write_u16(query.len() as u16).await.unwrap();
        resolver.write_all(&query).await.unwrap();
        let mut reply = vec![0; resolver.read_u16().await.unwrap().into()];
        resolver.read_exact(&mut reply).await.unwrap();

        let code = Message::from_vec(&reply).unwrap().metadata.response_code;
        assert_eq!(code, ResponseCode::NXDomain);
        let lookup = world.logged(Reason::NotAllowed).await;
        assert_eq!((lookup.host.as_str(), lookup.allow), ("_http._tcp.api.example.com", None));
    });
}

#[test]
fn a_name_opens_neither_its_address_nor_its_other_ports() {
    isolated(async |world| {
        world.set_policy(json!({"allow": ["*.example.com"], "deny": ["other.example.com"]})).await;
        assert_eq!(world.vm.resolve("other.example.com").await, None);
        assert_eq!(world.logged(Reason::Denied).await.rule.unwrap(), "other.example.com");
        assert_eq!(world.status("http://api.example.com:8080").await, "403 not_allowed");
        let forged = "--resolve api.example.com:443:203.0.113.10 https://api.example.com";
        assert_eq!(world.status(forged).await, "403 not_allowed");
        assert_eq!(world.status("http://198.18.0.1").await, "403 unknown_address");
        assert!(world.sites.take_seen().is_empty());

        let over_tcp = "RES_OPTIONS=use-vc curl -sS https://API.example.com./";
        assert_eq!(world.vm.run(over_tcp).await, "hello HTTP/2.0");
        world.set_policy(json!({"allow": ["*.example.com"], "deny": ["203.0.113.0/24"]})).await;
        assert_eq!(world.status("https://api.example.com").await, "403 denied");
    });
}

#[test]
fn udp_and_the_host_address_fail_at_once_under_any_policy() {
    isolated(async |world| {
        world.set_policy(json!({"allow": ["*"]})).await;
        let _service =
            within(&world.vm.host_side, || std::net::TcpListener::bind("0.0.0.0:80")).unwrap();
        let refused = world.vm.connect_to(HOST_ADDRESS, 80).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);

        // More than the kernel's default burst of ICMP errors.
        for address in [sites::ADDRESS, HOST_ADDRESS].repeat(8) {
            let socket = within(&world.vm.guest_side, || UdpSocket::bind("0.0.0.0:0")).unwrap();
            socket.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
            socket.connect((address, 443)).unwrap();
            socket.send(b"quic").unwrap();
            assert_eq!(socket.recv(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        }
    });
}

#[test]
fn a_cached_address_works_after_a_restart_and_a_rollback() {
    isolated(async |mut world| {
        let policy = json!({"allow": ["api.example.com"]});
        let cached =
            |address| format!("--resolve api.example.com:443:{address} https://api.example.com");
        world.set_policy(policy.clone()).await;
        let address = world.vm.resolve("api.example.com").await.unwrap();
        world.restart(None).await;
        world.set_policy(policy).await;
        assert_eq!(world.status(&cached(address)).await, "200");

        let elsewhere = Ipv4Addr::new(198, 18, 1, 1);
        let checkpoint = json!({"version": 1, "names": [["api.example.com", elsewhere]]});
        world.network.restore_names(serde_json::from_value(checkpoint).unwrap()).await.unwrap();
        assert_eq!(*world.owner.names.lock(), world.network.names());
        assert_eq!(world.status(&cached(elsewhere)).await, "200");
    });
}

#[test]
fn no_address_is_handed_out_until_it_is_saved() {
    isolated(async |world| {
        world.set_policy(json!({"allow": ["api.example.com"]})).await;
        world.owner.is_disk_full.store(true, Ordering::SeqCst);
        assert_eq!(world.vm.resolve("api.example.com").await, None);
        world.owner.is_disk_full.store(false, Ordering::SeqCst);
        assert!(world.vm.resolve("api.example.com").await.is_some());
        assert_eq!(*world.owner.names.lock(), world.network.names());
    });
}
