//! Turns a plan of counters into one that records samples and the side-band that explains them.

use ferf_abi::{Attr, AttrFlags, BranchSampleType, EventType, ReadFormat, SampleType};

use crate::{Plan, PlannedEvent, PlannedGroup, names};

/// How often to sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    /// About this many times a second.
    Frequency(u64),
    /// Once in this many events.
    Period(u64),
}

impl Default for Rate {
    fn default() -> Self {
        Self::Frequency(4000)
    }
}

impl Rate {
    pub(crate) fn apply(self, attr: &mut Attr) {
        let (Self::Frequency(value) | Self::Period(value)) = self;
        attr.sample_period = value;
        attr.flags.set(AttrFlags::FREQ, matches!(self, Self::Frequency(_)));
    }
}

/// Where the callers of user code come from. The kernel's own always come from the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallGraph {
    /// The kernel follows frame pointers.
    FramePointers {
        /// The most frames; 0 for the system's limit.
        depth: u16,
    },
    /// Samples carry what an unwinder needs.
    StackCopy {
        /// The mask of user registers.
        registers: u64,
        /// How much of the stack: a multiple of 8.
        bytes: u32,
    },
    /// The CPU's last-branch record, used as a call stack.
    LastBranches,
}

/// What every event of a recording is asked for. An event's own terms and modifiers come first.
#[derive(Clone, Debug, Default)]
pub struct Sampling {
    /// How often.
    pub rate: Rate,
    /// Whether the user chose it. If not, tracepoints and breakpoints take a sample each time they fire.
    pub is_rate_chosen: bool,
    /// Call chains.
    pub call_graph: Option<CallGraph>,
    /// Fields beyond the address, thread and time.
    pub fields: SampleType,
    /// Branch stacks; empty for none.
    pub branches: BranchSampleType,
    /// `EXCLUDE_*` flags for events that name no privilege level.
    pub excluded: AttrFlags,
    /// The clock of the timestamps, if not the kernel's own for events.
    pub clock: Option<i32>,
    /// Side-band beyond mappings and tasks: `CONTEXT_SWITCH`, `BUILD_ID`, `MMAP_DATA`.
    pub sideband: AttrFlags,
    /// Whether side-band needs an event of its own, since it is wanted where or when samples are not.
    pub has_separate_sideband: bool,
}

impl Sampling {
    /// Sets the attrs. Exactly one event gets [`AttrFlags::TASK`] and the rest of the side-band.
    pub fn apply(&self, plan: &mut Plan) {
        for group in &mut plan.groups {
            let is_group = group.events.len() > 1;
            let leader_reads = group.events[0].attr.sample_type.contains(SampleType::READ);
            for (index, event) in group.events.iter_mut().enumerate() {
                self.apply_to_event(event, is_group);
                if index > 0 && leader_reads {
                    // The leader's samples carry this event's count, and stand for it.
                    Rate::Period(0).apply(&mut event.attr);
                }
            }
            if leader_reads {
                let (fields, format) = (group.events[0].attr.sample_type, group.events[0].attr.read_format);
                for member in &mut group.events[1..] {
                    member.attr.sample_type |= fields;
                    member.attr.read_format = format;
                }
            }
        }
        self.add_sideband(plan);
        let first = plan.groups[0].events[0].attr.sample_type;
        // The events that a decoder adds to a trace have fields of their own.
        let are_alike = plan.tracer().is_none() && plan.events().all(|event| event.attr.sample_type == first);
        if plan.events().count() > 1 {
            let id = if are_alike { SampleType::ID } else { SampleType::IDENTIFIER };
            plan.events_mut().for_each(|event| event.attr.sample_type |= id);
        }
    }

    /// What all events share, so that their records can be told apart and put in order.
    fn apply_shared(&self, attr: &mut Attr) {
        attr.sample_type |=
            SampleType::IP | SampleType::TID | SampleType::TIME | self.fields & SampleType::CPU;
        attr.read_format |= ReadFormat::ID | ReadFormat::LOST;
        attr.flags |= AttrFlags::SAMPLE_ID_ALL;
        attr.flags.set(AttrFlags::USE_CLOCKID, self.clock.is_some());
        attr.clockid = self.clock.unwrap_or(0);
    }

