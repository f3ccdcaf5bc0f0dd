//! The request to end a measurement: from a signal, the command's exit or another thread.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use rustix::process::{Resource, Rlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR2};
use signal_hook::{flag, low_level};

/// A flag that stays raised, and wakes [`crate::Host::wait`]. Clones share it.
#[derive(Clone)]
pub struct Stop(Arc<Shared>);

struct Shared {
    is_raised: AtomicBool,
    signal: Arc<AtomicUsize>,
    signals_are_fatal: Arc<AtomicBool>,
    sleeper: UnixStream,
    waker: UnixStream,
}

impl Stop {
    /// A flag that is not raised.
    pub fn new() -> io::Result<Self> {
        let (sleeper, waker) = UnixStream::pair()?;
        let (is_raised, signal, signals_are_fatal) = Default::default();
        Ok(Self(Arc::new(Shared { is_raised, signal, signals_are_fatal, sleeper, waker })))
    }

    /// Lets SIGINT, SIGTERM and SIGHUP raise it, until [`Self::release_signals`].
    pub fn catch_signals(&self) -> io::Result<()> {
        // nohup asks that a hang-up be ignored.
        let hang_up = (!is_ignored(SIGHUP)).then_some(SIGHUP);
        [SIGINT, SIGTERM].into_iter().chain(hang_up).try_for_each(|signal| self.catch(signal))
    }

    /// Lets SIGQUIT do the same, for a measurement that has changes to undo.
    pub fn catch_quit(&self) -> io::Result<()> {
        self.catch(SIGQUIT)
    }

    fn catch(&self, signal: i32) -> io::Result<()> {
        flag::register_conditional_default(signal, self.0.signals_are_fatal.clone())?;
        flag::register_usize(signal, self.0.signal.clone(), signal as usize)?;
        low_level::pipe::register(signal, self.0.waker.try_clone()?).map(drop)
    }

    /// Lets those signals end the process again.
    pub fn release_signals(&self) {
        self.0.signals_are_fatal.store(true, Ordering::SeqCst);
    }

    /// Raises it.
    pub fn raise(&self) {
        if !self.0.is_raised.swap(true, Ordering::SeqCst) {
            // A sleeper that misses this sees the flag at its next time-out.
            let _ = (&self.0.waker).write(&[0]);
        }
    }

    /// Undoes [`Self::raise`], for the next of several runs. A signal is not undone.
    pub fn lower(&self) {
        if self.0.is_raised.swap(false, Ordering::SeqCst) {
            let _ = (&self.0.sleeper).read_exact(&mut [0]);
        }
    }

    /// Whether it has been raised.
    pub fn is_raised(&self) -> bool {
        self.0.is_raised.load(Ordering::SeqCst) || self.signal().is_some()
    }

    /// The signal that raised it, if one did.
    pub fn signal(&self) -> Option<i32> {
        Some(self.0.signal.load(Ordering::SeqCst) as i32).filter(|&signal| signal != 0)
    }

    pub(crate) fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.sleeper.as_fd()
    }
}

#[allow(unsafe_code, reason = "sigaction has no safe wrapper")]
fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid sigaction, and with no new action the call only writes to it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Makes SIGUSR2 set `is_noted`, where it would have ended the process.
pub fn note_user_signal(is_noted: Arc<AtomicBool>) -> io::Result<()> {
    flag::register(SIGUSR2, is_noted).map(drop)
}

/// Ends this process by `signal`, with no core dump to overwrite the command's. Returns if it is not fatal.
pub fn die_of(signal: i32) {
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    let _ = low_level::emulate_default_handler(signal);
}
