//! `record` of Intel PT on a described machine, from its flags to what perf decodes.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use ferf_abi::auxtrace::{AuxTrace, PtInfo, SwitchSource};
use ferf_abi::sideband::{FileIdentity, Mmap};
use ferf_abi::{
    AttrFlags, ByteOrder, Chunk, CpuMode, EventSet, RecordType, SampleId, SampleType, Sideband, Source,
};
use ferf_disasm::x86::{Bits, Flow, classify};
use ferf_events::Plan;
use ferf_host::Host;
use ferf_host::fake::{Fake, Opened};
use ferf_host::machine::PMU_FOLDER;
use ferf_perfdata::Reader;
use ferf_stepper::{Event, Instruction, Recording, Task};
use ferf_testkit::{TempDir, scratch, stdout};

use super::{Args, Recorded};
use crate::{Cli, commands, spelling};

const PT_TYPE: u32 = 88;
const FORMATS: &str = "pt:0 cyc:1 pwr_evt:4 fup_on_ptw:5 mtc:9 tsc:10 noretcomp:11 ptw:12 branch:13 \
                       mtc_period:14-17 cyc_thresh:19-22 psb_period:24-27 event:31 notnt:55";
const BROADWELL: &str = "mtc:0 psb_cyc:0 mtc_periods:0 psb_periods:0 cycle_thresholds:0 num_address_ranges:0";
const SKYLAKE: &str =
    "mtc:1 psb_cyc:1 mtc_periods:249 psb_periods:3f cycle_thresholds:3fff num_address_ranges:2";
const LONG_PERIODS: &str = "mtc:1 psb_cyc:1 mtc_periods:240 psb_periods:7 cycle_thresholds:1 ptwrite:1";
const BASE: u64 = 0x40_0000;
/// `nop; jz +1; nop; jmp *%rax`, and padding.
const BLOCK: [u8; 8] = [0x90, 0x74, 0x01, 0x90, 0xff, 0xe0, 0x90, 0x90];
const BLOCKS: usize = 512;

fn machine(capabilities: &str) -> Arc<Fake> {
    let fake = Fake::new("0-1");
    for (folder, prefix, pairs) in [("format", "config:", FORMATS), ("caps", "", capabilities)] {
        for (name, value) in pairs.split_whitespace().filter_map(|pair| pair.split_once(':')) {
            fake.pmu("intel_pt", PT_TYPE, &[(&format!("{folder}/{name}"), &format!("{prefix}{value}"))]);
        }
    }
    fake.pmu("intel_pt", PT_TYPE, &[("max_nonturbo_ratio", "10"), ("tsc_art_ratio", "40:1")]);
    fake.file("/proc/7/status", "Tgid:\t7\nPPid:\t1\n").file("/proc/7/task/7/comm", "walker\n");
    fake.file(
        "/proc/kallsyms",
        "ffff0000 T _text\nffff0040 t twin\nffff0100 T lone\nffff0180 t twin\nffff0200 D end\n",
    );
    fake
}

/// `~` stands for a space inside a word.
fn args(line: &str) -> anyhow::Result<Args> {
    let words = format!("record {line}").split(' ').map(|word| word.replace('~', " ").into()).collect();
    match spelling::try_parse::<Cli>("ferf".into(), "", words)?.command {
        Some(commands::Command::Record(args)) => Ok(*args),
        _ => unreachable!(),
    }
}

fn plan(fake: &Fake, line: &str) -> Result<Plan, String> {
    let planned = args(line)
        .and_then(|args| args.session_options(fake).and_then(|_| super::plan(fake, &args, &args.event)));
    planned.map_err(|error| error.to_string())
}

