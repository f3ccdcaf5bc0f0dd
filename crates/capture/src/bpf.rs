//! Follows every BPF program on the machine, and fetches its code while it is still loaded.
//!
//! The kernel tells a task's events only of that task's own loads, and their rings are read too seldom for a
//! brief program. So this has an event and a ring of its own on each CPU, and a thread that each record wakes.
//! Whoever reads those rings also fetches, so that a program is described before the record of its load.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem};

use ferf_abi::bpf::{self, Catalog, Program};
use ferf_abi::sideband::Ksymbol;
use ferf_abi::{Attr, AttrFlags, ByteOrder, Event, Records, SampleId, SampleType, Sideband};
use ferf_events::Plan;
use ferf_host::{Errno, Handle, Host, LoadedBpf, Ring, Stop, Subject, machine};
use ferf_kernel_types::Btf;

const ORDER: ByteOrder = ByteOrder::NATIVE;
const FLAGS: AttrFlags = AttrFlags::KSYMBOL.union(AttrFlags::BPF_EVENT);
/// The rings share this much, within the bounds for one. The largest program's symbols fill the smallest.
const ALL_RINGS: usize = 1 << 20;
const RING_SIZES: (usize, usize) = (32 << 10, 128 << 10);

/// The open events, and what they have told.
pub(crate) struct BpfEvents {
    host: Arc<dyn Host>,
    attr: Attr,
    rings: Vec<(Ring, Handle)>,
    buffer: Vec<u8>,
    /// The recording's event, as whose records these are passed on.
    owner: Event,
    /// The programs that are loaded.
    live: Catalog,
    out: Vec<u8>,
}

/// The thread that reads [`BpfEvents`]. It ends when this is dropped.
pub(crate) struct BpfWatch {
    events: Arc<Mutex<BpfEvents>>,
    stop: Stop,
    thread: Option<JoinHandle<()>>,
}

impl BpfEvents {
    /// Takes over the kernel's symbols from `plan`, if that samples the kernel and this user may read programs.
    pub fn open(host: &Arc<dyn Host>, plan: &mut Plan) -> Option<Self> {
        let sampling =
            &plan.events().find(|event| !event.attr.flags.contains(AttrFlags::EXCLUDE_KERNEL))?.attr;
        if host.next_bpf_program(0).is_err_and(|errno| errno != Errno::NOENT) {
            return None;
        }
        let mut attr = ferf_events::harmless_attr();
        attr.flags.remove(AttrFlags::DISABLED);
        attr.flags |=
            FLAGS | AttrFlags::WATERMARK | AttrFlags::SAMPLE_ID_ALL | sampling.flags & AttrFlags::USE_CLOCKID;
        attr.sample_type = SampleType::TID | SampleType::TIME | SampleType::CPU;
        (attr.clockid, attr.wakeup_events) = (sampling.clockid, 1);
        let cpus = machine::online_cpus(&**host);
        let size = (ALL_RINGS / cpus.len().max(1)).clamp(RING_SIZES.0, RING_SIZES.1);
        let open = |cpu| {
            let event = Handle::open(host, &attr, &Subject::Everything, Some(cpu), None).ok()?;
            Some((event.map_ring(size.div_ceil(host.page_size()).next_power_of_two()).ok()?, event))
        };
        let rings = cpus.into_iter().map(open).collect::<Option<_>>()?;
        plan.events_mut().for_each(|event| event.attr.flags.remove(FLAGS));
        let (buffer, owner, live, out) = Default::default();
        Some(Self { host: host.clone(), attr, rings, buffer, owner, live, out })
    }

    /// Appends the programs that are loaded already to `first`, and starts to follow. The recording's events are
    /// marked as giving the records.
    pub fn watch(mut self, events: &mut [Event], first: &mut Vec<u8>) -> io::Result<BpfWatch> {
        let tracking = events.iter_mut().filter(|event| event.attr.flags.contains(AttrFlags::COMM));
        tracking.for_each(|event| event.attr.flags |= FLAGS);
        self.owner = events[0].clone();
        self.take_stock(&SampleId::default());
        first.append(&mut self.out);

        let mut awaited: Vec<_> = self.rings.iter().map(|(_, event)| event.descriptor()).collect();
        let (host, stop, events) = (self.host.clone(), Stop::new()?, Arc::new(Mutex::new(self)));
        let (own_stop, own_events) = (stop.clone(), events.clone());
        let follow = move || {
            ferf_host::wake_punctually();
            while !own_stop.is_raised() {
                let mut has_ended = host.wait(&awaited, &own_stop, Duration::from_secs(1)).into_iter();
                awaited.retain(|_| has_ended.next() != Some(true));
                lock(&own_events).read();
            }
        };
        let thread = Some(thread::Builder::new().name("ferf-bpf".into()).spawn(follow)?);
        Ok(BpfWatch { events, stop, thread })
    }

