//! A recording's readings as counter tracks of a timeline.

use std::io;

use ferf_resctrl::stored::Series;

use crate::perfetto::Writer;

/// A rate is drawn over its interval, and a level from when it was read. A gap has no value, and is marked.
pub fn write(writer: &mut Writer<'_>, all: &[Series]) -> io::Result<()> {
    let parent = (!all.is_empty()).then(|| writer.track("resctrl", None)).transpose()?;
    for Series { name, unit, is_level, points } in all {
        let mut counter = writer.counter(name, unit, parent)?;
        for &(begin, end, value) in points {
            match value {
                Ok(value) => writer.value(&counter, if *is_level { end } else { begin }, value)?,
                Err(gap) => writer.gap(&mut counter, begin..end.max(begin), gap.reason())?,
            }
        }
    }
    Ok(())
}
