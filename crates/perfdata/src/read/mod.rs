//! Opens a recording in any form, and delivers its records.

mod describe;
mod directory;
mod event_name;
mod file;
mod framer;
mod header;
mod input;
mod pipe;
mod stream;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use directory::{Interleaver, has_records};
use ferf_abi::{ByteOrder, Chunk, Damage, Description, Event, EventSet, Source};
pub use header::{Form, Header, Warning};
use input::Input;
use stream::{Extras, Plan, Stream};

use crate::layout::{MAGIC, MAIN_FILE, OLD_MAGIC, PIPE_HEADER_SIZE};

/// The most that is held in memory of one section, or of the header records of a pipe.
const SECTION_LIMIT: u64 = 256 << 20;

/// Why nothing can be read of a recording.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say what each is")]
pub enum OpenError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is empty")]
    Empty,
    #[error("it is not a perf.data recording")]
    NotARecording,
    #[error("it is a directory without a `{MAIN_FILE}` file")]
    NoMainFile,
    #[error("it is damaged {0}")]
    Damaged(Damage),
}

impl OpenError {
    fn damaged(offset: u64, cause: impl Into<String>) -> Self {
        Self::Damaged(Damage { offset, cause: cause.into() })
    }
}

/// What every pass over a recording shares.
#[derive(Clone)]
struct Recording {
    header: Header,
    description: Description,
    main: Plan,
    /// The `data.N` files of a directory.
    others: Vec<Plan>,
}

/// A recording, open for reading.
pub struct Reader {
    recording: Arc<Recording>,
    /// `None` once it has ended.
    main: Option<Stream>,
    others: Interleaver,
    damage: Option<Damage>,
    extras: Extras,
}

impl Reader {
    /// Opens a file, a directory or a FIFO.
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        if !path.is_dir() {
            return Self::from_file(File::open(path)?);
        }
        let main = Some(path.join(MAIN_FILE)).filter(|main| main.is_file()).ok_or(OpenError::NoMainFile)?;
        let (mut recording, _) = Recording::open(File::open(main)?)?;
        recording.header.form = Form::Directory;
        recording.others = directory::plan_files(path, recording.header.order)?;
        if !recording.others.is_empty() {
            (recording.main.drops_rounds, recording.main.name) = (true, Some(MAIN_FILE.into()));
        }
        Ok(Self::start(Arc::new(recording), Vec::new()))
    }

    /// Reads standard input.
    pub fn stdin() -> Result<Self, OpenError> {
        Self::from_file(io::stdin().as_fd().try_clone_to_owned()?.into())
    }

    /// Reads an open file or pipe.
    pub fn from_file(file: File) -> Result<Self, OpenError> {
        let (recording, read_ahead) = Recording::open(file)?;
        Ok(Self::start(Arc::new(recording), read_ahead))
    }

    /// The layout, the feature sections, and warnings about them.
    pub fn header(&self) -> &Header {
        &self.recording.header
    }

    /// Delivers each compressed record too, in a chunk before its contents, so that it can be counted or shown.
    pub fn show_compressed_records(&mut self) {
        self.extras.compressed_records = true;
    }

    /// Delivers the bytes that follow each AUXTRACE record, in [`Chunk::trace`]. They are otherwise skipped.
    pub fn deliver_traces(&mut self) {
        self.extras.traces = true;
    }

    /// The file that holds the records, at the offsets that chunks give. A pipe, of which nothing must have been
    /// read yet, is first copied to a nameless file, and can then be reopened.
    pub fn make_seekable(&mut self) -> Result<Arc<File>, OpenError> {
        let Recording { main: plan, header, .. } = &*self.recording;
        if let Some(stream) = self.main.as_ref().filter(|_| plan.input.remaining().is_none()) {
            let mut start = Vec::new();
            ferf_abi::Writer::new(&mut start, header.order)
                .u64(MAGIC)
                .u64(PIPE_HEADER_SIZE)
                .bytes(stream.held());
            *self = Self { extras: self.extras, ..Self::from_file(spool(&start, &mut plan.input.clone())?)? };
        }
        Ok(self.recording.main.input.handle())
    }

    /// Appends events to the description, for samples that are made up. Those with no name get their attr's.
    pub fn add_events(&mut self, added: Vec<Event>) {
        let events = &mut Arc::make_mut(&mut self.recording).description.events;
        let named = |event: Event| match &*event.name {
            "" => Event { name: event_name::derive_name(&event.attr), ..event },
            _ => event,
        };
        *events = EventSet::new(events.iter().cloned().chain(added.into_iter().map(named)).collect());
    }

    fn start(recording: Arc<Recording>, read_ahead: Vec<u8>) -> Self {
        let main = Some(Stream::new(recording.main.clone(), read_ahead));
        Self {
            main,
            others: Interleaver::new(&recording.others),
            recording,
            damage: None,
            extras: Extras::default(),
        }
    }
}