    fn apply_to_event(&self, event: &mut PlannedEvent, is_in_group: bool) {
        if !event.has_modifier("ukh") {
            event.attr.flags |= self.excluded;
        }
        let (is_tracer, call_graph) = (event.is_tracer(), event.call_graph.unwrap_or(self.call_graph));
        let is_uprobe = event.is_uprobe();
        let attr = &mut event.attr;
        self.apply_shared(attr);
        if is_tracer {
            return Rate::Period(1).apply(attr);
        }
        if attr.sample_period == 0 {
            let is_hook = is_uprobe || [EventType::TRACEPOINT, EventType::BREAKPOINT].contains(&attr.kind);
            if is_hook && !self.is_rate_chosen { Rate::Period(1) } else { self.rate }.apply(attr);
        }
        if attr.kind == EventType::TRACEPOINT {
            attr.sample_type |= SampleType::RAW | SampleType::CPU;
            // With this field the kernel samples every hit, whatever the period, and gives each its own weight.
            attr.sample_type.set(SampleType::PERIOD, attr.sample_period == 1);
        }
        attr.sample_type |= self.fields;
        if attr.flags.contains(AttrFlags::FREQ) {
            attr.sample_type |= SampleType::PERIOD;
        }
        if attr.sample_type.contains(SampleType::READ) {
            attr.sample_type |= SampleType::ID;
            attr.read_format.set(ReadFormat::GROUP, is_in_group);
        }
        if attr.is_dummy() {
            return;
        }
        attr.branch_sample_type = self.branches;
        match call_graph {
            None => {}
            Some(CallGraph::FramePointers { depth }) => attr.sample_max_stack = depth,
            Some(CallGraph::StackCopy { registers, bytes }) => {
                attr.sample_type |= SampleType::REGS_USER | SampleType::STACK_USER;
                attr.flags |= AttrFlags::EXCLUDE_CALLCHAIN_USER;
                (attr.sample_regs_user, attr.sample_stack_user) = (registers, bytes);
            }
            Some(CallGraph::LastBranches) => {
                use BranchSampleType as B;
                attr.branch_sample_type = B::USER | B::CALL_STACK | B::NO_CYCLES | B::NO_FLAGS | B::HW_INDEX;
            }
        }
        attr.sample_type.set(SampleType::CALLCHAIN, call_graph.is_some());
        attr.sample_type.set(SampleType::BRANCH_STACK, !attr.branch_sample_type.is_empty());
        limit_call_chain(attr);
    }

    fn add_sideband(&self, plan: &mut Plan) {
        use AttrFlags as F;
        let mut flags = F::MMAP | F::MMAP2 | F::COMM | F::COMM_EXEC | F::TASK | F::KSYMBOL | self.sideband;
        if self.fields.contains(SampleType::ADDR) {
            flags |= F::MMAP_DATA;
        }
        // An event that is on only some CPUs would miss some.
        let is_partial = plan.events().any(|event| event.pmu.as_ref().is_some_and(|pmu| pmu.cpus.is_some()));
        if !self.has_separate_sideband && !is_partial {
            plan.groups[0].events[0].attr.flags |= flags;
            return;
        }
        flags |= F::EXCLUDE_KERNEL | F::EXCLUDE_HV | F::EXCLUDE_GUEST;
        let (kind, config) = (EventType::SOFTWARE, names::DUMMY);
        let mut attr = Attr { kind, config, sample_period: 1, flags, ..Default::default() };
        self.apply_shared(&mut attr);
        let (name, modifiers) = ("dummy:u".into(), "u".into());
        let dummy = PlannedEvent { name, modifiers, attr, origin: usize::MAX, ..Default::default() };
        plan.groups.push(PlannedGroup { name: None, events: vec![dummy] });
    }
}

/// Newer kernels want privilege for a chain that could hold their frames, even where no sample can.
pub(crate) fn limit_call_chain(attr: &mut Attr) {
    if attr.sample_type.contains(SampleType::CALLCHAIN) && attr.flags.contains(AttrFlags::EXCLUDE_KERNEL) {
        attr.flags |= AttrFlags::EXCLUDE_CALLCHAIN_KERNEL;
    }
}

/// Reads the list of `--branch-filter`, such as `any_call,u`.
pub fn parse_branch_filter(text: &str) -> Result<BranchSampleType, String> {
    use BranchSampleType as B;
    const FILTERS: [(&str, B); 20] = [
        ("u", B::USER),
        ("k", B::KERNEL),
        ("hv", B::HV),
        ("any", B::ANY),
        ("any_call", B::ANY_CALL),
        ("any_ret", B::ANY_RETURN),
        ("ind_call", B::IND_CALL),
        ("abort_tx", B::ABORT_TX),
        ("in_tx", B::IN_TX),
        ("no_tx", B::NO_TX),
        ("cond", B::COND),
        ("stack", B::CALL_STACK),
        ("ind_jmp", B::IND_JUMP),
        ("call", B::CALL),
        ("no_flags", B::NO_FLAGS),
        ("no_cycles", B::NO_CYCLES),
        ("save_type", B::TYPE_SAVE),
        ("hw_index", B::HW_INDEX),
        ("priv", B::PRIV_SAVE),
        ("counter", B::COUNTERS),
    ];
    let find = |word: &str| {
        let found = FILTERS.iter().find(|(name, _)| name.eq_ignore_ascii_case(word.trim()));
        found.map(|(_, bit)| *bit).ok_or_else(|| format!("use {}", FILTERS.map(|(name, _)| name).join(", ")))
    };
    let filter: B = text.split(',').map(find).collect::<Result<_, _>>()?;
    Ok(if (B::USER | B::KERNEL | B::HV).contains(filter) { filter | B::ANY } else { filter })
}
