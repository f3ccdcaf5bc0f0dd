//! Counts as separated values, the same in every locale.

use ferf_counts::{Row, Scope};

use super::{
    Comment, Grid, Line, Period, Table, clean, count, percent_running, reason, seconds, tagged_name,
};

pub(super) fn lines(table: &Table, lines: &[&Line], separator: &str) -> Vec<String> {
    let mut text = Vec::new();
    for Line { row, comments } in lines {
        let mut fields = start(table, row);
        fields.extend([count(row).unwrap_or_else(String::from), clean(&row.unit), tagged_name(row)]);
        fields.extend(table.cgroup(row));
        fields.extend(row.noise.map(|percent| format!("{percent:.2}%")));
        fields.extend([row.raw.running.to_string(), format!("{:.2}", percent_running(row))]);
        let mut comments =
            comments.iter().map(|comment| [comment.number().unwrap_or_default(), comment.title()]);
        let reason = reason(row).map(|reason| [String::new(), reason.into()]);
        let mut blanks = start(table, row);
        blanks.resize(fields.len(), String::new());
        fields.extend(reason.or_else(|| comments.next()).unwrap_or_default());
        text.push(fields.join(separator));
        text.extend(comments.map(|comment| [&blanks[..], &comment].concat().join(separator)));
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
        start(table, row).into_iter().chain(table.cgroup(row)).chain(numbers).collect()
    });
    head.into_iter().chain(lines).map(|fields| fields.join(separator) + separator).collect()
}

/// The time and the slot.
fn start(table: &Table, row: &Row) -> Vec<String> {
    let time = match table.period {
        Period::Whole => None,
        Period::Interval(end) => Some(seconds(end)),
        Period::Summary => Some("summary".into()),
    };
    let slot = (table.scope != Scope::Whole).then(|| clean(&row.slot.label));
    let readings = table.scope.is_part_of_machine().then(|| row.readings.to_string());
    [time, slot, readings].into_iter().flatten().collect()
}
