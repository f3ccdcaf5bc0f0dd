//! Why an address has no name, and what the user can do about it.

/// The reason that a binary or a name could not be had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Missing {
    /// No file is at the recorded path, and no copy is in a build-id folder.
    FileNotFound,
    /// The file is another build than the recorded one.
    BuildIdMismatch,
    /// The recording has no build id, and the path now leads to another inode.
    FileReplaced,
    /// The recording has no build id, and nothing shows that the file at its path is not another machine's.
    UnprovenFile,
    /// The recording has no build id under which to keep a copy.
    NoBuildId,
    /// The file cannot be opened or mapped, or is no regular file.
    Unreadable,
    /// The file is no ELF file, or its headers are damaged.
    NotElf,
    /// The file was shortened while it was being read.
    Truncated,
    /// The file has no full symbol table, and what is left does not cover the address.
    Stripped,
    /// The symbol table has nothing at the address.
    NoSymbol,
    /// The recorded vDSO is not this process's, and no copy was kept.
    OtherVdso,
    /// The kernel shows this user zeroes in place of its addresses.
    KernelAddressesHidden,
    /// The recorded kernel is not the running one, and no copy of its symbols was found.
    OtherKernel,
    /// The list named with `--kallsyms` cannot be read, or is empty.
    UnreadableKallsyms,
    /// This line of the kernel's symbol list is not a symbol. `Display` gives the number.
    BadKallsymsLine(u32),
    /// The module is not loaded where it was, and its file was not found.
    ModuleNotFound,
    /// The file has no bytes at the address.
    NoCode,
    /// There is no vmlinux, and the running kernel's memory cannot stand in for it.
    NoKernelCode,
    /// A perf map names generated code, but does not hold it.
    NoCodeInPerfMap,
    /// The process wrote no `/tmp/perf-PID.map`.
    NoPerfMap,
    /// The map belongs to another user, who could have written anything into it.
    UntrustedPerfMap,
    /// The map gives the address to several functions, and it is not known which had it at the time.
    AmbiguousPerfMap,
    /// The dump that the process mapped is gone.
    NoJitDump,
    /// The dump is another user's, or no regular file.
    UntrustedJitDump,
    /// The dump has a record that cannot be read, and no other covers the address.
    DamagedJitDump,
    /// The dump gives the address to several functions, by a clock that is not the recording's.
    UntimedJitDump,
    /// The runtime described other code, but none at the address and time.
    Undescribed,
    /// The recording names a function that the kernel compiled, and does not hold its code.
    BpfCodeNotRecorded,
    /// A generated function lies beyond the addresses of its machine.
    AddressOutOfRange,
}

