//! The text of names, against c++filt and perf.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use ferf_testkit::{compile, new_perf, program, scratch, stdout};

use crate::fixture::{hex, labels, name_at, open, run};

const CPP: &str = r#"
#include <algorithm>
#include <functional>
#include <future>
#include <map>
#include <regex>
#include <variant>
int main() {
    std::map<std::string, std::variant<int, std::string>> counts;
    for (long i = 0; i < 100000; i++) counts[std::to_string(i * 7919 % 10007)] = 1;
    std::function<bool(int)> test = [&](auto n) { return std::regex_match(counts.begin()->first, std::regex("a+")) && n; };
    return std::async(test, 1).get();
}
"#;

#[test]
fn cpp_names_equal_cxxfilts() {
    let dir = scratch();
    let Some(path) = compile("g++", dir.path(), "names.cc", CPP, &["-std=c++20"]) else { return };
    let Some((labels, symbols)) = labels(&path).zip(run(dir.path(), "nm --defined-only names")) else {
        return;
    };
    // An address with aliases has no single name to compare.
    let is_alone = |address: u64| symbols.matches(&format!("{address:016x} ")).count() == 1;
    let labels: Vec<_> =
        labels.iter().filter(|label| label.name.starts_with("_Z") && is_alone(label.address)).collect();
    let list = dir.path().join("list");
    fs::write(&list, labels.iter().map(|label| label.name.clone() + "\n").collect::<String>()).unwrap();
    let Some(filter) = program("c++filt") else { return };
    let expected = stdout(Command::new(filter).arg("-i").stdin(File::open(list).unwrap()));
    let binary = open(&path);
    assert!(labels.len() > 1000);
    for (label, expected) in labels.iter().zip(expected.lines()).filter(|(label, text)| label.name != *text) {
        assert_eq!(name_at(&binary, label.offset).unwrap(), expected, "{}", label.name);
    }
}

#[test]
fn aliases_and_stubs_are_named_as_perf_names_them() {
    let dir = scratch();
    let source = "#include <stdio.h>\n#include <stdlib.h>\nint main() { for (long i = 0; i < 400000; i++) { \
                  char *s = malloc(99); snprintf(s, 99, \"%ld %g\", i, i * .3); strtod(s, 0); free(s); } }";
    let Some((perf, _)) = new_perf().zip(compile("gcc", dir.path(), "busy.c", source, &["-O0"])) else {
        return;
    };
    let perf = |line: &str| {
        stdout(Command::new(&perf).args(line.split(' ')).current_dir(dir.path()).env("DEBUGINFOD_URLS", ""))
    };
    perf("record -q -N -o busy.data -e cpu-clock:u ./busy");
    let text = perf("script -i busy.data -F ip,sym,dsoff");
    let mut samples: Vec<_> =
        text.lines().filter_map(|line| line.trim().split_once(' ')?.1.split_once(" (/")).collect();
    samples.sort_unstable();
    samples.dedup();
    let mut binaries = std::collections::HashMap::new();
    assert!(samples.len() > 20, "{text}");
    for (expected, place) in samples.into_iter().filter(|&(name, _)| name != "[unknown]") {
        let (path, offset) = place.trim_end_matches(')').rsplit_once('+').unwrap();
        let binary = binaries.entry(path).or_insert_with(|| open(&Path::new("/").join(path)));
        assert_eq!(name_at(binary, hex(offset)).as_deref(), Ok(expected), "{place}");
    }
}
