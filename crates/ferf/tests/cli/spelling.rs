//! Command lines are read as perf reads them, and what ferf lacks is refused by name.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use ferf_testkit::{new_perf, scratch, stdout};

use crate::record::Bench;
use crate::recording::{assert_refused, errors, in_folder};

/// The flags in a usage message of either program, each with its letter.
fn flags_in(usage: &str) -> BTreeMap<String, Option<char>> {
    let flag = |line: &str| {
        let text = line.trim_start();
        let is_flag = line.len() - text.len() <= 8;
        let letter = text.strip_prefix('-')?.chars().next().filter(char::is_ascii_alphabetic);
        let name = if letter.is_some() { text[2..].strip_prefix(", --")? } else { text.strip_prefix("--")? };
        let name = name.split([' ', '[', '=', '.']).next()?;
        is_flag.then(|| (name.to_owned(), letter))
    };
    usage.lines().filter_map(flag).collect()
}

fn perf_says(perf: &Path, words: &str) -> String {
    let output = Command::new(perf).args(words.split_whitespace()).output().unwrap();
    errors(&output) + &String::from_utf8_lossy(&output.stdout)
}

fn listed(folder: &Path, words: &str) -> BTreeSet<String> {
    stdout(&mut in_folder(folder, words)).split_whitespace().map(|word| word.replacen("--", "", 1)).collect()
}

fn audit(perf: &Path, folder: &Path, command: &str) {
    let mut perfs = flags_in(&perf_says(perf, &format!("{command} -h")));
    for word in perf_says(perf, &format!("{command} --list-opts")).split_whitespace() {
        perfs.extend(
            word.strip_prefix("--").filter(|name| !perfs.contains_key(*name)).map(|name| (name.into(), None)),
        );
    }
    assert!(!perfs.is_empty(), "{command}");
    let ours = listed(folder, &format!("{command} --list-opts"));
    let our_letters = flags_in(&stdout(&mut in_folder(folder, &format!("{command} -h"))));
    let opposite = |name: &str| name.strip_prefix("no-").map_or(format!("no-{name}"), String::from);
    for (name, letter) in &perfs {
        let owner = our_letters.iter().find(|(_, ours)| ours.is_some() && *ours == letter);
        assert!(
            owner.is_none_or(|(ours, _)| ours == name || ours.eq_ignore_ascii_case(name)),
            "{command} {owner:?}"
        );
        if ours.contains(name) || ours.contains(&opposite(name)) {
            continue;
        }
        let is_unique = |prefix: &&str| {
            let names = perfs.keys().flat_map(|name| [name.clone(), opposite(name)]);
            !ours.contains(*prefix) && names.filter(|name| name.starts_with(prefix)).count() == 1
        };
        let prefix = (1..name.len()).map(|end| &name[..end]).find(is_unique);
        let longs = [Some(name.as_str()), prefix].into_iter().flatten().map(|name| format!("--{name}"));
        for word in longs.chain(letter.filter(|_| owner.is_none()).map(|letter| format!("-{letter}"))) {
            let words = ["perf has the flag", &format!("--{name}`"), "ferf does not"];
            assert_refused(&mut in_folder(folder, &format!("{command} {word}")), &words);
        }
    }
}

#[test]
fn each_command_and_flag_of_perf_is_taken_or_refused_by_name() {
    let (Some(perf), folder) = (new_perf(), scratch()) else { return };
    let folder = folder.path();
    let mut parents = vec![String::new()];
    while let Some(parent) = parents.pop() {
        let ours = listed(folder, &format!("{parent} --list-cmds"));
        for name in perf_says(&perf, &format!("{parent} --list-cmds")).split_whitespace() {
            let command = format!("{parent} {name}").trim().to_owned();
            if !ours.contains(name) && name != "help" {
                assert_refused(
                    &mut in_folder(folder, &command),
                    &[&format!("perf has the command `{command}`")],
                );
            } else if command == "sched" {
                parents.push(command);
            } else if !["help", "archive", "sched record"].contains(&&*command) {
                audit(&perf, folder, &command);
            }
        }
    }
    audit(&perf, folder, "stat report");
    for words in ["help top", "archive --all", "--paginate report", "record --no-timestamp", "script record"]
    {
        assert_refused(&mut in_folder(folder, words), &["perf has", "ferf does not"]);
    }
}

#[test]
fn a_prefix_means_what_it_means_to_perf() {
    let folder = scratch();
    let refused = |words, phrases: &[&str]| assert_refused(&mut in_folder(folder.path(), words), phrases);
    // ferf lacks the second, and must not settle on the first.
    refused("report --percent-", &["ambiguous", "--percent-limit or --percent-type"]);
    // ferf's own --resctrl and --hide-parked take no prefix away from perf's flags.
    refused("record --re", &["perf has the flag `record --realtime`"]);
    refused("report --hid", &["cannot read perf.data"]);
    refused("sched -fi absent lat", &["cannot read absent"]);
    refused("sched rec --kcore true", &["perf has the flag", "--kcore"]);
    refused("report --hide-p", &["cannot read perf.data"]);
}

#[test]
fn odd_spellings_ask_for_what_the_plain_ones_do() {
    let Some(bench) = Bench::new() else { return };
    let made = |flags: &str| {
        stdout(&mut bench.command(&format!("-q -N {flags} ./spin 1 -g --freq")));
        let header = stdout(&mut bench.here(crate::ferf(), "--no-pager report --header-only"));
        let compression = header.lines().find(|line| line.contains("compressed"));
        let level = compression.and_then(|line| line.split(", ratio").next()).map(String::from);
        (stdout(&mut bench.here(crate::ferf(), "evlist -v")), level)
    };
    let bare = made("");
    assert_eq!(made("--switch-events --no-switch-events -i --inherit -z --no-compression-level"), bare);
    for (plain, odds) in [
        ("--compression-level=3", &["-z3", "-z=3", "-qz3", "--compr=3", "-z1 -z3"][..]),
        ("--call-graph=fp", &["--call-graph fp -g", "-g --call fp", "--call-graph dwarf --call-graph fp"]),
        ("--keep-stacks --call-graph=dwarf,64000", &["--kee --call-graph dwarf,64000 -g"]),
        ("--freq=99 --data", &["-dF99", "-dF 99", "-F 5 --fr 99 -d", "--no-data -d -F=99"]),
    ] {
        let wanted = made(plain);
        assert_ne!(wanted, bare, "{plain}");
        odds.iter().for_each(|odd| assert_eq!(made(odd), wanted, "{odd}"));
    }
}
