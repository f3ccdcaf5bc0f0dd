//! The paths of a process's open files, followed through its calls.
//!
//! A path is forgotten on any doubt, so one that is known is the one that the descriptor was opened by.

use std::sync::Arc;

use foldhash::HashMap;

use crate::text::{AT_FDCWD, O_TMPFILE, text_at};
use crate::{Call, Table, strings};

// These are the same on every architecture that has a table.
const O_CLOEXEC: u64 = 0x8_0000;
const CLONE_FILES: u64 = 0x400;
const CLONE_THREAD: u64 = 0x1_0000;
const CLOSE_RANGE_UNSHARE: u64 = 2;
const CLOSE_RANGE_CLOEXEC: u64 = 4;

#[derive(Clone, Debug)]
struct File {
    path: Arc<[u8]>,
    survives_exec: bool,
}

/// One process's descriptors. A clone, as for a child, is cheap until either changes.
#[derive(Clone, Debug, Default)]
pub struct Descriptors {
    files: Arc<HashMap<i32, File>>,
    /// Whether they can change with no call in this process to show it.
    is_blind: bool,
}

impl Call {
    /// Whether [`Descriptors`] must be told of it.
    pub fn changes_descriptors(&self) -> bool {
        matches!(
            self.family,
            "open" | "openat" | "openat2" | "creat" | "close" | "close_range" | "dup" | "dup2" | "dup3"
        ) || matches!(
            self.family,
            "fcntl" | "ioctl" | "clone" | "unshare" | "io_uring_setup" | "io_uring_enter"
        )
    }
}

impl Descriptors {
    /// The path by which a descriptor was opened.
    #[inline]
    pub fn path(&self, descriptor: i32) -> Option<&[u8]> {
        self.files.get(&descriptor).map(|file| &*file.path)
    }

    /// Adds one that was found open.
    pub fn insert(&mut self, descriptor: i32, path: &[u8], flags: u64) {
        self.set(descriptor, Some(path.into()), flags & O_CLOEXEC == 0);
    }

    /// Forgets them all, since calls were lost.
    pub fn clear(&mut self) {
        self.files = Arc::default();
    }

    /// Closes those that an exec does.
    pub fn exec(&mut self) {
        Arc::make_mut(&mut self.files).retain(|_, file| file.survives_exec);
        self.is_blind = false;
    }

    fn set(&mut self, descriptor: i32, path: Option<Arc<[u8]>>, survives_exec: bool) {
        match path.filter(|_| !self.is_blind) {
            Some(path) => _ = Arc::make_mut(&mut self.files).insert(descriptor, File { path, survives_exec }),
            None if self.files.contains_key(&descriptor) => {
                _ = Arc::make_mut(&mut self.files).remove(&descriptor)
            }
            None => {}
        }
    }

    fn copy(&mut self, from: u64, to: i32, survives_exec: bool) {
        self.set(to, self.files.get(&(from as i32)).map(|file| file.path.clone()), survives_exec);
    }

    /// Notes the start of a call. Another thread may reuse a closed descriptor before `close` returns.
    pub fn enter(&mut self, call: &Call, values: &[u64; 6]) {
        let blinds = match call.family {
            "close" => return self.set(values[0] as i32, None, false),
            "close_range" => {
                let range = values[0] as u32..=values[1] as u32;
                Arc::make_mut(&mut self.files).retain(|descriptor, file| {
                    let is_named = range.contains(&(*descriptor as u32));
                    file.survives_exec &= !is_named;
                    !is_named || values[2] & CLOSE_RANGE_CLOEXEC != 0
                });
                values[2] & CLOSE_RANGE_UNSHARE != 0
            }
            "unshare" => values[0] & CLONE_FILES != 0,
            "clone" => {
                let place = call.arguments.iter().flatten().position(|(name, _)| *name == "clone_flags");
                let flags = values[place.unwrap_or(0)];
                (flags & CLONE_FILES == 0) != (flags & CLONE_THREAD == 0)
            }
            "io_uring_setup" | "io_uring_enter" => true,
            _ => false,
        };
        if blinds {
            *self = Self { is_blind: true, ..Self::default() };
        }
    }

    /// Notes the end of a call that succeeded. It has no `values` if its entry was not seen.
    pub fn exit(
        &mut self,
        table: &Table,
        call: &Call,
        values: Option<&[u64; 6]>,
        strings: &[(u64, Vec<u8>)],
        new: i32,
    ) {
        let Some(values) = values else {
            // What it put in this descriptor's place is not known.
            return if call.family.starts_with("dup") {
                self.set(new, None, false)
            };
        };
        let [first, second, third, ..] = values.map(|value| table.unsigned(value));
        let is = |set, name| table.constant(set, name) == Some(second as u32);
        let (folder, name, flags) = match call.family {
            "open" => (AT_FDCWD, first, second),
            "creat" => (AT_FDCWD, first, 0),
            "openat" => (first as i32, second, third),
            // Its flags are in memory.
            "openat2" => (first as i32, second, O_CLOEXEC),
            "dup2" if first as i32 == new => return,
            "dup" | "dup2" => return self.copy(first, new, true),
            "dup3" => return self.copy(first, new, third & O_CLOEXEC == 0),
            "fcntl" if is("fcntl", "DUPFD") => return self.copy(first, new, true),
            "fcntl" if is("fcntl", "DUPFD_CLOEXEC") => return self.copy(first, new, false),
            "fcntl" if is("fcntl", "SETFD") => return self.copy(first, first as i32, third & 1 == 0),
            "ioctl" if is("ioctl", "FIOCLEX") => return self.copy(first, first as i32, false),
            "ioctl" if is("ioctl", "FIONCLEX") => return self.copy(first, first as i32, true),
            _ => return,
        };
        let path = text_at(strings, name).filter(|_| flags & O_TMPFILE == 0);
        self.set(new, path.and_then(|path| self.join(folder, path)), flags & O_CLOEXEC == 0);
    }

    fn join(&self, folder: i32, name: &[u8]) -> Option<Arc<[u8]>> {
        if folder == AT_FDCWD || name.starts_with(b"/") {
            return Some(name.into());
        }
        let folder = self.path(folder).filter(|folder| folder.len() + name.len() < strings::LONGEST)?;
        Some([folder.strip_suffix(b"/").unwrap_or(folder), b"/", name].concat().into())
    }
}
