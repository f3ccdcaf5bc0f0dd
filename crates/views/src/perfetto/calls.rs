//! A thread's branches as slices: one for each call, whatever way it is entered and left.

use std::io;

use ferf_analysis::BranchFlags;

use super::{Name, Track, Writer};

/// Deeper calls are not shown apart. This bounds the search for the call that a jump goes back to.
const MAX_DEPTH: usize = 1 << 14;
/// Between two time-stamps, instructions are taken to run at this many a nanosecond. Few CPUs are faster, so
/// slices seldom overtake the next time-stamp.
const INSTRUCTIONS_PER_NANOSECOND: u64 = 4;
/// A system call that is restarted resumes this far back.
const SYSCALL_LEN: u64 = 2;

/// A branch that may change the function that a thread is in.
pub(super) struct Transfer {
    /// Zero in a trace without times.
    pub time: u64,
    /// The instructions so far in its ring.
    pub executed: u64,
    pub flags: BranchFlags,
    pub from: Name,
    pub to: Name,
    pub target: u64,
    /// Whether the target is the start of its function, or in none that is known.
    pub is_entry: bool,
    /// Where the thread goes on, once it comes back.
    pub resume: u64,
}

pub(super) struct Calls {
    track: Track,
    /// The open slices, each with the address that its function returns to, or zero.
    open: Vec<(Name, u64)>,
    /// While the thread is not traced, the address at which it should reappear. A slice is open for that.
    away: Option<u64>,
    /// The last time-stamp, and the instructions at the first transfer that had it.
    stamp: Option<(u64, u64)>,
    now: u64,
}

impl Calls {
    pub fn new(track: Track) -> Self {
        Self { track, open: Vec::new(), away: None, stamp: None, now: 0 }
    }

    pub fn take(&mut self, writer: &mut Writer<'_>, transfer: &Transfer) -> io::Result<()> {
        let &Transfer { flags, from, to, target, resume, .. } = transfer;
        self.advance(transfer.time, transfer.executed);
        let away = self.away.take();
        if away.is_some() {
            writer.end(self.track, self.now)?;
        }
        if flags.contains(BranchFlags::TRACE_BEGIN) {
            return match away {
                Some(resume) if resume == target || resume == target.wrapping_add(SYSCALL_LEN) => {
                    self.land(writer, to)
                }
                // A signal handler, or a callback from code that is not traced.
                Some(resume) if transfer.is_entry && self.call_of(target).is_none() => {
                    self.enter(writer, to, resume)
                }
                _ => self.go_back(writer, target, to),
            };
        }
        self.land(writer, from)?;
        if flags.contains(BranchFlags::TRACE_END) {
            if flags.contains(BranchFlags::RETURN) {
                self.close(writer, self.open.len() - 1)?;
            }
            self.leave(
                writer,
                if flags.contains(BranchFlags::SYSCALL) { "[kernel]" } else { "[not traced]" },
                resume,
            )
        } else if flags.contains(BranchFlags::CALL) {
            if target == resume { Ok(()) } else { self.enter(writer, to, resume) }
        } else if flags.contains(BranchFlags::RETURN) {
            if self.call_of(target).is_none() && self.open.len() > 1 && from == to {
                self.close(writer, self.open.len() - 1)?;
            }
            self.go_back(writer, target, to)
        } else if transfer.is_entry {
            self.replace(writer, to)
        } else {
            self.land(writer, to)
        }
    }

    /// The flow was lost, so nothing is known of the calls that are open when it is found again.
    pub fn lose(&mut self, writer: &mut Writer<'_>, time: u64, why: &str) -> io::Result<()> {
        self.now = self.now.max(time);
        self.finish(writer)?;
        self.leave(writer, &format!("[gap: {why}]"), 0)
    }

    /// Closes every slice.
    pub fn finish(&mut self, writer: &mut Writer<'_>) -> io::Result<()> {
        self.now = self.now.saturating_add(1);
        self.away.take().map_or(Ok(()), |_| writer.end(self.track, self.now))?;
        self.close(writer, 0)
    }

    fn advance(&mut self, time: u64, executed: u64) {
        let stamp =
            self.stamp.filter(|&(last, count)| last == time && count <= executed).unwrap_or((time, executed));
        let elapsed = (executed - stamp.1) / if time == 0 { 1 } else { INSTRUCTIONS_PER_NANOSECOND };
        (self.stamp, self.now) = (Some(stamp), time.saturating_add(elapsed).max(self.now.saturating_add(1)));
    }

    fn call_of(&self, target: u64) -> Option<usize> {
        self.open.iter().rposition(|&(_, resume)| resume == target)
    }

    /// Returns from the call that was made just before `target`, if there is one.
    fn go_back(&mut self, writer: &mut Writer<'_>, target: u64, function: Name) -> io::Result<()> {
        self.close(writer, self.call_of(target).unwrap_or(self.open.len()))?;
        self.land(writer, function)
    }

    /// The thread is in the middle of a function: one that is open, as after a longjmp, or else another.
    fn land(&mut self, writer: &mut Writer<'_>, function: Name) -> io::Result<()> {
        match self.open.iter().rposition(|&(name, _)| name == function) {
            Some(depth) => self.close(writer, depth + 1),
            None => self.replace(writer, function),
        }
    }

    /// A function takes the place of the innermost, as in a tail call.
    fn replace(&mut self, writer: &mut Writer<'_>, function: Name) -> io::Result<()> {
        let resume = self.open.last().map_or(0, |&(_, resume)| resume);
        self.close(writer, self.open.len().saturating_sub(1))?;
        self.enter(writer, function, resume)
    }

    fn enter(&mut self, writer: &mut Writer<'_>, function: Name, resume: u64) -> io::Result<()> {
        self.close(writer, self.open.len().min(MAX_DEPTH - 1))?;
        self.open.push((function, resume));
        writer.begin(self.track, self.now, function)
    }

    fn leave(&mut self, writer: &mut Writer<'_>, name: &str, resume: u64) -> io::Result<()> {
        self.away = Some(resume);
        let name = writer.name(name);
        writer.begin(self.track, self.now, name)
    }

    fn close(&mut self, writer: &mut Writer<'_>, kept: usize) -> io::Result<()> {
        self.open.drain(kept..).try_for_each(|_| writer.end(self.track, self.now))
    }
}
