//! Refusals by the running kernel, as `record` and `doctor` explain them.

use std::os::unix::process::CommandExt;
use std::process::Command;

use ferf_host::{Linux, machine};
use ferf_testkit::{NOBODY, compile, skip, stdout};

use crate::record::{Bench, Running, paranoid};
use crate::recording::errors;

/// Runs a command in which perf_event_open fails with the given error, as under a container runtime.
const CONTAIN: &str = r#"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>
int main(int count, char **words) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_perf_event_open, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | atoi(words[1])),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {4, steps};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) return 99;
    return execv(words[2], words + 2);
}
"#;

const IDLE: &str = r#"
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>
static void *rest(void *unused) { for (;;) pause(); }
int main(void) {
    pthread_t thread;
    for (int i = 1; i < 100; i++) pthread_create(&thread, 0, rest, 0);
    puts("ready"), fflush(stdout), pause();
}
"#;

/// Root, who can become others, on a kernel with the usual level.
fn bench() -> Option<Bench> {
    if paranoid() != 2 {
        skip("kernel.perf_event_paranoid is not 2");
        return None;
    }
    Bench::as_root().inspect(|bench| drop(bench.ferf_for_all()))
}

fn command(bench: &Bench, user: u32, line: &str) -> Command {
    let mut command = bench.here(Command::new("env"), line);
    command.uid(user).gid(user);
    command
}

#[track_caller]
fn expect(bench: &Bench, user: u32, line: &str, succeeds: bool, phrases: &[&str]) {
    let output = command(bench, user, line).output().unwrap();
    let told = errors(&output) + &String::from_utf8_lossy(&output.stdout);
    let told = told.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        output.status.success() == succeeds && phrases.iter().all(|phrase| told.contains(phrase)),
        "{line}: {told}"
    );
}

#[test]
fn an_ordinary_user_is_told_which_privilege_is_missing() {
    let Some(bench) = bench() else { return };
    let (theirs, _) = bench.spinning();
    let refused = |flags: &str, phrases: &[&str]| {
        expect(&bench, NOBODY, &format!("./ferf record {flags} true"), false, phrases)
    };
    refused("-a", &["whole CPUs", "it is 2", "sysctl kernel.perf_event_paranoid=0", "CAP_PERFMON"]);
    refused("-e cpu-clock:k", &["sampling the kernel", "sysctl kernel.perf_event_paranoid=1"]);
    refused(&format!("-p {}", theirs.0.id()), &["another user", "as that user"]);
    refused(&format!("-e cpu-clock:k -p {}", theirs.0.id()), &["another user"]);

    // The remedy is true.
    let with_perfmon = format!("setpriv --reuid {NOBODY} --inh-caps +perfmon --ambient-caps +perfmon ./ferf");
    expect(&bench, 0, &format!("{with_perfmon} record -a -e cpu-clock:k true"), true, &["Captured"]);
    expect(
        &bench,
        0,
        &format!("{with_perfmon} doctor"),
        true,
        &["capabilities CAP_PERFMON seccomp", "whole CPUs yes"],
    );
}

#[test]
fn root_of_a_user_namespace_is_not_told_to_be_root() {
    let Some(bench) = bench() else { return };
    if !command(&bench, NOBODY, "unshare -r true").output().unwrap().status.success() {
        return skip("no user namespace can be made");
    }
    expect(&bench, NOBODY, "unshare -r ./ferf record -a true", false, &["outside this user namespace"]);
}

#[test]
fn a_seccomp_filter_is_named() {
    let Some(bench) = bench() else { return };
    compile("cc", bench.folder.path(), "contain.c", CONTAIN, &["-O"]).unwrap();
    let errnos = [ferf_host::Errno::PERM, ferf_host::Errno::NOSYS].map(|errno| errno.raw_os_error());
    for (user, errno) in [0, NOBODY].into_iter().flat_map(|user| errnos.map(|errno| (user, errno))) {
        for words in ["record true", "record -a true", "doctor"] {
            let phrases = ["a seccomp filter blocks", "--cap-add PERFMON"];
            expect(&bench, user, &format!("./contain {errno} ./ferf {words}"), false, &phrases);
        }
    }
}

