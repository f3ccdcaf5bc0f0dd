//! A client of the decoder that keeps everything.

use ferf_intel_pt::{Branch, Cause, Code, Config, Decoder, Gap, Packet, Run, Sink, Space, State, pieces};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Item {
    Instruction(u64),
    Branch(Branch),
    Event(Packet, Option<u64>),
    Gap(Gap),
    Skipped(u64),
}

#[derive(Default)]
pub struct Witness<'a> {
    base: u64,
    /// The code, and from which time on it is there.
    versions: Vec<(u64, &'a [u8])>,
    pub items: Vec<(Item, State)>,
    room: u64,
}

impl<'a> Witness<'a> {
    pub fn new(base: u64, code: &'a [u8]) -> Self {
        Self { base, versions: vec![(0, code)], ..Self::default() }
    }

    /// Lets instructions be skipped, fewer than `room` at a time.
    pub fn skipping(self, room: u64) -> Self {
        Self { room, ..self }
    }

    pub fn patched(mut self, time: u64, code: &'a [u8]) -> Self {
        self.versions.push((time, code));
        self
    }

    /// Decodes in pieces of at least this size, each with a new decoder. Cycles are made to count on through them.
    pub fn decode(mut self, config: &Config, trace: &[u8], size: usize) -> Self {
        let mut cycles = 0u64;
        for piece in pieces(config, trace, size) {
            let first = self.items.len();
            let last = Decoder::default().decode(config, trace, piece, &mut self);
            self.items[first..]
                .iter_mut()
                .for_each(|(_, state)| state.cycles = state.cycles.saturating_add(cycles));
            cycles = cycles.saturating_add(last.cycles);
        }
        self
    }

    pub fn instructions(&self) -> impl Iterator<Item = (u64, &State)> {
        self.items.iter().filter_map(
            |(item, state)| if let Item::Instruction(at) = item { Some((*at, state)) } else { None },
        )
    }

    pub fn addresses(&self) -> Vec<u64> {
        self.instructions().map(|(address, _)| address).collect()
    }

    pub fn gaps(&self) -> Vec<Cause> {
        self.items
            .iter()
            .filter_map(|(item, _)| if let Item::Gap(gap) = item { Some(gap.cause) } else { None })
            .collect()
    }
}

impl Code for Witness<'_> {
    fn space(&mut self, _: u64, state: &State) -> Space {
        let next = self.versions.partition_point(|(from, _)| *from <= state.tsc.unwrap_or(0));
        Space { id: next as u64 - 1, until: self.versions.get(next).map_or(u64::MAX, |(from, _)| *from) }
    }

    fn bytes(&mut self, space: u64, address: u64) -> &[u8] {
        self.versions[space as usize].1.get(address.wrapping_sub(self.base) as usize..).unwrap_or_default()
    }
}

impl Sink for Witness<'_> {
    fn run(&mut self, run: Run<'_>, state: &State) {
        assert_eq!(run.instructions().last(), Some((run.last, run.last_len)));
        self.items.extend(run.instructions().map(|(address, _)| (Item::Instruction(address), *state)));
    }

    fn branch(&mut self, branch: Branch, state: &State) {
        self.items.push((Item::Branch(branch), *state));
    }

    fn event(&mut self, packet: Packet, address: Option<u64>, state: &State) {
        self.items.push((Item::Event(packet, address), *state));
    }

    fn skippable(&self, _: &State) -> u64 {
        self.room
    }

    fn skip(&mut self, count: u64, _: u64) {
        assert!(count < self.room);
        self.items.push((Item::Skipped(count), State::default()));
    }

    fn gap(&mut self, gap: Gap, state: &State) {
        self.items.push((Item::Gap(gap), *state));
    }
}
