//! One worker's texts of tracepoints and of their fields, each printed once for the same raw bytes.

use crate::intern::SliceInterner;
use crate::{Dimension, SampleContext, Tracepoints};

/// Beyond this many, raw bytes seldom repeat.
const MOST_REMEMBERED: usize = 1 << 15;

#[derive(Default)]
pub(super) struct TraceTexts {
    pub texts: SliceInterner<u8>,
    /// Raw bytes with their event and slot, and the number of the text of each.
    seen: SliceInterner<u8>,
    numbers: Vec<u32>,
    scratch: Vec<u8>,
}

impl TraceTexts {
    /// The number of a sample's text under the dimension that has this slot in the profile.
    pub fn number(
        &mut self,
        tracepoints: &Tracepoints,
        (slot, dimension): (usize, Dimension),
        context: &SampleContext<'_, '_>,
    ) -> u32 {
        if self.numbers.len() == MOST_REMEMBERED {
            (self.seen, self.numbers) = Default::default();
        }
        self.scratch.clear();
        self.scratch.extend_from_slice(context.sample.raw);
        self.scratch.extend_from_slice(&((slot as u64) << 32 | context.index as u64).to_ne_bytes());
        if let Some(&number) = self.numbers.get(self.seen.intern(&self.scratch) as usize) {
            return number;
        }
        self.scratch.clear();
        match dimension {
            Dimension::Field(keys) => keys[context.index]
                .iter()
                .for_each(|key| tracepoints.print_field(context, key, &mut self.scratch)),
            _ => tracepoints.print(context, &mut self.scratch),
        }
        let number = self.texts.intern(&self.scratch);
        self.numbers.push(number);
        number
    }
}
