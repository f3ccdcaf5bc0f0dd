//! Small programs with their packets written out.

use ferf_intel_pt::{BranchFlags, Cause, Config, Errata, Packet};

use crate::packets::bytes_of;
use crate::witness::{Item, Witness};

const START: &str = "psb; tsc 100; mode.exec 64; fup low16 0; psbend";
const NOP: u8 = 0x90;

fn decode_with<'a>(config: Config, code: &'a [u8], packets: &str) -> Witness<'a> {
    Witness::new(0, code).decode(&config, &bytes_of(&format!("{START}; {packets}")), 1)
}

fn decode<'a>(code: &'a [u8], packets: &str) -> Witness<'a> {
    decode_with(Config::default(), code, packets)
}

#[test]
fn a_loop_that_needs_no_packets_ends() {
    for code in [&[0xeb, 0xfe][..], &[0xe8, 0xfb, 0xff, 0xff, 0xff], &[0xeb, 0, NOP, 0xeb, 0, 0xeb, 0xfb]] {
        for packet in ["tnt T", "tip low16 99", "fup low16 99", "tip.pgd suppressed", "ptw 1", "pip cr3=0"] {
            assert_eq!(decode(code, packet).gaps(), [Cause::EndlessLoop], "{packet}");
        }
    }
}

#[test]
fn the_mode_decides_the_lengths() {
    // The move's operand has 4 bytes or 2, and 0x48 is a prefix or `dec`.
    let code = [0xcb, 0xb8, NOP, NOP, NOP, NOP, 0x48, NOP];
    let run = |bits| decode(&code, &format!("mode.exec {bits}; tip low16 1; fup low16 8")).addresses();
    assert_eq!([run(64), run(32), run(16)], [&[0, 1, 6][..], &[0, 1, 6, 7], &[0, 1, 4, 5, 6, 7]]);
}

#[test]
fn decoding_resumes_after_each_kind_of_gap() {
    let code = [0xff, 0xe0, NOP, 0xc3, 0x06, NOP];
    for (packets, cause) in [
        ("tip low16 99; tnt T; tip low16 2", Cause::MissingCode),
        ("tip low16 4; tip low16 2", Cause::BadInstruction),
        ("tip low16 3; tnt T; tip low16 2", Cause::UnknownReturn),
        ("tip low16 3; tnt N; tip low16 2", Cause::Mismatch),
        ("evd type=0 5; cfe type=2 vector=0; tip low16 2", Cause::OutOfPlace),
        ("tip low16 0; ovf; fup low16 2", Cause::Overflow),
        ("tip low16 0; ovf; tip.pgd suppressed; tip.pge low16 2", Cause::Overflow),
        ("tip low16 0; ovf; fup low16 0; tip.pge low16 2", Cause::Overflow),
        (
            "tip low16 0; raw bytes=c9; psb; fup low16 2; psbend",
            Cause::BadPacket(ferf_intel_pt::BadPacket::Unknown),
        ),
    ] {
        let decoded = decode(&code, &format!("{packets}; fup low16 3; tip.pgd suppressed"));
        assert_eq!((decoded.gaps(), decoded.addresses().pop()), (vec![cause], Some(2)), "{packets}");
    }
}

#[test]
fn an_absolute_jump_takes_a_tip() {
    let code = [0xd5, 0, 0xa1, 11, 0, 0, 0, 0, 0, 0, 0, NOP];
    assert_eq!(decode(&code, "tip low16 11; fup low16 12").addresses(), [0, 11]);
}

#[test]
fn far_branches_have_their_kinds() {
    // syscall, vmlaunch, iretq.
    let code = [0x0f, 0x05, 0x0f, 0x01, 0xc2, 0x48, 0xcf];
    let packets = "tip low16 2; pip cr3=0x1000 guest; tip low16 5; fup low16 5; pip cr3=0x2000; tip low16 5;
        mode.tsx abort; fup low16 5; tip low16 5; tip.pgd suppressed";
    let kinds = decode(&code, packets).items.into_iter().filter_map(|(item, state)| match item {
        Item::Branch(branch) => Some((branch.flags - BranchFlags::BRANCH, state.cr3)),
        _ => None,
    });
    let expected = [
        (BranchFlags::TRACE_BEGIN, None),
        (BranchFlags::CALL | BranchFlags::SYSCALL, None),
        (BranchFlags::CALL | BranchFlags::VM_ENTRY, Some(0x1000)),
        (BranchFlags::CALL | BranchFlags::ASYNC | BranchFlags::VM_EXIT, Some(0x2000)),
        (BranchFlags::TX_ABORT, Some(0x2000)),
        (BranchFlags::RETURN | BranchFlags::INTERRUPT | BranchFlags::TRACE_END, Some(0x2000)),
    ];
    assert_eq!(kinds.collect::<Vec<_>>(), expected);
}

