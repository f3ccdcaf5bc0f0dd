//! The records around the samples: mappings, threads, losses and the like.
#![allow(missing_docs, reason = "fields bear the names in the kernel's perf_event.h")]

use crate::{Attr, ByteOrder, CpuMode, Malformed, Reader, Record, RecordType, SampleId, Words, Writer, misc};

const BUILD_ID_ROOM: usize = 20;
/// The size of the huge pages onto which programs move their text, or a divisor of it.
pub const HUGE_PAGE: u64 = 2 << 20;

/// How a mapping tells its file from another of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileIdentity<'a> {
    /// An MMAP record, which has neither.
    None,
    Inode {
        major: u32,
        minor: u32,
        inode: u64,
        generation: u64,
    },
    BuildId(&'a [u8]),
}

/// An MMAP or MMAP2 record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mmap<'a> {
    pub mode: CpuMode,
    pub pid: i32,
    pub tid: i32,
    pub start: u64,
    pub len: u64,
    pub pgoff: u64,
    pub identity: FileIdentity<'a>,
    /// For an MMAP record: readable, and executable unless it is marked as data.
    pub prot: u32,
    pub flags: u32,
    /// False if the record is marked as data.
    pub is_code: bool,
    pub path: &'a [u8],
}

impl Mmap<'_> {
    /// Whether it maps memory that no file on a disk backs.
    pub fn is_anonymous(&self) -> bool {
        const PREFIXES: [&[u8]; 7] =
            [b"//anon", b"/dev/zero", b"/anon_hugepage", b"[stack", b"/SYSV", b"[heap]", b"[anon"];
        self.path.is_empty() || PREFIXES.iter().any(|prefix| self.path.starts_with(prefix))
    }

    /// Whether it is the kind of memory that runtimes compile into. Some map theirs twice, through a file.
    pub fn may_hold_generated_code(&self) -> bool {
        self.is_anonymous() || self.path.starts_with(b"/memfd:") || self.path.starts_with(b"/dev/shm/")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Comm<'a> {
    pub pid: i32,
    pub tid: i32,
    pub name: &'a [u8],
    pub is_exec: bool,
}

/// A FORK or EXIT record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Task {
    pub pid: i32,
    pub ppid: i32,
    pub tid: i32,
    pub ptid: i32,
    pub time: u64,
    /// The recorder made this fork up for a running task, whose mappings follow and are not its parent's.
    pub is_exec: bool,
}

/// A SWITCH or SWITCH_CPU_WIDE record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Switch {
    pub is_out: bool,
    pub is_preempted: bool,
    /// The pid and tid of the next or previous task, in CPU-wide recordings.
    pub other: Option<(i32, i32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ksymbol<'a> {
    pub addr: u64,
    pub len: u32,
    pub kind: u16,
    /// Bit 0 means that the symbol is gone.
    pub flags: u16,
    pub name: &'a [u8],
}

/// A file's build id: a HEADER_BUILD_ID record, or an entry of the feature section, which has the same form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BuildId {
    pub mode: CpuMode,
    pub pid: i32,
    pub id: Vec<u8>,
    pub path: Vec<u8>,
}

impl BuildId {
    /// Reads the entry, whatever its record type says.
    pub fn parse(record: &Record<'_>) -> Result<Self, Malformed> {
        let r = &mut record.body();
        let (pid, field) = (r.i32()?, r.bytes(BUILD_ID_ROOM as u64 + 4)?);
        let len =
            if record.misc & misc::BUILD_ID_SIZE != 0 { field[BUILD_ID_ROOM].into() } else { BUILD_ID_ROOM };
        let id = field[..len.min(BUILD_ID_ROOM)].to_vec();
        Ok(Self { mode: record.cpu_mode(), pid, id, path: r.trailing_text().to_vec() })
    }

