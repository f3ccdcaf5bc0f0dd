//! What `stat` makes of the counters.

use std::io::{BufRead, BufReader};

use rustix::process::Signal;

use super::model::{LOCAL, Model, TOTAL};
use super::{ALL, BANDWIDTH, Mounted, Running, refusal, rows, until};

#[test]
fn bandwidth_is_summed_over_sockets_and_sub_numa_nodes_once_and_occupancy_is_not() {
    for (nodes_per_cache, occupancy) in [(1, ["L3_00 300", "L3_01 50"]), (2, ["L3_00 350", "L3_01 0"])] {
        let mut model = Model::with(&[]);
        model.nodes_per_cache = nodes_per_cache;
        let Some(fs) = Mounted::new(model) else { return };
        let flags = format!("-e {ALL},resctrl/mbm_remote_bytes/,page-faults");
        let rows = fs.count(&flags, "use 0 1000 700 100; (use 0 1000 700 300); use 1 40 10 50");
        assert!(rows[0].starts_with("page-faults"), "{rows:?}");
        assert_eq!(rows[1..3], occupancy.map(|level| format!("llc_occupancy/ {level}")));
        assert_eq!(rows[3..], ["mbm_total_bytes/ 2040", "mbm_local_bytes/ 1410", "mbm_remote_bytes/ 630"]);
        assert_eq!(fs.groups(), [""]);
    }
}

#[test]
fn the_machine_is_its_control_groups_and_nothing_is_changed() {
    let Some(fs) = Mounted::new(Model::with(&["gold", "gold/mon_groups/db", "mon_groups/web"])) else {
        return;
    };
    let charge = |bytes| fs.groups().iter().for_each(|group| fs.model().charge(group, 1, [bytes, 0, 8]));
    charge(1 << 60);
    let expected = [
        ("-a", 8, &["mbm_total_bytes/ 400"][..]),
        ("-a --per-cache", 8, &["mbm_total_bytes/ L3_00 0", "mbm_total_bytes/ L3_01 400"]),
        (
            "--resctrl-group gold,web",
            6,
            &["mbm_total_bytes/ group gold 200", "mbm_total_bytes/ group web 100"],
        ),
    ];
    for (flags, files, expected) in expected {
        let stat = fs.start(&format!("stat -j -e {BANDWIDTH} {flags}"));
        until(|| fs.model().reads.len() == files);
        charge(100);
        assert_eq!(rows(&stat.end(Signal::INT)), expected);
    }
    assert!(fs.model().changes.is_empty());
    assert!(
        refusal(&mut fs.ferf(&format!("stat -e {BANDWIDTH} --resctrl-group no true")))
            .contains("no group 'no'")
    );
}

#[test]
fn a_control_group_is_unknown_if_the_kernel_drops_or_regains_a_part_of_it() {
    const WEB: &str = "mon_groups/web";
    fn fail(model: &mut Model, word: Option<&'static str>) {
        model.groups.get_mut(WEB).unwrap().failure = word;
    }
    let cases: [(_, fn(&mut Model), _); 5] = [
        (None, |model| model.rmdir(WEB).unwrap(), "counter fell"),
        (None, |model| fail(model, Some("Error")), "Error"),
        (Some("Unavailable"), |model| fail(model, None), "Unavailable"),
        (Some("Unavailable"), |_| {}, "900"),
        (None, |model| model.mkdir("mon_groups/new").unwrap(), "900"),
    ];
    for (at_first, change, expected) in cases {
        let mut model = Model::with(&[WEB]);
        model.charge(WEB, 1, [500, 0, 0]);
        fail(&mut model, at_first);
        let Some(fs) = Mounted::new(model) else { return };
        let stat = fs.start(&format!("stat -j -a -e {BANDWIDTH}"));
        let reads = if at_first.is_some() { 6 } else { 4 };
        until(|| fs.model().reads.values().sum::<usize>() == reads);
        change(&mut fs.model());
        fs.model().charge("", 1, [900, 0, 0]);
        assert_eq!(rows(&stat.end(Signal::INT)), [format!("mbm_total_bytes/ {expected}")]);
    }
}

#[test]
fn a_control_group_is_unknown_if_it_or_a_part_of_it_has_no_counter() {
    for assigned in ["", "mon_groups/web"] {
        let mut model = Model::with(&["mon_groups/web"]);
        model.counters = Some(1);
        model.assign(assigned, TOTAL).unwrap();
        let Some(fs) = Mounted::new(model) else { return };
        assert_eq!(fs.count(&format!("-a -e {BANDWIDTH}"), "use 0 9 7 0"), ["mbm_total_bytes/ Unassigned"]);
        let ranked = ferf_testkit::stdout(&mut fs.ferf("resctrl --watch -I 1 --count 1"));
        let root = ranked.lines().find(|line| line.starts_with('/')).unwrap();
        assert_eq!(
            root.split_whitespace().nth(1),
            Some(if assigned.is_empty() { "0.0" } else { "<Unassigned>" })
        );
    }
}

