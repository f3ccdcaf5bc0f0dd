//! A process that closes events after this one has gone.
#![allow(unsafe_code, reason = "fork has no safe wrapper")]

use std::io::{self, PipeWriter};
use std::os::fd::AsRawFd;
use std::ptr;

use crate::Descriptor;

/// Forks a process that holds these events and nothing else, until the pipe that is returned is closed.
pub(crate) fn fork_holder(events: &[Descriptor]) -> io::Result<PipeWriter> {
    let (reader, writer) = io::pipe()?;
    let mut kept: Vec<_> = events.iter().map(|event| event.0 as u32).collect();
    kept.extend([reader.as_raw_fd() as u32, u32::MAX]);
    kept.sort_unstable();
    // SAFETY: the child makes only system calls, on memory that is its own copy, and never returns.
    unsafe {
        match libc::fork() {
            -1 => return Err(io::Error::last_os_error()),
            0 => {}
            _ => return Ok(writer),
        }
        let mut signals = std::mem::zeroed();
        libc::sigfillset(&mut signals);
        libc::sigprocmask(libc::SIG_SETMASK, &signals, ptr::null_mut());
        libc::prctl(libc::PR_SET_NAME, c"ferf-closer".as_ptr());
        libc::chdir(c"/".as_ptr());
        let mut first = 0;
        for &descriptor in &kept {
            // Whoever reads this process's output would wait for a holder that kept it open.
            if first < descriptor && libc::syscall(libc::SYS_close_range, first, descriptor - 1, 0) != 0 {
                libc::_exit(0);
            }
            first = descriptor.saturating_add(1);
        }
        libc::read(reader.as_raw_fd(), [0u8].as_mut_ptr().cast(), 1);
        libc::_exit(0)
    }
}