#[test]
fn a_missing_pmu_is_named() {
    let Some(bench) = bench() else { return };
    if ferf_events::Pmu::all(&Linux::from_environment()).iter().any(|pmu| pmu.is_core) {
        return skip("this machine has a PMU");
    }
    for user in [0, NOBODY] {
        expect(&bench, user, "./ferf record -e instructions true", false, &["no hardware PMU", "cpu-clock"]);
        expect(&bench, user, "./ferf record -b true", false, &["branch stacks need a hardware PMU"]);
        expect(&bench, user, "./ferf doctor", true, &["hardware events no this machine has no hardware PMU"]);
    }
}

#[test]
fn few_descriptors_are_worked_within() {
    let Some(bench) = bench() else { return };
    if machine::online_cpus(&Linux::from_environment()).len() < 2 {
        return skip("it needs two CPUs");
    }
    compile("cc", bench.folder.path(), "idle.c", IDLE, &["-pthread"]).unwrap();
    let (idle, _) = Running::start(&mut command(&bench, NOBODY, "./idle"));
    let under = |limit: usize| format!("prlimit --nofile={limit} ./ferf record -p {} true", idle.0.id());
    expect(
        &bench,
        NOBODY,
        &under(160),
        true,
        &["start later are not recorded", "hard limit of 160", "Captured"],
    );
    expect(&bench, NOBODY, &under(64), false, &["file descriptors", "hard limit of 64", "--nofile="]);
    // Where the events only just fit, the output must not be what fails.
    for limit in (100..140).step_by(3) {
        let output = command(&bench, NOBODY, &under(limit)).output().unwrap();
        assert!(
            errors(&output).contains("Captured") || errors(&output).ends_with("or events\n"),
            "{}",
            errors(&output)
        );
    }
    expect(&bench, NOBODY, "prlimit --nofile=64 ./ferf doctor", true, &["descriptors 64,", "--nofile="]);
}

#[test]
fn little_locked_memory_is_worked_within() {
    let Some(bench) = bench() else { return };
    if machine::setting(&Linux::from_environment(), "perf_event_mlock_kb") != Some(516) {
        return skip("kernel.perf_event_mlock_kb is not the usual");
    }
    // The allowance is for each user, so this one is nobody else's.
    let (user, ferf) = (1_000_000 + std::process::id(), "prlimit --memlock=0 ./ferf");
    let phrases = ["rings of 512 KiB, not 16384", "ulimit -l, now 0 KiB", "Captured"];
    expect(&bench, user, &format!("{ferf} record -g -m 16M ./spin 30"), true, &phrases);
    assert_eq!(bench.leaves(), [true; 2]);
    expect(&bench, user, &format!("{ferf} doctor"), true, &["less than -g likes", "--memlock=unlimited"]);
    let phrases = ["cannot lock memory", "other recordings", "perf_event_mlock_kb, now 516 KiB"];
    expect(&bench, user, &format!("{ferf} record -q ./ferf record -o inner true"), false, &phrases);
    let raised = "prlimit --memlock=0: ./ferf record -q ./ferf record -o inner true";
    expect(&bench, user, raised, true, &["Captured"]);
}

#[test]
fn the_doctor_agrees_with_the_kernel_and_leaves_nothing() {
    let Some(bench) = bench() else { return };
    let files = || stdout(&mut command(&bench, 0, "ls -AR"));
    let before = files();
    let able = ["paranoid level 2", "your own commands yes", "context switches yes"];
    expect(
        &bench,
        0,
        "./ferf doctor",
        true,
        &[&able[..], &["kernel samples yes", "whole CPUs yes"]].concat(),
    );
    let unable =
        ["capabilities none", "kernel samples no", "kernel symbols no", "whole CPUs no", "paranoid=0"];
    expect(&bench, NOBODY, "./ferf doctor", true, &[&able[..], &unable].concat());
    assert_eq!(files(), before);
}

#[test]
fn a_missing_program_is_not_called_forbidden() {
    let Some(bench) = Bench::as_root().filter(|_| paranoid() <= 2) else { return };
    let closed = ferf_testkit::scratch();
    std::fs::set_permissions(&closed, std::os::unix::fs::PermissionsExt::from_mode(0o700)).unwrap();
    let mut command = bench.here(Command::new(bench.ferf_for_all()), "record nosuch");
    let told = errors(&command.uid(NOBODY).gid(NOBODY).env("PATH", closed.path()).output().unwrap());
    assert!(told.contains("check its name"), "{told}");
}
