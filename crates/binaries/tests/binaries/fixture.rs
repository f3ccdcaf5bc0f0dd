//! A small program with inlined calls, and what reference tools say about it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use ferf_binaries::{Binary, Missing, Origin, SearchOptions};
use ferf_testkit::{compile, program, stdout};

pub const SOURCE: &str = r#"
#include <stdio.h>
#include <stdlib.h>
#define INLINE static inline __attribute__((always_inline))
volatile int sink = 1;
INLINE void leaf(int n) { sink += n * sink; }
INLINE void middle(int n) { leaf(n); sink ^= 5; leaf(n + 1); }
__attribute__((noinline)) static void hidden(int n) { for (int i = 0; i < n; i++) middle(i); }
void dropped(void) { middle(sink); }
int main(int count, char **words) {
    __attribute__((noinline)) void nested(int n) { middle(n + count); }
    hidden(count); nested(sink); puts(*words); srand(count);
    return getchar() + rand();
}
"#;

pub fn build(dir: &Path, flags: &[&str]) -> Option<PathBuf> {
    compile("gcc", dir, "work.c", SOURCE, &[&["-O2", "-g"], flags].concat())
}

/// Runs a program in `dir`. `line` is split at spaces.
pub fn run(dir: &Path, line: &str) -> Option<String> {
    let mut words = line.split_whitespace();
    Some(stdout(
        Command::new(program(words.next()?)?).args(words).current_dir(dir).env("DEBUGINFOD_URLS", ""),
    ))
}

/// Options that keep the user's own build-id folder out of a test.
pub fn options(dir: &Path) -> SearchOptions {
    SearchOptions { buildid_dir: Some(dir.join("cache")), ..SearchOptions::default() }
}

pub fn open(path: &Path) -> Binary {
    let origin = Origin::File { path: path.to_owned(), build_id: None, inode: None };
    Binary::new(origin, Arc::new(options(path)))
}

pub fn name_at(binary: &Binary, offset: u64) -> Result<String, Missing> {
    binary.symbol(offset).map(|symbol| binary.name(symbol).into_owned())
}

pub fn hex(word: &str) -> u64 {
    u64::from_str_radix(word.trim_start_matches("0x"), 16).expect(word)
}

pub struct Label {
    pub name: String,
    pub address: u64,
    pub offset: u64,
}

/// The labels of objdump's listing.
pub fn labels(path: &Path) -> Option<Vec<Label>> {
    let listing = run(Path::new("/"), &format!("objdump -dF {}", path.display()))?;
    let label = |line: &str| {
        let (address, rest) = line.strip_suffix("):")?.split_once(" <")?;
        let (name, offset) = rest.split_once("> (File Offset: ")?;
        Some(Label { name: name.to_owned(), address: hex(address), offset: hex(offset) })
    };
    Some(listing.lines().filter_map(label).collect())
}

pub fn offset_of(path: &Path, name: &str) -> Option<u64> {
    Some(labels(path)?.iter().find(|label| label.name == name).expect(name).offset)
}

/// Checks every byte of the program's functions in `binary` against llvm-symbolizer's view of `reference`.
pub fn assert_sources(binary: &Binary, reference: &Path) -> Option<()> {
    let mut deepest = 0;
    let is_ours =
        |label: &Label| ["main", "hidden", "nested"].iter().any(|name| label.name.starts_with(name));
    for label in labels(reference)?.into_iter().filter(is_ours) {
        let symbol = binary.symbol(label.offset).expect("a symbol");
        assert_eq!((binary.name(symbol).as_ref(), symbol.start), (label.name.as_str(), label.offset));
        let addresses: String =
            (0..symbol.end - symbol.start).map(|n| format!(" {:#x}", label.address + n)).collect();
        let text = run(Path::new("/"), &format!("llvm-symbolizer -e {}{addresses}", reference.display()))?;
        for (offset, block) in (symbol.start..symbol.end).zip(text.split("\n\n")) {
            let lines: Vec<_> = block.lines().collect();
            let inlined: Vec<Arc<str>> =
                lines[..lines.len() - 2].iter().step_by(2).map(|&name| name.into()).collect();
            assert_eq!(binary.inlines(offset), inlined, "{reference:?} at {offset:#x}");
            let places: Vec<_> =
                lines.iter().skip(1).step_by(2).map(|place| place.rsplit_once(':').unwrap().0).collect();
            let ours = binary
                .source(offset)
                .into_iter()
                .map(|frame| format!("{}:{}", frame.file.unwrap(), frame.line.unwrap()));
            assert_eq!(ours.collect::<Vec<_>>(), places, "{reference:?} at {offset:#x}");
            deepest = deepest.max(inlined.len());
        }
    }
    assert_eq!(deepest, 2, "{reference:?}");
    Some(())
}
