//! Plans for well-known code that has no call frame information, recognised by its instructions.

use ferf_binaries::Image;

use crate::arch::{IP, SPARE};
use crate::rule::{Cfa, Kind, Plan, Rule, Source};
use crate::{Arch, End};

/// How far past the entry point start-up code runs. In a program, the C runtime's undescribed constructors
/// and destructors follow closely. The loader has none, and calls those of the libraries from there.
const PROGRAM_ENTRY_SIZE: u64 = 48;
const LOADER_ENTRY_SIZE: u64 = 160;
const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];

/// Code that calls `sigreturn`, and the context that the kernel has put on the stack for it.
struct Trampoline {
    arch: Arch,
    code: &'static [u8],
    /// For how many bytes of the code the stack pointer stays as the handler left it.
    span: u64,
    /// The offset of the saved registers from the stack pointer.
    context: i32,
}

const TRAMPOLINES: [Trampoline; 8] = [
    // mov $15, %rax; syscall
    Trampoline { arch: Arch::X86_64, code: b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05", span: 9, context: 40 },
    // pop %eax; mov $119, %eax; int $0x80, before and after the pop; then 173, for a handler with a siginfo
    Trampoline { arch: Arch::I386, code: b"\x58\xb8\x77\0\0\0\xcd\x80", span: 1, context: 4 },
    Trampoline { arch: Arch::I386, code: b"\xb8\x77\0\0\0\xcd\x80", span: 7, context: 0 },
    Trampoline { arch: Arch::I386, code: b"\xb8\xad\0\0\0\xcd\x80", span: 7, context: 160 },
    // mov x8, #139; svc #0
    Trampoline { arch: Arch::Arm64, code: b"\x68\x11\x80\xd2\x01\0\0\xd4", span: 8, context: 312 },
    // li a7, 139; ecall
    Trampoline { arch: Arch::Riscv64, code: b"\x93\x08\xb0\x08\x73\0\0\0", span: 8, context: 304 },
    // svc 119 and svc 173
    Trampoline { arch: Arch::S390x, code: b"\x0a\x77", span: 2, context: 184 },
    Trampoline { arch: Arch::S390x, code: b"\x0a\xad", span: 2, context: 344 },
];

/// The slots of the words in the kernel's `sigcontext`, from the first that we use.
fn context_slots(arch: Arch) -> Vec<u8> {
    match arch {
        Arch::X86_64 => (8..16).chain([5, 4, 6, 3, 1, 0, 2, 7, IP]).collect(),
        Arch::I386 => vec![SPARE, SPARE, SPARE, SPARE, 7, 6, 5, 4, 3, 2, 1, 0, SPARE, SPARE, IP],
        Arch::Arm64 => (0..32).chain([IP]).collect(),
        Arch::Riscv64 => [IP].into_iter().chain(1..32).collect(),
        Arch::S390x => [IP].into_iter().chain(0..16).collect(),
        // Their trampolines describe themselves.
        Arch::Arm | Arch::Ppc64 => Vec::new(),
    }
}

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
        (0..=trampoline.span)
            .any(|back| has_code(image, address.wrapping_add(1).wrapping_sub(back), trampoline.code))
    })?;
    let cfa = Cfa::Register { slot: arch.convention().sp, offset: trampoline.context };
    let mut rule = Rule::new(arch, Kind::Signal, cfa, Source::Undefined);
    for (index, slot) in (0..).zip(context_slots(arch)).filter(|&(_, slot)| slot != SPARE) {
        let source = Source::AtOffset(index * i32::from(arch.convention().word));
        if slot == IP { rule.return_address = source } else { rule.restore(slot, source) }
    }
    Some(rule)
}

/// The plan for an address that no table covers. `previous` is where the last described function starts.
pub(crate) fn undescribed(image: &Image, arch: Arch, address: u64, previous: Option<u64>) -> Plan {
    let entry = image.entry() & arch.convention().code_mask;
    let entry_size =
        if image.section(".fini_array").is_some() { PROGRAM_ENTRY_SIZE } else { LOADER_ENTRY_SIZE };
    let exits = |&(of, code): &(Arch, &[u8])| of == arch && has_code(image, address.wrapping_add(1), code);
    if THREAD_EXITS.iter().any(exits) {
        Plan::Stop(End::Root)
    } else if arch == Arch::X86_64 && is_after_clone(image, address) {
        Plan::AfterClone(Rule::leaf(arch, 0))
    } else if arch == Arch::I386 && is_pc_thunk(image, address) {
        Plan::Step(Rule::leaf(arch, 0))
    } else if let Some(plan) = linkage_stub(image, arch, address) {
        plan
    } else if entry != 0 && address.wrapping_sub(entry) < entry_size && previous < Some(entry) {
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

/// `mov (%esp), %reg; ret`, by which position-independent i386 code learns its address.
fn is_pc_thunk(image: &Image, address: u64) -> bool {
    [0, 3]
        .into_iter()
        .any(|back| matches!(image.bytes_at(address.wrapping_sub(back), 4), Some([0x8b, _, 0x24, 0xc3])))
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
