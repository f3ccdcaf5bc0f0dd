//! Pauses the sampling of switches while threads switch so often that stack copies would flood the rings.

/// Switches are counted over this many nanoseconds.
const WINDOW: u64 = 200_000_000;
/// The most in one window, in any ring: 10,000 a second.
const MOST_SWITCHES: u64 = 2000;
/// A ring that overflows with this many in it has done so because of them.
const OVERFLOW_SWITCHES: u64 = 64;

#[derive(Default)]
pub(super) struct Brake {
    pub is_on: bool,
    /// Switches in this window, by ring.
    counts: Vec<u64>,
    window_end: u64,
    is_flooded: bool,
}

impl Brake {
    /// Takes in what one pass found in one ring.
    pub fn count(&mut self, ring: usize, switches: u64, has_loss: bool) {
        self.counts.resize(self.counts.len().max(ring + 1), 0);
        self.counts[ring] += switches;
        self.is_flooded |= self.counts[ring] > MOST_SWITCHES || has_loss && switches > OVERFLOW_SWITCHES;
    }

    /// Ends a pass, and returns whether `is_on` has changed.
    pub fn update(&mut self, now: u64) -> bool {
        let was_on = self.is_on;
        if self.is_flooded || now >= self.window_end {
            let is_calm = self.counts.iter().all(|&count| count <= MOST_SWITCHES / 2);
            self.is_on = self.is_flooded || was_on && !is_calm;
            (self.is_flooded, self.window_end) = (false, now + WINDOW);
            self.counts.clear();
        }
        self.is_on != was_on
    }
}
