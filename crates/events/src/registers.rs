//! Which registers a recording asks for, and how. What the machine accepts is found by asking it.

use std::sync::Arc;

use ferf_abi::{Attr, Register, RegisterBlock, SimdRequest, WideClass, printable};
use ferf_host::{Errno, Handle, Host, Subject};

use crate::{Plan, PlannedEvent, PlannedGroup, Refused};

const X86_64: u16 = 62;
const XMM: WideClass = WideClass::VECTORS[0];
/// A mask may not be empty on kernels without the SIMD layout, so probes ask for a register that all have.
const ANY_REGISTER: u64 = 1;
/// The kernel sizes a stack copy to fill the record before it adds the interrupt's registers.
const LARGEST_COPY: u32 = 56 << 10;

/// Something that can be named in `-I` or `--user-regs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Wanted {
    Word(Register),
    Class(WideClass),
    /// One XMM register. Only the older layout can leave out the others.
    Xmm(u32),
}

impl Wanted {
    fn named(elf_machine: u16, name: &str) -> Option<Self> {
        let upper = name.to_ascii_uppercase();
        let xmm = || upper.strip_prefix(XMM.name)?.parse().ok().filter(|&number| number < XMM.count);
        let class = || Self::classes().find(|class| class.name == upper);
        let wide = || class().map(Self::Class).or_else(|| xmm().map(Self::Xmm));
        Register::named(elf_machine, name)
            .map(Self::Word)
            .or_else(|| wide().filter(|_| elf_machine == X86_64))
    }

    fn classes() -> impl Iterator<Item = WideClass> {
        WideClass::VECTORS.into_iter().chain([WideClass::OPMASK])
    }

    fn all(elf_machine: u16) -> impl Iterator<Item = Self> {
        let classes = Self::classes().filter(move |_| elf_machine == X86_64);
        Register::all(elf_machine).map(Self::Word).chain(classes.map(Self::Class))
    }

    fn name(self) -> String {
        match self {
            Self::Word(register) => register.name().unwrap_or_default().into(),
            Self::Class(class) => class.name.into(),
            Self::Xmm(number) => format!("{}{number}", XMM.name),
        }
    }

    /// Its bits in a mask without the SIMD layout, if it can be asked for so.
    fn legacy_bits(self) -> Option<u64> {
        match self {
            Self::Word(register) => register.is_in(false).then(|| 1 << register.bit()),
            Self::Class(class) => (class == XMM).then_some(u64::MAX << 32),
            Self::Xmm(number) => Some(3 << (32 + 2 * number)),
        }
    }

    fn is_classic(self) -> bool {
        matches!(self, Self::Word(register) if register.is_in(false))
    }

    /// The flag in `/proc/cpuinfo` of the CPUs that have it. The kernel shows none for APX.
    fn cpu_flag(self) -> Option<&'static str> {
        match self {
            Self::Word(register) if register.is_shadow_stack_pointer() => Some("user_shstk"),
            Self::Class(class) if class.words == 4 => Some("avx"),
            Self::Class(class) if class != XMM => Some("avx512f"),
            _ => None,
        }
    }
}

/// The registers that are wanted, each with its block.
#[derive(Clone, Debug)]
pub struct RegisterRequest {
    elf_machine: u16,
    wanted: Vec<(RegisterBlock, Wanted)>,
    /// The blocks that are to hold every classic register.
    whole: Vec<RegisterBlock>,
}

impl RegisterRequest {
    /// Asks for nothing, of a machine with this ELF machine number.
    pub fn new(elf_machine: u16) -> Self {
        Self { elf_machine, wanted: Vec::new(), whole: Vec::new() }
    }

    /// Adds a list such as `ax,r16,zmm`. An empty one stands for every classic register.
    pub fn add(&mut self, block: RegisterBlock, list: &str) -> Result<(), String> {
        let names: Vec<_> = list.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
        self.whole.extend(names.is_empty().then_some(block));
        for name in names {
            let unknown = || {
                let flag = if block == RegisterBlock::User { "--user-regs=" } else { "-I" };
                format!(
                    "'{}' is no register here; `ferf record {flag}?` lists them",
                    printable(name.as_bytes())
                )
            };
            self.wanted.push((block, Wanted::named(self.elf_machine, name).ok_or_else(unknown)?));
        }
        Ok(())
    }

