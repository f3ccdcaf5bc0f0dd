//! The engine beside a model that does everything the slow and obvious way.

mod stream;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::Write;
use std::num::NonZero;
use std::sync::{Arc, Mutex};

use ferf_abi::{AttrFlags, Sideband, Words, context, sideband};
use ferf_analysis::ordered::{self, Samples};
use ferf_analysis::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use stream::Stream;

#[derive(Clone, Debug)]
enum Action {
    Map { page: u64, pages: u64, file: u8 },
    Rename(u8),
    Fork { is_thread: bool },
    Exit,
    Sample { period: u64, pages: Vec<u64> },
}

/// An action, the thread that does it, its CPU, the nanoseconds since the last, and whether a round ends after it.
type Step = (Action, usize, usize, u64, bool);

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let action = prop_oneof![
        4 => (1..12u64, 1..5u64, 0..4u8).prop_map(|(page, pages, file)| Action::Map { page, pages, file }),
        1 => (0..3u8).prop_map(Action::Rename),
        2 => any::<bool>().prop_map(|is_thread| Action::Fork { is_thread }),
        2 => Just(Action::Exit),
        10 => (1..100u64, prop::collection::vec(1..16u64, 1..7)).prop_map(|(period, pages)| Action::Sample { period, pages }),
    ];
    // Steps of up to a second make recordings long enough for exited processes to be forgotten.
    prop::collection::vec(
        (action, any::<usize>(), 0..3usize, 1..1_000_000_000u64, prop::bool::weighted(0.1)),
        1..150,
    )
}

/// A sample's thread name, period, and the binary and offset of each frame.
type Expected = (String, u64, Vec<(String, u64)>);

#[derive(Default)]
struct Model {
    threads: Vec<(i32, i32, String)>,
    maps: HashMap<i32, Vec<(u64, u64, String)>>,
    samples: Vec<Expected>,
}

impl Model {
    fn act(&mut self, action: &Action, thread: usize, time: u64) -> Vec<u8> {
        let index = thread % self.threads.len();
        let (pid, tid, comm) = self.threads[index].clone();
        let task = |pid, ppid, new| sideband::Task { pid, ppid, tid: new, ptid: tid, time, is_exec: false };
        match action {
            Action::Map { page, pages, file } => {
                let name = format!("file{file}");
                self.maps.entry(pid).or_default().push((page << 12, (page + pages) << 12, name.clone()));
                stream::mmap(pid, time, page << 12, pages << 12, &format!("/nowhere/{name}"))
            }
            Action::Rename(name) => {
                self.threads[index].2 = format!("name{name}");
                let name = self.threads[index].2.as_bytes();
                stream::sideband(Sideband::Comm(sideband::Comm { pid, tid, name, is_exec: false }), tid, time)
            }
            Action::Fork { is_thread } => {
                // The lowest free id, so that ids are used again.
                let new = (2..)
                    .find(|id| !self.threads.iter().any(|thread| thread.0 == *id || thread.1 == *id))
                    .unwrap();
                let process = if *is_thread { pid } else { new };
                self.maps.insert(process, self.maps.get(&pid).cloned().unwrap_or_default());
                self.threads.push((process, new, comm));
                stream::sideband(Sideband::Fork(task(process, pid, new)), tid, time)
            }
            Action::Exit if index == 0 => Vec::new(),
            Action::Exit => {
                self.threads.remove(index);
                stream::sideband(Sideband::Exit(task(pid, pid, tid)), tid, time)
            }
            Action::Sample { period, pages } => {
                let maps = self.maps.entry(pid).or_default();
                let frame = |address: u64| match maps
                    .iter()
                    .rfind(|(start, end, _)| (*start..*end).contains(&address))
                {
                    Some((start, _, name)) => (name.clone(), address - start + 0x1000),
                    None => ("[unknown]".into(), address),
                };
                let chain: Vec<u64> = pages.iter().map(|page| page << 12 | 8).collect();
                self.samples.push((comm, *period, chain.iter().copied().map(frame).collect()));
                stream::sample(
                    &stream::attr(),
                    (pid, tid),
                    time,
                    *period,
                    &[&[context::USER], &chain[..]].concat(),
                )
            }
        }
    }
}

