//! From a counter's readings over the loops to what it counts.

use serde::Serialize;

use crate::loops::{CHAIN_LENGTH, LOOPS};
use crate::quantity::{COUNTABLE, CYCLES, Quantity};

/// How far a count per iteration may be from the true one. Any two quantities differ by 1 or more somewhere.
const COUNT_TOLERANCE: f64 = 0.05;
/// How far the rate of cycles may vary between loops, since the clock's frequency does.
const RATE_TOLERANCE: f64 = 0.15;
/// An addition takes one cycle on every real core, and 2.5 with its share of the loop in QEMU. Issue slots come faster, and
/// bus clocks slower.
const CYCLES_PER_ADDITION: std::ops::RangeInclusive<f64> = 0.9..=2.6;

/// What one iteration of a loop adds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Observation {
    pub count: f64,
    pub nanoseconds: f64,
}

/// What a counter counts, and why that is believed.
#[derive(Debug, Serialize)]
pub struct Guess {
    /// The one quantity that fits every loop.
    pub quantity: &'static Quantity,
    /// The largest miss in any loop: in counts per iteration, or for cycles as a share of the mean rate.
    pub error: f64,
    /// Counts per nanosecond, for cycles.
    pub gigahertz: Option<f64>,
    /// One entry for each loop.
    pub evidence: Vec<Evidence>,
}

/// The counts of one iteration of a loop.
#[derive(Debug, Serialize)]
pub struct Evidence {
    /// What the loop is made of.
    pub name: &'static str,
    /// What the guess predicts.
    pub expected: f64,
    /// What the counter gave.
    pub counted: f64,
}

impl Guess {
    /// How well it fits, in words.
    pub fn fit(&self) -> String {
        let (loops, error) = (self.evidence.len(), self.error);
        match self.gigahertz {
            Some(rate) => format!("{rate:.2} GHz within {:.1}% in {loops} loops", 100.0 * error),
            None if error == 0.0 => format!("exact in {loops} loops"),
            None => format!("within {error:.4} per iteration in {loops} loops"),
        }
    }

    /// Orders guesses of one quantity, the best lowest. A fixed clock keeps time better than a core's, so for
    /// cycles it is how far an addition is from taking one.
    pub fn doubt(&self) -> f64 {
        self.gigahertz.map_or(self.error, |_| (self.evidence[0].counted / CHAIN_LENGTH - 1.0).abs())
    }
}

fn evidence(observations: &[Observation], expected: impl Fn(usize) -> f64) -> Vec<Evidence> {
    let entry = |(index, seen): (usize, &Observation)| Evidence {
        name: LOOPS[index].name,
        expected: expected(index),
        counted: seen.count,
    };
    observations.iter().enumerate().map(entry).collect()
}

/// The quantity whose known counts the observations match, one for each loop.
pub(crate) fn match_counts(observations: &[Observation]) -> Option<Guess> {
    COUNTABLE.iter().find_map(|quantity| {
        let evidence = evidence(observations, |index| quantity.in_loop(&LOOPS[index]) as f64);
        let error = evidence.iter().map(|it| (it.counted - it.expected).abs()).fold(0.0, f64::max);
        (error <= COUNT_TOLERANCE).then_some(Guess { quantity, error, gigahertz: None, evidence })
    })
}

/// Whether longer runs, whose times mean more, could show cycles.
pub(crate) fn may_be_cycles(observations: &[Observation]) -> bool {
    CYCLES_PER_ADDITION.contains(&(observations[0].count / CHAIN_LENGTH))
        && observations.iter().all(|seen| seen.count >= 1.0)
}

/// Cycles come at the same rate whatever the loop does.
pub(crate) fn match_time(observations: &[Observation]) -> Option<Guess> {
    if !may_be_cycles(observations) || observations.iter().any(|seen| seen.nanoseconds <= 0.0) {
        return None;
    }
    let rates = || observations.iter().map(|seen| seen.count / seen.nanoseconds);
    let rate = rates().sum::<f64>() / observations.len() as f64;
    let error = rates().map(|own| (own / rate - 1.0).abs()).fold(0.0, f64::max);
    let evidence = evidence(observations, |index| rate * observations[index].nanoseconds);
    (error <= RATE_TOLERANCE).then_some(Guess { quantity: &CYCLES, error, gigahertz: Some(rate), evidence })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Cycles per iteration, as a wide core might take.
    const COSTS: [f64; 12] = [8.0, 18.0, 4.0, 3.0, 6.0, 7.0, 12.0, 9.0, 35.0, 2.5, 4.0, 14.0];

    fn observe(count: impl Fn(usize) -> f64) -> Vec<Observation> {
        let wobble = |index| if index % 2 == 0 { 1.03 } else { 0.97 };
        let one =
            |index| Observation { count: count(index), nanoseconds: COSTS[index] / 3.0 * wobble(index) };
        (0..LOOPS.len()).map(one).collect()
    }

    fn name(count: impl Fn(usize) -> f64) -> Option<&'static str> {
        let observations = observe(count);
        match_counts(&observations).or_else(|| match_time(&observations)).map(|guess| guess.quantity.name)
    }

    fn known(quantity: &Quantity, index: usize) -> f64 {
        quantity.in_loop(&LOOPS[index]) as f64
    }

    #[test]
    fn every_quantity_is_told_from_the_others_through_noise() {
        for quantity in &COUNTABLE {
            assert_eq!(name(|index| known(quantity, index) + 0.003 * index as f64), Some(quantity.name));
        }
        assert_eq!(name(|index| COSTS[index]), Some("cycles"));
    }

    #[test]
    fn lookalikes_get_no_name() {
        let [instructions, branches, ..] = &COUNTABLE;
        assert_eq!(name(|_| 0.0), None);
        assert_eq!(name(|index| known(instructions, index) - 1.0), None, "fused operations");
        assert_eq!(name(|index| 2.0 * known(instructions, index)), None);
        assert_eq!(name(|index| known(branches, index) + f64::from(index == 8)), None, "speculation");
        assert_eq!(name(|index| 4.0 * COSTS[index]), None, "issue slots");
        assert_eq!(name(|index| COSTS[index] / 30.0), None, "a bus clock");
        assert_eq!(name(|index| COSTS[index].min(8.0)), None, "cycles that are not stalled");
    }
}
