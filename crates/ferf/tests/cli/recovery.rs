//! Recordings that were never finished still open, with names, and what was lost is counted.

use ferf_testkit::{new_perf, old_perf};

use crate::site::{STACK, Site};

const FORMS: [&str; 5] = ["", "-g", "-z", "-g -z", "-g --threads"];
const FOLD: &str = "$FERF export -i perf.data --format folded -o -";
const FAULTS: u64 = 20_000;

/// Takes a known number of page faults while the recorder is stopped.
const FAULTER: &str = r#"
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>
int main(void) {
    long size = getpagesize();
    volatile char *page = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    kill(getppid(), SIGSTOP);
    for (int i = 0; i < FAULTS; i++) { *page = 1; madvise((void *)page, size, MADV_DONTNEED); }
    return kill(getppid(), SIGCONT);
}
"#;

/// Checks that `report` and `script` name the program's work, and its stack if one was recorded.
fn assert_named(site: &Site, flags: &str) {
    for command in ["report", "script"] {
        assert!(
            site.run(&format!("$FERF {command} -i perf.data")).contains("first_leaf"),
            "{command} {flags}"
        );
    }
    site.assert_folded(if flags.contains("-g") { STACK } else { "first_leaf" });
}

#[test]
fn the_last_samples_before_an_idle_are_readable_while_recording_and_after_a_kill() {
    for flags in FORMS {
        let Some(site) = Site::new() else { return };
        let (recorder, _) = site.start(&format!("exec $FERF record -q {flags} ./work idle"));
        site.wait_for(FOLD, "last_leaf");
        site.wait_for("$FERF buildid-cache -l", "/work");
        drop(recorder);
        site.run("rm work");
        assert_named(&site, flags);
        site.assert_folded("last_leaf");
    }
}

#[test]
fn a_full_disk_ends_the_recording_and_keeps_what_fitted() {
    for flags in FORMS {
        let Some(site) = Site::new().filter(Site::can_unshare) else { return };
        let record =
            format!("$FERF record {flags} -F 10000 -o disk/perf.data sh -c \"while :; do ./work; done\"");
        let pages = if flags.contains("-z") { 6 } else { 24 };
        let mount = format!("mount -t tmpfs -o nr_blocks={pages} none disk");
        let errors = site.run(&format!(
            "mkdir disk; unshare -mpf sh -c '{mount}; ! {record} && cp -r disk/perf.data .' 2>&1"
        ));
        assert!(errors.contains("No space left"), "{flags}: {errors}");
        assert_named(&site, flags);
    }
}

#[test]
fn what_a_killed_perf_left_is_recovered() {
    let Some(perfs) = old_perf().zip(new_perf()) else { return };
    for perf in [perfs.0, perfs.1] {
        for flags in ["", "-z", "--call-graph dwarf -g"] {
            let Some(site) = Site::new() else { return };
            // perf writes only when a ring is half full.
            let pages = if flags.contains("dwarf") { 256 } else { 4 };
            let line = format!(
                "exec {} record -q -o perf.data -m {pages} -e cpu-clock {flags} ./work idle",
                perf.display()
            );
            let (recorder, _) = site.start(&line);
            site.wait_for(FOLD, "first_leaf");
            drop(recorder);
            assert_named(&site, flags);
            assert!(site.run("$FERF report -i perf.data 2>&1").contains("finish"));
        }
    }
}

#[test]
fn a_recording_that_names_no_machine_is_named_only_on_evidence() {
    const CLOCK: &str = "#include <time.h>
        int main(void) { for (int i = 0; i < 30000000; i++) time(0); while (clock() < 400000); }";
    let Some((site, perf)) = Site::new().zip(old_perf()) else { return };
    site.build("clock.c", CLOCK, "");
    site.run(&format!("{} record -q -B -N -o whole -e cpu-clock ./clock", perf.display()));
    // Without its table of features, the file has no host name and no release.
    let mut bytes = std::fs::read(site.path("whole")).unwrap();
    bytes[72..104].fill(0);
    let named_binaries = |bytes: &[u8]| {
        std::fs::write(site.path("perf.data"), bytes).unwrap();
        let script = site.run("$FERF script -i perf.data -F ip,sym,dso");
        let named: String = script.lines().filter(|line| !line.contains("[unknown]")).collect();
        ["/clock)", "[vdso]", "[kernel.kallsyms]"].map(|binary| named.contains(binary))
    };
    assert_eq!(named_binaries(&bytes), [true; 3]);

    // Another machine has a kernel of another size, and other devices and inodes.
    let places = |bytes: &[u8], name: &[u8]| -> Vec<usize> {
        (0..bytes.len()).filter(|&at| bytes[at..].starts_with(name)).collect()
    };
    for at in places(&bytes, b"[kernel.kallsyms]_") {
        bytes[at - 12] ^= 1;
    }
    for at in places(&bytes, site.path("clock").as_os_str().as_encoded_bytes()) {
        bytes[at - 32..at - 16].fill(0x55);
    }
    assert_eq!(named_binaries(&bytes), [false; 3]);
    assert!(site.run("$FERF report -i perf.data --symfs /").contains("[.] main"));
}

#[test]
fn every_view_shows_the_true_number_of_lost_samples() {
    let Some((site, perf)) = Site::new().zip(new_perf()) else { return };
    site.build("faulter.c", FAULTER, &format!("-DFAULTS={FAULTS}"));
    let number_before = |text: &str, words: &str| -> u64 {
        let before = text.split_once(words).unwrap_or_else(|| panic!("no {words} in {text}")).0;
        before.rsplit(' ').next().unwrap().parse().unwrap()
    };
    for recorder in ["$FERF record -m 4", "$FERF profile -m 64", &format!("{} record -m 4", perf.display())] {
        let said = site.run(&format!("{recorder} -e page-faults -c 1 ./faulter 2>&1"));
        let samples = site.run("$FERF script -i perf.data -G -F tid").lines().count() as u64;
        let told = |command: &str| site.run(&format!("$FERF {command} -i perf.data 2>&1 >/dev/null"));
        let lost = number_before(&told("report"), " samples (");
        // Starting the program takes a few faults more.
        assert!(
            lost > FAULTS / 2 && (FAULTS..FAULTS + 500).contains(&(samples + lost)),
            "{samples} + {lost}"
        );
        assert!(told("report").contains("a larger -m"));
        for command in ["script", "export --format folded -o -"] {
            assert_eq!(number_before(&told(command), " samples ("), lost, "{command}");
        }
        assert!(site.run("$FERF report -i perf.data").contains(&format!("# Total Lost Samples: {lost}\n")));
        let json = site.run("$FERF report -i perf.data --json").replace(' ', "");
        assert!(json.contains(&format!("\"lost_samples\":{lost}")), "{json}");
        assert!(!recorder.contains("FERF") || said.contains(&format!("lost {lost} samples")), "{said}");
    }
}
