//! The table of delays.

use std::io::{self, Write};

use ferf_analysis::sched::{Latency, Thread};

use super::timestamp;

const HEADINGS: &str = "  Task                    |    Runtime     |  Count   |    Avg delay    |    Max delay    \
                        |      Max delay start  |     Max delay end     |";

/// Prints the rows. Without `has_runtimes`, the recording does not say how long they ran.
pub fn write_latency(out: &mut dyn Write, rows: &[(&Thread, Latency)], has_runtimes: bool) -> io::Result<()> {
    let rule = "-".repeat(138);
    let runtime = |nanoseconds| if has_runtimes { duration(nanoseconds) } else { "?".into() };
    writeln!(out, "\n {rule}\n{HEADINGS}\n {rule}")?;
    for (Thread { comm, tid, .. }, latency) in rows {
        let task = if latency.threads > 1 {
            format!("{comm}:({})", latency.threads)
        } else {
            format!("{comm}:{tid}")
        };
        writeln!(
            out,
            "  {task:22}  |{:>15} |{:9} |{:>16} |{:>16} |{:>20} s |{:>20} s |",
            runtime(latency.runtime),
            latency.count,
            duration(latency.mean()),
            duration(latency.longest),
            timestamp(latency.longest_end - latency.longest),
            timestamp(latency.longest_end),
        )?;
    }
    let sum = |part: fn(&Latency) -> u64| rows.iter().map(|(_, row)| part(row)).fold(0, u64::saturating_add);
    let (total, count) = (runtime(sum(|row| row.runtime)), sum(|row| row.count));
    writeln!(out, " {rule}\n  {:24}|{total:>15} |{count:9} |\n {}\n", "TOTAL:", &rule[..54])
}

fn duration(nanoseconds: u64) -> String {
    let (scale, unit) = match nanoseconds {
        ..1000 => return format!("{nanoseconds} ns"),
        1000..1_000_000 => (1e3, "us"),
        1_000_000..1_000_000_000 => (1e6, "ms"),
        _ => (1e9, "s "),
    };
    format!("{:.3} {unit}", nanoseconds as f64 / scale)
}
