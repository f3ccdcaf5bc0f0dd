//! The kernel's symbol list: `/proc/kallsyms`, or a copy of it.
//!
//! The kernel takes far longer to print the list than we take to parse it. It prints its own symbols
//! in order of address and those of modules after them, so the live list is read only as far as needed.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use foldhash::HashMap;

use crate::symtab::is_assembler_label;
use crate::text::{hex_number, split_word, trim_line};
use crate::{Missing, Symbol};

/// How far the last symbol of the kernel or of a module is taken to reach, at least.
const PAGE: u64 = 4096;
/// Several times the kernel's own limit.
pub(crate) const LINE_LIMIT: u64 = 4096;
/// A list that starts with this many zero addresses has been censored.
const HIDDEN_AFTER: usize = 256;

/// `ADDRESS TYPE NAME [MODULE]`.
#[derive(Clone, Copy)]
pub(crate) struct Line<'a> {
    pub address: u64,
    kind: u8,
    pub name: &'a [u8],
    pub module: &'a [u8],
}

impl<'a> Line<'a> {
    pub(crate) fn parse(line: &'a [u8]) -> Option<Self> {
        let (address, rest) = split_word(line);
        // Some kernels print a hidden address as a null pointer.
        let address = hex_number(address).or((address == b"(null)").then_some(0))?;
        let (&[kind], rest) = split_word(rest) else { return None };
        let (name, module) = split_word(rest);
        Some(Self { address, kind: kind.to_ascii_lowercase(), name, module })
    }

    /// Whether it names a function or a variable.
    pub(crate) fn is_symbol(&self) -> bool {
        matches!(self.kind, b't' | b'w' | b'd' | b'b')
            && !(self.name.is_empty() || is_assembler_label(self.name) || self.name.starts_with(b".klp.sym."))
    }
}

pub(crate) struct Kallsyms {
    list: Mutex<List>,
    /// Known once the list has been read to its end.
    modules: OnceLock<Vec<Module>>,
}

struct Module {
    name: String,
    code_start: u64,
}

#[derive(Clone, Copy)]
struct Entry {
    address: u64,
    /// The offset in `names`, which is also the symbol's index, since sorting does not change it.
    name: u32,
    /// Zero for the kernel itself.
    module: u32,
}

struct List {
    /// None after the last line.
    input: Option<BufReader<File>>,
    line: Vec<u8>,
    line_number: u32,
    entries: Vec<Entry>,
    /// Each name is ended by a newline.
    names: Vec<u8>,
    modules: Vec<Module>,
    module_numbers: HashMap<Vec<u8>, u32>,
    /// The module of each module symbol, by the symbol's index.
    owners: Vec<(u32, u32)>,
    failure: Option<Missing>,
}

impl Kallsyms {
    /// Opens a list. A copy, which anyone may have reordered, is read at once.
    pub(crate) fn new(file: File, is_live: bool) -> Result<Self, Missing> {
        let list = List {
            input: Some(BufReader::with_capacity(1 << 16, file)),
            line: Vec::new(),
            line_number: 0,
            entries: Vec::new(),
            names: Vec::new(),
            modules: Vec::new(),
            module_numbers: HashMap::default(),
            owners: Vec::new(),
            failure: None,
        };
        let kallsyms = Self { list: Mutex::new(list), modules: OnceLock::new() };
        let list = kallsyms.read_until(|list| is_live && list.entries.len() >= HIDDEN_AFTER)?;
        match list.entries.last() {
            None => return Err(Missing::UnreadableKallsyms),
            Some(Entry { address: 0, .. }) => return Err(Missing::KernelAddressesHidden),
            Some(_) => drop(list),
        }
        Ok(kallsyms)
    }

