//! Decides which records go to which file: all to one, only the latest, or a series of files that each stand alone.

use std::collections::VecDeque;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, mem, thread};

use ferf_abi::bpf::Catalog;
use ferf_abi::{ByteOrder, EventSet, Record, RecordType, Records, Sideband, printable};
use ferf_capture::{CUT, Survivors};
use ferf_host::Stop;

use super::output::Recording;
use super::retention::Switch;
use super::{Args, say};

const ORDER: ByteOrder = ByteOrder::NATIVE;
/// Records are written once this many bytes wait, and at the end of each batch.
const PIECE: usize = 256 << 10;

/// What the files came to.
#[derive(Default)]
pub struct Written {
    /// The file, or the pattern of their names.
    pub path: PathBuf,
    pub samples: u64,
    pub bytes: u64,
}

/// What a series needs from outside.
pub struct Setup<'a> {
    pub args: &'a Args,
    pub path: &'a Path,
    /// As the files describe them.
    pub events: EventSet,
    /// How many bytes of the latest records to keep, if not all.
    pub window: Option<usize>,
    /// Starts a file at `path`.
    pub create: &'a (dyn Fn() -> io::Result<Recording> + Sync),
    pub stop: Stop,
}

/// The file that is being written.
struct Part {
    /// Until it is complete.
    recording: Option<Recording>,
    waiting: Vec<u8>,
    /// Its size, without what waits.
    size: u64,
    sample_times: Option<(u64, u64)>,
    /// Losses that it tells of, by event.
    lost: Vec<u64>,
    /// The programs that its records describe, for its feature sections.
    bpf: Catalog,
}

/// Takes a recording's records in order.
pub struct Series<'a> {
    setup: Setup<'a>,
    part: Part,
    /// Follows the records that have been written or dropped, if a file may have to do without them.
    survivors: Option<Survivors>,
    /// The records of the window, from `oldest` on.
    held: Vec<u8>,
    oldest: usize,
    /// During the round after a cut, the records for the next file. Those that name samples still go to this
    /// one, since a sample can be read a round before its mapping.
    deferred: Option<Vec<u8>>,
    /// Losses that earlier files told of, or that fell out of the window.
    lost_elsewhere: Vec<u64>,
    is_full: bool,
    finished: VecDeque<PathBuf>,
    written: Written,
}

impl Part {
    fn create(setup: &Setup<'_>) -> io::Result<Self> {
        let (recording, lost) = ((setup.create)()?, vec![0; setup.events.len()]);
        Ok(Self {
            size: recording.size(setup.path),
            recording: Some(recording),
            waiting: Vec::new(),
            sample_times: None,
            lost,
            bpf: Catalog::default(),
        })
    }
}

impl<'a> Series<'a> {
    pub fn create(setup: Setup<'a>) -> io::Result<Self> {
        let is_partial = setup.window.is_some() || setup.args.retention.switch_output.is_some();
        Ok(Self {
            part: Part::create(&setup)?,
            survivors: is_partial.then(|| Survivors::new(setup.events.clone())),
            held: Vec::new(),
            oldest: 0,
            deferred: None,
            lost_elsewhere: vec![0; setup.events.len()],
            is_full: false,
            finished: VecDeque::new(),
            written: Written::default(),
            setup,
        })
    }

    /// Appends whole records.
    pub fn write(&mut self, records: &[u8]) -> io::Result<()> {
        for (_, record) in Records::new(records, ORDER) {
            match &mut self.deferred {
                Some(deferred) if !Survivors::is_naming(record.kind) => {
                    deferred.extend_from_slice(record.bytes)
                }
                _ => self.keep(&record)?,
            }
            if record.kind == RecordType::FINISHED_ROUND {
                if let Some(deferred) = self.deferred.take() {
                    self.switch(&deferred)?;
                }
                if self.is_due(&record)? {
                    self.deferred = Some(Vec::new());
                }
            }
        }
        self.flush()
    }

    /// Appends an AUXTRACE record and its piece of trace. A trace has one file, and no window.
    pub fn write_trace(&mut self, record: &[u8], trace: &[u8]) -> io::Result<()> {
        if let Some(recording) = self.part.recording.as_mut().filter(|_| !self.is_full) {
            recording.write_trace(record, trace)?;
            self.part.size = recording.size(self.setup.path);
        }
        self.check_size()
    }

    /// Completes the last file.
    pub fn finish(mut self) -> io::Result<Written> {
        let deferred = self.deferred.take().unwrap_or_default();
        let kept = Records::new(&deferred, ORDER).try_for_each(|(_, record)| self.keep(&record));
        kept.and(self.close()).map(|()| self.written)
    }

    fn close(&mut self) -> io::Result<()> {
        let (args, path, emptied) = (self.setup.args, self.setup.path, self.empty_window());
        let Some(recording) = self.part.recording.take() else { return emptied };
        self.written.bytes += emptied.and(recording.finish(path, self.part.sample_times, &self.part.bpf))?;
        self.written.path = path.into();
        if args.retention.switch_output.is_some() {
            self.written.path.add_extension("<timestamp>");
            retire(args, &mut self.finished, &stamp(path)?);
        }
        Ok(())
    }

    fn is_due(&mut self, round: &Record<'_>) -> io::Result<bool> {
        Ok(match self.setup.args.retention.switch_output.filter(|_| !self.is_full) {
            None => false,
            Some(_) if round.misc == CUT => true,
            Some(Switch::Size(size)) => {
                self.flush()?;
                self.part.size >= size && self.part.sample_times.is_some()
            }
            Some(_) => false,
        })
    }

