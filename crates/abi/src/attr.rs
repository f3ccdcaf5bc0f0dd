//! `perf_event_attr`, at any size that a kernel or a perf has used.
#![allow(missing_docs, reason = "fields and flags bear the names in the kernel's perf_event.h")]

use bitflags::bitflags;

use crate::{ByteOrder, Malformed, Reader, Writer};

/// The PMU that an event belongs to. Numbers past these are assigned at boot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct EventType(pub u32);

impl EventType {
    pub const HARDWARE: Self = Self(0);
    pub const SOFTWARE: Self = Self(1);
    pub const TRACEPOINT: Self = Self(2);
    pub const HW_CACHE: Self = Self(3);
    pub const RAW: Self = Self(4);
    pub const BREAKPOINT: Self = Self(5);
}

macro_rules! bits {
    ($(#[$doc:meta])* $name:ident { $($flag:ident = $bit:literal),* $(,)? }) => {
        bitflags! {
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
            pub struct $name: u64 { $(const $flag = 1 << $bit;)* }
        }
    };
}

bits! {
    /// The fields that an event's samples carry.
    SampleType {
        IP = 0, TID = 1, TIME = 2, ADDR = 3, READ = 4, CALLCHAIN = 5, ID = 6, CPU = 7, PERIOD = 8,
        STREAM_ID = 9, RAW = 10, BRANCH_STACK = 11, REGS_USER = 12, STACK_USER = 13, WEIGHT = 14,
        DATA_SRC = 15, IDENTIFIER = 16, TRANSACTION = 17, REGS_INTR = 18, PHYS_ADDR = 19, AUX = 20,
        CGROUP = 21, DATA_PAGE_SIZE = 22, CODE_PAGE_SIZE = 23, WEIGHT_STRUCT = 24,
    }
}

bits! {
    /// What comes with a counter's value.
    ReadFormat { TOTAL_TIME_ENABLED = 0, TOTAL_TIME_RUNNING = 1, ID = 2, GROUP = 3, LOST = 4 }
}

bits! {
    /// Which branches are recorded, and what is kept about them.
    BranchSampleType {
        USER = 0, KERNEL = 1, HV = 2, ANY = 3, ANY_CALL = 4, ANY_RETURN = 5, IND_CALL = 6, ABORT_TX = 7,
        IN_TX = 8, NO_TX = 9, COND = 10, CALL_STACK = 11, IND_JUMP = 12, CALL = 13, NO_FLAGS = 14,
        NO_CYCLES = 15, TYPE_SAVE = 16, HW_INDEX = 17, PRIV_SAVE = 18, COUNTERS = 19,
    }
}

bits! {
    /// The attr's one-bit fields, numbered in the order of their declaration.
    AttrFlags {
        DISABLED = 0, INHERIT = 1, PINNED = 2, EXCLUSIVE = 3, EXCLUDE_USER = 4, EXCLUDE_KERNEL = 5,
        EXCLUDE_HV = 6, EXCLUDE_IDLE = 7, MMAP = 8, COMM = 9, FREQ = 10, INHERIT_STAT = 11,
        ENABLE_ON_EXEC = 12, TASK = 13, WATERMARK = 14, MMAP_DATA = 17, SAMPLE_ID_ALL = 18,
        EXCLUDE_HOST = 19, EXCLUDE_GUEST = 20, EXCLUDE_CALLCHAIN_KERNEL = 21, EXCLUDE_CALLCHAIN_USER = 22,
        MMAP2 = 23, COMM_EXEC = 24, USE_CLOCKID = 25, CONTEXT_SWITCH = 26, WRITE_BACKWARD = 27,
        NAMESPACES = 28, KSYMBOL = 29, BPF_EVENT = 30, AUX_OUTPUT = 31, CGROUP = 32, TEXT_POKE = 33,
        BUILD_ID = 34, INHERIT_THREAD = 35, REMOVE_ON_EXEC = 36, SIGTRAP = 37, DEFER_CALLCHAIN = 38,
        DEFER_OUTPUT = 39,
    }
}

const PRECISE_IP_BIT: u32 = 15;
const PUBLISHED_SIZES: [usize; 11] = [64, 72, 80, 96, 104, 112, 120, 128, 136, 144, Attr::MAX_SIZE];

/// The `sample_simd_*` fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SimdRequest {
    pub regs_enabled: u16,
    pub pred_reg_qwords: u16,
    pub vec_reg_qwords: u16,
    pub pred_reg_intr: u32,
    pub pred_reg_user: u32,
    pub vec_reg_intr: u64,
    pub vec_reg_user: u64,
}

/// What an event counts and what its records hold. Unions go by their first member's name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attr {
    pub kind: EventType,
    /// The size that a parsed attr declared. Encoding chooses its own.
    pub size: u32,
    pub config: u64,
    /// A frequency, under [`AttrFlags::FREQ`].
    pub sample_period: u64,
    pub sample_type: SampleType,
    pub read_format: ReadFormat,
    pub flags: AttrFlags,
    pub precise_ip: u8,
    /// Bytes, under [`AttrFlags::WATERMARK`].
    pub wakeup_events: u32,
    pub bp_type: u32,
    pub config1: u64,
    pub config2: u64,
    pub branch_sample_type: BranchSampleType,
    pub sample_regs_user: u64,
    pub sample_stack_user: u32,
    pub clockid: i32,
    pub sample_regs_intr: u64,
    pub aux_watermark: u32,
    pub sample_max_stack: u16,
    pub aux_sample_size: u32,
    pub aux_action: u32,
    pub sig_data: u64,
    pub config3: u64,
    pub config4: u64,
    pub simd: SimdRequest,
}

