//! Every architecture's real code, instruction for instruction as objdump lists it.

use std::fs;
use std::path::Path;
use std::process::Command;

use ferf_abi::sideband::{FileIdentity, Mmap};
use ferf_abi::{Attr, ByteOrder, CpuMode, Event, Sample, SampleId, SampleType, Sideband};
use ferf_perfdata::{Features, Output, Writer};
use ferf_testkit::{compile, cross_compiler, installed, program, scratch, stdout};
use serde_json::Value;

use super::{Listed, address, functions, hex, instructions, len, listed, text};
use crate::recording::{assert_refused, in_folder};

/// The start of a C library's code is compared; `FERF_WHOLE_LIBRARIES` asks for all of it.
const COMPARED_BYTES: u64 = 256 << 10;
const LOADED_AT: u64 = 0x1000_0000;

/// Makes a recording with a sample at each of a file's `offsets`.
fn sample(folder: &Path, file: &Path, offsets: impl IntoIterator<Item = u64>) {
    sample_mapping(folder, CpuMode::User, file.as_os_str().as_encoded_bytes(), offsets);
}

fn sample_mapping(folder: &Path, mode: CpuMode, path: &[u8], offsets: impl IntoIterator<Item = u64>) {
    let sample_type = SampleType::IP | SampleType::TID | SampleType::PERIOD;
    let (attr, order, mut records) = (Attr { sample_type, ..Attr::default() }, ByteOrder::NATIVE, Vec::new());
    let mmap = Mmap {
        mode,
        pid: 1,
        tid: 1,
        start: LOADED_AT,
        len: LOADED_AT,
        pgoff: if path.starts_with(b"[kernel") { LOADED_AT } else { 0 },
        identity: FileIdentity::None,
        prot: 5,
        flags: 0,
        is_code: true,
        path,
    };
    assert!(Sideband::Mmap(mmap).write(&SampleId::default(), &attr, order, &mut records));
    for offset in offsets {
        let (misc, ip) = (mode as u16, LOADED_AT + offset);
        assert!(Sample { misc, ip, pid: 1, tid: 1, period: 1, ..Sample::default() }.write(
            &attr,
            order,
            &mut records
        ));
    }
    let events = [Event { attr, name: "made-up".into(), ..Event::default() }];
    let path = folder.join("perf.data");
    let mut writer = Writer::create(Output::File(&path), order, &events, Features::default(), None).unwrap();
    writer.write(&records).unwrap();
    writer.finish().unwrap();
}

fn objdump(file: &Path, flags: &[&str]) -> Option<String> {
    Some(stdout(Command::new(program("objdump")?).arg("-w").args(flags).arg(file)))
}

/// The size, address and file offset of `.text`.
fn text_section(file: &Path) -> Option<[u64; 3]> {
    let headers = objdump(file, &["-h", "-j.text"])?;
    let words: Vec<_> =
        headers.lines().find(|line| line.contains(" .text ")).unwrap().split_whitespace().collect();
    Some([2, 3, 5].map(|column| hex(words[column]).unwrap()))
}

/// The address in objdump's `beq 1234 <name>`.
fn named_address(listed: &Listed) -> Option<u64> {
    hex(listed.text.split_once(" <")?.0.rsplit([' ', ',']).next()?)
}

/// Annotates all the code in a file, and compares it. `branches` are the starts of objdump's names for branches.
fn compared(file: &Path, branches: &[&str]) -> Option<Vec<Value>> {
    let [size, start, offset] = text_section(file)?;
    let size =
        if std::env::var_os("FERF_WHOLE_LIBRARIES").is_some() { size } else { size.min(COMPARED_BYTES) };
    let theirs =
        listed(&objdump(file, &["-dz", "-j.text", &format!("--stop-address={}", start + size + 16)])?);
    let folder = scratch();
    sample(folder.path(), file, theirs.range(..start + size).map(|(address, _)| address - start + offset));
    let ours = functions(&mut in_folder(folder.path(), "annotate --json --no-source --symfs /"));
    // objdump takes padding four bytes at a time, even past a function's end.
    let is_in_step = |ours: &&Value| {
        address(ours) < start + size
            && ![".byte  0x00,0x00", ".byte  0xff,0xff"].contains(&text(ours, "text"))
    };
    let ours: Vec<_> =
        ours.iter().flat_map(|all| instructions(all).iter().take_while(is_in_step)).cloned().collect();
    let mut unknown = 0;
    for ours in &ours {
        let theirs = theirs.get(&address(ours)).unwrap_or_else(|| panic!("objdump has nothing at {ours}"));
        assert_eq!((len(ours), &ours["samples"]), (theirs.len, &1.into()), "{ours} is {theirs:?}");
        let is_branch = branches.iter().any(|name| theirs.text.starts_with(name));
        let is_direct = is_branch && !theirs.text.contains(['#', '@']) || ours["target"].is_object();
        let target = ours["target"].is_object().then(|| address(&ours["target"]));
        assert_eq!(target, named_address(theirs).filter(|_| is_direct), "{ours} is {theirs:?}");
        if ours["reference"].is_object() {
            assert_eq!(Some(address(&ours["reference"])), named_address(theirs), "{ours} is {theirs:?}");
        }
        unknown += usize::from(text(ours, "text").starts_with(".byte") && !theirs.text.starts_with('.'));
    }
    assert!(unknown <= ours.len() / 50, "{unknown} of {} instructions are unknown", ours.len());
    Some(ours)
}

