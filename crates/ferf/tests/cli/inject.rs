//! `inject` copies what it is given, and what it adds is what both perfs need.

use std::collections::BTreeSet;

use ferf_abi::{ByteOrder, Writer};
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

fn site_with_runtime() -> Option<Site> {
    if cfg!(not(target_arch = "x86_64")) {
        ferf_testkit::skip("its runtime generates x86-64 code");
        return None;
    }
    Site::new().inspect(|site| _ = site.build("runtime.c", include_str!("runtime.c"), ""))
}

/// Checks that every reader gives each phase of the runtime its own function, from a library.
fn assert_libraries_are_used(site: &Site, how: &str) {
    for reader in perfs().into_iter().chain(["$FERF".into()]) {
        let script = site.run(&format!("{reader} script -i jit.data -G -F comm,ip,sym,dso 2>&1"));
        assert!(!script.contains("out of order") && !script.contains(".map)"), "{how}, {reader}: {script}");
        let generated = script.lines().filter(|line| line.contains("/jitted-"));
        let pairs: BTreeSet<_> =
            generated.map(|line| line.split_whitespace().step_by(2).collect::<Vec<_>>()).collect();
        let expected = [["alone"; 2], ["first"; 2], ["second"; 2], ["second-child", "second"], ["third"; 2]];
        assert_eq!(Vec::from_iter(pairs), expected, "{how}, {reader}");
    }
}

#[test]
fn both_perfs_name_and_annotate_generated_code() {
    let Some((site, perf)) = site_with_runtime().zip(new_perf()) else { return };
    let by_perf = format!("{} record -q -N -k 1 -e cpu-clock", perf.display());
    for line in [
        "$FERF record -q -N ./runtime d; rm jit-*.dump; $FERF inject --jit -i perf.data -o jit.data".into(),
        "$FERF record -q -N -o - ./runtime dt | $FERF inject -j -o jit.data".into(),
        format!("{by_perf} -o perf.data ./runtime d; $FERF inject -jb -i perf.data -o jit.data"),
    ] {
        site.run(&format!("rm -f jit*; {line}"));
        assert_libraries_are_used(&site, &line);
    }
    for perf in perfs() {
        let listing = site.run(&format!("{perf} annotate --stdio -i jit.data third"));
        let hot = |line: &str| line.contains("jne") || line.contains("dec ");
        let share = |line: &str| line.split_whitespace().next().unwrap().parse::<f64>().unwrap();
        assert!(listing.lines().filter(|line| hot(line)).map(share).sum::<f64>() > 90.0, "{listing}");
    }
    // The newest perf finds no lines at the low addresses of any library.
    if let Some(old) = old_perf() {
        let table = site.run(&format!("{} report --stdio -i jit.data -s sym,srcline", old.display()));
        assert!(table.lines().any(|row| row.contains("third") && row.contains("game.src:40")), "{table}");
    }
    site.run(&format!("{} record -q -N -e cpu-clock -o perf.data ./runtime d", perf.display()));
    assert!(site.refusal("$FERF inject -j -i perf.data -o jit.data").contains("-k 1"));
}

#[test]
fn another_machines_dump_gives_that_machines_files() {
    let Some((site, perf)) = site_with_runtime().zip(new_perf()) else { return };
    site.run(&format!("{} record -q -N -k 1 -e cpu-clock -o perf.data ./runtime d", perf.display()));
    let path = site.path(site.run("ls jit-*.dump").trim());
    for (machine, order, code, format, mnemonic) in [
        (183, ByteOrder::Little, [0xc0, 0x03, 0x5f, 0xd6], "elf64-littleaarch64", "ret"),
        (22, ByteOrder::Big, [0xb9, 0x04, 0x00, 0x1f], "elf64-s390", "lgr"),
    ] {
        let mut dump = Vec::new();
        let w = &mut Writer::new(&mut dump, order);
        w.u32(0x4a69_5444).u32(1).u32(40).u32(machine).u32(0).u32(1).u64(0).u64(0);
        w.u32(0)
            .u32(64)
            .u64(1)
            .u32(1)
            .u32(1)
            .u64(0x1000)
            .u64(0x1000)
            .u64(4)
            .u64(9)
            .bytes(b"far\0")
            .bytes(&code);
        std::fs::write(&path, dump).unwrap();
        let listing = site.run("$FERF inject -j -i perf.data -o jit.data; objdump -d jitted-*-9.so");
        assert!([format, "<far>:", mnemonic].iter().all(|text| listing.contains(text)), "{listing}");
    }
}
