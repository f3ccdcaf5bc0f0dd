//! What each event of a recording is to `trace`, and where a call's numbers are in its samples.

use ferf_abi::{ByteOrder, Description, Event, EventType, Reader};
use ferf_kernel_types::TracingData;
use ferf_syscalls::strings;

use super::TraceError;

/// The tracepoint at the start of every call.
pub const ENTER: &str = "raw_syscalls:sys_enter";
/// That at the end.
pub const EXIT: &str = "raw_syscalls:sys_exit";

/// The places of the call's number and of the words that follow it.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    number: usize,
    words: usize,
    is_narrow: bool,
    order: ByteOrder,
}

impl Layout {
    #[inline]
    pub fn read<const N: usize>(&self, raw: &[u8]) -> Option<(i64, [u64; N])> {
        let word = |reader: &mut Reader<'_>| {
            if self.is_narrow { reader.i32().map(|word| i64::from(word) as u64) } else { reader.u64() }.ok()
        };
        // Only 32 bits of the number count, and not every architecture extends their sign.
        let number = word(&mut Reader::new(raw.get(self.number..)?, self.order))? as i32;
        let (mut reader, mut words) = (Reader::new(raw.get(self.words..)?, self.order), [0; N]);
        for place in &mut words {
            *place = word(&mut reader)?;
        }
        Some((number.into(), words))
    }
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Enter(Layout),
    Exit(Layout),
    Strings,
    Tracepoint,
    Other,
}

pub(super) struct Sources {
    /// By event.
    pub kinds: Vec<Kind>,
    pub has_strings: bool,
    pub follows_descriptors: bool,
}

impl Sources {
    pub fn has_calls(&self) -> bool {
        self.kinds.iter().any(|kind| matches!(kind, Kind::Enter(_) | Kind::Exit(_)))
    }
}

pub(super) fn of(description: &Description) -> Result<Sources, TraceError> {
    let data = description.tracing_data.as_deref().and_then(|bytes| TracingData::parse(bytes).ok());
    let kind = |event: &Event| {
        let layout = |name, words: &str| {
            let fields = data.as_ref().and_then(|data| data.format(event.attr.config)).map(|it| it.fields());
            let field = |name| fields?.iter().find(|field| field.name() == name);
            let (number, words) = field("id").zip(field(words)).ok_or(TraceError::NoFormat(name))?;
            let (is_narrow, order) = (number.size() == 4, description.order);
            Ok::<_, TraceError>(Layout { number: number.offset(), words: words.offset(), is_narrow, order })
        };
        Ok(match event.name.as_str() {
            _ if strings::is_event(event) => Kind::Strings,
            _ if event.attr.kind != EventType::TRACEPOINT => Kind::Other,
            ENTER => Kind::Enter(layout(ENTER, "args")?),
            EXIT => Kind::Exit(layout(EXIT, "ret")?),
            _ => Kind::Tracepoint,
        })
    };
    let kinds: Vec<_> = description.events.iter().map(kind).collect::<Result<_, TraceError>>()?;
    if kinds.iter().all(|kind| matches!(kind, Kind::Other | Kind::Strings)) {
        return Err(TraceError::NoEvents);
    }
    let strings = description.events.iter().find(|event| strings::is_event(event));
    let follows_descriptors = strings.is_some_and(|it| it.attr.config1 & strings::FOLLOWS_DESCRIPTORS != 0);
    Ok(Sources { kinds, has_strings: strings.is_some(), follows_descriptors })
}
