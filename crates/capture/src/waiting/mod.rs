//! The time that threads spend off their CPUs.
//!
//! Switch records say when a thread waits. Its stack comes from a sample of the switch itself, which needs
//! privilege, or from a look at the thread while it is blocked. A session adds such looks to its records as
//! notes, and a [`Ledger`] turns the whole, once unwound, into samples whose periods are nanoseconds.

mod account;
mod brake;
mod ledger;
mod note;
mod output;
mod watch;

use ferf_abi::{Attr, AttrFlags, Event, EventType, SampleType};
use ferf_events::{Plan, PlannedGroup};

pub use self::ledger::{Coverage, Ledger};
pub use self::output::Mode;
pub(crate) use self::watch::Watch;

const SWITCH_EVENT: &str = "waiting-stacks";
const CONTEXT_SWITCHES: u64 = 3;

/// What a session needs to follow waiting threads.
#[derive(Clone, Copy, Debug)]
pub struct Waiting {
    /// The clock of the events.
    pub clock: i32,
    /// perf's numbers for the stack pointer and the instruction pointer.
    pub pointers: [u8; 2],
}

/// Switches happen in the kernel, so their event gives nothing once it is kept to user space.
fn samples_switches(event: &Event) -> bool {
    !event.attr.flags.contains(AttrFlags::EXCLUDE_KERNEL)
}

/// Adds an event that samples every context switch to a plan that records stacks and switch records.
pub fn add_switch_event(plan: &mut Plan) {
    use AttrFlags as F;
    use SampleType as S;
    // Notes and made-up samples have layouts of their own, so ids must be where all layouts agree.
    for event in plan.events_mut() {
        event.attr.sample_type |= S::IDENTIFIER;
        event.attr.sample_type.set(S::ID, event.attr.sample_type.contains(S::READ));
    }
    let model = &plan.groups[0].events[0].attr;
    let stack = S::CALLCHAIN | S::REGS_USER | S::STACK_USER;
    let mut event = ferf_events::PlannedEvent::default();
    event.name = SWITCH_EVENT.into();
    event.origin = plan.events().count();
    event.attr = Attr {
        kind: EventType::SOFTWARE,
        config: CONTEXT_SWITCHES,
        sample_period: 1,
        sample_type: model.sample_type & (S::IDENTIFIER | S::IP | S::TID | S::TIME | S::CPU | stack),
        read_format: model.read_format - ferf_abi::ReadFormat::GROUP,
        flags: model.flags & (F::SAMPLE_ID_ALL | F::USE_CLOCKID | F::EXCLUDE_CALLCHAIN_USER),
        clockid: model.clockid,
        sample_regs_user: model.sample_regs_user,
        sample_stack_user: model.sample_stack_user,
        sample_max_stack: model.sample_max_stack,
        ..Attr::default()
    };
    plan.groups.push(PlannedGroup { name: None, events: vec![event] });
}
