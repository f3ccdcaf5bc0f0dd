//! The text of a frame, made once and then copied.

use std::ops::Range;
use std::sync::Arc;

use ferf_abi::CpuMode;
use ferf_analysis::{Frame, FrameId, GAP_NAME, Line, Resolver, StackEntry};
use ferf_binaries::Symbol;
use foldhash::HashMap;

use super::ScriptSpec;
use super::fields::Fields;
use crate::digits::{hex, hex16, left_aligned};
use crate::source_line;

/// Bytes of text that a worker keeps before it starts afresh.
const MAX_CACHED_BYTES: usize = 16 << 20;

/// Where a frame's text goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    /// On the sample's own line.
    Instruction,
    /// On lines of its own, with what was inlined there.
    Stack,
    /// After a data address.
    Data,
    /// As one end of a branch.
    BranchSymbol,
    /// After the address of one end of a branch.
    BranchDso,
    /// Only its line of source.
    Line,
    /// Only its function's name, if it has one.
    Name,
    /// Only its binary, before an indented name.
    Binary,
}

/// The texts of one worker's frames in one form.
struct Texts {
    form: Form,
    fields: Fields,
    /// For each frame, the address that its text shows now, and where that text is.
    frames: Vec<Option<(u64, Range<u32>)>>,
    bytes: Vec<u8>,
}

impl Texts {
    fn clear(&mut self) {
        self.frames.clear();
        self.bytes.clear();
    }
}

pub(super) struct FrameTexts<'a> {
    spec: &'a ScriptSpec,
    texts: Vec<Texts>,
    /// Demangled names, by object and symbol.
    names: HashMap<(u32, Symbol), Arc<str>>,
}

impl<'a> FrameTexts<'a> {
    pub fn new(spec: &'a ScriptSpec) -> Self {
        Self { spec, texts: Vec::new(), names: HashMap::default() }
    }

    /// Forgets the texts, whose frames have new numbers now.
    pub fn clear(&mut self) {
        self.texts.iter_mut().for_each(Texts::clear);
    }

    /// A handle for [`Self::write`].
    #[inline]
    pub fn style(&mut self, form: Form, fields: Fields) -> usize {
        let fields = fields & (Fields::SYM | Fields::SYMOFF | Fields::DSO | Fields::DSOFF | Fields::SRCLINE);
        self.texts.iter().position(|texts| (texts.form, texts.fields) == (form, fields)).unwrap_or_else(
            || {
                self.texts.push(Texts { form, fields, frames: Vec::new(), bytes: Vec::new() });
                self.texts.len() - 1
            },
        )
    }

    #[inline(always)]
    pub fn write(&mut self, out: &mut Vec<u8>, style: usize, entry: StackEntry, resolver: &Resolver) {
        let texts = &self.texts[style];
        match texts.frames.get(entry.frame as usize) {
            Some(Some((address, range))) if *address == entry.address => {
                out.extend_from_slice(&texts.bytes[range.start as usize..range.end as usize]);
            }
            _ => out.extend_from_slice(self.refresh(style, entry, resolver.frame(entry.frame))),
        }
    }

    /// Makes a frame's text, or changes the address in it, since each process has its own.
    #[inline(never)]
    fn refresh(&mut self, style: usize, entry: StackEntry, frame: Frame<'_>) -> &[u8] {
        let index = entry.frame as usize;
        let known = self.texts[style].frames.get(index).cloned().flatten();
        let range = known.map_or_else(|| self.render(style, entry.frame, frame), |(_, range)| range);
        let texts = &mut self.texts[style];
        texts.frames[index] = Some((entry.address, range.clone()));
        let text = &mut texts.bytes[range.start as usize..range.end as usize];
        let mut from = 0;
        while let Some(start) = match texts.form {
            Form::Instruction => (from == 0).then_some(1),
            Form::Stack => memchr::memchr(b'\t', &text[from..]).map(|tab| from + tab + 1),
            _ => None,
        } {
            from = start + 16;
            text[start..from].copy_from_slice(&hex16(entry.address));
        }
        text
    }

