//! Registers that no machine here can sample, from `record`'s flags to `script`'s text, on a described machine.
//!
//! Bytes are spelt out from the kernel's `perf_event.h`, and not made by our writer.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use clap::Parser;
use ferf_abi::{Attr, EventType, RegisterBlock, SimdRequest};
use ferf_host::fake::{Fake, Opened};
use ferf_host::{Errno, Host};
use ferf_perfdata::Reader;
use ferf_views::script::{self, ScriptSpec};

const TID: i32 = 77;
const USER: u16 = 2;
const KERNEL: u16 = 1;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    args: super::Args,
}

fn args(flags: &str) -> super::Args {
    Flags::parse_from(format!("record -q -B -t {TID} {flags}").split(' ')).args
}

/// A kernel that samples the new registers with its core PMU, if the CPU has them. It shows no flag for APX.
fn new_kernel(cpu_flags: &'static str) -> Arc<Fake> {
    let fake = Fake::new("0");
    fake.pmu("cpu", 4, &[]).file("/proc/cpuinfo", &format!("flags : fpu {}", cpu_flags.replace("apx", "")));
    fake.file(&format!("/proc/{TID}/status"), &format!("Tgid: {TID}"));
    fake.file(&format!("/proc/{TID}/task/{TID}/stat"), &format!("{TID} (vec) S 1"));
    fake.refuse(move |Opened { attr, .. }| {
        let has_apx = (attr.sample_regs_intr | attr.sample_regs_user) >> 24 & 0xffff != 0;
        match attr.simd.regs_enabled {
            0 => None,
            _ if attr.kind == EventType::SOFTWARE => Some(Errno::OPNOTSUPP),
            _ => (has_apx && !cpu_flags.contains("apx")).then_some(Errno::INVAL),
        }
    });
    fake
}

/// A kernel that refuses the new fields with `errno`, and gives XMM to a precise event.
fn old_kernel(errno: Errno) -> Arc<Fake> {
    let fake = Fake::new("0");
    fake.pmu("cpu", 4, &[]).refuse(move |Opened { attr, .. }| match attr.simd.regs_enabled {
        0 if attr.sample_regs_intr >> 32 != 0 && attr.precise_ip == 0 => Some(Errno::INVAL),
        0 => None,
        _ => Some(errno),
    });
    fake
}

fn planned(fake: &Arc<Fake>, flags: &str) -> anyhow::Result<Attr> {
    let (args, host) = (args(flags), fake.clone() as Arc<dyn Host>);
    let mut plan = super::plan(&*host, &args, &args.event)?;
    args.registers.apply(&host, &mut plan)?;
    Ok(plan.groups[0].events[0].attr.clone())
}

