//! perf's `--time` syntax.

use std::ops::RangeInclusive;

use anyhow::{Context, anyhow};
use ferf_abi::{Chunk, RecordType, Source};

const FORMS: &str =
    "write START,STOP in seconds (either may be empty), 10%/2 for the second tenth, or 0%-10%";

/// The ranges in nanoseconds. Percentages are of the time between the first and the last sample.
pub fn parse(text: &str, source: &dyn Source) -> anyhow::Result<Vec<RangeInclusive<u64>>> {
    let ranges: Option<Vec<_>> = if text.contains('%') {
        let times = source
            .description()
            .sample_times
            .filter(|(first, last)| first < last)
            .or_else(|| sample_times(source));
        let (first, last) = times
            .context("percentages of time need a file with timed samples, which can be read twice; give --time in seconds")?;
        let at = |percent: f64| first + ((last - first) as f64 * percent / 100.0).round() as u64;
        // A slice leaves its last nanosecond to the next, so that slices share no sample.
        let range = |(start, end): (f64, f64)| {
            at(start)..=if end >= 100.0 { last } else { at(end).saturating_sub(1) }
        };
        text.split(',').map(|slice| percentages(slice.trim()).map(range)).collect()
    } else {
        let joined = text.split(',').map(str::trim).collect::<Vec<_>>().join(",");
        joined.split_whitespace().map(seconds_range).collect()
    };
    let is_sound = |ranges: &Vec<RangeInclusive<u64>>| {
        !ranges.is_empty() && !ranges.iter().any(RangeInclusive::is_empty)
    };
    ranges.filter(is_sound).ok_or_else(|| anyhow!("cannot read --time '{text}'; {FORMS}"))
}

/// Newer perfs leave these times out of the header, so they take a pass over the records.
fn sample_times(source: &dyn Source) -> Option<(u64, u64)> {
    let (description, mut again) = (source.description(), source.reopen()?);
    let (mut chunk, mut first, mut last) = (Chunk::default(), u64::MAX, 0);
    while again.fill(&mut chunk) == Ok(true) {
        for (_, sample) in
            chunk.records(description.order).filter(|(_, record)| record.kind == RecordType::SAMPLE)
        {
            let time = description.events.time(&sample);
            (first, last) = (first.min(time), last.max(time));
        }
    }
    (first < last).then_some((first, last))
}

fn percentages(slice: &str) -> Option<(f64, f64)> {
    let percent = |text: &str| text.strip_suffix('%')?.parse::<f64>().ok();
    let (start, end) = match (slice.split_once('/'), slice.split_once('-')) {
        (Some((size, number)), _) => {
            let (size, number) = (percent(size)?, f64::from(number.parse::<u32>().ok()?));
            (size * (number - 1.0), size * number)
        }
        (None, Some((start, end))) => (percent(start)?, percent(end)?),
        (None, None) => (0.0, percent(slice)?),
    };
    (0.0 <= start && start < end && end <= 100.0 + 1e-9).then_some((start, end))
}

fn seconds_range(text: &str) -> Option<RangeInclusive<u64>> {
    let (start, stop) = text.split_once(',').unwrap_or((text, ""));
    let bound = |text: &str, open: u64| if text.is_empty() { Some(open) } else { nanoseconds(text) };
    Some(bound(start, 0)?..=bound(stop, u64::MAX)?)
}

/// Digit by digit, since a float cannot hold a time to the nanosecond.
fn nanoseconds(seconds: &str) -> Option<u64> {
    let (whole, fraction) = seconds.split_once('.').unwrap_or((seconds, ""));
    (fraction.len() <= 9).then(|| format!("{whole}{fraction:0<9}").parse().ok())?
}
