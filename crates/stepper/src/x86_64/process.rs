//! What is known of a traced process: where its code is.

use std::collections::HashMap;
use std::ops::Range;

use ferf_abi::sideband::Mmap;
use ferf_capture::parse_mapping;
use ferf_host::Host;

#[derive(Default)]
pub struct Process {
    /// The lines of its `maps` that are code, each with the addresses there of the chosen function.
    code: HashMap<Vec<u8>, Vec<u64>>,
    /// All those addresses, in order.
    pub entries: Vec<u64>,
    pub vdso: Range<u64>,
}

impl Process {
    /// Shows `see` each mapping of code that is new. It answers with the function's addresses there.
    pub fn refresh(
        &mut self,
        host: &dyn Host,
        (pid, tid): (i32, i32),
        mut see: impl FnMut(Mmap<'_>) -> Result<Vec<u64>, crate::Error>,
    ) -> Result<(), crate::Error> {
        let Ok(maps) = host.read(&format!("/proc/{pid}/task/{tid}/maps")) else { return Ok(()) };
        let mut before = std::mem::take(&mut self.code);
        for line in maps.split(|&byte| byte == b'\n') {
            let Some(mmap) = parse_mapping(pid, line).filter(|mmap| mmap.is_code) else { continue };
            if mmap.path == b"[vdso]" {
                self.vdso = mmap.start..mmap.start + mmap.len;
            }
            let entries = before.remove(line).map_or_else(|| see(Mmap { tid, ..mmap }), Ok)?;
            self.code.insert(line.into(), entries);
        }
        self.entries = self.code.values().flatten().copied().collect();
        self.entries.sort_unstable();
        Ok(())
    }
}
