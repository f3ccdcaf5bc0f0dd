//! Generated code is named by time and unwound, from dumps and perf maps, with no step between record and report.

use std::collections::BTreeMap;
use std::fs;

use ferf_binaries::JitDump;
use ferf_testkit::{corpus, new_perf, old_perf, program, skip};

use crate::site::Site;

const PHASES: [&str; 5] = ["alone", "first", "second", "second-child", "third"];
const UNKNOWN: &str = "[unknown]";

const JAVASCRIPT: &str = "
function fib(n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }
function outer() { let sum = 0; for (let i = 0; i < 50; i++) sum += fib(18); return sum; }
while (process.cpuUsage().user < 500000) outer();";

const JAVA: &str = "public class Fib {
    static long sink;
    static long fib(int n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }
    static long outer() { return fib(25) + 1; }
    public static void main(String[] words) { for (int i = 0; i < 1500; i++) sink += outer(); }
}";

fn site() -> Option<Site> {
    if cfg!(not(target_arch = "x86_64")) {
        skip("its runtime generates x86-64 code");
        return None;
    }
    Site::new().inspect(|site| _ = site.build("runtime.c", include_str!("runtime.c"), ""))
}

/// The samples in generated code, counted by thread name and function.
fn generated(site: &Site, script: &str) -> BTreeMap<(String, String), usize> {
    let mut counts = BTreeMap::new();
    let text = site.run(&format!("{script} -G -F comm,ip,sym,dso"));
    for line in text.lines().filter(|line| line.ends_with(".map)") || line.contains("/jitted-")) {
        let words: Vec<_> = line.split_whitespace().collect();
        *counts.entry((words[0].into(), words[2..words.len() - 1].join(" "))).or_default() += 1;
    }
    counts
}

/// Checks that no sample has another phase's function, and returns the phases with names and those without.
#[track_caller]
fn phases(site: &Site, file: &str) -> [Vec<String>; 2] {
    let counts = generated(site, &format!("$FERF script -i {file}"));
    assert!(counts.keys().all(|(phase, name)| name == UNKNOWN || phase.starts_with(name)), "{counts:?}");
    [false, true].map(|unknown| {
        counts
            .keys()
            .filter(|(_, name)| (name == UNKNOWN) == unknown)
            .map(|(phase, _)| phase.clone())
            .collect()
    })
}

#[track_caller]
fn assert_all_named(site: &Site, file: &str) {
    assert_eq!(phases(site, file), [&PHASES[..], &[]]);
}

fn reasons(site: &Site) -> String {
    site.run("$FERF report -i perf.data --stdio 2>&1")
}

/// The stacks that have a frame with `name`, each with its weight.
fn stacks_with(site: &Site, name: &str) -> Vec<(String, f64)> {
    let folded = site.folded();
    let stacks =
        folded.lines().filter_map(|line| line.rsplit_once(' ')).filter(|(stack, _)| stack.contains(name));
    stacks.map(|(stack, weight)| (stack.into(), weight.parse().unwrap())).collect()
}

/// In what the script `record` makes, most stacks in `leaf` are whole, and all that are have `caller`.
///
/// A recorder that is kept waiting marks more gaps, so it gets several tries. A wrong frame fails at once.
#[track_caller]
fn assert_whole(site: &Site, record: &str, leaf: &str, caller: &str) {
    let mut stacks = Vec::new();
    for _ in 0..5 {
        site.run(&format!("rm -rf perf.data* jit-*; {record}"));
        stacks = stacks_with(site, leaf);
        let whole = || stacks.iter().filter(|(stack, _)| !stack.contains("[missing frames]"));
        assert_eq!(whole().find(|(stack, _)| !stack.contains(caller)), None);
        if whole().map(|it| it.1).sum::<f64>() > 0.8 * stacks.iter().map(|it| it.1).sum::<f64>() {
            return;
        }
    }
    panic!("{stacks:#?}");
}

