//! Unfinished, cut and corrupted recordings give what they can.

use std::fs;

use ferf_abi::{ByteOrder, Source};
use ferf_perfdata::{Output, Reader, Warning};
use ferf_testkit::scratch;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::fixture::*;

const ORDER: ByteOrder = ByteOrder::Little;

#[test]
fn an_unfinished_file_has_its_names_features_and_every_record_written() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    for level in [None, Some(1)] {
        let mut writer = start(Output::File(&path), ORDER, level);
        writer.write(&records(ORDER, 1..50)).unwrap();
        let (reader, contents) = read(&path);
        assert_eq!(reader.header().warnings, [Warning::Unfinished]);
        assert_eq!((contents.sample_times.len(), contents.damage), (49, None));
        let description = reader.description();
        assert_eq!(
            (&description.events[1].name[..], description.arch.as_deref()),
            ("faults", Some("aarch64"))
        );
        assert_eq!(description.events[0].group, events()[0].group);
    }
}

#[test]
fn a_cut_file_gives_every_whole_record_and_then_the_place_of_the_cut() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    write(&path, ORDER, false, None, &records(ORDER, 1..9));
    let first_sample = read(&path).0.header().data_offset + 48;
    let file = fs::File::options().write(true).open(&path).unwrap();
    for kept in (0..8 * 40).rev() {
        file.set_len(first_sample + kept).unwrap();
        let (reader, contents) = read(&path);
        assert_eq!(contents.sample_times.len() as u64, kept / 40);
        assert_eq!(contents.damage.unwrap().offset, first_sample + kept / 40 * 40);
        assert!(matches!(reader.header().warnings[..], [Warning::MissingFeatures { .. }]));
        assert_eq!(reader.description().events[0].name, "ticks");
    }
}

#[test]
fn a_record_of_no_size_is_damage_and_not_a_loop() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    for (is_pipe, level) in [(false, None), (true, None), (false, Some(1))] {
        write(&path, ORDER, is_pipe, level, &[records(ORDER, 1..9), vec![0; 64]].concat());
        let (_, contents) = read(&path);
        assert_eq!(contents.sample_times.len(), 8);
        assert!(contents.damage.unwrap().cause.contains("size"));
    }
}

#[test]
fn changed_bytes_never_cause_a_panic() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    for (is_pipe, level) in [(false, None), (true, None), (false, Some(1)), (true, Some(1))] {
        write(&path, ORDER, is_pipe, level, &records(ORDER, 1..40));
        let sound = fs::read(&path).unwrap();
        let config = Config {
            cases: 400,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        };
        let changes = vec(
            (any::<Index>(), any::<bool>(), prop_oneof![Just(0), Just(255), any::<u8>()], 1..9_usize),
            1..6,
        );
        let outcome = TestRunner::new(config).run(&changes, |changes| {
            let mut bytes = sound.clone();
            for (place, is_in_header, value, count) in changes {
                let start = place.index(if is_in_header { 320 } else { bytes.len() });
                bytes[start..].iter_mut().take(count).for_each(|byte| *byte = value);
            }
            fs::write(&path, bytes).unwrap();
            if let Ok(mut reader) = Reader::open(&path) {
                drain(&mut reader);
                prop_assert!(reader.description().events.iter().all(|event| !event.name.is_empty()));
            }
            Ok(())
        });
        outcome.unwrap();
    }
}
