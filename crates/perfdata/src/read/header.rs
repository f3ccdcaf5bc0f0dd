//! What is known about a recording before its records are read.

use std::time::SystemTime;

use ferf_abi::bpf::Catalog;
use ferf_abi::{ByteOrder, Malformed};

use crate::{Feature, Features};

/// How a recording is laid out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Form {
    /// A header, the records, then the features.
    #[default]
    File,
    /// Records alone, the first of which stand in for the header.
    Pipe,
    /// A file called `data`, and more records in `data.0`, `data.1` and so on.
    Directory,
}

/// A recording's layout and feature sections.
#[derive(Clone, Debug, Default)]
pub struct Header {
    /// Its layout.
    pub form: Form,
    /// The order of its integers.
    pub order: ByteOrder,
    /// As perf counts: 0 for the format before perf 3.4, and 1 since.
    pub version: u32,
    /// Where the header says that the records start; 0 in a pipe.
    pub data_offset: u64,
    /// Their size by the header; 0 in a pipe and in an unfinished file.
    pub data_size: u64,
    /// When the file was last written.
    pub modified: Option<SystemTime>,
    /// Every feature that the recording lists, in its order, whether or not it could be read.
    pub listed: Vec<Feature>,
    /// The features that could be read.
    pub features: Features,
    /// What is amiss, short of making the records unreadable.
    pub warnings: Vec<Warning>,
}

impl Header {
    /// The listed features that we do not know, and skipped.
    pub fn unknown_features(&self) -> impl Iterator<Item = Feature> + '_ {
        self.listed.iter().copied().filter(|feature| feature.name().is_none())
    }

    /// The BPF programs in the feature sections.
    pub fn bpf(&self) -> Catalog {
        let Features { bpf_programs, bpf_types, .. } = &self.features;
        Catalog::from_sections(bpf_programs.as_deref(), bpf_types.as_deref(), self.order)
    }

    pub(super) fn add_feature(&mut self, feature: Feature, section: &[u8], offset: u64) {
        let decoded = self.features.decode(feature, ferf_abi::Reader::new(section, self.order));
        // An empty section is how some perfs say that they had nothing to put there.
        if let (Err(cause), false) = (decoded, section.is_empty()) {
            self.warnings.push(Warning::BadFeature { feature, offset, cause });
        }
    }
}

/// Something that a user should know about a recording that can still be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say what each is")]
pub enum Warning {
    #[error(
        "it was not finished: its recorder is still running, or was killed; reading the records that are there"
    )]
    Unfinished,
    #[error(
        "it ends before {count} of its feature sections, which hold such things as event names and build ids"
    )]
    MissingFeatures { count: usize },
    #[error("its {feature} section at offset {offset:#x} is ignored: {cause}")]
    BadFeature { feature: Feature, offset: u64, cause: Malformed },
    #[error("its {feature} section is ignored: {size} bytes is over the limit of {limit}")]
    HugeFeature { feature: Feature, size: u64, limit: u64 },
    #[error("its event groups are ignored: they do not match its events")]
    BadGroups,
}
