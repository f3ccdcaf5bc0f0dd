//! The build-id cache: what is evicted, and the kernel's symbols as they are read from it.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ferf_binaries::{Binary, Cache, Member, Origin, Slot, Tenure};
use ferf_testkit::scratch;

use crate::fixture::{name_at, options};

fn store(cache: &Cache, id: u8, text: &[u8], tenure: Tenure) {
    let slot = Slot::parse(Path::new(&format!("[kernel.kallsyms]/00{id:02x}/kallsyms"))).unwrap();
    cache.store(&slot, text.len() as u64, text, tenure).unwrap();
}

#[test]
fn only_the_least_recently_used_of_ferfs_own_files_are_evicted() {
    let dir = scratch();
    let cache = Cache::of(&options(dir.path())).unwrap();
    let file = |id: u8, name: &str| cache.root().join(format!("[kernel.kallsyms]/00{id:02x}/{name}"));
    for id in 1..=5 {
        store(&cache, id, &[b'x'; 100], Tenure::Evictable);
        let used = SystemTime::UNIX_EPOCH + Duration::from_secs(id.into());
        File::open(file(id, "kallsyms.ferf")).unwrap().set_modified(used).unwrap();
    }
    // The first is added again by name, the second replaced by another tool, and the third used.
    store(&cache, 1, &[b'x'; 100], Tenure::Lasting);
    store(&cache, 1, &[b'x'; 100], Tenure::Evictable);
    fs::write(file(2, "new"), [b'y'; 100])
        .and_then(|()| fs::rename(file(2, "new"), file(2, "kallsyms")))
        .unwrap();
    assert!(cache.has(&[0, 3], Member::Kallsyms));
    let left_within = |limit| {
        cache.trim(limit).unwrap();
        cache.entries().iter().map(|entry| entry.build_id[1]).collect::<Vec<_>>()
    };
    assert_eq!(left_within(300), [1, 2, 3, 4, 5]);
    assert_eq!(left_within(299), [1, 2, 3, 5]);
    assert_eq!(left_within(100), [1, 2, 3]);
    assert_eq!(left_within(0), [1, 2]);
    assert!(!file(3, "").exists());
}

#[test]
fn writers_and_an_evictor_never_show_a_part_of_a_file() {
    let dir = scratch();
    let cache = &Cache::of(&options(dir.path())).unwrap();
    std::thread::scope(|scope| {
        for letter in *b"abc" {
            scope.spawn(move || {
                for round in 0..20 {
                    store(cache, 1, &[letter; 300_000], Tenure::Evictable);
                    if let Ok(text) = fs::read(cache.root().join(".build-id/00/01/kallsyms")) {
                        assert!(text == [text[0]; 300_000]);
                    }
                    cache.trim(round % 2 * 300_000).unwrap();
                }
            });
        }
    });
}

#[test]
fn a_saved_list_names_the_kernel_of_another_boot() {
    let dir = scratch();
    let list = "0000000000000000 A percpu\nffff1000 T _stext\nffff1000 T _text\nffff1100 t one\nffff1180 r constant\n\
                ffff1200 T two\nffff1300 T _etext\nffff9000 t in_module\t[ext4]\nffff8000 t other\t[ext4]\n";
    store(&Cache::of(&options(dir.path())).unwrap(), 7, list.as_bytes(), Tenure::Lasting);
    let origin = Origin::Kernel { build_id: Some(vec![0, 7]), reference: Some(("_text".into(), 0x5000)) };
    let kernel = Binary::new(origin, Arc::new(options(dir.path())));
    let names = [0x4fff, 0x5000, 0x5100, 0x51ff, 0x5200, 0x5300, 0xd000].map(|at| name_at(&kernel, at).ok());
    let expected = [None, Some("_text"), Some("one"), Some("one"), Some("two"), Some("_etext"), None];
    assert_eq!(names.each_ref().map(Option::as_deref), expected);
    assert_eq!(kernel.symbol(0x5180).map(|symbol| symbol.start..symbol.end), Ok(0x5100..0x5200));
}
