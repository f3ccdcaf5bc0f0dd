//! Reading Intel PT recordings, beside perf 7.3.
#![cfg(target_arch = "x86_64")]

mod made_up;
mod timeline;

use std::fs::File;
use std::process::Stdio;

use ferf_testkit::{compile, corpus, new_perf, scratch, stdout};

use crate::recording::{Recording, assert_refused, assert_same_lines, errors};

fn stepped(flags: &str, argument: &str) -> Option<Recording> {
    let recording = Recording { dir: scratch(), perf: new_perf()? };
    let source = include_str!("../stepped.c");
    compile("cc", recording.dir.path(), "stepped.c", source, &["-O1", "-static", "-pthread"])?;
    let output = recording.ferf(&format!("pt encode {flags} -- ./stepped {argument}")).output().unwrap();
    assert!(errors(&output).contains("Stepped and wrote"), "{output:?}");
    Some(recording)
}

fn assert_like_perf(recording: &Recording, commands: &[&str]) {
    for command in commands {
        let (ours, perfs) = (stdout(&mut recording.ferf(command)), stdout(&mut recording.perf(command)));
        // perf 7.3 leaves the letter out.
        assert_same_lines(command, ours.replace("(x)", " ()").lines(), perfs.lines());
    }
}

/// A report's rows, in an order that does not depend on how ties are broken.
fn rows(report: &str) -> Vec<String> {
    let rows = report.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let mut rows: Vec<_> = rows.map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    rows.sort();
    rows
}

#[test]
fn script_prints_what_perf_does_through_an_exec_and_signals() {
    let Some(recording) = stepped("--terms psb_period=0", "exec") else { return };
    assert_like_perf(
        &recording,
        &[
            "script",
            "script --call-trace",
            "script --call-ret-trace",
            "script --insn-trace",
            "script --itrace=bs100 --ns -F +flags,+addr",
            "script --itrace=c --show-task-events --show-mmap-events",
            "script --itrace=cr -F +callindent,+addr",
            "script --itrace=i1us --ns",
            "script --itrace=i77il8 -F +brstack,+flags",
            "script --itrace=i50ig4 -S fibonacci",
            "script --itrace=b -S fibonacci",
        ],
    );
}

#[test]
fn the_traces_of_cpus_or_threads_are_merged_in_time() {
    for flags in ["--per-cpu --terms psb_period=0", "--function work"] {
        let Some(recording) = stepped(flags, "family") else { return };
        for command in ["script --itrace=bep --ns --show-switch-events", "script --call-ret-trace"] {
            let (ours, perfs) = (stdout(&mut recording.ferf(command)), stdout(&mut recording.perf(command)));
            // Threads that share a time may come in either order.
            let word =
                |line: &str, has: fn(&&str) -> bool| line.split_whitespace().find(has).map(String::from);
            let times =
                |text: &str| text.lines().map(|line| word(line, |it| it.ends_with(':'))).collect::<Vec<_>>();
            assert!(times(&ours) == times(&perfs), "{command}");
            let [ours, perfs] = [&ours, &perfs].map(|text| {
                let mut lines: Vec<_> = text.lines().map(str::trim_end).collect();
                lines.sort_by_cached_key(|line| word(line, |it| it.parse::<u32>().is_ok()));
                lines
            });
            assert_same_lines(command, ours, perfs);
        }
        let with =
            |threads: u8| stdout(&mut recording.ferf(&format!("script --itrace=b --num-threads {threads}")));
        assert!(with(1) == with(7));
    }
}

#[test]
fn cycles_are_counted_as_perf_counts_them_and_a_trace_needs_no_times() {
    let Some(recording) = stepped("--function variety --terms cyc", "variety") else { return };
    let commands = [
        "script --itrace=b -F ip,addr,ipc",
        "script --itrace=bA -F ip,ipc",
        "script --itrace=y1i -F ip,period",
    ];
    assert_like_perf(&recording, &commands);
    assert_like_perf(&recording, &["script --itrace=bZ"]);
    let Some(recording) = stepped("--function work --terms tsc=0", "family") else { return };
    assert_like_perf(&recording, &["script --itrace=bi10i --show-task-events"]);
}

