//! Both perfs read what we write, and we read what they and others wrote.

use std::fs;
use std::path::Path;
use std::process::Command;

use ferf_abi::{ByteOrder, Source};
use ferf_perfdata::{Output, Warning};
use ferf_testkit::{corpus, new_perf, old_perf, scratch, skip, stdout};

use crate::fixture::*;

fn run(perf: &Path, arguments: &str, recording: &Path) -> String {
    stdout(Command::new(perf).args(arguments.split(' ')).arg("-i").arg(recording))
}

#[test]
fn both_perfs_read_every_form() {
    let dir = scratch();
    let (order, mut paths) = (ByteOrder::NATIVE, Vec::new());
    for level in [None, Some(3)] {
        let [file, pipe, directory] =
            ["file", "pipe", "directory"].map(|form| dir.path().join(format!("{form}-{level:?}")));
        let written = records(order, 1..20_001);
        write(&file, order, false, level, &written);
        write(&pipe, order, true, level, &written);
        let mut writer = start(Output::Directory(&directory), order, level);
        writer.add_file().unwrap().write(&written).unwrap();
        finish(writer, &records(order, 0..0));
        paths.extend([file, pipe, directory]);
    }
    for (perf, path) in
        [old_perf(), new_perf()].iter().flatten().flat_map(|perf| paths.iter().map(move |path| (perf, path)))
    {
        let script = run(perf, "script -F comm,event", path);
        let count = |event: &str| {
            script.lines().filter(|line| line.contains("worker") && line.contains(event)).count()
        };
        assert_eq!((count("ticks"), count("faults")), (10_000, 10_000), "{perf:?} {path:?}");
        let report = run(perf, "report --stdio --header -I -s comm", path);
        for line in [
            "# group: pair{ticks,faults}",
            "# CPU 1: Core ID 1, Die ID 0, Socket ID 0",
            "# cpu_atom pmu capabilities: max_precise=3",
            "100.00%",
        ] {
            assert!(report.contains(line), "{perf:?} {path:?} lacks {line}:\n{report}");
        }
    }
}

#[test]
fn both_perfs_read_a_file_in_the_other_byte_order() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    for order in ORDERS {
        write(&path, order, false, None, &records(order, 1..11));
        for perf in [old_perf(), new_perf()].iter().flatten() {
            assert_eq!(run(perf, "script -F event", &path).matches("faults").count(), 5);
            assert!(run(perf, "buildid-list", &path).contains(&format!("{} /made/up", "ab".repeat(20))));
        }
    }
}

#[test]
fn we_read_every_form_that_both_perfs_record() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    for perf in [old_perf(), new_perf()].iter().flatten() {
        for flags in ["-g", "-z --call-graph dwarf", "--threads", "--threads -z", "-o -", "-z -o -"] {
            let mut record = Command::new(perf);
            record
                .args(["record", "-N", "-operf.data", "--no-bpf-event", "-e", "page-faults:u", "-c", "3"])
                .args(flags.split(' '));
            let output = record.arg("true").current_dir(&dir).output().unwrap();
            if !output.status.success() {
                return skip(&format!("perf cannot record: {}", String::from_utf8_lossy(&output.stderr)));
            }
            if !output.stdout.is_empty() {
                fs::write(&path, output.stdout).unwrap();
            }
            let (reader, contents) = read(&path);
            assert_eq!((contents.damage, &reader.header().warnings[..]), (None, &[][..]), "{perf:?} {flags}");
            assert_eq!(reader.description().events[0].name, "page-faults:u");
            assert_eq!(contents.sample_times.len(), run(perf, "script -G -F tid", &path).lines().count());
            assert!(!contents.sample_times.is_empty());
            fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path)).unwrap();
        }
    }
}

#[test]
fn what_a_killed_perf_left_is_read_with_names_from_the_attrs() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    let order = ByteOrder::Little;
    start(Output::File(&path), order, None).write(&records(order, 1..9)).unwrap();
    // perf keeps no early features, and sets the bits of those that it means to write.
    let mut bytes = fs::read(&path).unwrap();
    let early = bytes.windows(8).position(|word| word == b"FERFINIT").unwrap();
    (bytes[early], bytes[72]) = (0, 0xfc);
    fs::write(&path, bytes).unwrap();
    let (reader, contents) = read(&path);
    assert_eq!((contents.sample_times.len(), &reader.header().warnings[..]), (8, &[Warning::Unfinished][..]));
    assert!(reader.description().events.iter().map(|event| &event.name).eq(["cpu-clock:u", "page-faults:u"]));
}

#[test]
fn the_corpus_has_the_samples_that_its_index_counts() {
    let Some(corpus) = corpus() else { return };
    // These two end in bytes that are not a record.
    let has_trailing_bytes =
        |name: &str| name.contains("extrabyte") || name.ends_with("sleep.compressed2.pipe.data");
    let index = fs::read_to_string(corpus.join("INDEX.tsv")).unwrap();
    let mut checked = 0;
    for mut columns in index.lines().map(|line| line.split('\t')) {
        let (Some(name), Some(Ok(samples))) = (columns.next(), columns.next().map(str::parse::<usize>))
        else {
            continue;
        };
        let (reader, contents) = read(&corpus.join(name));
        assert_eq!(
            (contents.sample_times.len(), &reader.header().warnings[..]),
            (samples, &[][..]),
            "{name}"
        );
        assert_eq!(contents.damage.is_some(), has_trailing_bytes(name), "{name}: {:?}", contents.damage);
        let description = reader.description();
        for (_, record) in
            contents.chunks.iter().flat_map(|(_, bytes)| ferf_abi::Records::new(bytes, description.order))
        {
            let is_sample = record.kind == ferf_abi::RecordType::SAMPLE;
            assert_eq!(is_sample.then(|| description.events.sample(&record).err()).flatten(), None, "{name}");
        }
        checked += 1;
    }
    assert!(checked > 0);
}