fn until(what: &str, is_done: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < Duration::from_secs(60), "waited in vain until {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Threads that take turns at a random walk through a file of code, and what a CPU would write of that.
struct Walk {
    dir: TempDir,
    executed: Vec<String>,
    sideband: Vec<Chunk>,
    events: EventSet,
    traces: [Vec<u8>; 2],
}

impl Walk {
    fn new(threads: i32, cpus: &[u32], blocks: usize) -> Self {
        let (dir, mut random) = (scratch(), fastrand::Rng::with_seed(6));
        let path = dir.path().join("code");
        fs::write(&path, BLOCK.repeat(BLOCKS)).unwrap();
        let mut recording = Recording::new("psb_period=0", cpus).unwrap();
        let (events, mut sideband, mut traces) =
            (EventSet::new(recording.events().into()), Vec::new(), [vec![], vec![]]);
        let mut keep = |chunk: &Chunk| {
            match chunk.records(ByteOrder::NATIVE).next().filter(|_| !chunk.trace.is_empty()) {
                Some((_, record)) => {
                    traces[AuxTrace::parse(&record).unwrap().index as usize].extend(&chunk.trace)
                }
                None => sideband.push(chunk.clone()),
            }
            Ok(())
        };
        let mut tell = |tid, event| recording.observe(Task { pid: 7, tid }, event, &mut keep).unwrap();
        let (path, len) = (path.as_os_str().as_encoded_bytes(), 8 * BLOCKS as u64);
        let (mode, identity) = (CpuMode::User, FileIdentity::None);
        let mmap = Mmap {
            mode,
            pid: 7,
            tid: 7,
            start: BASE,
            len,
            pgoff: 0,
            identity,
            prot: 5,
            flags: 0,
            is_code: true,
            path,
        };
        tell(7, Event::Mapped(mmap));
        (8..7 + threads).for_each(|tid| tell(tid, Event::Born { parent: Task { pid: 7, tid: 7 } }));
        let (mut executed, mut ip, mut tid) = (Vec::new(), BASE, 7);
        for _ in 0..4 * blocks {
            let found = classify(&BLOCK[ip as usize % 8..], Bits::B64, ip).unwrap();
            let next = match found.flow {
                Flow::Conditional(target) if random.bool() => target,
                Flow::IndirectJump => BASE + 8 * random.u64(..BLOCKS as u64),
                _ => ip + u64::from(found.len),
            };
            let instruction = Instruction { ip, len: found.len, flow: found.flow };
            tell(tid, Event::Executed { instruction, next: Some(next) });
            executed.push(format!("{tid} {ip:x}"));
            if threads > 1 && random.usize(..1000) == 0 {
                tell(tid, Event::Interrupted);
                tid = 7 + random.i32(0..threads);
            }
            ip = next;
        }
        recording.finish(&mut keep).unwrap();
        Self { dir, executed, sideband, events, traces }
    }

    /// Records the walker with these flags, while `feed` plays the kernel.
    fn record(&self, flags: &str, feed: impl FnOnce(&Kernel<'_>)) -> Recorded {
        let (fake, folder) = (machine(SKYLAKE), self.dir.path().display());
        stdout(Command::new("mkfifo").arg(self.dir.path().join("ctl")));
        let args =
            args(&format!("-q -B -p 7 -o {folder}/perf.data --control fifo:{folder}/ctl {flags}")).unwrap();
        thread::scope(|scope| {
            let recorder = scope.spawn(|| super::record_on(fake.clone(), &args, "".as_ref()).unwrap());
            let kernel = Kernel { fake: &fake, folder: self.dir.path() };
            until("the recording starts", || kernel.size() > 0 || recorder.is_finished());
            self.replay_sideband(&fake);
            feed(&kernel);
            drop(kernel);
            recorder.join().unwrap()
        })
    }

    fn replay_sideband(&self, fake: &Fake) {
        for (_, record) in self.sideband.iter().flat_map(|chunk| chunk.records(ByteOrder::NATIVE)) {
            let Some(body) = Sideband::parse(&record).unwrap().filter(|_| record.kind != RecordType::AUX)
            else {
                continue;
            };
            let (trailer, mut bytes) = (self.events.sample_id(&record).unwrap().1, Vec::new());
            let is_here = |event: &Opened| event.cpu.is_none_or(|cpu| cpu as i32 == trailer.cpu.max(0));
            let dummy =
                fake.events().into_iter().find(|event| event.attr.is_dummy() && is_here(event)).unwrap();
            assert!(body.write(
                &SampleId { id: dummy.id, ..trailer },
                &dummy.attr,
                ByteOrder::NATIVE,
                &mut bytes
            ));
            assert!(fake.emit(dummy.descriptor, &bytes));
        }
    }

    fn assert_perfs_decode(&self, recorded: &Recorded, check: impl Fn(Vec<String>)) {
        for perf in [ferf_testkit::new_perf(), ferf_testkit::old_perf()].into_iter().flatten() {
            let text = stdout(
                Command::new(perf).args(["script", "--itrace=i1i", "-Ftid,ip", "-i"]).arg(&recorded.path),
            );
            check(text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect());
        }
    }
}

/// The recording ends when this is dropped.
struct Kernel<'a> {
    fake: &'a Fake,
    folder: &'a Path,
}

impl Drop for Kernel<'_> {
    fn drop(&mut self) {
        self.fake.exit(7);
    }
}

