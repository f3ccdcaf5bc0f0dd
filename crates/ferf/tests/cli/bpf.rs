//! BPF programs are named and have their lines, from the recording alone.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use ferf_testkit::{corpus, new_perf, old_perf, skip};

use crate::site::Site;

const ROUNDS: &str = include_str!("../../../testkit/programs/bpf_rounds.c");
/// Makes the BTF too large for one record.
const LARGE: &str = "150000";
const TABLE: &str = "report --no-children -g none -t , -s comm,sym,srcline";

/// A site with the program `rounds`, if this kernel compiles BPF for root.
fn site() -> Option<Site> {
    let site = Site::new()?;
    site.build("rounds.c", ROUNDS, "")?;
    let is_compiled = std::fs::read("/proc/sys/net/core/bpf_jit_enable").map_or(true, |flag| flag != b"0\n");
    if !is_compiled || site.shell("./rounds 1 1").output().unwrap().status.code() == Some(77) {
        skip("it needs a kernel that allows and compiles BPF");
        return None;
    }
    Some(site)
}

fn perfs() -> Option<[PathBuf; 2]> {
    Some([old_perf()?, new_perf()?])
}

/// The rounds in which both functions were sampled and have lines. Each line must be that of its round.
fn rounds_with_lines(site: &Site, file: &str) -> BTreeSet<u32> {
    let table = site.run(&format!("$FERF {TABLE} -i {file}"));
    let mut seen = BTreeSet::new();
    for row in table.lines().filter(|row| row.contains("rounds.bpf.c:")) {
        let [_, comm, function, place] = row.split(',').map(str::trim).collect::<Vec<_>>()[..] else {
            panic!("{row}")
        };
        let Some(round) = comm.strip_prefix("round-") else { panic!("{row}") };
        let (round, line): (u32, u32) =
            (round.parse().unwrap(), place["rounds.bpf.c:".len()..].parse().unwrap());
        let is_inner = function.ends_with("_inner");
        assert!(is_inner || function.ends_with("_outer"), "{row}");
        assert!(if is_inner { 11..=13 } else { 1..=4 }.contains(&line.wrapping_sub(100 * round)), "{row}");
        seen.insert((round, is_inner));
    }
    seen.iter()
        .filter(|&&(round, is_inner)| is_inner && seen.contains(&(round, false)))
        .map(|it| it.0)
        .collect()
}

fn assert_perfs_name(site: &Site, file: &str) {
    for perf in perfs().into_iter().flatten() {
        let table = site.run(&format!("{} report --stdio -s sym -i {file} 2>&1", perf.display()));
        assert!(table.contains("_inner") && table.contains("_outer"), "{perf:?}: {table}");
        assert!(!table.contains("Warning") && !table.contains("failed"), "{perf:?}: {table}");
    }
}

#[test]
fn programs_that_reuse_names_and_addresses_keep_their_own_lines() {
    let Some(site) = site() else { return };
    site.run("$FERF record -q -N -F 10000 ./rounds 60 10");
    let rounds = rounds_with_lines(&site, "perf.data");
    // A recorder that is kept waiting may miss a program, but never gives it another's lines.
    assert!(rounds.len() > 40, "{rounds:?}");
    assert_perfs_name(&site, "perf.data");
}

#[test]
fn every_form_of_recording_holds_the_lines() {
    let Some(site) = site() else { return };
    for flags in ["-g -z", "--threads", "--overwrite", "--wall", "-o - >perf.data"] {
        site.run(&format!("rm -rf perf.data; $FERF record -q -N {flags} ./rounds 1 150 {LARGE}"));
        assert_eq!(rounds_with_lines(&site, "perf.data"), [1].into(), "{flags}");
        assert_perfs_name(&site, "perf.data");
    }
    site.run("$FERF inject -i perf.data -o file.data; $FERF inject -i file.data >pipe.data");
    for copy in ["file.data", "pipe.data"] {
        assert_eq!(rounds_with_lines(&site, copy), [1].into(), "{copy}");
    }
    for perf in perfs().into_iter().flatten() {
        let header = site.run(&format!("{} report --header-only -i file.data", perf.display()));
        assert!(header.contains("sub_prog 1: bpf_prog_") && header.contains("_inner addr"), "{header}");
    }
}

#[test]
fn a_program_that_was_loaded_before_is_in_every_file_and_survives_a_kill() {
    let Some(site) = site() else { return };
    let (_rounds, pid) = site.start(&format!(
        "sh -c 'exec ./rounds 1 0 {LARGE} 2>loaded' & until [ -s loaded ]; do sleep .01; done; echo $!; wait"
    ));
    let (recorder, _) =
        site.start(&format!("echo; exec $FERF record -q -N -p {pid} --switch-output=1s -o series"));
    site.wait_for("ls series.2*", "series");
    site.wait_for("$FERF script -i series", "_inner");
    drop(recorder);
    for file in site.run("ls series*").lines() {
        assert_eq!(rounds_with_lines(&site, file), [1].into(), "{file}");
    }
    assert_perfs_name(&site, "$(ls series.2* | head -1)");
}

