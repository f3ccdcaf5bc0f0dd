//! Kernel files that take commands, and a process that sends some after this one has gone.
#![allow(unsafe_code, reason = "only another process can act after SIGKILL, and ferf runs no other program")]

use std::io::{self, PipeWriter};
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;

use rustix::fs::{Mode, OFlags};

use crate::Errno;
use crate::linux::checked;

/// The kernel takes a while to close a dead process's events, and refuses to remove their probes until then.
const PAUSE_MICROSECONDS: u32 = 50_000;
const TRIES: usize = 2400;

/// A file such as `uprobe_events`.
pub struct CommandFile(OwnedFd);

impl CommandFile {
    /// Opens it without truncation, which would remove everybody's entries.
    pub fn open(path: &str) -> Result<Self, Errno> {
        rustix::fs::open(path, OFlags::WRONLY | OFlags::APPEND | OFlags::CLOEXEC, Mode::empty()).map(Self)
    }

    /// Sends one command.
    pub fn send(&self, command: &str) -> Result<(), Errno> {
        rustix::io::write(&self.0, command.as_bytes()).map(drop)
    }
}

/// Commands that are sent when this is dropped, or else when the process ends, however it ends.
pub struct Sweeper {
    file: CommandFile,
    commands: Vec<String>,
    /// Its closing wakes the other process.
    _life: PipeWriter,
}

impl Sweeper {
    /// Starts the process that waits. It is no child of this one, and is in a session of its own.
    pub fn start(file: CommandFile, commands: Vec<String>) -> io::Result<Self> {
        let (watch, life) = io::pipe()?;
        // SAFETY: the children make only system calls, on memory that the fork copied, and never return.
        unsafe {
            let child = checked(libc::fork().into())?;
            if child == 0 {
                libc::setsid();
                libc::prctl(libc::PR_SET_NAME, c"probe-sweeper".as_ptr());
                let grandchild = libc::fork();
                if grandchild == 0 {
                    sweep(watch.as_raw_fd(), &file, &commands);
                }
                libc::_exit((grandchild < 0).into());
            }
            let mut status = 0;
            while checked(libc::waitpid(child as _, &raw mut status, 0).into()) == Err(Errno::INTR) {}
            if status != 0 {
                return Err(Errno::AGAIN.into());
            }
        }
        Ok(Self { file, commands, _life: life })
    }
}

/// Waits for the end of `watch`, then sends the commands.
///
/// # Safety
/// It closes descriptors that others own, so the process must exit after it.
unsafe fn sweep(watch: i32, file: &CommandFile, commands: &[String]) {
    let [low, high] = [watch.min(file.0.as_raw_fd()), watch.max(file.0.as_raw_fd())];
    // SAFETY: the calls take integers, a C string, or one byte to write to.
    unsafe {
        libc::chdir(c"/".as_ptr());
        // Whoever reads ferf's output must not have to wait for this process.
        let has_ranges = libc::syscall(libc::SYS_close_range, high + 1, i32::MAX, 0) == 0;
        let end = if has_ranges { high } else { high + 1024 };
        (0..end).filter(|fd| ![low, high].contains(fd)).for_each(|fd| _ = libc::close(fd));
        let mut byte = 0u8;
        while checked(libc::read(watch, ptr::from_mut(&mut byte).cast(), 1) as _) == Err(Errno::INTR) {}
        for _ in 0..TRIES {
            if commands.iter().filter(|command| file.send(command) == Err(Errno::BUSY)).count() == 0 {
                break;
            }
            libc::usleep(PAUSE_MICROSECONDS);
        }
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        self.commands.iter().for_each(|command| _ = self.file.send(command));
    }
}
