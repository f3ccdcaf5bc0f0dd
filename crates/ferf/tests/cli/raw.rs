//! Headers, event lists, counts and dumps, beside the newest perf.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use ferf_abi::sideband::*;
use ferf_abi::*;
use ferf_perfdata::features::ElfMachine;
use ferf_perfdata::{Features, Form, Output, Reader, Writer};
use ferf_testkit::{corpus, new_perf, scratch, skip, stdout};
use ferf_views::raw;

use crate::ferf;

const ORDER: ByteOrder = ByteOrder::NATIVE;

/// `None` if perf cannot read the recording.
fn perf_text(perf: &Path, arguments: &str, recording: &Path) -> Option<String> {
    let output = Command::new(perf).args(arguments.split(' ')).arg("-i").arg(recording).output().unwrap();
    let gave_up = String::from_utf8_lossy(&output.stderr).contains("failed to process");
    (output.status.success() && !gave_up).then(|| String::from_utf8_lossy(&output.stdout).into())
}

fn our_text<T, E: std::fmt::Debug>(
    recording: &Path,
    write: impl FnOnce(&mut Vec<u8>, &mut Reader) -> Result<T, E>,
) -> String {
    let mut text = Vec::new();
    write(&mut text, &mut Reader::open(recording).unwrap()).unwrap();
    String::from_utf8(text).unwrap()
}

/// perf names PMUs and tracepoints after those of the machine that it runs on, and we after the recording's.
fn without_host_names(text: &str) -> String {
    let mut pieces = text.split(" (");
    let first = pieces.next().unwrap_or_default().to_string();
    pieces.fold(first, |kept, piece| {
        let follows_number = ["type", "config"].iter().any(|field| {
            kept.rsplit([',', '\n']).next().is_some_and(|term| {
                term.contains(&format!(" {field} = ")) || term.contains(&format!(" {field}: "))
            })
        });
        let is_fixed = piece.starts_with("PERF_") && !piece.starts_with("PERF_TYPE_RAW");
        match piece.split_once(')').filter(|_| follows_number && !is_fixed) {
            Some((note, rest)) => {
                kept + &note.split('/').nth(1).map(|name| format!(" ({name})")).unwrap_or_default() + rest
            }
            None => kept + " (" + piece,
        }
    })
}

/// The first line that differs, if any.
fn difference(what: &str, ours: &str, perfs: &str) -> Option<String> {
    let (ours, perfs) = (without_host_names(ours), without_host_names(perfs));
    let pairs = ours.lines().chain(["(end)"]).zip(perfs.lines().chain(["(end)"]));
    pairs
        .into_iter()
        .find(|(ours, perfs)| ours != perfs)
        .map(|(ours, perfs)| format!("{what}\n ours: {ours}\n perf: {perfs}"))
}

/// perf dumps records with no time as it reads them. This leaves what we both print.
fn dump_entries(dump: &str) -> String {
    let records = dump.split("\nAggregated stats").next().unwrap_or_default();
    let is_shared = |line: &&str| {
        !line.is_empty()
            && ![" ... thread: ", " ...... dso: ", "# ", ": unhandled!"]
                .iter()
                .any(|start| line.starts_with(start))
    };
    // A pipe's first attr comes before perf knows which of a CPU and a time to put in front.
    let attr_alone = |line| str::split_once(line, "PERF_RECORD_ATTR").map_or(line, |(_, attr)| attr);
    let mut entries = vec![String::new()];
    for line in records.lines().filter(is_shared).map(attr_alone) {
        if line.contains("]: event: ") {
            entries.push(String::new());
        }
        entries.last_mut().unwrap().push_str(&format!("{line}\n"));
    }
    entries.retain(|entry| {
        entry.contains("]: event: ")
            && !["RECORD_FEATURE", "RECORD_EVENT_TYPE", "RECORD_UNKNOWN"]
                .iter()
                .any(|kind| entry.contains(kind))
    });
    entries.sort();
    entries.concat()
}

