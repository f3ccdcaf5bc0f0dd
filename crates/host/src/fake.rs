//! A described machine: a tree of files, rules for refusing events, and rings that a test fills.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Cursor};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use ferf_abi::auxtrace::{TRUNCATED, TscConversion};
use ferf_abi::{Attr, AttrFlags, ByteOrder, EventType, ReadFormat, SampleId, Sideband, Writer};

use crate::machine::PMU_FOLDER;
use crate::{AuxMemory, Control, Descriptor, Errno, Host, LoadedBpf, RingMemory, Stop, Subject, cpu_list};

const PAGE: usize = 4096;

type Rule = Box<dyn Fn(&Opened) -> Option<Errno> + Send>;

/// An event that was opened.
#[derive(Clone, Debug)]
pub struct Opened {
    /// Its attr, as given.
    pub attr: Attr,
    /// Whom it watches.
    pub subject: Subject,
    /// Where.
    pub cpu: Option<u32>,
    /// Its group's leader.
    pub leader: Option<Descriptor>,
    /// Its own number.
    pub descriptor: Descriptor,
    /// Its id.
    pub id: u64,
    /// Whether it counts now.
    pub is_enabled: bool,
    /// Its filter.
    pub filter: Option<String>,
    ring: Option<Arc<Mutex<RingState>>>,
    lost: u64,
}

#[derive(Debug, Default)]
struct RingState {
    bytes: Vec<u8>,
    head: u64,
    tail: u64,
    /// The AUX ring that goes with a data ring.
    aux: Option<Arc<Mutex<RingState>>>,
    is_overwritten: bool,
}

impl RingState {
    fn shared(pages: usize, is_overwritten: bool) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self { bytes: vec![0; pages * PAGE], is_overwritten, ..Self::default() }))
    }

    fn room(&self) -> usize {
        if self.is_overwritten { usize::MAX } else { self.bytes.len() - 1 - (self.head - self.tail) as usize }
    }

    fn append(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            let offset = self.head as usize % self.bytes.len();
            self.bytes[offset] = byte;
            self.head += 1;
        }
        if self.is_overwritten {
            self.head %= self.bytes.len() as u64;
        }
    }
}

#[derive(Default)]
struct State {
    files: BTreeMap<String, Vec<u8>>,
    rules: Vec<Rule>,
    counts: Option<fn(&Opened) -> [u64; 3]>,
    after_opening: Option<fn(&Fake, &Opened)>,
    events: BTreeMap<i32, Opened>,
    opened: i32,
    exited: Vec<i32>,
    ring_pages: Option<usize>,
    descriptors: Option<(usize, usize)>,
    /// `None` if the user may not read them.
    bpf: Option<Vec<LoadedBpf>>,
}

/// A kernel that does what a test has described.
#[derive(Default)]
pub struct Fake(Mutex<State>);

impl Fake {
    /// A machine with these CPUs online, and software events only.
    pub fn new(cpus: &str) -> Arc<Self> {
        let fake = Arc::new(Self::default());
        fake.file("/sys/devices/system/cpu/online", cpus).file("/proc/sys/kernel/perf_event_paranoid", "2");
        fake.file("/proc/sys/kernel/perf_event_max_sample_rate", "100000").pmu("software", 1, &[]);
        fake
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no test panics inside the fake")
    }

    /// Adds or replaces a file.
    pub fn file(&self, path: &str, content: &str) -> &Self {
        self.state().files.insert(path.into(), content.into());
        self
    }

    /// Adds a PMU, with more files in its folder.
    pub fn pmu(&self, name: &str, kind: u32, files: &[(&str, &str)]) -> &Self {
        for (file, content) in files {
            self.file(&format!("{PMU_FOLDER}/{name}/{file}"), content);
        }
        self.file(&format!("{PMU_FOLDER}/{name}/type"), &kind.to_string())
    }

    /// Adds a reason to refuse events. Rules apply in the order given.
    pub fn refuse(&self, rule: impl Fn(&Opened) -> Option<Errno> + Send + 'static) -> &Self {
        self.state().rules.push(Box::new(rule));
        self
    }

    /// Decides what each event reads: its count, the time enabled and the time running.
    pub fn count(&self, reading: fn(&Opened) -> [u64; 3]) {
        self.state().counts = Some(reading);
    }

