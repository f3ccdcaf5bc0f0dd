//! Joins a recording's attrs and features into its description.

use ferf_abi::{Description, Event, EventSet, EventType, Group};
use ferf_kernel_types::TracingData;

use super::event_name::derive_name;
use super::{Header, Warning};
use crate::Features;
use crate::features::GroupDescription;

pub fn describe(mut events: Vec<Event>, header: &mut Header) -> Description {
    let features = &header.features;
    name_events(&mut events, features);
    if group_events(&mut events, features.groups.as_deref().unwrap_or_default()).is_none() {
        events.iter_mut().for_each(|event| event.group = None);
        header.warnings.push(Warning::BadGroups);
    }
    let stated_machine = features.elf_machine.as_ref().and_then(|elf| u16::try_from(elf.machine).ok());
    let implied_machine = events.iter().find_map(|event| machine_with_registers(event.attr.sample_regs_user));
    Description {
        order: header.order,
        events: EventSet::new(events),
        arch: features.arch.clone(),
        elf_machine: stated_machine
            .filter(|&machine| machine != 0)
            .or_else(|| features.arch.as_deref().map_or(implied_machine, elf_machine)),
        elf_flags: features.elf_machine.as_ref().filter(|elf| elf.machine != 0).map(|elf| elf.flags),
        bpf: header.bpf(),
        hostname: features.hostname.clone(),
        os_release: features.os_release.clone(),
        build_ids: features.build_ids.clone().unwrap_or_default().0,
        tracing_data: features.tracing_data.clone(),
        // perf leaves both at zero unless it read the samples back.
        sample_times: features.sample_times.filter(|&times| times != (0, 0)),
    }
}

fn name_events(events: &mut [Event], features: &Features) {
    let described = features.events.as_ref().map_or(&[][..], |described| &described.0);
    let tracing_data = std::cell::LazyCell::new(|| TracingData::parse(features.tracing_data.as_ref()?).ok());
    let tracepoint_name = |id: u64| {
        let format = tracing_data.as_ref()?.format(id)?;
        Some(ferf_abi::printable(format!("{}:{}", format.system(), format.name()).as_bytes()).into_owned())
    };
    for (index, event) in events.iter_mut().enumerate().filter(|(_, event)| event.name.is_empty()) {
        let attr = &event.attr;
        event.name = (described.get(index).map(|described| described.name.clone()))
            .filter(|name| !name.is_empty())
            .or_else(|| (attr.kind == EventType::TRACEPOINT).then(|| tracepoint_name(attr.config))?)
            .unwrap_or_else(|| derive_name(attr));
    }
}

/// `None` if groups overlap, or run past the last event.
fn group_events(events: &mut [Event], groups: &[GroupDescription]) -> Option<()> {
    let mut first_free = 0;
    for group in groups {
        let (leader, members) = (group.leader as usize, group.members as usize);
        let end = leader.checked_add(members).filter(|_| leader >= first_free)?;
        let name = Some(group.name.clone()).filter(|name| name != GroupDescription::NO_NAME);
        events.get_mut(leader..end)?.first_mut()?.group = Some(Group { name, members });
        first_free = end;
    }
    Some(())
}

/// A perf that was killed has not said what its machine is, but the registers that it asks for in order to
/// unwind tell most machines apart. Those of i386 and Arm are alike, as are those of RISC-V and LoongArch.
fn machine_with_registers(mask: u64) -> Option<u16> {
    const ARM64_LINK: u64 = 1 << 30;
    const ARM64_VECTOR_GRANULE: u64 = 1 << 46;
    elf_machine(match mask & !ARM64_VECTOR_GRANULE {
        0xff_0fff => "x86_64",
        0x1_ffff_ffff | ARM64_LINK => "aarch64",
        0x3_ffff_ffff => "s390x",
        0x1fff_ffff_ffff => "ppc64",
        _ => return None,
    })
}

/// The ELF machine number of what `uname -m` printed.
fn elf_machine(arch: &str) -> Option<u16> {
    const BY_PREFIX: [(&str, u16); 17] = [
        ("x86_64", 62),
        ("amd64", 62),
        ("x86", 3),
        ("i386", 3),
        ("i486", 3),
        ("i586", 3),
        ("i686", 3),
        ("aarch64", 183),
        ("arm64", 183),
        ("arm", 40),
        ("s390", 22),
        ("ppc64", 21),
        ("ppc", 20),
        ("riscv", 243),
        ("loongarch", 258),
        ("mips", 8),
        ("sparc64", 43),
    ];
    BY_PREFIX.iter().find(|(prefix, _)| arch.starts_with(prefix)).map(|&(_, machine)| machine)
}