/// Compares every view of one recording that perf can give.
fn differences(perf: &Path, recording: &Path) -> Vec<String> {
    let (mut found, header) = (Vec::new(), Reader::open(recording).unwrap().header().clone());
    // In the other byte order perf dumps bytes as it swapped them, garbles a mapping's rights, and omits BPF.
    let lost_in_swapping = [".  0", ".  1", "PERF_RECORD_MMAP2", "# bpf_prog_info", "sub_prog", "# btf info"];
    let is_comparable = |line: &&str| {
        !line.starts_with("# unknown features")
            && (header.order == ORDER || !lost_in_swapping.iter().any(|text| line.contains(text)))
    };
    let comparable = |text: &str| text.split_inclusive('\n').filter(is_comparable).collect::<String>();
    let mut compare = |arguments: &str, ours: String, tidy: fn(&str) -> String| {
        let what = format!("{arguments} -i {}", recording.display());
        found.extend(
            perf_text(perf, arguments, recording)
                .and_then(|perfs| difference(&what, &tidy(&comparable(&ours)), &tidy(&comparable(&perfs)))),
        );
    };
    for (arguments, full) in [("report --header-only", false), ("report --header-only -I", true)] {
        compare(
            arguments,
            our_text(recording, |out, reader| raw::write_header(out, reader, full)),
            str::to_string,
        );
    }
    compare(
        "report --stats",
        our_text(recording, |out, reader| raw::write_stats(out, reader)),
        str::to_string,
    );
    let path = recording.to_str().unwrap();
    compare(
        "report -D",
        our_text(recording, |out, reader| raw::write_dump(out, reader, path, true)),
        dump_entries,
    );
    let command = |arguments: &str| stdout(ferf().args(arguments.split(' ')).arg("-i").arg(recording));
    // perf's evlist ignores the names and the tracing data in a pipe.
    if header.form != Form::Pipe || header.features == Features::default() {
        for arguments in ["evlist", "evlist -v", "evlist -F --trace-fields", "evlist -g"] {
            compare(arguments, command(arguments), str::to_string);
        }
    }
    for arguments in ["buildid-list", "buildid-list -H"] {
        // Among the files without ids, perf lists temporary ones of its own.
        let with_ids =
            |text: &str| text.split_inclusive('\n').filter(|line| !line.starts_with(' ')).collect();
        compare(arguments, command(arguments), with_ids);
    }
    found
}

