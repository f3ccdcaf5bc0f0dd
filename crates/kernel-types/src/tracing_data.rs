//! The tracing data blob: tracefs files, each preceded by its length.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::Format;
use crate::field::read_unsigned;

const MAGIC: &[u8] = b"\x17\x08\x44tracing";

/// Why tracing data cannot be read. Offsets count from the start of the blob.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The blob lacks its magic number or a section's name.
    #[error("the tracing data is damaged: expected {what} at its byte {offset}")]
    Expected {
        /// What should be there.
        what: &'static str,
        /// Where.
        offset: usize,
    },
    /// The blob ends inside an item.
    #[error("the tracing data is cut short: the item at its byte {offset} runs past the end")]
    Cut {
        /// Where the item starts.
        offset: usize,
    },
}

/// What all formats of one recording share.
#[derive(Debug)]
pub(crate) struct Kernel {
    pub big_endian: bool,
    pub long_size: u8,
    /// Constant strings that events refer to by address.
    pub strings: HashMap<u64, Box<[u8]>>,
}

/// The tracepoint formats of one recording.
#[derive(Debug)]
pub struct TracingData {
    formats: foldhash::HashMap<u64, Format>,
}

impl TracingData {
    /// Reads the `TRACING_DATA` feature, or the payload of the pipe record of that name.
    ///
    /// A format without a name or an id is left out, since no event can refer to it.
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let mut input = Input { bytes, offset: 0, big_endian: false };
        input.expect(MAGIC, "the magic number")?;
        let _version = input.string()?;
        input.big_endian = input.number(1)? != 0;
        let tool_long_size = input.number(1)?;
        let _page_size = input.number(4)?;
        input.expect(b"header_page\0", "header_page")?;
        let long_size = kernel_long_size(input.file(8)?).unwrap_or(tool_long_size);
        input.expect(b"header_event\0", "header_event")?;
        input.file(8)?;

        let mut texts = Vec::new();
        input.system("ftrace".into(), &mut texts)?;
        for _ in 0..input.number(4)? {
            let system = String::from_utf8_lossy(input.string()?).into();
            input.system(system, &mut texts)?;
        }
        let _kallsyms = input.file(4)?;
        let strings = input.file(4)?.split(|&byte| byte == b'\n').filter_map(constant_string).collect();

        let long_size = if long_size == 4 { 4 } else { 8 };
        let kernel = Arc::new(Kernel { big_endian: input.big_endian, long_size, strings });
        let formats = texts.into_iter().filter_map(|(system, text)| Format::parse(system, text, &kernel));
        Ok(Self { formats: formats.collect() })
    }

    /// The format of the tracepoint whose attr has this `config`.
    #[inline]
    pub fn format(&self, id: u64) -> Option<&Format> {
        self.formats.get(&id)
    }
}

/// The running kernel's files, of which tracing data is made.
#[derive(Debug)]
#[allow(missing_docs, reason = "fields bear the names of tracefs files")]
pub struct TracingFiles<'a> {
    pub page_size: u32,
    pub header_page: &'a [u8],
    pub header_event: &'a [u8],
    /// Each tracepoint's system and format.
    pub formats: &'a [(&'a str, &'a str)],
    pub printk_formats: &'a [u8],
}

impl TracingFiles<'_> {
    /// The blob, in this machine's byte order.
    pub fn encode(&self) -> Vec<u8> {
        let count = |count: usize| (count as u32).to_ne_bytes();
        let file = |bytes: &[u8]| [&(bytes.len() as u64).to_ne_bytes(), bytes].concat();
        let system = |formats: &[&str]| {
            let files = formats.iter().flat_map(|format| file(format.as_bytes()));
            count(formats.len()).into_iter().chain(files).collect::<Vec<_>>()
        };
        let mut systems: BTreeMap<_, Vec<_>> = BTreeMap::new();
        self.formats.iter().for_each(|&(name, format)| systems.entry(name).or_default().push(format));

        let mut blob = [MAGIC, b"0.6\0"].concat();
        blob.extend([u8::from(cfg!(target_endian = "big")), size_of::<usize>() as u8]);
        blob.extend(self.page_size.to_ne_bytes());
        blob.extend([b"header_page\0", &*file(self.header_page)].concat());
        blob.extend([b"header_event\0", &*file(self.header_event)].concat());
        blob.extend(system(&systems.remove("ftrace").unwrap_or_default()));
        blob.extend(count(systems.len()));
        for (name, formats) in systems {
            blob.extend([name.as_bytes(), b"\0", &system(&formats)].concat());
        }
        // Kernel symbols come before the strings and task names after. A recording has better of both.
        blob.extend([&count(0), &count(self.printk_formats.len()), self.printk_formats, &file(&[])].concat());
        blob
    }
}

/// A 32-bit perf can record a 64-bit kernel; the ring buffer's `commit` field is the kernel's `long`.
fn kernel_long_size(header_page: &[u8]) -> Option<u64> {
    let (_, rest) = str::from_utf8(header_page).ok()?.split_once(" commit;")?;
    rest.split_once("size:")?.1.split_once(';')?.0.parse().ok()
}

/// One line of `printk_formats`: `0xffffffff82a1b2c3 : "text"`.
fn constant_string(line: &[u8]) -> Option<(u64, Box<[u8]>)> {
    let (address, text) = str::from_utf8(line).ok()?.split_once(" : ")?;
    let address = u64::from_str_radix(address.strip_prefix("0x")?, 16).ok()?;
    let text = text.strip_prefix('"')?.strip_suffix('"')?;
    Some((address, text.strip_suffix("\\n").unwrap_or(text).as_bytes().into()))
}

struct Input<'a> {
    bytes: &'a [u8],
    offset: usize,
    big_endian: bool,
}

impl<'a> Input<'a> {
    fn take(&mut self, size: u64) -> Result<&'a [u8], Error> {
        let rest = &self.bytes[self.offset..];
        let taken = usize::try_from(size).ok().and_then(|size| rest.get(..size));
        let taken = taken.ok_or(Error::Cut { offset: self.offset })?;
        self.offset += taken.len();
        Ok(taken)
    }

    fn expect(&mut self, bytes: &[u8], what: &'static str) -> Result<(), Error> {
        let offset = self.offset;
        if self.take(bytes.len() as u64)? == bytes { Ok(()) } else { Err(Error::Expected { what, offset }) }
    }

    fn number(&mut self, size: u64) -> Result<u64, Error> {
        Ok(read_unsigned(self.take(size)?, self.big_endian))
    }

    fn string(&mut self) -> Result<&'a [u8], Error> {
        let length = self.bytes[self.offset..].iter().take_while(|&&byte| byte != 0).count();
        Ok(&self.take(length as u64 + 1)?[..length])
    }

    fn file(&mut self, length_size: u64) -> Result<&'a [u8], Error> {
        let size = self.number(length_size)?;
        self.take(size)
    }

    fn system(&mut self, name: Arc<str>, texts: &mut Vec<(Arc<str>, &'a [u8])>) -> Result<(), Error> {
        for _ in 0..self.number(4)? {
            texts.push((Arc::clone(&name), self.file(8)?));
        }
        Ok(())
    }
}
