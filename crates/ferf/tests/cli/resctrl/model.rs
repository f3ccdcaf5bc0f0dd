//! The behaviour of resctrl, after the kernel's Documentation/filesystems/resctrl.rst and fs/resctrl.
//!
//! Its one addition stands for the hardware: writing `NODE TOTAL LOCAL OCCUPANCY` to the hidden file `traffic`
//! charges that to the writer's group, or else to that of the CPU with the node's number.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use ferf_host::cpu_list;
use rustix::io::Errno;

pub const TOTAL: &str = "mbm_total_bytes";
pub const LOCAL: &str = "mbm_local_bytes";
pub const OCCUPANCY: &str = "llc_occupancy";
const CACHES: usize = 2;

pub enum Node {
    Folder(Vec<String>),
    File,
}

#[derive(Default)]
pub struct Group {
    pub cpus: BTreeSet<u32>,
    /// By event and node.
    pub counts: BTreeMap<(&'static str, usize), u64>,
    /// The events and caches that have a counter.
    pub assigned: BTreeSet<(String, usize)>,
    /// What the hardware says in place of a number.
    pub failure: Option<&'static str>,
}

/// The group of each thread that has been seen.
pub type Places = BTreeMap<u32, String>;
type Hook = Box<dyn FnMut(u32, &mut Places) + Send>;

#[derive(Default)]
pub struct Model {
    pub events: Vec<&'static str>,
    pub nodes_per_cache: usize,
    pub rmids: usize,
    /// As on MPAM, each control group has `rmids` of its own.
    pub has_rmids_per_control: bool,
    /// For how many attempts the free RMIDs stay in limbo.
    pub limbo: usize,
    /// In `mbm_event` mode, the counters of each cache.
    pub counters: Option<usize>,
    pub assigns_on_mkdir: bool,
    /// By folder; the root's is empty.
    pub groups: BTreeMap<String, Group>,
    pub places: Places,
    pub before_move: Option<Hook>,
    /// Each request for a change.
    pub changes: Vec<String>,
    /// How often each counter's file was read.
    pub reads: BTreeMap<String, usize>,
    status: String,
}

/// A group's control group.
fn control(group: &str) -> &str {
    group.split_once("mon_groups/").map_or(group, |(control, _)| control.trim_end_matches('/'))
}

fn lines<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string() + "\n").collect()
}

fn number_in(name: &str) -> usize {
    name.rsplit('_').next().unwrap().parse().unwrap()
}

