//! The grammar of C++ symbols and names.

use super::expressions::operator_sign;
use super::tree::{Id, Node, Parser};

/// The abbreviations for `std`: the code, the usual text, the text before a constructor, and the class.
const STANDARD: [(&str, &str, &str, &str); 7] = [
    ("St", "std", "std", ""),
    ("Sa", "std::allocator", "std::allocator", "allocator"),
    ("Sb", "std::basic_string", "std::basic_string", "basic_string"),
    (
        "Ss",
        "std::string",
        "std::basic_string<char, std::char_traits<char>, std::allocator<char> >",
        "basic_string",
    ),
    ("Si", "std::istream", "std::basic_istream<char, std::char_traits<char> >", "basic_istream"),
    ("So", "std::ostream", "std::basic_ostream<char, std::char_traits<char> >", "basic_ostream"),
    ("Sd", "std::iostream", "std::basic_iostream<char, std::char_traits<char> >", "basic_iostream"),
];

impl<'a> Parser<'a> {
    /// All that follows `_Z`.
    pub(super) fn symbol(&mut self) -> Option<Id> {
        let mut symbol = self.encoding(true)?;
        let is_word = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_';
        while matches!(self.ahead(), &[b'.', next, ..] if is_word(next)) {
            let start = self.rest;
            self.eat(".");
            self.take_while(is_word);
            while matches!(self.ahead(), [b'.', b'0'..=b'9', ..]) {
                self.eat(".");
                self.digits();
            }
            let suffix = self.text(&start[..start.len() - self.rest.len()]);
            symbol = self.format("% [clone %]", &[symbol, suffix]);
        }
        self.rest.is_empty().then_some(symbol)
    }

    pub(super) fn encoding(&mut self, is_outermost: bool) -> Option<Id> {
        if matches!(self.ahead(), [b'T' | b'G', ..]) {
            return self.nested(Self::special);
        }
        let (name, qualifiers) = self.name()?;
        if matches!(self.ahead(), [] | [b'E' | b'.', ..]) {
            return Some(name);
        }
        let result = if self.has_result(name) { Some(self.ty()?) } else { None };
        let result = result.filter(|_| is_outermost || !matches!(self.nodes[name], Node::Local(..)));
        let parameters = self.parameters()?;
        Some(self.add(Node::Function { name: Some(name), result, parameters, qualifiers }))
    }

    /// Only templates have their result mangled, and not those that cannot declare one.
    fn has_result(&self, name: Id) -> bool {
        match self.nodes[name] {
            Node::Local(_, entity) => self.has_result(entity),
            Node::Template(name, _) => {
                let last = if let Node::Scoped(_, last) = self.nodes[name] { last } else { name };
                !matches!(self.nodes[last], Node::Structor(_) | Node::Conversion(_))
            }
            _ => false,
        }
    }

    fn special(&mut self) -> Option<Id> {
        let (pattern, subject) = match self.take(2)? {
            "TV" => ("vtable for %", self.ty()?),
            "TT" => ("VTT for %", self.ty()?),
            "TI" => ("typeinfo for %", self.ty()?),
            "TS" => ("typeinfo name for %", self.ty()?),
            "TH" => ("TLS init function for %", self.name()?.0),
            "TW" => ("TLS wrapper function for %", self.name()?.0),
            "TA" => ("template parameter object for %", self.template_argument()?),
            "GV" => ("guard variable for %", self.name()?.0),
            "GR" => {
                let (variable, _) = self.name()?;
                // The first temporary's `_` reads as the end of a local name.
                let number = self.index(36).unwrap_or(0);
                let number = self.add(Node::Number(number));
                return Some(self.format("reference temporary #% for %", &[number, variable]));
            }
            "GA" => ("hidden alias for %", self.encoding(false)?),
            "GT" if self.eat("n") => ("non-transaction clone for %", self.encoding(false)?),
            "GT" if self.eat("t") => ("transaction clone for %", self.encoding(false)?),
            "Th" => ("non-virtual thunk to %", self.offsets(1)?.encoding(false)?),
            "Tv" => ("virtual thunk to %", self.offsets(2)?.encoding(false)?),
            "Tc" => {
                for _ in 0..2 {
                    let count = if self.take(1)? == "v" { 2 } else { 1 };
                    self.offsets(count)?;
                }
                ("covariant return thunk to %", self.encoding(false)?)
            }
            "TC" => {
                let (derived, base) = (self.ty()?, self.offsets(1)?.ty()?);
                return Some(self.format("construction vtable for %-in-%", &[base, derived]));
            }
            _ => return None,
        };
        Some(self.format(pattern, &[subject]))
    }

    fn offsets(&mut self, count: usize) -> Option<&mut Self> {
        for _ in 0..count {
            self.eat("n");
            self.digits();
            self.expect("_")?;
        }
        Some(self)
    }

    /// A name, with the qualifiers of `this` if it is a method's.
    pub(super) fn name(&mut self) -> Option<(Id, Option<Id>)> {
        if self.eat("N") {
            let qualifiers = self.qualifiers();
            let qualifiers = self.function_qualifiers(qualifiers);
            return Some((self.scopes(true)?, qualifiers));
        }
        if self.eat("Z") {
            return self.nested(Self::local_name);
        }
        let mut name = if self.eat("St") {
            let (std, name) = (self.text("std"), self.unqualified()?);
            self.add(Node::Scoped(std, name))
        } else if self.rest.starts_with('S') {
            let name = self.substitution()?;
            return Some((self.with_arguments(name)?, None));
        } else {
            self.unqualified()?
        };
        if self.rest.starts_with('I') {
            self.remember(name);
            name = self.with_arguments(name)?;
        }
        Some((name, None))
    }