impl Missing {
    /// What went wrong, as a clause in lower case.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::FileNotFound => "the file was not found",
            Self::BuildIdMismatch => "the file's build id is not the recorded one",
            Self::FileReplaced => "the file has been replaced since the recording",
            Self::UnprovenFile => "the recording has no build id for it, and may be from another machine",
            Self::NoBuildId => "the recording has no build id for it",
            Self::Unreadable => "the file cannot be read",
            Self::NotElf => "the file is not ELF, or is damaged",
            Self::Truncated => "the file was shortened while it was being read",
            Self::Stripped => "the file is stripped",
            Self::NoSymbol => "no symbol covers the address",
            Self::OtherVdso => "the recorded vDSO is not known to be the one that ferf runs with",
            Self::KernelAddressesHidden => "the kernel hides its addresses from this user",
            Self::OtherKernel => "the recorded kernel is not known to be the one running",
            Self::UnreadableKallsyms => "the kernel's symbol list cannot be read or is empty",
            Self::BadKallsymsLine(_) => "the kernel's symbol list has a line that is not ADDRESS TYPE NAME",
            Self::ModuleNotFound => "the module's symbols were not found",
            Self::NoCode => "the file holds no code at the address",
            Self::NoKernelCode => {
                "no vmlinux was found, and /proc/kcore is unreadable or is another kernel's"
            }
            Self::NoCodeInPerfMap => "a perf map names generated code but does not hold it",
            Self::NoPerfMap => "the process wrote no /tmp/perf-PID.map for its generated code",
            Self::UntrustedPerfMap => "/tmp/perf-PID.map belongs to another user, or is no regular file",
            Self::AmbiguousPerfMap => {
                "the perf map gives the address to several functions at about that time"
            }
            Self::NoJitDump => "the process's jit-PID.dump was not found",
            Self::UntrustedJitDump => "jit-PID.dump belongs to another user, or is no regular file",
            Self::DamagedJitDump => "jit-PID.dump is damaged",
            Self::UntimedJitDump => {
                "jit-PID.dump gives the address to several functions, by another clock than the recording's"
            }
            Self::Undescribed => "the runtime described no code at the address",
            Self::AddressOutOfRange => "the function lies beyond the addresses of its machine",
            Self::BpfCodeNotRecorded => {
                "the recording has no code for it: the program was gone before the recorder could ask, or the recorder did not ask"
            }
        }
    }

    /// What to do about it, as a clause in lower case.
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::FileNotFound => {
                "bring it with `ferf archive`, or put a copy under a folder and name that with --symfs"
            }
            Self::NotElf => "put a copy under a folder and name that with --symfs",
            Self::BuildIdMismatch | Self::FileReplaced => {
                "record again, or put the recorded build under a folder and name that with --symfs"
            }
            Self::UnprovenFile => {
                "name a folder with the recorded files with --symfs; / if they are the ones here"
            }
            Self::NoBuildId => {
                "link it with --build-id and record without -B, or copy it by hand for --symfs"
            }
            Self::Unreadable => "check that it is a regular file that this user may read",
            Self::Truncated => "run again once the file is no longer being written",
            Self::Stripped => "install its debug package, or build it without stripping",
            Self::NoSymbol => "keep local symbols when linking, and give assembly functions a size",
            Self::OtherVdso => "run `ferf archive` where it was recorded, and unpack that here",
            Self::KernelAddressesHidden => "run as root, or pass a copy of /proc/kallsyms with --kallsyms",
            Self::OtherKernel => "pass that kernel's symbols with --kallsyms or --vmlinux",
            Self::UnreadableKallsyms | Self::BadKallsymsLine(_) => {
                "give --kallsyms a plain, uncompressed copy of /proc/kallsyms"
            }
            Self::ModuleNotFound => "pass the recorded machine's /proc/kallsyms with --kallsyms",
            Self::NoCode => "use the program itself, not its separate debug file",
            Self::NoKernelCode => {
                "pass that kernel's vmlinux with --vmlinux, or run as root while it is running"
            }
            Self::NoCodeInPerfMap => "have the runtime write a jitdump, as with node --perf-prof",
            Self::NoPerfMap => "turn on the runtime's perf map, as with node --perf-basic-prof",
            Self::UntrustedPerfMap | Self::UntrustedJitDump => {
                "run as that user, or take ownership of the file if you trust it"
            }
            Self::AmbiguousPerfMap => "have the runtime write a jitdump, as with node --perf-prof",
            Self::NoJitDump => {
                "record with ferf, which keeps it, or put a copy under a folder named with --symfs"
            }
            Self::DamagedJitDump => "record again, with room on the disk for the dump",
            Self::UntimedJitDump => "record with ferf, or with perf record -k monotonic",
            Self::Undescribed => {
                "let the runtime exit normally; give Java -XX:-MethodFlushing, or code that it frees has no name or another's"
            }
            Self::AddressOutOfRange => "record again, since the function's description is damaged",
            Self::BpfCodeNotRecorded => {
                "record as root without --no-bpf-event, while the program stays loaded"
            }
        }
    }
}

impl std::fmt::Display for Missing {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::BadKallsymsLine(line) => write!(formatter, "{} (line {line})", self.reason()),
            _ => formatter.write_str(self.reason()),
        }
    }
}

impl std::error::Error for Missing {}

impl From<std::io::Error> for Missing {
    fn from(error: std::io::Error) -> Self {
        use std::io::ErrorKind::{NotADirectory, NotFound};
        if matches!(error.kind(), NotFound | NotADirectory) { Self::FileNotFound } else { Self::Unreadable }
    }
}
