//! `probe`, `latency` and the probes of `-e`: the values that programs really pass, and both perfs' definitions.

mod guests;
mod latency;

use std::collections::BTreeSet;
use std::fs;
use std::time::{Duration, Instant};

use ferf_testkit::{compile, installed, new_perf, old_perf, skip};

use crate::site::Site;

const UPROBES: &str = "/sys/kernel/tracing/uprobe_events";
const SDT_HEADERS: &str = "/usr/include/x86_64-linux-gnu/sys";
const VALUES: &str = include_str!("values.c");
const CALLS: &str = include_str!("calls.cc");

/// Probes in `values.c`, and what each records.
const KNOWN: [(&str, &[&str]); 8] = [
    ("work n text:string last", &["n=-6 text_string=\"hello\" last=1000"]),
    (
        "work node->in.small node->in.name:string node->in.high:u node->next->id node->text:string",
        &["small=-3 name=\"inner\" high=99 id=41 text=\"deep\""],
    ),
    (
        "work@values.c third=node->row[2] node->row counter zeroed[2]",
        &["third=30 row={10,20,30,40} counter=-77 zeroed=123"],
    ),
    ("twice half", &["half=-6", "half=-6"]),
    ("values.c:29 local", &["local=-42"]),
    ("work:6 local", &["local=-42"]),
    ("work%return $retval:s64", &["arg1=1088"]),
    ("sdt_shop:sale", &["arg1=1088 arg2=-3 arg3=17 arg4=-77"]),
];

fn site() -> Option<Site> {
    if !cfg!(target_arch = "x86_64") || fs::File::options().append(true).open(UPROBES).is_err() {
        skip("it needs x86-64, and the right to add uprobes");
        return None;
    }
    installed(&format!("{SDT_HEADERS}/sdt.h"))?;
    let site = Site::new()?;
    for (name, perf) in [("new", new_perf()?), ("old", old_perf()?)] {
        std::os::unix::fs::symlink(perf, site.path(name)).unwrap();
    }
    Some(site)
}

fn build(site: &Site, compiler: &str, name: &str, source: &str, flags: &str) -> Option<()> {
    compile(compiler, &site.path(""), name, source, &flags.split(' ').collect::<Vec<_>>()).map(drop)
}

/// The fields on each line that prints an event's.
fn fields(text: &str) -> Vec<&str> {
    let mut fields: Vec<_> = text.lines().filter_map(|line| Some(line.rsplit_once(") ")?.1.trim())).collect();
    fields.sort_unstable();
    fields
}

fn known_fields() -> Vec<&'static str> {
    let mut fields = KNOWN.map(|(_, fields)| fields).concat();
    fields.sort_unstable();
    fields
}

/// The kernel's probes in a site's programs.
fn probes_of(site: &Site) -> usize {
    fs::read_to_string(UPROBES).unwrap().matches(site.path("").to_str().unwrap()).count()
}

