//! What only hardware can do, from random runs of a small program: events, losses, snapshots and switches.

use std::collections::HashMap;
use std::fs;

use fastrand::Rng;
use ferf_abi::auxtrace::{AuxTrace, PtInfo, SwitchSource, TRUNCATED, TscConversion};
use ferf_abi::sideband::{Comm, FileIdentity, Mmap, Switch};
use ferf_abi::{
    Attr, AttrFlags, ByteOrder, CpuMode, Event, EventType, Sample, SampleId, SampleType, Sideband, Source,
};
use ferf_intel_pt::{Bits, Choices, Encoder, Flow, Packet, Timing, classify};
use ferf_perfdata::features::PmuMapping;
use ferf_perfdata::{Features, Output, Reader, Writer};
use ferf_testkit::{compile, new_perf, scratch, skip, stdout};

use super::assert_like_perf;
use crate::recording::{Recording, errors};

const ORDER: ByteOrder = ByteOrder::Little;
const BASE: u64 = 0x40_0000;
const START: u64 = BASE + 0x1000;
const SOURCE: &str = "
.macro function name
.type \\name, @function; \\name:
.endm
.globl _start
function _start; call outer; jz _start; call inner; jmp _start; .size _start, . - _start
function outer; nop; 1: call inner; jnz 1b; ptwrite %rax; js inner; ret; .size outer, . - outer
function inner; nop; jc 1f; nop; nop; 1: ret; .size inner, . - inner
";
/// `cyc` is off, and `pwr_evt`, `mtc`, `tsc`, `ptw` and `event` are on.
const CONFIG: u64 = 1 << 4 | 1 << 9 | 1 << 10 | 1 << 12 | 1 << 31;

/// One CPU, on which the threads of process 10 take turns.
struct Machine {
    recording: Recording,
    code: Vec<u8>,
    events: Vec<Event>,
    features: Features,
    records: Vec<u8>,
    encoder: Encoder,
    rng: Rng,
    time: u64,
    tid: i32,
    /// Each thread's return addresses, and then its next instruction.
    threads: HashMap<i32, Vec<u64>>,
}

impl Machine {
    fn new(switches: SwitchSource, is_snapshot: bool) -> Option<Self> {
        use {AttrFlags as F, SampleType as S};
        let recording = Recording { dir: scratch(), perf: new_perf()? };
        let flags = ["-nostdlib", "-static", "-Wl,-Ttext=0x401000"];
        let program = compile("cc", recording.dir.path(), "walk.s", SOURCE, &flags)?;
        let event = |(name, kind, config, id): (&str, u32, u64, u64)| {
            let sample_type = S::IP | S::TID | S::TIME | S::CPU | S::IDENTIFIER;
            let flags = F::EXCLUDE_KERNEL | F::EXCLUDE_HV | F::SAMPLE_ID_ALL | F::CONTEXT_SWITCH;
            let attr = Attr {
                kind: EventType(kind),
                config,
                sample_period: 1,
                sample_type,
                flags,
                ..Attr::default()
            };
            Event { attr, name: name.into(), ids: vec![id], group: None }
        };
        let timing = Timing { mtc_period: Some(0), tsc_per_ctc: (40, 1), cycles: false, core_ratio: 20 };
        let mut machine = Self {
            recording,
            code: fs::read(&program).unwrap(),
            events: [("intel_pt//u", 8, CONFIG, 1), ("page-faults:u", 1, 2, 2)].map(event).into(),
            features: Features {
                arch: Some("x86_64".into()),
                hostname: Some(fs::read_to_string("/proc/sys/kernel/hostname").unwrap().trim().into()),
                pmu_mappings: Some(vec![PmuMapping { kind: 8, name: "intel_pt".into() }]),
                ..Features::default()
            },
            records: Vec::new(),
            encoder: Encoder::new(Choices { psb_period: 512, timing: Some(timing), ..Choices::default() }),
            rng: Rng::with_seed(1),
            time: 1 << 32,
            tid: 10,
            threads: HashMap::new(),
        };
        let info = PtInfo {
            pmu_type: 8,
            conversion: Some(TscConversion { shift: 10, mult: 1 << 10, zero: 0 }),
            tsc_mask: 1 << 10,
            mtc_mask: 1 << 9,
            mtc_period_mask: 15 << 14,
            tsc_ctc_ratio: (40, 1),
            max_nonturbo_ratio: 10,
            is_per_cpu: true,
            switches,
            is_snapshot,
            ..PtInfo::default()
        };
        assert!(info.write(ORDER, &mut machine.records));
        for (tid, name) in [(10, b"first"), (11, b"other")] {
            machine.note(Sideband::Comm(Comm { pid: 10, tid, name, is_exec: false }));
        }
        let (mode, identity, path) = (CpuMode::User, FileIdentity::None, program.to_str()?.as_bytes());
        let (start, len, pgoff, prot, flags, is_code) = (START, 0x1000, 0x1000, 5, 2, true);
        let mmap = Mmap { mode, pid: 10, tid: 10, start, len, pgoff, identity, prot, flags, is_code, path };
        machine.note(Sideband::Mmap(mmap));
        machine.note(Sideband::ItraceStart { pid: 10, tid: 10 });
        Some(machine)
    }

