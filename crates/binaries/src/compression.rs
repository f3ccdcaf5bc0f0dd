//! Expands compressed sections and files. No size that a header merely claims is trusted.

use std::io::Read;

/// Deflate cannot expand its input further than this.
const DEFLATE_MAX_RATIO: usize = 1032;
/// Real sections expand some five times; zstd and xz streams that exceed this ratio are refused.
const MAX_RATIO: u64 = 4096;

/// Expands a zlib stream of exactly `size` bytes.
pub(crate) fn zlib(input: &[u8], size: u64) -> Option<Vec<u8>> {
    let size = usize::try_from(size).ok().filter(|size| size / DEFLATE_MAX_RATIO <= input.len())?;
    let mut output = vec![0; size];
    let (written, status) = zlib_rs::decompress_slice(&mut output, input, zlib_rs::InflateConfig::default());
    (status == zlib_rs::ReturnCode::Ok && written.len() == size).then_some(output)
}

/// Expands zstd frames.
pub(crate) fn zstd(input: &[u8]) -> Option<Vec<u8>> {
    read_bounded(zstd::stream::read::Decoder::with_buffer(input).ok()?, input)
}

/// Expands an xz stream.
pub(crate) fn xz(input: &[u8]) -> Option<Vec<u8>> {
    read_bounded(lzma_rust2::XzReader::new(input, false), input)
}

fn read_bounded(decoder: impl Read, input: &[u8]) -> Option<Vec<u8>> {
    let limit = (input.len() as u64).saturating_mul(MAX_RATIO);
    let mut output = Vec::new();
    decoder.take(limit).read_to_end(&mut output).ok()?;
    ((output.len() as u64) < limit).then_some(output)
}
