//! Which ports of a sandbox are exposed, and the tokens that open them.

use sqlx::query;
use warren_model::limits::{PORTS_PER_SANDBOX, check_range};
use warren_model::{
    Code, E2B_PORTS, EVERY_PORT, Error, ExposePort, HostHeader, Page, Paging, Result, random_bytes,
};
use warren_node::{Tunnel, Waking};

use crate::db::{Columns, Row, Sql};
use crate::keys::sha256;
use crate::{Control, Selected};

/// Lets a token be recognised, and kept from a guest, whichever port it is for.
pub const PORT_TOKEN_PREFIX: &str = "warrenport_";

/// What a port's owner chooses.
#[derive(Clone)]
pub struct PortSettings {
    pub public: bool,
    pub host_header: HostHeader,
}

pub struct Exposed {
    pub sandbox: String,
    pub port: u16,
    pub settings: PortSettings,
    pub token: String,
}

impl Exposed {
    /// Compares hashes, so that the time it takes says nothing of the token.
    pub fn opens_with(&self, token: &str) -> bool {
        sha256(token) == sha256(&self.token)
    }
}

fn not_exposed(port: u16) -> Error {
    Code::NotFound.because(format!("port {port} of the sandbox is not exposed"))
}

impl Control {
    fn parse_port(&self, row: &Row) -> Result<Exposed> {
        let (sandbox, port) = (row.text("sandbox_id")?, row.number("port")?);
        let claim = format!("warren port 1\n{sandbox}\n{port}\n{}", row.text("salt")?);
        let token = format!("{PORT_TOKEN_PREFIX}{}", hex::encode(self.derived_key(&claim)));
        let settings =
            PortSettings { public: row.flag("public")?, host_header: row.word("host_header")? };
        Ok(Exposed { sandbox, port, settings, token })
    }

    /// A port that is exposed already keeps its token.
    pub async fn expose(&self, selected: &Selected, expose: ExposePort) -> Result<Exposed> {
        check_range("port", Some(expose.port.into()), 1..=u16::MAX.into())?;
        if E2B_PORTS.contains(&expose.port) {
            return Err(
                Code::InvalidRequest.because("that port is kept for E2B's SDKs; use another")
            );
        }
        let settings = PortSettings {
            public: expose.public.unwrap_or(false),
            host_header: expose.host_header.unwrap_or_default(),
        };
        self.put_port(selected, expose.port, settings).await
    }

    /// With one token for all. A port that is exposed by its number keeps its own settings.
    pub async fn expose_every_port(
        &self,
        selected: &Selected,
        settings: PortSettings,
    ) -> Result<Exposed> {
        self.put_port(selected, EVERY_PORT, settings).await
    }

    /// The ids of the sandboxes, in any project, that have every port exposed.
    pub async fn sandboxes_with_every_port(&self) -> Result<Vec<String>> {
        let sql = "SELECT sandbox_id FROM ports WHERE port = $1";
        let listing = sqlx::query_scalar(sql).bind(i64::from(EVERY_PORT));
        listing.fetch_all(&mut *self.books.db.read().await?).await.sql()
    }

    async fn put_port(
        &self,
        selected: &Selected,
        port: u16,
        settings: PortSettings,
    ) -> Result<Exposed> {
        let port = i64::from(port);
        if settings.public {
            selected.caller.require_whole_project("make a port public")?;
        }
        let mut tx = self.books.db.write_sandbox(selected.id()).await?;
        let counting =
            sqlx::query_scalar("SELECT COUNT(*) FROM ports WHERE sandbox_id = $1 AND port <> $2");
        let others: i64 =
            counting.bind(selected.id()).bind(port).fetch_one(&mut *tx).await.sql()?;
        if others >= PORTS_PER_SANDBOX as i64 {
            return Err(Code::QuotaExceeded.because(format!(
                "the sandbox has {others} ports exposed, which is the limit; delete some"
            )));
        }
        let row = query(
            "INSERT INTO ports (sandbox_id, port, public, host_header, salt) VALUES ($1, $2, $3, $4, $5)
             ON CONFLICT (sandbox_id, port)
             DO UPDATE SET public = excluded.public, host_header = excluded.host_header RETURNING *",
        )
        .bind(selected.id())
        .bind(port)
        .bind(i64::from(settings.public))
        .bind(settings.host_header.to_string())
        .bind(hex::encode(random_bytes::<16>()))
        .fetch_one(&mut *tx)
        .await
        .sql()?;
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
        let listing =
            query("SELECT * FROM ports WHERE sandbox_id = $1 AND port > $2 ORDER BY port")
                .bind(selected.id())
                .bind(i64::from(after));
        let rows = listing.fetch_all(&mut *self.books.db.read().await?).await.sql()?;
        let ports = rows.iter().map(|row| self.parse_port(row)).collect::<Result<_>>()?;
        Ok(Page::cut(ports, limit, |exposed| exposed.port.to_string()))
    }

    pub async fn unexpose(&self, selected: &Selected, port: u16) -> Result<()> {
        let mut tx = self.books.db.write().await?;
        let deleting = query("DELETE FROM ports WHERE sandbox_id = $1 AND port = $2")
            .bind(selected.id())
            .bind(i64::from(port));
        if deleting.execute(&mut *tx).await.sql()?.rows_affected() == 0 {
            return Err(not_exposed(port));
        }
        tx.commit().await.sql()
    }

    /// For anyone. The error does not say whether the sandbox exists. The result may be
    /// [`EVERY_PORT`].
    pub async fn exposed(&self, sandbox: &str, port: u16) -> Result<Exposed> {
        let lookup = query(
            "SELECT * FROM ports WHERE sandbox_id = $1 AND port IN ($2, 0) ORDER BY port DESC",
        )
        .bind(sandbox)
        .bind(i64::from(port));
        let row = lookup.fetch_optional(&mut *self.books.db.read().await?).await.sql()?;
        self.parse_port(&row.ok_or_else(|| not_exposed(port))?)
    }

    /// For a visitor whom the caller has let in. Wakes the sandbox if it has `auto_resume`.
    pub async fn connect(&self, exposed: &Exposed, port: u16) -> Result<Tunnel> {
        self.guest_by_id(&exposed.sandbox, Waking::Allowed).await?.connect(port).await
    }
}
