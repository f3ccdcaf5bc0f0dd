//! Unwinds real stacks, and compares them with libgcc's backtrace.

mod probe;

use std::collections::HashMap;

use ferf_binaries::Missing;
use ferf_unwind::{Arch, End, Frame, Registers, Unwinder};
use probe::{Probe, Sample};

/// Whether the frames agree with libgcc's as far as both go.
fn agrees(frames: &[Frame], sample: &Sample) -> bool {
    frames.iter().zip(&sample.truth).all(|(frame, truth)| matches!(truth.wrapping_sub(frame.address), 0 | 1))
}

/// Checks that no frame is wrong and that no root comes early. Gives the share of whole stacks.
fn whole_share(probe: &Probe) -> f64 {
    let (mut unwinder, mut ends) = (Unwinder::new(), HashMap::<_, usize>::new());
    for sample in &probe.samples {
        let (frames, end) = probe.walk(&mut unwinder, sample);
        let is_early = end == End::Root && frames.len() < sample.truth.len();
        assert!(agrees(&frames, sample) && !is_early, "{end:x?} {frames:x?}\n{:x?}", sample.truth);
        let last = probe.locate(frames.last().unwrap().address).map(|place| (place.id, place.offset));
        *ends.entry((end, last)).or_default() += 1;
    }
    println!("ends, by binary and offset: {ends:x?}");
    let whole: usize = ends.iter().filter(|((end, _), _)| *end == End::Root).map(|(_, count)| count).sum();
    whole as f64 / probe.samples.len() as f64
}

fn erase_eh_frame(probe: &Probe) {
    probe.edit_section(".eh_frame", |bytes| bytes.fill(0));
    probe.edit_section(".eh_frame_hdr", |bytes| bytes.fill(0));
}

#[test]
fn every_instruction_unwinds_to_the_root() {
    for flags in [
        &["-fomit-frame-pointer"][..],
        &["-fno-omit-frame-pointer", "-no-pie"],
        &["-O0", "-fcf-protection", "-Wl,-z,ibtplt"],
        &["-static"],
        &["-m32"],
        &["-m32", "-static"],
    ] {
        let Some(probe) = Probe::native(flags) else { return };
        assert_eq!(whole_share(&probe), 1.0, "{flags:?}");
    }
}

#[test]
fn addresses_are_exact_only_where_code_was_interrupted() {
    let Some(probe) = Probe::native(&[]) else { return };
    let mut unwinder = Unwinder::new();
    let exact = |sample: &Sample, unwinder: &mut Unwinder| {
        let (frames, _) = probe.walk(unwinder, sample);
        frames.iter().zip(&sample.truth).filter(|(frame, truth)| frame.address == **truth).count()
    };
    assert_eq!(exact(&probe.samples[0], &mut unwinder), 1);
    let most = probe.samples.iter().map(|sample| exact(sample, &mut unwinder)).max();
    assert_eq!(
        most,
        Some(5),
        "the sample, and a trampoline and an interrupted frame for each of two signals"
    );
}

#[test]
fn eh_frame_needs_no_header() {
    let Some(probe) = Probe::native(&[]) else { return };
    probe.edit_section(".eh_frame_hdr", |bytes| bytes.fill(0));
    assert_eq!(whole_share(&probe), 1.0);
}

#[test]
fn debug_frame_serves_where_eh_frame_does_not() {
    let Some(probe) = Probe::native(&["-DBOTH_SECTIONS", "-g"]) else { return };
    erase_eh_frame(&probe);
    // Only the two instructions of the PLT's header are left without a rule.
    assert!(whole_share(&probe) > 0.99);
}

#[test]
fn frame_pointers_cross_undescribed_code() {
    // At the end of a realigned function, libgcc itself loses a frame of such code.
    let Some(probe) = Probe::native(&["-O0", "-fno-omit-frame-pointer", "-D_Alignas(n)="]) else { return };
    erase_eh_frame(&probe);
    assert!(whole_share(&probe) > 0.5);
    let (frames, _) = probe.walk(&mut Unwinder::new(), &probe.samples[20]);
    assert!(!frames[0].by_frame_pointer && frames[1].by_frame_pointer);
}

