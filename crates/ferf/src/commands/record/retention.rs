//! The flags that decide how much of a recording is kept, and in how many files.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use ferf_capture::Cuts;
use ferf_perfdata::Output;

/// What `--overwrite` keeps for each CPU without `-m`: some seconds of call stacks.
const USUAL_WINDOW: usize = 4 << 20;

/// When to go on to the next file, besides on SIGUSR2.
#[derive(Clone, Copy, Debug)]
pub enum Switch {
    Signal,
    Size(u64),
    Time(Duration),
}

#[derive(clap::Args, Clone, Debug)]
pub struct Retention {
    /// Keep only the latest samples, as many as -m holds [default: 4M for each CPU]
    #[arg(long, help_heading = "Output")]
    pub overwrite: bool,
    /// Go on to a new file at SIGUSR2 ("signal"), at a size such as 100M, or after a time such as 30s
    #[arg(long, value_name = "WHEN", num_args = 0..=1, require_equals = true, help_heading = "Output")]
    #[arg(default_missing_value = "signal", value_parser = switch, conflicts_with = "threads")]
    pub switch_output: Option<Switch>,
    /// Keep only the latest N of those files
    #[arg(long, value_name = "N", requires = "switch_output", help_heading = "Output")]
    pub switch_max_files: Option<usize>,
    /// Stop once a file has this size, such as 500M
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Output")]
    max_size: Option<u64>,
}

impl Retention {
    /// Refuses what cannot be done with this output.
    pub fn check(&self, output: Output<'_>) -> anyhow::Result<()> {
        let is_renamable = |path: &Path| {
            !path.starts_with("/dev") && !path.starts_with("/proc") || path.starts_with("/dev/shm")
        };
        let is_stream = |path| fs::metadata(path).is_ok_and(|file| !file.is_file() && !file.is_dir());
        let is_file = matches!(output, Output::File(path) if is_renamable(path) && !is_stream(path));
        ensure!(
            is_file || self.switch_output.is_none(),
            "--switch-output renames its files; name one with -o"
        );
        ensure!(
            !self.overwrite || !matches!(self.switch_output, Some(Switch::Size(_))),
            "with --overwrite no file grows; give --switch-output a time, or none for SIGUSR2"
        );
        Ok(())
    }

    pub fn cuts(&self) -> Cuts {
        Cuts::new(if let Some(Switch::Time(period)) = self.switch_output { Some(period) } else { None })
    }

    /// As in perf, 0 is no limit.
    pub fn max_size(&self) -> Option<u64> {
        self.max_size.filter(|&size| size > 0)
    }

    /// The bytes of records that a flight recorder holds.
    pub fn window(&self, ring_bytes: Option<usize>, cpus: usize) -> Option<usize> {
        let limit = self.max_size().and_then(|size| size.try_into().ok()).unwrap_or(usize::MAX);
        self.overwrite.then(|| ring_bytes.unwrap_or(USUAL_WINDOW).saturating_mul(cpus).min(limit))
    }
}

fn scaled(text: &str, units: [(char, u64); 4]) -> Option<u64> {
    units
        .into_iter()
        .find_map(|(letter, unit)| text.strip_suffix(letter)?.parse::<u64>().ok()?.checked_mul(unit))
}

fn size(text: &str) -> Result<u64, &'static str> {
    scaled(text, [('B', 1), ('K', 1 << 10), ('M', 1 << 20), ('G', 1 << 30)])
        .ok_or("give a whole number and B, K, M or G")
}

fn switch(text: &str) -> Result<Switch, &'static str> {
    match (text, size(text), scaled(text, [('s', 1), ('m', 60), ('h', 3600), ('d', 86400)])) {
        ("signal", ..) => Ok(Switch::Signal),
        (_, Ok(bytes @ 1..), _) => Ok(Switch::Size(bytes)),
        (.., Some(seconds @ 1..)) => Ok(Switch::Time(Duration::from_secs(seconds))),
        _ => Err("give signal, a size above 0 in B, K, M or G, or a time above 0 in s, m, h or d"),
    }
}
