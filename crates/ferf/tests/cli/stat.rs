//! `stat`, beside both perfs, and as its clients call it.

use std::path::Path;
use std::process::{Command, Output, Stdio};

use ferf_testkit::{corpus, new_perf, old_perf, scratch, stdout};

use crate::ferf;

fn run(mut program: Command, dir: &Path, flags: &str) -> Output {
    program.current_dir(dir).env("LC_ALL", "C").arg("stat").args(flags.split(' ')).output().unwrap()
}

/// What a `stat` that must succeed prints.
fn counts(program: Command, dir: &Path, flags: &str) -> String {
    let output = run(program, dir, flags);
    let text = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{flags}: {text}");
    text
}

/// Runs a shell script in which `$0` is ferf.
fn shell(dir: &Path, script: &str) -> String {
    stdout(Command::new("sh").current_dir(dir).args(["-ec", script]).arg(ferf().get_program()))
}

fn can_count_cpus() -> bool {
    let can = run(ferf(), Path::new("/"), "-a -e cs true").status.success();
    if !can {
        ferf_testkit::skip("whole CPUs cannot be counted");
    }
    can
}

/// The words of each line, without numbers and the noise that only some runs have.
fn shape(text: &str) -> Vec<String> {
    let lines =
        text.lines().map(|line| line.split("( +-").next().unwrap().replace(|c: char| c.is_ascii_digit(), ""));
    lines.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

fn field(text: &str, event: &str, index: usize) -> f64 {
    let mut rows = text.lines().map(|line| line.split(',').collect::<Vec<_>>());
    let row = rows.find(|row| row.iter().any(|name| name.split(':').next() == Some(event)));
    row.unwrap_or_else(|| panic!("no {event} in {text}"))[index].parse().unwrap()
}

#[test]
fn every_form_has_the_shape_of_perfs() {
    let Some(perf) = new_perf().filter(|_| can_count_cpus()) else { return };
    let dir = scratch();
    let scopes =
        ["-aA", "-a --per-core", "-a --per-die", "-a --per-socket", "-C 0", "-a -I 20 --interval-count 2"];
    for scope in ["-i", "-r 2"].iter().chain(&scopes) {
        for form in ["--no-big-num -e cs,faults", "-x, -e cs,task-clock", "-j -e cs,task-clock"] {
            let flags = format!("{form} {scope} {}", if scope.contains("-I") { "sleep 0.5" } else { "true" });
            let [ours, theirs] = [ferf(), Command::new(&perf)].map(|one| counts(one, dir.path(), &flags));
            assert_eq!(shape(&ours), shape(&theirs), "{flags}\n{ours}\n{theirs}");
        }
    }
}

#[test]
fn faults_of_descendants_are_counted_as_perf_counts_them() {
    let (Some(perf), dir) = (old_perf(), scratch()) else { return };
    std::fs::write(dir.path().join("work"), "for i in 1 2 3 4 5 6 7 8 9; do /bin/true; done").unwrap();
    let faults = |program, flags| {
        field(&counts(program, dir.path(), &format!("{flags} -e faults sh work")), "faults", 0)
    };
    let (ours, theirs) = (faults(ferf(), "-x,"), faults(Command::new(perf), "-x,"));
    assert!((ours / theirs - 1.0).abs() < 0.15, "{ours} against {theirs}");
    assert!(faults(ferf(), "-ix,") < ours / 2.0);
}

#[test]
fn recordings_pass_between_ferf_and_both_perfs() {
    let (Some(old), Some(new), dir) = (old_perf(), new_perf(), scratch()) else { return };
    let (dir, cpus) = (dir.path(), can_count_cpus().then_some("-aA"));
    let numbers = |text: &str| [field(text, "faults", 0), field(text, "task-clock", 0)];
    for (writer, reader) in
        [(None, None), (None, Some(&old)), (None, Some(&new)), (Some(&old), None), (Some(&new), None)]
    {
        let program = |perf: Option<&_>| perf.map_or_else(ferf, Command::new);
        let live = counts(program(writer), dir, "-x, record -o counts -e faults,task-clock true");
        let read = counts(program(reader), dir, "-x, report -i counts");
        assert_eq!(numbers(&live), numbers(&read), "{writer:?} to {reader:?}");
        if let Some(flags) = cpus {
            let live = counts(
                program(writer),
                dir,
                &format!("-x, record -o counts {flags} -e cs,duration_time true"),
            );
            let read = counts(program(reader), dir, "-x, report -i counts");
            assert_eq!(field(&live, "CPU0", 1), field(&read, "CPU0", 1), "{writer:?} to {reader:?}");
            assert!(!read.lines().any(|line| line.starts_with("CPU0,<")), "{read}");
        }
    }
    let live = counts(ferf(), dir, "record -x, -o counts -I 10 -e faults,duration_time sleep 0.05");
    assert_eq!(live, counts(ferf(), dir, "report -x, -i counts"));
}

#[test]
fn the_command_lines_of_clients_work() {
    let dir = scratch();
    let events =
        "instructions:u,cycles:u,task-clock,cpu-clock,faults,context-switches,branch-misses,cache-misses";
    let rustc = shell(dir.path(), &format!("LC_NUMERIC=C $0 stat '-x;' -e {events} --log-fd 1 true"));
    let rows: Vec<Vec<_>> = rustc.lines().map(|line| line.split(';').collect()).collect();
    assert!(rows.len() >= 8 && rows.iter().all(|row| row.len() == 7), "{rustc}");
    assert!(rows.iter().any(|row| row[2].starts_with("task-clock") && row[4] == "100.00"), "{rustc}");

    let jmh = counts(ferf(), dir.path(), "--log-fd 2 --delay 1 --detailed --detailed --detailed echo 1");
    assert!(jmh.contains("Performance counter stats"), "{jmh}");
    let norm = counts(ferf(), dir.path(), "--log-fd 2 --field-separator , --event faults -I 100 true");
    assert!(field(&norm, "faults", 1) > 0.0);

    let toplev = shell(dir.path(), "$0 stat -x, --log-fd 3 -e '{faults,duration_time,cs}:W' sleep 0.02 3>&1");
    assert!(field(&toplev, "duration_time", 0) >= 2e7 && field(&toplev, "faults", 0) > 0.0, "{toplev}");
    assert!(toplev.lines().nth(1).unwrap().contains("duration_time"));
}

#[test]
fn the_commands_fate_is_passed_on() {
    let dir = scratch();
    assert_eq!(run(ferf(), dir.path(), "-r 2 false").status.code(), Some(1));
    assert_eq!(shell(dir.path(), "$0 stat sh -c 'exit 42' || echo $?"), "42\n");
    assert!(counts(ferf(), dir.path(), "--timeout 20 sleep 1000").contains("seconds time elapsed"));
    for (flags, cause) in [
        ("no-such-program", "cannot run no-such-program"),
        ("--log-fd 99 true", "descriptor 99 is not open"),
        ("--per-core true", "need -a or -C"),
        ("-M no_such_metric true", "no such metric"),
        ("--pre false true", "--pre failed"),
        ("report", "cannot read perf.data"),
    ] {
        let output = run(ferf(), dir.path(), flags);
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
    }
}

#[test]
fn a_file_is_replaced_or_added_to() {
    let dir = scratch();
    for (flags, runs) in [("-o out", 1), ("-o out --append", 2), ("-o out", 1)] {
        assert_eq!(counts(ferf(), dir.path(), &format!("{flags} -x, -M page_faults_per_second true")), "");
        let text = std::fs::read_to_string(dir.path().join("out")).unwrap();
        assert_eq!([text.matches("# started on").count(), text.matches("faults/sec").count()], [runs; 2]);
    }
}

#[test]
fn counting_waits_for_the_control_channel() {
    let dir = scratch();
    let count =
        |script| format!("$0 stat -x, --log-fd 1 -D -1 --control fifo:ctl,ack -e faults sh -c '{script}'");
    assert!(
        shell(dir.path(), &format!("mkfifo ctl ack; {}", count("/bin/true"))).starts_with("<not counted>")
    );
    assert!(
        field(&shell(dir.path(), &count("echo enable > ctl; read ack < ack; /bin/true")), "faults", 0) > 0.0
    );
}

#[test]
fn a_process_is_counted_until_it_ends() {
    let mut cat = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let flags = format!("stat -x, -I 10 --per-thread -e task-clock -p {}", cat.id());
    let mut stat = ferf().args(flags.split(' ')).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = std::io::BufRead::lines(std::io::BufReader::new(stat.stderr.take().unwrap()));
    assert!(lines.next().unwrap().unwrap().contains(&format!(",cat-{},", cat.id())));
    drop(cat.stdin.take());
    lines.for_each(drop);
    assert!(stat.wait().unwrap().success() && cat.wait().unwrap().success());
}

#[test]
fn both_kinds_of_core_stand_in_one_table() {
    let Some(corpus) = corpus() else { return };
    let file = corpus.join("machines/arm64-hybrid/cycles.data");
    let report = |keys| {
        let text = stdout(ferf().args(["report", "-f", "--json", "-s", keys, "-i"]).arg(&file));
        serde_json::from_str::<serde_json::Value>(&text).unwrap()["events"].as_array().unwrap().clone()
    };
    let (apart, joined) = (report("comm"), report("core_type"));
    assert_eq!((apart.len(), joined.len()), (2, 1));
    for row in joined[0]["rows"].as_array().unwrap() {
        let name = format!("{}/cycles/", row["core_type"].as_str().unwrap());
        assert_eq!(row["samples"], apart.iter().find(|event| event["event"] == name).unwrap()["samples"]);
    }
}
