//! Changes of policy, attaching and detaching, and limits.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use warren_gateway::{NameMap, Policy, Reason, Rules, limits};
use warren_protocol::{AGENT_PORT, GUEST_ADDRESS};

use crate::sites::{CLINGER, ECHO, GREETER, tls_client};
use crate::world::{Vm, assert_reset, isolated, read_through, within};

async fn assert_echoes(stream: &mut TcpStream) {
    stream.write_all(b"\0ping").await.unwrap();
    read_through(stream, "\0ping").await;
}

/// Each connection takes four descriptors here: the guest's, the gateway's two and the server's.
fn raise_file_limit() {
    let mut files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    files.current = files.maximum;
    rustix::process::setrlimit(rustix::process::Resource::Nofile, files).unwrap();
}

#[test]
fn a_tighter_policy_resets_the_connections_that_it_forbids_and_no_others() {
    isolated(async |world| {
        let (api, other) = ("api.example.com:7000", "other.example.com:7000");
        world.set_policy(json!({"allow": [api, other]})).await;
        let mut kept = world.vm.connect("api.example.com", ECHO).await;
        let mut lost = world.vm.connect("other.example.com", ECHO).await;
        assert_echoes(&mut lost).await;

        world.set_policy(json!({"allow": [api]})).await;
        assert_reset(&mut lost).await;
        assert_eq!(world.logged(Reason::Revoked).await.allow.unwrap(), other);
        assert_echoes(&mut kept).await;

        world.set_policy(json!({"allow": ["*"]})).await;
        assert_echoes(&mut kept).await;
        let mut unwatched = world.vm.connect("api.example.com", ECHO).await;
        assert_echoes(&mut unwatched).await;
        world.set_policy(json!({"allow": [api]})).await;
        assert_reset(&mut unwatched).await;
        assert_echoes(&mut kept).await;

        world.set_policy(json!({"allow": [api], "deny": ["203.0.113.0/24"]})).await;
        assert_reset(&mut kept).await;
    });
}

#[test]
fn removing_a_rule_ends_the_streams_that_it_authorised() {
    isolated(async |world| {
        let inject = json!([{"host": "api.example.com", "value": "${secret:token}"}]);
        world.set_policy(json!({"allow": ["api.example.com"], "inject": inject})).await;
        let socket = world.vm.connect("api.example.com", 443).await;
        let mut stream = tls_client(socket, "/run/gateway.pem", Vec::new(), None).await;
        stream.write_all(b"GET /events HTTP/1.1\r\n\r\n").await.unwrap();
        read_through(&mut stream, "first\n\n\r\n").await;
        world.set_policy(json!({"allow": ["api.example.com"]})).await;
        assert!(stream.read_u8().await.is_err());
    });
}

#[test]
fn dropping_the_attachment_takes_the_guest_offline() {
    isolated(async |mut world| {
        world.set_policy(json!({"allow": ["*"]})).await;
        let mut stream = world.vm.connect("api.example.com", ECHO).await;
        assert_echoes(&mut stream).await;
        world.attachment = None;
        assert_reset(&mut stream).await;
        assert_eq!(world.vm.resolve("api.example.com").await, None);
        world.attachment = Some(world.vm.attach(&world.network).await);
        assert_echoes(&mut world.vm.connect("api.example.com", ECHO).await).await;
    });
}

#[test]
fn the_server_reaches_the_agent_on_connections_from_before_and_after_attaching() {
    isolated(async |world| {
        let vm = Vm::new("second").await;
        let agent = within(&vm.guest_side, TcpSocket::new_v4).unwrap();
        agent.bind((GUEST_ADDRESS, AGENT_PORT).into()).unwrap();
        let agent = agent.listen(1).unwrap();
        let connect = async || {
            let socket = within(&vm.host_side, TcpSocket::new_v4).unwrap();
            let server = socket.connect((GUEST_ADDRESS, AGENT_PORT).into()).await.unwrap();
            (server, agent.accept().await.unwrap().0)
        };
        let before = connect().await;
        let _attachment = vm.attach(&world.network).await;
        for (mut server, mut agent) in [before, connect().await] {
            agent.write_all(b"event").await.unwrap();
            read_through(&mut server, "event").await;
            server.write_all(b"request").await.unwrap();
            read_through(&mut agent, "request").await;
        }
    });
}

#[test]
fn a_sandbox_at_its_connection_limit_stalls_no_other() {
    isolated(async |world| {
        raise_file_limit();
        world.set_policy(json!({"allow": ["*"]})).await;
        let address = world.vm.resolve("api.example.com").await.unwrap();
        let greeted = async || {
            let mut stream = world.vm.connect_to(address, GREETER).await?;
            stream.read_u8().await.map(|_| stream)
        };
        let mut open = Vec::new();
        for _ in 0..limits::CONNECTIONS {
            open.push(greeted().await.unwrap());
        }
        assert!(greeted().await.is_err());
        world.logged(Reason::ConnectionLimit).await;

        let vm = Vm::new("second").await;
        let network = world.gateway.network(world.owner.clone(), NameMap::default());
        let _attachment = vm.attach(&network).await;
        assert_eq!(vm.resolve("api.example.com").await, None, "it has a policy of its own");
        let policy = Policy { allow: vec!["api.example.com".into()], ..Policy::default() };
        network.enforce(Rules::new(policy).unwrap(), None);
        network.flush().await;
        assert_eq!(vm.run("curl -sS https://api.example.com").await, "hello HTTP/2.0");

        open.pop();
        while greeted().await.is_err() {}
    });
}

#[test]
fn connections_that_the_guest_has_closed_give_way_to_new_ones() {
    isolated(async |world| {
        raise_file_limit();
        world.set_policy(json!({"allow": ["*"]})).await;
        let address = world.vm.resolve("api.example.com").await.unwrap();
        for _ in 0..limits::CONNECTIONS + 10 {
            let mut stream = world.vm.connect_to(address, CLINGER).await.unwrap();
            stream.read_u8().await.unwrap();
        }
    });
}

#[test]
fn a_rate_limits_both_directions_together() {
    isolated(async |world| {
        world.set_policy(json!({"allow": ["*"]})).await;
        let mut stream = world.vm.connect("api.example.com", ECHO).await;
        assert_echoes(&mut stream).await;
        world.network.enforce((*world.network.policy()).clone(), Some(1 << 20));
        world.network.flush().await;
        let (began, mut piece) = (Instant::now(), vec![0; 16 << 10]);
        for _ in 0..48 {
            stream.write_all(&piece).await.unwrap();
            stream.read_exact(&mut piece).await.unwrap();
        }
        // Only a lower bound, so a slow host cannot fail the test.
        assert!(began.elapsed() > Duration::from_secs(1));
    });
}

#[test]
fn the_clusters_other_machines_are_refused_as_the_host_is() {
    isolated(async |world| {
        world.set_policy(json!({"allow": ["*"]})).await;
        // The test's namespace has no route to this address.
        let machine = Ipv4Addr::new(203, 0, 113, 7);
        assert!(!world.gateway.is_internal(machine.into()));
        world.gateway.set_cluster_addresses([machine.into()].into());
        if let Ok(mut stream) = world.vm.connect_to(machine, GREETER).await {
            assert!(stream.read_u8().await.is_err());
        }
        world.logged(Reason::InternalAddress).await;
    });
}
