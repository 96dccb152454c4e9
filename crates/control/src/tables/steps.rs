//! The `steps` table, as a sandbox's history shows it.

use std::collections::HashSet;

use sqlx::query;
use warren_model::{Code, Page, Paging, Result, SandboxId, Step, Undone};
use warren_node_api::{RecentSteps, StepDetails, StepRecord};

use super::history;
use super::sandbox_row::SandboxRow;
use crate::db::{Columns, Connection, Row, Sql, Statement, json};

/// In the reply to an undo.
const OUTSIDE_ENTRIES: usize = 1000;
const WITH_OUTPUT: &str = "s.output";
const NO_OUTPUT: &str = r#"'""'"#;

/// The steps that a caller may see.
#[derive(Clone, Copy)]
pub(crate) struct Of<'a> {
    pub sandbox: &'a SandboxId,
    /// Leaves out those that ran in an ancestor or a promoted fork.
    pub only_own: bool,
}

pub(crate) struct StepRow {
    pub step: Step,
    pub record: StepRecord,
}

/// The caller appends more conditions.
fn select(of: Of<'_>, output: &'static str) -> Statement {
    let mut sql = Statement::new(
        "SELECT h.n, h.undone_in, s.id, s.sandbox_id, s.generation, s.before_id, s.after_id, s.is_change,
            s.ended_at, s.details,
            (SELECT id FROM checkpoints WHERE id = s.after_id AND hidden = 0) AS shown_after,
            (SELECT id FROM checkpoints WHERE id = s.before_id AND (hidden = 0 OR sandbox_id IS NULL)) AS kept_before, ",
    );
    sql.push(output).push(" AS output FROM history h JOIN steps s ON s.id = h.step_id");
    sql.push(" WHERE h.sandbox_id = ").push_bind(of.sandbox);
    if of.only_own {
        sql.push(" AND s.sandbox_id = h.sandbox_id");
    }
    sql
}

fn parse(row: &Row) -> Result<StepRow> {
    let mut details: StepDetails = row.json("details")?;
    // Only the column changes when a rollback revives a job, or its sandbox is deleted.
    match row.maybe_time("ended_at")? {
        None => (details.ended_at, details.exit_code, details.timed_out) = (None, None, false),
        column => details.ended_at = details.ended_at.or(column),
    }
    let record = StepRecord {
        id: row.id("id")?,
        n: row.number("n")?,
        generation: row.number("generation")?,
        before: row.maybe_id("before_id")?,
        after: row.maybe_id("after_id")?,
        is_change: row.flag("is_change")?,
        details,
        output: row.json("output")?,
    };
    let StepDetails {
        request,
        started_at,
        ended_at,
        exit_code,
        timed_out,
        changed,
        outside,
        outside_truncated,
    } = record.details.clone();
    let step = Step {
        n: record.n,
        kind: request.kind,
        summary: request.summary,
        key_id: request.key_id,
        sandbox_id: row.id("sandbox_id")?,
        command_id: request.command_id,
        started_at,
        ended_at,
        exit_code,
        timed_out,
        changed,
        checkpoint_id: row.maybe_id("shown_after")?,
        can_undo: row.maybe_text("kept_before")?.is_some(),
        outside: outside.into_iter().map(|(outside, _)| outside).collect(),
        outside_truncated,
        undone: row.maybe_integer("undone_in")?.is_some(),
        output: None,
    };
    Ok(StepRow { step, record })
}

async fn fetch(db: &mut Connection, sql: &mut Statement) -> Result<Vec<StepRow>> {
    sql.build().fetch_all(db).await.sql()?.iter().map(parse).collect()
}

pub(crate) async fn list(
    db: &mut Connection,
    of: Of<'_>,
    paging: &Paging,
    newest_first: bool,
) -> Result<Page<Step>> {
    let (limit, mut sql) = (paging.checked_limit()?, select(of, NO_OUTPUT));
    let (beyond, order) = if newest_first { (" AND h.n < ", " DESC") } else { (" AND h.n > ", "") };
    if let Some(cursor) = &paging.cursor {
        sql.push(beyond).push_bind(cursor.parse::<i64>().map_err(|_| {
            Code::InvalidRequest
                .because("`cursor` is not one of this list's; pass a `next_cursor` unchanged")
        })?);
    }
    sql.push(" ORDER BY h.n").push(order).push(" LIMIT ").push_bind(i64::from(limit) + 1);
    let steps = fetch(db, &mut sql).await?.into_iter().map(|row| row.step).collect();
    Ok(Page::cut(steps, limit, |step| step.n.to_string()))
}

pub(crate) async fn get(db: &mut Connection, of: Of<'_>, n: u64) -> Result<StepRow> {
    let mut sql = select(of, WITH_OUTPUT);
    fetch(db, sql.push(" AND h.n = ").push_bind(n.cast_signed()))
        .await?
        .pop()
        .ok_or_else(|| Code::StepNotFound.because(format!("the sandbox's history has no step {n}")))
}

/// The oldest of the newest `count` steps that changed something and are not undone.
pub(crate) async fn nth_change(db: &mut Connection, of: Of<'_>, count: u32) -> Result<StepRow> {
    let mut sql = select(of, NO_OUTPUT);
    sql.push(" AND h.undone_in IS NULL AND s.is_change = 1 ORDER BY h.n DESC LIMIT 1 OFFSET ");
    fetch(db, sql.push_bind(i64::from(count) - 1)).await?.pop().ok_or_else(|| {
        Code::StepNotFound.because(match count {
            1 => "there is nothing to undo: no step that changed something is left".into(),
            _ => format!("fewer than {count} steps that changed something are left to undo"),
        })
    })
}

