//! API keys, and what their holders may do. Keys are long and random, so a plain hash protects
//! them.

use jiff::{SignedDuration, Timestamp};
use sqlx::query;
use warren_model::limits::{self, check_name, check_range};
use warren_model::{Code, CreateKey, CreatedKey, IdKind, Key, Page, Paging, Result, random_bytes};

use super::{Access, grants, projects};
use crate::Caller;
use crate::db::{Columns, Connection, Cursor, Lock, Row, Sql, lock, now};
use crate::tables::sandboxes;
use crate::vault::sha256;

const KEYS_PER_PROJECT: i64 = 10_000;
/// The id of the key in `admin.key`.
const FIRST_KEY_ID: &str = "admin";

/// E2B's older SDKs insist on this shape.
pub(crate) fn generate() -> String {
    format!("e2b_{}", hex::encode(random_bytes::<20>()))
}

/// Whether the text contains anything shaped like an API key.
pub fn holds_key(text: &str) -> bool {
    let digits = |rest: &str| rest.bytes().take_while(u8::is_ascii_hexdigit).count();
    text.split("e2b_").skip(1).any(|rest| digits(rest) >= 40)
}

fn parse(row: &Row) -> Result<Key> {
    Ok(Key {
        id: row.text("id")?,
        name: row.maybe_text("name")?,
        project_id: row.id("project_id")?,
        admin: row.flag("admin")?,
        sandbox_id: row.maybe_id("sandbox_id")?,
        created_at: row.time("created_at")?,
        expires_at: row.maybe_time("expires_at")?,
    })
}

async fn insert(db: &mut Connection, key: &Key, secret: &str) -> Result<()> {
    query(
        "INSERT INTO keys (id, project_id, sandbox_id, name, sha256, admin, created_at, expires_at)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT (id) DO NOTHING",
    )
    .bind(&key.id)
    .bind(&key.project_id)
    .bind(&key.sandbox_id)
    .bind(&key.name)
    .bind(sha256(secret))
    .bind(i64::from(key.admin))
    .bind(key.created_at.as_millisecond())
    .bind(key.expires_at.map(Timestamp::as_millisecond))
    .execute(db)
    .await
    .sql()?;
    Ok(())
}

/// Makes `secret` the admin key of the default project, in place of any that it had.
pub(crate) async fn install_first(db: &mut Connection, secret: &str) -> Result<()> {
    let key = Key {
        id: FIRST_KEY_ID.into(),
        name: Some("admin.key".into()),
        project_id: projects::ensure_default(db).await?,
        admin: true,
        sandbox_id: None,
        created_at: Timestamp::now(),
        expires_at: None,
    };
    let sql = "SELECT id FROM keys WHERE id = $1 AND sha256 <> $2";
    if query(sql)
        .bind(FIRST_KEY_ID)
        .bind(sha256(secret))
        .fetch_optional(&mut *db)
        .await
        .sql()?
        .is_some()
    {
        remove(db, FIRST_KEY_ID).await?;
    }
    insert(db, &key, secret).await
}

/// Deletes a key, with its sessions and grants.
async fn remove(db: &mut Connection, id: &str) -> Result<()> {
    grants::end_unattributed(db, id).await?;
    let sql = "DELETE FROM keys WHERE id = $1 OR id IN (SELECT key_id FROM sessions WHERE origin_id = $1)";
    query(sql).bind(id).execute(db).await.sql().map(drop)
}

pub(crate) async fn forget_expired_before(db: &mut Connection, time: i64) -> Result<()> {
    query("DELETE FROM keys WHERE expires_at < $1").bind(time).execute(db).await.sql()?;
    Ok(())
}

impl Access {
    pub async fn authenticate(&self, secret: &str) -> Result<Caller> {
        let lookup = query("SELECT * FROM keys WHERE sha256 = $1").bind(sha256(secret));
        let row = lookup.fetch_optional(&mut *self.db.read().await?).await.sql()?;
        let key = parse(&row.ok_or_else(|| {
            Code::Unauthenticated.because("the key is not known here; check it, or create another")
        })?)?;
        match key.expires_at {
            Some(expiry) if expiry <= Timestamp::now() => Err(Code::Unauthenticated
                .because(format!("the key expired at {expiry}; create another"))),
            _ => Ok(Caller { key }),
        }
    }