fn sidebands(words: Words<'_>) -> Vec<Sideband<'_>> {
    let mmap = |identity, is_code| {
        let (mode, path) = (CpuMode::User, b"/made/up");
        Sideband::Mmap(Mmap {
            mode,
            pid: 7,
            tid: 7,
            start: 0x1000,
            len: 0x2000,
            pgoff: 0,
            identity,
            prot: 5,
            flags: 1,
            is_code,
            path,
        })
    };
    let switch = |is_out, is_preempted, other| Sideband::Switch(Switch { is_out, is_preempted, other });
    let task = Task { pid: 8, ppid: 7, tid: 8, ptid: 7, time: 1, is_exec: false };
    vec![
        Sideband::Comm(Comm { pid: 7, tid: 7, name: b"worker", is_exec: true }),
        mmap(FileIdentity::None, false),
        mmap(FileIdentity::Inode { major: 8, minor: 17, inode: 99, generation: 3 }, true),
        mmap(FileIdentity::BuildId(&[0xcd; 20]), true),
        Sideband::Fork(task),
        Sideband::Exit(task),
        Sideband::Lost { id: 1, lost: 12 },
        switch(false, false, None),
        switch(true, true, Some((8, 8))),
        switch(true, false, None),
        Sideband::Namespaces { pid: 7, tid: 7, links: words },
        Sideband::Cgroup { id: 4, path: b"/slice" },
        Sideband::Ksymbol(Ksymbol { addr: 0xffff_8000, len: 32, kind: 1, flags: 0, name: b"bpf_prog_x" }),
        Sideband::TextPoke { addr: 0xffff_9000, old: &[0x90; 5], new: &[0xcc; 18] },
        Sideband::LostSamples { lost: 3 },
        Sideband::Throttle { is_on: true, time: 1, id: 1, stream_id: 1 },
        Sideband::Aux { offset: 0, size: 64, flags: 5 },
        Sideband::ItraceStart { pid: 7, tid: 7 },
        Sideband::AuxOutputHwId { hw_id: 2 },
    ]
}

/// Writes a recording of one event, with the records that `fill` makes for its attr.
fn record(path: &Path, attr: Attr, fill: impl FnOnce(&Attr, &mut Vec<u8>)) {
    let attr = Attr { kind: EventType::SOFTWARE, sample_period: 1, flags: AttrFlags::SAMPLE_ID_ALL, ..attr };
    let mut records = Vec::new();
    fill(&attr, &mut records);
    let features = Features {
        arch: Some("x86_64".into()),
        elf_machine: Some(ElfMachine { machine: 62, flags: 0 }),
        ..Features::default()
    };
    let events = [Event { attr, name: "made-up".into(), ids: vec![1], group: None }];
    let mut writer = Writer::create(Output::File(path), ORDER, &events, features, None).unwrap();
    writer.write(&records).unwrap();
    writer.finish().unwrap();
}

#[test]
fn every_sample_field_and_side_band_record_is_printed_as_perf_prints_it() {
    let Some(perf) = new_perf() else { return };
    let dir = scratch();
    let path = dir.path().join("perf.data");
    let bytes: Vec<u8> = (1..=14_u64).flat_map(u64::to_ne_bytes).collect();
    let words = |count: usize| Words::new(&bytes[..8 * count], ORDER);
    for branch_sample_type in
        [BranchSampleType::ANY | BranchSampleType::HW_INDEX, BranchSampleType::CALL_STACK]
    {
        let (sample_type, read_format) =
            (SampleType::all() - SampleType::WEIGHT - SampleType::TRANSACTION, ReadFormat::all());
        let attr = Attr {
            sample_type,
            read_format,
            branch_sample_type,
            sample_regs_user: 0x1c0,
            sample_regs_intr: 0x10003,
            ..Attr::default()
        };
        record(&path, attr, |attr, out| {
            for (sideband, time) in sidebands(words(14)).into_iter().zip(1..) {
                assert!(sideband.write(
                    &SampleId { pid: 7, tid: 7, time, id: 1, stream_id: 1, cpu: 0 },
                    attr,
                    ORDER,
                    out
                ));
            }
            let [counters, chain] = [[1, 20, 10, 500, 1, 0], [context::KERNEL, 1, 2, context::USER, 3, 4]]
                .map(|words| words.map(u64::to_ne_bytes).concat());
            let registers = SampledRegisters { abi: 2, values: words(3), ..SampledRegisters::default() };
            let sample = Sample {
                misc: 2,
                id: 1,
                ip: 0x1100,
                pid: 7,
                tid: 7,
                time: 99,
                addr: 0x77,
                period: 5,
                counters: Counters::parse(&mut ferf_abi::Reader::new(&counters, ORDER), read_format).unwrap(),
                callchain: Words::new(&chain, ORDER),
                branches: BranchStack { entries: words(12), ..BranchStack::default() },
                user_registers: registers,
                interrupt_registers: registers,
                user_stack: UserStack { bytes: &bytes[..24], reserved: 32 },
                weight: 0x0003_0002_0000_0001,
                data_src: 0x142,
                phys_addr: 0x5000,
                data_page_size: 4096,
                ..Sample::default()
            };
            assert!(sample.write(attr, ORDER, out));
        });
        assert!(perf_text(&perf, "report -D", &path).unwrap().contains("... ustack: size 24"));
        assert_eq!(differences(&perf, &path).join("\n"), "");
    }

    let shown = "script -F tid --show-task-events --show-mmap-events --show-switch-events --show-lost-events \
                 --show-namespace-events --show-cgroup-events --show-bpf-events --show-text-poke-events";
    let script = perf_text(&perf, shown, &path).unwrap();
    for sideband in &sidebands(words(14))[..14] {
        let (mut bytes, mut line) = (Vec::new(), Vec::new());
        assert!(sideband.write(&SampleId::default(), &Attr::default(), ORDER, &mut bytes));
        raw::write_sideband(&mut line, &Record::parse(&bytes, ORDER).unwrap());
        let line = String::from_utf8(line).unwrap();
        assert!(script.contains(&line), "{line:?} is not in\n{script}");
    }
}

#[test]
fn no_view_panics_whichever_word_is_overwritten() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    record(
        &path,
        Attr { sample_type: SampleType::all(), read_format: ReadFormat::all(), ..Attr::default() },
        |_, out| {
            for kind in (1..23).chain(64..88).filter(|kind| ![66, 71, 81, 83].contains(kind)) {
                assert!(Record::write(out, ORDER, RecordType(kind), 0, |w| _ =
                    w.zeros(if kind == 9 { 240 } else { 64 })));
            }
        },
    );
    let (sound, mut dumped) = (fs::read(&path).unwrap(), 0);
    for (place, value) in (0..sound.len() / 8).flat_map(|word| [(8 * word, 1), (8 * word, u64::MAX)]) {
        let mut bytes = sound.clone();
        bytes[place..place + 8].copy_from_slice(&value.to_ne_bytes());
        fs::write(&path, bytes).unwrap();
        let (Ok(mut reader), mut text) = (Reader::open(&path), Vec::new()) else { continue };
        raw::write_header(&mut text, &reader, true).unwrap();
        let (events, features) = (&ferf_abi::Source::description(&reader).events, &reader.header().features);
        raw::write_events(&mut text, events, features, raw::EventDetail::Attr, true).unwrap();
        raw::write_dump(&mut text, &mut reader, "perf.data", true).unwrap();
        assert!(str::from_utf8(&text).unwrap().chars().all(|c| !c.is_control() || matches!(c, '\n' | '\t')));
        dumped += 1;
    }
    assert!(dumped > sound.len() / 8);
}

