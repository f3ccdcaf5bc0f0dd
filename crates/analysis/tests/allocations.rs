//! A program of its own, since it counts the allocations of every thread.

#[allow(dead_code, reason = "the other tests use the rest")]
#[path = "engine/stream.rs"]
mod stream;

use std::alloc::System;

use ferf_analysis::{Detail, Dimension, Options, Profile};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// The allocations made in folding 100 chunks of samples with the same 50 stacks.
fn allocations(samples_per_chunk: u64) -> usize {
    let mut records = vec![stream::mmap(1, 0, 0x1000, 0x10000, "/nowhere/program")];
    for time in 1..=100 * samples_per_chunk {
        records.push(stream::sample(
            &stream::attr(),
            (1, 1),
            time,
            1,
            &[0x1000 + time % 50, 0x2000 + time % 5, 0x3000],
        ));
        records.extend((time % samples_per_chunk == 0).then(stream::round));
    }
    let mut stream = stream::Stream::new(stream::attr(), &records, samples_per_chunk as usize);
    let options = Options { threads: 1.try_into().ok(), ..Options::default() };
    let region = Region::new(ALLOCATOR);
    let profile = Profile::fold(
        &mut stream,
        &options,
        Detail { dimensions: vec![Dimension::Comm], stacks: true, ..Detail::default() },
    )
    .unwrap();
    assert_eq!(profile.totals[0].samples, 100 * samples_per_chunk);
    region.change().allocations + region.change().reallocations
}

#[test]
fn a_sample_whose_stack_is_known_allocates_nothing() {
    let (few, many) = (allocations(100), allocations(1000));
    assert!(many < few + 50, "{few} allocations for 10,000 samples, and {many} for 100,000");
}
