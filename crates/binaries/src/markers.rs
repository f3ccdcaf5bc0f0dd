//! Statically defined tracing: the notes that `<sys/sdt.h>` leaves in a file.

use object::read::elf::NoteIterator;
use object::{Endian, Endianness, elf};

use crate::Image;

/// One place at which a program offers a probe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Marker {
    /// Who offers it.
    pub provider: String,
    /// Its name, which several places may share.
    pub name: String,
    /// The virtual address of its `nop`.
    pub address: u64,
    /// The virtual address of the counter that tells the program whether it is watched.
    pub semaphore: Option<u64>,
    /// Its arguments, each as `SIZE@OPERAND` in the assembler's syntax.
    pub arguments: String,
}

impl Image {
    /// The file's markers, as far as their notes can be read.
    pub fn markers(&self) -> Vec<Marker> {
        let notes = self.elf.data_of(".note.stapsdt").unwrap_or_default();
        let notes = NoteIterator::<elf::FileHeader64<Endianness>>::new(self.elf.endian, 4, notes);
        let notes = notes.into_iter().flatten().map_while(Result::ok);
        notes.filter(|note| note.name() == b"stapsdt").filter_map(|note| self.marker(note.desc())).collect()
    }

    fn marker(&self, note: &[u8]) -> Option<Marker> {
        let (endian, size) = (self.elf.endian, if self.is_64() { 8 } else { 4 });
        let word = |index: usize| match note.get(index * size..)? {
            bytes if self.is_64() => Some(endian.read_u64(*bytes.first_chunk()?)),
            bytes => Some(endian.read_u32(*bytes.first_chunk()?).into()),
        };
        // A tool that moves the file's addresses after the link moves this section, and leaves the notes alone.
        let (base, noted_base) = (self.elf.section(".stapsdt.base"), word(1)?);
        let moved =
            |address: u64| address.wrapping_add(base.map_or(0, |base| base.address.wrapping_sub(noted_base)));
        let mut texts = note.get(3 * size..)?.split(|&byte| byte == 0).map(String::from_utf8_lossy);
        Some(Marker {
            provider: texts.next()?.into(),
            name: texts.next()?.into(),
            arguments: texts.next().unwrap_or_default().into(),
            address: moved(word(0).filter(|&address| address != 0)?),
            semaphore: word(2).filter(|&address| address != 0).map(moved),
        })
    }
}
