//! Joins each exit to its entry, and decides which lines are printed.

use std::io::Write;

use ferf_abi::{ByteOrder, Description, RecordType, Sideband, write_printable};
use ferf_analysis::{Resolver, SampleContext, Task, Tracepoints, Visit};
use ferf_syscalls::{NUMBERS, Role, Surroundings, Table, errno_of, strings};

use super::TraceSpec;
use super::lines::{self, Clock};
use super::sources::{Kind, Layout, Sources};
use super::stacks::Stacks;
use super::summary::Tallies;
use super::tasks::{Entry, Process, Tasks, Thread};

/// A ring that has a gap is emptied in the round that marks it, and readers are up to two rounds behind.
const GAP_ROUNDS: u8 = 3;

/// The newest entry, which is printed as unfinished if another line comes before its exit.
#[derive(Default)]
struct Newest {
    tid: Option<i32>,
    /// Its `NAME/TID `.
    thread: Vec<u8>,
}

pub(super) struct Tracer<'a> {
    spec: &'a TraceSpec,
    description: &'a Description,
    sources: Sources,
    tables: &'a [Table; 2],
    /// For each table, whether each number is chosen; the last place is for all the other numbers.
    chosen: [Vec<bool>; 2],
    tracepoints: Tracepoints,
    stacks: Stacks,
    tallies: Option<Tallies>,
    tasks: Tasks,
    clock: Clock,
    newest: Newest,
    /// The CPUs whose rings are losing records, and the rounds until each is surely past that.
    gaps: Vec<(i32, u8)>,
    events_left: u64,
    on_limit: &'a (dyn Fn() + Sync),
}

impl<'a> Tracer<'a> {
    pub fn new(
        description: &'a Description,
        sources: Sources,
        tables: &'a [Table; 2],
        spec: &'a TraceSpec,
        on_limit: &'a (dyn Fn() + Sync),
    ) -> Self {
        let mut tasks = Tasks { has_compat: !description.is_32_bit(), ..Tasks::default() };
        for (pid, descriptors) in spec.descriptors.iter().filter(|_| sources.follows_descriptors) {
            tasks.get(*pid, *pid).1.descriptors = descriptors.clone();
        }
        let chosen =
            |table: &Table| (0..=NUMBERS as i64).map(|n| spec.selection.contains(table.call(n))).collect();
        let mut stacks = Stacks::default();
        stacks.inlines = spec.inlines;
        Self {
            spec,
            description,
            sources,
            tables,
            chosen: tables.each_ref().map(chosen),
            tracepoints: Tracepoints::new(description),
            stacks,
            tallies: spec.summary.map(Tallies::new),
            tasks,
            clock: Clock { origin: spec.has_full_times.then_some(0) },
            newest: Newest::default(),
            gaps: Vec::new(),
            events_left: spec.max_events.unwrap_or(u64::MAX),
            on_limit,
        }
    }

    pub fn visit(&mut self, visit: &Visit<'_, '_>, resolver: &mut Resolver, out: &mut Vec<u8>) {
        if self.events_left == 0 {
            return;
        }
        let Some(context) = &visit.sample else { return self.other_record(visit, out) };
        match self.sources.kinds[context.index] {
            Kind::Enter(layout) => self.enter(layout, context, resolver, out),
            Kind::Exit(layout) => self.exit(layout, context, resolver, out),
            Kind::Strings => self.string(context, visit.record.order),
            Kind::Tracepoint if self.spec.has_lines && !self.is_hidden(context.task) => {
                self.tracepoint(context, resolver, out)
            }
            Kind::Tracepoint | Kind::Other => {}
        }
    }

    /// The last unfinished call, and the summary.
    pub fn finish(mut self, lost: u64) -> Vec<u8> {
        let mut out = Vec::new();
        if self.events_left > 0 {
            self.interrupt(&mut out);
        }
        self.tallies.inspect(|tallies| tallies.write(&mut out, self.tables, lost));
        out
    }