#[test]
fn data_sources_are_decoded_as_perf_decodes_them() {
    let Some(perf) = new_perf() else { return };
    let dir = scratch();
    let path = dir.path().join("perf.data");
    // Any two bits, short of a number of hops that has no name; and each numbered level.
    let pairs = (0..45).flat_map(|first| (first..45).map(move |second| 1_u64 << first | 1 << second));
    let sources: Vec<_> = pairs.chain((0..16).map(|level| level << 33 | 1 << 37 | 4 << 43 | 0x42)).collect();
    record(
        &path,
        Attr { sample_type: SampleType::TID | SampleType::DATA_SRC, ..Attr::default() },
        |attr, out| {
            sources.iter().for_each(|&data_src| {
                assert!(Sample { data_src, ..Sample::default() }.write(attr, ORDER, out))
            });
        },
    );
    let script = perf_text(&perf, "script -F data_src", &path).unwrap();
    assert_eq!(script.lines().count(), sources.len());
    for (source, line) in sources.into_iter().zip(script.lines()) {
        let mut ours = format!("{source:16x} ").into_bytes();
        raw::write_data_source(&mut ours, source);
        // perf cuts its text at 99 bytes.
        assert_eq!(String::from_utf8_lossy(&ours[..ours.len().min(99)]).trim_end(), line.trim_end());
    }
}

#[test]
fn fresh_recordings_are_shown_as_perf_shows_them() {
    let Some(perf) = new_perf() else { return };
    let dir = scratch();
    let path = dir.path().join("perf.data");
    for flags in [
        "-e page-faults:u -g -k mono -s --no-buildid-mmap",
        "-e {page-faults,minor-faults}:uS -z",
        "-e page-faults:u -d",
    ] {
        let mut command = Command::new(&perf);
        command
            .args(["record", "-operf.data", "-N", "--no-bpf-event", "-c", "2"])
            .args(flags.split(' '))
            .arg("true");
        if !command.current_dir(&dir).output().unwrap().status.success() {
            return skip("perf cannot record");
        }
        assert_eq!(differences(&perf, &path).join("\n"), "");
    }
}

/// Each is a view, and the corpus files in which perf gets it wrong.
fn is_perfs_mistake(difference: &str) -> bool {
    let mistakes = [
        // It does not count the records that it skips.
        ("report --stats", "-3.4\n ours:                TOTAL"),
        ("report --stats", "perf_with_callchain_record.data"),
        // It drops event names that come before their attrs.
        ("report --stats", "perf: cycles:H stats"),
        // In a pipe that does not say how many CPUs there are, it puts samples on CPU 0.
        ("report -D", "piped.target.throttled-3.4"),
        // It takes the end of the CPU lists for the end of the section.
        ("report --header-only -I", "weight_struct"),
    ];
    mistakes.iter().any(|(view, file)| difference.starts_with(view) && difference.contains(file))
}

#[test]
fn the_corpus_is_shown_as_perf_shows_it() {
    let (Some(corpus), Some(perf)) = (corpus(), new_perf()) else { return };
    let entries = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    let files =
        ["machines", "recordings"].into_iter().flat_map(|part| entries(corpus.join(part))).flat_map(entries);
    let recordings: Vec<_> = files.filter(|file| Reader::open(file).is_ok()).collect();
    assert!(!recordings.is_empty());
    let found: Vec<_> = recordings.iter().flat_map(|recording| differences(&perf, recording)).collect();
    let found: Vec<_> = found.into_iter().filter(|difference| !is_perfs_mistake(difference)).collect();
    assert!(found.is_empty(), "{}", found.join("\n"));
}
