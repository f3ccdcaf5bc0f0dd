//! perf's metric language: its syntax, and what its operators compute.
//!
//! A formula is a list of nodes in which operands come before their users, so that only parsing recurses.

/// The deepest nesting of brackets, signs and conditions. Vendors' formulas stay under 30.
const MAX_NESTING: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operator {
    Or,
    Xor,
    And,
    Less,
    AtMost,
    Greater,
    AtLeast,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    Min,
    Max,
    Ratio,
}

/// Spellings, and how tightly each binds.
const INFIX: [(&str, Operator, u8); 12] = [
    ("|", Operator::Or, 0),
    ("^", Operator::Xor, 1),
    ("&", Operator::And, 2),
    ("<=", Operator::AtMost, 3),
    (">=", Operator::AtLeast, 3),
    ("<", Operator::Less, 3),
    (">", Operator::Greater, 3),
    ("+", Operator::Add, 4),
    ("-", Operator::Subtract, 4),
    ("*", Operator::Multiply, 5),
    ("/", Operator::Divide, 5),
    ("%", Operator::Remainder, 5),
];

impl Operator {
    /// NaN stands for an unknown value, and spreads to whatever depends on it.
    pub fn apply(self, left: f64, right: f64) -> f64 {
        let is_true = |value: f64| value != 0.0 && !value.is_nan();
        match self {
            Self::Or if is_true(left) || is_true(right) => 1.0,
            Self::And if left == 0.0 || right == 0.0 => 0.0,
            _ if left.is_nan() || right.is_nan() => f64::NAN,
            Self::Or => 0.0,
            Self::And => 1.0,
            Self::Xor => (is_true(left) != is_true(right)).into(),
            Self::Less => (left < right).into(),
            Self::AtMost => (left <= right).into(),
            Self::Greater => (left > right).into(),
            Self::AtLeast => (left >= right).into(),
            Self::Add => left + right,
            Self::Subtract => left - right,
            Self::Multiply => left * right,
            Self::Divide if right == 0.0 => f64::NAN,
            Self::Ratio if right == 0.0 => 0.0,
            Self::Divide | Self::Ratio => left / right,
            Self::Remainder => left.trunc() % right.trunc(),
            Self::Min => left.min(right),
            Self::Max => left.max(right),
        }
    }
}

/// One step of a formula. Its operands are places in the list.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Node<Leaf> {
    Number(f64),
    Leaf(Leaf),
    Apply(Operator, usize, usize),
    Choose { condition: usize, then: usize, otherwise: usize },
}

/// What a formula asks of the machine.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Reference {
    /// An event or another metric.
    Name(String),
    Constant(String),
    HasEvent(String),
    SourceCount(String),
    AggregatedCount(String),
    IsCpu(String),
}

/// The nodes of a formula. The last is its value.
pub(crate) fn parse(text: &str) -> Result<Vec<Node<Reference>>, String> {
    let mut parser = Parser { rest: text, nodes: Vec::new(), depth: 0 };
    parser.conditional()?;
    if parser.rest.trim().is_empty() { Ok(parser.nodes) } else { Err(parser.expected("an operator")) }
}

/// The length of the decimal number with which `text` begins.
pub(crate) fn number_length(text: &str) -> usize {
    let digits = |from: usize| from + text[from..].bytes().take_while(u8::is_ascii_digit).count();
    let whole = digits(0);
    let end = if text[whole..].starts_with('.') { digits(whole + 1) } else { whole };
    match text.as_bytes()[end..] {
        _ if end == 0 => 0,
        [b'e' | b'E', b'0'..=b'9', ..] => digits(end + 1),
        [b'e' | b'E', b'-' | b'+', b'0'..=b'9', ..] => digits(end + 2),
        _ => end,
    }
}

/// The length of the name with which `text` begins.
pub(crate) fn name_length(text: &str) -> usize {
    let mut is_escaped = false;
    let ends = |character: char| {
        let belongs = is_escaped || character.is_ascii_alphanumeric() || "_.:@?=\\".contains(character);
        is_escaped = character == '\\';
        !belongs
    };
    text.find(ends).unwrap_or(text.len())
}

struct Parser<'a> {
    rest: &'a str,
    nodes: Vec<Node<Reference>>,
    depth: usize,
}