    fn other_record(&mut self, visit: &Visit<'_, '_>, out: &mut Vec<u8>) {
        if visit.record.kind == RecordType::FINISHED_ROUND {
            self.gaps.iter_mut().for_each(|(_, rounds)| *rounds -= 1);
            return self.gaps.retain(|(_, rounds)| *rounds > 0);
        }
        match Sideband::parse(&visit.record) {
            Ok(Some(Sideband::Lost { lost, .. })) => {
                let cpu = self.description.events.sample_id(&visit.record).map_or(-1, |(_, id)| id.cpu);
                self.interrupt(out);
                self.tasks.distrust();
                self.gaps.retain(|(open, _)| *open != cpu);
                if lost == 0 {
                    self.gaps.push((cpu, GAP_ROUNDS));
                } else if self.spec.has_lines {
                    let _ = writeln!(out, "LOST {lost} events!");
                }
            }
            Ok(Some(sideband)) => {
                if matches!(sideband, Sideband::Exit(task) if self.newest.tid == Some(task.tid)) {
                    self.interrupt(out);
                }
                self.tasks.apply(&sideband);
            }
            _ => {}
        }
    }

    /// A hidden thread's calls are still followed, since it shares descriptors with others.
    fn is_hidden(&self, task: &Task<'_>) -> bool {
        self.spec.hidden.iter().any(|id| [task.pid, task.tid].contains(id))
    }

    fn is_chosen(&self, task: &Task<'_>, table: usize, number: i64) -> bool {
        self.chosen[table][(number as u64).min(NUMBERS as u64) as usize] && !self.is_hidden(task)
    }

    /// Whether only the exit can tell that a call is shown.
    fn waits_for_exits(&self) -> bool {
        self.spec.only_failures || self.spec.shortest > 0
    }

    fn count_line(&mut self) {
        self.events_left -= 1;
        if self.events_left == 0 {
            (self.on_limit)();
        }
    }

    /// Prints the newest entry as unfinished, unless its strings are yet to come.
    fn interrupt(&mut self, out: &mut Vec<u8>) {
        let Some(thread) = self.newest.tid.take().and_then(|tid| self.tasks.threads.get_mut(&tid)) else {
            return;
        };
        let Some(entry) = thread.entry.as_mut() else { return };
        let mask = self.tables[entry.table].call(entry.number).map_or(0, |call| call.text_arguments());
        let pointers =
            entry.values.iter().enumerate().filter(|(at, value)| mask >> at & 1 != 0 && **value != 0);
        if self.sources.has_strings && thread.strings.len() + thread.unread < pointers.count() {
            return;
        }
        entry.is_printed = true;
        self.clock.write(out, Some(entry.time), None);
        out.extend_from_slice(&self.newest.thread);
        lines::unfinished(out, &thread.text);
    }

    /// The kernel runs the program that copies strings before or after it writes the entry, by which came first.
    fn string(&mut self, context: &SampleContext<'_, '_>, order: ByteOrder) {
        let Some((address, text)) = strings::parse(context.sample.raw, order) else { return };
        let (thread, process) = self.tasks.get(context.task.pid, context.task.tid);
        thread.add_string(address, text);
        if !thread.text.is_empty() {
            describe(self.tables, thread, process);
        }
    }

    fn enter(
        &mut self,
        layout: Layout,
        context: &SampleContext<'_, '_>,
        resolver: &mut Resolver,
        out: &mut Vec<u8>,
    ) {
        let Some((number, values)) = layout.read(context.sample.raw) else { return };
        let (task, time) = (context.task, context.sample.time);
        let table = self.tasks.processes.get(&task.pid).map_or(0, |process| process.table);
        let (call, is_chosen) = (self.tables[table].call(number), self.is_chosen(task, table, number));
        let role = call.map_or(Role::Plain, |call| call.role);
        let (is_shown, waits) = (is_chosen && self.spec.has_lines, self.waits_for_exits());
        if is_shown || self.newest.tid == Some(task.tid) {
            self.interrupt(out);
        }
        if is_chosen {
            self.clock.origin.get_or_insert(time);
            self.tallies.iter_mut().for_each(|tallies| tallies.note(task));
        }
        let (thread, process) = self.tasks.get(task.pid, task.tid);
        thread.entry =
            Some(Entry { time, table, number, values, is_exec: role == Role::Exec, is_printed: false });
        thread.text.clear();
        thread.stack.clear();
        if is_shown {
            describe(self.tables, thread, process);
            self.stacks.write(&mut thread.stack, context, resolver);
        }
        if let Some(call) = call.filter(|_| self.sources.follows_descriptors) {
            process.descriptors.enter(call, &values);
        }
        if !is_shown || waits {
            return;
        }
        if role == Role::Exit {
            self.clock.write(out, Some(time), None);
            write_call(out, task, &thread.text);
            out.extend_from_slice(b"?\n");
            out.extend_from_slice(&thread.stack);
            return self.count_line();
        }
        self.newest.tid = Some(task.tid);
        self.newest.thread.clear();
        lines::thread(&mut self.newest.thread, task);
        if !self.gaps.is_empty() {
            self.interrupt(out);
        }
    }

