//! `pt encode -- COMMAND`, against a plain single-stepper and three decoders.
#![cfg(target_arch = "x86_64")]

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use ferf_abi::{Chunk, RecordType, Sideband, Source};
use ferf_perfdata::Reader;
use ferf_testkit::{TempDir, compile, new_perf, old_perf, program, scratch, stdout};

use crate::ferf;

const STATIC: &[&str] = &["-O1", "-static", "-pthread"];
const DYNAMIC: &[&str] = &["-O1", "-no-pie", "-pthread", "-DLOADS", "-ldl"];

struct Bench {
    dir: TempDir,
    program: PathBuf,
}

impl Bench {
    fn new(flags: &[&str]) -> Option<Self> {
        let dir = scratch();
        let program = compile("cc", dir.path(), "stepped.c", include_str!("stepped.c"), flags)?;
        Some(Self { dir, program })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Every run has the same addresses and environment, on which string functions branch.
    fn alike(&self, tracer: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program("setarch").unwrap_or_default());
        command.env_clear().env("PERF_BUILDID_DIR", self.path("cache")).current_dir(self.dir.path());
        command.arg("-R").arg(tracer.as_ref());
        command
    }

    fn encode(&self, flags: &str, command: &[&str]) -> Output {
        let mut encode = self.alike(ferf().get_program());
        encode.args(["pt", "encode"]).args(flags.split_whitespace()).arg("--").args(command).output().unwrap()
    }

    /// What the plain stepper sees.
    fn truth(&self, function: &str, command: &[&str]) -> Vec<String> {
        let stepper =
            compile("cc", self.dir.path(), "plain.c", include_str!("plain_stepper.c"), &["-O1"]).unwrap();
        stdout(self.alike(stepper).args(["truth", function]).args(command));
        fs::read_to_string(self.path("truth")).unwrap().lines().map(String::from).collect()
    }

    fn address_of(&self, function: &str) -> String {
        let symbols = stdout(Command::new("nm").arg(&self.program));
        let line = symbols.lines().find(|line| line.ends_with(&format!(" {function}"))).unwrap();
        line[..16].trim_start_matches('0').into()
    }

    /// Each thread's addresses, as a perf decodes them without any error.
    fn threads(&self, perf: &Path) -> Vec<Vec<String>> {
        let text = stdout(self.alike(perf).args(["script", "--itrace=i1ie", "-Ftid,ip"]));
        let mut threads = BTreeMap::<u32, Vec<_>>::new();
        for line in text.lines() {
            let [tid, ip] = line.split_whitespace().collect::<Vec<_>>()[..] else { panic!("{line}") };
            threads.entry(tid.parse().unwrap()).or_default().push(ip.into());
        }
        threads.into_values().collect()
    }

    /// The arguments that give a decoder of raw traces the only thread's trace, and its code.
    fn raw(&self) -> Vec<String> {
        let (mut reader, mut chunk) = (Reader::open(&self.path("perf.data")).unwrap(), Chunk::default());
        let (order, mut trace, mut images) = (reader.description().order, Vec::new(), BTreeMap::new());
        reader.deliver_traces();
        while reader.fill(&mut chunk).unwrap() {
            trace.extend(&chunk.trace);
            for (_, record) in chunk.records(order).filter(|(_, record)| record.kind == RecordType::MMAP2) {
                let Ok(Some(Sideband::Mmap(mmap))) = Sideband::parse(&record) else { panic!() };
                let Ok(file) = fs::read(str::from_utf8(mmap.path).unwrap()) else { continue };
                let code = &file[mmap.pgoff as usize..file.len().min((mmap.pgoff + mmap.len) as usize)];
                fs::write(self.path(&mmap.start.to_string()), code).unwrap();
                images.insert(mmap.start, format!("{0}@{0:#x}", mmap.start));
            }
        }
        fs::write(self.path("trace"), trace).unwrap();
        images.into_values().collect()
    }

