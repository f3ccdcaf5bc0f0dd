//! The events of a recording, and which of them a record belongs to.

use std::ops::Deref;

use foldhash::HashMap;

use crate::{Attr, EventType, Malformed, Record, RecordType, Sample, SampleId, SampleType, Words};

/// What the leader of a group says about it. The members follow the leader in the [`EventSet`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Group {
    /// The name before the braces, if it had one.
    pub name: Option<String>,
    /// The number of events, the leader included.
    pub members: usize,
}

/// One recorded event.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Event {
    /// What it counts and what its records hold.
    pub attr: Attr,
    /// As it was given to the recorder, such as `cycles:u`.
    pub name: String,
    /// One for each CPU and thread that it was opened on.
    pub ids: Vec<u64>,
    /// Present on the leader of a group.
    pub group: Option<Group>,
}

impl Event {
    /// The PMU of a kind of core, if the name starts with one, as `cpu_atom/cycles/` does.
    pub fn kind_of_core(&self) -> Option<&str> {
        let (pmu, _) = self.name.split_once('/')?;
        let is_generic = matches!(self.attr.kind, EventType::HARDWARE | EventType::HW_CACHE);
        let is_known =
            pmu == "cpu" || ["cpu_", "armv", "apple_"].iter().any(|family| pmu.starts_with(family));
        (is_known || is_generic && self.attr.config >> 32 != 0).then_some(pmu)
    }

    /// The name without its kind of core: `cycles:u` for `cpu_atom/cycles/u`.
    pub fn shared_name(&self) -> String {
        let parts = self.kind_of_core().and_then(|pmu| self.name[pmu.len() + 1..].rsplit_once('/'));
        match parts {
            Some((event, "")) => event.into(),
            Some((event, modifiers)) => format!("{event}:{}", modifiers.trim_start_matches(':')),
            None => self.name.clone(),
        }
    }

    /// Whether `other` is the same event on another kind of core.
    pub fn is_copy_of(&self, other: &Self) -> bool {
        let (a, b) = (&self.attr, &other.attr);
        match self.kind_of_core().zip(other.kind_of_core()) {
            Some((own, others)) => own != others && self.shared_name() == other.shared_name(),
            // The upper half of a generic event's config names the kind of core.
            None => {
                let is_generic = matches!(a.kind, EventType::HARDWARE | EventType::HW_CACHE);
                is_generic && a.kind == b.kind && a.config != b.config && a.config as u32 == b.config as u32
            }
        }
    }
}

/// Every event of a recording. It dereferences to a slice of them, whose indices name events elsewhere.
#[derive(Clone, Debug, Default)]
pub struct EventSet {
    events: Vec<Event>,
    by_id: HashMap<u64, usize>,
    /// The id's place in words: from the start of a sample's body, and from the end of other records.
    id_words: (Option<usize>, Option<usize>),
    /// The place of a sample's time in words, when every event has it in the same place.
    shared_time_word: Option<usize>,
}

impl EventSet {
    /// Indexes the events. As perf requires, they must keep their ids in the same place as the first does.
    pub fn new(events: Vec<Event>) -> Self {
        let ids =
            events.iter().enumerate().flat_map(|(index, event)| event.ids.iter().map(move |&id| (id, index)));
        let id_words = match &events[..] {
            [first, _, ..] => {
                (sample_id_word(first.attr.sample_type), trailer_id_word(SampleId::fields(&first.attr)))
            }
            _ => (None, None),
        };
        let mut time_words = events.iter().map(|event| time_word(event.attr.sample_type));
        let shared_time_word =
            time_words.next().flatten().filter(|&first| time_words.all(|word| word == Some(first)));
        Self { by_id: ids.collect(), events, id_words, shared_time_word }
    }

    /// The index of the event that was opened with this id.
    #[inline]
    pub fn index_of_id(&self, id: u64) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    /// The index of the event that wrote a kernel record.
    #[inline]
    pub fn index_of(&self, record: &Record<'_>) -> Result<usize, Malformed> {
        let words = Words::new(record.body().rest(), record.order);
        let id = match (record.kind == RecordType::SAMPLE, self.id_words) {
            (true, (Some(word), _)) => words.get(word).ok_or(Malformed::Short)?,
            (false, (_, Some(word))) => words.iter().nth_back(word).ok_or(Malformed::Short)?,
            _ => 0,
        };
        // Records that a recorder made up have id 0 and the first event's layout.
        let first = (id == 0 && !self.events.is_empty()).then_some(0);
        first.or_else(|| self.index_of_id(id)).ok_or(Malformed::UnknownId)
    }

    /// Reads a SAMPLE record, and finds its event.
    #[inline]
    pub fn sample<'a>(&self, record: &Record<'a>) -> Result<(usize, Sample<'a>), Malformed> {
        let index = self.index_of(record)?;
        Ok((index, Sample::parse(record, &self.events[index].attr)?))
    }

    /// Reads the trailer of any other kernel record, and finds its event.
    pub fn sample_id(&self, record: &Record<'_>) -> Result<(usize, SampleId), Malformed> {
        let index = self.index_of(record)?;
        Ok((index, SampleId::parse(record, &self.events[index].attr)?))
    }

    /// A record's time, without reading the rest of it; 0 if it has none.
    #[inline]
    pub fn time(&self, record: &Record<'_>) -> u64 {
        let time = if record.kind == RecordType::SAMPLE {
            let own_word = || time_word(self.events[self.index_of(record).ok()?].attr.sample_type);
            let word = self.shared_time_word.or_else(own_word);
            word.and_then(|word| Words::new(record.body().rest(), record.order).get(word))
        } else {
            record.kind.is_kernel().then(|| self.sample_id(record).ok()).flatten().map(|(_, id)| id.time)
        };
        time.filter(|&time| time != u64::MAX).unwrap_or(0)
    }
}

impl Deref for EventSet {
    type Target = [Event];

    fn deref(&self) -> &[Event] {
        &self.events
    }
}

fn count(fields: SampleType, among: SampleType) -> usize {
    (fields & among).bits().count_ones() as usize
}

fn time_word(fields: SampleType) -> Option<usize> {
    fields
        .contains(SampleType::TIME)
        .then(|| count(fields, SampleType::IDENTIFIER | SampleType::IP | SampleType::TID))
}

fn sample_id_word(fields: SampleType) -> Option<usize> {
    id_word(fields, SampleType::IP | SampleType::TID | SampleType::TIME | SampleType::ADDR)
}

fn trailer_id_word(fields: SampleType) -> Option<usize> {
    id_word(fields, SampleType::STREAM_ID | SampleType::CPU)
}

fn id_word(fields: SampleType, in_the_way: SampleType) -> Option<usize> {
    if fields.contains(SampleType::IDENTIFIER) {
        return Some(0);
    }
    fields.contains(SampleType::ID).then(|| count(fields, in_the_way))
}
