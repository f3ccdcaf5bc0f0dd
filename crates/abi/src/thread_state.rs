//! How a wall-clock recording says what a thread was doing while no CPU sample describes it.

/// The event whose periods add up to each thread's elapsed nanoseconds.
pub const WALL_CLOCK: &str = "wall-clock";

/// Outside the user's and the kernel's addresses on every 64-bit architecture.
const FIRST_ADDRESS: u64 = 0xc0de << 48;

/// The innermost frame of such time: a reserved address, which the recording names as a kernel symbol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ThreadState {
    /// It gave up its CPU to wait for something.
    Blocked,
    /// It could have run, and its CPU went to another thread.
    Preempted,
    /// It ran where it could not be sampled, or too briefly.
    Running,
    /// The records that would tell are missing.
    Unknown,
}

impl ThreadState {
    /// Every state.
    pub const ALL: [Self; 4] = [Self::Blocked, Self::Preempted, Self::Running, Self::Unknown];
    /// The length of each state's symbol.
    pub const SYMBOL_SIZE: u32 = 4096;

    /// The reserved address.
    pub fn address(self) -> u64 {
        FIRST_ADDRESS + self as u64 * u64::from(Self::SYMBOL_SIZE)
    }

    /// The name of its symbol.
    pub fn name(self) -> &'static str {
        match self {
            Self::Blocked => "[blocked]",
            Self::Preempted => "[preempted]",
            Self::Running => "[unsampled]",
            Self::Unknown => "[unknown state]",
        }
    }
}
