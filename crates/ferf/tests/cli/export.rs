//! `ferf export` and `ferf profile`.

use std::fs;

use ferf_testkit::{compile, scratch, stdout};

use crate::recording::{CALLS, Recording, assert_refused, errors, in_folder};

fn stacks(folded: &str) -> Vec<(&str, u64)> {
    folded
        .lines()
        .map(|line| line.rsplit_once(' ').unwrap())
        .map(|(stack, weight)| (stack, weight.parse().unwrap()))
        .collect()
}

/// The tooltips of a flame graph, as an XML parser reads them.
fn tooltips(svg: &str) -> Vec<String> {
    let document = roxmltree::Document::parse_with_options(
        svg,
        roxmltree::ParsingOptions { allow_dtd: true, ..Default::default() },
    )
    .unwrap();
    document
        .descendants()
        .filter(|node| node.has_tag_name("title"))
        .map(|node| node.text().unwrap().into())
        .collect()
}

#[test]
fn folded_stacks_are_those_that_perf_prints() {
    let Some(recording) = Recording::of_calls("--call-graph dwarf -F 999 -e cpu-clock:u") else { return };
    let flags = "--no-inline --symbols heavy,light -i perf.data";
    let script = stdout(&mut recording.perf(&format!("script -F ip,sym {flags}")));
    let mut expected = std::collections::BTreeMap::<String, u64>::new();
    for sample in script.split("\n\n").filter(|sample| !sample.trim().is_empty()) {
        let names = sample.lines().rev().filter_map(|frame| frame.split_whitespace().nth(1));
        *expected
            .entry(
                ["calls"]
                    .into_iter()
                    .chain(names)
                    .collect::<Vec<_>>()
                    .join(";")
                    .replace("[unknown]", "[libc.so.6]"),
            )
            .or_default() += 1;
    }
    let folded = stdout(&mut recording.ferf(&format!("export --format folded {flags}")));
    assert_eq!(
        stacks(&folded),
        expected.iter().map(|(stack, &samples)| (stack.as_str(), samples)).collect::<Vec<_>>()
    );
    let by_period = stdout(&mut recording.ferf(&format!("export --format folded --weight period {flags}")));
    assert_eq!(stacks(&by_period)[0].1, stacks(&folded)[0].1 * (1_000_000_000 / 999));
}

#[test]
fn a_failed_export_leaves_the_earlier_file() {
    let Some(recording) = Recording::of_calls("-g -e cpu-clock:u") else { return };
    stdout(&mut recording.ferf("export -o out.svg"));
    let drawn = fs::read_to_string(recording.dir.path().join("out.svg")).unwrap();
    assert!(tooltips(&drawn).iter().any(|tooltip| tooltip.starts_with("heavy (")));
    assert_refused(&mut recording.ferf("export -o out.svg --comms nobody"), &["no samples pass"]);
    assert_refused(&mut recording.ferf("export -o out.svg -e cycles"), &["'cycles'", "cpu-clock:u"]);
    assert_refused(&mut recording.ferf("export -o out.txt"), &["--format"]);
    assert_refused(&mut recording.ferf("export --format svg -o ./perf.data"), &["the recording itself"]);
    assert_eq!(fs::read_to_string(recording.dir.path().join("out.svg")).unwrap(), drawn);
}

#[test]
fn profile_lists_the_hottest_functions_and_draws_them() {
    let dir = scratch();
    let Some(_) = compile("gcc", dir.path(), "calls.c", CALLS, &["-O1", "-fomit-frame-pointer"]) else {
        return;
    };
    let output = in_folder(dir.path(), "profile -- sh -c").arg("./calls; exit 3").output().unwrap();
    assert_eq!(output.status.code(), Some(3), "{}", errors(&output));
    assert!(errors(&output).contains("failed with status 3"));
    let table = String::from_utf8(output.stdout).unwrap();
    let rows: Vec<&str> = table.lines().filter(|line| line.contains("%  calls ")).collect();
    assert!(
        rows[0].ends_with(" heavy") && rows[1].ends_with(" light") && table.contains("flamegraph.svg"),
        "{table}"
    );
    let tooltips = tooltips(&fs::read_to_string(dir.path().join("flamegraph.svg")).unwrap());
    assert!(
        ["main (", "outer (", "middle (", "recurse (", "heavy ("]
            .iter()
            .all(|name| tooltips.iter().any(|tooltip| tooltip.starts_with(name)))
    );

    assert_refused(&mut in_folder(dir.path(), "profile -- ./missing"), &["./missing"]);
    assert_refused(&mut in_folder(dir.path(), "profile --svg ./perf.data ./calls"), &["--svg"]);
    let output = in_folder(dir.path(), "profile -o other --svg no/where.svg ./calls").output().unwrap();
    assert!(!output.status.success() && errors(&output).contains("no/where.svg"));
    let table = String::from_utf8(output.stdout).unwrap();
    assert!(table.contains(" heavy") && table.contains("report -i other"), "{table}");
}

#[test]
fn names_stay_text_in_every_output() {
    const SOURCE: &str = r#"
        #include <sys/prctl.h>
        static volatile long sink;
        __attribute__((noipa)) void plain(void) { for (long i = 0; i < 200000000; i++) sink++; }
        int main(void) { prctl(PR_SET_NAME, "\033[2J\n<a>;\"\xff"); plain(); }"#;
    let dir = scratch();
    let (Some(_), Some(objcopy)) =
        (compile("gcc", dir.path(), "odd.c", SOURCE, &["-O1"]), ferf_testkit::program("objcopy"))
    else {
        return;
    };
    stdout(std::process::Command::new(objcopy).current_dir(dir.path()).args([
        "--redefine-sym",
        "plain=[T; 2]</g>&\x1b]0;x\x07",
        "odd",
    ]));
    let run = |words: &str| stdout(&mut in_folder(dir.path(), words));
    for command in
        ["profile ./odd", "script --show-task-events", "report", "report -D", "export --format folded"]
    {
        let text = run(command);
        assert!(
            text.contains("\\x1b") && !text.contains(|c: char| c.is_control() && !"\n\t".contains(c)),
            "{command}"
        );
    }
    let folded = run("export --format folded");
    let (heaviest, _) = stacks(&folded).into_iter().max_by_key(|&(_, weight)| weight).unwrap();
    assert!(
        heaviest.starts_with("\\x1b[2J\\x0a<a>:\"\\xff;")
            && heaviest.ends_with(";main;[T: 2]</g>&\\x1b]0:x\\x07"),
        "{heaviest}"
    );
    assert!(
        tooltips(&run("export --format svg")).iter().any(|tooltip| tooltip.starts_with("[T: 2]</g>&\\x1b"))
    );
    let json: serde_json::Value = serde_json::from_str(&run("report --json --no-children")).unwrap();
    assert_eq!(json["events"][0]["rows"][0]["symbol"]["name"], "[T; 2]</g>&\\x1b]0;x\\x07");
}
