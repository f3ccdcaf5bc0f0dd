//! The build ids in a recording, as `buildid-list` prints them.

use std::collections::BTreeSet;
use std::io;

use ferf_abi::sideband::{BuildId, FileIdentity, Mmap};
use ferf_abi::{Damage, RecordType, Sideband, Source, printable};
use ferf_perfdata::{Form, Reader};

use super::for_each_chunk;
use super::notation::HexBytes;

const KERNEL: &[u8] = b"[kernel.kallsyms]";

/// Lists the header's build ids or, if it has none, those in the records, in the order of their paths.
///
/// Returns the damage at which the records ended, if any.
pub fn write_build_ids(out: &mut dyn io::Write, reader: &mut Reader) -> io::Result<Option<Damage>> {
    let listed = reader.description().build_ids.iter();
    let mut files: BTreeSet<_> = listed.map(|file| (file.path.clone(), file.id.clone())).collect();
    let mut damage = None;
    if files.is_empty() || reader.header().form == Form::Pipe {
        damage = for_each_chunk(reader, |description, chunk| {
            for (_, record) in chunk.records(description.order) {
                if record.kind == RecordType::HEADER_BUILD_ID {
                    files.extend(BuildId::parse(&record).map(|file| (file.path, file.id)));
                } else if let Ok(Some(Sideband::Mmap(Mmap {
                    identity: FileIdentity::BuildId(id),
                    path,
                    ..
                }))) = Sideband::parse(&record)
                {
                    // The kernel's mapping adds the name of its first symbol.
                    files
                        .insert((if path.starts_with(KERNEL) { KERNEL } else { path }.to_vec(), id.to_vec()));
                }
            }
            Ok(())
        })?;
    }
    for (path, id) in files.iter().filter(|(_, id)| id.iter().any(|&byte| byte != 0)) {
        writeln!(out, "{:40} {}", HexBytes(id).to_string(), printable(path))?;
    }
    Ok(damage)
}
