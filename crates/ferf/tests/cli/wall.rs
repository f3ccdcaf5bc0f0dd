//! `--wall` and `--off-cpu` on the running kernel. Programs measure their own times, so load does no harm.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use ferf_host::{Linux, machine};
use ferf_testkit::{NOBODY, TempDir, compile, new_perf, old_perf, scratch, skip, stdout};

const MILLISECOND: u64 = 1_000_000;
const WORK_AND_SLEEP: &str = include_str!("../../../testkit/programs/work_and_sleep.c");

/// Threads in the scene that the argument names.
const SCENES: &str = r#"
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
static int there[2], back[2];
static long long now(clockid_t clock) {
    struct timespec t;
    clock_gettime(clock, &t);
    return t.tv_sec * 1000000000LL + t.tv_nsec;
}
__attribute__((noipa)) void *parked(void *name) { pthread_setname_np(pthread_self(), name); puts(name); for (;;) pause(); }
__attribute__((noipa)) void *spin(void *unused) {
    while (now(CLOCK_THREAD_CPUTIME_ID) < 100000000) for (volatile int i = 0; i < 10000; i++);
    return unused;
}
static void *echo(void *unused) { for (char c; read(there[0], &c, 1) && write(back[1], &c, 1);); return unused; }
static void *replace(void *unused) { execlp("sleep", "sleep", "0.5", NULL); return unused; }
int main(int count, char **words) {
    pthread_t thread;
    long long start = now(CLOCK_MONOTONIC);
    setlinebuf(stdout);
    if (!strcmp(words[1], "idle")) {
        pthread_create(&thread, 0, parked, "parked");
        for (int round = 0; round < 6000; round++) { for (volatile int i = 0; i < 1000000; i++); usleep(10000); }
    } else if (!strcmp(words[1], "rivals")) {
        cpu_set_t one = {0};
        CPU_SET(sched_getcpu(), &one);
        sched_setaffinity(0, sizeof one, &one);
        pthread_create(&thread, 0, spin, 0);
        pthread_join(thread, spin(0));
    } else if (!strcmp(words[1], "storm")) {
        pthread_create(&thread, 0, echo, (void *)(long)(pipe(there) | pipe(back)));
        for (char c = 0; now(CLOCK_MONOTONIC) - start < 500000000 && write(there[1], &c, 1) && read(back[0], &c, 1););
    } else {
        pthread_create(&thread, 0, replace, 0);
        pause();
    }
    printf("%lld\n", now(CLOCK_MONOTONIC) - start);
}
"#;

/// A folder that holds ferf and the programs, and the user who runs them.
struct Bench {
    folder: TempDir,
    is_privileged: bool,
}

/// A program that is killed when the test ends.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Runs a test as the present user, and also as nobody if that is root.
fn as_each_user(test: impl Fn(&Bench)) {
    let is_root = rustix::process::geteuid().is_root();
    let is_open =
        machine::setting(&Linux::from_environment(), "perf_event_paranoid").is_some_and(|level| level <= 2);
    for is_privileged in [true, false] {
        if !(if is_privileged { is_root } else { is_open }) {
            skip(if is_privileged {
                "one half needs root"
            } else {
                "ordinary users may not use perf events"
            });
            continue;
        }
        let folder = scratch();
        fs::set_permissions(folder.path(), Permissions::from_mode(0o777)).unwrap();
        // Another process copies it, since a file that a forking one holds open for writing cannot be run.
        stdout(Command::new("cp").arg(env!("CARGO_BIN_EXE_ferf")).arg(folder.path()));
        for (name, source) in [("loop.c", WORK_AND_SLEEP), ("scenes.c", SCENES)] {
            let flags = ["-O2", "-fomit-frame-pointer", "-pthread"];
            let Some(_) = compile("cc", folder.path(), name, source, &flags) else { return };
        }
        test(&Bench { folder, is_privileged });
    }
}

