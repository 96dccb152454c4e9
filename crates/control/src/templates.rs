//! Templates: a named disk, and a booted checkpoint of it for each size, made on first use.

use sqlx::{query, query_scalar};
use warren_model::{Cause, Code, Page, Paging, Result, Size, Template};
use warren_node::Defaults;

use crate::db::{Columns, Connection, Row, Sql, json, now};
use crate::tables::checkpoints::{self, Source};
use crate::{Control, Progress};

pub(crate) const BASE: &str = "base";
/// Beyond this many sizes of one template, the one that was booted first is dropped.
const BOOTS_KEPT: i64 = 32;

async fn row(db: &mut Connection, name: &str) -> Result<Row> {
    let sql = "SELECT c.* FROM templates t JOIN checkpoints c ON c.id = t.checkpoint_id WHERE t.name = $1";
    let row = query(sql).bind(name).fetch_optional(db).await.sql()?;
    row.ok_or_else(|| {
        Code::TemplateNotFound
            .because(format!("there is no template {name:?}; `{BASE}` is the default"))
    })
}

pub(crate) async fn find(db: &mut Connection, name: &str) -> Result<Source> {
    Source::parse(&row(db, name).await?)
}

fn describe(row: &Row) -> Result<Template> {
    Ok(Template {
        name: row.text("template")?,
        user: row.json::<Defaults>("defaults")?.user,
        stored_bytes: row.number("stored_bytes")?,
        created_at: row.time("created_at")?,
    })
}

impl Control {
    /// In order of name.
    pub async fn templates(&self, paging: &Paging) -> Result<Page<Template>> {
        let limit = paging.checked_limit()?;
        let sql = "SELECT c.* FROM templates t JOIN checkpoints c ON c.id = t.checkpoint_id
            WHERE t.name > $1 ORDER BY t.name LIMIT $2";
        let after = paging.cursor.as_deref().unwrap_or_default();
        let rows = query(sql)
            .bind(after)
            .bind(i64::from(limit) + 1)
            .fetch_all(&mut *self.books.db.read().await?)
            .await
            .sql()?;
        Ok(Page::cut(rows.iter().map(describe).collect::<Result<_>>()?, limit, |template| {
            template.name.clone()
        }))
    }

    pub async fn template(&self, name: &str) -> Result<Template> {
        describe(&row(&mut *self.books.db.read().await?, name).await?)
    }

    /// Boots the base template at the default size, so that the first create is quick too.
    pub async fn boot_base(&self) -> Result<()> {
        let base = find(&mut *self.books.db.read().await?, BASE).await?;
        self.boot(&base, Size::default()).await.map(drop)
    }

    pub(crate) async fn booted(
        &self,
        db: &mut Connection,
        template: &Source,
        size: Size,
    ) -> Result<Option<String>> {
        let sql =
            "SELECT checkpoint_id FROM boots WHERE disk_id = $1 AND size = $2 AND fingerprint = $3";
        query_scalar(sql)
            .bind(&template.id)
            .bind(json(&size)?)
            .bind(self.host.fingerprint())
            .fetch_optional(db)
            .await
            .sql()
    }

    /// The template's booted checkpoint for `size`.
    pub(crate) async fn boot(&self, template: &Source, size: Size) -> Result<String> {
        // One boot at a time, so that creates which arrive together share it.
        let _turn = self.booting.lock().await;
        if let Some(id) = self.booted(&mut *self.books.db.read().await?, template, size).await? {
            return Ok(id);
        }
        let captured = self.host.boot_template(&template.id, size).await?;
        let checkpoint = captured.describe(Cause::Template, None);

        let mut tx = self.books.db.write().await?;
        checkpoints::insert_for_template(
            &mut tx,
            &checkpoint,
            &template.template,
            &template.defaults,
        )
        .await?;
        query("INSERT INTO boots (checkpoint_id, disk_id, size, fingerprint, created_at) VALUES ($1, $2, $3, $4, $5)")
            .bind(&checkpoint.id)
            .bind(&template.id)
            .bind(json(&size)?)
            .bind(self.host.fingerprint())
            .bind(now())
            .execute(&mut *tx)
            .await
            .sql()?;
        let sql = "DELETE FROM boots WHERE disk_id = $1 AND checkpoint_id NOT IN (SELECT checkpoint_id FROM boots
            WHERE disk_id = $1 AND fingerprint = $2 ORDER BY created_at DESC LIMIT $3) RETURNING checkpoint_id";
        let outdated =
            query_scalar(sql).bind(&template.id).bind(self.host.fingerprint()).bind(BOOTS_KEPT);
        let outdated: Vec<String> = outdated.fetch_all(&mut *tx).await.sql()?;
        for id in &outdated {
            checkpoints::release(&mut tx, id).await?;
        }
        self.books.prune_and_commit(tx).await?;
        Ok(checkpoint.id)
    }

    pub(crate) async fn ensure_base(&self, progress: Progress) -> anyhow::Result<()> {
        match find(&mut *self.books.db.read().await?, BASE).await {
            Err(error) if error.code == Code::TemplateNotFound => {}
            found => return Ok(found.map(drop)?),
        }
        let captured = self.host.build_base(progress).await?;
        let checkpoint = captured.describe(Cause::Template, None);
        let defaults = Defaults { user: "user".into(), ..Defaults::default() };
        let mut tx = self.books.db.write().await?;
        checkpoints::insert_for_template(&mut tx, &checkpoint, BASE, &defaults).await?;
        let sql = "INSERT INTO templates (name, checkpoint_id) VALUES ($1, $2)";
        query(sql).bind(BASE).bind(&checkpoint.id).execute(&mut *tx).await?;
        Ok(tx.commit().await?)
    }
}
