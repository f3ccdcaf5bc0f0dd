//! `ferf script`, beside the newest perf.

use std::io::Read;
use std::process::Stdio;

use ferf_testkit::stdout;

use crate::recording::{Recording, assert_refused, assert_same_lines, errors};

/// The samples taken in the program's own functions, where the C library's debug information plays no part.
const OWN: &str = "--symbols heavy,light,recurse";

fn compare(recording: &Recording, flags: &str) {
    let words = format!("script -i perf.data {flags}");
    assert_same_lines(
        &words,
        stdout(&mut recording.ferf(&words)).lines(),
        stdout(&mut recording.perf(&words)).lines(),
    );
}

#[test]
fn frame_pointer_samples_are_printed_as_perf_prints_them() {
    let Some(recording) = Recording::of_calls("-g -e cpu-clock:u --sample-cpu --switch-events -d -I") else {
        return;
    };
    for flags in [
        "--no-inline",
        "-G --ns",
        "-G -F +pid,+misc,-period",
        "-G -F comm,tid,ip,sym,dsoff",
        "-G -F sw:time,event,addr,iregs",
        "-F pid,event,ip --no-inline --max-stack 2",
        "-F comm,pid --show-task-events --show-mmap-events --show-switch-events",
        "-G -C 0,1 --comms calls --dsos calls",
        &format!("-G -F +srcline --full-source-path {OWN}"),
    ] {
        compare(&recording, flags);
    }
}

#[test]
fn stack_copies_are_unwound_as_perf_unwinds_them() {
    let Some(recording) = Recording::of_calls("--call-graph dwarf -F 999 -e cpu-clock:u") else { return };
    compare(&recording, &format!("--no-inline {OWN}"));
    compare(&recording, &format!("--max-stack 3 -F +uregs {OWN}"));
    compare(&recording, &format!("--max-stack 3 -F +srcline {OWN}"));
    assert!(stdout(&mut recording.ferf("script")).contains(" count_down+0x"));
}

#[test]
fn counter_readings_and_compressed_records_are_printed_as_perf_prints_them() {
    let Some(recording) = Recording::of_calls("-z -c 500000 -e {cpu-clock:u,page-faults:u}:S") else {
        return;
    };
    compare(&recording, "");
}

#[test]
fn deferred_call_chains_are_printed_as_perf_prints_them() {
    // A kernel that cannot defer gives ordinary chains.
    let Some(recording) = Recording::of_calls("--call-graph fp,defer -e cpu-clock") else { return };
    compare(&recording, "--no-inline -F tid,time,ip,dso");
}

#[test]
fn slices_of_time_share_no_sample_and_miss_none() {
    let Some(recording) = Recording::of_calls("-e cpu-clock:u") else { return };
    let script = |flags: &str| stdout(&mut recording.ferf(&format!("script --ns {flags}")));
    let (all, quarters) = (script(""), [1, 2, 3, 4].map(|quarter| script(&format!("--time 25%/{quarter}"))));
    assert!(quarters.iter().all(|quarter| !quarter.is_empty()));
    assert_eq!(quarters.concat(), all);
    let time =
        |line: usize| all.lines().nth(line).unwrap().split_whitespace().nth(2).unwrap().trim_end_matches(':');
    compare(&recording, &format!("--time {},{}", time(5), time(20)));
}

#[test]
fn the_output_is_the_same_for_any_number_of_threads() {
    let Some(recording) = Recording::of_calls("--call-graph dwarf,1024 -F 20000 -e cpu-clock") else {
        return;
    };
    for command in
        ["script", "report", "report --json -s srcline,pid", "export --format folded", "export --format svg"]
    {
        let output =
            |threads: u32| stdout(&mut recording.ferf(&format!("{command} --num-threads {threads}")));
        let alone = output(1);
        assert!([2, 7].into_iter().all(|threads| output(threads) == alone), "{command}");
    }
}

#[test]
fn a_closed_pipe_is_a_quiet_success() {
    let Some(recording) = Recording::of_calls("-g -e cpu-clock:u") else { return };
    for command in ["script", "report -D", "report", "export --format svg", "evlist", "report --header-only"]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut child = recording.ferf(command).stdout(writer).stderr(Stdio::piped()).spawn().unwrap();
        let mut said = String::new();
        child.stderr.take().unwrap().read_to_string(&mut said).unwrap();
        assert_eq!((child.wait().unwrap().code(), said.as_str()), (Some(0), ""), "{command}");
    }
    let full = std::fs::File::create("/dev/full").unwrap();
    let output = recording.ferf("script").stdout(full).output().unwrap();
    assert!(!output.status.success() && errors(&output).contains("No space left"));
}

#[test]
fn what_cannot_be_printed_is_refused_by_name() {
    let Some(recording) = Recording::of_calls("-e cpu-clock:u") else { return };
    let lacks_address =
        "Samples for 'cpu-clock:u' event do not have ADDR attribute set. Cannot print 'addr' field.";
    for (flags, words) in [
        ("-F pid,event,addr,ip", lacks_address),
        ("-F +brcntr", "'brcntr'"),
        ("-F comm,+pid", "cannot be mixed"),
        ("-F symoff", "'sym'"),
        ("--time 2,1", "--time"),
        ("-C 0", "--sample-cpu"),
        ("--kallsyms nowhere", "nowhere"),
        ("--gen-script python", "--gen-script"),
    ] {
        assert_refused(&mut recording.ferf(&format!("script {flags}")), &[words]);
    }
}
