//! Sessions on described machines: the ladder, refusals, threads that come and go, and losses.

use std::sync::Arc;

use ferf_abi::sideband::{Comm, FileIdentity, Task};
use ferf_abi::{
    AttrFlags, ByteOrder, Chunk, EventType, ReadFormat, Record, RecordType, Records, SampleId, Sideband,
    Source, bpf,
};
use ferf_capture::{Mapped, Options, Session, Target};
use ferf_events::{CallGraph, Plan, Sampling};
use ferf_host::fake::{Fake, Opened};
use ferf_host::{Errno, LoadedBpf, Stop, Subject};

const ORDER: ByteOrder = ByteOrder::NATIVE;
const COMMAND: Target = Target::Command(7);
const ALL_CPUS: Target = Target::Cpus { cpus: None, cgroups: Vec::new() };

struct Setup {
    fake: Arc<Fake>,
    sampling: Sampling,
    options: Options,
    stop: Stop,
}

impl Setup {
    fn new(cpus: &str) -> Self {
        let fake = Fake::new(cpus);
        fake.file("/proc/kallsyms", "ffff0000 T _text\n");
        let sampling = Sampling { sideband: AttrFlags::BUILD_ID, ..Default::default() };
        Self {
            fake,
            sampling,
            options: Options { inherits: true, ..Default::default() },
            stop: Stop::new().unwrap(),
        }
    }

    fn apple() -> Self {
        let setup = Self::new("0-3");
        for (name, kind, cpus) in [("apple_icestorm_pmu", 8, "0-1"), ("apple_firestorm_pmu", 9, "2-3")] {
            let files = [("cpus", cpus), ("format/event", "config:0-7"), ("events/cycles", "event=0x02")];
            setup.fake.pmu(name, kind, &files);
        }
        setup
    }

    fn open(&self, events: &[&str], target: &Target) -> Result<Session, String> {
        let specs: Vec<_> = events.iter().flat_map(|text| ferf_events::parse(text).unwrap()).collect();
        let mut plan = Plan::resolve(&*self.fake, &specs).unwrap();
        let has_separate_sideband = matches!(target, Target::Cpus { .. });
        Sampling { has_separate_sideband, ..self.sampling.clone() }.apply(&mut plan);
        Session::open(self.fake.clone(), plan, target, &self.options, self.stop.clone())
            .map_err(|error| error.to_string())
    }

    fn refusal(&self, events: &[&str], target: &Target) -> String {
        self.open(events, target).err().unwrap()
    }

    fn refuse(&self, errno: Errno, when: fn(&Opened) -> bool) {
        self.fake.refuse(move |event| when(event).then_some(errno));
    }

    fn add_threads(&self, tids: impl IntoIterator<Item = i32>) {
        self.fake.file("/proc/7/status", "Tgid:\t7\nPPid:\t1\n");
        for tid in tids {
            self.fake.file(&format!("/proc/7/task/{tid}/comm"), "worker\n");
        }
    }

    fn rest_of(&self, session: &mut Session) -> Vec<u8> {
        self.stop.raise();
        let (mut chunk, mut records) = (Chunk::default(), Vec::new());
        while session.fill(&mut chunk).unwrap() {
            records.extend_from_slice(chunk.bytes());
        }
        records
    }
}

fn names(session: &Session) -> Vec<&str> {
    session.description().events.iter().map(|event| event.name.as_str()).collect()
}

fn has(event: &Opened, flag: AttrFlags) -> bool {
    event.attr.flags.contains(flag)
}

fn sideband(records: &[u8]) -> impl Iterator<Item = Sideband<'_>> {
    Records::new(records, ORDER).filter_map(|(_, record)| Sideband::parse(&record).unwrap())
}

fn record_of(event: &Opened, body: Sideband<'_>) -> Vec<u8> {
    let mut record = Vec::new();
    assert!(body.write(&SampleId { id: event.id, ..Default::default() }, &event.attr, ORDER, &mut record));
    record
}

#[test]
fn an_ordinary_user_without_a_pmu_gets_the_clock_in_user_space() {
    let setup = Setup::new("0,2");
    setup.refuse(Errno::ACCESS, |event| !has(event, AttrFlags::EXCLUDE_KERNEL));
    let session = setup.open(&[], &COMMAND).unwrap();
    assert_eq!(names(&session), ["cpu-clock:u"]);
    assert!(session.notices()[0].contains("user space") && session.notices()[1].contains("CPU clock"));
    assert_eq!(setup.fake.events().iter().map(|event| event.cpu).collect::<Vec<_>>(), [Some(0), Some(2)]);
}

