//! Tracepoints, breakpoints and `sched` on the running kernel, beside both perfs.

use std::collections::BTreeSet;
use std::fs;

use ferf_kernel_types::{TracingData, TracingFiles, format_id};
use ferf_testkit::{NOBODY, corpus, new_perf, old_perf, program, scratch, skip, stdout, tool};

use crate::ferf;
use crate::recording::assert_same_lines;
use crate::site::Site;

const TRACEFS: &str = "/sys/kernel/tracing";

/// `calls N` seeks in each of the bad descriptors 900 to 902, and writes `watched`, N times. `calls` alone
/// prints the id of a child, which has napped 30 times and now waits to be killed.
const PROGRAM: &str = r#"
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
volatile long watched;
__attribute__((noipa)) void seeker(void) { for (int fd = 900; fd < 903; fd++) lseek(fd, 0, 0); watched = 1; }
int main(int count, char **words) {
    int ends[2], child;
    if (count > 1) { for (int i = atoi(words[1]); i > 0; i--) seeker(); return 0; }
    if (pipe(ends) || (child = fork())) return printf("%d\n", child), close(ends[1]), read(ends[0], &child, 1);
    for (int i = 0; i < 30; i++) usleep(500);
    close(1), close(2), close(ends[1]), sleep(60);
}
"#;

/// A site with `calls`, and with the perfs as `new` and `old`.
fn site() -> Option<Site> {
    let site = Site::new()?;
    if !fs::exists(format!("{TRACEFS}/events/syscalls")).unwrap_or(false) {
        skip("it needs tracefs mounted, with the tracepoints of system calls");
        return None;
    }
    site.build("calls.c", PROGRAM, "-no-pie")?;
    for (name, perf) in [("new", new_perf()?), ("old", old_perf()?)] {
        std::os::unix::fs::symlink(perf, site.path(name)).unwrap();
    }
    Some(site)
}

fn counts(site: &Site, flags: &str) -> Vec<String> {
    let rows = site.run(&format!("$FERF stat -x, --log-fd 1 {flags} ./calls 100"));
    rows.lines().map(|row| row.split(',').take(3).collect::<Vec<_>>().join(" ")).collect()
}

