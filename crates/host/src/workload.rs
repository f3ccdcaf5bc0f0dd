//! The command to measure, held between fork and exec so that events can be opened on it.
#![allow(unsafe_code, reason = "a child can be held before exec only by code that runs after fork")]

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Child, Command, ExitStatus};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use crate::{Errno, Stop};

/// A child process. If dropped while held it exits without running; if running, it is sent SIGTERM.
pub struct Workload {
    pid: i32,
    gate: UnixStream,
    spawned: Receiver<io::Result<Child>>,
    child: Option<Child>,
}

impl Workload {
    /// Forks, and holds the child. `on_exit` is raised when it has exited.
    pub fn prepare(mut command: Command, on_exit: Stop) -> io::Result<Self> {
        let (mut gate, inner) = UnixStream::pair()?;
        let outer = gate.as_raw_fd();
        let hold = move || {
            // SAFETY: this is the child's copy of the parent's end, which nothing here uses.
            unsafe { rustix::io::close(outer) };
            let told = (&inner).write_all(&process::id().to_ne_bytes());
            if told.and_then(|()| (&inner).read_exact(&mut [0])).is_err() {
                // SAFETY: it ends the child without running the parent's exit handlers.
                unsafe { libc::_exit(127) }
            }
            Ok(())
        };
        // SAFETY: `hold` makes only async-signal-safe calls, and does not allocate.
        unsafe { command.pre_exec(hold) };
        let (sender, spawned) = mpsc::channel();
        // Spawning blocks until the exec, so it needs a thread. That thread then outlives the child,
        // which may have asked for a signal at its parent's death.
        thread::Builder::new().name("ferf-workload".into()).spawn(move || {
            let child = command.spawn();
            drop(command);
            let pid = child.as_ref().ok().map(Pid::from_child);
            let is_owned = sender.send(child).is_ok();
            if let Some(pid) = pid {
                // The owner reaps, so that the pid is not reused while it may still send a signal.
                let reaping = if is_owned { WaitIdOptions::NOWAIT } else { WaitIdOptions::empty() };
                while matches!(waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | reaping), Err(Errno::INTR)) {}
            }
            on_exit.raise();
        })?;
        let mut pid = [0; 4];
        if let Err(error) = gate.read_exact(&mut pid) {
            return Err(spawned.recv().ok().and_then(Result::err).unwrap_or(error));
        }
        Ok(Self { pid: i32::from_ne_bytes(pid), gate, spawned, child: None })
    }

    /// The child's process id.
    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// Lets the child run its program. The error is that of the exec.
    pub fn start(&mut self) -> io::Result<()> {
        self.gate.write_all(&[0])?;
        self.child = Some(self.spawned.recv().map_err(io::Error::other)??);
        Ok(())
    }

    /// Sends SIGTERM if the child still runs, and waits. `None` if it never started, or that signal ended it.
    pub fn finish(self) -> io::Result<Option<ExitStatus>> {
        self.finish_with_usage().map(|(status, _)| status)
    }

    /// As [`Self::finish`], and also tells what the child used. `on_exit` has been raised when this returns.
    pub fn finish_with_usage(mut self) -> io::Result<(Option<ExitStatus>, Usage)> {
        let Some(child) = self.child.take() else { return Ok(Default::default()) };
        let was_running = terminate(&child);
        // Nothing more is sent: this waits for the thread that waits for the child.
        let _ = self.spawned.recv();
        // SAFETY: zeros are a valid rusage, and the call writes only to it and to the status.
        let (reaped, status, usage) = unsafe {
            let (mut status, mut usage) = (0, std::mem::zeroed::<libc::rusage>());
            (libc::wait4(self.pid, &mut status, 0, &mut usage), ExitStatus::from_raw(status), usage)
        };
        if reaped < 0 {
            return Err(io::Error::last_os_error());
        }
        let [user, system] = [usage.ru_utime, usage.ru_stime]
            .map(|time| Duration::new(time.tv_sec as u64, 1000 * time.tv_usec as u32));
        let usage = Usage { user, system, peak_bytes: 1024 * usage.ru_maxrss as u64 };
        Ok(((!was_running || status.signal() != Some(libc::SIGTERM)).then_some(status), usage))
    }
}

/// What a child and the descendants that it waited for have used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// CPU time in their own code.
    pub user: Duration,
    /// CPU time in the kernel.
    pub system: Duration,
    /// The most memory that any one of them had resident.
    pub peak_bytes: u64,
}

fn terminate(child: &Child) -> bool {
    let (pid, look) =
        (Pid::from_child(child), WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT);
    matches!(waitid(WaitId::Pid(pid), look), Ok(None)) && kill_process(pid, Signal::TERM).is_ok()
}

impl Drop for Workload {
    fn drop(&mut self) {
        self.child.as_ref().map(terminate);
    }
}
