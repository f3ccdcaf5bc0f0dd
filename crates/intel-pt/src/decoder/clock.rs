//! Estimates the time-stamp counter from TSC, TMA, MTC, CYC and CBR.

use super::Config;
use super::seam::State;
use crate::packet::Packet;

/// An estimate may run this far ahead of a TSC without time being turned back.
const TOLERATED_SLIP: u64 = 0x10000;

#[derive(Default)]
pub struct Clock {
    /// The last TSC packet's time, until a TMA ties the crystal clock to it.
    last_tsc: Option<u64>,
    crystal: Option<Crystal>,
    /// The last time that did not come from cycles, and the cycles since.
    anchor: (u64, u64),
    /// The next PSB's time, which estimates must not pass: the next piece starts from it.
    pub ceiling: Option<u64>,
}

struct Crystal {
    /// The TSC at which the crystal clock had the TMA's value.
    origin: u64,
    /// The ticks from the start of the TMA's period to the TMA, and to the last MTC.
    ticks: (u64, u64),
    last_mtc: u8,
    /// The bits of `last_mtc` that are known. A TMA has too few for long periods.
    known: u8,
}

/// The 64-bit time nearest to the reference that has these low 56 bits.
pub fn whole_tsc(low: u64, reference: u64) -> u64 {
    let distance = (low.wrapping_sub(reference) << 8) as i64 >> 8;
    reference.checked_add_signed(distance).unwrap_or(low)
}

impl Clock {
    #[inline]
    pub fn apply(&mut self, packet: Packet, config: &Config, state: &mut State) {
        let period = config.mtc_period.min(15);
        match packet {
            Packet::Tsc(low) => {
                let tsc = whole_tsc(low, config.reference_tsc);
                (self.last_tsc, self.crystal, self.anchor) = (Some(tsc), None, (tsc, 0));
                state.tsc = state.tsc.filter(|now| now.wrapping_sub(tsc) < TOLERATED_SLIP).or(Some(tsc));
            }
            Packet::Tma { ctc, fast_counter } => {
                self.crystal = self.last_tsc.take().map(|tsc| Crystal {
                    origin: tsc.saturating_sub(fast_counter.into()),
                    ticks: (u64::from(ctc) & ((1 << period) - 1), 0),
                    last_mtc: (ctc >> period) as u8,
                    known: (u16::MAX >> period) as u8,
                });
            }
            Packet::Mtc(mtc) => {
                let Some(crystal) = &mut self.crystal else { return };
                let periods =
                    u64::from(mtc.wrapping_sub(crystal.last_mtc).wrapping_sub(1) & crystal.known) + 1;
                (crystal.last_mtc, crystal.known) = (mtc, u8::MAX);
                crystal.ticks.1 = crystal.ticks.1.saturating_add(periods << period);
                let (numerator, denominator) = config.tsc_per_ctc;
                if let Some(elapsed) = scale(crystal.ticks.1 - crystal.ticks.0, numerator, denominator) {
                    self.anchor = (crystal.origin.saturating_add(elapsed), 0);
                    self.estimate(self.anchor.0, state);
                }
            }
            Packet::Cyc(cycles) => {
                state.cycles = state.cycles.saturating_add(cycles);
                self.anchor.1 = self.anchor.1.saturating_add(cycles);
                if let Some(elapsed) =
                    scale(self.anchor.1, config.nominal_ratio.into(), state.core_ratio.into())
                {
                    self.estimate(self.anchor.0.saturating_add(elapsed), state);
                }
            }
            Packet::Cbr(ratio) if ratio != state.core_ratio => {
                (state.core_ratio, self.anchor) = (ratio, (state.tsc.unwrap_or(0), 0));
            }
            _ => {}
        }
    }

    #[inline]
    fn estimate(&self, time: u64, state: &mut State) {
        let Some(now) = &mut state.tsc else { return };
        // A ceiling in the past belongs to another clock or another snapshot.
        let ceiling = self.ceiling.filter(|ceiling| ceiling >= now).unwrap_or(u64::MAX);
        *now = time.clamp(*now, ceiling);
    }
}

/// None if the ratio is unknown.
#[inline]
fn scale(count: u64, numerator: u32, denominator: u32) -> Option<u64> {
    (numerator != 0 && denominator != 0)
        .then(|| count.saturating_mul(numerator.into()) / u64::from(denominator))
}
