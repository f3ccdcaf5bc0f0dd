//! What a session needs to trace system calls, beyond their two tracepoints.

mod assembler;
mod gaps;
mod programs;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use ferf_abi::{Attr, AttrFlags, Event, EventType, SampleType};
use ferf_host::{BpfMap, Errno, Handle, Host, MapKind, Subject, attach_bpf, inner_pid_namespace, machine};
use ferf_syscalls::{Abi, NUMBERS, strings};

pub(crate) use self::gaps::Gaps;
use self::programs::{BUFFER_SIZE, Job, Named, Programs};
use crate::opened::Opened;
use crate::rings::Place;
use crate::{Options, Target};

const BPF_OUTPUT: u64 = 10;
/// The descendants that can be followed at once. Those beyond it have no strings.
const MOST_FOLLOWED: u32 = 1 << 15;

/// How system calls are traced. The plan's events must have `IDENTIFIER` and `CPU` in their samples.
#[derive(Clone, Debug)]
pub struct SystemCalls {
    /// The kernel's ABI.
    pub abi: Abi,
    /// For each number that has any, the text arguments to copy from 64-bit tasks and from 32-bit ones.
    pub text_arguments: Vec<(u32, [u8; 2])>,
    /// Whether the plan records every call that changes descriptors.
    pub follows_descriptors: bool,
}

/// Attached programs, and the events through which they write to the session's rings.
pub(crate) struct Strings {
    _attachments: Vec<OwnedFd>,
    /// The kernel empties this map when its descriptor is closed.
    _outputs: BpfMap,
    handles: Vec<Handle>,
}

impl SystemCalls {
    /// Starts copying strings, and adds their event; or says why not.
    pub(crate) fn copy_strings(
        &self,
        host: &Arc<dyn Host>,
        opened: &mut Opened,
        target: &Target,
        options: &Options,
        events: &mut Vec<Event>,
    ) -> Result<(), String> {
        if self.text_arguments.is_empty() {
            return Ok(());
        }
        let model = &events[0].attr;
        let sees_all_threads = match target {
            Target::Cpus { cpus, cgroups } => cpus.is_none() && cgroups.is_empty(),
            _ => opened.plan.events().all(|event| event.attr.flags.contains(AttrFlags::INHERIT)),
        };
        let attr = Attr {
            kind: EventType::SOFTWARE,
            config: BPF_OUTPUT,
            config1: u64::from(self.follows_descriptors && sees_all_threads) * strings::FOLLOWS_DESCRIPTORS,
            sample_period: 1,
            sample_type: SampleType::IDENTIFIER
                | SampleType::IP
                | SampleType::TID
                | SampleType::TIME
                | SampleType::CPU
                | SampleType::RAW,
            read_format: model.read_format,
            flags: model.flags & (AttrFlags::SAMPLE_ID_ALL | AttrFlags::USE_CLOCKID),
            clockid: model.clockid,
            ..Attr::default()
        };
        let strings = self.attach(host, opened, target, options, &attr).map_err(|errno| {
            let remedy = match errno {
                Errno::PERM | Errno::ACCESS => "run as root, or with CAP_BPF and CAP_PERFMON",
                _ => "they need Linux 5.7 with CONFIG_BPF_EVENTS",
            };
            format!("paths are shown as addresses, since a BPF program was refused: {errno}; {remedy}")
        })?;
        let ids = strings.handles.iter().map(Handle::id).collect();
        events.push(Event { attr, name: strings::EVENT_NAME.into(), ids, group: None });
        opened.strings = Some(strings);
        Ok(())
    }

    fn attach(
        &self,
        host: &Arc<dyn Host>,
        opened: &mut Opened,
        target: &Target,
        options: &Options,
        attr: &Attr,
    ) -> Result<Strings, Errno> {
        let masks = BpfMap::new(MapKind::Array, 2, NUMBERS as u32)?;
        self.text_arguments.iter().try_for_each(|(number, bits)| masks.set(*number, bits))?;
        let online = machine::online_cpus(&**host);
        let outputs = BpfMap::new(MapKind::PerfEventArray, 4, online.last().map_or(1, |last| last + 1))?;
        let mut handles = Vec::new();
        for &cpu in target.cpus(&online) {
            handles.push(Handle::open(host, attr, &Subject::Everything, Some(cpu), None)?);
        }
        let (named, ids) = match target {
            Target::Cpus { .. } => (None, Vec::new()),
            Target::Processes(ids) if options.inherits => {
                (Some(Named::Processes), ids.iter().map(|&id| process_of(&**host, id)).collect())
            }
            _ => (Some(Named::Threads), target.threads(&**host)),
        };
        let followed = BpfMap::new(MapKind::Hash, 1, MOST_FOLLOWED + ids.len() as u32)?;
        ids.into_iter().try_for_each(|id| followed.set(id as u32, &[0]))?;
        let programs = Programs {
            abi: self.abi,
            masks: &masks,
            outputs: &outputs,
            followed: named.map(|named| (&followed, named)),
            namespace: inner_pid_namespace(),
        };
        let mut attachments = Vec::new();
        if named.is_some() && options.inherits {
            attachments.push(attach_bpf(c"sched_process_exit", &Programs::exit(&followed), false)?);
            attachments.push(attach_bpf(c"sched_process_fork", &programs.fork(&followed), false)?);
        }
        let attach = |job| {
            let buffer = BpfMap::new(MapKind::PercpuArray, BUFFER_SIZE, 1)?;
            attach_bpf(c"sys_enter", &programs.enter(job, &buffer), job == Job::FaultIn)
        };
        // They run in this order. Only new kernels let a program sleep here.
        attachments.extend(attach(Job::FaultIn).ok());
        attachments.push(attach(Job::Copy)?);
        // Only now, so that a failure leaves no records of an event that nobody describes.
        for (&cpu, handle) in target.cpus(&online).iter().zip(&handles) {
            opened.rings.connect(Place::Cpu(cpu), handle)?;
        }
        for (&cpu, handle) in target.cpus(&online).iter().zip(&handles) {
            outputs.set_event(cpu, handle.descriptor())?;
        }
        Ok(Strings { _attachments: attachments, _outputs: outputs, handles })
    }
}

/// `-p` takes any thread's id for its process.
fn process_of(host: &dyn Host, id: i32) -> i32 {
    let status = host.text(&format!("/proc/{id}/status")).unwrap_or_default();
    machine::field(&status, "Tgid").and_then(|pid| pid.parse().ok()).unwrap_or(id)
}
