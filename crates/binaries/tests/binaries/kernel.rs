//! The running kernel, vmlinux and module files.

use std::fs;
use std::sync::Arc;

use ferf_binaries::{Binary, Missing, Origin, SearchOptions, kernel_build_id};
use ferf_testkit::{compile, scratch, skip};

use crate::fixture::{build, hex, labels, name_at, options, run};

#[test]
fn the_live_list_read_piecemeal_agrees_with_a_copy() {
    let dir = scratch();
    let text = fs::read_to_string("/proc/kallsyms").unwrap_or_default();
    let functions = text.lines().filter(|line| line.contains(" T ") && !line.contains('['));
    let addresses: Vec<_> = functions.step_by(97).map(|line| hex(line.split(' ').next().unwrap())).collect();
    if addresses.iter().all(|&address| address == 0) {
        return skip("the kernel hides its addresses");
    }
    fs::write(dir.path().join("copy"), text).unwrap();
    let [live, copy] = [None, Some(dir.path().join("copy"))].map(|kallsyms| {
        let options = SearchOptions { kallsyms, symfs: Some(dir.path().to_owned()), ..options(dir.path()) };
        Binary::new(Origin::Kernel { build_id: kernel_build_id(), reference: None }, Arc::new(options))
    });
    for address in addresses {
        assert_eq!(live.symbol(address).unwrap().start, address);
        assert_eq!(name_at(&live, address), name_at(&copy, address));
    }
}

#[test]
fn another_kernel_is_not_named_after_the_running_one() {
    let origin = Origin::Kernel { build_id: Some(vec![1; 20]), reference: None };
    assert_eq!(Binary::new(origin, Arc::new(options(scratch().path()))).symbol(1), Err(Missing::OtherKernel));
}

#[test]
fn vmlinux_is_moved_to_the_recorded_address() {
    let dir = scratch();
    let Some(path) = build(dir.path(), &["-no-pie"]) else { return };
    let Some(labels) = labels(&path) else { return };
    let moved =
        |name| labels.iter().find(|label| label.name == name).unwrap().address + 0xffff_0000_0000_0000;
    let options = Arc::new(SearchOptions { vmlinux: Some(path), ..options(dir.path()) });
    let kernel = |build_id| {
        Binary::new(
            Origin::Kernel { build_id, reference: Some(("main".into(), moved("main"))) },
            options.clone(),
        )
    };
    assert_eq!(kernel(None).symbol(moved("hidden") + 1).unwrap().start, moved("hidden"));
    assert_eq!(kernel(None).source(moved("hidden")).last().unwrap().function.as_deref(), Some("hidden"));
    assert_eq!(kernel(Some(vec![1; 20])).symbol(moved("main")), Err(Missing::BuildIdMismatch));
}

#[test]
fn a_module_file_is_laid_out_as_the_loader_does() {
    let dir = scratch();
    let function = |section, name| {
        format!(
            ".section {section},\"ax\"\n.balign 32\n.type {name},%function\n{name}: .skip 20\n.size {name},20\n"
        )
    };
    let source =
        [function(".text", "first"), function(".init.text", "gone"), function(".text.unlikely", "second")]
            .concat();
    let Some(_) =
        compile("gcc", dir.path(), "m.ko.s", &source, &["-c"]).and_then(|_| run(dir.path(), "xz m.ko"))
    else {
        return;
    };
    let options = Arc::new(options(dir.path()));
    let kernel = Arc::new(Binary::new(
        Origin::Kernel { build_id: Some(vec![1; 20]), reference: None },
        options.clone(),
    ));
    let module = Binary::new(
        Origin::Module { path: dir.path().join("m.ko.xz"), build_id: None, start: 0x5000, kernel },
        options,
    );
    assert_eq!(name_at(&module, 0x5001).as_deref(), Ok("first"));
    assert_eq!(name_at(&module, 0x5021).as_deref(), Ok("second"));
}
