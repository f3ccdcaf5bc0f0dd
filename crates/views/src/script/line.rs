//! One record as `script` prints it.

use std::borrow::Cow;
use std::io::Write;

use ferf_abi::decoded::SYNTH;
use ferf_abi::{Attr, Branch, EventType, Record, RecordType, RegisterBlock, Sideband, misc};
use ferf_analysis::{BranchFlags, FrameId, Resolver, SampleContext, StackEntry, Task, Visit};

use super::code::CodeTexts;
use super::fields::Fields;
use super::frames::{Form, FrameTexts};
use super::{Layout, Script, branch, trace, widening};
use crate::digits::{decimal, hex, hex16, left_aligned, right_aligned, time, zero_padded};
use crate::raw;

/// What the start of any line shows.
struct Origin<'a> {
    task: &'a Task<'a>,
    pid: i32,
    tid: i32,
    cpu: i32,
    time: u64,
}

/// The event, mode, thread, CPU, time and period that the start of a line shows.
type HeadKey = (usize, u16, i32, i32, u64, u64);

/// The fields, the address of the name, and the process, thread and CPU that a line begins with.
type WhoKey = (Fields, usize, i32, i32, i32);
const WHO_SLOTS: usize = 16;
const WHO_ROOM: usize = 48;

/// One worker's formatter.
pub(super) struct Printer<'a> {
    script: &'a Script<'a>,
    texts: FrameTexts<'a>,
    code: CodeTexts,
    stack: Vec<StackEntry>,
    /// Whether the filter wants each frame's code, once that has been asked.
    wanted: Vec<Option<bool>>,
    /// The resolver's generation, which `texts` and `wanted` hold for.
    generation: u32,
    /// The start of the last line from a trace, which many share.
    head: (Vec<u8>, HeadKey),
    /// How some threads' last lines began: the text, padded, and its length.
    who: [Option<(WhoKey, [u8; WHO_ROOM], usize)>; WHO_SLOTS],
}

impl<'a> Printer<'a> {
    pub fn new(script: &'a Script<'a>) -> Self {
        Self {
            script,
            texts: FrameTexts::new(script.spec),
            code: CodeTexts::default(),
            stack: Vec::new(),
            wanted: Vec::new(),
            generation: 0,
            head: Default::default(),
            who: [None; WHO_SLOTS],
        }
    }

    #[inline]
    pub fn print(&mut self, visit: &Visit<'_, '_>, resolver: &mut Resolver, out: &mut Vec<u8>) {
        if self.generation != resolver.generation() {
            self.generation = resolver.generation();
            self.texts.clear();
            self.code.clear();
            self.wanted.clear();
        }
        match &visit.sample {
            Some(context) => self.sample(&visit.record, context, resolver, out),
            None if self.script.spec.shown_records.contains(&visit.record.kind) => self.sideband(visit, out),
            None if visit.record.kind == RecordType::AUXTRACE_ERROR && !self.script.spec.is_json => {
                raw::write_trace_error(out, &visit.record);
            }
            None => {}
        }
    }

    fn sample(
        &mut self,
        record: &Record<'_>,
        context: &SampleContext<'_, '_>,
        resolver: &mut Resolver,
        out: &mut Vec<u8>,
    ) {
        let (script, sample) = (self.script, context.sample);
        let layout = &script.layouts[context.index];
        let fields = layout.fields;
        if fields.is_empty() || !script.filter.wants_task(context.task) {
            return;
        }
        if script.filter.limits_code() && !self.wants_code(resolver.instruction(context), resolver) {
            return;
        }
        if script.spec.is_json {
            return super::json::write(out, script, context, &mut self.texts, resolver);
        }
        let key = (context.index, sample.misc, sample.tid, sample.cpu, sample.time, sample.period);
        if context.traced.is_none() {
            self.head(out, record, context);
        } else if self.head.1 == key {
            out.extend_from_slice(&self.head.0);
        } else {
            let start = out.len();
            self.head(out, record, context);
            out[start..].clone_into(&mut self.head.0);
            self.head.1 = key;
        }
        if fields.contains(Fields::FLAGS) {
            trace::write_flags(out, context.traced.map_or(BranchFlags::empty(), |traced| traced.flags));
        }
        if layout.is_branch {
            branch::write(out, layout, context, &mut self.texts, resolver);
        } else {
            self.place(out, layout, context, resolver);
        }
        if fields.intersects(AFTER_CODE) {
            self.machine_state(out, fields, context, resolver);
        }
        if let Some(traced) = context.traced.filter(|_| fields.contains(Fields::IPC) && !layout.is_branch) {
            trace::write_ipc(out, traced.ipc);
        }
        out.push(b'\n');
        if fields.contains(Fields::SRCCODE) {
            let id = resolver.instruction(context);
            self.code.source(out, sample.tid, id, resolver.frame(id), &script.sources);
        }
    }