impl Kernel<'_> {
    fn tracer(&self, index: usize) -> Opened {
        self.fake.events().into_iter().filter(|event| event.attr.kind.0 == PT_TYPE).nth(index).unwrap()
    }

    fn size(&self) -> u64 {
        self.folder.join("perf.data").metadata().map_or(0, |file| file.len())
    }

    fn write(&self, index: usize, trace: &[u8]) -> usize {
        let trailer = SampleId { pid: 7, tid: 7, cpu: index as i32, ..Default::default() };
        self.fake.trace(self.tracer(index).descriptor, trace, &trailer)
    }

    fn await_reader(&self, index: usize) {
        until("the rings are read", || self.fake.is_drained(self.tracer(index).descriptor));
    }

    fn command(&self, line: &str) {
        writeln!(fs::File::options().write(true).open(self.folder.join("ctl")).unwrap(), "{line}").unwrap();
    }

    fn snapshot(&self) {
        let before = pieces(&self.folder.join("perf.data")).1.len();
        self.command("snapshot");
        until("the snapshot is saved", || pieces(&self.folder.join("perf.data")).1.len() > before);
    }
}

/// Cuts a trace at the first end of a packet from each of these offsets on, as a CPU stops only there.
fn cut(trace: &[u8], offsets: impl IntoIterator<Item = usize>) -> Vec<&[u8]> {
    let (mut parser, mut end, mut pieces) = (ferf_intel_pt::Parser::default(), 0, Vec::new());
    for offset in offsets.into_iter().chain([trace.len()]) {
        let start = end;
        while end < offset {
            end += parser.parse(&trace[end..]).unwrap().1;
        }
        pieces.push(&trace[start..end]);
    }
    pieces
}

fn pieces(path: &Path) -> (Option<PtInfo>, Vec<AuxTrace>) {
    let (mut reader, mut chunk, mut found) =
        (Reader::open(path).unwrap(), Chunk::default(), (None, Vec::new()));
    let order = reader.description().order;
    while reader.fill(&mut chunk).unwrap_or(false) {
        for (_, record) in chunk.records(order) {
            match record.kind {
                RecordType::AUXTRACE_INFO => found.0 = PtInfo::parse(&record).unwrap(),
                RecordType::AUXTRACE => found.1.push(AuxTrace::parse(&record).unwrap()),
                _ => {}
            }
        }
    }
    found
}

#[test]
fn traces_that_wrap_around_their_rings_are_decoded_thread_by_thread() {
    let walk = Walk::new(3, &[0, 1], 15_000);
    let recorded = walk.record("-e intel_pt/psb_period=0/u -m ,2", |kernel| {
        for (index, trace) in walk.traces.iter().enumerate() {
            assert!(trace.len() > 16 << 10);
            for piece in cut(trace, (3000..trace.len()).step_by(3000)) {
                assert_eq!(kernel.write(index, piece), piece.len());
                kernel.await_reader(index);
            }
        }
    });
    assert!(recorded.trace_bytes >= Some(walk.traces.concat().len() as u64));
    let info = pieces(&recorded.path).0.unwrap();
    assert_eq!(
        (info.is_per_cpu, info.switches, info.tsc_ctc_ratio),
        (true, SwitchSource::PerThread, (40, 1))
    );
    walk.assert_perfs_decode(&recorded, |decoded| assert!(decoded == walk.executed));
}