    /// Whether an exit with this number ends the entry.
    fn ends(&self, entry: &Entry, table: usize, number: i64) -> bool {
        let role = |table: usize, number| self.tables[table].call(number).map(|call| call.role);
        let matches = match role(entry.table, entry.number) {
            Some(Role::Exec) => role(table, number) == Some(Role::Exec),
            Some(Role::Sigreturn) => number == -1,
            _ => false,
        };
        (matches || entry.number == number) && self.gaps.is_empty()
    }

    fn exit(
        &mut self,
        layout: Layout,
        context: &SampleContext<'_, '_>,
        resolver: &mut Resolver,
        out: &mut Vec<u8>,
    ) {
        let Some((number, [result])) = layout.read(context.sample.raw) else { return };
        let (task, time) = (context.task, context.sample.time);
        let (thread, process) = self.tasks.get(task.pid, task.tid);
        let (entry, is_new, table) = (thread.entry, thread.is_new, process.table);
        let entry = entry.filter(|entry| self.ends(entry, table, number));
        let (table, number) = entry.map_or((table, number), |entry| (entry.table, entry.number));
        let (call, result) = (self.tables[table].call(number), self.tables[table].signed(result));
        let (errno, duration) = (errno_of(result), entry.map(|entry| time.saturating_sub(entry.time)));
        let is_chosen = self.is_chosen(task, table, number);
        let is_child =
            entry.is_none() && (is_new || result == 0) && call.is_some_and(|it| it.role == Role::Fork);
        if let Some(tallies) = self.tallies.as_mut().filter(|_| is_chosen) {
            if is_child { tallies.note(task) } else { tallies.add(task, (table, number), duration, errno) }
        }
        let is_shown = is_chosen
            && self.spec.has_lines
            && (errno.is_some() || !self.spec.only_failures)
            && duration.unwrap_or(0) >= self.spec.shortest;
        if entry.is_some() && self.newest.tid == Some(task.tid) {
            self.newest.tid = None;
        } else if is_shown || self.newest.tid == Some(task.tid) {
            self.interrupt(out);
        }
        let (thread, process) = self.tasks.get(task.pid, task.tid);
        if is_shown {
            self.clock.origin.get_or_insert(time);
            self.clock.write(out, entry.map(|entry| entry.time), duration);
            if entry.is_none_or(|entry| entry.is_printed) {
                thread.text.clear();
                thread.text.extend_from_slice(b" ... [continued]: ");
                self.tables[table].write_name(number, &mut thread.text);
                thread.text.extend_from_slice(b"())");
            }
            write_call(out, task, &thread.text);
            self.tables[table].write_result(number, result, out);
            out.push(b'\n');
            match entry {
                Some(_) if !thread.stack.is_empty() => out.extend_from_slice(&thread.stack),
                _ => self.stacks.write(out, context, resolver),
            }
        }
        if let Some(call) = call.filter(|_| self.sources.follows_descriptors && errno.is_none()) {
            let values = entry.as_ref().map(|entry| &entry.values);
            process.descriptors.exit(&self.tables[table], call, values, &thread.strings, result as i32);
        }
        thread.forget_call();
        if is_shown {
            self.count_line();
        }
    }

    fn tracepoint(&mut self, context: &SampleContext<'_, '_>, resolver: &mut Resolver, out: &mut Vec<u8>) {
        self.interrupt(out);
        self.clock.origin.get_or_insert(context.sample.time);
        self.clock.write(out, Some(context.sample.time), None);
        lines::thread(out, context.task);
        write_printable(out, context.event.name.as_bytes());
        out.push(b'(');
        self.tracepoints.print(context, out);
        out.extend_from_slice(b")\n");
        self.stacks.write(out, context, resolver);
        self.count_line();
    }
}

/// Makes the text of a thread's entry.
fn describe(tables: &[Table; 2], thread: &mut Thread, process: &Process) {
    let Some(entry) = &thread.entry else { return };
    let around = Surroundings { strings: &thread.strings, descriptors: &process.descriptors };
    thread.text.clear();
    tables[entry.table].write_call(entry.number, &entry.values, around, &mut thread.text);
}

/// Appends what lies between a line's duration and its result.
fn write_call(out: &mut Vec<u8>, task: &Task<'_>, call: &[u8]) {
    lines::thread(out, task);
    let start = out.len();
    out.extend_from_slice(call);
    lines::equals(out, start);
}
