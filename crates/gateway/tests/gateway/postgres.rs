//! The login, against a real server.

use serde_json::json;

use crate::sites;
use crate::world::{TOKEN, isolated, shell, skip};

#[test]
fn a_guest_without_a_password_is_logged_in_with_scram() {
    isolated(async |world| {
        let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten();
        let Some(bin) = versions
            .map(|it| it.unwrap().path().join("bin"))
            .find(|it| it.join("postgres").exists())
        else {
            return skip("the PostgreSQL server is not installed in /usr/lib/postgresql");
        };
        let (bin, address) = (bin.display(), sites::ADDRESS);
        let control = format!("cd /run/db; runuser -u postgres -- {bin}/pg_ctl -D data -l log");
        shell(&format!(
            "mkdir /run/db; cd /run/db; echo {TOKEN} >password; install -m 600 /run/site.pem .
            chown -R postgres .
            runuser -u postgres -- {bin}/initdb -N --no-locale -U app -A scram-sha-256 --pwfile password data
            echo host all all all scram-sha-256 >data/pg_hba.conf
            printf '%s\\n' \"listen_addresses='{address}'\" \"unix_socket_directories=''\" ssl=on fsync=off \
                \"ssl_cert_file='/run/db/site.pem'\" \"ssl_key_file='/run/db/site.pem'\" >>data/postgresql.conf
            {control} start"
        ))
        .await;
        let query = "select current_user, current_database(), ssl from pg_stat_ssl where pid = pg_backend_pid()";
        let psql = async |options: &str| {
            world.vm.run(&format!("{bin}/psql -wXAt '{options}' -c '{query}'")).await
        };
        let allow = ["db.example.com:5432", "wrong.example.net:5432"];

        world.set_policy(json!({"allow": allow})).await;
        let relayed = psql("host=db.example.com user=app sslmode=disable").await;
        assert!(relayed.contains("no password supplied"), "{relayed}");

        let login = json!({"user": "app", "secret": "token", "database": "postgres"});
        let inject = allow.map(|host| json!({"host": host, "postgres": login}));
        world.set_policy(json!({"allow": allow, "inject": inject})).await;
        for options in ["sslmode=disable", "sslmode=verify-full user=other dbname=postgres"] {
            assert_eq!(psql(&format!("host=db.example.com {options}")).await, "app|postgres|t");
        }
        assert!(
            psql("host=db.example.com dbname=template1")
                .await
                .contains("no login for this database")
        );
        assert!(psql("host=wrong.example.net").await.contains("upstream_tls"));

        shell(&format!("{control} -o '-c ssl=off' restart")).await;
        assert_eq!(psql("host=db.example.com").await, "app|postgres|f");
        world.set_secret("token", "not-the-password", None);
        assert!(psql("host=db.example.com").await.contains("password authentication failed"));
    });
}
