//! The ptrace calls on one thread.
#![allow(unsafe_code, reason = "ptrace has no safe wrapper")]

use std::io;
use std::mem::{self, offset_of};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

pub use libc::user_regs_struct as Registers;
use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// How many breakpoints the CPU has for each thread.
pub const BREAKPOINTS: usize = 4;
const CONTROL_REGISTER: usize = 7;
/// The `si_code` of the stop at which a stepped thread enters a signal handler.
const HANDLER_CODE: i32 = libc::SIGTRAP;
const OPTIONS: i32 = libc::PTRACE_O_TRACESYSGOOD
    | libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACEEXIT
    | libc::PTRACE_O_EXITKILL;

/// Why a thread has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halt {
    /// It enters a system call, or leaves one.
    SystemCall,
    /// It is about to execute the instruction at a breakpoint.
    Breakpoint,
    /// It has made the step that it was asked for.
    Step,
    /// It is at the first instruction of a signal handler.
    Handler,
    /// It has executed an `int3`, whose signal is due.
    Trap,
    /// This signal is due.
    Signal(i32),
    /// It is new, was interrupted, or goes on after job control.
    Pause,
    /// Job control has stopped it.
    JobControl,
    /// It has made this thread.
    Spawn(i32),
    /// It has a new program, and had this id before.
    Exec(i32),
    /// It is about to end.
    Exiting,
}

/// A thread that this thread traces.
pub struct Tracee {
    tid: i32,
    is_stepping: bool,
    addresses: [u64; BREAKPOINTS],
    armed: usize,
    /// Its own affinity, while it has ours.
    affinity: Option<CpuSet>,
}

