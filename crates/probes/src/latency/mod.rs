//! The durations of a function's calls.
//!
//! A [`Stopwatch`] is the probes at a function's start and at its ends. [`Pairs`] matches their samples by
//! thread and stack pointer, and fills a [`Histogram`].

mod histogram;
mod pairs;

use std::collections::BTreeSet;

use ferf_binaries::Definition;
use ferf_disasm::{Branch, Isa};
pub use histogram::Histogram;
pub use pairs::{Durations, Pairs};

use crate::places::Site;
use crate::syntax::{Place, Within};
use crate::{Point, Probe, Result, Subject, error};

/// How many functions are followed through tail calls.
const FOLLOWED_LIMIT: usize = 32;

/// How the end of a call is seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// By probes on the return instructions, which change nothing that the program can see.
    ReturnInstructions,
    /// By the kernel's return probe, which replaces the return address. It follows any tail call.
    ReturnProbe,
}

/// The probes that time a function.
pub struct Stopwatch {
    /// The event at the start, and the one at the end.
    pub probes: [Probe; 2],
    /// What the second is.
    pub method: Method,
    /// Whether calls leave their return address on the stack.
    pushes_return_address: bool,
}

#[derive(Default)]
struct Exits {
    returns: BTreeSet<u64>,
    /// Whether the function may end somewhere else.
    is_open: bool,
}

impl Subject {
    /// The probes that time the functions which a point names.
    pub fn stopwatch(&self, point: &Point, notices: &mut Vec<String>) -> Result<Stopwatch> {
        let name = &point.text;
        if !matches!(point.place, Place::Function { within: Within::Entry, .. }) {
            return Err(error!("'{name}' is no function; write FUNCTION or FUNCTION@FILE"));
        }
        if self.is_go() {
            return Err(error!(
                "Go moves its stacks and its calls between threads, so they cannot be timed; use Go's execution tracer"
            ));
        }
        let (inlined, sites): (Vec<_>, Vec<_>) = self.sites(point)?.into_iter().partition(Site::is_inlined);
        match inlined.len() {
            _ if sites.is_empty() => {
                return Err(error!("{name} is always inlined, so it has no calls to time; time its caller"));
            }
            0 => {}
            count => notices.push(format!("{name} is also inlined in {count} places, which are not timed")),
        }
        let starts: BTreeSet<_> = sites.iter().map(|site| site.address).collect();
        if starts.iter().any(|&start| self.starts_loop(start)) {
            notices.push(format!("{name} jumps back to its first instruction, so each pass counts as a call, and only the last is timed"));
        }
        let exits = self.exits(&starts);
        if starts.iter().any(|start| exits.returns.contains(start)) {
            return Err(error!("{name} is a single return instruction, so there is nothing to time"));
        }
        let method =
            if exits.is_open && !self.may_throw() { Method::ReturnProbe } else { Method::ReturnInstructions };
        if method == Method::ReturnInstructions && exits.returns.is_empty() {
            return Err(error!(
                "{name} has no return instruction that can be found, and a return probe is not safe here; time what it calls"
            ));
        }
        if exits.is_open {
            let result = match method {
                Method::ReturnInstructions => "such calls count as unmatched",
                Method::ReturnProbe => "it gets a return probe, through which no exception can pass",
            };
            notices.push(format!("{name} may end by a jump that cannot be followed, so {result}"));
        }
        let ends = if method == Method::ReturnProbe { &starts } else { &exits.returns };
        self.stopwatch_at(["call", "end"], [&starts, ends], method)
    }

    /// The probes for a function of this process that has one return, at a file offset. Timing it shows what they add.
    pub fn idle_stopwatch(&self, offset: u64, method: Method) -> Result<Stopwatch> {
        let find = || {
            let address = self.image().ok()?.address_of_offset(offset)?;
            let start = Definition {
                address,
                stored: String::new(),
                shown: String::new(),
                size: 0,
                is_function: true,
                is_indirect: false,
            };
            let is_return = |step: &crate::code::Step| step.branch == Some(Branch::Return);
            let end = (1..256).find_map(|size| {
                self.steps(&Definition { size, ..start.clone() })?.pop().filter(is_return)
            })?;
            Some(
                [address, if method == Method::ReturnProbe { address } else { end.address }]
                    .map(|at| BTreeSet::from([at])),
            )
        };
        let [starts, ends] = find().ok_or_else(|| error!("cannot find ferf's own empty function"))?;
        self.stopwatch_at(["idle_call", "idle_end"], [&starts, &ends], method)
    }

    fn stopwatch_at(
        &self,
        events: [&str; 2],
        addresses: [&BTreeSet<u64>; 2],
        method: Method,
    ) -> Result<Stopwatch> {
        let pushes_return_address = match self.isa() {
            Some(Isa::X86_64) => true,
            Some(Isa::Arm64) => false,
            _ => return Err(error!("calls can be timed in programs for x86-64 and arm64 only")),
        };
        let probe = |index: usize| {
            let place = |&address: &u64| Ok((self.place(&Site { address, ..Site::default() })?, Vec::new()));
            Ok(Probe {
                group: String::new(),
                event: events[index].into(),
                description: String::new(),
                is_return: index == 1 && method == Method::ReturnProbe,
                file: self.path.clone(),
                places: addresses[index].iter().map(place).collect::<Result<_>>()?,
            })
        };
        Ok(Stopwatch { probes: [probe(0)?, probe(1)?], method, pushes_return_address })
    }

    /// The return instructions of the functions, of their cold parts, and of those that they jump to.
    fn exits(&self, starts: &BTreeSet<u64>) -> Exits {
        let (mut exits, mut seen) = (Exits::default(), BTreeSet::new());
        let mut waiting: Vec<_> = starts.iter().copied().collect();
        while let Some(address) = waiting.pop() {
            let function = self.function_at(address).filter(|_| seen.len() < starts.len() + FOLLOWED_LIMIT);
            if function.as_ref().is_some_and(|function| !seen.insert(function.address)) {
                continue;
            }
            let Some((steps, function)) = function.and_then(|it| Some((self.steps(&it)?, it))) else {
                exits.is_open = true;
                continue;
            };
            for step in steps {
                match (step.branch, step.target) {
                    (Some(Branch::Return), _) => _ = exits.returns.insert(step.address),
                    (Some(Branch::Jump | Branch::Conditional), Some(target)) => {
                        waiting.extend(
                            Some(target)
                                .filter(|target| target.wrapping_sub(function.address) >= function.size),
                        );
                    }
                    // With a frame still on the stack, an indirect jump is a switch, and no tail call.
                    (Some(Branch::Jump), None) => {
                        let [here, at_start] = [step.address, *starts.first().unwrap_or(&address)]
                            .map(|at| self.frames.frame_address(at));
                        exits.is_open |= here.is_none() || here == at_start;
                    }
                    _ => {}
                }
            }
        }
        exits
    }
}
