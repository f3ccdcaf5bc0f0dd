//! Round trips in both byte orders, arbitrary bytes, and layouts spelled out from the kernel's perf_event.h.

use ferf_abi::sideband::*;
use ferf_abi::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

fn orders() -> impl Strategy<Value = ByteOrder> {
    prop_oneof![Just(ByteOrder::Little), Just(ByteOrder::Big)]
}

fn bytes_of(words: &[u64], order: ByteOrder) -> Vec<u8> {
    let mut bytes = Vec::new();
    words.iter().copied().fold(&mut Writer::new(&mut bytes, order), Writer::u64);
    bytes
}

fn framed(kind: RecordType, misc: u16, body: &[u8], order: ByteOrder) -> Vec<u8> {
    let mut bytes = Vec::new();
    assert!(Record::write(&mut bytes, order, kind, misc, |w| _ = w.bytes(body)));
    bytes
}

prop_compose! {
    fn attrs()(bits in any::<[u64; 4]>(), sample_regs_user in 0..16_u64, sample_regs_intr in 0..16_u64) -> Attr {
        Attr {
            sample_type: SampleType::from_bits_truncate(bits[0]),
            read_format: ReadFormat::from_bits_truncate(bits[1]),
            branch_sample_type: BranchSampleType::from_bits_truncate(bits[2]),
            flags: AttrFlags::from_bits_truncate(bits[3]),
            sample_regs_user,
            sample_regs_intr,
            ..Attr::default()
        }
    }
}

/// Mostly small words, so that the counts among them often fit.
fn bodies() -> impl Strategy<Value = Vec<u64>> {
    vec(prop_oneof![40 => 0..3_u64, 2 => Just(8), 1 => Just(u64::MAX), 1 => any::<u64>()], 0..80)
}

proptest! {
    #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn attrs_round_trip_at_their_smallest_size(order in orders(), mut bytes in vec(any::<u8>(), 64..300)) {
        let size = bytes.len() as u32;
        bytes[4..8].copy_from_slice(&if order == ByteOrder::Big { size.to_be_bytes() } else { size.to_le_bytes() });
        let attr = Attr::parse(&bytes, order).unwrap();
        let smallest = attr.smallest_size();
        for order in [ByteOrder::Little, ByteOrder::Big] {
            prop_assert_eq!(&Attr { size, ..Attr::parse(&attr.encode(smallest, order), order).unwrap() }, &attr);
        }
    }

    #[test]
    fn samples_round_trip(order in orders(), attr in attrs(), words in vec(any::<u64>(), 20), count in 0..4_usize) {
        let has = |field| attr.sample_type.contains(field);
        let bytes = bytes_of(&words, order);
        let some = |count: usize| Words::new(&bytes[..8 * count], order);
        let counters = bytes_of(&[&[count as u64], &words[..]].concat(), order);
        let registers = |mask: u64| SampledRegisters { abi: 2, mask, values: some(mask.count_ones() as usize), ..Default::default() };
        let branch_counters = if attr.branch_sample_type.contains(BranchSampleType::COUNTERS) { count } else { 0 };
        let full = Sample {
            misc: 2, id: words[0], ip: words[1], pid: 3, tid: 4, cpu: 5, time: words[2], addr: words[3],
            stream_id: words[4], period: words[5], weight: words[6], data_src: words[7], transaction: words[8],
            phys_addr: words[9], cgroup: words[10], data_page_size: words[11], code_page_size: words[12],
            counters: Counters::parse(&mut Reader::new(&counters, order), attr.read_format).unwrap(),
            callchain: some(count),
            raw: &bytes[..4 + 8 * count],
            branches: BranchStack { hw_index: 0, entries: some(3 * count), counters: some(branch_counters) },
            user_registers: registers(attr.sample_regs_user),
            interrupt_registers: registers(attr.sample_regs_intr),
            user_stack: UserStack { bytes: &bytes[..8 * count], reserved: 16 * count as u64 },
            aux: &bytes[..8 * count],
        };
        for attr in [&attr, &Attr { sample_type: SampleType::all(), ..attr.clone() }] {
            let (mut first, mut second) = (Vec::new(), Vec::new());
            prop_assert!(full.write(attr, order, &mut first));
            let read = Sample::parse(&Record::parse(&first, order).unwrap(), attr).unwrap();
            prop_assert!(read.write(attr, order, &mut second));
            prop_assert_eq!(&first, &second);
            prop_assert!(attr.sample_type != SampleType::all() || read == full);
            prop_assert!(!has(SampleType::AUX) || read.aux == full.aux);
        }
    }

    #[test]
    fn side_band_records_and_their_trailers_round_trip(
        order in orders(), attr in attrs(), kind in 1..23_u32, misc: u16, body in bodies(), time: u64,
    ) {
        let original = framed(RecordType(kind), misc, &bytes_of(&body, order), order);
        let Ok(Some(mut sideband)) = Sideband::parse(&Record::parse(&original, order).unwrap()) else { return Ok(()) };
        // That bit of an EXIT record means nothing, and is not written.
        if let Sideband::Exit(task) = &mut sideband {
            task.is_exec = false;
        }
        let (id, mut bytes) = (SampleId { pid: 1, tid: 2, time, id: 3, stream_id: 4, cpu: 5 }, Vec::new());
        prop_assert!(sideband.write(&id, &attr, order, &mut bytes));
        let record = Record::parse(&bytes, order).unwrap();
        prop_assert_eq!(Sideband::parse(&record), Ok(Some(sideband)));
        let (fields, read) = (SampleId::fields(&attr), SampleId::parse(&record, &attr).unwrap());
        prop_assert_eq!(read.time, if fields.contains(SampleType::TIME) { time } else { 0 });
        prop_assert_eq!(read.cpu, if fields.contains(SampleType::CPU) { 5 } else { -1 });
        prop_assert_eq!(read.id, if fields.intersects(SampleType::ID | SampleType::IDENTIFIER) { 3 } else { 0 });
    }

    #[test]
    fn arbitrary_bytes_never_cause_a_panic(order in orders(), attrs in vec(attrs(), 0..3), misc: u16, body in bodies()) {
        let events = EventSet::new(attrs.into_iter().zip(1..).map(|(attr, id)| Event { attr, ids: vec![id], ..Event::default() }).collect());
        let body = bytes_of(&body, order);
        let _ = (Attr::parse(&body, order), Records::new(&body, order).count());
        for kind in (0..24).map(RecordType) {
            let bytes = framed(kind, misc, &body, order);
            let record = Record::parse(&bytes, order).unwrap();
            let _ = (Sideband::parse(&record), BuildId::parse(&record), events.sample_id(&record));
            let time = events.time(&record);
            if let (RecordType::SAMPLE, Ok((_, sample))) = (kind, events.sample(&record)) {
                prop_assert!(sample.time == time || sample.time == u64::MAX);
                let _ = (sample.counters.iter().last(), sample.branches.iter().last(), sample.user_registers.iter().last());
            }
        }
    }
}

