//! The clients themselves.

use std::collections::HashMap;
use std::{fs, iter};

use ferf_testkit::{client, installed, stdout};
use object::Object;

use super::{Desk, WORK, assert_true_stacks};

fn folded(text: &str) -> impl Iterator<Item = (String, u64)> {
    text.lines()
        .map(|line| line.rsplit_once(' ').unwrap())
        .map(|(stack, n)| (stack.into(), n.parse().unwrap()))
}

#[test]
fn cargo_flamegraph_draws_whole_stacks() {
    let (Some(desk), Some(flamegraph)) = (Desk::new(), client("bin/flamegraph")) else { return };
    for flags in ["", "--no-inline -z 3"] {
        // It passes the folded stacks through a command of the user's on their way to the picture.
        let mut command = desk.command(&flamegraph, flags);
        command.env("PERF", crate::ferf().get_program()).args(["--post-process", "tee folded", "--"]);
        stdout(command.args(WORK.split(' ')));
        assert_true_stacks(folded(&fs::read_to_string(desk.0.path("folded")).unwrap()));
        assert!(fs::read_to_string(desk.0.path("flamegraph.svg")).unwrap().contains("<title>long_way ("));
        assert_eq!(desk.perf("report --header-only").contains("level = 3"), !flags.is_empty());
    }
}

#[test]
fn inferno_folds_what_ferf_folds() {
    let (Some(desk), Some(inferno)) = (Desk::new(), client("bin/inferno-collapse-perf")) else { return };
    desk.perf(&format!("record -g -z {WORK}"));
    for words in ["script", "script --header -F +pid"] {
        fs::write(desk.0.path("script"), desk.perf(words)).unwrap();
        assert_true_stacks(folded(&stdout(&mut desk.command(&inferno, "script"))));
    }
}

#[test]
fn bolt_counts_the_hot_functions_samples() {
    let (Some(desk), Some(bolt)) = (Desk::new(), installed("/usr/lib/llvm-19/bin/perf2bolt")) else { return };
    for flags in ["", "-z"] {
        desk.perf(&format!("record {flags} {WORK}"));
        stdout(&mut desk.command(&bolt, "-nl -p perf.data -o profile work"));
        let profile = fs::read_to_string(desk.0.path("profile")).unwrap();
        let counts = profile.lines().filter_map(|line| line.strip_prefix("1 work ")?.split(' ').nth(1));
        let samples = desk.perf("script -F ip,sym").lines().filter(|line| line.ends_with(" work")).count();
        assert!(samples > 10);
        assert_eq!(counts.map(|count| count.parse::<usize>().unwrap()).sum::<usize>(), samples, "{profile}");
    }
}

/// The stacks in perfparser's stream, whose events each have a length, a kind and big-endian fields.
fn parsed_stacks(stream: &[u8]) -> Vec<(String, u64)> {
    let mut rest = &stream.strip_prefix(b"QPERFSTREAM\0").unwrap()[4..];
    let (mut parents, mut symbols, mut texts) = (HashMap::new(), HashMap::new(), HashMap::new());
    let mut samples: Vec<Vec<i32>> = Vec::new();
    while let Some((length, after)) = rest.split_first_chunk() {
        let event;
        (event, rest) = after.split_at(u32::from_le_bytes(*length) as usize);
        let number = |at: usize| i32::from_be_bytes(event[at..at + 4].try_into().unwrap());
        match event[0] {
            3 => drop(parents.insert(number(1), number(29))),
            4 => drop(symbols.insert(number(1), number(5))),
            5 => drop(texts.insert(number(1), String::from_utf8_lossy(&event[9..]))),
            13 => samples.push((0..number(21) as usize).map(|frame| number(25 + 4 * frame)).collect()),
            _ => {}
        }
    }
    let name = |&place: &i32| {
        let mut outwards = iter::successors(Some(place), |place| parents.get(place).copied());
        outwards.find_map(|place| texts.get(symbols.get(&place)?)).map_or("?", |name| name)
    };
    samples.iter().map(|frames| (frames.iter().rev().map(name).collect::<Vec<_>>().join(";"), 1)).collect()
}

#[test]
fn hotspots_parser_finds_whole_stacks() {
    let parser = client("hotspot/usr/lib/x86_64-linux-gnu/libexec/hotspot-perfparser");
    let (Some(desk), Some(parser)) = (Desk::new(), parser) else { return };
    // Debian's build of it cannot read -z.
    for flags in ["", "--keep-stacks", "--switch-events"] {
        desk.perf(&format!(
            "record -o F --call-graph dwarf,8192 --aio --sample-cpu --mmap-pages 16M {flags} {WORK}"
        ));
        stdout(&mut desk.command(&parser, "--input F --output stream"));
        let stacks = parsed_stacks(&fs::read(desk.0.path("stream")).unwrap());
        assert_eq!(stacks.len(), desk.perf("script -i F -F event").lines().count());
        assert_true_stacks(stacks);
    }
}

#[test]
fn samply_imports_whole_stacks() {
    let (Some(desk), Some(samply)) = (Desk::new(), client("samply/bin/samply")) else { return };
    let program = fs::read(desk.0.path("work")).unwrap();
    let symbols = object::File::parse(&*program).unwrap().symbol_map();
    // This release cannot read -z, from perf either.
    for flags in ["-g", "--keep-stacks"] {
        desk.perf(&format!("record {flags} {WORK}"));
        stdout(&mut desk.command(&samply, "import --save-only -o profile.json perf.data"));
        let profile: serde_json::Value =
            serde_json::from_slice(&fs::read(desk.0.path("profile.json")).unwrap()).unwrap();
        let mut stacks = Vec::new();
        for thread in profile["threads"].as_array().unwrap() {
            let cell = |table: &str, column: &str, row: u64| thread[table][column][row as usize].as_u64();
            // samply leaves each frame as a library and an address in it.
            let name = |node: u64| {
                let frame = cell("stackTable", "frame", node)?;
                let resource = cell("funcTable", "resource", cell("frameTable", "func", frame)?)?;
                let library = &profile["libs"][cell("resourceTable", "lib", resource)? as usize];
                let symbol = symbols.containing(cell("frameTable", "address", frame)?)?;
                (library["name"] == "work").then(|| symbol.name())
            };
            for leaf in thread["samples"]["stack"].as_array().unwrap() {
                let nodes = iter::successors(leaf.as_u64(), |&node| cell("stackTable", "prefix", node));
                let mut names: Vec<_> = nodes.map(|node| name(node).unwrap_or("?")).collect();
                names.reverse();
                stacks.push((names.join(";"), 1));
            }
        }
        assert_true_stacks(stacks);
    }
}
