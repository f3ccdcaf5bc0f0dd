//! `ferf pt caps`: what this CPU's Processor Trace can do.

use std::io::Write;
use std::process::ExitCode;

use ferf_events::pt::{Capabilities, Term};
use ferf_host::{Linux, cpu_list};

pub fn run() -> anyhow::Result<ExitCode> {
    let capabilities = Capabilities::of(&Linux::from_environment()).map_err(anyhow::Error::msg)?;
    let (mut out, config) = (std::io::stdout().lock(), capabilities.default_config());
    writeln!(out, "{:<12}{:<9}{:<14}Meaning", "Term", "Default", "Values")?;
    for &term in Term::ALL {
        let values = cpu_list::format(&capabilities.legal_values(term));
        writeln!(out, "{:<12}{:<9}{values:<13} {}", term.name, term.of(config), term.meaning)?;
    }
    let (numerator, denominator) = capabilities.tsc_ctc_ratio;
    let known = |is_known: bool, text: String| if is_known { text } else { "unknown".into() };
    let ratio = capabilities.max_nonturbo_ratio;
    writeln!(out, "\n{:<24}{}", "max_nonturbo_ratio", known(ratio != 0, ratio.to_string()))?;
    writeln!(
        out,
        "{:<24}{}",
        "tsc_art_ratio",
        known(denominator != 0, format!("{numerator}:{denominator}"))
    )?;
    for (name, value) in &capabilities.values {
        let prefix = if *value > 9 { "0x" } else { "" };
        writeln!(out, "{name:<24}{prefix}{value:x}")?;
    }
    Ok(ExitCode::SUCCESS)
}