    /// Appends the entry. False if its path does not fit in a record.
    #[must_use]
    pub fn write(&self, order: ByteOrder, out: &mut Vec<u8>) -> bool {
        let id = &self.id[..self.id.len().min(BUILD_ID_ROOM)];
        Record::write(out, order, RecordType::HEADER_BUILD_ID, self.mode as u16 | misc::BUILD_ID_SIZE, |w| {
            w.i32(self.pid)
                .bytes(id)
                .zeros(BUILD_ID_ROOM - id.len())
                .u8(id.len() as u8)
                .zeros(3)
                .text(&self.path, 64);
        })
    }
}

/// The body of a kernel record that is not a sample or a counter reading.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sideband<'a> {
    Mmap(Mmap<'a>),
    Comm(Comm<'a>),
    Fork(Task),
    Exit(Task),
    /// Records that found no room in the ring.
    Lost {
        id: u64,
        lost: u64,
    },
    /// Samples that the hardware dropped, or the recorder's total for one event.
    LostSamples {
        lost: u64,
    },
    Throttle {
        is_on: bool,
        time: u64,
        id: u64,
        stream_id: u64,
    },
    Aux {
        offset: u64,
        size: u64,
        flags: u64,
    },
    ItraceStart {
        pid: i32,
        tid: i32,
    },
    Switch(Switch),
    /// A device and an inode for each namespace.
    Namespaces {
        pid: i32,
        tid: i32,
        links: Words<'a>,
    },
    Ksymbol(Ksymbol<'a>),
    BpfEvent {
        kind: u16,
        flags: u16,
        id: u32,
        tag: &'a [u8],
    },
    Cgroup {
        id: u64,
        path: &'a [u8],
    },
    TextPoke {
        addr: u64,
        old: &'a [u8],
        new: &'a [u8],
    },
    AuxOutputHwId {
        hw_id: u64,
    },
    CallchainDeferred {
        cookie: u64,
        callchain: Words<'a>,
    },
}

impl<'a> Sideband<'a> {
    /// Reads a record's body; `None` if it is of another type.
    pub fn parse(record: &Record<'a>) -> Result<Option<Self>, Malformed> {
        let r = &mut record.body();
        let has = |bit: u16| record.misc & bit != 0;
        let task = |r: &mut Reader<'a>| {
            let (pid, ppid, tid, ptid) = (r.i32()?, r.i32()?, r.i32()?, r.i32()?);
            Ok(Task { pid, ppid, tid, ptid, time: r.u64()?, is_exec: has(misc::FORK_EXEC) })
        };
        Ok(Some(match record.kind {
            RecordType::MMAP | RecordType::MMAP2 => Self::Mmap(Mmap::parse(record)?),
            RecordType::COMM => Self::Comm(Comm {
                pid: r.i32()?,
                tid: r.i32()?,
                name: r.trailing_text(),
                is_exec: has(misc::COMM_EXEC),
            }),
            RecordType::FORK => Self::Fork(task(r)?),
            RecordType::EXIT => Self::Exit(task(r)?),
            RecordType::LOST => Self::Lost { id: r.u64()?, lost: r.u64()? },
            RecordType::LOST_SAMPLES => Self::LostSamples { lost: r.u64()? },
            RecordType::THROTTLE | RecordType::UNTHROTTLE => {
                let is_on = record.kind == RecordType::THROTTLE;
                Self::Throttle { is_on, time: r.u64()?, id: r.u64()?, stream_id: r.u64()? }
            }
            RecordType::AUX => Self::Aux { offset: r.u64()?, size: r.u64()?, flags: r.u64()? },
            RecordType::ITRACE_START => Self::ItraceStart { pid: r.i32()?, tid: r.i32()? },
            RecordType::SWITCH | RecordType::SWITCH_CPU_WIDE => Self::Switch(Switch {
                is_out: has(misc::SWITCH_OUT),
                is_preempted: has(misc::SWITCH_OUT_PREEMPT),
                other: if record.kind == RecordType::SWITCH { None } else { Some((r.i32()?, r.i32()?)) },
            }),
            RecordType::NAMESPACES => {
                let (pid, tid, count) = (r.i32()?, r.i32()?, r.u64()?);
                Self::Namespaces { pid, tid, links: r.words(count.saturating_mul(2))? }
            }
            RecordType::KSYMBOL => {
                let (addr, len, kind, flags) = (r.u64()?, r.u32()?, r.u16()?, r.u16()?);
                Self::Ksymbol(Ksymbol { addr, len, kind, flags, name: r.trailing_text() })
            }
            RecordType::BPF_EVENT => {
                Self::BpfEvent { kind: r.u16()?, flags: r.u16()?, id: r.u32()?, tag: r.bytes(8)? }
            }
            RecordType::CGROUP => Self::Cgroup { id: r.u64()?, path: r.trailing_text() },
            RecordType::TEXT_POKE => {
                let (addr, old_len, new_len) = (r.u64()?, r.u16()?, r.u16()?);
                Self::TextPoke { addr, old: r.bytes(old_len.into())?, new: r.bytes(new_len.into())? }
            }
            RecordType::AUX_OUTPUT_HW_ID => Self::AuxOutputHwId { hw_id: r.u64()? },
            RecordType::CALLCHAIN_DEFERRED => {
                let (cookie, count) = (r.u64()?, r.u64()?);
                Self::CallchainDeferred { cookie, callchain: r.words(count)? }
            }
            _ => return Ok(None),
        }))
    }

    /// Appends the record, ending in the trailer that `attr` asks for. False if it does not fit.
    #[must_use]
    pub fn write(&self, id: &SampleId, attr: &Attr, order: ByteOrder, out: &mut Vec<u8>) -> bool {
        let (kind, misc) = self.header();
        Record::write(out, order, kind, misc, |w| {
            self.write_body(w);
            id.write(attr, w);
        })
    }

    fn header(&self) -> (RecordType, u16) {
        let bit = |is_set: bool, bit: u16| if is_set { bit } else { 0 };
        match *self {
            Self::Mmap(Mmap { mode, identity, is_code, .. }) => (
                if identity == FileIdentity::None { RecordType::MMAP } else { RecordType::MMAP2 },
                mode as u16
                    | bit(!is_code, misc::MMAP_DATA)
                    | bit(matches!(identity, FileIdentity::BuildId(_)), misc::MMAP_BUILD_ID),
            ),
            Self::Comm(comm) => (RecordType::COMM, bit(comm.is_exec, misc::COMM_EXEC)),
            Self::Fork(task) => (RecordType::FORK, bit(task.is_exec, misc::FORK_EXEC)),
            Self::Exit(_) => (RecordType::EXIT, 0),
            Self::Lost { .. } => (RecordType::LOST, 0),
            Self::LostSamples { .. } => (RecordType::LOST_SAMPLES, 0),
            Self::Throttle { is_on, .. } => {
                (if is_on { RecordType::THROTTLE } else { RecordType::UNTHROTTLE }, 0)
            }
            Self::Aux { .. } => (RecordType::AUX, 0),
            Self::ItraceStart { .. } => (RecordType::ITRACE_START, 0),
            Self::Switch(switch) => (
                if switch.other.is_some() { RecordType::SWITCH_CPU_WIDE } else { RecordType::SWITCH },
                bit(switch.is_out, misc::SWITCH_OUT) | bit(switch.is_preempted, misc::SWITCH_OUT_PREEMPT),
            ),
            Self::Namespaces { .. } => (RecordType::NAMESPACES, 0),
            Self::Ksymbol(_) => (RecordType::KSYMBOL, 0),
            Self::BpfEvent { .. } => (RecordType::BPF_EVENT, 0),
            Self::Cgroup { .. } => (RecordType::CGROUP, 0),
            Self::TextPoke { .. } => (RecordType::TEXT_POKE, 0),
            Self::AuxOutputHwId { .. } => (RecordType::AUX_OUTPUT_HW_ID, 0),
            Self::CallchainDeferred { .. } => (RecordType::CALLCHAIN_DEFERRED, 0),
        }
    }

    fn write_body(&self, w: &mut Writer<'_>) {
        match *self {
            Self::Mmap(mmap) => mmap.write(w),
            Self::Comm(comm) => w.i32(comm.pid).i32(comm.tid).text(comm.name, 8),
            Self::Fork(task) | Self::Exit(task) => {
                w.i32(task.pid).i32(task.ppid).i32(task.tid).i32(task.ptid).u64(task.time)
            }
            Self::Lost { id, lost } => w.u64(id).u64(lost),
            Self::LostSamples { lost: word } | Self::AuxOutputHwId { hw_id: word } => w.u64(word),
            Self::Throttle { time, id, stream_id, .. } => w.u64(time).u64(id).u64(stream_id),
            Self::Aux { offset, size, flags } => w.u64(offset).u64(size).u64(flags),
            Self::ItraceStart { pid, tid } | Self::Switch(Switch { other: Some((pid, tid)), .. }) => {
                w.i32(pid).i32(tid)
            }
            Self::Switch(_) => w,
            Self::Namespaces { pid, tid, links } => {
                w.i32(pid).i32(tid).u64(links.len() as u64 / 2).words(links)
            }
            Self::Ksymbol(symbol) => {
                w.u64(symbol.addr).u32(symbol.len).u16(symbol.kind).u16(symbol.flags).text(symbol.name, 8)
            }
            Self::BpfEvent { kind, flags, id, tag } => w.u16(kind).u16(flags).u32(id).bytes(tag),
            Self::Cgroup { id, path } => w.u64(id).text(path, 8),
            Self::TextPoke { addr, old, new } => {
                let len = 4 + old.len() + new.len();
                w.u64(addr).u16(old.len() as u16).u16(new.len() as u16);
                w.bytes(old).bytes(new).zeros(len.next_multiple_of(8) - len)
            }
            Self::CallchainDeferred { cookie, callchain } => {
                w.u64(cookie).u64(callchain.len() as u64).words(callchain)
            }
        };
    }
}

impl<'a> Mmap<'a> {
    fn parse(record: &Record<'a>) -> Result<Self, Malformed> {
        let r = &mut record.body();
        let (pid, tid, start, len, pgoff) = (r.i32()?, r.i32()?, r.u64()?, r.u64()?, r.u64()?);
        let is_code = record.misc & misc::MMAP_DATA == 0;
        let identity = if record.kind == RecordType::MMAP {
            FileIdentity::None
        } else if record.misc & misc::MMAP_BUILD_ID != 0 {
            let field = r.bytes(4 + BUILD_ID_ROOM as u64)?;
            FileIdentity::BuildId(&field[4..][..usize::from(field[0]).min(BUILD_ID_ROOM)])
        } else {
            FileIdentity::Inode { major: r.u32()?, minor: r.u32()?, inode: r.u64()?, generation: r.u64()? }
        };
        let (prot, flags) = match identity {
            FileIdentity::None => (if is_code { 5 } else { 1 }, 0),
            _ => (r.u32()?, r.u32()?),
        };
        let (mode, path) = (record.cpu_mode(), r.trailing_text());
        Ok(Self { mode, pid, tid, start, len, pgoff, identity, prot, flags, is_code, path })
    }

    fn write<'w, 'o>(&self, w: &'w mut Writer<'o>) -> &'w mut Writer<'o> {
        w.i32(self.pid).i32(self.tid).u64(self.start).u64(self.len).u64(self.pgoff);
        match self.identity {
            FileIdentity::None => return w.text(self.path, 8),
            FileIdentity::Inode { major, minor, inode, generation } => {
                w.u32(major).u32(minor).u64(inode).u64(generation)
            }
            FileIdentity::BuildId(id) => {
                let id = &id[..id.len().min(BUILD_ID_ROOM)];
                w.u8(id.len() as u8).zeros(3).bytes(id).zeros(BUILD_ID_ROOM - id.len())
            }
        };
        w.u32(self.prot).u32(self.flags).text(self.path, 8)
    }
}