fn words(line: &str) -> String {
    line.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn counts_follow_patterns_filters_and_breakpoints() {
    let Some(site) = site() else { return };
    let flags = "-e 'syscalls:sys_e*_lsee?' -e '{syscalls:sys_[e]nter_lseek}:u' --filter 'fd > 900' --filter 'fd < 902'";
    let expected =
        ["300  syscalls:sys_enter_lseek", "300  syscalls:sys_exit_lseek", "100  syscalls:sys_enter_lseek"];
    assert_eq!(counts(&site, flags), expected);

    let address = |name| site.run(&format!("nm calls | sed -n 's/ . {name}$//p'")).trim().to_owned();
    let (data, code) = (address("watched"), address("seeker"));
    let flags = format!("-e '{{mem:0x{data}/8:w/name=data/u,mem:0x{code}:x/name=code/}}'");
    assert_eq!(counts(&site, &flags), ["100  data", "100  code"]);
    let symbols =
        site.run(&format!("$FERF record -q -e mem:0x{data}/8:w:u ./calls 7; ./old script -F ip,sym"));
    assert_eq!(symbols.matches(" seeker\n").count(), 7, "{symbols}");

    for (flags, cause) in [
        ("record -e syscalls:sys_enter_lseek --filter 'df > 1'", "fd, offset, whence"),
        ("stat -e syscalls:sys_enter_lseek --filter 'fd >'", "fd, offset, whence"),
        ("stat -e sched:sched_swich", "did you mean sched:sched_switch"),
        ("stat -e 'nothing:*'", "no tracepoint matches"),
        ("record -e cpu-clock --exclude-perf", "only tracepoints"),
        ("record -e mem:0x1001/3:w", "1, 2, 4 or 8"),
    ] {
        let refusal = site.refusal(&format!("$FERF {flags} true"));
        assert!(refusal.contains(cause), "{flags}: {refusal}");
    }
}

#[test]
fn tracefs_is_found_or_its_absence_explained() {
    let Some(site) = site().filter(Site::can_unshare) else { return };
    let names = |tool: &str| -> BTreeSet<String> {
        let names = site.run(&format!("{tool} list --raw-dump tracepoint"));
        names.split_whitespace().filter(|name| !name.starts_with("ftrace:")).map(String::from).collect()
    };
    // Other tests add and remove probes meanwhile.
    let (ours, perfs) = (names("$FERF"), names("./new"));
    assert!(
        ours.len() > 500
            && ours
                .symmetric_difference(&perfs)
                .all(|name| !name.starts_with('s') || name.starts_with("sdt"))
    );
    let id = fs::read_to_string(format!("{TRACEFS}/events/sched/sched_switch/id")).unwrap();
    let encoding = format!("tracepoint/config={:#x}/", id.trim().parse::<u64>().unwrap());
    assert!(site.run("$FERF list --json 'sched:sched_swi*'").contains(&encoding));

    let unmounted = |line: &str| format!("unshare -m sh -ec 'umount -a -t tracefs; {line}'");
    let line = "$FERF record -q -e syscalls:sys_enter_lseek ./calls 1; $FERF script; cat /proc/mounts";
    let text = site.run(&unmounted(line));
    assert!(text.contains("fd: 0x00000386") && !text.contains("tracefs"), "{text}");
    site.run("chmod 755 .; cp $FERF ferf");
    let as_nobody = format!("setpriv --reuid {NOBODY} ./ferf stat -e sched:sched_switch true");
    assert!(site.refusal(&unmounted(&as_nobody)).contains("mount -t tracefs"));
}

#[test]
fn both_perfs_print_every_form_of_recording() {
    let Some(site) = site() else { return };
    let record = "$FERF record -q -e syscalls:sys_enter_lseek --filter 'fd == 901'";
    site.run(&format!("{record} -o file ./calls 5; {record} -o - ./calls 5 >pipe; {record} -c 5 -o fifth taskset -c 0 ./calls 25"));
    site.run(&format!("{record} -o parts --switch-output ./calls 5; mv parts.* part"));
    for tool in ["./old", "./new", "$FERF"] {
        for input in ["file", "part", "fifth", "- <pipe"] {
            let text = site.run(&format!("{tool} script -i {input}"));
            assert_eq!(
                text.matches("sys_enter_lseek: fd: 0x00000385, offset:").count(),
                5,
                "{tool} {input}: {text}"
            );
        }
    }
    let counted = site.run("$FERF stat record -e syscalls:sys_enter_lseek ./calls 5; ./new stat report 2>&1");
    assert!(words(&counted).contains(" 15 syscalls:sys_enter_lseek"), "{counted}");
    let stacks = site.run(&format!("{record} -g ./calls 5; ./new script"));
    assert_eq!(stacks.matches(" seeker+").count(), 5, "{stacks}");

    let (recorder, _) = site.start(&format!("exec {record} -o killed sh -c './calls 5; echo; sleep 60'"));
    site.wait_for("$FERF script -i killed", "fd: 0x00000385");
    drop(recorder);
    assert!(site.run("$FERF inject -i killed -o mended; ./new script -i mended").contains("fd: 0x00000385"));
}

#[test]
fn exclude_perf_leaves_out_every_thread_of_the_recorder() {
    let Some(site) = site() else { return };
    let own_events = |flag: &str| {
        let line = format!(
            "$FERF record -q -a -e syscalls:sys_enter_write,sched:sched_switch {flag} sleep 0.1 & echo $!; wait $!"
        );
        let pid = site.run(&line);
        site.run("$FERF script -F pid").lines().filter(|line| line.trim() == pid.trim()).count()
    };
    assert!(own_events("") > 0);
    assert_eq!(own_events("--exclude-perf"), 0);
}

/// libtraceevent takes the kernel's variables for 0, and misreads the mask of a timer's flags.
fn without_misprints(line: &str) -> String {
    let is_misprint =
        |word: &str| word.starts_with("page=") || word.starts_with("flags=") && line.contains(" timer:");
    line.split(' ').filter(|word| !is_misprint(word)).collect::<Vec<_>>().join(" ")
}

#[test]
fn the_machines_events_print_as_the_newest_perf_prints_them() {
    let Some(site) = site().filter(|_| program("python3").is_some()) else { return };
    let load = "import os, socket
s = socket.create_server((\"127.0.0.1\", 0)); socket.create_connection(s.getsockname()).send(b\"x\")
f = open(\"file\", \"w\"); f.write(\"x\"); f.flush(); os.fsync(f)";
    let groups = "sched:*,irq:*,timer:*,kmem:*,block:*,net:*,raw_syscalls:*,syscalls:sys_e*_[fors]*";
    site.run(&format!(
        "$FERF record -q -a -e '{groups}' --exclude-perf --max-size 12M python3 -Sc '{load}' || true"
    ));
    let [ours, perfs] = ["$FERF", "./new"].map(|tool| {
        site.run(&format!("{tool} script -F tid,cpu,time,event,trace"))
            .lines()
            .map(without_misprints)
            .collect::<Vec<_>>()
    });
    // Other programs' names may hold what perf prints raw.
    if !ours.iter().any(|line| line.contains("\\x")) {
        assert_same_lines("script", ours.iter().map(String::as_str), perfs.iter().map(String::as_str));
    }
}

#[test]
fn reports_sort_by_fields_as_the_newest_perf_does() {
    let Some(site) = site() else { return };
    // perf cuts the text of an event that has only one row, so there are several sleeps.
    let job = "sh -c 'sleep 0.01; sleep 0.01; sleep 0.01; ./calls 9'";
    site.run(&format!(
        "$FERF record -q -e sched:sched_switch,raw_syscalls:sys_exit,timer:hrtimer_start {job}"
    ));
    for keys in
        ["prev_state,sys_exit.ret", "comm,switch.prev_state/raw,%2.id,sym", "sys_exit.*,prev_comm", "trace"]
    {
        let [ours, perfs] = ["$FERF", "./new"].map(|tool| {
            let text = site.run(&format!("{tool} report --stdio -n -s '{keys}'"));
            let rows = text.lines().filter(|line| !line.starts_with("# ") || line.starts_with("# Overhead"));
            rows.map(|row| row.trim_end().to_owned())
                .filter(|row| row.len() > 1 && !row.starts_with("#  "))
                .collect::<BTreeSet<_>>()
        });
        assert_eq!(ours, perfs, "{keys}");
    }
    let json = site.run("$FERF report --json -s trace_fields");
    assert!(json.contains(r#""ret":"-9""#) && json.contains(r#""function":"hrtimer_wakeup""#), "{json}");
    assert!(site.refusal("$FERF report -s no_field").contains("--trace-fields"));
    assert!(site.refusal("$FERF report -s s.ret").contains("give more of the name"));
}

/// `formats` is every `format` file of a kernel, one after another.
fn assert_all_compile(formats: &str) {
    let formats = format!("\n{formats}");
    let texts: Vec<_> = formats.split("\nname: ").skip(1).map(|rest| format!("name: {rest}")).collect();
    let formats: Vec<_> = texts.iter().map(|text| ("any", text.as_str())).collect();
    let files = TracingFiles {
        page_size: 4096,
        header_page: b"",
        header_event: b"",
        formats: &formats,
        printk_formats: b"",
    };
    let data = TracingData::parse(&files.encode()).unwrap();
    let calls_kernel = |text: &&String| {
        data.format(format_id(text).unwrap())
            .unwrap()
            .kernel_made_values()
            .unwrap_or_else(|| panic!("{text}"))
            > 0
    };
    let partial = texts.iter().filter(calls_kernel).count();
    assert!(texts.len() > 500 && partial < texts.len() / 50, "{partial} of {}", texts.len());
}

#[test]
fn every_format_of_this_kernel_compiles() {
    let Some(site) = site() else { return };
    assert_all_compile(&site.run(&format!("cat {TRACEFS}/events/*/*/format || true")));
}

#[test]
fn every_format_of_the_guests_kernel_compiles() {
    let (Some(()), folder) =
        (["apt-get", "cpio", "xz"].into_iter().try_for_each(|name| program(name).map(drop)), scratch())
    else {
        return;
    };
    let line = format!("cat {TRACEFS}/events/*/*/format >/tmp/formats; cp /tmp/formats .");
    stdout(tool("guest").arg("amd64").arg(folder.path()).args(["--", "sh", "-c", &line]));
    assert_all_compile(&fs::read_to_string(folder.path().join("formats")).unwrap());
}

/// Whether two lines have the same words, where ours knows them.
fn agrees(ours: &str, perfs: &str) -> bool {
    let [ours, perfs] = [ours, perfs].map(|line| line.split_whitespace().collect::<Vec<_>>());
    ours.len() == perfs.len() && ours.iter().zip(&perfs).all(|(ours, perfs)| ours == perfs || *ours == "?")
}

#[test]
fn sched_tells_of_a_task_what_the_newest_perf_does() {
    let Some(site) = site() else { return };
    let task = site.run("$FERF sched record -q --call-graph fp ./calls >pid; kill $(cat pid); cat pid");
    let task = task.trim();
    for (flags, mark, least) in [
        ("latency -p", format!(" calls:{task} "), 1),
        ("timehist", format!("]  calls[{task}] "), 25),
        ("timehist -Vn --state --show-prio --max-stack 1", format!(" calls[{task}]  "), 25),
        ("timehist -sM", format!(" calls[{task}] "), 1),
        ("timehist -s --state", format!(" calls[{task}] "), 1),
    ] {
        let [ours, perfs] = ["$FERF", "./new"].map(|tool| site.run(&format!("{tool} sched {flags}")));
        let heading = |text: &str| text.lines().take(3).map(words).collect::<Vec<_>>();
        assert_eq!(heading(&ours), heading(&perfs), "{flags}");
        let is_own = |line: &&str| line.split("next:").next().is_some_and(|line| line.contains(&mark));
        let [ours, perfs] = [&ours, &perfs].map(|text| text.lines().filter(is_own).collect::<Vec<_>>());
        assert_eq!(ours.len(), perfs.len(), "{flags}");
        assert!(ours.iter().filter(|line| !line.contains('?')).count() >= least, "{flags}: {ours:#?}");
        ours.iter()
            .zip(perfs)
            .for_each(|(ours, perfs)| assert!(agrees(ours, perfs), "{flags}:\n{ours}\n{perfs}"));
    }
    let chosen = site.run(&format!("$FERF sched timehist -w -t {task} --no-call-graph"));
    assert!(chosen.lines().skip(3).all(|line| line.contains(&format!("[{task}]"))), "{chosen}");
    assert!(chosen.matches("awakened: calls").count() >= 25 && !chosen.contains("<-"), "{chosen}");
    assert!(site.refusal("$FERF record -q true; $FERF sched latency").contains("ferf sched record"));
}

#[test]
fn sched_shows_the_corpus_as_the_newest_perf_does() {
    let (Some(corpus), Some(perf)) = (corpus(), new_perf()) else { return };
    for machine in ["arm64", "armhf", "s390x"] {
        let file = corpus.join("machines").join(machine).join("sched.data");
        let [ours, perfs] = [ferf(), std::process::Command::new(&perf)]
            .map(|mut tool| stdout(tool.args(["sched", "timehist", "-wn", "--state", "-fi"]).arg(&file)));
        assert_eq!(ours.lines().count(), perfs.lines().count(), "{machine}");
        // perf forgets a task as it exits, and so the times of its last turns.
        let same = ours
            .lines()
            .zip(perfs.lines())
            .filter(|(ours, perfs)| ours.replace("    ? ", "0.000 ") == *perfs);
        let (same, all) = (same.count(), perfs.lines().count());
        assert!(same * 10 > all * 8, "{machine}: {same} of {all}");
    }
}
