//! `pt dump`, `pt encode` of a listing, and `pt decode`.

use std::fs;
use std::process::{Command, Output};

use ferf_testkit::{TempDir, compile, program, scratch, stdout};

use crate::ferf;

const START: &str = "psb\nmode.exec 64\n";

struct Folder(TempDir);

impl Folder {
    /// With the trace of a listing in `trace`.
    fn new(listing: &str) -> Self {
        let folder = Self(scratch());
        folder.write("listing", listing);
        folder.text("encode listing -o trace");
        folder
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    fn pt(&self, arguments: &str) -> Output {
        ferf().current_dir(&self.0).arg("pt").args(arguments.split(' ')).output().unwrap()
    }

    fn text(&self, arguments: &str) -> String {
        stdout(ferf().current_dir(&self.0).arg("pt").args(arguments.split(' ')))
    }

    fn refusal(&self, arguments: &str) -> String {
        let output = self.pt(arguments);
        assert!(!output.status.success() && output.stdout.is_empty(), "{arguments}");
        String::from_utf8(output.stderr).unwrap()
    }

    fn addresses(&self, arguments: &str) -> Vec<u64> {
        let text = self.text(&format!("decode trace {arguments}"));
        text.lines()
            .filter(|line| !line.starts_with('#'))
            .map(|line| u64::from_str_radix(line, 16).unwrap())
            .collect()
    }
}

#[test]
fn a_listing_gives_the_same_bytes_however_it_was_saved() {
    let folder = Folder::new(
        "raw bytes=ff05\npsb\npip cr3=0x1a2b000\ncbr 7 bytes=02030701\nraw bytes=c900\npsb\nraw bytes=19",
    );
    let (trace, listing) = (fs::read(folder.0.path().join("trace")).unwrap(), folder.text("dump trace"));
    assert!(listing.contains("00000012 pip cr3=0x1a2b000\n"), "{listing}");
    for saved in [
        listing.clone(),
        format!("\u{feff}{}", listing.replace('\n', "\r\n\r\n")),
        listing.replace('\n', "\r"),
        listing.replace(' ', " \t").to_uppercase().trim_end().into(),
    ] {
        folder.write("saved", &saved);
        assert_eq!(folder.pt("encode saved").stdout, trace, "{saved:?}");
    }
    folder.write("saved", "psb\n\nmtc 0x100\n");
    assert!(folder.refusal("encode saved -o trace").contains("saved, line 3: a value does not fit"));
    assert_eq!(fs::read(folder.0.path().join("trace")).unwrap(), trace);
}

#[test]
fn instructions_events_and_errors_have_their_lines() {
    let folder =
        Folder::new(&format!("{START}tsc 5\npsbend\ntip.pge low32 0xabcdef\ntip low16 0\ntsc 9\ntnt T\novf"));
    folder.write("code", [0x90, 0xff, 0xe0]);
    let expected = "# time 0x5\n# psb\n# begin at 0xabcdef\n0000000000abcdef\n0000000000abcdf0\n# time 0x9\n\
        # error at 0xab0000, offset 0x2c: no code at this address\n# overflow, offset 0x2d: the CPU dropped packets\n";
    assert_eq!(folder.text("decode trace --image code@0xabcdef --time"), expected);
    assert_eq!(
        folder.text("decode --image code@abcdef trace --stats"),
        "instructions: 2\noverflows: 1\nerrors: 1\n"
    );
    assert!(folder.refusal("decode code --image code@0").contains("no PSB"));
    assert!(folder.refusal("decode trace --image code").contains("FILE@ADDRESS"));
    assert!(
        folder.refusal("decode trace --image code@ffffffffffffffff").contains("past the highest address")
    );
}

#[test]
fn images_follow_cr3() {
    let folder =
        Folder::new(&format!("{START}pip cr3=0xa000\nfup low16 0\npsbend\npip cr3=0xb000\nfup low16 7"));
    // The move to CR3 is shared, and what follows it is not.
    folder.write("shared", [0x90, 0x0f, 0x22, 0xd8, 0x0f, 0x1f, 0x00]);
    folder.write("own", [0x66, 0x90, 0x90]);
    let images = "--image own@4,cr3=0xb000 --image shared@0";
    assert_eq!(folder.addresses("--image shared@0"), [0, 1, 4]);
    assert_eq!(folder.addresses(images), [0, 1, 4, 6]);
    assert_eq!(folder.addresses(&format!("{images} --cr3 0xa000")), [0, 1]);
    assert_eq!(folder.addresses(&format!("{images} --cr3 0xb001")), [4, 6]);
}

#[test]
fn a_filter_tells_which_jump_ended_the_trace() {
    let folder = Folder::new(&format!("{START}fup low16 0\npsbend\ntip.pgd suppressed"));
    folder.write("code", [0xeb, 0, 0xeb, 0, 0x0f, 0x05]);
    assert_eq!(folder.addresses("--image code@0"), [0, 2, 4]);
    assert_eq!(folder.addresses("--image code@0 --cpu 6/94/3 --filter 0-3"), [0, 2]);
}

#[test]
fn threads_list_a_long_trace_in_order() {
    let (mut listing, mut expected) = (String::new(), Vec::new());
    for start in (0..6000).map(|index| index * 7 % 250) {
        listing += &format!(
            "{START}fup low16 {start}\npsbend\nfup low16 {}\ntip low16 {}\n",
            start + 2,
            (start + 7) % 250
        );
        expected.extend([start, start + 1]);
    }
    let folder = Folder::new(&listing);
    folder.write("code", [0x90; 256]);
    assert!(folder.addresses("--image code@0") == expected);
    assert_eq!(
        folder.text("decode trace --image code@0 --stats"),
        "instructions: 12000\noverflows: 0\nerrors: 0\n"
    );
}

#[cfg(target_arch = "x86_64")]
#[test]
fn an_elf_file_is_placed_by_its_load_base() {
    let (dir, source) = (scratch(), ".globl _start\n_start: xor %eax, %eax\nsyscall\n");
    for (flag, base, shift) in
        [("-pie", 0x5555_0000, 0x5555_0000), ("-no-pie", 0x40_0000, 0), ("-no-pie", 0, 0)]
    {
        let Some((binary, nm)) =
            compile("gcc", dir.path(), "a.s", source, &["-nostdlib", flag]).zip(program("nm"))
        else {
            return;
        };
        let symbols = stdout(Command::new(nm).arg(&binary));
        let linked = symbols.lines().find_map(|line| line.strip_suffix(" T _start")).unwrap();
        let start = u64::from_str_radix(linked, 16).unwrap() + shift;
        let folder = Folder::new(&format!("{START}psbend\ntip.pge low32 {start}\ntip.pgd suppressed"));
        assert_eq!(folder.addresses(&format!("--image {}@{base:#x}", binary.display())), [start, start + 2]);
    }
}
