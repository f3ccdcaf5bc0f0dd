//! Owners of an open event and of its ring, on any host.

use std::sync::Arc;

use ferf_abi::Attr;

use crate::{AuxMemory, Control, Descriptor, Errno, Host, RingMemory, Subject};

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
        Ok(Ring { memory: self.host.map_ring(self.descriptor, pages)?, tail: 0 })
    }

    /// As [`Host::map_aux`].
    pub fn map_aux(
        &self,
        data_pages: usize,
        pages: usize,
        is_overwritten: bool,
    ) -> Result<Box<dyn AuxMemory>, Errno> {
        self.host.map_aux(self.descriptor, data_pages, pages, is_overwritten)
    }

    /// Gives it a filter, in the kernel's syntax.
    pub fn set_filter(&self, filter: &str) -> Result<(), Errno> {
        self.host.set_filter(self.descriptor, filter)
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
}

impl Ring {
    /// Moves every waiting record to `buffer[at..]`, growing it if need be, and returns where they end.
    pub fn drain(&mut self, buffer: &mut Vec<u8>, at: usize) -> usize {
        self.take(|unread| {
            let end = at + unread.size;
            buffer.resize(buffer.len().max(end), 0);
            unread.copy(0, &mut buffer[at..end]);
            end
        })
    }

    /// Shows the waiting records to `read`, and then lets the kernel overwrite them.
    pub fn take<T>(&mut self, read: impl FnOnce(&Unread<'_>) -> T) -> T {
        // A 32-bit kernel's positions wrap at 32 bits, and no ring is that large.
        let head = self.memory.head();
        let size = head.wrapping_sub(self.tail) as u32 as usize;
        let result = read(&Unread { ring: self, size });
        if size != 0 {
            self.tail = head;
            self.memory.release(head);
        }
        result
    }
}

/// The records that wait in a ring.
pub struct Unread<'a> {
    ring: &'a Ring,
    size: usize,
}

impl Unread<'_> {
    /// Their length in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Eight of their bytes.
    pub fn word(&self, offset: usize) -> [u8; 8] {
        let mut word = [0; 8];
        self.copy(offset, &mut word);
        word
    }

    /// Fills `out` with their bytes from `offset` on.
    pub fn copy(&self, offset: usize, out: &mut [u8]) {
        copy_wrapping(&*self.ring.memory, self.ring.tail.wrapping_add(offset as u64), out);
    }
}

/// Fills `out` with a ring's bytes from a position on.
pub(crate) fn copy_wrapping(memory: &(impl RingMemory + ?Sized), position: u64, out: &mut [u8]) {
    let offset = position as usize & (memory.size() - 1);
    let (before_wrap, after_wrap) = out.split_at_mut(out.len().min(memory.size() - offset));
    memory.copy(offset, before_wrap);
    if !after_wrap.is_empty() {
        memory.copy(0, after_wrap);
    }
}
