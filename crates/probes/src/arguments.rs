//! What a probe records: variables and their members, followed through their types.

use ferf_binaries::{Base, DebugEntries, EntryId, Location, Term, Type, Unavailable, Variable};

use crate::fetch::{Fetched, Fetcher};
use crate::names::identifier;
use crate::syntax::Argument;

/// The kernel's limits on a field's name and on the length of an array.
const NAME_LIMIT: usize = 32;
const ARRAY_LIMIT: u64 = 64;

/// One field of an event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Field {
    pub name: Option<String>,
    pub fetch: String,
    pub kind: Option<String>,
    /// What it stands for, for people.
    pub label: String,
}

#[derive(Clone, Copy)]
enum Step<'a> {
    Member(&'a str),
    Index(i64),
}

/// A variable's name, and the way from it to what is wanted.
fn steps(text: &str) -> Fetched<(&str, Vec<Step<'_>>)> {
    let word = |text: &str| text.find(['.', '[', '-']).unwrap_or(text.len());
    let (variable, mut rest) = text.split_at(word(text));
    let mut steps = Vec::new();
    while !rest.is_empty() {
        let step = if let Some(tail) = rest.strip_prefix("->").or_else(|| rest.strip_prefix('.')) {
            Some(tail.split_at(word(tail))).map(|(name, tail)| (Step::Member(name), tail))
        } else {
            let index = rest.strip_prefix('[').and_then(|tail| tail.split_once(']'));
            index.and_then(|(index, tail)| Some((Step::Index(index.parse().ok()?), tail)))
        };
        let (step, tail) =
            step.ok_or_else(|| format!("'{rest}' is none of .MEMBER, ->MEMBER and [NUMBER]"))?;
        steps.push(step);
        rest = tail;
    }
    Ok((variable, steps))
}

impl Argument {
    pub fn variable(&self) -> &str {
        steps(&self.text).map_or(&self.text, |(variable, _)| variable)
    }

    /// Its field's name, as perf chooses it: the last member, or else the variable and the cast.
    pub fn field_name(&self) -> String {
        let (variable, steps) = steps(&self.text).unwrap_or((&self.text, Vec::new()));
        let member = steps
            .iter()
            .rev()
            .find_map(|step| if let Step::Member(name) = step { Some(*name) } else { None });
        let name = match &self.cast {
            Some(cast) if steps.is_empty() => format!("{variable}_{cast}"),
            _ => member.unwrap_or(variable).into(),
        };
        self.name.clone().unwrap_or_else(|| identifier(&name, NAME_LIMIT))
    }

    pub fn field(&self, fetch: String, kind: Option<String>) -> Field {
        let name = if self.is_raw() { self.name.clone() } else { Some(self.field_name()) };
        let cast = self.cast.as_ref().map(|cast| format!(":{cast}")).unwrap_or_default();
        let label = match &name {
            Some(name) if *name != self.text => format!("{name}={}{cast}", self.text),
            _ => format!("{}{cast}", self.text),
        };
        Field { name, fetch, kind, label }
    }
}

/// A variable, or a part of one.
struct Object {
    location: Location,
    /// Its distance from the start of the location.
    bit_offset: u64,
    bits: Option<u64>,
    kind: Type,
}

/// Reads variables at one address.
pub(crate) struct Reader<'a> {
    pub entries: &'a DebugEntries,
    pub fetcher: Fetcher<'a>,
}