#[test]
fn apple_cores_are_all_sampled_with_the_guest_excluded() {
    let setup = Setup::apple();
    setup
        .refuse(Errno::OPNOTSUPP, |event| !has(event, AttrFlags::EXCLUDE_GUEST) || event.attr.precise_ip > 1);
    let session = setup.open(&[], &COMMAND).unwrap();
    assert_eq!(names(&session), ["apple_icestorm_pmu/cycles/P", "apple_firestorm_pmu/cycles/P", "dummy:u"]);
    let (sideband, cycles): (Vec<_>, Vec<_>) =
        setup.fake.events().into_iter().partition(|event| has(event, AttrFlags::MMAP));
    let cycles: Vec<_> = cycles
        .iter()
        .map(|event| (event.cpu.unwrap(), event.attr.config >> 32, event.attr.precise_ip))
        .collect();
    assert_eq!(cycles, [(0, 8, 1), (1, 8, 1), (2, 9, 1), (3, 9, 1)]);
    assert_eq!(sideband.len(), 4);
}

#[test]
fn without_extended_types_each_pmu_gets_its_own_code() {
    let setup = Setup::apple();
    setup.refuse(Errno::NOENT, |event| event.attr.config >> 32 != 0);
    let session = setup.open(&["cycles"], &COMMAND).unwrap();
    let codes = session.description().events[..2].iter().map(|event| (event.attr.kind.0, event.attr.config));
    assert_eq!(codes.collect::<Vec<_>>(), [(8, 2), (9, 2)]);
}

#[test]
fn alder_lake_splits_a_group_and_skips_offline_cpus() {
    let setup = Setup::new("0,2");
    setup.fake.pmu("cpu_core", 4, &[("cpus", "0")]).pmu("cpu_atom", 8, &[("cpus", "2")]);
    let _session = setup.open(&["{cycles,instructions}"], &COMMAND).unwrap();
    let events = setup.fake.events().into_iter().filter(|event| event.attr.kind == EventType::HARDWARE);
    let opened: Vec<_> =
        events.map(|event| (event.attr.config >> 32, event.cpu, event.leader.is_some())).collect();
    assert_eq!(opened, [(4, Some(0), false), (4, Some(0), true), (8, Some(2), false), (8, Some(2), true)]);
}

#[test]
fn uncore_pmus_are_opened_once_in_each_socket() {
    let setup = Setup::new("0,2-3");
    for (name, kind) in [("amd_umc_0", 20), ("amd_umc_1", 21)] {
        setup.fake.pmu(name, kind, &[("cpumask", "0,2"), ("format/event", "config:0-7")]);
    }
    let _session = setup.open(&["amd_umc/event=10/"], &ALL_CPUS).unwrap();
    let events = setup.fake.events().into_iter().filter(|event| event.attr.kind != EventType::SOFTWARE);
    let opened: Vec<_> = events.map(|event| (event.attr.kind.0, event.cpu.unwrap())).collect();
    assert_eq!(opened, [(20, 0), (20, 2), (21, 0), (21, 2)]);
}

#[test]
fn chosen_cpus_leave_out_the_other_kind_of_core() {
    let (setup, target) = (Setup::apple(), Target::Cpus { cpus: Some(vec![3]), cgroups: Vec::new() });
    assert_eq!(names(&setup.open(&["cycles"], &target).unwrap()), ["apple_firestorm_pmu/cycles/", "dummy:u"]);
    assert!(setup.refusal(&["apple_icestorm_pmu/cycles/"], &target).contains("none of the chosen CPUs"));
}

#[test]
fn an_old_kernel_loses_only_what_it_lacks() {
    let setup = Setup::new("0");
    setup.refuse(Errno::INVAL, |event| {
        event.attr.read_format.contains(ReadFormat::LOST) || has(event, AttrFlags::BUILD_ID)
    });
    setup.fake.file("/proc/sys/kernel/perf_event_max_sample_rate", "1000");
    let _session = setup.open(&["cpu-clock"], &COMMAND).unwrap();
    let event = &setup.fake.events()[0];
    assert!(has(event, AttrFlags::KSYMBOL | AttrFlags::INHERIT) && !has(event, AttrFlags::BUILD_ID));
    assert_eq!((event.attr.read_format, event.attr.sample_period), (ReadFormat::ID, 1000));
}

#[test]
fn only_a_weak_group_is_broken_up() {
    let setup = Setup::new("0");
    setup.fake.pmu("cpu", 4, &[]);
    setup.refuse(Errno::INVAL, |event| event.leader.is_some());
    assert!(setup.refusal(&["{cycles,instructions}"], &COMMAND).contains("does not fit in its group"));
    let session = setup.open(&["{cycles,instructions}:W"], &COMMAND).unwrap();
    assert!(session.description().events.iter().all(|event| event.group.is_none()));
    assert!(setup.fake.events().iter().all(|event| has(event, AttrFlags::ENABLE_ON_EXEC)));
}

