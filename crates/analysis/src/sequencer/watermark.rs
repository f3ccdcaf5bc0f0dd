//! How we learn that no record older than some time can follow.

use ferf_abi::{Chunk, Source};

#[derive(Debug, Default)]
pub(super) struct Watermark {
    /// Every record up to this time has been seen.
    time: u64,
    /// The newest time at the end of the last round, if a round has ended.
    newest_at_last_round: Option<u64>,
    /// For each chunk, the oldest time in all those after it.
    oldest_ahead: Option<Vec<u64>>,
}

impl Watermark {
    pub fn time(&self) -> u64 {
        self.time
    }

    pub fn raise(&mut self, time: u64) {
        self.time = self.time.max(time);
    }

    /// A round is one pass over the rings, so what the next pass brings is newer than all of the one before.
    pub fn finish_round(&mut self, newest: u64) {
        let safe = self.newest_at_last_round.replace(newest);
        self.raise(safe.unwrap_or(0));
    }

    pub fn finish_chunk(&mut self, index: usize) {
        let oldest = self.oldest_ahead.as_ref().and_then(|oldest| oldest.get(index));
        self.raise(oldest.map_or(0, |oldest| oldest - 1));
    }

    /// Whether there is no way yet to raise the watermark.
    pub fn is_stuck(&self) -> bool {
        self.newest_at_last_round.is_none() && self.oldest_ahead.is_none()
    }

    /// Reads a source that has no rounds a second time, to learn what lies ahead of each chunk.
    pub fn look_ahead(&mut self, source: &dyn Source) {
        let mut oldest: Vec<u64> = Vec::new();
        if let Some(mut again) = source.reopen() {
            let (description, mut chunk) = (source.description(), Chunk::default());
            while again.fill(&mut chunk) == Ok(true) {
                let times =
                    chunk.records(description.order).map(|(_, record)| description.events.time(&record));
                oldest.push(times.filter(|&time| time != 0).min().unwrap_or(u64::MAX));
            }
        }
        // The last chunk's entry stays short of the end, in case the file has grown.
        let mut ahead = oldest.iter().copied().filter(|&time| time != u64::MAX).max().unwrap_or(1);
        for time in oldest.iter_mut().rev() {
            (*time, ahead) = (ahead, ahead.min(*time));
        }
        self.oldest_ahead = Some(oldest);
    }
}