    fn note(&mut self, body: Sideband<'_>) {
        self.time += 1000;
        let id = SampleId { pid: 10, tid: self.tid, time: self.time, cpu: 0, id: 1, ..SampleId::default() };
        assert!(body.write(&id, &self.events[0].attr, ORDER, &mut self.records));
    }

    fn sample(&mut self, event: usize, raw: &[u8]) {
        self.time += 1000;
        let (Event { attr, ids, .. }, ip) = (&self.events[event], *self.threads[&self.tid].last().unwrap());
        let (tid, time) = (self.tid, self.time);
        let sample = Sample { misc: 2, id: ids[0], ip, pid: 10, tid, time, raw, ..Sample::default() };
        assert!(sample.write(attr, ORDER, &mut self.records));
    }

    /// Runs the thread for a while. `befall` is called before each instruction.
    fn run(&mut self, count: u32, mut befall: impl FnMut(&mut Encoder, &mut Rng, u64)) {
        let stack = self.threads.entry(self.tid).or_insert_with(|| vec![START]);
        let mut at = stack.pop().unwrap();
        self.time += 1000;
        self.encoder.advance_time(self.time, 0);
        self.encoder.request_psb();
        self.encoder.enable(at);
        for _ in 0..count {
            befall(&mut self.encoder, &mut self.rng, at);
            let instruction = classify(&self.code[(at - BASE) as usize..], Bits::B64, at).unwrap();
            let following = at + u64::from(instruction.len);
            stack.extend(matches!(instruction.flow, Flow::Call(_)).then_some(following));
            let next = match instruction.flow {
                Flow::Jump(target) | Flow::Call(target) => target,
                Flow::Conditional(target) if self.rng.bool() => target,
                Flow::Return => stack.pop().unwrap(),
                _ => following,
            };
            self.time += 3;
            self.encoder.advance_time(self.time, 0);
            self.encoder.instruction(at, instruction, next);
            if instruction.flow == Flow::PtWrite {
                self.encoder.ptwrite(if self.rng.bool() { 0x6968 } else { self.time }, true, Some(at));
            }
            at = next;
        }
        self.encoder.disable(at);
        stack.push(at);
    }

    /// Writes the recording, with pieces of trace at their offsets.
    fn finish(self, pieces: &[(usize, &[u8])]) -> Recording {
        let path = self.recording.path();
        let mut writer =
            Writer::create(Output::File(&path), ORDER, &self.events, self.features, None).unwrap();
        writer.write(&self.records).unwrap();
        for &(offset, trace) in pieces {
            let piece =
                AuxTrace { offset: offset as u64, reference: self.time, tid: 10, ..AuxTrace::default() };
            let chunk = piece.with(trace.into(), ORDER);
            writer.write_trace(chunk.bytes(), &chunk.trace).unwrap();
        }
        writer.finish().unwrap();
        self.recording
    }

    fn finish_whole(mut self) -> Recording {
        let trace = self.encoder.take();
        self.finish(&[(0, &trace)])
    }
}

#[test]
fn transactions_writes_sleeps_and_interrupts_are_samples() {
    let Some(mut machine) = Machine::new(SwitchSource::None, false) else { return };
    let mut is_open = false;
    machine.run(3000, |encoder, rng, at| match rng.u8(..60) {
        0 if is_open && rng.bool() => _ = (encoder.abort(at, at), is_open = false),
        0 => _ = (is_open = !is_open, encoder.transaction(at, is_open)),
        _ => {}
    });
    for packet in [
        Packet::Exstop { fup: false },
        Packet::Pwrx { last: 1, deepest: 5, wake: 1 },
        Packet::Cbr(30),
        Packet::Evd { kind: 0, payload: 0x1000 },
        Packet::Cfe { kind: 1, vector: 14, fup: false },
        Packet::Exstop { fup: false },
    ] {
        machine.encoder.packet(packet);
    }
    let recording = machine.finish_whole();
    let commands = [
        "script --itrace=bx --ns -F +flags,+addr",
        "script --itrace=wpI -F event,synth",
        "script --itrace=w",
    ];
    assert_like_perf(&recording, &commands);
}

