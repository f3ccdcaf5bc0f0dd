//! `ferf pt decode`: the instructions of a raw trace.

use std::io::{self, Write};
use std::num::NonZero;
use std::ops::{Range, RangeInclusive};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, bail, ensure};
use ferf_intel_pt::{
    Branch, BranchFlags, Cause, Code, Config, Decoder, Errata, Gap, Packet, Run, Sink, Space, State,
    find_psb, pieces,
};

use super::flow_text::{Lines, Totals};
use super::images::{Cr3, Images, Placement, hexadecimal};
use crate::output;

pub const EXAMPLES: &str = "Examples:
  ferf pt decode trace.pt --image ./prog@0x555555554000 --image libc.so.6@0x7ffff7dd5000
  ferf pt decode trace.pt --image vmlinux@0 --image ./prog@0,cr3=0x1a2b000 --cr3 0x1a2b000 --stats";

/// Pieces are small, since a byte of trace makes some 500 of text, and a thread must not wait to hand them over.
const PIECE_SIZE: usize = 8 << 10;
/// The buffers of text that a thread may be ahead by.
const QUEUED_BUFFERS: usize = 64;

#[derive(clap::Args)]
pub struct Args {
    /// The raw trace, or - for standard input
    trace: Option<PathBuf>,
    /// The traced code: an ELF file with its load base (0 for as linked), or plain bytes. Later ones hide earlier
    #[arg(long, required = true, num_args = 1.., value_name = "FILE@ADDRESS[,cr3=VALUE]")]
    image: Vec<String>,
    /// The CPU that made the trace, whose errata to work around
    #[arg(long, value_name = "FAMILY/MODEL[/STEPPING]", value_parser = errata)]
    cpu: Option<Errata>,
    /// Keep only what ran in this address space
    #[arg(long, value_name = "VALUE", value_parser = Cr3::parse)]
    cr3: Option<Cr3>,
    /// Print only totals
    #[arg(long)]
    stats: bool,
    /// Print the time-stamp counter whenever it has advanced
    #[arg(long, conflicts_with = "stats")]
    time: bool,
    /// The addresses to which the CPU's filter limited the trace
    #[arg(long, value_name = "FIRST-LAST", value_parser = address_range)]
    filter: Vec<RangeInclusive<u64>>,
    /// The mtc_period with which it was recorded, for times from MTC
    #[arg(long, value_name = "N", requires = "tsc_ratio", value_parser = clap::value_parser!(u8).range(..16))]
    mtc_period: Option<u8>,
    /// The CPU's tsc_art_ratio, for times from MTC
    #[arg(long, value_name = "N:D", requires = "mtc_period", value_parser = ratio)]
    tsc_ratio: Option<(u32, u32)>,
    /// The CPU's max_nonturbo_ratio, for times from CYC
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    nominal_ratio: Option<u8>,
}

/// No known erratum depends on the stepping.
fn errata(text: &str) -> Result<Errata, &'static str> {
    let number =
        |text: &str| text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u32::from_str_radix(hex, 16));
    match text.split('/').map(number).collect::<Result<Vec<_>, _>>().as_deref() {
        Ok(&[family, model] | &[family, model, _]) => Ok(Errata::of_cpu(family, model)),
        _ => Err("write the numbers that /proc/cpuinfo shows, such as 6/94"),
    }
}

fn address_range(text: &str) -> Result<RangeInclusive<u64>, String> {
    let (first, last) = text.split_once('-').ok_or("write two addresses, such as 0x1000-0x1fff")?;
    Some(hexadecimal(first)?..=hexadecimal(last)?)
        .filter(|range| !range.is_empty())
        .ok_or("it ends before it starts".into())
}

fn ratio(text: &str) -> Result<(u32, u32), &'static str> {
    let number = |text: &str| Some(text.parse::<NonZero<u32>>().ok()?.get());
    text.split_once(':')
        .and_then(|(a, b)| number(a).zip(number(b)))
        .ok_or("write two numbers above zero, such as 168:2")
}

impl Args {
    /// `--image` takes several values, and so takes the trace too if that comes right after them.
    fn inputs(&self) -> anyhow::Result<(&Path, Vec<Placement>)> {
        let (mut trace, mut placements) = (self.trace.as_deref(), Vec::new());
        for (index, text) in self.image.iter().enumerate() {
            match Placement::parse(text) {
                Ok(placement) => placements.push(placement),
                Err(_) if trace.is_none() && index != 0 => trace = Some(Path::new(text)),
                Err(why) => bail!("--image {text}: {why}"),
            }
        }
        Ok((trace.context("name the trace to decode")?, placements))
    }
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let (path, placements) = args.inputs()?;
    let trace = super::read_trace(path)?;
    ensure!(
        find_psb(&trace, 0).is_some(),
        "{} has no PSB packet, at which decoding starts; it is too short, or not an Intel PT trace",
        path.display()
    );
    let files = placements.iter().map(Placement::read).collect::<anyhow::Result<Vec<_>>>()?;
    let config = Config {
        errata: args.cpu.unwrap_or_default(),
        mtc_period: args.mtc_period.unwrap_or(0),
        tsc_per_ctc: args.tsc_ratio.unwrap_or_default(),
        nominal_ratio: args.nominal_ratio.unwrap_or(0),
        reference_tsc: 0,
    };
    let pieces = pieces(&config, &trace, PIECE_SIZE);
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(pieces.len());
    let job = Job { args, config, trace: &trace, images: Images::new(&placements, &files)?, pieces, threads };
    let totals = if args.stats {
        let totals = job.count();
        output::to_stdout(|out| write!(out, "{totals}"))?;
        totals
    } else {
        output::stdout().and_then(|mut out| job.list(&mut out)).context("cannot write the output")?
    };
    output::warn(totals.warnings(args.cr3.is_some()));
    Ok(ExitCode::SUCCESS)
}

