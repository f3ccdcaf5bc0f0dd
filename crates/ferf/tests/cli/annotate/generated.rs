//! BPF programs that other machines compiled.

use std::fs;
use std::process::Command;

use ferf_testkit::{corpus, program, scratch, stdout};
use serde_json::Value;

use super::{address, functions, instructions, len, listed, text};
use crate::recording::in_folder;

/// Capstone's names where objdump has others.
const ALIASES: [(&str, &str); 4] = [("brcl", "jgnop"), ("bcr", "nopr"), ("b.lo", "b.cc"), ("blo", "bcc")];

fn mnemonic(text: &str) -> &str {
    let name = text.split(' ').next().unwrap();
    let alias = ALIASES.iter().find(|(ours, _)| *ours == name);
    alias.map_or(name, |(_, theirs)| theirs)
}

#[test]
fn foreign_bpf_programs_are_as_their_objdumps_list_them() {
    let Some(corpus) = corpus() else { return };
    for (machine, count) in [("s390x-jit", 2), ("armhf", 1), ("arm64", 2)] {
        let folder = corpus.join("machines").join(machine);
        let theirs = listed(&fs::read_to_string(folder.join("bpf.jit.txt")).unwrap());
        let mut ours = functions(&mut in_folder(&folder, "annotate --json -i bpf.data"));
        ours.retain(|function| text(function, "name").starts_with("bpf_prog_"));
        // The kernel lists the program's first function first, and `mix` after it.
        ours.sort_by_key(|function| text(function, "name").ends_with("_mix"));
        assert_eq!(ours.len(), count, "{machine}");
        assert_eq!(ours[0]["notes"].to_string().contains("32-bit Arm kernel"), machine == "armhf");
        let mut start = 0;
        for function in &ours {
            let all = instructions(function);
            // Constants follow the return, where no two disassemblers need agree.
            let end = all.iter().rposition(|ours| ours["branch"] == "return").unwrap();
            for ours in &all[..=end] {
                let theirs = &theirs[&(start + address(ours) - address(function))];
                assert_eq!(
                    (len(ours), mnemonic(text(ours, "text"))),
                    (theirs.len, mnemonic(&theirs.text)),
                    "{ours}"
                );
            }
            start += all.iter().map(len).sum::<u64>();
        }
        let bytes: Vec<_> =
            ours.iter().flat_map(instructions).map(|ours| text(ours, "bytes").replace(' ', "")).collect();
        assert_eq!(
            bytes.concat(),
            ferf_binaries::hex(&fs::read(folder.join("bpf.jit.bin")).unwrap()),
            "{machine}"
        );
        if let [caller, callee] = &ours[..] {
            let call =
                instructions(caller).iter().find(|ours| ours["target"]["symbol"] == callee["name"]).unwrap();
            assert_eq!(call["source"][0]["text"], "h = mix(h) + i;");
        }
        emitted_files_agree(&folder, &ours);
    }
}

fn emitted_files_agree(folder: &std::path::Path, ours: &[Value]) {
    let (Some(objdump), Some(addr2line), out) = (program("objdump"), program("addr2line"), scratch()) else {
        return;
    };
    let paths = stdout(in_folder(folder, "annotate -i bpf.data --emit-elf").arg(out.path().join("new")));
    assert_eq!(paths.lines().count(), ours.len());
    for function in ours {
        let path = paths.lines().find(|path| path.contains(text(function, "name"))).unwrap();
        let theirs = listed(&stdout(Command::new(&objdump).args(["-dw", path])));
        let call_sites = instructions(function).iter().filter(|ours| ours["branch"].is_string());
        for ours in call_sites.take_while(|ours| ours["branch"] != "return") {
            assert_eq!(mnemonic(text(ours, "text")), mnemonic(&theirs[&address(ours)].text));
        }
        let placed = || instructions(function).iter().filter(|ours| ours["source"].is_array());
        let lines = stdout(
            Command::new(&addr2line)
                .args(["-se", path])
                .args(placed().map(|ours| text(ours, "address")))
                .stdin(std::process::Stdio::null()),
        );
        let expected: Vec<_> =
            placed().map(|ours| format!("hot.bpf.c:{}", ours["source"][0]["line"])).collect();
        assert_eq!(lines.lines().collect::<Vec<_>>(), expected);
    }
}
