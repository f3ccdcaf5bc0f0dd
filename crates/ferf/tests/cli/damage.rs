//! Cut and damaged recordings, through every command that reads them.

use std::fs;
use std::path::Path;
use std::process::Command;

use ferf_testkit::{corpus, scratch, stdout};

use crate::recording::{Recording, errors};

const COMMANDS: [&str; 6] = [
    "script -F +srcline",
    "report",
    "report --json -s srcline,pid",
    "export --format svg",
    "report -D",
    "buildid-list",
];

/// Damages the file in several seeded ways. Each run has 2 GB of address space and 20 s of CPU time.
fn survives_damage(recording: &Path, tries: u64) {
    let (dir, intact) = (scratch(), fs::read(recording).unwrap());
    for seed in 0..tries {
        let (mut random, mut bytes) = (fastrand::Rng::with_seed(seed ^ intact.len() as u64), intact.clone());
        for _ in 0..1 << random.u32(..7) {
            // Half of the damage goes to the start, where the attrs and the mappings are.
            let reach = if random.bool() { bytes.len().min(2048) } else { bytes.len() };
            let at = random.usize(8..reach - 8);
            let word = [0, u64::MAX, 1 << random.u32(..64), random.u64(..)][random.usize(..4)].to_le_bytes();
            let len = 1 << random.u32(..4);
            bytes[at..at + len].copy_from_slice(&word[..len]);
        }
        fs::write(dir.path().join("perf.data"), bytes).unwrap();
        let words = COMMANDS[seed as usize % COMMANDS.len()];
        let mut limited = Command::new("sh");
        limited
            .arg("-c")
            .arg(format!("ulimit -v 2000000 && ulimit -t 20 && exec \"$0\" {words} -i perf.data >/dev/null"));
        let output = limited
            .arg(env!("CARGO_BIN_EXE_ferf"))
            .env_remove("DEBUGINFOD_URLS")
            .current_dir(dir.path())
            .output()
            .unwrap();
        let is_clean = matches!(output.status.code(), Some(0 | 1)) && !errors(&output).contains("panicked");
        assert!(
            is_clean,
            "{words} on {} with seed {seed}: {}\n{}",
            recording.display(),
            output.status,
            errors(&output)
        );
    }
}

#[test]
fn damaged_fresh_recordings_cause_no_panic() {
    for flags in [
        "-g -e cpu-clock",
        "--call-graph dwarf,512 -F 200 -e cpu-clock:u",
        "-z -e {cpu-clock:u,page-faults:u}:S",
    ] {
        let Some(recording) = Recording::of_calls(flags) else { return };
        survives_damage(&recording.path(), 30);
    }
}

#[test]
fn damaged_corpus_recordings_cause_no_panic() {
    let Some(corpus) = corpus() else { return };
    crate::corpus::recordings(&corpus).iter().for_each(|(path, _)| survives_damage(path, 6));
}

#[test]
fn a_cut_file_gives_what_is_left_with_the_offset_and_the_cause() {
    let Some(recording) = Recording::of_calls("-e cpu-clock:u") else { return };
    let whole = stdout(&mut recording.ferf("script -F time,ip"));
    let dump = stdout(&mut recording.ferf("script -D"));
    // The dump is in time order, which is not the file's if the program changed CPU.
    let titles = dump.lines().filter(|line| line.contains("PERF_RECORD_SAMPLE"));
    let hex = |title: &str| u64::from_str_radix(&title.split_whitespace().nth(1).unwrap()[2..], 16).unwrap();
    let offset = *titles.map(hex).collect::<std::collections::BTreeSet<_>>().iter().nth(20).unwrap();
    let file = fs::File::options().write(true).open(recording.path()).unwrap();
    file.set_len(offset + 12).unwrap();
    for command in ["script -F time,ip", "report", "export --format folded"] {
        let output = recording.ferf(command).output().unwrap();
        assert!(
            output.status.success()
                && errors(&output).contains(&format!("offset {offset:#x}: the file is cut short")),
            "{}",
            errors(&output)
        );
    }
    let left = stdout(&mut recording.ferf("script -F time,ip"));
    assert!(left.lines().count() == 20 && left.lines().all(|line| whole.contains(line)), "{left}");
}
