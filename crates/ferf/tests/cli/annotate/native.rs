//! A recording of a C program: its counts, its source and the flags.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::process::Command;
use std::time::{Duration, SystemTime};

use ferf_testkit::{compile, new_perf, program, scratch, stdout};

use super::{address, functions, hex, instructions, listed, text};
use crate::recording::{Recording, assert_refused, assert_same_lines};

const SOURCE: &str = r#"#include <stdio.h>
volatile unsigned seed;
static inline unsigned mix(unsigned x) { return x * 31 + (x >> 3); }
__attribute__((noinline)) unsigned hot(int rounds) {
	unsigned sum = 1;
	for (int i = 0; i < rounds; i++) {
		sum = mix(sum) + seed;
		if (seed) puts("never");
	}
	return sum;
}
__attribute__((noinline)) void warm(int rounds) { while (rounds--) seed = 0; }
int main(void) { warm(20000000); return !hot(60000000); }
"#;

fn recorded(events: &str, flags: &[&str]) -> Option<Recording> {
    let recording = Recording { dir: scratch(), perf: new_perf()? };
    let flags = [&["-O2", "-g", "-no-pie"], flags].concat();
    compile("gcc", recording.dir.path(), "hot.c", SOURCE, &flags)?;
    stdout(&mut recording.perf(&format!("record -q -N -o perf.data {events} ./hot")));
    Some(recording)
}

/// Each instruction's line up to its address, with single spaces, and each function's heading.
fn counts(output: &str) -> Vec<String> {
    let count = |line: &str| {
        if line.contains("Source code & Disassembly") {
            return Some(line.to_owned());
        }
        let (numbers, rest) = line.split_once(" : ").filter(|(numbers, _)| !numbers.trim().is_empty())?;
        Some(format!("{numbers} {:x}", hex(rest.split_once(':')?.0)?))
    };
    output.lines().filter_map(count).collect()
}

#[test]
fn counts_are_perfs() {
    let Some(recording) = recorded("-e {cpu-clock:u,task-clock:u}", &[]) else { return };
    for flags in ["-d hot", "-n hot", "--show-total-period -s warm", "--percent-type local-hits hot"] {
        let words = format!("annotate -i perf.data --stdio {flags}");
        let [ours, perfs] =
            [recording.ferf(&words), recording.perf(&words)].map(|mut it| counts(&stdout(&mut it)));
        assert_same_lines(flags, ours.iter().map(String::as_str), perfs.iter().map(String::as_str));
    }
    let [ours, perfs] = [Recording::ferf, Recording::perf]
        .map(|tool| stdout(&mut tool(&recording, "annotate -i perf.data --stdio2 hot")));
    assert_same_lines("heading", ours.lines().skip(1).take(1), perfs.lines().skip(1).take(1));
    let apart = stdout(&mut recording.ferf("annotate --no-group hot"));
    assert!(apart.contains(" for cpu-clock:u (") && apart.contains(" for task-clock:u ("));
    let jumps = |output: &str| {
        let arrows = output.lines().filter_map(|line| Some(&line[line.find(['↓', '↑', '→', '←'])?..]));
        arrows.map(|jump| jump.split_whitespace().collect::<Vec<_>>().join(" ")).collect::<Vec<_>>()
    };
    assert_eq!(jumps(&ours), jumps(&perfs));
}

#[test]
fn instructions_are_objdumps_and_lines_are_addr2lines() {
    let Some(recording) = recorded("-e cpu-clock:u", &["-fno-plt"]) else { return };
    let run = |name: &str, words: &str| {
        Some(stdout(Command::new(program(name)?).current_dir(&recording.dir).args(words.split(' '))))
    };
    let Some(theirs) = run("objdump", "-dw hot").map(|output| listed(&output)) else { return };
    for flags in ["", "--objdump objdump"] {
        let hot = &functions(&mut recording.ferf(&format!("annotate --json hot {flags}")))[0];
        for ours in instructions(hot) {
            let words = |text: &str| text.split('#').next().unwrap().split_whitespace().collect::<String>();
            if !text(ours, "text").contains("nop") {
                assert_eq!(words(text(ours, "text")), words(&theirs[&address(ours)].text));
            }
        }
        for name in ["<puts@got>", "<seed>"] {
            assert!(
                instructions(hot).iter().any(|ours| text(ours, "text").ends_with(name)),
                "{name} in {hot}"
            );
        }
    }
    let hot = &functions(&mut recording.ferf("annotate --json hot"))[0];
    let addresses: Vec<_> = instructions(hot).iter().map(|ours| text(ours, "address")).collect();
    let Some(lines) = run("addr2line", &format!("-ie hot {}", addresses.join(" "))) else { return };
    let places: Vec<_> =
        instructions(hot).iter().flat_map(|ours| ours["source"].as_array().unwrap()).collect();
    let ours: Vec<_> =
        places.iter().map(|place| format!("{}:{}", text(place, "file"), place["line"])).collect();
    assert_same_lines(
        "lines",
        ours.iter().map(String::as_str),
        lines.lines().map(|line| line.split(" (").next().unwrap()),
    );
    for place in places {
        assert_eq!(
            text(place, "text"),
            SOURCE.lines().nth(place["line"].as_u64().unwrap() as usize - 1).unwrap().trim()
        );
    }
    let mut sums = BTreeMap::<_, u64>::new();
    for ours in instructions(hot).iter().filter(|ours| ours["samples"] != 0) {
        *sums.entry(ours["source"][0]["line"].as_u64()).or_default() += ours["samples"].as_u64().unwrap();
    }
    let hottest = hot["lines"].as_array().unwrap();
    assert_eq!(
        sums,
        hottest.iter().map(|line| (line["line"].as_u64(), line["samples"].as_u64().unwrap())).collect()
    );
    assert!(hottest.is_sorted_by_key(|line| std::cmp::Reverse(line["period"].as_u64())));
}

