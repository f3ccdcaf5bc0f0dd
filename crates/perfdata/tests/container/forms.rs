//! Each form gives back what was written.

use std::fs;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;

use ferf_abi::auxtrace::AuxTrace;
use ferf_abi::{ByteOrder, Chunk, Record, RecordType, Records, Source};
use ferf_perfdata::{Feature, Features, Form, Output, Reader, WriteError, Writer};
use ferf_testkit::scratch;

use crate::fixture::*;

const ORDER: ByteOrder = ByteOrder::Little;

fn assert_has_events(reader: &Reader) {
    let mut read = reader.description().events.to_vec();
    read.iter_mut().for_each(|event| event.attr.size = 0);
    assert_eq!(read, events());
}

#[test]
fn files_and_pipes_round_trip_in_both_orders_with_and_without_zstd() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    for (order, is_pipe, level) in ORDERS.into_iter().flat_map(|order| {
        [(order, false, None), (order, true, None), (order, false, Some(1)), (order, true, Some(1))]
    }) {
        let written = records(order, 1..20_000);
        write(&path, order, is_pipe, level, &written);
        let (reader, contents) = read(&path);
        assert_has_events(&reader);
        assert_eq!((&contents.damage, &reader.header().warnings[..]), (&None, &[][..]));
        assert_eq!(reader.header().form, if is_pipe { Form::Pipe } else { Form::File });
        assert_eq!(reader.description().elf_machine, Some(183));
        assert!(contents.sample_times.iter().copied().eq(1..20_000));
        assert!(is_pipe || contents.chunks.iter().flat_map(|(_, bytes)| bytes).eq(&written));
        assert_eq!(level.is_some(), fs::metadata(&path).unwrap().len() < written.len() as u64);
        assert_eq!(reader.progress(), Some(1.0));
        assert!(drain(&mut *reader.reopen().unwrap()) == contents);
    }
}

#[test]
fn features_round_trip() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    for order in ORDERS {
        write(&path, order, false, None, &[]);
        let (reader, contents) = read(&path);
        assert_eq!((contents, &reader.header().warnings[..]), (Contents::default(), &[][..]));
        assert_eq!(reader.description().build_ids, [build_id()]);
        assert_eq!(reader.description().sample_times, Some((1, 9)));
        assert_eq!(reader.description().events[0].attr.size, 64);
        let found = reader.header().features.clone();
        assert_eq!(
            Features { events: None, groups: None, build_ids: None, sample_times: None, ..found },
            features()
        );
    }
}

#[test]
fn a_live_pipe_gives_records_as_they_come_and_a_file_may_arrive_through_one() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    for is_pipe in [true, false] {
        write(&path, ORDER, is_pipe, None, &records(ORDER, 1..10));
        let (source, mut sink) = std::io::pipe().unwrap();
        sink.write_all(&fs::read(&path).unwrap()).unwrap();
        let still_open = is_pipe.then_some(sink);
        let mut reader = Reader::from_file(OwnedFd::from(source).into()).unwrap();
        assert_has_events(&reader);
        assert_eq!(reader.reopen().is_none(), is_pipe);
        let mut chunk = Chunk::default();
        assert_eq!(reader.fill(&mut chunk), Ok(true));
        assert_eq!(chunk.records(ORDER).filter(|(_, record)| record.kind == RecordType::SAMPLE).count(), 9);
        drop(still_open);
        assert_eq!(reader.fill(&mut chunk), Ok(false));
    }
}

#[test]
fn a_payload_after_a_record_is_skipped_and_offsets_stay_true() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    let mut written = Vec::new();
    for (size, times) in [(16, 1..5), (700_000, 5..9)] {
        assert!(Record::write(&mut written, ORDER, RecordType::AUXTRACE, 0, |w| _ = w.u64(size).zeros(32)));
        written.resize(written.len() + size as usize, 0);
        written.extend(records(ORDER, times));
    }
    write(&path, ORDER, false, None, &written);
    let (file, (_, contents)) = (fs::read(&path).unwrap(), read(&path));
    assert_eq!((contents.sample_times, contents.damage), ((1..9).collect(), None));
    assert!(contents.chunks.iter().all(|(offset, bytes)| file[*offset as usize..].starts_with(bytes)));
}

#[test]
fn records_may_straddle_the_pieces_of_one_unfinished_zstd_stream() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    let (mut encoder, mut written) = (zstd::Encoder::new(Vec::new(), 1).unwrap(), Vec::new());
    for piece in records(ORDER, 1..100).chunks(333) {
        encoder.write_all(piece).and_then(|()| encoder.flush()).unwrap();
        let bytes = std::mem::take(encoder.get_mut());
        assert!(Record::write(&mut written, ORDER, RecordType::COMPRESSED2, 0, |w| _ =
            w.u64(bytes.len() as u64).bytes(&bytes)));
    }
    write(&path, ORDER, false, None, &written);
    let (_, contents) = read(&path);
    assert_eq!((contents.sample_times, contents.damage), ((1..100).collect(), None));
}