    pub async fn create_key(&self, caller: &Caller, create: CreateKey) -> Result<CreatedKey> {
        caller.require_whole_project("create keys")?;
        check_name(create.name.as_deref(), IdKind::Key)?;
        check_range("expires_in_s", create.expires_in_s, 1..=*limits::SECONDS.end())?;
        let admin = create.admin.unwrap_or(false);
        if admin {
            caller.require_admin()?;
            if create.sandbox.is_some() {
                return Err(Code::InvalidRequest.because("give `admin` or `sandbox`, not both"));
            }
        }

        let sessions = (create.session == Some(true)).then_some(Lock::Sessions);
        let mut tx = self.db.write_with(sessions.as_slice()).await?;
        let project_id = projects::find(
            &mut tx,
            caller,
            create.project.as_deref().unwrap_or(&caller.key.project_id),
        )
        .await?
        .id;
        let sandbox_id = match &create.sandbox {
            Some(reference) => Some(sandboxes::find(&mut tx, &project_id, reference).await?.id),
            None => None,
        };
        lock(&mut tx, Lock::Project(&project_id)).await?;
        let counting =
            sqlx::query_scalar("SELECT COUNT(*) FROM keys WHERE project_id = $1").bind(&project_id);
        let count: i64 = counting.fetch_one(&mut *tx).await.sql()?;
        if count >= KEYS_PER_PROJECT {
            return Err(Code::QuotaExceeded.because(format!(
                "the project has {count} keys, which is the limit; delete some"
            )));
        }

        let created_at = Timestamp::from_millisecond(now()).unwrap_or_default();
        let asked = create.expires_in_s.and_then(|seconds| {
            created_at.checked_add(SignedDuration::from_secs(seconds.into())).ok()
        });
        let expires_at = asked.into_iter().chain(caller.key.expires_at).min();
        let info = Key {
            id: IdKind::Key.generate(),
            name: create.name,
            project_id,
            admin,
            sandbox_id,
            created_at,
            expires_at,
        };
        let key = generate();
        insert(&mut tx, &info, &key).await?;
        if create.session == Some(true) {
            let sql = "INSERT INTO sessions (key_id, origin_id) SELECT $1, COALESCE(origin_id, id)
                FROM keys LEFT JOIN sessions ON key_id = id WHERE id = $2";
            let tying = query(sql).bind(&info.id).bind(&caller.key.id).execute(&mut *tx);
            if tying.await.sql()?.rows_affected() == 0 {
                return Err(Code::Unauthenticated.because("the key has just been deleted"));
            }
        }
        tx.commit().await.sql()?;
        Ok(CreatedKey { info, key })
    }

    /// Newest first. An admin sees every project's; others see no admin key.
    pub async fn keys(&self, caller: &Caller, paging: &Paging) -> Result<Page<Key>> {
        caller.require_whole_project("list keys")?;
        let cursor = Cursor::parse(paging)?;
        let rows = query(
            "SELECT * FROM keys WHERE ($1 = 1 OR (project_id = $2 AND admin = 0)) AND (created_at, id) < ($3, $4)
             ORDER BY created_at DESC, id DESC LIMIT $5",
        )
        .bind(i64::from(caller.key.admin))
        .bind(&caller.key.project_id)
        .bind(cursor.created_at)
        .bind(&cursor.id)
        .bind(cursor.rows())
        .fetch_all(&mut *self.db.read().await?)
        .await
        .sql()?;
        Ok(Page::cut(rows.iter().map(parse).collect::<Result<_>>()?, cursor.limit, |key| {
            Cursor::after(key.created_at, &key.id)
        }))
    }

    pub async fn delete_key(&self, caller: &Caller, id: &str) -> Result<()> {
        caller.require_whole_project("delete keys")?;
        if id == FIRST_KEY_ID && caller.key.admin {
            return Err(Code::InUse.because("this is the key in admin.key; to replace it, delete that file and restart the server"));
        }
        let mut tx = self.db.write_with(&[Lock::Sessions]).await?;
        let sql =
            "SELECT id FROM keys WHERE id = $3 AND ($1 = 1 OR (project_id = $2 AND admin = 0))";
        let finding =
            query(sql).bind(i64::from(caller.key.admin)).bind(&caller.key.project_id).bind(id);
        if finding.fetch_optional(&mut *tx).await.sql()?.is_none() {
            return Err(Code::NotFound.because(format!("there is no key with the id {id:?}")));
        }
        remove(&mut tx, id).await?;
        tx.commit().await.sql()
    }
}
