//! Which ports of a sandbox are exposed, and the tokens that open them.

use std::collections::HashSet;

use sqlx::query;
use warren_model::limits::{PORTS_PER_SANDBOX, check_range};
use warren_model::{
    Code, E2B_PORTS, EVERY_PORT, Error, EventType, ExposePort, HostHeader, Page, Paging, Result,
    SandboxId, random_bytes,
};
use warren_node_api::{Tunnel, Waking};

use super::Sandboxes;
use crate::db::{Columns, Connection, Lock, Row, Sql, Statement};
use crate::tables::events::NewEvent;
use crate::vault::sha256;
use crate::{Grant, Principal, Selected};

/// Lets any port's token be recognised, and stripped from requests to a guest.
pub const PORT_TOKEN_PREFIX: &str = "warrenport_";

/// What a port's owner chooses.
#[derive(Clone)]
pub struct PortSettings {
    pub public: bool,
    pub host_header: HostHeader,
}

pub struct Exposed {
    pub sandbox: SandboxId,
    pub port: u16,
    pub settings: PortSettings,
    claim: String,
}

fn event(kind: EventType, selected: &Selected, port: u16) -> NewEvent<'_> {
    NewEvent::about(kind, &selected.row).with("port", (port != EVERY_PORT).then_some(port))
}

fn not_exposed(port: u16) -> Error {
    Code::NotFound.because(format!("port {port} of the sandbox is not exposed"))
}

/// The caller appends the sandbox's id.
const SELECT: &str =
    "SELECT sandbox_id, port, public, salt, COALESCE(host_header, 'keep') AS host_header
    FROM ports LEFT JOIN port_host_headers USING (sandbox_id, port) WHERE sandbox_id = ";

/// The port's own row, or else that of [`EVERY_PORT`].
async fn find(db: &mut Connection, sandbox: &SandboxId, port: u16) -> Result<Row> {
    let mut lookup = Statement::new(SELECT);
    lookup.push_bind(sandbox).push(" AND port IN (").push_bind(i64::from(port));
    let found = lookup.push(", 0) ORDER BY port DESC").build().fetch_optional(db).await.sql()?;
    found.ok_or_else(|| not_exposed(port))
}

impl Sandboxes {
    fn parse_port(&self, row: &Row) -> Result<Exposed> {
        let (sandbox, port) = (row.id("sandbox_id")?, row.number("port")?);
        let claim = format!("warren port 1\n{sandbox}\n{port}\n{}", row.text("salt")?);
        let settings =
            PortSettings { public: row.flag("public")?, host_header: row.word("host_header")? };
        Ok(Exposed { sandbox, port, settings, claim })
    }

    /// Each key gets a token of its own, which is revoked with the key.
    pub fn port_token(&self, exposed: &Exposed, grant: &Grant) -> String {
        format!(
            "{PORT_TOKEN_PREFIX}{}",
            hex::encode(self.access.derived_key(&grant.claim(&exposed.claim)))
        )
    }

    /// The key behind whichever of these tokens opens the port, if any does.
    pub async fn port_opened_by(
        &self,
        exposed: &Exposed,
        tokens: &[&str],
    ) -> Result<Option<Principal>> {
        // Hashes are compared, so that timing leaks nothing about a token.
        let offered = HashSet::<String>::from_iter(tokens.iter().map(sha256));
        let opens = |grant: &Grant| offered.contains(&sha256(self.port_token(exposed, grant)));
        Ok(self
            .access
            .grants(&exposed.sandbox)
            .await?
            .into_iter()
            .find(opens)
            .map(|grant| grant.principal))
    }

    /// A port that is exposed already keeps its token, and its `Host` unless another is given.
    pub async fn expose(&self, selected: &Selected, expose: ExposePort) -> Result<Exposed> {
        check_range("port", Some(expose.port.into()), 1..=u16::MAX.into())?;
        if E2B_PORTS.contains(&expose.port) {
            return Err(
                Code::InvalidRequest.because("that port is kept for E2B's SDKs; use another")
            );
        }
        let host_header = match (expose.host_header, self.exposed(selected.id(), expose.port).await)
        {
            (Some(chosen), _) => chosen,
            (None, Ok(before)) if before.port == expose.port => before.settings.host_header,
            (None, Err(error)) if error.code != Code::NotFound => return Err(error),
            (None, _) => HostHeader::default(),
        };
        let settings = PortSettings { public: expose.public.unwrap_or(false), host_header };
        self.put_port(selected, expose.port, settings).await
    }

