//! What a finished recording came to.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{ExitCode, ExitStatus};

use ferf_abi::printable;

/// A finished recording.
pub struct Recorded {
    /// Where it is; `-` if it went to standard output.
    pub path: PathBuf,
    /// How the command ended; or the signal that stopped the recorder.
    pub status: ExitStatus,
    /// The number of samples in it.
    pub samples: u64,
    /// The share of the unwound stacks that reach their root, from 0 to 1, if any were unwound.
    pub whole_stacks: Option<f64>,
    /// The size of the hardware trace in it, if one was asked for.
    pub trace_bytes: Option<u64>,
    /// The size of the recording.
    pub bytes: u64,
}

impl Recorded {
    /// The command's exit code. If a signal ended it, this process dies of the same one.
    pub fn pass_on_status(&self) -> ExitCode {
        crate::measured::pass_on(self.status)
    }

    /// The number of samples, and the share of whole stacks.
    pub fn counts(&self) -> String {
        let whole = self
            .whole_stacks
            .map_or(String::new(), |share| format!(", {:.1}% of stacks whole", 100.0 * share));
        let samples = format!("{} sample{}{whole}", self.samples, if self.samples == 1 { "" } else { "s" });
        match self.trace_bytes {
            None => samples,
            Some(bytes) if self.samples == 0 => format!("{bytes} bytes of trace"),
            Some(bytes) => format!("{samples}, {bytes} bytes of trace"),
        }
    }

    pub(super) fn summary(&self) -> String {
        let (megabytes, path) =
            (self.bytes as f64 / f64::from(1 << 20), printable(self.path.as_os_str().as_bytes()));
        format!("[ ferf record: Captured and wrote {megabytes:.3} MB {path} ({}) ]", self.counts())
    }
}
