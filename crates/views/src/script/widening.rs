//! perf pads `data_src` to the widest value so far, which only the serial end of the pipeline can know.

use crate::digits::left_aligned;

/// Stands before and after each value. No name can hold it, since it is a control character.
pub const MARK: u8 = 1;
/// perf cuts longer values.
const MAX_WIDTH: usize = 99;

#[derive(Default)]
pub struct Column {
    width: usize,
    padded: Vec<u8>,
}

impl Column {
    pub fn pad(&mut self, text: &[u8]) -> &[u8] {
        self.padded.clear();
        for (index, piece) in text.split(|&byte| byte == MARK).enumerate() {
            if index % 2 == 0 {
                self.padded.extend_from_slice(piece);
            } else {
                self.width = self.width.max(piece.len().min(MAX_WIDTH));
                left_aligned(&mut self.padded, &String::from_utf8_lossy(piece), self.width);
            }
        }
        &self.padded
    }
}
