//! Where a variable is at one instruction, reduced to what can be read with loads and fixed offsets.

use std::fmt;

use gimli::{AttributeValue, DwAt, Endianity, Expression, Operation, RawLocListEntry, Reader as _};

use super::Reader;
use super::entries::Entry;

/// What a [`Term`] starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    /// The register with this DWARF number.
    Register(u16),
    /// The stack pointer as it was before the call.
    FrameAddress,
    /// What the loader added to the file's virtual addresses.
    Load,
    /// Nothing: the offsets are all there is.
    Zero,
}

/// A number: start from the base, load the word at each of `loads` from it in turn, and add `offset`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Term {
    pub base: Base,
    pub loads: Vec<i64>,
    pub offset: i64,
}

impl Term {
    /// A fixed distance from a base.
    pub fn new(base: Base, offset: i64) -> Self {
        Self { base, loads: Vec::new(), offset }
    }

    /// This number and another.
    pub fn plus(self, offset: i64) -> Self {
        Self { offset: self.offset.wrapping_add(offset), ..self }
    }

    /// The word at this address.
    pub fn loaded(mut self) -> Self {
        self.loads.push(std::mem::take(&mut self.offset));
        self
    }
}

/// Where a variable is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// At this address.
    Memory(Term),
    /// Nowhere in memory, but equal to this.
    Value(Term),
    /// In parts, each of so many bytes.
    Pieces(Vec<(u64, Location)>),
    /// Nowhere that can be read.
    Unavailable(Unavailable),
}

/// Why a variable cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Unavailable {
    OptimizedOut,
    NotHere,
    Overwritten,
    Computed,
    ThreadLocal,
    InPrologue,
    NotYetStored,
    Damaged,
}

impl fmt::Display for Unavailable {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::OptimizedOut => "the compiler optimized it out",
            Self::NotHere => "the compiler keeps it nowhere at this instruction",
            Self::Overwritten => "its register has been reused since the function was entered",
            Self::Computed => "it would have to be computed, and the kernel can only load",
            Self::ThreadLocal => "it is thread-local",
            Self::InPrologue => "its place on the stack is not set up until the prologue ends",
            Self::NotYetStored => "the compiler does not say when it reaches the stack; probe a later line",
            Self::Damaged => "its debug information cannot be read",
        })
    }
}

/// An instruction in a function.
pub(super) struct Point<'e, 'i, 'a> {
    pub address: u64,
    /// The function that was not inlined, which owns the frame.
    pub function: Option<&'e Entry<'i, 'a>>,
    /// Whether no instruction of that function has run yet.
    pub is_entry: bool,
}