    /// Everything up to the event's name.
    #[inline]
    fn head(&mut self, out: &mut Vec<u8>, record: &Record<'_>, context: &SampleContext<'_, '_>) {
        let (layout, sample) = (&self.script.layouts[context.index], context.sample);
        let fields = layout.fields;
        let origin = Origin {
            task: context.task,
            pid: sample.pid,
            tid: sample.tid,
            cpu: sample.cpu,
            time: sample.time,
        };
        self.start(out, context.index, &origin, record);
        if fields.contains(Fields::PERIOD) {
            decimal(out, sample.period, 10);
            out.push(b' ');
        }
        out.extend_from_slice(&layout.label);
    }

    /// The sample's data, and its instruction or its stack.
    #[inline]
    fn place(
        &mut self,
        out: &mut Vec<u8>,
        layout: &Layout,
        context: &SampleContext<'_, '_>,
        resolver: &mut Resolver,
    ) {
        let (fields, sample) = (layout.fields, context.sample);
        if fields.intersects(BEFORE_CODE) {
            self.data(out, fields, context, resolver);
        }
        if fields.contains(Fields::IP) && layout.shows_stack {
            out.push(b'\n');
            self.stack.clear();
            resolver.stack(context, |entry| self.stack.push(entry));
            let style = self.texts.style(Form::Stack, fields);
            self.stack.iter().for_each(|&entry| self.texts.write(out, style, entry, resolver));
        } else if fields.contains(Fields::IP) {
            let (style, frame) = (self.texts.style(Form::Instruction, fields), resolver.instruction(context));
            self.texts.write(out, style, StackEntry { address: sample.ip, frame }, resolver);
        }
    }

    fn wants_code(&mut self, id: FrameId, resolver: &Resolver) -> bool {
        self.wanted.resize(self.wanted.len().max(id as usize + 1), None);
        *self.wanted[id as usize].get_or_insert_with(|| {
            let frame = resolver.frame(id);
            let symbol = frame.symbol().ok();
            let ([path, dso], name) =
                (frame.dso_names(symbol), symbol.map(|symbol| self.texts.name(frame, symbol)));
            self.script.filter.wants_code([&path, &dso], name.as_deref())
        })
    }

    #[inline]
    fn start(&mut self, out: &mut Vec<u8>, event: usize, origin: &Origin<'_>, record: &Record<'_>) {
        let layout = &self.script.layouts[event];
        let fields = layout.fields;
        let mut shown = fields & (Fields::COMM | Fields::PID | Fields::TID | Fields::CPU | Fields::IP);
        shown.set(Fields::IP, layout.shows_stack && fields.contains(Fields::IP));
        // A recording's names are interned, so one address always holds one name.
        let name = if let Cow::Borrowed(name) = origin.task.living_comm() { name.as_ptr().addr() } else { 0 };
        let key = (shown, name, origin.pid, origin.tid, origin.cpu);
        let start = out.len();
        match &mut self.who[origin.tid as usize % WHO_SLOTS] {
            Some((known, text, len)) if *known == key && name != 0 => {
                ferf_abi::write_first(out, text, *len);
            }
            slot => {
                write_who(out, shown, origin);
                let (mut text, len) = ([0; WHO_ROOM], out.len() - start);
                *slot = text
                    .get_mut(..len)
                    .map(|text| text.copy_from_slice(&out[start..]))
                    .map(|()| (key, text, len));
            }
        }
        if fields.contains(Fields::MISC) {
            left_aligned(out, &misc_letters(record), 6);
        }
        if fields.contains(Fields::TIME) {
            match self.script.spec.since {
                None => time(out, origin.time, self.script.spec.nanoseconds),
                Some(_) => super::relative::mark(out, origin.time),
            }
            out.extend_from_slice(b": ");
        }
    }

