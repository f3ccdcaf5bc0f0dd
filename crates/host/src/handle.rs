//! Owners of an open event and of its ring, on any host.

use std::ops::Range;
use std::sync::Arc;

use ferf_abi::Attr;

use crate::{Control, Descriptor, Errno, Host, RingMemory, Subject};

/// The kernel refuses to make a group whose reading would be longer.
const LONGEST_READING: usize = 16 << 10;

/// An open event, closed when dropped.
pub struct Handle {
    host: Arc<dyn Host>,
    descriptor: Descriptor,
    id: u64,
}

impl Handle {
    /// Opens an event, as a member of `leader`'s group if there is one.
    pub fn open(
        host: &Arc<dyn Host>,
        attr: &Attr,
        subject: &Subject,
        cpu: Option<u32>,
        leader: Option<&Handle>,
    ) -> Result<Self, Errno> {
        let descriptor = host.open_event(attr, subject, cpu, leader.map(Self::descriptor))?;
        let mut handle = Self { host: host.clone(), descriptor, id: 0 };
        handle.id = host.event_id(descriptor)?;
        Ok(handle)
    }

    /// Its number, valid while the handle lives.
    pub fn descriptor(&self) -> Descriptor {
        self.descriptor
    }

    /// The id that its records carry.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Starts, stops or redirects it.
    pub fn control(&self, request: Control) -> Result<(), Errno> {
        self.host.control(self.descriptor, request)
    }

    /// Its counters, for [`ferf_abi::Counters::parse`].
    pub fn read(&self) -> Result<Vec<u8>, Errno> {
        let mut bytes = [0; LONGEST_READING];
        let len = self.host.read_event(self.descriptor, &mut bytes)?;
        Ok(bytes[..len].to_vec())
    }

    /// Gives it a ring of `pages` pages, a power of two.
    pub fn map_ring(&self, pages: usize) -> Result<Ring, Errno> {
        Ok(Ring { memory: self.host.map_ring(self.descriptor, pages)?, tail: 0, stack_room: 0 })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.host.close(self.descriptor);
    }
}

/// The reader of a ring.
pub struct Ring {
    memory: Box<dyn RingMemory>,
    tail: u64,
    stack_room: usize,
}

impl Ring {
    /// Says that every record longer than `room` ends with a stack copy that has this much room. The part that
    /// the kernel left unused is then not moved, and holds whatever the buffer did.
    pub fn skip_unused_stack(&mut self, room: usize) {
        self.stack_room = room;
    }

    /// Moves every waiting record to `buffer[at..]`, growing it if need be, and returns where they end.
    pub fn drain(&mut self, buffer: &mut Vec<u8>, at: usize) -> usize {
        // A 32-bit kernel's positions wrap at 32 bits, and no ring is that large.
        let head = self.memory.head();
        let len = head.wrapping_sub(self.tail) as u32 as usize;
        if len == 0 {
            return at;
        }
        if buffer.len() < at + len {
            buffer.resize(at + len, 0);
        }
        let (out, mut moved, mut end) = (&mut buffer[at..at + len], 0, 0);
        while self.stack_room != 0 && len - end > self.stack_room {
            let [.., low, high] = self.word(end);
            let size = usize::from(u16::from_ne_bytes([low, high])).clamp(8, len - end);
            end += size;
            if let Some(unused) = self.unused_stack(size, end) {
                self.copy(moved, &mut out[moved..unused.start]);
                moved = unused.end;
            }
        }
        self.copy(moved, &mut out[moved..]);
        self.tail = head;
        self.memory.release(head);
        at + len
    }

    /// A stack copy is its room's size, the room, and the size that is used.
    fn unused_stack(&self, record_size: usize, record_end: usize) -> Option<Range<usize>> {
        record_size.checked_sub(self.stack_room + 16)?;
        let room = record_end - 8 - self.stack_room..record_end - 8;
        let [reserved, used] = [room.start - 8, room.end].map(|at| u64::from_ne_bytes(self.word(at)));
        (reserved == self.stack_room as u64 && used < reserved).then(|| room.start + used as usize..room.end)
    }

    fn word(&self, past_tail: usize) -> [u8; 8] {
        let mut word = [0; 8];
        self.copy(past_tail, &mut word);
        word
    }

    fn copy(&self, past_tail: usize, out: &mut [u8]) {
        let size = self.memory.size();
        let offset = (self.tail.wrapping_add(past_tail as u64) % size as u64) as usize;
        let (before_wrap, after_wrap) = out.split_at_mut(out.len().min(size - offset));
        self.memory.copy(offset, before_wrap);
        self.memory.copy(0, after_wrap);
    }
}