    /// The names of the registers that every sampling event of a plan can hold in a block.
    pub fn available(
        &self,
        host: &Arc<dyn Host>,
        plan: &Plan,
        block: RegisterBlock,
    ) -> Result<Vec<String>, String> {
        let probes = plan.events().filter(|event| is_sampling(event)).map(|event| Probe::new(host, event));
        let probes: Vec<_> = probes.collect::<Result<_, _>>()?;
        let is_accepted =
            |wanted: &Wanted| probes.iter().all(|probe| probe.layout(&[(block, *wanted)]).is_some());
        Ok(Wanted::all(self.elf_machine).filter(is_accepted).map(Wanted::name).collect())
    }

    /// Adds the registers to a plan's sampling events, and returns the mask of the user's that were asked for.
    pub fn apply(&self, host: &Arc<dyn Host>, plan: &mut Plan) -> Result<u64, String> {
        let mut asked = Attr::default();
        for event in plan.events_mut().filter(|event| is_sampling(event)) {
            let probe = Probe::new(host, event)?;
            let classic = |&block: &RegisterBlock| {
                Wanted::all(self.elf_machine).filter(|it| it.is_classic()).map(move |it| (block, it))
            };
            let accepted = self.whole.iter().flat_map(classic).filter(|&one| probe.layout(&[one]).is_some());
            let wanted: Vec<_> = self.wanted.iter().copied().chain(accepted).collect();
            let layout = probe.layout(&wanted).ok_or_else(|| probe.refusal(&wanted))?;
            layout.ask(&wanted, &mut event.attr);
            layout.ask(&wanted, &mut asked);
        }
        Ok(asked.sample_regs_user)
    }
}

fn is_sampling(event: &PlannedEvent) -> bool {
    event.attr.sample_period != 0 && !event.attr.is_dummy() && !event.is_tracer()
}

/// The two ways to ask. The same bit is SSP in one and half of XMM4 in the other.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Layout {
    Legacy,
    Simd,
}

impl Layout {
    fn ask(self, wanted: &[(RegisterBlock, Wanted)], attr: &mut Attr) {
        let vectors = |wanted: Wanted| match wanted {
            Wanted::Class(class) if class != WideClass::OPMASK => Some(class),
            Wanted::Xmm(_) => Some(XMM),
            _ => None,
        };
        // One width serves both blocks, and the widest holds the others.
        let widest = wanted.iter().filter_map(|&(_, wanted)| vectors(wanted)).max().unwrap_or(XMM);
        let Attr { sample_regs_user, sample_regs_intr, simd, .. } = attr;
        for &(block, wanted) in wanted {
            let (general, vector_mask, predicate_mask) = match block {
                RegisterBlock::User => {
                    (&mut *sample_regs_user, &mut simd.vec_reg_user, &mut simd.pred_reg_user)
                }
                RegisterBlock::Interrupt => {
                    (&mut *sample_regs_intr, &mut simd.vec_reg_intr, &mut simd.pred_reg_intr)
                }
            };
            match wanted {
                _ if self == Self::Legacy => *general |= wanted.legacy_bits().unwrap_or(0),
                Wanted::Word(register) => *general |= 1 << register.bit(),
                Wanted::Class(class @ WideClass::OPMASK) => {
                    (*predicate_mask, simd.pred_reg_qwords) = ((1 << class.count) - 1, class.words);
                }
                _ => (*vector_mask, simd.vec_reg_qwords) = ((1 << widest.count) - 1, widest.words),
            }
            attr.sample_type |= block.field();
            if block == RegisterBlock::Interrupt {
                attr.sample_stack_user = attr.sample_stack_user.min(LARGEST_COPY);
            }
        }
        simd.regs_enabled = (self == Self::Simd).into();
    }
}

/// An event as this machine opens it, to which registers are added on trial.
struct Probe<'a> {
    host: &'a Arc<dyn Host>,
    event: PlannedEvent,
}

impl<'a> Probe<'a> {
    fn new(host: &'a Arc<dyn Host>, event: &PlannedEvent) -> Result<Self, String> {
        let mut plan = Plan { groups: vec![PlannedGroup { name: None, events: vec![event.clone()] }] };
        plan.limit_frequency(&**host, &mut Vec::new());
        loop {
            let probe = Self { host, event: plan.groups[0].events[0].clone() };
            let Err(errno) = probe.open(|_| {}) else { return Ok(probe) };
            let refused = Refused { group: 0, member: 0, subject: Subject::Thread(0), errno };
            if !plan.concede(host, &refused, &mut Vec::new()) {
                return Err(crate::explain(host, &plan, &refused));
            }
        }
    }

