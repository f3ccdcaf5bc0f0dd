//! The short list of functions that `profile` ends with.

use std::io::{self, Write};

use ferf_analysis::{CodeKey, SortKey, Table, TableSpec, Value, Weight};

use crate::digits::percent;
use crate::folded::Stacks;

/// Lists the `count` functions with the most samples of their own, cutting names to fit `columns`.
pub fn write(
    out: &mut dyn Write,
    stacks: Stacks<'_>,
    count: usize,
    columns: Option<usize>,
) -> io::Result<()> {
    let Stacks { profile, names, events, .. } = stacks;
    // Addresses with no name add up under their binary, where they would be many small rows.
    let spec = TableSpec { keys: vec![SortKey::Code(CodeKey::NamedSymbol)], children: true, graph: None };
    let table = Table::new(profile, names, &spec, events);
    let sum = |weights: &mut dyn Iterator<Item = Weight>| {
        weights.map(|weight| weight.period).fold(0, u64::saturating_add)
    };
    let total = sum(&mut events.iter().map(|&event| profile.totals[event]));
    let mut rows: Vec<_> = table
        .rows()
        .filter_map(|row| {
            let (own, children) = (
                sum(&mut row.cells().iter().map(|cell| cell.own)),
                sum(&mut row.cells().iter().map(|cell| cell.children)),
            );
            let (dso, name) = match row.values().next()? {
                Value::Function(function) => (function.dso, function.name.ok()?),
                Value::Text(dso) => (dso, "[unknown]"),
                _ => ("[unknown]", "[unknown]"),
            };
            (own > 0).then_some((own, children, dso, name))
        })
        .collect();
    rows.sort_by_key(|&(own, ..)| std::cmp::Reverse(own));
    rows.truncate(count);

    let dso_width = rows.iter().map(|(_, _, dso, _)| dso.chars().count()).max().unwrap_or(0).clamp(6, 24);
    let name_width = columns.map_or(usize::MAX, |columns| columns.saturating_sub(dso_width + 20).max(24));
    writeln!(out, "\n   Self    Total  {:dso_width$}  Function", "Binary")?;
    for (own, children, dso, name) in rows {
        let (own, children) = (percent(own, total), percent(children, total));
        writeln!(
            out,
            "{own:6.2}%  {children:6.2}%  {:dso_width$}  {}",
            cut(dso, dso_width),
            cut(name, name_width)
        )?;
    }
    writeln!(out)
}

fn cut(text: &str, width: usize) -> String {
    if text.chars().count() <= width {
        text.into()
    } else {
        text.chars().take(width - 1).chain(['…']).collect()
    }
}
