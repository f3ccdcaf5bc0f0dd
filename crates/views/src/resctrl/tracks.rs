//! A recording's readings as counter tracks of a timeline.

use std::io;

use ferf_resctrl::stored::Series;

use crate::perfetto::Writer;

/// A rate is drawn over its interval, and a level from when it was read. A gap has no value, and is marked.
pub fn write(writer: &mut Writer<'_>, all: &[Series]) -> io::Result<()> {
    let parent = (!all.is_empty()).then(|| writer.track("resctrl", None)).transpose()?;
    for Series { name, unit, is_level, points } in all {
        let mut counter = writer.counter(name, unit, parent)?;
        for (index, &(begin, end, value)) in points.iter().enumerate() {
            let next = points.get(index + 1).filter(|(next_begin, ..)| *next_begin <= end);
            let (from, to) =
                if *is_level { (end, next.map_or(end, |(_, next_end, _)| *next_end)) } else { (begin, end) };
            match value {
                Ok(value) => writer.value(&counter, from, value)?,
                Err(gap) => writer.gap(&mut counter, from..to.max(from), gap.reason())?,
            }
            // Where readings were left out or have ended, the last rate would stay drawn.
            if next.is_none() && !is_level {
                writer.value(&counter, to.max(from), f64::NAN)?;
            }
        }
    }
    Ok(())
}
