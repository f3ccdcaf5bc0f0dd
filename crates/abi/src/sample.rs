//! The body of a SAMPLE record.

use crate::{
    Attr, AttrFlags, BranchStack, ByteOrder, Counters, CpuMode, Malformed, Reader, Record, RecordType,
    SampleType, SampledRegisters, Words, Writer,
};

/// Markers in a call chain, which say whose addresses follow.
#[allow(missing_docs, reason = "the names are those of PERF_CONTEXT_*")]
pub mod context {
    pub const HV: u64 = -32_i64 as u64;
    pub const KERNEL: u64 = -128_i64 as u64;
    pub const USER: u64 = -512_i64 as u64;
    pub const USER_DEFERRED: u64 = -640_i64 as u64;
    pub const GUEST: u64 = -2048_i64 as u64;
    pub const GUEST_KERNEL: u64 = -2176_i64 as u64;
    pub const GUEST_USER: u64 = -2560_i64 as u64;
    /// Words from here up are markers.
    pub const MAX: u64 = -4095_i64 as u64;
}

/// The copy of the top of a user stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UserStack<'a> {
    /// The bytes that the kernel could copy, from the stack pointer up.
    pub bytes: &'a [u8],
    /// The room that the record gives them.
    pub reserved: u64,
}

/// A sample. Fields that its event does not record are zero or empty, unless noted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs, reason = "the names are those of PERF_SAMPLE_*")]
pub struct Sample<'a> {
    pub misc: u16,
    pub id: u64,
    pub ip: u64,
    /// -1 when not recorded, as are `tid` and `cpu`.
    pub pid: i32,
    pub tid: i32,
    pub cpu: i32,
    pub time: u64,
    pub addr: u64,
    pub stream_id: u64,
    /// The attr's fixed period when not recorded, or 1 if it has a frequency.
    pub period: u64,
    pub counters: Counters<'a>,
    pub callchain: Words<'a>,
    pub raw: &'a [u8],
    pub branches: BranchStack<'a>,
    pub user_registers: SampledRegisters<'a>,
    pub user_stack: UserStack<'a>,
    /// Under `WEIGHT_STRUCT`, three numbers: see [`Self::weights`].
    pub weight: u64,
    pub data_src: u64,
    pub transaction: u64,
    pub interrupt_registers: SampledRegisters<'a>,
    pub phys_addr: u64,
    pub cgroup: u64,
    pub data_page_size: u64,
    pub code_page_size: u64,
    pub aux: &'a [u8],
}

/// The fields that end with the call chain, which are all that most samples have.
const COMMON: SampleType = SampleType::from_bits_retain(0x3ff).union(SampleType::IDENTIFIER);
const ANY_WEIGHT: SampleType = SampleType::WEIGHT.union(SampleType::WEIGHT_STRUCT);

impl<'a> Sample<'a> {
    /// Reads a SAMPLE record of the event that `attr` describes.
    #[inline]
    pub fn parse(record: &Record<'a>, attr: &Attr) -> Result<Self, Malformed> {
        let mut sample = Self::default();
        sample.parse_over(record, attr).map(|()| sample)
    }

    /// As [`Self::parse`], over an earlier sample of the same event, which saves clearing the rare fields.
    #[inline]
    pub fn parse_over(&mut self, record: &Record<'a>, attr: &Attr) -> Result<(), Malformed> {
        let has = |field: SampleType| attr.sample_type.intersects(field);
        let word = |r: &mut Reader<'a>, field: SampleType| if has(field) { r.u64() } else { Ok(0) };
        let r = &mut record.body();
        self.misc = record.misc;
        self.id = word(r, SampleType::IDENTIFIER)?;
        self.ip = word(r, SampleType::IP)?;
        (self.pid, self.tid) = if has(SampleType::TID) { (r.i32()?, r.i32()?) } else { (-1, -1) };
        self.time = word(r, SampleType::TIME)?;
        self.addr = word(r, SampleType::ADDR)?;
        if has(SampleType::ID) {
            self.id = r.u64()?;
        }
        self.stream_id = word(r, SampleType::STREAM_ID)?;
        self.cpu = if has(SampleType::CPU) { (r.i32()?, r.u32()?).0 } else { -1 };
        self.period = match (has(SampleType::PERIOD), attr.flags.contains(AttrFlags::FREQ)) {
            (true, _) => r.u64()?,
            (false, true) => 1,
            (false, false) => attr.sample_period,
        };
        if has(SampleType::READ) {
            self.counters = Counters::parse(r, attr.read_format)?;
        }
        if has(SampleType::CALLCHAIN) {
            let count = r.u64()?;
            self.callchain = r.words(count)?;
        }
        if has(SampleType::RAW) {
            let size = r.u32()?;
            self.raw = r.bytes(size.into())?;
        }
        if COMMON.union(SampleType::RAW).contains(attr.sample_type) {
            Ok(())
        } else {
            self.parse_rare_fields(*r, attr)
        }
    }

