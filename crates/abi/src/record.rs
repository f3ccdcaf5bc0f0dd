//! The framing of records: a type, a `misc` word and a size.

use crate::{ByteOrder, Malformed, Reader, Writer};

/// A record's type. Those from 64 up are written by tools, not by the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RecordType(pub u32);

macro_rules! record_types {
    ($($name:ident = $number:literal),* $(,)?) => {
        #[allow(missing_docs, reason = "the names are those of PERF_RECORD_*")]
        impl RecordType {
            $(pub const $name: Self = Self($number);)*

            /// The name after `PERF_RECORD_`, if we know the type.
            pub fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($number => Some(stringify!($name)),)*
                    _ => None,
                }
            }
        }
    };
}

record_types! {
    MMAP = 1, LOST = 2, COMM = 3, EXIT = 4, THROTTLE = 5, UNTHROTTLE = 6, FORK = 7, READ = 8, SAMPLE = 9,
    MMAP2 = 10, AUX = 11, ITRACE_START = 12, LOST_SAMPLES = 13, SWITCH = 14, SWITCH_CPU_WIDE = 15,
    NAMESPACES = 16, KSYMBOL = 17, BPF_EVENT = 18, CGROUP = 19, TEXT_POKE = 20, AUX_OUTPUT_HW_ID = 21,
    CALLCHAIN_DEFERRED = 22, HEADER_ATTR = 64, HEADER_EVENT_TYPE = 65, HEADER_TRACING_DATA = 66,
    HEADER_BUILD_ID = 67, FINISHED_ROUND = 68, ID_INDEX = 69, AUXTRACE_INFO = 70, AUXTRACE = 71,
    AUXTRACE_ERROR = 72, THREAD_MAP = 73, CPU_MAP = 74, STAT_CONFIG = 75, STAT = 76, STAT_ROUND = 77,
    EVENT_UPDATE = 78, TIME_CONV = 79, HEADER_FEATURE = 80, COMPRESSED = 81, FINISHED_INIT = 82,
    COMPRESSED2 = 83, BPF_METADATA = 84, SCHEDSTAT_CPU = 85, SCHEDSTAT_DOMAIN = 86,
}

impl RecordType {
    /// Whether the kernel defines the type, so that it may end in a [`crate::SampleId`].
    #[inline]
    pub fn is_kernel(self) -> bool {
        self < Self::HEADER_ATTR
    }
}

/// Bits of a record's `misc` word. Their meaning depends on the record's type.
#[allow(missing_docs, reason = "the names are those of PERF_RECORD_MISC_*")]
pub mod misc {
    pub const PROC_MAP_PARSE_TIMEOUT: u16 = 1 << 12;
    pub const MMAP_DATA: u16 = 1 << 13;
    pub const COMM_EXEC: u16 = 1 << 13;
    pub const FORK_EXEC: u16 = 1 << 13;
    pub const SWITCH_OUT: u16 = 1 << 13;
    pub const EXACT_IP: u16 = 1 << 14;
    pub const SWITCH_OUT_PREEMPT: u16 = 1 << 14;
    pub const MMAP_BUILD_ID: u16 = 1 << 14;
    pub const BUILD_ID_SIZE: u16 = 1 << 15;
    pub const LOST_SAMPLES_BPF: u16 = 1 << 15;
}

/// The privilege level that a record, or part of a call chain, belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs, reason = "the names are those of PERF_RECORD_MISC_*")]
pub enum CpuMode {
    #[default]
    Unknown = 0,
    Kernel = 1,
    User = 2,
    Hypervisor = 3,
    GuestKernel = 4,
    GuestUser = 5,
}

impl CpuMode {
    /// The mode in the low bits of a `misc` word.
    #[inline]
    pub fn from_misc(misc: u16) -> Self {
        match misc & 7 {
            1 => Self::Kernel,
            2 => Self::User,
            3 => Self::Hypervisor,
            4 => Self::GuestKernel,
            5 => Self::GuestUser,
            _ => Self::Unknown,
        }
    }
}

/// One record, borrowed from its buffer.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    /// Its type.
    pub kind: RecordType,
    /// Its CPU mode and the bits in [`misc`].
    pub misc: u16,
    /// All of it, header included.
    pub bytes: &'a [u8],
    /// The order of its integers.
    pub order: ByteOrder,
}

impl<'a> Record<'a> {
    /// The size of the header that starts every record.
    pub const HEADER_SIZE: usize = 8;
    /// The largest aligned size that a header can state.
    pub const MAX_SIZE: usize = 65528;

    /// The record at the start of `bytes`; [`Malformed::Short`] if not all of it is there.
    #[inline]
    pub fn parse(bytes: &'a [u8], order: ByteOrder) -> Result<Self, Malformed> {
        let mut header = Reader::new(bytes.get(..Self::HEADER_SIZE).ok_or(Malformed::Short)?, order);
        let (kind, misc, size) = (RecordType(header.u32()?), header.u16()?, usize::from(header.u16()?));
        if size < Self::HEADER_SIZE {
            return Err(Malformed::RecordSize);
        }
        Ok(Self { kind, misc, bytes: bytes.get(..size).ok_or(Malformed::Short)?, order })
    }

    /// A cursor over what follows the header.
    #[inline]
    pub fn body(&self) -> Reader<'a> {
        Reader::new(self.bytes.get(Self::HEADER_SIZE..).unwrap_or_default(), self.order)
    }

    /// The privilege level in `misc`.
    #[inline]
    pub fn cpu_mode(&self) -> CpuMode {
        CpuMode::from_misc(self.misc)
    }

    /// Appends a record whose body `fill` writes, padded to 8 bytes. If that would pass
    /// [`Self::MAX_SIZE`], appends nothing and returns false.
    #[must_use]
    pub fn write(
        out: &mut Vec<u8>,
        order: ByteOrder,
        kind: RecordType,
        misc: u16,
        fill: impl FnOnce(&mut Writer<'_>),
    ) -> bool {
        let start = out.len();
        fill(Writer::new(out, order).u32(kind.0).u16(misc).u16(0));
        let size = (out.len() - start).next_multiple_of(8);
        if size > Self::MAX_SIZE {
            out.truncate(start);
            return false;
        }
        out.resize(start + size, 0);
        out[start + 6..start + 8].copy_from_slice(&match order {
            ByteOrder::Little => (size as u16).to_le_bytes(),
            ByteOrder::Big => (size as u16).to_be_bytes(),
        });
        true
    }
}

/// The whole records at the start of a buffer, each with its offset there.
#[derive(Clone, Debug)]
pub struct Records<'a> {
    bytes: &'a [u8],
    position: usize,
    order: ByteOrder,
}

impl<'a> Records<'a> {
    /// Starts at the first byte.
    pub fn new(bytes: &'a [u8], order: ByteOrder) -> Self {
        Self { bytes, position: 0, order }
    }

    /// The offset just past the last record returned.
    pub fn position(&self) -> usize {
        self.position
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = (usize, Record<'a>);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let offset = self.position;
        let record = Record::parse(self.bytes.get(offset..)?, self.order).ok()?;
        self.position += record.bytes.len();
        Some((offset, record))
    }
}
