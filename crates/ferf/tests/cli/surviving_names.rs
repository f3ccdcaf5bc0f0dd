//! Names outlive containers, rebuilds and the machine: the build-id cache, `archive` and debuginfod.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use ferf_testkit::{new_perf, old_perf, program};

use crate::site::{STACK, Site};

/// Spins in a copy of a function, which it describes in its perf map.
const RUNTIME: &str = r#"
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
void model(void) { for (volatile int i = 0; i < 100000; i++); }
int main(void) {
    char name[64], *code = mmap(0, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, model, 128);
    __builtin___clear_cache(code, code + 128);
    sprintf(name, "/tmp/perf-%d.map", getpid());
    while (clock() < 250000) ((void (*)(void))code)();
    fprintf(fopen(name, "w"), "%lx 80 generated_function\n", (long)code);
}
"#;

/// Moves an aligned 2 MiB of its text onto anonymous memory, and spins there. An argument makes it go on.
const REMAPPER: &str = r#"
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#define HUGE (2 << 20)
__attribute__((noipa, section("moved"), aligned(HUGE)))
void moved_leaf(void) { for (volatile int i = 0; i < 100000; i++); }
asm(".pushsection moved, \"ax\"\n.skip 0x210000\n.popsection");
static char copy[HUGE];
int main(int count, char **words) {
    void *text = moved_leaf;
    memcpy(copy, text, HUGE);
    mmap(text, HUGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    madvise(text, HUGE, MADV_HUGEPAGE);
    memcpy(text, copy, HUGE);
    mprotect(text, HUGE, PROT_READ | PROT_EXEC);
    printf("%d\n", getpid());
    fflush(stdout);
    while (count > 1 || clock() < 100000) moved_leaf();
}
"#;

fn perfs() -> Option<[String; 2]> {
    Some([old_perf()?, new_perf()?].map(|perf| perf.display().to_string()))
}

fn work_id(site: &Site) -> String {
    site.run("$FERF buildid-list -i work").trim().into()
}

#[test]
fn a_container_that_has_exited_is_unwound_and_named() {
    let Some((site, perfs)) = Site::new().filter(Site::can_unshare).zip(perfs()) else { return };
    for flags in ["", "-Wl,--build-id=none"] {
        // Outside the container, the same path leads to another program.
        site.build_work("decoy", flags);
        site.run("mkdir -p box; cp work box/app");
        site.build_work("first_leaf", flags);
        site.run("$FERF record -g unshare -mpf sh -c 'mount -t tmpfs none box; mv work box/app; box/app'");
        site.assert_folded(STACK);
        assert!(!site.folded().contains("decoy"));
        for perf in perfs.iter().filter(|_| flags.is_empty()) {
            assert!(site.run(&format!("{perf} script -i perf.data")).contains("first_leaf"), "{perf}");
        }
    }
}

#[test]
fn a_containers_perf_map_is_found_under_its_own_pid() {
    let Some(site) = Site::new().filter(Site::can_unshare) else { return };
    site.build("runtime.c", RUNTIME, "");
    site.run("$FERF record unshare -mpf sh -c 'mount -t tmpfs none /tmp; exec ./runtime'");
    site.assert_folded("generated_function");
    site.run("rm -rf .debug");
    site.assert_folded("generated_function");
}

#[test]
fn a_program_that_was_deleted_before_the_recording_is_named() {
    let Some(site) = Site::new() else { return };
    site.build("remapper.c", REMAPPER, "-fno-toplevel-reorder");
    let (_running, pid) = site.start("exec ./remapper forever");
    site.run(&format!("rm remapper; $FERF record -g -p {pid} sleep 0.3"));
    site.assert_folded("main;moved_leaf");
}

#[test]
fn text_on_anonymous_huge_pages_keeps_its_names() {
    let Some(site) = Site::new() else { return };
    site.build("remapper.c", REMAPPER, "-fno-toplevel-reorder");
    for flags in ["-g", "--keep-stacks"] {
        site.run(&format!("$FERF record {flags} ./remapper"));
        site.assert_folded("main;moved_leaf");
    }
}

#[test]
fn a_rebuild_in_place_changes_no_name_for_ferf_or_perf() {
    let Some((site, perfs)) = Site::new().zip(perfs()) else { return };
    // perf's own entry is a hard link, which the rebuild would change.
    site.run(&format!("{} buildid-cache -a work; $FERF record -g ./work; mv work first", perfs[1]));
    site.build_work("another_leaf", "");
    site.run("cat work > first");
    site.assert_folded(STACK);
    for perf in perfs {
        assert!(site.run(&format!("{perf} script -i perf.data")).contains("first_leaf"), "{perf}");
    }
}

#[test]
fn only_what_was_hit_is_cached_and_only_when_wanted() {
    let Some(site) = Site::new() else { return };
    site.build("unused.c", "int unused(void) { return 1; }", "-shared -nostdlib");
    site.run("$FERF record -N ./work; $FERF record -B ./work");
    assert!(!site.path(".debug").exists());
    site.run("$FERF record env LD_PRELOAD=./unused ./work & $FERF record -o other.data ./work; wait $!");
    let list = site.run("$FERF buildid-cache -l");
    assert!(
        list.contains("/work\n") && list.contains("[kernel.kallsyms]") && !list.contains("unused"),
        "{list}"
    );
    assert_eq!(site.run("$FERF buildid-cache -M perf.data"), "");
    let foreign = "mkdir foreign; chown 65534 foreign; HOME=foreign $FERF record ./work; ls -A foreign";
    assert_eq!(site.run(foreign), "");
    site.run("export PERF_BUILDID_DIR=small/cache; FERF_CACHE_MIB=1 $FERF record -g ./work");
    assert!(
        site.run("du -sk --apparent-size small").split('\t').next().unwrap().parse::<u32>().unwrap() < 1300
    );
    assert!(site.run("PERF_BUILDID_DIR=small/cache $FERF buildid-cache -l").contains("/work\n"));
    assert!(site.refusal("FERF_CACHE_MIB=1G $FERF record true").contains("FERF_CACHE_MIB"));
}

#[test]
fn the_saved_kernel_symbols_give_the_names_that_the_live_ones_do() {
    let Some(site) = Site::new() else { return };
    site.run("$FERF record -g sh -c 'ls -lR /proc/sys >/dev/null; ./work'");
    assert!(site.run("$FERF buildid-cache -l").contains("[kernel.kallsyms]"));
    let script = |flags| site.run(&format!("$FERF script -i perf.data {flags}"));
    assert!(script("").contains("([kernel.kallsyms])"));
    assert!(script("") == script("--kallsyms /proc/kallsyms"));
}

#[test]
fn buildid_cache_and_perfs_see_each_others_changes() {
    let Some((site, perfs)) = Site::new().zip(perfs()) else { return };
    let line = |site: &Site| format!("{} {}\n", work_id(site), site.path("work").display());
    for perf in &perfs {
        let lists = || ["$FERF", perf].map(|tool| site.run(&format!("{tool} buildid-cache -l")));
        for (adder, remover) in [("$FERF", perf.as_str()), (perf, "$FERF")] {
            site.run(&format!("{adder} buildid-cache -a work"));
            assert_eq!(lists(), [line(&site), line(&site)]);
            site.run(&format!("{remover} buildid-cache -r work"));
            assert_eq!(lists(), ["", ""]);
        }
    }
    site.run("cp work first; $FERF buildid-cache -a work,/bin/sh");
    site.build_work("another_leaf", "");
    assert!(site.run("$FERF record -N ./work; $FERF buildid-cache -M perf.data").contains(&line(&site)));
    assert_eq!(site.run("$FERF buildid-cache -u work; $FERF buildid-cache -l").lines().count(), 3);
    assert_eq!(site.run("rm work; $FERF buildid-cache -p work; $FERF buildid-cache -l").lines().count(), 1);
    assert_eq!(site.run("$FERF buildid-cache -P; $FERF buildid-cache -l"), "");
    assert!(site.refusal("$FERF buildid-cache -a work.c").contains("build id"));
}

#[test]
fn an_archive_carries_names_to_ferf_and_to_perf() {
    let Some(((site, perfs), _)) = Site::new().zip(perfs()).zip(program("bzip2")) else { return };
    site.run("objcopy --only-keep-debug work work.debug; strip work");
    site.run("$FERF record -gN ./work; $FERF archive; rm work work.debug");
    assert!(!site.folded().contains("first_leaf"));
    site.run("$FERF archive --unpack");
    site.assert_folded(STACK);
    site.run("rm -r .debug; mkdir .debug; tar xf perf.data.tar.bz2 -C .debug");
    for perf in perfs {
        assert!(site.run(&format!("{perf} script -i perf.data")).contains("first_leaf"), "{perf}");
    }
    // perf's archives are tar's, of the cache.
    site.run("tar cjf by-tar.tar.bz2 -C .debug .build-id $(ls .debug); rm -r .debug");
    site.run("$FERF archive --unpack by-tar.tar.bz2");
    site.assert_folded(STACK);
}

#[test]
fn a_bad_archive_is_refused_and_writes_nothing_outside_the_cache() {
    let Some((site, _)) = Site::new().zip(program("bzip2")) else { return };
    let (id, outside) = (work_id(&site), site.path("outside").display().to_string());
    let unpack = |making: String| site.refusal(&format!("{making}; $FERF archive --unpack bad.tar.bz2"));
    let pack_as = |name: &str| format!("tar cjPf bad.tar.bz2 --transform 's|work|{name}/elf|' work");
    assert!(unpack(pack_as(&format!("../outside/{id}"))).contains("leads out"));
    assert!(unpack(pack_as(&format!("{outside}/{id}"))).contains("leads out"));
    assert!(unpack(format!("ln -s {outside} link; tar cjf bad.tar.bz2 link")).contains("leads out"));
    assert!(unpack(pack_as("bin/00112233")).contains("not the build"));
    assert!(unpack("cp work bad.tar.bz2".into()).contains("bzip2"));
    assert!(!site.path("outside").exists());
    assert_eq!(site.run("$FERF buildid-cache -l"), "");
}

/// Serves files by the ends of their URLs on a loopback port. Returns the setting that names it, and the requests.
fn serve(files: Vec<(String, Vec<u8>)>) -> (String, Receiver<String>) {
    let (listener, (asked, requests)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let setting = format!("export DEBUGINFOD_URLS=http://{}/", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = head[0].split(' ').nth(1).unwrap().to_owned();
            let file = files.iter().find(|(name, _)| path.ends_with(name));
            let (status, body) = file.map_or((404, &[][..]), |(_, body)| (200, body));
            let _ = asked.send(path);
            let head =
                format!("HTTP/1.1 {status} -\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
            let _ = stream.write_all(&[head.as_bytes(), body].concat());
        }
    });
    (setting, requests)
}

#[test]
fn debuginfod_is_asked_once_and_only_for_hot_binaries() {
    let Some(site) = Site::new() else { return };
    let (id, full) = (work_id(&site), fs::read(site.path("work")).unwrap());
    site.build("cold.c", "int main(void) { for (volatile int i = 0; i < 200000; i++); }", "-s");
    let cold = site.run("$FERF buildid-list -i cold");
    site.run("strip work; $FERF record -N sh -c './cold; ./work; ./work'; mv work stripped");
    let files = [("executable", fs::read(site.path("stripped")).unwrap()), ("debuginfo", full)];
    let (setting, requests) = serve(files.map(|(kind, file)| (format!("/buildid/{id}/{kind}"), file)).into());
    assert!(!site.folded().contains("first_leaf"));
    for command in ["report", "script"] {
        assert!(site.run(&format!("{setting}; $FERF {command} -i perf.data")).contains("first_leaf"));
    }
    let requests: Vec<_> = requests.try_iter().collect();
    assert_eq!(requests.iter().filter(|path| path.contains(&id)).count(), 2, "{requests:?}");
    assert!(!requests.iter().any(|path| path.contains(cold.trim())), "{requests:?}");
    assert!(site.path(&format!(".cache/debuginfod_client/{id}/debuginfo")).is_file());
    site.assert_folded("first_leaf");
}

#[test]
fn a_wrong_silent_or_empty_debuginfod_costs_no_report() {
    let Some(site) = Site::new() else { return };
    let id = work_id(&site);
    site.run("strip work; $FERF record ./work");
    site.build("other.c", "int main(void) {}", "");
    let report =
        |setting: &str| site.run(&format!("{setting}; DEBUGINFOD_TIMEOUT=1 $FERF report -i perf.data 2>&1"));
    let (wrong, _) = serve(vec![(format!("{id}/debuginfo"), fs::read(site.path("other")).unwrap())]);
    assert!(report(&wrong).contains("another build"));
    assert!(!site.path(&format!(".cache/debuginfod_client/{id}/debuginfo")).exists());

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let text = report(&format!("export DEBUGINFOD_URLS=http://me:secret@{}", silent.local_addr().unwrap()));
    assert!(text.contains("timeout") && text.contains("Overhead") && !text.contains("secret"), "{text}");

    let (empty, requests) = serve(Vec::new());
    assert!([report(&empty), report(&empty)].iter().all(|text| text.contains("stripped")));
    assert_eq!(requests.try_iter().filter(|path| path.contains(&id)).count(), 1);
}
