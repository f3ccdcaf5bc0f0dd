//! `record --resctrl` and what reads it.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use ferf_testkit::{compile, new_perf, old_perf, stdout};
use rustix::process::Signal;
use serde_json::Value;

use super::model::Model;
use super::{Mounted, Running, refusal, until};

fn intervals(report: &mut Command) -> Vec<Value> {
    let report: Value = serde_json::from_str(&stdout(report)).unwrap();
    report["intervals"].as_array().unwrap().clone()
}

/// Records the program of two phases, on a machine where CPU 0 alone has the second cache.
fn record_phases(fs: &Mounted, flags: &str) -> Option<Vec<u8>> {
    compile("cc", fs.scratch.path(), "phases.c", include_str!("phases.c"), &["-O1"])?;
    let cpus = fs.scratch.path().join("devices/system/cpu");
    fs::create_dir_all(cpus.join("cpu0/cache/index3")).unwrap();
    fs::copy("/sys/devices/system/cpu/online", cpus.join("online")).unwrap();
    for (name, text) in [("level", "3"), ("id", "1")] {
        fs::write(cpus.join("cpu0/cache/index3").join(name), text).unwrap();
    }
    let mut record =
        fs.ferf(&format!("record --resctrl=20 -e cpu-clock:u -F 2000 {flags} ./phases resctrl/traffic"));
    let output = record.env("SYSFS_PATH", fs.scratch.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(fs.groups(), [""]);
    Some(output.stdout)
}

#[test]
fn the_streaming_phase_is_beside_the_high_bandwidth_and_both_perfs_read_the_recording() {
    let Some(fs) = Mounted::new(Model::with(&[])) else { return };
    for flags in ["-o perf.data", "-g -z -k boottime -o -"] {
        let (Some(piped), path) = (record_phases(&fs, flags), fs.scratch.path().join("perf.data")) else {
            return;
        };
        if !piped.is_empty() {
            fs::write(&path, piped).unwrap();
        }
        let mut cat = Command::new("cat").arg(&path).stdout(Stdio::piped()).spawn().unwrap();
        let all = intervals(fs.ferf("report --resctrl --json -i -").stdin(cat.stdout.take().unwrap()));
        cat.wait().unwrap();
        let number = |interval: &Value, part: &str| interval[part]["mbm_total_bytes"].as_f64().unwrap();
        assert!(all.is_sorted_by_key(|interval| -(number(interval, "per_second") as i64)));
        let (busy, calm): (Vec<_>, Vec<_>) =
            all.iter().partition(|interval| number(interval, "readings") > 1e6);
        let samples = |intervals: &[&Value], name: &str| {
            let functions = intervals.iter().flat_map(|interval| interval["functions"].as_array().unwrap());
            functions.filter(|it| it["symbol"] == name).map(|it| it["samples"].as_u64().unwrap()).sum::<u64>()
        };
        assert!(samples(&busy, "stream") > 4 * samples(&calm, "stream"), "{all:?}");
        assert!(samples(&calm, "compute") > 2 * samples(&busy, "compute"), "{all:?}");
        assert!(busy.iter().all(|interval| interval["domain"] == "L3_01" && interval["cpus"] == "0"));
        assert!(stdout(&mut fs.ferf("report --resctrl")).contains("coincidence in time"));

        for perf in [old_perf(), new_perf()].into_iter().flatten() {
            let output =
                Command::new(&perf).args(["script", "-G", "-F", "ip,sym", "-i"]).arg(&path).output().unwrap();
            assert_eq!(String::from_utf8_lossy(&output.stderr), "", "{perf:?}");
            let streamed = String::from_utf8_lossy(&output.stdout).matches(" stream").count() as u64;
            assert_eq!(streamed, samples(&busy, "stream") + samples(&calm, "stream"), "{perf:?}");
            assert!(
                stdout(Command::new(&perf).args(["report", "--stdio", "-i"]).arg(&path)).contains("stream")
            );
        }
    }
}

#[test]
fn readings_survive_a_kill_and_a_switch_of_files_even_if_nothing_is_sampled() {
    let Some(fs) = Mounted::new(Model::with(&[])) else { return };
    let process = Running::idle();
    let record =
        fs.start(&format!("record --resctrl=10 -e cpu-clock --switch-output=1s -p {}", process.pid()));
    let has_readings =
        |name: &str| fs.ferf(&format!("report --resctrl -i {name}")).output().unwrap().status.success();
    let names = || {
        fs::read_dir(fs.scratch.path())
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
    };
    let finished = || names().find(|name| name.starts_with("perf.data.2"));
    until(|| finished().is_some() && has_readings("perf.data"));
    record.end(Signal::KILL);
    assert!(has_readings(&finished().unwrap()));

    let record = fs.start(&format!("record --resctrl=10 -e cpu-clock -o killed -p {}", process.pid()));
    until(|| has_readings("killed"));
    record.end(Signal::KILL);
    assert!(!intervals(&mut fs.ferf("report --resctrl --json -i killed")).is_empty());
}

#[test]
fn gaps_are_stored_as_gaps_and_a_plain_recording_says_that_it_has_none() {
    let mut model = Model::with(&[]);
    model.counters = Some(0);
    let Some(fs) = Mounted::new(model) else { return };
    stdout(&mut fs.ferf("record --resctrl -e cpu-clock true"));
    let file = File::open(fs.scratch.path().join("perf.data")).unwrap();
    let first = &intervals(fs.ferf("report --resctrl --json -i -").stdin(file))[0]["readings"];
    assert!(
        first["mbm_total_bytes"].is_null() && first["gaps"]["mbm_total_bytes"] == "Unassigned",
        "{first}"
    );
    assert!(stdout(&mut fs.ferf("report --resctrl")).contains("total <Unassigned>"));
    stdout(&mut fs.ferf("record -e cpu-clock true"));
    assert!(refusal(&mut fs.ferf("report --resctrl")).contains("record with --resctrl"));
}

#[test]
fn a_cache_whose_cpus_are_unknown_has_no_count_of_samples() {
    let Some(fs) = Mounted::new(Model::with(&[])) else { return };
    let cpus = fs.scratch.path().join("devices/system/cpu");
    fs::create_dir_all(&cpus).unwrap();
    fs::copy("/sys/devices/system/cpu/online", cpus.join("online")).unwrap();
    stdout(fs.ferf("record --resctrl -e cpu-clock true").env("SYSFS_PATH", fs.scratch.path()));
    assert!(intervals(&mut fs.ferf("report --resctrl --json"))[0]["samples"].is_null());
    assert!(!stdout(&mut fs.ferf("report --resctrl")).contains(" samples"));
}

/// The messages in a field of a protocol buffer; or, for a double, its bytes.
fn fields(mut message: &[u8], wanted: u64) -> Vec<&[u8]> {
    let varint = |bytes: &mut &[u8]| {
        let own = bytes.split_off(..=bytes.iter().position(|byte| byte & 0x80 == 0).unwrap()).unwrap();
        own.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f))
    };
    let mut found = Vec::new();
    while !message.is_empty() {
        let key = varint(&mut message);
        let number = if key & 7 == 1 { 8 } else { varint(&mut message) };
        let body = message.split_off(..if key & 7 == 0 { 0 } else { number as usize }).unwrap();
        found.extend((key >> 3 == wanted).then_some(body));
    }
    found
}

#[test]
fn a_timeline_has_counter_tracks_in_which_a_gap_is_no_number() {
    let mut model = Model::with(&[]);
    model.counters = Some(0);
    model.charge("", 0, [1, 1, 4096]);
    model.charge("", 1, [1, 1, 8192]);
    let Some(fs) = Mounted::new(model) else { return };
    stdout(&mut fs.ferf("record --resctrl=10000 --resctrl-group / -e cpu-clock true"));
    let trace = fs.ferf("export --format perfetto").output().unwrap().stdout;
    let within = |path: &[u64]| {
        path.iter()
            .fold(vec![&trace[..]], |outer, &tag| outer.iter().flat_map(|it| fields(it, tag)).collect())
    };
    let tracks = within(&[1, 60, 2]);
    for name in ["llc_occupancy L3_01 (group /)", "mbm_total_bytes L3_00 (group /): gaps"] {
        assert!(tracks.contains(&name.as_bytes()), "{name}");
    }
    let mut values = within(&[1, 11, 44]);
    values.dedup();
    assert_eq!(values, [4096.0, f64::NAN, 8192.0, f64::NAN].map(f64::to_le_bytes));
    assert!(within(&[1, 12, 2, 2]).contains(&&b"Unassigned"[..]));
}