#[test]
fn no_bpf_event_leaves_only_the_names() {
    let Some(site) = site() else { return };
    site.run("$FERF record -q -N --no-bpf-event ./rounds 1 100");
    let table = site.run(&format!("$FERF {TABLE}"));
    assert!(table.contains("_inner") && !table.contains("rounds.bpf.c"), "{table}");
    assert!(!site.run("$FERF report --stats").contains("BPF_EVENT"));
}

#[test]
fn what_perf_recorded_has_its_lines() {
    let Some((site, perfs)) = site().zip(perfs()) else { return };
    for perf in perfs {
        site.run(&format!("{} record -q -N -e cpu-clock -o perf.data ./rounds 3 150", perf.display()));
        assert!(!rounds_with_lines(&site, "perf.data").is_empty(), "{perf:?}");
    }
}

#[test]
fn other_machines_recordings_have_their_lines() {
    let Some(corpus) = corpus() else { return };
    for machine in ["s390x-jit", "arm64"] {
        let file = corpus.join("machines").join(machine).join("bpf.data");
        let table = ferf_testkit::stdout(crate::ferf().args(TABLE.split(' ')).arg("-fi").arg(file));
        for (function, line) in [("_mix", "hot.bpf.c:3"), ("_hot_filter", "hot.bpf.c:11")] {
            assert!(table.lines().any(|row| row.contains(function) && row.contains(line)), "{table}");
        }
    }
}

#[test]
fn annotate_shows_the_text_of_the_lines() {
    let Some(site) = site() else { return };
    site.run("$FERF record -q -N ./rounds 1 150");
    let listing = site.run("$FERF annotate --stdio");
    for text in ["do seed = inner(seed) / 3;", "while (++turn < 200);", "seed %= 2147483647;"] {
        assert!(listing.contains(text), "no {text} in:\n{listing}");
    }
}

/// Each instruction that objdump lists: its address, and its bytes with its mnemonic.
fn instructions(listing: &str) -> Vec<(u64, String)> {
    let instruction = |line: &str| {
        let (address, rest) = line.trim().split_once(":\t")?;
        let (bytes, text) = rest.split_once('\t')?;
        Some((
            u64::from_str_radix(address, 16).ok()?,
            format!("{} {}", bytes.trim(), text.split_whitespace().next()?),
        ))
    };
    listing.lines().filter_map(instruction).collect()
}

#[test]
fn other_machines_programs_become_their_own_elf_files() {
    let Some((corpus, objdump)) = corpus().zip(ferf_testkit::program("objdump")) else { return };
    // The lines of each function, in the order of its code. The 32-bit Arm kernel places none.
    let two: &[&[u32]] = &[&[9, 10, 11, 10, 12, 13], &[3, 4]];
    for (machine, format, lines) in [
        ("s390x-jit", "elf64-s390", two),
        ("arm64", "elf64-littleaarch64", two),
        ("armhf", "elf32-littlearm", &[&[]]),
    ] {
        let (folder, recorded) = (ferf_testkit::scratch(), corpus.join("machines").join(machine));
        let mut annotate = crate::ferf();
        annotate
            .args(["annotate", "--emit-elf"])
            .arg(folder.path())
            .arg("-fi")
            .arg(recorded.join("bpf.data"));
        let listed = ferf_testkit::stdout(&mut annotate);
        let mut files: Vec<_> = listed.lines().collect();
        files.sort_by_key(|file| file.contains("_mix"));
        assert_eq!(files.len(), lines.len(), "{listed}");
        let mut code = Vec::new();
        for (file, &lines) in files.into_iter().zip(lines) {
            let listing = ferf_testkit::stdout(Command::new(&objdump).args(["-dz", file]));
            assert!(listing.contains(format), "{listing}");
            let own = instructions(&listing);
            let addresses = own.iter().map(|(address, _)| format!("{address:#x}"));
            let places = ferf_testkit::stdout(Command::new("addr2line").args(["-e", file]).args(addresses));
            let mut found: Vec<_> =
                places.lines().filter_map(|place| place.strip_prefix("hot.bpf.c:")).collect();
            assert!(lines.is_empty() || found.len() == own.len(), "{places}");
            found.dedup();
            assert_eq!(found, lines.iter().map(u32::to_string).collect::<Vec<_>>(), "{file}");
            code.extend(own.into_iter().map(|(_, text)| text));
        }
        let expected = instructions(&std::fs::read_to_string(recorded.join("bpf.jit.txt")).unwrap());
        assert_eq!(code, expected.into_iter().map(|(_, text)| text).collect::<Vec<_>>(), "{machine}");
    }
}