    fn assert_decoded(&self, truth: &[String], what: &str) {
        let assert_true = |decoder: &str, decoded: &[String]| {
            let same = decoded.iter().zip(truth).take_while(|(ours, true_one)| ours == true_one).count();
            let near = |list: &[String]| list[same.saturating_sub(3)..list.len().min(same + 3)].join(" ");
            assert!(
                decoded == truth,
                "{what}, {decoder}, at {same}: {} is not {}",
                near(decoded),
                near(truth)
            );
        };
        for perf in [new_perf(), old_perf()].into_iter().flatten() {
            assert_true(&perf.to_string_lossy(), &self.threads(&perf).concat());
        }
        let images = self.raw();
        let mut decode = self.alike(ferf().get_program());
        decode.args(["pt", "decode", "trace"]).args(images.iter().flat_map(|image| ["--image", image]));
        assert_true("ferf", &addresses(&stdout(&mut decode)));
        let source = include_str!("../../../intel-pt/tests/pt/libipt.c");
        let build = |_| compile("cc", self.dir.path(), "libipt.c", source, &["-lipt"]);
        if let Some(libipt) = ferf_testkit::installed("/usr/include/intel-pt.h").and_then(build) {
            let pairs = images.iter().flat_map(|image| image.split('@'));
            assert_true(
                "libipt",
                &addresses(&stdout(self.alike(libipt).args(["list", "trace"]).args(pairs))),
            );
        }
    }
}

/// The first word of each line that is not an event.
fn addresses(text: &str) -> Vec<String> {
    let words =
        text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_whitespace().next());
    words.map(|word| word.trim_start_matches("0x").trim_start_matches('0').into()).collect()
}

#[test]
fn signals_string_instructions_and_an_exec_are_traced_exactly_under_any_terms() {
    let Some(bench) = Bench::new(STATIC) else { return };
    let command = ["./stepped", "exec"];
    let (truth, status) =
        (bench.truth("0", &command), bench.alike("./stepped").arg("exec").status().unwrap());
    assert!(truth.len() > 10_000 && !status.success());
    for flags in [
        "",
        "--terms noretcomp,tsc=0,mtc=0 --each-instruction",
        "--per-cpu --terms cyc,psb_period=0,mtc_period=0",
    ] {
        assert_eq!(bench.encode(flags, &command).status, status, "{flags}");
        bench.assert_decoded(&truth, flags);
    }
}

#[test]
fn a_program_of_the_system_is_traced_exactly_from_its_loader_on() {
    let bench = Bench { dir: scratch(), program: PathBuf::new() };
    let Some((_, expr)) = program("cc").zip(program("expr")) else { return };
    let command = [expr.to_str().unwrap(), "6", "*", "7"];
    assert_eq!(bench.encode("", &command).stdout, b"42\n");
    bench.assert_decoded(&bench.truth("0", &command), "expr");
}

#[test]
fn a_function_is_traced_with_the_library_that_it_loads_and_may_be_in_that_library() {
    let Some((bench, perf)) = Bench::new(DYNAMIC).zip(new_perf()) else { return };
    let command = ["./stepped", "load"];
    let truth = bench.truth(&bench.address_of("load"), &command);
    assert_eq!(bench.encode("--function load", &command).status.code(), Some(3));
    bench.assert_decoded(&truth, "load");
    bench.encode("--function cbrt", &command);
    let inner = bench.threads(&perf).concat();
    assert!(inner.len() > 20 && truth.windows(inner.len()).any(|part| part == inner));
}

#[test]
fn every_call_is_traced_in_every_thread_and_child_and_may_end_in_a_longjmp() {
    let Some((bench, perf)) = Bench::new(STATIC).zip(new_perf()) else { return };
    let calls = |function: &str| {
        let (entry, threads) = (bench.address_of(function), bench.threads(&perf));
        let mut counts: Vec<_> =
            threads.iter().map(|ips| ips.iter().filter(|ip| **ip == entry).count()).collect();
        counts.sort_unstable();
        counts
    };
    // fibonacci(5) makes 15 calls. The last command's thread replaces the process with the others' program.
    for (flags, argument, expected) in [
        ("--function fibonacci", "family", &[15, 30, 45, 60][..]),
        ("--function work --per-cpu", "family", &[15, 30, 45, 60]),
        ("--per-cpu", "family", &[0, 15, 30, 45, 60]),
        ("", "replace", &[0, 0, 15, 30, 45, 60]),
    ] {
        let output = bench.encode(flags, &["./stepped", argument]);
        assert!(output.status.success() && output.stderr.starts_with(b"[ ferf pt encode"), "{output:?}");
        assert_eq!(calls("fibonacci"), expected, "{flags}");
    }
    bench.encode("--function leap", &["./stepped", "jump"]);
    let symbols = stdout(bench.alike(&perf).args(["script", "--itrace=i1i", "-Fip,sym"]));
    assert!(calls("leap") == [4] && symbols.contains("longjmp") && !symbols.contains(" main"));
}

