//! A function's bytes as instructions, with names for the addresses in them.

use std::ops::Range;
use std::sync::Arc;

use ferf_abi::printable;
use ferf_binaries::{Code, Encoding, Missing};
use ferf_disasm::{Branch, Disassembler, Isa, OutsideError, Syntax, UNKNOWN};
use foldhash::HashMap;

use super::{AnnotationSpec, Callees, HotFunction, NoListing, Place};
use crate::{Frame, Object, Weight};

/// No architecture has a longer instruction.
const LONGEST_INSTRUCTION: u64 = 16;

/// A name for an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    /// The printable name of the symbol that covers it.
    pub name: Arc<str>,
    /// Its distance from that symbol's start.
    pub offset: u64,
}

/// An address in an instruction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// The address, unless the loader has yet to fill it in.
    pub address: Option<u64>,
    /// What is there, if that is known.
    pub label: Option<Label>,
    /// The number of the function's own instruction that is there.
    pub instruction: Option<usize>,
}

/// One instruction of an [`super::Annotation`], or bytes that are none.
#[derive(Clone, Debug, Default)]
pub struct Instruction {
    /// Its place in the function's bytes.
    pub bytes: Range<usize>,
    /// Its name with any prefixes; `.byte` if it is not known, and `.word` for a constant.
    pub mnemonic: String,
    /// Its operands, less the `target`, which belongs right after them.
    pub operands: String,
    /// What kind of branch it is.
    pub branch: Option<Branch>,
    /// Where a direct branch leads.
    pub target: Option<Box<Target>>,
    /// An address that its operands give only as a distance.
    pub reference: Option<Box<Target>>,
    /// Whether one of the function's own jumps leads here.
    pub is_jumped_to: bool,
    /// Its places in the source, from the function itself to the innermost inlined one.
    pub source: Option<Arc<[Place]>>,
    /// For each event; empty if it has no samples.
    pub(super) weights: Vec<Weight>,
}

impl Instruction {
    /// The samples of one event that fell on it.
    pub fn weight(&self, event: usize) -> Weight {
        self.weights.get(event).copied().unwrap_or_default()
    }

    /// Whether the disassembler did not know these bytes.
    pub fn is_unknown(&self) -> bool {
        self.mnemonic == UNKNOWN
    }
}

/// Decodes the instructions of some code, whose parts may be in two instruction sets.
pub(super) struct Reader<'a> {
    code: &'a Code<'a>,
    syntax: Syntax,
    /// For plain code and for Thumb.
    disassemblers: [Option<Disassembler>; 2],
}

impl<'a> Reader<'a> {
    pub fn new(code: &'a Code<'a>, syntax: Syntax) -> Self {
        Self { code, syntax, disassemblers: [None, None] }
    }

    /// The instruction that starts at `start`, and ends by `limit`. `None` on an unknown machine.
    pub fn read(&mut self, start: usize, limit: usize) -> Option<Instruction> {
        let (code, machine) = (self.code, self.code.machine);
        let (encoding, end) = code.encoding_at(start);
        let bytes = code.bytes.get(start..end.min(limit)).filter(|bytes| !bytes.is_empty())?;
        if encoding == Encoding::Data {
            return Some(constant(bytes, start, machine.is_big_endian));
        }
        let is_thumb = encoding == Encoding::Thumb;
        let isa = Isa::of_elf(machine.elf_machine, machine.is_64, is_thumb)?;
        let disassembler = self.disassemblers[usize::from(is_thumb)]
            .get_or_insert_with(|| Disassembler::new(isa, machine.is_big_endian, self.syntax));
        let decoded = disassembler.decode(bytes, code.address.wrapping_add(start as u64));
        let unnamed = |address| Box::new(Target { address: Some(address), label: None, instruction: None });
        Some(Instruction {
            bytes: start..start + decoded.len,
            mnemonic: decoded.mnemonic.into(),
            operands: decoded.operands.into(),
            branch: decoded.branch,
            target: decoded.target.map(unnamed),
            reference: decoded.reference.map(unnamed),
            ..Instruction::default()
        })
    }
}

fn constant(bytes: &[u8], start: usize, is_big_endian: bool) -> Instruction {
    let (len, mnemonic) = match bytes.len() {
        4.. if start.is_multiple_of(2) => (4, ".word"),
        2.. if start.is_multiple_of(2) => (2, ".short"),
        _ => (1, ".char"),
    };
    let byte = |index: usize| u32::from(bytes[if is_big_endian { index } else { len - 1 - index }]);
    let value = (0..len).fold(0, |value, index| value << 8 | byte(index));
    let operands = format!("0x{value:0digits$x}", digits = 2 * len);
    Instruction { bytes: start..start + len, mnemonic: mnemonic.into(), operands, ..Instruction::default() }
}

/// All the instructions of some code, of which those at the sorted indices `sampled` are known to have run.
pub(super) fn decode(
    code: &Code<'_>,
    sampled: &[usize],
    spec: &AnnotationSpec,
) -> Result<Vec<Instruction>, NoListing> {
    let mut reader = Reader::new(code, spec.syntax);
    if let Some(objdump) = &spec.objdump {
        return reworded(&mut reader, objdump);
    }
    let (mut instructions, mut start, len) = (Vec::new(), 0, code.bytes.len());
    // After unknown bytes, x86 code may be read out of step; a sample shows where an instruction starts.
    let mut limit = len;
    while start < len {
        limit = if limit <= start { len } else { limit };
        let instruction =
            reader.read(start, limit).ok_or(NoListing::UnknownMachine(code.machine.elf_machine))?;
        if instruction.is_unknown() && instruction.bytes.len() == 1 {
            limit = sampled.get(sampled.partition_point(|&index| index <= start)).map_or(len, |&next| next);
        }
        start = instruction.bytes.end;
        instructions.push(instruction);
    }
    Ok(instructions)
}

