//! Flags do what they do in perf.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::process::Command;

use ferf_testkit::stdout;

use crate::ferf;
use crate::record::{Bench, Running};
use crate::recording::{Recording, assert_refused, assert_same_lines, errors};
use crate::report::body;

/// The settings and the bits of every attr.
fn settings(attrs: &str) -> BTreeSet<String> {
    let pairs = attrs.lines().flat_map(|line| line.split(", ")).filter_map(|pair| pair.rsplit_once(": "));
    pairs.flat_map(|(name, bits)| bits.split('|').map(move |bit| format!("{name}={bit}"))).collect()
}

#[test]
fn flags_of_record_change_the_attr_as_perfs_do() {
    let Some(bench) = Bench::as_root() else { return };
    let both = |flags: &str| {
        [ferf(), Command::new(&bench.perfs[1])].map(|tool| {
            stdout(
                &mut bench
                    .here(tool, &format!("record -q -N --no-bpf-event -e faults -o perf.data {flags} true")),
            );
            settings(&stdout(&mut bench.here(ferf(), "evlist -v")))
        })
    };
    let [our_base, perfs_base] = both("");
    for flags in [
        "-F 99",
        "-c 1000 -P",
        "-d",
        "-W",
        "-R",
        "-i",
        "-k raw",
        "-Iax",
        "--user-regs=sp",
        "--call-graph fp,5",
        "--all-user",
        "--all-kernel",
        "--sample-cpu",
        "--switch-events",
        "--data-mmap",
        "--sample-mem-info",
        "--phys-data",
        "--data-page-size",
        "--code-page-size",
        "--sample-identifier",
    ] {
        if flags == "-Iax" && !cfg!(target_arch = "x86_64") {
            continue;
        }
        let [ours, perfs] = both(flags);
        let gained: BTreeSet<_> = perfs.difference(&perfs_base).filter(|it| !ours.contains(*it)).collect();
        let lost: BTreeSet<_> = perfs_base.difference(&perfs).filter(|it| ours.contains(*it)).collect();
        assert!(ours != our_base && gained.is_empty() && lost.is_empty(), "{flags}: {gained:?} {lost:?}");
    }
}

#[test]
fn further_fields_survive_unwinding() {
    let Some(bench) = Bench::as_root() else { return };
    let flags =
        "-v -g --sample-identifier --code-page-size --phys-data --sample-mem-info --proc-map-timeout 900";
    let told = errors(&bench.command(&format!("{flags} --buildid-mmap ./spin 20")).output().unwrap());
    assert!(told.contains("sample_type: ") && told.contains("CODE_PAGE_SIZE"), "{told}");
    assert_eq!(bench.leaves(), [true; 2]);
    assert!(
        bench
            .scripts("-G -F code_page_size")
            .iter()
            .all(|sizes| sizes.contains("4K") || sizes.contains("16K"))
    );
    assert_refused(&mut bench.command("--strict-freq -F 10000000 true"), &["max_sample_rate", "lower -F"]);
    stdout(&mut bench.command("--strict-freq -F 10 true"));
}

#[test]
fn a_summary_is_labelled_even_without_intervals() {
    let Some(bench) = Bench::new() else { return };
    let stat = |flags: &str| bench.here(ferf(), &format!("stat -x, --log-fd 1 -e faults:u {flags} true"));
    assert!(stdout(&mut stat("--summary")).starts_with("summary,"));
    assert!(!stdout(&mut stat("--summary --no-csv-summary")).contains("summary"));
    assert_refused(&mut stat("--interval-clear"), &["add -I"]);
}

#[test]
fn buildid_all_caches_binaries_without_samples() {
    let Some(bench) = Bench::new() else { return };
    let caches = |flags: &str| {
        let run = |words: &str| stdout(bench.here(ferf(), words).env("PERF_BUILDID_DIR", bench.path("ids")));
        run(&format!("record -e faults:u -c 1000000 {flags} ./spin 0"));
        run("buildid-cache --list").contains("/spin")
    };
    assert_eq!([caches(""), caches("--buildid-all")], [false, true]);
}

#[test]
fn a_users_processes_are_recorded_and_no_others() {
    let Some(bench) = Bench::as_root() else { return };
    bench.ferf_for_all();
    let user = 2_000_000 + std::process::id();
    assert_refused(&mut bench.command(&format!("-u {user} true")), &["no running process"]);
    assert_refused(&mut bench.command("-u no-such-user true"), &["no such user"]);
    let (theirs, _) = Running::start(bench.here(Command::new(bench.path("spin")), "60000").uid(user));
    stdout(&mut bench.command(&format!("-u {user} ./spin 100")));
    let script = stdout(&mut bench.here(ferf(), "script -F pid"));
    assert_eq!(script.split_whitespace().collect::<BTreeSet<_>>(), [&*theirs.0.id().to_string()].into());
}

#[test]
fn columns_and_times_are_printed_as_perf_prints_them() {
    let Some(recording) = Recording::of_calls("-F 999 -e cpu-clock:u") else { return };
    for words in [
        "report --tui --stdio-color never -F overhead,sample,sym --percent-limit 5",
        "report -F period,overhead,dso -s sym --percent-limit 5",
        "report -F sample,comm",
        "report -F +period -s comm",
        "report -s time --time-quantum 1000s",
        "script -F time,ip --reltime",
        "script -F time,ip --deltatime --ns",
        "script -F time --reltime --show-task-events",
    ] {
        let [ours, perfs] = [recording.ferf(words), recording.perf(words)].map(|mut tool| stdout(&mut tool));
        assert_same_lines(words, body(&ours), body(&perfs));
    }
    let annotated = |words| stdout(&mut recording.ferf(words));
    assert_eq!(annotated("annotate --tui heavy"), annotated("annotate heavy"));
    let path = recording.dir.path().join("calls");
    assert!(stdout(&mut recording.ferf("report -v -s dso")).contains(path.to_str().unwrap()));
    assert_refused(&mut recording.ferf("report -F overhead,sym,sample"), &["put sample before sym"]);
    assert_refused(&mut recording.ferf("report -F overhead,overhead_sys"), &["'overhead_sys'"]);
    assert_refused(&mut recording.ferf("report -F overhead_children,sym"), &["needs stacks"]);
}