    /// Lets the machine change while events are being opened.
    pub fn after_opening(&self, change: fn(&Self, &Opened)) {
        self.state().after_opening = Some(change);
    }

    /// Refuses rings of more pages.
    pub fn limit_ring_pages(&self, pages: usize) {
        self.state().ring_pages = Some(pages);
    }

    /// Limits the number of open events.
    pub fn limit_descriptors(&self, soft: usize, hard: usize) {
        self.state().descriptors = Some((soft, hard));
    }

    /// Lets the user read BPF programs, and says which are loaded. No record tells of it.
    pub fn set_bpf_programs(&self, programs: &[LoadedBpf]) {
        self.state().bpf = Some(programs.into());
    }

    /// Ends a thread.
    pub fn exit(&self, tid: i32) {
        self.state().exited.push(tid);
    }

    /// The events that are open, oldest first.
    pub fn events(&self) -> Vec<Opened> {
        self.state().events.values().cloned().collect()
    }

    /// Writes a record to an enabled event's ring. False if it was not written; no room counts as a loss.
    pub fn emit(&self, event: Descriptor, record: &[u8]) -> bool {
        let mut state = self.state();
        let Some(event) = state.events.get_mut(&event.0).filter(|event| event.is_enabled) else {
            return false;
        };
        let Some(mut ring) = event.ring.as_ref().and_then(|ring| ring.lock().ok()) else { return false };
        if record.len() > ring.room() {
            event.lost += 1;
            return false;
        }
        ring.append(record);
        true
    }

    /// Writes trace to an enabled event's AUX ring, and returns how much. As the kernel does, it tells of that in
    /// an AUX record unless the ring is overwritten, and turns the event off if the ring is too full for it all.
    pub fn trace(&self, event: Descriptor, trace: &[u8], trailer: &SampleId) -> usize {
        let mut state = self.state();
        let Some(event) = state.events.get_mut(&event.0).filter(|event| event.is_enabled) else { return 0 };
        let mut ring = event.ring.as_ref().expect("a ring").lock().unwrap();
        let aux = ring.aux.clone().expect("an AUX ring");
        let mut aux = aux.lock().unwrap();
        let (offset, len) = (aux.head, trace.len().min(aux.room()));
        aux.append(&trace[..len]);
        event.is_enabled = len == trace.len();
        let body =
            Sideband::Aux { offset, size: len as u64, flags: if event.is_enabled { 0 } else { TRUNCATED } };
        let mut record = Vec::new();
        assert!(body.write(
            &SampleId { id: event.id, ..*trailer },
            &event.attr,
            ByteOrder::NATIVE,
            &mut record
        ));
        if !aux.is_overwritten && record.len() <= ring.room() {
            ring.append(&record);
        }
        len
    }

    /// Whether everything in an event's rings has been read, but for what is overwritten.
    pub fn is_drained(&self, event: Descriptor) -> bool {
        let is_empty = |ring: &RingState| ring.is_overwritten || ring.head == ring.tail;
        let Some(ring) = self.state().events.get(&event.0).and_then(|event| event.ring.clone()) else {
            return true;
        };
        let ring = ring.lock().unwrap();
        is_empty(&ring) && ring.aux.as_ref().is_none_or(|aux| is_empty(&aux.lock().unwrap()))
    }

    /// As the kernel does, finds the PMU by the type or the extended type, and checks that it has the CPU.
    fn has_pmu_for(&self, attr: &Attr, cpu: Option<u32>) -> bool {
        let is_generic = [EventType::HARDWARE, EventType::HW_CACHE].contains(&attr.kind);
        let wanted = if is_generic { (attr.config >> 32) as u32 } else { attr.kind.0 };
        self.list(PMU_FOLDER).unwrap_or_default().iter().any(|name| {
            let file = |file: &str| self.text(&format!("{PMU_FOLDER}/{name}/{file}"));
            let cpus = file("cpus").and_then(|list| cpu_list::parse(&list));
            let is_core = name == "cpu" || cpus.is_some();
            (file("type") == Some(wanted.to_string()) || wanted == 0 && is_core)
                && cpus.zip(cpu).is_none_or(|(cpus, cpu)| cpus.contains(&cpu))
        })
    }
}

