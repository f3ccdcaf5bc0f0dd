//! Stacks that outgrow their copies, on the running kernel. The programs' code says which stacks are right.
//!
//! A loaded machine makes more gaps but never a wrong frame, so the shares that are asked for are low.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use ferf_analysis::GAP_NAME;
use ferf_host::{Linux, machine};
use ferf_testkit::{NOBODY, TempDir, compile, scratch, skip, stdout};

use crate::ferf;

const DEEP: &str = include_str!("../../../testkit/programs/deep.c");
const HUGE_FRAME: &str = include_str!("../../../testkit/programs/huge_frame.c");
const VDSO: &str = include_str!("../../../testkit/programs/vdso.c");
const ALTERNATING: &str = include_str!("../../../testkit/programs/alternating.c");

/// A folder with a program and a copy of ferf, which an ordinary user can use too.
struct Lab {
    folder: TempDir,
    user: Option<u32>,
}

/// A stack from the root inwards, as far as the function that does the work, and its samples.
type Stack = (Vec<String>, u64);

impl Lab {
    fn new(source: &str) -> Option<Self> {
        let is_root = rustix::process::geteuid().is_root();
        let is_open =
            machine::setting(&Linux::from_environment(), "perf_event_paranoid").is_some_and(|it| it <= 2);
        if !is_root && !is_open {
            skip("this user may not use perf events");
            return None;
        }
        let folder = scratch();
        compile("cc", folder.path(), "program.c", source, &["-O2", "-fomit-frame-pointer", "-pthread"])?;
        // The build folder may be closed to others. A copy by another process leaves no writer open here.
        stdout(Command::new("cp").arg(ferf().get_program()).arg(folder.path()));
        fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o777)).unwrap();
        Some(Self { folder, user: (is_root && is_open).then_some(NOBODY) })
    }

    fn ferf(&self, words: &str) -> Command {
        let mut command = Command::new(self.folder.path().join("ferf"));
        command.current_dir(self.folder.path()).env("HOME", self.folder.path()).args(words.split(' '));
        self.user.map(|user| command.uid(user).gid(user));
        command
    }

    fn record(&self, arguments: &str) -> Vec<Stack> {
        stdout(&mut self.ferf(&format!("record -g -e cpu-clock -m 1M ./program {arguments}")));
        let stacks = self.stacks();
        assert!(!stacks.is_empty());
        stacks
    }

    fn stacks(&self) -> Vec<Stack> {
        let output = self.ferf("export --format folded").output().unwrap();
        let stack = |line: &str| {
            let (names, samples) = line.rsplit_once(' ')?;
            let mut names: Vec<_> = names.split(';').skip(1).map(String::from).collect();
            names.truncate(names.iter().position(|name| name.starts_with("work"))? + 1);
            Some((names, samples.parse().unwrap()))
        };
        String::from_utf8_lossy(&output.stdout).lines().filter_map(stack).collect()
    }
}

/// Whether the frames from `truth`'s first on are those of `truth`, with any run of them replaced by one gap.
fn is_right(names: &[String], truth: &[&str]) -> bool {
    let start = names.iter().position(|name| name == truth[0] || name == GAP_NAME);
    let names: Vec<_> = names[start.unwrap_or(0)..].iter().map(String::as_str).collect();
    match names.split(|&name| name == GAP_NAME).collect::<Vec<_>>()[..] {
        [all] => all == truth,
        [outer, inner] => truth.starts_with(outer) && truth[outer.len()..].ends_with(inner),
        _ => false,
    }
}

fn share(stacks: &[Stack], is_counted: impl Fn(&[String]) -> bool) -> f64 {
    let counted: u64 = stacks.iter().filter(|(names, _)| is_counted(names)).map(|(_, samples)| samples).sum();
    counted as f64 / stacks.iter().map(|(_, samples)| samples).sum::<u64>() as f64
}

fn is_whole(names: &[String]) -> bool {
    names[0] == "_start" && names.iter().all(|name| name != GAP_NAME)
}

fn assert_whole(source: &str, truth: &[&str]) {
    let Some(lab) = Lab::new(source) else { return };
    let stacks = lab.record("500");
    stacks.iter().for_each(|(names, _)| assert!(is_right(names, truth), "{names:?}"));
    assert!(share(&stacks, is_whole) > 0.5, "{stacks:?}");
}