/// The records as a recorder would write them, one CPU's ring after another, and the true samples.
fn play(steps: &[Step], has_rounds: bool) -> (Vec<Vec<u8>>, Vec<Expected>) {
    let mut model = Model { threads: vec![(1, 1, String::new())], ..Model::default() };
    let (mut records, mut rings, mut time) =
        (vec![model.act(&Action::Rename(0), 0, 0)], [vec![], vec![], vec![]], 0);
    for (action, thread, cpu, pause, ends_round) in steps {
        time += pause;
        rings[*cpu].push(model.act(action, *thread, time));
        if *ends_round {
            records.extend(rings.iter_mut().flat_map(std::mem::take));
            records.extend(has_rounds.then(stream::round));
        }
    }
    records.extend(rings.into_iter().flatten());
    (records, model.samples)
}

fn options(threads: usize) -> Options {
    Options { threads: NonZero::new(threads), ..Options::default() }
}

/// One line for each sample, in the form of [`Expected`]'s debug text.
fn in_order(stream: &mut Stream, options: &Options) -> Vec<String> {
    let format = |visit: &Visit<'_, '_>, resolver: &mut Resolver, out: &mut Vec<u8>| {
        let Some(context) = &visit.sample else { return };
        let mut frames = Vec::new();
        resolver.stack(context, |entry| frames.push(entry.frame));
        let frames: Vec<_> = frames
            .iter()
            .map(|&id| resolver.frame(id))
            .map(|f| (f.dso_names(None)[1].to_string(), f.offset))
            .collect();
        writeln!(out, "{:?}", (context.task.comm(), context.sample.period, frames)).unwrap();
    };
    let mut text = Vec::new();
    ordered::run(stream, options, Samples::Amended, || format, |lines| text.write_all(lines)).unwrap();
    String::from_utf8(text).unwrap().lines().map(String::from).collect()
}

/// The weight of the stacks that end at each path of a graph.
fn paths(
    graph: &CallGraph<'_>,
    node: usize,
    above: &[(String, u64)],
    found: &mut BTreeMap<Vec<(String, u64)>, u64>,
) {
    let GraphNode { levels, total, beyond, children } = &graph.nodes[node];
    let levels = levels.iter().map(|(function, _)| (function.dso.to_string(), function.offset));
    let path: Vec<_> = above.iter().cloned().chain(levels).collect();
    children.iter().for_each(|&child| paths(graph, child, &path, found));
    found.extend((total != beyond).then_some((path, total.period - beyond.period)));
}

proptest! {
    #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn samples_see_the_machine_as_it_was(steps in steps(), has_rounds: bool, per_chunk in 1..20usize, threads in 1..4usize) {
        let (records, expected) = play(&steps, has_rounds);
        let expected: Vec<String> = expected.iter().map(|sample| format!("{sample:?}")).collect();
        prop_assert_eq!(in_order(&mut Stream::new(stream::attr(), &records, per_chunk), &options(threads)), expected);
    }

    #[test]
    fn rows_and_graphs_sum_the_samples(steps in steps(), from_root: bool, per_chunk in 1..20usize, threads in 1..4usize) {
        let (records, samples) = play(&steps, true);
        let mut expected = BTreeMap::<_, (u64, u64, BTreeMap<_, u64>)>::new();
        for (comm, period, frames) in &samples {
            let path: Vec<_> = if from_root { frames.iter().rev().cloned().collect() } else { frames.clone() };
            for dso in frames.iter().map(|frame| &frame.0).collect::<BTreeSet<_>>() {
                let (own, children, graph) = expected.entry((comm.clone(), dso.clone())).or_default();
                let is_own = *dso == frames[0].0;
                let start = if is_own { 0 } else { path.iter().position(|frame| frame.0 == *dso).unwrap() };
                (*own, *children) = (*own + u64::from(is_own) * period, *children + period);
                *graph.entry(path[start..].to_vec()).or_default() += period;
            }
        }

        let detail = Detail { dimensions: vec![Dimension::Comm], stacks: true, ..Detail::default() };
        let profile = Profile::fold(&mut Stream::new(stream::attr(), &records, per_chunk), &options(threads), detail).unwrap();
        let names = Names::new(&profile, Naming::default(), &Filter::default());
        let graph = Some(GraphSpec { from_root, key: GraphKey::Function, threshold: Threshold::OfTotal(0.0) });
        let spec = TableSpec { keys: vec![SortKey::Sample(Dimension::Comm), SortKey::Code(CodeKey::Dso)], children: true, graph };
        let table = Table::new(&profile, &names, &spec, &[0]);
        prop_assert!(table.rows().is_sorted_by_key(|row| u64::MAX - row.weight().period));
        let text = |value: Option<Value<'_>>| if let Some(Value::Text(text)) = value { text.to_string() } else { "[unknown]".into() };
        let rows = table.rows().map(|row| {
            let mut graph = BTreeMap::new();
            paths(&row.call_graph().unwrap(), 0, &[], &mut graph);
            ((text(row.values().next()), text(row.values().last())), (row.cells()[0].own.period, row.cells()[0].children.period, graph))
        });
        prop_assert_eq!(rows.collect::<BTreeMap<_, _>>(), expected);
    }
}

