//! Which instructions are sampled.

use super::request::Period;

pub(super) enum Sampler {
    Counting {
        period: u64,
        left: u64,
    },
    /// A sample is due in each stretch of the clock that is a period long.
    Timed {
        period: u64,
        last_stretch: u64,
        is_running: bool,
        /// As in perf, the clock is a tick ahead until the end of the run in which it starts running.
        is_ahead: bool,
    },
}

impl Sampler {
    pub fn new(period: Period) -> Self {
        match (period.stretch(), period) {
            (Some(period), _) => Self::Timed { period, last_stretch: 0, is_running: false, is_ahead: false },
            (_, Period::Instructions(period @ 1..)) => Self::Counting { period, left: period },
            _ => Self::Counting { period: 1, left: 1 },
        }
    }

    /// Tracing has ended, so the stretches until it resumes are owed no samples.
    pub fn pause(&mut self) {
        if let Self::Timed { is_running, .. } = self {
            *is_running = false;
        }
    }

    /// A run's last instruction has been passed.
    #[inline]
    pub fn end_run(&mut self) {
        if let Self::Timed { is_ahead, .. } = self {
            *is_ahead = false;
        }
    }

    /// Passes up to `count` instructions that start at `clock`. If one is sampled, stops after it and returns how
    /// many that makes.
    #[inline]
    pub fn pass(&mut self, clock: u64, count: u64) -> Option<u64> {
        match self {
            Self::Counting { period, left } if *left <= count => Some(std::mem::replace(left, *period)),
            Self::Counting { left, .. } => {
                *left -= count;
                None
            }
            Self::Timed { period, last_stretch, is_running, is_ahead } => {
                let stretch = |time: u64| time & !(*period - 1);
                *is_ahead |= !*is_running;
                let now = clock.wrapping_add((*is_ahead).into());
                let distance = if stretch(now) < *last_stretch {
                    *period
                } else if stretch(now) > *last_stretch && *is_running {
                    1
                } else {
                    *is_running |= stretch(now) > *last_stretch;
                    *last_stretch = stretch(now);
                    *period - (now - stretch(now))
                };
                (distance <= count).then(|| {
                    *is_ahead = false;
                    let reached = stretch(clock.wrapping_add(distance));
                    *last_stretch =
                        if reached > *last_stretch { reached } else { last_stretch.wrapping_add(*period) };
                    distance
                })
            }
        }
    }
}
