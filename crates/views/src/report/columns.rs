//! The sort keys as users name them, and the text of their values.

use std::borrow::Cow;

use ferf_abi::{CpuMode, Register, RegisterBlock};
use ferf_analysis::{CodeKey, Dimension, FieldKey, Function, SortKey, Value};

use super::ReportSpec;
use crate::{digits, source_line};

/// A sort key, with perf's name and heading for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Column {
    /// What `--sort` calls it.
    pub name: &'static str,
    heading: &'static str,
    /// What it tells rows apart by.
    pub key: SortKey,
}

/// The width of a slice of time, in nanoseconds, unless the user asks for another.
const TIME_QUANTUM: u64 = 100_000_000;

/// In perf's order, since a name may be shortened and the first match wins.
const COLUMNS: [(&str, &str, SortKey); 31] = [
    ("pid", "    Pid:Command", SortKey::Sample(Dimension::Thread)),
    ("tgid", "   Tgid:Command", SortKey::Sample(Dimension::Process)),
    ("comm", "Command", SortKey::Sample(Dimension::Comm)),
    ("dso", "Shared Object", SortKey::Code(CodeKey::Dso)),
    ("symbol", "Symbol", SortKey::Code(CodeKey::Symbol)),
    ("cpu", "CPU", SortKey::Sample(Dimension::Cpu)),
    ("srcline", "Source:Line", SortKey::Code(CodeKey::Line)),
    ("srcfile", "Source File", SortKey::Code(CodeKey::File)),
    ("local_weight", "Local Weight", SortKey::Sample(Dimension::Weight(0))),
    ("trace", "Trace output", SortKey::Sample(Dimension::Trace)),
    ("cgroup", "Cgroup", SortKey::Sample(Dimension::Cgroup)),
    ("time", "Time", SortKey::Sample(Dimension::Time(TIME_QUANTUM))),
    ("local_ins_lat", "Local INSTR Latency", SortKey::Sample(Dimension::Weight(1))),
    ("local_p_stage_cyc", "Local Pipeline Stage Cycle", SortKey::Sample(Dimension::Weight(2))),
    ("local_retire_lat", "Local Retire Latency", SortKey::Sample(Dimension::Weight(2))),
    ("tid", "    Pid:Command", SortKey::Sample(Dimension::Thread)),
    ("daddr", "Data Address", SortKey::Sample(Dimension::DataAddress)),
    ("dso_from", "Source Shared Object", SortKey::Code(CodeKey::Dso)),
    ("dso_to", "Target Shared Object", SortKey::Target(CodeKey::Dso)),
    ("symbol_from", "Source Symbol", SortKey::Code(CodeKey::Symbol)),
    ("symbol_to", "Target Symbol", SortKey::Target(CodeKey::Symbol)),
    ("mispredict", "Branch Mispredicted", SortKey::Sample(Dimension::Prediction)),
    ("in_tx", "Branch in transaction", SortKey::Sample(Dimension::InTransaction)),
    ("abort", "Transaction abort", SortKey::Sample(Dimension::Abort)),
    ("cycles", "Basic Block Cycles", SortKey::Sample(Dimension::Cycles)),
    ("srcline_from", "From Source:Line", SortKey::Code(CodeKey::Line)),
    ("srcline_to", "To Source:Line", SortKey::Target(CodeKey::Line)),
    ("addr_from", "Source Address", SortKey::Code(CodeKey::Offset)),
    ("addr_to", "Target Address", SortKey::Target(CodeKey::Offset)),
    ("symoff", "Symbol Offset", SortKey::Code(CodeKey::Offset)),
    ("core_type", "Core Type", SortKey::Sample(Dimension::CoreType)),
];

impl Column {
    /// The column whose name starts with `name`.
    pub fn named(name: &str) -> Option<Self> {
        let name = name.to_lowercase().replace("sym_", "symbol_");
        let found = COLUMNS.iter().find(|(known, ..)| !name.is_empty() && known.starts_with(&name));
        found.map(|&(name, heading, key)| Self { name, heading, key })
    }

    /// The column of a register's values. A report has few, so their names are simply never freed.
    pub fn of_register(block: RegisterBlock, register: Register) -> Self {
        let name = register.name().unwrap_or_default();
        let (prefix, owner) = match block {
            RegisterBlock::User => ("ureg", "User"),
            RegisterBlock::Interrupt if register.is_shadow_stack_pointer() => ("ireg", "User"),
            RegisterBlock::Interrupt => ("ireg", "Interrupted"),
        };
        Self {
            name: format!("{prefix}:{}", name.to_lowercase()).leak(),
            heading: format!("{owner} {name}").leak(),
            key: SortKey::Sample(Dimension::Register(block, register)),
        }
    }

    /// The column that holds a field, if any, of each event. It too is never freed.
    pub fn of_fields(name: &str, keys: Vec<Option<FieldKey>>) -> Self {
        Self {
            name: name.to_owned().leak(),
            heading: "",
            key: SortKey::Sample(Dimension::Field(keys.leak())),
        }
    }