#[test]
fn limits_are_raised_or_worked_within() {
    let mut setup = Setup::new("0-1");
    setup.sampling.call_graph = Some(CallGraph::StackCopy { registers: 1, bytes: 32768 });
    setup.add_threads(7..507);
    let target = Target::Processes(vec![7]);
    setup.fake.limit_descriptors(100, 400);
    assert!(setup.refusal(&["cpu-clock"], &target).contains("need 1000 file descriptors"));
    setup.fake.limit_descriptors(100, 600);
    let session = setup.open(&["cpu-clock"], &target).unwrap();
    assert!(session.notices()[0].contains("start later are not recorded"));
    assert_eq!(session.description().events[0].ids.len(), 500);
    drop(session);
    setup.fake.limit_descriptors(100, 2000);
    setup.fake.limit_ring_pages(8);
    assert!(setup.refusal(&["cpu-clock"], &target).contains("perf_event_mlock_kb"));
    setup.fake.limit_ring_pages(128);
    let session = setup.open(&["cpu-clock"], &target).unwrap();
    let event = &session.description().events[0];
    assert_eq!((event.ids.len(), event.attr.wakeup_events), (1000, 128 << 10));
}

#[test]
fn refusals_name_their_cause() {
    let case = |errno, when, status: &str, paranoid: &str, event: &str, target: &Target, cause: &str| {
        let setup = Setup::new("0");
        setup.fake.file("/proc/self/status", status).file("/proc/sys/kernel/perf_event_paranoid", paranoid);
        setup.fake.pmu("cpu", 4, &[]);
        setup.refuse(errno, when);
        let message = setup.refusal(&[event], target);
        assert!(message.contains(cause), "{message}");
    };
    let (user, root) = ("CapEff:\t0\nSeccomp:\t0", "CapEff:\t1ffffffffff\nSeccomp:\t0");
    case(Errno::PERM, |_| true, "CapEff:\t0\nSeccomp:\t2", "2", "cs", &COMMAND, "seccomp");
    case(Errno::ACCESS, |_| true, user, "3", "cs", &COMMAND, "paranoid=2");
    case(Errno::NOSYS, |_| true, "Seccomp:\t2", "2", "cs", &COMMAND, "seccomp");
    case(Errno::NOSYS, |_| true, user, "2", "cs", &COMMAND, "CONFIG_PERF_EVENTS");
    let (perfmon, filtered) = ("CapEff:\t4000000000", "CapEff:\t0\nSeccomp:\t2");
    case(
        Errno::ACCESS,
        |_| true,
        filtered,
        "4",
        "cs",
        &COMMAND,
        "it is 4; run 'sudo sysctl kernel.perf_event_paranoid=2'",
    );
    case(Errno::ACCESS, |_| true, perfmon, "3", "cs", &COMMAND, "with CAP_SYS_ADMIN");
    case(Errno::ACCESS, |_| true, perfmon, "2", "cs", &COMMAND, "security module");
    case(Errno::ACCESS, |_| true, user, "4", "cs:k", &COMMAND, "paranoid=1");
    case(Errno::ACCESS, |_| true, perfmon, "4", "cs", &ALL_CPUS, "paranoid=0");
    case(Errno::ACCESS, |_| true, root, "2", "cs", &COMMAND, "security module");
    case(
        Errno::ACCESS,
        |event| event.subject == Subject::Everything,
        user,
        "2",
        "cs",
        &ALL_CPUS,
        "paranoid=0",
    );
    case(
        Errno::ACCESS,
        |event| !has(event, AttrFlags::EXCLUDE_KERNEL),
        user,
        "2",
        "cs:k",
        &COMMAND,
        "paranoid=1",
    );
    case(
        Errno::ACCESS,
        |event| event.subject == Subject::Thread(7),
        user,
        "2",
        "cs",
        &COMMAND,
        "another user",
    );
    case(Errno::OPNOTSUPP, |event| event.attr.precise_ip > 0, root, "2", "cycles:pp", &COMMAND, "precisely");
    case(
        Errno::NOENT,
        |event| event.attr.kind == EventType::HARDWARE,
        root,
        "2",
        "branches",
        &COMMAND,
        "not have",
    );
    assert!(Setup::new("0").refusal(&["instructions"], &COMMAND).contains("no hardware PMU"));
}

