//! The bytes of one file or pipe, in order.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

/// Clones of a file's input read independently; those of a pipe's would not.
#[derive(Clone)]
pub struct Input {
    file: Arc<File>,
    /// What is left to read of a regular file. `None` for a pipe.
    unread: Option<Range<u64>>,
}

impl Input {
    pub fn file(file: Arc<File>, range: Range<u64>) -> Self {
        Self { file, unread: Some(range) }
    }

    pub fn pipe(file: Arc<File>) -> Self {
        Self { file, unread: None }
    }

    pub fn handle(&self) -> Arc<File> {
        self.file.clone()
    }

    /// The number of bytes left, if it is known.
    pub fn remaining(&self) -> Option<u64> {
        self.unread.as_ref().map(|unread| unread.end.saturating_sub(unread.start))
    }

    /// Passes over `count` bytes. False if there were fewer.
    pub fn skip(&mut self, count: u64) -> io::Result<bool> {
        let (Some(remaining), Some(unread)) = (self.remaining(), &mut self.unread) else {
            return Ok(io::copy(&mut self.take(count), &mut io::sink())? == count);
        };
        unread.start += count.min(remaining);
        Ok(count <= remaining)
    }

    fn read_once(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (Some(remaining), Some(unread)) = (self.remaining(), &mut self.unread) else {
            return (&*self.file).read(buffer);
        };
        let wanted = remaining.min(buffer.len() as u64) as usize;
        let count = if wanted == 0 { 0 } else { self.file.read_at(&mut buffer[..wanted], unread.start)? };
        unread.start += count as u64;
        Ok(count)
    }
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.read_once(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        }
    }
}
