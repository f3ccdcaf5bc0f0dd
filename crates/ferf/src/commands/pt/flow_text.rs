//! What `pt decode` prints: totals, or a line for each instruction and event.

use std::fmt::{self, Display};
use std::io::Write;
use std::mem;
use std::ops::Add;
use std::sync::mpsc::{Receiver, SyncSender};

use ferf_intel_pt::{Branch, BranchFlags, Cause, Gap, Packet, Run, Sink, State};

const BUFFER_SIZE: usize = 256 << 10;

#[derive(Clone, Copy, Default)]
pub struct Totals {
    instructions: u64,
    overflows: u64,
    errors: u64,
    /// The errors that another image would mend.
    missing_code: u64,
}

impl Add for Totals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            instructions: self.instructions + other.instructions,
            overflows: self.overflows + other.overflows,
            errors: self.errors + other.errors,
            missing_code: self.missing_code + other.missing_code,
        }
    }
}

impl Display for Totals {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(
            out,
            "instructions: {}\noverflows: {}\nerrors: {}",
            self.instructions, self.overflows, self.errors
        )
    }
}

impl Totals {
    pub fn warnings(&self, is_one_space: bool) -> impl Iterator<Item = String> {
        let missing = (self.missing_code != 0).then(|| {
            format!(
                "the flow left the images {} times; add an --image, or check their addresses",
                self.missing_code
            )
        });
        let empty = (is_one_space && self.instructions == 0).then(|| {
            "nothing ran with that CR3; the `pip` lines of `ferf pt dump` show the trace's values".into()
        });
        missing.into_iter().chain(empty)
    }
}

impl Sink for Totals {
    #[inline]
    fn run(&mut self, run: Run<'_>, _: &State) {
        self.instructions += u64::from(run.count);
    }

    #[inline]
    fn branch(&mut self, _: Branch, _: &State) {}

    fn event(&mut self, _: Packet, _: Option<u64>, _: &State) {}

    fn gap(&mut self, gap: Gap, _: &State) {
        self.overflows += u64::from(gap.cause == Cause::Overflow);
        self.errors += u64::from(!matches!(gap.cause, Cause::Overflow | Cause::BeforePsb(_)));
        self.missing_code += u64::from(gap.cause == Cause::MissingCode);
    }
}

/// Sends text in buffers, and then none for the end of each piece.
pub struct Lines {
    pub totals: Totals,
    text: Vec<u8>,
    sender: SyncSender<Option<Vec<u8>>>,
    /// Buffers that have been written, whose pages need not be faulted in again.
    spares: Receiver<Vec<u8>>,
    is_unread: bool,
    shows_time: bool,
    last_time: Option<u64>,
}

/// An address after a word, if it is known.
struct Place(&'static str, Option<u64>);

impl Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.1.map_or(Ok(()), |address| write!(out, " {} {address:#x}", self.0))
    }
}

/// Eight hexadecimal digits, all made at once.
#[inline]
fn digits(value: u32) -> [u8; 8] {
    const ONES: u64 = u64::MAX / 0xff;
    let mut nibbles = u64::from(value);
    nibbles = (nibbles | nibbles << 16) & 0x0000_ffff_0000_ffff;
    nibbles = (nibbles | nibbles << 8) & 0x00ff_00ff_00ff_00ff;
    nibbles = (nibbles | nibbles << 4) & (0xf * ONES);
    let is_letter = (nibbles + 6 * ONES) >> 4 & ONES;
    (nibbles + u64::from(b'0') * ONES + is_letter * u64::from(b'a' - b'0' - 10)).to_be_bytes()
}

impl Lines {
    pub fn new(sender: SyncSender<Option<Vec<u8>>>, spares: Receiver<Vec<u8>>, shows_time: bool) -> Self {
        let (totals, text) = Default::default();
        Self { totals, text, sender, spares, is_unread: false, shows_time, last_time: None }
    }

    pub fn end_piece(&mut self) {
        self.send();
        self.is_unread |= self.sender.send(None).is_err();
        self.last_time = None;
    }

    #[cold]
    fn send(&mut self) {
        let mut spare = self.spares.try_recv().unwrap_or_default();
        spare.clear();
        self.is_unread |= self.sender.send(Some(mem::replace(&mut self.text, spare))).is_err();
    }

    #[inline]
    fn start_line(&mut self, state: &State) {
        if self.text.len() >= BUFFER_SIZE {
            self.send();
        }
        if self.shows_time && mem::replace(&mut self.last_time, state.tsc) != state.tsc {
            let _ = state.tsc.map(|tsc| writeln!(self.text, "# time {tsc:#x}"));
        }
    }

    #[cold]
    fn remark(&mut self, words: fmt::Arguments, state: &State) {
        self.start_line(state);
        let _ = writeln!(self.text, "# {words}");
    }
}

impl Sink for Lines {
    #[inline]
    fn run(&mut self, run: Run<'_>, state: &State) {
        self.totals.run(run, state);
        self.start_line(state);
        let mut line = [b'\n'; 17];
        for (address, _) in run.instructions() {
            line[..8].copy_from_slice(&digits((address >> 32) as u32));
            line[8..16].copy_from_slice(&digits(address as u32));
            self.text.extend_from_slice(&line);
        }
    }

    #[inline]
    fn branch(&mut self, branch: Branch, state: &State) {
        let (from, to) = (Place("at", branch.from), Place("to", branch.to));
        let names = [
            (BranchFlags::TX_ABORT, "abort"),
            (BranchFlags::VM_EXIT, "vm exit"),
            (BranchFlags::ASYNC, "interrupt"),
            (BranchFlags::VM_ENTRY, "vm entry"),
        ];
        if let Some((_, name)) = names.into_iter().find(|(flag, _)| branch.flags.contains(*flag)) {
            self.remark(format_args!("{name}{from}{to}"), state);
        }
        if branch.flags.contains(BranchFlags::TRACE_BEGIN) {
            self.remark(format_args!("begin{}", Place("at", branch.to)), state);
        }
        if branch.flags.contains(BranchFlags::TRACE_END) {
            self.remark(format_args!("end{from}{to}"), state);
        }
    }

    fn event(&mut self, packet: Packet, address: Option<u64>, state: &State) {
        match packet {
            Packet::Psb => self.remark(format_args!("psb{}", Place("with cr3", state.cr3)), state),
            _ => self.remark(format_args!("{packet}{}", Place("at", address)), state),
        }
    }

    fn gap(&mut self, gap: Gap, state: &State) {
        self.totals.gap(gap, state);
        let kind = match gap.cause {
            Cause::Overflow => "overflow",
            Cause::BeforePsb(_) => "skipped",
            _ => "error",
        };
        self.remark(
            format_args!("{kind}{}, offset {:#x}: {}", Place("at", gap.address), state.offset, gap.cause),
            state,
        );
    }

    fn is_done(&self) -> bool {
        self.is_unread
    }
}
