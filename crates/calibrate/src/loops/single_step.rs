//! Checks the loops' stated counts: the CPU single-steps each, and objdump says what it executed.

use std::arch::asm;
use std::collections::HashMap;
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::{fs, mem, ptr, slice};

use super::{Instruction, LOOPS, Loop};

const LONGEST_CODE: usize = 128;
static TRAIL: [AtomicU64; 4096] = [const { AtomicU64::new(0) }; 4096];
static STEPS: AtomicUsize = AtomicUsize::new(0);

extern "C" fn note_step(_: i32, _: *mut libc::siginfo_t, context: &libc::ucontext_t) {
    let address = context.uc_mcontext.gregs[libc::REG_RIP as usize];
    TRAIL[STEPS.fetch_add(1, Relaxed)].store(address as u64, Relaxed);
}

/// The addresses executed from the loop's entry on.
fn trail(known: &Loop, iterations: usize) -> Vec<u64> {
    let mut memory = vec![0; iterations];
    STEPS.store(0, Relaxed);
    // SAFETY: the handler only stores to atomics, and the trap flag is clear again before the block ends.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (note_step as *const () as usize, libc::SA_SIGINFO);
        libc::sigaction(libc::SIGTRAP, &action, ptr::null_mut());
        asm!("pushfq; or qword ptr [rsp], 0x100; popfq");
        known.run(&mut memory);
        asm!("pushfq; and qword ptr [rsp], -0x101; popfq");
    }
    let addresses = TRAIL[..STEPS.load(Relaxed)].iter().map(|address| address.load(Relaxed));
    addresses.skip_while(|&address| address != known.code as usize as u64).collect()
}

/// Each instruction's text and the address after it.
fn disassembly(known: &Loop) -> Option<HashMap<u64, (String, u64)>> {
    let (folder, start) = (ferf_testkit::scratch(), known.code as usize);
    let file = folder.path().join("code");
    // SAFETY: code is readable, and more of it follows the loops.
    fs::write(&file, unsafe { slice::from_raw_parts(start as *const u8, LONGEST_CODE) }).unwrap();
    let mut objdump = Command::new(ferf_testkit::program("objdump")?);
    objdump.args(["-D", "-bbinary", "-mi386:x86-64", "-Mintel", "--no-show-raw-insn"]);
    let text = ferf_testkit::stdout(objdump.arg(format!("--adjust-vma={start}")).arg(file));
    let lines: Vec<_> = (text.lines().filter_map(|line| line.split_once(":\t")))
        .map(|(address, text)| (u64::from_str_radix(address.trim(), 16).unwrap(), text))
        .collect();
    Some(lines.windows(2).map(|pair| (pair[0].0, (pair[0].1.to_owned(), pair[1].0))).collect())
}

fn classify(text: &str, falls_through: bool) -> Instruction {
    let (mnemonic, operands) = text.split_once(' ').unwrap_or((text, ""));
    let is_direct = operands.trim().starts_with("0x");
    match mnemonic {
        "ret" => Instruction::Return,
        "push" => Instruction::Store,
        "call" if is_direct => Instruction::Call,
        "call" => Instruction::IndirectCall,
        "jmp" if is_direct => Instruction::Jump,
        "jmp" => Instruction::IndirectJump,
        _ if mnemonic.starts_with('j') && falls_through => Instruction::Untaken,
        _ if mnemonic.starts_with('j') => Instruction::Taken,
        _ if operands.trim().starts_with("BYTE PTR") => Instruction::Store,
        _ if operands.contains("PTR") => Instruction::Load,
        _ => Instruction::Arithmetic,
    }
}

#[test]
fn each_iteration_executes_what_is_stated() {
    for known in &LOOPS {
        let Some(code) = disassembly(known) else { return };
        let trail = trail(known, 4);
        let top = trail[1];
        let starts: Vec<_> = (0..trail.len()).filter(|&step| trail[step] == top).collect();
        assert_eq!(starts.len(), 4, "{}", known.name);
        for iteration in starts.windows(2) {
            let steps = trail[iteration[0]..=iteration[1]].windows(2);
            let executed: Vec<_> =
                steps.map(|step| classify(&code[&step[0]].0, code[&step[0]].1 == step[1])).collect();
            assert_eq!(executed, known.instructions().collect::<Vec<_>>(), "{}", known.name);
        }
    }
}
