//! The branches of each instruction set but x86, from their encodings.

use crate::Branch::{self, Call, Conditional, Jump, Return};

/// A branch's kind and, if it is direct, the distance from its own address to its target.
type Found = Option<(Branch, Option<i64>)>;

/// The `count` bits of `word` from bit `low` up.
fn bits(word: u32, low: u32, count: u32) -> u32 {
    word >> low & ((1 << count) - 1)
}

/// The low `count` bits as a signed number.
fn signed(value: u32, count: u32) -> i64 {
    (i64::from(value) << (64 - count)) >> (64 - count)
}

/// Joins fields of `word`, each a lowest bit and a width, the most significant first, into a signed number.
fn gather(word: u32, fields: &[(u32, u32)]) -> i64 {
    let value = fields.iter().fold(0, |value, &(low, count)| value << count | bits(word, low, count));
    signed(value, fields.iter().map(|(_, count)| count).sum())
}

fn direct(kind: Branch, distance: i64) -> Found {
    Some((kind, Some(distance)))
}

pub(crate) fn arm64(word: u32) -> Found {
    match word >> 24 {
        0x14..=0x17 => direct(Jump, 4 * signed(word, 26)),
        0x94..=0x97 => direct(Call, 4 * signed(word, 26)),
        0x54 | 0x34 | 0x35 | 0xb4 | 0xb5 => direct(Conditional, 4 * signed(word >> 5, 19)),
        0x36 | 0x37 | 0xb6 | 0xb7 => direct(Conditional, 4 * signed(word >> 5, 14)),
        0xd6 | 0xd7 if bits(word, 16, 5) == 31 => match bits(word, 21, 3) {
            0 => Some((Jump, None)),
            1 => Some((Call, None)),
            _ => Some((Return, None)),
        },
        _ => None,
    }
}

pub(crate) fn arm(word: u32) -> Found {
    let condition = word >> 28;
    let jump = if condition == 14 { Jump } else { Conditional };
    if bits(word, 25, 3) == 0b101 {
        let (distance, links) = (8 + 4 * signed(word, 24), bits(word, 24, 1));
        return match (condition, links) {
            (15, half) => direct(Call, distance + 2 * i64::from(half)),
            (_, 1) => direct(Call, distance),
            _ => direct(jump, distance),
        };
    }
    let kind = match word & 0x0fff_ffff {
        _ if condition == 15 => return None,
        // bx lr; mov pc, lr; pop {pc}
        0x012f_ff1e | 0x01a0_f00e | 0x049d_f004 => Return,
        0x012f_ff10..=0x012f_ff1f => jump,
        0x012f_ff30..=0x012f_ff3f => Call,
        // ldm with pc
        rest if rest & 0x0e10_8000 == 0x0810_8000 => Return,
        // ldr pc; add pc; mov pc
        rest if rest & 0x0c50_f000 == 0x0410_f000 && rest & 0x0200_0010 != 0x0200_0010 => jump,
        rest if matches!(rest & 0x0df0_f000, 0x0080_f000 | 0x01a0_f000) => jump,
        _ => return None,
    };
    Some((kind, None))
}

pub(crate) fn narrow_thumb(half: u32) -> Found {
    match half {
        0xd000..=0xddff => direct(Conditional, 4 + 2 * signed(half, 8)),
        0xe000..=0xe7ff => direct(Jump, 4 + 2 * signed(half, 11)),
        // cbz and cbnz
        _ if half & 0xf500 == 0xb100 => {
            direct(Conditional, 4 + 2 * i64::from(bits(half, 9, 1) << 5 | bits(half, 3, 5)))
        }
        0x4770 | 0x46f7 | 0xbd00..=0xbdff => Some((Return, None)),
        0x4700..=0x477f => Some((Jump, None)),
        0x4780..=0x47ff => Some((Call, None)),
        // add pc; mov pc
        _ if half & 0xfd87 == 0x4487 => Some((Jump, None)),
        _ => None,
    }
}

