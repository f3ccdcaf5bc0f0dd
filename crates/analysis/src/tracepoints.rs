//! The text of tracepoint samples.

use ferf_abi::{Attr, CpuMode, Description, EventType};
use ferf_kernel_types::{Format, TracingData};

use crate::SampleContext;

/// The formats of a recording's tracepoints.
#[derive(Default)]
pub struct Tracepoints {
    data: Option<TracingData>,
}

impl Tracepoints {
    /// Reads the formats. A recording without readable ones has none.
    pub fn new(description: &Description) -> Self {
        Self { data: description.tracing_data.as_deref().and_then(|bytes| TracingData::parse(bytes).ok()) }
    }

    /// An event's format, if it is a tracepoint and the recording has that.
    pub fn format(&self, attr: &Attr) -> Option<&Format> {
        self.data.as_ref().filter(|_| attr.kind == EventType::TRACEPOINT)?.format(attr.config)
    }

    /// Appends the sample's fields as its event's `print fmt` says. Appends nothing for other kinds of event.
    pub fn print(&self, context: &SampleContext<'_, '_>, out: &mut Vec<u8>) {
        let attr = &context.event.attr;
        if attr.kind != EventType::TRACEPOINT || context.sample.raw.is_empty() {
            return;
        }
        let kernel_symbol = |address: u64| {
            let object = &context.task.find(CpuMode::Kernel, address)?.object;
            let symbol = object.symbol(address).ok()?;
            Some((object.symbol_name(symbol).to_string(), address.wrapping_sub(symbol.start)))
        };
        match self.format(attr) {
            Some(format) => format.print(context.sample.raw, &kernel_symbol, out),
            None => out.extend_from_slice(b"[the recording lacks this tracepoint's format]"),
        }
    }
}