#[test]
fn threads_that_come_and_go_are_each_followed_once() {
    let setup = Setup::new("0");
    setup.add_threads([7, 8, 9]);
    setup.fake.exit(8);
    // Thread 9 is attached when it makes 10 and 12, though it may have begun 10 before. Nothing saw 11 start.
    setup.fake.after_opening(|fake, event| {
        if event.subject == Subject::Thread(7) {
            let parent = fake.events().into_iter().find(|event| event.subject == Subject::Thread(9)).unwrap();
            for tid in [10, 12] {
                let fork = Task { pid: 7, ppid: 7, tid, ptid: 9, time: tid as u64, is_exec: false };
                assert!(fake.emit(parent.descriptor, &record_of(&parent, Sideband::Fork(fork))));
            }
            (10..=12).for_each(|tid| _ = fake.file(&format!("/proc/7/task/{tid}/comm"), "late"));
        }
    });
    let mut session = setup.open(&["cpu-clock"], &Target::Processes(vec![7])).unwrap();
    let attached = setup.fake.events().into_iter().filter(|event| has(event, AttrFlags::TASK));
    assert_eq!(attached.map(|event| event.subject).collect::<Vec<_>>(), [9, 7, 11, 10].map(Subject::Thread));

    // Thread 10 did inherit, and so reports through its parent's event as well as its own.
    for event in setup.fake.events() {
        if let Subject::Thread(owner @ (9 | 10)) = event.subject {
            for tid in [owner, 10, 10] {
                let mut record = Vec::new();
                let sample = ferf_abi::Sample { pid: 7, tid, id: event.id, ..Default::default() };
                assert!(
                    sample.write(&event.attr, ORDER, &mut record)
                        && setup.fake.emit(event.descriptor, &record)
                );
            }
        }
    }

    // It ends by itself once they have all gone.
    [7, 9, 10, 11].into_iter().for_each(|tid| setup.fake.exit(tid));
    while session.fill(&mut Chunk::default()).unwrap() {}
    assert!(!setup.stop.is_raised());
    assert_eq!(session.totals().samples, 3);
}

#[test]
fn a_slow_reader_loses_counted_samples_and_no_sideband() {
    let mut setup = Setup::new("0-7");
    setup.options.queue_bytes = Some(0);
    let mut session = setup.open(&["cpu-clock"], &ALL_CPUS).unwrap();
    let (mut sent, mut sample) = (0, Vec::new());
    for event in setup.fake.events() {
        if has(&event, AttrFlags::COMM) {
            let comm = Sideband::Comm(Comm { pid: 1, tid: 1, name: b"kept", is_exec: false });
            assert!(setup.fake.emit(event.descriptor, &record_of(&event, comm)));
        }
    }
    // Each ring overflows before its reader starts.
    for event in setup.fake.events().iter().filter(|event| !has(event, AttrFlags::COMM)) {
        ferf_host::Host::control(&*setup.fake, event.descriptor, ferf_host::Control::Enable).unwrap();
        sample.clear();
        assert!(Record::write(&mut sample, ORDER, RecordType::SAMPLE, 0, |w| {
            w.u64(event.id).zeros(4000);
        }));
        (0..200).for_each(|_| _ = setup.fake.emit(event.descriptor, &sample));
        sent += 200;
    }
    setup.stop.raise();
    session.start().unwrap();
    while !setup.fake.events().is_empty() {
        std::thread::yield_now();
    }
    let records = setup.rest_of(&mut session);
    let totals = session.totals();
    assert_eq!((totals.samples, totals.samples + totals.lost()), (130, sent));
    assert_eq!(sideband(&records).filter(|body| matches!(body, Sideband::Comm(_))).count(), 8);
    assert_eq!(sideband(&records).last(), Some(Sideband::LostSamples { lost: totals.lost() }));
}