#[test]
fn snapshots_overlap_wrap_and_miss_laps_and_nothing_is_decoded_twice() {
    let walk = Walk::new(1, &[], 20_000);
    let trace = &walk.traces[0];
    let recorded = walk.record("-e intel_pt/psb_period=0/u --per-thread -m ,16K -Se", |kernel| {
        let parts = cut(trace, [5000, 14_000, 22_000]);
        for part in &parts[..3] {
            kernel.write(0, part);
            kernel.snapshot();
        }
        assert!(kernel.write(0, parts[3]) > 32 << 10);
    });
    let (info, pieces) = pieces(&recorded.path);
    assert!(info.is_some_and(|info| info.is_snapshot && !info.is_per_cpu));
    assert_eq!((pieces.len(), pieces[0].offset, pieces[3].size), (4, 0, 16 << 10));
    assert!((2500..5000).contains(&pieces[1].offset) && (11_500..14_000).contains(&pieces[2].offset));
    walk.assert_perfs_decode(&recorded, |decoded| {
        let start =
            decoded.iter().zip(&walk.executed).take_while(|(ours, true_one)| ours == true_one).count();
        let shares = [start, decoded.len() - start].map(|count| count * trace.len() / walk.executed.len());
        assert!((21_000..23_000).contains(&shares[0]) && (13_000..17_000).contains(&shares[1]), "{shares:?}");
        assert!(walk.executed.ends_with(&decoded[start..]));
    });
}

#[test]
fn a_full_ring_is_a_marked_gap_and_tracing_resumes_unless_it_was_disabled() {
    let walk = Walk::new(1, &[], 8000);
    let trace = &walk.traces[0];
    let recorded = walk.record("-e intel_pt/psb_period=0/u --per-thread -m ,8K", |kernel| {
        assert!(kernel.write(0, &trace[..12_000]) < 8 << 10);
        until("the tracer is on again", || kernel.tracer(0).is_enabled);
        kernel.write(0, &trace[trace.len() - 6000..]);
        kernel.command("disable");
        until("the tracer is off", || !kernel.tracer(0).is_enabled);
        kernel.await_reader(0);
        assert_eq!(kernel.write(0, trace), 0);
        kernel.command("enable");
        until("the tracer is on", || kernel.tracer(0).is_enabled);
    });
    walk.assert_perfs_decode(&recorded, |decoded| {
        assert!(
            decoded[..5000] == walk.executed[..5000]
                && walk.executed.ends_with(&decoded[decoded.len() - 3000..])
        );
    });
    if let Some(perf) = ferf_testkit::new_perf() {
        let errors = stdout(Command::new(perf).args(["script", "--itrace=e", "-i"]).arg(&recorded.path));
        assert!(errors.contains("Lost trace data"), "{errors}");
    }
}

#[test]
fn rings_shrink_to_what_may_be_locked_filters_reach_every_tracer_and_gaps_are_told() {
    let fake = machine(SKYLAKE);
    fake.limit_ring_pages(128);
    let args = args("-e cpu-clock -e intel_pt// --filter filter~lone,~tracestop~twin~#2 -a").unwrap();
    let (options, stop) = (args.session_options(&*fake).unwrap(), ferf_host::Stop::new().unwrap());
    let (plan, target) = (super::plan(&*fake, &args, &args.event).unwrap(), args.other_target().unwrap());
    let mut session =
        ferf_capture::Session::open(fake.clone(), plan, &target, &options, stop.clone()).unwrap();
    assert!(
        session.notices()[0].contains("for the trace, using rings of 256 KiB, not 4096"),
        "{:?}",
        session.notices()
    );
    let filter = "filter 0xffff0100/0x80,stop 0xffff0180/0x80";
    let tracers = fake.events().into_iter().filter(|event| event.filter.as_deref() == Some(filter));
    assert_eq!(
        tracers.map(|event| (event.attr.kind.0, event.attr.aux_watermark)).collect::<Vec<_>>(),
        [(PT_TYPE, 64 << 10); 2]
    );
    session.start().unwrap();
    fake.trace(fake.events()[0].descriptor, &vec![0; 300 << 10], &SampleId::default());
    stop.raise();
    while session.fill(&mut Chunk::default()).unwrap() {}
    assert_eq!(session.totals().trace_bytes, 256 << 10);
    assert!(super::trace::shortfall(&session.totals()).unwrap().contains("has 1 gap,"));
}

