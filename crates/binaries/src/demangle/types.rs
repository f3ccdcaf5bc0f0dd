//! The grammar of C++ types and template arguments.

use super::tree::{Id, Node, Parser};

/// A built-in type's name and the length of its code.
fn builtin(code: &[u8]) -> Option<(&'static str, usize)> {
    let name = match code {
        [b'a', ..] => "signed char",
        [b'b', ..] => "bool",
        [b'c', ..] => "char",
        [b'd', ..] => "double",
        [b'e', ..] => "long double",
        [b'f', ..] => "float",
        [b'g', ..] => "__float128",
        [b'h', ..] => "unsigned char",
        [b'i', ..] => "int",
        [b'j', ..] => "unsigned int",
        [b'l', ..] => "long",
        [b'm', ..] => "unsigned long",
        [b'n', ..] => "__int128",
        [b'o', ..] => "unsigned __int128",
        [b's', ..] => "short",
        [b't', ..] => "unsigned short",
        [b'v', ..] => "void",
        [b'w', ..] => "wchar_t",
        [b'x', ..] => "long long",
        [b'y', ..] => "unsigned long long",
        [b'z', ..] => "...",
        [b'D', b'a', ..] => "auto",
        [b'D', b'c', ..] => "decltype(auto)",
        [b'D', b'd', ..] => "decimal64",
        [b'D', b'e', ..] => "decimal128",
        [b'D', b'f', ..] => "decimal32",
        [b'D', b'h', ..] => "half",
        [b'D', b'i', ..] => "char32_t",
        [b'D', b'n', ..] => "decltype(nullptr)",
        [b'D', b's', ..] => "char16_t",
        [b'D', b'u', ..] => "char8_t",
        _ => return None,
    };
    Some((name, if code[0] == b'D' { 2 } else { 1 }))
}

