//! A disassembler that the user names, for instructions or machines that the built-in ones lack.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::Syntax;

/// Why an outside disassembler gave no instructions.
#[derive(Debug, thiserror::Error)]
pub enum OutsideError {
    /// It could not be started.
    #[error("the program named with --objdump cannot be run: {0}")]
    NotRun(#[from] io::Error),
    /// It did not list the code from its start. This holds the end of its complaint.
    #[error(
        "the program named with --objdump listed no code ({0:?}); name an objdump for the recorded machine"
    )]
    NoCode(String),
}

/// Runs GNU's or LLVM's objdump on some addresses of an ELF file. The instructions come in order, the first at
/// the first address, each with its address and with single spaces in its text.
pub fn run_objdump(
    program: &Path,
    file: &Path,
    addresses: Range<u64>,
    syntax: Syntax,
) -> Result<Vec<(u64, String)>, OutsideError> {
    let output = Command::new(program)
        .args(["-d", "-z", "--no-show-raw-insn"])
        .args((syntax == Syntax::Intel).then_some("-Mintel"))
        .arg(format!("--start-address={:#x}", addresses.start))
        .arg(format!("--stop-address={:#x}", addresses.end))
        .arg(Path::new(".").join(file))
        .stdin(Stdio::null())
        .output()?;
    let mut next = addresses.start;
    let instruction = |line: &str| {
        let (address, text) = line.split_once(':')?;
        let address =
            u64::from_str_radix(address.trim(), 16).ok().filter(|at| (next..addresses.end).contains(at))?;
        next = address + 1;
        Some((address, text.split_whitespace().collect::<Vec<_>>().join(" ")))
    };
    let instructions: Vec<_> =
        String::from_utf8_lossy(&output.stdout).lines().filter_map(instruction).collect();
    if !output.status.success() || instructions.first().is_none_or(|(first, _)| *first != addresses.start) {
        let complaint = String::from_utf8_lossy(&output.stderr);
        let last = complaint.lines().rfind(|line| !line.trim().is_empty());
        return Err(OutsideError::NoCode(last.map_or_else(|| output.status.to_string(), str::to_owned)));
    }
    Ok(instructions)
}
