//! The trailer that gives records other than samples a thread, a time and a CPU.

use crate::{Attr, AttrFlags, Malformed, Reader, Record, SampleType, Writer};

const FIELDS: SampleType = SampleType::TID
    .union(SampleType::TIME)
    .union(SampleType::ID)
    .union(SampleType::STREAM_ID)
    .union(SampleType::CPU)
    .union(SampleType::IDENTIFIER);

/// Where and when a record was written. As in a sample, absent threads and CPUs are -1, and the rest 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are those of the kernel's struct sample_id")]
pub struct SampleId {
    pub pid: i32,
    pub tid: i32,
    pub time: u64,
    pub id: u64,
    pub stream_id: u64,
    pub cpu: i32,
}

impl SampleId {
    /// The fields in the trailers of the event that `attr` describes.
    pub fn fields(attr: &Attr) -> SampleType {
        if attr.flags.contains(AttrFlags::SAMPLE_ID_ALL) {
            attr.sample_type & FIELDS
        } else {
            SampleType::empty()
        }
    }

    /// Reads the end of a record.
    pub fn parse(record: &Record<'_>, attr: &Attr) -> Result<Self, Malformed> {
        let fields = Self::fields(attr);
        let body = record.body().rest();
        let start =
            body.len().checked_sub(8 * fields.bits().count_ones() as usize).ok_or(Malformed::Short)?;
        let r = &mut Reader::new(&body[start..], record.order);
        let word =
            |r: &mut Reader<'_>, field: SampleType| if fields.contains(field) { r.u64() } else { Ok(0) };
        let (pid, tid) = if fields.contains(SampleType::TID) { (r.i32()?, r.i32()?) } else { (-1, -1) };
        let (time, id) = (word(r, SampleType::TIME)?, word(r, SampleType::ID)?);
        let stream_id = word(r, SampleType::STREAM_ID)?;
        let cpu = if fields.contains(SampleType::CPU) { (r.i32()?, r.u32()?).0 } else { -1 };
        let id = if fields.contains(SampleType::IDENTIFIER) { r.u64()? } else { id };
        Ok(Self { pid, tid, time, id, stream_id, cpu })
    }

    /// Appends the trailer.
    pub fn write(&self, attr: &Attr, w: &mut Writer<'_>) {
        // The flags iterate in the order of their bits, in which the CPU comes before the stream id.
        let order =
            [SampleType::TID, SampleType::TIME, SampleType::ID, SampleType::STREAM_ID, SampleType::CPU];
        let fields = Self::fields(attr);
        for field in order.into_iter().chain([SampleType::IDENTIFIER]).filter(|field| fields.contains(*field))
        {
            match field {
                SampleType::TID => w.i32(self.pid).i32(self.tid),
                SampleType::TIME => w.u64(self.time),
                SampleType::STREAM_ID => w.u64(self.stream_id),
                SampleType::CPU => w.i32(self.cpu).u32(0),
                _ => w.u64(self.id),
            };
        }
    }
}
