//! Revocation: a key's sandbox tokens and its open requests end when the key does.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sqlx::{query, query_scalar};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use warren_model::{Code, EVERY_PORT, IdKind, Key, ProjectId, Result, SandboxId, random_bytes};

use super::Access;
use super::open_requests::Watched;
use crate::Selected;
use crate::db::{Columns, Connection, Lock, Sql, Statement, now};
use crate::tables::sandboxes;

/// Bounded, because a token is checked against every grant of its sandbox.
const GRANTS_PER_SANDBOX: usize = 256;
const ASKED_AT_ONCE: usize = 500;
/// The delay before cancelling, so that the request which deleted a key or sandbox gets its reply.
const GRACE: Duration = Duration::from_secs(1);

/// How long a key with no open requests stays cached: the lifetime of an attach token.
const WATCHED_FOR: Duration = Duration::from_secs(600);
const DATABASE_TIMEOUT: Duration = Duration::from_secs(2);

/// The key and project on whose behalf a request is served.
#[derive(Clone, Debug)]
pub struct Principal {
    /// The key's id, or the sandbox's id for tokens that were issued before grants existed.
    id: String,
    /// For a session, the key that signed in.
    origin: Option<String>,
    pub project: ProjectId,
}

impl Principal {
    pub fn key_id(&self) -> Option<&str> {
        Some(self.origin.as_deref().unwrap_or(&self.id)).filter(|id| !IdKind::Sandbox.matches(id))
    }
}

impl From<&Key> for Principal {
    fn from(key: &Key) -> Self {
        Self { id: key.id.clone(), origin: None, project: key.project_id.clone() }
    }
}

/// One key's permission to hold tokens for one sandbox. Deleting it revokes those tokens.
#[derive(Clone)]
pub struct Grant {
    pub sandbox: SandboxId,
    pub principal: Principal,
    salt: String,
}

impl Grant {
    /// The input from which the token for `subject` is derived.
    pub fn claim(&self, subject: &str) -> String {
        format!("{subject}{}", self.salt)
    }
}

/// Selects grants whose keys have not expired. The caller appends one more condition.
fn select() -> Statement {
    let mut sql = Statement::new(
        "SELECT g.sandbox_id, COALESCE(g.key_id, g.sandbox_id) AS principal, s.project_id, g.salt, e.origin_id
         FROM grants g JOIN sandboxes s ON s.id = g.sandbox_id LEFT JOIN keys k ON k.id = g.key_id
         LEFT JOIN sessions e ON e.key_id = g.key_id
         WHERE (k.expires_at IS NULL OR k.expires_at > ",
    );
    sql.push_bind(now()).push(") AND ");
    sql
}

async fn fetch(db: &mut Connection, mut sql: Statement) -> Result<Vec<Grant>> {
    let rows = sql.build().fetch_all(db).await.sql()?;
    let grants = rows.iter().map(|row| {
        let (id, origin) = (row.text("principal")?, row.maybe_text("origin_id")?);
        let principal = Principal { id, origin, project: row.id("project_id")? };
        Ok(Grant { sandbox: row.id("sandbox_id")?, principal, salt: row.text("salt")? })
    });
    grants.collect()
}

async fn of_sandbox(db: &mut Connection, sandbox: &SandboxId) -> Result<Vec<Grant>> {
    let mut sql = select();
    sql.push("g.sandbox_id = ").push_bind(sandbox);
    fetch(db, sql).await
}

/// Before a key is deleted, revokes the keyless grants whose tokens it could have obtained. Its own
/// grants are deleted with its row.
pub(crate) async fn end_unattributed(db: &mut Connection, key: &str) -> Result<()> {
    let sql =
        "DELETE FROM grants WHERE key_id IS NULL AND EXISTS (SELECT 1 FROM keys k, sandboxes s
        WHERE k.id = $1 AND s.id = grants.sandbox_id AND s.project_id = k.project_id
        AND k.created_at <= grants.keys_until AND COALESCE(k.sandbox_id, s.id) = s.id)";
    query(sql).bind(key).execute(db).await.sql().map(drop)
}

impl Access {
    /// The caller's grant for the sandbox, created on first use.
    pub async fn grant(&self, selected: &Selected) -> Result<Grant> {
        let key = &selected.caller.key;
        let is_own = |grant: &Grant| grant.principal.id == key.id;
        let grants = self.grants(selected.id()).await?;
        if let Some(own) = grants.iter().find(|grant| is_own(grant)) {
            return Ok(own.clone());
        } else if grants.len() >= GRANTS_PER_SANDBOX {
            return Err(Code::QuotaExceeded.because(format!(
                "{GRANTS_PER_SANDBOX} keys have tokens for the sandbox, which is the limit; delete some"
            )));
        }
        let mut tx = self.db.write_with(&[Lock::Sandbox(selected.id())]).await?;
        let sql = "INSERT INTO grants (sandbox_id, key_id, salt) SELECT s.id, k.id, $3 FROM sandboxes s, keys k
            WHERE s.id = $1 AND k.id = $2 ON CONFLICT (sandbox_id, key_id) DO NOTHING";
        let salt = hex::encode(random_bytes::<16>());
        query(sql).bind(selected.id()).bind(&key.id).bind(salt).execute(&mut *tx).await.sql()?;
        let own = of_sandbox(&mut tx, selected.id()).await?.into_iter().find(is_own);
        tx.commit().await.sql()?;
        own.ok_or_else(|| Code::Interrupted.because("the sandbox or the key has just been deleted"))
    }

