//! A made-up recording, and the reading of any recording to its end.

use std::path::Path;

use ferf_abi::sideband::{BuildId, Comm};
use ferf_abi::*;
use ferf_perfdata::features::*;
use ferf_perfdata::{Output, Reader, Writer};

pub const ORDERS: [ByteOrder; 2] = [ByteOrder::Little, ByteOrder::Big];

pub fn events() -> Vec<Event> {
    let attr = |config| Attr {
        kind: EventType::SOFTWARE,
        config,
        sample_period: 1000,
        sample_type: SampleType::IDENTIFIER | SampleType::IP | SampleType::TID | SampleType::TIME,
        flags: AttrFlags::SAMPLE_ID_ALL | AttrFlags::EXCLUDE_KERNEL | AttrFlags::EXCLUDE_HV,
        ..Attr::default()
    };
    let group = Some(Group { name: Some("pair".into()), members: 2 });
    vec![
        Event { attr: attr(0), name: "ticks".into(), ids: vec![11, 12], group },
        Event { attr: attr(2), name: "faults".into(), ids: vec![21, 22], group: None },
    ]
}

pub fn features() -> Features {
    let lists = |lists: &[&str]| lists.iter().map(ToString::to_string).collect::<Vec<_>>();
    let capabilities = vec![("max_precise".to_string(), "3".to_string())];
    let domain =
        SchedulerDomain { level: 0, name: Some("MC".into()), cpu_mask: "3".into(), cpus: "0-1".into() };
    let cache = Cache {
        level: 2,
        line_size: 64,
        sets: 8,
        ways: 4,
        kind: "Data".into(),
        size: "2K".into(),
        cpus: "0".into(),
    };
    let memory = MemoryNode { id: 0, size: 70, blocks: Bitmap { len: 70, words: vec![6, 1] } };
    Features {
        hostname: Some("somewhere".into()),
        os_release: Some("7.0.0".into()),
        version: Some("0.1".into()),
        arch: Some("aarch64".into()),
        cpu_counts: Some(CpuCounts { available: 2, online: 2 }),
        cpu_description: Some("A made-up CPU".into()),
        cpu_id: Some("0x00000000410fd034".into()),
        total_memory_kb: Some(1 << 33),
        command_line: Some(lists(&["ferf", "record", "it's"])),
        cpu_topology: Some(CpuTopology {
            sockets: lists(&["0-1"]),
            cores: lists(&["0", "1"]),
            core_and_socket_ids: vec![(0, 0), (1, 0)],
            dies: lists(&["0-1"]),
            die_ids: vec![0, 0],
        }),
        numa_nodes: Some(vec![NumaNode { id: 0, total_kb: 900, free_kb: 800, cpus: "0-1".into() }]),
        pmu_mappings: Some(vec![PmuMapping { kind: 1, name: "software".into() }]),
        caches: Some(Caches { version: 1, caches: vec![cache] }),
        memory_topology: Some(MemoryTopology { block_size: 1 << 27, nodes: vec![memory] }),
        clock_resolution_ns: Some(1),
        cpu_capabilities: Some(capabilities.clone()),
        clock_data: Some(ClockData {
            version: 1,
            clockid: 1,
            wall_ns: 1_700_000_000_123_456_789,
            clock_ns: 5,
        }),
        hybrid_nodes: Some(vec![HybridNode { pmu: "cpu_atom".into(), cpus: "1".into() }]),
        pmu_capabilities: Some(vec![PmuCapabilities { capabilities, pmu: "cpu_atom".into() }]),
        scheduler_domains: Some(SchedulerDomains {
            version: 17,
            most_levels: 1,
            cpus: vec![(0, vec![domain.clone()]), (1, vec![domain])],
        }),
        elf_machine: Some(ElfMachine { machine: 183, flags: 0 }),
        cache_line_size: Some(64),
        ..Features::default()
    }
}

pub fn build_id() -> BuildId {
    BuildId { mode: CpuMode::User, pid: -1, id: vec![0xab; 20], path: b"/made/up".to_vec() }
}

/// A COMM record, a sample at each time, and the end of a round.
pub fn records(order: ByteOrder, times: impl Iterator<Item = u64>) -> Vec<u8> {
    let (attr, mut bytes) = (&events()[0].attr, Vec::new());
    let comm = Sideband::Comm(Comm { pid: 7, tid: 7, name: b"worker", is_exec: false });
    assert!(comm.write(&SampleId::default(), attr, order, &mut bytes));
    for time in times {
        // Addresses that do not compress, so that a frame needs several records.
        let ip = time.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let sample =
            Sample { misc: 2, id: 11 + time % 2 * 10, ip, pid: 7, tid: 7, time, ..Sample::default() };
        assert!(sample.write(attr, order, &mut bytes));
    }
    assert!(Record::write(&mut bytes, order, RecordType::FINISHED_ROUND, 0, |_| {}));
    bytes
}

pub fn start(output: Output<'_>, order: ByteOrder, compression: Option<i32>) -> Writer {
    Writer::create(output, order, &events(), features(), compression).unwrap()
}

pub fn finish(mut writer: Writer, records: &[u8]) {
    writer.write(records).unwrap();
    writer.features_mut().build_ids = Some(BuildIds(vec![build_id()]));
    writer.features_mut().sample_times = Some((1, 9));
    writer.finish().unwrap();
}

/// Writes a whole recording to `path`, in the pipe form if asked.
pub fn write(path: &Path, order: ByteOrder, is_pipe: bool, compression: Option<i32>, records: &[u8]) {
    if !is_pipe {
        return finish(start(Output::File(path), order, compression), records);
    }
    let (mut source, sink) = std::io::pipe().unwrap();
    let sink_path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&sink));
    std::thread::scope(|scope| {
        scope.spawn(move || std::io::copy(&mut source, &mut std::fs::File::create(path).unwrap()).unwrap());
        finish(start(Output::File(sink_path.as_ref()), order, compression), records);
        drop(sink);
    });
}

/// All that a source gave.
#[derive(Debug, Default, PartialEq)]
pub struct Contents {
    pub chunks: Vec<(u64, Vec<u8>)>,
    pub sample_times: Vec<u64>,
    pub damage: Option<Damage>,
}

pub fn drain(source: &mut dyn Source) -> Contents {
    let (mut contents, mut chunk) = (Contents::default(), Chunk::default());
    while source.fill(&mut chunk).map_err(|damage| contents.damage = Some(damage)) == Ok(true) {
        let description = source.description();
        let mut records = chunk.records(description.order);
        let samples = records.by_ref().filter(|(_, record)| record.kind == RecordType::SAMPLE);
        contents.sample_times.extend(samples.map(|(_, record)| description.events.time(&record)));
        assert_eq!(records.position(), chunk.bytes().len(), "a chunk holds whole records");
        contents.chunks.push((chunk.offset, chunk.bytes().to_vec()));
    }
    contents
}

pub fn read(path: &Path) -> (Reader, Contents) {
    let mut reader = Reader::open(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let contents = drain(&mut reader);
    (reader, contents)
}
