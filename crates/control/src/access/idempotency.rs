//! Remembers the reply to each request that carried an idempotency key. The replies are opaque
//! here, and belong to the API key that asked.

use sqlx::{Row, query};
use warren_model::{Code, Result};

use super::Access;
use crate::Caller;
use crate::db::{Columns, Connection, Lock, Sql, now};
use crate::tables::replicas;
use crate::vault::sha256;

#[derive(Debug)]
pub enum Claim {
    /// Carry out the request, then call `remember_reply` or `release_claim`.
    First,
    Replay(Vec<u8>),
}

impl Access {
    /// Claims the idempotency key `name`. A repeat must pass the same `request` bytes.
    pub async fn claim(&self, caller: &Caller, name: &str, request: &[u8]) -> Result<Claim> {
        let (name, request) = (sha256(name), sha256(request));
        let mut tx = self.db.write_with(&[Lock::IdempotencyKey(&name)]).await?;
        let finding = query("SELECT * FROM idempotency WHERE key_id = $1 AND name_sha256 = $2")
            .bind(&caller.key.id)
            .bind(&name);
        let Some(earlier) = finding.fetch_optional(&mut *tx).await.sql()? else {
            let sql = "INSERT INTO idempotency (key_id, name_sha256, request_sha256, created_at, replica) VALUES ($1, $2, $3, $4, $5)";
            query(sql)
                .bind(&caller.key.id)
                .bind(&name)
                .bind(&request)
                .bind(now())
                .bind(&self.replica)
                .execute(&mut *tx)
                .await
                .sql()?;
            tx.commit().await.sql()?;
            return Ok(Claim::First);
        };
        if earlier.text("request_sha256")? != request {
            return Err(Code::IdempotencyKeyReused
                .because("this Idempotency-Key was sent with another request; use a new one"));
        }
        let reply: Option<Vec<u8>> = earlier.try_get("reply").sql()?;
        let is_alive =
            replicas::living(&mut tx, &self.replica).await?.contains(&earlier.text("replica")?);
        reply.map(Claim::Replay).ok_or_else(|| match is_alive {
            false => Code::IdempotencyKeyReused
                .because("the server stopped during the first request with this Idempotency-Key; check whether it took effect, then use a new key"),
            true => Code::IdempotencyKeyBusy.because("the first request with this Idempotency-Key has not been answered yet; try again"),
        })
    }

    pub async fn remember_reply(&self, caller: &Caller, name: &str, reply: &[u8]) -> Result<()> {
        let mut tx = self.db.write().await?;
        let sql = "UPDATE idempotency SET reply = $3 WHERE key_id = $1 AND name_sha256 = $2";
        query(sql)
            .bind(&caller.key.id)
            .bind(sha256(name))
            .bind(reply)
            .execute(&mut *tx)
            .await
            .sql()?;
        tx.commit().await.sql()
    }

    /// For a request that was refused before it did anything, and so may be tried again.
    pub async fn release_claim(&self, caller: &Caller, name: &str) -> Result<()> {
        let mut tx = self.db.write().await?;
        let sql = "DELETE FROM idempotency WHERE key_id = $1 AND name_sha256 = $2";
        query(sql).bind(&caller.key.id).bind(sha256(name)).execute(&mut *tx).await.sql()?;
        tx.commit().await.sql()
    }
}

pub(crate) async fn forget_before(db: &mut Connection, time: i64) -> Result<()> {
    query("DELETE FROM idempotency WHERE created_at < $1").bind(time).execute(db).await.sql()?;
    Ok(())
}
