//! How to get from one frame's registers to its caller's, and doing so.

use crate::arch::{Convention, SLOTS, SPARE};
use crate::registers::{Content, Reached};
use crate::{Arch, End, Memory, Registers, expression};

/// x86-64's callee-saved registers fit in one group, and arm64's in two.
const GROUP: usize = 6;

/// What to do at an address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Plan {
    Step(Rule),
    /// Nothing describes the code.
    FramePointer,
    /// Undescribed code just past the file's entry point.
    Entry,
    /// The instructions after the `clone` system call, which parent and child both run.
    AfterClone(Rule),
    Stop(End),
}

impl Plan {
    #[inline]
    pub fn is_signal(&self) -> bool {
        matches!(self, Self::Step(rule) if rule.kind == Kind::Signal)
    }
}

/// The canonical frame address, from which a rule's offsets count.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cfa {
    Register { slot: u8, offset: i32 },
    Expression(Box<[u8]>),
}

/// Where the caller's value of a register is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Source {
    Undefined,
    AtOffset(i32),
    IsOffset(i32),
    Register(u8),
    AtExpression(Box<[u8]>),
    IsExpression(Box<[u8]>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Ordinary,
    /// The frame is the kernel's, and holds the registers of the code that a signal interrupted.
    Signal,
    /// The rule is not promised to hold in prologues and epilogues.
    CallSitesOnly,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Rule {
    pub arch: Arch,
    pub kind: Kind,
    pub cfa: Cfa,
    pub return_address: Source,
    /// Registers saved near the CFA, padded with [`SPARE`] so that a group is applied without a branch.
    saved_slots: [u8; 2 * GROUP],
    saved_offsets: [i16; 2 * GROUP],
    saved_count: u8,
    saved_mask: u64,
    /// The rare remainder. A register in neither list keeps its value.
    others: Vec<(u8, Source)>,
}

impl Rule {
    pub fn new(arch: Arch, kind: Kind, cfa: Cfa, return_address: Source) -> Self {
        Self {
            arch,
            kind,
            cfa,
            return_address,
            saved_slots: [SPARE; 2 * GROUP],
            saved_offsets: [0; 2 * GROUP],
            saved_count: 0,
            saved_mask: 0,
            others: Vec::new(),
        }
    }

    /// The rule at a function's first instruction, after it has pushed `pushed` more bytes.
    pub fn leaf(arch: Arch, pushed: i32) -> Self {
        let convention = arch.convention();
        let (offset, return_address) = match convention.link {
            Some(link) => (convention.cfa_bias, Source::Register(link)),
            None => (convention.word, Source::AtOffset(-i32::from(convention.word))),
        };
        let cfa = Cfa::Register { slot: convention.sp, offset: i32::from(offset) + pushed };
        Self::new(arch, Kind::Ordinary, cfa, return_address)
    }

    pub fn restore(&mut self, slot: u8, source: Source) {
        let index = usize::from(self.saved_count);
        if let Source::AtOffset(offset) = source
            && let Ok(offset) = i16::try_from(offset)
            && index < 2 * GROUP
            && slot != self.arch.convention().sp
        {
            (self.saved_slots[index], self.saved_offsets[index]) = (slot, offset);
            self.saved_count += 1;
            self.saved_mask |= 1 << slot;
        } else {
            self.others.push((slot, source));
        }
    }

    /// Moves `registers` to the caller's frame. After an error they are as they were.
    #[inline]
    pub fn apply(
        &self,
        registers: &mut Registers,
        convention: &Convention,
        stack: &impl Memory,
    ) -> Result<(), End> {
        let (
            &Cfa::Register { slot, offset },
            &Source::AtOffset(return_offset),
            Reached::Returned,
            Kind::Ordinary,
            [],
        ) = (&self.cfa, &self.return_address, registers.reached, self.kind, self.others.as_slice())
        else {
            return self.apply_in_full(registers, convention, stack);
        };
        let cfa = registers.get(slot, convention, stack)?.wrapping_add_signed(offset.into());
        let return_slot = cfa.wrapping_add_signed(return_offset.into());
        let ip = stack.read(return_slot, convention.word)?;
        let mut save = |range: std::ops::Range<usize>| {
            for index in range {
                let address = cfa.wrapping_add_signed(self.saved_offsets[index].into());
                registers.values[usize::from(self.saved_slots[index]) % SLOTS] = address;
            }
        };
        save(0..GROUP);
        if usize::from(self.saved_count) > GROUP {
            save(GROUP..2 * GROUP);
        }
        registers.known |= self.saved_mask;
        registers.in_memory |= self.saved_mask;
        registers.sp = cfa.wrapping_sub(convention.cfa_bias.into());
        (registers.ip, registers.return_slot) = (ip & convention.code_mask, return_slot);
        Ok(())
    }

    pub fn saved(&self) -> impl Iterator<Item = (u8, i16)> {
        self.saved_slots.into_iter().zip(self.saved_offsets).take(self.saved_count.into())
    }

    #[inline(never)]
    fn apply_in_full(
        &self,
        registers: &mut Registers,
        convention: &Convention,
        stack: &impl Memory,
    ) -> Result<(), End> {
        let cfa = self.frame_address(registers, convention, stack)?;
        let callee = Callee { registers, convention, stack, cfa };
        if registers.reached != Reached::Interrupted
            && convention.link.map(Source::Register).as_ref() == Some(&self.return_address)
        {
            // The call that this frame made has overwritten its link register.
            return Err(End::NoRegister);
        }
        let return_address = callee.locate(&self.return_address)?;
        let ip = callee.load(return_address)? & convention.code_mask;
        let mut sp = cfa.wrapping_sub(convention.cfa_bias.into());
        let mut contents = [Content::Unknown; SLOTS];
        for ((slot, source), content) in self.others.iter().zip(&mut contents) {
            if *slot == convention.sp {
                sp = callee.load(callee.locate(source)?)?;
            } else {
                *content = callee.content(*slot, source)?;
            }
        }
        for (slot, offset) in self.saved() {
            let callee = Callee { registers, convention, stack, cfa };
            let address = cfa.wrapping_add_signed(offset.into());
            if !callee.is_popped(address) {
                registers.set(slot, Content::SavedAt(address));
            }
        }
        for ((slot, _), content) in self.others.iter().zip(contents) {
            registers.set(*slot, content);
        }
        (registers.ip, registers.sp) = (ip, sp);
        registers.return_slot = if let Content::SavedAt(slot) = return_address { slot } else { 0 };
        registers.reached = if self.kind == Kind::Signal { Reached::Interrupted } else { Reached::Returned };
        Ok(())
    }

    fn frame_address(
        &self,
        registers: &Registers,
        convention: &Convention,
        stack: &impl Memory,
    ) -> Result<u64, End> {
        let (slot, offset) = match self.cfa {
            Cfa::Expression(ref code) => return expression::evaluate(code, None, registers, stack),
            // An arm64 frame record may lie anywhere in its frame, so it does not give the caller's stack
            // pointer. The caller's own record gives its frame address instead.
            Cfa::Register { slot, .. }
                if slot == convention.sp
                    && self.arch == Arch::Arm64
                    && registers.reached == Reached::FramePointer =>
            {
                let (_, record) =
                    self.saved().find(|&(slot, _)| slot == convention.fp).ok_or(End::NoRegister)?;
                (convention.fp, -i32::from(record))
            }
            Cfa::Register { slot, offset }
                if self.arch == Arch::S390x && slot == convention.fp && registers.known >> slot & 1 == 0 =>
            {
                return self.checked_frame_address(
                    registers.sp.wrapping_add_signed(offset.into()),
                    convention,
                    stack,
                );
            }
            Cfa::Register { slot, offset } => (slot, offset),
        };
        Ok(registers.get(slot, convention, stack)?.wrapping_add_signed(offset.into()))
    }

    /// s390x leaves park the frame pointer in a floating-point register, whose sampled value is stale. It
    /// equals the stack pointer unless `alloca` ran, and the saved stack pointer proves whether it does.
    fn checked_frame_address(
        &self,
        cfa: u64,
        convention: &Convention,
        stack: &impl Memory,
    ) -> Result<u64, End> {
        let Some((_, Source::AtOffset(offset))) = self.others.iter().find(|(slot, _)| *slot == convention.sp)
        else {
            return Err(End::NoRegister);
        };
        let saved_sp = stack.read(cfa.wrapping_add_signed((*offset).into()), convention.word)?;
        if saved_sp == cfa.wrapping_sub(convention.cfa_bias.into()) { Ok(cfa) } else { Err(End::NoRegister) }
    }
}

/// The frame that a rule is leaving.
struct Callee<'a, M> {
    registers: &'a Registers,
    convention: &'a Convention,
    stack: &'a M,
    cfa: u64,
}

