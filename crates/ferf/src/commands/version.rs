//! `ferf version`: what perf's clients read before they choose their flags.

use std::path::Path;
use std::process::ExitCode;

use crate::output;

/// Clients turn flags on by this number. From 5.14 they would pass `--dlfilter`, which ferf lacks.
const PERF_VERSION: &str = "5.13.0";

/// perf's optional parts, and whether ferf does the job of each.
const BUILD_OPTIONS: &[(&str, bool, &str)] = &[
    ("aio", true, "AIO_SUPPORT"),
    ("bpf", true, "LIBBPF_SUPPORT"),
    ("bpf_skeletons", false, "BPF_SKEL"),
    ("debuginfod", true, "DEBUGINFOD_SUPPORT"),
    ("dwarf", true, "LIBDW_SUPPORT"),
    ("dwarf-unwind", true, "DWARF_UNWIND_SUPPORT"),
    ("babeltrace2-ctf-writer", false, "BABELTRACE2_CTF_WRITER_SUPPORT"),
    ("libelf", true, "LIBELF_SUPPORT"),
    ("libopencsd", false, "CSTRACE_SUPPORT"),
    ("libperl", false, "LIBPERL_SUPPORT"),
    ("libpfm4", false, "LIBPFM"),
    ("libpython", false, "LIBPYTHON_SUPPORT"),
    ("libslang", false, "SLANG_SUPPORT"),
    ("libtraceevent", true, "LIBTRACEEVENT"),
    ("lzma", true, "LZMA_SUPPORT"),
    ("zlib", true, "ZLIB_SUPPORT"),
    ("zstd", true, "ZSTD_SUPPORT"),
];

#[derive(clap::Args)]
pub struct Args {
    /// Also list which of perf's optional parts ferf has
    #[arg(long)]
    pub build_options: bool,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let program = std::env::args_os().next().unwrap_or_default();
    let is_perf =
        Path::new(&program).file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"perf"));
    let own = concat!("ferf ", env!("CARGO_PKG_VERSION"));
    output::to_stdout(|out| {
        if is_perf {
            writeln!(out, "perf version {PERF_VERSION} ({own})")?;
        } else {
            writeln!(out, "{own}")?;
        }
        BUILD_OPTIONS.iter().filter(|_| args.build_options).try_for_each(|(name, is_on, symbol)| {
            writeln!(out, "{name:>22}: [ {} ]  # HAVE_{symbol}", if *is_on { "on " } else { "OFF" })
        })
    })?;
    Ok(ExitCode::SUCCESS)
}
