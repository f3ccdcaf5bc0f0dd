//! `ferf trace`, beside strace and both perfs.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use ferf_testkit::{TempDir, compile, new_perf, old_perf, program, scratch, skip, stdout};

use crate::ferf;

const CALLS: &str = include_str!("../../../testkit/programs/calls.c");
const FIRST_FILE: &str = "a \"quoted\"\x1b[2J name";

/// A folder with the test program in it.
struct Place {
    folder: TempDir,
    calls: PathBuf,
}

impl Place {
    fn new() -> Option<Self> {
        let folder = scratch();
        let probe = ferf().args(["trace", "-e", "openat", "-o", "/dev/null", "true"]).output().unwrap();
        if !probe.status.success() || !probe.stderr.is_empty() {
            assert!(!rustix::process::geteuid().is_root() || std::env::var_os("CI").is_none(), "{probe:?}");
            skip("this user may not trace system calls and load BPF programs");
            return None;
        }
        let flags = ["-O1", "-g", "-fomit-frame-pointer", "-pthread"];
        let calls = compile("gcc", folder.path(), "calls.c", CALLS, &flags)?;
        Some(Self { folder, calls })
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.env("KNOWN_CALLS_ONLY", "");
        command.current_dir(self.folder.path());
        command
    }

    fn ferf(&self) -> Command {
        let mut command = ferf();
        command.current_dir(self.folder.path()).arg("trace");
        command
    }

    /// What a command writes to the file `text`.
    fn text(&self, command: &mut Command) -> String {
        stdout(command);
        fs::read_to_string(self.folder.path().join("text")).unwrap()
    }

    fn trace(&self, flags: &str, job: &str) -> String {
        self.text(self.ferf().args(["-o", "text"]).args(flags.split_whitespace()).arg(&self.calls).arg(job))
    }
}

/// Each line from its call on, with single spaces.
fn calls(text: &str) -> Vec<String> {
    let call =
        |line: &str| Some(line.split_once("): ")?.1.split_whitespace().skip(1).collect::<Vec<_>>().join(" "));
    text.lines().filter_map(call).collect()
}

#[track_caller]
fn assert_has(text: &str, wanted: &[&str]) {
    let calls = calls(text);
    for wanted in wanted {
        let is_match = |call: &String| glob::Pattern::new(wanted).unwrap().matches(call);
        assert!(calls.iter().any(is_match), "no {wanted} in\n{text}");
    }
}

/// Calls and errors by name, over all threads.
fn counts(summary: &str) -> BTreeMap<String, (u64, u64)> {
    let mut counts = BTreeMap::<_, (u64, u64)>::new();
    for words in summary.lines().map(|line| line.split_whitespace().collect::<Vec<_>>()) {
        if let [name, calls, errors, _, _, _, _, _] = words[..]
            && let (Ok(calls), Ok(errors)) = (calls.parse::<u64>(), errors.parse::<u64>())
        {
            let count = counts.entry(name.into()).or_default();
            *count = (count.0 + calls, count.1 + errors);
        }
    }
    counts
}

#[test]
fn counts_agree_with_strace() {
    let Some((place, strace)) = Place::new().zip(program("strace")) else { return };
    let own = place.calls.to_str().unwrap();
    let jobs: [&[&str]; 5] = [
        &[own, "family"],
        &[own, "flags"],
        &["ls", "-lR", "/usr/include/linux"],
        &["tar", "cf", "archive", "/usr/include/asm-generic"],
        &["gcc", "-fsyntax-only", "calls.c"],
    ];
    for job in jobs {
        let flags = ["-f", "-c", "-U", "name,calls,errors", "-o", "text"];
        let row = |line: &str| {
            let mut words = line.split_whitespace();
            let (name, calls) = (words.next().filter(|name| *name != "total")?, words.next()?.parse().ok()?);
            Some((name.to_owned(), (calls, words.next().map_or(0, |errors| errors.parse().unwrap()))))
        };
        let mut theirs: BTreeMap<_, _> =
            place.text(place.command(&strace).args(flags).args(job)).lines().filter_map(row).collect();
        let mut ours = counts(
            &place.text(place.ferf().env("KNOWN_CALLS_ONLY", "").args(["-s", "-o", "text"]).args(job)),
        );
        // How often these are made depends on timing, or on addresses.
        for counts in [&mut ours, &mut theirs] {
            counts
                .retain(|name, _| !["futex", "brk", "mmap", "munmap", "getrandom"].contains(&name.as_str()));
        }
        assert!(ours.len() > 10);
        assert_eq!(ours, theirs, "{job:?}");
    }
}