    #[inline(never)]
    fn parse_rare_fields(&mut self, mut reader: Reader<'a>, attr: &Attr) -> Result<(), Malformed> {
        let has = |field: SampleType| attr.sample_type.intersects(field);
        let word = |r: &mut Reader<'a>, field: SampleType| if has(field) { r.u64() } else { Ok(0) };
        let r = &mut reader;
        if has(SampleType::BRANCH_STACK) {
            self.branches = BranchStack::parse(r, attr.branch_sample_type)?;
        }
        if has(SampleType::REGS_USER) {
            self.user_registers = SampledRegisters::parse(r, attr.sample_regs_user)?;
        }
        if has(SampleType::STACK_USER) {
            let reserved = r.u64()?;
            let room = r.bytes(reserved)?;
            let copied = if reserved == 0 { 0 } else { r.u64()? };
            let bytes = usize::try_from(copied).ok().and_then(|copied| room.get(..copied));
            self.user_stack = UserStack { bytes: bytes.ok_or(Malformed::StackSize)?, reserved };
        }
        self.weight = word(r, ANY_WEIGHT)?;
        self.data_src = word(r, SampleType::DATA_SRC)?;
        self.transaction = word(r, SampleType::TRANSACTION)?;
        if has(SampleType::REGS_INTR) {
            self.interrupt_registers = SampledRegisters::parse(r, attr.sample_regs_intr)?;
        }
        self.phys_addr = word(r, SampleType::PHYS_ADDR)?;
        self.cgroup = word(r, SampleType::CGROUP)?;
        self.data_page_size = word(r, SampleType::DATA_PAGE_SIZE)?;
        self.code_page_size = word(r, SampleType::CODE_PAGE_SIZE)?;
        let aux_size = word(r, SampleType::AUX)?;
        self.aux = r.bytes(aux_size)?;
        Ok(())
    }

    /// Appends the sample with the fields that `attr` asks for. False if it does not fit in a record.
    #[must_use]
    pub fn write(&self, attr: &Attr, order: ByteOrder, out: &mut Vec<u8>) -> bool {
        let has = |field: SampleType| attr.sample_type.intersects(field);
        let words = |w: &mut Writer<'_>, fields: &[(SampleType, u64)]| {
            fields.iter().filter(|(field, _)| has(*field)).fold(w, |w, (_, value)| w.u64(*value));
        };
        Record::write(out, order, RecordType::SAMPLE, self.misc, |w| {
            words(w, &[(SampleType::IDENTIFIER, self.id), (SampleType::IP, self.ip)]);
            if has(SampleType::TID) {
                w.i32(self.pid).i32(self.tid);
            }
            words(w, &[(SampleType::TIME, self.time), (SampleType::ADDR, self.addr)]);
            words(w, &[(SampleType::ID, self.id), (SampleType::STREAM_ID, self.stream_id)]);
            if has(SampleType::CPU) {
                w.i32(self.cpu).u32(0);
            }
            words(w, &[(SampleType::PERIOD, self.period)]);
            self.write_sized_fields(attr, w);
            words(w, &[(ANY_WEIGHT, self.weight), (SampleType::DATA_SRC, self.data_src)]);
            words(w, &[(SampleType::TRANSACTION, self.transaction)]);
            if has(SampleType::REGS_INTR) {
                self.interrupt_registers.write(w, attr.sample_regs_intr);
            }
            words(w, &[(SampleType::PHYS_ADDR, self.phys_addr), (SampleType::CGROUP, self.cgroup)]);
            words(w, &[(SampleType::DATA_PAGE_SIZE, self.data_page_size)]);
            words(w, &[(SampleType::CODE_PAGE_SIZE, self.code_page_size)]);
            if has(SampleType::AUX) {
                w.u64(self.aux.len() as u64).bytes(self.aux);
            }
        })
    }

    fn write_sized_fields(&self, attr: &Attr, w: &mut Writer<'_>) {
        let has = |field: SampleType| attr.sample_type.intersects(field);
        if has(SampleType::READ) {
            w.words(self.counters.words);
        }
        if has(SampleType::CALLCHAIN) {
            w.u64(self.callchain.len() as u64).words(self.callchain);
        }
        if has(SampleType::RAW) {
            let padded = (self.raw.len() + 4).next_multiple_of(8) - 4;
            w.u32(padded as u32).bytes(self.raw).zeros(padded - self.raw.len());
        }
        if has(SampleType::BRANCH_STACK) {
            self.branches.write(w, attr.branch_sample_type);
        }
        if has(SampleType::REGS_USER) {
            self.user_registers.write(w, attr.sample_regs_user);
        }
        if has(SampleType::STACK_USER) {
            let copied = self.user_stack.bytes;
            let reserved = copied.len().next_multiple_of(8).max(self.user_stack.reserved as usize);
            w.u64(reserved as u64).bytes(copied).zeros(reserved - copied.len());
            if reserved != 0 {
                w.u64(copied.len() as u64);
            }
        }
    }

    /// The privilege level of the sampled instruction.
    #[inline]
    pub fn cpu_mode(&self) -> CpuMode {
        CpuMode::from_misc(self.misc)
    }

    /// The weight, then the instruction latency and the third weight, which only `WEIGHT_STRUCT` has.
    pub fn weights(&self, attr: &Attr) -> [u64; 3] {
        if attr.sample_type.contains(SampleType::WEIGHT_STRUCT) {
            [self.weight & 0xffff_ffff, self.weight >> 32 & 0xffff, self.weight >> 48]
        } else {
            [self.weight, 0, 0]
        }
    }

    /// The cookie of the CALLCHAIN_DEFERRED record that holds this sample's user frames.
    pub fn deferred_cookie(&self) -> Option<u64> {
        let mut from_end = self.callchain.iter().rev();
        from_end.next().filter(|_| from_end.next() == Some(context::USER_DEFERRED))
    }
}