    /// `None` unless it is a column of fields; and then the first field that it holds of these events.
    pub(super) fn field(&self, events: &[usize]) -> Option<Option<&'static ferf_kernel_types::Field>> {
        let SortKey::Sample(Dimension::Field(keys)) = self.key else { return None };
        Some(events.iter().find_map(|&event| Some(&keys[event].as_ref()?.field)))
    }

    /// Its heading over these events.
    pub(super) fn heading(&self, events: &[usize]) -> Cow<'static, str> {
        let field = self.field(events).flatten();
        field.map_or(self.heading.into(), |field| ferf_abi::printable(field.name().as_bytes()))
    }

    /// Every column's name.
    pub fn names() -> impl Iterator<Item = &'static str> {
        COLUMNS.iter().map(|(name, ..)| *name).chain(["ureg:NAME", "ireg:NAME"])
    }

    /// Whether perf leaves the column unpadded at the end of a line.
    pub(super) fn is_ragged(&self) -> bool {
        match self.key {
            SortKey::Code(key) | SortKey::Target(key) => key != CodeKey::Dso,
            SortKey::Sample(dimension) => {
                matches!(dimension, Dimension::Time(_) | Dimension::Trace | Dimension::Cgroup)
            }
        }
    }

    /// Whether the column means something only for branches.
    pub fn is_for_branches(&self) -> bool {
        let is_flag = |dimension| {
            matches!(
                dimension,
                Dimension::Prediction | Dimension::InTransaction | Dimension::Abort | Dimension::Cycles
            )
        };
        self.name.ends_with("_from")
            || matches!(self.key, SortKey::Target(_))
            || matches!(self.key, SortKey::Sample(dimension) if is_flag(dimension))
    }
}

/// Words values for one report.
#[derive(Clone, Copy)]
pub(super) struct Wording<'a> {
    pub spec: &'a ReportSpec,
    /// The hex digits in one of the recorded machine's addresses.
    pub address_digits: usize,
}

impl Wording<'_> {
    /// Appends a value without its padding. `is_caller` says that no sample was taken in the row's own code.
    pub fn value(&self, out: &mut Vec<u8>, key: SortKey, value: Value<'_>, is_caller: bool) {
        let dimension = if let SortKey::Sample(dimension) = key { Some(dimension) } else { None };
        let text: Cow<'_, str> = match (value, dimension) {
            (Value::Text(""), Some(Dimension::Trace)) => "N/A".into(),
            (Value::Text(path), None) if key == SortKey::Code(CodeKey::File) => {
                source_line::file(path, self.spec.full_source_path).into()
            }
            (Value::Text(text), _) => text.into(),
            (Value::Task(id, comm), _) => format!("{id:7}:{comm}").into(),
            (Value::Number(number), _) => self.number(dimension, number),
            (Value::Function(function), _) => return self.symbol(out, function, is_caller),
            (Value::Line(line, function), _) => {
                let (name, dso) = function.map_or((None, ""), |function| (function.name.ok(), function.dso));
                source_line::text(line, name, dso, self.spec.full_source_path).into()
            }
            (Value::Offset(function, offset), _) => {
                self.symbol(out, function, false);
                function.name.map_or("".into(), |_| format!("+{offset:#x}").into())
            }
            (Value::Unknown, Some(Dimension::Cycles)) => "-".into(),
            (Value::Unknown, Some(_)) => "N/A".into(),
            (Value::Unknown, None) => "[unknown]".into(),
        };
        out.extend_from_slice(text.as_bytes());
    }

    fn number(&self, dimension: Option<Dimension>, number: u64) -> Cow<'static, str> {
        match (dimension, number) {
            (Some(Dimension::Cpu), _) => format!("{number:03}").into(),
            (Some(Dimension::DataAddress), _) => format!("{number:#018x}").into(),
            (Some(Dimension::Register(..)), _) => format!("{number:#x}").into(),
            (Some(Dimension::Time(_)), _) => {
                let mut text = Vec::new();
                digits::time(&mut text, number, self.spec.nanoseconds);
                String::from_utf8_lossy(text.trim_ascii_start()).into_owned().into()
            }
            (Some(Dimension::Prediction), _) => if number == 1 { "Y" } else { "N" }.into(),
            (Some(Dimension::Abort | Dimension::InTransaction), 0) => ".".into(),
            (Some(Dimension::Abort), _) => "A".into(),
            (Some(Dimension::InTransaction), _) => "T".into(),
            _ => number.to_string().into(),
        }
    }

    /// As in perf, an unnamed caller shows its address in memory, and an unnamed sample its offset in the binary.
    fn symbol(&self, out: &mut Vec<u8>, function: Function<'_>, is_caller: bool) {
        out.extend_from_slice(level(function).as_bytes());
        match (function.name, function.address.filter(|_| is_caller).unwrap_or(function.offset)) {
            (Ok(name), _) => out.extend_from_slice(name.as_bytes()),
            (Err(_), address) => {
                out.extend_from_slice(if address == 0 { b"" } else { b"0x" });
                let skipped = (address.leading_zeros() as usize / 4).min(16 - self.address_digits);
                out.extend_from_slice(&ferf_abi::hex_digits(address)[skipped..]);
            }
        }
        out.extend_from_slice(inlined_mark(function).as_bytes());
    }

    /// The room that perf gives a value, which is not always what the value takes.
    pub fn width(&self, key: SortKey, value: Value<'_>, scratch: &mut Vec<u8>) -> usize {
        match (key, value) {
            (_, Value::Function(function)) => function.name.map_or(self.address_digits + 2, str::len) + 4,
            (SortKey::Sample(Dimension::Time(_)), _) => {
                if self.spec.nanoseconds {
                    16
                } else {
                    12
                }
            }
            _ => {
                scratch.clear();
                self.value(scratch, key, value, false);
                scratch.len()
            }
        }
    }
}

fn level(function: Function<'_>) -> &'static str {
    match function.mode {
        CpuMode::User => "[.] ",
        CpuMode::Kernel => "[k] ",
        CpuMode::GuestKernel => "[g] ",
        CpuMode::GuestUser => "[u] ",
        CpuMode::Hypervisor | CpuMode::Unknown => "[H] ",
    }
}

pub(super) fn inlined_mark(function: Function<'_>) -> &'static str {
    if function.is_inlined { " (inlined)" } else { "" }
}
