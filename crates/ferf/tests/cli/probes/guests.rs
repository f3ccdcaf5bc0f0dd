//! kprobes, which need another kernel, and variables on arm64.

use std::fs;

use ferf_testkit::{compile, cross_compiler, installed, program, scratch, stdout, tool};

use super::{KNOWN, SDT_HEADERS, VALUES, fields, known_fields};
use crate::ferf;

const KPROBES: &str = r#"
cp ferf seek /tmp; cd /tmp
./ferf probe -a 'test:seek=shmem_file_llseek offset whence file->f_pos' -a 'test:done=shmem_file_llseek%return $retval:s64' -a 'test:all=shmem_file_llsee? $params'
./ferf probe -l 'test:*'
./ferf record -q -e 'test:*' -o /tmp/k.data ./seek
perf script -i /tmp/k.data -F trace
./ferf probe 'test:bad=shmem_file_llseek nothing' 2>&1
./ferf probe -d 'test:*'
cat /sys/kernel/tracing/kprobe_events
"#;

#[test]
fn the_kernel_names_the_arguments_of_a_kprobe() {
    let (Some(_), folder) = (cross_compiler("aarch64").filter(|_| cfg!(target_arch = "x86_64")), scratch())
    else {
        return;
    };
    let source = "#define _GNU_SOURCE\n#include <sys/mman.h>\n#include <unistd.h>\nint main(void) { int fd = memfd_create(\"f\", 0); lseek(fd, 4000, 0); lseek(fd, 321, 1); }";
    let Some(_) = compile("gcc", folder.path(), "seek.c", source, &["-O2"]) else { return };
    let Some(strip) = program("strip") else { return };
    stdout(
        std::process::Command::new(strip)
            .arg(env!("CARGO_BIN_EXE_ferf"))
            .arg("-o")
            .arg(folder.path().join("ferf")),
    );
    let text = stdout(tool("guest").arg("amd64").arg(folder.path()).args(["--", "sh", "-c", KPROBES]));
    for expected in [
        "test:seek ",
        "offset=321 whence=1 f_pos=4000",
        "arg1=4321",
        "offset=4000 whence=0\n",
        "the kernel refuses",
    ] {
        assert!(text.contains(expected), "{expected} in {text}");
    }
    assert!(!text.contains("test/seek"), "{text}");
}

/// Any program with the kernel's landmarks stands for a vmlinux.
#[test]
fn a_vmlinux_gives_places_from_its_start() {
    let (folder, source) = (scratch(), "int tick = 1; int count(int by) { return tick += by; }");
    let flags = ["-g", "-O2", "-nostdlib", "-static", "-Wl,-e,count,--defsym=_text=count-16"];
    let Some(vmlinux) = compile("gcc", folder.path(), "vmlinux.c", source, &flags) else { return };
    let line = stdout(ferf().args(["probe", "-D", "count by tick", "-k"]).arg(vmlinux));
    assert!(line.starts_with("p:probe/count _text+16 by=%") && line.contains(":s32 tick=@_text+"), "{line}");
}

#[test]
fn values_are_right_on_arm64() {
    let (Some(compiler), folder) = (cross_compiler("aarch64"), scratch()) else { return };
    fs::create_dir(folder.path().join("sys")).unwrap();
    let mut definitions = String::new();
    for name in ["sdt.h", "sdt-config.h"] {
        let Some(header) = installed(&format!("{SDT_HEADERS}/{name}")) else { return };
        fs::copy(header, folder.path().join("sys").join(name)).unwrap();
    }
    for level in ["0", "2"] {
        let (home, include) = (folder.path().join(level), folder.path().to_str().unwrap());
        fs::create_dir(&home).unwrap();
        // Optimised code would name a global by a relocation, which no probe can follow.
        let operands = format!("-DSTAP_SDT_ARG_CONSTRAINT={}", if level == "0" { "nor" } else { "nr" });
        let flags = ["-g", &format!("-O{level}"), "-I", include, &operands];
        let binary = compile(&compiler, &home, "values.c", VALUES, &flags).unwrap();
        for (number, (probe, _)) in KNOWN.iter().enumerate() {
            let lines = stdout(
                ferf().args(["probe", "-D", &format!("test:p{level}_{number}={probe}"), "-x"]).arg(&binary),
            );
            definitions += &lines.replace(include, ".");
        }
    }
    fs::write(folder.path().join("definitions"), definitions).unwrap();
    let script = "cp -r 0 2 definitions /tmp; cd /tmp; t=/sys/kernel/tracing; cat definitions >>$t/uprobe_events; \
                  echo 1 >$t/events/test/enable; 0/values; 2/values; grep -v '^#' $t/trace";
    let trace = stdout(tool("guest").arg("arm64").arg(folder.path()).args(["--", "sh", "-c", script]));
    assert_eq!(fields(&trace), known_fields().into_iter().flat_map(|it| [it; 2]).collect::<Vec<_>>());
}
