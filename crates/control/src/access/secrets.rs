//! A project's secrets. A value is encrypted before it is stored, and decrypted only for the
//! gateway.

use sqlx::{Row as _, query};
use warren_gateway::{Entry, check_secret_value, is_secret_name};
use warren_model::limits::{SECRET_HOSTS, SECRETS_PER_PROJECT, check_metadata};
use warren_model::{Code, Error, EventType, Page, Paging, ProjectId, Result, Secret, SetSecret};
use warren_node_api::PlainSecret;

use super::Access;
use crate::Caller;
use crate::db::{Columns, Connection, Lock, Row, Sql, json, now};
use crate::tables::events::NewEvent;
use crate::vault::{Label, Vault};

fn parse(row: &Row) -> Result<Secret> {
    Ok(Secret {
        name: row.text("name")?,
        hosts: row.maybe_json("hosts")?,
        version: row.number("version")?,
        metadata: row.json("metadata")?,
        created_at: row.time("created_at")?,
        updated_at: row.time("updated_at")?,
    })
}

fn event<'a>(kind: EventType, caller: &'a Caller, secret: &Secret) -> NewEvent<'a> {
    let event = NewEvent::new(kind, &caller.project).with("name", &*secret.name);
    event.with("version", secret.version).with("hosts", secret.hosts.clone())
}

fn missing(name: &str) -> Error {
    Code::NotFound.because(format!("there is no secret {name:?}"))
}

fn entries(hosts: &[String]) -> Result<Vec<Entry>> {
    if !(1..=SECRET_HOSTS).contains(&hosts.len()) {
        return Err(Code::InvalidRequest.because(format!(
            "`hosts` must have 1 to {SECRET_HOSTS} entries; give `*` for any host"
        )));
    }
    let entry = |(index, host): (usize, &String)| {
        host.parse().map_err(|error| {
            Code::InvalidRequest.because(format!("hosts[{index}] ({host:?}): {error}"))
        })
    };
    hosts.iter().enumerate().map(entry).collect()
}

pub(crate) async fn open(
    db: &mut Connection,
    vault: &Vault,
    project: &ProjectId,
    name: &str,
) -> Result<Option<PlainSecret>> {
    let sql = "SELECT * FROM secrets WHERE project_id = $1 AND name = $2";
    let Some(row) = query(sql).bind(project).bind(name).fetch_optional(db).await.sql()? else {
        return Ok(None);
    };
    let hosts = row.maybe_text("hosts")?;
    let label = Label { project, name, hosts: hosts.as_deref() };
    let value = vault.open(label, row.try_get("sealed").sql()?).ok_or_else(|| {
        Code::Internal.because("it does not decrypt with secrets.key; set it again")
    })?;
    Ok(Some(PlainSecret { value, hosts: parse(&row)?.hosts }))
}

impl Access {
    /// Keeps the value, which is sealed again since the hosts are part of its label. Whoever can add
    /// a host can read the value there, so only an admin may.
    pub async fn set_secret_hosts(
        &self,
        caller: &Caller,
        name: &str,
        hosts: Vec<String>,
    ) -> Result<Secret> {
        let (project, wanted) = (&caller.project, entries(&hosts)?);
        let mut tx = self.db.write_with(&[Lock::Project(project)]).await?;
        let old =
            open(&mut tx, &self.db.vault, project, name).await?.ok_or_else(|| missing(name))?;
        if let Some(had) = old.hosts.as_deref().map(entries).transpose()?
            && let Some(at) =
                wanted.iter().position(|new| !had.iter().any(|it| new.covers_within(it)))
            && !caller.key.admin
        {
            return Err(Code::Forbidden.because(format!(
                "the secret may not go to {:?} now; to add a host, give its value again or use an admin key",
                hosts[at]
            )));
        }
        let hosts = json(&hosts)?;
        let sealed = self.db.vault.seal(Label { project, name, hosts: Some(&hosts) }, old.value)?;
        let sql = "UPDATE secrets SET sealed = $3, hosts = $4, updated_at = $5 WHERE project_id = $1 AND name = $2 RETURNING *";
        let updating = query(sql).bind(project).bind(name).bind(sealed).bind(&hosts).bind(now());
        let secret = parse(&updating.fetch_one(&mut *tx).await.sql()?)?;
        event(EventType::SecretUpdated, caller, &secret).record(&mut tx, &caller.actor()).await?;
        tx.commit().await.sql().map(|()| secret)
    }