struct Job<'a> {
    args: &'a Args,
    config: Config,
    trace: &'a [u8],
    images: Images<'a>,
    pieces: Vec<Range<usize>>,
    threads: usize,
}

impl Job<'_> {
    fn decode<S: Sink>(&self, decoder: &mut Decoder, piece: &Range<usize>, sink: S) -> S {
        match self.args.cr3 {
            Some(_) => self.decode_as::<S, true>(decoder, piece, sink),
            None => self.decode_as::<S, false>(decoder, piece, sink),
        }
    }

    fn decode_as<S: Sink, const ONE_SPACE: bool>(
        &self,
        decoder: &mut Decoder,
        piece: &Range<usize>,
        sink: S,
    ) -> S {
        let (images, filters) = (&self.images, &self.args.filter);
        let mut client =
            Client::<S, ONE_SPACE> { images, filters, cr3: self.args.cr3, sink, hidden_gap: None };
        decoder.decode(&self.config, self.trace, piece.clone(), &mut client);
        client.sink
    }

    fn count(&self) -> Totals {
        let next = AtomicUsize::new(0);
        let work = || {
            let (mut decoder, mut totals) = (Decoder::default(), Totals::default());
            while let Some(piece) = self.pieces.get(next.fetch_add(1, Ordering::Relaxed)) {
                totals = self.decode(&mut decoder, piece, totals);
            }
            totals
        };
        thread::scope(|scope| {
            let others: Vec<_> = (1..self.threads).map(|_| scope.spawn(work)).collect();
            others.into_iter().fold(work(), |sum, other| sum + other.join().expect("a decoder never panics"))
        })
    }

    /// Threads take the pieces in rotation, so reading their queues in rotation puts the text in order.
    fn list(&self, out: &mut impl Write) -> io::Result<Totals> {
        thread::scope(|scope| {
            let start = |first: usize| {
                let (sender, receiver) = mpsc::sync_channel(QUEUED_BUFFERS);
                let (returner, spares) = mpsc::channel();
                let thread = scope.spawn(move || {
                    let (mut decoder, mut lines) =
                        (Decoder::default(), Lines::new(sender, spares, self.args.time));
                    for piece in self.pieces.iter().skip(first).step_by(self.threads) {
                        lines = self.decode(&mut decoder, piece, lines);
                        lines.end_piece();
                    }
                    lines.totals
                });
                (receiver, returner, thread)
            };
            let workers: Vec<_> = (0..self.threads).map(start).collect();
            for (receiver, returner, _) in workers.iter().cycle().take(self.pieces.len()) {
                while let Ok(Some(text)) = receiver.recv() {
                    out.write_all(&text)?;
                    let _ = returner.send(text);
                }
            }
            let totals =
                workers.into_iter().map(|(_, _, thread)| thread.join().expect("a decoder never panics"));
            Ok(totals.fold(Totals::default(), |sum, totals| sum + totals))
        })
    }
}

/// Supplies the code, and passes on what happens in the chosen address space. The others are still followed, since
/// they lead into it. Whether one is chosen is a constant, since the test would be made for every block.
struct Client<'a, S, const ONE_SPACE: bool> {
    images: &'a Images<'a>,
    filters: &'a [RangeInclusive<u64>],
    cr3: Option<Cr3>,
    sink: S,
    /// A gap that began in another space. It matters if it lasts into the chosen one.
    hidden_gap: Option<Gap>,
}

impl<S, const ONE_SPACE: bool> Client<'_, S, ONE_SPACE> {
    #[inline]
    fn keeps(&self, state: &State) -> bool {
        !ONE_SPACE || self.cr3.is_some_and(|cr3| cr3.matches(state.cr3))
    }
}

impl<S, const ONE_SPACE: bool> Code for Client<'_, S, ONE_SPACE> {
    fn space(&mut self, _address: u64, state: &State) -> Space {
        Space { id: self.images.space(state.cr3), until: u64::MAX }
    }

    fn bytes(&mut self, space: u64, address: u64) -> &[u8] {
        self.images.bytes(space, address)
    }

    fn is_traced(&mut self, _space: u64, address: u64) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| filter.contains(&address))
    }
}

impl<S: Sink, const ONE_SPACE: bool> Sink for Client<'_, S, ONE_SPACE> {
    #[inline]
    fn run(&mut self, run: Run<'_>, state: &State) {
        if self.keeps(state) {
            self.sink.run(run, state);
        }
    }

    #[inline]
    fn branch(&mut self, branch: Branch, state: &State) {
        if branch.flags.contains(BranchFlags::TRACE_BEGIN) {
            self.hidden_gap = None;
        }
        if self.keeps(state) {
            self.sink.branch(branch, state);
        }
    }

    fn event(&mut self, packet: Packet, address: Option<u64>, state: &State) {
        if self.keeps(state) {
            self.sink.event(packet, address, state);
            self.hidden_gap.take().into_iter().for_each(|gap| self.sink.gap(gap, state));
        }
    }

    fn gap(&mut self, gap: Gap, state: &State) {
        // Lost packets may have held a switch to this space.
        let is_of_packets = matches!(gap.cause, Cause::Overflow | Cause::BadPacket(_) | Cause::BeforePsb(_));
        if is_of_packets || self.keeps(state) {
            self.sink.gap(gap, state);
        } else {
            self.hidden_gap = Some(gap);
        }
    }

    fn is_done(&self) -> bool {
        self.sink.is_done()
    }
}