impl Host for Fake {
    fn open_file(&self, path: &str) -> io::Result<Box<dyn BufRead>> {
        Ok(Box::new(Cursor::new(self.state().files.get(path).cloned().ok_or(io::ErrorKind::NotFound)?)))
    }

    fn list(&self, path: &str) -> io::Result<Vec<String>> {
        let state = self.state();
        let below = state.files.keys().filter_map(|file| file.strip_prefix(path)?.strip_prefix('/'));
        let mut names: Vec<_> = below.filter_map(|rest| rest.split('/').next()).map(String::from).collect();
        names.sort_unstable();
        names.dedup();
        if names.is_empty() { Err(io::ErrorKind::NotFound.into()) } else { Ok(names) }
    }

    fn keep_past_exit(&self, _events: &[Descriptor]) {}

    fn mount_tracefs(&self) -> Result<String, Errno> {
        Err(Errno::PERM)
    }

    fn page_size(&self) -> usize {
        PAGE
    }

    fn raise_descriptor_limit(&self) -> bool {
        self.state().descriptors.as_mut().is_some_and(|(soft, hard)| std::mem::replace(soft, *hard) < *hard)
    }

    /// A described machine's threads have no memory.
    fn read_memory(&self, _tid: i32, _address: u64, _out: &mut [u8]) -> Result<usize, Errno> {
        Err(Errno::SRCH)
    }

    fn raise_lock_limit(&self) -> bool {
        false
    }

    fn open_event(
        &self,
        attr: &Attr,
        subject: &Subject,
        cpu: Option<u32>,
        leader: Option<Descriptor>,
    ) -> Result<Descriptor, Errno> {
        let has_pmu = self.has_pmu_for(attr, cpu);
        let mut state = self.state();
        state.opened += 1;
        let (descriptor, id) = (Descriptor(state.opened), 1000 + state.opened as u64);
        let (attr, subject, is_enabled) =
            (attr.clone(), subject.clone(), !attr.flags.contains(AttrFlags::DISABLED));
        let event = Opened {
            attr,
            subject,
            cpu,
            leader,
            descriptor,
            id,
            is_enabled,
            filter: None,
            ring: None,
            lost: 0,
        };
        let refusal = match event.subject {
            _ if state.descriptors.is_some_and(|(soft, _)| state.events.len() >= soft) => Some(Errno::MFILE),
            Subject::Thread(tid) if state.exited.contains(&tid) => Some(Errno::SRCH),
            Subject::Everything if cpu.is_none() => Some(Errno::INVAL),
            _ => state.rules.iter().find_map(|rule| rule(&event)).or((!has_pmu).then_some(Errno::NOENT)),
        };
        refusal.map_or(Ok(()), Err)?;
        state.events.insert(descriptor.0, event.clone());
        let change = state.after_opening;
        drop(state);
        change.inspect(|change| change(self, &event));
        Ok(descriptor)
    }

    fn event_id(&self, event: Descriptor) -> Result<u64, Errno> {
        Ok(self.state().events.get(&event.0).ok_or(Errno::BADF)?.id)
    }

    fn control(&self, event: Descriptor, request: Control) -> Result<(), Errno> {
        let mut state = self.state();
        let mut changed = state.events.get(&event.0).ok_or(Errno::BADF)?.clone();
        match request {
            Control::Enable => changed.is_enabled = true,
            Control::Disable => changed.is_enabled = false,
            Control::OutputTo(other) => {
                let other = state.events.get(&other.0).filter(|other| other.cpu == changed.cpu);
                changed.ring = Some(other.and_then(|other| other.ring.clone()).ok_or(Errno::INVAL)?);
            }
        }
        state.events.insert(event.0, changed);
        Ok(())
    }

    fn read_event(&self, event: Descriptor, out: &mut [u8]) -> Result<usize, Errno> {
        let event = self.state().events.get(&event.0).cloned().ok_or(Errno::BADF)?;
        let mut bytes = Vec::new();
        let mut w = Writer::new(&mut bytes, ByteOrder::NATIVE);
        let [value, enabled, running] = self.state().counts.map_or([0; 3], |reading| reading(&event));
        w.u64(value);
        let times = [(ReadFormat::TOTAL_TIME_ENABLED, enabled), (ReadFormat::TOTAL_TIME_RUNNING, running)];
        for (field, value) in
            times.into_iter().chain([(ReadFormat::ID, event.id), (ReadFormat::LOST, event.lost)])
        {
            if event.attr.read_format.contains(field) {
                w.u64(value);
            }
        }
        out[..bytes.len()].copy_from_slice(&bytes);
        Ok(bytes.len())
    }

