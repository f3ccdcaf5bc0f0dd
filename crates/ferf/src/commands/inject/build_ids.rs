//! The stage that puts a file's build id before its first mapping.

use std::collections::HashSet;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use ferf_abi::sideband::{BuildId, Mmap};
use ferf_abi::{CpuMode, Record, Sideband, Source, printable};
use ferf_analysis::{MappedBinaries, Options, hit_binaries};
use ferf_binaries::{Missing, Origin};

use super::stage::Stage;
use crate::output;

/// What perf calls the machine that is not a guest.
const HOST: i32 = -1;

pub struct BuildIds {
    binaries: MappedBinaries,
    is_32_bit_machine: bool,
    /// The names of the binaries that are wanted, if not all are.
    hit: Option<HashSet<PathBuf>>,
}

impl BuildIds {
    /// Which files were hit is known only at the end, so that takes a source which can be read twice.
    pub fn new(source: &dyn Source, wants_all: bool) -> anyhow::Result<Self> {
        let options = Options::default();
        let hit =
            source.reopen().filter(|_| !wants_all).map(|mut again| hit_binaries(&mut *again, &options, true));
        let hit =
            hit.transpose()?.map(|(hits, _)| hits.iter().map(|hit| hit.binary.origin().name()).collect());
        let description = source.description();
        Ok(Self {
            binaries: MappedBinaries::new(description, &options.search),
            is_32_bit_machine: description.is_32_bit(),
            hit,
        })
    }

    fn entry(&mut self, mmap: &Mmap<'_>) -> Option<BuildId> {
        let binary = self.binaries.first_mapped_by(mmap)?;
        let name = binary.origin().name();
        if self.hit.as_ref().is_some_and(|hit| !hit.contains(&name)) {
            return None;
        }
        let path = match binary.origin() {
            Origin::Vdso { is_32_bit: true, .. } if !self.is_32_bit_machine => b"[vdso32]".into(),
            _ => name.into_os_string().into_vec(),
        };
        match binary.build_id() {
            Ok(id) => {
                let mode = if mmap.mode == CpuMode::Kernel { mmap.mode } else { CpuMode::User };
                return Some(BuildId { mode, pid: HOST, id, path });
            }
            Err(Missing::NotElf | Missing::NoBuildId) => {}
            Err(missing) => {
                output::warn([format!("warning: no build id for {}: {missing}", printable(&path))])
            }
        }
        None
    }
}

impl Stage for BuildIds {
    fn pass(&mut self, record: &Record<'_>, out: &mut Vec<u8>) -> anyhow::Result<()> {
        if let Ok(Some(Sideband::Mmap(mmap))) = Sideband::parse(record)
            && let Some(entry) = self.entry(&mmap)
        {
            // Its path came in a record of much the same size.
            let _ = entry.write(record.order, out);
        }
        out.extend_from_slice(record.bytes);
        Ok(())
    }
}
