//! Follows every thread of a command, through its forks and execs.

mod process;
mod route;
mod thread;
mod tracee;

use std::collections::{BTreeSet, HashMap};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::sync::Mutex;
use std::time::Duration;

use ferf_host::{Host, Stop, machine};
use process::Process;
use rustix::process::Signal;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use thread::{Rules, Thread, is_64_bit};
use tracee::{BREAKPOINTS, Halt, Registers};

use crate::{Error, Event, Observer, Options, Task};

const SPAWNS: [i64; 4] = [libc::SYS_clone, libc::SYS_clone3, libc::SYS_fork, libc::SYS_vfork];
const SLEEPS: [i64; 5] =
    [libc::SYS_sched_yield, libc::SYS_nanosleep, libc::SYS_clock_nanosleep, libc::SYS_futex, libc::SYS_wait4];

pub fn run(
    host: &dyn Host,
    mut command: Command,
    options: Options<'_>,
    stop: &Stop,
    observe: Observer<'_>,
) -> Result<ExitStatus, Error> {
    let spawned = tracee::spawn(&mut command);
    let spawned = spawned.map_err(|error| ferf_capture::Error::cannot_run(command.get_program(), &error));
    let pid = spawned?.ok_or(Error::Forbidden)?;
    let (living, mut cpu, affinity) =
        (Mutex::new(BTreeSet::from([pid])), CpuSet::new(), sched_getaffinity(None));
    let signal_all =
        |signal| living.lock().iter().flat_map(|pids| pids.iter()).for_each(|&pid| tracee::send(pid, signal));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.is_raised() {
                host.wait(&[], stop, Duration::from_secs(1));
            }
            stop.release_signals();
            signal_all(if stop.signal().is_some() { Signal::TERM } else { Signal::KILL });
        });
        cpu.set(sched_getcpu());
        // Sharing a CPU is only for speed.
        let _ = sched_setaffinity(None, &cpu);
        let rules =
            Rules { host, is_for_function: options.function.is_some(), steps_each: options.steps_each, cpu };
        let (threads, processes) = Default::default();
        let status = Tracer { rules, options, observe, threads, processes, living: &living }.follow(pid);
        let _ = affinity.map(|affinity| sched_setaffinity(None, &affinity));
        stop.raise();
        status
    })
}

struct Tracer<'a, 'o> {
    rules: Rules<'a>,
    options: Options<'o>,
    observe: Observer<'a>,
    threads: HashMap<i32, Thread>,
    processes: HashMap<i32, Process>,
    /// The processes, for the thread that ends them on request.
    living: &'a Mutex<BTreeSet<i32>>,
}

/// A thread can be killed at any moment. Its end is then reported next.
fn unless_killed(result: Result<(), Error>) -> Result<(), Error> {
    match result {
        Err(Error::Ptrace(error)) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
        other => other,
    }
}

impl Tracer<'_, '_> {
    fn follow(mut self, pid: i32) -> Result<ExitStatus, Error> {
        let mut thread = Thread::new(Task { pid, tid: pid });
        let registers = thread.tracee.registers().map_err(Error::Ptrace)?;
        self.begin_program(thread.task, &registers)?;
        self.go(&mut thread, (Halt::Pause, 0), &registers)?;
        self.threads.insert(pid, thread);
        let mut ending = None;
        while let Some((tid, status)) = tracee::wait() {
            if status.stopped_signal().is_none() {
                ending = ending.or((tid == pid).then_some(status));
                self.bury(tid)?;
                continue;
            }
            self.adopt(tid, None)?;
            let Some(mut thread) = self.threads.remove(&tid) else { continue };
            let handled = self.handle(&mut thread, status);
            self.threads.insert(tid, thread);
            unless_killed(handled)?;
        }
        Ok(ending.unwrap_or_default())
    }

    fn handle(&mut self, thread: &mut Thread, status: ExitStatus) -> Result<(), Error> {
        let halt = thread.tracee.halt(status).map_err(Error::Ptrace)?;
        let registers = thread.tracee.registers().map_err(Error::Ptrace)?;
        match halt {
            Halt::JobControl => return thread.tracee.listen().map_err(Error::Ptrace),
            // The trap that ends its route may be waiting behind this stop.
            Halt::Pause if thread.has_run && !thread.is_outside(&self.rules) => {
                return thread.tracee.carry_on().map_err(Error::Ptrace);
            }
            _ => thread.settle(halt, &registers, self.observe)?,
        }
        match halt {
            Halt::Exiting => {}
            Halt::Spawn(child) => self.adopt(child, Some(thread))?,
            Halt::Exec(former) => {
                self.bury(former)?;
                *thread = Thread::new(thread.task);
                thread.system_call = Some(libc::SYS_execve);
                self.begin_program(thread.task, &registers)?;
            }
            Halt::SystemCall => match thread.system_call.take() {
                Some(number) => {
                    self.after_system_call(thread, number, &registers)?;
                    return self.go(thread, (halt, 0), &registers);
                }
                None => {
                    thread.system_call = Some(registers.orig_rax as i64);
                    thread.tracee.unpin();
                    if SLEEPS.contains(&(registers.orig_rax as i64)) {
                        (self.observe)(thread.task, Event::Slept)?;
                    }
                }
            },
            Halt::Signal(signal) => return self.go(thread, (halt, signal), &registers),
            Halt::Trap => return self.go(thread, (halt, libc::SIGTRAP), &registers),
            _ => {
                if halt == Halt::Handler {
                    thread.tracee.unblock_traps().map_err(Error::Ptrace)?;
                }
                return self.go(thread, (halt, 0), &registers);
            }
        }
        thread.resume(false, 0)
    }

