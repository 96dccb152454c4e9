//! A key-value store with expiry, for API state that spans requests and so replicas.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::query;
use warren_model::{ProjectId, Result};

use super::Access;
use crate::db::{Columns, Connection, Lock, Sql, json, now};

/// Beyond this many notes, those that would expire first are dropped.
const PER_PROJECT: i64 = 1000;

impl Access {
    /// Replaces any note with the same name.
    pub async fn put_note(
        &self,
        project: &ProjectId,
        name: &str,
        note: &(impl Serialize + Sync),
        life: Duration,
    ) -> Result<()> {
        let mut tx = self.db.write_with(&[Lock::Project(project)]).await?;
        let sql = "INSERT INTO notes (project_id, name, note, expires_at) VALUES ($1, $2, $3, $4)
            ON CONFLICT (project_id, name) DO UPDATE SET note = $3, expires_at = $4";
        let putting = query(sql).bind(project).bind(name).bind(json(note)?);
        putting.bind(now() + life.as_millis() as i64).execute(&mut *tx).await.sql()?;
        let sql = "DELETE FROM notes WHERE project_id = $1 AND name <> $2 AND name NOT IN
            (SELECT name FROM notes WHERE project_id = $1 ORDER BY expires_at DESC LIMIT $3)";
        query(sql).bind(project).bind(name).bind(PER_PROJECT).execute(&mut *tx).await.sql()?;
        tx.commit().await.sql()
    }

    pub async fn note<T: DeserializeOwned>(
        &self,
        project: &ProjectId,
        name: &str,
    ) -> Result<Option<T>> {
        let sql = "SELECT note FROM notes WHERE project_id = $1 AND name = $2 AND expires_at > $3";
        let finding = query(sql).bind(project).bind(name).bind(now());
        let row = finding.fetch_optional(&mut *self.db.read().await?).await.sql()?;
        row.map(|row| row.json("note")).transpose()
    }
}

pub(crate) async fn forget_expired(db: &mut Connection) -> Result<()> {
    query("DELETE FROM notes WHERE expires_at < $1").bind(now()).execute(db).await.sql().map(drop)
}
