//! Attaching to busy processes, `--control`, and recordings that keep only part or come in several files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use ferf_testkit::{NOBODY, compile, stdout};
use rustix::process::{Pid, Signal, kill_process};

use crate::record::{Bench, Running, is_root, paranoid};
use crate::recording::errors;

/// Faults are exact where clocks are not: `touch` makes 16, each at an address of its own.
const TOUCH: &str = r#"
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
__attribute__((noipa)) void touch(volatile char *pages) { for (int i = 0; i < 16; i++) pages[i << 16] = 1; }
__attribute__((noipa)) void work(void) {
    char *pages = mmap(0, 16 << 16, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(pages, 16 << 16, MADV_NOHUGEPAGE);
    touch(pages);
    munmap(pages, 16 << 16);
}
"#;

/// 500 threads, each replaced by its own child after a while, 20 of them at once. After a line of input, each
/// line of threads works once and ends.
const CHURN: &str = r#"
static _Atomic int is_time, left = 500;
static pthread_attr_t small;
static void *live(void *line) {
    pthread_t next;
    usleep((long)line < 20 ? 500 : 100000 + 1000 * (long)line);
    if (is_time) work(), left--;
    else if (pthread_create(&next, &small, live, line)) abort();
    return 0;
}
int main(void) {
    pthread_t thread;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 1 << 17);
    pthread_attr_setdetachstate(&small, PTHREAD_CREATE_DETACHED);
    for (long line = 0; line < 500; line++) pthread_create(&thread, &small, live, (void *)line);
    puts("ready"), fflush(stdout);
    getchar();
    for (is_time = 1; left;) usleep(1000);
}
"#;

/// For each number that it reads, works that often in a new thread of a child that outlives its parent.
const WORKER: &str = r#"
static void *shift(void *times) {
    pthread_setname_np(pthread_self(), "shift");
    for (long i = 0; i < (long)times; i++) work(), usleep(1000);
    return 0;
}
int main(void) {
    pthread_t thread;
    int alive[2];
    if (pipe(alive) || fork()) return close(alive[1]), read(alive[0], alive, 1);
    if (fork()) _exit(0);
    puts("ready"), fflush(stdout);
    for (long times; scanf("%ld", &times) == 1; puts("done"), fflush(stdout))
        pthread_create(&thread, 0, shift, (void *)times), pthread_join(thread, 0);
}
"#;

const FAULTS: &str = "-e page-faults:u -c 1 -m 4M";

fn build(bench: &Bench, name: &str, main: &str) {
    compile("cc", bench.folder.path(), &format!("{name}.c"), &format!("{TOUCH}{main}"), &["-O2", "-pthread"])
        .unwrap();
}

fn wait_until(is_done: impl Fn() -> bool) {
    assert!((0..6000).any(|_| is_done() || (sleep(Duration::from_millis(10)), false).1), "it never happened");
}

/// The two FIFOs of a control channel.
struct Client(File, File);

impl Client {
    fn new(bench: &Bench) -> Self {
        stdout(&mut bench.here(Command::new("mkfifo"), "-m 666 ctl ack"));
        let open = |name| File::options().read(true).write(true).open(bench.path(name)).unwrap();
        Self(open("ctl"), open("ack"))
    }

    fn ask(&mut self, text: &str) {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        self.0.write_all(text.as_bytes()).unwrap();
        let patience = Timespec { tv_sec: 60, tv_nsec: 0 };
        assert_eq!(poll(&mut [PollFd::new(&self.1, PollFlags::IN)], Some(&patience)), Ok(1), "{text}");
        let mut ack = [0; 5];
        self.1.read_exact(&mut ack).unwrap();
        assert_eq!(&ack, b"ack\n\0");
    }
}

/// A program that talks on its standard input and output, perhaps through a recorder.
struct Talker(Running, BufReader<std::process::ChildStdout>);

