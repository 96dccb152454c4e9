//! The `name_maps` table: the address that the gateway's DNS gave a sandbox for each host name.

use sqlx::query;
use warren_gateway::NameMap;
use warren_model::{Result, SandboxId};

use crate::db::{Columns, Connection, Sql, json};

pub(crate) async fn get(db: &mut Connection, sandbox: &SandboxId) -> Result<NameMap> {
    let lookup = query("SELECT names FROM name_maps WHERE sandbox_id = $1").bind(sandbox);
    let row = lookup.fetch_optional(db).await.sql()?;
    row.map_or_else(|| Ok(NameMap::default()), |row| row.json("names"))
}

pub(crate) async fn put(db: &mut Connection, sandbox: &SandboxId, names: &NameMap) -> Result<()> {
    let sql = "INSERT INTO name_maps (sandbox_id, names) VALUES ($1, $2)
               ON CONFLICT (sandbox_id) DO UPDATE SET names = excluded.names";
    query(sql).bind(sandbox).bind(json(names)?).execute(db).await.sql()?;
    Ok(())
}