/// Makes a request whose `data` is a number, or the address of what the request reads or writes.
unsafe fn request(kind: u32, tid: i32, address: usize, data: usize) -> io::Result<()> {
    // SAFETY: the caller vouches for `data`.
    let result = unsafe { libc::syscall(libc::SYS_ptrace, u64::from(kind), i64::from(tid), address, data) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn ask(kind: u32, tid: i32, address: usize, number: usize) -> io::Result<()> {
    // SAFETY: the requests that come here touch none of our memory.
    unsafe { request(kind, tid, address, number) }
}

/// The next traced thread to stop or end; `None` once there are none.
pub fn wait() -> Option<(i32, ExitStatus)> {
    wait_for(-1, libc::__WALL | libc::__WNOTHREAD).ok()
}

fn wait_for(pid: i32, flags: i32) -> io::Result<(i32, ExitStatus)> {
    loop {
        let mut status = 0;
        // SAFETY: it writes only to the status.
        let tid = unsafe { libc::waitpid(pid, &mut status, flags) };
        match io::Error::last_os_error() {
            _ if tid > 0 => return Ok((tid, ExitStatus::from_raw(status))),
            error if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
    }
}

/// Starts a program and holds it before its first instruction. `None` if ptrace is forbidden.
pub fn spawn(command: &mut Command) -> io::Result<Option<i32>> {
    // No exec fails with this, so it tells the two failures apart.
    const FORBIDDEN: i32 = libc::ECHILD;
    let trace_me =
        || ask(libc::PTRACE_TRACEME as _, 0, 0, 0).map_err(|_| io::Error::from_raw_os_error(FORBIDDEN));
    // SAFETY: it makes one system call, and does not allocate.
    let pid = match unsafe { command.pre_exec(trace_me) }.spawn() {
        Err(error) if error.raw_os_error() == Some(FORBIDDEN) => return Ok(None),
        child => child?.id() as i32,
    };
    // Only a seized thread can be interrupted, or obey job control. It is kept stopped while it changes hands.
    wait_for(pid, 0)?;
    ask(libc::PTRACE_DETACH as _, pid, 0, libc::SIGSTOP as usize)?;
    wait_for(pid, libc::WUNTRACED)?;
    let seized = ask(libc::PTRACE_SEIZE as _, pid, 0, OPTIONS as usize).and_then(|()| wait_for(pid, 0));
    send(pid, if seized.is_ok() { Signal::CONT } else { Signal::KILL });
    Ok(seized.ok().map(|_| pid))
}

pub fn send(pid: i32, signal: Signal) {
    // A process that has just ended needs no signal.
    let _ = Pid::from_raw(pid).map(|pid| kill_process(pid, signal));
}

impl Tracee {
    pub fn new(tid: i32) -> Self {
        Self { tid, is_stepping: false, addresses: [0; BREAKPOINTS], armed: 0, affinity: None }
    }

    /// `T` is the plain data that the request writes.
    unsafe fn get<T>(&self, kind: u32, address: usize) -> io::Result<T> {
        // SAFETY: zeros are valid plain data, and the caller vouches for its size.
        unsafe {
            let mut value: T = mem::zeroed();
            request(kind, self.tid, address, (&raw mut value).expose_provenance()).map(|()| value)
        }
    }

    pub fn registers(&self) -> io::Result<Registers> {
        // SAFETY: this is the request's type.
        unsafe { self.get(libc::PTRACE_GETREGS as _, 0) }
    }

    /// What the status of a stop means.
    pub fn halt(&self, status: ExitStatus) -> io::Result<Halt> {
        let (signal, event) = (status.stopped_signal().unwrap_or(0), status.into_raw() >> 16);
        // SAFETY: this is the request's type.
        let message = || unsafe { self.get::<u64>(libc::PTRACE_GETEVENTMSG as _, 0) }.map(|tid| tid as i32);
        // SAFETY: likewise.
        let details = || unsafe { self.get::<libc::siginfo_t>(libc::PTRACE_GETSIGINFO as _, 0) };
        Ok(match event {
            libc::PTRACE_EVENT_STOP if signal == libc::SIGTRAP => Halt::Pause,
            libc::PTRACE_EVENT_STOP => Halt::JobControl,
            libc::PTRACE_EVENT_EXEC => Halt::Exec(message()?),
            libc::PTRACE_EVENT_EXIT => Halt::Exiting,
            1.. => Halt::Spawn(message()?),
            _ if signal == libc::SIGTRAP | 0x80 => Halt::SystemCall,
            _ if signal != libc::SIGTRAP => Halt::Signal(signal),
            _ => match details()?.si_code {
                libc::TRAP_HWBKPT => Halt::Breakpoint,
                libc::TRAP_TRACE if self.is_stepping => Halt::Step,
                HANDLER_CODE if self.is_stepping => Halt::Handler,
                libc::SI_KERNEL | libc::TRAP_BRKPT => Halt::Trap,
                _ => Halt::Signal(signal),
            },
        })
    }

    /// Lets it run to a breakpoint, a system call or a signal, or for one step.
    pub fn resume(&mut self, is_stepping: bool, signal: i32) -> io::Result<()> {
        self.is_stepping = is_stepping;
        let kind = if is_stepping { libc::PTRACE_SINGLESTEP } else { libc::PTRACE_SYSCALL };
        ask(kind as _, self.tid, 0, signal as usize)
    }

    /// Lets it go on as it was told to last.
    pub fn carry_on(&mut self) -> io::Result<()> {
        self.resume(self.is_stepping, 0)
    }

    /// Leaves it stopped until job control continues it.
    pub fn listen(&self) -> io::Result<()> {
        ask(libc::PTRACE_LISTEN as _, self.tid, 0, 0)
    }

    pub fn interrupt(&self) {
        // A thread that is ending needs no interruption.
        let _ = ask(libc::PTRACE_INTERRUPT as _, self.tid, 0, 0);
    }

    /// Sets its breakpoints. They are the CPU's, so no code changes and no other thread meets them.
    pub fn arm(&mut self, addresses: &[u64]) -> io::Result<()> {
        let tid = self.tid;
        let set = |register: usize, value: u64| {
            let place = offset_of!(libc::user, u_debugreg) + 8 * register;
            ask(libc::PTRACE_POKEUSER as _, tid, place, value as usize)
        };
        for (register, (known, &address)) in self.addresses.iter_mut().zip(addresses).enumerate() {
            if *known != address {
                set(register, address)?;
                *known = address;
            }
        }
        if self.armed != addresses.len() {
            set(CONTROL_REGISTER, 0b0101_0101 & ((1 << (2 * addresses.len())) - 1))?;
            self.armed = addresses.len();
        }
        Ok(())
    }

    /// A trap that finds SIGTRAP blocked makes the kernel forget the program's handler for it.
    pub fn unblock_traps(&self) -> io::Result<()> {
        const TRAP: u64 = 1 << (libc::SIGTRAP - 1);
        // SAFETY: both requests take a mask of the size that is given.
        unsafe {
            let blocked: u64 = self.get(libc::PTRACE_GETSIGMASK as _, size_of::<u64>())?;
            let wanted = blocked & !TRAP;
            if wanted == blocked {
                return Ok(());
            }
            let mask = (&raw const wanted).expose_provenance();
            request(libc::PTRACE_SETSIGMASK as _, self.tid, size_of::<u64>(), mask)
        }
    }

    /// Moves it to our CPU, where a stop costs a third of what it does between two.
    pub fn pin(&mut self, ours: &CpuSet) {
        if self.affinity.is_none() {
            let tid = Pid::from_raw(self.tid);
            self.affinity = sched_getaffinity(tid).ok().filter(|_| sched_setaffinity(tid, ours).is_ok());
        }
    }

    /// Gives it back its own affinity, before it can ask for it or pass it on.
    pub fn unpin(&mut self) {
        let _ = self.affinity.take().map(|own| sched_setaffinity(Pid::from_raw(self.tid), &own));
    }
}
