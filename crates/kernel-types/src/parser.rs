//! Parses the C expressions of a `print fmt` line, folding the constant ones.

use crate::Field;
use crate::expression::{Expression, Integer, Names, Node, Operator};
use crate::field::Layout;
use crate::lexer::{self, Token};

/// The kernel's deepest expressions nest about 30 levels.
const MAX_NESTING: usize = 128;

/// The printf string and its arguments, or `None` if they cannot be read.
pub(crate) fn parse(source: &str, fields: &[Field], long_size: u8) -> Option<(Box<[u8]>, Vec<Expression>)> {
    let tokens = lexer::tokens(source)?;
    let mut parser = Parser { tokens: &tokens, fields, long_size, nesting: 0, locals: Vec::new() };
    let text = parser.text()?;
    let mut arguments = Vec::new();
    while !parser.tokens.is_empty() {
        let start = parser.tokens;
        let parsed = parser.argument().filter(|_| parser.is_at_argument());
        arguments.push(parsed.or_else(|| parser.kernel_made(start))?);
    }
    Some((text, arguments))
}

/// An operator and how tightly it binds.
fn binary_operator(mark: &str) -> Option<(Operator, u8)> {
    Some(match mark {
        "||" => (Operator::Or, 1),
        "&&" => (Operator::And, 2),
        "|" => (Operator::BitOr, 3),
        "^" => (Operator::BitXor, 4),
        "&" => (Operator::BitAnd, 5),
        "==" => (Operator::Equal, 6),
        "!=" => (Operator::NotEqual, 6),
        "<" => (Operator::Less, 7),
        "<=" => (Operator::LessOrEqual, 7),
        ">" => (Operator::Greater, 7),
        ">=" => (Operator::GreaterOrEqual, 7),
        "<<" => (Operator::ShiftLeft, 8),
        ">>" => (Operator::ShiftRight, 8),
        "+" => (Operator::Add, 9),
        "-" => (Operator::Subtract, 9),
        "*" => (Operator::Multiply, 10),
        "/" => (Operator::Divide, 10),
        "%" => (Operator::Remainder, 10),
        _ => return None,
    })
}

fn leaf(node: Node, integer: Integer) -> Expression {
    Expression { node, integer, height: 0 }
}

fn constant(value: u64) -> Expression {
    leaf(Node::Constant(value), Integer::INT)
}

/// A node whose tallest child has this height.
fn branch(height: usize, node: Node, integer: Integer) -> Option<Expression> {
    let expression = Expression { node, integer, height: height + 1 };
    match expression.number(None) {
        Some(value) => Some(leaf(Node::Constant(value), integer)),
        None => (height < MAX_NESTING).then_some(expression),
    }
}

fn binary(operator: Operator, left: Expression, right: Expression) -> Option<Expression> {
    use Operator::*;
    let operands = match operator {
        ShiftLeft | ShiftRight => left.integer.promoted(),
        _ => left.integer.common(right.integer),
    };
    let is_test =
        matches!(operator, Or | And | Equal | NotEqual | Less | LessOrEqual | Greater | GreaterOrEqual);
    let result = if is_test { Integer::INT } else { operands };
    branch(left.height.max(right.height), Node::Binary(operator, operands, Box::new([left, right])), result)
}

struct Parser<'a> {
    tokens: &'a [Token<'a>],
    fields: &'a [Field],
    long_size: u8,
    nesting: usize,
    /// The variables of the statement expression that is being read.
    locals: Vec<(&'a str, Expression)>,
}

