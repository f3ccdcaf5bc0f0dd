//! A plan, opened on every thread and CPU of a target.

mod chase;

use std::sync::Arc;

use ferf_abi::{AttrFlags, ByteOrder, Counters, Event, Group, Reader, SampleType};
use ferf_events::{Plan, PlannedGroup, Refused, explain, explain_filter, harmless_attr};
use ferf_host::{Control, Errno, Handle, Host, Subject, machine};

use crate::remote::{Instance, control_all};
use crate::rings::{self, Place, Rings};
use crate::target::cpu_subject;
use crate::traces::{self, Traces};
use crate::{Error, Options, Remote, Target, limits};

/// Descriptors that events must leave for /proc, binaries and the output.
const SPARE_DESCRIPTORS: u64 = 16;

/// The open events and their rings.
pub(crate) struct Opened {
    /// The plan as the kernel accepted it.
    pub plan: Plan,
    pub rings: Rings,
    pub traces: Traces,
    /// What adds the text arguments of system calls to the rings.
    pub strings: Option<crate::calls::Strings>,
    /// Records that were taken from the rings while opening.
    pub early: Vec<u8>,
    /// Whether some threads may have inherited events besides their own.
    pub may_repeat: bool,
    /// Whether some threads may have none.
    has_gaps: bool,
    /// By group; then for each thread and CPU, the leader and its members.
    handles: Vec<Vec<Instance>>,
    ring_owners: Vec<Handle>,
}

enum Failure {
    Event(Refused),
    Ring(Errno),
    Descriptors,
    Final(Error),
}

fn has_sideband(group: &PlannedGroup) -> bool {
    group.events[0].attr.flags.contains(AttrFlags::TASK)
}

impl Opened {
    /// Tries until the kernel accepts or nothing is left to concede. Only side-band is enabled.
    pub fn open(
        host: &Arc<dyn Host>,
        mut plan: Plan,
        target: &Target,
        options: &Options,
        notices: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let online = machine::online_cpus(&**host);
        target.check(&**host, &online)?;
        // Events that only just fitted would leave no descriptors for /proc, binaries and the output.
        host.raise_descriptor_limit();
        host.raise_lock_limit();
        crate::quick_exit::prepare(host, &plan);
        plan.limit_frequency(&**host, notices);
        prepare(&mut plan, target, options, &online)?;
        let page = host.page_size();
        let count = if options.is_per_thread { target.threads(&**host).len() } else { online.len() };
        let wanted = options.ring_bytes.unwrap_or_else(|| rings::default_size(&plan, count));
        let wanted = wanted.div_ceil(page).next_power_of_two();
        let stack = plan.events().map(|event| event.attr.sample_stack_user as usize).max().unwrap_or(0);
        if wanted * page < 2 * stack {
            return Err(Error(format!(
                "a ring must hold two stack copies; give -m at least {}K",
                (2 * stack).div_ceil(1024)
            )));
        }
        let (mut pages, mut is_per_thread) = (wanted, options.is_per_thread);
        let mut aux_pages = options.tracing.pages(&plan, page);
        let opened = loop {
            appoint_leaders(&mut plan, target, options);
            let attempt = Attempt { host, target, online: &online, is_per_thread };
            match attempt.run(plan.clone(), pages, Traces::new(options.tracing, aux_pages)) {
                Ok(opened) => break opened,
                Err(Failure::Event(refused)) if plan.concede(host, &refused, notices) => {}
                Err(Failure::Descriptors | Failure::Event(Refused { errno: Errno::MFILE, .. })) => {
                    let shortage = limits::descriptors(&**host, &plan, target, online.len());
                    if is_per_thread || !target.is_attached() {
                        return Err(Error(shortage));
                    }
                    // One descriptor serves a thread on every CPU, but the kernel lets no child inherit it.
                    is_per_thread = true;
                    plan.events_mut().for_each(|event| event.attr.flags.remove(AttrFlags::INHERIT));
                    notices
                        .push(format!("threads and children that start later are not recorded: {shortage}"));
                }
                Err(Failure::Event(refused)) => return Err(Error(explain(host, &plan, &refused))),
                Err(Failure::Ring(Errno::PERM | Errno::NOMEM)) if traces::shrink(&mut aux_pages, pages) => {}
                Err(Failure::Ring(Errno::PERM | Errno::NOMEM)) if pages > 1 && pages * page >= 4 * stack => {
                    pages /= 2
                }
                Err(Failure::Ring(errno)) => return Err(limits::ring_refusal(&**host, errno, pages * page)),
                Err(Failure::Final(error)) => return Err(error),
            }
        };
        if opened.has_gaps {
            let remedy = "run the program under ferf, or use -a";
            notices.push(format!(
                "threads come and go faster than they can be attached, so some may be missed; {remedy}"
            ));
        }
        if pages < wanted && options.ring_bytes.is_some() {
            notices.push(limits::smaller_rings(&**host, pages * page, wanted * page));
        }
        Ok(opened)
    }