impl Parser<'_> {
    pub(super) fn ty(&mut self) -> Option<Id> {
        if let Some((name, len)) = builtin(self.ahead()) {
            self.take(len)?;
            return Some(self.text(name));
        }
        if self.eat("DF") {
            let bits = self.digits();
            let bits = self.text(bits);
            let pattern = match self.take(1)? {
                "b" => "std::bfloat%_t",
                "x" => "_Float%x",
                _ => "_Float%",
            };
            return Some(self.format(pattern, &[bits]));
        }
        let ty = if self.rest.starts_with('S') && !self.rest.starts_with("St") {
            let known = self.substitution()?;
            if !self.rest.starts_with('I') {
                return Some(known);
            }
            self.with_arguments(known)?
        } else {
            self.nested(Self::compound)?
        };
        Some(self.remember(ty))
    }

    fn compound(&mut self) -> Option<Id> {
        let node = match self.ahead() {
            [b'r' | b'V' | b'K' | b'F', ..] | [b'D', b'o' | b'O', ..] => return self.qualified(),
            [b'T', ..] => {
                let parameter = self.template_parameter()?;
                if self.in_conversion || !self.rest.starts_with('I') {
                    return Some(parameter);
                }
                self.remember(parameter);
                return self.with_arguments(parameter);
            }
            [b'D', ..] => return self.extension(),
            [b'0'..=b'9' | b'N' | b'Z' | b'S' | b'L', ..] => return Some(self.name()?.0),
            _ => match self.take(1)? {
                "P" => Node::Indirect(self.ty()?, "*"),
                "R" => Node::Indirect(self.ty()?, "&"),
                "O" => Node::Indirect(self.ty()?, "&&"),
                "C" => Node::Qualified(self.ty()?, " _Complex"),
                "G" => Node::Qualified(self.ty()?, " _Imaginary"),
                "M" => Node::MemberPointer { class: self.ty()?, member: self.ty()? },
                "A" => Node::Array { size: self.dimension()?, element: self.ty()? },
                "u" => Node::Text(self.identifier()?),
                "U" => {
                    let qualifier = self.unqualified().and_then(|name| self.with_arguments(name))?;
                    return self.ty().map(|ty| self.format("% %", &[ty, qualifier]));
                }
                _ => return None,
            },
        };
        Some(self.add(node))
    }

    fn extension(&mut self) -> Option<Id> {
        match self.take(2)? {
            "Dp" => self.ty().map(|pattern| self.add(Node::Expansion(pattern))),
            "DT" | "Dt" => {
                let expression = self.expression()?;
                self.expect("E")?;
                Some(self.format("decltype (%)", &[expression]))
            }
            "Dv" => {
                self.eat("_");
                let (size, element) = (self.dimension()?, self.ty()?);
                Some(self.format("% __vector(%)", &[element, size]))
            }
            _ => None,
        }
    }

    fn dimension(&mut self) -> Option<Id> {
        let digits = self.digits();
        let size = if digits.is_empty() && !self.rest.starts_with('_') {
            self.expression()?
        } else {
            self.text(digits)
        };
        self.expect("_").map(|()| size)
    }

    /// The qualifiers ahead, in the order in which they are printed.
    pub(super) fn qualifiers(&mut self) -> Vec<&'static str> {
        let all = [("r", " restrict"), ("V", " volatile"), ("K", " const")];
        let mut found: Vec<_> =
            all.into_iter().filter(|(code, _)| self.eat(code)).map(|(_, text)| text).collect();
        found.reverse();
        found
    }

    /// What follows a function's parameters: `qualifiers`, and the reference qualifier ahead.
    pub(super) fn function_qualifiers(&mut self, mut qualifiers: Vec<&'static str>) -> Option<Id> {
        qualifiers.extend(
            [("R", " &"), ("O", " &&")].into_iter().find(|(code, _)| self.eat(code)).map(|(_, text)| text),
        );
        let parts: Vec<_> = qualifiers.into_iter().map(|text| self.text(text)).collect();
        (!parts.is_empty()).then(|| self.add(Node::Joined(parts)))
    }

    fn qualified(&mut self) -> Option<Id> {
        let mut qualifiers = self.qualifiers();
        if self.eat("Do") {
            qualifiers.insert(0, " noexcept");
        }
        if !self.eat("F") {
            let ty = if qualifiers.is_empty() { None } else { self.ty() }?;
            return Some(qualifiers.into_iter().fold(ty, |ty, text| self.add(Node::Qualified(ty, text))));
        }
        self.eat("Y");
        let (result, parameters) = (Some(self.ty()?), self.parameters()?);
        let qualifiers = self.function_qualifiers(qualifiers);
        self.expect("E")?;
        Some(self.add(Node::Function { name: None, result, parameters, qualifiers }))
    }

    pub(super) fn parameters(&mut self) -> Option<Id> {
        let mut types = Vec::new();
        while !matches!(self.ahead(), [] | [b'E' | b'.', ..] | [b'R' | b'O', b'E', ..]) {
            types.push(self.ty()?);
        }
        if matches!(self.nodes[*types.first()?], Node::Text("void")) && types.len() == 1 {
            types.clear();
        }
        Some(self.add(Node::List(types)))
    }

    pub(super) fn template_parameter(&mut self) -> Option<Id> {
        self.expect("T")?;
        self.index(10).map(|index| self.add(Node::Parameter(index)))
    }

    /// `name` with the template arguments ahead, if there are any.
    pub(super) fn with_arguments(&mut self, name: Id) -> Option<Id> {
        if !self.eat("I") {
            return Some(name);
        }
        let outer = (self.class, std::mem::take(&mut self.in_conversion));
        let arguments = self.until("E", Self::template_argument)?;
        (self.class, self.in_conversion) = outer;
        let arguments = self.add(Node::List(arguments));
        Some(self.add(Node::Template(name, arguments)))
    }

    pub(super) fn template_argument(&mut self) -> Option<Id> {
        self.nested(|parser| {
            if parser.eat("X") {
                parser.expression().filter(|_| parser.eat("E"))
            } else if parser.eat("J") || parser.eat("I") {
                parser.until("E", Self::template_argument).map(|items| parser.add(Node::Pack(items)))
            } else if parser.eat("Tn") {
                // clang declares a parameter whose type is dependent before it gives the value.
                parser.ty().and_then(|_| parser.template_argument())
            } else if parser.rest.starts_with('L') {
                parser.expression()
            } else {
                parser.ty()
            }
        })
    }
}
