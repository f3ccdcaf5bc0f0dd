//! Linkers, classes, byte orders and forms of DWARF.

use std::fs;

use ferf_binaries::Missing;
use ferf_testkit::{program, scratch};

use crate::fixture::{assert_sources, build, hex, labels, name_at, open, run};

#[test]
fn every_linker_and_form_of_dwarf_agrees_with_llvm() {
    let Some(_) = program("ld.lld").and(program("mold")) else { return };
    for flags in [
        "-pie",
        "-no-pie -gdwarf-4",
        "-fuse-ld=lld -ffunction-sections -Wl,--gc-sections",
        "-fuse-ld=lld -no-pie",
        "-fuse-ld=mold",
        "-fuse-ld=mold -no-pie",
        "-fcf-protection -Wl,-z,ibtplt -gz=zlib",
        "-flto -gz=zlib-gnu",
        #[cfg(target_arch = "x86_64")]
        "-m32",
        #[cfg(target_arch = "x86_64")]
        "-m32 -no-pie -fno-pie",
    ] {
        let dir = scratch();
        let Some(path) = build(dir.path(), &flags.split(' ').collect::<Vec<_>>()) else { return };
        let (binary, Some(labels)) = (open(&path), labels(&path)) else { return };
        let mut stubs = 0;
        for label in labels {
            let callee =
                ["@plt", "$plt", "$pltgot"].iter().find_map(|suffix| label.name.strip_suffix(suffix));
            if let Some(callee) = callee {
                assert_eq!(name_at(&binary, label.offset + 4), Ok(format!("{callee}@plt")), "{flags}");
                stubs += 1;
            }
        }
        assert!(stubs >= 4, "{flags}");
        // llvm-symbolizer no longer reads `.zdebug` sections.
        let Some(_) = run(dir.path(), "objcopy --decompress-debug-sections work plain") else { return };
        assert_sources(&binary, &dir.path().join(if flags.contains("-gz") { "plain" } else { "work" }));
    }
}

#[test]
fn split_dwarf_is_read_from_objects_and_packages() {
    for (version, packer) in [("-gdwarf-5", None), ("-gdwarf-4", Some("dwp -e work -o work.dwp"))] {
        let dir = scratch();
        let Some(whole) = build(dir.path(), &[version]) else { return };
        let reference = dir.path().join("whole");
        fs::rename(whole, &reference).unwrap();
        let Some(path) = build(dir.path(), &[version, "-gsplit-dwarf"]) else { return };
        assert_sources(&open(&path), &reference);
        if packer.and_then(|packer| run(dir.path(), packer)).is_some() {
            fs::remove_file(dir.path().join("work.dwo")).unwrap();
            assert_sources(&open(&path), &reference);
        }
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn code_that_bolt_has_moved_is_named() {
    let dir = scratch();
    let Some(_) = build(dir.path(), &["-Wl,--emit-relocs"]) else { return };
    let Some(_) = run(dir.path(), "llvm-bolt-19 work -o bolted") else { return };
    let path = dir.path().join("bolted");
    let Some(offset) = crate::fixture::offset_of(&path, "main") else { return };
    assert_eq!(name_at(&open(&path), offset + 1).as_deref(), Ok("main"));
}

#[test]
fn other_architectures_have_their_functions_and_stubs() {
    for (triple, prelude, call, machine) in [
        ("thumbv7-linux-gnueabi", ".thumb\n.thumb_func", "bl puts", 40),
        ("aarch64-linux", "", "bl puts", 183),
        ("aarch64_be-linux", "", "bl puts", 183),
        ("riscv64-linux", ".option norelax", "call puts@plt", 243),
    ] {
        let dir = scratch();
        let source =
            format!(".globl f\n.type f,%function\n{prelude}\nf: {call}\n.word 7\nnop\n.size f,.-f\n");
        fs::write(dir.path().join("f.s"), source).unwrap();
        let Some(sections) = run(dir.path(), &format!("llvm-mc -triple={triple} -filetype=obj f.s -o f.o"))
            .and_then(|_| run(dir.path(), "ld.lld -shared f.o -o f.so"))
            .and_then(|_| run(dir.path(), "readelf -SW f.so"))
        else {
            return;
        };
        let extent = |name| {
            let mut words = sections.split_whitespace().skip_while(|&word| word != name).skip(3).map(hex);
            words.next().zip(words.next()).map(|(offset, size)| offset..offset + size).unwrap()
        };
        let binary = open(&dir.path().join("f.so"));
        assert_eq!(binary.image().unwrap().machine(), machine);
        for offset in extent(".text") {
            assert_eq!(name_at(&binary, offset).as_deref(), Ok("f"), "{triple}");
        }
        assert_eq!(name_at(&binary, extent(".plt").start).as_deref(), Ok(".plt"), "{triple}");
        assert_eq!(name_at(&binary, extent(".plt").end - 1).as_deref(), Ok("puts@plt"), "{triple}");
    }
}

#[test]
fn unwind_tables_are_found_without_section_headers() {
    let dir = scratch();
    let Some(path) = build(dir.path(), &[]) else { return };
    let Some(_) = run(dir.path(), "llvm-objcopy --strip-sections work bare") else { return };
    let (whole, bare) = (open(&path), open(&dir.path().join("bare")));
    let [expected, found] =
        [&whole, &bare].map(|binary| binary.image().unwrap().section(".eh_frame").unwrap());
    assert!(found.address == expected.address && found.data.starts_with(expected.data));
}

#[test]
fn a_file_that_is_shortened_while_mapped_is_reported() {
    let dir = scratch();
    let Some(path) = build(dir.path(), &[]) else { return };
    let binary = open(&path);
    assert!(binary.image().is_ok());
    fs::write(&path, "").unwrap();
    assert_eq!(name_at(&binary, 0x1000), Err(Missing::Truncated));
    assert!(binary.source(0x1000).is_empty());
}

#[test]
fn a_damaged_file_never_panics() {
    let dir = scratch();
    let Some(path) = build(dir.path(), &[]) else { return };
    let (intact, Some(labels)) = (fs::read(&path).unwrap(), labels(&path)) else { return };
    let (mut state, mut named) = (1u64, 0);
    for _ in 0..1000 {
        let mut bytes = intact.clone();
        for _ in 0..12 {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            let start = (state >> 33) as usize % (bytes.len() - 8);
            bytes[start..start + if state & 256 == 0 { 1 } else { 8 }].fill(if state & 512 == 0 {
                0xff
            } else {
                (state >> 20) as u8
            });
        }
        fs::write(&path, bytes).unwrap();
        let binary = open(&path);
        for label in &labels {
            named += usize::from(name_at(&binary, label.offset + 9).is_ok())
                + binary.source(label.offset + 9).len();
        }
    }
    assert!(named > 0);
}
