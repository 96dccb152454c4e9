//! What the task does by itself between requests: deadlines, automatic checkpoints, health, usage.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;
use warren_gateway::Rules;
use warren_model::{Cause, Code, Result};
use warren_node_api::lifecycle::Input;
use warren_node_api::{Contents, Counters, DAMAGED, Record, Request, Used};
use warren_protocol::Status;

use super::limits::{disk_limits, stalled};
use super::probes::{FIRST_PROBE, ProbeState};
use super::{Running, Task};

const PROBE_INTERVAL: Duration = Duration::from_secs(10);
/// How often the stored settings are read, in case a `Refresh` request was lost.
const SETTINGS_INTERVAL: Duration = Duration::from_secs(10);
const SETTINGS_TIMEOUT: Duration = Duration::from_secs(5);
/// A guest that stays silent for this long is taken to have crashed.
const SILENCE_LIMIT: Duration = Duration::from_secs(180);
/// CPU time that a thaw alone can cost the workload. It does not call for another checkpoint.
const THAW_CPU_MICROS: u64 = 10_000;
const USAGE_INTERVAL: Duration = Duration::from_secs(60);
/// The wait before trying again what failed, such as a pause on a full disk.
pub(super) const RETRY_INTERVAL: Duration = Duration::from_secs(5);

fn limit(seconds: u32) -> Option<Duration> {
    (seconds > 0).then(|| Duration::from_secs(seconds.into()))
}

impl Task {
    pub(super) fn next_due(&self) -> Instant {
        let now = Instant::now();
        let Some(running) = &self.running else { return now + RETRY_INTERVAL };
        let (probes, settings) = (&running.probes, &self.record.settings);
        let timeout = self.record.expires_at().map(|deadline| {
            Duration::try_from(deadline.duration_since(Timestamp::now())).unwrap_or_default()
        });
        let idle =
            limit(settings.idle_timeout_s).map(|limit| limit.saturating_sub(self.gate.idle_for()));
        let checkpoint = limit(settings.checkpoint_interval_s)
            .map(|interval| interval.saturating_sub(probes.last_checkpoint_check.0.elapsed()));
        let soonest = [timeout, idle, checkpoint]
            .into_iter()
            .flatten()
            .map(|wait| now + wait)
            .fold(probes.next_probe, Instant::min);
        soonest.max(probes.not_before)
    }

    pub(super) async fn run_timers(&mut self) {
        self.save_if_unsaved().await;
        let checked = match self.running {
            Some(_) => self.check_vm().await,
            None => self.take_over().await.map(|()| None),
        };
        if let Err(error) = &checked {
            tracing::warn!(%error, "will try again");
        }
        // No phase refuses a new reason.
        let _ = self.set_trouble(checked.unwrap_or_else(|error| Some(error.detail))).await;
    }

    /// Reads the settings again.
    pub(super) async fn refresh(&mut self) -> Result<()> {
        let stored = self.services.records.read(&self.id).await;
        if let (Err(_), Some(egress)) = (&stored, &self.egress) {
            // A policy that cannot be read may have been tightened, so it counts as the empty one.
            egress.network().enforce(Rules::default(), None);
        }
        self.apply_settings(stored?);
        if let Some(egress) = &self.egress {
            egress.network().flush().await;
        }
        self.gate.note_activity();
        // A running sandbox's deadline is for `run_timers`.
        if self.running.is_none() && self.record.has_expired() {
            Box::pin(self.apply(Input::Expired, None)).await?;
        }
        Ok(())
    }

    fn apply_settings(&mut self, stored: Record) {
        self.record = Record { state: self.state(), ..stored };
        self.egress.iter().for_each(|egress| egress.enforce(&self.record));
        let Some(running) = &self.running else { return };
        if let Some(guard) = &running.guard {
            let limits = disk_limits(&self.record);
            guard.limits.send_if_modified(|old| std::mem::replace(old, limits) != limits);
        }
        self.history.keep_states(self.record.settings.undo);
        self.gate_endpoint().into_iter().for_each(|endpoint| self.gate.replace(endpoint));
    }