#[test]
fn timers_restarted_calls_a_trap_handler_and_the_vdso_leave_no_gap() {
    let Some((bench, perf)) = Bench::new(DYNAMIC).zip(new_perf()) else { return };
    let output = bench.encode("--function interrupted", &["./stepped", "interrupted"]);
    assert!(output.status.success(), "{output:?}");
    let text = stdout(bench.alike(&perf).args(["script", "--itrace=i1ie", "-Fip,dso,insn"]));
    let nops = text.lines().filter(|line| line.contains("/stepped") && line.trim_end().ends_with(": 90"));
    assert_eq!(nops.count(), 6000);
    let is_too_slow_for_the_clock = String::from_utf8_lossy(&output.stderr).contains("overflow");
    assert!(text.contains("[vdso]") && (is_too_slow_for_the_clock || !text.contains("error")));
}

#[test]
fn code_that_rewrites_its_way_is_a_marked_gap_unless_each_instruction_is_stepped() {
    let Some((bench, perf)) = Bench::new(STATIC).zip(new_perf()) else { return };
    let tells_of_gap = |flags| {
        String::from_utf8_lossy(&bench.encode(flags, &["./stepped", "patch"]).stderr).contains("overflow")
    };
    assert!(!tells_of_gap("--function patch --each-instruction") && tells_of_gap("--function patch"));
    assert!(stdout(bench.alike(&perf).args(["script", "--itrace=e"])).contains("Overflow packet"));
}

#[test]
fn a_signal_ends_the_command_and_leaves_a_whole_recording() {
    let Some((bench, perf)) = Bench::new(STATIC).zip(new_perf()) else { return };
    let mut encode = bench.alike(ferf().get_program());
    let mut child = encode
        .args(["pt", "encode", "--", "./stepped", "wait"])
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    rustix::process::kill_process(rustix::process::Pid::from_child(&child), rustix::process::Signal::INT)
        .unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(2));
    assert!(bench.threads(&perf).concat().contains(&bench.address_of("main")));
    assert!(stdout(bench.alike(&perf).arg("evlist")).starts_with("intel_pt/stepped/u"));
    assert!(stdout(bench.alike(&perf).arg("buildid-list")).contains("/stepped"));
}

#[test]
fn mistakes_are_named_and_cost_no_recording() {
    let Some(bench) = Bench::new(STATIC) else { return };
    for (flags, command, phrase) in [
        ("", "./absent", "cannot run ./absent"),
        ("--terms psb_period=16", "./stepped", "psb_period must be one of 0-15"),
        ("--terms ptw", "./stepped", "ptwrite"),
        ("--terms fast", "./stepped", "no term 'fast'"),
        ("--terms tsc=0 --per-cpu", "./stepped", "needs tsc"),
        ("--function absent -o other", "./stepped", "a function absent"),
    ] {
        let output = bench.encode(flags, &[command, "jump"]);
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(phrase),
            "{output:?}"
        );
        assert!(!bench.path("perf.data").exists());
    }
}

#[test]
fn caps_lists_the_legal_values_or_says_why_there_are_none() {
    let sysfs = scratch();
    let caps = || ferf().env("SYSFS_PATH", sysfs.path()).args(["pt", "caps"]).output().unwrap();
    assert!(String::from_utf8_lossy(&caps().stderr).contains("no Intel Processor Trace"));
    let folder = sysfs.path().join("bus/event_source/devices/intel_pt");
    fs::create_dir_all(folder.join("caps")).unwrap();
    for (name, text) in [("type", "8"), ("caps/mtc", "1"), ("caps/mtc_periods", "249")] {
        fs::write(folder.join(name), text).unwrap();
    }
    let text = String::from_utf8(caps().stdout).unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(text.contains("mtc_period 3 0,3,6,9") && text.contains("mtc_periods 0x249"), "{text}");
}
