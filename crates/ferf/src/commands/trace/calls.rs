//! What a plan and a session need to see system calls, live or for a recording.

use anyhow::{Context, ensure};
use ferf_abi::{AttrFlags, SampleType};
use ferf_capture::SystemCalls;
use ferf_events::{Plan, PlannedEvent};
use ferf_host::machine;
use ferf_syscalls::{Abi, Call, NUMBERS, Selection, Table};
use ferf_views::trace::{ENTER, EXIT};

/// The calls to trace on this machine.
#[derive(Clone, Debug)]
pub struct Calls {
    filter: Option<String>,
    pub session: SystemCalls,
}

impl Calls {
    /// `has_arguments` is false if the calls are only to be counted.
    pub fn new(selection: &Selection, has_arguments: bool) -> anyhow::Result<Self> {
        let [_, _, name] = machine::uname();
        let abi =
            Abi::of_machine(&name).with_context(|| format!("the system calls of {name} are not known"))?;
        let tables = Table::pair(abi);
        selection.check(&tables)?;
        let is_shown = |call: &Call| has_arguments && selection.contains(Some(call));
        let follows_descriptors = tables[0].calls().any(|call| call.takes_descriptor() && is_shown(call));
        let is_followed = |call: &Call| follows_descriptors && call.changes_descriptors();
        let masks = |number: u32| {
            let calls = tables.each_ref().map(|table| table.call(number.into()));
            let needed = calls.map(|call| call.filter(|call| is_shown(call) || is_followed(call)));
            Some((number, needed.map(|call| call.map_or(0, Call::text_arguments))))
                .filter(|it| it.1 != [0; 2])
        };
        let text_arguments = (0..NUMBERS as u32).filter_map(masks).collect();
        let filter = selection.kernel_filter(&tables, is_followed);
        Ok(Self { filter, session: SystemCalls { abi, text_arguments, follows_descriptors } })
    }

    /// The events to add to the user's.
    pub fn events() -> String {
        format!("{ENTER},{EXIT}")
    }

    /// Completes a plan that has those events, and is ready to sample.
    pub fn apply(&self, plan: &mut Plan) -> anyhow::Result<()> {
        let is_own = |event: &PlannedEvent| [ENTER, EXIT].contains(&event.name.as_str());
        ensure!(
            plan.events().filter(|event| is_own(event)).count() == 2,
            "trace opens raw_syscalls itself; leave it out of -e"
        );
        for event in plan.events_mut() {
            // The strings' event has fields of its own.
            event.attr.sample_type.remove(SampleType::ID);
            event.attr.sample_type |= SampleType::IDENTIFIER | SampleType::CPU;
            if !is_own(event) {
                continue;
            }
            let attr = &mut event.attr;
            ensure!(
                attr.sample_period == 1 && !attr.flags.contains(AttrFlags::FREQ),
                "trace needs every entry and exit; leave out -c and -F"
            );
            event.filter = self.filter.clone();
            // A call's stack is that of its entry, and the kernel's part is the same for all.
            attr.flags |= AttrFlags::EXCLUDE_CALLCHAIN_KERNEL;
            if event.name == EXIT {
                attr.sample_type
                    .remove(SampleType::CALLCHAIN | SampleType::REGS_USER | SampleType::STACK_USER);
                (attr.sample_regs_user, attr.sample_stack_user) = (0, 0);
            }
        }
        Ok(())
    }
}
