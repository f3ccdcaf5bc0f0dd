//! Reads the build ids of the kernel and its modules, which the kernel's own records lack.

use ferf_binaries::{kernel_build_id, module_build_id};
use ferf_capture::Mapped;

pub fn read(mapped: Mapped<'_>) -> Option<Vec<u8>> {
    match mapped {
        Mapped::Kernel => kernel_build_id(),
        Mapped::Module(name) => module_build_id(name),
    }
}
