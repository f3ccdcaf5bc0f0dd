//! What to make of a trace, in the letters of perf's `--itrace`.

use std::str::FromStr;

use ferf_intel_pt::BranchFlags;

const MAX_DEPTH: u64 = 1024;

/// How often instructions are sampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Period {
    Instructions(u64),
    Ticks(u64),
    Nanoseconds(u64),
}

impl Period {
    /// The ticks between samples, if they go by time. As in perf, that is a power of two.
    pub fn stretch(self) -> Option<u64> {
        if let Self::Ticks(ticks @ 1..) = self { Some(1 << ticks.ilog2()) } else { None }
    }
}

impl Default for Period {
    fn default() -> Self {
        Self::Nanoseconds(100_000)
    }
}

/// The samples to make of a trace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Itrace {
    pub(super) instructions: bool,
    pub(super) cycles: bool,
    pub(super) period: Period,
    pub(super) branches: bool,
    pub(super) only_calls: bool,
    pub(super) only_returns: bool,
    pub(super) transactions: bool,
    pub(super) ptwrites: bool,
    pub(super) power: bool,
    pub(super) interrupts: bool,
    pub(super) errors: bool,
    pub(super) hides_overflows: bool,
    pub(super) hides_losses: bool,
    /// Whether stacks go to samples of the trace, and to recorded ones.
    pub(super) stacks: [bool; 2],
    pub(super) stack_len: usize,
    /// The same for the last branches.
    pub(super) last_branches: [bool; 2],
    pub(super) last_branches_len: usize,
    pub(super) skipped: u64,
    pub(super) is_ipc_approximate: bool,
    pub(super) ignores_time: bool,
    /// Whether each branch should know how deep in calls it is.
    pub counts_depth: bool,
}

/// Why letters are no [`Itrace`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say what each is")]
pub enum BadItrace {
    #[error("'{}' is none of the letters i y b c r x w p I e g G l L s A Z", .0.escape_default())]
    Unknown(char),
    #[error("ferf does not have '{0}' ({1}); leave it out")]
    Unsupported(char, &'static str),
    #[error("a period is a number below 2^63, and then i, t, ms, us or ns")]
    Period,
    #[error("'{0}' takes a number from 1 to {MAX_DEPTH}")]
    Depth(char),
    #[error("'s' takes the number of samples to skip")]
    Skip,
    #[error("'e' takes -o, to hide overflows, and -l, to hide losses")]
    ErrorKind,
}

impl Itrace {
    /// The flags of which a branch must have one, to be a sample.
    pub(super) fn wanted_branches(&self) -> BranchFlags {
        use BranchFlags as F;
        let mut flags = F::empty();
        flags.set(F::CALL | F::ASYNC | F::TRACE_END, self.only_calls);
        flags.set(F::RETURN | F::TRACE_BEGIN, self.only_returns);
        flags.set(F::BRANCH, self.branches && flags.is_empty());
        flags
    }

    pub(super) fn follows_calls(&self) -> bool {
        self.counts_depth || self.stacks.contains(&true)
    }

    pub(super) fn samples_instructions(&self) -> bool {
        self.instructions || self.cycles
    }

    fn take(&mut self, letter: char, rest: &mut &str) -> Result<(), BadItrace> {
        let mut depth = |default| match number(rest).unwrap_or(default) {
            depth @ 1..=MAX_DEPTH => Ok(depth as usize),
            _ => Err(BadItrace::Depth(letter)),
        };
        let is_capital = usize::from(letter.is_uppercase());
        match letter {
            'i' => (self.instructions, self.period) = (true, period(rest)?.unwrap_or(self.period)),
            'y' => (self.cycles, self.period) = (true, period(rest)?.unwrap_or(self.period)),
            'b' => self.branches = true,
            'c' => (self.branches, self.only_calls) = (true, true),
            'r' => (self.branches, self.only_returns) = (true, true),
            'x' => self.transactions = true,
            'w' => self.ptwrites = true,
            'p' => self.power = true,
            'I' => self.interrupts = true,
            'e' => self.take_errors(rest)?,
            'g' | 'G' => (self.stacks[is_capital], self.stack_len) = (true, depth(16)?),
            'l' | 'L' => (self.last_branches[is_capital], self.last_branches_len) = (true, depth(64)?),
            's' => self.skipped = number(rest).ok_or(BadItrace::Skip)?,
            'A' => self.is_ipc_approximate = true,
            'Z' => self.ignores_time = true,
            ' ' | ',' => {}
            'q' => return Err(BadItrace::Unsupported(letter, "decoding without the code")),
            'o' => return Err(BadItrace::Unsupported(letter, "PEBS samples in the trace")),
            'd' => return Err(BadItrace::Unsupported(letter, "perf's debug log")),
            'f' | 'm' | 'M' | 't' | 'a' | 'T' => {
                return Err(BadItrace::Unsupported(letter, "for Arm's tracers"));
            }
            _ => return Err(BadItrace::Unknown(letter)),
        }
        Ok(())
    }

    fn take_errors(&mut self, rest: &mut &str) -> Result<(), BadItrace> {
        self.errors = true;
        while rest.starts_with(['-', '+']) {
            match rest.get(..2) {
                Some("-o") => self.hides_overflows = true,
                Some("-l") => self.hides_losses = true,
                _ => return Err(BadItrace::ErrorKind),
            }
            *rest = &rest[2..];
        }
        Ok(())
    }
}

impl FromStr for Itrace {
    type Err = BadItrace;

    fn from_str(mut rest: &str) -> Result<Self, BadItrace> {
        let mut itrace = Self::default();
        while let Some(letter) = rest.chars().next() {
            rest = &rest[letter.len_utf8()..];
            itrace.take(letter, &mut rest)?;
        }
        Ok(itrace)
    }
}

/// One that is too large is the largest.
fn number(rest: &mut &str) -> Option<u64> {
    let text = rest.trim_start_matches([' ', ',']);
    *rest = text.trim_start_matches(|it: char| it.is_ascii_digit());
    Some(&text[..text.len() - rest.len()])
        .filter(|it| !it.is_empty())
        .map(|it| it.parse().unwrap_or(u64::MAX))
}

fn period(rest: &mut &str) -> Result<Option<Period>, BadItrace> {
    let Some(count) = number(rest) else { return Ok(None) };
    let text = rest.trim_start_matches([' ', ',']);
    let units = [("i", 1), ("t", 1), ("ms", 1_000_000), ("us", 1000), ("ns", 1)];
    let (unit, scale) = (units.into_iter().find(|(unit, _)| text.starts_with(unit)))
        .or(text.is_empty().then_some(("", 1)))
        .ok_or(BadItrace::Period)?;
    *rest = &text[unit.len()..];
    let count = count.checked_mul(scale).filter(|count| count >> 63 == 0).ok_or(BadItrace::Period)?;
    Ok(Some(match unit {
        "i" => Period::Instructions(count),
        "t" => Period::Ticks(count),
        _ => Period::Nanoseconds(count),
    }))
}
