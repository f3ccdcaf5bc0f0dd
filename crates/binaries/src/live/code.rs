//! Reads the code that a running process has generated, which it may not have described yet, or ever.

use std::fs::File;
use std::os::unix::fs::FileExt;

use foldhash::HashMap;

const PAGE: u64 = 4096;
/// The pages are forgotten when there are this many.
const MOST_PAGES: usize = 2048;

struct Page {
    /// It was read no sooner than this time of the recording.
    read_after: u64,
    bytes: Option<Box<[u8]>>,
}

/// Pages of running processes, each read after the sample that it is wanted for.
#[derive(Default)]
pub struct LiveCode {
    pages: HashMap<(i32, u64), Page>,
    /// The process and the time of the sample.
    sample: (i32, u64),
    /// A time of the recording that has passed.
    now: u64,
}

impl LiveCode {
    /// Turns to a sample, when the recording has come as far as `now`.
    pub fn turn_to(&mut self, pid: i32, time: u64, now: u64) {
        (self.sample, self.now) = ((pid, time), now.max(time));
    }

    /// The bytes from an address to the end of its page. Once the process has gone, they are as last seen.
    pub fn bytes_from(&mut self, address: u64) -> Option<&[u8]> {
        let ((pid, time), start) = (self.sample, address - address % PAGE);
        if self.pages.len() >= MOST_PAGES {
            self.pages.clear();
        }
        let page = self.pages.entry((pid, start)).or_insert(Page { read_after: 0, bytes: None });
        if page.read_after < time {
            let mut bytes = vec![0; PAGE as usize];
            let read =
                File::open(format!("/proc/{pid}/mem")).and_then(|file| file.read_exact_at(&mut bytes, start));
            (page.read_after, page.bytes) =
                (self.now, read.ok().map(|()| bytes.into()).or(page.bytes.take()));
        }
        Some(&page.bytes.as_ref()?[(address - start) as usize..])
    }
}