#[test]
fn paths_are_those_that_strace_reads() {
    let Some((place, strace)) = Place::new().zip(program("strace")) else { return };
    let job = ["-e", "openat,newfstatat,access,readlink", "-o", "text", "gcc", "-fsyntax-only", "calls.c"];
    let paths = |text: String| {
        let is_call = |line: &&str| !line.contains("[continued]") && !line.contains("resumed>");
        let lines = text.lines().filter(is_call).filter(|line| line.contains('('));
        lines.map(|line| line.split('"').nth(1).map(String::from)).collect::<Vec<_>>()
    };
    let theirs = paths(place.text(place.command(&strace).args(["-f", "-qq", "-e", "signal=none"]).args(job)));
    let ours = paths(place.text(place.ferf().args(job)));
    assert_eq!(ours.len(), theirs.len());
    // A path whose page is not in memory may be unknown.
    assert!(ours.iter().flatten().count() > ours.len() * 9 / 10);
    for (ours, theirs) in ours.iter().zip(&theirs).filter(|(ours, _)| ours.is_some()) {
        assert_eq!(ours, theirs);
    }
}

#[test]
fn arguments_and_results_are_decoded() {
    let Some(place) = Place::new() else { return };
    let text = place.trace("", "flags");
    assert!(place.folder.path().join(FIRST_FILE).exists() && !text.contains('\x1b'));
    assert_has(
        &text,
        &[
            r#"openat(dfd: CWD, filename: "a \"quoted\"\x1b?2J name", flags: RDWR|CREAT|TRUNC, mode: 0640) = *"#,
            "lseek(fd: 40<data>, offset: -1, whence: END) = -1 EINVAL (Invalid argument)",
            "fcntl(fd: 40<data>, cmd: DUPFD_CLOEXEC, arg: 50) = 50",
            "mmap(len: 4096, prot: READ|WRITE, flags: SHARED|NORESERVE, fd: 50<data>) = 0x*",
            "fsync(fd: 40) = -1 EBADF (Bad file descriptor)",
            "socket(family: LOCAL, type: DGRAM|CLOEXEC) = *",
            "getsockopt(fd: *, level: SOCKET, optname: TYPE, *) = 0",
            "kill(pid: *, sig: USR1) = 0",
            "rt_sigreturn() = 0",
            "futex(uaddr: 0x*, op: WAKE|PRIVATE_FLAG, val: 1) = 0",
            r#"openat(dfd: 60</usr>, filename: "bin", flags: RDONLY|DIRECTORY) = *"#,
            "fchdir(fd: *</usr/bin>) = 0",
            "syscall_999(arg0: 0x7) = -1 ENOSYS (Function not implemented)",
            "exit_group(error_code: 0) = [?]",
        ],
    );
    // Older kernels let no program wait for a page, and on any, another task's wait can be in the way.
    if fs::read_to_string("/proc/kallsyms").is_ok_and(|names| names.contains("trace_call_bpf_faultable")) {
        assert!((0..5).any(|_| place.trace("-e chdir", "flags").contains("\"/untouched\"")));
    }
    // One path is as long as the kernel takes, and the other too long to be shown whole.
    assert_has(&text, &[&format!("chdir(filename: \"{}\") = 0", "/".repeat(4095))]);
    assert_has(&text, &["chdir(filename: 0x*) = -1 ENAMETOOLONG (File name too long)"]);
}

