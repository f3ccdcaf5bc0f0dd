//! The steps on x86-64. `rdi` counts down, `rsi` is the memory, and label 8 is a function that only returns.

pub(crate) const EXIST: bool = true;
/// A call pushes its return address, and a return pops it.
pub(crate) const CALLS_USE_MEMORY: bool = true;

// A branch skips an instruction, since some cores do not count one to the next address as taken.
#[rustfmt::skip]
macro_rules! text {
    (add) => { "add rax, rdi" };
    (multiply) => { "imul rax, rdi" };
    (advance) => { "inc rsi" };
    (taken) => { "test rdi, rdi; jnz 3f; ud2; 3:" };
    (untaken) => { "test rdi, rdi; jz 8f" };
    (jump) => { "jmp 3f; ud2; 3:" };
    (indirect_jump) => { "lea rcx, [rip + 3f]; jmp rcx; ud2; 3:" };
    (call) => { "call 8f" };
    (indirect_call) => { "call r8" };
    (bare_return) => { "lea rcx, [rip + 3f]; push rcx; ret; ud2; 3:" };
    (load) => { "movzx edx, byte ptr [rsi]" };
    (store) => { "mov byte ptr [rsi], dil" };
}

macro_rules! function {
    ($name:ident: $($step:ident)*) => {
        #[unsafe(naked)]
        unsafe extern "C" fn $name(iterations: usize, memory: *mut u8) {
            std::arch::naked_asm!("lea r8, [rip + 8f]; 2:", $(text!($step),)* "dec rdi; jnz 2b; ret; 8: ret")
        }
    };
}