    fn switch(&mut self, deferred: &[u8]) -> io::Result<()> {
        self.close()?;
        let done = mem::replace(&mut self.part, Part::create(&self.setup)?);
        self.lost_elsewhere.iter_mut().zip(done.lost).for_each(|(total, lost)| *total += lost);
        if self.setup.window.is_none() {
            self.introduce();
        }
        Records::new(deferred, ORDER).try_for_each(|(_, record)| self.keep(&record))
    }

    /// Starts a file with the names that its records rely on.
    fn introduce(&mut self) {
        let records = self.survivors.as_ref().map(Survivors::records).unwrap_or_default();
        Records::new(&records, ORDER).for_each(|(_, record)| _ = self.part.bpf.note(&record));
        self.part.waiting.extend(records);
    }

    fn keep(&mut self, record: &Record<'_>) -> io::Result<()> {
        let Some(window) = self.setup.window else { return self.store(record) };
        self.held.extend_from_slice(record.bytes);
        while self.held.len() - self.oldest > window
            && let Ok(dropped) = Record::parse(&self.held[self.oldest..], ORDER)
        {
            self.oldest += dropped.bytes.len();
            self.survivors.iter_mut().for_each(|survivors| survivors.note(&dropped));
            count_loss(&self.setup.events, &dropped, &mut self.lost_elsewhere);
        }
        if self.oldest > window / 2 {
            self.held.drain(..mem::take(&mut self.oldest));
        }
        Ok(())
    }

    fn empty_window(&mut self) -> io::Result<()> {
        if self.setup.window.is_some() {
            self.introduce();
            let (held, oldest) = (mem::take(&mut self.held), mem::take(&mut self.oldest));
            Records::new(&held[oldest..], ORDER).try_for_each(|(_, record)| self.store(&record))?;
        }
        self.flush()
    }

    /// Writes what waits if that is enough, and ends the session at the limit.
    fn check_size(&mut self) -> io::Result<()> {
        let limit =
            self.setup.args.retention.max_size().filter(|_| self.setup.window.is_none() && !self.is_full);
        let waiting = self.part.waiting.len();
        if waiting >= PIECE || limit.is_some_and(|limit| self.part.size + waiting as u64 >= limit) {
            self.flush()?;
            if limit.is_some_and(|limit| self.part.size >= limit) {
                let kib = self.part.size >> 10;
                say(
                    self.setup.args,
                    &format!("[ ferf record: size limit reached ({kib} KB), stopping session ]"),
                );
                self.is_full = true;
                self.setup.stop.raise();
            }
        }
        Ok(())
    }

    fn store(&mut self, record: &Record<'_>) -> io::Result<()> {
        self.check_size()?;
        self.survivors.iter_mut().for_each(|survivors| survivors.note(record));
        let (events, part) = (&self.setup.events, &mut self.part);
        match record.kind {
            RecordType::SAMPLE | RecordType::SWITCH | RecordType::SWITCH_CPU_WIDE if self.is_full => {
                return Ok(());
            }
            RecordType::SAMPLE => {
                let time = events.time(record);
                let (first, last) = part.sample_times.unwrap_or((time, time));
                part.sample_times = Some((first.min(time), last.max(time)));
                self.written.samples += 1;
            }
            RecordType::LOST_SAMPLES => {
                // The recording's total, of which this file answers only for its share.
                if let (Ok(Some(Sideband::LostSamples { lost })), Ok((event, trailer))) =
                    (Sideband::parse(record), events.sample_id(record))
                    && trailer.time == 0
                {
                    let share =
                        Sideband::LostSamples { lost: lost.saturating_sub(self.lost_elsewhere[event]) };
                    let _ = share.write(&trailer, &events[event].attr, ORDER, &mut part.waiting);
                    return Ok(());
                }
            }
            RecordType::HEADER_FEATURE => _ = part.bpf.note(record),
            _ => count_loss(events, record, &mut part.lost),
        }
        part.waiting.extend_from_slice(record.bytes);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        let part = &mut self.part;
        if let Some(recording) = part.recording.as_mut().filter(|_| !part.waiting.is_empty()) {
            let written = recording.write(&part.waiting);
            part.waiting.clear();
            part.size = recording.size(self.setup.path);
            written?;
        }
        Ok(())
    }
}

fn count_loss(events: &EventSet, record: &Record<'_>, totals: &mut [u64]) {
    if let Ok(Some(Sideband::Lost { id, lost })) = Sideband::parse(record) {
        totals[events.index_of_id(id).unwrap_or(0)] += lost;
    }
}

/// Renames a finished file after the local time, to a hundredth of a second, as perf does.
fn stamp(path: &Path) -> io::Result<PathBuf> {
    loop {
        let now = jiff::Zoned::now();
        let stamped = path.with_added_extension(format!(
            "{}{:02}",
            now.strftime("%Y%m%d%H%M%S"),
            now.millisecond() / 10
        ));
        if fs::symlink_metadata(&stamped).is_err() {
            return fs::rename(path, &stamped).map(|()| stamped);
        }
        thread::sleep(Duration::from_millis(10));
    }
}

/// Announces a finished file, and removes those of this recording that are now too old.
fn retire(args: &Args, finished: &mut VecDeque<PathBuf>, newest: &Path) {
    if let Some(most) = args.retention.switch_max_files.filter(|&most| most > 0) {
        finished.push_back(newest.into());
        // Whoever watches the folder may have taken one away already.
        finished.drain(..finished.len().saturating_sub(most)).for_each(|old| _ = fs::remove_file(old));
    }
    say(args, &format!("[ ferf record: Dump {} ]", printable(newest.as_os_str().as_bytes())));
}