fn assert_no_wrong_caller(stacks: &[Stack]) {
    for (names, _) in stacks {
        let truths =
            [["take_turns", "caller_a", "huge", "work_a"], ["take_turns", "caller_b", "huge", "work_b"]];
        assert!(truths.iter().any(|truth| is_right(names, truth)), "{names:?}");
    }
}

#[test]
fn deep_recursion_is_whole() {
    assert_whole(DEEP, &[&["main"], &["descend"; 400][..], &["work"]].concat());
}

#[test]
fn a_huge_frame_is_crossed() {
    assert_whole(HUGE_FRAME, &["main", "caller", "huge", "work"]);
}

#[test]
fn the_vdso_is_crossed() {
    let Some(lab) = Lab::new(VDSO) else { return };
    let stacks = lab.record("100");
    assert!(stacks.iter().all(|(names, _)| is_whole(names) && is_right(names, &["main", "work"])));
    let all = stdout(&mut lab.ferf("export --format folded"));
    assert!(!all.lines().any(|line| line.contains("clock_gettime") && line.contains(GAP_NAME)), "{all}");
}

#[test]
fn callers_that_take_turns_become_a_gap_inside_the_certain_frames() {
    let Some(lab) = Lab::new(ALTERNATING) else { return };
    let stacks = lab.record("500");
    assert_no_wrong_caller(&stacks);
    let keeps_outer_frames =
        |names: &[String]| names[0] == "_start" && names.iter().any(|name| name == "main");
    assert!(share(&stacks, keeps_outer_frames) > 0.5, "{stacks:?}");
    let report = lab.ferf("report --stdio").output().unwrap();
    let text = [report.stdout, report.stderr].concat();
    assert!(String::from_utf8_lossy(&text).contains("marked a gap"));
}

#[test]
fn no_rhythm_gives_a_wrong_caller() {
    let Some(lab) = Lab::new(ALTERNATING) else { return };
    for arguments in ["200 50 50", "300 2000 500", "100 150000 150000", "150 1000 1000 3", "10 50 50"] {
        assert_no_wrong_caller(&lab.record(arguments));
    }
}

#[cfg(target_arch = "x86_64")]
fn by_pointer(source: &str) -> String {
    source.replace("return huge(", "return (*(__typeof__(huge) *volatile[]){huge})(")
}

/// With two more frames above the huge one, its code cannot show that the callers differ.
#[test]
fn observations_alone_find_callers_that_take_turns() {
    let between = "__attribute__((noipa)) int near(void (*work)(void)) { return huge(work) + 3; }
        __attribute__((noipa)) int far(void (*work)(void)) { return near(work) + 4; }
        __attribute__((noipa)) int caller_a";
    let source = ALTERNATING.replace("return huge(", "return far(");
    let Some(lab) = Lab::new(&source.replace("__attribute__((noipa)) int caller_a", between)) else { return };
    for arguments in ["300 50 50", "300 1000 1000", "100 400000 400000"] {
        let mut stacks = lab.record(arguments);
        stacks.iter_mut().for_each(|(names, _)| names.retain(|name| name != "near" && name != "far"));
        assert_no_wrong_caller(&stacks);
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_caller_too_rare_to_be_observed_is_found_in_the_code() {
    let never_b = ALTERNATING.replace("        caller_b();", "        if (limit < 0) caller_b();");
    for source in [by_pointer(&never_b), never_b] {
        let Some(lab) = Lab::new(&source) else { return };
        assert_eq!(share(&lab.record("200"), is_whole), 0.0);
    }
}

#[test]
fn held_samples_reach_the_file_while_the_program_idles() {
    let idles = HUGE_FRAME.replace("    return 0;", "    return getchar() != -1;");
    let Some(lab) = Lab::new(&format!("#include <stdio.h>\n{idles}")) else { return };
    let mut command = lab.ferf("record -q -g -e cpu-clock -m 1M ./program 50");
    let mut recorder = command.stdin(Stdio::piped()).spawn().unwrap();
    // All of them are younger than the hold when the program stops, and nothing follows to push them out.
    let have_arrived = (0..600).any(|_| {
        thread::sleep(Duration::from_millis(100));
        !lab.stacks().is_empty()
    });
    drop(recorder.stdin.take());
    assert!(recorder.wait().unwrap().success() && have_arrived);
}
