//! Writes a sample with user frames of our own in its call chain.

use ferf_abi::{Attr, ByteOrder, Sample, Words, Writer, context};

use crate::GAP;

/// The most frames that are stored. A record must fit in 64 KB, with room for its other fields.
const MAX_FRAMES: usize = 7000;
/// The outermost frames that a deeper stack keeps, after a gap.
const OUTER_FRAMES: usize = 1000;

#[derive(Default)]
pub(super) struct Chain {
    /// The user frames, as they are stored.
    pub frames: Vec<u64>,
    bytes: Vec<u8>,
}

impl Chain {
    /// Whether the frames are too many to store.
    pub fn overflows(&self) -> bool {
        self.frames.len() > MAX_FRAMES
    }

    /// Appends the sample, with its kernel frames and then ours.
    pub fn write(&mut self, sample: &Sample<'_>, stored: &Attr, order: ByteOrder, out: &mut Vec<u8>) {
        if self.overflows() {
            self.frames.splice(MAX_FRAMES - OUTER_FRAMES..self.frames.len() - OUTER_FRAMES, [GAP]);
        }
        let Self { frames, bytes } = self;
        // The stack copy's room goes to the frames, so this fails only where other fields fill the record.
        for room in [frames.len(), 0] {
            bytes.clear();
            let kernel = sample.callchain.iter().take_while(|&word| word != context::USER);
            let user = (room > 0).then_some(context::USER).into_iter().chain(frames[..room].iter().copied());
            kernel.chain(user).fold(&mut Writer::new(bytes, order), Writer::u64);
            if (Sample { callchain: Words::new(bytes, order), ..*sample }).write(stored, order, out) {
                break;
            }
        }
    }
}
