//! A recording's scheduler events, decoded in parallel into what the replay needs of each.

use std::sync::Arc;

use ferf_abi::{Description, RecordType, Sideband, printable};
use ferf_kernel_types::{Field, Format};
use foldhash::HashMap;

use super::{Error, Recorded};
use crate::{FieldKey, Resolver, SampleContext, Tracepoints, Visit};

/// Every switch passes through these, so they say nothing about one.
const SCHEDULER: [&str; 3] = ["schedule", "__schedule", "preempt_schedule"];

/// A task's name as the kernel keeps it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Comm([u8; 16]);

impl Comm {
    fn new(text: &[u8]) -> Self {
        Self(std::array::from_fn(|index| text.get(index).copied().unwrap_or(0)))
    }

    pub fn printable(&self) -> Arc<str> {
        printable(self.0.split(|&byte| byte == 0).next().unwrap_or_default()).into()
    }
}

/// A task as a tracepoint's fields name it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Named {
    pub tid: i32,
    pub comm: Comm,
    pub priority: i32,
}

#[derive(Clone, Debug)]
pub(super) enum Action {
    Switch {
        previous: Named,
        next: Named,
        state: char,
        callers: Option<Arc<str>>,
    },
    Wake(Named),
    Migrate {
        task: Named,
        from: i32,
        to: i32,
    },
    Runtime {
        task: Named,
        nanoseconds: u64,
    },
    /// Of the step's own task, as are the next.
    Rename(Arc<str>),
    Fork {
        parent: i32,
        parent_thread: i32,
        is_new: bool,
    },
    Lost(u64),
}

#[derive(Clone, Debug)]
pub(super) struct Step {
    pub time: u64,
    pub cpu: i32,
    /// The task that ran, by its ids in the recorder's namespace; -1 once it has given them up.
    pub pid: i32,
    pub tid: i32,
    pub action: Action,
}

struct TaskFields<'a> {
    tid: &'a Field,
    comm: &'a Field,
    priority: Option<&'a Field>,
}

impl<'a> TaskFields<'a> {
    fn of(format: &'a Format, prefix: &str) -> Option<Self> {
        let field = |name| format.field(&format!("{prefix}{name}"));
        Some(Self { tid: field("pid")?, comm: field("comm")?, priority: field("prio") })
    }

    fn read(&self, raw: &[u8]) -> Option<Named> {
        let priority = self.priority.and_then(|field| field.number(raw)).map_or(-1, |value| value as i32);
        Some(Named { tid: self.tid.number(raw)? as i32, comm: Comm::new(self.comm.text(raw)?), priority })
    }
}

enum Layout<'a> {
    Switch { previous: TaskFields<'a>, next: TaskFields<'a>, state: FieldKey },
    Wake(TaskFields<'a>),
    Migrate { task: TaskFields<'a>, from: &'a Field, to: &'a Field },
    Runtime { task: TaskFields<'a>, runtime: &'a Field },
}

/// Where each event keeps its fields.
pub(super) struct Layouts<'a> {
    description: &'a Description,
    tracepoints: &'a Tracepoints,
    by_event: Vec<Option<Layout<'a>>>,
}

impl<'a> Layouts<'a> {
    pub fn new(description: &'a Description, tracepoints: &'a Tracepoints) -> Result<Self, Error> {
        let of_scheduler = |attr| tracepoints.format(attr).filter(|format| format.system() == "sched");
        let formats: Vec<_> = description.events.iter().map(|event| of_scheduler(&event.attr)).collect();
        let place = |name: &str| formats.iter().position(|format| format.is_some_and(|it| it.name() == name));
        let layout = |(event, format): (usize, &Option<&'a Format>)| {
            // A tracepoint that was recorded twice would tell everything twice.
            let format = format.filter(|format| place(format.name()) == Some(event))?;
            let task = |prefix| TaskFields::of(format, prefix);
            Some(match format.name() {
                "sched_switch" => {
                    let state = FieldKey { field: format.field("prev_state")?.clone(), is_raw: false };
                    Layout::Switch { previous: task("prev_")?, next: task("next_")?, state }
                }
                "sched_wakeup" if place("sched_waking").is_some() => return None,
                "sched_waking" | "sched_wakeup" | "sched_wakeup_new" => Layout::Wake(task("")?),
                "sched_migrate_task" => Layout::Migrate {
                    task: task("")?,
                    from: format.field("orig_cpu")?,
                    to: format.field("dest_cpu")?,
                },
                "sched_stat_runtime" => {
                    Layout::Runtime { task: task("")?, runtime: format.field("runtime")? }
                }
                _ => return None,
            })
        };
        let by_event: Vec<_> = formats.iter().enumerate().map(layout).collect();
        if !by_event.iter().any(|layout| matches!(layout, Some(Layout::Switch { .. }))) {
            return Err(Error::NoSwitches);
        }
        for (event, _) in description.events.iter().zip(&by_event).filter(|(_, layout)| layout.is_some()) {
            if event.attr.sample_period != 1 || event.attr.flags.contains(ferf_abi::AttrFlags::FREQ) {
                return Err(Error::Sampled(printable(event.name.as_bytes()).into()));
            }
        }
        Ok(Self { description, tracepoints, by_event })
    }