impl Talker {
    fn start(command: &mut Command) -> Self {
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap());
        let mut talker = Self(Running(child), lines);
        talker.expect("ready\n");
        talker
    }

    fn expect(&mut self, wanted: &str) {
        let mut line = String::new();
        self.1.read_line(&mut line).unwrap();
        assert_eq!(line, wanted);
    }

    fn work(&mut self, times: usize) {
        writeln!(self.0.0.stdin.as_ref().unwrap(), "{times}").unwrap();
        self.expect("done\n");
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0.0), signal).unwrap();
    }

    /// Ends its input, and returns its errors.
    fn finish(mut self) -> String {
        let (child, mut told) = (&mut self.0.0, String::new());
        drop(child.stdin.take());
        child.stderr.take().unwrap().read_to_string(&mut told).unwrap();
        assert!(child.wait().unwrap().success(), "{told}");
        told
    }
}

/// The thread and time of each sample that both perfs and ferf place in `touch`, in a thread of this name.
fn touches(bench: &Bench, file: &str, name: &str) -> Vec<(u32, String)> {
    let readers = [&*bench.perfs[0], &bench.perfs[1], env!("CARGO_BIN_EXE_ferf").as_ref()];
    let [old, new, ours] = readers.map(|reader| {
        let script = bench.perf(reader, &format!("script -f -G --ns -F comm,tid,time,ip,sym -i {file}"));
        let sample = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [comm, tid, time, _, "touch"] if comm == name => Some((tid.parse().unwrap(), time.to_owned())),
            _ => None,
        };
        script.lines().filter_map(sample).collect::<Vec<_>>()
    });
    assert_eq!([old.len(), ours.len()], [new.len(); 2], "{file}");
    new
}

/// The finished files of `--switch-output`, oldest first.
fn dumps(bench: &Bench) -> Vec<String> {
    let names = fs::read_dir(bench.folder.path())
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let is_stamp = |stamp: &str| stamp.len() == 16 && stamp.starts_with('2') && stamp.parse::<u64>().is_ok();
    let dumps: BTreeSet<_> =
        names.filter(|name| name.strip_prefix("perf.data.").is_some_and(is_stamp)).collect();
    dumps.into_iter().collect()
}

fn worker(flags: &str) -> Option<(Bench, Client, Talker)> {
    let bench = Bench::new()?;
    build(&bench, "worker", WORKER);
    let client = Client::new(&bench);
    let talker = Talker::start(&mut bench.command(&format!("{flags} ./worker")));
    Some((bench, client, talker))
}

#[test]
fn each_of_500_threads_that_come_and_go_is_sampled_once() {
    let Some(bench) = Bench::new() else { return };
    build(&bench, "churn", CHURN);
    let mut client = Client::new(&bench);
    let users = if is_root() && paranoid() <= 2 { &[None, Some(NOBODY)][..] } else { &[None] };
    let ferf = bench.ferf_for_all();
    for (user, flags) in
        users.iter().flat_map(|user| ["", "--control fifo:ctl,ack -D -1"].map(|flags| (user, flags)))
    {
        let as_user = |mut command: Command| {
            user.inspect(|&user| _ = command.uid(user).gid(user));
            command
        };
        let _ = fs::remove_file(bench.path("perf.data"));
        let churn = Talker::start(&mut as_user(Command::new(bench.path("churn"))));
        let words = format!("--nofile=64: {} record {FAULTS} {flags} -p {}", ferf.display(), churn.0.0.id());
        let log = File::create(bench.path("log")).unwrap();
        let mut recorder =
            Running(as_user(bench.here(Command::new("prlimit"), &words)).stderr(log).spawn().unwrap());
        wait_until(|| bench.path("perf.data").exists());
        if !flags.is_empty() {
            // The kernel lets a fork that spans a request hand on the old state.
            for _ in 0..3 {
                client.ask("enable\n");
                sleep(Duration::from_millis(100));
            }
        }
        churn.finish();
        assert!(recorder.0.wait().unwrap().success());
        let mut counts = BTreeMap::new();
        touches(&bench, "perf.data", "churn")
            .iter()
            .for_each(|(tid, _)| *counts.entry(*tid).or_insert(0) += 1);
        let (threads, counts) = (counts.len(), counts.into_values().collect::<BTreeSet<_>>());
        let told = fs::read_to_string(bench.path("log")).unwrap();
        // A starved recorder may give up the chase, but must say so.
        let expected = if told.contains("some may be missed") { 480..=500 } else { 500..=500 };
        assert!(
            expected.contains(&threads) && counts == [16].into(),
            "{user:?} {flags}: {threads} {counts:?} {told}"
        );
    }
}

