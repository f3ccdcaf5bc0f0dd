//! Packets as bytes and as text.

use fastrand::Rng;
use ferf_intel_pt::listing::{BadLine, assemble, list};
use ferf_intel_pt::{BadPacket, PSB, Parser, find_psb};

pub fn bytes_of(listing: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    for line in listing.split(['\n', ';']) {
        assemble(line, &mut bytes).unwrap_or_else(|error| panic!("{line}: {error}"));
    }
    bytes
}

fn listing_of(bytes: &[u8]) -> String {
    let mut text = Vec::new();
    list(bytes, &mut text).unwrap();
    String::from_utf8(text).unwrap()
}

/// Laid out from the tables in Intel's manual.
const PACKETS: &[(&str, &[u8])] = &[
    ("psb", &PSB),
    ("pad", &[0]),
    ("tnt TNT", &[0b0001_1010]),
    ("tnt.long TTTTTTTTN", &[2, 0xa3, 0xfe, 3, 0, 0, 0, 0]),
    ("tip low16 0x1234", &[0x2d, 0x34, 0x12]),
    ("tip.pge low32 0x12345678", &[0x51, 0x78, 0x56, 0x34, 0x12]),
    ("tip.pgd suppressed", &[1]),
    ("fup extended48 0x60504030201", &[0x7d, 1, 2, 3, 4, 5, 6]),
    ("fup low48 0x60504030201", &[0x9d, 1, 2, 3, 4, 5, 6]),
    ("tip full 0x807060504030201", &[0xcd, 1, 2, 3, 4, 5, 6, 7, 8]),
    ("mode.exec 64 if", &[0x99, 5]),
    ("mode.exec 32", &[0x99, 2]),
    ("mode.tsx abort", &[0x99, 0x22]),
    ("pip cr3=0x1a2b000 guest", &[2, 0x43, 1, 0x2b, 0x1a, 0, 0, 0]),
    ("vmcs 0x504030201000", &[2, 0xc8, 1, 2, 3, 4, 5]),
    ("psbend", &[2, 0x23]),
    ("ovf", &[2, 0xf3]),
    ("tracestop", &[2, 0x83]),
    ("tsc 0x7060504030201", &[0x19, 1, 2, 3, 4, 5, 6, 7]),
    ("tma ctc=0x201 fc=0x103", &[2, 0x73, 1, 2, 0, 3, 1]),
    ("mtc 0x7", &[0x59, 7]),
    ("cyc 0x1f", &[0xfb]),
    ("cyc 0x1021", &[0x0f, 3, 2]),
    ("cbr 0x18", &[2, 3, 0x18, 0]),
    ("mnt 0x1", &[2, 0xc3, 0x88, 1, 0, 0, 0, 0, 0, 0, 0]),
    ("ptw 0x1", &[2, 0x12, 1, 0, 0, 0]),
    ("ptw 0x1 wide fup", &[2, 0xb2, 1, 0, 0, 0, 0, 0, 0, 0]),
    ("exstop fup", &[2, 0xe2]),
    ("mwait hints=0x20 extensions=0x1", &[2, 0xc2, 0x20, 0, 0, 0, 1, 0, 0, 0]),
    ("pwre state=2 substate=1 hardware", &[2, 0x22, 0x80, 0x21]),
    ("pwrx last=1 deepest=5 wake=0x4", &[2, 0xa2, 0x15, 4, 0, 0, 0]),
    ("bbp type=0x4", &[2, 0x63, 0x84]),
    ("bip id=0x1 0x9", &[0x0c, 9, 0, 0, 0]),
    ("bep", &[2, 0x33]),
    ("tnt TN", &[0x0c]),
    ("evd type=0x2 0x1", &[2, 0x53, 2, 1, 0, 0, 0, 0, 0, 0, 0]),
    ("cfe type=0x1 vector=0xe fup", &[2, 0x13, 0x81, 14]),
    ("trig 0x3 instructions=2 fup", &[0xd9, 0xc0, 3, 2, 0]),
];

#[test]
fn every_packet_has_the_bytes_of_the_manual() {
    let mut parser = Parser::default();
    for &(text, bytes) in PACKETS {
        assert_eq!(bytes_of(text), bytes, "{text}");
        for len in 0..bytes.len() {
            assert_eq!({ parser }.parse(&bytes[..len]), Err(BadPacket::Cut), "{text}");
        }
        let (packet, len) = parser.parse(bytes).unwrap();
        assert_eq!((packet.to_string().as_str(), len), (text, bytes.len()));
    }
}

#[test]
fn any_bytes_come_back_from_their_listing() {
    for seed in 0..1000 {
        let (mut rng, mut bytes) = (Rng::with_seed(seed), Vec::new());
        for _ in 0..rng.u32(..40) {
            let start = bytes.len();
            bytes.extend(if rng.u8(..6) == 0 { &PSB } else { PACKETS[rng.usize(..PACKETS.len())].1 });
            if rng.bool() {
                let kept = rng.usize(start..bytes.len());
                rng.fill(&mut bytes[kept..]);
            }
        }
        assert_eq!(bytes_of(&listing_of(&bytes)), bytes, "seed {seed}");
    }
}

#[test]
fn a_psb_is_found_after_a_payload_that_looks_like_its_start() {
    assert_eq!(find_psb(&bytes_of("tip low32 0x82028202; psb; psbend"), 0), Some(5));
    assert_eq!(find_psb(&bytes_of("pad; psb; psb"), 0), Some(1));
}

#[test]
fn a_line_that_would_give_other_bytes_is_refused() {
    let refusal = |line| assemble(line, &mut Vec::new()).unwrap_err();
    for line in [
        "tip low16 0x10000",
        "pip cr3=0x1001",
        "mtc 256",
        "tsc 0x100000000000000",
        "bip id=32 1",
        "pwre state=16 substate=0",
    ] {
        assert_eq!(refusal(line), BadLine::Range, "{line}");
    }
    assert_eq!(refusal("cbr 2 bytes=02030101"), BadLine::Bytes);
    assert_eq!(refusal("psb 1"), BadLine::Extra("1".into()));
    assert_eq!(refusal("10 jump"), BadLine::Name("jump".into()));
    assert!(matches!(refusal("tnt TTTTTTT"), BadLine::Expected(_)));
}
