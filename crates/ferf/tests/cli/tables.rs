//! `events` and `list`, on described PMUs.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;

use ferf_testkit::{TempDir, scratch, stdout};
use serde_json::{Value, json};

const INTEL: &str = "event=config:0-7 umask=config:8-15 edge=config:18 any=config:21 inv=config:23 \
    cmask=config:24-31 offcore_rsp=config1:0-63 ldlat=config1:0-15 frontend=config1:0-23";

/// A described sysfs, and a home for tables.
struct Machine {
    root: TempDir,
    cpu_id: &'static str,
}

impl Machine {
    fn new(cpu_id: &'static str, cores: &[&str], formats: &str) -> Self {
        let machine = Self { root: scratch(), cpu_id };
        machine.write("sys/devices/system/cpu/online", "0-1");
        machine.pmu("software", 1, "");
        for (core, index) in cores.iter().zip(0..) {
            machine.pmu(core, 4 + 6 * index, formats);
            if cores.len() > 1 {
                machine.write(&format!("sys/bus/event_source/devices/{core}/cpus"), &index.to_string());
            }
        }
        machine
    }

    fn skylake() -> Self {
        Self::new("GenuineIntel-6-55-4", &["cpu"], INTEL)
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    fn write(&self, path: &str, content: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), format!("{content}\n")).unwrap();
    }

    fn pmu(&self, name: &str, kind: u32, formats: &str) {
        self.write(&format!("sys/bus/event_source/devices/{name}/type"), &kind.to_string());
        for (term, bits) in formats.split_whitespace().filter_map(|format| format.split_once('=')) {
            self.write(&format!("sys/bus/event_source/devices/{name}/format/{term}"), bits);
        }
    }

    fn on(&self, mut command: Command, args: &[&str]) -> Command {
        command.env("SYSFS_PATH", self.path("sys")).env("PERF_CPUID", self.cpu_id).env("NO_PROXY", "*");
        command.env("XDG_DATA_HOME", self.path("user")).env("XDG_DATA_DIRS", self.path("system"));
        command.current_dir(self.root.path()).args(args);
        command
    }

    fn run(&self, args: &[&str]) -> String {
        stdout(&mut self.on(crate::ferf(), args))
    }

    fn refusal(&self, args: &[&str]) -> String {
        let output = self.on(crate::ferf(), args).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{args:?}");
        String::from_utf8(output.stderr).unwrap()
    }

    fn list(&self, word: &str, key: &str) -> Vec<String> {
        let entries: Vec<Value> = serde_json::from_str(&self.run(&["list", "-j", word])).unwrap();
        entries.iter().filter_map(|entry| Some(entry[key].as_str()?.into())).collect()
    }

    /// A folder in perf's dialect, with one file.
    fn table(&self, folder: &str, entries: &str) {
        self.write(
            &format!("{folder}/mapfile.csv"),
            "Family-model,Version,Filename,EventType\nGenuineIntel-6-5[45],v1,a,core",
        );
        self.write(&format!("{folder}/a/pipe.json"), entries);
    }
}

const SMALL: &str = r#"[
  {"EventName": "TOY.ONE", "EventCode": "0xA8", "UMask": "0x01", "CounterMask": "2", "BriefDescription": "One"},
  {"MetricName": "toys", "MetricExpr": "TOY.ONE / cycles", "MetricGroup": "Play", "ScaleUnit": "100%"}
]"#;

