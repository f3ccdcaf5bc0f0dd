//! Random programs under random choices of the encoder.

use std::fs;
use std::process::Command;

use fastrand::Rng;
use ferf_intel_pt::{BranchFlags, Cause, Choices, Config, Encoder, Errata, Timing};

use crate::program::{BASE, Program, Weather};
use crate::witness::{Item, Witness};

struct Case {
    program: Program,
    choices: Choices,
    config: Config,
    trace: Vec<u8>,
    addresses: Vec<u64>,
    times: Vec<u64>,
}

impl Case {
    fn new(seed: u64, is_rough: bool) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let (functions, loops) = (rng.usize(1..80), rng.u8(..4) == 0);
        let program = Program::random(rng, functions, loops);
        let (mtc_period, tsc_per_ctc) = (rng.u8(..4), (rng.u32(20..100), rng.u32(1..3)));
        let timing = Timing {
            mtc_period: rng.bool().then_some(mtc_period),
            tsc_per_ctc,
            cycles: rng.bool(),
            core_ratio: 24,
        };
        let choices = Choices {
            return_compression: rng.bool(),
            long_tnt: rng.bool(),
            deferred_tips: rng.bool(),
            ip_compression: rng.bool(),
            psb_period: 1 << rng.u32(2..11),
            padding: rng.u8(..3),
            timing: rng.bool().then_some(timing),
        };
        let (mut encoder, mut addresses, mut times) = (Encoder::new(choices), Vec::new(), Vec::new());
        let weather = Weather { events_every: 1 << rng.u32(2..10), is_rough };
        program.run(rng, weather, 2000, &mut encoder, |address, time| {
            addresses.push(address);
            times.push(time);
        });
        let config = Config { mtc_period, tsc_per_ctc, nominal_ratio: 24, ..Config::default() };
        Self { program, choices, config, trace: encoder.take(), addresses, times }
    }

    fn decode(&self, size: usize) -> Witness<'_> {
        Witness::new(BASE, &self.program.code).decode(&self.config, &self.trace, size)
    }
}

#[test]
fn what_ran_is_decoded_whole_or_in_pieces() {
    for seed in 0..200 {
        let case = Case::new(seed, true);
        let whole = case.decode(usize::MAX);
        assert!(whole.gaps().iter().all(|gap| *gap == Cause::Overflow), "seed {seed}: {:?}", whole.gaps());
        assert!(whole.addresses() == case.addresses, "seed {seed}");
        assert!(case.decode(1).items == whole.items, "seed {seed}");
    }
}

#[test]
fn skipping_changes_nothing_but_the_jumps() {
    let calls = |witness: &Witness<'_>| {
        let (mut executed, mut kept) = (0, Vec::new());
        let jump = BranchFlags::BRANCH | BranchFlags::CONDITIONAL | BranchFlags::IN_TX;
        for &(item, state) in &witness.items {
            match item {
                Item::Instruction(_) => executed += 1,
                Item::Skipped(count) => executed += count,
                Item::Branch(branch) if jump.contains(branch.flags) => {}
                _ => kept.push((item, state, executed)),
            }
        }
        (executed, kept)
    };
    let mut skips = 0;
    for seed in 0..200 {
        let (mut case, mut rng) = (Case::new(seed, true), Rng::with_seed(seed));
        for _ in 0..seed % 2 * 10 {
            let bytes = if rng.bool() { &mut case.program.code } else { &mut case.trace };
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
        }
        let skipping = Witness::new(BASE, &case.program.code).skipping(1 << rng.u32(2..12));
        let skipping = skipping.decode(&case.config, &case.trace, usize::MAX);
        assert!(calls(&skipping) == calls(&case.decode(usize::MAX)), "seed {seed}");
        skips += skipping.items.iter().filter(|(item, _)| matches!(item, Item::Skipped(_))).count();
    }
    assert!(skips > 1000);
}

