//! One thread from stop to stop: what it has executed, and how far it may run next.

use ferf_disasm::x86::Flow;
use ferf_host::{Host, machine};
use rustix::thread::CpuSet;

use super::process::Process;
use super::route::{End, Memory, Route};
use super::tracee::{Halt, Registers, Tracee};
use crate::{Error, Event, Observer, Task};

/// The code segment of 64-bit programs.
const USER_CS: u64 = 0x33;
/// The results with which the kernel asks for a system call to be made again.
const RESTARTS: [i64; 4] = [-512, -513, -514, -516];
const SYSCALL_LEN: u64 = 2;
/// The vDSO reads the clock again if the kernel has ticked meanwhile, which for a slow enough reader is
/// always. After this many stops there, a thread runs to its caller unseen.
const VDSO_PATIENCE: u32 = 2000;

/// What every thread is run by.
pub struct Rules<'a> {
    pub host: &'a dyn Host,
    pub is_for_function: bool,
    pub steps_each: bool,
    /// The CPU that the tracer keeps to.
    pub cpu: CpuSet,
}

/// A call of the chosen function.
#[derive(Clone, Copy)]
pub struct Call {
    /// Where its return address is.
    frame: u64,
    /// Whether the stack pointer was last seen at or below that. A signal's own stack may be above.
    was_below: bool,
}

pub struct Thread {
    pub task: Task,
    pub tracee: Tracee,
    /// The number of the system call that it is in.
    pub system_call: Option<i64>,
    pub call: Option<Call>,
    pub has_run: bool,
    route: Option<Route>,
    vdso_return: u64,
    vdso_stops: u32,
}

/// Where a thread goes on if no handler intervenes.
fn next_ip(registers: &Registers) -> u64 {
    let restarts = registers.orig_rax as i64 >= 0 && RESTARTS.contains(&(registers.rax as i64));
    registers.rip.wrapping_sub(if restarts { SYSCALL_LEN } else { 0 })
}

pub fn is_64_bit(registers: &Registers) -> bool {
    registers.cs == USER_CS
}

impl Thread {
    pub fn new(task: Task) -> Self {
        Self {
            task,
            tracee: Tracee::new(task.tid),
            system_call: None,
            call: None,
            has_run: false,
            route: None,
            vdso_return: 0,
            vdso_stops: 0,
        }
    }

    /// Whether it runs user code at full speed, or is about to.
    pub fn is_outside(&self, rules: &Rules<'_>) -> bool {
        rules.is_for_function && self.call.is_none() && self.system_call.is_none()
    }

    /// Reports what it executed since it was resumed.
    pub fn settle(&mut self, halt: Halt, registers: &Registers, observe: Observer<'_>) -> Result<(), Error> {
        let Some(route) = self.route.take() else { return Ok(()) };
        let ip = if halt == Halt::SystemCall { registers.rip } else { next_ip(registers) };
        let Some(count) = route.progress(halt, ip, registers.eflags) else {
            return Ok(observe(self.task, Event::Lost)?);
        };
        for (index, &instruction) in route.instructions[..count].iter().enumerate() {
            let after_last = Some(ip).filter(|_| route.end != End::Kernel);
            let next = route.instructions.get(index + 1).map(|next| next.ip).or(after_last);
            observe(self.task, Event::Executed { instruction, next })?;
        }
        if let Halt::Signal(_) = halt {
            observe(self.task, Event::Interrupted)?;
        }
        Ok(())
    }

    /// Lets it execute user code, after `signal` unless that is 0.
    pub fn go(
        &mut self,
        (halt, signal): (Halt, i32),
        registers: &Registers,
        process: &Process,
        rules: &Rules<'_>,
        observe: Observer<'_>,
    ) -> Result<(), Error> {
        let (ip, memory) = (next_ip(registers), &mut Memory::new(rules.host, self.task.tid));
        self.follow_call(halt, ip, registers.rsp, process);
        if self.is_outside(rules) || !is_64_bit(registers) {
            observe(self.task, Event::Interrupted)?;
            self.tracee.unpin();
            self.tracee.arm(&process.entries).map_err(|error| match error.raw_os_error() {
                Some(libc::ESRCH) => Error::Ptrace(error),
                _ => Error::Breakpoint(error),
            })?;
            return self.resume(false, signal);
        }
        self.tracee.pin(&rules.cpu);
        if signal != 0 && self.has_handler(rules.host, signal) {
            return self.resume(true, signal);
        }
        if self.is_stuck_in_vdso(process.vdso.contains(&ip), halt, || memory.word(registers.rsp)) {
            observe(self.task, Event::Lost)?;
            // Without the breakpoint it is found again at its next system call.
            let _ = self.tracee.arm(&[self.vdso_return]);
            return self.resume(false, signal);
        }
        let mut route = Route::plan(memory, ip, registers);
        let ends_call = self.call.is_some_and(|call| registers.rsp >= call.frame)
            && route.instructions.first().is_some_and(|first| first.flow == Flow::Return);
        if rules.steps_each
            || ends_call
            || matches!(route.end, End::Breakpoint(end) if self.tracee.arm(&[end]).is_err())
        {
            route = Route::step(memory, ip);
        }
        let is_step = self.route.insert(route).end == End::Step;
        self.resume(is_step, signal)
    }

    pub fn resume(&mut self, is_step: bool, signal: i32) -> Result<(), Error> {
        self.has_run = true;
        self.tracee.resume(is_step, signal).map_err(Error::Ptrace)
    }

    /// A call ends when the stack pointer passes its return address, by a return, `longjmp` or an exception.
    fn follow_call(&mut self, halt: Halt, ip: u64, sp: u64, process: &Process) {
        self.call.take_if(|call| {
            let was_below = std::mem::replace(&mut call.was_below, sp <= call.frame);
            was_below && !call.was_below && halt != Halt::Handler
        });
        if self.call.is_none() && process.entries.contains(&ip) {
            self.call = Some(Call { frame: sp, was_below: true });
        }
    }

    fn is_stuck_in_vdso(
        &mut self,
        is_in: bool,
        halt: Halt,
        top_of_stack: impl FnOnce() -> Option<u64>,
    ) -> bool {
        // The way in is an indirect branch, which is stepped.
        if is_in && self.vdso_stops == 0 && halt == Halt::Step {
            self.vdso_return = top_of_stack().unwrap_or(0);
        }
        self.vdso_stops = if is_in { self.vdso_stops.saturating_add(1) } else { 0 };
        self.vdso_stops > VDSO_PATIENCE
    }

    fn has_handler(&self, host: &dyn Host, signal: i32) -> bool {
        let status = host.text(&format!("/proc/{}/status", self.task.tid)).unwrap_or_default();
        let caught = machine::field(&status, "SigCgt").and_then(|mask| u64::from_str_radix(mask, 16).ok());
        caught.is_some_and(|mask| mask >> (signal - 1) & 1 != 0)
    }
}