#[test]
fn a_controller_chooses_what_is_sampled() {
    let flags = "-e page-faults:u,cs:u -c 1 --control fifo:ctl,ack -D -1";
    let Some((bench, mut client, mut talker)) = worker(flags) else { return };
    let steps = [
        "ping\n",
        "enable\n",
        "disable\r\n",
        "enable cs:u\0",
        "bogus\n\nenable page-faults",
        "disable nothing\n",
    ];
    for (place, step) in steps.into_iter().enumerate() {
        client.ask(step);
        talker.work(1 << place);
    }
    for step in ["evlist -F\n", "snapshot\n", "stop\n"] {
        client.ask(step);
    }
    let told = talker.finish();
    for line in [
        "Events enabled\n",
        "Event cs:u enabled\n",
        "cs:u: sample_period=1\n",
        "'bogus' is not",
        "called 'nothing'",
    ] {
        assert!(told.contains(line), "{told}");
    }
    assert_eq!(touches(&bench, "perf.data", "shift").len(), 16 * 0b110010);
}

#[test]
fn a_command_controls_its_own_recording_through_descriptors() {
    let Some(bench) = Bench::new() else { return };
    let _client = Client::new(&bench);
    let inner = "./spin 30; echo enable >&8; read ack <&9; cp spin later; ./later 30";
    let outer = r#"exec "$0" record -D -1 --control fd:8,9 sh -c "$1" 8<>ctl 9<>ack"#;
    stdout(bench.here(Command::new("sh"), "-c").args([outer, env!("CARGO_BIN_EXE_ferf"), inner]));
    assert!(bench.scripts("-F comm").iter().all(|text| text.contains("later") && !text.contains("spin")));
}

#[test]
fn hotspots_command_line_works() {
    let Some(bench) = Bench::new() else { return };
    let ((running, _), mut client) = (bench.spinning(), Client::new(&bench));
    let flags =
        "-o perf.data --call-graph dwarf,8192 --aio -z --sample-cpu --mmap-pages 16M --switch-events -q";
    let words = format!("{flags} --control fifo:ctl,ack --pid {} -D -1", running.0.id());
    let mut recorder = Running(bench.command(&words).spawn().unwrap());
    client.ask("enable\n");
    sleep(Duration::from_millis(300));
    client.ask("stop\n");
    assert!(recorder.0.wait().unwrap().success());
    assert_eq!(bench.leaves(), [true; 2]);
}

#[test]
fn switched_files_stand_alone_and_share_out_every_sample() {
    for flags in ["--switch-output", "--switch-output=1s -z", "--switch-output=20K --call-graph dwarf,4096"] {
        let Some((bench, _, mut talker)) = worker(&format!("{FAULTS} {flags}")) else { return };
        let mut shifts = 0;
        while shifts < 3 || dumps(&bench).len() < 2 {
            if flags == "--switch-output" {
                talker.signal(Signal::USR2);
            }
            talker.work(400);
            shifts += 1;
        }
        let told = talker.finish();
        let files = dumps(&bench);
        assert!(
            !bench.path("perf.data").exists()
                && files.iter().all(|file| told.contains(&format!("Dump {file} ")))
        );
        let samples: Vec<_> = files.iter().flat_map(|file| touches(&bench, file, "shift")).collect();
        let distinct = samples.iter().collect::<BTreeSet<_>>().len();
        assert_eq!([samples.len(), distinct], [16 * 400 * shifts; 2], "{flags}: {told}");
    }
}

