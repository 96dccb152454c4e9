//! A project's checkpoints, and all that refers to them, for `sandboxes::accounting`.

use std::collections::HashMap;

use sqlx::{query, query_as, query_scalar};
use warren_model::{Cause, ProjectId, Result, StorageItem, StorageKind};

use crate::db::{Columns, Connection, Row, Sql};

/// A thing that can be deleted, with its id. The build cache has none.
pub(crate) type Item<'a> = (StorageKind, &'a str);

pub(crate) struct Stored {
    pub id: String,
    pub parent: Option<String>,
    pub sandbox: Option<String>,
    pub bytes: i64,
    pub is_expendable: bool,
    name: Option<String>,
    /// `None` if users do not see it.
    cause: Option<Cause>,
}

impl Stored {
    fn parse(row: &Row) -> Result<Self> {
        Ok(Self {
            id: row.text("id")?,
            parent: row.maybe_text("parent_id")?,
            sandbox: row.maybe_text("sandbox_id")?,
            bytes: row.number("stored_bytes")?,
            is_expendable: row.flag("expendable")?,
            name: row.maybe_text("name")?,
            cause: (!row.flag("hidden")?).then_some(row.word("cause")?),
        })
    }

    pub(crate) fn is_explicit(&self) -> bool {
        self.cause == Some(Cause::Request)
    }

    pub(crate) fn is_automatic(&self) -> bool {
        self.cause.is_some_and(|cause| cause != Cause::Request)
    }
}

pub(crate) struct Holdings {
    pub checkpoints: Vec<Stored>,
    /// The index of each in `checkpoints`.
    positions: HashMap<String, usize>,
    /// The name and the origin of each live sandbox.
    sandboxes: HashMap<String, (Option<String>, String)>,
    /// A name of each template's version.
    templates: HashMap<String, String>,
    /// By checkpoint, with templates first.
    references: HashMap<String, Vec<(StorageKind, String)>>,
}

impl Holdings {
    pub(crate) async fn read(db: &mut Connection, project: &ProjectId) -> Result<Self> {
        let sql = "SELECT id, parent_id, sandbox_id, stored_bytes, expendable, name, hidden, cause
            FROM checkpoints WHERE project_id = $1";
        let rows = query(sql).bind(project).fetch_all(&mut *db).await.sql()?;
        let checkpoints: Vec<_> = rows.iter().map(Stored::parse).collect::<Result<_>>()?;
        let positions = checkpoints.iter().map(|row| row.id.clone()).zip(0..).collect();

        let sql = "SELECT id, name, origin_id FROM sandboxes WHERE project_id = $1";
        let rows = query_as(sql).bind(project).fetch_all(&mut *db).await.sql()?;
        let sandboxes = rows.into_iter().map(|(id, name, origin)| (id, (name, origin))).collect();
        let sql = "SELECT version_id, STRING_AGG(name, ', ' ORDER BY name) FROM template_names
            WHERE project_id = $1 GROUP BY version_id";
        let templates = query_as(sql).bind(project).fetch_all(&mut *db).await.sql()?;

        let sql = "WITH own AS (SELECT id, hidden, cause FROM checkpoints WHERE project_id = $1)
            SELECT c.id, 'template' AS kind, v.id AS holder FROM own c JOIN template_versions v ON v.checkpoint_id = c.id
            UNION SELECT c.id, 'template', b.version_id FROM own c JOIN boots b ON b.checkpoint_id = c.id
            UNION SELECT c.id, 'build_cache', '' FROM own c JOIN build_steps b ON b.checkpoint_id = c.id
            UNION SELECT c.id, 'sandbox', s.id FROM own c JOIN sandboxes s ON s.checkpoint_id = c.id
            UNION SELECT c.id, 'sandbox', s.id FROM own c JOIN sandboxes s ON s.origin_id = c.id
            UNION SELECT c.id, 'sandbox', h.sandbox_id FROM own c JOIN steps p ON p.before_id = c.id AND p.is_change = 1
                JOIN history h ON h.step_id = p.id AND h.kept = 1 WHERE c.hidden = 0 AND c.cause <> 'request'
            UNION SELECT c.id, 'sandbox', h.sandbox_id FROM own c JOIN steps p ON p.after_id = c.id AND p.is_change = 1
                JOIN history h ON h.step_id = p.id AND h.kept = 1 WHERE c.hidden = 0 AND c.cause <> 'request'
            ORDER BY kind DESC, holder";
        let mut references = HashMap::<_, Vec<_>>::new();
        for row in query(sql).bind(project).fetch_all(db).await.sql()? {
            references
                .entry(row.text("id")?)
                .or_default()
                .push((row.word("kind")?, row.text("holder")?));
        }
        Ok(Self {
            checkpoints,
            positions,
            sandboxes,
            templates: templates.into_iter().collect(),
            references,
        })
    }

    pub(crate) fn is_live(&self, sandbox: &str) -> bool {
        self.sandboxes.contains_key(sandbox)
    }

    /// Each live sandbox, after the checkpoint that it started from.
    pub(crate) fn origins(&self) -> impl Iterator<Item = (&str, Item<'_>)> {
        self.sandboxes.iter().map(|(id, (_, origin))| (&**origin, (StorageKind::Sandbox, &**id)))
    }

    pub(crate) fn references(&self) -> impl Iterator<Item = (&str, Item<'_>)> {
        self.references.iter().flat_map(|(checkpoint, holders)| {
            holders.iter().map(|(kind, id)| (&**checkpoint, (*kind, &**id)))
        })
    }

    /// The item whose bytes the checkpoint counts among.
    pub(crate) fn item_of<'a>(&'a self, row: &'a Stored) -> Item<'a> {
        let mut referrers = self.references.get(&row.id).into_iter().flatten();
        match row.sandbox.as_deref() {
            _ if row.is_explicit() => (StorageKind::Checkpoint, &row.id),
            Some(sandbox) if self.is_live(sandbox) => (StorageKind::Sandbox, sandbox),
            sandbox => referrers
                .find(|(kind, _)| *kind != StorageKind::Sandbox)
                .map_or((StorageKind::Inherited, sandbox.unwrap_or_default()), |(kind, id)| {
                    (*kind, id)
                }),
        }
    }

    /// With no sizes yet.
    pub(crate) fn describe(&self, (kind, id): Item<'_>) -> StorageItem {
        let checkpoint = self.positions.get(id).map(|position| &self.checkpoints[*position]);
        let name = match kind {
            StorageKind::Sandbox => self.sandboxes.get(id).and_then(|(name, _)| name.clone()),
            StorageKind::Template => self.templates.get(id).cloned(),
            _ => checkpoint.and_then(|row| row.name.clone()),
        };
        let sandbox =
            checkpoint.and_then(|row| row.sandbox.as_deref()).filter(|id| self.is_live(id));
        let (id, sandbox_id) = ((!id.is_empty()).then(|| id.into()), sandbox.map(Into::into));
        StorageItem { kind, id, name, sandbox_id, bytes: 0, frees_bytes: 0 }
    }
}

pub(crate) async fn built_in_bytes(db: &mut Connection) -> Result<u64> {
    let sql = "SELECT CAST(COALESCE(SUM(stored_bytes), 0) AS BIGINT) FROM checkpoints WHERE project_id IS NULL";
    query_scalar(sql).fetch_one(db).await.sql().map(i64::cast_unsigned)
}
