//! What other threads may ask of a running session: to pause its events, and to mark a cut in its records.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ferf_host::{Control, Errno, Handle};

use crate::traces::Intent;

/// The `misc` word of the FINISHED_ROUND record that answers a request for a cut. Everything that happened
/// before the request precedes it, and another round always follows.
pub const CUT: u16 = 1;

/// One group on one thread and CPU: the leader, then its members.
pub(crate) type Instance = Arc<[Handle]>;

/// Starts and stops a session's events, but never the side-band. It does nothing once the session has ended.
pub struct Remote {
    pub(crate) groups: Vec<RemoteGroup>,
    /// Follows the first event, which is the tracer if there is one.
    pub(crate) intent: Intent,
}

/// A group's event names, and its instances.
type RemoteGroup = (Vec<String>, Vec<Weak<[Handle]>>);

impl Remote {
    /// Applies [`Control::Enable`] or [`Control::Disable`] to the events of this name, or to all.
    /// False if there are none.
    pub fn control(&self, name: Option<&str>, request: Control) -> Result<bool, Errno> {
        let (mut has_match, mut is_on) = (false, self.intent.lock());
        if self.groups.first().is_some_and(|(names, _)| is_meant(&names[0], name)) {
            *is_on = matches!(request, Control::Enable);
        }
        for (names, instances) in &self.groups {
            // Members go first, so that they start together with their leader.
            for (member, _) in names.iter().enumerate().rev().filter(|(_, own)| is_meant(own, name)) {
                has_match = true;
                let instances: Vec<_> = instances.iter().filter_map(Weak::upgrade).collect();
                control_all(instances.iter().map(|instance| &instance[member]), request)?;
            }
        }
        Ok(has_match)
    }
}

/// An ordinary user's `cycles` is called `cycles:u`, and answers to both.
fn is_meant(own: &str, name: Option<&str>) -> bool {
    name.is_none_or(|name| own == name || own.strip_suffix(":u") == Some(name))
}

/// Asks twice, since a thread that is born during the first request can inherit the old state.
pub(crate) fn control_all<'a>(
    events: impl Iterator<Item = &'a Handle> + Clone,
    request: Control,
) -> Result<(), Errno> {
    events.clone().chain(events).try_for_each(|event| event.control(request))
}

/// When a session marks a [`CUT`]. Clones share their requests.
#[derive(Clone, Debug, Default)]
pub struct Cuts {
    /// Set it to ask for one. A signal handler may.
    pub is_requested: Arc<AtomicBool>,
    period: Option<Duration>,
    last: Option<Instant>,
}

impl Cuts {
    /// Cuts on request, and also after each `period` if there is one.
    pub fn new(period: Option<Duration>) -> Self {
        Self { period, ..Self::default() }
    }

    pub(crate) fn take_due(&mut self) -> bool {
        let last = self.last.get_or_insert_with(Instant::now);
        let is_due = self.is_requested.swap(false, Ordering::SeqCst)
            || self.period.is_some_and(|period| last.elapsed() >= period);
        if is_due {
            *last = Instant::now();
        }
        is_due
    }
}
