//! Lets the crate build where it has no loops, and refuses to run.

pub(crate) const EXIST: bool = false;
pub(crate) const CALLS_USE_MEMORY: bool = false;

macro_rules! function {
    ($name:ident: $($step:ident)*) => {
        unsafe extern "C" fn $name(_: usize, _: *mut u8) {
            unreachable!("no loop is run unless loops exist")
        }
    };
}