    fn read(&mut self) {
        let mut buffer = mem::take(&mut self.buffer);
        let len = self.rings.iter_mut().fold(0, |len, (ring, _)| ring.drain(&mut buffer, len));
        let id = self.owner.ids.first().copied().unwrap_or(0);
        let parse = |(_, record)| {
            let trailer = SampleId::parse(&record, &self.attr).ok()?;
            Some((SampleId { id, stream_id: id, ..trailer }, Sideband::parse(&record).ok()??))
        };
        let mut records: Vec<_> = Records::new(&buffer[..len], ORDER).filter_map(parse).collect();
        records.sort_by_key(|(trailer, _)| trailer.time);
        let mut has_lost = false;
        for (trailer, body) in &records {
            match *body {
                Sideband::Lost { .. } => has_lost = true,
                Sideband::BpfEvent { kind: bpf::LOAD, id, .. } => _ = self.fetch(id),
                Sideband::BpfEvent { kind: bpf::UNLOAD, id, .. } => self.live.remove(id),
                _ => {}
            }
            if !matches!(body, Sideband::Lost { .. }) {
                self.write(body, trailer);
            }
        }
        if let Some((newest, _)) = records.last().filter(|_| has_lost) {
            self.take_stock(newest);
        }
        self.buffer = buffer;
    }

    /// Writes the records that would have told how the loaded programs differ from those that are known.
    fn take_stock(&mut self, trailer: &SampleId) {
        let next = |after: &u32| self.host.next_bpf_program(*after).ok();
        let loaded: Vec<_> = std::iter::successors(next(&0), next).collect();
        let known = self.live.programs().values();
        let gone: Vec<_> =
            known.filter(|program| loaded.binary_search(&program.id()).is_err()).cloned().collect();
        for program in gone {
            self.announce(&program, bpf::UNLOAD, trailer);
            self.live.remove(program.id());
        }
        for id in loaded {
            if let Some(program) = self.fetch(id) {
                self.announce(&program, bpf::LOAD, trailer);
            }
        }
    }

    /// Describes a program, unless it is known or gone.
    fn fetch(&mut self, id: u32) -> Option<Arc<Program>> {
        if self.live.programs().contains_key(&id) {
            return None;
        }
        let LoadedBpf { program, types } =
            self.host.bpf_program(id, &|id| !self.live.types().contains_key(&id)).ok()?;
        // One that is interpreted, or whose addresses are hidden, has nothing that a sample could fall in.
        program.functions().ok()?.first().filter(|function| function.size != 0)?;
        self.live.add(program, types, ORDER, &mut self.out);
        self.live.programs().get(&id).cloned()
    }

    fn announce(&mut self, program: &Program, kind: u16, trailer: &SampleId) {
        let types = self.live.types().get(&program.types_id()).cloned();
        let names = types.as_deref().and_then(Btf::parse).map(|btf| btf.type_names());
        for function in program.functions().unwrap_or_default() {
            let declared = names.as_ref().zip(function.type_id).and_then(|(names, id)| names.get(id));
            let Ok(name) = &program.symbol_name(&function, declared) else { continue };
            let (addr, len, flags) = (function.address, function.size, (kind == bpf::UNLOAD).into());
            self.write(
                &Sideband::Ksymbol(Ksymbol { addr, len, kind: bpf::SYMBOL_KIND, flags, name }),
                trailer,
            );
        }
        self.write(&Sideband::BpfEvent { kind, flags: 0, id: program.id(), tag: program.tag() }, trailer);
    }

    fn write(&mut self, body: &Sideband<'_>, trailer: &SampleId) {
        // Names are far shorter than a record.
        let _ = body.write(trailer, &self.owner.attr, ORDER, &mut self.out);
    }
}

fn lock(events: &Mutex<BpfEvents>) -> MutexGuard<'_, BpfEvents> {
    events.lock().unwrap_or_else(PoisonError::into_inner)
}

impl BpfWatch {
    /// Appends the records of everything that has happened so far.
    pub fn take(&self, out: &mut Vec<u8>) {
        let mut events = lock(&self.events);
        events.read();
        out.append(&mut events.out);
    }
}

impl Drop for BpfWatch {
    fn drop(&mut self) {
        self.stop.raise();
        self.thread.take().map(JoinHandle::join);
    }
}
