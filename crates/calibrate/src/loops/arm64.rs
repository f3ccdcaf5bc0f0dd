//! The steps on arm64. `x0` counts down, `x1` is the memory, and label 8 is a function that only returns.

pub(crate) const EXIST: bool = true;
/// The return address is in a register.
pub(crate) const CALLS_USE_MEMORY: bool = false;

// A branch skips an instruction, since some cores do not count one to the next address as taken.
#[rustfmt::skip]
macro_rules! text {
    (add) => { "add x2, x2, x0" };
    (multiply) => { "mul x2, x2, x0" };
    (advance) => { "add x1, x1, #1" };
    (taken) => { "cmp x0, #0; b.ne 3f; udf #0; 3:" };
    (untaken) => { "cmp x0, #0; b.eq 8f" };
    (jump) => { "b 3f; udf #0; 3:" };
    (indirect_jump) => { "adr x3, 3f; br x3; udf #0; 3:" };
    (call) => { "bl 8f" };
    (indirect_call) => { "blr x4" };
    (bare_return) => { "adr x30, 3f; ret; udf #0; 3:" };
    (load) => { "ldrb w5, [x1]" };
    (store) => { "strb w0, [x1]" };
}

macro_rules! function {
    ($name:ident: $($step:ident)*) => {
        #[unsafe(naked)]
        unsafe extern "C" fn $name(iterations: usize, memory: *mut u8) {
            std::arch::naked_asm!(
                "mov x9, x30; adr x4, 8f; 2:",
                $(text!($step),)*
                "subs x0, x0, #1; b.ne 2b; mov x30, x9; ret; 8: ret",
            )
        }
    };
}