    /// Rereads periodically, and before acting on a deadline, since that may have been extended.
    async fn reread_settings_if_due(&mut self) -> Result<()> {
        let Some(Running { probes, .. }) = &mut self.running else { return Ok(()) };
        let has_expired = self.record.has_expired();
        if !has_expired && probes.settings_read.elapsed() < SETTINGS_INTERVAL {
            return Ok(());
        }
        probes.settings_read = Instant::now();
        let late = |_| Code::StorageUnavailable.because("the database gave no answer");
        let reading = tokio::time::timeout(SETTINGS_TIMEOUT, self.services.records.read(&self.id));
        match reading.await.map_err(late).flatten() {
            Ok(stored) => self.apply_settings(stored),
            Err(error) if has_expired => {
                return Err(during("its timeout may have run out, but", error));
            }
            Err(_) => {}
        }
        Ok(())
    }

    async fn end_if_timed_out(&mut self) -> Result<bool> {
        self.reread_settings_if_due().await?;
        if !self.record.has_expired() {
            return Ok(false);
        }
        let ended = self.apply(Input::Expired, None).await;
        ended.map(|()| true).map_err(|error| during("its timeout has run out, but", error))
    }

    /// Returns what is wrong with the sandbox, if anything.
    async fn check_vm(&mut self) -> Result<Option<String>> {
        // Mark the disk guard's verdict as seen first, so that an early return cannot busy-loop.
        self.running.as_mut().map(Running::overflow);
        let timed_out = self.end_if_timed_out().await;
        if matches!(timed_out, Ok(true)) {
            return Ok(None);
        }
        // Also if that failed, as a pause does on a full disk.
        let overflowed = self.stop_if_overflowing().await;
        timed_out?;
        let settings = self.record.settings;
        if overflowed.map_err(|error| during("it writes too much, but", error))? {
            return Ok(self.is_stalled().then(|| stalled().detail));
        }
        if self.running.as_ref().is_some_and(|running| running.machine.needs_relaunch()) {
            let paused = self.apply(Input::UnsafeVmm, None).await;
            paused.map_err(|error| during("its VMM has a security flaw, but", error))?;
            let resume = Request::Resume { contents: Contents::DiskAndMemory, size: None };
            return self.apply(Input::Request(resume), None).await.map(|()| None);
        }

        let status = match self.probe().await {
            Ok(status) => status,
            Err(silence) if silence >= SILENCE_LIMIT => {
                self.crashed(format!("the guest gave no answer for {} s", silence.as_secs())).await;
                return Ok(None);
            }
            Err(Duration::ZERO) => return Ok(Some("the host is short of memory or descriptors".into())),
            Err(_) => return Ok(Some("the guest is not answering; if that lasts, the sandbox is recovered as after a crash".into())),
        };
        if limit(settings.idle_timeout_s).is_some_and(|limit| self.gate.close_if_idle_for(limit)) {
            let paused = self.apply(Input::Idle, None).await;
            return paused.map(|()| None).map_err(|error| during("it is idle, but", error));
        }
        if self
            .running
            .as_ref()
            .is_some_and(|running| running.probes.reported.0.elapsed() >= USAGE_INTERVAL)
        {
            self.report_usage().await;
        }
        if status.disk_failed {
            // No automatic checkpoint, which would make this the state to recover to.
            return Ok(Some("the guest's disk has failed writes, as when the host's disk is full; roll the sandbox back".into()));
        }
        let saved = self.checkpoint_if_due(status.workload_cpu_micros).await;
        if self.machine()?.is_damaged().await {
            return Ok(Some(format!("{DAMAGED}; copy its files out while it runs")));
        }
        saved.map(|()| None).map_err(|error| during("automatic checkpoints are failing:", error))
    }