#[test]
fn a_long_recording_without_rounds_is_released_as_it_is_read() {
    let chain = [0x5000; 120];
    let times =
        (0..300u64).flat_map(|turn| (0..100).map(move |index| 1 + turn / 2 * 200 + index * 2 + turn % 2));
    let records: Vec<_> =
        times.map(|time| stream::sample(&stream::attr(), (1, 1), time, time, &chain)).collect();
    let (read, mut read_at_first_output, mut periods) = (Arc::new(Mutex::new(0.0)), None, Vec::new());
    let reported = read.clone();
    let options =
        Options { progress: Some(Arc::new(move |share| *reported.lock().unwrap() = share)), ..options(1) };
    let format = |visit: &Visit<'_, '_>, _: &mut Resolver, out: &mut Vec<u8>| {
        out.extend(visit.sample.unwrap().sample.period.to_be_bytes())
    };
    let sink = |bytes: &[u8]| {
        read_at_first_output.get_or_insert(*read.lock().unwrap());
        periods.write_all(bytes)
    };
    ordered::run(
        &mut Stream::new(stream::attr(), &records, 100),
        &options,
        Samples::Amended,
        || format,
        sink,
    )
    .unwrap();
    assert!(periods == stream::words(1..=30_000));
    assert!(read_at_first_output.unwrap() < 0.5);
}

#[test]
fn deferred_user_frames_join_the_samples_that_wait_for_them() {
    let attr =
        ferf_abi::Attr { flags: AttrFlags::SAMPLE_ID_ALL | AttrFlags::DEFER_CALLCHAIN, ..stream::attr() };
    let waiting = |tid, time, cookie| {
        stream::sample(&attr, (tid, tid), time, time, &[context::KERNEL, 7, context::USER_DEFERRED, cookie])
    };
    let user_frames = stream::words([0x10, 0x20]);
    let deferred = Sideband::CallchainDeferred {
        cookie: 99,
        callchain: Words::new(&user_frames, ferf_abi::ByteOrder::Big),
    };
    let records = [waiting(1, 1, 99), waiting(2, 2, 99), waiting(1, 3, 99), stream::sideband(deferred, 1, 4)];
    let line = |tid: i32, time: u64, frames: &[u64]| {
        format!(
            "{:?}",
            (format!(":{tid}"), time, frames.iter().map(|&offset| ("[unknown]", offset)).collect::<Vec<_>>())
        )
    };
    let expected = [line(1, 1, &[7, 0x10, 0x20]), line(1, 3, &[7, 0x10, 0x20]), line(2, 2, &[7])];
    assert_eq!(in_order(&mut Stream::new(attr.clone(), &records, 1), &options(2)), expected);
}
