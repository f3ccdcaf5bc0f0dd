//! The `data.N` files of a directory, interleaved by time.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::Arc;

use ferf_abi::{ByteOrder, Chunk, Damage, Description};

use super::framer::CHUNK_SIZE;
use super::input::Input;
use super::stream::{Extras, Plan, Stream};
use crate::layout::data_file_number;

/// About how much is read ahead over all files, until each is down to the least.
const READ_AHEAD: usize = 4 << 20;
const LEAST_READ_SIZE: usize = 32 << 10;

/// Opens the directory's `data.N` files, in the order of their numbers.
pub fn plan_files(directory: &Path, order: ByteOrder) -> io::Result<Vec<Plan>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if let Some(number) = data_file_number(&entry.file_name()).filter(|_| entry.path().is_file()) {
            files.push((number, entry.file_name()));
        }
    }
    files.sort();
    let read_size = (READ_AHEAD / files.len().max(1)).clamp(LEAST_READ_SIZE, CHUNK_SIZE);
    let plan = |(_, name): (u32, std::ffi::OsString)| {
        let file = File::open(directory.join(&name))?;
        let size = file.metadata()?.len();
        let plan = Plan::new(Input::file(Arc::new(file), 0..size), order, 0);
        Ok(Plan { read_size, drops_rounds: true, name: Some(name.display().to_string()), ..plan })
    };
    files.into_iter().map(plan).collect()
}

struct Lane {
    stream: Stream,
    next: Chunk,
    /// The time of the first dated record in `next`. `None` until that is filled.
    time: Option<u64>,
}

pub struct Interleaver {
    lanes: Vec<Lane>,
}

impl Interleaver {
    pub fn new(plans: &[Plan]) -> Self {
        let lane = |plan: &Plan| Lane {
            stream: Stream::new(plan.clone(), Vec::new()),
            next: Chunk::default(),
            time: None,
        };
        Self { lanes: plans.iter().map(lane).collect() }
    }

    pub fn remaining(&self) -> u64 {
        self.lanes.iter().filter_map(|lane| lane.stream.remaining()).sum()
    }

    /// Hands over the chunk that starts earliest. A damaged file is dropped, and the first damage noted.
    pub fn fill(
        &mut self,
        chunk: &mut Chunk,
        description: &Description,
        extras: Extras,
        damage: &mut Option<Damage>,
    ) -> bool {
        self.lanes.retain_mut(|lane| {
            if lane.time.is_none() && has_records(lane.stream.fill(&mut lane.next, extras), damage) {
                let mut times =
                    lane.next.records(description.order).map(|(_, record)| description.events.time(&record));
                lane.time = Some(times.find(|&time| time != 0).unwrap_or(0));
            }
            lane.time.is_some()
        });
        let Some(earliest) = self.lanes.iter_mut().min_by_key(|lane| lane.time) else { return false };
        std::mem::swap(chunk, &mut earliest.next);
        earliest.time = None;
        true
    }
}

/// Whether a fill gave records. Its damage is noted, unless there was some before.
pub fn has_records(filled: Result<bool, Damage>, first_damage: &mut Option<Damage>) -> bool {
    filled.unwrap_or_else(|damage| {
        first_damage.get_or_insert(damage);
        false
    })
}
