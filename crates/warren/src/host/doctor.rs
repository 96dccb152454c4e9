//! `warren doctor`: reports on the host, and changes nothing.

use anyhow::Result;
use warren_model::word;
use warren_node::{Survey, Verdict};

use super::config::Config;
use crate::output::{Format, table};
use crate::status::{FAILURE, SUCCESS, Status};

pub(crate) async fn run(config: Config, format: Format) -> Result<Status> {
    let survey = warren_node::survey(&config.host()).await;
    format.show(&survey, describe)?;
    let has_problem =
        survey.findings.iter().any(|finding| matches!(finding.verdict, Verdict::Problem));
    Ok(if has_problem { FAILURE } else { SUCCESS })
}

fn describe(survey: &Survey) -> String {
    let mut rows = Vec::new();
    for finding in &survey.findings {
        let mut labels = [word(&finding.verdict), finding.topic.clone()];
        let remedy =
            finding.remedy.iter().map(|remedy| format!("To mend: {remedy}")).collect::<String>();
        for line in finding.detail.lines().chain(remedy.lines()) {
            let [verdict, topic] = std::mem::take(&mut labels);
            rows.push([verdict, topic, line.to_owned()]);
        }
    }
    match survey.vmm {
        Some(vmm) => format!("{}\n\nSandboxes run on {}.", table(rows), word(&vmm)),
        None => table(rows),
    }
}
