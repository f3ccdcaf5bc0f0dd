//! The sums under `timehist`'s lines.

use std::io::{self, Write};

use ferf_analysis::sched::{Replayed, Runtime, Thread};

use super::timehist::label;
use super::{Timehist, milliseconds};

impl Timehist<'_> {
    /// Prints each thread's sums, and then each CPU's idle time unless threads were chosen.
    pub fn write_summary(&self, out: &mut dyn Write, replayed: &Replayed) -> io::Result<()> {
        let threads = replayed.threads.iter().filter(|thread| thread.tid != 0);
        let mut rows: Vec<_> = threads.filter_map(|it| Some((it, self.runtimes.of(it.index)?))).collect();
        rows.sort_by_key(|(thread, _)| thread.tid);
        let (mut text, width) = (Vec::new(), self.width);
        let (title, columns, unit) = if self.spec.states {
            ("Wait-time", "      sleep      iowait     preempt       delay", "(msec)")
        } else {
            ("Runtime", "    min-run     avg-run     max-run  stddev  migrations", "%")
        };
        writeln!(text, "\n{title} summary\n{:>width$}  parent   sched-in     run-time{columns}", "comm")?;
        writeln!(
            text,
            "{:width$}            (count)       (msec)     (msec)      (msec)      (msec)       {unit}",
            ""
        )?;
        writeln!(text, "{}", "-".repeat(117))?;
        for (thread, runtime) in &rows {
            self.row(&mut text, thread, runtime, replayed.recorded.migrations)?;
        }
        if self.spec.filter.pids.is_empty() && self.spec.filter.tids.is_empty() {
            self.totals(&mut text, &rows)?;
        }
        out.write_all(&text)
    }

    fn row(
        &self,
        text: &mut Vec<u8>,
        thread: &Thread,
        runtime: &Runtime,
        has_migrations: bool,
    ) -> io::Result<()> {
        let known = |value: Option<String>| value.unwrap_or("?".into());
        let (parent, width) = (known(thread.parent.map(|parent| parent.to_string())), self.width);
        write!(text, "{:>width$}   {parent:>5}  {:9} ", label(thread), runtime.turns)?;
        milliseconds(text, runtime.extremes.and(Some(runtime.total)), 8);
        let (least, most) = runtime.extremes.unzip();
        let times = if self.spec.states {
            runtime.waits.into_iter().chain([runtime.delay]).map(Some).collect()
        } else {
            vec![least, runtime.total.checked_div(runtime.measured), most]
        };
        for time in times {
            milliseconds(text, time, 6);
            text.push(b' ');
        }
        if self.spec.states {
            text.pop();
            return writeln!(text);
        }
        let migrations = known(has_migrations.then(|| runtime.migrations.to_string()));
        writeln!(text, " {:5.2}   {migrations:>5}", runtime.spread())
    }

    fn totals(&self, text: &mut Vec<u8>, rows: &[(&Thread, &Runtime)]) -> io::Result<()> {
        let span = self.span.map_or(0, |(first, last)| last.saturating_sub(first));
        let mut switches: u64 = rows.iter().map(|(_, runtime)| runtime.turns).sum();
        writeln!(text, "\nIdle stats:")?;
        let mut cpus: std::collections::BTreeSet<_> = self.idle_tasks.keys().copied().collect();
        cpus.extend(0..self.spec.cpus as i32);
        for cpu in cpus.into_iter().filter(|&cpu| self.spec.filter.wants_cpu(cpu)) {
            let Some(task) = self.idle_tasks.get(&cpu) else {
                writeln!(text, "    CPU {cpu:2} never switched tasks")?;
                continue;
            };
            let idle = task.and_then(|task| self.runtimes.of(task).copied()).unwrap_or_default();
            switches += idle.turns;
            write!(text, "    CPU {cpu:2} idle for ")?;
            milliseconds(text, Some(idle.total), 6);
            writeln!(text, " msec  ({:6.2}%)", crate::digits::percent(idle.total, span))?;
        }
        writeln!(text, "\n    Total number of unique tasks: {}", rows.len())?;
        write!(text, "Total number of context switches: {switches}\n           Total run time (msec): ")?;
        milliseconds(
            text,
            Some(rows.iter().map(|(_, runtime)| runtime.total).fold(0, u64::saturating_add)),
            2,
        );
        write!(text, "\n    Total scheduling time (msec): ")?;
        milliseconds(text, Some(span), 2);
        writeln!(text, " (x {})", self.spec.cpus)
    }
}
