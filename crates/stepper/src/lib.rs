//! Traces an x86-64 program by ptrace, and writes what Intel PT would have.
//!
//! [`run`] stops each thread wherever its code has a choice, and tells an observer the [`Event`]s that
//! follow from that. A [`Recording`] turns them into the records and packets of a perf.data. The file, and
//! whatever needs ELF, are left to the caller.

mod recording;
#[cfg(target_arch = "x86_64")]
mod x86_64;

use std::io;
use std::process::{Command, ExitStatus};

use ferf_abi::sideband::Mmap;
use ferf_disasm::x86::Flow;
use ferf_host::{Host, Stop};
pub use recording::{Recording, Totals};

/// A thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are those in records")]
pub struct Task {
    pub pid: i32,
    pub tid: i32,
}

/// An instruction in a program's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    /// Its address.
    pub ip: u64,
    /// Its length in bytes.
    pub len: u8,
    /// Where it sends control.
    pub flow: Flow,
}

/// What a thread has done.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// It executed an instruction, with all the repetitions of a `rep`.
    Executed {
        /// Which.
        instruction: Instruction,
        /// Where that led; `None` for the kernel.
        next: Option<u64>,
    },
    /// It is followed no further for now: it has a signal, or has left the chosen function.
    Interrupted,
    /// It has executed instructions that were not seen.
    Lost,
    /// It has made a system call that usually gives up the CPU.
    Slept,
    /// Its process has new code.
    Mapped(Mmap<'a>),
    /// It has a new name.
    Named {
        /// The name.
        name: &'a [u8],
        /// Whether it is that of a new program.
        is_exec: bool,
    },
    /// Its new program is not a 64-bit one, and runs unseen.
    Foreign,
    /// It is new.
    Born {
        /// The thread that made it.
        parent: Task,
    },
    /// It has ended.
    Ended,
}

/// Is told of each event, in the order in which a thread did them.
pub type Observer<'a> = &'a mut dyn FnMut(Task, Event<'_>) -> io::Result<()>;

/// Gives the addresses in a mapping at which the chosen function starts.
pub type FindEntries<'a> = &'a mut dyn FnMut(&Mmap<'_>) -> Vec<u64>;

/// What to follow, and how.
#[derive(Default)]
pub struct Options<'a> {
    /// If given, only calls of this function are followed, with their callees.
    pub function: Option<FindEntries<'a>>,
    /// Whether to stop after every instruction, even one whose successor is known.
    pub steps_each: bool,
}

/// Why a program cannot be followed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say what each is")]
pub enum Error {
    #[error("only x86-64 programs can be stepped, on an x86-64 machine")]
    Architecture,
    #[error(transparent)]
    Exec(#[from] ferf_capture::Error),
    #[error(
        "ptrace is forbidden here; run ferf outside any debugger, lower kernel.yama.ptrace_scope to 1, or start \
         the container with --cap-add SYS_PTRACE"
    )]
    Forbidden,
    #[error(
        "{found} functions of one process have that name, and the CPU can watch {most}; choose one that calls them"
    )]
    Ambiguous { found: usize, most: usize },
    #[error("cannot set a hardware breakpoint on the function ({0}); trace the whole program")]
    Breakpoint(io::Error),
    #[error("cannot control the program: {0}")]
    Ptrace(io::Error),
    #[error(transparent)]
    Observer(#[from] io::Error),
}

/// Runs a command until it and all its descendants have ended, and returns how it did. A signal that raises
/// `stop` has them sent SIGTERM. The calling thread must have no other children.
pub fn run(
    host: &dyn Host,
    command: Command,
    options: Options<'_>,
    stop: &Stop,
    observe: Observer<'_>,
) -> Result<ExitStatus, Error> {
    cfg_select! {
        target_arch = "x86_64" => x86_64::run(host, command, options, stop, observe),
        _ => {
            let _ = (host, command, options, stop, observe);
            Err(Error::Architecture)
        }
    }
}
