//! One sample as a line of JSON. docs/report.md describes it.

use ferf_abi::{RegisterBlock, printable};
use ferf_analysis::{FrameId, GAP_NAME, Resolver, SampleContext};
use serde_json::{Map, Value as Json};

use super::Script;
use super::fields::Fields;
use super::frames::FrameTexts;

/// The fields that have a form in JSON.
pub(super) const FIELDS: Fields = Fields::COMM
    .union(Fields::PID)
    .union(Fields::TID)
    .union(Fields::CPU)
    .union(Fields::TIME)
    .union(Fields::PERIOD)
    .union(Fields::EVENT)
    .union(Fields::TRACE)
    .union(Fields::ADDR)
    .union(Fields::IP)
    .union(Fields::SYM)
    .union(Fields::SYMOFF)
    .union(Fields::DSO)
    .union(Fields::IREGS)
    .union(Fields::UREGS);

/// The members of an object, of which only the wanted are made.
struct Members(Fields, Map<String, Json>);

impl Members {
    fn add<T: Into<Json>>(&mut self, field: Fields, value: impl FnOnce() -> T) -> &mut Self {
        if let Some((name, _)) = field.iter_names().next().filter(|_| self.0.contains(field)) {
            self.1.insert(name.to_lowercase(), value().into());
        }
        self
    }
}

pub(super) fn write(
    out: &mut Vec<u8>,
    script: &Script<'_>,
    context: &SampleContext<'_, '_>,
    texts: &mut FrameTexts<'_>,
    resolver: &mut Resolver,
) {
    let (sample, layout) = (context.sample, &script.layouts[context.index]);
    let registers = |block| script.registers.json(block, sample, &context.event.attr);
    let trace = || {
        let mut text = Vec::new();
        script.tracepoints.print(context, &mut text);
        String::from_utf8_lossy(&text).into_owned()
    };
    let instruction = resolver.instruction(context);
    let mut members = code(layout.fields, (sample.ip, instruction), texts, resolver);
    members
        .add(Fields::COMM, || context.task.living_comm())
        .add(Fields::PID, || sample.pid)
        .add(Fields::TID, || sample.tid)
        .add(Fields::CPU, || sample.cpu)
        .add(Fields::TIME, || sample.time)
        .add(Fields::PERIOD, || sample.period)
        .add(Fields::EVENT, || printable(context.event.name.as_bytes()))
        .add(Fields::TRACE, trace)
        .add(Fields::ADDR, || format!("{:#x}", sample.addr))
        .add(Fields::IREGS, || registers(RegisterBlock::Interrupt))
        .add(Fields::UREGS, || registers(RegisterBlock::User));
    if layout.shows_stack && layout.fields.contains(Fields::IP) {
        let mut entries = Vec::new();
        resolver.stack(context, |entry| entries.push((entry.address, entry.frame)));
        let frames = entries.into_iter().map(|entry| {
            let Members(_, mut frame) = code(layout.fields, entry, texts, resolver);
            let inlines = script.spec.inlines.then(|| resolver.frame(entry.1).inlines());
            let names = inlines.filter(|names| !names.is_empty() && layout.fields.contains(Fields::SYM));
            frame.extend(names.map(|names| ("inlines".into(), names.iter().map(|name| &**name).collect())));
            frame
        });
        members.1.insert("stack".into(), frames.collect());
    }
    // A vector takes any length, and a map of strings always serialises.
    let _ = serde_json::to_writer(&mut *out, &members.1);
    out.push(b'\n');
}

fn code(
    fields: Fields,
    (address, id): (u64, FrameId),
    texts: &mut FrameTexts<'_>,
    resolver: &Resolver,
) -> Members {
    let (frame, mut members) = (resolver.frame(id), Members(fields, Map::new()));
    let symbol = fields.intersects(Fields::SYM | Fields::DSO).then(|| frame.symbol().ok()).flatten();
    let name = || symbol.map(|symbol| texts.name(frame, symbol).to_string());
    members
        .add(Fields::IP, || (!frame.is_gap()).then(|| format!("{address:#x}")))
        .add(Fields::SYM, || frame.is_gap().then(|| GAP_NAME.into()).or_else(name))
        .add(Fields::SYMOFF, || symbol.map(|symbol| frame.offset.wrapping_sub(symbol.start)))
        .add(Fields::DSO, || frame.object.map(|_| frame.dso_names(symbol)[0].to_string()));
    members
}
