//! `ferf record` on the running kernel. Both perfs read what it writes.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use ferf_host::{Linux, machine};
use ferf_testkit::{NOBODY, TempDir, compile, new_perf, old_perf, scratch, skip, stdout};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::ferf;
use crate::recording::errors;

/// Two threads that spin, each for the milliseconds of CPU time in the argument. It prints the second's id.
const SPIN: &str = r#"
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>
static long limit;
static int more(void) {
    struct timespec t;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t);
    return t.tv_sec * 1000 + t.tv_nsec / 1000000 < limit;
}
__attribute__((noipa)) void first_leaf(void) { for (volatile int i = 0; i < 100000; i++); }
__attribute__((noipa)) void second_leaf(void) { for (volatile int i = 0; i < 100000; i++); }
__attribute__((noipa)) void first_caller(void) { while (more()) first_leaf(); }
static void *second(void *unused) {
    printf("%d\n", gettid());
    fflush(stdout);
    while (more()) second_leaf();
    return unused;
}
int main(int count, char **words) {
    pthread_t thread;
    limit = atol(words[1]);
    pthread_create(&thread, 0, second, 0);
    first_caller();
    return pthread_join(thread, 0);
}
"#;

/// A folder with the program `spin`, in which recordings are made and read.
pub struct Bench {
    pub folder: TempDir,
    pub perfs: [PathBuf; 2],
}

