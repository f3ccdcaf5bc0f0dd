//! The fixed parts of a recording: its header, and the tables that locate its sections.

use ferf_abi::{ByteOrder, Malformed, Reader, Writer};

use crate::Feature;

/// "PERFILE2" in a little-endian file.
pub const MAGIC: u64 = u64::from_le_bytes(*b"PERFILE2");
/// What perf wrote before 3.4, in either byte order.
pub const OLD_MAGIC: &[u8; 8] = b"PERFFILE";
/// Follows the attrs in our files, and introduces a copy of the features known when recording began.
pub const EARLY_FEATURES_MAGIC: &[u8; 8] = b"FERFINIT";
pub const PIPE_HEADER_SIZE: u64 = 16;
/// The file in a directory that holds the header. The others add a dot and a number.
pub const MAIN_FILE: &str = "data";
/// The kind of EVENT_UPDATE record that names an event.
pub const UPDATE_NAME: u64 = 2;

/// The number of a directory's `data.N` file.
pub fn data_file_number(name: &std::ffi::OsStr) -> Option<u32> {
    name.to_str()?.strip_prefix(MAIN_FILE)?.strip_prefix('.')?.parse().ok()
}

/// A stretch of the file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Section {
    pub offset: u64,
    pub size: u64,
}

impl Section {
    pub const SIZE: u64 = 16;

    pub fn parse(r: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self { offset: r.u64()?, size: r.u64()? })
    }

    pub fn write(self, w: &mut Writer<'_>) {
        w.u64(self.offset).u64(self.size);
    }

    pub fn end(self) -> u64 {
        self.offset.saturating_add(self.size)
    }
}

/// The set of features that a table has entries for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FeatureSet([u64; 4]);

impl FeatureSet {
    pub const SIZE: u64 = 32;

    pub fn parse(r: &mut Reader<'_>) -> Result<Self, Malformed> {
        let set = Self([r.u64()?, r.u64()?, r.u64()?, r.u64()?]);
        // The words are C longs, so a 32-bit big-endian perf has each pair the other way round.
        let halves_swapped = Self(set.0.map(|word| word.rotate_left(32)));
        let is_32_bit = r.order() == ByteOrder::Big
            && !set.contains(Feature::HOSTNAME)
            && halves_swapped.contains(Feature::HOSTNAME);
        Ok(if is_32_bit { halves_swapped } else { set })
    }

    pub fn write(self, w: &mut Writer<'_>) {
        self.0.into_iter().fold(w, Writer::u64);
    }

    pub fn iter(self) -> impl Iterator<Item = Feature> {
        (0..256).map(Feature).filter(move |&feature| self.contains(feature))
    }

    fn contains(self, feature: Feature) -> bool {
        self.0[feature.0 as usize / 64] >> (feature.0 % 64) & 1 != 0
    }
}

impl FromIterator<Feature> for FeatureSet {
    fn from_iter<I: IntoIterator<Item = Feature>>(features: I) -> Self {
        let mut set = Self::default();
        for feature in features {
            set.0[feature.0 as usize / 64] |= 1 << (feature.0 % 64);
        }
        set
    }
}

/// The start of a recording in file form. The feature table follows the data.
#[derive(Clone, Copy, Debug, Default)]
pub struct FileHeader {
    /// The size of an entry in `attrs`: an attr, then the section that holds its ids.
    pub attr_entry_size: u64,
    pub attrs: Section,
    pub data: Section,
    pub features: FeatureSet,
}

impl FileHeader {
    pub const SIZE: u64 = 104;

    pub fn parse(r: &mut Reader<'_>) -> Result<Self, Malformed> {
        let (_magic, size, attr_entry_size) = (r.u64()?, r.u64()?, r.u64()?);
        let (attrs, data, _event_types) = (Section::parse(r)?, Section::parse(r)?, Section::parse(r)?);
        let features = if size < Self::SIZE { FeatureSet::default() } else { FeatureSet::parse(r)? };
        Ok(Self { attr_entry_size, attrs, data, features })
    }

    pub fn write(&self, w: &mut Writer<'_>) {
        w.u64(MAGIC).u64(Self::SIZE).u64(self.attr_entry_size);
        for section in [self.attrs, self.data, Section::default()] {
            section.write(w);
        }
        self.features.write(w);
    }
}
