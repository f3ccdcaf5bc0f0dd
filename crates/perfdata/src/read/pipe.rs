//! The records at the start of a pipe, which stand in for a file's header.

use std::collections::HashMap;
use std::io::{self, Read};

use ferf_abi::bpf::Catalog;
use ferf_abi::sideband::BuildId;
use ferf_abi::{Attr, Event, Malformed, Record, RecordType, Words, printable};

use super::input::Input;
use super::stream::payload_size;
use super::{Header, OpenError, SECTION_LIMIT};
use crate::Feature;
use crate::layout::{PIPE_HEADER_SIZE, UPDATE_NAME};

/// How far past the last header record we look for another.
const SEARCH_LIMIT: usize = 4 << 20;
const READ_SIZE: usize = 64 << 10;
/// No header record that we need comes after one of these.
const PAST_THE_HEADER: [RecordType; 6] = [
    RecordType::SAMPLE,
    RecordType::FINISHED_INIT,
    RecordType::FINISHED_ROUND,
    RecordType::COMPRESSED,
    RecordType::COMPRESSED2,
    RecordType::AUXTRACE,
];

/// Completes `header`, and returns the events and every byte that was read.
///
/// Damage to the framing ends the search quietly: it is met again when the records are delivered.
pub fn read_header(input: &mut Input, header: &mut Header) -> Result<(Vec<Event>, Vec<u8>), OpenError> {
    let mut found = Found::default();
    let (mut bytes, mut position, mut last_useful) = (Vec::new(), 0, 0);
    while position - last_useful < SEARCH_LIMIT && (bytes.len() as u64) < SECTION_LIMIT {
        let (record, payload) = match record_with_payload(&bytes[position..], header) {
            Ok((record, _)) if PAST_THE_HEADER.contains(&record.kind) && !found.events.is_empty() => break,
            Ok(whole) => whole,
            Err(Malformed::Short) => match read_more(input, &mut bytes)? {
                true => continue,
                false => break,
            },
            Err(_) => break,
        };
        let offset = PIPE_HEADER_SIZE + position as u64;
        found.absorb(&record, payload, offset, header).map_err(|cause| {
            OpenError::damaged(offset, format!("a record of its header cannot be read: {cause}"))
        })?;
        position += record.bytes.len() + payload.len();
        if !record.kind.is_kernel() {
            last_useful = position;
        }
    }
    if found.events.is_empty() {
        return Err(OpenError::damaged(
            PIPE_HEADER_SIZE + position as u64,
            "no event is described before this point",
        ));
    }
    for event in &mut found.events {
        event.name = event.ids.iter().find_map(|id| found.names.remove(id)).unwrap_or_default();
    }
    header.features.set_bpf(&found.bpf, header.order);
    Ok((found.events, bytes))
}

fn record_with_payload<'a>(bytes: &'a [u8], header: &Header) -> Result<(Record<'a>, &'a [u8]), Malformed> {
    let record = Record::parse(bytes, header.order)?;
    let size = if record.kind == RecordType::AUXTRACE {
        0
    } else {
        payload_size(&record).or(Err(Malformed::RecordSize))?
    };
    Ok((record, ferf_abi::Reader::new(&bytes[record.bytes.len()..], header.order).bytes(size)?))
}

fn read_more(input: &mut Input, bytes: &mut Vec<u8>) -> io::Result<bool> {
    let mut more = [0; READ_SIZE];
    let count = input.read(&mut more)?;
    bytes.extend_from_slice(&more[..count]);
    Ok(count != 0)
}

#[derive(Default)]
struct Found {
    events: Vec<Event>,
    /// Event names, by one of the event's ids.
    names: HashMap<u64, String>,
    bpf: Catalog,
}

impl Found {
    fn absorb(
        &mut self,
        record: &Record<'_>,
        payload: &[u8],
        offset: u64,
        header: &mut Header,
    ) -> Result<(), Malformed> {
        let mut body = record.body();
        match record.kind {
            RecordType::HEADER_ATTR => {
                let attr = Attr::parse(body.rest(), record.order)?;
                body.bytes(attr.size.into())?;
                let ids = Words::new(body.rest(), record.order).iter().collect();
                self.events.push(Event { attr, ids, ..Event::default() });
            }
            RecordType::HEADER_FEATURE => {
                let feature = Feature(body.u64()?.try_into().unwrap_or(u32::MAX));
                if [Feature::BPF_PROG_INFO, Feature::BPF_BTF].contains(&feature) && !body.rest().is_empty() {
                    // These come a program at a time. One that is damaged is met again among the records.
                    let _ = self.bpf.note(record);
                    if !header.listed.contains(&feature) {
                        header.listed.push(feature);
                    }
                } else if !body.rest().is_empty() {
                    // An empty one, of any number, marks the end of the features.
                    header.listed.push(feature);
                    header.add_feature(feature, body.rest(), offset);
                }
            }
            RecordType::HEADER_TRACING_DATA => header.add_feature(Feature::TRACING_DATA, payload, offset),
            RecordType::HEADER_BUILD_ID => {
                header.features.build_ids.get_or_insert_default().0.extend(BuildId::parse(record));
            }
            RecordType::EVENT_UPDATE if body.u64() == Ok(UPDATE_NAME) => {
                self.names.insert(body.u64()?, printable(body.trailing_text()).into_owned());
            }
            _ => {}
        }
        Ok(())
    }
}
