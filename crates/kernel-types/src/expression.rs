//! The compiled arguments of a `print fmt`, and their values by C's rules.

use crate::Field;
use crate::field::{Layout, read_unsigned};
use crate::tracing_data::Kernel;

/// A C integer type. Values are held in 64 bits, extended as their type says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Integer {
    pub size: u8,
    pub signed: bool,
}

impl Integer {
    pub const INT: Self = Self { size: 4, signed: true };

    /// The type that these words spell, unless it is a typedef whose size we cannot know.
    pub fn named<'a>(words: impl Iterator<Item = &'a str>, long_size: u8) -> Option<Self> {
        let (mut size, mut signed, mut longs) = (None, true, 0_usize);
        for word in words {
            let word = word.trim_start_matches('_');
            signed &= !word.starts_with('u') && !matches!(word, "size_t" | "bool" | "gfp_t" | "dev_t");
            longs += usize::from(word == "long");
            size = match word {
                "char" | "bool" | "u8" | "s8" | "uint8_t" | "int8_t" => Some(1),
                "short" | "u16" | "s16" | "uint16_t" | "int16_t" => Some(2),
                "u32" | "s32" | "uint32_t" | "int32_t" | "pid_t" | "gfp_t" | "dev_t" => Some(4),
                "u64" | "s64" | "uint64_t" | "int64_t" | "loff_t" => Some(8),
                "long" if longs > 1 => Some(8),
                "long" | "size_t" | "ssize_t" | "uintptr_t" => Some(long_size),
                "int" | "unsigned" | "signed" => size.or(Some(4)),
                _ => size,
            };
        }
        Some(Self { size: size?, signed })
    }

    pub fn convert(self, value: u64) -> u64 {
        let unused = 64 - 8 * u32::from(self.size);
        if self.signed { ((value << unused) as i64 >> unused) as u64 } else { value << unused >> unused }
    }

    pub fn promoted(self) -> Self {
        if self.size < 4 { Self::INT } else { self }
    }

    /// The type in which an operator works on values of these two.
    pub fn common(self, other: Self) -> Self {
        let (a, b) = (self.promoted(), other.promoted());
        if (a.size, !a.signed) > (b.size, !b.signed) { a } else { b }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operator {
    Or,
    And,
    BitOr,
    BitXor,
    BitAnd,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    ShiftLeft,
    ShiftRight,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

impl Operator {
    fn apply(self, operands: Integer, a: u64, b: u64) -> Option<u64> {
        let widen = |value| match operands.convert(value) {
            value if operands.signed => i128::from(value as i64),
            value => i128::from(value),
        };
        let (x, y) = (widen(a), widen(b));
        Some(match self {
            Self::Or => (a != 0 || b != 0).into(),
            Self::And => (a != 0 && b != 0).into(),
            Self::BitOr => a | b,
            Self::BitXor => a ^ b,
            Self::BitAnd => a & b,
            Self::Equal => (x == y).into(),
            Self::NotEqual => (x != y).into(),
            Self::Less => (x < y).into(),
            Self::LessOrEqual => (x <= y).into(),
            Self::Greater => (x > y).into(),
            Self::GreaterOrEqual => (x >= y).into(),
            Self::ShiftLeft => a.checked_shl(b.try_into().ok()?)?,
            Self::ShiftRight => x.checked_shr(b.try_into().ok()?)? as u64,
            Self::Add => a.wrapping_add(b),
            Self::Subtract => a.wrapping_sub(b),
            Self::Multiply => a.wrapping_mul(b),
            Self::Divide => x.checked_div(y)? as u64,
            Self::Remainder => x.checked_rem(y)? as u64,
        })
    }
}

/// Values and their names, for `__print_flags` and `__print_symbolic`.
pub(crate) type Names = Vec<(u64, Box<[u8]>)>;

#[derive(Clone, Debug)]
pub(crate) enum Node {
    /// A kernel variable or an enum constant, which the recording does not hold.
    Unknown,
    /// What kernel code makes of these fields.
    KernelMade(Vec<Field>),
    Constant(u64),
    Text(Box<[u8]>),
    Field(Layout),
    /// The size in bytes of an array.
    Length(Layout),
    Element(Layout, Box<Expression>),
    /// The first element of what is left of a fixed array.
    FixedElement(Layout),
    Cast(Box<Expression>),
    Binary(Operator, Integer, Box<[Expression; 2]>),
    Choice(Box<[Expression; 3]>),
    Flags {
        value: Box<Expression>,
        separator: Box<[u8]>,
        names: Names,
    },
    Symbolic {
        value: Box<Expression>,
        names: Names,
    },
    Hex {
        array: Layout,
        length: Box<Expression>,
        separator: &'static str,
    },
    Array {
        array: Layout,
        count_and_size: Box<[Expression; 2]>,
    },
    Bitmask(Layout),
    CpuList(Layout),
}

#[derive(Clone, Debug)]
pub(crate) struct Expression {
    pub node: Node,
    pub integer: Integer,
    /// The depth of the tree, which bounds every recursion over it.
    pub height: usize,
}

/// One sample's raw bytes.
pub(crate) struct Record<'a> {
    pub raw: &'a [u8],
    pub kernel: &'a Kernel,
}

impl<'a> Record<'a> {
    pub fn bytes(&self, layout: &Layout) -> Option<&'a [u8]> {
        layout.bytes(self.raw, self.kernel.big_endian)
    }

    /// The numbers of `size` bytes each in an array.
    pub fn elements(
        &self,
        layout: &Layout,
        size: u8,
    ) -> Option<impl DoubleEndedIterator<Item = u64> + use<'a>> {
        let big_endian = self.kernel.big_endian;
        Some(self.bytes(layout)?.chunks_exact(size.into()).map(move |bytes| read_unsigned(bytes, big_endian)))
    }
}