#[test]
fn undescribed_code_with_no_frame_pointers_gives_no_wrong_frame() {
    let Some(probe) = Probe::native(&["-fomit-frame-pointer"]) else { return };
    erase_eh_frame(&probe);
    whole_share(&probe);
}

#[test]
fn a_cut_walk_resumes_with_the_next_part_of_the_stack() {
    let Some(probe) = Probe::native(&[]) else { return };
    let mut unwinder = Unwinder::new();
    for sample in probe.samples.iter().step_by(7) {
        let (mut registers, mut frames, mut part) = (sample.registers.clone(), Vec::new(), 0..0);
        let end = loop {
            let (stack, locate) = (probe.stack(sample, part.clone()), |address| probe.locate(address));
            match unwinder.unwind(&mut registers, &stack, locate, |frame| frames.push(*frame)) {
                End::StackCut { address } => {
                    let offset = |address: u64| (address - sample.registers.sp()) as usize;
                    assert!(offset(address) + 8 > part.end);
                    part = offset(registers.sp())..offset(address) + 8;
                }
                end => break end,
            }
        };
        assert_eq!((frames, end), probe.walk(&mut unwinder, sample));
    }
}

#[test]
fn a_walk_ends_with_its_reason() {
    let Some(mut probe) = Probe::native(&[]) else { return };
    let first = |probe: &Probe| {
        let (frames, end) = probe.walk(&mut Unwinder::new(), &probe.samples[0]);
        (frames.len(), end)
    };
    std::fs::remove_file(&probe.program).unwrap();
    assert_eq!(first(&probe), (1, End::NoBinary(Missing::FileNotFound)));
    probe.mappings.retain(|mapping| mapping.path != probe.program);
    assert_eq!(first(&probe), (1, End::NoMapping));
}

#[test]
fn damaged_tables_and_stacks_end_the_walk() {
    let Some(mut probe) = Probe::native(&["-static"]) else { return };
    let mut state = 1_u64;
    let mut damage = |bytes: &mut [u8]| {
        for byte in bytes {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            *byte = if state >> 58 == 0 { (state >> 32) as u8 } else { *byte };
        }
    };
    probe.edit_section(".eh_frame", |bytes| damage(&mut bytes[256..]));
    probe.samples.iter_mut().for_each(|sample| damage(&mut sample.stack));
    let mut unwinder = Unwinder::new();
    let walks = probe.samples.iter().map(|sample| probe.walk(&mut unwinder, sample));
    assert!(walks.filter(|(frames, end)| !frames.is_empty() && *end != End::Root).count() > 100);
}

#[test]
fn registers_follow_the_tasks_abi() {
    let read =
        |arch, abi, mask| Registers::from_sample(arch, abi, mask, 100..).map(|all| (all.ip(), all.sp()));
    assert_eq!(read(Arch::X86_64, 2, 0xff_0fff), Some((108, 107)));
    assert_eq!(read(Arch::X86_64, 6, 0x1c0), Some((102, 101)));
    assert_eq!(read(Arch::Arm64, 2, Arch::Arm64.sample_mask()), Some((132, 131)));
    assert_eq!(read(Arch::Arm64, 1, Arch::Arm64.sample_mask()), Some((132, 113)));
    assert_eq!(read(Arch::S390x, 2, 0x3_ffff_ffff), Some((133, 115)));
    assert_eq!(read(Arch::X86_64, 0, 0xff_0fff), None);
    assert_eq!(read(Arch::X86_64, 2, 0xff), None);
}

#[test]
fn other_architectures_unwind_to_the_root() {
    for (arch, machine, compiler, flags) in [
        (Arch::Arm64, "arm64", "aarch64", &["-mbranch-protection=standard"][..]),
        (Arch::Arm64, "arm64", "aarch64", &["-fomit-frame-pointer"]),
        (Arch::S390x, "s390x", "s390x", &["-fno-omit-frame-pointer"]),
        (Arch::Arm, "armhf", "arm", &["-funwind-tables"]),
    ] {
        let Some(probe) = Probe::in_guest(arch, machine, compiler, flags) else { return };
        // glibc has no table for `start_thread` on 32-bit Arm.
        assert!(whole_share(&probe) >= if arch == Arch::Arm { 0.95 } else { 1.0 }, "{machine}");
    }
}