/// The instructions as an outside disassembler bounds and words them.
fn reworded(reader: &mut Reader<'_>, objdump: &std::path::Path) -> Result<Vec<Instruction>, NoListing> {
    let (code, len) = (reader.code, reader.code.bytes.len());
    let addresses = code.address..code.address.saturating_add(len as u64);
    let is_x86 =
        matches!(Isa::of_elf(code.machine.elf_machine, true, false), Some(Isa::X86_32 | Isa::X86_64));
    let syntax = if is_x86 { reader.syntax } else { Syntax::default() };
    let lines = code
        .with_file(|file| ferf_disasm::run_objdump(objdump, file, addresses, syntax))
        .map_err(OutsideError::NotRun)??;
    let index = |address: u64| (address - code.address) as usize;
    let ends = lines.iter().skip(1).map(|(address, _)| index(*address)).chain([len]);
    let reword = |((address, text), end): (&(u64, String), usize)| {
        let own = reader.read(index(*address), end).unwrap_or_default();
        let text = printable(text.as_bytes());
        let (mnemonic, mut operands) = text.split_once(' ').unwrap_or((&text, ""));
        // Its comment and its name for a target give way to ours.
        let mut cut = |target: Option<Box<Target>>, lead: &[char]| {
            let target = target?;
            let before = &operands[..operands.find(" <").unwrap_or(operands.len())];
            let before = before.strip_suffix(&format!("{:x}", target.address?))?;
            operands = before.strip_suffix("0x").unwrap_or(before).trim_end_matches(lead);
            Some(target)
        };
        let (reference, target) = (cut(own.reference, &['#', ' ']), cut(own.target, &[]));
        let (bytes, mnemonic, operands) = (index(*address)..end, mnemonic.into(), operands.into());
        Instruction { bytes, mnemonic, operands, target, reference, ..own }
    };
    Ok(lines.iter().zip(ends).map(reword).collect())
}

/// Names the addresses in a function's instructions, and marks the ends of its jumps.
pub(super) fn link(
    instructions: &mut [Instruction],
    code: &Code<'_>,
    function: &HotFunction<'_>,
    callees: &Callees,
) {
    let starts: Vec<usize> = instructions.iter().map(|instruction| instruction.bytes.start).collect();
    let shift = code.address.wrapping_sub(function.offsets().start);
    let (mut labels, mut jumped_to) = (HashMap::default(), Vec::new());
    let mut name = |target: &mut Target, address: u64| {
        let index = address.wrapping_sub(code.address);
        if index < code.bytes.len() as u64 {
            target.label = Some(Label { name: function.name.clone(), offset: index });
            target.instruction = starts.binary_search(&(index as usize)).ok();
        } else {
            let find =
                || label(function.object, address, shift).or_else(|| callees.label(function.object, address));
            target.label = labels.entry(address).or_insert_with(find).clone();
        }
    };
    for instruction in &mut *instructions {
        let next = code.unlinked.partition_point(|(index, _)| *index < instruction.bytes.start);
        if let Some((_, symbol)) = code.unlinked.get(next).filter(|(index, _)| *index < instruction.bytes.end)
        {
            let label = Some(Label { name: printable(symbol.as_bytes()).into(), offset: 0 });
            let slot = if instruction.target.is_some() {
                &mut instruction.target
            } else {
                &mut instruction.reference
            };
            *slot = Some(Box::new(Target { address: None, label, instruction: None }));
        }
        for target in instruction.target.iter_mut().chain(&mut instruction.reference) {
            target.address.into_iter().for_each(|address| name(target, address));
        }
        let jump = instruction.target.as_ref().filter(|_| instruction.branch != Some(Branch::Call));
        jumped_to.extend(jump.and_then(|target| target.instruction));
    }
    jumped_to.into_iter().for_each(|index| instructions[index].is_jumped_to = true);
}

fn label(object: &Object, address: u64, shift: u64) -> Option<Label> {
    let (name, offset) = object.binary()?.label(address, address.wrapping_sub(shift))?;
    Some(Label { name: printable(name.as_bytes()).into(), offset })
}

/// The bytes of the instruction at a frame, and that instruction with its addresses named.
pub fn instruction_at(frame: Frame<'_>) -> Result<(Vec<u8>, Instruction), NoListing> {
    let object = frame.object.ok_or(NoListing::NoCode(crate::Unnamed::Unmapped))?;
    let code = object
        .code(frame.offset..frame.offset.saturating_add(LONGEST_INSTRUCTION))
        .map_err(NoListing::NoCode)?;
    let mut instruction = Reader::new(&code, Syntax::default()).read(0, usize::MAX).ok_or(Missing::NoCode)?;
    let shift = code.address.wrapping_sub(frame.offset);
    for target in instruction.target.iter_mut().chain(&mut instruction.reference) {
        target.address =
            target.address.filter(|_| code.unlinked.iter().all(|(at, _)| *at >= instruction.bytes.end));
        target.label = target.address.and_then(|address| label(object, address, shift));
    }
    Ok((code.bytes[instruction.bytes.clone()].to_vec(), instruction))
}
