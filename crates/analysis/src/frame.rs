//! An address reduced to a binary and an offset, which is the same in every process.

use std::borrow::Cow;
use std::sync::Arc;

use ferf_abi::{CpuMode, printable};
use ferf_binaries::{Binary, SourceFrame, Symbol};

use crate::{Object, Unnamed};

/// The call chain entry that stands for frames which could not be recovered. No code can be at this
/// address, so other tools show it as one unknown frame. It is no round number, since those turn up in
/// chains that were walked without frame pointers.
pub const GAP: u64 = 0xffff_ffff_ffff_6a97;

/// What a [`GAP`] is shown as.
pub const GAP_NAME: &str = "[missing frames]";

/// A place in the source.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Line {
    /// A printable path, and a line in that file.
    Known(Arc<str>, u32),
    /// There is no line for this offset in the function, or for this link address if there is no function.
    Unknown(u64),
}

/// A place in the code.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    /// What was mapped there.
    pub object: Option<&'a Arc<Object>>,
    /// The offset in the object, or the address if there is none.
    pub offset: u64,
    /// The privilege level.
    pub mode: CpuMode,
    /// Whether this is where a user-space call returns to, so that the call itself is just before it.
    pub is_return: bool,
    /// The address that it ran at, unless that differs between processes.
    pub address: Option<u64>,
}

impl<'a> Frame<'a> {
    /// The function that holds the frame.
    pub fn symbol(&self) -> Result<Symbol, Unnamed> {
        let object = self.object.ok_or(Unnamed::Unmapped)?;
        let at_call = object.symbol(self.code_offset());
        // A call that never returns can end its function, so the call decides. But a signal trampoline is
        // returned to with no call, and the loader's `_start` goes on under another label.
        let goes_on = |symbol: Symbol| symbol.end == self.offset && &*object.symbol_name(symbol) == "_start";
        if self.is_return && at_call.ok().is_none_or(goes_on) {
            object.symbol(self.offset).or(at_call)
        } else {
            at_call
        }
    }

    /// The printable name of the frame's [`Self::symbol`].
    pub fn symbol_name(&self, symbol: Symbol) -> Arc<str> {
        self.object.map_or_else(Arc::default, |object| object.symbol_name(symbol))
    }

    /// The printable names of the functions inlined at the frame, innermost first.
    pub fn inlines(&self) -> Vec<Arc<str>> {
        let mut names = self.binary().map_or_else(Vec::new, |binary| binary.inlines(self.code_offset()));
        names.iter_mut().for_each(make_printable);
        names
    }

    /// The inlined functions, innermost first, and then the one that holds them: each one's printable name,
    /// and the line that it has reached. Empty without debug information.
    pub fn source(&self) -> Vec<(Arc<str>, Option<Line>)> {
        let levels = self.binary().map_or_else(Vec::new, |binary| binary.source(self.code_offset()));
        let printable_level = |SourceFrame { mut function, mut file, line, .. }| {
            function.iter_mut().chain(&mut file).for_each(make_printable);
            (
                function.unwrap_or_else(|| "??".into()),
                file.zip(line).map(|(file, line)| Line::Known(file, line)),
            )
        };
        levels.into_iter().map(printable_level).collect()
    }

    /// The full and the short name of the binary that holds the frame, whose [`Self::symbol`] is given.
    pub fn dso_names(&self, symbol: Option<Symbol>) -> [Cow<'a, str>; 2] {
        self.object.map_or([UNKNOWN_DSO.into(), UNKNOWN_DSO.into()], |object| object.names(symbol))
    }

    /// The frame's address as `objdump` shows it.
    pub fn link_address(&self) -> u64 {
        self.object.and_then(|object| object.link_address(self.offset)).unwrap_or(self.offset)
    }

    /// Whether this stands for frames that could not be recovered.
    pub fn is_gap(&self) -> bool {
        self.object.is_none() && self.offset == GAP
    }

    fn binary(&self) -> Option<&'a Arc<Binary>> {
        self.object?.binary()
    }

    fn code_offset(&self) -> u64 {
        self.offset.saturating_sub(self.is_return.into())
    }
}

pub(crate) const UNKNOWN_DSO: &str = "[unknown]";

pub(crate) fn make_printable(text: &mut Arc<str>) {
    if let Cow::Owned(escaped) = printable(text.as_bytes()) {
        *text = escaped.into();
    }
}
