//! Page faults, signals and preemption, brought on the calling thread and counted.
#![allow(unsafe_code, reason = "signal handlers, masks, timers and fresh mappings have no safe wrapper")]

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;
use std::{io, mem, ptr, slice, thread};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

const SIGNAL: i32 = libc::SIGVTALRM;
const INTERVAL: Duration = Duration::from_micros(300);

thread_local! {
    static DELIVERED: AtomicU64 = const { AtomicU64::new(0) };
}

/// An atomic addition may retry, and this must execute the same instructions each time.
extern "C" fn note_signal(_: i32) {
    DELIVERED.with(|count| count.store(count.load(Relaxed) + 1, Relaxed));
}

fn checked(result: i32) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// What has befallen this thread so far.
#[derive(Clone, Copy)]
pub(crate) struct Tally {
    pub faults: u64,
    pub signals: u64,
    pub preemptions: u64,
}

impl Tally {
    pub fn now() -> io::Result<Self> {
        // SAFETY: zeros are a valid rusage, and the call writes only to it.
        let usage = unsafe {
            let mut usage: libc::rusage = mem::zeroed();
            checked(libc::getrusage(libc::RUSAGE_THREAD, &mut usage))?;
            usage
        };
        let signals = DELIVERED.with(|count| count.load(Relaxed));
        Ok(Self { faults: usage.ru_minflt as u64, signals, preemptions: usage.ru_nivcsw as u64 })
    }
}

/// Signals that this thread takes only within [`Self::admit`], so that a counter sees every handler.
pub(crate) struct Signals {
    set: libc::sigset_t,
    timer: libc::timer_t,
}

impl Signals {
    pub fn new() -> io::Result<Self> {
        // SAFETY: zeros are valid for each structure, the calls write only to them, and the handler touches
        // nothing but a thread-local without a destructor.
        unsafe {
            let (mut set, mut timer) = (mem::zeroed(), mem::zeroed());
            libc::sigaddset(&mut set, SIGNAL);
            libc::pthread_sigmask(libc::SIG_BLOCK, &set, ptr::null_mut());
            let mut action: libc::sigaction = mem::zeroed();
            action.sa_sigaction = note_signal as *const () as usize;
            checked(libc::sigaction(SIGNAL, &action, ptr::null_mut()))?;
            let mut event: libc::sigevent = mem::zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, SIGNAL);
            event.sigev_notify_thread_id = rustix::thread::gettid().as_raw_pid();
            checked(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer))?;
            Ok(Self { set, timer })
        }
    }

    pub fn admit(&self, work: impl FnOnce()) {
        // SAFETY: the call only reads the set.
        let mask = |how| unsafe { libc::pthread_sigmask(how, &self.set, ptr::null_mut()) };
        mask(libc::SIG_UNBLOCK);
        work();
        mask(libc::SIG_BLOCK);
    }

    /// Makes one signal wait for the next [`Self::admit`].
    pub fn send_one(&self) -> io::Result<()> {
        // SAFETY: the signal has a handler.
        checked(unsafe { libc::raise(SIGNAL) })
    }

    /// Sends signals at short intervals during `work`.
    pub fn rain_on<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        self.set_interval(INTERVAL)?;
        let result = work();
        self.set_interval(Duration::ZERO).map(|()| result)
    }

    fn set_interval(&self, interval: Duration) -> io::Result<()> {
        // SAFETY: zeros are a valid setting, and the timer lives as long as `self`.
        unsafe {
            let mut setting: libc::itimerspec = mem::zeroed();
            setting.it_value.tv_nsec = interval.subsec_nanos() as _;
            setting.it_interval = setting.it_value;
            checked(libc::timer_settime(self.timer, 0, &setting, ptr::null_mut()))
        }
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        // SAFETY: nothing uses the timer after this.
        unsafe { libc::timer_delete(self.timer) };
    }
}

/// Does `work` while another thread, which inherits this one's CPU, keeps waking up.
pub(crate) fn beside_rival<T>(work: impl FnOnce() -> T) -> io::Result<T> {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        thread::Builder::new().name("ferf-rival".into()).spawn_scoped(scope, || {
            while !is_done.load(Relaxed) {
                thread::sleep(INTERVAL);
            }
        })?;
        let result = work();
        is_done.store(true, Relaxed);
        Ok(result)
    })
}

/// Lends `work` memory of which no page is present yet.
pub(crate) fn with_fresh_memory<T>(len: usize, work: impl FnOnce(&mut [u8]) -> T) -> io::Result<T> {
    // SAFETY: the mapping is new and zeroed, and the borrow of it ends before it does.
    unsafe {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let base = mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE)?;
        // Small pages mean more faults. A kernel without huge pages refuses this, which is as good.
        let _ = mm::madvise(base, len, Advice::LinuxNoHugepage);
        let result = work(slice::from_raw_parts_mut(base.cast(), len));
        mm::munmap(base, len)?;
        Ok(result)
    }
}