    fn sideband(&mut self, visit: &Visit<'_, '_>, out: &mut Vec<u8>) {
        let (record, events) = (&visit.record, &self.script.description.events);
        if let Some((event, id)) = record.kind.is_kernel().then(|| events.sample_id(record).ok()).flatten() {
            let (pid, tid, own_time) = match Sideband::parse(record) {
                Ok(Some(Sideband::Mmap(mmap))) => (mmap.pid, mmap.tid, 0),
                Ok(Some(Sideband::Comm(comm))) => (comm.pid, comm.tid, 0),
                Ok(Some(Sideband::Fork(task) | Sideband::Exit(task))) => (task.pid, task.tid, task.time),
                Ok(Some(Sideband::Namespaces { pid, tid, .. })) => (pid, tid, 0),
                _ => (id.pid, id.tid, 0),
            };
            let task = &visit.task.other(pid, tid);
            let origin = if ferf_abi::SampleId::fields(&events[event].attr).is_empty() {
                Origin { task, pid, tid, cpu: 0, time: own_time }
            } else {
                Origin { task, pid: id.pid, tid: id.tid, cpu: id.cpu, time: id.time }
            };
            if !self.script.filter.wants_cpu(origin.cpu) {
                return;
            }
            self.start(out, event, &origin, record);
        }
        raw::write_sideband(out, record);
    }

    #[inline(never)]
    fn data(
        &mut self,
        out: &mut Vec<u8>,
        fields: Fields,
        context: &SampleContext<'_, '_>,
        resolver: &mut Resolver,
    ) {
        let (sample, attr) = (context.sample, &context.event.attr);
        if fields.contains(Fields::TRACE) {
            self.script.tracepoints.print(context, out);
        }
        if fields.contains(Fields::SYNTH) && attr.kind == SYNTH {
            trace::write_packet(out, attr.config, sample.raw);
        }
        if fields.contains(Fields::ADDR) {
            out.extend_from_slice(&hex16(sample.addr));
            if is_page_fault(attr) {
                let (style, frame) =
                    (self.texts.style(Form::Data, fields), resolver.address(context.task, sample.addr));
                self.texts.write(out, style, StackEntry { address: 0, frame }, resolver);
            }
        }
        if fields.contains(Fields::DATA_SRC) {
            out.push(widening::MARK);
            out.extend_from_slice(&hex16(sample.data_src));
            out.push(b' ');
            raw::write_data_source(out, sample.data_src);
            out.push(widening::MARK);
        }
        for (field, weight) in
            [Fields::WEIGHT, Fields::INS_LAT, Fields::RETIRE_LAT].into_iter().zip(sample.weights(attr))
        {
            if fields.contains(field) {
                decimal(out, weight, 16);
            }
        }
        if fields.contains(Fields::CGROUP) {
            let _ = write!(out, " {}", context.task.cgroup(sample.cgroup).unwrap_or("unknown"));
        }
    }

    #[inline(never)]
    fn machine_state(
        &mut self,
        out: &mut Vec<u8>,
        fields: Fields,
        context: &SampleContext<'_, '_>,
        resolver: &mut Resolver,
    ) {
        let sample = context.sample;
        for (field, block) in
            [(Fields::IREGS, RegisterBlock::Interrupt), (Fields::UREGS, RegisterBlock::User)]
        {
            if fields.contains(field) {
                self.script.registers.write(out, block, sample, &context.event.attr);
            }
        }
        if fields.intersects(Fields::BRSTACK | Fields::BRSTACKSYM | Fields::BRSTACKOFF) {
            for branch in sample.branches.iter() {
                self.branch(out, fields, &branch, context.task, resolver);
            }
        }
        if fields.intersects(INSTRUCTION) {
            let id = resolver.instruction(context);
            self.code.instruction(out, fields & INSTRUCTION, id, resolver.frame(id));
        }
        if fields.contains(Fields::PHYS_ADDR) {
            out.extend_from_slice(&hex16(sample.phys_addr));
        }
        for (field, size) in
            [(Fields::DATA_PAGE_SIZE, sample.data_page_size), (Fields::CODE_PAGE_SIZE, sample.code_page_size)]
        {
            if fields.contains(field) {
                let _ = write!(out, " {}", if size == 0 { "N/A".into() } else { raw::size_name(size) });
            }
        }
    }

