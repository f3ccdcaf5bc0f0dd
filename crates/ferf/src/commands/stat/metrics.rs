//! Computes metrics from rows, and puts each beside the count of its first event.

use std::collections::BTreeMap;
use std::time::Duration;

use ferf_abi::{AttrFlags, EventType};
use ferf_counts::{Count, Row};
use ferf_events::Plan;
use ferf_tables::{Metric, names};
use ferf_views::stat::Comment;

const DURATION: &str = "duration_time";

/// A metric, and the origin of the event that supplies each of its inputs.
pub struct Bound {
    pub metric: Metric,
    pub origins: Vec<(String, usize)>,
}

impl Bound {
    /// Finds a metric's generic events among those that are counted anyway. They must see the same code.
    pub fn among(metric: Metric, plan: &Plan) -> Option<Self> {
        let (mut origins, mut levels) = (Vec::new(), None);
        for input in metric.inputs().into_iter().filter(|input| *input != DURATION) {
            let (kind, config) = names::generic(input.split('/').nth(1).unwrap_or(input))?;
            let event = plan
                .events()
                .find(|event| (event.attr.kind, event.attr.config as u32) == (kind, config as u32))?;
            let own = event.attr.flags & (AttrFlags::EXCLUDE_USER | AttrFlags::EXCLUDE_KERNEL);
            if kind != EventType::SOFTWARE && *levels.get_or_insert(own) != own {
                return None;
            }
            origins.push((input.to_owned(), event.origin));
        }
        Some(Self { metric, origins })
    }

    /// The origin of the event beside which it stands.
    pub fn home(&self) -> Option<usize> {
        let first = self.origins.iter().find(|(input, _)| input != DURATION);
        first.or(self.origins.first()).map(|(_, origin)| *origin)
    }

    /// The value beside `row`. `peers` are the rows of its slot and control group, by origin.
    pub fn comment(&self, row: &Row, peers: &BTreeMap<usize, Vec<&Row>>, elapsed: Duration) -> Comment {
        let rows_of = |input: &str| {
            let (_, origin) = self.origins.iter().find(|(known, _)| known == input)?;
            let of_kind = |kind: &Option<String>| {
                let rows: Vec<_> =
                    peers.get(origin)?.iter().filter(|peer| peer.kind_of_core == *kind).collect();
                (!rows.is_empty()).then_some(rows)
            };
            // A metric that names the kinds of core itself takes each as it is.
            let only = || peers.get(origin).filter(|rows| rows.len() == 1).map(|rows| vec![&rows[0]]);
            of_kind(&row.kind_of_core).or_else(|| of_kind(&None)).or_else(only)
        };
        let count = |input: &str| match input.strip_prefix("aggr_nr(").and_then(|rest| rest.strip_suffix(')'))
        {
            Some(event) => Some(rows_of(event)?.iter().map(|peer| peer.readings as f64).sum()),
            None if input == DURATION => Some(elapsed.as_nanos() as f64),
            None => rows_of(input)?.into_iter().map(|peer| value_for(row, peer)).sum(),
        };
        Comment {
            name: self.metric.name.clone(),
            unit: self.metric.unit.clone(),
            value: self.metric.evaluate(&count).map(|value| value * self.metric.scale),
            is_bad: self.metric.exceeds_threshold(&count),
        }
    }
}

/// Formulas take clocks in nanoseconds, and a rate on one kind of core is over the time spent there.
fn value_for(row: &Row, peer: &Row) -> Option<f64> {
    match peer.count {
        Count::Value(_) if peer.unit == "msec" && row.kind_of_core.is_some() => Some(row.raw.enabled as f64),
        Count::Value(value) if peer.unit == "msec" => Some(value / peer.scale),
        count => count.value(),
    }
}
