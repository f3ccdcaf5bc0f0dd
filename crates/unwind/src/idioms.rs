//! Plans for well-known code that has no call frame information, recognised by its instructions.

use ferf_binaries::Image;

use crate::arch::{IP, Run, expand};
use crate::rule::{Cfa, Kind, Plan, Rule, Source};
use crate::{Arch, End};

/// How far past the entry point start-up code runs: glibc's loader calls the constructors from there.
const ENTRY_CODE_SIZE: u64 = 128;
const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];

/// Code that calls `sigreturn`, and the context that the kernel has put on the stack for it.
struct Trampoline {
    arch: Arch,
    code: &'static [u8],
    /// The offset of the saved registers from the stack pointer.
    context: i32,
    registers: &'static [Run],
}

const TRAMPOLINES: [Trampoline; 5] = [
    // musl: mov $15, %rax; syscall
    Trampoline {
        arch: Arch::X86_64,
        code: &[0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05],
        context: 40,
        registers: &[
            (0, 8, 8),
            (8, 5, 1),
            (9, 4, 1),
            (10, 6, 1),
            (11, 3, 1),
            (12, 1, 1),
            (13, 0, 1),
            (14, 2, 1),
            (15, 7, 1),
            (16, IP, 1),
        ],
    },
    // mov x8, #139; svc #0
    Trampoline {
        arch: Arch::Arm64,
        code: &[0x68, 0x11, 0x80, 0xd2, 0x01, 0, 0, 0xd4],
        context: 312,
        registers: &[(0, 0, 32), (32, IP, 1)],
    },
    // li a7, 139; ecall
    Trampoline {
        arch: Arch::Riscv64,
        code: &[0x93, 0x08, 0xb0, 0x08, 0x73, 0, 0, 0],
        context: 304,
        registers: &[(0, IP, 1), (1, 1, 31)],
    },
    // svc 119, and svc 173 for a handler that takes a siginfo
    Trampoline { arch: Arch::S390x, code: &[0x0a, 0x77], context: 184, registers: &[(0, IP, 1), (1, 0, 16)] },
    Trampoline { arch: Arch::S390x, code: &[0x0a, 0xad], context: 344, registers: &[(0, IP, 1), (1, 0, 16)] },
];

/// The `exit` system call to which `clone` returns a thread's first function.
const THREAD_EXITS: [(Arch, &[u8]); 4] = [
    (Arch::X86_64, &[0x89, 0xc7, 0x31, 0xc0, 0xb0, 0x3c, 0x0f, 0x05]),
    (Arch::Arm64, &[0xa8, 0x0b, 0x80, 0xd2, 0x01, 0, 0, 0xd4]),
    (Arch::Arm, &[0x4f, 0xf0, 0x01, 0x07, 0x00, 0xdf]),
    (Arch::Arm, &[0x01, 0x70, 0xa0, 0xe3, 0, 0, 0, 0xef]),
];

fn has_code(image: &Image, address: u64, code: &[u8]) -> bool {
    image.bytes_at(address, code.len()) == Some(code)
}

/// The rule for an address in a signal trampoline, or for the one before it that a return address gives.
pub(crate) fn signal_return(image: &Image, arch: Arch, address: u64) -> Option<Rule> {
    let trampoline = TRAMPOLINES.iter().filter(|trampoline| trampoline.arch == arch).find(|trampoline| {
        (0..=trampoline.code.len() as u64)
            .any(|back| has_code(image, address.wrapping_add(1).wrapping_sub(back), trampoline.code))
    })?;
    let cfa = Cfa::Register { slot: arch.convention().sp, offset: trampoline.context };
    let mut rule = Rule::new(arch, Kind::Signal, cfa, Source::Undefined);
    for (index, slot) in expand(trampoline.registers) {
        let source = Source::AtOffset(8 * i32::from(index));
        if slot == IP { rule.return_address = source } else { rule.restore(slot, source) }
    }
    Some(rule)
}

/// The plan for an address that no table covers. `previous` is where the last described function starts.
pub(crate) fn undescribed(image: &Image, arch: Arch, address: u64, previous: Option<u64>) -> Plan {
    let entry = image.entry() & arch.convention().code_mask;
    let exits = |&(of, code): &(Arch, &[u8])| of == arch && has_code(image, address.wrapping_add(1), code);
    if THREAD_EXITS.iter().any(exits) {
        Plan::Stop(End::Root)
    } else if arch == Arch::X86_64 && is_after_clone(image, address) {
        Plan::AfterClone(Rule::leaf(arch, 0))
    } else if let Some(plan) = linkage_stub(image, arch, address) {
        plan
    } else if entry != 0 && address.wrapping_sub(entry) < ENTRY_CODE_SIZE && previous < Some(entry) {
        Plan::Entry
    } else {
        Plan::FramePointer
    }
}

/// glibc ends the description of `clone` and `clone3` before `syscall; test %rax, %rax; jl; je; ret`.
fn is_after_clone(image: &Image, address: u64) -> bool {
    [0, 2, 5, 7, 9].into_iter().any(|back| {
        let code = image.bytes_at(address.wrapping_sub(back), 10);
        matches!(code, Some([0x0f, 0x05, 0x48, 0x85, 0xc0, 0x7c, _, 0x74, 0x01, 0xc3]))
    })
}

/// Only GNU ld describes PLT stubs, and not on every architecture.
fn linkage_stub(image: &Image, arch: Arch, address: u64) -> Option<Plan> {
    let (name, section, offset) = [".plt", ".plt.sec", ".plt.got", ".iplt"].into_iter().find_map(|name| {
        let section = image.section(name)?;
        let offset = usize::try_from(address.checked_sub(section.address)?).ok()?;
        (offset < section.data.len()).then_some((name, section.data, offset))
    })?;
    let is_x86 = matches!(arch, Arch::X86_64 | Arch::I386);
    let header_size = match arch {
        _ if name != ".plt" => 0,
        _ if is_x86 && !section.starts_with(ENDBR64) => 16,
        Arch::Arm => 20,
        _ => 32,
    };
    Some(match section[offset..] {
        // The header calls the lazy resolver, in a different way for each linker.
        _ if offset < header_size => Plan::Stop(End::NoRule),
        // A direct jump to the header follows the push of the symbol's index.
        [0xe9, ..] | [0xf2, 0xe9, ..] if is_x86 => {
            Plan::Step(Rule::leaf(arch, arch.convention().word.into()))
        }
        _ => Plan::Step(Rule::leaf(arch, 0)),
    })
}
