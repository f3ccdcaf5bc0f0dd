//! Functions that were compiled while the machine ran, by a runtime or by the kernel, and have no file.

mod elf;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

pub use self::elf::GeneratedElf;
use crate::{Code, Machine, Missing, SourceFrame, Symbol};

/// The source of the code from one offset in a function up to the next line's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GeneratedLine {
    /// The distance from the function's first byte.
    pub offset: u64,
    /// The source file's path, as the compiler wrote it down.
    pub file: Arc<str>,
    /// The line; zero for code that the compiler ties to none.
    pub line: u32,
    /// What the line says, if the compiler kept that.
    pub text: Option<Arc<str>>,
}

/// A function's unwind tables. Their pointers are relative, and hold only at [`GeneratedBody::unwind_offset`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GeneratedUnwind {
    /// The contents of `.eh_frame`.
    pub eh_frame: Vec<u8>,
    /// The contents of `.eh_frame_hdr`, which follows `.eh_frame` directly.
    pub eh_frame_hdr: Vec<u8>,
    /// Whether the process had them at that place too. If not, another function may be there.
    pub is_mapped: bool,
}

/// All that is known of a generated function, apart from its name and place.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GeneratedBody {
    /// The machine code.
    pub code: Vec<u8>,
    /// Its lines. [`GeneratedFunction::body`] gives them by offset, and only those that are within the code.
    pub lines: Vec<GeneratedLine>,
    /// How to unwind through it.
    pub unwind: Option<GeneratedUnwind>,
}

impl GeneratedBody {
    /// The distance from the function's first byte to its `.eh_frame`.
    pub fn unwind_offset(&self) -> u64 {
        self.code.len().next_multiple_of(8) as u64
    }
}

type Loader = Box<dyn Fn() -> Result<GeneratedBody, Missing> + Send + Sync>;

/// One generated function. Its offsets are the addresses at which it was first placed.
pub struct GeneratedFunction {
    /// Its name, as it is shown.
    pub name: Arc<str>,
    /// Its first byte.
    pub address: u64,
    /// The length of its code.
    pub size: u64,
    /// What it was compiled for.
    pub machine: Machine,
    /// The `e_flags` of that machine's ELF files, if the recording states them.
    pub elf_flags: Option<u32>,
    load: Loader,
    body: OnceLock<Result<Box<GeneratedBody>, Missing>>,
}

impl GeneratedFunction {
    /// Describes a function. Few are ever sampled, so `load` runs only once the code or a line is wanted.
    pub fn new(
        name: Arc<str>,
        address: u64,
        size: u64,
        machine: Machine,
        load: impl Fn() -> Result<GeneratedBody, Missing> + Send + Sync + 'static,
    ) -> Self {
        Self { name, address, size, machine, elf_flags: None, load: Box::new(load), body: OnceLock::new() }
    }

    /// Its code, lines and unwind tables.
    pub fn body(&self) -> Result<&GeneratedBody, Missing> {
        let load = || {
            let mut body = (self.load)()?;
            body.lines.retain(|line| line.offset < self.size);
            body.lines.sort_by_key(|line| line.offset);
            Ok(Box::new(body))
        };
        self.body.get_or_init(load).as_deref().map_err(|&missing| missing)
    }

    /// The function as a symbol, if it covers `address`.
    pub fn symbol(&self, address: u64) -> Option<Symbol> {
        let (start, end) = (self.address, self.address.saturating_add(self.size));
        (start..end).contains(&address).then_some(Symbol { index: 0, start, end })
    }

    pub(crate) fn code(&self, addresses: Range<u64>) -> Result<Code<'_>, Missing> {
        let index = |distance: u64| usize::try_from(distance).unwrap_or(usize::MAX);
        let rest = self.body()?.code.get(index(addresses.start.wrapping_sub(self.address))..);
        let (rest, len) =
            (rest.ok_or(Missing::NoCode)?, index(addresses.end.saturating_sub(addresses.start)));
        Ok(Code::plain(&rest[..len.min(rest.len())], self.machine, addresses.start))
    }

    /// The line at `address`. Of several that start together, the last is the one that has code.
    pub(crate) fn source(&self, address: u64) -> Option<SourceFrame> {
        let offset = address - self.symbol(address)?.start;
        let lines = &self.body().ok()?.lines;
        let GeneratedLine { file, line, text, .. } =
            lines[..lines.partition_point(|line| line.offset <= offset)].last()?.clone();
        Some(SourceFrame { function: Some(self.name.clone()), file: Some(file), line: Some(line), text })
    }
}