    fn branch(
        &mut self,
        out: &mut Vec<u8>,
        fields: Fields,
        branch: &Branch,
        task: &Task<'_>,
        resolver: &mut Resolver,
    ) {
        let by_symbol = !fields.contains(Fields::BRSTACK) && fields.contains(Fields::BRSTACKSYM);
        for (address, before) in [(branch.from, if by_symbol { "" } else { " " }), (branch.to, "/")] {
            out.extend_from_slice(before.as_bytes());
            if fields.contains(Fields::BRSTACK) && !fields.contains(Fields::DSO) {
                hex(out, address);
                continue;
            }
            let frame = resolver.address(task, address);
            if !by_symbol {
                hex(
                    out,
                    if fields.contains(Fields::BRSTACK) { address } else { resolver.frame(frame).offset },
                );
            }
            let style =
                self.texts.style(if by_symbol { Form::BranchSymbol } else { Form::BranchDso }, fields);
            self.texts.write(out, style, StackEntry { address: 0, frame }, resolver);
        }
        let prediction = match (branch.predicted, branch.mispredicted || branch.not_taken) {
            (true, _) => "/P",
            (false, true) => "/M",
            (false, false) => "/-",
        };
        let (not_taken, in_tx) =
            (if branch.not_taken { "N" } else { "" }, if branch.in_tx { "/X" } else { "/-" });
        for text in [prediction, not_taken, in_tx, if branch.abort { "/A/" } else { "/-/" }] {
            out.extend_from_slice(text.as_bytes());
        }
        decimal(out, branch.cycles, 0);
        for text in [
            "/",
            branch.kind_name(),
            "/",
            if branch.speculation == 0 { "-" } else { branch.speculation_name() },
            " ",
        ] {
            out.extend_from_slice(text.as_bytes());
        }
    }
}

const BEFORE_CODE: Fields = Fields::TRACE
    .union(Fields::SYNTH)
    .union(Fields::ADDR)
    .union(Fields::DATA_SRC)
    .union(Fields::WEIGHT)
    .union(Fields::INS_LAT)
    .union(Fields::RETIRE_LAT)
    .union(Fields::CGROUP);

const INSTRUCTION: Fields = Fields::INSN.union(Fields::INSNLEN).union(Fields::DISASM);
const AFTER_CODE: Fields = Fields::IREGS
    .union(INSTRUCTION)
    .union(Fields::UREGS)
    .union(Fields::BRSTACK)
    .union(Fields::BRSTACKSYM)
    .union(Fields::BRSTACKOFF)
    .union(Fields::PHYS_ADDR)
    .union(Fields::DATA_PAGE_SIZE)
    .union(Fields::CODE_PAGE_SIZE);

/// Whether the event's data address is one that symbols can name.
fn is_page_fault(attr: &Attr) -> bool {
    attr.kind == EventType::SOFTWARE && matches!(attr.config, 2 | 5 | 6)
}

/// perf tests the CPU mode as if it were bits, so some modes get several letters.
fn misc_letters(record: &Record<'_>) -> String {
    let by_type: &[(u16, char)] = match record.kind {
        RecordType::MMAP | RecordType::MMAP2 => &[(misc::MMAP_DATA, 'M')],
        RecordType::COMM => &[(misc::COMM_EXEC, 'E')],
        RecordType::SWITCH | RecordType::SWITCH_CPU_WIDE => {
            &[(misc::SWITCH_OUT, 'S'), (misc::SWITCH_OUT | misc::SWITCH_OUT_PREEMPT, 'p')]
        }
        _ => &[],
    };
    let letters = [(1, 'K'), (2, 'U'), (3, 'H'), (4, 'G'), (5, 'g')].iter().chain(by_type);
    letters.filter(|(bits, _)| record.misc & bits == *bits).map(|(_, letter)| letter).collect()
}

/// The thread and the CPU. `IP` among the fields says that a stack follows.
#[inline(never)]
fn write_who(out: &mut Vec<u8>, fields: Fields, origin: &Origin<'_>) {
    if fields.contains(Fields::COMM) {
        let width = if fields.contains(Fields::IP) { 0 } else { 16 };
        right_aligned(out, &origin.task.living_comm(), width);
        out.push(b' ');
    }
    if fields.contains(Fields::PID | Fields::TID) {
        decimal(out, origin.pid, 7);
        out.push(b'/');
        left_aligned(out, itoa::Buffer::new().format(origin.tid), 7);
        out.push(b' ');
    } else if fields.intersects(Fields::PID | Fields::TID) {
        decimal(out, if fields.contains(Fields::PID) { origin.pid } else { origin.tid }, 7);
        out.push(b' ');
    }
    if fields.contains(Fields::CPU) {
        out.push(b'[');
        match u32::try_from(origin.cpu) {
            Ok(cpu @ ..1000) => zero_padded::<3>(out, cpu),
            _ => drop(write!(out, "{:03}", origin.cpu)),
        }
        out.extend_from_slice(b"] ");
    }
}
