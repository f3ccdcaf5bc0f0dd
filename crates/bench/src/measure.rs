//! The time and the peak memory of one command.

use std::fmt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::ensure;
use wait4::Wait4;

/// What `timeout` exits with when it had to stop its command.
const TIMED_OUT: i32 = 124;

#[derive(Clone, Copy, Debug)]
pub struct Cost {
    pub seconds: f64,
    pub peak_bytes: u64,
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let decimals = if self.seconds < 1.0 { 3 } else { 1 };
        write!(f, "{:.decimals$} s, {} MB", self.seconds, self.peak_bytes / 1_000_000)
    }
}

/// Runs a command with its output discarded. `None` if it ran out of time.
pub fn once(command: &mut Command) -> anyhow::Result<Option<Cost>> {
    let start = Instant::now();
    let used = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?.wait4()?;
    let seconds = start.elapsed().as_secs_f64();
    if used.status.code() == Some(TIMED_OUT) {
        return Ok(None);
    }
    ensure!(used.status.success(), "{command:?} failed: {}", used.status);
    Ok(Some(Cost { seconds, peak_bytes: used.rusage.maxrss }))
}

/// The median of up to nine runs; no new one starts after three seconds.
pub fn median(command: &mut Command) -> anyhow::Result<Option<Cost>> {
    let (start, mut costs) = (Instant::now(), Vec::new());
    while costs.len() < 9 && start.elapsed() < Duration::from_secs(3) {
        let Some(cost) = once(command)? else { break };
        costs.push(cost);
    }
    costs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    Ok(costs.get(costs.len().saturating_sub(1) / 2).copied())
}

/// The same command, stopped if it takes longer than `seconds`.
pub fn with_time_limit(command: &Command, seconds: f64) -> Command {
    let mut limited = Command::new("timeout");
    limited.arg(format!("{seconds:.3}")).arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => limited.env(name, value),
            None => limited.env_remove(name),
        };
    }
    limited.current_dir(command.get_current_dir().unwrap_or(".".as_ref()));
    limited
}
