//! `ferf doctor`: what this machine lets this user measure, found by trying.

use std::io::{self, BufRead};
use std::process::{self, ExitCode};
use std::sync::Arc;

use ferf_abi::{AttrFlags, printable};
use ferf_capture::{Options, Session, Target};
use ferf_events::{Plan, Pmu, Privilege, Sampling};
use ferf_host::{Host, Linux, Stop, Workload, machine};

use crate::output;

/// The ring that `record -g` asks for.
const STACK_RING: usize = 8 << 20;
const USUAL_RATE: i64 = 4000;

/// What was found; and for a limit, its cause and remedy.
struct Finding(String, Option<String>);

impl Finding {
    fn fact(text: impl Into<String>) -> Self {
        Self(text.into(), None)
    }

    fn of(outcome: Result<(), String>) -> Self {
        Self(if outcome.is_ok() { "yes" } else { "no" }.into(), outcome.err())
    }
}

struct Doctor {
    host: Arc<dyn Host>,
    privilege: Privilege,
}

/// Fails if not even the user's own commands can be profiled.
pub fn run() -> anyhow::Result<ExitCode> {
    let host: Arc<dyn Host> = Arc::new(Linux::from_environment());
    let doctor = Doctor { privilege: Privilege::of(&*host), host };
    let basic = doctor.sample("cpu-clock:u");
    let code = if basic.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    let sections = [doctor.facts(), doctor.abilities(basic), doctor.limits()];
    output::to_stdout(|out| {
        let mut said = Vec::new();
        for (index, section) in sections.iter().enumerate() {
            out.write_all(if index > 0 { b"\n" } else { b"" })?;
            for (topic, Finding(text, remedy)) in section {
                writeln!(out, "{topic:<23}{}", printable(text.as_bytes()))?;
                if let Some(remedy) = remedy.as_ref().filter(|remedy| !said.contains(remedy)) {
                    writeln!(out, "    {}", printable(remedy.as_bytes()))?;
                    said.push(remedy);
                }
            }
        }
        Ok(())
    })?;
    Ok(code)
}