fn until(is_done: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn recorded_values_are_those_that_the_program_passed() {
    let Some(site) = site() else { return };
    let form = |(probe, _): (&str, _)| {
        format!("-e '{}{probe}' ", if probe.starts_with("sdt_") { "" } else { "uprobe:values:" })
    };
    for flags in ["-gdwarf-4 -O0 -no-pie", "-gdwarf-5 -O2 -gsplit-dwarf", "-gdwarf-4 -O2"] {
        let Some(()) = build(&site, "gcc", "values.c", VALUES, flags) else { return };
        site.run(&format!("$FERF record -q {} ./values", KNOWN.map(form).concat()));
        assert_eq!(fields(&site.run("$FERF script")), known_fields(), "{flags}");
        assert_eq!(probes_of(&site), 0);
    }
    for perf in ["new", "old"] {
        assert!(site.run(&format!("./{perf} script")).contains("n=-6 text_string=\"hello\" last=1000"));
    }
}

#[test]
fn what_cannot_be_probed_is_refused_with_the_reason() {
    let Some(site) = site() else { return };
    let Some(()) = build(&site, "gcc", "values.c", VALUES, "-g -O2") else { return };
    for (probe, reason) in [
        ("values.c:36 gone", "register has been reused"),
        ("forgets real", "floating-point"),
        ("work nothing", "no such variable"),
        ("work node->in", "name one of its members"),
        ("work node->row[4]", "outside the array"),
        ("work node->lost", "has no member 'lost'"),
        ("work%return n", "gone when it returns"),
        ("work $retval", "only a %return probe"),
        ("twice%return", "always inlined"),
        ("forgets+1", "no instruction is known to start"),
        ("work+9999", "past the function's end"),
        ("values.c:9", "no statement starts"),
        ("missing", "has no function 'missing'"),
        ("%sdt_shop:theft", "has no marker"),
    ] {
        let said = site.refusal(&format!("$FERF probe -x values -D '{probe}'"));
        assert!(said.contains(reason), "{probe}: {said}");
    }
    assert!(site.run("! $FERF probe --bootconfig -D f 2>&1").contains("--bootconfig"));
}

#[test]
fn definitions_and_listings_are_the_newest_perfs() {
    let Some(site) = site() else { return };
    for level in ["-O0", "-O2"] {
        let Some(()) = build(&site, "gcc", "values.c", VALUES, &format!("-g {level}")) else { return };
        for probe in
            ["work", "wor*", "g:e=work%return $retval", "work n node->next->id node->row[1] text:string"]
        {
            let [ours, perfs] =
                ["$FERF", "./new"].map(|tool| site.run(&format!("{tool} probe -x ./values -D '{probe}'")));
            assert_eq!(ours, perfs);
        }
    }
    assert!(
        site.run("$FERF probe -x values -V work")
            .starts_with("Available variables at work\n\t@<work+0>\n\t\tchar*\ttext\n")
    );
    assert!(site.run("$FERF probe -x values -L work").contains("\n      6      use(local); // LINE\n"));
    assert_eq!(site.run("$FERF probe -x values -F 'sdt_* | w*'"), "sdt_shop:sale\nwork\n");
}

#[test]
fn each_tool_sees_and_removes_the_others_probes() {
    struct Group<'a>(&'a Site, String);
    impl Drop for Group<'_> {
        fn drop(&mut self) {
            let _ = self.0.shell(&format!("$FERF probe -q -d '{}:*'", self.1)).output();
        }
    }
    let Some(site) = site() else { return };
    let Some(()) = build(&site, "gcc", "values.c", VALUES, "-g -O2") else { return };
    let Group(_, group) = &Group(&site, format!("test_{}", std::process::id()));
    site.run(&format!("$FERF probe -n -x values {group}:dry=work"));
    let bad = site.refusal(&format!("$FERF probe -x values -a {group}:good=work -a '{group}:bad=work %zz'"));
    assert!(bad.contains("Invalid register name") && probes_of(&site) == 0, "{bad}");
    for (adder, remover) in [("$FERF", "./new"), ("./old", "$FERF")] {
        site.run(&format!("{adder} probe -x ./values -a '{group}:w=work n' -a '{group}:r=work%return'"));
        assert!(site.refusal(&format!("$FERF probe -x values {group}:w=work")).contains("already exists"));
        assert!(site.run(&format!("$FERF probe -f -x values {group}:w=work 2>&1")).contains(":w_1 "));
        let list = |tool| {
            site.run(&format!("{tool} probe -l '{group}:*'"))
                .lines()
                .map(String::from)
                .collect::<BTreeSet<_>>()
        };
        assert_eq!((list("$FERF"), 3), (list("./new"), probes_of(&site)));
        site.run(&format!("$FERF record -q -e {group}:w ./values"));
        assert_eq!(fields(&site.run("$FERF script")), ["n=-6"]);
        site.run(&format!("{remover} probe -d '{group}:*'"));
        assert_eq!(probes_of(&site), 0);
    }
}

#[test]
fn rust_and_cpp_go_by_their_own_names() {
    let Some(site) = site() else { return };
    for level in ["-Copt-level=0", "-O"] {
        let Some(()) = build(&site, "rustc", "till.rs", include_str!("till.rs.txt"), &format!("-g {level}"))
        else {
            return;
        };
        site.run("$FERF record -q -e 'uprobe:till:shop::Till::ring price self.total n=self.pair.1:u item.length:u' ./till");
        assert_eq!(fields(&site.run("$FERF script")), ["price=-12 total=-5 n=70 length=3"]);
    }
    let Some(()) = build(&site, "g++", "calls.cc", CALLS, "-g -O2") else { return };
    site.run("$FERF record -q -e 'uprobe:calls:shop::Till::ring(int const&) price this->code' ./calls");
    assert_eq!(
        fields(&site.run("$FERF script")),
        (1..=8).map(|price| format!("price={price} code=9")).collect::<Vec<_>>()
    );
    assert!(site.run("$FERF probe -x calls -D Till::ring%return 2>&1").contains("an exception or a panic"));
}

#[test]
fn calls_are_counted_in_threads_and_children_and_have_whole_stacks() {
    let Some(site) = site() else { return };
    let Some(()) = build(&site, "g++", "calls.cc", CALLS, "-O2") else { return };
    let counts = |flags| {
        let rows = site.run(&format!("$FERF stat -x, --log-fd 1 {flags} ./calls"));
        rows.lines().map(|row| row.split(',').take(3).collect::<Vec<_>>().join(" ")).collect::<Vec<_>>()
    };
    let expected = ["1001  uprobe:./calls:descend", "9  uprobe:calls:Till::ring"];
    for target in ["", "-a"] {
        assert_eq!(counts(format!("{target} -e uprobe:./calls:descend,uprobe:calls:Till::ring")), expected);
        site.run(&format!("$FERF record -q -g {target} -e uprobe:calls:jumpy ./calls"));
        assert!(site.folded().contains(";main;jumpy"), "{}", site.folded());
        for perf in ["new", "old"] {
            assert_eq!(
                site.run(&format!("./{perf} script -F event")).matches("uprobe:calls:jumpy").count(),
                10
            );
        }
    }
    assert!(!site.run("./new evlist -v").contains("config1"));
    assert!(site.run("$FERF probe -x libc -D usleep").starts_with("p:probe_libc/usleep /"));
}

#[test]
fn nothing_is_left_after_a_kill() {
    let Some(site) = site() else { return };
    let Some(()) = build(&site, "gcc", "values.c", VALUES, "-O2") else { return };
    let (group, _) = site.start("$FERF stat -e uprobe:values:work sh -c 'echo running; sleep 60'");
    assert_eq!(probes_of(&site), 1);
    drop(group);
    until(|| probes_of(&site) == 0);
}