fn compare_c_library(folder: &str, branches: &[&str]) {
    let Some(library) = installed(&format!("/usr/{folder}/libc.so.6")) else { return };
    let Some(ours) = compared(&library, branches) else { return };
    for kind in ["jump", "conditional", "call", "return"] {
        assert!(
            ours.iter().filter(|ours| ours["branch"] == kind).count() > 20,
            "few of {kind} in {} instructions",
            ours.len()
        );
    }
}

const X86: &[&str] = &["j", "call", "loop"];
const ARM: &[&str] = &["b", "cb", "tb"];

#[test]
fn x86_64() {
    compare_c_library("lib/x86_64-linux-gnu", X86);
}

#[test]
fn i386() {
    compare_c_library("lib32", X86);
}

#[test]
fn arm64() {
    compare_c_library("aarch64-linux-gnu/lib", ARM);
}

#[test]
fn arm() {
    compare_c_library("arm-linux-gnueabi/lib", ARM);
}

#[test]
fn thumb() {
    compare_c_library("arm-linux-gnueabihf/lib", ARM);
}

#[test]
fn s390x() {
    let branches = ["j", "br", "crj", "cgrj", "cij", "cgij", "clrj", "clgrj", "clij", "clgij"];
    compare_c_library("s390x-linux-gnu/lib", &branches);
}

#[test]
fn ppc64() {
    compare_c_library("powerpc64-linux-gnu/lib", &["b"]);
}

#[test]
fn ppc64le() {
    compare_c_library("powerpc64le-linux-gnu/lib", &["b"]);
}

#[test]
fn riscv64() {
    compare_c_library("riscv64-linux-gnu/lib", &["b", "j"]);
}

#[test]
fn one_file_mixes_arm_thumb_and_constants() {
    const SOURCE: &str = r#"
        int puts(const char *);
        __attribute__((target("arm"), noinline)) double wide(double x) { return x * 1.234567; }
        __attribute__((target("thumb"), noinline)) int narrow(int x) { return x > 3 ? puts("a") + 1 : wide(x); }
        int main(int count) { return narrow(count); }"#;
    let (Some(compiler), folder) = (cross_compiler("arm"), scratch()) else { return };
    let Some(file) = compile(&compiler, folder.path(), "mixed.c", SOURCE, &["-O2"]) else { return };
    let Some(ours) = compared(&file, ARM) else { return };
    for wanted in [".word", "<wide>", "<narrow>", "<puts@plt>", "vmul.f64"] {
        assert!(ours.iter().any(|ours| text(ours, "text").contains(wanted)), "no {wanted}");
    }
}

/// Assembles and links one function, `f`, and samples its start.
fn assemble(folder: &Path, flags: &[&str], code: &str) -> Option<()> {
    let (object, file) = (folder.join("f.o"), folder.join("f"));
    fs::write(folder.join("f.s"), format!(".globl f\n.type f,@function\nf:\n{code}\n.size f,.-f\n")).unwrap();
    stdout(
        Command::new(program("llvm-mc")?)
            .args(flags)
            .args(["--filetype=obj", "f.s", "-o", "f.o"])
            .current_dir(folder),
    );
    let linker = if flags[0].ends_with("s390x") { cross_compiler("s390x")? } else { "ld.lld".into() };
    stdout(
        Command::new(program(&linker)?).arg(object).args(["-nostdlib", "-static", "-ef", "-o"]).arg(&file),
    );
    sample(folder, &file, [text_section(&file)?[2]]);
    Some(())
}

