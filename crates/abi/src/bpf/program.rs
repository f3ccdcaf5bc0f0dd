//! The kernel's `struct bpf_prog_info`, with the arrays that it points to.

use std::fmt::Write;
use std::ops::Range;

use crate::{ByteOrder, Malformed, Reader, Writer};

// Offsets in the struct.
const ID: usize = 4;
const TAG: usize = 8;
const NAME: usize = 64;
const TYPES_ID: usize = 128;

/// Where the struct describes one of its arrays.
#[derive(Clone, Copy)]
struct Array {
    /// In perf's mask of the arrays that it kept.
    bit: u32,
    pointer: usize,
    count: usize,
    element: Element,
}

#[derive(Clone, Copy)]
enum Element {
    Size(u32),
    SizeAt(usize),
}

const CODE: Array = Array { bit: 0, pointer: 24, count: 16, element: Element::Size(1) };
const ADDRESSES: Array = Array { bit: 3, pointer: 112, count: 104, element: Element::Size(8) };
const SIZES: Array = Array { bit: 4, pointer: 120, count: 108, element: Element::Size(4) };
const FUNCTIONS: Array = Array { bit: 5, pointer: 136, count: 144, element: Element::SizeAt(132) };
const LINES: Array = Array { bit: 6, pointer: 152, count: 148, element: Element::SizeAt(172) };
const LINE_ADDRESSES: Array = Array { bit: 7, pointer: 160, count: 168, element: Element::SizeAt(176) };
const TAGS: Array = Array { bit: 8, pointer: 184, count: 180, element: Element::Size(8) };
const WANTED: [Array; 7] = [CODE, ADDRESSES, SIZES, FUNCTIONS, LINES, LINE_ADDRESSES, TAGS];
/// The counts of the BPF instructions and of the maps, which are not fetched.
const UNWANTED_COUNTS: [usize; 2] = [20, 52];

/// One BPF program: its functions, their machine code and their lines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Program {
    /// The struct. Its pointers are offsets in `arrays`.
    info: Vec<u8>,
    present: u64,
    arrays: Vec<u8>,
    order: ByteOrder,
}

/// One function of a [`Program`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Function {
    /// Its place among the program's functions.
    pub index: usize,
    /// Its first byte.
    pub address: u64,
    /// The length of its code.
    pub size: u32,
    /// The BTF type that bears its name.
    pub type_id: Option<u32>,
    /// The functions' code is stored back to back, wherever they ran.
    code_start: u64,
}

/// The source of the code from an address on. Its texts are offsets among the BTF strings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Line {
    /// The first byte of its code.
    pub address: u64,
    /// The file's path.
    pub file: u32,
    /// What the line says.
    pub text: u32,
    /// The line's number.
    pub number: u32,
}

impl Program {
    /// The struct up to its last array. A perf refuses one that is longer than its own.
    pub const INFO_SIZE: usize = 192;

    /// Asks the running kernel twice: for the sizes of the arrays, and then for their contents.
    ///
    /// `ask` is given the struct, whose pointers lead into the buffer that it is also given.
    pub fn fetch<E>(mut ask: impl FnMut(&mut [u8], &mut [u8]) -> Result<(), E>) -> Result<Self, E> {
        let info = vec![0; Self::INFO_SIZE];
        let mut program = Self { info, present: 0, arrays: Vec::new(), order: ByteOrder::NATIVE };
        ask(&mut program.info, &mut [])?;
        UNWANTED_COUNTS.iter().for_each(|&count| program.info[count..][..4].fill(0));
        let mut size = 0;
        let offsets = WANTED.map(|array| {
            let start = size;
            size += program.shape(array).map_or(0, |(count, each)| (count * each).next_multiple_of(8));
            start
        });
        program.arrays = vec![0; size as usize];
        let point = |info: &mut [u8], base: u64| {
            for (array, offset) in WANTED.iter().zip(offsets) {
                info[array.pointer..][..8].copy_from_slice(&(base + offset).to_ne_bytes());
            }
        };
        let mut request = program.info.clone();
        point(&mut request, program.arrays.as_mut_ptr().expose_provenance() as u64);
        ask(&mut request, &mut program.arrays)?;
        point(&mut program.info, 0);
        // The kernel clears the pointer of an array that it withholds.
        let given = WANTED.iter().filter(|array| request[array.pointer..][..8] != [0; 8]);
        program.present = given.map(|array| 1 << array.bit).sum();
        Ok(program)
    }

