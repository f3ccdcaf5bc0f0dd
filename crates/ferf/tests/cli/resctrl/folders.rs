//! Ordinary folders under `FERF_RESCTRL_ROOT`, whose files another program keeps up.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use ferf_testkit::{TempDir, scratch};
use serde_json::Value;

use super::{BANDWIDTH, Running, refusal, rows, until};

const COUNTER: &str = "mon_data/mon_L3_00/mbm_total_bytes";

fn put(root: &Path, file: &str, text: &str) {
    fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
    fs::write(root.join("next"), text).and_then(|()| fs::rename(root.join("next"), root.join(file))).unwrap();
}

fn ferf_in(root: &Path, words: &str) -> Command {
    let mut command = crate::ferf();
    command.env("FERF_RESCTRL_ROOT", root).current_dir(root).args(words.split(' '));
    command
}

fn one_counter() -> TempDir {
    let folder = scratch();
    put(folder.path(), "info/L3_MON/mon_features", "mbm_total_bytes\n");
    put(folder.path(), COUNTER, "1000\n");
    fs::create_dir(folder.path().join("mon_groups")).unwrap();
    folder
}

#[test]
fn a_file_that_is_replaced_is_read_anew() {
    let folder = one_counter();
    let mut stat = ferf_in(folder.path(), &format!("stat -j -a -e {BANDWIDTH} sh -c"));
    let output = stat.arg(format!("echo 1500 >next; mv next {COUNTER}")).output().unwrap();
    assert_eq!(rows(&output), ["mbm_total_bytes/ 500"]);
}

#[test]
fn a_new_groups_files_are_awaited() {
    let folder = one_counter();
    let (root, groups) = (folder.path(), folder.path().join("mon_groups"));
    let mut stat = ferf_in(root, &format!("stat -j -e {BANDWIDTH} sh -c"));
    let stat = stat.arg(format!("cd mon_groups/ferf-* && echo 75 >{COUNTER}")).stderr(Stdio::piped());
    let (stat, made) = (stat.spawn().unwrap(), || fs::read_dir(&groups).unwrap().next());
    until(|| made().is_some());
    put(&made().unwrap().unwrap().path(), COUNTER, "70\n");
    assert_eq!(rows(&stat.wait_with_output().unwrap()), ["mbm_total_bytes/ 5"]);
    assert!(made().is_none());
}

#[test]
fn a_group_is_removed_while_it_is_being_filled() {
    let folder = one_counter();
    let fill = "cd mon_groups/ferf-*; mkdir -p a/b; i=0; while [ $((i += 1)) -lt 2000 ] && true >$i; do :; done 2>&- &";
    let mut stat = ferf_in(folder.path(), &format!("stat -j -e {BANDWIDTH} sh -c"));
    assert_eq!(
        rows(&stat.arg(format!("{fill} sleep 0.01")).output().unwrap()),
        ["mbm_total_bytes/ unreadable"]
    );
    assert_eq!(fs::read_dir(folder.path().join("mon_groups")).unwrap().count(), 0);
}

#[test]
fn a_renamed_group_is_ranked_once() {
    let folder = one_counter();
    let root = folder.path();
    put(root, &format!("mon_groups/old/{COUNTER}"), "1\n");
    let mut watch = ferf_in(root, "resctrl --watch --json -I 20").stdout(Stdio::piped()).spawn().unwrap();
    let (lines, _watch) = (BufReader::new(watch.stdout.take().unwrap()).lines(), Running(Some(watch)));
    let mut rankings =
        lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap()["groups"].take());
    rankings.next();
    fs::rename(root.join("mon_groups/old"), root.join("mon_groups/new")).unwrap();
    let rate = |groups: &Value, name: &str| {
        let group = groups.as_array().unwrap().iter().find(|group| group["name"] == name)?;
        group["mbm_total_bytes/s"].as_f64()
    };
    let groups = rankings.find(|groups| rate(groups, "mon_groups/new").is_some()).unwrap();
    assert_eq!(rate(&groups, "mon_groups/old"), None);
}

#[test]
fn an_ordinary_folder_has_telemetry_and_each_lack_has_its_message() {
    let folder = scratch();
    let root = folder.path();
    let run = |words| ferf_in(root, words);
    assert!(refusal(&mut run("resctrl list")).contains("not mounted"));
    put(root, "info/L3/cbm_mask", "ff\n");
    assert!(refusal(&mut run("resctrl list")).contains("no monitoring support"));
    put(root, "info/PERF_PKG_MON/mon_features", "core_energy\r\n");
    put(root, "mon_data/mon_PERF_PKG_00/core_energy", "10.25\n");
    fs::create_dir(root.join("mon_groups")).unwrap();
    let burn = "echo 12.75 >mon_data/mon_PERF_PKG_00/core_energy";
    assert_eq!(
        rows(&run("stat -j -a -e resctrl/core_energy/ sh -c").arg(burn).output().unwrap()),
        ["core_energy/ 2.500000"]
    );
    assert_eq!(
        rows(&run("stat -j -e resctrl/core_energy/ true").output().unwrap()),
        ["core_energy/ unreadable"]
    );
    assert_eq!(fs::read_dir(root.join("mon_groups")).unwrap().count(), 0);
}
