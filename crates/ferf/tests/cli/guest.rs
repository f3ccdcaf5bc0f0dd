//! ferf, built for arm64, on an emulated kernel with two kinds of core. One boot serves every test.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::Path;
use std::sync::LazyLock;

use ferf_testkit::{cache, compile, cross_compiler, program, scratch, skip, stdout, tool};
use serde_json::Value;

const SPIN: &str = include_str!("../../../testkit/programs/spin.c");
const LITTLE: &str = "armv8_cortex_a53";
const BIG: &str = "armv8_cortex_a72";

/// QEMU adds what its other CPUs execute meanwhile to a count. So the least of three counts is used, a recorder
/// shares its task's CPU, and a counter is verified with the other CPUs offline.
const SCRIPT: &str = r#"
step() { name=$1; shift; "$@" >$name.out 2>$name.err; echo $? >$name.status; }
thrice() { "$@" && "$@" && "$@"; }
cp ferf spin /tmp
PATH=/tmp:$PATH
stat="stat -x, --log-fd 1" migrate="spin 1000000 0 2 2 2"
step perf thrice taskset -c 0 perf $stat --no-scale -e instructions:u $migrate
step apart thrice taskset -c 0 ferf $stat -e instructions:u $migrate
step merged thrice taskset -c 0 ferf $stat --hybrid-merge -e instructions:u $migrate
for cpu in 0 2; do
    step stat$cpu thrice taskset -c $cpu ferf $stat -e instructions:u spin 1000000
    # The ring holds the whole profile, since an unoptimised recorder cannot keep up.
    step profile$cpu taskset -c $cpu ferf profile --all-user -c 1000000 -m 8M -o /tmp/$cpu.data spin 2000000
    step samples$cpu perf script -i /tmp/$cpu.data -G -F comm,event
    step stacks$cpu ferf export -i /tmp/$cpu.data --format folded
done
step names ferf record -e instructions:u '-I?'
step registers taskset -c 0 ferf record -e instructions:u -c 1000000 -I --user-regs=x0,x19 -o /tmp/r.data ./hold 4
for tool in ferf perf; do step registers-$tool $tool script -i /tmp/r.data -F sym,ip,iregs,uregs; done
step discover ferf pmu discover -o /tmp/found
step table cat /tmp/found/discovered/events.json
step import ferf events import /tmp/found
step imported thrice taskset -c 0 ferf $stat -e discovered.instructions:u $migrate
step compare taskset -c 0 ferf compare --json -r 2 -e instructions:u 'spin 500000 0 2' 'spin 1000000 0 2'
for cpu in 1 2 3; do echo 0 >/sys/devices/system/cpu/cpu$cpu/online; done
step verify ferf pmu verify --json instructions,cycles
"#;

/// The files that the script left.
static RESULTS: LazyLock<Option<HashMap<String, String>>> = LazyLock::new(|| {
    let (folder, compiler) = (scratch(), program("micromamba").and(cross_compiler("aarch64"))?);
    compile(&compiler, folder.path(), "spin.c", SPIN, &["-O2", "-fomit-frame-pointer"])?;
    compile(&compiler, folder.path(), "hold.c", crate::registers::PROGRAM, &["-O2"])?;
    build_ferf(&folder.path().join("ferf"));
    stdout(tool("guest").arg("arm64-hybrid").arg(folder.path()).args(["--", "sh", "-c", SCRIPT]));
    let files = fs::read_dir(&folder).unwrap().map(|file| file.unwrap());
    let text = |file: fs::DirEntry| {
        Some((file.file_name().into_string().ok()?, fs::read_to_string(file.path()).ok()?))
    };
    Some(files.filter_map(text).collect())
});

/// Checkouts share the build of the libraries, and take turns.
fn build_ferf(destination: &Path) {
    let (checkout, target) = (env!("CARGO_MANIFEST_DIR"), cache().unwrap().join("guest-target"));
    let (built, owner) = (target.join("aarch64-unknown-linux-gnu/guest"), target.join("checkout"));
    fs::create_dir_all(&target).unwrap();
    let turn = File::create(target.join("turn")).unwrap();
    turn.lock().unwrap();
    // Cargo goes by the files' times, so it would take another checkout's crates for those of this one.
    if fs::read_to_string(&owner).ok().as_deref() != Some(checkout) {
        let prints = fs::read_dir(built.join(".fingerprint")).into_iter().flatten().flatten();
        let ours = prints.filter(|print| print.file_name().to_string_lossy().starts_with("ferf"));
        ours.for_each(|print| fs::remove_dir_all(print.path()).unwrap());
        fs::write(owner, checkout).unwrap();
    }
    stdout(tool("cross-build").args(["aarch64", "--locked", "--profile=guest", "--target-dir"]).arg(&target));
    fs::copy(built.join("ferf"), destination).unwrap();
}

/// What a step printed. It must have succeeded.
fn step(name: &str) -> Option<&'static str> {
    let Some(results) = &*RESULTS else {
        skip("the guest's tools are missing");
        return None;
    };
    let [status, out, err] = ["status", "out", "err"].map(|part| results[&format!("{name}.{part}")].as_str());
    println!("{name}:\n{out:.3000}{err}");
    assert_eq!(status.trim(), "0", "{name}");
    Some(out)
}

