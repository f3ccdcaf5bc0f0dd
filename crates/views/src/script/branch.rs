//! The line of a branch, of which a trace has millions.

use ferf_analysis::{BranchFlags, Resolver, SampleContext, StackEntry};

use super::fields::Fields;
use super::frames::{Form, FrameTexts};
use super::{Layout, indents, trace};
use crate::digits::{hex16, pad};

/// Appends what follows the event's name, up to the instruction's bytes.
#[inline]
pub(super) fn write(
    out: &mut Vec<u8>,
    layout: &Layout,
    context: &SampleContext<'_, '_>,
    texts: &mut FrameTexts<'_>,
    resolver: &mut Resolver,
) {
    let (fields, sample) = (layout.fields, context.sample);
    if fields.contains(Fields::CALLINDENT) {
        indented_name(out, fields, context, texts, resolver);
    }
    let own_fields = fields - Fields::SRCLINE;
    if fields.contains(Fields::IP) {
        let (style, frame) = (texts.style(Form::Instruction, own_fields), resolver.instruction(context));
        texts.write(out, style, StackEntry { address: sample.ip, frame }, resolver);
    }
    if fields.contains(Fields::ADDR) {
        out.extend_from_slice(b" =>");
        let (style, frame) = (texts.style(Form::Instruction, own_fields), resolver.target(context));
        texts.write(out, style, StackEntry { address: sample.addr, frame }, resolver);
    }
    if let Some(traced) = context.traced.filter(|_| fields.contains(Fields::IPC)) {
        trace::write_ipc(out, traced.ipc);
    }
    if fields.contains(Fields::IP | Fields::SRCLINE) {
        let (style, frame) = (texts.style(Form::Line, fields), resolver.instruction(context));
        texts.write(out, style, StackEntry { address: 0, frame }, resolver);
    }
}

/// The function that is entered or left, as deep as its call is.
#[inline]
fn indented_name(
    out: &mut Vec<u8>,
    fields: Fields,
    context: &SampleContext<'_, '_>,
    texts: &mut FrameTexts<'_>,
    resolver: &mut Resolver,
) {
    let (flags, depth) = context.traced.map_or((BranchFlags::empty(), 0), |it| (it.flags, it.depth as usize));
    if fields & (Fields::DSO | Fields::IP | Fields::ADDR) == Fields::DSO {
        let (style, frame) = (texts.style(Form::Binary, fields), resolver.instruction(context));
        texts.write(out, style, StackEntry { address: 0, frame }, resolver);
    }
    let start = out.len();
    let named = if flags.intersects(BranchFlags::CALL | BranchFlags::TRACE_BEGIN) {
        Some((context.sample.addr, resolver.target(context)))
    } else {
        let is_left = flags.intersects(BranchFlags::RETURN | BranchFlags::TRACE_END);
        is_left.then(|| (context.sample.ip, resolver.instruction(context)))
    };
    if let Some((address, frame)) = named.filter(|&(address, _)| address != 0) {
        pad(out, 4 * (depth + usize::from(flags.contains(BranchFlags::RETURN))));
        let (style, before) = (texts.style(Form::Name, fields), out.len());
        texts.write(out, style, StackEntry { address: 0, frame }, resolver);
        if out.len() == before {
            out.extend_from_slice(&hex16(address));
        }
    }
    indents::end_name(out, start);
}
