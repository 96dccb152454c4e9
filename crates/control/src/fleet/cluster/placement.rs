//! Placement: of the nodes that can load the memory and have room, picks the least loaded, with a
//! bonus for a node that has the checkpoint already.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use warren_model::{CheckpointId, Code, Result};
use warren_node_api::Report;

use super::Cluster;
use super::node_cache::CachedNode;
use crate::fleet::choice::{ChosenNode, PlacementRequest};
use crate::tables::replication;

/// Bonuses are fractions of capacity. A download is worth avoiding, but not by overloading a node.
const CACHED_HEAD_START: f64 = 0.05;
/// For the node with the only copy: others must wait for its upload, and forks on it share memory.
const HOLDER_HEAD_START: f64 = 0.25;
const UNSOUND_HEAD_START: f64 = -2.0;

#[derive(Default)]
struct Need<'a> {
    memory_mib: u64,
    series: Option<String>,
    cached: Vec<&'a CheckpointId>,
    holders: Vec<String>,
}

struct Candidate<'a> {
    name: &'a str,
    report: &'a Report,
    reserved_mib: u64,
    /// Reachable, with a working object store. An unhealthy node would stay the least loaded, so it
    /// is chosen only as a last resort.
    is_sound: bool,
}

impl Cluster {
    pub(crate) async fn place(
        &self,
        placement: &PlacementRequest,
        count: usize,
    ) -> Result<Vec<ChosenNode>> {
        let need = self.need(placement).await?;
        if let Ok(places) = self.take(&need, count) {
            return Ok(places);
        }
        // Sandboxes may have ended, or a node joined, since the node cache was read.
        self.refresh().await?;
        self.take(&need, count)
    }

    async fn need<'a>(&self, placement: &'a PlacementRequest) -> Result<Need<'a>> {
        let cached: Vec<_> = placement.loads.iter().chain(&placement.reads).collect();
        let ids: Vec<_> = cached.iter().copied().cloned().collect();
        let found = replication::find(&mut *self.db.read().await?, &ids).await?;
        let series = match &placement.beside {
            Some(node) => self.node_cache.get(node).map(|member| member.row.report.series.clone()),
            None => placement.loads.as_ref().and_then(|id| found.get(id)?.series.clone()),
        };
        let holders =
            found.into_values().filter_map(|it| it.holder).chain(placement.beside.clone());
        let memory_mib = placement.size.map_or(0, |size| size.memory_mib.into());
        Ok(Need { memory_mib, series, cached, holders: holders.collect() })
    }

    fn take(&self, need: &Need<'_>, count: usize) -> Result<Vec<ChosenNode>> {
        let members = self.open_members();
        let chosen = choose(&mut candidates(&members), need, count)?.into_iter().map(|index| {
            members[index].reserved_mib.fetch_add(need.memory_mib, Relaxed);
            members[index].to_chosen()
        });
        Ok(chosen.collect())
    }

    /// Whether there is a node for each request, given that those before it have been granted.
    pub(super) async fn could_place(&self, placements: &[PlacementRequest]) -> Result<Vec<bool>> {
        self.refresh().await?;
        let (members, mut answers) = (self.open_members(), Vec::new());
        let mut nodes = candidates(&members);
        nodes.retain(|node| node.is_sound);
        for placement in placements {
            answers.push(choose(&mut nodes, &self.need(placement).await?, 1).is_ok());
        }
        Ok(answers)
    }

    fn open_members(&self) -> Vec<Arc<CachedNode>> {
        self.node_cache
            .all()
            .values()
            .filter(|member| member.row.takes_sandboxes())
            .cloned()
            .collect()
    }
}

fn candidates(members: &[Arc<CachedNode>]) -> Vec<Candidate<'_>> {
    let candidates = members.iter().map(|member| Candidate {
        name: member.row.name(),
        report: &member.row.report,
        reserved_mib: member.reserved_mib.load(Relaxed),
        is_sound: member.is_reachable() && !member.row.report.object_store_fails,
    });
    candidates.collect()
}