impl Attr {
    /// The size of the newest attr that we know.
    pub const MAX_SIZE: usize = 176;

    /// Reads the attr at the start of `bytes`. Fields past its size are zero; unknown ones are ignored.
    pub fn parse(bytes: &[u8], order: ByteOrder) -> Result<Self, Malformed> {
        let mut header = Reader::new(bytes, order);
        let kind = EventType(header.u32()?);
        // The first kernels left the size at zero.
        let size = Some(header.u32()?).filter(|&size| size != 0).unwrap_or(PUBLISHED_SIZES[0] as u32);
        if (size as usize) < PUBLISHED_SIZES[0] {
            return Err(Malformed::AttrSize);
        }
        let known = bytes.get(..size as usize).ok_or(Malformed::Short)?;
        let known = &known[..known.len().min(Self::MAX_SIZE)];
        let mut padded = [0; Self::MAX_SIZE];
        padded[..known.len()].copy_from_slice(known);

        let r = &mut Reader::new(&padded[8..], order);
        let (config, sample_period, sample_type, read_format) = (r.u64()?, r.u64()?, r.u64()?, r.u64()?);
        let flag_word = r.u64()?;
        Ok(Self {
            kind,
            size,
            config,
            sample_period,
            sample_type: SampleType::from_bits_retain(sample_type),
            read_format: ReadFormat::from_bits_retain(read_format),
            flags: AttrFlags::from_bits_retain(declared_order(flag_word, order) & !(3 << PRECISE_IP_BIT)),
            precise_ip: order.bit_field(flag_word, PRECISE_IP_BIT, 2) as u8,
            wakeup_events: r.u32()?,
            bp_type: r.u32()?,
            config1: r.u64()?,
            config2: r.u64()?,
            branch_sample_type: BranchSampleType::from_bits_retain(r.u64()?),
            sample_regs_user: r.u64()?,
            sample_stack_user: r.u32()?,
            clockid: r.i32()?,
            sample_regs_intr: r.u64()?,
            aux_watermark: r.u32()?,
            sample_max_stack: u16_before_reserved(r)?,
            aux_sample_size: r.u32()?,
            aux_action: r.u32()?,
            sig_data: r.u64()?,
            config3: r.u64()?,
            config4: r.u64()?,
            simd: SimdRequest {
                regs_enabled: r.u16()?,
                pred_reg_qwords: r.u16()?,
                vec_reg_qwords: u16_before_reserved(r)?,
                pred_reg_intr: r.u32()?,
                pred_reg_user: r.u32()?,
                vec_reg_intr: r.u64()?,
                vec_reg_user: r.u64()?,
            },
        })
    }

    /// The smallest published size that holds every field in use. A perf refuses attrs larger than its own.
    pub fn smallest_size(&self) -> usize {
        let bytes = self.encode(Self::MAX_SIZE, ByteOrder::Little);
        let used = bytes.iter().rposition(|&byte| byte != 0).unwrap_or(0) + 1;
        PUBLISHED_SIZES.into_iter().find(|&size| size >= used).unwrap_or(Self::MAX_SIZE)
    }

    /// The attr as `size` bytes, which should be at least [`Self::smallest_size`].
    pub fn encode(&self, size: usize, order: ByteOrder) -> Vec<u8> {
        let precise_ip = u64::from(self.precise_ip & 3) << order.bit_field_shift(PRECISE_IP_BIT, 2);
        let mut bytes = Vec::with_capacity(Self::MAX_SIZE);
        let mut w = Writer::new(&mut bytes, order);
        w.u32(self.kind.0).u32(size as u32).u64(self.config).u64(self.sample_period);
        w.u64(self.sample_type.bits()).u64(self.read_format.bits());
        w.u64(declared_order(self.flags.bits(), order) | precise_ip);
        w.u32(self.wakeup_events).u32(self.bp_type).u64(self.config1).u64(self.config2);
        w.u64(self.branch_sample_type.bits()).u64(self.sample_regs_user).u32(self.sample_stack_user);
        w.i32(self.clockid).u64(self.sample_regs_intr).u32(self.aux_watermark);
        w.u16(self.sample_max_stack).u16(0).u32(self.aux_sample_size).u32(self.aux_action);
        w.u64(self.sig_data).u64(self.config3).u64(self.config4);
        let simd = &self.simd;
        w.u16(simd.regs_enabled).u16(simd.pred_reg_qwords).u16(simd.vec_reg_qwords).u16(0);
        w.u32(simd.pred_reg_intr).u32(simd.pred_reg_user).u64(simd.vec_reg_intr).u64(simd.vec_reg_user);
        bytes.resize(size, 0);
        bytes
    }

    /// Whether this is the software event that counts nothing and only carries side-band records.
    pub fn is_dummy(&self) -> bool {
        self.kind == EventType::SOFTWARE && self.config == 9
    }

    /// Whether samples hold the registers and stack copy that unwinding needs.
    pub fn has_stack_copy(&self) -> bool {
        self.sample_type.contains(SampleType::REGS_USER | SampleType::STACK_USER)
    }
}

/// Converts between a word of one-bit fields and one in which the first declared is bit 0.
fn declared_order(word: u64, order: ByteOrder) -> u64 {
    match order {
        ByteOrder::Little => word,
        ByteOrder::Big => word.reverse_bits(),
    }
}

fn u16_before_reserved(reader: &mut Reader<'_>) -> Result<u16, Malformed> {
    let value = reader.u16()?;
    reader.u16().map(|_reserved| value)
}
