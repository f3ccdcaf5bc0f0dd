//! Counts as separated values, the same in every locale.

use std::borrow::Cow;
use std::iter;

use ferf_abi::printable;
use ferf_counts::{Row, Scope};

use super::{
    Comment, Grid, Line, Period, Table, clean, count, percent_running, reason, seconds, tagged_name,
};
use crate::digits::fixed;

pub(super) fn lines(table: &Table, lines: &[&Line], separator: &str) -> Vec<String> {
    let mut text = Vec::with_capacity(lines.len());
    let time = time(table);
    for Line { row, comments } in lines {
        let start = || time.as_deref().map(Cow::from).into_iter().chain(slot(table, row).map(Cow::from));
        let mut fields = Vec::with_capacity(12);
        fields.extend(start());
        let count = count(row).map_or_else(Cow::from, Cow::from);
        fields.extend([count, printable(row.unit.as_bytes()), tagged_name(row).into()]);
        fields.extend(table.cgroup(row).map(Cow::from));
        fields.extend(row.noise.map(|percent| format!("{percent:.2}%").into()));
        let is_partial = row.raw.running < row.raw.enabled;
        let share = if is_partial { fixed(percent_running(row), 2).into() } else { "100.00".into() };
        fields.extend([row.raw.running.to_string().into(), share]);
        let mut comments = comments
            .iter()
            .map(|comment| [comment.number().unwrap_or_default(), comment.title()].map(Cow::from));
        let (reason, width) = (reason(row).map(|reason| ["", reason].map(Cow::from)), fields.len());
        fields.extend(reason.or_else(|| comments.next()).unwrap_or_default());
        text.push(fields.join(separator));
        for comment in comments {
            let blanks = start().chain(iter::repeat(Cow::from(""))).take(width);
            text.push(blanks.chain(comment).collect::<Vec<_>>().join(separator));
        }
    }
    text
}

pub(super) fn grid(table: &Table, grid: &Grid<'_>, separator: &str) -> Vec<String> {
    let titles = [
        ("time", !matches!(table.period, Period::Whole)),
        (table.slot_title(), table.scope != Scope::Whole),
        ("ctrs", table.scope.is_part_of_machine()),
        ("cgroup", table.has_cgroups),
    ];
    let titles = titles.iter().filter(|(_, is_there)| *is_there).map(|(title, _)| title.to_string());
    let head = table.has_head.then(|| titles.chain(grid.titles.clone()).collect::<Vec<_>>());
    let lines = grid.lines.iter().map(|(row, comments)| {
        let numbers = comments.iter().map(|comment| comment.and_then(Comment::number).unwrap_or_default());
        time(table).into_iter().chain(slot(table, row)).chain(table.cgroup(row)).chain(numbers).collect()
    });
    head.into_iter().chain(lines).map(|fields| fields.join(separator) + separator).collect()
}

fn time(table: &Table) -> Option<String> {
    match table.period {
        Period::Whole => None,
        Period::Interval(end) => Some(seconds(end)),
        Period::Summary => Some("summary".into()),
    }
}

fn slot(table: &Table, row: &Row) -> impl Iterator<Item = String> {
    let label = (table.scope != Scope::Whole).then(|| clean(&row.slot.label));
    label.into_iter().chain(table.scope.is_part_of_machine().then(|| row.readings.to_string()))
}