#[test]
fn filters_name_the_offsets_that_readelf_gives() {
    let (dir, fake) = (scratch(), machine(SKYLAKE));
    let source =
        "int first(int n) { return n + 1; } int last(int n) { return n * 3; } int main() { return 0; }";
    let Some(program) = ferf_testkit::compile("cc", dir.path(), "two.c", source, &["-fPIE", "-pie"]) else {
        return;
    };
    let Some(readelf) = ferf_testkit::program("readelf") else { return };
    let symbols = stdout(Command::new(readelf).arg("-sW").arg(&program));
    let [(first, size), (last, last_size)] = [" first", " last"].map(|name| {
        let fields: Vec<_> =
            symbols.lines().find(|line| line.ends_with(name)).unwrap().split_whitespace().collect();
        (u64::from_str_radix(fields[1], 16).unwrap(), fields[2].parse::<u64>().unwrap())
    });
    let (file, whole) = (program.canonicalize().unwrap(), program.metadata().unwrap().len());
    let ranges = [
        ("first", first, size),
        ("first/last", first, last + last_size - first),
        ("0x10~/~32", 16, 32),
        ("*", 0, whole),
    ];
    for (range, start, size) in ranges {
        let plan =
            plan(&fake, &format!("-e intel_pt//u --filter filter~{range}~@~{} true", program.display()))
                .unwrap();
        assert_eq!(
            plan.tracer().unwrap().filter,
            Some(format!("filter {start:#x}/{size:#x}@{}", file.display()))
        );
    }
}

#[test]
fn events_that_pause_and_resume_join_the_tracer() {
    let events =
        "page-faults/aux-action=resume/,cs,intel_pt/aux-action=start-paused/,cpu-clock/aux-action=pause/";
    let plan = plan(&machine(SKYLAKE), &format!("-e {events} true")).unwrap();
    let actions =
        plan.groups.iter().map(|group| group.events.iter().map(|event| event.attr.aux_action).collect());
    assert_eq!(actions.collect::<Vec<Vec<_>>>(), [vec![1, 4, 2], vec![0], vec![0]]);
}

#[test]
fn configs_are_those_that_perf_builds() {
    let Some(perf) = ferf_testkit::new_perf() else { return };
    for (capabilities, terms) in
        [(BROADWELL, ""), (SKYLAKE, "cyc,cyc_thresh=5,tsc=0,noretcomp"), (LONG_PERIODS, "ptw")]
    {
        let (fake, sysfs, event) = (machine(capabilities), scratch(), format!("intel_pt/{terms}/u"));
        let listed = |folder: &str| fake.list(&format!("{PMU_FOLDER}/intel_pt/{folder}")).unwrap();
        let files = ["caps", "format"]
            .map(|folder| listed(folder).into_iter().map(move |name| format!("{folder}/{name}")));
        for file in files.into_iter().flatten().chain(["type".into()]) {
            let path = format!("{PMU_FOLDER}/intel_pt/{file}");
            let copy: PathBuf = sysfs.path().join(&path["/sys/".len()..]);
            fs::create_dir_all(copy.parent().unwrap())
                .and_then(|()| fs::write(copy, fake.read(&path)?))
                .unwrap();
        }
        let mut stat = Command::new(&perf);
        let shown = stat
            .env("SYSFS_PATH", sysfs.path())
            .args(["stat", "-vv", "-e", &event, "true"])
            .output()
            .unwrap();
        let config = plan(&fake, &format!("-e {event} true")).unwrap().tracer().unwrap().attr.config;
        let shown = String::from_utf8_lossy(&shown.stderr);
        let is_ours = |line: &str| line.split_whitespace().eq(["config", &format!("{config:#x}")]);
        assert!(!cfg!(target_arch = "x86_64") || shown.lines().any(is_ours), "{config:#x}: {shown}");
    }
}