    /// Starts or stops every group.
    pub fn control(&self, request: Control) -> Result<(), Errno> {
        let mut is_on = self.traces.intent.lock();
        *is_on = matches!(request, Control::Enable);
        control_all(self.handles.iter().flatten().map(|instance| &instance[0]), request)
    }

    /// The means to start and stop the groups that carry no side-band.
    pub fn remote(&self) -> Remote {
        let groups = self.plan.groups.iter().zip(&self.handles).filter(|(group, _)| !has_sideband(group));
        let groups = groups.map(|(group, instances)| {
            let names = group.events.iter().map(|event| event.name.clone());
            (names.collect(), instances.iter().map(Arc::downgrade).collect())
        });
        Remote { groups: groups.collect(), intent: self.traces.intent.clone() }
    }

    /// The events as a recording describes them.
    pub fn describe(&self) -> Vec<Event> {
        let groups = self.plan.groups.iter().zip(&self.handles);
        let events = groups.flat_map(|(group, instances)| {
            let members = group.events.len();
            group.events.iter().enumerate().map(move |(member, event)| Event {
                attr: event.stored_attr(),
                name: event.name.clone(),
                ids: instances.iter().map(|instance| instance[member].id()).collect(),
                group: (member == 0 && members > 1).then(|| Group { name: group.name.clone(), members }),
            })
        });
        events.collect()
    }

    /// For each event of [`Self::describe`], the records that found no room in a ring.
    pub fn lost(&self) -> Vec<u64> {
        let mut totals = Vec::new();
        for (group, instances) in self.plan.groups.iter().zip(&self.handles) {
            for (member, event) in group.events.iter().enumerate() {
                let lost = |handle: &Handle| {
                    let bytes = handle.read().ok()?;
                    let reader = &mut Reader::new(&bytes, ByteOrder::NATIVE);
                    let counters = Counters::parse(reader, event.attr.read_format).ok()?;
                    counters.iter().find(|counter| counter.id == handle.id()).map(|counter| counter.lost)
                };
                totals.push(instances.iter().filter_map(|instance| lost(&instance[member])).sum());
            }
        }
        totals
    }
}

/// Drops the groups that have no CPU to run on, and says whether the others follow new tasks.
fn prepare(plan: &mut Plan, target: &Target, options: &Options, online: &[u32]) -> Result<(), Error> {
    target.drop_absent_groups(plan, online)?;
    let inherits = !matches!(target, Target::Cpus { .. }) && options.inherits && !options.is_per_thread;
    plan.events_mut().for_each(|event| event.attr.flags.set(AttrFlags::INHERIT, inherits));
    // Ids tell a thread's own events from those that it inherited. Several events have them already.
    if inherits && target.is_attached() && plan.events().count() == 1 {
        plan.events_mut().for_each(|event| event.attr.sample_type |= SampleType::ID);
    }
    Ok(())
}

