//! Which fields `script` prints for each event: perf's defaults, changed by `-F`.

use bitflags::bitflags;
use ferf_abi::decoded::SYNTH;
use ferf_abi::{Attr, Event, EventType, SampleType};

bitflags! {
    /// The fields of a line, under perf's names for them.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(super) struct Fields: u64 {
        const COMM = 1;
        const TID = 1 << 1;
        const PID = 1 << 2;
        const TIME = 1 << 3;
        const CPU = 1 << 4;
        const EVENT = 1 << 5;
        const TRACE = 1 << 6;
        const IP = 1 << 7;
        const SYM = 1 << 8;
        const DSO = 1 << 9;
        const DSOFF = 1 << 10;
        const ADDR = 1 << 11;
        const SYMOFF = 1 << 12;
        const SRCLINE = 1 << 13;
        const PERIOD = 1 << 14;
        const IREGS = 1 << 15;
        const UREGS = 1 << 16;
        const BRSTACK = 1 << 17;
        const BRSTACKSYM = 1 << 18;
        const BRSTACKOFF = 1 << 19;
        const DATA_SRC = 1 << 20;
        const WEIGHT = 1 << 21;
        const PHYS_ADDR = 1 << 22;
        const MISC = 1 << 23;
        const DATA_PAGE_SIZE = 1 << 24;
        const CODE_PAGE_SIZE = 1 << 25;
        const INS_LAT = 1 << 26;
        const RETIRE_LAT = 1 << 27;
        const CGROUP = 1 << 28;
        const INSN = 1 << 29;
        const INSNLEN = 1 << 30;
        const DISASM = 1 << 31;
        const SRCCODE = 1 << 32;
        const FLAGS = 1 << 33;
        const IPC = 1 << 34;
        const CALLINDENT = 1 << 35;
        const SYNTH = 1 << 36;
    }
}

const TASK: Fields =
    Fields::COMM.union(Fields::TID).union(Fields::CPU).union(Fields::TIME).union(Fields::EVENT);
const CODE: Fields = Fields::IP.union(Fields::SYM).union(Fields::SYMOFF).union(Fields::DSO);

/// Each field that an event may lack, what it needs, and what perf calls that.
const NEEDS: [(Fields, SampleType, &str); 20] = [
    (Fields::IP, SampleType::IP, "IP"),
    (Fields::INSN, SampleType::IP, "IP"),
    (Fields::INSNLEN, SampleType::IP, "IP"),
    (Fields::DISASM, SampleType::IP, "IP"),
    (Fields::SRCCODE, SampleType::IP, "IP"),
    (Fields::ADDR, SampleType::ADDR, "ADDR"),
    (Fields::DATA_SRC, SampleType::DATA_SRC, "DATA_SRC"),
    (Fields::WEIGHT, SampleType::WEIGHT.union(SampleType::WEIGHT_STRUCT), "WEIGHT"),
    (Fields::TID, SampleType::TID, "TID"),
    (Fields::PID, SampleType::TID, "TID"),
    (Fields::TIME, SampleType::TIME, "TIME"),
    (Fields::CPU, SampleType::CPU, "CPU"),
    (Fields::IREGS, SampleType::REGS_INTR, "IREGS"),
    (Fields::UREGS, SampleType::REGS_USER, "UREGS"),
    (Fields::PHYS_ADDR, SampleType::PHYS_ADDR, "PHYS_ADDR"),
    (Fields::DATA_PAGE_SIZE, SampleType::DATA_PAGE_SIZE, "DATA_PAGE_SIZE"),
    (Fields::CODE_PAGE_SIZE, SampleType::CODE_PAGE_SIZE, "CODE_PAGE_SIZE"),
    (Fields::INS_LAT, SampleType::WEIGHT_STRUCT, "WEIGHT_STRUCT"),
    (Fields::CGROUP, SampleType::CGROUP, "CGROUP"),
    (Fields::RETIRE_LAT, SampleType::WEIGHT_STRUCT, "WEIGHT_STRUCT"),
];

/// The kinds of event that `-F KIND:FIELDS` can name.
const KINDS: [(&str, EventType); 6] = [
    ("synth", SYNTH),
    ("hw", EventType::HARDWARE),
    ("sw", EventType::SOFTWARE),
    ("trace", EventType::TRACEPOINT),
    ("raw", EventType::RAW),
    ("break", EventType::BREAKPOINT),
];

/// Why the fields cannot be printed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FieldError {
    /// A name that is no field of ours.
    #[error("ferf cannot print the field '{0}'; the fields are {names}", names = field_names())]
    Unknown(String),
    /// A name before a colon that is no kind of event.
    #[error("'{0}' is no kind of event; put hw, sw, trace, raw, break or synth before the colon")]
    UnknownKind(String),
    /// Names with and without signs.
    #[error("fields with + or - cannot be mixed with fields without; give -F twice")]
    Mixed,
    /// No fields for any event.
    #[error("-F needs at least one field")]
    Empty,
    /// A field that the recording lacks. perf2bolt looks for these very words.
    #[error("Samples for '{event}' event do not have {needs} attribute set. Cannot print '{field}' field.")]
    NotRecorded {
        /// The event's name.
        event: String,
        /// The sample field that it lacks.
        needs: &'static str,
        /// The field that was asked for.
        field: String,
    },
    /// A field that exists only as text.
    #[error("the field '{0}' has no form in JSON; leave out it or --json")]
    NotInJson(String),
    /// Lanes, and no registers to cut into them.
    #[error("--lanes applies to registers; add -F +iregs or -F +uregs")]
    Lanes,
    /// A field that adds to another, which is missing.
    #[error("the field '{0}' adds to '{1}'; ask for that too")]
    Dependent(&'static str, &'static str),
}