    /// The error is how long the guest has been silent, or zero if the host is at fault.
    async fn probe(&mut self) -> Result<Status, Duration> {
        if self.running.as_ref().is_some_and(|running| running.probes.owes_thaw) {
            self.continue_guest().await;
        }
        let Some(running) = &mut self.running else { return Err(Duration::ZERO) };
        let status = running.machine.status().await;
        let probes = &mut running.probes;
        probes.next_probe = Instant::now() + PROBE_INTERVAL;
        let status = status.map_err(|error| match error.code {
            // The host's trouble, not the guest's.
            Code::NoCapacity => Duration::ZERO,
            _ => probes
                .silent_since
                .get_or_insert_with(Instant::now)
                .elapsed()
                .max(Duration::from_millis(1)),
        })?;
        probes.owes_thaw |= probes.silent_since.take().is_some();
        // A command may have ended at any time since it was last seen running.
        let has_commands = status.running_commands > status.unattended_terminals;
        let had_commands = std::mem::replace(&mut probes.had_commands, has_commands);
        let cpu_micros = status.workload_cpu_micros;
        if probes.has_been_busy(cpu_micros) || had_commands || probes.had_commands {
            self.gate.note_activity();
        }
        let last_checkpoint_check = probes.last_checkpoint_check.1.get_or_insert(cpu_micros);
        if std::mem::take(&mut probes.just_thawed)
            && cpu_micros.abs_diff(*last_checkpoint_check) < THAW_CPU_MICROS
        {
            *last_checkpoint_check = cpu_micros;
        }
        Ok(status)
    }

    async fn checkpoint_if_due(&mut self, cpu_micros: u64) -> Result<()> {
        let interval = limit(self.record.settings.checkpoint_interval_s);
        let due = |probes: &&mut ProbeState| {
            interval.is_some_and(|interval| probes.last_checkpoint_check.0.elapsed() >= interval)
        };
        let Some(probes) = self.running.as_mut().map(|running| &mut running.probes).filter(due)
        else {
            return Ok(());
        };
        probes.unsaved_changes |=
            self.gate.take_changed() || probes.last_checkpoint_check.1 != Some(cpu_micros);
        if probes.unsaved_changes {
            self.admit_checkpoint().await?;
            self.checkpoint_for(Cause::Interval).await?;
        }
        if let Some(Running { probes, .. }) = &mut self.running {
            probes.last_checkpoint_check = (Instant::now(), Some(cpu_micros));
            probes.just_thawed = std::mem::take(&mut probes.unsaved_changes);
            if probes.just_thawed {
                probes.next_probe = Instant::now() + FIRST_PROBE;
            }
        }
        Ok(())
    }

    /// Shows in `reason` what is wrong with a running sandbox, for as long as it is.
    async fn set_trouble(&mut self, trouble: Option<String>) -> Result<()> {
        let reason = self.record.state.reason.clone();
        let Some(probes) = self.running.as_mut().map(|running| &mut running.probes) else {
            return Ok(());
        };
        if trouble.is_some() {
            probes.not_before = Instant::now() + RETRY_INTERVAL;
        }
        let earlier = match probes.trouble.take() {
            Some((shown, earlier)) if reason.as_ref() == Some(&shown) => earlier,
            _ => reason,
        };
        probes.trouble = trouble.clone().map(|trouble| (trouble, earlier.clone()));
        self.record_fact(Input::SetReason(trouble.or(earlier))).await
    }

    pub(super) async fn report_usage(&mut self) {
        let Some(running) = &mut self.running else { return };
        let (reported, mut used) = running.usage();
        if let Some(egress) = &self.egress {
            used.egress_bytes = egress.unreported_bytes().await;
        }
        // Usage that fails to be stored is included in the next report.
        if self.services.records.add_usage(&self.id, used).await.is_ok() {
            running.probes.reported = reported;
            if let Some(egress) = &mut self.egress {
                egress.reported_bytes += used.egress_bytes;
            }
        }
    }
}

impl Running {
    /// The VM's counters now, and what it has used since its last report, but for the network.
    pub(super) fn usage(&self) -> ((Instant, Counters), Used) {
        let (now, counters) = (Instant::now(), self.machine.agent().counters());
        let (then, earlier) = self.probes.reported;
        let cpu = counters.cpu.saturating_sub(earlier.cpu);
        ((now, counters), Used { running: now - then, cpu, egress_bytes: 0 })
    }
}

fn during(what: &str, error: warren_model::Error) -> warren_model::Error {
    error.code.because(format!("{what} {error}"))
}