#[test]
fn a_sleep_is_placed_between_instructions() {
    let decoded = decode(
        &[NOP; 3],
        "mwait hints=1 extensions=0; exstop fup; fup low16 1; tsc 900; pwrx last=1 deepest=1 wake=1; fup low16 2",
    );
    let items: Vec<_> =
        decoded.items.iter().skip(2).map(|(item, state)| (*item, state.tsc.unwrap())).collect();
    let expected = [
        (Item::Instruction(0), 100),
        (Item::Event(Packet::Mwait { hints: 1, extensions: 0 }, Some(1)), 100),
        (Item::Event(Packet::Exstop { fup: true }, Some(1)), 100),
        (Item::Event(Packet::Pwrx { last: 1, deepest: 1, wake: 1 }, None), 900),
        (Item::Instruction(1), 900),
    ];
    assert_eq!(items, expected);
}

#[test]
fn code_that_changes_with_time_is_read_again() {
    let (old, new) = ([NOP, NOP, 0x75, 0xfc], [0x66, NOP, 0x75, 0xfc]);
    let trace = bytes_of(&format!("{START}; tnt T; tsc 200; tnt T"));
    let decoded = Witness::new(0, &old).patched(150, &new).decode(&Config::default(), &trace, 1);
    assert_eq!(decoded.addresses(), [0, 1, 2, 0, 2]);
}

#[test]
fn time_comes_from_every_clock() {
    let config = Config {
        mtc_period: 9,
        tsc_per_ctc: (5, 2),
        nominal_ratio: 20,
        reference_tsc: 1 << 56,
        ..Config::default()
    };
    let time = |packets: &str| {
        let decoded = decode_with(
            config,
            &[0x75, 0xfe],
            &format!("tsc 1000; tma ctc=0xfe10 fc=2; cbr 40; {packets}; tnt T"),
        );
        decoded.items.last().unwrap().1.tsc.unwrap() - (1 << 56)
    };
    assert_eq!(time("cyc 30"), 1015);
    // The TMA lacks the MTC's top bit, and is 0x10 ticks into its period.
    assert_eq!(time("mtc 0"), 998 + (0x200 - 0x10) * 5 / 2);
    assert_eq!(time("mtc 0x80; mtc 0x80; cyc 8"), 998 + (257 * 0x200 - 0x10) * 5 / 2 + 4);
    assert_eq!(time("cyc 30; tsc 1001"), 1015);
}

#[test]
fn errata_are_undone_on_their_cpus() {
    let vmlaunch = [0x0f, 0x01, 0xc2];
    for (model, code, packets, addresses, gaps) in [
        (
            0x3d,
            &[0x74, 0, 0x74, 0][..],
            "tnt N; mode.tsx abort; fup low16 9; tip.pgd suppressed",
            &[0][..],
            &[][..],
        ),
        (0x5e, &[NOP; 2], "raw bytes=0702f3; fup low16 1; fup low16 2", &[1], &[Cause::Overflow]),
        (0x5e, &vmlaunch, "fup low16 0; tip.pgd suppressed", &[0], &[]),
        (0x55, &[NOP], "raw bytes=02730101010100c9; fup low16 1", &[0], &[]),
    ] {
        let outcome = |errata| {
            let decoded = decode_with(Config { errata, ..Config::default() }, code, packets);
            (decoded.addresses(), decoded.gaps())
        };
        assert_eq!(outcome(Errata::of_cpu(6, model)), (addresses.to_vec(), gaps.to_vec()), "{packets}");
        assert_ne!(outcome(Errata::default()), outcome(Errata::of_cpu(6, model)), "{packets}");
    }
}