impl<M: Memory> Callee<'_, M> {
    /// Compilers leave a register's rule in place after the epilogue has popped it.
    fn is_popped(&self, address: u64) -> bool {
        address < self.registers.sp
            && self.registers.reached == Reached::Interrupted
            && !self.convention.saves_in_red_zone
    }

    fn locate(&self, source: &Source) -> Result<Content, End> {
        let evaluate = |code| expression::evaluate(code, Some(self.cfa), self.registers, self.stack);
        Ok(match source {
            Source::Undefined => Content::Unknown,
            &Source::AtOffset(offset) => Content::SavedAt(self.cfa.wrapping_add_signed(offset.into())),
            &Source::IsOffset(offset) => Content::Value(self.cfa.wrapping_add_signed(offset.into())),
            &Source::Register(slot) => {
                Content::Value(self.registers.get(slot, self.convention, self.stack)?)
            }
            Source::AtExpression(code) => Content::SavedAt(evaluate(code)?),
            Source::IsExpression(code) => Content::Value(evaluate(code)?),
        })
    }

    /// A register that the walk may never need, so that not knowing it is no reason to stop.
    fn content(&self, slot: u8, source: &Source) -> Result<Content, End> {
        match self.locate(source) {
            Ok(Content::SavedAt(address)) if self.is_popped(address) => {
                self.content(slot, &Source::Register(slot))
            }
            Err(End::NoRegister | End::BadRule) => Ok(Content::Unknown),
            content => content,
        }
    }

    fn load(&self, content: Content) -> Result<u64, End> {
        match content {
            Content::Unknown => Err(End::NoRegister),
            Content::Value(value) => Ok(value),
            Content::SavedAt(address) => self.stack.read(address, self.convention.word),
        }
    }
}
