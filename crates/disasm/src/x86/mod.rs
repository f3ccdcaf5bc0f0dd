//! x86 in 16, 32 and 64 bits.

mod flow;
pub mod shape;

use iced_x86::{Formatter, GasFormatter, IntelFormatter, MemorySizeOptions, Register};

pub use flow::{Bits, Classified, Far, Flow, Undecodable, classify};

use crate::{Branch, Instruction, Syntax, Text};

/// Words instructions nearly as objdump does.
pub(crate) struct Printer {
    bits: Bits,
    formatter: Box<dyn Formatter>,
}

impl Printer {
    pub(crate) fn new(bits: Bits, syntax: Syntax) -> Self {
        let mut formatter: Box<dyn Formatter> = match syntax {
            Syntax::Att => Box::new(GasFormatter::new()),
            Syntax::Intel => Box::new(IntelFormatter::new()),
        };
        let options = formatter.options_mut();
        options.set_uppercase_hex(false);
        options.set_hex_prefix("0x");
        options.set_hex_suffix("");
        options.set_small_hex_numbers_in_decimal(false);
        options.set_rip_relative_addresses(true);
        options.set_show_branch_size(false);
        options.set_branch_leading_zeros(false);
        options.set_show_zero_displacements(true);
        if syntax == Syntax::Intel {
            options.set_memory_size_options(MemorySizeOptions::Always);
            options.set_uppercase_keywords(true);
        }
        Self { bits, formatter }
    }

    pub(crate) fn decode<'a>(&mut self, bytes: &[u8], address: u64, text: &'a mut Text) -> Instruction<'a> {
        let Ok(instruction) = flow::decode(bytes, self.bits, address) else {
            // The length of an unknown instruction is unknown too, so the next try is one byte on.
            let len = bytes.len().min(1);
            text.set_bytes(&bytes[..len]);
            return text.instruction(len, None);
        };
        let branch = match flow::flow_of(&instruction) {
            Flow::Jump(target) => Some((Branch::Jump, Some(target))),
            Flow::Conditional(target) => Some((Branch::Conditional, Some(target))),
            Flow::Call(target) => Some((Branch::Call, Some(target))),
            Flow::IndirectJump | Flow::Far(Far::Jump) => Some((Branch::Jump, None)),
            Flow::IndirectCall | Flow::Far(Far::Call) => Some((Branch::Call, None)),
            Flow::Return | Flow::Far(Far::Return | Far::InterruptReturn | Far::SystemReturn) => {
                Some((Branch::Return, None))
            }
            _ => None,
        };
        self.formatter.format_mnemonic(&instruction, &mut text.mnemonic);
        if instruction.is_call_near_indirect() || instruction.is_jmp_near_indirect() {
            // The size of the target goes without saying.
            let has_size =
                ["callq", "calll", "jmpq", "jmpl"].iter().any(|name| text.mnemonic.ends_with(name));
            text.mnemonic.truncate(text.mnemonic.len() - usize::from(has_size));
        }
        if !matches!(branch, Some((_, Some(_)))) {
            self.formatter.options_mut().set_always_show_scale(instruction.memory_index() != Register::None);
            self.formatter.format_all_operands(&instruction, &mut text.operands);
        }
        Instruction {
            reference: instruction.is_ip_rel_memory_operand().then(|| instruction.ip_rel_memory_address()),
            ..text.instruction(instruction.len(), branch)
        }
    }
}
