//! Symbol lists in text: copies of kallsyms, and perf maps.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use ferf_binaries::{Binary, Missing, Origin, SearchOptions};
use ferf_testkit::{scratch, skip};

use crate::fixture::{name_at, options};

const KALLSYMS: &str = "\
c1000000 T _text
c1000000 T startup
c1000100 t $x
c1000200 t idle
bf002040 t snd_stop\t[snd_pcm]
bf002000 t snd_start\t[snd_pcm]
";

fn kernel(dir: &Path, list: &str, text_address: u64) -> Arc<Binary> {
    fs::write(dir.join("list"), list).unwrap();
    let options = SearchOptions { kallsyms: Some(dir.join("list")), ..options(dir) };
    let origin = Origin::Kernel { build_id: None, reference: Some(("_text".into(), text_address)) };
    Arc::new(Binary::new(origin, Arc::new(options)))
}

#[test]
fn a_list_reads_the_same_however_it_was_saved() {
    let dir = scratch();
    for list in [KALLSYMS.to_owned(), format!("\u{feff}{}", KALLSYMS.replace('\n', "\r\n\r\n").trim_end())] {
        let kernel = kernel(dir.path(), &list, 0xc100_0000);
        assert_eq!(name_at(&kernel, 0xc100_01ff).as_deref(), Ok("startup"));
        assert_eq!(kernel.module_of(kernel.symbol(0xbf00_2001).unwrap()), Some("snd_pcm"));
        assert_eq!(kernel.symbol(0xbf00_4000), Err(Missing::NoSymbol));
        let module = |start| {
            let origin = Origin::Module {
                path: dir.path().join("snd-pcm.ko.xz"),
                build_id: None,
                start,
                kernel: kernel.clone(),
            };
            name_at(&Binary::new(origin, Arc::new(options(dir.path()))), 0xbf00_2041)
        };
        assert_eq!(module(0xbf00_2000).as_deref(), Ok("snd_stop"));
        assert_eq!(module(0xbf00_0000), Err(Missing::ModuleNotFound));
    }
}

#[test]
fn a_list_from_another_boot_names_the_kernel_but_not_its_modules() {
    let kernel_dir = scratch();
    let kernel = kernel(kernel_dir.path(), KALLSYMS, 0xc200_0000);
    assert_eq!(kernel.symbol(0xc200_0210).unwrap().start, 0xc200_0200);
    assert_eq!(kernel.symbol(0xc000_2001), Err(Missing::NoSymbol));
}

#[test]
fn a_useless_list_says_why() {
    let dir = scratch();
    for (list, missing) in [
        ("00000000 T _text\n00000000 t idle\n", Missing::KernelAddressesHidden),
        ("c1000000 T _text\n\nnonsense\n", Missing::BadKallsymsLine(3)),
        ("", Missing::UnreadableKallsyms),
    ] {
        assert_eq!(kernel(dir.path(), list, 1).symbol(1), Err(missing));
    }
}

#[test]
fn a_perf_map_names_what_is_unambiguous_if_it_is_ours() {
    let dir = scratch();
    let options = Arc::new(SearchOptions { symfs: Some(dir.path().to_owned()), ..SearchOptions::default() });
    let at = |address| {
        name_at(&Binary::new(Origin::PerfMap { pid: u32::MAX, kept_as: None }, options.clone()), address)
    };
    assert_eq!(at(0), Err(Missing::NoPerfMap));
    let path = dir.path().join(format!("tmp/perf-{}.map", u32::MAX));
    fs::create_dir(path.parent().unwrap()).unwrap();
    fs::write(&path, "\u{feff}1000 100 JS:old one\r\n\n0x1010 0x10 JS:new one\n  0X2000\t 8   spaced  out \r\n2000 8 spaced  out\n3000 10 a\n3000 8 b\n3004 8 c\n3000 8 d\n3000 10 c\n3000 20 e\n20").unwrap();
    assert_eq!(at(0x1010).as_deref(), Ok("[one of] JS:new one | JS:old one"));
    assert_eq!(at(0x1000).as_deref(), Ok("JS:old one"));
    assert_eq!(at(0x3007).as_deref(), Ok("[one of] e | c | d | ..."));
    assert_eq!(at(0x3008).as_deref(), Ok("[one of] e | c | a"));
    assert_eq!(at(0x2007).as_deref(), Ok("spaced  out"));
    assert_eq!(at(0x1020).as_deref(), Ok("JS:old one"));
    assert_eq!(at(0x1100), Err(Missing::NoSymbol));
    let moved = path.with_extension("moved");
    fs::rename(&path, &moved).unwrap();
    std::os::unix::fs::symlink(&moved, &path).unwrap();
    assert_eq!(at(0x1020), Err(Missing::UntrustedPerfMap));
    fs::rename(&moved, &path).unwrap();
    if std::os::unix::fs::chown(&path, Some(54321), None).is_err() {
        return skip("only root can give a file away");
    }
    assert_eq!(at(0x1010), Err(Missing::UntrustedPerfMap));
}
