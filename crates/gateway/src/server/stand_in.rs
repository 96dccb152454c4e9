//! Stand-in addresses: the synthetic IPv4 addresses that a guest's DNS lookups return.
//!
//! A guest may cache an address for ever, so it must keep its meaning. Each is derived from a hash
//! of the name, so forks and branches agree without coordination, and the map settles collisions.
//! No address is handed out before the map that holds it has been saved.

use std::collections::HashMap;
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use ring::digest::{SHA256, digest};

use super::{NameMap, Owner};
use crate::address::STAND_INS;
use crate::limits;
use crate::name::Name;

pub(crate) struct StandIns {
    table: Mutex<Table>,
    owner: Arc<dyn Owner>,
    /// Every entry added up to this tick of the table's clock has been saved.
    saved: AtomicU64,
    saving: tokio::sync::Mutex<()>,
}

impl StandIns {
    pub(crate) fn new(saved: NameMap, owner: Arc<dyn Owner>) -> Arc<Self> {
        let mut table = Table::default();
        table.merge(saved);
        let saved = table.tick.into();
        Arc::new(Self { table: table.into(), owner, saved, saving: Default::default() })
    }

    pub(crate) async fn address(self: &Arc<Self>, name: &Name) -> io::Result<Ipv4Addr> {
        let slot = self.table.lock().assign(name);
        self.save_through(slot.added).await?;
        Ok(slot.address)
    }

    pub(crate) fn name(&self, address: Ipv4Addr) -> Option<Name> {
        let mut table = self.table.lock();
        let name = table.names.get(&address)?.clone();
        table.touch(&name);
        Some(name)
    }

    pub(crate) fn export(&self) -> NameMap {
        self.table.lock().export()
    }

    pub(crate) async fn import(self: &Arc<Self>, names: NameMap) -> io::Result<()> {
        let changed = self.table.lock().merge(names);
        self.save_through(changed).await
    }

    async fn save_through(self: &Arc<Self>, tick: u64) -> io::Result<()> {
        let is_saved = move |this: &Self| this.saved.load(Ordering::Acquire) >= tick;
        if is_saved(self) {
            return Ok(());
        }
        // Save in a task: a save that was cancelled midway might land after a later one.
        let this = self.clone();
        let save = tokio::spawn(async move {
            let _turn = this.saving.lock().await;
            if !is_saved(&this) {
                let (names, tick) = {
                    let table = this.table.lock();
                    (table.export(), table.tick)
                };
                this.owner.save_names(names).await?;
                this.saved.store(tick, Ordering::Release);
            }
            Ok(())
        });
        save.await?
    }
}

#[derive(Default)]
struct Table {
    slots: HashMap<Name, Slot>,
    names: HashMap<Ipv4Addr, Name>,
    tick: u64,
}

#[derive(Clone, Copy)]
struct Slot {
    address: Ipv4Addr,
    added: u64,
    used: u64,
}

impl Table {
    fn touch(&mut self, name: &Name) -> Option<Slot> {
        let slot = self.slots.get_mut(name)?;
        self.tick += 1;
        slot.used = self.tick;
        Some(*slot)
    }

    fn assign(&mut self, name: &Name) -> Slot {
        if let Some(slot) = self.touch(name) {
            return slot;
        }
        let hash = digest(&SHA256, name.as_str().as_bytes());
        let mut offset = u16::from_be_bytes([hash.as_ref()[0], hash.as_ref()[1]]);
        // The loop terminates, since the range is sixteen times the size of a full table.
        loop {
            let address = Ipv4Addr::from_bits(STAND_INS.addr().to_bits() | u32::from(offset));
            // Some programs take .0 and .255 for network and broadcast addresses.
            let is_usable = !matches!(address.octets(), [.., 0 | 255]);
            if is_usable && !self.names.contains_key(&address) {
                return self.insert(name.clone(), address);
            }
            offset = offset.wrapping_add(1);
        }
    }

    /// Evicts any entry that has this name or this address.
    fn insert(&mut self, name: Name, address: Ipv4Addr) -> Slot {
        self.remove(Some(name.clone()));
        self.remove(self.names.get(&address).cloned());
        if self.slots.len() == limits::NAMES {
            let oldest = self.slots.iter().min_by_key(|(_, slot)| slot.used);
            self.remove(oldest.map(|(name, _)| name.clone()));
        }
        self.tick += 1;
        let slot = Slot { address, added: self.tick, used: self.tick };
        self.names.insert(address, name.clone());
        self.slots.insert(name, slot);
        slot
    }

    fn remove(&mut self, name: Option<Name>) {
        if let Some(slot) = name.and_then(|name| self.slots.remove(&name)) {
            self.names.remove(&slot.address);
        }
    }

    /// Returns the tick at which the newest of `map`'s entries was added.
    fn merge(&mut self, map: NameMap) -> u64 {
        let slots = map.0.into_iter().map(|(name, address)| match self.touch(&name) {
            Some(slot) if slot.address == address => slot,
            _ => self.insert(name, address),
        });
        slots.map(|slot| slot.added).max().unwrap_or(0)
    }

    fn export(&self) -> NameMap {
        let mut slots: Vec<_> = self.slots.iter().collect();
        slots.sort_unstable_by_key(|(_, slot)| slot.used);
        NameMap(slots.into_iter().map(|(name, slot)| (name.clone(), slot.address)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(number: usize) -> Name {
        format!("host{number}.example.com").parse().unwrap()
    }

    fn colliding_names() -> (Name, Name) {
        let mut seen = HashMap::new();
        let collide = |name: Name| {
            let address = Table::default().assign(&name).address;
            seen.insert(address, name.clone()).map(|earlier| (earlier, name))
        };
        (0..).map(name).find_map(collide).unwrap()
    }

    #[test]
    fn a_checkpoint_from_another_branch_wins_a_collision_and_other_names_stay() {
        let (a, b) = colliding_names();
        let (mut branch, mut current) = (Table::default(), Table::default());
        let contested = branch.assign(&a).address;
        assert_eq!(current.assign(&b).address, contested);
        let bystander = current.assign(&name(999_999)).address;

        current.merge(branch.export());
        assert_eq!(current.names[&contested], a);
        assert_eq!(current.names[&bystander], name(999_999));
        assert_ne!(current.assign(&b).address, contested);
    }

    #[test]
    fn a_full_table_forgets_the_name_unused_for_longest() {
        let mut table = Table::default();
        for number in (0..limits::NAMES).chain([0, limits::NAMES]) {
            table.assign(&name(number));
        }
        assert_eq!((table.slots.len(), table.names.len()), (limits::NAMES, limits::NAMES));
        assert!(table.slots.contains_key(&name(0)) && !table.slots.contains_key(&name(1)));
    }

    #[test]
    fn the_stored_form_is_fixed_and_checked() {
        let mut table = Table::default();
        table.assign(&"example.com".parse().unwrap());
        let text = r#"{"version":1,"names":[["example.com","198.18.163.121"]]}"#;
        assert_eq!(serde_json::to_string(&table.export()).unwrap(), text);
        assert_eq!(serde_json::from_str::<NameMap>(text).unwrap(), table.export());
        for bad in [text.replace(":1,", ":2,"), text.replace("198.18", "10.0")] {
            assert!(serde_json::from_str::<NameMap>(&bad).is_err(), "{bad}");
        }
    }
}
