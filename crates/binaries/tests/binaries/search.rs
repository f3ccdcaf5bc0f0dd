//! Finding the right file, and refusing the wrong one.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use ferf_binaries::{Binary, Inode, Missing, Origin, SearchOptions, read_build_id};
use ferf_testkit::{program, scratch};

use crate::fixture::{assert_sources, build, name_at, offset_of, open, options, run};

fn recorded(path: &Path, build_id: Option<Vec<u8>>, options: SearchOptions) -> Binary {
    Binary::new(Origin::File { path: path.to_owned(), build_id, inode: None }, Arc::new(options))
}

fn put(from: &Path, to: &Path) {
    fs::create_dir_all(to.parent().unwrap()).unwrap();
    fs::rename(from, to).unwrap();
}

#[test]
fn a_debug_link_is_followed_only_to_its_own_file() {
    for id in ["-Wl,--build-id", "-Wl,--build-id=none"] {
        let dir = scratch();
        let Some(whole) = build(dir.path(), &[id]) else { return };
        let Some(offset) =
            run(dir.path(), "objcopy --only-keep-debug --compress-debug-sections=zstd work symbols")
                .and_then(|_| run(dir.path(), "objcopy -S --add-gnu-debuglink=symbols work stripped"))
                .and_then(|_| offset_of(&whole, "main"))
        else {
            return;
        };
        let stripped = dir.path().join("stripped");
        assert_sources(&open(&stripped), &whole);
        build(dir.path(), &[id, "-O1"]);
        put(&whole, &dir.path().join("symbols"));
        assert_eq!(name_at(&open(&stripped), offset), Err(Missing::Stripped));
    }
}

#[test]
fn symfs_holds_the_binary_and_its_debug_package() {
    let dir = scratch();
    let Some(whole) = build(dir.path(), &["-Wl,--build-id=0xabcdef0123456789"]) else { return };
    let Some(_) = run(dir.path(), "objcopy --only-keep-debug work symbols") else { return };
    run(dir.path(), "objcopy -S work stripped");
    let root = dir.path().join("root");
    put(&dir.path().join("stripped"), &root.join("opt/work"));
    put(&dir.path().join("symbols"), &root.join("usr/lib/debug/.build-id/ab/cdef0123456789.debug"));
    let mut padded = read_build_id(&whole).unwrap();
    assert_eq!(padded, 0xabcdef0123456789_u64.to_be_bytes());
    padded.resize(20, 0);
    let options = SearchOptions { symfs: Some(root), ..SearchOptions::default() };
    assert_sources(&recorded("/opt/work".as_ref(), Some(padded), options), &whole);
}

#[test]
fn another_build_is_refused_and_perfs_copy_is_used() {
    let dir = scratch();
    let Some(path) = build(dir.path(), &[]) else { return };
    let (id, reference) = (read_build_id(&path), dir.path().join("reference"));
    put(&path, &reference);
    build(dir.path(), &["-O1"]);
    assert_eq!(
        recorded(&path, id.clone(), options(dir.path())).symbol(0x1000),
        Err(Missing::BuildIdMismatch)
    );
    fs::copy(&reference, dir.path().join("copy")).unwrap();
    let add = format!("perf --buildid-dir {}/cache buildid-cache -a copy", dir.path().display());
    let Some(_) = run(dir.path(), &add) else { return };
    assert_sources(&recorded(&path, id, options(dir.path())), &reference);
}

#[test]
#[cfg(target_pointer_width = "64")]
fn a_replaced_file_is_noticed_on_the_recorded_machine_alone() {
    let dir = scratch();
    let Some(path) = build(dir.path(), &[]) else { return };
    let file = fs::metadata(&path).unwrap();
    let here = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let failure = |number, host: &str| {
        let inode =
            Inode { major: libc::major(file.dev()), minor: libc::minor(file.dev()), number, generation: 0 };
        let options =
            SearchOptions { recorded_hostname: Some(host.trim().to_owned()), ..options(dir.path()) };
        let origin = Origin::File { path: path.clone(), build_id: None, inode: Some(inode) };
        Binary::new(origin, Arc::new(options)).image().err()
    };
    assert_eq!(failure(file.ino(), &here), None);
    assert_eq!(failure(file.ino() + 1, &here), Some(Missing::FileReplaced));
    assert_eq!(failure(file.ino(), "elsewhere"), None);
    assert_eq!(failure(file.ino() + 1, "elsewhere"), Some(Missing::UnprovenFile));
}

#[test]
fn mini_debug_info_names_a_stripped_file() {
    let dir = scratch();
    let Some(whole) = build(dir.path(), &[]).filter(|_| program("xz").is_some()) else { return };
    let Some(offset) = offset_of(&whole, "hidden") else { return };
    for step in [
        "objcopy --only-keep-debug work mini",
        "objcopy -S --keep-symbol=hidden mini",
        "xz mini",
        "objcopy -S --add-section .gnu_debugdata=mini.xz work stripped",
    ] {
        run(dir.path(), step);
    }
    assert_eq!(name_at(&open(&dir.path().join("stripped")), offset).as_deref(), Ok("hidden"));
}

#[test]
fn names_that_dwz_has_moved_are_found() {
    let dir = scratch();
    let Some(whole) = build(dir.path(), &[]) else { return };
    for copy in ["one", "two"] {
        fs::copy(&whole, dir.path().join(copy)).unwrap();
    }
    let Some(_) = run(dir.path(), "dwz -m shared -r one two") else { return };
    assert!(dir.path().join("shared").exists());
    assert_sources(&open(&dir.path().join("one")), &whole);
}

#[test]
fn what_is_no_binary_says_why() {
    let dir = scratch();
    let Some(_) = run(dir.path(), "mkfifo fifo") else { return };
    fs::write(dir.path().join("empty"), "").unwrap();
    for (name, missing) in
        [("fifo", Missing::Unreadable), ("empty", Missing::NotElf), ("absent", Missing::FileNotFound)]
    {
        assert_eq!(open(&dir.path().join(name)).symbol(0), Err(missing));
    }
}

#[test]
fn our_own_vdso_is_used_only_for_this_kernel() {
    let vdso = |build_id, release: Option<&str>| {
        let options = SearchOptions {
            recorded_release: release.map(str::to_owned),
            ..options("/nonexistent".as_ref())
        };
        Binary::new(
            Origin::Vdso { build_id, is_32_bit: cfg!(target_pointer_width = "32") },
            Arc::new(options),
        )
    };
    let own = vdso(None, None);
    assert!((0..0x4000).any(|offset| name_at(&own, offset).is_ok_and(|name| name.ends_with("clock_getres"))));
    assert!(vdso(own.image().unwrap().build_id().map(<[u8]>::to_vec), None).image().is_ok());
    assert_eq!(vdso(Some(vec![1; 20]), None).symbol(0), Err(Missing::OtherVdso));
    assert_eq!(vdso(None, Some("2.6.32")).symbol(0), Err(Missing::OtherVdso));
}
