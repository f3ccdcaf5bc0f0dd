//! What a table's rows can be told apart by. A new key is a variant here and a column in the views.

use std::cmp::Ordering;
use std::sync::Arc;

use crate::dimension::UNNAMED_THREAD;
use crate::names::Location;
use crate::timeline::unnamed_comm;
use crate::{Dimension, Line, Names, Profile};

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
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    /// A printable name.
    Text(Arc<str>),
    /// A number, whose meaning is that of the [`Dimension`].
    Number(u64),
    /// A thread or process: its id and its last name.
    Task(i32, Arc<str>),
    /// A function, by its number in the [`Names`].
    Function(u32),
    /// A function, and an offset in it.
    Offset(u32, u64),
    /// A source line. One that is unknown comes with its function, and a known one stands alone.
    Line(Line, Option<u32>),
    /// The recording or the binary does not say.
    Unknown,
}

impl Value {
    pub(super) fn of_sample(dimension: Dimension, value: u64, profile: &Profile) -> Self {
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
            Dimension::Trace => Self::Text(profile.traces[value as usize].clone()),
            Dimension::Cpu if (value as i64) < 0 => Self::Unknown,
            Dimension::Cycles | Dimension::Prediction if value == 0 => Self::Unknown,
            _ => Self::Number(value),
        }
    }

    pub(super) fn of_code(key: CodeKey, location: &Location, names: &Names) -> Self {
        let dso = &names.function(location.function).dso;
        match (key, &location.line) {
            (CodeKey::Dso, _) if &**dso != "[unknown]" => Self::Text(dso.clone()),
            (CodeKey::NamedSymbol, _) if names.function(location.function).name.is_err() => {
                Self::Text(dso.clone())
            }
            (CodeKey::Symbol | CodeKey::NamedSymbol, _) => Self::Function(location.function),
            (CodeKey::Offset, _) => Self::Offset(location.function, location.offset),
            (CodeKey::Line, Some(line @ Line::Known(..))) => Self::Line(line.clone(), None),
            (CodeKey::Line, Some(line)) => Self::Line(line.clone(), Some(location.function)),
            (CodeKey::File, Some(Line::Known(file, _))) => Self::Text(file.clone()),
            _ => Self::Unknown,
        }
    }

    /// The order of rows with equal weights: by name, and what has none last.
    pub(super) fn compare(&self, other: &Self, names: &Names) -> Ordering {
        let function = |id: u32| {
            let function = names.function(id);
            (function.name.is_err(), function.name.as_deref().ok(), function.offset, id)
        };
        let line = |line: &'_ Line| match line {
            Line::Known(file, line) => (false, Some(file.clone()), u64::from(*line)),
            Line::Unknown(offset) => (true, None, *offset),
        };
        match (self, other) {
            (Self::Text(a), Self::Text(b)) => a.cmp(b),
            (Self::Number(a), Self::Number(b)) => a.cmp(b),
            (Self::Task(a, _), Self::Task(b, _)) => a.cmp(b),
            (Self::Function(a), Self::Function(b)) => function(*a).cmp(&function(*b)),
            (Self::Offset(a, in_a), Self::Offset(b, in_b)) => (function(*a), in_a).cmp(&(function(*b), in_b)),
            (Self::Line(a, in_a), Self::Line(b, in_b)) => {
                (in_a.map(function), line(a)).cmp(&(in_b.map(function), line(b)))
            }
            _ => (*self == Self::Unknown).cmp(&(*other == Self::Unknown)),
        }
    }
}

pub(crate) fn comm_text(profile: &Profile, value: u64) -> Arc<str> {
    let named = profile.labels.comms.get(value as usize).filter(|_| value & UNNAMED_THREAD == 0);
    named.cloned().unwrap_or_else(|| unnamed_comm(value as i32).into())
}
