//! Evaluates the DWARF expressions of PLT stubs, realigned stacks and signal trampolines.

use gimli::{Encoding, Evaluation, EvaluationResult, EvaluationStorage, Format, Location, Piece, Value};

use crate::dwarf::{Bytes, byte_order};
use crate::{End, Memory, Registers};

/// Real expressions have about ten operations, and no loops.
const MAX_OPERATIONS: u32 = 256;

/// Keeps an evaluation off the heap.
struct Inline;

impl<'a> EvaluationStorage<Bytes<'a>> for Inline {
    type Stack = [Value; 16];
    type ExpressionStack = [(Bytes<'a>, Bytes<'a>); 0];
    type Result = [Piece<Bytes<'a>>; 1];
}

pub(crate) fn evaluate(
    code: &[u8],
    cfa: Option<u64>,
    registers: &Registers,
    stack: &impl Memory,
) -> Result<u64, End> {
    let (arch, convention) = (registers.arch, registers.arch.convention());
    let encoding = Encoding { address_size: convention.word, format: Format::Dwarf32, version: 4 };
    let mut evaluation =
        Evaluation::<_, Inline>::new_in(Bytes::new(code, byte_order(stack.is_big_endian())), encoding);
    evaluation.set_max_iterations(MAX_OPERATIONS);
    if let Some(cfa) = cfa {
        evaluation.set_initial_value(cfa);
    }
    let mut state = evaluation.evaluate();
    loop {
        state = match state.map_err(|_| End::BadRule)? {
            EvaluationResult::Complete => break,
            EvaluationResult::RequiresMemory { address, size, .. } => {
                evaluation.resume_with_memory(Value::Generic(stack.read(address, size)?))
            }
            EvaluationResult::RequiresRegister { register, .. } => {
                let value = match arch.slot(register) {
                    Some(slot) => registers.get(slot, convention, stack)?,
                    None if arch.is_ip(register) => registers.ip,
                    None => return Err(End::NoRegister),
                };
                evaluation.resume_with_register(Value::Generic(value))
            }
            _ => return Err(End::BadRule),
        };
    }
    match evaluation.as_result() {
        [Piece { location: Location::Address { address }, .. }] => Ok(*address),
        _ => Err(End::BadRule),
    }
}