pub(crate) fn wide_thumb(first: u32, second: u32, address: u64) -> Found {
    let word = first << 16 | second;
    if word & 0xf800_8000 == 0xf000_8000 {
        // Two bits of a long distance are stored inverted unless it is negative.
        let long = if bits(word, 26, 1) == 1 { word } else { word ^ 0x2800 };
        let long = 4 + 2 * gather(long, &[(26, 1), (13, 1), (11, 1), (16, 10), (0, 11)]);
        return match second & 0x5000 {
            0x5000 => direct(Call, long),
            0x4000 => direct(Call, long - (address & 2) as i64),
            0x1000 => direct(Jump, long),
            _ if bits(word, 23, 3) == 7 => None,
            _ => direct(Conditional, 4 + 2 * gather(word, &[(26, 1), (11, 1), (13, 1), (16, 6), (0, 11)])),
        };
    }
    if word == 0xf85d_fb04 || word & 0xffff_8000 == 0xe8bd_8000 {
        return Some((Return, None));
    }
    // tbb, tbh; ldr pc
    (word & 0xfff0_ffe0 == 0xe8d0_f000 || word & 0xff70_f000 == 0xf850_f000).then_some((Jump, None))
}

/// `word` is the first four bytes, padded with zeroes, and `last` the fifth and sixth.
pub(crate) fn s390(word: u32, last: u32) -> Found {
    let (mask, minor) = (bits(word, 20, 4), bits(word, 16, 4));
    let (short, long) = (2 * signed(word, 16), 2 * signed(word << 16 | last, 32));
    // With no bit of its mask set, a branch is a no-op.
    let masked = (mask != 0).then_some(if mask == 15 { Jump } else { Conditional });
    match (word >> 24, minor) {
        (0xa7, 4) => direct(masked?, short),
        (0xc0, 4) => direct(masked?, long),
        (0xa7, 5) => direct(Call, short),
        (0xc0, 5) => direct(Call, long),
        (0xa7, 6 | 7) | (0x84 | 0x85, _) => direct(Conditional, short),
        (0xcc, 6) => direct(Conditional, long),
        (0xec, _) if matches!(last & 0xff, 0x44 | 0x45 | 0x64 | 0x65 | 0x76 | 0x77 | 0x7c..=0x7f) => {
            direct(Conditional, short)
        }
        (0x07, 14) => masked.map(|_| (Return, None)),
        (0x07, 1..) | (0x47, _) => Some((masked?, None)),
        (0x0d, 1..) | (0x4d, _) => Some((Call, None)),
        _ => None,
    }
}

pub(crate) fn power(word: u32, address: u64) -> Found {
    let (opcode, links) = (word >> 26, word & 1 == 1);
    let is_certain = opcode == 18 || bits(word, 21, 5) & 0x14 == 0x14;
    let kind = match (links, is_certain) {
        (true, _) => Call,
        (_, true) => Jump,
        _ => Conditional,
    };
    let origin = if word & 2 == 0 { 0 } else { address as i64 };
    match (opcode, bits(word, 1, 10)) {
        (18, _) => direct(kind, signed(word & !3, 26).wrapping_sub(origin)),
        (16, _) => direct(kind, signed(word & !3, 16).wrapping_sub(origin)),
        (19, 16) if !links => Some((Return, None)),
        (19, 16 | 528 | 560) => Some((kind, None)),
        _ => None,
    }
}

pub(crate) fn risc_v(word: u32, is_32_bit: bool) -> Found {
    let register = bits(word, 7, 5);
    let through = |base: u32, links: bool| match (base, links) {
        (_, true) => Some((Call, None)),
        (1, _) => Some((Return, None)),
        _ => Some((Jump, None)),
    };
    let compressed_jump =
        || 2 * gather(word, &[(12, 1), (8, 1), (9, 2), (6, 1), (7, 1), (2, 1), (11, 1), (3, 3)]);
    match (word & 3, bits(word, 13, 3)) {
        (1, 5) => direct(Jump, compressed_jump()),
        (1, 1) if is_32_bit => direct(Call, compressed_jump()),
        (1, 6 | 7) => direct(Conditional, 2 * gather(word, &[(12, 1), (5, 2), (2, 1), (10, 2), (3, 2)])),
        (2, 4) if register != 0 && bits(word, 2, 5) == 0 => through(register, bits(word, 12, 1) == 1),
        _ => match word & 0x7f {
            0x6f => direct(
                if register == 0 { Jump } else { Call },
                2 * gather(word, &[(31, 1), (12, 8), (20, 1), (21, 10)]),
            ),
            0x63 => direct(Conditional, 2 * gather(word, &[(31, 1), (7, 1), (25, 6), (8, 4)])),
            0x67 => through(bits(word, 15, 5), register != 0),
            _ => None,
        },
    }
}