    /// Reads until `is_enough`, or to the end if a module's symbols, which are in no order, have begun.
    fn read_until(&self, mut is_enough: impl FnMut(&List) -> bool) -> Result<MutexGuard<'_, List>, Missing> {
        let mut list = self.list.lock().unwrap_or_else(PoisonError::into_inner);
        while list.input.is_some() && !(list.modules.is_empty() && is_enough(&list)) {
            let outcome = list.read_line();
            if outcome != Ok(true) {
                (list.input, list.failure) = (None, outcome.err());
                list.entries.sort_by_key(|entry| entry.address);
                self.modules.get_or_init(|| std::mem::take(&mut list.modules));
            }
        }
        list.failure.map_or(Ok(list), Err)
    }

    pub(crate) fn address_of(&self, name: &str) -> Option<u64> {
        let position = |list: &List, from: usize| {
            let mut entries = list.entries[from..].iter();
            entries
                .find(|entry| entry.module == 0 && list.name(entry.name) == name.as_bytes())
                .map(|entry| entry.address)
        };
        let mut searched = 0;
        let list = self.read_until(|list| {
            position(list, std::mem::replace(&mut searched, list.entries.len())).is_some()
        });
        position(&*list.ok()?, 0)
    }

    /// The symbol at `address`. Of several that start together it is the last listed, as in perf.
    pub(crate) fn find(&self, address: u64) -> Result<Symbol, Missing> {
        let is_within = |list: &List| matches!(list.entries[..], [first, .., last] if (first.address..last.address).contains(&address));
        let list = self.read_until(is_within)?;
        let (before, after) =
            list.entries.split_at(list.entries.partition_point(|entry| entry.address <= address));
        let entry = before.last().ok_or(Missing::NoSymbol)?;
        let page_end =
            entry.address.checked_next_multiple_of(PAGE).map_or(u64::MAX, |end| end.saturating_add(PAGE));
        let end = match after.first() {
            Some(next) if next.module == entry.module => next.address,
            Some(next) => next.address.min(page_end),
            None => page_end,
        };
        (address < end)
            .then_some(Symbol { index: entry.name, start: entry.address, end })
            .ok_or(Missing::NoSymbol)
    }

    pub(crate) fn name(&self, index: u32) -> String {
        self.read_until(|_| true)
            .map(|list| String::from_utf8_lossy(list.name(index)).into_owned())
            .unwrap_or_default()
    }

    /// The name of a symbol's module, and the address of that module's first function.
    pub(crate) fn module_of(&self, index: u32) -> Option<(&str, u64)> {
        let (modules, list) = (self.modules.get()?, self.read_until(|_| true).ok()?);
        let (_, number) = list.owners[list.owners.binary_search_by_key(&index, |&(index, _)| index).ok()?];
        modules.get(number as usize - 1).map(|module| (module.name.as_str(), module.code_start))
    }
}

impl List {
    fn name(&self, offset: u32) -> &[u8] {
        let rest = self.names.get(offset as usize..).unwrap_or_default();
        &rest[..memchr::memchr(b'\n', rest).unwrap_or(0)]
    }

    /// Takes in one line, and tells whether there was one.
    fn read_line(&mut self) -> Result<bool, Missing> {
        let Some(input) = &mut self.input else { return Ok(false) };
        let mut line = std::mem::take(&mut self.line);
        line.clear();
        let len =
            input.take(LINE_LIMIT).read_until(b'\n', &mut line).map_err(|_| Missing::UnreadableKallsyms)?;
        self.line_number = self.line_number.saturating_add(1);
        let text = trim_line(&line);
        if len as u64 == LINE_LIMIT || (!text.is_empty() && self.add(text).is_none()) {
            return Err(Missing::BadKallsymsLine(self.line_number));
        }
        self.line = line;
        Ok(len > 0)
    }

    fn add(&mut self, line: &[u8]) -> Option<()> {
        let line @ Line { address, kind, name, module } = Line::parse(line)?;
        if !line.is_symbol() {
            return Some(());
        }
        let mut entry = Entry { address, name: self.names.len().try_into().ok()?, module: 0 };
        if !module.is_empty() {
            entry.module = self.module_number(split_word(module).0.strip_prefix(b"[")?.strip_suffix(b"]")?);
            self.owners.push((entry.name, entry.module));
            if matches!(kind, b't' | b'w') {
                let start = &mut self.modules[entry.module as usize - 1].code_start;
                *start = address.min(*start);
            }
        }
        self.names.extend_from_slice(name);
        self.names.push(b'\n');
        self.entries.push(entry);
        Some(())
    }

    fn module_number(&mut self, name: &[u8]) -> u32 {
        if let Some(&number) = self.module_numbers.get(name) {
            return number;
        }
        self.modules.push(Module { name: String::from_utf8_lossy(name).into_owned(), code_start: u64::MAX });
        *self.module_numbers.entry(name.to_vec()).or_insert(self.modules.len() as u32)
    }
}