#[test]
fn each_file_is_read_once_in_an_interval_and_levels_are_not_added_over_time() {
    let Some(fs) = Mounted::new(Model::with(&[])) else { return };
    fs.model().charge("", 0, [5, 5, 4096]);
    let flags = format!("stat -x, -a -e {ALL},resctrl/mbm_remote_bytes/ -I 10 --interval-count 5 --summary");
    let text = String::from_utf8(fs.ferf(&flags).output().unwrap().stderr).unwrap();
    assert_eq!(
        text.lines().filter(|line| line.contains(",4096,bytes,resctrl/llc_occupancy/ [L3_00],")).count(),
        6
    );
    assert!(
        text.contains("summary,4096,") && text.lines().all(|line| line.split(',').count() == 8),
        "{text}"
    );
    assert_eq!(Vec::from_iter(fs.model().reads.values().copied()), [6; 6]);
}

#[test]
fn words_and_resets_are_gaps_with_their_reasons() {
    let Some(fs) = Mounted::new(Model::with(&["mon_groups/web"])) else { return };
    let mut stat = fs.start(&format!("stat -x, -I 10 -e {BANDWIDTH} --resctrl-group web"));
    let mut lines =
        BufReader::new(stat.0.as_mut().unwrap().stderr.take().unwrap()).lines().map(Result::unwrap);
    let mut wait_for = |text: &str| lines.by_ref().take(3000).find(|line| line.contains(text)).unwrap();
    let fail = |word| fs.model().groups.get_mut("mon_groups/web").unwrap().failure = word;
    for word in ["Unavailable", "Error"] {
        fail(Some(word));
        assert!(wait_for(word).contains(",<not counted>,"));
        fs.model().charge("mon_groups/web", 0, [9000, 0, 0]);
        fail(None);
        assert!(wait_for("MB/s").contains(",0,bytes,"), "what passed during a gap belongs to no interval");
    }
    fs.model().groups.get_mut("mon_groups/web").unwrap().counts.clear();
    assert!(wait_for("counter fell").contains(",<not counted>,"));
    fs.model().rmdir("mon_groups/web").unwrap();
    wait_for("unreadable");
}

#[test]
fn counters_are_assigned_as_far_as_there_are_any() {
    let mut model = Model::with(&["mon_groups/web"]);
    model.counters = Some(2);
    model.assign("", TOTAL).unwrap();
    let Some(fs) = Mounted::new(model) else { return };
    assert_eq!(fs.count(&format!("-e resctrl/{LOCAL}/"), "use 0 9 7 0"), ["mbm_local_bytes/ 7"]);
    let both = format!("-e {BANDWIDTH},resctrl/{LOCAL}/");
    assert_eq!(fs.count(&both, "use 0 9 7 0"), ["mbm_total_bytes/ 9", "mbm_local_bytes/ Unassigned"]);
    let said = |flags: &str| {
        String::from_utf8(fs.ferf(&format!("stat {flags} true")).output().unwrap().stderr).unwrap()
    };
    assert!(said(&both).contains("no counter is free for mbm_local_bytes"));
    assert!(said(&format!("-a -e {BANDWIDTH}")).contains("bandwidth is unknown, in mon_groups/web"));
}

#[test]
fn mpam_has_no_local_bytes_and_its_ids_belong_to_control_groups() {
    let mut model = Model::with(&["gold", "gold/mon_groups/db"]);
    model.events.retain(|event| *event != LOCAL);
    (model.counters, model.assigns_on_mkdir, model.has_rmids_per_control, model.rmids) =
        (Some(4), true, true, 2);
    let Some(fs) = Mounted::new(model) else { return };
    assert_eq!(fs.count(&format!("-e {BANDWIDTH}"), "use 1 64 0 0"), ["mbm_total_bytes/ 64"]);
    assert!(refusal(&mut fs.ferf(&format!("stat -e {ALL} true"))).contains("no event 'mbm_local_bytes'"));
    let process = Running::idle();
    fs.model().move_task(process.pid(), "gold").unwrap();
    let said = refusal(&mut fs.ferf(&format!("stat -e {BANDWIDTH} -p {} true", process.pid())));
    assert!(said.contains("no RMID is left for a monitoring group under 'gold'"), "{said}");
}

#[test]
fn what_resctrl_cannot_honour_is_refused_by_name() {
    let Some(fs) = Mounted::new(Model::with(&[])) else { return };
    let cases = [
        ("stat -e resctrl/llc_occupancy/u true", "no terms or modifiers"),
        ("stat -e {resctrl/llc_occupancy/,cycles} true", "cannot be grouped"),
        ("stat -e resctrl/llc_occupancy/ -a -A true", "-A"),
        ("stat record -e resctrl/llc_occupancy/ true", "record --resctrl"),
        ("stat --resctrl-take true", "--resctrl-take needs"),
        ("record --resctrl-group web true", "needs --resctrl"),
        ("record --resctrl --wall true", "--wall cannot be used with --resctrl"),
    ];
    for (words, cause) in cases {
        let said = refusal(&mut fs.ferf(words));
        assert!(said.contains(cause), "{words}: {said}");
    }
    assert!(fs.model().changes.is_empty());
}