/// Leaders start and stop their members. A concession can make new leaders, so this is done for each try.
fn appoint_leaders(plan: &mut Plan, target: &Target, options: &Options) {
    for group in &mut plan.groups {
        let starts_at_exec =
            matches!(target, Target::Command(_)) && (options.delay.is_zero() || has_sideband(group));
        let (leader, members) = group.events.split_at_mut(1);
        leader[0].attr.flags |= AttrFlags::DISABLED;
        leader[0].attr.flags.set(AttrFlags::ENABLE_ON_EXEC, starts_at_exec);
        for member in members {
            member.attr.flags.remove(AttrFlags::PINNED | AttrFlags::EXCLUSIVE);
        }
    }
}

/// One try at opening everything.
struct Attempt<'a> {
    host: &'a Arc<dyn Host>,
    target: &'a Target,
    online: &'a [u32],
    is_per_thread: bool,
}

impl Attempt<'_> {
    fn run(&self, mut plan: Plan, pages: usize, traces: Traces) -> Result<Opened, Failure> {
        traces.set_watermark(&mut plan, self.host.page_size());
        // The kernel wakes the reader when half the ring is full, which for stack copies is too late.
        if plan.events().any(|event| event.attr.has_stack_copy()) {
            for event in plan.events_mut() {
                event.attr.flags |= AttrFlags::WATERMARK;
                event.attr.wakeup_events = (pages * self.host.page_size() / 4).min(4 << 20) as u32;
            }
        }
        let handles = plan.groups.iter().map(|_| Vec::new()).collect();
        let mut opened = Opened {
            plan,
            rings: Rings::new(pages),
            traces,
            strings: None,
            early: Vec::new(),
            may_repeat: false,
            has_gaps: false,
            handles,
            ring_owners: Vec::new(),
        };
        match self.target {
            Target::Cpus { cpus, cgroups } => self.open_cpus(&mut opened, cpus.as_deref(), cgroups)?,
            _ => self.open_threads(&mut opened)?,
        }
        Ok(opened)
    }

    fn open_cpus(
        &self,
        opened: &mut Opened,
        cpus: Option<&[u32]>,
        cgroups: &[String],
    ) -> Result<(), Failure> {
        for index in 0..opened.plan.groups.len() {
            let group = &opened.plan.groups[index];
            // A task may be sampled on a chosen CPU, or in a chosen control group, after it was set up elsewhere.
            let (cpus, cgroups) = if has_sideband(group) { (None, &[][..]) } else { (cpus, cgroups) };
            let subject =
                cpu_subject(&**self.host, cgroups, group.events[0].origin).map_err(Failure::Final)?;
            for &cpu in cpus.unwrap_or(self.online) {
                self.open_group(opened, index, &subject, Place::Cpu(cpu))?;
            }
        }
        Ok(())
    }

    fn open_threads(&self, opened: &mut Opened) -> Result<(), Failure> {
        let host = &**self.host;
        // Only a tracer's own ring can have an AUX ring.
        if self.target.is_attached() && !self.is_per_thread && opened.plan.tracer().is_none() {
            self.make_rings(opened)?;
        }
        let inherits = opened.plan.events().all(|event| event.attr.flags.contains(AttrFlags::INHERIT));
        if inherits && self.target.is_attached() {
            self.follow_threads(opened)?;
        } else {
            for tid in self.target.threads(host) {
                self.open_thread(opened, tid)?;
            }
        }
        if self.target.is_attached() && is_short_of_descriptors(host) {
            return Err(Failure::Descriptors);
        }
        if opened.handles.iter().any(Vec::is_empty) {
            return Err(Failure::Final(Error("every thread to record has exited".into())));
        }
        Ok(())
    }

    /// Mapping a ring is slow, so it is done before a running thread is half attached.
    fn make_rings(&self, opened: &mut Opened) -> Result<(), Failure> {
        let (model, mut attr) = (&opened.plan.groups[0].events[0].attr, harmless_attr());
        attr.flags |= model.flags & (AttrFlags::WATERMARK | AttrFlags::USE_CLOCKID);
        (attr.wakeup_events, attr.clockid) = (model.wakeup_events, model.clockid);
        for &cpu in self.online {
            let subject = Subject::Thread(0);
            let owner = Handle::open(self.host, &attr, &subject, Some(cpu), None)
                .map_err(|errno| Failure::Event(Refused { group: 0, member: 0, subject, errno }))?;
            opened.rings.connect(Place::Cpu(cpu), &owner).map_err(Failure::Ring)?;
            opened.ring_owners.push(owner);
        }
        Ok(())
    }

    /// False if the thread exits first.
    fn open_thread(&self, opened: &mut Opened, tid: i32) -> Result<bool, Failure> {
        let cpus = self.online.iter().map(|&cpu| Place::Cpu(cpu));
        let places = if self.is_per_thread { vec![Place::Thread(tid)] } else { cpus.collect() };
        for index in 0..opened.plan.groups.len() {
            for &place in &places {
                let mut open = || self.open_group(opened, index, &Subject::Thread(tid), place);
                // A thread may exit, or swap events with a child, between a leader and its members.
                let is_parted = |result: &_| {
                    matches!(
                        result,
                        Err(Failure::Event(Refused { errno: Errno::INVAL | Errno::NODEV, member: 1.., .. }))
                    )
                };
                match (0..3).map(|_| open()).find(|result| !is_parted(result)).unwrap_or_else(open) {
                    Err(Failure::Event(Refused { errno: Errno::SRCH, .. })) => return Ok(false),
                    result => result?,
                }
            }
        }
        Ok(true)
    }

    fn open_group(
        &self,
        opened: &mut Opened,
        group: usize,
        subject: &Subject,
        place: Place,
    ) -> Result<(), Failure> {
        let planned = &opened.plan.groups[group];
        let cpu = if let Place::Cpu(cpu) = place { Some(cpu) } else { None };
        if cpu.is_some_and(|cpu| !planned.covers(cpu)) {
            return Ok(());
        }
        let refused =
            |member, errno| Failure::Event(Refused { group, member, subject: subject.clone(), errno });
        let mut instance: Vec<Handle> = Vec::new();
        for (member, event) in planned.events.iter().enumerate() {
            let handle = Handle::open(self.host, &event.attr, subject, cpu, instance.first());
            instance.push(handle.map_err(|errno| refused(member, errno))?);
            if let Some(filter) = &event.filter {
                instance[member]
                    .set_filter(filter)
                    .map_err(|errno| Failure::Final(Error(explain_filter(event, errno))))?;
            }
        }
        let instance: Instance = instance.into();
        instance.iter().try_for_each(|handle| opened.rings.connect(place, handle)).map_err(Failure::Ring)?;
        if planned.events[0].is_tracer() {
            opened.traces.connect(place, &instance, opened.rings.pages).map_err(Failure::Ring)?;
        }
        if has_sideband(planned) {
            opened.rings.watch(place, &instance[0]);
            if !matches!(self.target, Target::Command(_)) {
                instance[0].control(Control::Enable).map_err(|errno| refused(0, errno))?;
            }
        }
        opened.handles[group].push(instance);
        Ok(())
    }
}

fn is_short_of_descriptors(host: &dyn Host) -> bool {
    let is_near =
        |limit| host.list("/proc/self/fd").is_ok_and(|open| open.len() as u64 + SPARE_DESCRIPTORS > limit);
    // With none left, not even the limit can be read.
    let is_out =
        host.list("/proc/self").is_err_and(|error| Errno::from_io_error(&error) == Some(Errno::MFILE));
    is_out || machine::hard_limit(host, "open files").is_some_and(is_near)
}
