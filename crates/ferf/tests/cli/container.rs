//! How commands find their recording, and what they say when they cannot read it.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};

use ferf_abi::{ByteOrder, Event};
use ferf_perfdata::{Features, Output, Writer};
use ferf_testkit::{compile, program, scratch, skip, stdout};

use crate::ferf;

fn start(path: &Path) -> Writer {
    let events = [Event { name: "a\x1b[2Jname".into(), ..Event::default() }];
    Writer::create(Output::File(path), ByteOrder::NATIVE, &events, Features::default(), None).unwrap()
}

const LISTED: &str = "a\\x1b[2Jname\n";

fn refusal(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &[][..]));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn the_input_is_perf_data_unless_standard_input_is_a_pipe() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    start(&path).finish().unwrap();
    assert_eq!(stdout(ferf().arg("evlist").current_dir(&dir)), LISTED);
    assert_eq!(stdout(ferf().args(["evlist", "-i", "-"]).stdin(File::open(&path).unwrap())), LISTED);
    let mut cat = Command::new("cat").arg(&path).stdout(Stdio::piped()).spawn().unwrap();
    assert_eq!(stdout(ferf().arg("evlist").stdin(cat.stdout.take().unwrap())), LISTED);
    cat.wait().unwrap();
}

#[test]
fn a_fifo_carries_a_recording_from_writer_to_reader() {
    let dir = scratch();
    let path = dir.path().join("fifo");
    stdout(Command::new("mkfifo").arg(&path));
    std::thread::scope(|scope| {
        scope.spawn(|| start(&path).finish().unwrap());
        assert_eq!(stdout(ferf().args(["evlist", "-i"]).arg(&path)), LISTED);
    });
}

#[test]
fn what_cannot_be_read_is_refused_with_cause_and_remedy() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    let message = || refusal(ferf().arg("evlist").current_dir(&dir));
    assert!(message().contains("No such file") && message().contains("ferf record"));
    for (bytes, cause) in [
        (&b""[..], "it is empty; "),
        (b"some text, and no recording", "not a perf.data recording; "),
        (b"PERFILE2h\0\0\0\0\0\0\0", "damaged at offset 0x0: the file ends at byte 16"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert!(message().contains(cause), "{}", message());
    }
    assert!(refusal(ferf().args(["evlist", "-i"]).arg(dir.path())).contains("without a `data` file"));
}

#[test]
fn an_unfinished_recording_is_read_with_a_warning() {
    let dir = scratch();
    let _writer = start(&dir.path().join("perf.data"));
    let output = ferf().arg("evlist").current_dir(&dir).output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(0), LISTED.as_bytes()));
    assert!(String::from_utf8_lossy(&output.stderr).contains("warning: perf.data: it was not finished"));
}

#[test]
fn another_users_recording_needs_force() {
    let dir = scratch();
    let path = dir.path().join("perf.data");
    start(&path).finish().unwrap();
    if std::os::unix::fs::chown(&path, Some(54321), None).is_err() {
        return skip("only root can give a file away");
    }
    assert!(refusal(ferf().arg("evlist").current_dir(&dir)).contains("pass -f"));
    assert_eq!(stdout(ferf().args(["evlist", "-f"]).current_dir(&dir)), LISTED);
}

#[test]
fn buildid_list_gives_the_id_of_a_binary_and_of_the_kernel() {
    let dir = scratch();
    let flags = ["-Wl,--build-id=0x0123456789abcdef"];
    let Some(binary) = compile("cc", dir.path(), "empty.c", "int main(void) { return 0; }", &flags) else {
        return;
    };
    assert_eq!(stdout(ferf().args(["buildid-list", "-i"]).arg(binary)), "0123456789abcdef\n");
    let Some(perf) = program("perf") else { return };
    let [ours, perfs] = [ferf(), Command::new(perf)]
        .map(|mut tool| tool.args(["buildid-list", "-k"]).output().unwrap().stdout);
    assert_eq!(ours, perfs);
}