impl<'a> Parser<'a> {
    fn next(&mut self) -> Option<Token<'a>> {
        self.tokens.split_off_first().copied()
    }

    fn eat(&mut self, mark: &'static str) -> bool {
        self.tokens.first() == Some(&Token::Punctuation(mark)) && self.next().is_some()
    }

    fn expect(&mut self, mark: &'static str) -> Option<()> {
        self.eat(mark).then_some(())
    }

    fn nested(&mut self, parse: fn(&mut Self) -> Option<Expression>) -> Option<Expression> {
        self.nesting += 1;
        let expression = if self.nesting <= MAX_NESTING { parse(self) } else { None };
        self.nesting -= 1;
        expression
    }

    fn unsigned_long(&self) -> Integer {
        Integer { size: self.long_size, signed: false }
    }

    /// One or more adjacent string literals.
    fn text(&mut self) -> Option<Box<[u8]>> {
        let mut text = None;
        while let Some(Token::Text(part)) = self.tokens.first() {
            lexer::unescape(part, text.get_or_insert_default());
            self.next();
        }
        text.map(Vec::into_boxed_slice)
    }

    fn argument(&mut self) -> Option<Expression> {
        self.expect(",")?;
        self.expression()
    }

    fn is_at_argument(&self) -> bool {
        matches!(self.tokens, [] | [Token::Punctuation(","), ..])
    }

    /// Skips the argument that `tokens` start with, if it calls a function, and notes the fields that it names.
    fn kernel_made(&mut self, tokens: &'a [Token<'a>]) -> Option<Expression> {
        self.tokens = tokens;
        self.expect(",")?;
        let (mut depth, mut has_call, mut used) = (0_usize, false, Vec::<Field>::new());
        while depth > 0 || !self.is_at_argument() {
            match self.next()? {
                Token::Punctuation("(" | "[" | "{") => depth += 1,
                Token::Punctuation(")" | "]" | "}") => depth = depth.checked_sub(1)?,
                Token::Word(name) => {
                    has_call |= self.tokens.first() == Some(&Token::Punctuation("("));
                    let is_new = |field: &&Field| field.name() == name && !used.contains(field);
                    used.extend(self.fields.iter().find(is_new).cloned());
                }
                _ => {}
            }
        }
        has_call.then(|| leaf(Node::KernelMade(used), Integer::INT))
    }

    /// The rest of `({ int a = 1; int b = 2; a < b ? a : b; })`, which is what `min` expands to.
    fn statements(&mut self) -> Option<Expression> {
        self.locals.clear();
        loop {
            let words = self.tokens.iter().take_while(|token| matches!(token, Token::Word(_))).count();
            let [.., Token::Word(name)] = self.tokens[..words] else { break };
            let [Token::Punctuation("="), rest @ ..] = &self.tokens[words..] else { break };
            self.tokens = rest;
            // A variable is copied at each use, so only a plain value keeps the tree small.
            let value = self
                .nested(Self::expression)
                .filter(|it| matches!(it.node, Node::Constant(_) | Node::Field(_)))?;
            self.locals.push((name, value));
            self.expect(";").filter(|()| self.locals.len() <= MAX_NESTING)?;
        }
        let value = self.nested(Self::expression)?;
        (self.eat(";") && self.eat("}")).then_some(value)
    }

    fn expression(&mut self) -> Option<Expression> {
        let condition = self.operators(0)?;
        if !self.eat("?") {
            return Some(condition);
        }
        let yes = self.nested(Self::expression)?;
        self.expect(":")?;
        let no = self.nested(Self::expression)?;
        let (height, integer) =
            (condition.height.max(yes.height).max(no.height), yes.integer.common(no.integer));
        branch(height, Node::Choice(Box::new([condition, yes, no])), integer)
    }

    fn operators(&mut self, weaker: u8) -> Option<Expression> {
        let mut left = self.nested(Self::unary)?;
        while let Some(Token::Punctuation(mark)) = self.tokens.first()
            && let Some((operator, strength)) =
                binary_operator(mark).filter(|&(_, strength)| strength > weaker)
        {
            self.next();
            left = binary(operator, left, self.operators(strength)?)?;
        }
        Some(left)
    }

    fn unary(&mut self) -> Option<Expression> {
        for (mark, operator, left) in [
            ("+", Operator::Add, 0),
            ("-", Operator::Subtract, 0),
            ("!", Operator::Equal, 0),
            ("~", Operator::BitXor, u64::MAX),
        ] {
            if self.eat(mark) {
                return binary(operator, constant(left), self.nested(Self::unary)?);
            }
        }
        if self.eat("&") {
            let target = self.nested(Self::unary)?;
            let layout = match &target.node {
                Node::FixedElement(tail) => *tail,
                _ => target.array()?,
            };
            return Some(leaf(Node::Field(layout), self.unsigned_long()));
        }
        if let Some(integer) = self.cast() {
            let inner = self.nested(Self::unary)?;
            let integer = integer.unwrap_or(inner.integer);
            return branch(inner.height, Node::Cast(Box::new(inner)), integer);
        }
        let primary = self.primary()?;
        if !self.eat("[") {
            return Some(primary);
        }
        let (array, index) = (primary.array().filter(|array| !array.is_scalar())?, self.expression()?);
        self.expect("]")?;
        if let Some(tail) = index.number(None).and_then(|index| array.tail(index)) {
            return Some(leaf(Node::FixedElement(tail), array.element));
        }
        branch(index.height, Node::Element(array, Box::new(index)), array.element)
    }

    /// Takes a type in parentheses, if one is next. The inner `None` is a typedef that we do not know.
    fn cast(&mut self) -> Option<Option<Integer>> {
        let [Token::Punctuation("("), inside @ ..] = self.tokens else { return None };
        let words = || {
            inside.iter().map_while(|token| if let Token::Word(word) = token { Some(*word) } else { None })
        };
        let rest = &inside[words().count()..];
        let stars = rest.iter().take_while(|&&token| token == Token::Punctuation("*")).count();
        let [Token::Punctuation(")"), after @ ..] = &rest[stars..] else { return None };
        let integer =
            if stars > 0 { Some(self.unsigned_long()) } else { Integer::named(words(), self.long_size) };
        // `(name) - 1` subtracts unless the name is a type; `(name) value` can only be a cast.
        let before_operand = match after.first() {
            Some(Token::Punctuation(mark)) => matches!(*mark, "(" | "~" | "!"),
            other => other.is_some(),
        };
        if words().next()? == "REC" || (integer.is_none() && !before_operand) {
            return None;
        }
        self.tokens = after;
        Some(integer)
    }

    fn primary(&mut self) -> Option<Expression> {
        if let Some(text) = self.text() {
            return Some(leaf(Node::Text(text), self.unsigned_long()));
        }
        if let [Token::Word("REC"), Token::Punctuation("->"), rest @ ..]
        | [
            Token::Punctuation("("),
            Token::Word("REC"),
            Token::Punctuation(")"),
            Token::Punctuation("->"),
            rest @ ..,
        ] = self.tokens
        {
            self.tokens = rest;
            return self.field().map(|layout| leaf(Node::Field(layout), layout.element));
        }
        let inner = match self.next()? {
            Token::Number(literal) => return self.number(literal),
            Token::Character(literal) => {
                let mut bytes = Vec::new();
                lexer::unescape(literal, &mut bytes);
                return Some(constant((*bytes.first()?).into()));
            }
            Token::Word("true") => return Some(constant(1)),
            Token::Word("false" | "NULL") => return Some(constant(0)),
            Token::Word("sizeof") => {
                return Some(leaf(Node::Constant(self.cast()??.size.into()), self.unsigned_long()));
            }
            Token::Word(name) if self.eat("(") => self.call(name)?,
            Token::Word(name) => {
                let local = self.locals.iter().find(|(known, _)| *known == name);
                return Some(local.map_or(leaf(Node::Unknown, Integer::INT), |(_, value)| value.clone()));
            }
            Token::Punctuation("(") if self.eat("{") => self.statements()?,
            Token::Punctuation("(") => self.expression()?,
            _ => return None,
        };
        self.expect(")")?;
        Some(inner)
    }

    fn number(&self, literal: &str) -> Option<Expression> {
        let literal = literal.to_ascii_lowercase();
        let digits = literal.trim_end_matches(['u', 'l']);
        let suffix = &literal[digits.len()..];
        let (digits, radix) = match digits.strip_prefix("0x") {
            Some(digits) => (digits, 16),
            None => (digits, if digits.starts_with('0') { 8 } else { 10 }),
        };
        let value = u64::from_str_radix(digits, radix).ok()?;
        let unsigned = suffix.contains('u');
        let least = [4, self.long_size, 8].into_iter().nth(suffix.matches('l').count())?;
        let candidates =
            [(least, true), (least, false), (8, true)].map(|(size, signed)| Integer { size, signed });
        let integer = candidates
            .into_iter()
            .filter(|integer| if integer.signed { !unsigned } else { unsigned || radix != 10 })
            .find(|integer| value <= u64::MAX >> (64 - 8 * integer.size + u8::from(integer.signed)));
        Some(leaf(Node::Constant(value), integer.unwrap_or(Integer { size: 8, signed: false })))
    }

    fn field(&mut self) -> Option<Layout> {
        let Token::Word(name) = self.next()? else { return None };
        // `ent` is the header that every record starts with.
        let name = match self.tokens {
            [Token::Punctuation("."), Token::Word(member), rest @ ..] if name == "ent" => {
                self.tokens = rest;
                &format!("common_{member}")
            }
            _ => name,
        };
        Some(self.fields.iter().find(|field| field.name() == name)?.layout)
    }

    /// The arguments of one of the kernel's printing macros.
    fn call(&mut self, name: &str) -> Option<Expression> {
        let (height, node) = match name.replacen("__get_rel_", "__get_", 1).as_str() {
            "__get_str" | "__get_dynamic_array" | "__get_sockaddr" => (0, Node::Field(self.field()?)),
            "__get_dynamic_array_len" => (0, Node::Length(self.field()?)),
            "__get_bitmask" => (0, Node::Bitmask(self.field()?)),
            "__get_cpumask" => (0, Node::CpuList(self.field()?)),
            "__builtin_expect" => return self.expression().filter(|_| self.argument().is_some()),
            "__trace_print_untrusted_str" => {
                let (_buffer, text, _length) = (self.expression()?, self.argument()?, self.argument()?);
                return Some(text);
            }
            "__print_flags" | "__print_flags_u64" => {
                let value = Box::new(self.expression()?);
                let Node::Text(separator) = self.argument()?.node else { return None };
                (value.height, Node::Flags { value, separator, names: self.names()? })
            }
            "__print_symbolic" | "__print_symbolic_u64" => {
                let value = Box::new(self.expression()?);
                (value.height, Node::Symbolic { value, names: self.names()? })
            }
            "__print_hex" | "__print_hex_str" => {
                let (array, length) = (self.expression()?.array()?, Box::new(self.argument()?));
                let separator = if name == "__print_hex" { " " } else { "" };
                (length.height, Node::Hex { array, length, separator })
            }
            "__print_array" => {
                let (array, count, size) = (self.expression()?.array()?, self.argument()?, self.argument()?);
                (
                    count.height.max(size.height),
                    Node::Array { array, count_and_size: Box::new([count, size]) },
                )
            }
            "__print_dynamic_array" => {
                let (array, size) = (self.field()?, self.argument()?);
                (size.height, Node::Array { array, count_and_size: Box::new([constant(u64::MAX), size]) })
            }
            _ => return None,
        };
        branch(height, node, self.unsigned_long())
    }

    /// The `{ value, "name" }` pairs. Those whose value is an unresolved enum are left out.
    fn names(&mut self) -> Option<Names> {
        let mut names = Vec::new();
        while self.eat(",") {
            if !self.eat("{") || self.eat("}") {
                continue;
            }
            let (value, name) = (self.expression()?, self.argument()?);
            self.expect("}")?;
            if let (Node::Constant(value), Node::Text(name)) = (value.node, name.node) {
                names.push((value, name));
            }
        }
        Some(names)
    }
}
