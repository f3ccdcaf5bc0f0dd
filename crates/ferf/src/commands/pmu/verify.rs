//! `ferf pmu verify`: study counters, and give a verdict on each.

use std::io::{self, Write};
use std::sync::Arc;

use anyhow::ensure;
use ferf_abi::printable;
use ferf_calibrate::{Condition, Error, Trial, Verification};
use ferf_events::{Plan, PlannedEvent};
use ferf_host::{Host, Linux};
use serde_json::json;

use crate::output;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  ferf pmu verify r5101c4")]
pub struct Args {
    /// Events as `ferf stat -e` takes them [default: instructions,branches]
    event: Option<String>,
    /// Print JSON
    #[arg(short, long)]
    json: bool,
}

fn resolve(host: &dyn Host, text: &str) -> anyhow::Result<Vec<PlannedEvent>> {
    Ok(Plan::resolve(host, &ferf_events::parse(text)?)?.events().cloned().collect())
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let host: Arc<dyn Host> = Arc::new(Linux::from_environment());
    if args.event.is_none() {
        super::core_pmus(&*host)?;
    }
    let events = resolve(&*host, args.event.as_deref().unwrap_or("instructions,branches"))?;
    let (cycles, mut results) = (resolve(&*host, "cycles")?, Vec::new());
    for event in &events {
        let companion = cycles.iter().find(|cycles| cycles.pmu == event.pmu).unwrap_or(event);
        match ferf_calibrate::verify(&host, event, companion) {
            Err(error @ (Error::Unsupported(_) | Error::NoCpu(_))) if events.len() > 1 => {
                output::warn([error.to_string()]);
            }
            result => results.push((&event.name, result?)),
        }
    }
    ensure!(!results.is_empty(), "none of the events can be counted");
    output::to_stdout(|out| {
        if !args.json {
            return results.iter().try_for_each(|(name, result)| show(out, name, result));
        }
        let entry = |(name, result): &(&String, Verification)| {
            let mut entry = json!(result);
            (entry["event"], entry["exact"]) = (json!(name), json!(result.is_exact()));
            entry["repeatable"] = json!(result.is_repeatable());
            entry
        };
        writeln!(out, "{:#}", json!(results.iter().map(entry).collect::<Vec<_>>()))
    })
}

fn show(out: &mut dyn Write, name: &str, result: &Verification) -> io::Result<()> {
    writeln!(out, "{}, on CPU {}", printable(name.as_bytes()), result.cpu)?;
    let mut line = |label: &str, text: &str| writeln!(out, "  {label:<17} {text}");
    let answer = |verdict: Option<bool>, why_unknown: &str| match verdict {
        Some(is_so) => if is_so { "yes" } else { "no" }.to_owned(),
        None => format!("unknown: {why_unknown}"),
    };
    let counts =
        result.guess.as_ref().map(|guess| format!("{}, {}", guess.quantity.description, guess.fit()));
    line("counts", counts.as_deref().unwrap_or("nothing that the loops know"))?;
    line("exact", &answer(result.is_exact(), "its true count is not known"))?;
    let why = if result.trials.is_empty() { "the loop does not make it count" } else { "not all was tested" };
    line("repeatable", &answer(result.is_repeatable(), why))?;
    for trial in &result.trials {
        let (label, text) = describe(trial, result.count);
        line(&format!("  {label}"), &text)?;
    }
    let skid =
        result.skid.as_ref().map(|it| format!("{} to {} events, median {}", it.least, it.most, it.median));
    line("skid", skid.as_deref().unwrap_or("unknown: no overflow was seen"))?;
    writeln!(out)
}

fn describe(trial: &Trial, count: u64) -> (&'static str, String) {
    let (label, can_strike) = match trial.condition {
        Condition::Undisturbed => ("undisturbed", false),
        Condition::PageFaults => ("page faults", true),
        Condition::Signals => ("signals", true),
        Condition::Preemption => ("preemptions", true),
        Condition::SecondCounter => ("second counter", false),
        Condition::Overflows => ("overflows", true),
    };
    let (runs, range) =
        (trial.deviations.len(), trial.deviations.iter().min().zip(trial.deviations.iter().max()));
    let strikes = if can_strike { format!(" with {} {label}", trial.occurrences) } else { String::new() };
    let text = match range.filter(|_| trial.occurrences > 0) {
        None => format!("not tested: {}", trial.obstacle.as_deref().unwrap_or("none happened")),
        Some((0, 0)) => format!("{count} in each of {runs} runs{strikes}"),
        Some((least, most)) => format!("{count} {least:+} to {most:+} in {runs} runs{strikes}"),
    };
    (label, text)
}
