//! API keys, and what their holders may do. Keys are long and random, so a plain hash protects
//! them.

use jiff::{SignedDuration, Timestamp};
use sqlx::query;
use warren_model::limits::{self, check_name, check_range};
use warren_model::{
    Actor, Code, CreateKey, CreatedKey, EventType, IdKind, Key, KeyRole, Page, Paging, Result,
    Trigger, random_bytes, word,
};

use super::{Access, grants, projects};
use crate::db::{Columns, Connection, Cursor, Lock, Row, Sql, lock, now};
use crate::tables::events::NewEvent;
use crate::tables::sandboxes;
use crate::vault::sha256;
use crate::{Caller, Permission};

const KEYS_PER_PROJECT: i64 = 10_000;
/// Beyond this many, a key's oldest session is deleted, so that no viewer can use up the project's.
const SESSIONS_PER_KEY: i64 = 100;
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
        role: row.word("role")?,
        sandbox_id: row.maybe_id("sandbox_id")?,
        created_by: row.maybe_text("created_by")?,
        created_at: row.time("created_at")?,
        expires_at: row.maybe_time("expires_at")?,
    })
}

/// Only admins see admin keys, and so their events.
fn event(kind: EventType, key: &Key) -> NewEvent<'_> {
    let event = NewEvent::new(kind, (!key.admin).then_some(&key.project_id));
    let event = event.with("id", &*key.id).with("name", key.name.as_deref());
    let role = if key.admin { "admin".into() } else { word(&key.role) };
    event.with("role", role).with("limited_to", key.sandbox_id.as_deref())
}

async fn insert(db: &mut Connection, key: &Key, secret: &str) -> Result<()> {
    let inserted = query(
        "INSERT INTO keys (id, project_id, sandbox_id, name, sha256, admin, created_at, expires_at, role, created_by)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) ON CONFLICT (id) DO NOTHING",
    )
    .bind(&key.id)
    .bind(&key.project_id)
    .bind(&key.sandbox_id)
    .bind(&key.name)
    .bind(sha256(secret))
    .bind(i64::from(key.admin))
    .bind(key.created_at.as_millisecond())
    .bind(key.expires_at.map(Timestamp::as_millisecond))
    .bind(word(&key.role))
    .bind(&key.created_by)
    .execute(&mut *db)
    .await
    .sql()?;
    if inserted.rows_affected() == 0 {
        return Ok(());
    }
    event(EventType::KeyCreated, key).record(db, &Actor::key(key.created_by.as_deref())).await
}

/// Makes `secret` the admin key of the default project, in place of any that it had.
pub(crate) async fn install_first(db: &mut Connection, secret: &str) -> Result<()> {
    let key = Key {
        id: FIRST_KEY_ID.into(),
        name: Some("admin.key".into()),
        project_id: projects::ensure_default(db).await?,
        admin: true,
        role: KeyRole::Owner,
        sandbox_id: None,
        created_by: None,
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
        remove(db, FIRST_KEY_ID, &Actor::default()).await?;
    }
    insert(db, &key, secret).await
}

/// Deletes a key, with its sessions and grants.
async fn remove(db: &mut Connection, id: &str, actor: &Actor) -> Result<()> {
    grants::end_unattributed(db, id).await?;
    let sql = "DELETE FROM keys WHERE id = $1 OR id IN (SELECT key_id FROM sessions WHERE origin_id = $1) RETURNING *";
    let deleted = query(sql).bind(id).fetch_all(&mut *db).await.sql()?;
    announce_deletion(db, &deleted, actor).await
}

async fn announce_deletion(db: &mut Connection, deleted: &[Row], actor: &Actor) -> Result<()> {
    for row in deleted {
        event(EventType::KeyDeleted, &parse(row)?).record(db, actor).await?;
    }
    Ok(())
}

pub(crate) async fn forget_expired_before(db: &mut Connection, time: i64) -> Result<()> {
    let deleting = query("DELETE FROM keys WHERE expires_at < $1 RETURNING *").bind(time);
    let deleted = deleting.fetch_all(&mut *db).await.sql()?;
    announce_deletion(db, &deleted, &Trigger::Expiry.into()).await
}

/// Makes `key` a session of the key that the caller acts as.
async fn tie_session(db: &mut Connection, key: &Key, caller: &Caller) -> Result<()> {
    let sql = "INSERT INTO sessions (key_id, origin_id) SELECT $1, $2 FROM keys WHERE id = $3";
    let tying = query(sql).bind(&key.id).bind(&caller.identity).bind(&caller.key.id);
    if tying.execute(&mut *db).await.sql()?.rows_affected() == 0 {
        return Err(Code::Unauthenticated.because("the key has just been deleted"));
    }
    let sql = "SELECT id FROM keys JOIN sessions ON key_id = id WHERE origin_id = $1
        ORDER BY created_at DESC LIMIT 1 OFFSET $2";
    let finding = sqlx::query_scalar(sql).bind(&caller.identity).bind(SESSIONS_PER_KEY);
    let oldest: Option<String> = finding.fetch_optional(&mut *db).await.sql()?;
    match oldest {
        Some(oldest) => remove(db, &oldest, &Trigger::Quota.into()).await,
        None => Ok(()),
    }
}