#[test]
fn every_source_of_switches_tells_the_threads_apart_and_samples_gain_stacks() {
    for source in [SwitchSource::PerThread, SwitchSource::CpuWide, SwitchSource::Tracepoint] {
        let Some(mut machine) = Machine::new(source, false) else { return };
        if source == SwitchSource::Tracepoint {
            let mut record = machine.recording.perf("record -q -N -e sched:sched_switch -o formats true");
            if !record.status().unwrap().success() {
                return skip("perf cannot record sched:sched_switch");
            }
            let formats = Reader::open(&machine.recording.dir.path().join("formats")).unwrap();
            let (Event { attr, name, .. }, mut event) =
                (&formats.description().events[0], machine.events[1].clone());
            (event.attr.kind, event.attr.config, event.name, event.ids) =
                (attr.kind, attr.config, name.clone(), vec![3]);
            event.attr.sample_type |= SampleType::RAW;
            machine.events.push(event);
            machine.features.tracing_data = formats.header().features.tracing_data.clone();
        }
        for next in [11, 10, 11, 10, 11] {
            machine.run(500, |_, _, _| {});
            machine.sample(1, &[]);
            let switch = |is_out, other| Sideband::Switch(Switch { is_out, is_preempted: false, other });
            match source {
                SwitchSource::CpuWide => machine.note(switch(true, Some((10, next)))),
                SwitchSource::Tracepoint => {
                    machine.sample(2, &[&[0; 56][..], &next.to_le_bytes(), &[0; 8]].concat())
                }
                _ => _ = (machine.tid = next, machine.note(switch(false, None))),
            }
            machine.tid = next;
        }
        let recording = machine.finish_whole();
        assert_like_perf(&recording, &["script --itrace=b -F comm,tid,time,ip,addr,callindent --ns"]);
        assert!(stdout(&mut recording.ferf("script --itrace=b -c other")).contains("outer"));
        if source == SwitchSource::CpuWide {
            let stacks = stdout(&mut recording.ferf("script --itrace=GL4 -F ip,sym,brstack"));
            assert!(stacks.contains("outer\n") && stacks.matches("_start\n").count() == 5, "{stacks}");
            assert_eq!(stacks.matches("/-/-/-/").count(), 20, "{stacks}");
        }
    }
}

#[test]
fn snapshots_are_joined_where_they_overlap() {
    let Some(mut machine) = Machine::new(SwitchSource::None, true) else { return };
    machine.run(20_000, |_, _, _| {});
    let trace = machine.encoder.take();
    let pieces =
        [100..3001, 1500..5003, 1500..5003, 7000..trace.len()].map(|range| (range.start, &trace[range]));
    assert_like_perf(
        &machine.finish(&pieces),
        &["script --itrace=b --ns", "script --itrace=cre -F +callindent"],
    );
}

#[test]
fn overflows_losses_and_missing_code_are_marked_and_decoding_resumes() {
    let Some(mut machine) = Machine::new(SwitchSource::None, false) else { return };
    machine.run(2000, |encoder, rng, at| {
        if rng.u16(..300) == 0 {
            encoder.interrupt(at, at);
            encoder.overflow(Some(at));
        }
    });
    let first = machine.encoder.take();
    machine.note(Sideband::Aux { offset: 0, size: first.len() as u64, flags: TRUNCATED });
    machine.run(100, |_, _, _| {});
    machine.encoder.enable(0x7000_0000_0000);
    machine.encoder.disable(0x7000_0000_0004);
    let second = machine.encoder.take();
    let recording = machine.finish(&[(0, &first), (first.len(), &second)]);
    assert_like_perf(&recording, &["script --itrace=e", "script --itrace=e-o-l", "script --itrace=i1i --ns"]);
    let notes = errors(&recording.ferf("report").output().unwrap());
    assert!(
        ["dropped packets", "1 gap where a ring was full", "code is missing"]
            .iter()
            .all(|it| notes.contains(it))
    );
    let slices = super::timeline::slices(&recording);
    assert!(
        slices.contains(&"[gap: Overflow packet]".into())
            && slices.last().unwrap().contains("to get instruction")
    );
}