/// Records samples, each given by its mode and the words of its register blocks, and prints the registers.
fn printed(flags: &str, fields: &str, samples: &[(u16, &[u64])]) -> Vec<String> {
    let (fake, folder) = (new_kernel("apx avx avx512f user_shstk"), ferf_testkit::scratch());
    let (args, path) = (args(&format!("-e cycles -c 1000 {flags}")), folder.path().join("perf.data"));
    thread::scope(|scope| {
        let recorder = scope.spawn(|| super::record_on(fake.clone(), &args, &path).map(drop).unwrap());
        let enabled = || fake.events().into_iter().find(|event| event.is_enabled);
        while enabled().is_none() && !recorder.is_finished() {
            thread::sleep(Duration::from_millis(1));
        }
        for (time, &(mode, words)) in (1..).zip(samples) {
            let size = 32 + 8 * words.len() as u16;
            let mut record = [&9_u32.to_ne_bytes()[..], &mode.to_ne_bytes(), &size.to_ne_bytes()].concat();
            let head = [0x1000, u64::from(TID as u32) * (1 << 32 | 1), time];
            record.extend(head.iter().chain(words).flat_map(|word| word.to_ne_bytes()));
            assert!(fake.emit(enabled().unwrap().descriptor, &record));
        }
        fake.exit(TID);
    });
    let (spec, mut out) =
        (ScriptSpec { fields: vec![fields.parse().unwrap()], ..Default::default() }, Vec::new());
    script::write(&mut out, &mut Reader::open(&path).unwrap(), &Default::default(), &spec).unwrap();
    let lines = String::from_utf8(out).unwrap();
    lines.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn each_class_is_asked_for_as_the_kernel_wants() {
    let fake = new_kernel("apx");
    let asked =
        |flags| planned(&fake, flags).map(|it| (it.sample_regs_intr, it.sample_regs_user, it.simd)).unwrap();
    let enabled = SimdRequest { regs_enabled: 1, ..Default::default() };
    assert_eq!(asked("-I=ssp"), (1 << 40, 0, enabled));
    assert_eq!(asked("--user-regs=ax,r16,R31"), (0, 1 | 1 << 24 | 1 << 39, enabled));
    assert_eq!(asked("-I=xmm"), (0, 0, SimdRequest { vec_reg_qwords: 2, vec_reg_intr: 0xffff, ..enabled }));
    assert_eq!(
        asked("-I=xmm3,ymm"),
        (0, 0, SimdRequest { vec_reg_qwords: 4, vec_reg_intr: 0xffff, ..enabled })
    );
    let both =
        SimdRequest { vec_reg_qwords: 8, vec_reg_intr: 0xffff_ffff, vec_reg_user: 0xffff_ffff, ..enabled };
    assert_eq!(asked("-I=ymm --user-regs=zmm"), (0, 0, both));
    assert_eq!(
        asked("--user-regs=opmask"),
        (0, 0, SimdRequest { pred_reg_qwords: 1, pred_reg_user: 0xff, ..enabled })
    );
    assert_eq!(planned(&fake, "-I=ax,r15").unwrap().smallest_size(), 104);
}

#[test]
fn only_xmm_falls_back_to_the_older_bits() {
    for errno in [Errno::TOOBIG, Errno::INVAL] {
        let fake = old_kernel(errno);
        let attr = planned(&fake, "-e cycles:p -I=ax,xmm4").unwrap();
        assert_eq!((attr.sample_regs_intr, attr.simd), (1 | 3 << 40, SimdRequest::default()));
        for (flags, name) in [
            (":p -I=xmm,ssp", "ssp"),
            (":p -I=r24", "r24"),
            (":p --user-regs=xmm", "xmm"),
            (" -I=xmm", "xmm"),
        ] {
            let refusal = planned(&fake, &format!("-e cycles{flags}")).unwrap_err().to_string();
            assert!(
                refusal.contains(&format!("register {name} ")) && refusal.contains("the kernel lacks"),
                "{refusal}"
            );
        }
    }
}

#[test]
fn a_refusal_says_whether_the_pmu_or_the_cpu_lacks_the_register() {
    let fake = new_kernel("avx512f");
    let refusal = |flags| planned(&fake, flags).unwrap_err().to_string();
    assert!(refusal("-I=ax,r17").contains("r17 with cpu/cycles/P: the CPU lacks it"));
    assert!(refusal("-e cpu-clock -I=zmm").contains("zmm with cpu-clock: the event's PMU lacks it"));
    let with_apx = planned(&new_kernel("apx"), "-e cpu-clock -I=r17").unwrap_err().to_string();
    assert!(with_apx.contains("the event's PMU lacks it"), "{with_apx}");
    let host = fake as Arc<dyn Host>;
    let plan = super::plan(&*host, &args(""), &["cycles".into()]).unwrap();
    let listed = super::registers::available(&host, &plan, RegisterBlock::Interrupt).unwrap();
    assert!(listed.ends_with("R15 SSP XMM YMM ZMM OPMASK"), "{listed}");
}

#[test]
fn the_shadow_stack_pointer_is_the_users_or_absent() {
    let samples: [(u16, &[u64]); 4] = [
        (USER, &[6, 0x7ff0, 0, 0, 0, 0, 6, 0x16, 0x31, 0x7ff0, 0, 0, 0, 0]),
        (KERNEL, &[6, 0x7ff8, 0, 0, 0, 0, 6, 0x1, 0x2, 0x7ff8, 0, 0, 0, 0]),
        (USER, &[6, 0, 0, 0, 0, 0, 6, 0x3, 0x4, 0, 0, 0, 0, 0]),
        (KERNEL, &[0, 0]),
    ];
    let expected = [
        "ABI:6 R16:0x16 R31:0x31 SSP:0x7ff0 ABI:6 SSP:0x7ff0",
        "ABI:6 R16:0x1 R31:0x2 SSP(user):0x7ff8 ABI:6 SSP:0x7ff8",
        "ABI:6 R16:0x3 R31:0x4 SSP:absent ABI:6 SSP:absent",
        "",
    ];
    assert_eq!(printed("-I=r16,r31,ssp --user-regs=ssp", "iregs,uregs", &samples), expected);
}

#[test]
fn vectors_are_named_by_the_samples_own_counts() {
    for (class, count, words) in [("XMM", 16, 2), ("YMM", 16, 4), ("ZMM", 32, 8)] {
        let whole: Vec<u64> = [6, count, words, 8, 1].into_iter().chain(0..count * words + 8).collect();
        let samples: [(u16, &[u64]); 3] =
            [(USER, &whole), (KERNEL, &[6, 1, 2, 1, 1, 0xa, 0xb, 0xc]), (KERNEL, &[0])];
        let lines = printed(&format!("--user-regs={class},opmask"), "uregs", &samples);
        let vectors = (0..count * words).map(|at| format!("{class}[{}][{}]:{at:#x}", at / words, at % words));
        let masks = (0..8).map(|at| format!("OPMASK[{at}]:{:#x}", count * words + at));
        assert_eq!(lines[0], format!("ABI:6 {}", vectors.chain(masks).collect::<Vec<_>>().join(" ")));
        assert_eq!(lines[1..], ["ABI:6 XMM[0][0]:0xa XMM[0][1]:0xb OPMASK[0]:0xc", ""]);
    }
}