/// Whether a later step that is not undone ran in another sandbox.
pub(crate) async fn any_foreign_after(
    db: &mut Connection,
    sandbox: &SandboxId,
    n: u64,
) -> Result<bool> {
    let mut sql = select(Of { sandbox, only_own: false }, NO_OUTPUT);
    sql.push(" AND s.sandbox_id <> h.sandbox_id AND h.undone_in IS NULL AND h.n > ");
    Ok(!fetch(db, sql.push_bind(n.cast_signed()).push(" LIMIT 1")).await?.is_empty())
}

pub(crate) async fn recent(db: &mut Connection, sandbox: &SandboxId) -> Result<RecentSteps> {
    let Some(last_n) = Some(history::last_n(db, sandbox).await?).filter(|n| *n > 0) else {
        return Ok(RecentSteps::default());
    };
    let head = history::head(db, sandbox, None).await?.unwrap_or_default();
    let mut sql = select(Of { sandbox, only_own: true }, WITH_OUTPUT);
    sql.push(" AND h.step_id IN (SELECT id FROM steps WHERE ended_at IS NULL AND sandbox_id = ");
    sql.push_bind(sandbox).push(" UNION SELECT ").push_bind(head).push(")");
    let steps = fetch(db, &mut sql).await?.into_iter().map(|row| row.record).collect();
    Ok(RecentSteps { last_n, steps })
}

pub(crate) async fn save(
    db: &mut Connection,
    sandbox: &SandboxRow,
    step: &StepRecord,
) -> Result<()> {
    let StepRecord { id, n, generation, details, .. } = step;
    let is_new = *n > history::last_n(db, &sandbox.id).await?;
    let sql = if is_new {
        "INSERT INTO steps (id, sandbox_id, after_id, is_change, ended_at, outside_until, details, output,
            generation, before_id, parent_id) VALUES ($1, $2, $3, $4, NULLIF($5, 0), $6, $7, $8, $9, $10, $11)"
    } else {
        "UPDATE steps SET after_id = $3, is_change = $4, ended_at = NULLIF($5, 0), outside_until = $6,
            details = $7, output = $8 WHERE id = $1 AND sandbox_id = $2"
    };
    let saving = query(sql)
        .bind(id)
        .bind(&sandbox.id)
        .bind(&step.after)
        .bind(i64::from(step.is_change))
        .bind(details.ended_at.map_or(0, |time| time.as_millisecond()))
        .bind(details.outside.iter().map(|(_, n)| n.cast_signed()).max().unwrap_or(0))
        .bind(json(details)?)
        .bind(json(&step.output)?);
    if !is_new {
        return saving.execute(db).await.sql().map(drop);
    }
    let parent = history::head(db, &sandbox.id, None).await?;
    saving
        .bind(i64::from(*generation))
        .bind(&step.before)
        .bind(parent)
        .execute(&mut *db)
        .await
        .sql()?;
    // It was held up, and the sandbox has gone back since.
    let undone_in = Some(sandbox.record.state.generation).filter(|now| now > generation);
    history::append(db, &sandbox.id, *n, id, undone_in).await
}

/// What the change to the sandbox's present generation has rewound.
pub(super) async fn just_undone(db: &mut Connection, sandbox: SandboxRow) -> Result<Undone> {
    let (of, state) = (Of { sandbox: &sandbox.id, only_own: false }, &sandbox.record.state);
    let sql = "SELECT n FROM history WHERE sandbox_id = $1 AND undone_in = $2 ORDER BY n";
    let finding = sqlx::query_scalar(sql).bind(of.sandbox).bind(i64::from(state.generation));
    let undone: Vec<i64> = finding.fetch_all(&mut *db).await.sql()?;
    let first = undone.first().copied().unwrap_or(i64::MAX);

    // A job that began earlier is rewound too, and may have written meanwhile.
    let mut sql = select(of, NO_OUTPUT);
    sql.push(" AND s.outside_until > 0 AND (h.undone_in = ").push_bind(i64::from(state.generation));
    sql.push(" OR (h.undone_in IS NULL AND s.sandbox_id = h.sandbox_id AND s.outside_until >= ");
    sql.push_bind(first).push(")) ORDER BY h.n LIMIT ").push_bind(OUTSIDE_ENTRIES as i64);
    let writers = fetch(db, &mut sql).await?;
    let mut outside_truncated = writers.len() == OUTSIDE_ENTRIES;
    let (mut outside, mut seen) = (Vec::new(), HashSet::new());
    for StepRow { step, record } in writers {
        let entries = record.details.outside.into_iter();
        let rewound = entries.filter(|(_, until)| step.undone || until.cast_signed() >= first);
        outside.extend(rewound.map(|(entry, _)| entry).filter(|entry| seen.insert(entry.clone())));
        outside_truncated |= step.outside_truncated || outside.len() > OUTSIDE_ENTRIES;
        outside.truncate(OUTSIDE_ENTRIES);
    }

    let sql = "SELECT created_at FROM checkpoints WHERE id = $1";
    let stored = query(sql).bind(&state.checkpoint).fetch_one(&mut *db).await.sql()?;
    let mut memory_at = stored.time("created_at")?;
    // The next step may begin before a checkpoint is stored, but not before it is taken.
    if !undone.is_empty() {
        memory_at = memory_at.min(get(db, of, first.cast_unsigned()).await?.step.started_at);
    }
    let undone = undone.into_iter().map(i64::cast_unsigned).collect();
    Ok(Undone { sandbox: sandbox.into(), undone, outside, outside_truncated, memory_at })
}
