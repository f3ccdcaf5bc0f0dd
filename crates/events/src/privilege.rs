//! What this process is allowed, and what would allow it more.

use ferf_host::Host;
use ferf_host::machine::{field, setting};

const CAPABILITIES: [(u32, &str); 5] = [
    (38, "CAP_PERFMON"),
    (21, "CAP_SYS_ADMIN"),
    (19, "CAP_SYS_PTRACE"),
    (34, "CAP_SYSLOG"),
    (14, "CAP_IPC_LOCK"),
];

/// The facts that decide whether the kernel lets this process open events.
#[derive(Clone, Debug)]
pub struct Privilege {
    /// `kernel.perf_event_paranoid`, if the kernel has it.
    pub paranoid: Option<i64>,
    /// The capabilities that matter to profiling, by name.
    pub capabilities: Vec<&'static str>,
    /// Whether it is in a user namespace, where capabilities do not count for events.
    pub is_contained: bool,
    /// Whether a seccomp filter screens its system calls.
    pub is_filtered: bool,
}

impl Privilege {
    /// Reads them.
    pub fn of(host: &dyn Host) -> Self {
        let status = host.text("/proc/self/status").unwrap_or_default();
        let mask = field(&status, "CapEff").and_then(|mask| u64::from_str_radix(mask, 16).ok()).unwrap_or(0);
        let held = CAPABILITIES.into_iter().filter(|(bit, _)| mask >> bit & 1 != 0);
        Self {
            paranoid: setting(host, "perf_event_paranoid"),
            capabilities: held.map(|(_, name)| name).collect(),
            is_contained: host.text("/proc/self/uid_map").is_some_and(|map| !map.ends_with("4294967295")),
            is_filtered: field(&status, "Seccomp") == Some("2"),
        }
    }

    /// Whether it holds this capability over the whole machine.
    pub fn has(&self, capability: &str) -> bool {
        !self.is_contained && self.capabilities.contains(&capability)
    }

    /// Whether the paranoid level forbids what needs `level` or below.
    pub(crate) fn lacks(&self, level: i64) -> bool {
        // The levels above 2 are Debian's and Ubuntu's, and older versions of them ignore CAP_PERFMON.
        let is_exempt = self.has("CAP_SYS_ADMIN") || self.has("CAP_PERFMON") && level < 2;
        !is_exempt && self.paranoid.unwrap_or(2) > level
    }

    /// How to get privilege, as the end of a sentence.
    pub(crate) fn remedy(&self) -> String {
        let capability = if self.paranoid > Some(2) { "CAP_SYS_ADMIN" } else { "CAP_PERFMON" };
        if self.is_contained {
            format!("run ferf outside this user namespace, as root or with {capability}")
        } else {
            format!("run ferf as root or with {capability}")
        }
    }

    /// How to be shown the kernel's addresses, as the end of a sentence.
    pub fn address_remedy(&self, host: &dyn Host) -> &'static str {
        match setting(host, "kptr_restrict") {
            Some(2..) if self.has("CAP_SYSLOG") => "run 'sudo sysctl kernel.kptr_restrict=1'",
            Some(2..) => "run 'sudo sysctl kernel.kptr_restrict=0 kernel.perf_event_paranoid=1'",
            _ => {
                "run 'sudo sysctl kernel.kptr_restrict=0 kernel.perf_event_paranoid=1', or run ferf as root or \
                 with CAP_SYSLOG"
            }
        }
    }

    /// Says that `what` needs a lower paranoid level, and how to get it.
    pub(crate) fn needs(&self, what: &str, level: i64) -> String {
        format!(
            "{what} needs kernel.perf_event_paranoid at {level} or below, and it is {}; run \
             'sudo sysctl kernel.perf_event_paranoid={level}', or {}",
            self.paranoid.unwrap_or(2),
            self.remedy()
        )
    }
}
