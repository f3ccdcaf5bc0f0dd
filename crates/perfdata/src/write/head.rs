//! What a recording holds besides its records, in file form and in pipe form.

use ferf_abi::{ByteOrder, Event, Record, RecordType, Writer};

use super::WriteError;
use crate::features::common_attr_size;
use crate::layout::{
    EARLY_FEATURES_MAGIC, FeatureSet, FileHeader, MAGIC, PIPE_HEADER_SIZE, Section, UPDATE_NAME,
};
use crate::{Feature, Features};

/// `perf report` 6.1 fails on a piped feature above this number, and takes this one for the end of them.
/// 7.3 complains of that same mark, and neither needs it, so none is written.
const FIRST_UNPIPED: Feature = Feature(32);
/// Before 6.6, perf looks for a piped event's ids after an attr of its own size, which in 6.1 is this.
const LEAST_PIPED_ATTR_SIZE: usize = 128;

/// Everything before the records of a file. Its header marks the file as unfinished.
pub fn file_start(events: &[Event], features: &Features, order: ByteOrder) -> (FileHeader, Vec<u8>) {
    let attr_size = common_attr_size(events);
    let mut bytes = vec![0; FileHeader::SIZE as usize];
    let mut entries = Vec::new();
    for event in events {
        let ids = Section { offset: bytes.len() as u64, size: 8 * event.ids.len() as u64 };
        event.ids.iter().copied().fold(&mut Writer::new(&mut bytes, order), Writer::u64);
        ids.write(Writer::new(&mut entries, order).bytes(&event.attr.encode(attr_size, order)));
    }
    let attrs = Section { offset: bytes.len() as u64, size: entries.len() as u64 };

    let table_offset = attrs.end() + EARLY_FEATURES_MAGIC.len() as u64 + FeatureSet::SIZE;
    let (listed, table) = feature_table(features, table_offset, order);
    let w = &mut Writer::new(&mut bytes, order);
    listed.write(w.bytes(&entries).bytes(EARLY_FEATURES_MAGIC));
    w.bytes(&table);
    bytes.resize(bytes.len().next_multiple_of(8), 0);

    let data = Section { offset: bytes.len() as u64, size: 0 };
    let header = FileHeader {
        attr_entry_size: attr_size as u64 + Section::SIZE,
        attrs,
        data,
        features: FeatureSet::default(),
    };
    bytes.splice(..FileHeader::SIZE as usize, file_header(&header, order));
    (header, bytes)
}

pub fn file_header(header: &FileHeader, order: ByteOrder) -> Vec<u8> {
    let mut bytes = Vec::new();
    header.write(&mut Writer::new(&mut bytes, order));
    bytes
}

/// The table and the sections after it, to be placed at `offset`.
pub fn feature_table(features: &Features, offset: u64, order: ByteOrder) -> (FeatureSet, Vec<u8>) {
    let sections = features.encode(order);
    let mut bytes = Vec::new();
    let w = &mut Writer::new(&mut bytes, order);
    let mut place = Section { offset, size: sections.len() as u64 * Section::SIZE };
    for (_, section) in &sections {
        place = Section { offset: place.end(), size: section.len() as u64 };
        place.write(w);
    }
    sections.iter().fold(w, |w, (_, section)| w.bytes(section));
    (sections.iter().map(|&(feature, _)| feature).collect(), bytes)
}

/// The header of a pipe, and the records that describe its events and features.
pub fn pipe_start(events: &[Event], features: &Features, order: ByteOrder) -> Result<Vec<u8>, WriteError> {
    let mut bytes = Vec::new();
    Writer::new(&mut bytes, order).u64(MAGIC).u64(PIPE_HEADER_SIZE);
    let attr_size = common_attr_size(events).max(LEAST_PIPED_ATTR_SIZE);
    for event in events {
        let fits = Record::write(&mut bytes, order, RecordType::HEADER_ATTR, 0, |w| {
            event.ids.iter().copied().fold(w.bytes(&event.attr.encode(attr_size, order)), Writer::u64);
        });
        if !fits {
            return Err(WriteError::TooManyIds { event: event.name.clone(), ids: event.ids.len() });
        }
    }
    let lacks_dies = features.cpu_topology.as_ref().is_some_and(|topology| topology.dies.is_empty());
    let is_piped = |(feature, section): &(Feature, Vec<u8>)| {
        // perf would take the record's padding for the part that this topology lacks, and give up.
        let is_misread = *feature == Feature::CPU_TOPOLOGY && lacks_dies && !section.len().is_multiple_of(8);
        (Feature::HOSTNAME..FIRST_UNPIPED).contains(feature) && !section.is_empty() && !is_misread
    };
    for (feature, section) in features.encode(order).into_iter().filter(is_piped) {
        // A pipe has no way to carry a section that is larger than a record.
        let _ = Record::write(&mut bytes, order, RecordType::HEADER_FEATURE, 0, |w| {
            w.u64(feature.0.into()).bytes(&section);
        });
    }
    // Names are repeated here because EVENT_DESC, which holds every id, is the section that may not fit.
    for (event, &id) in events.iter().filter_map(|event| Some((event, event.ids.first()?))) {
        let _ = Record::write(&mut bytes, order, RecordType::EVENT_UPDATE, 0, |w| {
            w.u64(UPDATE_NAME).u64(id).text(event.name.as_bytes(), 8);
        });
    }
    if let Some(tracing_data) = &features.tracing_data {
        let padded = tracing_data.len().next_multiple_of(8);
        let _ = Record::write(&mut bytes, order, RecordType::HEADER_TRACING_DATA, 0, |w| {
            w.u32(padded as u32);
        });
        Writer::new(&mut bytes, order).bytes(tracing_data).zeros(padded - tracing_data.len());
    }
    Ok(bytes)
}

/// A pipe carries build ids as records, which have the form of the section's entries.
pub fn piped_build_ids(features: &Features, order: ByteOrder) -> Vec<u8> {
    let section = features.encode(order).into_iter().find(|&(feature, _)| feature == Feature::BUILD_ID);
    section.map(|(_, records)| records).unwrap_or_default()
}
