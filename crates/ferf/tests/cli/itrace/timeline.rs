//! `export --format perfetto`, read back by the numbers of the fields in Perfetto's `.proto` files.

use std::collections::HashMap;
use std::fs;

use ferf_testkit::stdout;

use super::stepped;
use crate::recording::Recording;

fn varint(bytes: &mut &[u8]) -> u64 {
    let (number, rest) = bytes.split_at(bytes.iter().position(|&byte| byte < 0x80).unwrap() + 1);
    *bytes = rest;
    number.iter().rfold(0, |value, byte| value << 7 | u64::from(byte & 0x7f))
}

/// The values of a message's field: numbers, or bytes.
fn field(mut message: &[u8], wanted: u64) -> Vec<(u64, &[u8])> {
    let mut values = Vec::new();
    while !message.is_empty() {
        let (key, number) = (varint(&mut message), varint(&mut message));
        let bytes = message.split_off(..if key & 7 == 2 { number as usize } else { 0 }).unwrap();
        values.extend((key >> 3 == wanted).then_some((number, bytes)));
    }
    values
}

/// Each slice as the path of names that leads to it. Slices must nest, and times must not go back.
pub fn slices(recording: &Recording) -> Vec<String> {
    stdout(&mut recording.ferf("export -o trace.pftrace"));
    let trace = fs::read(recording.dir.path().join("trace.pftrace")).unwrap();
    let (mut names, mut tracks, mut slices) =
        (HashMap::new(), HashMap::<u64, (Vec<&str>, u64)>::new(), Vec::new());
    for (_, packet) in field(&trace, 1) {
        for (_, name) in field(packet, 12).into_iter().flat_map(|(_, interned)| field(interned, 2)) {
            names.insert(field(name, 1)[0].0, str::from_utf8(field(name, 2)[0].1).unwrap());
        }
        let Some((_, event)) = field(packet, 11).pop() else { continue };
        let ((open, last), time) = (tracks.entry(field(event, 11)[0].0).or_default(), field(packet, 8)[0].0);
        assert!(std::mem::replace(last, time) <= time);
        if field(event, 9)[0].0 == 1 {
            open.push(names[&field(event, 10)[0].0]);
            slices.push(open.join(";"));
        } else {
            open.pop().unwrap();
        }
    }
    assert!(tracks.values().all(|(open, _)| open.is_empty()));
    slices
}

#[test]
fn every_call_is_a_slice_and_signals_and_longjmp_keep_them_nested() {
    for flags in ["--function variety", "--function variety --terms tsc=0"] {
        let Some(recording) = stepped(flags, "variety") else { return };
        let slices = slices(&recording);
        let count = |end: &str| slices.iter().filter(|path| path.ends_with(end)).count();
        // fibonacci(8) makes 67 calls, and a signal and a trap each run `count`.
        assert_eq!(
            [count("variety"), count(";fibonacci"), count(";count"), count("variety;escape")],
            [1, 67, 2, 1]
        );
        let after_escape = slices.iter().rposition(|path| path.contains("escape")).unwrap() + 1;
        assert_eq!(slices[after_escape].split(';').count(), 2, "{}", slices[after_escape]);
    }
}

#[test]
fn the_stacks_of_samples_are_slices() {
    let Some(recording) = Recording::of_calls("-g -e cpu-clock:u") else { return };
    let (slices, folded) = (slices(&recording), stdout(&mut recording.ferf("export --format folded")));
    let stacks: Vec<_> =
        folded.lines().map(|line| line.rsplit_once(' ').unwrap().0.split_once(';').unwrap().1).collect();
    assert!(!stacks.is_empty() && stacks.iter().all(|stack| slices.iter().any(|path| path == stack)));
}