#[test]
fn attr_bit_fields_start_at_the_top_of_a_big_endian_word() {
    let attr =
        Attr { flags: AttrFlags::DISABLED | AttrFlags::SAMPLE_ID_ALL, precise_ip: 2, ..Attr::default() };
    assert_eq!(attr.encode(64, ByteOrder::Little)[40..44], [0x01, 0x00, 0x05, 0]);
    assert_eq!(attr.encode(64, ByteOrder::Big)[40..44], [0x80, 0x01, 0x20, 0]);
}

#[test]
fn attr_fields_lie_within_the_published_sizes() {
    let none = Attr::default;
    for (attr, offset, size) in [
        (Attr { config1: 1, ..none() }, 56, 64),
        (Attr { config2: 1, ..none() }, 64, 72),
        (Attr { sample_stack_user: 1, ..none() }, 88, 96),
        (Attr { sample_regs_intr: 1, ..none() }, 96, 104),
        (Attr { sample_max_stack: 1, ..none() }, 108, 112),
        (Attr { aux_sample_size: 1, ..none() }, 112, 120),
        (Attr { sig_data: 1, ..none() }, 120, 128),
        (Attr { config3: 1, ..none() }, 128, 136),
    ] {
        assert_eq!((attr.smallest_size(), attr.encode(size, ByteOrder::Little)[offset]), (size, 1));
    }
}

#[test]
fn a_counter_comes_before_its_times_alone_and_after_them_in_a_group() {
    let order = ByteOrder::Little;
    let alone = ReadFormat::all() - ReadFormat::GROUP;
    for (format, words) in [(alone, &[500, 20, 10, 7, 3][..]), (ReadFormat::all(), &[1, 20, 10, 500, 7, 3])] {
        let bytes = bytes_of(words, order);
        let counters = Counters::parse(&mut Reader::new(&bytes, order), format).unwrap();
        assert_eq!((counters.time_enabled(), counters.time_running()), (Some(20), Some(10)));
        assert!(counters.iter().eq([Counter { value: 500, id: 7, lost: 3 }]));
    }
}

#[test]
fn sample_fields_are_not_in_the_order_of_their_bits() {
    let order = ByteOrder::Little;
    let sample_type = SampleType::from_bits_retain(0x3cf)
        | SampleType::IDENTIFIER
        | SampleType::CALLCHAIN
        | SampleType::PHYS_ADDR
        | SampleType::AUX
        | SampleType::CGROUP;
    let words = [9, 0x1000, 2 << 32 | 1, 30, 0x2000, 9, 40, 5, 60, 1, 0x3000, 0x4000, 70, 8, 0xff];
    let bytes = framed(RecordType::SAMPLE, 0, &bytes_of(&words, order), order);
    let sample =
        Sample::parse(&Record::parse(&bytes, order).unwrap(), &Attr { sample_type, ..Attr::default() })
            .unwrap();
    assert_eq!((sample.id, sample.ip, sample.pid, sample.tid, sample.time), (9, 0x1000, 1, 2, 30));
    assert_eq!((sample.addr, sample.stream_id, sample.cpu, sample.period), (0x2000, 40, 5, 60));
    assert_eq!(
        (sample.callchain.get(0), sample.phys_addr, sample.cgroup, sample.aux[0]),
        (Some(0x3000), 0x4000, 70, 0xff)
    );
}

#[test]
fn a_mapping_holds_a_build_id_where_the_inode_would_be() {
    let order = ByteOrder::Little;
    let path = u64::from_le_bytes(*b"/bin/x\0\0");
    let words = [2 << 32 | 1, 0x1000, 0x2000, 0x3000, 0xddcc_bbaa_0000_0004, 0, 0, 2 << 32 | 5, path];
    let bytes = framed(RecordType::MMAP2, 2 | 1 << 14, &bytes_of(&words, order), order);
    let identity = FileIdentity::BuildId(&[0xaa, 0xbb, 0xcc, 0xdd]);
    let (mode, path) = (CpuMode::User, b"/bin/x");
    let expected = Mmap {
        mode,
        pid: 1,
        tid: 2,
        start: 0x1000,
        len: 0x2000,
        pgoff: 0x3000,
        identity,
        prot: 5,
        flags: 2,
        is_code: true,
        path,
    };
    assert_eq!(Sideband::parse(&Record::parse(&bytes, order).unwrap()), Ok(Some(Sideband::Mmap(expected))));
}
