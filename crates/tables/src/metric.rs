//! A metric that has been fitted to a machine: what to count, and what to make of the counts.

use std::collections::BTreeSet;

use crate::expression::Node;

/// How an event must be scheduled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Placement {
    /// Intel's `slots`, which must lead the events that are shares of it.
    Slots,
    ShareOfSlots,
    Core,
    Elsewhere,
}

/// What is left to learn once the machine is known.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Input {
    Event(String, Placement),
    /// Over how many CPUs or PMUs an event's count was summed.
    AggregatedCount(String),
    /// Something that this machine cannot give, and why.
    Missing(String),
}

/// A formula over counts, for one machine and, where it has several, one kind of core.
#[derive(Clone, Debug, Default)]
pub struct Metric {
    /// As its table spells it.
    pub name: String,
    /// What to print after the scaled value.
    pub unit: String,
    /// What to multiply the value by before printing it.
    pub scale: f64,
    /// The core PMU whose events it uses, if the machine has several.
    pub pmu: Option<String>,
    /// The groups that select it.
    pub groups: Vec<String>,
    /// Why this machine cannot compute it. It then has no events and no value.
    pub obstacle: Option<String>,
    pub(crate) nodes: Vec<Node<Input>>,
    pub(crate) value: usize,
    pub(crate) threshold: Option<usize>,
    /// The text of `slots`, where the core has it.
    pub(crate) slots: Option<String>,
    pub(crate) may_group: bool,
}

impl Metric {
    /// The inputs on which the value depends.
    pub(crate) fn needs(&self) -> Vec<&Input> {
        let (mut pending, mut needs) = (BTreeSet::from([self.value]), Vec::new());
        while let Some(place) = pending.pop_last() {
            match &self.nodes[place] {
                Node::Number(_) => {}
                Node::Leaf(input) => needs.push(input),
                Node::Apply(_, left, right) => pending.extend([left, right]),
                Node::Choose { condition, then, otherwise } => pending.extend([condition, then, otherwise]),
            }
        }
        needs.reverse();
        needs
    }

    fn placed(&self, is_wanted: impl Fn(Placement) -> bool) -> Vec<&str> {
        let needs = self.needs().into_iter().filter(|_| self.obstacle.is_none());
        let texts = needs.filter_map(|input| match input {
            Input::Event(text, placement) if is_wanted(*placement) => Some(text.as_str()),
            _ => None,
        });
        texts.collect()
    }

    /// The text of each event that [`Self::evaluate`] will ask for.
    pub fn inputs(&self) -> Vec<&str> {
        self.placed(|_| true)
    }

    /// What to count, each as `-e` takes it: an event, or a group of those that belong together.
    pub fn events(&self) -> Vec<String> {
        let of = |wanted| self.placed(|placement| placement == wanted);
        let (shares, mut core, mut events) = (of(Placement::ShareOfSlots), of(Placement::Core), Vec::new());
        match &self.slots {
            Some(slots) if !shares.is_empty() => events.push(format!("{{{slots},{}}}", shares.join(","))),
            _ => drop(core.splice(..0, of(Placement::Slots))),
        }
        if self.may_group && core.len() > 1 {
            events.push(format!("{{{}}}:W", std::mem::take(&mut core).join(",")));
        }
        events.extend(core.into_iter().chain(of(Placement::Elsewhere)).map(String::from));
        events
    }

    /// The value, before [`Self::scale`]; `None` if a count is missing or a divisor is 0.
    ///
    /// `count` is given the text of one event, and answers with its count times the event's own scale, summed
    /// over the PMUs that the text means. Clocks and times are in nanoseconds. For `aggr_nr(EVENT)` it answers
    /// with the number of counts that it summed.
    pub fn evaluate(&self, count: &dyn Fn(&str) -> Option<f64>) -> Option<f64> {
        self.compute(self.value, count).filter(|_| self.obstacle.is_none())
    }

    /// Whether the value deserves attention; `None` if there is no threshold, or it needs another count.
    pub fn exceeds_threshold(&self, count: &dyn Fn(&str) -> Option<f64>) -> Option<bool> {
        self.compute(self.threshold?, count).map(|value| value != 0.0)
    }

    fn compute(&self, place: usize, count: &dyn Fn(&str) -> Option<f64>) -> Option<f64> {
        let mut values: Vec<f64> = Vec::with_capacity(place + 1);
        for node in &self.nodes[..=place] {
            values.push(match *node {
                Node::Number(number) => number,
                Node::Leaf(Input::Event(ref text, _)) => count(text).unwrap_or(f64::NAN),
                Node::Leaf(Input::AggregatedCount(ref text)) => {
                    count(&format!("aggr_nr({text})")).unwrap_or(f64::NAN)
                }
                Node::Leaf(Input::Missing(_)) => f64::NAN,
                Node::Apply(operator, left, right) => operator.apply(values[left], values[right]),
                Node::Choose { condition, .. } if values[condition].is_nan() => f64::NAN,
                Node::Choose { condition, then, otherwise } => {
                    values[if values[condition] == 0.0 { otherwise } else { then }]
                }
            });
        }
        values.pop().filter(|value| value.is_finite())
    }
}
