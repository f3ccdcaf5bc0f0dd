//! The command lines of clients that are not installed, held to what their parsers expect.

use std::fs;
use std::process::Command;

use ferf_testkit::{corpus, new_perf, scratch, stdout};

use super::{Desk, WORK, assert_true_stacks};
use crate::record::Bench;
use crate::recording::{assert_refused, assert_same_lines, errors};

impl Desk {
    /// What a line of the shell that must succeed writes to either stream.
    fn shell(&self, line: &str) -> String {
        stdout(self.command("sh", "-c").arg(format!("exec 2>&1; {line}")))
    }
}

#[test]
fn the_version_is_told_in_perfs_form_under_perfs_name() {
    let Some(desk) = Desk::new() else { return };
    let own = concat!("ferf ", env!("CARGO_PKG_VERSION"));
    for words in ["--version", "-v", "version", "--no-pager version"] {
        assert_eq!(desk.perf(words), format!("perf version 5.13.0 ({own})\n"));
    }
    assert_eq!(stdout(crate::ferf().arg("--version")).trim(), own);
    let options = desk.perf("version --build-options");
    assert_eq!(options, desk.perf("-vv"));
    // hotspot looks for the first three, and then for two flags in the help.
    for text in ["zstd: [ on  ]", "aio: [ on  ]", "libtraceevent: [ on  ]", "libpython: [ OFF ]"] {
        assert!(options.contains(text), "{options}");
    }
    for help in ["record --help", "help record"].map(|words| desk.perf(words)) {
        assert!(
            ["Usage: perf record", "--switch-events", "--sample-cpu"].iter().all(|text| help.contains(text))
        );
    }
}

#[test]
fn rustc_perf_reads_five_columns() {
    let Some(desk) = Desk::new() else { return };
    let events =
        "instructions:u,cycles:u,task-clock,cpu-clock,faults,context-switches,branch-misses,cache-misses";
    let words = format!("stat -x; -e {events} --log-fd 1 setarch {} -R {WORK}", std::env::consts::ARCH);
    let text = stdout(desk.command("perf", &words).env("LC_NUMERIC", "C"));
    let mut counts = Vec::new();
    for line in text.lines().filter(|line| !line.starts_with("<not ")) {
        let [count, _, name, time, percent, ..] = line.split(';').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        assert!(
            time.parse::<u64>().is_ok() && (percent.starts_with("100.") || !name.contains("clock")),
            "{line}"
        );
        counts.push((name.trim_end_matches(":u"), count.parse::<f64>().unwrap()));
    }
    for wanted in ["task-clock", "cpu-clock", "faults"] {
        assert!(counts.iter().any(|&(name, count)| name == wanted && count > 10.0), "{text}");
    }
    // It asks for instructions:u too, which no clock can stand in for.
    desk.perf(&format!("record --call-graph=dwarf --output=results --freq=299 --event=cycles:u {WORK}"));
    let script = desk.perf("script -i results -F ip,sym");
    let stack = |sample: &str| -> Vec<_> {
        sample.lines().rev().filter_map(|line| line.split_whitespace().nth(1).map(String::from)).collect()
    };
    assert_true_stacks(script.split_terminator("\n\n").map(|sample| (stack(sample).join(";"), 1)));
}

#[test]
fn jmh_finds_counts_and_samples() {
    let Some(desk) = Desk::new() else { return };
    let told = |words: &str| {
        let output = desk.command("perf", words).output().unwrap();
        assert!(output.status.success(), "{words}: {}", errors(&output));
        errors(&output)
    };
    told("stat --log-fd 2 --delay 1 echo 1");
    let text = told(&format!("stat --log-fd 2 --delay 0 --detailed --detailed --detailed {WORK}"));
    assert!(text.contains("Performance counter stats"));
    assert!(text.lines().any(|line| line.contains(" task-clock") && line.contains('#')), "{text}");

    let text = told(&format!("stat --log-fd 2 --field-separator , --event task-clock,cycles -I 20 {WORK}"));
    let rows: Vec<Vec<_>> = text.lines().map(|line| line.trim().split(',').collect()).collect();
    assert!(rows.len() >= 2 && rows.iter().all(|row| row[0].parse::<f64>().is_ok()), "{text}");
    assert!(rows[0][3].starts_with("task-clock") && rows[0][1].parse::<f64>().is_ok(), "{text}");
    assert!(rows[1][1] == "<not supported>" || rows[1][1].parse::<u64>().is_ok(), "{text}");

    assert!(desk.perf("record -q --event cycles -o - echo 1").starts_with("PERFILE2"));
    told(&format!("record --freq 1000 --event cpu-clock:u --output F {WORK}"));
    let script = desk.perf("script --fields time,event,ip,sym,dso --input F");
    let is_in_work = |line: &&str| {
        let [time, event, address, symbol, dso] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return false;
        };
        assert!(time.strip_suffix(':').unwrap().parse::<f64>().is_ok() && event == "cpu-clock:u:", "{line}");
        u64::from_str_radix(address, 16).is_ok() && symbol == "work" && dso.ends_with("/work)")
    };
    assert!(2 * script.lines().filter(is_in_work).count() > script.lines().count(), "{script}");
    assert_refused(&mut desk.command("perf", "c2c record -o F -- --delay 5"), &["`c2c`"]);
}