    /// The parts of a nested name, up to its `E`.
    pub(super) fn scopes(&mut self, are_substitutable: bool) -> Option<Id> {
        let mut scope = None;
        loop {
            let name = match (self.ahead(), scope) {
                ([b'S', ..], None) => {
                    scope = Some(self.substitution()?);
                    continue;
                }
                ([b'M', ..], Some(_)) => {
                    self.eat("M");
                    continue;
                }
                ([b'T', ..], None) => self.template_parameter()?,
                ([b'D', b'T' | b't', ..], None) => self.ty()?,
                ([b'I', ..], Some(scope)) => self.with_arguments(scope)?,
                (_, Some(scope)) => self.unqualified().map(|name| self.add(Node::Scoped(scope, name)))?,
                (_, None) => self.unqualified()?,
            };
            if self.eat("E") {
                return Some(name);
            }
            scope = Some(if are_substitutable { self.remember(name) } else { name });
        }
    }

    fn local_name(&mut self) -> Option<(Id, Option<Id>)> {
        let mut function = self.encoding(false)?;
        self.expect("E")?;
        // It would read as the result of the entity.
        if let Node::Function { result, .. } = &mut self.nodes[function] {
            *result = None;
        }
        if self.eat("d") {
            let number = self.ordinal()?;
            function = self.format("%::{default arg#%}", &[function, number]);
        }
        let (entity, qualifiers) =
            if self.eat("s") { (self.text("string literal"), None) } else { self.name()? };
        self.discriminator();
        Some((self.add(Node::Local(function, entity)), qualifiers))
    }

    fn discriminator(&mut self) {
        if self.eat("__") {
            self.digits();
            self.eat("_");
        } else if self.eat("_") {
            self.digits();
        }
    }

    pub(super) fn identifier(&mut self) -> Option<&'a str> {
        let len = self.digits().parse().ok()?;
        let name = self.take(len)?;
        Some(if name.starts_with("_GLOBAL__N") { "(anonymous namespace)" } else { name })
    }

    pub(super) fn unqualified(&mut self) -> Option<Id> {
        let is_internal = self.eat("L");
        let mut name = match self.ahead() {
            [b'0'..=b'9', ..] => {
                self.class = self.identifier()?;
                self.add(Node::Name(self.class))
            }
            [b'C', b'1'..=b'5' | b'I', ..] | [b'D', b'0'..=b'5', ..] => self.structor()?,
            [b'U', ..] => self.unnamed()?,
            _ => self.operator()?,
        };
        if is_internal {
            self.discriminator();
        }
        while self.eat("B") {
            let tag = self.identifier().map(|tag| self.text(tag))?;
            let tagged = self.format("%[abi:%]", &[name, tag]);
            let is_structor = matches!(self.nodes[name], Node::Structor(_) | Node::Conversion(_));
            name = if is_structor { self.add(Node::Structor(tagged)) } else { tagged };
        }
        Some(name)
    }

    fn structor(&mut self) -> Option<Id> {
        let code = self.take(2)?;
        // An inherited constructor is named after the base that it comes from.
        if code == "CI" {
            self.take(1)?;
            self.ty()?;
        }
        let class = self.text(self.class);
        let name = if code.starts_with('D') { self.format("~%", &[class]) } else { class };
        Some(self.add(Node::Structor(name)))
    }

    fn unnamed(&mut self) -> Option<Id> {
        if self.eat("Ut") {
            let number = self.ordinal()?;
            let name = self.format("{unnamed type#%}", &[number]);
            return Some(self.remember(name));
        }
        self.expect("Ul")?;
        let parameters = self.parameters()?;
        self.expect("E")?;
        let parts = [self.add(Node::Signature(parameters)), self.ordinal()?];
        Some(self.format("{lambda(%)#%}", &parts))
    }

    fn operator(&mut self) -> Option<Id> {
        self.eat("on");
        let (pattern, part) = match self.take(2)? {
            "cv" => {
                let outer = std::mem::replace(&mut self.in_conversion, true);
                let target = self.ty()?;
                self.in_conversion = outer;
                return Some(self.add(Node::Conversion(target)));
            }
            "li" => ("operator\"\" %", self.identifier()?),
            code => {
                let (sign, _) = operator_sign(code)?;
                (
                    if sign.starts_with(char::is_alphabetic) { "operator %" } else { "operator%" },
                    sign.trim_end(),
                )
            }
        };
        let part = self.text(part);
        Some(self.format(pattern, &[part]))
    }

    pub(super) fn substitution(&mut self) -> Option<Id> {
        if let Some(&(_, short, long, class)) = STANDARD.iter().find(|(code, ..)| self.eat(code)) {
            self.class = class;
            return Some(self.text(if matches!(self.ahead(), [b'C' | b'D', b'0'..=b'5', ..]) {
                long
            } else {
                short
            }));
        }
        self.expect("S")?;
        let index = self.index(36)?;
        self.substitutions.get(index).copied()
    }
}
