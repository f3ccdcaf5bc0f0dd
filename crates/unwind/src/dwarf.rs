//! Reduces rows of DWARF call frame information to rules.

use gimli::{
    BaseAddresses, CfaRule, DebugFrame, EhFrame, EndianSlice, FrameDescriptionEntry, RegisterRule,
    RunTimeEndian, UnwindExpression, UnwindTable,
};

use crate::rule::{Cfa, Kind, Plan, Rule, Source};
use crate::{Arch, End};

pub(crate) type Bytes<'a> = EndianSlice<'a, RunTimeEndian>;
pub(crate) type Fde<'a> = FrameDescriptionEntry<Bytes<'a>>;
pub(crate) type Context = gimli::UnwindContext<usize>;
type Row = gimli::UnwindTableRow<usize>;

pub(crate) fn byte_order(big_endian: bool) -> RunTimeEndian {
    if big_endian { RunTimeEndian::Big } else { RunTimeEndian::Little }
}

pub(crate) enum Table<'a> {
    Eh(EhFrame<Bytes<'a>>),
    Debug(DebugFrame<Bytes<'a>>),
}

/// A function's entry, with the section that it came from.
pub(crate) struct Description<'a> {
    pub fde: Fde<'a>,
    pub table: Table<'a>,
    pub bases: BaseAddresses,
}

impl<'a> Description<'a> {
    /// Evaluates the entry as far as `address`.
    pub fn plan_at(&self, arch: Arch, address: u64, context: &mut Context) -> Plan {
        let mut rows = self.rows(context);
        while let Some(Ok(Some(row))) = rows.as_mut().map(UnwindTable::next_row) {
            if row.contains(address) {
                return self.plan(arch, row);
            }
        }
        Plan::Stop(End::BadRule)
    }

    /// The register and offset of the frame address, unless it takes an expression.
    pub fn frame_address(&self, address: u64) -> Option<(u16, i64)> {
        let mut context = Context::new();
        let mut rows = self.rows(&mut context)?;
        loop {
            let row = rows.next_row().ok()??;
            if row.contains(address) {
                let CfaRule::RegisterAndOffset { register, offset } = *row.cfa() else { return None };
                return Some((register.0, offset));
            }
        }
    }

    /// Evaluates the whole entry, giving each plan with the address at which it ends.
    pub fn each_plan(&self, arch: Arch, context: &mut Context, mut visit: impl FnMut(u64, Plan)) {
        let mut rows = self.rows(context);
        while let Some(Ok(Some(row))) = rows.as_mut().map(UnwindTable::next_row) {
            visit(row.end_address(), self.plan(arch, row));
        }
    }

    fn rows<'b>(&'b self, context: &'b mut Context) -> Option<UnwindTable<'b, 'b, Bytes<'a>>> {
        match &self.table {
            Table::Eh(section) => self.fde.rows(section, &self.bases, context).ok(),
            Table::Debug(section) => self.fde.rows(section, &self.bases, context).ok(),
        }
    }

    fn plan(&self, arch: Arch, row: &Row) -> Plan {
        if row.register(self.fde.cie().return_address_register()) == Some(RegisterRule::Undefined) {
            return Plan::Stop(End::Root);
        }
        self.rule(arch, row).map_or(Plan::Stop(End::BadRule), Plan::Step)
    }

    fn rule(&self, arch: Arch, row: &Row) -> Option<Rule> {
        let cfa = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                Cfa::Register { slot: arch.slot(register)?, offset: offset.try_into().ok()? }
            }
            CfaRule::Expression(code) => Cfa::Expression(self.code(code)?),
        };
        let column = self.fde.cie().return_address_register();
        let return_address = match row.register(column) {
            None | Some(RegisterRule::SameValue) => Source::Register(arch.slot(column)?),
            Some(rule) => self.source(arch, &rule),
        };
        let kind = if self.fde.is_signal_trampoline() { Kind::Signal } else { Kind::Ordinary };
        let mut rule = Rule::new(arch, kind, cfa, return_address);
        for (register, how) in row.registers() {
            if let Some(slot) = arch.slot(*register)
                && *register != column
                && *how != RegisterRule::SameValue
            {
                match self.source(arch, how) {
                    // The frame address gives it too. s390x parks it in a floating-point register.
                    Source::Undefined if slot == arch.convention().sp => {}
                    source => rule.restore(slot, source),
                }
            }
        }
        if let Some(link) = arch.slot(column).filter(|_| kind == Kind::Signal) {
            // The column holds the interrupted instruction's address, and the register's own value is lost.
            rule.restore(link, Source::Undefined);
        }
        Some(rule)
    }

    fn source(&self, arch: Arch, rule: &RegisterRule<usize>) -> Source {
        let source = match *rule {
            RegisterRule::Offset(offset) => offset.try_into().ok().map(Source::AtOffset),
            RegisterRule::ValOffset(offset) => offset.try_into().ok().map(Source::IsOffset),
            RegisterRule::Register(register) => arch.slot(register).map(Source::Register),
            RegisterRule::Expression(code) => self.code(code).map(Source::AtExpression),
            RegisterRule::ValExpression(code) => self.code(code).map(Source::IsExpression),
            _ => None,
        };
        source.unwrap_or(Source::Undefined)
    }

    fn code(&self, expression: UnwindExpression<usize>) -> Option<Box<[u8]>> {
        /// Several times the longest that compilers and C libraries write. Every row holds a copy.
        const MAX_SIZE: usize = 256;
        let code = match &self.table {
            Table::Eh(section) => expression.get(section),
            Table::Debug(section) => expression.get(section),
        };
        Some(code.ok().filter(|code| code.0.len() <= MAX_SIZE)?.0.slice().into())
    }
}