#[test]
fn branches_join_the_instructions() {
    for seed in 0..50 {
        let (mut last, mut target) = (None, None);
        for (item, _) in Case::new(seed, true).decode(usize::MAX).items {
            match item {
                Item::Instruction(address) => {
                    let is_in_sequence =
                        last.is_some_and(|last| (1..=6).contains(&address.wrapping_sub(last)));
                    assert!(target.take().map_or(is_in_sequence, |target| target == address), "seed {seed}");
                    last = Some(address);
                }
                Item::Branch(branch) => {
                    let unprompted = BranchFlags::ASYNC | BranchFlags::TX_ABORT | BranchFlags::TRACE_BEGIN;
                    assert!(branch.flags.intersects(unprompted) || branch.from == last, "seed {seed}");
                    target = branch.to;
                }
                _ => {}
            }
        }
    }
}

#[test]
fn times_rise_and_stay_near_the_truth() {
    for seed in 0..200 {
        let case = Case::new(seed, false);
        let Some(timing) = case.choices.timing else { continue };
        let decoded = case.decode(1);
        assert!(decoded.items.is_sorted_by_key(|(_, state)| state.tsc), "seed {seed}");
        let Some(period) = timing.mtc_period else { continue };
        let tick = u64::from(timing.tsc_per_ctc.0) << period;
        // An instruction has the time of the packet that proves it, which comes a few instructions later.
        for ((_, state), &truth) in decoded.instructions().zip(&case.times) {
            let time = state.tsc.unwrap();
            assert!(time.abs_diff(truth) <= tick + 400, "seed {seed}: {time} for {truth}");
        }
        let cycles = decoded.items.last().unwrap().1.cycles;
        assert_eq!(
            cycles,
            if timing.cycles { case.times.last().unwrap() - (1 << 40) } else { 0 },
            "seed {seed}"
        );
    }
}

#[test]
fn damage_ends_and_is_decoded_alike_in_pieces() {
    let mut gaps = 0;
    for seed in 0..200 {
        let (mut case, mut rng) = (Case::new(seed, true), Rng::with_seed(seed));
        for _ in 0..rng.u32(1..40) {
            let bytes = if rng.u8(..4) == 0 { &mut case.program.code } else { &mut case.trace };
            let at = rng.usize(..bytes.len());
            match rng.u8(..4) {
                0 => bytes.insert(at, 2),
                1 => bytes[at] ^= 1 << rng.u8(..8),
                _ => bytes[at] = rng.u8(..),
            }
        }
        case.trace.truncate(rng.usize(case.trace.len() / 2..case.trace.len()));
        case.config.errata =
            Errata { bdm64: rng.bool(), skd007: rng.bool(), skd022: rng.bool(), skz84: rng.bool() };
        let whole = case.decode(usize::MAX);
        assert!(case.decode(1).items == whole.items, "seed {seed}");
        gaps += whole.gaps().len();
    }
    assert!(gaps > 200);
}

#[test]
fn libipt_decodes_the_same() {
    let dir = ferf_testkit::scratch();
    let compile =
        |_| ferf_testkit::compile("gcc", dir.path(), "libipt.c", include_str!("libipt.c"), &["-lipt"]);
    let Some(libipt) = ferf_testkit::installed("/usr/include/intel-pt.h").and_then(compile) else { return };
    for seed in 0..100 {
        let case = Case::new(seed, false);
        fs::write(dir.path().join("trace"), &case.trace).unwrap();
        fs::write(dir.path().join("code"), &case.program.code).unwrap();
        let mut command = Command::new(&libipt);
        let output =
            command.current_dir(&dir).args(["list", "trace", "code", &format!("{BASE:x}")]).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        let theirs: Vec<_> = text.lines().map(|line| u64::from_str_radix(line, 16).unwrap()).collect();
        let why = String::from_utf8_lossy(&output.stderr);
        assert!(
            theirs == case.addresses,
            "seed {seed}: {} instructions, {why}{:?}",
            theirs.len(),
            case.choices
        );
        assert!(theirs == case.decode(1).addresses(), "seed {seed}");
    }
}
