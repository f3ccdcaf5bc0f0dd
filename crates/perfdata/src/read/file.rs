//! The header, attrs and features of a recording in file form.

use std::fs::File;
use std::os::unix::fs::FileExt;

use ferf_abi::{Attr, ByteOrder, Event, Malformed, Reader, Words};

use super::{Header, OpenError, SECTION_LIMIT, Warning};
use crate::layout::{EARLY_FEATURES_MAGIC, FeatureSet, FileHeader, Section};

/// The kernel refuses an attr larger than a page.
const ATTR_LIMIT: u64 = 64 << 10;

pub struct Sections<'a> {
    pub file: &'a File,
    pub size: u64,
    pub order: ByteOrder,
}

impl Sections<'_> {
    /// Completes `header`, and returns the events and the offset at which the records should end.
    pub fn read_header(&self, header: &mut Header) -> Result<(Vec<Event>, Option<u64>), OpenError> {
        let start = self.required(Section { offset: 0, size: FileHeader::SIZE }, "header")?;
        let layout = FileHeader::parse(&mut Reader::new(&start, self.order))
            .map_err(|cause| OpenError::damaged(0, format!("its header cannot be read: {cause}")))?;
        (header.data_offset, header.data_size) = (layout.data.offset, layout.data.size);
        let events = self.events(&layout)?;

        let table = self.table(layout.data.end(), layout.features)?;
        // A record's header, taken for an offset, lies far beyond any file.
        let is_finished =
            layout.data.size != 0 || table.first().is_some_and(|first| first.offset <= self.size);
        if !is_finished {
            header.warnings.push(Warning::Unfinished);
        }
        let listed = if is_finished { layout.features } else { FeatureSet::default() };
        let missing = self.read_features(listed, &table, header)?;
        if missing != 0 {
            header.warnings.push(Warning::MissingFeatures { count: missing });
        }
        if missing != 0 || !is_finished {
            self.read_early_features(layout.attrs.end(), header)?;
        }
        Ok((events, is_finished.then(|| layout.data.end())))
    }

    fn events(&self, layout: &FileHeader) -> Result<Vec<Event>, OpenError> {
        let entry_size = layout.attr_entry_size;
        if !(Section::SIZE + 1..=ATTR_LIMIT).contains(&entry_size) {
            return Err(OpenError::damaged(
                16,
                format!("its header gives attrs a size of {entry_size} bytes"),
            ));
        }
        let entries = self.required(layout.attrs, "attrs")?;
        let mut events = Vec::new();
        // Lists of ids do not overlap, so together they fit in the file.
        let mut room = self.size.min(SECTION_LIMIT);
        for (entry, index) in entries.chunks_exact(entry_size as usize).zip(0..) {
            let damaged = |cause: &dyn std::fmt::Display| {
                OpenError::damaged(
                    layout.attrs.offset + index * entry_size,
                    format!("an event cannot be read: {cause}"),
                )
            };
            let (attr, ids) = self.attr_entry(entry).map_err(|cause| damaged(&cause))?;
            room = room
                .checked_sub(ids.size)
                .ok_or_else(|| damaged(&"it has more ids than the file can hold"))?;
            let ids = Words::new(&self.required(ids, "event ids")?, self.order).iter().collect();
            events.push(Event { attr, ids, ..Event::default() });
        }
        Ok(events)
    }

    fn attr_entry(&self, entry: &[u8]) -> Result<(Attr, Section), Malformed> {
        let (attr, ids) = entry.split_at(entry.len() - Section::SIZE as usize);
        // A tool that copies attrs from a newer kernel's can leave their size larger than their room.
        let mut attr = attr.to_vec();
        attr.resize(attr.len().max(Attr::MAX_SIZE), 0);
        Ok((Attr::parse(&attr, self.order)?, Section::parse(&mut Reader::new(ids, self.order))?))
    }

    /// As many entries of a feature table as the file holds.
    fn table(&self, offset: u64, features: FeatureSet) -> Result<Vec<Section>, OpenError> {
        let size = (features.iter().count() as u64 * Section::SIZE).min(self.size.saturating_sub(offset));
        let table = self.read(Section { offset, size })?.unwrap_or_default();
        let mut entries = Reader::new(&table, self.order);
        Ok(std::iter::from_fn(|| Section::parse(&mut entries).ok()).collect())
    }

    /// Returns the number of sections that are not in the file.
    fn read_features(
        &self,
        listed: FeatureSet,
        table: &[Section],
        header: &mut Header,
    ) -> Result<usize, OpenError> {
        let mut missing = 0;
        for (index, feature) in listed.iter().enumerate() {
            if !header.listed.contains(&feature) {
                header.listed.push(feature);
            }
            match table.get(index).filter(|section| section.end() <= self.size) {
                None => missing += 1,
                Some(_) if feature.name().is_none() => {}
                Some(&section) => match self.read(section)? {
                    Some(bytes) => header.add_feature(feature, &bytes, section.offset),
                    None => header.warnings.push(Warning::HugeFeature {
                        feature,
                        size: section.size,
                        limit: SECTION_LIMIT,
                    }),
                },
            }
        }
        Ok(missing)
    }

    fn read_early_features(&self, offset: u64, header: &mut Header) -> Result<(), OpenError> {
        let start = Section { offset, size: EARLY_FEATURES_MAGIC.len() as u64 + FeatureSet::SIZE };
        let bytes = self.read(start)?.unwrap_or_default();
        let listed = bytes
            .strip_prefix(EARLY_FEATURES_MAGIC)
            .map(|set| FeatureSet::parse(&mut Reader::new(set, self.order)));
        if let Some(Ok(listed)) = listed {
            self.read_features(listed, &self.table(start.end(), listed)?, header)?;
        }
        Ok(())
    }

    /// `None` if the section runs past the end of the file, or is over the limit.
    fn read(&self, section: Section) -> Result<Option<Vec<u8>>, OpenError> {
        if section.size > SECTION_LIMIT || section.size != 0 && section.end() > self.size {
            return Ok(None);
        }
        let mut bytes = vec![0; section.size as usize];
        self.file.read_exact_at(&mut bytes, section.offset)?;
        Ok(Some(bytes))
    }

    fn required(&self, section: Section, what: &str) -> Result<Vec<u8>, OpenError> {
        self.read(section)?.ok_or_else(|| {
            let cause = if section.end() > self.size {
                format!("the file ends at byte {}, before the end of its {what}", self.size)
            } else {
                format!("its {what} take more than the limit of {SECTION_LIMIT} bytes")
            };
            OpenError::damaged(section.offset, cause)
        })
    }
}
