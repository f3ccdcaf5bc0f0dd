//! `ferf pmu discover`: sweep each core PMU, and show and save what was found.

use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::ensure;
use ferf_calibrate::{Discovery, Error, Sweep};
use ferf_host::{Host, Linux};

use super::table::{self, Table};
use crate::output;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  ferf pmu discover && ferf events import discovered-events")]
pub struct Args {
    /// The folder to write the table to
    #[arg(short, long, value_name = "DIR", default_value = "discovered-events")]
    output: PathBuf,
    /// Sweep only this PMU, not that of each kind of core
    #[arg(long, value_name = "NAME")]
    pmu: Option<String>,
    /// The event codes to try, in hexadecimal [default: 0-3ff, or as many as the PMU has]
    #[arg(long, value_name = "FIRST[-LAST]", value_parser = parse_codes)]
    codes: Option<RangeInclusive<u64>>,
}

fn parse_codes(text: &str) -> Result<RangeInclusive<u64>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match [first, last].map(|code| u64::from_str_radix(code.trim_start_matches("0x"), 16)) {
        [Ok(first), Ok(last)] if first <= last => Ok(first..=last),
        _ => Err("give a code or a rising range in hexadecimal, such as 8000-80ff"),
    }
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let host: Arc<dyn Host> = Arc::new(Linux::from_environment());
    let mut pmus = super::core_pmus(&*host)?;
    if let Some(name) = &args.pmu {
        let known = pmus.iter().map(|pmu| pmu.name.as_str()).collect::<Vec<_>>().join(", ");
        pmus.retain(|pmu| pmu.name == *name);
        ensure!(!pmus.is_empty(), "no kind of core has the PMU {name:?}; use one of {known}");
    }
    let mut table = Table::start(&*host, &args.output)?;
    for pmu in &pmus {
        let sweep = Sweep::new(&*host, pmu, args.codes.clone())?;
        output::warn([format!("trying {} codes of {}", sweep.size(), pmu.name)]);
        let discovery = match sweep.run(&host) {
            Err(error @ Error::NoCpu(_)) if pmus.len() > 1 => {
                output::warn([error.to_string()]);
                continue;
            }
            result => result?,
        };
        table.add(pmu, &discovery);
        output::to_stdout(|out| show(out, &pmu.name, &discovery))?;
    }
    table.write()?;
    output::to_stdout(|out| writeln!(out, "Install them with: ferf events import {}", args.output.display()))
}

fn show(out: &mut dyn Write, pmu: &str, discovery: &Discovery) -> io::Result<()> {
    let Discovery { cpu, tried, refused, unexplained, .. } = discovery;
    writeln!(
        out,
        "{pmu}, on CPU {cpu}: {tried} codes, {refused} refused, {unexplained} count something unknown"
    )?;
    for (name, finding) in table::named(discovery) {
        let umask = finding.code.umask.map_or(String::new(), |umask| format!(",umask={umask:#04x}"));
        writeln!(out, "  event={:#04x}{umask}  {name:<40} {}", finding.code.event, finding.guess.fit())?;
    }
    writeln!(out)
}
