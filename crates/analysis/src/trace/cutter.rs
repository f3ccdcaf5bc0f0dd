//! Reads a ring's trace a little at a time, joins what belongs together, and cuts it into pieces.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use ferf_intel_pt::{Config, PSB, Packet, Parser, find_psb, pieces};

use super::Tracer;
use super::survey::{Extent, Ring};

const READ_SIZE: u64 = 256 << 10;
const PIECE_SIZE: usize = 8 << 10;
/// The zeros that may have been added to an extent.
const MAX_PADDING: usize = 7;

/// Trace that can be decoded by itself.
pub(super) struct Piece {
    pub bytes: Arc<Vec<u8>>,
    pub range: Range<usize>,
    pub config: Config,
    /// The offset of `bytes` in its run of unbroken trace.
    pub offset: u64,
    /// Whether nothing is known of what ran just before it.
    pub is_first: bool,
}

pub(super) struct Cutter {
    tracer: Arc<Tracer>,
    ring: Arc<Ring>,
    /// The next extent, and how much of it has been read.
    next: (usize, u64),
    /// What has been read and not cut. Unless `is_first`, it has one byte before its PSB, which shows the
    /// decoder that the piece before has told of that.
    held: Vec<u8>,
    is_first: bool,
    offset: u64,
    config: Config,
    last_snapshot: Vec<u8>,
    ready: VecDeque<Piece>,
}

impl Cutter {
    pub fn new(tracer: Arc<Tracer>, ring: Arc<Ring>) -> Self {
        let (config, (held, last_snapshot, ready)) = (tracer.config, Default::default());
        Self { tracer, ring, next: (0, 0), held, is_first: true, offset: 0, config, last_snapshot, ready }
    }

    pub fn next(&mut self) -> io::Result<Option<Piece>> {
        // Doubling keeps the search linear, where there is no place to cut.
        let mut enough = 2 * self.held.len();
        while self.ready.is_empty() {
            let Some(&extent) = self.ring.extents.get(self.next.0) else {
                self.cut(true);
                break;
            };
            self.take(extent)?;
            if self.held.len() >= enough {
                self.cut(false);
                enough = 2 * self.held.len();
            }
        }
        Ok(self.ready.pop_front())
    }

    fn take(&mut self, extent: Extent) -> io::Result<()> {
        let ((index, done), is_snapshot) = (self.next, self.tracer.info.is_snapshot);
        let wanted = (extent.record.size - done).min(if is_snapshot { u64::MAX } else { READ_SIZE });
        let bytes = read(&self.tracer, extent.position + done, wanted)?;
        let is_last = (bytes.len() as u64) < wanted || done + wanted == extent.record.size;
        self.next = if is_last { (index + 1, 0) } else { (index, done + wanted) };
        if is_snapshot {
            self.take_snapshot(bytes);
        } else {
            if done == 0 && index > 0 && self.is_broken_between(self.ring.extents[index - 1], extent) {
                self.cut(true);
            }
            self.held.extend(bytes);
        }
        self.config.reference_tsc = extent.record.reference;
        Ok(())
    }

    fn is_broken_between(&self, before: Extent, after: Extent) -> bool {
        let (start, losses) = (before.record.offset, &self.ring.losses);
        let end = start.saturating_add(before.record.size);
        let next_loss = losses.get(losses.partition_point(|&loss| loss <= start));
        after.record.offset > end || next_loss.is_some_and(|&loss| loss <= end)
    }

    fn take_snapshot(&mut self, bytes: Vec<u8>) {
        let padding =
            self.last_snapshot.iter().rev().take(MAX_PADDING).take_while(|&&byte| byte == 0).count();
        let last = &self.last_snapshot[..self.last_snapshot.len() - padding];
        let new = overlap(last, &bytes);
        if new.is_some() {
            self.held.truncate(self.held.len().saturating_sub(padding));
        } else {
            self.cut(true);
            self.offset = 0;
        }
        self.held.extend(&bytes[new.unwrap_or(0)..]);
        self.last_snapshot = bytes;
    }

    /// Makes pieces of what is held. The last is kept, unless nothing can follow it.
    fn cut(&mut self, is_end: bool) {
        let (start, config) = (usize::from(!self.is_first), self.config);
        if self.held.len() <= start {
            return;
        }
        let mut ranges = pieces(&config, &self.held[start..], PIECE_SIZE);
        let kept = ranges.pop_if(|_| !is_end).map(|last| last.start + start);
        if ranges.is_empty() {
            return;
        }
        let bytes = Arc::new(std::mem::take(&mut self.held));
        for range in ranges {
            let (range, is_first) =
                (range.start + start..range.end + start, std::mem::take(&mut self.is_first));
            self.ready.push_back(Piece {
                bytes: bytes.clone(),
                range,
                config,
                offset: self.offset,
                is_first,
            });
        }
        let used = kept.map_or(bytes.len(), |kept| kept - 1);
        self.held.extend(&bytes[used..]);
        (self.offset, self.is_first) = (self.offset + used as u64, is_end);
    }
}

/// Up to `size` bytes, since the file may have been cut short.
fn read(tracer: &Tracer, position: u64, size: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; size.min(tracer.file.metadata()?.len().saturating_sub(position)) as usize];
    tracer.file.read_exact_at(&mut bytes, position).map(|()| bytes)
}

/// Where a snapshot's new bytes start, if from its first PSB on it repeats the end of the last.
fn overlap(last: &[u8], next: &[u8]) -> Option<usize> {
    let first = find_psb(next, 0)?;
    let mut psbs = std::iter::successors(find_psb(last, 0), |psb| find_psb(last, psb + PSB.len()));
    psbs.find(|&psb| next[first..].starts_with(&last[psb..])).map(|psb| first + last.len() - psb)
}

/// A time that no step of the ring comes before.
pub(super) fn first_time(tracer: &Tracer, ring: &Ring) -> Option<u64> {
    let Extent { record, position } = ring.extents[0];
    let bytes = read(tracer, position, record.size.min(256)).ok()?;
    let (mut at, mut parser) = (find_psb(&bytes, 0)?, Parser::default());
    loop {
        match parser.parse(&bytes[at..]).ok()? {
            (Packet::Tsc(low), _) => {
                let tsc = low | record.reference & 0xff << 56;
                return (tsc <= record.reference).then(|| tracer.time(tsc));
            }
            (_, len) => at += len,
        }
    }
}