    fn map_ring(&self, event: Descriptor, pages: usize) -> Result<Box<dyn RingMemory>, Errno> {
        let mut state = self.state();
        if !pages.is_power_of_two() {
            return Err(Errno::INVAL);
        }
        if state.ring_pages.is_some_and(|limit| pages > limit) {
            return Err(Errno::PERM);
        }
        let ring = RingState::shared(pages, false);
        state.events.get_mut(&event.0).ok_or(Errno::BADF)?.ring = Some(ring.clone());
        Ok(Box::new(ring))
    }

    fn map_aux(
        &self,
        event: Descriptor,
        data_pages: usize,
        pages: usize,
        is_overwritten: bool,
    ) -> Result<Box<dyn AuxMemory>, Errno> {
        let state = self.state();
        let ring = state.events.get(&event.0).ok_or(Errno::BADF)?.ring.as_ref().ok_or(Errno::INVAL)?;
        let is_owner = |other: &&Opened| other.ring.as_ref().is_some_and(|other| Arc::ptr_eq(other, ring));
        let owner = state.events.values().find(is_owner).map(|owner| owner.descriptor);
        let mut ring = ring.lock().unwrap();
        if owner != Some(event) || !pages.is_power_of_two() || ring.bytes.len() != data_pages * PAGE {
            return Err(Errno::INVAL);
        }
        if state.ring_pages.is_some_and(|limit| data_pages + pages > limit) {
            return Err(Errno::PERM);
        }
        Ok(Box::new(ring.aux.insert(RingState::shared(pages, is_overwritten)).clone()))
    }

    fn set_filter(&self, event: Descriptor, filter: &str) -> Result<(), Errno> {
        self.state().events.get_mut(&event.0).ok_or(Errno::BADF)?.filter = Some(filter.into());
        Ok(())
    }

    fn wait(&self, events: &[Descriptor], _: &Stop, timeout: Duration) -> Vec<bool> {
        std::thread::sleep(timeout.min(Duration::from_millis(1)));
        let state = self.state();
        let has_ended =
            |event: &Opened| matches!(event.subject, Subject::Thread(tid) if state.exited.contains(&tid));
        events.iter().map(|event| state.events.get(&event.0).is_none_or(has_ended)).collect()
    }

    fn next_bpf_program(&self, after: u32) -> Result<u32, Errno> {
        let state = self.state();
        let ids = state.bpf.as_ref().ok_or(Errno::PERM)?.iter().map(|loaded| loaded.program.id());
        ids.filter(|&id| id > after).min().ok_or(Errno::NOENT)
    }

    fn bpf_program(&self, id: u32, wants_types: &dyn Fn(u32) -> bool) -> Result<LoadedBpf, Errno> {
        let found = self.state().bpf.iter().flatten().find(|loaded| loaded.program.id() == id).cloned();
        let LoadedBpf { program, types } = found.ok_or(Errno::NOENT)?;
        Ok(LoadedBpf { types: types.filter(|_| wants_types(program.types_id())), program })
    }

    fn close(&self, event: Descriptor) {
        self.state().events.remove(&event.0);
    }
}

impl RingMemory for Arc<Mutex<RingState>> {
    fn size(&self) -> usize {
        self.lock().unwrap().bytes.len()
    }

    fn head(&self) -> u64 {
        self.lock().unwrap().head
    }

    fn copy(&self, offset: usize, out: &mut [u8]) {
        out.copy_from_slice(&self.lock().unwrap().bytes[offset..][..out.len()]);
    }

    fn release(&mut self, tail: u64) {
        self.lock().unwrap().tail = tail;
    }
}

/// A described machine's counter is its clock, and has not reached the bits that TSC packets lack.
impl AuxMemory for Arc<Mutex<RingState>> {
    fn conversion(&self) -> Option<TscConversion> {
        Some(TscConversion { shift: 0, mult: 1, zero: 0 })
    }

    fn counter(&self) -> u64 {
        1 << 50
    }
}
