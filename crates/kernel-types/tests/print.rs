//! Prints handmade records, and compares printf conversions and C expressions with the C compiler's.

use std::process::Command;

use ferf_kernel_types::{Error, TracingData};

const FIELDS: &str = "\
\tfield:unsigned short common_type;\toffset:0;\tsize:2;\tsigned:0;

\tfield:short small;\toffset:2;\tsize:2;\tsigned:1;
\tfield:int number;\toffset:4;\tsize:4;\tsigned:1;
\tfield:const char * where;\toffset:8;\tsize:8;\tsigned:0;
\tfield:char comm[8];\toffset:16;\tsize:8;\tsigned:0;
\tfield:__data_loc char[] path;\toffset:24;\tsize:4;\tsigned:0;
\tfield:__rel_loc u16[] list;\toffset:28;\tsize:4;\tsigned:0;
\tfield:__u8 address[16];\toffset:32;\tsize:16;\tsigned:0;
";

fn number(value: u64, size: usize, big_endian: bool) -> Vec<u8> {
    if big_endian { value.to_be_bytes()[8 - size..].into() } else { value.to_le_bytes()[..size].into() }
}

fn blob(print_fmt: &str, big_endian: bool, long_size: u8) -> Vec<u8> {
    let number = |value, size| number(value, size, big_endian);
    let file = |text: &str, size| [number(text.len() as u64, size), text.into()].concat();
    [
        b"\x17\x08\x44tracing0.6\0".into(),
        vec![big_endian.into(), 4],
        number(4096, 4),
        b"header_page\0".into(),
        file(&format!("\tfield: local_t commit;\toffset:8;\tsize:{long_size};\tsigned:1;\n"), 8),
        b"header_event\0".into(),
        file("", 8),
        number(0, 4),
        number(1, 4),
        b"demo\0".into(),
        number(1, 4),
        file(&format!("name: event\nID: 7\nformat:\n{FIELDS}\nprint fmt: {print_fmt}\n"), 8),
        file("", 4),
        file("0xffff000012345678 : \"Start context switch\"\n", 4),
    ]
    .concat()
}

fn record(big_endian: bool) -> Vec<u8> {
    let number = |value, size| number(value, size, big_endian);
    [
        number(7, 2),
        number(-3_i64 as u64, 2),
        number(0x85, 4),
        number(0xffff_0000_1234_5678, 8),
        b"a\x1b[2J\0zz".into(),
        number(4 << 16 | 48, 4),
        number(4 << 16 | 20, 4),
        b"\xfe\x80\0\0\0\0\0\0\0\0\0\0\0\0\0\x01/et\0".into(),
        number(1, 2),
        number(770, 2),
    ]
    .concat()
}

fn print_with(blob: &[u8], raw: &[u8]) -> String {
    let mut out = Vec::new();
    let symbols = |address| (address > 0x1000).then(|| ("schedule".into(), 0x18));
    TracingData::parse(blob).unwrap().format(7).unwrap().print(raw, &symbols, &mut out);
    String::from_utf8(out).unwrap()
}

fn print(print_fmt: &str) -> String {
    let [little, big] = [false, true].map(|big| print_with(&blob(print_fmt, big, 8), &record(big)));
    assert_eq!(little, big, "{print_fmt}");
    little
}

#[test]
fn names_the_event_and_its_fields() {
    let data = TracingData::parse(&blob("\"\"", true, 8)).unwrap();
    let format = data.format(7).unwrap();
    assert_eq!((format.system(), format.name()), ("demo", "event"));
    let field = &format.fields()[3];
    assert_eq!((field.name(), field.offset(), field.size()), ("where", 8, 8));
    assert!(data.format(8).is_none());
}

