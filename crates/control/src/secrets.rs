//! A project's secrets. A value is encrypted before it meets the database, and only the gateway
//! gets it back.

use sqlx::{Row as _, query};
use warren_gateway::{Entry, SecretValue, is_secret_name, is_secret_value};
use warren_model::limits::{SECRET_HOSTS, SECRETS_PER_PROJECT};
use warren_model::{Code, Page, Paging, Result, Secret, SetSecret};

use crate::db::{Columns, Connection, Row, Sql, json, now};
use crate::vault::{Label, Vault};
use crate::{Caller, Control};

fn parse(row: &Row) -> Result<Secret> {
    Ok(Secret {
        name: row.text("name")?,
        hosts: row.maybe_json("hosts")?,
        created_at: row.time("created_at")?,
        updated_at: row.time("updated_at")?,
    })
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
    project: &str,
    name: &str,
) -> Result<Option<warren_gateway::Secret>> {
    let sql = "SELECT * FROM secrets WHERE project_id = $1 AND name = $2";
    let Some(row) = query(sql).bind(project).bind(name).fetch_optional(db).await.sql()? else {
        return Ok(None);
    };
    let hosts = row.maybe_text("hosts")?;
    let label = Label { project, name, hosts: hosts.as_deref() };
    let value = vault.open(label, row.try_get("sealed").sql()?).ok_or_else(|| {
        Code::Internal.because("it does not decrypt with secrets.key; set it again")
    })?;
    let hosts = parse(&row)?.hosts.as_deref().map(entries).transpose()?;
    Ok(Some(warren_gateway::Secret { value: SecretValue::new(value), hosts }))
}

impl Control {
    /// One that exists keeps its hosts unless others are given, so a new value never widens them.
    pub async fn set_secret(&self, caller: &Caller, name: &str, set: SetSecret) -> Result<Secret> {
        caller.require_whole_project("set secrets")?;
        if !is_secret_name(name) {
            return Err(Code::InvalidRequest
                .because("a secret's name is 1 to 128 letters, digits, `-`, `_` and `.`"));
        }
        if !is_secret_value(&set.value) {
            return Err(Code::InvalidRequest.because(
                "`value` is blank, is over 16 KiB, or has a control character such as a newline",
            ));
        }
        set.hosts.as_deref().map(entries).transpose()?;

        let (project, mut tx) = (&caller.key.project_id, self.books.db.write().await?);
        let hosts = match &set.hosts {
            Some(hosts) => Some(json(hosts)?),
            None => {
                let sql = "SELECT hosts FROM secrets WHERE project_id = $1 AND name = $2";
                let finding = sqlx::query_scalar(sql).bind(project).bind(name);
                finding.fetch_optional(&mut *tx).await.sql()?.flatten()
            }
        };
        let sealed =
            self.books.vault.seal(Label { project, name, hosts: hosts.as_deref() }, set.value)?;
        let counting =
            sqlx::query_scalar("SELECT COUNT(*) FROM secrets WHERE project_id = $1 AND name <> $2");
        let others: i64 = counting.bind(project).bind(name).fetch_one(&mut *tx).await.sql()?;
        if others >= SECRETS_PER_PROJECT as i64 {
            return Err(Code::QuotaExceeded.because(format!(
                "the project has {others} secrets, which is the limit; delete some"
            )));
        }
        let row = query(
            "INSERT INTO secrets (project_id, name, sealed, hosts, created_at, updated_at)
             VALUES ($1, $2, $3, $4, $5, $5) ON CONFLICT (project_id, name)
             DO UPDATE SET sealed = excluded.sealed, hosts = excluded.hosts, updated_at = excluded.updated_at
             RETURNING *",
        )
        .bind(project)
        .bind(name)
        .bind(sealed)
        .bind(hosts)
        .bind(now())
        .fetch_one(&mut *tx)
        .await
        .sql()?;
        tx.commit().await.sql()?;
        parse(&row)
    }

    /// In order of name.
    pub async fn secrets(&self, caller: &Caller, paging: &Paging) -> Result<Page<Secret>> {
        caller.require_whole_project("list secrets")?;
        let limit = paging.checked_limit()?;
        let rows = query(
            "SELECT name, hosts, created_at, updated_at FROM secrets WHERE project_id = $1 AND name > $2
             ORDER BY name LIMIT $3",
        )
        .bind(&caller.key.project_id)
        .bind(paging.cursor.as_deref().unwrap_or_default())
        .bind(i64::from(limit) + 1)
        .fetch_all(&mut *self.books.db.read().await?)
        .await
        .sql()?;
        Ok(Page::cut(rows.iter().map(parse).collect::<Result<_>>()?, limit, |secret| {
            secret.name.clone()
        }))
    }

    pub async fn delete_secret(&self, caller: &Caller, name: &str) -> Result<()> {
        caller.require_whole_project("delete secrets")?;
        let mut tx = self.books.db.write().await?;
        let deleting = query("DELETE FROM secrets WHERE project_id = $1 AND name = $2")
            .bind(&caller.key.project_id)
            .bind(name);
        if deleting.execute(&mut *tx).await.sql()?.rows_affected() == 0 {
            return Err(Code::NotFound.because(format!("there is no secret {name:?}")));
        }
        tx.commit().await.sql()
    }
}