#[test]
fn what_was_running_is_described_with_build_ids() {
    let mut setup = Setup::new("0");
    setup.options.build_ids = Some(|mapped| match mapped {
        Mapped::Kernel => Some(vec![2]),
        Mapped::Module("ext4") => Some(vec![3]),
        _ => None,
    });
    setup.add_threads([7, 8]);
    let maps = "1000-3000 r-xp 00001000 fe:01 42    /bin/a b\n3000-4000 rw-p 00003000 fe:01 42    /bin/a b\n\
                5000-6000 rwxp 00000000 00:00 0 \n";
    let modules = "ext4 16384 1 - Live 0xffff8000\njbd2 4096 1 ext4, Live 0xffff9000 (E)\n";
    setup.fake.file("/proc/7/task/8/maps", maps).file("/proc/modules", modules);
    setup.fake.file("/proc/iomem", "0-ffff : System RAM\n  1000-2fff : Kernel code\n");
    let mut session = setup.open(&["cpu-clock"], &ALL_CPUS).unwrap();
    session.watch_mappings(Box::new(|mmap| ((mmap.pid, mmap.path) == (7, b"/bin/a b")).then(|| vec![1])));
    let records = setup.rest_of(&mut session);
    let described = sideband(&records).filter_map(|body| match body {
        Sideband::Mmap(mmap) => {
            let id = if let FileIdentity::BuildId(id) = mmap.identity { id[0] } else { 0 };
            Some(format!("{} {:x}+{:x} {id}", mmap.path.escape_ascii(), mmap.start, mmap.len))
        }
        Sideband::Fork(task) => Some(format!("{}/{} of {}", task.pid, task.tid, task.ppid)),
        _ => None,
    });
    let kernel =
        ["[kernel.kallsyms]_text ffff0000+2000 2", "[ext4] ffff8000+1000 3", "[jbd2] ffff9000+1000 0"];
    let tasks = ["7/7 of 1", "/bin/a b 1000+2000 1", "//anon 5000+1000 0", "7/8 of 7"];
    assert_eq!(described.collect::<Vec<_>>(), [&kernel[..], &tasks].concat());
}

/// A program of one function, 16 bytes long, at the offsets that the kernel's `struct bpf_prog_info` has.
fn bpf_program(id: u32, address: u64) -> LoadedBpf {
    let answer = |info: &mut [u8], arrays: &mut [u8]| {
        for (offset, value) in [(4, id), (16, 16), (104, 1), (108, 1), (180, 1)] {
            info[offset..][..4].copy_from_slice(&value.to_ne_bytes());
        }
        for (pointer, value) in [(112, &address.to_ne_bytes()[..]), (120, &16u32.to_ne_bytes())] {
            let place = u64::from_ne_bytes(*info[pointer..].first_chunk().unwrap());
            if let Some(offset) = place.checked_sub(arrays.as_ptr().addr() as u64) {
                arrays[offset as usize..][..value.len()].copy_from_slice(value);
            }
        }
        Ok::<_, ()>(())
    };
    LoadedBpf { program: bpf::Program::fetch(answer).unwrap(), types: None }
}

#[test]
fn bpf_programs_are_followed_past_one_that_is_gone_and_past_lost_records() {
    let mut setup = Setup::new("0");
    setup.options.follows_bpf = true;
    setup.fake.set_bpf_programs(&[bpf_program(1, 0x1000), bpf_program(2, 0x2000)]);
    let mut session = setup.open(&[], &COMMAND).unwrap();
    let (own, others): (Vec<_>, Vec<_>) =
        setup.fake.events().into_iter().partition(|event| has(event, AttrFlags::KSYMBOL));
    assert_eq!((own.len(), &own[0].subject, others.len()), (1, &Subject::Everything, 1));

    setup.fake.set_bpf_programs(&[bpf_program(2, 0x2000), bpf_program(4, 0x1000)]);
    let gone = Sideband::BpfEvent { kind: bpf::LOAD, flags: 0, id: 3, tag: &[0; 8] };
    for body in [gone, Sideband::Lost { id: 0, lost: 4 }] {
        assert!(setup.fake.emit(own[0].descriptor, &record_of(&own[0], body)));
    }
    let records = setup.rest_of(&mut session);
    let told = sideband(&records).filter_map(|body| match body {
        Sideband::Ksymbol(symbol) => {
            Some(format!("{}{:x}", ["+", "-"][usize::from(symbol.flags)], symbol.addr))
        }
        Sideband::BpfEvent { id, .. } => Some(id.to_string()),
        _ => None,
    });
    assert_eq!(told.collect::<Vec<_>>().join(" "), "+1000 1 +2000 2 3 -1000 1 +1000 4");
    let mut catalog = bpf::Catalog::default();
    Records::new(&records, ORDER).for_each(|(_, record)| catalog.note(&record).unwrap());
    assert_eq!(catalog.programs().keys().collect::<Vec<_>>(), [&1, &2, &4]);
    assert_eq!(session.totals().lost(), 0);
}

#[test]
fn a_user_who_may_not_read_bpf_programs_opens_nothing_more() {
    let mut setup = Setup::new("0");
    setup.options.follows_bpf = true;
    let session = setup.open(&["cpu-clock"], &COMMAND).unwrap();
    assert!(session.notices().is_empty());
    assert!(matches!(&setup.fake.events()[..], [only] if has(only, AttrFlags::KSYMBOL)));
}