    fn render(&mut self, style: usize, id: FrameId, frame: Frame<'_>) -> Range<u32> {
        let Texts { form, fields, .. } = self.texts[style];
        let needs_symbol = fields.intersects(Fields::SYM | Fields::DSO)
            || matches!(form, Form::Stack | Form::BranchSymbol | Form::Name);
        let symbol = needs_symbol.then(|| frame.symbol().ok()).flatten();
        let name = symbol.map(|symbol| self.name(frame, symbol));
        let texts = &mut self.texts[style];
        if texts.bytes.len() > MAX_CACHED_BYTES {
            texts.clear();
        }
        texts.frames.resize(texts.frames.len().max(id as usize + 1), None);
        let start = texts.bytes.len() as u32;
        let mut text = FrameText { out: &mut texts.bytes, spec: self.spec, fields, frame, symbol };
        match form {
            Form::Instruction => text.instruction(name.as_deref()),
            Form::Stack => text.stack(name.as_deref()),
            Form::Data => text.symbol_field(name.as_deref()).dso(),
            Form::BranchSymbol => text.symbol(name.as_deref(), true).dso(),
            Form::BranchDso => text.dso(),
            Form::Line => text.own_line(),
            Form::Name => text.text(name.as_deref().unwrap_or_default()),
            Form::Binary => text.text("(").path().text(")\t"),
        };
        start..texts.bytes.len() as u32
    }

    pub fn name(&mut self, frame: Frame<'_>, symbol: Symbol) -> Arc<str> {
        let object = frame.object.map_or(u32::MAX, |object| object.id());
        self.names.entry((object, symbol)).or_insert_with(|| frame.symbol_name(symbol)).clone()
    }
}

/// Writes one frame's text, with blanks where its address goes.
struct FrameText<'a> {
    out: &'a mut Vec<u8>,
    spec: &'a ScriptSpec,
    fields: Fields,
    frame: Frame<'a>,
    symbol: Option<Symbol>,
}

impl FrameText<'_> {
    fn instruction(&mut self, name: Option<&str>) -> &mut Self {
        self.address(b' ').symbol_field(name).dso().own_line()
    }

    fn own_line(&mut self) -> &mut Self {
        let line = self
            .fields
            .contains(Fields::SRCLINE)
            .then(|| self.frame.source().into_iter().next()?.1)
            .flatten();
        self.line(line)
    }

    fn stack(&mut self, name: Option<&str>) -> &mut Self {
        let has_inlines = self.spec.inlines && self.symbol.is_some();
        let mut levels: Vec<(Arc<str>, Option<Line>)> = Vec::new();
        let mut line = None;
        if self.fields.contains(Fields::SRCLINE) {
            levels = self.frame.source();
            levels.truncate(if has_inlines { usize::MAX } else { 1 });
            line = levels.pop().and_then(|(_, line)| line);
        } else if has_inlines {
            levels.extend(self.frame.inlines().into_iter().map(|name| (name, None)));
        }
        for (inlined, line) in levels {
            // perf does not mark a function that is inlined into itself.
            match self.address(b'\t').symbol_field(Some(&inlined)) {
                text if name == Some(&inlined) => text.dso().line(line).text("\n"),
                text => text.line(line).text(" (inlined)\n"),
            };
        }
        self.address(b'\t').symbol_field(name).dso().line(line).text("\n")
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.out.extend_from_slice(text.as_bytes());
        self
    }

    fn address(&mut self, before: u8) -> &mut Self {
        self.out.push(before);
        self.out.extend_from_slice(&[b' '; 16]);
        self
    }

    fn symbol_field(&mut self, name: Option<&str>) -> &mut Self {
        let has_offset = self.fields.contains(Fields::SYMOFF);
        if self.fields.contains(Fields::SYM) { self.text(" ").symbol(name, has_offset) } else { self }
    }

    fn symbol(&mut self, name: Option<&str>, has_offset: bool) -> &mut Self {
        self.text(name.unwrap_or(if self.frame.is_gap() { GAP_NAME } else { "[unknown]" }));
        if let Some(symbol) = self.symbol.filter(|_| has_offset) {
            self.text("+");
            hex(self.out, self.frame.offset.wrapping_sub(symbol.start));
        }
        self
    }

    fn path(&mut self) -> &mut Self {
        let [path, _] = self.frame.dso_names(self.symbol);
        let Some(width) = self.spec.dso_width else { return self.text(&path) };
        left_aligned(self.out, &path[..path.floor_char_boundary(width - 1)], width);
        self
    }

    fn dso(&mut self) -> &mut Self {
        if !self.fields.contains(Fields::DSO) {
            return self;
        }
        self.text(" (").path();
        if self.fields.contains(Fields::DSOFF)
            && self.frame.object.is_some_and(|object| object.is_file() || self.frame.mode == CpuMode::Kernel)
        {
            self.text("+");
            hex(self.out, self.frame.offset);
        }
        self.text(")")
    }

    fn line(&mut self, line: Option<Line>) -> &mut Self {
        if !self.fields.contains(Fields::SRCLINE) || self.frame.object.is_none() {
            return self;
        }
        let line = line.unwrap_or_else(|| Line::Unknown(self.frame.link_address()));
        let [_, dso] = self.frame.dso_names(self.symbol);
        let text = source_line::text(&line, None, &dso, self.spec.full_source_path);
        self.text("\n  ").text(&text)
    }
}
