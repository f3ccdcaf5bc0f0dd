//! What to say when descriptors or locked memory run short.

use ferf_events::Plan;
use ferf_host::{Errno, Host, machine};

use crate::{Error, Target};

/// How many descriptors the plan needs, and how to get them.
pub(crate) fn descriptors(host: &dyn Host, plan: &Plan, target: &Target, cpus: usize) -> String {
    let needed = plan.events().count() * cpus * target.threads(host).len().max(1);
    let limit = machine::hard_limit(host, "open files").map_or(String::new(), |limit| format!(" of {limit}"));
    format!(
        "the events need {needed} file descriptors, and the hard limit{limit} (ulimit -Hn) leaves too few; run \
         'sudo prlimit --pid $$ --nofile={}' first, or record fewer threads or events",
        (2 * needed).next_power_of_two().max(1024)
    )
}

/// Why not even the smallest ring, of `bytes`, could be made.
pub(crate) fn ring_refusal(host: &dyn Host, errno: Errno, bytes: usize) -> Error {
    Error(match errno {
        Errno::PERM => format!(
            "cannot lock memory for even the smallest rings, of {} KiB; end this user's other recordings, or {}",
            bytes / 1024,
            lock_remedy(host)
        ),
        Errno::NOMEM => "out of memory for the rings; free some, or record fewer CPUs or threads".into(),
        _ => format!("cannot set up a ring: {}", std::io::Error::from(errno)),
    })
}

/// Says that the rings have `bytes`, and not the `wanted`.
pub(crate) fn smaller_rings(host: &dyn Host, bytes: usize, wanted: usize) -> String {
    let (kib, wanted) = (bytes / 1024, wanted / 1024);
    format!("using rings of {kib} KiB, not {wanted}, as no more memory can be locked; {}", lock_remedy(host))
}

fn lock_remedy(host: &dyn Host) -> String {
    let now = |kib: Option<u64>| kib.map_or(String::new(), |kib| format!(", now {kib} KiB"));
    format!(
        "raise the limit on locked memory (ulimit -l{}) with 'sudo prlimit --pid $$ --memlock=unlimited', or \
         each user's allowance for a CPU (kernel.perf_event_mlock_kb{})",
        now(machine::hard_limit(host, "locked memory")
            .filter(|&limit| limit != u64::MAX)
            .map(|limit| limit / 1024)),
        now(machine::setting(host, "perf_event_mlock_kb").map(|kib| kib as u64))
    )
}