impl Reader<'_> {
    pub fn read(&self, argument: &Argument, variable: &Variable) -> Fetched<Field> {
        if let Location::Unavailable(reason) = variable.location {
            return Err(reason.to_string());
        }
        let mut object = self.object(variable.location.clone(), variable.kind)?;
        for step in steps(&argument.text)?.1 {
            object = match step {
                Step::Member(name) => self.member(object, name)?,
                Step::Index(index) => self.element(object, index)?,
            };
        }
        let (fetch, kind) = match argument.cast.as_deref() {
            Some(cast @ ("string" | "ustring")) => {
                (self.fetcher.memory(&self.start_of_elements(&object)?)?, cast.into())
            }
            cast => self.number(&object, cast)?,
        };
        Ok(argument.field(fetch, Some(kind)))
    }

    /// A reference stands for what it refers to.
    fn object(&self, location: Location, kind: Option<EntryId>) -> Fetched<Object> {
        let kind = kind.map_or(Type::Other, |kind| self.entries.layout(kind));
        self.referent(Object { location, bit_offset: 0, bits: None, kind })
    }

    fn referent(&self, object: Object) -> Fetched<Object> {
        let Type::Pointer { target: Some(target), is_reference: true } = object.kind else {
            return Ok(object);
        };
        let location = Location::Memory(self.start_of_elements(&object)?);
        Ok(Object { location, bit_offset: 0, bits: None, kind: self.entries.layout(target) })
    }

    /// `.` and `->` both go through a pointer, since Rust has only the first.
    fn member(&self, mut object: Object, name: &str) -> Fetched<Object> {
        if matches!(object.kind, Type::Pointer { .. }) {
            object = self.element(object, 0)?;
        }
        let Type::Record { id, size } = object.kind else {
            return Err(format!("what comes before '{name}' has no members"));
        };
        size.ok_or("its type is only declared in this file, without its members")?;
        // Rust numbers the members of a tuple.
        let field = self.entries.field(id, name).or_else(|| self.entries.field(id, &format!("__{name}")));
        let field = field.ok_or_else(|| format!("{} has no member '{name}'", self.entries.type_name(id)))?;
        let bit_offset = object.bit_offset.saturating_add(field.bit_offset);
        self.referent(Object {
            bit_offset,
            bits: field.bits,
            kind: self.entries.layout(field.kind),
            ..object
        })
    }

    fn element(&self, object: Object, index: i64) -> Fetched<Object> {
        let kind = match &object.kind {
            Type::Pointer { target, .. } => self.entries.layout(target.ok_or("it points to void")?),
            Type::Array { element, lengths } if lengths.len() > 1 => {
                Type::Array { element: *element, lengths: lengths[1..].into() }
            }
            Type::Array { element, .. } => self.entries.layout(*element),
            _ => return Err(format!("what comes before [{index}] is no array or pointer")),
        };
        let size =
            if index == 0 { 0 } else { self.size(&kind).ok_or("the size of its elements is not fixed")? };
        let distance = index.checked_mul(size.cast_signed()).ok_or("the index is too large")?;
        let Type::Array { lengths, .. } = &object.kind else {
            let location = Location::Memory(self.start_of_elements(&object)?.plus(distance));
            return Ok(Object { location, bit_offset: 0, bits: None, kind });
        };
        // An array of no or one element may be the head of a longer one.
        let length = lengths.first().copied().flatten().filter(|&length| length > 1);
        let is_inside = u64::try_from(index).is_ok_and(|index| length.is_none_or(|length| index < length));
        let bits = distance
            .cast_unsigned()
            .checked_mul(8)
            .filter(|_| is_inside)
            .ok_or_else(|| format!("[{index}] is outside the array"))?;
        Ok(Object { bit_offset: object.bit_offset.saturating_add(bits), kind, ..object })
    }

    fn size(&self, kind: &Type) -> Option<u64> {
        let (mut kind, mut count) = (kind.clone(), 1u64);
        for _ in 0..64 {
            match kind {
                Type::Number { size, .. } | Type::Record { size: Some(size), .. } => {
                    return count.checked_mul(size);
                }
                Type::Pointer { .. } => return count.checked_mul(8),
                Type::Array { element, lengths } => {
                    count =
                        lengths.into_iter().try_fold(count, |count, length| count.checked_mul(length?))?;
                    kind = self.entries.layout(element);
                }
                _ => break,
            }
        }
        None
    }

    /// The address in a pointer, or that of an array.
    fn start_of_elements(&self, object: &Object) -> Fetched<Term> {
        match (&object.kind, narrow(&object.location, object.bit_offset, 8)?) {
            (Type::Array { .. }, (Location::Memory(term), _)) => Ok(term),
            (Type::Array { .. }, _) => Err("the array is not in memory here".into()),
            (Type::Pointer { .. }, (Location::Memory(term), _)) => Ok(term.loaded()),
            (Type::Pointer { .. }, (Location::Value(term), 0)) => Ok(term),
            _ => Err("it is no pointer or array".into()),
        }
    }

    /// The fetch and the type of a number, or of an array of numbers.
    fn number(&self, object: &Object, cast: Option<&str>) -> Fetched<(String, String)> {
        let scalar = |kind: &Type| match *kind {
            Type::Number { size: size @ (1 | 2 | 4 | 8), is_signed } => {
                Ok((if is_signed { "s" } else { "x" }, size * 8))
            }
            Type::Pointer { .. } => Ok(("x", 64)),
            Type::Record { .. } => Err("it is a struct; name one of its members".to_owned()),
            _ => Err("it is no number of up to 64 bits, pointer or array of those".to_owned()),
        };
        let (element, count) = match &object.kind {
            Type::Array { element, lengths } => match lengths[..] {
                [Some(length @ 1..=ARRAY_LIMIT)] => (self.entries.layout(*element), Some(length)),
                _ if cast.is_some() => (self.entries.layout(*element), None),
                _ => {
                    return Err(format!(
                        "the kernel reads arrays of up to {ARRAY_LIMIT} numbers; give an index or a cast"
                    ));
                }
            },
            other => (other.clone(), None),
        };
        let natural = scalar(&element);
        let suffix = count.map(|count| format!("[{count}]")).unwrap_or_default();
        let kind = match cast {
            Some(letter @ ("s" | "u" | "x")) => format!("{letter}{}{suffix}", natural.clone()?.1),
            Some(cast)
                if cast.contains('[')
                    && matches!(element, Type::Pointer { .. })
                    && !matches!(object.kind, Type::Array { .. }) =>
            {
                return Ok((self.fetcher.memory(&self.start_of_elements(object)?)?, cast.into()));
            }
            Some(cast) => cast.into(),
            None => natural.clone().map(|(letter, bits)| format!("{letter}{bits}{suffix}"))?,
        };
        let width = object
            .bits
            .or(natural.ok().map(|(_, bits)| bits.saturating_mul(count.unwrap_or(1))))
            .unwrap_or(8);
        let (location, shift) = narrow(&object.location, object.bit_offset, width)?;
        let fetch = match &location {
            Location::Memory(term) => self.fetcher.memory(term)?,
            Location::Value(_) if kind.contains('[') => return Err("the array is not in memory here".into()),
            Location::Value(term) => self.fetcher.value(term)?,
            _ => return Err(Unavailable::Damaged.to_string()),
        };
        if shift == 0 && object.bits.is_none() {
            return Ok((fetch, kind));
        }
        // The kernel gives a run of bits no sign.
        let container = [8, 16, 32, 64]
            .into_iter()
            .find(|&bits| shift.saturating_add(width) <= bits)
            .ok_or("it spans two words")?;
        if kind.starts_with('s') {
            return Err("it is signed and shares its bytes, and the kernel would drop the sign; add :u to get its bits".into());
        }
        Ok((fetch, format!("b{width}@{shift}/{container}")))
    }
}

/// The one piece that holds some bits, moved as near to them as it can be, and the distance that is left.
fn narrow(location: &Location, mut bit_offset: u64, bits: u64) -> Fetched<(Location, u64)> {
    match location {
        Location::Memory(term) => {
            Ok((Location::Memory(term.clone().plus((bit_offset / 8).cast_signed())), bit_offset % 8))
        }
        Location::Value(Term { base: Base::Zero, loads, offset }) if loads.is_empty() && bit_offset < 64 => {
            Ok((Location::Value(Term::new(Base::Zero, offset >> bit_offset)), 0))
        }
        Location::Value(_) => Ok((location.clone(), bit_offset)),
        Location::Unavailable(reason) => Err(reason.to_string()),
        Location::Pieces(pieces) => {
            for (size, piece) in pieces {
                match bit_offset.checked_sub(size.saturating_mul(8)) {
                    Some(rest) => bit_offset = rest,
                    None if bit_offset.saturating_add(bits) <= size.saturating_mul(8) => {
                        return narrow(piece, bit_offset, bits);
                    }
                    None => return Err("it is split over several places".into()),
                }
            }
            Err(Unavailable::OptimizedOut.to_string())
        }
    }
}