    fn go(&mut self, thread: &mut Thread, stop: (Halt, i32), registers: &Registers) -> Result<(), Error> {
        thread.go(
            stop,
            registers,
            self.processes.entry(thread.task.pid).or_default(),
            &self.rules,
            self.observe,
        )
    }

    fn after_system_call(
        &mut self,
        thread: &Thread,
        number: i64,
        registers: &Registers,
    ) -> Result<(), Error> {
        let is_for_code = registers.rdx & libc::PROT_EXEC as u64 != 0;
        match number {
            _ if !is_64_bit(registers) => Ok(()),
            libc::SYS_mmap | libc::SYS_mprotect | libc::SYS_pkey_mprotect if is_for_code => {
                self.map(thread.task)
            }
            libc::SYS_mremap | libc::SYS_shmat => self.map(thread.task),
            libc::SYS_prctl if registers.rdi == libc::PR_SET_NAME as u64 => self.name(thread.task, false),
            libc::SYS_rt_sigprocmask | libc::SYS_rt_sigreturn => {
                thread.tracee.unblock_traps().map_err(Error::Ptrace)
            }
            _ => Ok(()),
        }
    }

    fn begin_program(&mut self, task: Task, registers: &Registers) -> Result<(), Error> {
        self.processes.remove(&task.pid);
        self.name(task, true)?;
        if is_64_bit(registers) { self.map(task) } else { Ok((self.observe)(task, Event::Foreign)?) }
    }

    fn name(&mut self, task: Task, is_exec: bool) -> Result<(), Error> {
        let Some((_, name)) = ferf_capture::name_of(self.rules.host, task.tid) else { return Ok(()) };
        Ok((self.observe)(task, Event::Named { name: &name, is_exec })?)
    }

    fn map(&mut self, task: Task) -> Result<(), Error> {
        let process = self.processes.entry(task.pid).or_default();
        let before = process.entries.clone();
        process.refresh(self.rules.host, (task.pid, task.tid), |mmap| {
            (self.observe)(task, Event::Mapped(mmap))?;
            Ok(self.options.function.as_mut().map(|find| find(&mmap)).unwrap_or_default())
        })?;
        if process.entries.len() > BREAKPOINTS {
            return Err(Error::Ambiguous { found: process.entries.len(), most: BREAKPOINTS });
        }
        if process.entries != before {
            let others = self.threads.values().filter(|other| other.task.pid == task.pid);
            others.filter(|other| other.is_outside(&self.rules)).for_each(|other| other.tracee.interrupt());
        }
        Ok(())
    }

    /// A new thread can stop before its parent does.
    fn adopt(&mut self, tid: i32, parent: Option<&Thread>) -> Result<(), Error> {
        if self.threads.contains_key(&tid) {
            return Ok(());
        }
        let status = self.rules.host.text(&format!("/proc/{tid}/status")).unwrap_or_default();
        let number = |key| machine::field(&status, key).and_then(|text| text.parse::<i32>().ok());
        // It can even have ended before.
        let (Some(pid), Some(1..)) = (number("Tgid"), number("TracerPid")) else { return Ok(()) };
        let parent_pid = if pid == tid { number("PPid").unwrap_or(0) } else { pid };
        let is_spawning = |thread: &&Thread| {
            thread.task.pid == parent_pid && thread.system_call.is_some_and(|number| SPAWNS.contains(&number))
        };
        let parent = parent.or_else(|| self.threads.values().find(is_spawning));
        let mut thread = Thread::new(Task { pid, tid });
        // A process has a copy of its parent's stack, and so is inside the same call.
        thread.call = parent.and_then(|parent| parent.call).filter(|_| pid == tid);
        let parent = parent.map_or(Task { pid: parent_pid, tid: parent_pid }, |parent| parent.task);
        (self.observe)(thread.task, Event::Born { parent })?;
        if pid == tid {
            self.living.lock().iter_mut().for_each(|pids| _ = pids.insert(pid));
            self.map(thread.task)?;
        }
        self.threads.insert(tid, thread);
        Ok(())
    }

    fn bury(&mut self, tid: i32) -> Result<(), Error> {
        let Some(thread) = self.threads.remove(&tid) else { return Ok(()) };
        if thread.task.pid == tid {
            self.processes.remove(&tid);
            self.living.lock().iter_mut().for_each(|pids| _ = pids.remove(&tid));
        }
        Ok((self.observe)(thread.task, Event::Ended)?)
    }
}