/// An index into `nodes` for each of `count` sandboxes.
fn choose(nodes: &mut [Candidate<'_>], need: &Need<'_>, count: usize) -> Result<Vec<usize>> {
    let mut fit: Vec<_> = (0..nodes.len()).collect();
    if fit.is_empty() {
        return Err(Code::NoCapacity.because("no node is ready; try again when one has joined"));
    }
    if let Some(series) = &need.series {
        fit.retain(|&index| nodes[index].report.loads(series));
        if fit.is_empty() {
            return Err(Code::MemoryIncompatible.because(format!(
                "the checkpoint's memory was saved by {series}, which no ready node can load; add one that can, or resume with `\"memory\": false` or `--no-memory`, to boot its disk"
            )));
        }
    }
    fit.retain(|&index| nodes[index].report.memory_mib >= need.memory_mib);
    if fit.is_empty() {
        return Err(Code::InvalidRequest
            .because(format!("`memory_mib` is {}, and no node has that much", need.memory_mib)));
    }

    let head_start = |node: &Candidate<'_>| {
        if !node.is_sound {
            UNSOUND_HEAD_START
        } else if need.holders.iter().any(|holder| holder == node.name) {
            HOLDER_HEAD_START
        } else if node.report.cached.iter().any(|id| need.cached.contains(&id)) {
            CACHED_HEAD_START
        } else {
            0.0
        }
    };
    let fit: Vec<_> = fit.into_iter().map(|index| (index, head_start(&nodes[index]))).collect();
    let mut next = || {
        let loads = fit.iter().filter_map(|&(index, head_start)| {
            let Candidate { report, reserved_mib, .. } = nodes[index];
            let after = reserved_mib + need.memory_mib;
            let has_room =
                need.memory_mib == 0 || (report.has_room && after <= report.capacity_mib);
            has_room.then(|| (index, after as f64 / report.capacity_mib.max(1) as f64 - head_start))
        });
        let (index, _) = loads.min_by(|(_, one), (_, other)| one.total_cmp(other))?;
        nodes[index].reserved_mib += need.memory_mib;
        Some(index)
    };
    (0..count).map(|_| next()).collect::<Option<_>>().ok_or_else(|| {
        Code::NoCapacity.because(
            "no node has room for this; try again when some sandboxes have paused or ended",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each node is its series, what it has cached and its load in hundredths.
    fn chosen(
        nodes: &[(&str, &str, u64)],
        need: Need<'_>,
        count: usize,
    ) -> Result<Vec<usize>, Code> {
        let reports = nodes.iter().map(|(series, cached, _)| Report {
            vmm: warren_model::Vmm::Qemu,
            vmm_version: String::new(),
            cpu: String::new(),
            series: series.to_string(),
            formats: vec!["older".into()],
            fingerprint: String::new(),
            memory_mib: 50,
            capacity_mib: 100,
            reflinks: true,
            has_room: true,
            object_store_fails: false,
            vms: 0,
            store_free_bytes: 0,
            standbys: Default::default(),
            damaged_layers: 0,
            waiting: Vec::new(),
            addresses: Vec::new(),
            cached: vec![(*cached).into()],
        });
        let reports: Vec<_> = reports.collect();
        let candidates = nodes.iter().zip(&reports).zip(["0", "1", "2"]);
        let candidates = candidates.map(|((node, report), name)| Candidate {
            name,
            report,
            reserved_mib: node.2,
            is_sound: node.1 != "unsound",
        });
        choose(&mut candidates.collect::<Vec<_>>(), &need, count).map_err(|error| error.code)
    }

    fn need(memory_mib: u64) -> Need<'static> {
        Need { memory_mib, ..Need::default() }
    }

    #[test]
    fn a_cached_template_wins_until_its_node_is_the_busier_by_a_margin() {
        let template = CheckpointId::from("t");
        let need = Need { cached: vec![&template], ..need(2) };
        assert_eq!(chosen(&[("a", "", 0), ("a", "t", 0)], need, 5), Ok(vec![1, 1, 1, 0, 1]));
    }

    #[test]
    fn a_fork_stays_by_its_parent_and_then_spreads() {
        let need = Need { holders: vec!["1".into()], ..need(10) };
        assert_eq!(chosen(&[("a", "", 0), ("a", "", 10)], need, 4), Ok(vec![1, 1, 0, 1]));
    }

    #[test]
    fn a_node_in_trouble_is_the_last_resort() {
        assert_eq!(chosen(&[("a", "unsound", 0), ("a", "", 80)], need(10), 3), Ok(vec![1, 1, 0]));
    }

    #[test]
    fn memory_goes_only_where_it_loads_and_fits() {
        let nodes = [("a", "", 0), ("b", "", 80)];
        let of =
            |series: &str, memory_mib| Need { series: Some(series.into()), ..need(memory_mib) };
        assert_eq!(chosen(&nodes, of("b", 10), 2), Ok(vec![1, 1]));
        assert_eq!(chosen(&nodes, of("b", 10), 3), Err(Code::NoCapacity));
        assert_eq!(chosen(&nodes, of("c", 10), 1), Err(Code::MemoryIncompatible));
        assert!(chosen(&nodes, of("older", 10), 1).is_ok());
        assert_eq!(
            chosen(&nodes, of("older on another CPU", 10), 1),
            Err(Code::MemoryIncompatible)
        );
        assert_eq!(chosen(&nodes, of("a", 60), 1), Err(Code::InvalidRequest));
        assert_eq!(chosen(&[], need(1), 1), Err(Code::NoCapacity));
    }
}