impl Source for Reader {
    fn description(&self) -> &Description {
        &self.recording.description
    }

    fn fill(&mut self, chunk: &mut Chunk) -> Result<bool, Damage> {
        if let Some(main) = &mut self.main {
            if has_records(main.fill(chunk, self.extras), &mut self.damage) {
                return Ok(true);
            }
            self.main = None;
        }
        if self.others.fill(chunk, &self.recording.description, self.extras, &mut self.damage) {
            return Ok(true);
        }
        chunk.filled = 0..0;
        self.damage.take().map_or(Ok(false), Err)
    }

    fn reopen(&self) -> Option<Box<dyn Source>> {
        self.recording.main.input.remaining()?;
        let fresh = Self::start(Arc::clone(&self.recording), Vec::new());
        Some(Box::new(Self { extras: self.extras, ..fresh }))
    }

    fn progress(&self) -> Option<f64> {
        let plans = self.recording.others.iter().chain([&self.recording.main]);
        let total = plans.map(|plan| plan.input.remaining()).sum::<Option<u64>>()?;
        let remaining = self.main.as_ref().and_then(Stream::remaining).unwrap_or(0) + self.others.remaining();
        Some(1.0 - remaining as f64 / total.max(1) as f64)
    }
}

impl Recording {
    /// Also returns the records that were taken from a pipe to describe it.
    fn open(file: File) -> Result<(Self, Vec<u8>), OpenError> {
        let (metadata, file) = (file.metadata()?, Arc::new(file));
        let (size, is_regular) = (metadata.len(), metadata.is_file());
        let mut input =
            if is_regular { Input::file(Arc::clone(&file), 0..size) } else { Input::pipe(Arc::clone(&file)) };
        let mut start = Vec::new();
        (&mut input).take(PIPE_HEADER_SIZE).read_to_end(&mut start)?;
        let mut header = Header { modified: metadata.modified().ok(), ..identify(&start)? };
        let order = header.order;

        let (events, main, read_ahead) = if header.form == Form::Pipe {
            let plan = Plan::new(input.clone(), order, PIPE_HEADER_SIZE);
            let (events, read_ahead) = pipe::read_header(&mut input, &mut header)?;
            (events, plan, if is_regular { Vec::new() } else { read_ahead })
        } else if is_regular {
            let (events, declared_end) =
                file::Sections { file: &file, size, order }.read_header(&mut header)?;
            let input = Input::file(file, header.data_offset..declared_end.unwrap_or(size).min(size));
            (events, Plan { declared_end, ..Plan::new(input, order, header.data_offset) }, Vec::new())
        } else {
            return Self::open(spool(&start, &mut input)?);
        };
        let description = describe::describe(events, &mut header);
        Ok((Self { header, description, main, others: Vec::new() }, read_ahead))
    }
}

/// A file's features come last, so one that arrives through a pipe is first copied to a nameless file.
fn spool(start: &[u8], rest: &mut Input) -> io::Result<File> {
    let mut copy = || {
        let mut file = tempfile::tempfile()?;
        file.write_all(start)?;
        io::copy(rest, &mut file).map(|_| file)
    };
    copy().map_err(|error| {
        io::Error::new(
            error.kind(),
            format!("it cannot be copied from the pipe to a file in $TMPDIR: {error}"),
        )
    })
}

/// Tells the byte order, the version and the form from the magic number and the header's size.
fn identify(start: &[u8]) -> Result<Header, OpenError> {
    let (magic, size) = match start.split_first_chunk() {
        Some((magic, size)) => (*magic, size),
        None if start.is_empty() => return Err(OpenError::Empty),
        None => return Err(OpenError::NotARecording),
    };
    let (order, version) = match magic {
        _ if magic == MAGIC.to_le_bytes() => (ByteOrder::Little, 1),
        _ if magic == MAGIC.to_be_bytes() => (ByteOrder::Big, 1),
        // The header's size is small, so its first byte shows the order.
        _ if &magic == OLD_MAGIC => {
            (if size.first() == Some(&0) { ByteOrder::Big } else { ByteOrder::Little }, 0)
        }
        _ => return Err(OpenError::NotARecording),
    };
    let size = ferf_abi::Reader::new(size, order).u64();
    let size = size.map_err(|_| OpenError::damaged(8, "it ends inside its header"))?;
    let form = if size == PIPE_HEADER_SIZE { Form::Pipe } else { Form::File };
    Ok(Header { form, order, version, ..Header::default() })
}