    fn open(&self, change: impl FnOnce(&mut Attr)) -> Result<(), Errno> {
        let mut attr = self.event.attr.clone();
        attr.flags |= ferf_abi::AttrFlags::DISABLED;
        change(&mut attr);
        let cpu = self.event.pmu.as_ref().and_then(|pmu| pmu.cpus.as_ref()?.first().copied());
        loop {
            match Handle::open(self.host, &attr, &Subject::Thread(0), cpu, None) {
                // The recording itself will step down in the same way.
                Err(_) if attr.precise_ip > 0 && self.event.has_modifier("P") => attr.precise_ip -= 1,
                result => return result.map(drop),
            }
        }
    }

    /// The layout in which the registers are accepted together. Classic ones keep the small attr.
    fn layout(&self, wanted: &[(RegisterBlock, Wanted)]) -> Option<Layout> {
        let is_new = wanted.iter().any(|(_, wanted)| !wanted.is_classic());
        // Older kernels fill XMM only from a precise event's record of the interrupt.
        let fits_legacy = wanted.iter().all(|&(block, wanted)| {
            wanted.is_classic() || block == RegisterBlock::Interrupt && wanted.legacy_bits().is_some()
        });
        let layouts = [is_new.then_some(Layout::Simd), fits_legacy.then_some(Layout::Legacy)];
        layouts.into_iter().flatten().find(|layout| self.open(|attr| layout.ask(wanted, attr)).is_ok())
    }

    /// Names the first register that is refused, and what lacks it.
    fn refusal(&self, wanted: &[(RegisterBlock, Wanted)]) -> String {
        let is_refused = |one: &&(RegisterBlock, Wanted)| self.layout(&[**one]).is_none();
        let event = printable(self.event.name.as_bytes());
        let Some(&(block, refused)) = wanted.iter().find(is_refused) else {
            return format!("the kernel does not sample these registers together for {event}; ask for fewer");
        };
        let cause = if refused.is_classic() {
            "the kernel does not sample it for this CPU and mode; leave it out".into()
        } else {
            self.missing_support(block, refused)
        };
        format!("cannot sample the register {} with {event}: {cause}", refused.name().to_ascii_lowercase())
    }

    fn missing_support(&self, block: RegisterBlock, refused: Wanted) -> String {
        let layout_alone = self.open(|attr| {
            attr.sample_type |= block.field();
            (attr.sample_regs_user, attr.sample_regs_intr) = (ANY_REGISTER, ANY_REGISTER);
            attr.simd = SimdRequest { regs_enabled: 1, ..SimdRequest::default() };
        });
        let imprecisely = |attr: &mut Attr| {
            Layout::Simd.ask(&[(block, refused)], attr);
            attr.precise_ip = 0;
        };
        let cpuinfo = self.host.text("/proc/cpuinfo").unwrap_or_default();
        let absent = refused.cpu_flag().filter(|flag| !cpuinfo.split_whitespace().any(|word| word == *flag));
        const NEWER: &str = "use a kernel with x86 SIMD register sampling, which is newer than Linux 7.3";
        let cause = match (layout_alone, absent) {
            (Err(Errno::TOOBIG), _) => {
                format!("the kernel lacks it, as its perf_event_attr has no SIMD fields; {NEWER}")
            }
            (Err(Errno::INVAL), _) => {
                format!("the kernel lacks it, though it knows the SIMD fields; {NEWER}")
            }
            (_, Some(flag)) => format!("the CPU lacks it, as /proc/cpuinfo has no {flag} flag; leave it out"),
            (Err(_), None) => "the event's PMU lacks it; use a hardware event of an Intel core PMU".into(),
            (Ok(()), None) if self.open(imprecisely).is_ok() => {
                "the event's PMU lacks it at this precision; try the event without :p".into()
            }
            (Ok(()), None) => {
                "the CPU lacks it, as its PMU takes the SIMD fields but not this; leave it out".into()
            }
        };
        match refused.legacy_bits() {
            Some(_) => format!(
                "{cause}; older kernels give XMM only to -I, with a precise event (:p) of an Intel PMU"
            ),
            None => cause,
        }
    }
}
