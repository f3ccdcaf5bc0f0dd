//! Real recordings from other machines, beside what their own perf made of them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use ferf_testkit::{TempDir, corpus, new_perf, scratch, stdout};

use crate::ferf;
use crate::recording::assert_same_lines;

const MACHINES: [&str; 5] = ["arm64", "arm64-hybrid", "armhf", "s390x", "s390x-jit"];

fn files(folder: &Path, ending: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths
        .filter(|path| path.to_string_lossy().ends_with(ending))
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect()
}

/// Every recording, with its number of samples if the index has that.
pub fn recordings(corpus: &Path) -> Vec<(PathBuf, Option<usize>)> {
    let index = fs::read_to_string(corpus.join("INDEX.tsv")).unwrap();
    let listed = index.lines().filter_map(|line| {
        let mut cells = line.split('\t');
        Some((corpus.join(cells.next()?), Some(cells.next()?.parse().ok()?)))
    });
    let ours = MACHINES.iter().flat_map(|machine| files(&corpus.join("machines").join(machine), ".data"));
    listed.chain(ours.map(|path| (path, None))).collect()
}

/// A root with the machine's programs and kernel symbols. Its C library was not kept.
fn root_of(machine: &Path) -> TempDir {
    let root = scratch();
    fs::create_dir(root.path().join("mnt")).unwrap();
    for program in ["spin", "bpfhot"].into_iter().filter(|program| machine.join(program).exists()) {
        fs::copy(machine.join(program), root.path().join("mnt").join(program)).unwrap();
    }
    fs::write(
        root.path().join("kallsyms"),
        stdout(Command::new("gzip").arg("-dc").arg(machine.join("kallsyms.gz"))),
    )
    .unwrap();
    root
}

fn read(mut tool: Command, words: &str, recording: &Path, root: &Path) -> String {
    tool.args(words.split(' ')).args(["-f", "--no-inline", "-i"]).arg(recording);
    stdout(tool.arg("--symfs").arg(root).arg("--kallsyms").arg(root.join("kallsyms")))
}

#[test]
fn every_recording_has_its_number_of_samples() {
    let Some(corpus) = corpus() else { return };
    for (path, samples) in
        recordings(&corpus).into_iter().filter_map(|(path, samples)| Some((path, samples?)))
    {
        let run = |words: &str| stdout(ferf().args(words.split(' ')).arg("-fi").arg(&path));
        assert_eq!(run("script --no-itrace -F event").lines().count(), samples, "{}", path.display());
        let report: serde_json::Value =
            serde_json::from_str(&run("report --json --no-itrace --no-branch-stack -s comm")).unwrap();
        let rows =
            report["events"].as_array().unwrap().iter().flat_map(|event| event["rows"].as_array().unwrap());
        assert_eq!(
            rows.map(|row| row["samples"].as_u64().unwrap()).sum::<u64>(),
            samples as u64,
            "{}",
            path.display()
        );
    }
}

/// The samples that can be compared: names from the missing C library are blanked.
fn comparable_samples(script: &str, is_old_perf: bool) -> Vec<String> {
    let line = |line: &str| {
        let mut words: Vec<&str> = line.split_whitespace().collect();
        let count = words.len();
        let is_missing = line.contains("(/usr/lib/") || line.contains("([vdso])");
        // perf 6.1 has narrower columns, gives frames as offsets, remembers exited threads and names nothing in modules.
        if is_missing || (is_old_perf && line.contains("([9p")) {
            words.remove(count - 2);
        } else if !is_old_perf {
            return line.to_owned();
        }
        words[usize::from(is_old_perf).min(count)..].join(" ")
    };
    let lines: Vec<String> = script.lines().map(line).collect();
    if script.contains("\n\t") || script.contains("\n\n") {
        lines.split(String::is_empty).map(|sample| sample.join("\n")).collect()
    } else {
        lines
    }
}

#[test]
fn scripts_are_those_of_the_recording_machines_perf() {
    let Some(corpus) = corpus() else { return };
    for machine in MACHINES {
        let (folder, is_old_perf) = (corpus.join("machines").join(machine), machine.starts_with("s390x"));
        let root = root_of(&folder);
        for text in files(&folder, ".script.txt").iter().filter(|text| !text.ends_with("dwarf.script.txt")) {
            let ours = read(ferf(), "script", &text.with_extension("").with_extension("data"), root.path());
            let [ours, perfs] = [ours, fs::read_to_string(text).unwrap()]
                .map(|script| comparable_samples(&script, is_old_perf));
            assert_eq!(ours.len(), perfs.len(), "{}", text.display());
            // On arm64, the caller of a leaf takes the leaf's unwind tables, which the missing library has.
            let lacks_tables = |sample: &str| {
                machine.starts_with("arm64")
                    && sample
                        .lines()
                        .find(|line| line.contains(" (/"))
                        .is_some_and(|leaf| leaf.contains("(/usr/lib/"))
            };
            let pairs = || ours.iter().zip(&perfs).filter(|(_, perfs)| !lacks_tables(perfs));
            assert_same_lines(
                &text.to_string_lossy(),
                pairs().map(|pair| pair.0.as_str()),
                pairs().map(|pair| pair.1.as_str()),
            );
        }
    }
}