#[test]
fn a_flight_recorder_keeps_the_latest_samples_with_their_names() {
    let flags = "-e page-faults:u -c 1 --call-graph dwarf,1024 -m 256K --overwrite --control fifo:ctl,ack";
    let Some((bench, mut client, mut talker)) =
        worker(&format!("{flags} --switch-output --switch-max-files 2"))
    else {
        return;
    };
    talker.signal(Signal::USR2);
    wait_until(|| dumps(&bench).len() == 1);
    let first = dumps(&bench).remove(0);
    let overflowing = 256 * ferf_host::machine::online_cpus(&ferf_host::Linux::from_environment()).len();
    talker.work(overflowing);
    talker.work(3);
    client.ask("snapshot\n");
    wait_until(|| dumps(&bench).len() == 2);
    talker.work(5);
    talker.finish();
    let files = dumps(&bench);
    assert!(files.len() == 2 && !files.contains(&first));
    let kept = touches(&bench, &files[0], "shift");
    let last_thread = kept.iter().filter(|(tid, _)| *tid == kept[kept.len() - 1].0);
    assert!(
        (1000..16 * overflowing).contains(&kept.len()) && last_thread.count() == 16 * 3,
        "{}",
        kept.len()
    );
    assert_eq!(touches(&bench, &files[1], "shift").len(), 16 * 5);
    for perf in &bench.perfs {
        let script = bench.perf(perf, &format!("script -F ip,sym --no-inline -i {}", files[0]));
        let names = script.split_whitespace().filter(|word| ["touch", "work", "shift"].contains(word));
        assert_eq!(names.collect::<Vec<_>>().join(" ").matches("touch work shift").count(), kept.len());
    }
}

#[test]
fn a_loss_is_told_only_by_the_file_that_suffered_it() {
    let Some(bench) = Bench::new() else { return };
    // The command holds the recorder still while its rings overflow.
    let overflow = "kill -STOP $PPID; ./spin 100; kill -CONT $PPID; ./spin 100";
    let script = format!("{overflow}; kill -USR2 $PPID; until ls perf.data.2*; do sleep 0.1; done");
    let told =
        errors(&bench.command("-e task-clock -m 1 --switch-output sh -c").arg(script).output().unwrap());
    let number_after = |text: &str, words: &str| -> u64 {
        text.split_once(words).map_or(0, |(_, rest)| rest.split_whitespace().next().unwrap().parse().unwrap())
    };
    let report = bench.perf(&bench.perfs[1], &format!("report --stdio -i {}", dumps(&bench)[1]));
    assert!(number_after(&report, "Total Lost Samples: ") < number_after(&told, "lost "), "{told}{report}");
    assert!(
        bench
            .perf(&bench.perfs[1], &format!("report --stats -i {}", dumps(&bench)[0]))
            .contains("LOST events")
    );
}

#[test]
fn waiting_is_switched_too() {
    let Some((bench, _, mut talker)) = worker("--wall --switch-output") else { return };
    talker.work(400);
    talker.signal(Signal::USR2);
    wait_until(|| dumps(&bench).len() == 1);
    talker.work(50);
    talker.finish();
    for (file, perf) in dumps(&bench).iter().zip(&bench.perfs) {
        assert!(bench.perf(perf, &format!("script -F comm,ip,sym --no-inline -i {file}")).contains("shift"));
    }
}

#[test]
fn a_recording_stops_at_its_size() {
    let Some(bench) = Bench::new() else { return };
    for flags in ["", "-g -z"] {
        let output = bench.command(&format!("{flags} --max-size 30K ./spin 60000")).output().unwrap();
        assert!(
            output.status.success() && errors(&output).contains("size limit reached"),
            "{}",
            errors(&output)
        );
        assert!((30..40).contains(&(fs::metadata(bench.path("perf.data")).unwrap().len() >> 10)));
        assert_eq!(bench.leaves(), [true; 2]);
    }
}

#[test]
fn what_cannot_be_done_is_refused_before_the_command_runs() {
    let Some(bench) = Bench::new() else { return };
    for (flags, fault) in [
        ("-D -1", "needs --control"),
        ("--control ctl", "fifo:PATH"),
        ("--control fd:3", "descriptor 3 is not open"),
        ("--control fd:0,3", "descriptor 3 is not open"),
        ("--control fd:1", "not open for reading"),
        ("--control fifo:spin.c", "mkfifo"),
        ("--control fd:0 --wall", "--control"),
        ("--switch-output=5", "B, K, M or G"),
        ("--switch-output=0s", "above 0"),
        ("--switch-output -o -", "renames"),
        ("--switch-output --threads", "--threads"),
        ("--switch-output=1M --overwrite", "no file grows"),
        ("--switch-max-files 2", "--switch-output"),
        ("--max-size 99999999999G", "whole number"),
    ] {
        let output = bench.command(&format!("{flags} touch ran")).output().unwrap();
        assert!(!output.status.success() && errors(&output).contains(fault), "{flags}: {}", errors(&output));
    }
    assert!(!bench.path("ran").exists());
}