fn ids_in(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

impl Model {
    /// Two sockets of an Intel server, with these groups.
    pub fn with(groups: &[&str]) -> Self {
        let events = vec![OCCUPANCY, TOTAL, LOCAL];
        let mut this = Self { events, nodes_per_cache: 1, rmids: 32, ..Self::default() };
        this.groups.extend(groups.iter().chain(&[""]).map(|name| (name.to_string(), Group::default())));
        this.groups.get_mut("").unwrap().cpus.extend(0..8);
        this
    }

    /// The group that a path is in, and the rest of the path.
    fn split<'a>(&self, path: &'a str) -> (String, Vec<&'a str>) {
        let group = Path::new(path)
            .ancestors()
            .map(|it| it.to_str().unwrap())
            .find(|it| self.groups.contains_key(*it));
        let group = group.unwrap_or_default();
        (group.into(), path[group.len()..].split('/').filter(|part| !part.is_empty()).collect())
    }

    fn family(&self, group: &str) -> Vec<String> {
        self.groups.keys().filter(|other| *other == group || control(other) == group).cloned().collect()
    }

    fn nodes(&self, cache: usize) -> std::ops::Range<usize> {
        cache * self.nodes_per_cache..(cache + 1) * self.nodes_per_cache
    }

    pub fn node(&self, path: &str) -> Result<Node, Errno> {
        if let Some(parent) = Path::new(path).parent().filter(|_| path != "traffic") {
            let name = Path::new(path).file_name().unwrap().to_str().unwrap();
            let Node::Folder(names) = self.node(parent.to_str().unwrap())? else { return Err(Errno::NOTDIR) };
            names.iter().find(|other| *other == name).ok_or(Errno::NOENT)?;
        }
        let (group, rest) = self.split(path);
        let mut names: Vec<String> = Vec::new();
        let mut add = |words: &str| names.extend(words.split_whitespace().map(String::from));
        let assignable = |words| if self.counters.is_some() { words } else { "" };
        match rest[..] {
            [] => {
                add("tasks cpus_list mon_data");
                add(assignable("mbm_L3_assignments"));
                add(if control(&group) == group { "mon_groups mode" } else { "" });
                if group.is_empty() {
                    add("info");
                    self.groups.keys().filter(|name| control(name) == *name).for_each(|name| add(name));
                }
            }
            ["info"] => add("L3_MON last_cmd_status"),
            ["info", "L3_MON"] => {
                add("mon_features num_rmids");
                add(assignable("mbm_assign_mode num_mbm_cntrs available_mbm_cntrs"));
            }
            ["mon_groups"] => {
                let monitors = self.family(&group).into_iter().filter(|name| *name != group);
                monitors.for_each(|name| add(name.rsplit('/').next().unwrap()));
            }
            ["mon_data"] => (0..CACHES).for_each(|cache| add(&format!("mon_L3_{cache:02}"))),
            ["mon_data", cache] => {
                add(&self.events.join(" "));
                let nodes = self.nodes(number_in(cache)).filter(|_| self.nodes_per_cache > 1);
                nodes.for_each(|node| add(&format!("mon_sub_L3_{node:02}")));
            }
            ["mon_data", _, node] if node.starts_with("mon_sub") => add(&self.events.join(" ")),
            _ => return Ok(Node::File),
        }
        Ok(Node::Folder(names))
    }

    pub fn read(&mut self, path: &str) -> Result<String, Errno> {
        self.node(path).or(Err(Errno::NODEV))?;
        let (group, rest) = self.split(path);
        let each_cache = |text: &dyn Fn(usize) -> String| {
            (0..CACHES).map(|cache| format!("{cache}={}", text(cache))).collect::<Vec<_>>().join(";")
        };
        Ok(match rest[..] {
            [.., "mon_features"] => lines(self.events.iter().chain(&["mbm_total_bytes_config"])),
            [.., "num_rmids"] => lines([self.rmids]),
            [.., "last_cmd_status"] => lines([if self.status.is_empty() { "ok" } else { &self.status }]),
            [.., "mbm_assign_mode"] => lines(["[mbm_event]", "default"]),
            [.., "num_mbm_cntrs"] => lines([each_cache(&|_| self.counters.unwrap().to_string())]),
            [.., "available_mbm_cntrs"] => {
                lines([each_cache(&|cache| self.free_counters(cache).to_string())])
            }
            ["mode"] => lines(["shareable"]),
            ["cpus_list"] => lines([cpu_list::format(&Vec::from_iter(self.groups[&group].cpus.clone()))]),
            ["tasks"] => lines(self.tasks(&group)),
            ["mbm_L3_assignments"] => {
                lines(self.events.iter().filter(|event| **event != OCCUPANCY).map(|event| {
                    let has = |cache| self.groups[&group].assigned.contains(&(event.to_string(), cache));
                    format!("{event}:{}", each_cache(&|cache| if has(cache) { "e" } else { "_" }.into()))
                }))
            }
            ["mon_data", cache, ref node @ .., event] => {
                *self.reads.entry(path.into()).or_default() += 1;
                lines([self.count(&group, number_in(cache), node.first().map(|node| number_in(node)), event)])
            }
            _ => return Err(Errno::INVAL),
        })
    }

    /// A control group adds those of its family that can be read.
    fn count(&self, group: &str, cache: usize, node: Option<usize>, event: &str) -> String {
        let own = |name: &String| {
            let group = &self.groups[name];
            if self.counters.is_some()
                && event != OCCUPANCY
                && !group.assigned.contains(&(event.into(), cache))
            {
                return Err("Unassigned");
            }
            let nodes = node.map_or(self.nodes(cache), |node| node..node + 1);
            let counts =
                group.counts.iter().filter(|((name, node), _)| *name == event && nodes.contains(node));
            group.failure.map_or(Ok(counts.map(|(_, count)| count).sum::<u64>()), Err)
        };
        let parts: Vec<_> = self.family(group).iter().map(own).collect();
        match parts[parts.len() - 1] {
            Err(word) if parts.iter().all(Result::is_err) => word.into(),
            _ => parts.iter().flatten().sum::<u64>().to_string(),
        }
    }

    /// New threads are where their parents are, who cannot have moved since the last look.
    fn adopt(&mut self) {
        for pid in ids_in("/proc") {
            ids_in(&format!("/proc/{pid}/task")).into_iter().for_each(|tid| _ = self.place(tid));
        }
    }

    pub fn place(&mut self, tid: u32) -> String {
        if !self.places.contains_key(&tid) {
            let status = fs::read_to_string(format!("/proc/{tid}/status")).unwrap_or_default();
            let ids = ["Tgid", "PPid"].map(|key| ferf_host::machine::field(&status, key)?.parse().ok());
            let parent = ids.into_iter().flatten().find(|&id| id != tid && id != 0);
            let place = parent.map(|parent| self.place(parent)).unwrap_or_default();
            self.places.insert(tid, place);
        }
        self.places[&tid].clone()
    }

    pub fn tasks(&mut self, group: &str) -> Vec<u32> {
        self.adopt();
        let members = self.places.iter().filter(|(_, place)| *place == group || control(place) == group);
        members.map(|(tid, _)| *tid).filter(|tid| Path::new(&format!("/proc/{tid}")).exists()).collect()
    }

    fn free_counters(&self, cache: usize) -> usize {
        let assigned = self.groups.values().flat_map(|group| &group.assigned);
        self.counters.unwrap_or(0) - assigned.filter(|(_, own)| *own == cache).count()
    }

    fn fail(&mut self, errno: Errno, status: &str) -> Result<(), Errno> {
        self.status = status.into();
        Err(errno)
    }

    pub fn assign(&mut self, group: &str, event: &str) -> Result<(), Errno> {
        let mut outcome = Ok(());
        for cache in 0..CACHES {
            let counter = (event.into(), cache);
            if self.groups[group].assigned.contains(&counter) || self.free_counters(cache) > 0 {
                self.groups.get_mut(group).unwrap().assigned.insert(counter);
            } else {
                outcome = self.fail(Errno::NOSPC, "no counter is free");
            }
        }
        outcome
    }

    pub fn mkdir(&mut self, path: &str) -> Result<(), Errno> {
        self.changes.push(format!("mkdir {path}"));
        if !matches!(self.split(path).1[..], ["mon_groups", _]) {
            return Err(Errno::PERM);
        }
        let used =
            if self.has_rmids_per_control { self.family(control(path)).len() } else { self.groups.len() };
        if used >= self.rmids {
            return self.fail(Errno::NOSPC, "Out of RMIDs");
        } else if self.limbo > 0 {
            self.limbo -= 1;
            return self.fail(Errno::BUSY, "Out of RMIDs");
        }
        self.groups.insert(path.into(), Group::default());
        for event in self.events.clone().into_iter().filter(|event| *event != OCCUPANCY) {
            let _ = self.assigns_on_mkdir.then(|| self.assign(path, event));
        }
        Ok(())
    }

    pub fn rmdir(&mut self, path: &str) -> Result<(), Errno> {
        self.changes.push(format!("rmdir {path}"));
        self.adopt();
        self.groups.remove(path).ok_or(Errno::PERM)?;
        self.places
            .values_mut()
            .filter(|place| *place == path)
            .for_each(|place| *place = control(path).into());
        Ok(())
    }

    pub fn write(&mut self, path: &str, text: &str, writer: u32) -> Result<(), Errno> {
        let (group, rest) = self.split(path);
        self.changes.extend((path != "traffic").then(|| format!("write {path} {}", text.trim())));
        self.status.clear();
        match rest[..] {
            ["traffic"] => {
                let numbers: Vec<u64> = text.split_whitespace().map(|word| word.parse().unwrap()).collect();
                let (node, own) = (numbers[0] as usize, self.place(writer));
                let of_cpu = self.groups.iter().filter(|(_, group)| group.cpus.contains(&(node as u32)));
                let of_cpu = of_cpu.map(|(name, _)| name.clone()).max_by_key(String::len);
                self.charge(
                    &of_cpu.filter(|_| own.is_empty()).unwrap_or(own),
                    node,
                    numbers[1..].try_into().unwrap(),
                );
                Ok(())
            }
            ["tasks"] => text.split(',').try_for_each(|id| match id.trim().parse() {
                Ok(tid) => self.move_task(if tid == 0 { writer } else { tid }, &group),
                Err(_) => self.fail(Errno::INVAL, "not a list of tasks"),
            }),
            ["cpus_list"] => {
                let cpus = BTreeSet::from_iter(cpu_list::parse(text.trim()).ok_or(Errno::INVAL)?);
                if !cpus.is_subset(&self.groups[control(&group)].cpus) {
                    return self.fail(Errno::INVAL, "the CPUs are not the parent's");
                }
                for sibling in self.family(control(&group)).into_iter().filter(|name| control(name) != name) {
                    self.groups.get_mut(&sibling).unwrap().cpus.retain(|cpu| !cpus.contains(cpu));
                }
                self.groups.get_mut(&group).unwrap().cpus = cpus;
                Ok(())
            }
            ["mbm_L3_assignments"] => match text.strip_suffix(":*=e\n") {
                Some(event) if self.events.contains(&event) => self.assign(&group, event),
                _ => self.fail(Errno::INVAL, "not an assignment"),
            },
            _ => Err(Errno::ACCESS),
        }
    }

    /// Adds total and local bytes, and sets the occupancy.
    pub fn charge(&mut self, group: &str, node: usize, [total, local, occupancy]: [u64; 3]) {
        let counts = &mut self.groups.get_mut(group).unwrap().counts;
        *counts.entry((TOTAL, node)).or_default() += total;
        *counts.entry((LOCAL, node)).or_default() += local;
        counts.insert((OCCUPANCY, node), occupancy);
    }

    pub fn move_task(&mut self, tid: u32, group: &str) -> Result<(), Errno> {
        self.adopt();
        self.before_move.iter_mut().for_each(|hook| hook(tid, &mut self.places));
        if !Path::new(&format!("/proc/{tid}")).exists() {
            return self.fail(Errno::SRCH, "no such task");
        } else if control(group) != group && control(&self.place(tid)) != control(group) {
            return self.fail(Errno::INVAL, "the task is in another control group");
        }
        self.places.insert(tid, group.into());
        Ok(())
    }
}