#[test]
fn prints_the_kernels_macros_and_pointers() {
    for (print_fmt, text) in [
        (r#""%s %-5s|%.2s", REC->comm, __get_str(path), __get_str(path)"#, r"a\x1b[2J /et  |/e"),
        (r#""%s", REC->where"#, "Start context switch"),
        (r#""%s", __print_flags(REC->number, "|", { 1, "A" }, { 2, "B" }, { 1 << 2, "C" })"#, "A|C|0x80"),
        (
            r#""%s", __print_symbolic(REC->small, { ENUM, "E" }, { -3, "ESRCH" }, { 0, ((void *)0) })"#,
            "ESRCH",
        ),
        (r#""%s", __print_symbolic(REC->number, { 1, "A" })"#, "0x85"),
        (r#""%s", __print_array(__get_rel_dynamic_array(list), 2, sizeof(u16))"#, "1 770"),
        (r#""%s %s", __print_hex(REC->address, 2), __print_hex_str(REC->address, 3)"#, "fe 80 fe8000"),
        (
            r#""%ps %pS %ps %p", (void *)REC->where, REC->where, REC->number, 0"#,
            "schedule schedule+0x18 0x85 (nil)",
        ),
        (
            r#""%pI4 %pI6c %pM", REC->address, REC->address, REC->address"#,
            "254.128.0.0 fe80::1 fe:80:00:00:00:00",
        ),
        (r#""%pU", REC->address"#, "fe800000-0000-0000-0000-000000000001"),
        (r#""%d %d %d", REC->address[1], REC->address[16], 1 / (REC->small + 3)"#, "128 ? ?"),
        (r#""page=%p", (struct page *)vmemmap_base + REC->number"#, "page=?"),
    ] {
        assert_eq!(print(print_fmt), text, "{print_fmt}");
    }
}

#[test]
fn long_has_the_kernels_size() {
    let print = |size| print_with(&blob(r#""%lx", REC->small"#, false, size), &record(false));
    assert_eq!([print(4), print(8)], ["fffffffd", "fffffffffffffffd"]);
}

#[test]
fn numbers_agree_with_the_c_compiler() {
    let lines = [
        r#""%5d|%-5d|%05d|%+d|%.4d|%8.3x|%#x|%#x|%#o|%#06X", REC->small, REC->small, REC->small, 4, -7, 10, 0, 9, 8, 171"#,
        r#""%hhu %hd %u %llu %c %% %*d|%*d|", 511, 65535, REC->small, -1LL, 'a' + 1, 4, 1, -4, 2"#,
        r#""%d %d %d %d", REC->small < 0, REC->small < 0u, REC->small >> 1, REC->small / 2"#,
        r#""%d %ld %lu", 1 + 2 * 3 << 1 & 0xff | 1, (long)(u8)REC->small, ~0u + 1ul"#,
        r#""%s %d %ld", REC->number & 2 ? "a" : !REC->small ? "b" : "c", 010 - 2 - 1, -0x80000000 + 0L"#,
    ];
    let calls: String = lines.iter().map(|line| format!("printf({line}); puts(\"\");\n")).collect();
    let source = format!(
        "#include <stdio.h>\ntypedef unsigned char u8;\n\
         struct {{ short small; int number; }} REC[1] = {{{{ -3, 0x85 }}}};\nint main() {{ {calls} }}"
    );
    let dir = ferf_testkit::scratch();
    let Some(program) = ferf_testkit::compile("cc", dir.path(), "lines.c", &source, &["-w"]) else { return };
    let expected = ferf_testkit::stdout(&mut Command::new(program));
    assert_eq!(lines.map(print).to_vec(), expected.lines().collect::<Vec<_>>());
}

#[test]
fn what_only_the_kernel_can_make_prints_as_its_fields() {
    assert_eq!(
        print(r#""%s %d", name(p, REC->small + REC->number), REC->small"#),
        "{small=-3 number=133} -3"
    );
    let least = "({ int x = (REC->number); int y = (128); ((x) < (y) ? (x) : (y)); })";
    assert_eq!(print(&format!(r#""%d %s", {least}, __print_hex(&REC->comm[2], 2)"#)), "128 5b 32");
}

#[test]
fn what_cannot_be_compiled_prints_its_fields() {
    let expected =
        r"small=-3 number=133 where=0xffff000012345678 comm=a\x1b[2J path=/et list=1,770 address=254,";
    for argument in [
        "REC->no_such_field".to_owned(),
        format!("{}1{}", "(".repeat(100_000), ")".repeat(100_000)),
        format!("REC->number{}", " + 1".repeat(100_000)),
        format!("{}1", "1 ? 1 : -".repeat(100_000)),
    ] {
        assert!(print(&format!("\"%d\", {argument}")).starts_with(expected));
    }
}

#[test]
fn cut_input_is_reported() {
    let blob = blob(r#""%d %s", REC->number, __get_str(path)"#, false, 8);
    for length in 0..blob.len() {
        assert!(matches!(TracingData::parse(&blob[..length]), Err(Error::Cut { .. })));
    }
    assert_eq!(print_with(&blob, &record(false)[..30]), "133 ?");
    assert!(matches!(TracingData::parse(&[0; 64]), Err(Error::Expected { offset: 0, .. })));
}
