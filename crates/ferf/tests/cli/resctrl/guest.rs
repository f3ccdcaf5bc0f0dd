//! ferf disturbs nobody, and leaves nothing behind.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use ferf_host::{Linux, machine};
use ferf_testkit::{compile, skip};
use rustix::process::Signal;

use super::model::Model;
use super::{BANDWIDTH, Mounted, Running, refusal, rows, until};

const DB: &str = "gold/mon_groups/db";
const GROUPS: [&str; 3] = ["", "gold", DB];

/// A process that another monitor watches.
fn watched() -> Option<(Mounted, Running)> {
    let (fs, process) = (Mounted::new(Model::with(&GROUPS))?, Running::idle());
    ["gold", DB].into_iter().for_each(|group| fs.model().move_task(process.pid(), group).unwrap());
    Some((fs, process))
}

#[test]
fn each_process_has_a_row_and_keeps_its_control_group() {
    let Some(fs) = Mounted::new(Model::with(&GROUPS)) else { return };
    let processes = [Running::idle(), Running::idle()];
    let [plain, golden] = processes.each_ref().map(Running::pid);
    fs.model().move_task(golden, "gold").unwrap();
    let stat = fs.start(&format!("stat -j -e {BANDWIDTH} -p {plain},{golden}"));
    until(|| fs.model().reads.len() == 4);
    for (pid, folder, bytes) in [(plain, "mon_groups/ferf-", 5), (golden, "gold/mon_groups/ferf-", 7)] {
        let place = fs.model().place(pid);
        assert!(place.starts_with(folder), "{place}");
        fs.model().charge(&place, 0, [bytes, 0, 0]);
    }
    let expected = [format!("mbm_total_bytes/ pid {plain} 5"), format!("mbm_total_bytes/ pid {golden} 7")];
    assert_eq!(rows(&stat.end(Signal::INT)), expected);
    assert_eq!([plain, golden].map(|pid| fs.model().place(pid)), ["", "gold"]);
}

#[test]
fn a_watched_task_is_borrowed_only_on_request_and_given_back_at_any_ending() {
    let Some((fs, process)) = watched() else { return };
    let (pid, stat) = (process.pid(), format!("stat -I 10 -e {BANDWIDTH}"));
    assert!(
        refusal(&mut fs.ferf(&format!("{stat} -p {pid}"))).contains("watched by the monitoring group 'gold/")
    );
    assert!(fs.model().changes.is_empty());
    let is_restored = || fs.groups() == GROUPS && fs.model().place(pid) == DB;
    // Under nohup, ferf too ignores a hang-up.
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let hears_hang_up = u64::from_str_radix(machine::field(&status, "SigIgn").unwrap(), 16).unwrap() & 1 == 0;
    for command in [&stat, "record --resctrl -e cpu-clock"] {
        for signal in
            [Signal::INT, Signal::TERM, Signal::QUIT].into_iter().chain(hears_hang_up.then_some(Signal::HUP))
        {
            let running = fs.start(&format!("{command} --resctrl-take -p {pid}"));
            assert_ne!(fs.model().place(pid), DB);
            assert_eq!(running.end(signal).status.signal(), Some(signal.as_raw()));
            assert!(is_restored(), "{command} {signal:?}");
        }
        refusal(&mut fs.ferf(&format!("{command} --resctrl-take -p {pid} /no/such/program")));
        assert!(is_restored());
    }
    let mut running = fs.start(&format!("{stat} --resctrl-take -p {pid}"));
    let child = running.0.as_mut().unwrap();
    drop(child.stderr.take());
    child.wait().unwrap();
    assert!(is_restored(), "after a broken pipe");
}

#[test]
fn the_next_ferf_undoes_what_a_killed_one_left_and_spares_a_live_one() {
    let Some((fs, process)) = watched() else { return };
    let running = fs.start(&format!("stat -e {BANDWIDTH} --resctrl-take -p {}", process.pid()));
    let with_own = fs.groups();
    fs.count(&format!("-e {BANDWIDTH}"), "");
    assert_eq!((fs.groups(), with_own.len()), (with_own.clone(), 4));
    running.end(Signal::KILL);
    assert!(ferf_testkit::stdout(&mut fs.ferf("resctrl list")).contains("made by a killed ferf"));
    assert_eq!(fs.groups(), with_own);
    fs.count(&format!("-e {BANDWIDTH}"), "");
    assert_eq!(fs.groups(), GROUPS);
    assert_eq!(fs.model().place(process.pid()), DB);
}