#[test]
fn source_is_shown_or_its_absence_explained() {
    let Some(recording) = recorded("-e cpu-clock:u", &[]) else { return };
    let annotate = |flags: &str| stdout(&mut recording.ferf(&format!("annotate hot {flags}")));
    let inlined = ": hot.c:7  sum = mix(sum) + seed;\n         :   hot.c:3 (mix)  static inline";
    let clean = annotate("");
    assert!(clean.contains(inlined) && clean.contains("<puts@plt>") && !clean.contains("(Source"), "{clean}");
    assert!(annotate("--no-inline").contains(": hot.c:3  static inline"));
    assert!(!annotate("--no-source").contains("hot.c"));
    assert!(
        annotate("-l").starts_with("\nSorted summary") && annotate("-l --no-source").contains(" // hot.c:")
    );
    assert!(annotate("-M intel").contains("DWORD PTR [rip+") && annotate("--asm-raw").contains(":   c3 "));
    assert!(annotate("--stdio-color").contains("\x1b[31m"));
    let (file, moved) = (recording.dir.path().join("hot.c"), recording.dir.path().join("moved"));
    assert!(annotate("-P").contains(&format!(": {}:7 ", file.display())));

    let written = file.metadata().unwrap().modified().unwrap();
    fs::create_dir(&moved).unwrap();
    fs::remove_file(&file).unwrap();
    stdout(Command::new("mkfifo").arg(&file));
    assert!(annotate("").contains(&format!("(Source not found: {}; ", file.display())));
    let save = |text: &str, time: SystemTime| {
        fs::write(moved.join("hot.c"), text).unwrap();
        File::options().write(true).open(moved.join("hot.c")).unwrap().set_modified(time).unwrap();
        annotate(&format!("--prefix moved --prefix-strip {}", file.components().count() - 2))
    };
    assert_eq!(save(&format!("\u{feff}{}", SOURCE.replace('\n', "\r\n")), written), clean);
    assert!(save(SOURCE, written + Duration::from_secs(3600)).contains("(Source changed since the build"));
    assert!(save("one line", written).contains("(Source changed since the build"));
    assert!(save(&SOURCE.replace("+ seed", "\x1b[2J"), written).contains("mix(sum) \\x1b[2J;"));
}

#[test]
fn functions_are_chosen_or_refused_with_a_reason() {
    let Some(recording) = recorded("-e cpu-clock:u", &[]) else { return };
    let all = functions(&mut recording.ferf("annotate --json"));
    assert!(all.len() > 1 && all.is_sorted_by_key(|function| std::cmp::Reverse(function["period"].as_u64())));
    let global = functions(&mut recording.ferf("annotate --json --percent-type global-period"));
    let percent: f64 =
        global.iter().flat_map(instructions).map(|ours| ours["percent"].as_f64().unwrap()).sum();
    assert!((90.0..100.001).contains(&percent), "{percent}");
    assert_eq!(functions(&mut recording.ferf("annotate --json --percent-limit 50")), all[..1]);
    assert_eq!(
        stdout(&mut recording.ferf("annotate --num-threads 1")),
        stdout(&mut recording.ferf("annotate --num-threads 3"))
    );
    for (flags, said) in [
        ("ho", "these have: 'hot'"),
        ("-c other", "no samples pass the filters"),
        ("-d other", "no named function"),
        ("--percent-limit 100", "--percent-limit"),
        ("--emit-elf out", "no BPF or jitdump function"),
        ("--emit-elf out -l", "--emit-elf"),
        ("--json -n", "--json"),
        ("--max-stack 1", "--max-stack"),
        ("--data-type", "--data-type"),
    ] {
        assert_refused(&mut recording.ferf(&format!("annotate {flags}")), &[said]);
    }
    // A debug file has the symbols, and no code.
    let Some(objcopy) = program("objcopy") else { return };
    stdout(Command::new(objcopy).args(["--only-keep-debug", "hot"]).current_dir(&recording.dir));
    assert_refused(&mut recording.ferf("annotate hot"), &["hot"]);
}

#[test]
fn script_shows_the_sampled_instruction_and_its_line() {
    let Some(recording) = recorded("-e cpu-clock:u", &[]) else { return };
    let words = "script -i perf.data -S hot,warm -F tid,ip,insn,insnlen,srccode";
    let [ours, perfs] = [recording.ferf(words), recording.perf(words)].map(|mut it| stdout(&mut it));
    assert_same_lines("script", ours.lines(), perfs.lines());
    let hot = &functions(&mut recording.ferf("annotate --json hot"))[0];
    for line in stdout(&mut recording.ferf("script -S hot -F ip,disasm")).lines() {
        let (ip, shown) = line.split_once("\t\t").unwrap();
        assert!(
            instructions(hot).iter().any(|it| Some(address(it)) == hex(ip) && text(it, "text") == shown),
            "{line}"
        );
    }
}