impl Expression {
    /// The value as a number. Without a record, only constant expressions have one.
    #[inline]
    pub fn number(&self, record: Option<&Record<'_>>) -> Option<u64> {
        match (&self.node, record) {
            (Node::Constant(value), _) => Some(self.integer.convert(*value)),
            (Node::Field(layout), Some(record)) if layout.is_scalar() => {
                Some(self.integer.convert(layout.value(record.raw, record.kernel.big_endian)?))
            }
            (Node::FixedElement(layout), Some(record)) => {
                Some(self.integer.convert(layout.first().value(record.raw, record.kernel.big_endian)?))
            }
            _ => self.computed(record),
        }
    }

    fn computed(&self, record: Option<&Record<'_>>) -> Option<u64> {
        let value = match &self.node {
            Node::Length(layout) => record?.bytes(layout)?.len() as u64,
            Node::Element(layout, index) => {
                record?.elements(layout, layout.element.size)?.nth(index.number(record)?.try_into().ok()?)?
            }
            Node::Cast(inner) => inner.number(record)?,
            Node::Binary(operator, operands, pair) => match (operator, pair[0].number(record)?) {
                (Operator::And, 0) => 0,
                (Operator::Or, 1..) => 1,
                (_, left) => operator.apply(*operands, left, pair[1].number(record)?)?,
            },
            Node::Choice(parts) => Self::chosen(parts, record)?.number(record)?,
            _ => return None,
        };
        Some(self.integer.convert(value))
    }

    pub fn chosen<'a>([condition, yes, no]: &'a [Self; 3], record: Option<&Record<'_>>) -> Option<&'a Self> {
        Some(if condition.number(record)? != 0 { yes } else { no })
    }

    /// The array that this expression points to.
    pub fn array(&self) -> Option<Layout> {
        match &self.node {
            Node::Field(layout) => Some(*layout),
            Node::Cast(inner) => inner.array(),
            _ => None,
        }
    }
}
