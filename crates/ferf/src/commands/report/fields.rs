//! Sort keys that are fields of tracepoints: `[EVENT.]FIELD[/raw]`, `EVENT.*` and `trace_fields`.

use anyhow::{Context, bail, ensure};
use ferf_abi::{Description, printable};
use ferf_analysis::{FieldKey, Tracepoints};
use ferf_kernel_types::{Field, Format};
use ferf_views::report::Column;

/// The columns that a key stands for; none if the recording has no tracepoints.
pub fn columns(description: &Description, key: &str) -> anyhow::Result<Vec<Column>> {
    let tracepoints = Tracepoints::new(description);
    let mut formats: Vec<_> =
        description.events.iter().map(|event| tracepoints.format(&event.attr)).collect();
    if formats.iter().all(Option::is_none) {
        return Ok(Vec::new());
    }
    let (name, is_raw) = key.strip_suffix("/raw").map_or((key, false), |name| (name, true));
    let (event, name) = name.rsplit_once('.').map_or((None, name), |(event, name)| (Some(event), name));
    if let Some(event) = event.map(|event| find_event(description, event)).transpose()? {
        (0..formats.len()).filter(|&other| other != event).for_each(|other| formats[other] = None);
    }
    let is_wanted = |field: &&Field| match name {
        "*" | "trace_fields" => !field.is_common(),
        _ => field.name() == name,
    };
    let of_event = |format: &Option<&Format>| {
        let fields = format.iter().flat_map(|format| format.fields()).filter(is_wanted);
        fields.map(|field| FieldKey { field: field.clone(), is_raw }).collect()
    };
    let keys: Vec<Vec<_>> = formats.iter().map(of_event).collect();
    let count = keys.iter().map(Vec::len).max().unwrap_or(0);
    ensure!(
        count > 0,
        "ferf cannot sort by '{key}'; the keys are {}, trace_fields, and the fields that 'ferf evlist \
         --trace-fields' names",
        Column::names().collect::<Vec<_>>().join(", ")
    );
    let column = |nth: usize| Column::of_fields(key, keys.iter().map(|own| own.get(nth).cloned()).collect());
    Ok((0..count).map(column).collect())
}

/// By its name, by a part of it, or as `%N` by its place.
fn find_event(description: &Description, wanted: &str) -> anyhow::Result<usize> {
    let events = &description.events;
    if let Some(place) = wanted.strip_prefix('%') {
        let place = place.parse::<usize>().ok().filter(|place| (1..=events.len()).contains(place));
        return Ok(place.with_context(|| format!("the events are %1 to %{}", events.len()))? - 1);
    }
    if let Some(exact) = events.iter().position(|event| event.name == wanted) {
        return Ok(exact);
    }
    let name = |event: usize| printable(events[event].name.as_bytes());
    match (0..events.len()).filter(|&event| events[event].name.contains(wanted)).collect::<Vec<_>>()[..] {
        [] => bail!("the recording has no event '{wanted}'; 'ferf evlist' names them"),
        [only] => Ok(only),
        [a, b, ..] => bail!("'{wanted}' can be {} or {}; give more of the name", name(a), name(b)),
    }
}
