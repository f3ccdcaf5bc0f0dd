//! Tells time on another kind of core from time lost to multiplexing.
//!
//! The kernel keeps a thread's event "enabled" while the thread is on a core that the event's PMU does not
//! serve. Scaling by that time invents counts.

use crate::{Counter, Place, Reading};

/// Copies are started and read one after another, so their times differ by up to one part in this many.
const SLACK: u64 = 100;

impl Reading {
    /// Makes `time`, which the thread spent on the counter's kind of core, the time that it was enabled.
    pub fn limit_to(&mut self, time: u64) {
        let is_multiplexed = time.saturating_sub(self.running) > time / SLACK;
        self.enabled = if is_multiplexed { time.min(self.enabled).max(self.running) } else { self.running };
    }
}

/// Corrects the kernel's times where the time on each of the machine's `kinds` of core was not measured.
///
/// Time in which no copy of an event ran was lost to multiplexing, and is shared out in proportion. An event
/// that lacks a copy on some kind gives no such evidence, and is left unscaled. Copies must be adjacent.
pub fn estimate_time_on_each_kind(counters: &mut [Counter], kinds: usize) {
    for copies in counters.chunk_by_mut(|one, next| one.origin == next.origin) {
        let is_bound = |copy: &Counter| copy.kind_of_core.is_some() && copy.refusal.is_none();
        let is_complete = copies.iter().filter(|copy| is_bound(copy)).count() >= kinds;
        let Some(first) = copies.iter().find(|copy| is_bound(copy)) else { continue };
        let threads = first.readings.keys().filter(|place| matches!(place, Place::Thread(_)));
        for place in threads.copied().collect::<Vec<_>>() {
            let bound = copies.iter_mut().filter(|copy| is_bound(copy));
            let mut readings: Vec<_> = bound.filter_map(|copy| copy.readings.get_mut(&place)).collect();
            let running: u128 = readings.iter().map(|reading| u128::from(reading.running)).sum();
            let enabled = readings.iter().map(|reading| reading.enabled).min().unwrap_or(0);
            for reading in readings.iter_mut().filter(|_| running > 0 || !is_complete) {
                let share = || (u128::from(reading.running) * u128::from(enabled) / running) as u64;
                reading.limit_to(if is_complete { share() } else { reading.running });
            }
        }
    }
}
