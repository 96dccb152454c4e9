//! `warren env`: the server and key that this command line would use. The SDKs run it.

use std::collections::BTreeMap;

use anyhow::Result;

use super::Context;

pub(crate) async fn run(context: &Context) -> Result<()> {
    let endpoint = context.connect().await?.endpoint().await?;
    let (url, key) = endpoint.url_and_key()?;
    let url = url.as_str().trim_end_matches('/');
    let mut variables = BTreeMap::from([("WARREN_URL", url), ("WARREN_API_KEY", key)]);
    if let Some(project) = &context.project {
        variables.insert("WARREN_PROJECT", project.to_str()?);
    }
    context.format.show(&variables, |all| {
        let export =
            |(name, value): (_, &&str)| format!("export {name}={}", warren_recipe::literal(value));
        Vec::from_iter(all.iter().map(export)).join("\n")
    })
}