/// The new key's role, if the caller may make such a key.
fn role_for(create: &CreateKey, caller: &Caller) -> Result<KeyRole> {
    let (is_admin, is_session) = (create.admin == Some(true), create.session == Some(true));
    caller.require(match (is_admin, is_session) {
        (true, _) => Permission::Admin,
        (false, true) => Permission::SignIn,
        (false, false) => Permission::Manage,
    })?;
    let role = create.role.unwrap_or(caller.key.role);
    let fault = match role {
        _ if role > caller.key.role => {
            return Err(
                Code::Forbidden.because("a key can make none with a higher role than its own")
            );
        }
        _ if is_admin && create.sandbox.is_some() => "give `admin` or `sandbox`, not both",
        KeyRole::Member | KeyRole::Viewer if is_admin => "give `admin` or `role`, not both",
        KeyRole::Member if create.sandbox.is_some() && !is_session => {
            "a member uses only the sandboxes that it made; give `sandbox` with no `role`"
        }
        _ => return Ok(role),
    };
    Err(Code::InvalidRequest.because(fault))
}

impl Access {
    pub async fn authenticate(&self, secret: &str) -> Result<Caller> {
        let sql = "SELECT k.*, s.origin_id FROM keys k LEFT JOIN sessions s ON s.key_id = k.id WHERE sha256 = $1";
        let lookup = query(sql).bind(sha256(secret));
        let row = lookup.fetch_optional(&mut *self.db.read().await?).await.sql()?;
        let row = row.ok_or_else(|| {
            Code::Unauthenticated.because("the key is not known here; check it, or create another")
        })?;
        let key = parse(&row)?;
        match key.expires_at {
            Some(expiry) if expiry <= Timestamp::now() => Err(Code::Unauthenticated
                .because(format!("the key expired at {expiry}; create another"))),
            _ => Ok(Caller::new(key, row.maybe_text("origin_id")?)),
        }
    }

    pub async fn create_key(&self, caller: &Caller, create: CreateKey) -> Result<CreatedKey> {
        check_name(create.name.as_deref(), IdKind::Key)?;
        check_range("expires_in_s", create.expires_in_s, 1..=*limits::SECONDS.end())?;
        let role = role_for(&create, caller)?;

        let sessions = (create.session == Some(true)).then_some(Lock::Sessions);
        let mut tx = self.db.write_with(sessions.as_slice()).await?;
        let project_id =
            projects::find(&mut tx, caller, create.project.as_deref().unwrap_or(&caller.project))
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
            admin: create.admin == Some(true),
            role,
            sandbox_id,
            created_by: Some(caller.identity.clone()),
            created_at,
            expires_at,
        };
        let key = generate();
        insert(&mut tx, &info, &key).await?;
        if create.session == Some(true) {
            tie_session(&mut tx, &info, caller).await?;
        }
        tx.commit().await.sql()?;
        Ok(CreatedKey { info, key })
    }

    /// Newest first. An admin sees every project's, unless it names one. Others see no admin key.
    pub async fn keys(&self, caller: &Caller, paging: &Paging) -> Result<Page<Key>> {
        let cursor = Cursor::parse(paging)?;
        let rows = query(
            "SELECT * FROM keys WHERE ($1 = 1 OR admin = 0) AND ($6 = 1 OR project_id = $2) AND (created_at, id) < ($3, $4)
             ORDER BY created_at DESC, id DESC LIMIT $5",
        )
        .bind(i64::from(caller.key.admin))
        .bind(&caller.project)
        .bind(cursor.created_at)
        .bind(&cursor.id)
        .bind(cursor.rows())
        .bind(i64::from(caller.key.admin && !caller.has_named_project))
        .fetch_all(&mut *self.db.read().await?)
        .await
        .sql()?;
        Ok(Page::cut(rows.iter().map(parse).collect::<Result<_>>()?, cursor.limit, |key| {
            Cursor::after(key.created_at, &key.id)
        }))
    }

    /// A name that several keys have is refused. A session's does not count, since any key can make one.
    pub async fn delete_key(&self, caller: &Caller, reference: &str) -> Result<()> {
        let mut tx = self.db.write_with(&[Lock::Sessions]).await?;
        let sql = "SELECT id, origin_id FROM keys LEFT JOIN sessions ON key_id = id
            WHERE ($1 = 1 OR admin = 0) AND ((id = $3 AND $1 = 1) OR (project_id = $2 AND (id = $3 OR (name = $3 AND origin_id IS NULL))))
            ORDER BY id = $3 DESC LIMIT 2";
        let finding = query(sql).bind(i64::from(caller.key.admin)).bind(&caller.project);
        let rows = finding.bind(reference).fetch_all(&mut *tx).await.sql()?;
        let Some(found) = rows.first() else {
            return Err(Code::NotFound.because(format!("there is no key {reference:?}")));
        };
        let id = &found.text("id")?;
        if rows.len() > 1 && id != reference {
            return Err(Code::InvalidRequest.because(format!(
                "several keys are named {reference:?}; give the id of one, from `warren key ls`"
            )));
        }
        if id == FIRST_KEY_ID {
            return Err(Code::InUse.because("this is the key in admin.key; to replace it, delete that file and restart the server"));
        }
        if found.maybe_text("origin_id")?.as_ref() != Some(&caller.identity) {
            caller.require(Permission::Manage)?;
        }
        remove(&mut tx, id, &caller.actor()).await?;
        tx.commit().await.sql()
    }
}
