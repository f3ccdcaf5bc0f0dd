//! What a table's rows can be told apart by. A new key is a variant here and a column in the views.

use std::sync::Arc;

use crate::dimension::{NO_REGISTER, UNNAMED_THREAD};
use crate::frame::UNKNOWN_DSO;
use crate::intern::{Interner, ranks};
use crate::names::{FunctionKey, Location};
use crate::timeline::unnamed_comm;
use crate::{Dimension, Function, Line, Names, Profile};

/// A property of a place in the code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CodeKey {
    /// Its binary.
    Dso,
    /// Its function.
    Symbol,
    /// Its function; or its binary, if the function has no name.
    NamedSymbol,
    /// Its function, and the offset in that.
    Offset,
    /// Its source line.
    Line,
    /// Its source file.
    File,
}

/// One column that tells rows apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SortKey {
    /// A property of the sample.
    Sample(Dimension),
    /// A property of the sampled code, of a caller's, or of where a branch came from.
    Code(CodeKey),
    /// A property of where a branch went.
    Target(CodeKey),
}

impl SortKey {
    /// Whether frames must be named with their offsets.
    pub fn needs_offsets(self) -> bool {
        matches!(self, Self::Code(CodeKey::Offset) | Self::Target(CodeKey::Offset))
    }

    /// Whether frames must be named with their lines.
    pub fn needs_lines(self) -> bool {
        matches!(self, Self::Code(key) | Self::Target(key) if matches!(key, CodeKey::Line | CodeKey::File))
    }
}

/// A row's value in one column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Value<'a> {
    /// A printable name.
    Text(&'a str),
    /// A number, whose meaning is that of the [`Dimension`].
    Number(u64),
    /// A thread or process: its id and its last name.
    Task(i32, &'a str),
    /// A function.
    Function(Function<'a>),
    /// A function, and an offset in it.
    Offset(Function<'a>, u32),
    /// A source line. One that is unknown comes with its function, and a known one stands alone.
    Line(&'a Line, Option<Function<'a>>),
    /// The recording or the binary does not say.
    Unknown,
}

/// The value of a [`SortKey::Sample`] key. Rows of equal weight are in this order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum SampleValue {
    Text(Arc<str>),
    Number(u64),
    Task(i32, Arc<str>),
    Unknown,
}

impl SampleValue {
    pub fn new(dimension: Dimension, value: u64, profile: &Profile) -> Self {
        let labels = &profile.labels;
        match dimension {
            Dimension::Comm => Self::Text(comm_text(profile, value)),
            Dimension::Thread | Dimension::Process => {
                let comm = labels
                    .threads
                    .get(&(value as i32))
                    .map_or(UNNAMED_THREAD | u64::from(value as u32), |&comm| comm.into());
                Self::Task(value as i32, comm_text(profile, comm))
            }
            Dimension::Cgroup => labels.cgroups.get(&value).cloned().map_or(Self::Unknown, Self::Text),
            Dimension::Trace | Dimension::Field(_) => Self::Text(profile.traces[value as usize].clone()),
            Dimension::CoreType => {
                let kind = profile.description.events[value as usize].kind_of_core();
                kind.map_or(Self::Unknown, |kind| Self::Text(ferf_abi::printable(kind.as_bytes()).into()))
            }
            Dimension::Register(..) if value == NO_REGISTER => Self::Unknown,
            Dimension::Cpu if (value as i64) < 0 => Self::Unknown,
            Dimension::Cycles | Dimension::Prediction if value == 0 => Self::Unknown,
            _ => Self::Number(value),
        }
    }

    pub fn borrowed(&self) -> Value<'_> {
        match self {
            Self::Text(text) => Value::Text(text),
            Self::Number(number) => Value::Number(*number),
            Self::Task(id, comm) => Value::Task(*id, comm),
            Self::Unknown => Value::Unknown,
        }
    }
}

impl CodeKey {
    #[inline]
    pub(super) fn value(self, location: u32, names: &Names) -> Value<'_> {
        let location = names.location(location);
        let (function, line) =
            (names.function(location.function), location.line.map(|line| &names.lines[line as usize]));
        match (self, line) {
            (Self::Dso, _) if function.dso != UNKNOWN_DSO => Value::Text(function.dso),
            (Self::NamedSymbol, _) if function.name.is_err() => Value::Text(function.dso),
            (Self::Symbol | Self::NamedSymbol, _) => Value::Function(function),
            (Self::Offset, _) => Value::Offset(function, location.offset),
            (Self::Line, Some(line @ Line::Known(..))) => Value::Line(line, None),
            (Self::Line, Some(line)) => Value::Line(line, Some(function)),
            (Self::File, Some(Line::Known(file, _))) => Value::Text(file),
            _ => Value::Unknown,
        }
    }
}

/// Gives each value of a [`CodeKey`] a number, so that rows are told apart and ordered without reading names.
/// Numbers go by name, with what has none last.
pub(super) struct Ranks {
    dsos: Vec<u32>,
    names: Vec<u32>,
    lines: Vec<u32>,
    files: Vec<u32>,
}

const NAMELESS: u64 = u32::MAX as u64;

impl Ranks {
    pub fn new(names: &Names) -> Self {
        let mut files = Interner::default();
        let file = |line: &Line| {
            if let Line::Known(file, _) = line { (false, Some(file.clone())) } else { (true, None) }
        };
        let file_of_line: Vec<u32> = names.lines.iter().map(|line| files.intern(file(line))).collect();
        let file_ranks = ranks(&files);
        Self {
            dsos: ranks(&names.dsos.iter().map(|dso| (&**dso == UNKNOWN_DSO, dso)).collect::<Vec<_>>()),
            names: names.name_ranks(),
            lines: ranks(&names.lines),
            files: file_of_line.into_iter().map(|file| file_ranks[file as usize]).collect(),
        }
    }

    #[inline]
    pub fn of(&self, key: CodeKey, location: u32, names: &Names) -> Rank {
        let Location { function, line, offset } = names.location(location);
        let FunctionKey { dso, name, .. } = *names.function_key(function);
        let dso = u64::from(self.dsos[dso as usize]);
        let by_name =
            name.map_or(NAMELESS, |name| self.names[name as usize].into()) << 32 | u64::from(function);
        match (key, line.map(|line| (line as usize, &names.lines[line as usize]))) {
            (CodeKey::Dso, _) => (dso, 0),
            (CodeKey::NamedSymbol, _) if name.is_err() => (NAMELESS << 32 | dso, 0),
            (CodeKey::Symbol | CodeKey::NamedSymbol, _) => (by_name, 0),
            (CodeKey::Offset, _) => (by_name, offset),
            (CodeKey::Line, Some((line, Line::Known(..)))) => (0, self.lines[line]),
            (CodeKey::Line, Some((line, _))) => (by_name + 1, self.lines[line]),
            (CodeKey::File, Some((line, _))) => (self.files[line].into(), 0),
            (CodeKey::Line | CodeKey::File, None) => (0, 0),
        }
    }
}

/// Equal for equal values of one key.
pub(super) type Rank = (u64, u32);

pub(crate) fn comm_text(profile: &Profile, value: u64) -> Arc<str> {
    let named = profile.labels.comms.get(value as usize).filter(|_| value & UNNAMED_THREAD == 0);
    named.cloned().unwrap_or_else(|| unnamed_comm(value as i32).into())
}