#[test]
fn children_threads_and_execs_keep_their_own_descriptors() {
    let Some(place) = Place::new() else { return };
    let text = place.trace("-e fsync,fdatasync,execve", "family");
    assert_has(
        &text,
        &["fsync(fd: 40<data>)*", "fdatasync(fd: 40<data>)*", "fdatasync(fd: 50)*", "execve(*"],
    );
    assert!(!text.contains("close("), "{text}");
    // Only the first exec began before the trace did.
    assert_eq!(text.lines().filter(|line| line.trim_start().starts_with('?')).count(), 1, "{text}");
    assert!(!place.trace("--no-inherit -e fsync", "family").contains("fsync"));
}

#[test]
fn flags_choose_calls() {
    let Some(place) = Place::new() else { return };
    let failures = place.trace("--failure", "flags");
    assert!(calls(&failures).len() > 3 && failures.lines().all(|line| line.contains("= -1 E")), "{failures}");
    let others = place.trace("-e !*stat*,mmap", "flags");
    assert!(others.contains("fsync(") && !others.contains(" mmap(") && !others.contains("stat"), "{others}");
    let slow = place.trace("--duration 30", "sleep");
    assert!(slow.contains("nanosleep("), "{slow}");
    let duration = |line: &str| line.split(['(', 'm']).nth(1).unwrap().trim().parse::<f64>().unwrap();
    assert!(slow.lines().all(|line| duration(line) >= 30.0), "{slow}");
    assert_eq!(place.trace("--max-events 3 -e getppid", "loop").lines().count(), 3);
    let both = place.trace("-S --errno-summary -e fsync,sched:sched_process_exec", "flags");
    assert_has(&both, &["sched:sched_process_exec(filename=*calls pid=*)", "fsync(*"]);
    assert!(both.contains("\tEBADF: 1") && counts(&both).len() == 1, "{both}");
    let status = place.ferf().args(["-o", "text", "sh", "-c", "exit 7"]).status().unwrap();
    assert_eq!(status.code(), Some(7));
}

#[test]
fn stacks_reach_their_root() {
    let Some(place) = Place::new() else { return };
    let text = place.trace("--call-graph dwarf -e fsync", "flags");
    let names: Vec<_> = text.lines().filter_map(|line| line.split_whitespace().next()).collect();
    assert!(names.windows(2).any(|pair| pair == ["flags", "main"]) && names.ends_with(&["_start"]), "{text}");
}

