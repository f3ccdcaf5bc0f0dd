//! The comment block of `--header`.

use std::io;

use ferf_abi::{Event, Source};
use ferf_perfdata::features::{ClockData, Compression};
use ferf_perfdata::{Feature, Features, Form, Header, Reader};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::attr::Names;
use super::events::{group_name, groups};
use super::notation::join;
use super::{bpf, topology};

/// Features that are long enough to be shown only on request.
const LONG: [Feature; 6] = [
    Feature::CPU_TOPOLOGY,
    Feature::NUMA_TOPOLOGY,
    Feature::CACHE,
    Feature::MEM_TOPOLOGY,
    Feature::HYBRID_TOPOLOGY,
    Feature::CPU_DOMAIN_INFO,
];
const BILLION: u64 = 1_000_000_000;

/// Writes what the recording says about itself; with `full`, the machine's topology too.
pub fn write_header(out: &mut dyn io::Write, reader: &Reader, full: bool) -> io::Result<()> {
    let (header, text) = (reader.header(), &mut Vec::new());
    let modified = header.modified.and_then(|time| Timestamp::try_from(time).ok());
    put!(text, "# ========\n# captured on    : {}\n", local_time(modified, "%a %b %e %H:%M:%S %Y"));
    put!(text, "# header version : {}\n# data offset    : {}\n", header.version, header.data_offset);
    put!(text, "# data size      : {}\n", header.data_size);
    put!(text, "# feat offset    : {}\n", header.data_offset.saturating_add(header.data_size));
    if header.form == Form::Pipe {
        put!(text, "# ========\n#\n");
    }
    let names = Names::new(&header.features);
    let mut shown = std::collections::BTreeSet::new();
    for &feature in header.listed.iter().filter(|&&feature| shown.insert(feature)) {
        if !full && LONG.contains(&feature) {
            put!(text, "# {feature} info available, use -I to display\n");
        } else {
            write_feature(text, feature, header, &reader.description().events, &names);
        }
    }
    if header.unknown_features().next().is_some() {
        put!(text, "# unknown features: {}\n", join(header.unknown_features(), " "));
    }
    if header.form != Form::Pipe {
        let missing = Feature::KNOWN.iter().filter(|feature| !header.listed.contains(feature));
        put!(text, "# missing features: {}\n", join(missing.map(|feature| format!("{feature} ")), ""));
        put!(text, "# ========\n#\n");
    }
    out.write_all(text)
}

/// Appends the lines of one feature. `None` if it could not be read, or has none.
pub(super) fn write_feature(
    out: &mut Vec<u8>,
    feature: Feature,
    header: &Header,
    events: &[Event],
    names: &Names,
) -> Option<()> {
    let features = &header.features;
    match feature {
        Feature::HOSTNAME => put!(out, "# hostname : {}\n", features.hostname.as_ref()?),
        Feature::OSRELEASE => put!(out, "# os release : {}\n", features.os_release.as_ref()?),
        Feature::VERSION => put!(out, "# perf version : {}\n", features.version.as_ref()?),
        Feature::ARCH => put!(out, "# arch : {}\n", features.arch.as_ref()?),
        Feature::NRCPUS => {
            let counts = features.cpu_counts.as_ref()?;
            put!(out, "# nrcpus online : {}\n# nrcpus avail : {}\n", counts.online, counts.available);
        }
        Feature::CPUDESC => put!(out, "# cpudesc : {}\n", features.cpu_description.as_ref()?),
        Feature::CPUID => put!(out, "# cpuid : {}\n", features.cpu_id.as_ref()?),
        Feature::TOTAL_MEM => put!(out, "# total memory : {} kB\n", features.total_memory_kb?),
        Feature::CMDLINE => {
            let words = features.command_line.as_ref()?.iter().map(|word| word.replace('\'', "\\'") + " ");
            put!(out, "# cmdline : {}\n", words.collect::<String>());
        }
        Feature::EVENT_DESC => {
            features.events.as_ref()?.0.iter().for_each(|event| write_event(out, event, names))
        }
        Feature::BRANCH_STACK => put!(out, "# contains samples with branch stack\n"),
        Feature::PMU_MAPPINGS => {
            let pmus =
                features.pmu_mappings.as_ref()?.iter().map(|pmu| format!("{} = {}", pmu.name, pmu.kind));
            put!(out, "# pmu mappings: {}\n", list_or_not_available(pmus));
        }
        Feature::GROUP_DESC => {
            groups(events)
                .filter(|group| group.len() > 1)
                .for_each(|group| put!(out, "# group: {}\n", group_name(group)));
        }
        Feature::AUXTRACE => put!(out, "# contains AUX area data (e.g. instruction trace)\n"),
        Feature::STAT => put!(out, "# contains stat data\n"),
        Feature::SAMPLE_TIME => write_sample_times(out, features.sample_times?),
        Feature::CLOCKID => {
            put!(out, "# clockid frequency: {} MHz\n", features.clock_resolution_ns?.saturating_mul(1000))
        }
        Feature::DIR_FORMAT => put!(out, "# directory data version : {}\n", features.directory_version?),
        Feature::BPF_PROG_INFO => bpf::write_programs(out, header),
        Feature::BPF_BTF => bpf::write_type_ids(out, header),
        Feature::COMPRESSED => {
            let Compression { method, level, ratio, .. } = features.compression.as_ref()?;
            let method = if *method == Compression::ZSTD { "Zstd" } else { "Unknown" };
            put!(out, "# compressed : {method}, level = {level}, ratio = {ratio}\n");
        }
        Feature::CPU_PMU_CAPS => write_capabilities(out, "cpu", features.cpu_capabilities.as_ref()?),
        Feature::CLOCK_DATA => write_clock(out, features.clock_data.as_ref()?),
        Feature::PMU_CAPS => write_other_capabilities(out, features),
        Feature::E_MACHINE => {
            let elf = features.elf_machine.as_ref()?;
            put!(out, "# e_machine : {}\n#   e_flags : {}\n", elf.machine, elf.flags);
        }
        Feature::CLN_SIZE => put!(out, "# cacheline size: {}\n", features.cache_line_size?),
        _ => topology::write_feature(out, feature, features)?,
    }
    Some(())
}