fn field_names() -> String {
    Fields::all().iter_names().map(|(name, _)| name.to_lowercase()).collect::<Vec<_>>().join(", ")
}

/// One `-F` argument.
#[derive(Clone, Debug)]
pub struct FieldRequest {
    kind: Option<EventType>,
    replaces_defaults: bool,
    added: Fields,
    removed: Fields,
}

impl FieldRequest {
    pub(super) fn indents_calls(&self) -> bool {
        self.added.contains(Fields::CALLINDENT)
    }
}

impl std::str::FromStr for FieldRequest {
    type Err = FieldError;

    fn from_str(text: &str) -> Result<Self, FieldError> {
        let (kind, list) = match text.split_once(':') {
            Some((name, list)) => {
                let kind = KINDS
                    .iter()
                    .find(|(known, _)| *known == name)
                    .ok_or_else(|| FieldError::UnknownKind(name.into()))?;
                (Some(kind.1), list)
            }
            None if text.is_empty() => return Err(FieldError::Empty),
            None => (None, text),
        };
        let words = || list.split(',').map(str::trim).filter(|word| !word.is_empty());
        let has_sign = |word: &str| word.starts_with(['+', '-']);
        let mut request = Self {
            kind,
            replaces_defaults: !words().any(has_sign),
            added: Fields::empty(),
            removed: Fields::empty(),
        };
        for word in words() {
            if has_sign(word) == request.replaces_defaults {
                return Err(FieldError::Mixed);
            }
            let name = word.trim_start_matches(['+', '-']);
            let field =
                Fields::from_name(&name.to_uppercase()).ok_or_else(|| FieldError::Unknown(name.into()))?;
            request.added.set(field, !word.starts_with('-'));
            request.removed.set(field, word.starts_with('-'));
        }
        Ok(request)
    }
}

/// Whether the event's samples are single branches.
pub(super) fn is_branch(attr: &Attr) -> bool {
    (attr.kind, attr.config, attr.sample_period) == (EventType::HARDWARE, 4, 1)
        && attr.sample_type.contains(SampleType::ADDR)
}

fn default_fields(attr: &Attr, has_stack: bool) -> Fields {
    let memory = Fields::ADDR
        | Fields::DATA_SRC
        | Fields::WEIGHT
        | Fields::PHYS_ADDR
        | Fields::INS_LAT
        | Fields::RETIRE_LAT;
    match attr.kind {
        EventType::TRACEPOINT if has_stack => TASK | Fields::TRACE | CODE,
        EventType::TRACEPOINT => TASK | Fields::TRACE,
        SYNTH => TASK | CODE | Fields::SYNTH,
        EventType::RAW => {
            TASK | CODE | Fields::PERIOD | memory | Fields::DATA_PAGE_SIZE | Fields::CODE_PAGE_SIZE
        }
        _ => TASK | CODE | Fields::PERIOD,
    }
}

/// The fields of an event's lines. A default field that was not recorded is left out; a requested one is an error.
pub(super) fn fields_of(
    event: &Event,
    spec: &super::ScriptSpec,
    shows_stack: bool,
) -> Result<Fields, FieldError> {
    let (attr, requests) = (&event.attr, &spec.fields);
    let (mut fields, mut requested) =
        (default_fields(attr, shows_stack && requests.is_empty()), Fields::empty());
    fields.set(Fields::ADDR, fields.contains(Fields::ADDR) || is_branch(attr) && requests.is_empty());
    if spec.is_json {
        fields = fields & super::json::FIELDS | Fields::PID | Fields::IREGS | Fields::UREGS;
    }
    for request in requests.iter().filter(|request| request.kind.is_none_or(|kind| kind == attr.kind)) {
        if request.replaces_defaults {
            (fields, requested) = (Fields::empty(), Fields::empty());
        }
        fields = (fields | request.added) - request.removed;
        requested = (requested | request.added) - request.removed;
    }
    for (field, _, needs) in NEEDS.into_iter().filter(|(_, needed, _)| !attr.sample_type.intersects(*needed))
    {
        // As in perf, events of a trace show what they have of some fields that their attrs lack.
        let is_excused = attr.is_dummy() || spec.has_trace && !(Fields::IP | Fields::TIME).contains(field);
        if requested.contains(field) && !is_excused {
            let field = field.iter_names().map(|(name, _)| name.to_lowercase()).collect();
            return Err(FieldError::NotRecorded {
                event: ferf_abi::printable(event.name.as_bytes()).into(),
                needs,
                field,
            });
        }
        // perf shows a CPU of -1 beside the side-band of a thread's trace.
        if !(spec.has_trace && attr.is_dummy() && field == Fields::CPU) {
            fields -= field - requested;
        }
    }
    if let Some((name, _)) = (fields - super::json::FIELDS).iter_names().next().filter(|_| spec.is_json) {
        return Err(FieldError::NotInJson(name.to_lowercase()));
    }
    if requested.contains(Fields::SYMOFF) && !fields.contains(Fields::SYM) {
        return Err(FieldError::Dependent("symoff", "sym"));
    }
    if requested.contains(Fields::SRCLINE) && !fields.contains(Fields::IP) {
        return Err(FieldError::Dependent("srcline", "ip"));
    }
    fields.set(Fields::DSO, fields.intersects(Fields::DSO | Fields::DSOFF));
    Ok(fields)
}