#[test]
fn the_heir_of_a_thread_that_exits_during_its_move_is_found() {
    let Some(fs) = Mounted::new(Model::with(&[])) else { return };
    let source = include_str!("heirs.c");
    let Some(program) = compile("cc", fs.scratch.path(), "heirs.c", source, &["-pthread"]) else { return };
    let mut child = Command::new(program).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut output, pid) =
        (child.stdin.take().unwrap(), child.stdout.take().unwrap(), child.id());
    let _process = Running(Some(child));
    output.read_exact(&mut [0]).unwrap();
    let threads = move || machine::ids_in(&Linux::from_environment(), &format!("/proc/{pid}/task"));
    let mut exits = 3;
    fs.model().before_move = Some(Box::new(move |tid, places| {
        if tid != pid && exits > 0 {
            exits -= 1;
            input.write_all(&[0]).and_then(|()| output.read_exact(&mut [0])).unwrap();
            until(|| !Path::new(&format!("/proc/{tid}")).exists());
            threads().into_iter().for_each(|heir| _ = places.entry(heir as u32).or_default());
        }
    }));
    let _stat = fs.start(&format!("stat -e {BANDWIDTH} -p {pid}"));
    let places: Vec<_> = threads().into_iter().map(|tid| fs.model().place(tid as u32)).collect();
    assert!(places.len() == 2 && places.iter().all(|place| place.contains("ferf-")), "{places:?}");
}

#[test]
fn cpus_are_borrowed_and_given_back() {
    let Some(fs) = Mounted::new(Model::with(&["mon_groups/web"])) else { return };
    let (flags, script) = (format!("-C 0 -e {BANDWIDTH}"), "use 0 30 0 0; use 1 500 0 0");
    assert_eq!(fs.count(&flags, script), ["mbm_total_bytes/ 30"]);
    fs.model().write("mon_groups/web/cpus_list", "0,5", 0).unwrap();
    assert!(refusal(&mut fs.ferf(&format!("stat {flags} true"))).contains("CPU 0 is watched"));
    assert_eq!(fs.count(&format!("{flags} --resctrl-take"), script), ["mbm_total_bytes/ 30"]);
    assert_eq!(fs.model().groups["mon_groups/web"].cpus, [0, 5].into());
}

#[test]
fn cgroups_have_a_row_each_and_their_tasks_are_followed() {
    let Some(fs) = Mounted::new(Model::with(&[])) else { return };
    let root = machine::cgroup_root(&Linux::from_environment());
    let make =
        || tempfile::TempDir::with_prefix_in("ferf-test-", root.as_ref()?).ok().map(tempfile::TempDir::keep);
    let (Some(one), Some(other)) = (make(), make()) else { return skip("no cgroup can be made") };
    let [first, second] = [&one, &other].map(|folder| folder.file_name().unwrap().to_str().unwrap());
    let (process, join) =
        (Running::idle(), |folder: &Path, pid: u32| fs::write(folder.join("cgroup.procs"), pid.to_string()));
    let pid = process.pid();
    join(&one, pid).unwrap();
    let stat = fs.start(&format!("stat -j -e {BANDWIDTH} -G {first},{second}"));
    until(|| fs.model().reads.len() == 2);
    let before = fs.model().place(pid);
    fs.model().charge(&before, 0, [11, 0, 0]);
    join(&other, pid).unwrap();
    until(|| fs.model().reads.len() == 4);
    let after = fs.model().place(pid);
    fs.model().charge(&after, 0, [22, 0, 0]);
    let rows = rows(&stat.end(Signal::INT));
    drop(process);
    [&one, &other].into_iter().for_each(|folder| fs::remove_dir(folder).unwrap());
    assert_eq!(rows, [format!("mbm_total_bytes/ {first} 11"), format!("mbm_total_bytes/ {second} 22")]);
}

#[test]
fn nothing_is_changed_while_another_holds_the_lock() {
    let Some(fs) = Mounted::new(Model::with(&[])) else { return };
    let lock = File::open(&fs.root).unwrap();
    lock.lock_shared().unwrap();
    let stat = fs.ferf(&format!("stat -j -e {BANDWIDTH} true")).stderr(Stdio::piped()).spawn().unwrap();
    std::thread::sleep(Duration::from_millis(300));
    assert!(fs.model().changes.is_empty());
    lock.unlock().unwrap();
    assert_eq!(rows(&stat.wait_with_output().unwrap()), ["mbm_total_bytes/ 0"]);
}

#[test]
fn exhaustion_and_limbo_have_their_own_messages_and_run_nothing() {
    let Some(fs) = Mounted::new(Model::with(&[])) else { return };
    fs.model().limbo = 2;
    assert_eq!(fs.count(&format!("-e {BANDWIDTH}"), "use 0 1 0 0"), ["mbm_total_bytes/ 1"]);
    for (rmids, limbo, cause) in [(1, 0, "no RMID is left"), (2, usize::MAX, "in limbo")] {
        fs.model().rmids = rmids;
        fs.model().limbo = limbo;
        assert!(refusal(&mut fs.ferf(&format!("stat -e {BANDWIDTH} touch ran"))).contains(cause));
    }
    assert!(!fs.scratch.path().join("ran").exists());
}
