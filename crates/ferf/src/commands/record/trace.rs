//! The flags of a hardware trace, and what `record` says of one.

use anyhow::ensure;
use ferf_capture::{Snapshots, Totals, Tracing};

use super::values::{self, RingSize};

#[derive(clap::Args, Clone, Debug)]
pub struct TraceArgs {
    /// Keep only the end of the trace, at each SIGUSR2; -Se also at exit, and -S64K that much of each ring
    #[arg(short = 'S', long, value_name = "[e][SIZE]", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "", value_parser = snapshots, help_heading = "Tracing")]
    snapshot: Option<Snapshots>,
}

fn snapshots(text: &str) -> Result<Snapshots, &'static str> {
    let size = text.strip_prefix('e').unwrap_or(text);
    let hex = size.strip_prefix("0x").and_then(|digits| u32::from_str_radix(digits, 16).ok());
    let size = hex.map_or(size.into(), |bytes| bytes.to_string());
    let unit = if size.ends_with(char::is_numeric) { "B" } else { "" };
    let bytes = (!size.is_empty()).then(|| values::ring_size(&format!("{size}{unit}"))).transpose();
    let bytes = bytes.map_err(|_| "give e, a size in bytes or such as 64K, or both")?;
    Ok(Snapshots { bytes: bytes.map(|size| size.bytes(1)), has_last: text.starts_with('e') })
}

impl TraceArgs {
    /// Refuses flags that need a trace where there is none, and the named ones that are set where there is.
    pub fn check(
        &self,
        is_traced: bool,
        ring: Option<RingSize>,
        others: &[(&str, bool)],
    ) -> anyhow::Result<()> {
        ensure!(is_traced || self.snapshot.is_none(), "-S needs -e intel_pt//; for samples, use --overwrite");
        ensure!(
            is_traced || ring.is_none(),
            "the size after the comma of -m is for a trace, and needs -e intel_pt//"
        );
        let clash = others.iter().find(|(_, is_set)| is_traced && *is_set);
        clash.map_or(Ok(()), |(flag, _)| Err(anyhow::anyhow!("intel_pt cannot be recorded with {flag}")))
    }

    pub fn options(&self, ring_bytes: Option<usize>) -> anyhow::Result<Tracing> {
        let sizes = self.snapshot.and_then(|snapshots| snapshots.bytes).zip(ring_bytes);
        ensure!(
            sizes.is_none_or(|(snapshot, ring)| snapshot <= ring.next_power_of_two()),
            "a snapshot cannot be larger than its ring; make -S smaller, or -m ,SIZE larger"
        );
        Ok(Tracing { ring_bytes, snapshots: self.snapshot })
    }
}

/// What the trace lacks.
pub fn shortfall(totals: &Totals) -> Option<String> {
    let (gaps, plural) = (totals.trace_gaps, if totals.trace_gaps == 1 { "" } else { "s" });
    (gaps > 0).then(|| {
        format!(
            "ferf: the trace has {gaps} gap{plural}, as it came faster than it was read; give it larger rings with \
             -m ,64M, or trace less with --filter or -S"
        )
    })
}
