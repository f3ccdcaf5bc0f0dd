//! The comparison, as text and as JSON.

use std::io::{self, Write};

use ferf_abi::printable;
use serde_json::json;

use super::Args;
use super::difference::{Difference, Measure};

fn runs(measures: &[Measure]) -> usize {
    measures[0].values[0].len()
}

/// The divisor that suits a value, and what to call the result.
fn scale(value: f64, unit: &str) -> (f64, &str) {
    let steps: &[(f64, &str)] = match unit {
        "s" => &[(1e-6, "us"), (1e-3, "ms"), (1.0, "s")],
        "B" => &[(1024.0, "KiB"), (1_048_576.0, "MiB"), (1_073_741_824.0, "GiB")],
        "" => &[(1.0, ""), (1e3, "K"), (1e6, "M"), (1e9, "G")],
        _ => return (1.0, unit),
    };
    *steps.iter().rfind(|(size, _)| value >= *size).unwrap_or(&steps[0])
}

fn cells(difference: &Difference, unit: &str) -> String {
    let Difference { means: [a, b], change, margin } = *difference;
    let [a, b] = [a, b].map(|mean| {
        let (size, unit) = scale(mean, unit);
        format!("{:>8.2} {unit:<4}", mean / size)
    });
    let (size, unit) = scale(change.abs().max(margin), unit);
    let percent = difference.percent(change).zip(difference.percent(margin));
    let percent = percent.map_or(String::new(), |(change, margin)| format!("{change:>+9.1}% ± {margin:.1}%"));
    let amount = format!("{:>+8.2} ± {:.2} {unit}", change / size, margin / size);
    format!("{a} {b} {amount:<22} {percent:<20} {}", difference.verdict())
}

pub fn write_text(out: &mut dyn Write, args: &Args, measures: &[Measure]) -> io::Result<()> {
    for (letter, text) in args.commands() {
        writeln!(out, "{letter}: {}", printable(text.as_bytes()))?;
    }
    let shell = if args.needs_shell() { ", through /bin/sh" } else { "" };
    let (runs, confidence) = (runs(measures), args.confidence);
    writeln!(out, "Means of {runs} runs each{shell}; ± is the {confidence}% confidence interval.\n")?;
    let width = measures.iter().map(|measure| measure.name.len()).max().unwrap_or(0);
    writeln!(out, "{:width$} {:>8} {:>13} {:>13}", "", "A", "B", "B - A")?;
    for measure in measures {
        let text = match measure.difference(confidence) {
            Ok(difference) if measure.is_estimate => cells(&difference, &measure.unit) + " (multiplexed)",
            Ok(difference) => cells(&difference, &measure.unit),
            Err(reason) => format!("  <{reason}>"),
        };
        writeln!(out, "{:width$} {text}", printable(measure.name.as_bytes()))?;
    }
    Ok(())
}

pub fn write_json(out: &mut dyn Write, args: &Args, measures: &[Measure]) -> io::Result<()> {
    let entry = |measure: &Measure| match measure.difference(args.confidence) {
        Err(reason) => json!({ "name": measure.name, "unknown": reason }),
        Ok(it) => json!({
            "name": measure.name,
            "unit": measure.unit,
            "a": { "mean": it.means[0], "values": measure.values[0] },
            "b": { "mean": it.means[1], "values": measure.values[1] },
            "difference": it.change,
            "interval": [it.change - it.margin, it.change + it.margin],
            "percent": it.percent(it.change),
            "verdict": it.verdict(),
            "multiplexed": measure.is_estimate,
        }),
    };
    let whole = json!({
        "a": args.a,
        "b": args.b,
        "shell": args.needs_shell(),
        "runs": runs(measures),
        "confidence": args.confidence,
        "measures": measures.iter().map(entry).collect::<Vec<_>>(),
    });
    writeln!(out, "{whole:#}")
}
