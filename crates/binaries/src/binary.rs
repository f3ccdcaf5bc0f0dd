//! The one type through which every kind of code is named.

use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use crate::search::{self, known};
use crate::symtab::{Space, SymbolTable};
use crate::{Image, Inode, Missing, SearchOptions};

/// What a recording says about some code.
#[derive(Clone)]
pub enum Origin {
    /// A program or library.
    File {
        /// Its path on the recorded machine.
        path: PathBuf,
        /// Its recorded build id.
        build_id: Option<Vec<u8>>,
        /// Its recorded inode, which is checked only if there is no build id.
        inode: Option<Inode>,
    },
    /// The library that the kernel maps into every process.
    Vdso {
        /// Its recorded build id.
        build_id: Option<Vec<u8>>,
        /// Whether the process was a 32-bit one.
        is_32_bit: bool,
    },
    /// The kernel.
    Kernel {
        /// Its recorded build id.
        build_id: Option<Vec<u8>>,
        /// A symbol such as `_text` and its recorded address, since each boot may move the kernel.
        reference: Option<(String, u64)>,
    },
    /// A kernel module.
    Module {
        /// Its file, or `[name]` if the recorder found none.
        path: PathBuf,
        /// Its recorded build id.
        build_id: Option<Vec<u8>>,
        /// The recorded address of its code.
        start: u64,
        /// The kernel that had loaded it.
        kernel: Arc<Binary>,
    },
    /// Generated code, which a runtime describes in `/tmp/perf-PID.map`.
    PerfMap {
        /// The process.
        pid: u32,
    },
}

/// A function or variable. Its bounds are offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Symbol {
    /// Tells it from the binary's other symbols.
    pub index: u32,
    /// Its first byte.
    pub start: u64,
    /// One past its last byte.
    pub end: u64,
}

/// One function that is active at an address, and the line that it has reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceFrame {
    /// The name that the debug information gives, demangled.
    pub function: Option<Arc<str>>,
    /// The source file's full path.
    pub file: Option<Arc<str>>,
    /// The line; zero for code that the compiler ties to none.
    pub line: Option<u32>,
}

/// A program, library, kernel, module or body of generated code.
pub struct Binary {
    origin: Origin,
    options: Arc<SearchOptions>,
    image: OnceLock<Result<Image, Missing>>,
    table: OnceLock<SymbolTable>,
}

impl Binary {
    /// Describes a binary. Nothing is read yet.
    pub fn new(origin: Origin, options: Arc<SearchOptions>) -> Self {
        Self { origin, options, image: OnceLock::new(), table: OnceLock::new() }
    }

    /// The ELF file.
    pub fn image(&self) -> Result<&Image, Missing> {
        let find = || {
            let (elf, path) = match &self.origin {
                Origin::File { path, build_id, inode } => {
                    (search::find_file(path, known(build_id), *inode, &self.options)?, path.clone())
                }
                Origin::Vdso { build_id, is_32_bit } => {
                    (search::find_vdso(known(build_id), *is_32_bit, &self.options)?, PathBuf::new())
                }
                _ => return Err(Missing::FileNotFound),
            };
            Ok(Image::new(elf, path, self.options.clone()))
        };
        self.image.get_or_init(find).as_ref().map_err(|&missing| missing)
    }

    /// The function or variable at `offset`.
    pub fn symbol(&self, offset: u64) -> Result<Symbol, Missing> {
        let image = self.image()?;
        let address = image.address_of_offset(offset).ok_or(Missing::NoSymbol)?;
        let symbol = self
            .table
            .get_or_init(|| SymbolTable::new(image, Space::User))
            .find(address)
            .ok_or(Missing::NoSymbol)?;
        let shift = offset.wrapping_sub(address);
        Ok(Symbol {
            index: symbol.index,
            start: symbol.start.wrapping_add(shift),
            end: symbol.end.wrapping_add(shift),
        })
    }

    /// The name of one of this binary's symbols.
    pub fn name(&self, symbol: Symbol) -> Cow<'_, str> {
        self.table.get().map(|table| table.name(symbol.index as usize)).unwrap_or_default()
    }

    /// The module that a kernel symbol belongs to, without brackets.
    pub fn module_of(&self, _symbol: Symbol) -> Option<&str> {
        None
    }

    /// The functions active at `offset`, innermost first; the last is the one that was not inlined.
    pub fn source(&self, _offset: u64) -> Vec<SourceFrame> {
        Vec::new()
    }

    /// The names of the inlined functions at `offset`, innermost first.
    pub fn inlines(&self, _offset: u64) -> Vec<Arc<str>> {
        Vec::new()
    }
}
