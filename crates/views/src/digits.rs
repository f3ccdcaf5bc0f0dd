//! Numbers and padding, appended without `fmt`, which would be most of the time that `script` takes.

use ferf_abi::{hex_digits, short_hex, write_first};

const SPACES: [u8; 32] = [b' '; 32];

#[inline]
pub fn pad(out: &mut Vec<u8>, count: usize) {
    if count <= SPACES.len() {
        write_first(out, &SPACES, count);
    } else {
        out.resize(out.len() + count, b' ');
    }
}

/// Appends text, padded on the left to `width` bytes.
#[inline]
pub fn right_aligned(out: &mut Vec<u8>, text: &str, width: usize) {
    pad(out, width.saturating_sub(text.len()));
    out.extend_from_slice(text.as_bytes());
}

/// Appends text, padded on the right to `width` bytes.
#[inline]
pub fn left_aligned(out: &mut Vec<u8>, text: &str, width: usize) {
    out.extend_from_slice(text.as_bytes());
    pad(out, width.saturating_sub(text.len()));
}

/// As `%*d`.
#[inline]
pub fn decimal(out: &mut Vec<u8>, value: impl itoa::Integer, width: usize) {
    right_aligned(out, itoa::Buffer::new().format(value), width);
}

/// As `%0*u`, for a value that fits.
#[inline]
pub fn zero_padded<const WIDTH: usize>(out: &mut Vec<u8>, mut value: u32) {
    let mut digits = [b'0'; WIDTH];
    for digit in digits.iter_mut().rev() {
        *digit += (value % 10) as u8;
        value /= 10;
    }
    out.extend_from_slice(&digits);
}

/// The 16 bytes of `%16x`.
#[inline]
pub fn hex16(value: u64) -> [u8; 16] {
    // One bit tells a zero from a space.
    let blanks =
        !(u128::MAX >> (8 * ((value | 1).leading_zeros() / 4))) & u128::from_be_bytes([b'0' ^ b' '; 16]);
    (u128::from_be_bytes(hex_digits(value)) ^ blanks).to_be_bytes()
}

/// As `0x%x`.
#[inline]
pub fn hex(out: &mut Vec<u8>, value: u64) {
    out.extend_from_slice(b"0x");
    bare_hex(out, value, 0);
}

/// As `%*x`.
#[inline]
pub fn bare_hex(out: &mut Vec<u8>, value: u64, width: usize) {
    let (digits, count) = short_hex(value);
    pad(out, width.saturating_sub(count));
    write_first(out, &digits, count);
}

/// Seconds, at least five wide, with microseconds or nanoseconds.
#[inline]
pub fn time(out: &mut Vec<u8>, nanoseconds: u64, is_precise: bool) {
    let fraction = (nanoseconds % 1_000_000_000) as u32;
    decimal(out, nanoseconds / 1_000_000_000, 5);
    out.push(b'.');
    if is_precise { zero_padded::<9>(out, fraction) } else { zero_padded::<6>(out, fraction / 1000) }
}

/// `part` as a percentage of `total`.
pub fn percent(part: u64, total: u64) -> f64 {
    if total == 0 { 0.0 } else { 100.0 * part as f64 / total as f64 }
}

/// Near a tie, scaling may have rounded the wrong way, and only exact formatting can tell.
fn rounded(scaled: f64) -> Option<u32> {
    ((0.0..1e9).contains(&scaled) && (scaled.fract() - 0.5).abs() >= 1e-6).then_some((scaled + 0.5) as u32)
}

/// As `%.*f`, for up to six decimals.
pub fn fixed(value: f64, decimals: usize) -> String {
    if value.to_bits() == (value as u64 as f64).to_bits() && value < 1e19 {
        let zeros = &".000000"[..decimals + usize::from(decimals > 0)];
        return [itoa::Buffer::new().format(value as u64), zeros].concat();
    }
    let unit = 10u32.pow(decimals as u32);
    match rounded(value * f64::from(unit)).filter(|_| decimals > 0) {
        Some(rounded) => {
            // The leading 1 keeps the fraction's zeros.
            let (mut whole, mut fraction) = (itoa::Buffer::new(), itoa::Buffer::new());
            [whole.format(rounded / unit), ".", &fraction.format(unit + rounded % unit)[1..]].concat()
        }
        None => format!("{value:.decimals$}"),
    }
}

/// As `%*.2f`, for a percentage.
pub fn hundredths(out: &mut Vec<u8>, value: f64, width: usize) {
    let Some(rounded) = rounded(value * 100.0) else {
        return right_aligned(out, &format!("{value:.2}"), width);
    };
    decimal(out, rounded / 100, width.saturating_sub(3));
    out.push(b'.');
    zero_padded::<2>(out, rounded % 100);
}

#[test]
fn fixed_is_as_the_standard_library_writes_it() {
    let odd = [0.005, 0.125, 2.5, 9.995, 0.049, -1.5, 1e9, 1e19, 2e19, f64::NAN];
    for value in (0..3000).map(|step| f64::from(step) * 0.037).chain(odd) {
        (0..7).for_each(|decimals| assert_eq!(fixed(value, decimals), format!("{value:.decimals$}")));
    }
}