impl Point<'_, '_, '_> {
    /// With `wants_first`, the value that the variable has before any statement at this address changes it.
    pub fn locate(&self, entry: &Entry<'_, '_>, wants_first: bool) -> Location {
        if let Some(constant) = entry.lineage().find_map(|it| it.own(gimli::DW_AT_const_value)) {
            let number = constant.udata_value().map(u64::cast_signed).or_else(|| constant.sdata_value());
            return number.map_or(Location::Unavailable(Unavailable::Computed), |it| {
                Location::Value(Term::new(Base::Zero, it))
            });
        }
        let code = self.expression(entry, gimli::DW_AT_location, wants_first);
        code.and_then(|code| self.evaluate(entry, code, true)).unwrap_or_else(Location::Unavailable)
    }

    fn expression<'a>(
        &self,
        entry: &Entry<'_, 'a>,
        name: DwAt,
        wants_first: bool,
    ) -> Result<Expression<Reader<'a>>, Unavailable> {
        let value = entry.own(name).ok_or(Unavailable::OptimizedOut)?;
        if let Some(code) = value.exprloc_value() {
            return Ok(code);
        }
        let list = entry.unit.sections.attr_locations(&entry.unit.header, value);
        let mut list = list.ok().flatten().ok_or(Unavailable::Damaged)?;
        while let Some(mut raw) = list.next_raw().map_err(|_| Unavailable::Damaged)? {
            // An empty range holds between two statements that share an address. gimli would drop it.
            match &mut raw {
                RawLocListEntry::AddressOrOffsetPair { begin, end, .. }
                | RawLocListEntry::OffsetPair { begin, end, .. }
                | RawLocListEntry::StartEnd { begin, end, .. }
                    if wants_first && begin == end =>
                {
                    *end = end.saturating_add(1)
                }
                RawLocListEntry::StartLength { length, .. }
                | RawLocListEntry::StartxLength { length, .. }
                    if wants_first =>
                {
                    *length = (*length).max(1)
                }
                _ => {}
            }
            let item = list.convert_raw(raw).map_err(|_| Unavailable::Damaged)?;
            if let Some(item) = item.filter(|item| (item.range.begin..item.range.end).contains(&self.address))
            {
                return Ok(item.data);
            }
        }
        Err(Unavailable::NotHere)
    }

    pub fn frame_base(&self) -> Result<Term, Unavailable> {
        let function = self.function.ok_or(Unavailable::Damaged)?;
        match self.evaluate(function, self.expression(function, gimli::DW_AT_frame_base, false)?, false)? {
            Location::Memory(term) | Location::Value(term) => Ok(term),
            _ => Err(Unavailable::Damaged),
        }
    }

    fn evaluate<'a>(
        &self,
        entry: &Entry<'_, 'a>,
        code: Expression<Reader<'a>>,
        has_frame: bool,
    ) -> Result<Location, Unavailable> {
        let mut operations = code.operations(entry.unit.header.encoding());
        let (mut pieces, mut machine) = (Vec::new(), Machine::default());
        while let Some(operation) = operations.next().map_err(|_| Unavailable::Damaged)? {
            match operation {
                Operation::Piece { size_in_bits, bit_offset: None } if size_in_bits % 8 == 0 => {
                    pieces.push((size_in_bits / 8, std::mem::take(&mut machine).result()));
                }
                Operation::Piece { .. } => return Err(Unavailable::Computed),
                Operation::FrameOffset { .. } if !has_frame => return Err(Unavailable::Damaged),
                Operation::TLS => machine.failure = Some(Unavailable::ThreadLocal),
                _ if machine.failure.is_some() => {}
                operation => machine.failure = self.step(entry, operation, &mut machine).err(),
            }
        }
        Ok(if pieces.is_empty() { machine.result() } else { Location::Pieces(pieces) })
    }

    fn step<'a>(
        &self,
        entry: &Entry<'_, 'a>,
        operation: Operation<Reader<'a>>,
        machine: &mut Machine,
    ) -> Result<(), Unavailable> {
        let (unit, stack) = (entry.unit, &mut machine.stack);
        machine.is_value |= matches!(
            operation,
            Operation::Register { .. } | Operation::StackValue | Operation::ImplicitValue { .. }
        );
        let mut pop = || stack.pop().ok_or(Unavailable::Damaged);
        let in_file = |address: u64| match address {
            0 => Err(Unavailable::OptimizedOut),
            _ => Ok(Term::new(Base::Load, address.cast_signed())),
        };
        let term = match operation {
            Operation::Nop | Operation::StackValue => return Ok(()),
            Operation::Register { register } => Term::new(Base::Register(register.0), 0),
            Operation::RegisterOffset { register, offset, .. } => {
                Term::new(Base::Register(register.0), offset)
            }
            Operation::FrameOffset { offset } => self.frame_base()?.plus(offset),
            Operation::CallFrameCFA => Term::new(Base::FrameAddress, 0),
            Operation::Address { address } => in_file(address)?,
            Operation::AddressIndex { index } => {
                let address = unit.sections.attr_address(&unit.header, AttributeValue::DebugAddrIndex(index));
                in_file(address.ok().flatten().ok_or(Unavailable::Damaged)?)?
            }
            Operation::UnsignedConstant { value } => Term::new(Base::Zero, value.cast_signed()),
            Operation::SignedConstant { value } => Term::new(Base::Zero, value),
            Operation::ImplicitValue { data } if (1..=8).contains(&data.len()) => {
                Term::new(Base::Zero, data.endian().read_uint(data.slice()).cast_signed())
            }
            Operation::PlusConstant { value } => pop()?.plus(value.cast_signed()),
            Operation::Plus | Operation::Minus => match pop()? {
                Term { base: Base::Zero, loads, offset } if loads.is_empty() => {
                    pop()?.plus(if operation == Operation::Plus { offset } else { offset.wrapping_neg() })
                }
                _ => return Err(Unavailable::Computed),
            },
            Operation::Deref { size, space: false, .. } if size == unit.header.address_size() => {
                pop()?.loaded()
            }
            Operation::EntryValue { expression } if self.is_entry => {
                match Expression(expression).operations(unit.header.encoding()).next() {
                    Ok(Some(Operation::Register { register })) => Term::new(Base::Register(register.0), 0),
                    _ => return Err(Unavailable::Computed),
                }
            }
            Operation::EntryValue { .. } | Operation::ParameterRef { .. } => {
                return Err(Unavailable::Overwritten);
            }
            Operation::ImplicitPointer { .. } => return Err(Unavailable::OptimizedOut),
            _ => return Err(Unavailable::Computed),
        };
        stack.push(term);
        Ok(())
    }
}

/// The state of one piece's evaluation.
#[derive(Default)]
struct Machine {
    stack: Vec<Term>,
    is_value: bool,
    failure: Option<Unavailable>,
}

impl Machine {
    fn result(mut self) -> Location {
        match (self.failure, self.stack.pop()) {
            (Some(reason), _) => Location::Unavailable(reason),
            (None, None) => Location::Unavailable(Unavailable::OptimizedOut),
            (None, Some(term)) if self.is_value => Location::Value(term),
            (None, Some(term)) => Location::Memory(term),
        }
    }
}