type Place = Result<usize, String>;

impl<'a> Parser<'a> {
    fn push(&mut self, node: Node<Reference>) -> usize {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    fn expected(&self, what: &str) -> String {
        match self.rest.trim() {
            "" => format!("{what} is missing at the end"),
            rest => format!("{what} is missing before '{rest:.30}'"),
        }
    }

    fn take(&mut self, sign: &str) -> bool {
        self.rest.trim_start().strip_prefix(sign).map(|rest| self.rest = rest).is_some()
    }

    fn require(&mut self, sign: &str) -> Result<(), String> {
        if self.take(sign) { Ok(()) } else { Err(self.expected(&format!("'{sign}'"))) }
    }

    fn take_keyword(&mut self, word: &str) -> bool {
        name_length(self.rest.trim_start()) == word.len() && self.take(word)
    }

    fn name(&mut self) -> Result<String, String> {
        let text = self.rest.trim_start();
        let (name, rest) = text.split_at(name_length(text));
        if name.is_empty() {
            return Err(self.expected("a name or a number"));
        }
        self.rest = rest;
        Ok(name.replace('\\', "").replace('@', "/"))
    }

    fn nested(&mut self, part: fn(&mut Self) -> Place) -> Place {
        if self.depth == MAX_NESTING {
            return Err(format!("it is nested more than {MAX_NESTING} deep"));
        }
        self.depth += 1;
        let place = part(self);
        self.depth -= 1;
        place
    }

    fn conditional(&mut self) -> Place {
        let then = self.operations(0)?;
        if !self.take_keyword("if") {
            return Ok(then);
        }
        let condition = self.operations(0)?;
        if !self.take_keyword("else") {
            return Err(self.expected("'else'"));
        }
        let otherwise = self.nested(Self::conditional)?;
        Ok(self.push(Node::Choose { condition, then, otherwise }))
    }

    fn operations(&mut self, loosest: u8) -> Place {
        let mut left = self.operand()?;
        while let Some(&(_, operator, level)) =
            INFIX.iter().find(|(sign, _, level)| *level >= loosest && self.take(sign))
        {
            let right = self.operations(level + 1)?;
            left = self.push(Node::Apply(operator, left, right));
        }
        Ok(left)
    }

    fn operand(&mut self) -> Place {
        if self.take("(") {
            let inner = self.nested(Self::conditional)?;
            return self.require(")").map(|()| inner);
        }
        if self.take("-") {
            let (zero, value) = (self.push(Node::Number(0.0)), self.nested(Self::operand)?);
            return Ok(self.push(Node::Apply(Operator::Subtract, zero, value)));
        }
        let text: &'a str = self.rest.trim_start();
        let (digits, rest) = text.split_at(number_length(text));
        let node = if let (Ok(number), 0) = (digits.parse(), name_length(rest)) {
            self.rest = rest;
            Node::Number(number)
        } else if self.take("#") {
            Node::Leaf(Reference::Constant(self.name()?.to_ascii_lowercase()))
        } else {
            match self.name()? {
                name if self.take("(") => self.call(&name)?,
                name if name == "NaN" => Node::Number(f64::NAN),
                name if name == "if" || name == "else" => {
                    return Err(format!("a value is missing before '{name}'"));
                }
                name => Node::Leaf(Reference::Name(name)),
            }
        };
        Ok(self.push(node))
    }

    fn call(&mut self, function: &str) -> Result<Node<Reference>, String> {
        let mut of_two = |operator| {
            let left = self.nested(Self::conditional)?;
            self.require(",")?;
            self.nested(Self::conditional).map(|right| Node::Apply(operator, left, right))
        };
        let node = match function {
            "min" => of_two(Operator::Min)?,
            "max" => of_two(Operator::Max)?,
            "d_ratio" => of_two(Operator::Ratio)?,
            "has_event" => Node::Leaf(Reference::HasEvent(self.name()?)),
            "source_count" => Node::Leaf(Reference::SourceCount(self.name()?)),
            "aggr_nr" => Node::Leaf(Reference::AggregatedCount(self.name()?)),
            "strcmp_cpuid_str" => Node::Leaf(Reference::IsCpu(self.name()?)),
            _ => return Err(format!("there is no function '{function}'")),
        };
        self.require(")").map(|()| node)
    }
}