#[test]
fn a_running_process_is_traced_alone_or_with_the_machine() {
    let Some(place) = Place::new() else { return };
    for flag in ["-p", "-t", "-a"] {
        let mut child = place
            .command(&place.calls)
            .arg("serve")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let pid = child.id().to_string();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        let mut tracer = place.ferf();
        tracer
            .args(["-o", "text", "-e", "fchmodat,fdatasync,ppoll,poll", flag])
            .args((flag != "-a").then_some(&pid));
        let mut tracer = tracer
            .args(["sh", "-c", "echo; read line"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        BufReader::new(tracer.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        child.stdin.take().unwrap().write_all(b"x").unwrap();
        assert!(child.wait().unwrap().success());
        let _ = tracer.stdin.take().unwrap().write_all(b"\n");
        assert!(tracer.wait().unwrap().success());
        let text = fs::read_to_string(place.folder.path().join("text")).unwrap();
        let descriptor = if flag == "-p" { "fdatasync(fd: 40</*/data>)*" } else { "fdatasync(fd: 40)*" };
        assert_has(&text, &[r#"fchmodat(dfd: CWD, filename: "served", mode: 0600)*"#, descriptor]);
        assert!(!text.contains(&format!("/{} ", tracer.id())) && (flag == "-a" || !text.contains("ferf/")));
    }
}

#[test]
fn losses_are_told_and_no_exit_gets_another_entry() {
    let Some(place) = Place::new() else { return };
    let output = place
        .ferf()
        .args(["-m", "1", "-e", "lseek", "-o", "text"])
        .arg(&place.calls)
        .arg("seek")
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("ferf: lost "), "{output:?}");
    let text = fs::read_to_string(place.folder.path().join("text")).unwrap();
    assert!(text.contains("LOST "));
    // Each of these calls returns its argument.
    for call in calls(&text).iter().filter(|call| call.starts_with("lseek") && call.contains(" = ")) {
        assert!(call.contains(&format!("offset: {},", call.rsplit(' ').next().unwrap())), "{call}");
    }
}

#[test]
fn recordings_pass_between_ferf_and_perf() {
    let Some(place) = Place::new() else { return };
    let job =
        |command: &mut Command| stdout(command.args(["record", "-o", "ours"]).arg(&place.calls).arg("flags"));
    job(&mut place.ferf());
    let replayed = place.text(place.ferf().args(["-i", "ours", "-o", "text"]));
    assert_has(&replayed, &["fcntl(fd: 40<data>, cmd: DUPFD_CLOEXEC, arg: 50) = 50"]);
    for (is_new, perf) in [(true, new_perf()), (false, old_perf())] {
        let Some(perf) = perf else { continue };
        for is_theirs in [false, true] {
            let mut recorder = if is_theirs { place.command(&perf) } else { place.ferf() };
            job(recorder.args(is_theirs.then_some("trace")));
            let flags = ["-T", "-i", "ours", "-o", "text"];
            let ours = place.text(place.ferf().args(flags));
            fs::remove_file(place.folder.path().join("text")).unwrap();
            let theirs = place.text(place.command(&perf).arg("trace").args(flags));
            let plain = |text: &str| {
                let is_plain = |line: &&str| {
                    [" mprotect(", " munmap(", " set_robust_list("].iter().any(|it| line.contains(it))
                };
                // The last digit of a time may be rounded the other way.
                let columns = |line: &str| format!("{:.8}{}", line, &line[line.find("): ").unwrap()..]);
                text.lines().filter(is_plain).map(columns).collect::<Vec<_>>()
            };
            assert!(plain(&ours).len() > 3 && plain(&ours).len() == plain(&theirs).len(), "{ours}\n{theirs}");
            if is_new {
                assert_eq!(plain(&ours), plain(&theirs));
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_32_bit_program_has_its_own_numbers() {
    const SOURCE: &str = r#"
        static int call(int n, const void *a, int b) { __asm__ volatile("int $0x80" : "+a"(n) : "b"(a), "c"(b) : "memory"); return n; }
        void _start(void) { volatile char root[] = "/"; call(6, (void *) call(5, (char *) root, 0x10000), 0); call(1, 0, 0); }"#;
    let Some(place) = Place::new() else { return };
    let flags = ["-m32", "-nostdlib", "-static", "-fno-pic", "-fno-stack-protector"];
    let narrow = compile("gcc", place.folder.path(), "narrow.c", SOURCE, &flags).unwrap();
    if Command::new(&narrow).status().is_err() {
        return skip("this kernel runs no 32-bit programs");
    }
    let text =
        place.text(place.ferf().args(["-o", "text", "-e", "open,close,exit,execve", "env"]).arg(narrow));
    assert_has(
        &text,
        &[
            r#"open(filename: "/", flags: RDONLY|DIRECTORY) = *"#,
            "close(fd: *</>) = 0",
            "exit(*",
            "execve(*) = 0",
        ],
    );
}

#[test]
fn what_cannot_work_is_refused_by_name() {
    for (flags, named) in [
        ("-e opeen true", "opeen"),
        ("record -e openat true", "every call"),
        ("--pf maj true", "--pf"),
        ("--duration soon true", "--duration"),
        ("-i perf.data -a", "--all-cpus"),
        ("-s -e sched:sched_switch true", "--syscalls"),
    ] {
        let output = ferf().arg("trace").args(flags.split(' ')).output().unwrap();
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(named),
            "{output:?}"
        );
    }
}
