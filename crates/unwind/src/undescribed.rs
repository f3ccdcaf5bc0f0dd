//! Crosses code that has no call frame information: by its [`Shape`] where it can be read, or else by its record.

use ferf_binaries::LiveCode;
use ferf_disasm::x86::shape::{self, PADDING, Saved, Shape, Window};
use foldhash::HashMap;

use crate::cache::Cache;
use crate::registers::{Content, Reached};
use crate::{Arch, End, Located, Memory, Registers, frame_pointer};

const MAX_SHAPES: usize = 1 << 17;

/// Shapes by object, offset and whether a call returns there. Each has its code, which a runtime may replace.
#[derive(Default)]
pub(crate) struct Shapes(HashMap<(u32, u64, bool), (Window, Shape)>);

/// The sampled process's code.
pub(crate) struct Code<'a, L> {
    pub arch: Arch,
    pub cache: &'a mut Cache,
    pub live: Option<&'a mut LiveCode>,
    pub locate: &'a mut L,
}

impl<'m, L: FnMut(u64) -> Option<Located<'m>>> Code<'_, L> {
    /// Moves `registers` to the caller's frame. After an error they are as they were.
    pub fn cross(
        &mut self,
        registers: &mut Registers,
        stack: &impl Memory,
        shapes: &mut Shapes,
    ) -> Result<(), End> {
        let (is_return, is_generated) =
            (registers.reached != Reached::Interrupted, self.is_generated(registers.ip));
        let is_proven = match self.shape(registers.ip, is_return, shapes) {
            Shape::Record => is_generated || !is_return,
            // A linker puts one function's cold code after another's call that never returns.
            Shape::Plain { size, popped, frame_pointer, assumes_calls } if is_generated || !assumes_calls => {
                return self.cross_plain(registers, stack, (size, popped, frame_pointer));
            }
            Shape::Unsafe if is_generated || !is_return => return Err(End::NoRule),
            _ => false,
        };
        frame_pointer::cross(registers, stack, self, is_proven)
    }

    pub fn is_generated(&mut self, address: u64) -> bool {
        (self.locate)(address).is_some_and(|place| place.is_generated())
    }

    fn cross_plain(
        &mut self,
        registers: &mut Registers,
        stack: &impl Memory,
        (size, popped, saved): (i64, u16, Saved),
    ) -> Result<(), End> {
        let convention = self.arch.convention();
        let sp =
            registers.saved_sp.filter(|_| registers.reached == Reached::FramePointer).unwrap_or(registers.sp);
        let return_slot = sp.wrapping_add_signed(size);
        let ip = stack.read(return_slot, 8)?;
        self.call_before(ip).ok_or(End::NoRule)?;
        let fp = match saved {
            Saved::Unchanged => {
                registers.get(convention.fp, convention, stack).map_or(Content::Unknown, Content::Value)
            }
            Saved::At(slot) => Content::SavedAt(sp.wrapping_add_signed(slot)),
            Saved::Lost => Content::Unknown,
        };
        registers.known = 0;
        registers.set(convention.fp, fp);
        registers.sp = return_slot.wrapping_add(8 + u64::from(popped));
        (registers.ip, registers.return_slot, registers.reached) = (ip, return_slot, Reached::Returned);
        Ok(())
    }

    fn shape(&mut self, ip: u64, is_return: bool, shapes: &mut Shapes) -> Shape {
        let place = (self.arch == Arch::X86_64).then(|| (self.locate)(ip)).flatten();
        let Some((place, code)) = place.and_then(|place| Some((place, self.window(ip)?))) else {
            return Shape::Unknown;
        };
        let key = (place.id, place.offset, is_return);
        if let Some(&(_, shape)) = shapes.0.get(&key).filter(|(known, _)| *known == code) {
            return shape;
        }
        if shapes.0.len() >= MAX_SHAPES {
            shapes.0.clear();
        }
        let shape = shape::at(ip, is_return, |address| self.window(address));
        shapes.0.insert(key, (code, shape));
        shape
    }

    fn window(&mut self, address: u64) -> Option<Window> {
        let (place, mut window, mut len) = ((self.locate)(address)?, [PADDING; size_of::<Window>()], 0);
        let mut append = |bytes: &[u8]| {
            let count = bytes.len().min(window.len() - len);
            window[len..][..count].copy_from_slice(&bytes[..count]);
            len += count;
            len
        };
        match place.info.and_then(|info| info.code_from(place.offset)).filter(|bytes| !bytes.is_empty()) {
            Some(bytes) => _ = append(bytes),
            None => {
                let live = self.live.as_mut().filter(|_| place.is_generated())?;
                let first = append(live.bytes_from(address)?);
                append(live.bytes_from(address.wrapping_add(first as u64)).unwrap_or_default());
            }
        }
        Some(window)
    }
}