#[test]
fn a_dump_is_kept_and_resolved_by_time_on_any_clock() {
    let Some((site, perfs)) = site().zip(old_perf().zip(new_perf())) else { return };
    for (flags, mode) in [("", "d"), ("-z", "dt"), ("-k realtime --threads", "d")] {
        site.run(&format!("rm -rf perf.data*; $FERF record {flags} ./runtime {mode}; rm -rf jit-* .debug"));
        assert_all_named(&site, "perf.data");
    }
    let record = "$FERF record -g -F 1000 ./runtime dt; rm -rf jit-* .debug";
    assert_whole(&site, record, ";second", "main;run;second");
    assert_all_named(&site, "perf.data");
    let lines = site.run("$FERF report -i perf.data --stdio -g none --no-children --sort comm,srcline");
    let has =
        |phase: &str, place: &str| lines.lines().any(|line| line.contains(phase) && line.contains(place));
    assert!(has("first", "game.src:20") && has("second-child", "game.src:30"), "{lines}");
    assert!(site.run("$FERF annotate -i perf.data --stdio first").contains("dec"));
    for perf in [perfs.0, perfs.1] {
        let said = site.run(&format!("{} script -i perf.data -F comm 2>&1 >samples", perf.display()));
        assert_eq!(
            (site.run("wc -l <samples"), &*said),
            (site.run("$FERF script -i perf.data -F comm | wc -l"), "")
        );
    }
}

#[test]
fn a_containers_dump_outlives_it() {
    let Some(site) = site().filter(Site::can_unshare) else { return };
    site.run(
        "mkdir box; $FERF record unshare -mpf sh -c 'mount -t tmpfs none box; cd box; exec ../runtime d'",
    );
    assert_all_named(&site, "perf.data");
}

#[test]
fn a_dump_survives_a_killed_recorder_and_reaches_each_file_of_a_series() {
    let Some(site) = site() else { return };
    let (recorder, _) = site.start("exec $FERF record ./runtime dw");
    site.wait_for("$FERF script -i perf.data --symfs . -F ip,sym", "third");
    drop(recorder);
    site.run("rm jit-*");
    assert_all_named(&site, "perf.data");

    let (_running, pid) = site.start("exec ./runtime dw");
    site.run(&format!("rm perf.data; $FERF record --switch-output=8K -p {pid} sleep 0.8; rm jit-*"));
    let counts = generated(&site, "$FERF script -i $(ls -S perf.data.2* | head -3 | sort | tail -1)");
    assert_eq!(counts.keys().map(|(_, name)| name).collect::<Vec<_>>(), ["alone"]);
}

#[test]
fn perfs_recordings_need_no_injection_and_may_have_had_one() {
    // The newer perf crashes when it injects a move.
    let Some((site, perf)) = site().zip(old_perf()) else { return };
    let perf = perf.display();
    let record =
        format!("{perf} record -o perf.data -N -k monotonic -F 1000 --call-graph dwarf,4096 ./runtime d");
    assert_whole(&site, &record, ";second", "main;run;second");
    assert_all_named(&site, "perf.data");
    site.run(&format!("{perf} inject --jit -i perf.data -o injected.data"));
    let ours = generated(&site, "$FERF script -i perf.data");
    assert_eq!(generated(&site, "$FERF script -i injected.data"), ours);
    assert_eq!(generated(&site, &format!("{perf} script -i injected.data")), ours);

    site.run(&format!("rm jit*; {perf} record -o perf.data -N ./runtime d"));
    assert_eq!(phases(&site, "perf.data"), [&PHASES[..1], &PHASES[1..]]);
    assert!(reasons(&site).contains("-k monotonic"));
    for (change, reason) in [
        ("chown 54321 jit-*", "another user"),
        ("chown 0 jit-*; name=$(ls jit-*); mv $name real; ln -s real $name", "no regular file"),
        ("name=$(ls jit-*); rm $name; mkfifo $name", "no regular file"),
        ("name=$(ls jit-*); rm $name; cp real $name", "dump was not found"),
    ] {
        site.run(change);
        assert_eq!(phases(&site, "perf.data"), [&[], &PHASES[..]], "{change}");
        assert!(reasons(&site).contains(reason), "{change}: {}", reasons(&site));
    }
}

#[test]
fn a_perf_maps_lines_are_ordered_by_when_the_recorder_saw_them() {
    let Some(site) = site().filter(Site::can_unshare) else { return };
    site.run("$FERF record -F 1000 unshare -mpf sh -c 'mount -t tmpfs none /tmp; exec ./runtime m'");
    let [named, unnamed] = phases(&site, "perf.data");
    assert_eq!(named, PHASES[..3]);
    assert!(!unnamed.contains(&"alone".into()));
}

