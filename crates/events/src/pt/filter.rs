//! Address filters: perf's syntax for them, turned into the kernel's.

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ferf_host::Host;

use super::Capabilities;
use crate::spec::parse_number;

const SYNTAX: &str = "write 'filter START [/ END] [@ FILE]', or the same with tracestop";

/// The file offsets of each function of a name in a file, in order. It is the caller's to supply, since this
/// crate knows nothing of ELF.
pub type FindFunctions<'a> = &'a dyn Fn(&Path, &str) -> Result<Vec<Range<u64>>, String>;

/// A number, a symbol, or one of several symbols of a name, counted from 1.
struct Place<'a>(&'a str, Option<usize>);

struct Filter<'a> {
    action: &'static str,
    start: Place<'a>,
    end: Option<Place<'a>>,
    file: Option<&'a str>,
}

/// What the traced event allows its filters.
pub(super) struct Scope<'a> {
    pub host: &'a dyn Host,
    pub capabilities: &'a Capabilities,
    pub follows_tasks: bool,
    pub sees_kernel: bool,
    pub find: FindFunctions<'a>,
}

/// Takes a word that ends at a space or one of `ends`.
fn word<'a>(rest: &mut &'a str, ends: &str) -> Result<&'a str, String> {
    let text = rest.trim_start();
    let word;
    (word, *rest) =
        text.split_at(text.find(|it: char| it.is_whitespace() || ends.contains(it)).unwrap_or(text.len()));
    if word.is_empty() { Err(SYNTAX.into()) } else { Ok(word) }
}

fn skip(rest: &mut &str, mark: char) -> bool {
    rest.trim_start().strip_prefix(mark).map(|after| *rest = after).is_some()
}

fn place<'a>(rest: &mut &'a str) -> Result<Place<'a>, String> {
    let name = word(rest, ",/@#")?;
    let number = skip(rest, '#').then(|| word(rest, ",/@")).transpose()?;
    let count = |text: &str| text.parse().ok().filter(|&n| n > 0).ok_or("after # comes a number from 1");
    Ok(Place(name, number.map(count).transpose()?))
}

fn parse(mut text: &str) -> Result<Vec<Filter<'_>>, String> {
    let (rest, mut filters) = (&mut text, Vec::new());
    while filters.is_empty() || !rest.trim().is_empty() {
        let action = match word(rest, ",")? {
            "filter" => "filter",
            "tracestop" => "stop",
            "start" | "stop" => {
                return Err(format!("Intel PT cannot start or stop at one address; {SYNTAX}"));
            }
            _ => return Err(SYNTAX.into()),
        };
        let start = place(rest)?;
        let end = skip(rest, '/').then(|| place(rest)).transpose()?;
        let file = skip(rest, '@').then(|| word(rest, ",")).transpose()?;
        filters.push(Filter { action, start, end, file });
        skip(rest, ',');
    }
    Ok(filters)
}

impl Scope<'_> {
    /// The text for the kernel.
    pub fn resolve(&self, text: &str) -> Result<String, String> {
        let (filters, most) = (parse(text)?, self.capabilities.get("num_address_ranges"));
        if filters.len() as u64 > most {
            return Err(format!(
                "it has {} address ranges, and this CPU can filter by {most}",
                filters.len()
            ));
        }
        let resolved: Result<Vec<_>, _> = filters.iter().map(|filter| self.resolve_one(filter)).collect();
        Ok(resolved?.join(","))
    }

    fn resolve_one(&self, filter: &Filter<'_>) -> Result<String, String> {
        let file = filter.file.map(|name| self.file(name)).transpose()?;
        if file.is_none() && !self.sees_kernel {
            return Err("without @ FILE a range is the kernel's, which the event leaves out".into());
        }
        let file = file.as_deref();
        let first = match parse_number(filter.start.0) {
            Some(address) => address..address,
            None => self.symbol(&filter.start, file)?,
        };
        let size = match &filter.end {
            None if first.is_empty() => return Err(format!("{} needs a size, after a /", filter.start.0)),
            None => first.end - first.start,
            Some(end) => match parse_number(end.0) {
                Some(size) => size,
                None => self.symbol(end, file)?.end.saturating_sub(first.start),
            },
        };
        if size == 0 || first.start.checked_add(size).is_none() {
            return Err("a range must end after it starts".into());
        }
        let suffix = file.map_or(String::new(), |file| format!("@{}", file.display()));
        Ok(format!("{} {:#x}/{size:#x}{suffix}", filter.action, first.start))
    }

    /// Decoders compare the name with those of mappings, which have no links in them.
    fn file(&self, name: &str) -> Result<PathBuf, String> {
        let path = std::fs::canonicalize(name).map_err(|error| format!("{name}: {error}"))?;
        if !self.follows_tasks {
            Err("the kernel filters by file only for a command, -p or -t".into())
        } else if !path.is_file() {
            Err(format!("{name} is not a file"))
        } else if path.to_str().is_none() || path.as_os_str().as_bytes().iter().any(|it| b" ,\n".contains(it))
        {
            Err(format!("the kernel cannot take the name {}; copy the file to a plainer one", path.display()))
        } else {
            Ok(path)
        }
    }

    fn symbol(&self, &Place(name, number): &Place<'_>, file: Option<&Path>) -> Result<Range<u64>, String> {
        let found = match file {
            Some(file) if name == "*" => return Ok(0..file.metadata().map_or(0, |file| file.len())),
            Some(file) => (self.find)(file, name)?,
            None => self.kernel_functions(name)?,
        };
        let owner = file.map_or("the kernel".into(), |file| file.display().to_string());
        match (&found[..], number) {
            ([], _) => Err(format!("{owner} has no function {name}")),
            ([only], None) => Ok(only.clone()),
            (_, Some(number)) if number <= found.len() => Ok(found[number - 1].clone()),
            _ => {
                let choice =
                    |(range, number): (&Range<u64>, u32)| format!("'{name} #{number}' at {:#x}", range.start);
                let choices: Vec<_> = found.iter().zip(1..).map(choice).collect();
                Err(format!("choose among the functions of {owner}: {}", choices.join(", ")))
            }
        }
    }

    /// A function of the kernel reaches to the next symbol.
    fn kernel_functions(&self, name: &str) -> Result<Vec<Range<u64>>, String> {
        let list = self.host.text("/proc/kallsyms").unwrap_or_default();
        let mut symbols: Vec<_> = (list.lines().map(str::split_whitespace))
            .filter_map(|mut fields| {
                let address = u64::from_str_radix(fields.next()?, 16).ok().filter(|&address| address != 0)?;
                let is_code = "tTwW".contains(fields.next()?);
                Some((address, is_code && (fields.next()? == name || name == "*")))
            })
            .collect();
        symbols.sort_unstable();
        if symbols.is_empty() {
            let remedy = crate::Privilege::of(self.host).address_remedy(self.host);
            return Err(format!("the kernel hides its addresses; {remedy}"));
        }
        let extent = |&(start, _): &(u64, bool)| {
            let next = symbols.get(symbols.partition_point(|&(address, _)| address <= start));
            start..next.map_or((start | 0xfff).saturating_add(1), |next| next.0)
        };
        let found: Vec<_> = symbols.iter().filter(|(_, is_wanted)| *is_wanted).map(extent).collect();
        let whole = found
            .first()
            .zip(found.last())
            .filter(|_| name == "*")
            .map(|(first, last)| first.start..last.end);
        Ok(whole.map_or(found, |whole| Vec::from_iter([whole])))
    }
}