#[test]
fn attrs_and_the_description_are_those_of_a_real_recording() {
    let Some(corpus) = ferf_testkit::corpus() else { return };
    let path = corpus.join("recordings/quipper/perf.data.intel_pt-4.14");
    let (real, fake) = (Reader::open(&path).unwrap().description().events.clone(), machine(SKYLAKE));
    let plan = plan(&fake, "-e cpu-clock -e intel_pt// true").unwrap();
    let (tracer, dummy) = (&plan.tracer().unwrap().attr, &plan.events().last().unwrap().attr);
    let essence = |attr: &ferf_abi::Attr| (attr.config, attr.sample_period, attr.sample_type);
    assert_eq!([tracer, dummy].map(essence), [&real[0].attr, &real[3].attr].map(essence));
    assert!(tracer.sample_type.contains(SampleType::IDENTIFIER));
    let starting = AttrFlags::DISABLED | AttrFlags::INHERIT | AttrFlags::ENABLE_ON_EXEC;
    assert!(dummy.flags.contains((real[2].attr.flags | real[3].attr.flags) - starting));
    let capabilities = ferf_events::pt::Capabilities::of(&*fake).unwrap();
    let (ours, info) =
        (ferf_events::pt::describe(tracer, &capabilities, SwitchSource::None), pieces(&path).0.unwrap());
    let masks = |it: &PtInfo| [it.tsc_mask, it.noretcomp_mask, it.mtc_mask, it.mtc_period_mask, it.cyc_mask];
    assert_eq!((masks(&ours), info.pmu_type, info.is_per_cpu), (masks(&info), 6, true));
}

#[test]
fn what_cannot_work_is_refused_by_name() {
    let fake = machine(SKYLAKE);
    for (flags, phrase) in [
        ("intel_pt/mtc_period=4/", "mtc_period must be one of 0,3,6,9"),
        ("intel_pt/psb_period=6/", "psb_period must be one of 0-5"),
        ("intel_pt/ptw/", "needs the capability ptwrite"),
        ("intel_pt/pt=0/", "branch needs pt"),
        ("intel_pt/config=0x100/", "belong to no term"),
        ("intel_pt/period=9/", "no period"),
        ("intel_pt//,intel_pt//", "only one"),
        ("intel_pt/aux-action=pause/", "for other events"),
        ("cs/aux-action=pause/", "needs an intel_pt event"),
        ("intel_pt// -z", "-z"),
        ("intel_pt// -k mono", "-k"),
        ("intel_pt// --overwrite", "--overwrite"),
        ("intel_pt// --switch-output", "--switch-output"),
        ("intel_pt// --threads", "--threads"),
        ("intel_pt// -g", "-g"),
        ("intel_pt//,cs -g", "--keep-stacks"),
        ("intel_pt// -S1M -m ,64K", "larger than its ring"),
        ("cs -S", "-S needs"),
        ("cs -m ,16", "after the comma"),
        ("intel_pt// -e cs --filter filter~lone", "cannot apply to cs"),
        ("intel_pt// --filter filter~twin", "'twin #2' at 0xffff0180"),
        ("intel_pt// --filter filter~absent", "no function absent"),
        ("intel_pt// --filter start~lone", "cannot start or stop"),
        ("intel_pt// --filter filter~0x10", "needs a size"),
        ("intel_pt// --filter filter~lone/_text", "end after it starts"),
        ("intel_pt// --filter filter~lone~filter~lone --filter filter~lone", "can filter by 2"),
        ("intel_pt//u --filter filter~lone", "the kernel's"),
        ("intel_pt// -a --filter filter~*~@~/bin/sh", "only for a command"),
    ] {
        let refusal = plan(&fake, &format!("-e {flags} true")).unwrap_err();
        assert!(refusal.contains(phrase), "{flags}: {refusal}");
    }
    assert!(plan(&fake, "--filter x -e intel_pt// true").unwrap_err().contains("must follow its -e"));
    assert_eq!(args("-e intel_pt// ls -Se").unwrap().command, ["ls", "-Se"]);
    for (vendor, flags, phrase) in
        [("AuthenticAMD", "", "AMD's"), ("GenuineIntel", "fpu hypervisor", "virtual machine")]
    {
        let bare = Fake::new("0");
        bare.file("/proc/cpuinfo", &format!("vendor_id\t: {vendor}\nflags\t: {flags}\n"));
        assert!(plan(&bare, "-e intel_pt// true").unwrap_err().contains(phrase));
    }
}