    pub(super) fn read(r: &mut Reader<'_>) -> Result<Self, Malformed> {
        let (info_size, arrays_size, present) = (r.u32()?, r.u32()?, r.u64()?);
        let (info, arrays) = (r.bytes(info_size.into())?.to_vec(), r.bytes(arrays_size.into())?.to_vec());
        Ok(Self { info, present, arrays, order: r.order() })
    }

    pub(super) fn write(&self, w: &mut Writer<'_>) {
        w.u32(self.info.len() as u32).u32(self.arrays.len() as u32).u64(self.present);
        w.bytes(&self.info).bytes(&self.arrays);
    }

    /// The number by which BPF_EVENT records know it.
    pub fn id(&self) -> u32 {
        self.field(ID).u32().unwrap_or(0)
    }

    /// The id of its BTF; zero if it has none.
    pub fn types_id(&self) -> u32 {
        self.field(TYPES_ID).u32().unwrap_or(0)
    }

    /// The hash of its instructions.
    pub fn tag(&self) -> &[u8] {
        self.field(TAG).bytes(8).unwrap_or(&[0; 8])
    }

    /// Its functions. It fails if the kernel withheld their addresses.
    pub fn functions(&self) -> Result<Vec<Function>, Malformed> {
        let (mut sizes, mut types) = (self.elements(SIZES)?, self.elements(FUNCTIONS).into_iter().flatten());
        let mut code_end = 0;
        let function = |(index, mut address): (usize, Reader<'_>)| {
            let (size, code_start) = (sizes.next().ok_or(Malformed::Short)?.u32()?, code_end);
            code_end += u64::from(size);
            let type_id = types.next().and_then(|mut info| info.u32().and_then(|_| info.u32()).ok());
            Ok(Function { index, address: address.u64()?, size, type_id, code_start })
        };
        self.elements(ADDRESSES)?.enumerate().map(function).collect()
    }

    /// The name that the kernel gives a function, whose name in the BTF is `declared`.
    pub fn symbol_name(&self, function: &Function, declared: Option<&[u8]>) -> Result<Vec<u8>, Malformed> {
        let name = match declared {
            Some(name) => name,
            None if self.shape(ADDRESSES)?.0 == 1 => self.field(NAME).text(16)?,
            None => b"F",
        };
        let mut prefix = String::from("bpf_prog_");
        let tag = self.elements(TAGS)?.nth(function.index).ok_or(Malformed::Short)?.rest();
        tag.iter().for_each(|byte| _ = write!(prefix, "{byte:02x}"));
        Ok([prefix.as_bytes(), if name.is_empty() { b"" } else { b"_" }, name].concat())
    }

    /// A function's machine code.
    pub fn code(&self, function: &Function) -> Result<&[u8], Malformed> {
        let mut code = Reader::new(self.array(CODE)?, self.order);
        code.bytes(function.code_start)?;
        code.bytes(function.size.into())
    }

    /// The lines of all its functions. There are none where the kernel's compiler does not place them.
    pub fn lines(&self) -> impl Iterator<Item = Line> {
        let [lines, addresses] =
            [LINES, LINE_ADDRESSES].map(|array| self.elements(array).into_iter().flatten());
        let line = |(mut r, mut address): (Reader<'_>, Reader<'_>)| {
            let (_instruction, file, text, place) = (r.u32()?, r.u32()?, r.u32()?, r.u32()?);
            Ok::<_, Malformed>(Line { address: address.u64()?, file, text, number: place >> 10 })
        };
        lines.zip(addresses).flat_map(line)
    }

    fn field(&self, offset: usize) -> Reader<'_> {
        Reader::new(self.info.get(offset..).unwrap_or_default(), self.order)
    }

    /// The number of an array's elements, and the size of each.
    fn shape(&self, array: Array) -> Result<(u64, u64), Malformed> {
        let each = match array.element {
            Element::Size(size) => size,
            Element::SizeAt(offset) => self.field(offset).u32()?,
        };
        Ok((self.field(array.count).u32()?.into(), each.into()))
    }

    fn array(&self, array: Array) -> Result<&[u8], Malformed> {
        let (count, each) = self.shape(array)?;
        if self.present >> array.bit & 1 == 0 && count != 0 {
            return Err(Malformed::Short);
        }
        let mut arrays = Reader::new(&self.arrays, self.order);
        arrays.bytes(if count == 0 { 0 } else { self.field(array.pointer).u64()? })?;
        arrays.bytes(count * each)
    }

    fn elements(&self, array: Array) -> Result<impl Iterator<Item = Reader<'_>>, Malformed> {
        let each = self.shape(array)?.1.max(1) as usize;
        Ok(self.array(array)?.chunks_exact(each).map(|element| Reader::new(element, self.order)))
    }
}

impl Function {
    /// The addresses of its code.
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.size.into())
    }
}