#[test]
fn a_directory_is_interleaved_by_time_and_has_no_rounds() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    for level in [None, Some(1), None] {
        let mut writer = start(Output::Directory(&path), ORDER, level);
        for first in 1..4 {
            writer.add_file().unwrap().write(&records(ORDER, (first..150_000).step_by(3))).unwrap();
        }
        finish(writer, &records(ORDER, 0..0));
        let (reader, contents) = read(&path);
        assert_eq!(
            (reader.header().form, &contents.damage, contents.sample_times.len()),
            (Form::Directory, &None, 149_999)
        );
        let lag = contents.sample_times.iter().zip(0..).map(|(time, index)| time.abs_diff(index)).max();
        assert!(lag < Some(25_000), "{lag:?}");
        let mut all = contents.chunks.iter().flat_map(|(_, bytes)| Records::new(bytes, ORDER));
        assert!(all.all(|(_, record)| record.kind != RecordType::FINISHED_ROUND));
        assert!(drain(&mut *reader.reopen().unwrap()) == contents);
    }
    fs::File::options().write(true).open(path.join("data.0")).unwrap().set_len(60).unwrap();
    let (_, contents) = read(&path);
    assert_eq!(contents.sample_times.len(), 99_999);
    assert!(contents.damage.unwrap().cause.starts_with("in data.0, "));
}

#[test]
fn a_recording_is_private_and_keeps_the_one_before() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    for earlier in ["", "earlier"] {
        fs::write(&path, earlier).unwrap();
        write(&path, ORDER, false, None, &[]);
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(fs::read_to_string(dir.path().join("perf.data.old")).unwrap_or_default(), earlier);
    }
    let refused = Writer::create(Output::File(dir.path()), ORDER, &events(), features(), None);
    assert!(matches!(refused, Err(WriteError::InTheWay(_))));
    finish(start(Output::File("/dev/null".as_ref()), ORDER, None), &records(ORDER, 1..9));
}

#[test]
fn unknown_features_and_records_are_passed_over() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    let mut written = Vec::new();
    assert!(Record::write(&mut written, ORDER, RecordType::HEADER_FEATURE, 0, |w| _ = w.u64(99).u64(1)));
    assert!(Record::write(&mut written, ORDER, RecordType(5000), 0, |w| _ = w.u64(1)));
    written.extend(records(ORDER, 1..4));
    write(&path, ORDER, true, None, &written);
    let (reader, contents) = read(&path);
    assert!(reader.header().unknown_features().eq([Feature(99)]));
    assert_eq!((contents.sample_times, contents.damage), (vec![1, 2, 3], None));
}

#[test]
fn the_feature_bits_of_a_32_bit_big_endian_perf_are_understood() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    write(&path, ByteOrder::Big, false, None, &records(ByteOrder::Big, 1..4));
    let (expected, mut bytes) = (read(&path).0.header().features.clone(), fs::read(&path).unwrap());
    bytes[72..104].chunks_mut(8).for_each(|word| word.rotate_left(4));
    fs::write(&path, bytes).unwrap();
    assert_eq!(read(&path).0.header().features, expected);
}

#[test]
fn traces_larger_than_a_chunk_arrive_whole_from_files_and_pipes() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    let pieces = [16, 700_000, 0, 64].map(|size| (0..size).map(|at| (at % 251) as u8).collect::<Vec<_>>());
    let write_to = |path: &std::path::Path| {
        let mut writer = start(Output::File(path), ORDER, None);
        for piece in &pieces {
            let mut record = Vec::new();
            AuxTrace { size: piece.len() as u64, ..Default::default() }.write(ORDER, &mut record);
            writer.write_trace(&record, piece).and_then(|()| writer.write(&records(ORDER, 1..5))).unwrap();
        }
        writer.finish().unwrap();
    };
    let traces = |mut reader: Reader| {
        reader.deliver_traces();
        let (mut chunk, mut found) = (Chunk::default(), Vec::new());
        while reader.fill(&mut chunk).unwrap() {
            match chunk.records(ORDER).next().unwrap().1.kind {
                RecordType::AUXTRACE => found.push(((chunk.offset, 48), chunk.trace.clone())),
                _ => assert!(chunk.trace.is_empty()),
            }
        }
        found.into_iter().unzip::<_, _, Vec<_>, Vec<_>>()
    };
    write_to(&path);
    let reader = Reader::open(&path).unwrap();
    let index = reader.header().features.auxtrace_index.clone().unwrap();
    assert!(traces(reader) == (index.0, pieces.to_vec()));

    let (source, sink) = std::io::pipe().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            write_to(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&sink)).as_ref());
            drop(sink);
        });
        assert!(traces(Reader::from_file(OwnedFd::from(source).into()).unwrap()).1 == pieces);
    });
}