    /// Does no authorisation. Empty if the sandbox does not exist.
    pub async fn grants(&self, sandbox: &SandboxId) -> Result<Vec<Grant>> {
        of_sandbox(&mut *self.db.read().await?, sandbox).await
    }

    /// Does no authorisation: ids cannot be guessed, so the answer leaks nothing.
    pub async fn require_sandbox(&self, id: &SandboxId) -> Result<()> {
        sandboxes::get(&mut *self.db.read().await?, id).await.map(drop)
    }

    /// The grants, in all projects, of sandboxes that expose [`EVERY_PORT`].
    pub async fn grants_with_every_port(&self) -> Result<Vec<Grant>> {
        let mut sql = select();
        sql.push("g.sandbox_id IN (SELECT sandbox_id FROM ports WHERE port = ");
        sql.push_bind(i64::from(EVERY_PORT)).push(")");
        fetch(&mut *self.db.read().await?, sql).await
    }

    /// Cancels `request`, if it is still open, within seconds of the key's deletion or expiry.
    pub fn end_with(&self, principal: &Principal, request: &Arc<CancellationToken>) {
        let mut open = self.open_requests.0.lock();
        let watched = open.entry(principal.id.clone()).or_insert_with(|| Watched {
            project: principal.project.clone(),
            last_used: Instant::now(),
            requests: Vec::new(),
        });
        watched.last_used = Instant::now();
        // Usually the background job does this, but not while the database is down.
        if watched.requests.len() == watched.requests.capacity() {
            watched.requests.retain(|other| other.strong_count() > 0);
        }
        watched.requests.push(Arc::downgrade(request));
    }

    /// Checks the key that a token names by id and creation time. While the database is down, a key
    /// that this process recently saw valid is accepted.
    pub async fn key_in_force(&self, id: &str, created_ms: i64) -> Result<Option<Principal>> {
        let asking = async {
            let sql = "SELECT project_id FROM keys
                WHERE id = $1 AND created_at = $2 AND (expires_at IS NULL OR expires_at > $3)";
            let finding = query_scalar(sql).bind(id).bind(created_ms).bind(now());
            finding.fetch_optional(&mut *self.db.read().await?).await.sql()
        };
        let watched = self.open_requests.0.lock().get(id).map(|watched| watched.project.clone());
        let project = match watched {
            None => asking.await?,
            known => {
                timeout(DATABASE_TIMEOUT, asking).await.ok().and_then(Result::ok).unwrap_or(known)
            }
        };
        Ok(project.map(|project| Principal { id: id.into(), origin: None, project }))
    }

    /// Cancels the requests of revoked keys. It polls, since another replica may have deleted a
    /// key.
    pub(crate) async fn end_unauthorised_requests(&self) -> Result<()> {
        let principals: Vec<_> = {
            let mut open = self.open_requests.0.lock();
            open.retain(|_, Watched { requests, last_used, .. }| {
                requests.retain(|request| request.strong_count() > 0);
                !requests.is_empty() || last_used.elapsed() < WATCHED_FOR
            });
            open.keys().cloned().collect()
        };
        let mut ended = HashSet::<&String>::from_iter(&principals);
        for some in principals.chunks(ASKED_AT_ONCE) {
            let mut sql =
                Statement::new("SELECT id FROM keys WHERE (expires_at IS NULL OR expires_at > ");
            sql.push_bind(now()).push(") AND id IN ").push_list(some);
            sql.push(
                " UNION SELECT sandbox_id FROM grants WHERE key_id IS NULL AND sandbox_id IN ",
            );
            let living = sql.push_list(some).build().fetch_all(&mut *self.db.read().await?).await;
            for row in living.sql()? {
                ended.remove(&row.text("id")?);
            }
        }
        if !ended.is_empty() {
            tokio::time::sleep(GRACE).await;
        }
        let mut open = self.open_requests.0.lock();
        let requests =
            ended.into_iter().filter_map(|id| open.remove(id)).flat_map(|it| it.requests);
        requests.filter_map(|request| request.upgrade()).for_each(|request| request.cancel());
        Ok(())
    }
}
