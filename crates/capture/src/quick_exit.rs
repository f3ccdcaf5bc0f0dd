//! Spares the user the wait for closing tracepoints.
//!
//! The kernel waits for RCU, some 80 ms, as the last event of each tracepoint is closed, and closes one at a
//! time. So one more event of each, which is never enabled, is left to a process that outlives this one.

use std::collections::BTreeSet;
use std::sync::Arc;

use ferf_abi::{Attr, EventType};
use ferf_events::{Plan, harmless_attr};
use ferf_host::{Handle, Host, Subject};

/// Probes are left out, since one cannot be removed while it has an event.
pub(crate) fn prepare(host: &Arc<dyn Host>, plan: &Plan) {
    let tracepoints = plan.events().filter_map(|event| event.tracepoint.as_ref());
    let ids: BTreeSet<_> = tracepoints.filter(|it| !it.is_probe()).map(|it| it.id).collect();
    if ids.len() < 2 {
        return;
    }
    host.raise_descriptor_limit();
    let open = |config| {
        let attr = Attr { kind: EventType::TRACEPOINT, config, ..harmless_attr() };
        Handle::open(host, &attr, &Subject::Thread(0), None, None).ok()
    };
    let handles: Vec<_> = ids.into_iter().filter_map(open).collect();
    host.keep_past_exit(&handles.iter().map(Handle::descriptor).collect::<Vec<_>>());
}