    /// An existing secret keeps its hosts unless others are given, so a new value never widens
    /// them. `exists` is a precondition: the secret must already exist, or must not.
    pub async fn set_secret(
        &self,
        caller: &Caller,
        name: &str,
        set: SetSecret,
        exists: Option<bool>,
    ) -> Result<Secret> {
        if !is_secret_name(name) {
            return Err(Code::InvalidRequest
                .because("a secret's name is 1 to 128 letters, digits, `-`, `_` and `.`"));
        }
        check_secret_value(&set.value)
            .map_err(|why| Code::InvalidRequest.because(format!("`value` {why}")))?;
        set.hosts.as_deref().map(entries).transpose()?;
        set.metadata.as_ref().map_or(Ok(()), check_metadata)?;

        let (project, mut tx) =
            (&caller.project, self.db.write_with(&[Lock::Project(&caller.project)]).await?);
        let sql = "SELECT hosts FROM secrets WHERE project_id = $1 AND name = $2";
        let finding = sqlx::query_scalar(sql).bind(project).bind(name);
        let old_hosts: Option<Option<String>> = finding.fetch_optional(&mut *tx).await.sql()?;
        if exists.is_some_and(|exists| exists != old_hosts.is_some()) {
            return Err(Code::PreconditionFailed.because(match old_hosts {
                Some(_) => format!("there is a secret called {name:?} already"),
                None => format!("there is no secret {name:?} to replace; it may have been deleted"),
            }));
        }
        let kind =
            if old_hosts.is_some() { EventType::SecretUpdated } else { EventType::SecretCreated };
        let hosts = set.hosts.as_ref().map(json).transpose()?.or(old_hosts.flatten());
        let sealed =
            self.db.vault.seal(Label { project, name, hosts: hosts.as_deref() }, set.value)?;
        let counting =
            sqlx::query_scalar("SELECT COUNT(*) FROM secrets WHERE project_id = $1 AND name <> $2");
        let others: i64 = counting.bind(project).bind(name).fetch_one(&mut *tx).await.sql()?;
        if others >= SECRETS_PER_PROJECT as i64 {
            return Err(Code::QuotaExceeded.because(format!(
                "the project has {others} secrets, which is the limit; delete some"
            )));
        }
        let row = query(
            "INSERT INTO secrets (project_id, name, sealed, hosts, created_at, updated_at, metadata)
             VALUES ($1, $2, $3, $4, $5, $5, COALESCE($6, '{}')) ON CONFLICT (project_id, name)
             DO UPDATE SET sealed = excluded.sealed, hosts = excluded.hosts, updated_at = excluded.updated_at,
                 version = secrets.version + 1, metadata = COALESCE($6, secrets.metadata)
             RETURNING *",
        )
        .bind(project)
        .bind(name)
        .bind(sealed)
        .bind(hosts)
        .bind(now())
        .bind(set.metadata.as_ref().map(json).transpose()?)
        .fetch_one(&mut *tx)
        .await
        .sql()?;
        let secret = parse(&row)?;
        event(kind, caller, &secret).record(&mut tx, &caller.actor()).await?;
        tx.commit().await.sql().map(|()| secret)
    }

    pub async fn secret(&self, caller: &Caller, name: &str) -> Result<Secret> {
        let sql = "SELECT * FROM secrets WHERE project_id = $1 AND name = $2";
        let finding = query(sql).bind(&caller.project).bind(name);
        let row = finding.fetch_optional(&mut *self.db.read().await?).await.sql()?;
        parse(&row.ok_or_else(|| missing(name))?)
    }

    /// In order of name.
    pub async fn secrets(&self, caller: &Caller, paging: &Paging) -> Result<Page<Secret>> {
        let limit = paging.checked_limit()?;
        let rows = query(
            "SELECT * FROM secrets WHERE project_id = $1 AND name > $2
             ORDER BY name LIMIT $3",
        )
        .bind(&caller.project)
        .bind(paging.cursor.as_deref().unwrap_or_default())
        .bind(i64::from(limit) + 1)
        .fetch_all(&mut *self.db.read().await?)
        .await
        .sql()?;
        Ok(Page::cut(rows.iter().map(parse).collect::<Result<_>>()?, limit, |secret| {
            secret.name.clone()
        }))
    }

    pub async fn delete_secret(&self, caller: &Caller, name: &str) -> Result<()> {
        let mut tx = self.db.write_with(&[Lock::Project(&caller.project)]).await?;
        let sql = "DELETE FROM secrets WHERE project_id = $1 AND name = $2 RETURNING *";
        let deleted = query(sql).bind(&caller.project).bind(name).fetch_optional(&mut *tx).await;
        let secret = parse(&deleted.sql()?.ok_or_else(|| missing(name))?)?;
        event(EventType::SecretDeleted, caller, &secret).record(&mut tx, &caller.actor()).await?;
        tx.commit().await.sql()
    }
}