    pub fn recorded(&self) -> Recorded {
        let layouts = || self.by_event.iter().flatten();
        Recorded {
            runtimes: layouts().any(|layout| matches!(layout, Layout::Runtime { .. })),
            migrations: layouts().any(|layout| matches!(layout, Layout::Migrate { .. })),
        }
    }
}

/// One worker's decoder.
pub(super) struct Decoder<'a> {
    layouts: &'a Layouts<'a>,
    /// The most frames that a switch names.
    depth: usize,
    /// The letter of each state, which only the format knows.
    states: HashMap<u64, char>,
}

impl<'a> Decoder<'a> {
    pub fn new(layouts: &'a Layouts<'a>, depth: usize) -> Self {
        Self { layouts, depth, states: HashMap::default() }
    }

    pub fn step(&mut self, visit: &Visit<'_, '_>, resolver: &mut Resolver) -> Option<Step> {
        if let Some(context @ SampleContext { sample, .. }) = &visit.sample {
            let action = self.action(context, resolver)?;
            return Some(Step {
                time: sample.time,
                cpu: sample.cpu,
                pid: sample.pid,
                tid: sample.tid,
                action,
            });
        }
        if ![RecordType::COMM, RecordType::FORK, RecordType::LOST].contains(&visit.record.kind) {
            return None;
        }
        let (pid, tid, action) = match Sideband::parse(&visit.record).ok()?? {
            Sideband::Comm(comm) => (comm.pid, comm.tid, Action::Rename(printable(comm.name).into())),
            Sideband::Fork(task) => {
                let is_new = !task.is_exec;
                (task.pid, task.tid, Action::Fork { parent: task.ppid, parent_thread: task.ptid, is_new })
            }
            Sideband::Lost { lost, .. } => (-1, -1, Action::Lost(lost)),
            _ => return None,
        };
        let id = self.layouts.description.events.sample_id(&visit.record).ok();
        let (time, cpu) = id.map_or((0, -1), |(_, id)| (id.time, id.cpu));
        Some(Step { time, cpu, pid, tid, action })
    }

    fn action(&mut self, context: &SampleContext<'_, '_>, resolver: &mut Resolver) -> Option<Action> {
        let raw = context.sample.raw;
        Some(match self.layouts.by_event[context.index].as_ref()? {
            Layout::Switch { previous, next, state } => {
                let letter = || {
                    let mut text = Vec::new();
                    self.layouts.tracepoints.print_field(context, state, &mut text);
                    text.first().filter(|letter| letter.is_ascii_alphabetic()).map_or('?', |&it| it.into())
                };
                let state = *self.states.entry(state.field.number(raw)?).or_insert_with(letter);
                let callers = (self.depth > 0).then(|| self.callers(context, resolver)).flatten();
                Action::Switch { previous: previous.read(raw)?, next: next.read(raw)?, state, callers }
            }
            Layout::Wake(task) => Action::Wake(task.read(raw)?),
            Layout::Migrate { task, from, to } => Action::Migrate {
                task: task.read(raw)?,
                from: from.number(raw)? as i32,
                to: to.number(raw)? as i32,
            },
            Layout::Runtime { task, runtime } => {
                Action::Runtime { task: task.read(raw)?, nanoseconds: runtime.number(raw)? }
            }
        })
    }

    /// As in perf, two more frames are taken than are asked for, since the scheduler's own are dropped.
    fn callers(&self, context: &SampleContext<'_, '_>, resolver: &mut Resolver) -> Option<Arc<str>> {
        if !context.event.attr.sample_type.contains(ferf_abi::SampleType::CALLCHAIN) {
            return None;
        }
        let mut frames = Vec::new();
        resolver.stack(context, |entry| frames.push(entry.frame));
        let names = frames.into_iter().take(self.depth.saturating_add(2)).map(|id| {
            let frame = resolver.frame(id);
            frame.symbol().map_or_else(|_| "[unknown]".into(), |symbol| frame.symbol_name(symbol))
        });
        Some(names.filter(|name| !SCHEDULER.contains(&&**name)).collect::<Vec<_>>().join(" <- ").into())
    }
}