/// The least count of the event that starts so, in three runs of `stat -x,`.
fn count(table: &str, event: &str) -> Option<f64> {
    let rows = table.lines().map(|line| line.split(',').collect::<Vec<_>>());
    let rows: Vec<_> = rows.filter(|row| row.get(2).is_some_and(|name| name.starts_with(event))).collect();
    assert_eq!(rows.len(), 3, "{event} in {table}");
    rows.iter().filter_map(|row| row[0].parse().ok()).reduce(f64::min)
}

#[track_caller]
fn assert_near(ours: Option<f64>, truth: f64) {
    assert!(
        ours.is_some_and(|ours| (ours / truth - 1.0).abs() < 0.02),
        "{ours:?} is not within 2% of {truth}"
    );
}

/// perf's unscaled instructions on each kind of core.
fn truth() -> Option<[f64; 2]> {
    step("perf").map(|table| [LITTLE, BIG].map(|pmu| count(table, pmu).unwrap()))
}

#[test]
fn a_migrating_task_is_counted_as_it_ran() {
    let Some([little, big]) = truth() else { return };
    assert_near(Some(big), 3.0 * little);
    let apart = step("apart").unwrap();
    assert_near(count(apart, LITTLE), little);
    assert_near(count(apart, BIG), big);
    assert_near(count(apart, "instructions"), little + big);
    assert_near(count(step("merged").unwrap(), "instructions"), little + big);
}

#[test]
fn a_pinned_task_is_counted_on_either_kind_of_core() {
    let Some([one_round, _]) = truth() else { return };
    for (name, own, other) in [("stat0", LITTLE, BIG), ("stat2", BIG, LITTLE)] {
        let table = step(name).unwrap();
        assert_near(count(table, own), one_round);
        assert_eq!(count(table, other), None);
    }
}

#[test]
fn a_pinned_task_is_profiled_on_either_kind_of_core() {
    for (cpu, pmu) in [(0, LITTLE), (2, BIG)] {
        let Some(profile) = step(&format!("profile{cpu}")) else { return };
        let hottest = profile.lines().find(|line| line.contains('%') && !line.contains("Self")).unwrap();
        assert!(hottest.split_whitespace().any(|word| word == "work"), "{hottest}");

        let samples = step(&format!("samples{cpu}")).unwrap().lines();
        let samples: Vec<_> = samples.filter(|line| line.trim().starts_with("spin")).collect();
        assert!(samples.len() > 50 && samples.iter().all(|line| line.contains(pmu)));

        let mut weights = [0.0; 2];
        for line in step(&format!("stacks{cpu}")).unwrap().lines().filter(|line| line.contains(";work")) {
            let is_long = line.contains(";main;visit;long_way;work");
            assert!(
                line.contains("spin;_start;") && (is_long || line.contains(";main;visit;work")),
                "{line}"
            );
            weights[usize::from(is_long)] += line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
        }
        assert!((0.65..0.85).contains(&(weights[1] / (weights[0] + weights[1]))), "{weights:?}");
    }
}

#[test]
fn discover_finds_instructions_and_cycles_and_nothing_else() {
    let Some(_) = step("discover") else { return };
    let table: Vec<Value> = serde_json::from_str(step("table").unwrap()).unwrap();
    let found: Vec<_> = table
        .iter()
        .map(|event| ["Unit", "EventCode", "EventName"].map(|key| event[key].as_str().unwrap()))
        .collect();
    let expected = |pmu| [[pmu, "0x08", "discovered.instructions"], [pmu, "0x11", "discovered.cycles"]];
    assert_eq!(found, [LITTLE, BIG].map(expected).concat());
}

#[test]
fn discovered_events_can_be_imported_and_counted() {
    let Some([little, big]) = truth() else { return };
    step("import");
    let table = step("imported").unwrap();
    assert_near(count(table, LITTLE), little);
    assert_near(count(table, BIG), big);
}

#[test]
fn verify_finds_that_a_lone_cpu_repeats_its_counts() {
    let Some(text) = step("verify") else { return };
    let [instructions, cycles]: [Value; 2] = serde_json::from_str(text).unwrap();
    assert!(instructions["guess"]["quantity"]["name"] == "instructions" && instructions["exact"] == true);
    assert!(instructions["repeatable"] == true, "{}", instructions["trials"]);
    assert!(cycles["guess"]["quantity"]["name"] == "cycles" && cycles["exact"].is_null());
    assert!(cycles["skid"]["median"].as_u64().unwrap() < 100, "{}", cycles["skid"]);
}

#[test]
fn compare_sums_instructions_over_both_kinds_of_core() {
    let Some([million_steps, _]) = truth() else { return };
    let result: Value = serde_json::from_str(step("compare").unwrap()).unwrap();
    let total =
        result["measures"].as_array().unwrap().iter().find(|it| it["name"] == "instructions:u").unwrap();
    let share = total["difference"].as_f64().unwrap() / million_steps;
    assert!((0.9..1.1).contains(&share), "{total}");
}

#[test]
fn registers_hold_their_known_values() {
    let (Some(ours), Some(perfs)) = (step("registers-ferf"), step("registers-perf")) else { return };
    assert_eq!(ours, perfs);
    let known = ours.lines().filter(|line| line.ends_with("x0:0x1000   x19:0x1122334455667788 "));
    assert!(known.filter(|line| line.matches("x19:0x1122334455667788").count() == 2).count() > 20);
    assert!(step("names").unwrap().contains("x28 x29 lr sp pc"));
}