#[test]
fn imports_sit_side_by_side_and_the_users_come_first() {
    let machine = Machine::skylake();
    machine.table("first", SMALL);
    machine.table("second", r#"[{"EventName": "toy.two", "EventCode": "0x2", "Unit": "cpu"}]"#);
    machine.table(
        "old",
        r#"[{"EventName": "toy.two", "EventCode": "9"}, {"EventName": "toy.x", "EventCode": "3"}]"#,
    );
    machine.run(&["events", "import", "first"]);
    machine.run(&["events", "import", "second"]);
    machine.run(&["events", "import", "old", "--into", "system/ferf/tables"]);
    assert_eq!(
        machine.list("toy.", "Encoding"),
        ["cpu/event=0xa8,umask=0x1,cmask=0x2/", "cpu/event=0x2/", "cpu/event=0x3/"]
    );
    assert_eq!(machine.run(&["list", "T*ONE"]), "\npipe:\n  toy.one\n       [One]\n");
    assert_eq!(machine.list("play", "MetricExpr"), ["TOY.ONE / cycles"]);
    assert!(machine.run(&["list", "metricgroup"]).contains("\nPlay\n"));
    assert!(machine.list("sw", "EventAlias").contains(&"cs".into()));
    assert!(machine.refusal(&["list", "tracepoint"]).contains("tracepoint"));
    let refusal = machine.refusal(&["record", "-e", "toy.onw", "true"]);
    assert!(refusal.contains("did you mean toy.one") && refusal.contains("ferf events import"), "{refusal}");
    assert!(Machine { cpu_id: "GenuineIntel-6-56-4", ..machine }.list("toy", "EventName").is_empty());
}

#[test]
fn files_as_editors_save_them_give_the_same_tables() {
    let machine = Machine::skylake();
    machine.table("clean", SMALL);
    machine.table(
        "odd",
        &format!("\u{feff}\r\n{}\r\n", SMALL.replace('\n', " \t\r\n").replace("0xA8", " 0XA8 ")),
    );
    machine
        .write("odd/mapfile.csv", "\u{feff}# A note\r\n \r\n\"GenuineIntel-6-5[45]\", v1 ,\ta , core \r\n\r");
    let [clean, odd] = ["clean", "odd"].map(|name| {
        machine.run(&["events", "import", name]);
        fs::read_to_string(machine.path(&format!("user/ferf/tables/{name}.jsonl"))).unwrap()
    });
    assert_eq!(clean, odd);
}

#[test]
fn a_bad_table_names_its_file_and_entry_and_replaces_nothing() {
    let machine = Machine::skylake();
    machine.table("t", SMALL);
    machine.run(&["events", "import", "t"]);
    let deep = "(".repeat(100_000);
    for (entry, cause) in [
        (json!({"EventName": "b", "EventCode": "0xzz"}), "entry 2 (b): EventCode is '0xzz'"),
        (json!({"EventName": "b\u{1b}"}), "it has no EventCode"),
        (json!({"ArchStdEvent": "b"}), "entry 2 (b): no file"),
        (
            json!({"MetricName": "m", "MetricExpr": "1 +"}),
            "entry 2 (m): MetricExpr: a name or a number is missing",
        ),
        (json!({"MetricName": "m", "MetricExpr": deep}), "entry 2 (m): MetricExpr: it is nested more than"),
        (json!(7), "entry 2: it is not an object"),
    ] {
        machine.table("t", &json!([{"EventName": "a", "EventCode": "1"}, entry]).to_string());
        let refusal = machine.refusal(&["events", "import", "t"]);
        assert!(refusal.contains("t/a/pipe.json") && refusal.contains(cause), "{refusal}");
        assert!(!refusal.contains('\u{1b}'));
    }
    assert_eq!(machine.list("toy.", "EventName"), ["toy.one"]);
}

/// Written by hand from the manual: every later ferf must read it.
#[test]
fn the_first_stored_format_is_read_and_plain_events_open_no_table() {
    let machine = Machine::skylake();
    let line = r#"{"event":"toy.one","terms":"event=0x5","later":1}"#;
    let index = json!({"format": 1, "cpus": [["GenuineIntel-6-55", 0]], "lengths": [line.len() + 1]});
    machine.write("user/ferf/tables/t.jsonl", &format!("{index}\n{line}"));
    assert_eq!(machine.list("toy", "Encoding"), ["cpu/event=0x5/"]);
    machine.write("user/ferf/tables/t.jsonl", &format!("{index}\n{line:.9}"));
    assert!(machine.refusal(&["list"]).contains("t.jsonl: its length"));
    // Events are resolved in order, so the others got by without the damaged file.
    let refusal =
        machine.refusal(&["record", "-e", "cycles,cs,r1a8,cpu/cycles/,cpu/event=1,edge/,toy.one", "true"]);
    assert!(refusal.contains("event 'toy.one'") && refusal.contains("t.jsonl"), "{refusal}");
}

/// Serves a folder on the loopback interface for as long as the tests run.
fn serve(folder: PathBuf) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let request: Vec<_> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let file = fs::read_to_string(folder.join(&request[0].split(' ').nth(1).unwrap()[1..]));
            let (status, body) = file.map_or((404, String::new()), |body| (200, body));
            write!(
                stream,
                "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            )
            .unwrap();
        }
    });
    url
}

#[test]
fn fetch_takes_this_cpus_files_in_intels_dialect() {
    let machine = Machine::new("GenuineIntel-6-97-2", &["cpu_core", "cpu_atom"], INTEL);
    machine.write(
        "site/mapfile.csv",
        "Family-model,Version,Filename,EventType,Core Type,Native Model ID,Core Role Name\n\
         GenuineIntel-6-55,V1,/absent.json,core,,,\n\
         GenuineIntel-6-97,V1,/A/small.json,hybridcore,0x20,0x1,Atom\n\
         GenuineIntel-6-97,V1,/A/big.json,hybridcore,0x40,0x1,Core\n\
         GenuineIntel-6-97,V1,/A/metrics.json,metrics,0x40,0x1,Core",
    );
    for (file, code) in [("small", "0xB7"), ("big", "0x2A,0x2B")] {
        let event = json!({"EventName": "TOY.A", "EventCode": code, "UMask": "0x01", "Invert": "0",
            "MSRIndex": "0x1a6,0x1a7", "MSRValue": "0x10001"});
        machine.write(&format!("site/A/{file}.json"), &json!({"Header": {}, "Events": [event]}).to_string());
    }
    let metric = json!({"MetricName": "Toy_Bound", "Category": "TMA", "Level": 1, "Formula": "a / b if c > = 1 else 1e9",
        "Events": [{"Name": "TOY.A:c2:SUP", "Alias": "a"}, {"Name": "PERF_METRICS.RETIRING", "Alias": "b"}],
        "Constants": [{"Name": "SOCKET_COUNT", "Alias": "c"}]});
    let url = serve(machine.path("site"));
    let fetch = ["events", "fetch", "--url", &url];
    assert!(machine.refusal(&fetch).contains("A/metrics.json: the server has no such file"));
    assert!(!machine.path("user").exists());
    machine.write("site/A/metrics.json", &json!({"Metrics": [metric]}).to_string());
    machine.run(&fetch);
    let encodings = ["cpu_atom/event=0xb7", "cpu_core/event=0x2a"]
        .map(|it| format!("{it},umask=0x1,offcore_rsp=0x10001/"));
    assert_eq!(machine.list("toy.a", "Encoding"), encodings);
    let formula = r"TOY.A@cmask\=0x2@k / topdown\-retiring if #num_packages >= 1 else 1e9";
    assert_eq!(machine.list("TopdownL1", "MetricExpr"), [formula]);
    assert!(
        Machine { cpu_id: "AuthenticAMD-25-11-1", ..machine }.refusal(&fetch).contains("ferf events import")
    );
}
