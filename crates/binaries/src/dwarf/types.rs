//! The layout of types, one level at a time.

use gimli::AttributeValue;

use super::entries::{DebugEntries, Entry, EntryId};

/// How many typedefs, qualifiers or base classes are followed.
const DEPTH_LIMIT: usize = 64;

/// A type, without its typedefs and qualifiers. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Type {
    /// An integer, character, boolean, enumeration or floating-point number.
    Number { size: u64, is_signed: bool },
    /// Its target is `None` for `void`.
    Pointer { target: Option<EntryId>, is_reference: bool },
    /// Its lengths are outermost first, and `None` if they are not fixed.
    Array { element: EntryId, lengths: Vec<Option<u64>> },
    /// A struct, class or union. One that is only declared has no size.
    Record { id: EntryId, size: Option<u64> },
    /// A function, or what is not described.
    Other,
}

/// A member of a record.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    /// Its type.
    pub kind: EntryId,
    /// Its distance from the record's start in bits, on a little-endian machine.
    pub bit_offset: u64,
    /// The width of a bit field.
    pub bits: Option<u64>,
}

impl DebugEntries {
    /// What a type is.
    pub fn layout(&self, id: EntryId) -> Type {
        self.with(|index| index.entry(id).and_then(|entry| layout(&bare(entry)?)).unwrap_or(Type::Other))
    }

    /// A record's member, which may be in a base class or an unnamed member.
    pub fn field(&self, record: EntryId, name: &str) -> Option<Field> {
        self.with(|index| {
            let mut records = std::collections::VecDeque::from([(index.entry(record)?, 0u64)]);
            for _ in 0..DEPTH_LIMIT * DEPTH_LIMIT {
                let (record, start) = records.pop_front()?;
                for child in record.children() {
                    let Some(mut field) = field(&child) else { continue };
                    field.bit_offset = field.bit_offset.checked_add(start)?;
                    match child.name() {
                        Some(own) if own == name => return Some(field),
                        Some(_) => {}
                        None => records
                            .extend(child.declared_type().and_then(bare).map(|it| (it, field.bit_offset))),
                    }
                }
            }
            None
        })
    }

    /// A type's name, as `perf probe` writes it.
    pub fn type_name(&self, id: EntryId) -> String {
        self.with(|index| {
            let mut marks = String::new();
            for entry in std::iter::successors(index.entry(id), Entry::declared_type).take(DEPTH_LIMIT) {
                let keyword = match entry.tag() {
                    gimli::DW_TAG_structure_type => "struct ",
                    gimli::DW_TAG_union_type => "union ",
                    gimli::DW_TAG_enumeration_type => "enum ",
                    _ => "",
                };
                match (entry.name(), entry.tag()) {
                    (Some(name), _) => return format!("{keyword}{name}{marks}"),
                    (None, _) if !keyword.is_empty() => return format!("{keyword}{marks}"),
                    (None, gimli::DW_TAG_subroutine_type) => return format!("(function_type){marks}"),
                    (None, gimli::DW_TAG_pointer_type) => marks.insert(0, '*'),
                    (None, gimli::DW_TAG_array_type) => marks.insert_str(0, "[]"),
                    (None, gimli::DW_TAG_reference_type | gimli::DW_TAG_rvalue_reference_type) => {
                        marks.insert(0, '&')
                    }
                    _ => {}
                }
            }
            format!("void{marks}")
        })
    }
}

fn bare<'i, 'a>(entry: Entry<'i, 'a>) -> Option<Entry<'i, 'a>> {
    use gimli::{
        DW_TAG_atomic_type, DW_TAG_const_type, DW_TAG_restrict_type, DW_TAG_typedef, DW_TAG_volatile_type,
    };
    let aliases =
        [DW_TAG_typedef, DW_TAG_const_type, DW_TAG_volatile_type, DW_TAG_restrict_type, DW_TAG_atomic_type];
    std::iter::successors(Some(entry), Entry::declared_type)
        .take(DEPTH_LIMIT)
        .find(|it| !aliases.contains(&it.tag()))
}

fn layout(entry: &Entry<'_, '_>) -> Option<Type> {
    let (size, target) = (entry.number(gimli::DW_AT_byte_size), entry.declared_type());
    Some(match entry.tag() {
        gimli::DW_TAG_base_type | gimli::DW_TAG_enumeration_type => {
            let encoding =
                entry.own(gimli::DW_AT_encoding).or_else(|| bare(target?)?.own(gimli::DW_AT_encoding));
            let is_signed = matches!(
                encoding,
                Some(AttributeValue::Encoding(gimli::DW_ATE_signed | gimli::DW_ATE_signed_char))
            );
            Type::Number { size: size?, is_signed }
        }
        tag @ (gimli::DW_TAG_pointer_type
        | gimli::DW_TAG_reference_type
        | gimli::DW_TAG_rvalue_reference_type) => {
            Type::Pointer { target: target.map(|it| it.id), is_reference: tag != gimli::DW_TAG_pointer_type }
        }
        gimli::DW_TAG_array_type => {
            let length = |range: &Entry<'_, '_>| {
                range
                    .number(gimli::DW_AT_count)
                    .or_else(|| range.number(gimli::DW_AT_upper_bound)?.checked_add(1))
            };
            Type::Array { element: target?.id, lengths: entry.children().iter().map(length).collect() }
        }
        gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type | gimli::DW_TAG_union_type => {
            Type::Record { id: entry.id, size }
        }
        _ => Type::Other,
    })
}

/// A member or a base class, unless it is static or its place is found at run time.
fn field(entry: &Entry<'_, '_>) -> Option<Field> {
    if !matches!(entry.tag(), gimli::DW_TAG_member | gimli::DW_TAG_inheritance)
        || entry.own(gimli::DW_AT_declaration).is_some()
    {
        return None;
    }
    let bytes = match entry.own(gimli::DW_AT_data_member_location) {
        Some(value) => value.udata_value()?,
        None => 0,
    };
    let bits = entry.number(gimli::DW_AT_bit_size);
    let within = match entry.own(gimli::DW_AT_bit_offset) {
        // Before DWARF 5, a bit field is placed from the top of its storage unit.
        Some(value) => {
            let from_top = value.udata_value().map(u64::cast_signed).or_else(|| value.sdata_value())?;
            let unit = entry.number(gimli::DW_AT_byte_size)?.checked_mul(8)?;
            unit.checked_sub_signed(from_top)?.checked_sub(bits?)?
        }
        None => entry.number(gimli::DW_AT_data_bit_offset).unwrap_or(0),
    };
    Some(Field {
        kind: entry.declared_type()?.id,
        bit_offset: bytes.checked_mul(8)?.checked_add(within)?,
        bits,
    })
}