/// The headings and the named rows, without the marks of user and kernel, which perf 7.3 gets wrong for callers.
fn comparable_rows(report: &str) -> BTreeSet<String> {
    let is_row = |line: &&str| line.contains("%  ") && line.contains("] ") && !line.contains("--");
    let is_named = |line: &&str| {
        !["] 0x", "] 0000", ".so.", "[vdso]", "[9p"].iter().any(|unnamed| line.contains(unnamed))
    };
    let lines = report.lines().filter(|line| {
        line.starts_with("# Samples") || line.starts_with("# Event") || (is_row(line) && is_named(line))
    });
    // perf can cut a command's name to the width of its heading.
    lines
        .map(|line| {
            line.replace("[k]", "[.]")
                .replace(" perf-ex ", " perf-exec ")
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" ")
        })
        .collect()
}

#[test]
fn reports_are_those_of_the_recording_machines_perf() {
    let Some(corpus) = corpus() else { return };
    for machine in MACHINES {
        let folder = corpus.join("machines").join(machine);
        let root = root_of(&folder);
        for text in files(&folder, ".report.txt").iter().filter(|text| !text.ends_with("dwarf.report.txt")) {
            let perfs = fs::read_to_string(text).unwrap();
            // perf ignores the stacks in a pipe, and the BPF reports were made with other flags.
            let flags = match (perfs.contains("# Children"), perfs.contains("Samples  Symbol")) {
                (true, _) => "report",
                (false, true) => "report --no-children -g none -n -s sym",
                (false, false) => "report --no-children -g none",
            };
            let ours = read(ferf(), flags, &text.with_extension("").with_extension("data"), root.path());
            // perf finds the callers of the C library's leaves, which adds to their share here.
            let is_comparable = |row: &&String| !(machine == "arm64-hybrid" && row.ends_with(" main"));
            let [ours, perfs] = [&ours, &perfs].map(|report| comparable_rows(report));
            assert_same_lines(
                &text.to_string_lossy(),
                ours.iter().filter(is_comparable).map(String::as_str),
                perfs.iter().filter(is_comparable).map(String::as_str),
            );
        }
    }
}

#[test]
fn stack_copies_of_other_architectures_give_the_true_chains() {
    let Some(corpus) = corpus() else { return };
    for machine in ["arm64", "armhf", "s390x"] {
        let folder = corpus.join("machines").join(machine);
        let folded =
            read(ferf(), "export --format folded", &folder.join("dwarf.data"), root_of(&folder).path());
        let script = fs::read_to_string(folder.join("dwarf.script.txt")).unwrap();
        for (chain, leaf) in [(";main;outer;light ", " light+"), (";main;outer;middle;heavy ", " heavy+")] {
            let samples: usize =
                folded.lines().filter_map(|line| line.split_once(chain)?.1.parse::<usize>().ok()).sum();
            assert_eq!(samples, script.matches(leaf).count(), "{machine}:\n{folded}");
        }
    }
}

#[test]
fn branches_and_memory_accesses_are_shown_as_the_newest_perf_shows_them() {
    let (Some(corpus), Some(perf), root) = (corpus(), new_perf(), scratch()) else { return };
    fs::write(root.path().join("kallsyms"), "").unwrap();
    for (file, words) in [
        ("branch-4.14", "script -F pid,ip,brstack"),
        ("branch-4.14", "script -F brstacksym,dso"),
        ("branch-4.14", "report --stdio -s mispredict,abort,in_tx"),
        ("branch-3.4", "report --stdio -n -s comm,cycles --percent-limit 1"),
        ("weight_struct", "script"),
        ("raw-3.4", "script"),
        ("hw_and_sw-3.4", "script --show-mmap-events --show-task-events"),
        ("group_desc-4.14", "report --stdio -n"),
    ] {
        let recording = corpus.join(format!("recordings/quipper/perf.data.{file}"));
        let [ours, perfs] =
            [ferf(), Command::new(&perf)].map(|tool| read(tool, words, &recording, root.path()));
        assert_same_lines(
            &format!("{words} on {file}"),
            crate::report::body(&ours),
            crate::report::body(&perfs),
        );
    }
}

#[test]
fn registers_are_shown_as_the_newest_perf_shows_them() {
    let (Some(corpus), Some(perf), root) = (corpus(), new_perf(), scratch()) else { return };
    fs::write(root.path().join("kallsyms"), "").unwrap();
    for file in [
        "machines/arm64/dwarf.data",
        "machines/armhf/dwarf.data",
        "machines/s390x/dwarf.data",
        "recordings/simpleperf/perf_with_arm_regs.data",
        "recordings/simpleperf/perf_g_fp.data",
        "recordings/simpleperf/perf_with_callchain_record.data",
    ] {
        let [ours, perfs] = [ferf(), Command::new(&perf)]
            .map(|tool| read(tool, "script -F tid,time,uregs", &corpus.join(file), root.path()));
        assert!(ours.contains("ABI:") || file.contains("simpleperf"), "{file}");
        assert_same_lines(file, ours.lines(), perfs.lines());
    }
}