fn listed(names: &[&str]) -> String {
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

fn own_thread() -> Target {
    Target::Threads(vec![process::id() as i32])
}

impl Doctor {
    /// Opens a session as `record` would, and closes it unstarted. Returns its notices.
    fn open(
        &self,
        event: &str,
        sideband: AttrFlags,
        target: &Target,
        ring: usize,
    ) -> Result<Vec<String>, String> {
        let open = || -> anyhow::Result<_> {
            let mut plan = Plan::resolve(&*self.host, &ferf_events::parse(event)?)?;
            Sampling { sideband, ..Sampling::default() }.apply(&mut plan);
            let options = Options { ring_bytes: Some(ring), ..Options::default() };
            Ok(Session::open(self.host.clone(), plan, target, &options, Stop::new()?)?.notices().to_vec())
        };
        // The probe's own choice of event is of no interest.
        let cause =
            |text: String| match text.strip_prefix("cannot open ").and_then(|rest| rest.split_once(": ")) {
                Some((_, cause)) => cause.into(),
                None => text,
            };
        open().map_err(|error| cause(error.to_string()))
    }

    fn sample(&self, event: &str) -> Result<(), String> {
        self.open(event, AttrFlags::empty(), &own_thread(), 1).map(drop)
    }

    fn facts(&self) -> Vec<(&'static str, Finding)> {
        let Privilege { paranoid, capabilities, is_contained, is_filtered } = &self.privilege;
        let ([_, release, arch], pmus) = (machine::uname(), Pmu::all(&*self.host));
        let cpus = machine::online_cpus(&*self.host).len();
        let scope =
            if *is_contained { " (in a user namespace, where they do not count for events)" } else { "" };
        let facts = [
            ("kernel", format!("{release} on {arch}, CPUs online: {cpus}")),
            (
                "paranoid level",
                paranoid.map_or("unknown: its file is missing".into(), |level| level.to_string()),
            ),
            ("capabilities", listed(capabilities) + scope),
            ("seccomp filter", if *is_filtered { "present" } else { "none" }.into()),
            ("PMUs", listed(&pmus.iter().map(|pmu| pmu.name.as_str()).collect::<Vec<_>>())),
        ];
        facts.map(|(topic, text)| (topic, Finding::fact(text))).into()
    }

    fn abilities(&self, basic: Result<(), String>) -> Vec<(&'static str, Finding)> {
        let all_cpus = Target::Cpus { cpus: None, cgroups: Vec::new() };
        let switches = self.open("cpu-clock:u", AttrFlags::CONTEXT_SWITCH, &own_thread(), 1);
        let outcomes = [
            ("your own commands", basic),
            ("hardware events", self.sample("instructions:u")),
            ("kernel samples", self.sample("cpu-clock:k")),
            ("kernel symbols", self.kernel_symbols()),
            ("whole CPUs", self.open("cpu-clock:u", AttrFlags::empty(), &all_cpus, 1).map(drop)),
            ("context switches", switches.map(drop)),
            ("stacks at switches", self.sample("context-switches:k")),
            ("live stacks: commands", self.live_stacks(1).and_then(|()| self.read_child())),
            ("live stacks: -p", self.live_stacks(0).and_then(|()| self.read_child())),
            ("tracefs", ferf_host::Tracefs::find(&*self.host).map(drop).map_err(|error| error.to_string())),
            ("resctrl", ferf_resctrl::Mount::find(&self.host).map(drop).map_err(|error| error.to_string())),
        ];
        outcomes.map(|(topic, outcome)| (topic, Finding::of(outcome))).into()
    }

    fn kernel_symbols(&self) -> Result<(), String> {
        let symbols = self.host.open_file("/proc/kallsyms").map_err(|error| {
            format!("cannot read /proc/kallsyms: {error}; use a kernel built with CONFIG_KALLSYMS")
        })?;
        let first_code = symbols.lines().map_while(Result::ok).find(|line| line.contains(" T "));
        match first_code.filter(|line| !line.trim_start_matches('0').starts_with(' ')) {
            Some(_) => Ok(()),
            None => {
                Err(format!("the kernel hides its addresses; {}", self.privilege.address_remedy(&*self.host)))
            }
        }
    }

    /// Stacks deeper than the kernel copies are read from the live process, which Yama allows up to `level`.
    fn live_stacks(&self, level: i64) -> Result<(), String> {
        let may_trace = self.privilege.capabilities.contains(&"CAP_SYS_PTRACE");
        match machine::setting(&*self.host, "yama/ptrace_scope") {
            Some(3..) => {
                Err("kernel.yama.ptrace_scope is 3, so deep stacks are cut; lower it, and reboot".into())
            }
            Some(scope) if scope > level && !may_trace => Err(format!(
                "kernel.yama.ptrace_scope is {scope}, so deep stacks are cut; run \
                 'sudo sysctl kernel.yama.ptrace_scope={level}', or run ferf as root or with CAP_SYS_PTRACE"
            )),
            _ => Ok(()),
        }
    }

    /// Reads from a child that is held before its exec, and so has our memory. It never runs a program.
    fn read_child(&self) -> Result<(), String> {
        let child = Stop::new().and_then(|stop| Workload::prepare(process::Command::new("/"), stop));
        let child = child.map_err(|error| format!("cannot start a process: {error}"))?;
        let read = self.host.read_memory(child.pid(), "any constant".as_ptr().addr() as u64, &mut [0]);
        read.map(drop).map_err(|errno| {
            format!(
                "process_vm_readv fails: {}; allow it in the seccomp profile (--cap-add SYS_PTRACE) or the \
                 security module",
                io::Error::from(errno)
            )
        })
    }

    /// As they are once ferf has raised them, which the probes have done.
    fn limits(&self) -> Vec<(&'static str, Finding)> {
        vec![
            ("descriptors", self.descriptors()),
            ("locked memory", self.locked_memory()),
            ("highest rate", self.highest_rate()),
        ]
    }

    fn descriptors(&self) -> Finding {
        const MANY_THREADS: u64 = 1000;
        let Some(limit) = machine::hard_limit(&*self.host, "open files") else {
            return Finding::fact("unknown: cannot read /proc/self/limits");
        };
        let threads = limit / machine::online_cpus(&*self.host).len().max(1) as u64;
        let remedy = "to attach to more, run 'sudo prlimit --pid $$ --nofile=524288'";
        let text = format!("{limit}, for one event on about {threads} running threads");
        Finding(text, (threads < MANY_THREADS).then(|| remedy.into()))
    }

    fn locked_memory(&self) -> Finding {
        match self.open("cpu-clock:u", AttrFlags::empty(), &own_thread(), STACK_RING) {
            Ok(notices) => match notices.into_iter().find(|notice| notice.contains("can be locked")) {
                None => Finding::fact(format!("enough for rings of {} MiB, as -g likes", STACK_RING >> 20)),
                remedy => Finding("less than -g likes, so a busy machine may lose samples".into(), remedy),
            },
            Err(cause) => Finding("unknown: no ring could be made".into(), Some(cause)),
        }
    }

    fn highest_rate(&self) -> Finding {
        let Some(rate) = machine::setting(&*self.host, "perf_event_max_sample_rate") else {
            return Finding::fact("unknown: cannot read kernel.perf_event_max_sample_rate");
        };
        let remedy =
            format!("for the usual rate, run 'sudo sysctl kernel.perf_event_max_sample_rate={USUAL_RATE}'");
        Finding(format!("{rate} Hz"), (rate < USUAL_RATE).then_some(remedy))
    }
}
