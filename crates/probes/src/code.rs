//! What a function's instructions say: where each starts, and where the function is left.

use ferf_binaries::Definition;
use ferf_disasm::{Branch, Disassembler, Isa, Syntax, UNKNOWN};

use crate::Subject;

/// One instruction.
pub(crate) struct Step {
    pub address: u64,
    pub branch: Option<Branch>,
    pub target: Option<u64>,
}

impl Subject {
    /// A function's instructions, if its size is known and all of it can be decoded.
    pub(crate) fn steps(&self, function: &Definition) -> Option<Vec<Step>> {
        let (image, isa) = (self.binary.image().ok()?, self.isa().filter(|_| function.size > 0)?);
        let mut bytes = image.bytes_at(function.address, function.size.try_into().ok()?)?;
        let mut disassembler = Disassembler::new(isa, image.is_big_endian(), Syntax::default());
        let (mut address, mut steps) = (function.address, Vec::new());
        while !bytes.is_empty() {
            let instruction = disassembler.decode(bytes, address);
            // The other machines' lengths and branches are known even for an instruction that is not.
            if instruction.mnemonic == UNKNOWN && matches!(isa, Isa::X86_32 | Isa::X86_64) {
                return None;
            }
            steps.push(Step { address, branch: instruction.branch, target: instruction.target });
            (address, bytes) = (address.checked_add(instruction.len as u64)?, bytes.get(instruction.len..)?);
        }
        Some(steps)
    }

    /// Whether the function that holds an address jumps back to it.
    pub(crate) fn starts_loop(&self, address: u64) -> bool {
        let steps = self.function_at(address).and_then(|function| self.steps(&function)).unwrap_or_default();
        steps.iter().any(|step| {
            step.target == Some(address) && step.address >= address && step.branch != Some(Branch::Call)
        })
    }
}
