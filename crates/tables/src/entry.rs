//! What tables hold, in one form for every dialect. The fields' names are those of the stored format.

use serde::{Deserialize, Serialize};

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A named event.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Event {
    /// In lower case.
    #[serde(rename = "event")]
    pub name: String,
    /// Its encoding, as in `event=0xa8,umask=0x1`.
    pub terms: String,
    /// The family of PMUs that has it; empty for the core's.
    #[serde(skip_serializing_if = "is_default")]
    pub pmu: String,
    /// A pattern that the PMU's `identifier` file must match.
    #[serde(skip_serializing_if = "is_default")]
    pub compat: String,
    /// A factor and a unit, as in `64Bytes`.
    #[serde(skip_serializing_if = "is_default")]
    pub scale_unit: String,
    /// The heading that it is listed under.
    #[serde(skip_serializing_if = "is_default")]
    pub topic: String,
    /// What it counts.
    #[serde(skip_serializing_if = "is_default")]
    pub brief: String,
    /// The same at length.
    #[serde(skip_serializing_if = "is_default")]
    pub long: String,
    /// Whether its vendor has replaced it.
    #[serde(skip_serializing_if = "is_default")]
    pub deprecated: bool,
    /// The mean of its retirement latency in cycles, as its vendor measured it.
    #[serde(skip_serializing_if = "is_default")]
    pub latency: Option<f64>,
}

/// A metric as its table gives it, for any machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Definition {
    /// As its table spells it.
    #[serde(rename = "metric")]
    pub name: String,
    /// In perf's metric language.
    pub formula: String,
    /// A formula that is true when the value deserves attention.
    #[serde(skip_serializing_if = "is_default")]
    pub threshold: String,
    /// The groups that select it.
    #[serde(skip_serializing_if = "is_default")]
    pub groups: Vec<String>,
    /// The family of PMUs that it is for; empty for every kind of core.
    #[serde(skip_serializing_if = "is_default")]
    pub pmu: String,
    /// A pattern that the PMU's `identifier` file must match.
    #[serde(skip_serializing_if = "is_default")]
    pub compat: String,
    /// A factor and a unit, as in `100%`.
    #[serde(skip_serializing_if = "is_default")]
    pub scale_unit: String,
    /// When its events must not be grouped, in the words of perf's `MetricConstraint`.
    #[serde(skip_serializing_if = "is_default")]
    pub constraint: String,
    /// What it means.
    #[serde(skip_serializing_if = "is_default")]
    pub brief: String,
    /// The same at length.
    #[serde(skip_serializing_if = "is_default")]
    pub long: String,
}

/// Who gives an event its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say what each is")]
pub enum Origin {
    Hardware,
    Software,
    Cache,
    Tool,
    Sysfs,
    Table,
    Tracepoint,
    Breakpoint,
}

/// An event that a machine has.
#[derive(Clone, Debug)]
pub struct Listed {
    /// The event, with the name of its PMU or of their family.
    pub event: Event,
    /// Its other spelling.
    pub alias: Option<&'static str>,
    /// Who names it.
    pub origin: Origin,
}

/// The events and metrics of one kind of CPU.
#[derive(Clone, Debug, Default)]
pub(crate) struct Table {
    pub events: Vec<Event>,
    pub metrics: Vec<Definition>,
}

/// Splits `6.4e-5MB/s` after its number. Without one, the factor is 1.
pub fn scale_and_unit(text: &str) -> (f64, &str) {
    let (number, unit) = text.split_at(crate::expression::number_length(text));
    (number.parse().unwrap_or(1.0), unit.trim())
}