    /// All ports share one token. A port that is exposed by its number keeps its own settings.
    pub async fn expose_every_port(
        &self,
        selected: &Selected,
        settings: PortSettings,
    ) -> Result<Exposed> {
        self.put_port(selected, EVERY_PORT, settings).await
    }

    async fn put_port(
        &self,
        selected: &Selected,
        port: u16,
        settings: PortSettings,
    ) -> Result<Exposed> {
        if settings.public {
            selected.caller.require_whole_project("make a port public")?;
        }
        let mut tx = self.db.write_with(&[Lock::Sandbox(selected.id())]).await?;
        let counting =
            sqlx::query_scalar("SELECT COUNT(*) FROM ports WHERE sandbox_id = $1 AND port <> $2");
        let others: i64 =
            counting.bind(selected.id()).bind(i64::from(port)).fetch_one(&mut *tx).await.sql()?;
        if others >= PORTS_PER_SANDBOX as i64 {
            return Err(Code::QuotaExceeded.because(format!(
                "the sandbox has {others} ports exposed, which is the limit; delete some"
            )));
        }
        let sql = "SELECT port FROM ports WHERE sandbox_id = $1 AND port = $2 AND public = $3";
        let finding = query(sql).bind(selected.id()).bind(i64::from(port));
        if finding.bind(i64::from(settings.public)).fetch_optional(&mut *tx).await.sql()?.is_none()
        {
            let event =
                event(EventType::PortExposed, selected, port).with("public", settings.public);
            event.record(&mut tx, &selected.caller.actor()).await?;
        }
        let adding = query(
            "INSERT INTO ports (sandbox_id, port, public, salt) VALUES ($1, $2, $3, $4)
             ON CONFLICT (sandbox_id, port) DO UPDATE SET public = excluded.public",
        )
        .bind(selected.id())
        .bind(i64::from(port))
        .bind(i64::from(settings.public))
        .bind(hex::encode(random_bytes::<16>()));
        adding.execute(&mut *tx).await.sql()?;
        let naming = query(
            "INSERT INTO port_host_headers (sandbox_id, port, host_header) VALUES ($1, $2, $3)
             ON CONFLICT (sandbox_id, port) DO UPDATE SET host_header = excluded.host_header",
        )
        .bind(selected.id())
        .bind(i64::from(port))
        .bind(settings.host_header.to_string());
        naming.execute(&mut *tx).await.sql()?;
        let row = find(&mut tx, selected.id(), port).await?;
        tx.commit().await.sql()?;
        self.parse_port(&row)
    }

    /// In order of number.
    pub async fn ports(&self, selected: &Selected, paging: &Paging) -> Result<Page<Exposed>> {
        let limit = paging.checked_limit()?;
        let after: i32 = paging.cursor.as_deref().map_or(Ok(-1), str::parse).map_err(|_| {
            Code::InvalidRequest
                .because("`cursor` is not one of this list's; pass a `next_cursor` unchanged")
        })?;
        let mut listing = Statement::new(SELECT);
        listing.push_bind(selected.id()).push(" AND port > ").push_bind(i64::from(after));
        let listing = listing.push(" ORDER BY port").build();
        let rows = listing.fetch_all(&mut *self.db.read().await?).await.sql()?;
        let ports = rows.iter().map(|row| self.parse_port(row)).collect::<Result<_>>()?;
        Ok(Page::cut(ports, limit, |exposed| exposed.port.to_string()))
    }

    pub async fn unexpose(&self, selected: &Selected, port: u16) -> Result<()> {
        let mut tx = self.db.write_with(&[Lock::Sandbox(selected.id())]).await?;
        let deleting = query("DELETE FROM ports WHERE sandbox_id = $1 AND port = $2")
            .bind(selected.id())
            .bind(i64::from(port));
        if deleting.execute(&mut *tx).await.sql()?.rows_affected() == 0 {
            return Err(not_exposed(port));
        }
        event(EventType::PortUnexposed, selected, port)
            .record(&mut tx, &selected.caller.actor())
            .await?;
        tx.commit().await.sql()
    }

    /// Does no authorisation. The error does not say whether the sandbox exists. The result may be
    /// [`EVERY_PORT`].
    pub async fn exposed(&self, sandbox: &SandboxId, port: u16) -> Result<Exposed> {
        self.parse_port(&find(&mut *self.db.read().await?, sandbox, port).await?)
    }

    /// The caller must have authorised the request. Wakes the sandbox if it has `auto_resume`.
    pub async fn connect(
        &self,
        exposed: &Exposed,
        port: u16,
        key_id: Option<&str>,
    ) -> Result<Tunnel> {
        self.guest_by_id(&exposed.sandbox, Waking::Allowed, key_id).await?.connect(port).await
    }
}