#[test]
fn a_map_that_another_process_or_user_left_is_not_believed() {
    let Some(site) = site().filter(Site::can_unshare) else { return };
    let everything = "echo 0 7fffffffffff false_name >/tmp/perf-1.map";
    for spoil in [
        "touch -d yesterday /tmp/perf-1.map",
        "chown 54321 /tmp/perf-1.map",
        "cd /tmp; mv perf-1.map real; ln -s real perf-1.map",
    ] {
        site.run(&format!(
            "$FERF record unshare -mpf sh -c 'mount -t tmpfs none /tmp; {everything}; ({spoil}); exec ./runtime -'"
        ));
        assert_eq!(phases(&site, "perf.data"), [&[], &PHASES[..3]], "{spoil}");
    }
}

#[test]
fn a_recording_has_only_the_map_lines_of_processes_that_ran() {
    let Some(site) = site().filter(Site::can_unshare) else { return };
    let source = "#include <stdio.h>
        #include <sys/mman.h>
        #include <unistd.h>
        int main(int count, char **words) {
            mmap(0, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            FILE *map = fopen(\"/tmp/perf-1.map\", \"w\");
            fprintf(map, \"root:%s_secret\\n1000 10 %s_name\\n\", words[1], words[1]), fclose(map);
            puts(\"\"), fflush(stdout);
            for (;;) if (words[1][0] == 'i') pause();
        }";
    site.build("bystander.c", source, "");
    let _running = ["idle", "busy"].map(|mode| {
        site.start(&format!("exec unshare -mpf sh -c 'mount -t tmpfs none /tmp; exec ./bystander {mode}'"))
    });
    site.run("sleep 0.2; $FERF record -a -F 1000 sleep 0.4");
    assert_eq!(site.run("grep -aoE '(idle|busy)_(name|secret)' perf.data"), "busy_name\n");
}

#[test]
fn node_has_whole_stacks_and_the_names_that_perf_injects() {
    let Some(((site, _), perf)) = site().zip(program("node")).zip(new_perf()) else { return };
    fs::write(site.path("fib.js"), JAVASCRIPT).unwrap();
    assert_whole(&site, "$FERF record -g -F 500 node --perf-prof fib.js", "*fib", "node::Start");
    let perf = perf.display();
    site.run(&format!("{perf} inject --jit -i perf.data -o injected.data"));
    let [mut ours, mut perfs] =
        ["$FERF script -i perf.data".into(), format!("{perf} script -i injected.data")]
            .map(|line| generated(&site, &line));
    [&mut ours, &mut perfs]
        .into_iter()
        .for_each(|counts| counts.retain(|(_, name), _| name.contains("fib.js")));
    assert!(!ours.is_empty() && ours == perfs, "{ours:?}\n{perfs:?}");
    assert!(site.run("$FERF script -i perf.data -G -F ip,srcline").contains("fib.js:2"));
}

#[test]
fn java_is_unwound_without_frame_pointers_and_named_from_the_map_of_its_exit() {
    let Some((site, _)) = site().zip(program("javac")) else { return };
    fs::write(site.path("Fib.java"), JAVA).unwrap();
    let java = "java -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit Fib";
    site.run("javac Fib.java");
    let record =
        format!("$FERF record -g -F 500 sh -c 'echo $$ >pid; exec {java}'; rm /tmp/perf-$(cat pid).map");
    assert_whole(&site, &record, "Fib.fib", "JavaMain");
}

/// What a dump's loads say: time, index, address, name, code, and the numbers of the lines.
type Load = (u64, u64, u64, String, Vec<u8>, Vec<u32>);

fn loads(bytes: &[u8], piece: usize) -> (Vec<Load>, JitDump) {
    let mut dump = JitDump::new(false);
    let load = |event: ferf_binaries::JitEvent| {
        let (name, body) = (event.function.name.to_string(), event.function.body().unwrap());
        let lines = body.lines.iter().map(|line| line.line).collect();
        (event.time, event.index, event.address, name, body.code.clone(), lines)
    };
    let events: Vec<_> = bytes.chunks(piece).flat_map(|piece| dump.read(piece.into())).collect();
    (events.into_iter().map(load).collect(), dump)
}

#[test]
fn a_dump_reads_in_either_byte_order_in_pieces_and_cut_anywhere() {
    let dump = |is_big: bool| {
        let numbers = |size: usize, numbers: &[u64]| -> Vec<u8> {
            let bytes = |n: &u64| {
                if is_big { n.to_be_bytes()[8 - size..].to_vec() } else { n.to_le_bytes()[..size].to_vec() }
            };
            numbers.iter().flat_map(bytes).collect()
        };
        let record = |kind, time, body: &[Vec<u8>]| {
            [numbers(4, &[kind, body.concat().len() as u64 + 16]), numbers(8, &[time]), body.concat()]
                .concat()
        };
        [
            numbers(4, &[0x4a69_5444, 1, 40, 22, 0, 7]),
            numbers(8, &[0, 0]),
            record(2, 5, &[numbers(8, &[0x1000, 1, 0x1001]), numbers(4, &[12, 0]), b"a.js\0".into()]),
            record(0, 6, &[numbers(4, &[7, 7]), numbers(8, &[0x1000, 0x1000, 3, 9]), b"f\0xyz\0\0".into()]),
            record(1, 8, &[numbers(4, &[7, 7]), numbers(8, &[0, 0x1000, 0x2000, 3, 9])]),
        ]
        .concat()
    };
    let expected =
        [(6, 0x1000), (8, 0x2000)].map(|(time, at)| (time, 9, at, "f".into(), b"xyz".into(), vec![12]));
    for (is_big, piece) in [(false, 1), (true, 7), (true, 999)] {
        let bytes = dump(is_big);
        let (found, reader) = loads(&bytes, piece);
        assert_eq!((&found[..], reader.header().unwrap().machine.is_big_endian), (&expected[..], is_big));
        for end in 0..bytes.len() {
            let (found, reader) = loads(&bytes[..end], piece);
            assert!(found.len() < 2 && expected.starts_with(&found) && !reader.is_damaged());
        }
        // A forked child flushes its copy of the buffer, which starts within a record. So does its parent.
        let (found, reader) = loads(&[&bytes[..], &bytes[88..]].concat(), piece);
        let addresses: Vec<_> = found.iter().map(|load| load.2).collect();
        assert_eq!((&addresses[..], reader.is_damaged()), (&[0x1000, 0x2000, 0x1000, 0x2000][..], true));
    }
    assert!(loads(&[1; 64], 64).1.is_damaged());
}

#[test]
fn the_dumps_of_real_runtimes_agree_with_another_reader() {
    let Some(folder) = corpus().map(|corpus| corpus.join("jit")) else { return };
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let bytes = fs::read(&path).unwrap();
        if path.to_string_lossy().contains("map") {
            let machine = ferf_binaries::Machine { elf_machine: 62, is_64: true, is_big_endian: false };
            let has_numbers = |line: &&str| line.starts_with(|first: char| first.is_ascii_hexdigit());
            let lines = String::from_utf8_lossy(&bytes).lines().filter(has_numbers).count();
            assert_eq!(ferf_binaries::perf_map_functions(&bytes, machine).count(), lines, "{path:?}");
        } else if path.extension().is_some_and(|extension| extension == "dump") {
            let (found, dump) = loads(&bytes, 4096);
            assert!(!found.is_empty() && !dump.is_damaged(), "{path:?}");
            if let Ok(json) = fs::read(path.with_extension("json")) {
                assert_agree(&found, &serde_json::from_slice(&json).unwrap());
            }
        }
    }
}

fn assert_agree(found: &[Load], json: &serde_json::Value) {
    const BASE64: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let list = |value: &serde_json::Value| value.as_array().unwrap().clone();
    assert_eq!(found.len(), list(&json["CodeLoads"]).len());
    for (found, load) in found.iter().zip(list(&json["CodeLoads"])) {
        let number = |value: &serde_json::Value| value.as_u64().unwrap();
        let digits =
            load["Code"].as_str().unwrap().bytes().filter_map(|it| BASE64.iter().position(|&d| d == it));
        let bits: Vec<_> =
            digits.flat_map(|digit| (0..6).rev().map(move |bit| (digit >> bit) as u8 & 1)).collect();
        let code =
            bits.chunks_exact(8).map(|bits| bits.iter().fold(0, |byte, bit| byte << 1 | bit)).collect();
        let debug = list(&json["DebugInfo"]).into_iter().find(|debug| debug["CodeAddr"] == load["CodeAddr"]);
        let entries = debug.map_or(Vec::new(), |debug| list(&debug["Entries"]));
        let lines = entries.iter().map(|entry| number(&entry["Lineno"]) as u32).collect();
        let [time, index, address] =
            [&load["Prefix"]["Timestamp"], &load["CodeIndex"], &load["CodeAddr"]].map(number);
        assert_eq!(*found, (time, index, address, load["Name"].as_str().unwrap().into(), code, lines));
    }
}