/// A program that is killed when the test ends.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Running {
    /// Starts a command that runs `spin`, and returns once the second thread has told its id.
    pub fn start(command: &mut Command) -> (Self, String) {
        let mut running = Self(command.stdout(Stdio::piped()).spawn().unwrap());
        let tid = BufReader::new(running.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        (running, tid)
    }
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn paranoid() -> i64 {
    machine::setting(&Linux::from_environment(), "perf_event_paranoid").unwrap_or(i64::MAX)
}

impl Bench {
    pub fn new() -> Option<Self> {
        if !is_root() && paranoid() > 2 {
            skip("this user may not use perf events");
            return None;
        }
        let folder = scratch();
        compile("cc", folder.path(), "spin.c", SPIN, &["-O2", "-fomit-frame-pointer", "-pthread"])?;
        Some(Self { folder, perfs: [old_perf()?, new_perf()?] })
    }

    pub fn as_root() -> Option<Self> {
        if !is_root() {
            skip("it needs root");
            return None;
        }
        Self::new()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn here(&self, mut command: Command, words: &str) -> Command {
        command
            .current_dir(self.folder.path())
            .env("HOME", self.folder.path())
            .args(words.split_whitespace());
        command
    }

    pub fn command(&self, words: &str) -> Command {
        self.here(ferf(), &format!("record {words}"))
    }

    /// Records, and returns the number of samples that ferf says it wrote.
    fn record(&self, words: &str) -> usize {
        let output = self.command(words).output().unwrap();
        assert!(output.status.success(), "{words}: {}", errors(&output));
        errors(&output).rsplit_once('(').unwrap().1.split(' ').next().unwrap().parse().unwrap()
    }

    pub fn perf(&self, perf: &Path, words: &str) -> String {
        stdout(&mut self.here(Command::new(perf), words))
    }

    /// What each perf's `script` prints.
    pub fn scripts(&self, flags: &str) -> [String; 2] {
        self.perfs.each_ref().map(|perf| self.perf(perf, &format!("script -f -i perf.data {flags}")))
    }

    /// Which of the two threads' functions both perfs find samples in.
    pub fn leaves(&self) -> [bool; 2] {
        let [old, new] = self
            .scripts("-G -F ip,sym")
            .map(|text| ["first_leaf", "second_leaf"].map(|leaf| text.contains(leaf)));
        assert_eq!(old, new);
        new
    }

    /// Opens the folder to other users, with a copy of ferf, since the build folder may be closed to them.
    pub fn ferf_for_all(&self) -> PathBuf {
        // A copy by another process leaves no writer open here.
        stdout(Command::new("cp").arg(ferf().get_program()).arg(self.path("ferf")));
        fs::set_permissions(self.folder.path(), fs::Permissions::from_mode(0o777)).unwrap();
        self.path("ferf")
    }

    pub fn spinning(&self) -> (Running, String) {
        Running::start(&mut self.here(Command::new(self.path("spin")), "60000"))
    }
}

#[test]
fn both_perfs_read_every_form() {
    let Some(bench) = Bench::new() else { return };
    for flags in [
        "",
        "-z",
        "-z=3 --",
        "-z12 -g",
        "--threads",
        "--threads -z -g",
        "-B -k mono",
        "-e cs,task-clock -d -W",
    ] {
        let samples = bench.record(&format!("{flags} ./spin 30"));
        assert_eq!(bench.path("perf.data").is_dir(), flags.contains("--threads"));
        assert_eq!(bench.scripts("-G -F tid").map(|text| text.lines().count()), [samples; 2], "{flags}");
        assert_eq!(bench.leaves(), [true; 2], "{flags}");
    }
}

#[test]
fn a_pipe_holds_nothing_that_the_command_prints() {
    let Some(bench) = Bench::new() else { return };
    for flags in ["-q -o - ./spin 30", "-q -g -z -e task-clock,faults -o - ./spin 30"] {
        let output =
            bench.command(flags).stdout(File::create(bench.path("piped")).unwrap()).output().unwrap();
        assert!(errors(&output).trim().parse::<u32>().is_ok(), "{}", errors(&output));
        for perf in &bench.perfs {
            let mut script = bench.here(Command::new(perf), "script -i - -G -F ip,sym");
            assert!(stdout(script.stdin(File::open(bench.path("piped")).unwrap())).contains("second_leaf"));
        }
    }
}

#[test]
fn stacks_are_whole_without_frame_pointers() {
    let Some(bench) = Bench::new() else { return };
    let cases = [
        ("-g", false),
        ("-F 997 --call-graph dwarf,64000 -g --aio --sample-cpu --mmap-pages 16M", false),
        ("--call-graph=dwarf --freq=999 --event=cycles:u --keep-stacks", true),
    ];
    for (flags, keeps_copies) in cases {
        bench.record(&format!("{flags} ./spin 30"));
        assert_eq!(
            bench.perf(&bench.perfs[1], "evlist -v -i perf.data").contains("STACK_USER"),
            keeps_copies
        );
        for script in bench.scripts("-F ip,sym --no-inline") {
            let stacks = script
                .split("\n\n")
                .map(|stack| stack.lines().filter_map(|frame| frame.split_whitespace().nth(1)));
            let stacks = stacks.map(|frames| frames.collect::<Vec<_>>().join(" "));
            let stacks: Vec<_> = stacks.filter(|stack| stack.contains("first_leaf")).collect();
            let is_whole = |stack: &String| {
                stack.contains("first_leaf first_caller main ") && stack.ends_with(" _start")
            };
            assert!(!stacks.is_empty() && stacks.iter().all(is_whole), "{flags}: {stacks:?}");
        }
    }
}

#[test]
fn attrs_are_those_of_the_newest_perf() {
    let Some(bench) = Bench::as_root() else { return };
    let is_ours_to_choose = |line: &str, field: &str| {
        field.starts_with("size")
            || field.starts_with("exclude_callchain_kernel")
            || line.starts_with("dummy") && field.starts_with("disabled")
    };
    let attrs = |file: &str| -> Vec<BTreeSet<String>> {
        let list = bench.perf(&bench.perfs[1], &format!("evlist -v -i {file}"));
        let fields = |line: &str| {
            line.split(", ").filter(|field| !is_ours_to_choose(line, field)).map(String::from).collect()
        };
        list.lines().filter(|line| !line.starts_with('#')).map(fields).collect()
    };
    for flags in [
        "-e cpu-clock",
        "-e cs,faults/period=5/u -c 1000 -d",
        "-e {cpu-clock,page-faults}:S",
        "-e {task-clock,cs}:u -F 99 --sample-cpu --switch-events",
        "-e task-clock -i -k mono -W --call-graph fp --all-user",
        "-e cs -c 3 -P -T --all-kernel",
        "-e cpu-clock -D 1",
        "-e cpu-clock -a",
        "-C 0 -e cpu-clock:ppp,cs:GI,cs:H,cs:k",
    ] {
        bench.record(&format!("--no-bpf-event {flags} true"));
        bench.perf(&bench.perfs[1], &format!("record --no-bpf-event -N -o theirs {flags} true"));
        assert_eq!(attrs("perf.data"), attrs("theirs"), "{flags}");
    }
}

#[test]
fn the_commands_ending_is_passed_on() {
    let Some(bench) = Bench::new() else { return };
    assert_eq!(bench.command("sh -c").arg("exit 7").output().unwrap().status.code(), Some(7));
    assert_eq!(
        bench.command("-g sh -c").arg("kill -USR1 $$").output().unwrap().status.signal(),
        Some(Signal::USR1.as_raw())
    );
    assert_eq!(stdout(&mut bench.command("echo -o x -- --help")), "-o x -- --help\n");
}

#[test]
fn an_interrupted_recording_is_a_good_one() {
    let Some(bench) = Bench::new() else { return };
    for (signal, send) in [(Signal::INT, kill_process_group as fn(_, _) -> _), (Signal::TERM, kill_process)] {
        let _ = fs::remove_file(bench.path("perf.data"));
        let (mut recorder, tid) = Running::start(bench.command("-q -g ./spin 60000").process_group(0));
        while fs::metadata(bench.path("perf.data")).map_or(0, |file| file.len()) < 20_000 {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        send(Pid::from_child(&recorder.0), signal).unwrap();
        assert_eq!(recorder.0.wait().unwrap().signal(), Some(signal.as_raw()));
        assert!(!Path::new(&format!("/proc/{tid}")).exists());
        assert_eq!(bench.leaves(), [true; 2]);
    }
}

#[test]
fn an_earlier_recording_survives() {
    let Some(bench) = Bench::new() else { return };
    let content = |name| fs::read(bench.path(name)).unwrap();
    bench.record("true");
    let first = content("perf.data");
    bench.record("true");
    let second = content("perf.data");
    assert_eq!(fs::metadata(bench.path("perf.data")).unwrap().mode() & 0o777, 0o600);
    for (words, fault) in [
        ("no-such-program", "cannot run no-such-program"),
        ("./spin.c", "execute permission"),
        ("-e no-such-event touch ran", "no-such-event"),
        ("-e sched:nothing touch ran", "trace"),
        ("-e software/config=999/ touch ran", "cannot open"),
        ("-o nowhere/perf.data touch ran", "cannot write nowhere"),
        ("-o . touch ran", "is a folder"),
        ("-p 2147483647 touch ran", "no process"),
        ("-C 65000 touch ran", "not online"),
        ("-G no-such-group touch ran", "control group"),
        ("-g -m 1 touch ran", "-m"),
        ("-F 0 touch ran", "above 0"),
        ("-z23 touch ran", "0..=22"),
        ("-D 1-2 touch ran", "not supported"),
        ("--call-graph dwarf,70000 touch ran", "65528"),
    ] {
        let output = bench.command(words).output().unwrap();
        let is_about_privilege = !is_root() && errors(&output).contains("paranoid");
        assert!(
            !output.status.success() && (errors(&output).contains(fault) || is_about_privilege),
            "{words}: {}",
            errors(&output)
        );
    }
    assert!(!bench.path("ran").exists());
    assert_eq!((content("perf.data.old"), content("perf.data")), (first, second));
}

#[test]
fn only_the_chosen_threads_are_recorded() {
    let Some(bench) = Bench::new() else { return };
    let (running, tid) = bench.spinning();
    let pid = running.0.id();
    for (words, leaves) in [
        (format!("-p {pid} sleep 0.3"), [true, true]),
        (format!("-g --per-thread -p {pid} sleep 0.3"), [true, true]),
        (format!("-t {tid} sleep 0.3"), [false, true]),
        ("--no-inherit ./spin 30".into(), [true, false]),
        ("--per-thread ./spin 30".into(), [true, false]),
        ("-D 5 ./spin 100".into(), [true, true]),
        ("-D 600000 ./spin 30".into(), [false, false]),
    ] {
        bench.record(&words);
        assert_eq!(bench.leaves(), leaves, "{words}");
    }
}

#[test]
fn recording_a_process_ends_with_it() {
    let Some(bench) = Bench::new() else { return };
    let (running, _) = bench.spinning();
    let mut recorder = Running(bench.command(&format!("-q -p {}", running.0.id())).spawn().unwrap());
    while !bench.path("perf.data").exists() {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    drop(running);
    assert!(recorder.0.wait().unwrap().success());
    assert!(bench.scripts("--show-task-events").iter().all(|text| text.contains("PERF_RECORD_EXIT")));
}

#[test]
fn whole_cpus_are_recorded_with_the_names_of_what_was_running() {
    let Some(bench) = Bench::as_root() else { return };
    let _running = bench.spinning();
    bench.record("-a -e cpu-clock,context-switches/period=1/ -g sleep 0.3");
    assert_eq!(bench.leaves(), [true; 2]);
    assert!(
        bench
            .scripts("-F ip,sym,dso --no-inline")
            .iter()
            .all(|text| text.contains("schedule ([kernel.kallsyms])"))
    );

    let last = *machine::online_cpus(&Linux::from_environment()).last().unwrap();
    bench.record(&format!("-C {last} sleep 0.1"));
    for script in bench.scripts("-F cpu") {
        assert_eq!(script.split_whitespace().collect::<BTreeSet<_>>(), [&*format!("[{last:03}]")].into());
    }
}

#[test]
fn a_control_group_is_recorded_alone() {
    struct Cgroup(PathBuf);
    impl Drop for Cgroup {
        fn drop(&mut self) {
            fs::remove_dir(&self.0).unwrap();
        }
    }
    let Some(bench) = Bench::as_root() else { return };
    let name = format!("ferf-test-{}", std::process::id());
    let folder = machine::cgroup_root(&Linux::from_environment()).map(|root| Path::new(&root).join(&name));
    let Some(cgroup) = folder.filter(|folder| fs::create_dir(folder).is_ok()).map(Cgroup) else {
        return skip("no control group can be made");
    };
    let ((inside, _), _outside) = (bench.spinning(), bench.spinning());
    fs::write(cgroup.0.join("cgroup.procs"), inside.0.id().to_string()).unwrap();
    bench.record(&format!("-e cpu-clock -G {name} sleep 0.3"));
    for script in bench.scripts("-F pid,ip,sym") {
        let spinners = script.lines().filter(|line| line.ends_with("_leaf"));
        let pids: BTreeSet<_> = spinners.filter_map(|line| line.split_whitespace().next()).collect();
        assert_eq!(pids, [&*inside.0.id().to_string()].into());
    }
}

#[test]
fn lost_samples_are_counted_as_perf_counts_them() {
    let Some(bench) = Bench::new() else { return };
    // The command holds the recorder still while its rings overflow.
    let script = "kill -STOP $PPID; ./spin 100; kill -CONT $PPID; ./spin 20";
    let told = errors(&bench.command("-e task-clock -m 1 sh -c").arg(script).output().unwrap());
    let lost = told.split_once("lost ").unwrap().1.split(' ').next().unwrap();
    let report = bench.perf(&bench.perfs[1], "report --stdio -i perf.data");
    assert!(report.contains(&format!("Total Lost Samples: {lost}\n")), "{told}{report}");
}

#[test]
fn an_ordinary_user_is_profiled_in_user_space() {
    let Some(bench) = Bench::as_root() else { return };
    if paranoid() != 2 {
        return skip("kernel.perf_event_paranoid is not 2");
    }
    bench.ferf_for_all();
    let as_nobody = |words: &str| {
        bench.here(Command::new(bench.path("ferf")), words).uid(NOBODY).gid(NOBODY).output().unwrap()
    };
    let output = as_nobody("record -g -m 1G ./spin 30");
    assert!(output.status.success() && errors(&output).contains("user space only"), "{}", errors(&output));
    assert_eq!(bench.leaves(), [true; 2]);
    let (running, _) = bench.spinning();
    assert!(errors(&as_nobody("record -a true")).contains("perf_event_paranoid=0"));
    assert!(errors(&as_nobody(&format!("record -p {} true", running.0.id()))).contains("another user"));
}
