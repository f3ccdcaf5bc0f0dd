//! The files that name a binary, in the form in which a cache or an archive takes them.

use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use crate::elf::Elf;
use crate::search::{self, RECORDED_ID_LEN, hex};

/// The files that an entry of the cache may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Member {
    /// A program, library, module or vmlinux.
    Elf,
    /// Its separate debug file.
    Debug,
    /// The vDSO.
    Vdso,
    /// The kernel's symbol list.
    Kallsyms,
    /// The perf map of a process in a container. perf has no such member.
    PerfMap,
}

impl Member {
    pub(crate) const ALL: [Self; 5] = [Self::Elf, Self::Debug, Self::Vdso, Self::Kallsyms, Self::PerfMap];

    pub(crate) fn file_name(self) -> &'static str {
        match self {
            Self::Elf => "elf",
            Self::Debug => "debug",
            Self::Vdso => "vdso",
            Self::Kallsyms => "kallsyms",
            Self::PerfMap => "map",
        }
    }

    pub(crate) fn is_elf(self) -> bool {
        matches!(self, Self::Elf | Self::Debug | Self::Vdso)
    }
}

/// A place in the cache: `NAME/BUILD_ID/MEMBER`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot {
    name: PathBuf,
    pub(crate) build_id: Vec<u8>,
    pub(crate) member: Member,
}

impl Slot {
    /// `name` is the recorded path. Whatever it holds, the slot is inside the cache.
    pub(crate) fn new(name: &Path, build_id: &[u8], member: Member) -> Self {
        let name = search::undeleted(name).unwrap_or(name);
        Self {
            name: name.components().filter(|part| matches!(part, Component::Normal(_))).collect(),
            build_id: build_id[..build_id.len().min(RECORDED_ID_LEN)].to_vec(),
            member,
        }
    }

    /// The slot at a path relative to the cache, if it has that form.
    pub fn parse(path: &Path) -> Option<Self> {
        let member = Member::ALL.into_iter().find(|member| path.ends_with(member.file_name()))?;
        let folder = path.parent()?;
        Some(Self::new(folder.parent()?, &search::unhex(folder.file_name()?.to_str()?)?, member))
    }

    pub(crate) fn folder(&self) -> PathBuf {
        self.name.join(hex(&self.build_id))
    }

    /// The file's path, relative to the cache.
    pub fn path(&self) -> PathBuf {
        self.folder().join(self.member.file_name())
    }

    /// The symbolic link by which the entry is found, relative to the cache, and what it holds.
    pub fn link(&self) -> (PathBuf, PathBuf) {
        (search::build_id_path("".as_ref(), &self.build_id, ""), Path::new("../..").join(self.folder()))
    }
}

enum Contents {
    Elf(Arc<Elf>),
    Text(Vec<u8>),
}

/// A file, and where in a cache it belongs.
pub struct Item {
    /// Its place.
    pub slot: Slot,
    contents: Contents,
}

impl Item {
    pub(crate) fn elf(slot: Slot, elf: Arc<Elf>) -> Self {
        Self { slot, contents: Contents::Elf(elf) }
    }

    pub(crate) fn text(slot: Slot, text: Vec<u8>) -> Self {
        Self { slot, contents: Contents::Text(text) }
    }

    fn bytes(&self) -> &[u8] {
        match &self.contents {
            Contents::Elf(elf) => elf.bytes(),
            Contents::Text(text) => text,
        }
    }

    /// Its size in bytes.
    pub fn size(&self) -> u64 {
        self.bytes().len() as u64
    }

    /// Whether it is a debug file that a package has installed, and that no rebuild will change.
    pub fn is_packaged_debug_file(&self) -> bool {
        matches!(&self.contents, Contents::Elf(elf) if elf.path.starts_with(search::DEBUG_ROOT))
    }

    /// Reads it. The last read fails if the file was rewritten in the meantime.
    pub fn reader(&self) -> impl Read + '_ {
        ItemReader { item: self, position: 0 }
    }
}

struct ItemReader<'a> {
    item: &'a Item,
    position: usize,
}

impl Read for ItemReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        /// How much of a file is read before its pages are let go, so that a copy takes no memory.
        const RESIDENT: usize = 1 << 20;
        let (bytes, before) = (self.item.bytes(), self.position);
        let len = (&bytes[before..]).read(buffer)?;
        self.position += len;
        if let Contents::Elf(elf) = &self.item.contents {
            let is_at_end = self.position == bytes.len();
            if is_at_end && (elf.is_damaged() || !search::is_build(elf, &self.item.slot.build_id)) {
                return Err(io::Error::other("it changed while it was being copied"));
            }
            if is_at_end || before / RESIDENT != self.position / RESIDENT {
                elf.release_pages(before - before % RESIDENT..self.position);
            }
        }
        Ok(len)
    }
}