#[test]
fn decoded_samples_are_reported_annotated_exported_and_injected() {
    let Some(recording) = stepped("--function variety", "variety") else { return };
    for command in ["report --stdio -n -s sym --itrace=i1i", "report --stdio -n -s sym --itrace=b"] {
        let (ours, perfs) = (stdout(&mut recording.ferf(command)), stdout(&mut recording.perf(command)));
        assert_eq!(rows(&ours), rows(&perfs));
    }
    let instructions = stdout(&mut recording.perf("script --itrace=i1i -F ip,sym"));
    let count = instructions.lines().filter(|line| line.ends_with(" fibonacci")).count();
    assert!(stdout(&mut recording.ferf("annotate fibonacci")).contains(&format!("({count} samples")));
    assert!(stdout(&mut recording.ferf("export --format folded")).contains("variety;fibonacci;fibonacci"));

    stdout(&mut recording.ferf("inject --itrace=i100ilbp --strip -o injected"));
    let fields = "-F tid,time,event,ip,sym,brstack --ns";
    let direct = stdout(&mut recording.perf(&format!("script --itrace=i100ilbp {fields}")));
    for mut reader in [recording.perf("script -i injected"), recording.ferf("script -i injected")] {
        assert_same_lines("injected", stdout(reader.args(fields.split(' '))).lines(), direct.lines());
    }

    let mut copy = recording.ferf("inject -i perf.data").stdout(Stdio::piped()).spawn().unwrap();
    let piped = stdout(recording.ferf("script --call-trace -i -").stdin(copy.stdout.take().unwrap()));
    assert!(copy.wait().unwrap().success() && piped == stdout(&mut recording.ferf("script --call-trace")));
    assert_eq!(stdout(&mut recording.ferf("script --no-itrace")), "");
}

#[test]
fn what_cannot_be_done_is_refused_by_name() {
    let Some(recording) = stepped("--per-cpu --function leap", "jump") else { return };
    for (command, words) in [
        ("script --itrace=bq", "'q'"),
        ("script --itrace=k", "'k'"),
        ("report --itrace=i5x", "a period"),
        ("report --itrace=i99999999999999ms", "a period"),
        ("report --itrace=g2000", "1 to 1024"),
        ("script --itrace=e+x", "-o"),
        ("script --itrace=bZ", "Z cannot"),
        ("script --call-trace --no-itrace", "--no-itrace"),
        ("export -S leap -o a.pftrace", "--symbols"),
        ("inject --strip -o a", "--itrace"),
    ] {
        assert_refused(&mut recording.ferf(command), &[words]);
    }
    stdout(&mut recording.ferf("inject --itrace -o samples"));
    assert_refused(&mut recording.ferf("script --call-trace -i samples"), &["no trace"]);
    let file = File::options().write(true).open(recording.path()).unwrap();
    file.set_len(file.metadata().unwrap().len() / 8).unwrap();
    assert!(recording.ferf("script").output().unwrap().status.code().is_some_and(|code| code < 2));
}

#[test]
fn hardware_traces_have_perfs_packets_and_errors() {
    let Some((corpus, perf)) = corpus().zip(new_perf()) else { return };
    let recording = Recording { dir: scratch(), perf };
    for name in ["perf.data.intel_pt-4.14", "perf.data.piped.intel_pt-4.14"] {
        let path = corpus.join("recordings/quipper").join(name);
        let both = |command: &str| {
            [recording.ferf(command), recording.perf(command)].map(|mut it| stdout(it.arg("-fi").arg(&path)))
        };
        let [ours, perfs] = both("report -D");
        let is_packet = |line: &&str| line.starts_with(".  ") && line.get(11..12) == Some(":");
        assert_same_lines(name, ours.lines().filter(is_packet), perfs.lines().filter(is_packet));
        let [ours, perfs] = both("script --itrace=e");
        let shared = perfs.lines().filter(|line| ours.contains(line)).count();
        // With no code at all, perf skips some addresses that we try.
        assert!(shared * 3 > perfs.lines().count() * 2, "{name}: {shared} of perf's errors");
    }
}
