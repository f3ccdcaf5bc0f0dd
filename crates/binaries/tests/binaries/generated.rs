//! The ELF files of generated functions, as binutils and gdb read them.

use std::path::Path;
use std::process::Command;

use ferf_binaries::{GeneratedBody, GeneratedFunction, GeneratedLine, GeneratedUnwind, Machine, Missing};
use ferf_testkit::{program, scratch};

/// `e_machine`, the width of an address, whether it is big-endian, an instruction, and what objdump calls both.
type Case = (u16, u32, bool, &'static [u8], &'static str, &'static str);
const MACHINES: [Case; 8] = [
    (62, 64, false, &[0x48, 0x99], "cqto", "elf64-x86-64"),
    (3, 32, false, &[0x60], "pusha", "elf32-i386"),
    (183, 64, false, &[0xc0, 0x03, 0x5f, 0xd6], "ret", "elf64-littleaarch64"),
    (40, 32, false, &[0x1e, 0xff, 0x2f, 0xe1], "bx\tlr", "elf32-littlearm"),
    (22, 64, true, &[0x07, 0xfe], "br\t%r14", "elf64-s390"),
    (21, 64, true, &[0x4e, 0x80, 0x00, 0x20], "blr", "elf64-powerpc"),
    (21, 64, false, &[0x20, 0x00, 0x80, 0x4e], "blr", "elf64-powerpcle"),
    (243, 64, false, &[0x82, 0x80], "ret", "elf64-littleriscv"),
];
/// The source of each instruction.
const LINES: [(&str, u32); 5] = [("a.js", 7), ("a.js", 7), ("lib/b.js", 900), ("a.js", 3), ("a.js", 3)];

fn function(machine: Machine, address: u64, body: GeneratedBody) -> GeneratedFunction {
    GeneratedFunction::new("hot".into(), address, body.code.len() as u64, machine, move || Ok(body.clone()))
}

/// What a tool prints, which must not complain.
fn read_with(tool: &str, words: &[String], file: &Path) -> Option<String> {
    let output = Command::new(program(tool)?).args(words).arg(file).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{tool} {words:?}: {output:?}");
    Some(String::from_utf8(output.stdout).unwrap())
}

fn words(line: &str) -> Vec<String> {
    line.split(' ').map(String::from).collect()
}

fn assert_lines(file: &Path, addresses: &[u64], format: &str) -> Option<()> {
    let listed: String = addresses.iter().map(|address| format!("{address:#x} ")).collect();
    let expected = LINES.map(|(file, line)| format!("hot\n{file}:{line}\n")).concat();
    assert_eq!(read_with("addr2line", &words(&format!("-f {listed}-e")), file)?, expected, "{format}");

    let questions = addresses.iter().map(|address| format!("--ex=info line *{address:#x}"));
    let answers = read_with("gdb-multiarch", &[words("-nx -batch"), questions.collect()].concat(), file)?;
    let answers: Vec<_> = answers.lines().filter_map(|line| line.split(" starts at").next()).collect();
    assert_eq!(answers, LINES.map(|(file, line)| format!("Line {line} of \"{file}\"")), "{format}");
    Some(())
}

#[test]
fn each_instruction_has_its_line_on_every_machine() {
    let folder = scratch();
    let file = folder.path().join("hot");
    for (elf_machine, bits, is_big_endian, instruction, mnemonic, format) in MACHINES {
        let offsets = (0..LINES.len()).map(|index| (index * instruction.len()) as u64);
        let line = |(offset, (file, line)): (u64, (&str, u32))| GeneratedLine {
            offset,
            file: file.into(),
            line,
            text: None,
        };
        let mut lines: Vec<_> = offsets.clone().zip(LINES).map(line).collect();
        lines.dedup_by_key(|line| line.line);
        lines.reverse();
        let body = GeneratedBody { code: instruction.repeat(LINES.len()), lines, unwind: None };
        let address = if bits == 64 { 0xffff_ffff_c001_2344 } else { 0xbf01_2344 };
        let function = function(Machine { elf_machine, is_64: bits == 64, is_big_endian }, address, body);
        for (elf, base) in [(function.to_elf().unwrap(), address), (function.to_shared_elf().unwrap(), 0x100)]
        {
            std::fs::write(&file, &elf.bytes).unwrap();
            let Some(headers) = read_with("readelf", &words("-aW --debug-dump"), &file) else { return };
            assert!(
                headers.contains(&format!("Build ID: {}", ferf_binaries::hex(&elf.build_id))),
                "{headers}"
            );
            let segment = headers.lines().find(|line| line.trim().starts_with("LOAD")).unwrap();
            assert!(segment.contains(&format!("{base:x} 0x")), "{format}: {segment}");

            let Some(code) = read_with("objdump", &words("-d"), &file) else { return };
            assert!(code.contains(&format!("file format {format}\n")), "{code}");
            assert!(code.contains(&format!("{base:x} <hot>:")), "{code}");
            assert_eq!(code.matches(mnemonic).count(), LINES.len(), "{code}");
            let addresses: Vec<_> = offsets.clone().map(|offset| base + offset).collect();
            let Some(()) = assert_lines(&file, &addresses, format) else { return };
        }
    }
}

#[test]
fn unwind_tables_cover_the_code() {
    const CODE_SIZE: i32 = 13;
    const TABLES: i32 = 16;
    let cie =
        [&16i32.to_le_bytes(), &[0; 4], b"\x01zR\0".as_slice(), &[1, 0x78, 16, 1, 0x1b, 0x0c, 7, 8]].concat();
    let fde = [16, 24, -TABLES - 28, CODE_SIZE, 0, 0].map(i32::to_le_bytes).concat();
    let header = [0x3b03_1b01, -48, 1, -TABLES - 44, -24].map(i32::to_le_bytes).concat();
    let unwind =
        Some(GeneratedUnwind { eh_frame: [cie, fde].concat(), eh_frame_hdr: header, is_mapped: true });
    let body = GeneratedBody { code: vec![0x90; CODE_SIZE as usize], lines: Vec::new(), unwind };
    let machine = Machine { elf_machine: 62, is_64: true, is_big_endian: false };
    let elf = function(machine, 0x7000_0000, body).to_elf().unwrap();
    assert_eq!(elf.loaded_size, 16 + 44 + 20);

    let folder = scratch();
    let file = folder.path().join("hot");
    std::fs::write(&file, elf.bytes).unwrap();
    let Some(tables) = read_with("readelf", &words("-lW --debug-dump=frames"), &file) else { return };
    assert!(tables.contains("pc=0000000070000000..000000007000000d"), "{tables}");
    assert!(tables.contains("GNU_EH_FRAME   0x00013c 0x000000007000003c"), "{tables}");
}

#[test]
fn a_function_beyond_its_machines_addresses_is_refused() {
    let machine = Machine { elf_machine: 40, is_64: false, is_big_endian: false };
    let body = GeneratedBody { code: vec![0; 8], ..GeneratedBody::default() };
    assert_eq!(function(machine, 0xffff_fffc, body).to_elf().err(), Some(Missing::AddressOutOfRange));
}
