//! `ferf resctrl`, `list` and `doctor`; and machines that lack resctrl.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use ferf_testkit::{corpus, stdout};
use serde_json::{Value, json};

use super::model::Model;
use super::{BANDWIDTH, Mounted, Running};
use crate::ferf;

#[test]
fn groups_are_listed_with_their_gaps_and_nothing_is_changed() {
    let mut model = Model::with(&["gold", "gold/mon_groups/db", "mon_groups/web"]);
    model.nodes_per_cache = 2;
    model.charge("gold/mon_groups/db", 3, [u64::MAX, 2, 3]);
    model.groups.get_mut("mon_groups/web").unwrap().failure = Some("Error");
    let Some(fs) = Mounted::new(model) else { return };
    let all: Value = serde_json::from_str(&stdout(&mut fs.ferf("resctrl list --json"))).unwrap();
    assert_eq!(all["resources"][0]["events"], json!(["llc_occupancy", "mbm_total_bytes", "mbm_local_bytes"]));
    assert_eq!(all["domains"][1]["nodes"], json!([2, 3]));
    let [_, web, _, db] = &all["groups"].as_array().unwrap()[..] else { panic!("{all}") };
    assert_eq!(
        db["readings"]["L3_01"],
        json!({"llc_occupancy": 3, "mbm_total_bytes": u64::MAX, "mbm_local_bytes": 2})
    );
    assert_eq!(web["readings"]["L3_00"]["gaps"]["llc_occupancy"], "Error");
    assert!(stdout(&mut fs.ferf("resctrl list")).contains("<Error>"));
    assert!(stdout(&mut fs.ferf("list resctrl")).contains(BANDWIDTH));
    assert!(
        stdout(&mut fs.ferf("doctor")).lines().any(|line| line.split_whitespace().eq(["resctrl", "yes"]))
    );
    assert!(fs.model().changes.is_empty());
}

#[test]
fn the_noisy_group_leads_and_its_parent_is_not_blamed() {
    let Some(fs) = Mounted::new(Model::with(&["gold", "gold/mon_groups/db", "mon_groups/web"])) else {
        return;
    };
    let mut watch = fs.ferf("resctrl list --watch --json -I 100").stdout(Stdio::piped()).spawn().unwrap();
    let (lines, _watch) = (BufReader::new(watch.stdout.take().unwrap()).lines(), Running(Some(watch)));
    // Between two rounds of reading, so that a parent and its child see the same.
    super::until(|| {
        let mut model = fs.model();
        let is_between = model.reads.len() == 24 && model.reads.values().min() == model.reads.values().max();
        is_between.then(|| model.charge("gold/mon_groups/db", 1, [1 << 30, 0, 1 << 20])).is_some()
    });
    let mut rankings =
        lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap()["groups"].take());
    let groups = rankings.find(|groups| groups[0]["mbm_total_bytes/s"] != 0).unwrap();
    assert_eq!(groups[0]["name"], "gold/mon_groups/db");
    assert_eq!(groups[0]["llc_occupancy L3_01"], 1 << 20);
    assert!((1..4).all(|other| groups[other]["mbm_total_bytes/s"] == 0), "{groups}");
    let table = stdout(&mut fs.ferf("resctrl --watch -I 1 --count 1 --top 1"));
    assert!(
        table
            .lines()
            .nth(1)
            .unwrap()
            .split_whitespace()
            .eq("gold/mon_groups/db 0.0 0.0 0.0 0.0 1.0".split(' '))
    );
}

#[test]
fn the_corpus_lists_as_its_files_read() {
    let Some(root) = corpus().map(|corpus| corpus.join("resctrl")) else { return };
    let listed = stdout(ferf().env("FERF_RESCTRL_ROOT", &root).args(["resctrl", "list", "--json"]));
    let all: Value = serde_json::from_str(&listed).unwrap();
    let found = stdout(std::process::Command::new("find").arg(&root).args(["-name", "mon_data"]));
    assert_eq!(all["groups"].as_array().unwrap().len(), found.lines().count());
    for group in all["groups"].as_array().unwrap() {
        let folder = root.join(group["name"].as_str().unwrap().trim_matches('/'));
        for (domain, readings) in group["readings"].as_object().unwrap() {
            for (event, number) in readings.as_object().unwrap() {
                let file = fs::read_to_string(folder.join(format!("mon_data/mon_{domain}/{event}"))).unwrap();
                assert_eq!(number.to_string(), file.trim());
            }
        }
    }
}

#[test]
fn the_mount_table_tells_a_missing_mount_from_missing_support() {
    let kernel = ferf_host::fake::Fake::new("0");
    let host: std::sync::Arc<dyn ferf_host::Host> = kernel.clone();
    let failure = || ferf_resctrl::Mount::find(&host).err().unwrap().to_string();
    assert!(failure().contains("no resctrl support"));
    kernel.file("/proc/filesystems", "nodev\tproc\nnodev\tresctrl\n");
    assert!(failure().contains("mount -t resctrl"));
    kernel.file("/proc/mounts", "proc /proc proc rw 0 0\nnone /mnt/my\\040rdt resctrl rw 0 0\n");
    assert!(failure().contains("on /mnt/my rdt has"));
}
