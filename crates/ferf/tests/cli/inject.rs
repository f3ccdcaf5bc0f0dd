//! `inject` copies what it is given, and what it adds is what both perfs need.

use ferf_testkit::{corpus, new_perf, old_perf, scratch, stdout};

use crate::site::Site;

fn perfs() -> Vec<String> {
    [old_perf(), new_perf()].iter().flatten().map(|perf| perf.display().to_string()).collect()
}

#[test]
fn a_copy_reads_as_the_original_in_either_form() {
    let Some(site) = Site::new() else { return };
    for perf in perfs() {
        site.run(&format!("{perf} record -q -N -z -g -e cpu-clock,page-faults -o perf.data ./work"));
        site.run("$FERF inject -i perf.data -o file.data; $FERF inject -i file.data | tee pipe.data | $FERF inject -o back.data");
        for reader in ["$FERF", &perf] {
            let original = site.run(&format!("{reader} script --show-mmap-events -i perf.data"));
            assert!(original.contains("first_leaf"));
            for copy in ["file.data", "pipe.data", "back.data"] {
                assert!(
                    site.run(&format!("{reader} script --show-mmap-events -i {copy}")) == original,
                    "{reader} {copy}"
                );
            }
        }
        assert_eq!(site.run("$FERF buildid-list -i back.data"), site.run("$FERF buildid-list -i perf.data"));
    }
}

#[test]
fn build_ids_are_added_for_the_hit_files_or_for_all() {
    let Some(site) = Site::new() else { return };
    site.build_work("first_leaf", "-Wl,--no-as-needed -lresolv");
    site.run("$FERF record -q -B --all-user -F 50 ./work");
    let id = site.run("readelf -n work | sed -n 's/.*Build ID: //p'");
    for (line, has_all) in [
        ("$FERF inject -b -i perf.data -o ids.data", false),
        ("$FERF inject --buildid-all -i perf.data -o ids.data", true),
        ("$FERF inject -i perf.data | $FERF inject -b -o ids.data", true),
    ] {
        site.run(line);
        for perf in perfs() {
            let list = site.run(&format!("{perf} buildid-list -i ids.data"));
            assert!(
                list.contains(&format!("{} {}", id.trim(), site.path("work").display())),
                "{line}: {list}"
            );
            assert_eq!(list.contains("libresolv"), has_all, "{line}: {list}");
        }
    }
    let warning = site.run("cp work other; mv other work; $FERF inject -b -i perf.data -o ids.data 2>&1");
    assert!(warning.contains("/work: the file has been replaced"), "{warning}");
    assert!(!site.run("$FERF buildid-list -i ids.data").contains(id.trim()));
}

#[test]
fn a_failed_write_leaves_the_earlier_file() {
    let Some(site) = Site::new().filter(Site::can_unshare) else { return };
    site.run("$FERF record -q -N -F 10000 ./work; mkdir disk");
    let steps = "mount -t tmpfs -o nr_blocks=4 none disk; echo earlier >disk/out; \
                 ! $FERF inject -i perf.data -o disk/out && ls -A disk && cat disk/out";
    let said = site.run(&format!("unshare -m sh -c '{steps}' 2>&1"));
    assert!(said.contains("No space left") && said.ends_with("\nout\nearlier\n"), "{said}");

    let original = site.run("$FERF script");
    site.run("$FERF inject -b -i perf.data -o perf.data; test -s perf.data.old");
    assert!(site.run("$FERF script") == original);
}

#[test]
fn other_machines_recordings_are_copied_in_their_byte_order() {
    let Some(corpus) = corpus() else { return };
    let folder = scratch();
    let copy = folder.path().join("copy.data");
    for name in ["s390x-jit/bpf", "s390x/pipe", "s390x/sched", "armhf/dwarf", "arm64/pipe"] {
        let original = corpus.join(format!("machines/{name}.data"));
        let script = |file| stdout(crate::ferf().args(["script", "-F", "+ip,+srcline", "-fi"]).arg(file));
        for output in [&copy, &"-".into()] {
            let injected =
                crate::ferf().args(["inject", "-fi"]).arg(&original).arg("-o").arg(output).output().unwrap();
            assert!(injected.status.success(), "{name}: {injected:?}");
            if output != &copy {
                std::fs::write(&copy, injected.stdout).unwrap();
            }
            assert!(script(&copy) == script(&original), "{name} to {output:?}");
        }
    }
}
