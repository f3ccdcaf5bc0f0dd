//! Register sampling on the running kernel beside perf, and files spelt out from the kernel's header.

use std::fs;
use std::path::Path;
use std::process::Command;

use ferf_testkit::{TempDir, compile, new_perf, old_perf, scratch, stdout};
use serde_json::{Value, json};

use crate::recording::{assert_refused, in_folder};

pub const PROGRAM: &str = include_str!("../../../testkit/programs/registers.c");

fn recorded(flags: &str) -> Option<TempDir> {
    let folder = scratch();
    compile("cc", folder.path(), "hold.c", PROGRAM, &["-O2", "-fomit-frame-pointer"])?;
    stdout(&mut in_folder(folder.path(), &format!("record -N -e cpu-clock:u {flags} ./hold")));
    Some(folder)
}

fn samples(folder: &Path, flags: &str) -> Vec<Value> {
    let text = stdout(&mut in_folder(folder, format!("script --json {flags}").trim_end()));
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
#[cfg(target_arch = "x86_64")]
fn known_values_come_back_as_both_perfs_print_them() {
    for flags in ["-I --user-regs", "-Ir13,DI --user-regs di,r13", "-g -I di,r13 --user-regs=rdi,r13"] {
        let Some(folder) = recorded(flags) else { return };
        let words = ["script", "-G", "-F", "ip,sym,iregs,uregs"];
        let ours = stdout(&mut in_folder(folder.path(), &words.join(" ")));
        for perf in [new_perf(), old_perf()].into_iter().flatten() {
            assert_eq!(ours, stdout(Command::new(perf).args(words).current_dir(&folder)));
        }
        let held: Vec<_> = samples(folder.path(), "").into_iter().filter(|it| it["sym"] == "hold").collect();
        let is_known = |set: &Value| {
            set["R13"] == "0x1122334455667788" && ["0x1000", "0x40"].iter().any(|it| set["DI"] == *it)
        };
        let known = held.iter().filter(|sample| is_known(&sample["iregs"]) && is_known(&sample["uregs"]));
        assert!(held.len() > 20 && known.count() + 2 >= held.len(), "{held:?}");
        if flags.starts_with("-g") {
            assert_eq!(held[9]["uregs"].as_object().unwrap().len(), 3);
            assert_eq!(held[9]["stack"].as_array().unwrap().last().unwrap()["sym"], "_start");
        }
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn values_are_ranked() {
    let Some(folder) = recorded("--user-regs=di") else { return };
    let report = stdout(&mut in_folder(folder.path(), "report --json -s sym,ureg:di"));
    let rows = serde_json::from_str::<Value>(&report).unwrap()["events"][0]["rows"].take();
    let all = samples(folder.path(), "");
    for (row, value) in rows.as_array().unwrap().iter().zip(["0x1000", "0x40"]) {
        let count = all.iter().filter(|it| it["sym"] == "hold" && it["uregs"]["DI"] == value).count();
        assert_eq!((&row["ureg:di"], &row["samples"]), (&json!(value), &json!(count)));
    }
    assert!(stdout(&mut in_folder(folder.path(), "report -s sym,ureg:DI")).contains("User DI"));
    assert_refused(&mut in_folder(folder.path(), "report -s ureg:si"), &["--user-regs=si"]);
    assert_refused(&mut in_folder(folder.path(), "report -s ireg:di"), &["-Idi"]);
    assert_refused(&mut in_folder(folder.path(), "report -s ureg:x0"), &["x0"]);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn what_is_listed_records_and_the_rest_is_refused_by_name() {
    let folder = scratch();
    let listed = stdout(&mut in_folder(folder.path(), "record -e cpu-clock -I?"));
    let names: Vec<_> = listed.strip_prefix("available registers: ").unwrap().split_whitespace().collect();
    assert_eq!(names.join(" "), "AX BX CX DX SI DI BP SP IP FLAGS CS SS R8 R9 R10 R11 R12 R13 R14 R15");
    for name in ["ssp", "zmm", "r16", "xmm", "opmask", "ds", "nothing"] {
        assert_refused(
            &mut in_folder(folder.path(), &format!("record -e cpu-clock -Iax,{name} true")),
            &[name],
        );
    }
    assert!(!folder.path().join("perf.data").exists());
    stdout(&mut in_folder(folder.path(), &format!("record -e cpu-clock -I{} true", names.join(","))));
    // After the command's name, the words are its own.
    assert_eq!(stdout(&mut in_folder(folder.path(), "record -qI -o x echo -Iax -z3")), "-Iax -z3\n");
}

/// A pipe of an x86-64 machine whose samples hold an address and the interrupt's registers, and nothing else.
fn spelt_out(is_big_endian: bool, mask: u64, has_simd: bool, samples: &[(u16, &[u64])]) -> TempDir {
    let mut out = Vec::new();
    let mut put = |fields: &[(usize, u64)]| {
        for &(size, value) in fields {
            let bytes = value.to_le_bytes().into_iter().take(size);
            if is_big_endian { out.extend(bytes.rev()) } else { out.extend(bytes) }
        }
    };
    put(&[(8, u64::from_le_bytes(*b"PERFILE2")), (8, 16)]);
    // HEADER_ATTR: type, size, config, period, sample_type; sample_regs_intr at 96; the SIMD fields at 144.
    put(&[(4, 64), (2, 0), (2, 8 + 176), (4, 0), (4, 176), (8, 0), (8, 1), (8, 1 | 1 << 18)]);
    put(&[&[(8, 0); 8][..], &[(8, mask)], &[(8, 0); 5]].concat());
    let simd = [(2, 1), (2, 1), (2, 8), (2, 0), (4, 0xff), (4, 0), (8, 0xffff_ffff), (8, 0)];
    put(&simd.map(|(size, value)| (size, if has_simd { value } else { 0 })));
    // HEADER_FEATURE with E_MACHINE.
    put(&[(4, 80), (2, 0), (2, 24), (8, 33), (4, 62), (4, 0)]);
    for &(mode, words) in samples {
        put(&[(4, 9), (2, mode.into()), (2, 16 + 8 * words.len() as u64), (8, 0x1000)]);
        words.iter().for_each(|&word| put(&[(8, word)]));
    }
    let folder = scratch();
    fs::write(folder.path().join("perf.data"), out).unwrap();
    folder
}

const ONE_AND_TWO: u64 = 0x4000_0000_3f80_0000;

fn words_of(folder: &TempDir, command: &str) -> String {
    stdout(&mut in_folder(folder.path(), command)).split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn bit_40_is_named_by_each_samples_abi_in_either_byte_order() {
    for is_big_endian in [false, true] {
        let samples: [(u16, &[u64]); 4] = [
            (2, &[6, 0x16, 0x7ff0, 1, 2, 1, 1, ONE_AND_TWO, u64::MAX, 0xf]),
            (1, &[6, 0x17, 0x7ff0, 0, 0, 0, 0]),
            (2, &[6, 0x18, 0, u64::MAX, 0, 0, 0]),
            (1, &[0]),
        ];
        let folder = spelt_out(is_big_endian, 1 << 24 | 1 << 40, true, &samples);
        let rest = "OPMASK[0]:0xf ABI:6 R16:0x17 SSP(user):0x7ff0 ABI:6 R16:0x18 SSP:absent";
        for (flags, vector) in [
            ("", "XMM[0][0]:0x400000003f800000 XMM[0][1]:0xffffffffffffffff"),
            (" --lanes f32", "XMM[0]:{1.0,2.0,NaN,NaN}"),
            (" --lanes i16", "XMM[0]:{0,16256,0,16384,-1,-1,-1,-1}"),
        ] {
            let text = words_of(&folder, &format!("script -F iregs{flags}"));
            assert_eq!(text, format!("ABI:6 R16:0x16 SSP:0x7ff0 {vector} {rest}"));
        }
        let objects: Vec<_> =
            self::samples(folder.path(), "--lanes f32").iter().map(|it| it["iregs"].clone()).collect();
        let first = json!({"abi": 6, "R16": "0x16", "SSP": "0x7ff0", "XMM0": [1.0, 2.0, "NaN", "NaN"], "OPMASK0": "0xf"});
        assert_eq!((&objects[0], &objects[2]["SSP"], &objects[3]), (&first, &Value::Null, &Value::Null));
        let dump = words_of(&folder, "report -D");
        let block = "mask 0x10001000000 ABI 64-bit SIMD .... R16 0x0000000000000016 .... SSP 0x0000000000007ff0 ... SIMD \
                     ABI nr_vectors 1 vector_qwords 2 nr_pred 1 pred_qwords 1 .... XMM[0][0] 0x400000003f800000";
        assert!(dump.contains(block) && dump.contains("SSP absent"), "{dump}");
        assert_eq!(words_of(&folder, "report -q -s ireg:ssp"), "50.00% 0x7ff0 50.00% N/A");

        let folder = spelt_out(is_big_endian, 3 << 40, false, &[(2, &[2, ONE_AND_TWO, 0])]);
        assert_eq!(words_of(&folder, "script -F iregs"), "ABI:2 XMM4:0x400000003f800000 XMM4:0x0");
        assert_eq!(words_of(&folder, "script -F iregs --lanes f32"), "ABI:2 XMM4:{1.0,2.0,0.0,0.0}");
        assert_refused(&mut in_folder(folder.path(), "report -s ireg:ssp"), &["lacks the register ssp"]);
    }
}

#[test]
fn half_a_vector_is_a_word_and_a_lane_is_exact() {
    let folder =
        spelt_out(false, 1 << 33 | 1 << 34 | 3 << 40, false, &[(2, &[2, 7, 8, 9.5e-44_f64.to_bits(), 0])]);
    assert_eq!(
        words_of(&folder, "script -F iregs --lanes f64"),
        "ABI:2 XMM0:0x7 XMM1:0x8 XMM4:{9.5e-44,0.0}"
    );
    let json = words_of(&folder, "script --json --lanes f64");
    assert!(json.contains(r#"{"XMM4":[9.5e-44,0.0],"abi":2,"bit33":"0x7","bit34":"0x8"}"#), "{json}");
}

#[test]
fn flags_that_would_do_nothing_are_refused() {
    let folder = spelt_out(false, 1, false, &[(2, &[2, 1])]);
    assert_refused(&mut in_folder(folder.path(), "script --lanes f32"), &["--lanes"]);
    assert_refused(&mut in_folder(folder.path(), "script --json -F ip,misc"), &["misc"]);
    assert_refused(&mut in_folder(folder.path(), "script --json --show-task-events"), &["--json"]);
    assert_refused(&mut in_folder(folder.path(), "record --wall -I true"), &["-I"]);
}