fn write_event(out: &mut Vec<u8>, event: &Event, names: &Names) {
    put!(out, "# event : name = {}, ", event.name);
    if !event.ids.is_empty() {
        put!(out, ", id = {{ {} }}", join(&event.ids, ", "));
    }
    names.write_attr(out, &event.attr);
    out.push(b'\n');
}

fn write_sample_times(out: &mut Vec<u8>, (first, last): (u64, u64)) {
    put!(out, "# time of first sample : {}\n", microsecond_time(first));
    put!(out, "# time of last sample : {}\n", microsecond_time(last));
    put!(out, "# sample duration : {:10.3} ms\n", last.saturating_sub(first) as f64 / 1e6);
}

fn write_clock(out: &mut Vec<u8>, clock: &ClockData) {
    let name = match clock.clockid {
        0 => "realtime",
        1 => "monotonic",
        4 => "monotonic_raw",
        7 => "boottime",
        11 => "tai",
        _ => "(not found)",
    };
    let date = local_time(Timestamp::from_nanosecond(clock.wall_ns.into()).ok(), "%F %T.%6f");
    put!(out, "# clockid: {name} ({})\n", clock.clockid);
    put!(out, "# reference time: {date} = {} (TOD) = ", microsecond_time(clock.wall_ns));
    put!(out, "{}.{:09} ({name})\n", clock.clock_ns / BILLION, clock.clock_ns % BILLION);
}

fn write_capabilities(out: &mut Vec<u8>, pmu: &str, capabilities: &[(String, String)]) {
    let settings = capabilities.iter().map(|(name, value)| format!("{name}={value}"));
    put!(out, "# {pmu} pmu capabilities: {}\n", list_or_not_available(settings));
}

fn write_other_capabilities(out: &mut Vec<u8>, features: &Features) {
    for pmu in features.pmu_capabilities.iter().flatten() {
        write_capabilities(out, &pmu.pmu, &pmu.capabilities);
    }
    let has_ibs = features.pmu_mappings.iter().flatten().any(|pmu| pmu.name == "ibs_op");
    if has_ibs && core_capability(features, "max_precise") == Some("0") {
        put!(out, "# AMD systems uses ibs_op// PMU for some precise events, e.g.: cycles:p, ");
        put!(out, "see the 'perf list' man page for further details.\n");
    }
}

/// A capability of the `cpu` PMU, or on a hybrid machine, of the first.
pub(super) fn core_capability<'a>(features: &'a Features, name: &str) -> Option<&'a str> {
    let first_pmu = || Some(&features.pmu_capabilities.as_ref()?.first()?.capabilities);
    let capabilities = features.cpu_capabilities.as_ref().or_else(first_pmu)?;
    capabilities.iter().find(|(key, _)| key == name).map(|(_, value)| &value[..])
}

fn list_or_not_available(items: impl ExactSizeIterator<Item = String>) -> String {
    if items.len() == 0 { "not available".into() } else { join(items, ", ") }
}

fn microsecond_time(nanoseconds: u64) -> String {
    format!("{}.{:06}", nanoseconds / BILLION, nanoseconds % BILLION / 1000)
}

fn local_time(time: Option<Timestamp>, format: &str) -> String {
    time.map_or("unknown".into(), |time| time.to_zoned(TimeZone::system()).strftime(format).to_string())
}
