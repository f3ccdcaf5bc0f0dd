//! Whose processes `-u` means.

use ferf_host::{Host, machine};

pub fn id(text: &str) -> Result<u32, &'static str> {
    let in_list = || {
        let list = std::fs::read("/etc/passwd").ok()?;
        let id = |line: &str| line.strip_prefix(text)?.strip_prefix(':')?.split(':').nth(1)?.parse().ok();
        String::from_utf8_lossy(&list).lines().find_map(id)
    };
    text.parse()
        .ok()
        .or_else(in_list)
        .ok_or("/etc/passwd has no such user; give the number that `id -u` prints")
}

/// Those whose real user this is, except for the recorder.
pub fn processes(host: &dyn Host, user: u32) -> Vec<i32> {
    let owner = |pid: i32| {
        let status = host.text(&format!("/proc/{pid}/status"))?;
        machine::field(&status, "Uid")?.split_whitespace().next()?.parse().ok()
    };
    let mut pids = machine::ids_in(host, "/proc");
    pids.retain(|&pid| pid as u32 != std::process::id() && owner(pid) == Some(user));
    pids
}
