//! The text of tracepoint samples.

use std::sync::Arc;

use ferf_abi::{Attr, CpuMode, Description, EventType};
use ferf_kernel_types::{Field, Format, TracingData};

use crate::SampleContext;

/// A field of a tracepoint, and how to show it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldKey {
    /// Which.
    pub field: Field,
    /// Whether to show its value, and not the words that the format has for that.
    pub is_raw: bool,
}

fn kernel_symbol(context: &SampleContext<'_, '_>, address: u64) -> Option<(Arc<str>, u64)> {
    let object = &context.task.find(CpuMode::Kernel, address)?.object;
    let symbol = object.symbol(address).ok()?;
    Some((object.symbol_name(symbol), address.wrapping_sub(symbol.start)))
}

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

    /// Appends a field of the sample's event.
    pub fn print_field(&self, context: &SampleContext<'_, '_>, key: &FieldKey, out: &mut Vec<u8>) {
        if let Some(format) = self.format(&context.event.attr) {
            let symbols = |address| kernel_symbol(context, address);
            format.print_field(&key.field, key.is_raw, context.sample.raw, &symbols, out);
        }
    }

    /// Appends the sample's fields as its event's `print fmt` says. Appends nothing for other kinds of event.
    pub fn print(&self, context: &SampleContext<'_, '_>, out: &mut Vec<u8>) {
        let attr = &context.event.attr;
        if attr.kind != EventType::TRACEPOINT || context.sample.raw.is_empty() {
            return;
        }
        match self.format(attr) {
            Some(format) => format.print(context.sample.raw, &|address| kernel_symbol(context, address), out),
            None => out.extend_from_slice(b"[the recording lacks this tracepoint's format]"),
        }
    }
}
