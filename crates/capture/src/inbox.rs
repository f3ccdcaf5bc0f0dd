//! Records that another thread adds to a session's.

use std::sync::{Arc, Mutex, PoisonError};

/// Whole records without a time of their own, which go out with the next round. Clones share it.
#[derive(Clone, Default)]
pub struct Inbox(Arc<Mutex<Vec<u8>>>);

impl Inbox {
    /// Adds records.
    pub fn put(&self, records: &[u8]) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).extend_from_slice(records);
    }

    /// Takes those that wait.
    pub fn take(&self) -> Vec<u8> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
