//! Writes a recording in any form.

mod data;
mod head;
mod place;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};

pub use data::DataFile;
use ferf_abi::{ByteOrder, Event, SampleType};
pub use place::Replacement;

use crate::Features;
use crate::features::{Compression, EventDescriptions, GroupDescription};
use crate::layout::{FileHeader, MAIN_FILE};

/// Where a recording goes.
#[derive(Clone, Copy, Debug)]
pub enum Output<'a> {
    /// A file of mode 0600; one that exists is kept as `.old`. A FIFO or a device gets the pipe form.
    File(&'a Path),
    /// A directory, to which [`Writer::add_file`] adds files.
    Directory(&'a Path),
    /// Standard output, in the pipe form.
    Stdout,
}

/// Why a recording cannot be started.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say what each is")]
pub enum WriteError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{} exists and is not a recording; move it, or choose another name", .0.display())]
    InTheWay(PathBuf),
    #[error("{event} is open {ids} times, which is more than the pipe form can describe; record to a file")]
    TooManyIds { event: String, ids: usize },
}

/// A recording that is being written. One that is never finished can still be read.
pub struct Writer {
    main: DataFile,
    order: ByteOrder,
    features: Features,
    /// `None` in the pipe form.
    header: Option<FileHeader>,
    start_size: u64,
    /// The directory, and how many files have been added to it.
    directory: Option<(PathBuf, u32)>,
}

impl Writer {
    /// Writes the events and the features known so far. `compression` is a zstd level.
    ///
    /// The features that follow from the arguments are filled in: event names, groups, branch stacks,
    /// compression and the directory's version.
    pub fn create(
        output: Output<'_>,
        order: ByteOrder,
        events: &[Event],
        mut features: Features,
        compression: Option<i32>,
    ) -> Result<Self, WriteError> {
        describe_events(events, &mut features);
        features.compression = compression.map(|level| Compression {
            method: Compression::ZSTD,
            level,
            buffer_size: data::INFLATED_ROOM,
            ..Compression::default()
        });
        let (mut file, directory) = match output {
            Output::File(path) => (place::create_file(path)?, None),
            Output::Directory(path) => (place::create_directory(path)?, Some((path.into(), 0))),
            Output::Stdout => (File::from(io::stdout().as_fd().try_clone_to_owned()?), None),
        };
        features.directory_version = directory.as_ref().map(|_| 1);
        let kind = file.metadata()?.file_type();
        let (header, start) =
            if matches!(output, Output::Stdout) || !(kind.is_file() || kind.is_block_device()) {
                (None, head::pipe_start(events, &features, order)?)
            } else {
                let (header, start) = head::file_start(events, &features, order);
                (Some(header), start)
            };
        file.write_all(&start)?;
        let main = DataFile::new(file, order, compression)?;
        Ok(Self { main, order, features, header, start_size: start.len() as u64, directory })
    }

    /// Appends whole records. They have reached the kernel when this returns.
    pub fn write(&mut self, records: &[u8]) -> io::Result<()> {
        self.main.write(records)
    }

    /// Appends an AUXTRACE record and the piece of trace that it announces, padding included.
    pub fn write_trace(&mut self, record: &[u8], trace: &[u8]) -> io::Result<()> {
        let place = (self.size(), record.len() as u64);
        self.main.write_plain(record)?;
        self.main.write_plain(trace)?;
        if self.header.is_some() {
            self.features.auxtrace_index.get_or_insert_default().0.push(place);
        }
        Ok(())
    }

    /// The size of the main file so far.
    pub fn size(&self) -> u64 {
        self.start_size + self.main.written
    }

    /// Adds the next `data.N` file to a directory, for another thread to fill.
    pub fn add_file(&mut self) -> io::Result<DataFile> {
        let (directory, count) = self.directory.as_mut().ok_or(io::ErrorKind::NotADirectory)?;
        let file = place::create_private(&directory.join(format!("{MAIN_FILE}.{count}")))?;
        *count += 1;
        DataFile::new(
            file,
            self.order,
            self.features.compression.as_ref().map(|compression| compression.level),
        )
    }

    /// The features that [`Self::finish`] writes, for adding build ids and sample times.
    ///
    /// A pipe has sent its features already, and takes only the build ids.
    pub fn features_mut(&mut self) -> &mut Features {
        &mut self.features
    }

    /// Completes the recording, and returns the size of its main file.
    ///
    /// After a failed write it is left unfinished, since readers take all the records of such a file.
    pub fn finish(mut self) -> io::Result<u64> {
        let Some(mut header) = self.header.filter(|_| !self.main.has_failed) else {
            self.main.write(&head::piped_build_ids(&self.features, self.order))?;
            return Ok(self.size());
        };
        if let Some(compression) = &mut self.features.compression {
            compression.ratio = (self.main.received as f64 / self.main.written.max(1) as f64).round() as u32;
        }
        header.data.size = self.main.written;
        let (listed, table) = head::feature_table(&self.features, header.data.end(), self.order);
        header.features = listed;
        // The header goes first: a file that stops here lacks features, where otherwise it would have
        // a table that reads as records.
        self.main.file.write_all_at(&head::file_header(&header, self.order), 0)?;
        self.main.file.write_all_at(&table, header.data.end())?;
        Ok(header.data.end() + table.len() as u64)
    }
}

fn describe_events(events: &[Event], features: &mut Features) {
    let group = |(event, leader): (&Event, u32)| {
        let group = event.group.as_ref().filter(|group| group.members > 1)?;
        let name = group.name.as_deref().unwrap_or(GroupDescription::NO_NAME).into();
        Some(GroupDescription { name, leader, members: group.members as u32 })
    };
    let groups: Vec<_> = events.iter().zip(0..).filter_map(group).collect();
    features.groups = Some(groups).filter(|groups| !groups.is_empty());
    features.events = Some(EventDescriptions(events.to_vec()));
    let has_branches = events.iter().any(|event| event.attr.sample_type.contains(SampleType::BRANCH_STACK));
    features.branch_stack = has_branches.then_some(());
}