#[test]
fn toplev_reads_a_descriptor_and_a_recording() {
    let Some(desk) = Bench::as_root().and_then(|_| Desk::new()) else { return };
    assert!(desk.shell("perf stat --log-fd 3 true 3>&1 2>/dev/null").contains("task-clock"));
    for (flags, start) in [
        ("-A --no-merge --percore-show-thread", "CPU0;"),
        ("--per-core", "S0-D0-C0;"),
        ("--per-socket", "S0;"),
    ] {
        let events = "'{software/config=2/,cs}:e,duration_time'";
        let text = desk.shell(&format!("perf stat '-x;' --log-fd 3 -a {flags} -e {events} true 3>&1"));
        assert!(text.starts_with(start) && text.contains(";duration_time;"), "{text}");
    }
    let live = desk.shell("perf stat record '-x;' -o F -e faults true");
    assert_eq!(desk.shell("perf stat report '-x;' -i F"), live);
}

#[test]
fn magic_trace_reads_samples_and_is_refused_its_filter() {
    let Some(desk) = Desk::new() else { return };
    desk.perf(&format!("record -o F --timestamp --event=cpu-clock --per-thread --overwrite {WORK}"));
    let script = desk.perf("script -i F --ns -F pid,tid,time,ip,sym,symoff,dso,event,period");
    let words: Vec<_> =
        script.lines().find(|line| line.contains(" work+0x")).unwrap().split_whitespace().collect();
    assert!(words[0].contains('/') && words[1].split_once('.').unwrap().1.len() == 10, "{words:?}");
    assert_eq!(words[2], "250000");
    assert_refused(&mut desk.command("perf", "script -i F --dlfilter filter.so"), &["--dlfilter"]);
}

#[test]
fn llvm_profgen_reads_what_it_reads_from_perf() {
    let (Some(corpus), Some(perf), root) = (corpus(), new_perf(), scratch()) else { return };
    let mut compared = 0;
    for (path, _) in crate::corpus::recordings(&corpus) {
        let both = |words: &str| {
            [crate::ferf(), Command::new(&perf)].map(|mut tool| {
                stdout(tool.args(words.split(' ')).arg("--symfs").arg(root.path()).arg("-fi").arg(&path))
            })
        };
        let attrs = stdout(crate::ferf().args(["evlist", "-vfi"]).arg(&path));
        let has_branches = attrs.lines().next().is_some_and(|attr| attr.contains("BRANCH_STACK"));
        if !has_branches || fs::metadata(&path).unwrap().len() > 8 << 20 {
            continue;
        }
        let [ours, perfs] = both("script --show-mmap-events -F comm,pid");
        assert_same_lines(&path.to_string_lossy(), ours.lines(), perfs.lines());
        let pids: std::collections::BTreeSet<_> = perfs
            .lines()
            .filter(|line| !line.contains("MMAP"))
            .filter_map(|line| line.split_whitespace().last())
            .collect();
        let pids = pids.into_iter().rev().take(3).collect::<Vec<_>>().join(",");
        let [ours, perfs] = both(&format!("script --show-mmap-events -F ip,brstack --pid {pids}"));
        assert_same_lines(&path.to_string_lossy(), ours.lines(), perfs.lines());
        compared += 1;
    }
    assert!(compared >= 3);
}
