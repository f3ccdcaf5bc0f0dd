//! What it costs to read many resctrl groups, on plain files.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Context;
use rustix::fs::{Mode, OFlags};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::setup::Setup;

const NAME: &str = "resctrl: 100 groups on 8 domains at 10 Hz";
const GROUPS: usize = 100;
const DOMAINS: usize = 8;
const EVENTS: [&str; 3] = ["llc_occupancy", "mbm_total_bytes", "mbm_local_bytes"];
const INTERVAL: Duration = Duration::from_millis(100);
const INTERVALS: u32 = 100;

pub fn run(setup: &Setup, only: &str) -> anyhow::Result<()> {
    if !NAME.contains(only) {
        return Ok(());
    }
    let root = setup.fresh_folder("resctrl")?;
    let names: Vec<_> = (0..GROUPS).map(|group| format!("mon_groups/g{group}")).collect();
    let files = write_tree(&root, &names)?;
    let (events, groups) = (EVENTS.map(|event| format!("resctrl/{event}/")).join(","), names.join(","));
    let jobs = [
        ("resctrl --watch", format!("resctrl --watch -I {}", INTERVAL.as_millis()), GROUPS + 1),
        (
            "stat -x,",
            format!("stat -x, -I {} -e {events} --resctrl-group {groups}", INTERVAL.as_millis()),
            GROUPS,
        ),
    ];
    println!("\n| {NAME} | Share of a core | Reads of each file in an interval |\n| --- | --- | --- |");
    for (name, words, groups) in jobs {
        let mut command = setup.command(&setup.ferf)?;
        let [seconds, reads] = each_second(command.env("FERF_RESCTRL_ROOT", &root).args(words.split(' ')))?;
        let reads = reads * INTERVAL.as_secs_f64() / (groups * DOMAINS * EVENTS.len()) as f64;
        println!("| `{name}` | {:.2}% | {reads:.1} |", 100.0 * seconds);
    }
    println!("| The same reads, and nothing else | {:.2}% | 1.0 |", 100.0 * reads_alone(&files)?);
    Ok(())
}

/// The share of a core that the kernel takes for the reads, with its caches as cold as a sleep leaves them.
fn reads_alone(paths: &[PathBuf]) -> anyhow::Result<f64> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let open = |path| rustix::fs::open(path, OFlags::NOATIME, Mode::empty()).map(File::from);
    let files = paths.iter().map(open).collect::<Result<Vec<_>, _>>()?;
    let before = cpu_seconds("thread-self");
    for _ in 0..INTERVALS {
        sleep(INTERVAL);
        files.iter().try_for_each(|file| file.read_at(&mut [0; 64], 0).map(drop))?;
    }
    let (before, after) = before.zip(cpu_seconds("thread-self")).context("the kernel keeps no schedstat")?;
    Ok((after - before) / (INTERVAL * INTERVALS).as_secs_f64())
}

fn cpu_seconds(task: &str) -> Option<f64> {
    let accounts = fs::read_to_string(format!("/proc/{task}/schedstat")).ok()?;
    Some(accounts.split(' ').next()?.parse::<f64>().ok()? / 1e9)
}

/// Returns the counters' files.
fn write_tree(root: &Path, groups: &[String]) -> anyhow::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    fs::create_dir_all(root.join("info/L3_MON"))?;
    fs::write(root.join("info/L3_MON/mon_features"), EVENTS.join("\n"))?;
    for group in groups.iter().map(String::as_str).chain([""]) {
        for domain in 0..DOMAINS {
            let folder = root.join(group).join(format!("mon_data/mon_L3_{domain:02}"));
            fs::create_dir_all(&folder)?;
            let bytes = if group.is_empty() { "523456789000\n" } else { "1234567890\n" };
            EVENTS.iter().try_for_each(|event| fs::write(folder.join(event), bytes))?;
            files.extend(EVENTS.map(|event| folder.join(event)));
        }
    }
    Ok(files)
}

/// The CPU seconds and the read calls of each second, by the kernel's accounts, once the command has settled.
fn each_second(command: &mut Command) -> anyhow::Result<[f64; 2]> {
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let look = |wait| {
        sleep(wait);
        let io = fs::read_to_string(format!("/proc/{}/io", child.id())).ok()?;
        let reads: f64 = io.lines().find_map(|line| line.strip_prefix("syscr: "))?.parse().ok()?;
        Some((Instant::now(), [cpu_seconds(&child.id().to_string())?, reads]))
    };
    let looks = look(INTERVAL * 11 / 2).zip(look(INTERVAL * INTERVALS));
    anyhow::ensure!(child.try_wait()?.is_none(), "{command:?} failed");
    child.kill().and_then(|()| child.wait())?;
    let ((start, before), (end, after)) =
        looks.context("the kernel keeps no schedstat or io for a process")?;
    Ok([0, 1].map(|index| (after[index] - before[index]) / (end - start).as_secs_f64()))
}