impl Bench {
    fn command(&self, program: &str, words: &str) -> Command {
        let (folder, mut command) = (self.folder.path(), Command::new(self.folder.path().join(program)));
        command.current_dir(folder).env("HOME", folder).args(words.split_whitespace());
        if !self.is_privileged && rustix::process::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    fn ferf(&self, words: &str) -> String {
        stdout(&mut self.command("ferf", words))
    }

    /// The numbers that the command prints, and the nanoseconds that the recording took.
    fn record(&self, words: &str) -> (Vec<u64>, u64) {
        let start = Instant::now();
        let printed = self.ferf(&format!("record {words}"));
        (
            printed.split_whitespace().map(|word| word.parse().unwrap()).collect(),
            start.elapsed().as_nanos() as u64,
        )
    }

    fn folded(&self, flags: &str) -> Folded {
        Folded(self.ferf(&format!("export --format folded {flags}")))
    }

    /// The sum of each thread's periods, as a reader's `script` prints them.
    fn thread_times(&self, reader: &Path) -> Vec<u64> {
        let mut script = Command::new(reader);
        script.current_dir(self.folder.path()).args([
            "script",
            "-f",
            "-i",
            "perf.data",
            "-G",
            "-F",
            "tid,period",
        ]);
        let mut times = BTreeMap::<u64, u64>::new();
        for line in stdout(&mut script).lines() {
            let mut numbers = line.split_whitespace().map(|word| word.parse::<u64>().unwrap());
            let (tid, period) = numbers.next().zip(numbers.next()).unwrap();
            *times.entry(tid).or_default() += period;
        }
        times.into_values().collect()
    }

    fn own_thread_times(&self) -> Vec<u64> {
        self.thread_times(env!("CARGO_BIN_EXE_ferf").as_ref())
    }

    /// Starts a process with a busy thread and a parked one.
    fn idle(&self) -> Running {
        let mut running = Running(self.command("scenes", "idle").stdout(Stdio::piped()).spawn().unwrap());
        BufReader::new(running.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        running
    }

    /// Whether the stacks of a process that ferf did not start can be read.
    fn may_read_others(&self) -> bool {
        let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
        self.is_privileged || scope.map_or(true, |scope| scope.trim() == "0")
    }
}

#[derive(Debug)]
struct Folded(String);

impl Folded {
    /// The weight of the stacks that hold all of these frames.
    fn time(&self, frames: &[&str]) -> u64 {
        let stacks = self.0.lines().map(|line| line.rsplit_once(' ').unwrap());
        let matching =
            stacks.filter(|(stack, _)| frames.iter().all(|frame| stack.split(';').any(|own| own == *frame)));
        matching.map(|(_, weight)| weight.parse::<u64>().unwrap()).sum()
    }
}

#[test]
fn work_and_sleep_add_up_to_the_elapsed_time() {
    as_each_user(|bench| {
        let (printed, outer) = bench.record("--wall ./loop 10");
        let ([worked, rested, _], folded) = (printed.try_into().unwrap(), bench.folded(""));
        let (all, slack) = (folded.time(&[]), (worked + rested) * 3 / 100);
        assert!((worked + rested..=outer).contains(&all), "{worked} {rested} {outer} {folded:?}");
        // Load can hide a stack or preempt a thread, but never moves time to the wrong function.
        let (asleep, at_work) = (folded.time(&["main", "rest", "[blocked]"]), folded.time(&["main", "work"]));
        let (stackless, preempted) =
            (folded.time(&["[missing frames]"]), folded.time(&["rest", "[preempted]"]));
        assert!(asleep <= rested && asleep + preempted + stackless + slack >= rested, "{rested} {folded:?}");
        assert!(at_work <= worked + slack && at_work + stackless + slack >= worked, "{worked} {folded:?}");
        assert!(asleep > rested / 2 && at_work > 0, "{folded:?}");

        for perf in [old_perf(), new_perf()].into_iter().flatten() {
            assert_eq!(bench.thread_times(&perf), [all]);
            let mut report = Command::new(perf);
            report.current_dir(bench.folder.path()).args([
                "report",
                "-f",
                "-i",
                "perf.data",
                "--stdio",
                "-s",
                "sym",
            ]);
            assert!(stdout(&mut report).contains("[k] [blocked]"));
        }
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn waits_under_frame_pointers_have_their_callers_or_a_gap() {
    const SOURCE: &str = r#"
        #include <unistd.h>
        #define KEPT __attribute__((noipa)) void
        static volatile int sink;
        KEPT fixed(int n) { volatile char room[200]; room[n] = 0; usleep(150000); sink += n; }
        KEPT growing(int n) { volatile char room[n]; room[0] = 0; if (n > 1) usleep(150000); sink++; }
        KEPT decoy(int depth) { if (depth) decoy(depth - 1); growing(1); sink++; }
        KEPT caller(void) { fixed(1); for (int n = 64; n < 128; n += 16) decoy(8), growing(n); sink++; }
        int main(void) { caller(); return 0; }"#;
    as_each_user(|bench| {
        for level in ["-O0", "-O2"] {
            compile("cc", bench.folder.path(), "framed.c", SOURCE, &[level, "-fno-omit-frame-pointer"])
                .unwrap();
            bench.record("--wall ./framed");
            let folded = bench.folded("");
            let blocked_in = |function| {
                let lines = folded.0.lines().filter(|line| line.contains("[blocked]"));
                lines.filter(|line| line.contains(function)).collect::<Vec<_>>()
            };
            let is_right = |line: &&str| line.contains(";main;caller;") && !line.contains("decoy");
            assert!(
                !blocked_in(";fixed;").is_empty() && blocked_in(";fixed;").iter().all(is_right),
                "{folded:?}"
            );
            let sleeps = blocked_in(";growing;usleep");
            assert!(
                sleeps.iter().all(|line| is_right(line) || line.contains("frames];growing")),
                "{folded:?}"
            );
        }
    });
}

#[test]
fn preemption_is_told_from_blocking() {
    as_each_user(|bench| {
        bench.record("--wall ./scenes rivals");
        let folded = bench.folded("");
        // Two threads each need 100 ms of the same CPU, so one waits for at least that long.
        assert!(
            folded.time(&["[preempted]"]) + folded.time(&["[unknown state]"]) >= 90 * MILLISECOND,
            "{folded:?}"
        );
        assert_eq!(folded.time(&["spin", "[blocked]"]), 0);
        assert!(!bench.is_privileged || folded.time(&["spin", "[preempted]"]) > 0, "{folded:?}");
    });
}

#[test]
fn a_thread_that_never_wakes_counts_and_can_be_hidden() {
    as_each_user(|bench| {
        let idle = bench.idle();
        let (_, outer) = bench.record(&format!("--wall -p {} sleep 0.6", idle.0.id()));
        let [busy, parked] = bench.own_thread_times().try_into().unwrap();
        assert!(busy == parked && (600 * MILLISECOND..outer).contains(&parked), "{busy} {parked}");
        let blocked =
            bench.folded("").0.lines().any(|line| line.contains(";parked;") && line.contains("[blocked]"));
        assert_eq!(blocked, bench.may_read_others());
        assert_eq!(bench.folded("--hide-parked").time(&[]), busy);
        assert!(!bench.ferf("report --stdio --hide-parked").contains("parked"));
    });
}

#[test]
fn a_killed_recorder_leaves_the_pieces_of_a_long_wait() {
    as_each_user(|bench| {
        let idle = bench.idle();
        let recorder =
            Running(bench.command("ferf", &format!("record -q --wall -p {}", idle.0.id())).spawn().unwrap());
        let pieces = || {
            let script = bench.command("ferf", "script -G -F comm,period").output().unwrap().stdout;
            String::from_utf8_lossy(&script).matches("parked").count()
        };
        let deadline = Instant::now() + Duration::from_secs(30);
        while pieces() < 2 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(100));
        }
        drop(recorder);
        assert!(pieces() >= 2);
    });
}

#[test]
fn constant_switching_is_all_counted_in_few_samples() {
    as_each_user(|bench| {
        let (printed, outer) = bench.record("--wall -F 100 ./scenes storm");
        let longest = bench.own_thread_times().into_iter().max().unwrap();
        assert!((printed[0]..outer).contains(&longest), "{printed:?} {longest}");
        assert!(bench.ferf("script -G -F tid").lines().count() < 2000);
    });
}

#[test]
fn a_thread_that_execs_ends_under_its_old_id() {
    as_each_user(|bench| {
        let (_, outer) = bench.record("--wall ./scenes exec");
        let mut times = bench.own_thread_times();
        times.sort_unstable();
        assert!(
            times.len() == 2 && times[1] >= 500 * MILLISECOND && times[0] + 500 * MILLISECOND < outer,
            "{times:?}"
        );
    });
}

#[test]
fn off_cpu_time_is_an_event_of_its_own() {
    as_each_user(|bench| {
        let (printed, outer) = bench.record("--off-cpu --off-cpu-thresh 10 -e task-clock ./loop 5");
        let folded = bench.folded("--event offcpu-time --weight period");
        let asleep = folded.time(&["main", "rest"]);
        assert!((printed[1] / 2..=printed[1]).contains(&asleep) && folded.time(&[]) < outer, "{folded:?}");
        assert!(!folded.0.contains("[blocked]") && bench.folded("").0.contains(";main;work"));
        for perf in [old_perf(), new_perf()].into_iter().flatten() {
            let mut script = Command::new(perf);
            let text =
                stdout(script.current_dir(bench.folder.path()).args(["script", "-f", "-i", "perf.data"]));
            assert!(text.contains("offcpu-time") && text.contains(" rest+"));
        }
    });
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let folder = scratch();
    for (flags, named) in [
        ("--wall -e cs", "--event"),
        ("--wall --keep-stacks", "--keep-stacks"),
        ("--off-cpu -C 0", "-C"),
        ("--wall --call-graph lbr", "--call-graph"),
        ("--off-cpu-thresh 5", "--off-cpu"),
    ] {
        let output = crate::ferf()
            .current_dir(&folder)
            .arg("record")
            .args(flags.split(' '))
            .arg("true")
            .output()
            .unwrap();
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(named),
            "{flags}"
        );
    }
}