fn texts(folder: &Path, flags: &str) -> Vec<String> {
    let all = functions(&mut in_folder(folder, &format!("annotate --json --symfs / {flags}")));
    instructions(&all[0])
        .iter()
        .map(|ours| text(ours, "text").split_whitespace().collect::<Vec<_>>().join(" "))
        .collect()
}

#[test]
fn unknown_instructions_keep_their_lengths_and_an_objdump_words_them() {
    let cases = [
        (["--triple=powerpc64le", "--mcpu=pwr10"], "paddi 3,3,100000,0\nblr", 8, "paddi"),
        (["--triple=s390x", "--mcpu=z15"], "vlbrg %v1,0(%r2)\nbr %r14", 6, "vlbrg"),
        (
            ["--triple=riscv64", "--mattr=+zba"],
            ".attribute arch,\"rv64i2p0_zba1p0\"\nsh1add a0,a0,a1\nret",
            4,
            "sh1add",
        ),
    ];
    for (flags, code, len, name) in cases {
        let folder = scratch();
        let Some(()) = assemble(folder.path(), &flags, code) else { return };
        let ours = texts(folder.path(), "");
        assert!(ours.len() == 2 && ours[0].starts_with(".byte") && !ours[1].starts_with('.'), "{ours:?}");
        assert_eq!(ours[0].split(',').count(), len);
        let reworded = texts(folder.path(), "--objdump objdump");
        assert!(reworded.len() == 2 && reworded[0].starts_with(name), "{reworded:?}");
    }
}

#[test]
fn an_unknown_machine_needs_an_objdump() {
    let folder = scratch();
    let Some(()) = assemble(folder.path(), &["--triple=mipsel"], ".set noreorder\njr $ra\nnop") else {
        return;
    };
    assert_refused(&mut in_folder(folder.path(), "annotate --symfs /"), &["ELF machine 8", "--objdump"]);
    assert_eq!(texts(folder.path(), "--objdump llvm-objdump"), ["jr $ra", "nop"]);
    assert_refused(&mut in_folder(folder.path(), "annotate --symfs / --objdump true"), &["listed no code"]);
    assert_refused(&mut in_folder(folder.path(), "annotate --symfs / --objdump ./none"), &["cannot be run"]);
}

#[test]
fn a_far_call_on_risc_v_is_named() {
    let folder = scratch();
    let Some(()) = assemble(folder.path(), &["--triple=riscv64"], "nop\ncall f") else { return };
    let ours = texts(folder.path(), "");
    assert!(ours[2].starts_with("jalr") && ours[2].ends_with(" <f>"), "{ours:?}");
}

const KERNEL_CODE: &str = r#"
    int other(int);
    __attribute__((noinline)) int leaf(int x) { return other(x) + 1; }
    int _text(int x) { return leaf(x) * 3; }"#;

#[test]
fn a_moved_kernel_is_read_from_its_vmlinux() {
    let (folder, flags) =
        (scratch(), ["-O1", "-g", "-nostdlib", "-static", "-e_text", "-Wl,--defsym=other=leaf"]);
    let Some(file) = compile("gcc", folder.path(), "vmlinux.c", KERNEL_CODE, &flags) else { return };
    sample_mapping(folder.path(), CpuMode::Kernel, b"[kernel.kallsyms]_text", [0]);
    let ours = &functions(&mut in_folder(folder.path(), "annotate --json -k vmlinux"))[0];
    let Some(theirs) = objdump(&file, &["-d", "--disassemble=_text"]).map(|output| listed(&output)) else {
        return;
    };
    assert!(instructions(ours).iter().map(address).eq(theirs.into_keys()));
    assert!(instructions(ours).iter().all(|ours| ours["source"][0]["line"] == 4));
    assert!(instructions(ours).iter().any(|ours| ours["branch"] == "call" && ours["target"]["offset"] == 0));

    fs::write(folder.path().join("list"), format!("{LOADED_AT:x} T _text\n{:x} T _etext\n", LOADED_AT + 16))
        .unwrap();
    fs::remove_file(file).unwrap();
    assert_refused(&mut in_folder(folder.path(), "annotate --kallsyms list"), &["_text", "--vmlinux"]);
}

#[test]
fn a_modules_file_names_what_the_loader_fills_in() {
    let folder = scratch();
    let Some(file) = compile("gcc", folder.path(), "made_up.ko.c", KERNEL_CODE, &["-O1", "-c"]) else {
        return;
    };
    sample_mapping(folder.path(), CpuMode::Kernel, file.as_os_str().as_encoded_bytes(), [0]);
    assert!(texts(folder.path(), "").iter().any(|text| text.ends_with(" <other>")));
}
