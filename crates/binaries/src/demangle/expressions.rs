//! The grammar of the expressions in C++ template arguments and `decltype`.

use super::tree::{Id, Node, Parser};

/// An operator's sign and number of operands; zero where it is known only as a function's name.
pub(super) fn operator_sign(code: &str) -> Option<(&'static str, u8)> {
    #[rustfmt::skip]
    const OPERATORS: [(&str, &str, u8); 54] = [
        ("nw", "new", 0), ("na", "new[]", 0), ("dl", "delete ", 1), ("da", "delete[] ", 1), ("aw", "co_await ", 1),
        ("ps", "+", 1), ("ng", "-", 1), ("ad", "&", 1), ("de", "*", 1), ("co", "~", 1), ("nt", "!", 1),
        ("pl", "+", 2), ("mi", "-", 2), ("ml", "*", 2), ("dv", "/", 2), ("rm", "%", 2), ("an", "&", 2),
        ("or", "|", 2), ("eo", "^", 2), ("aS", "=", 2), ("pL", "+=", 2), ("mI", "-=", 2), ("mL", "*=", 2),
        ("dV", "/=", 2), ("rM", "%=", 2), ("aN", "&=", 2), ("oR", "|=", 2), ("eO", "^=", 2), ("ls", "<<", 2),
        ("rs", ">>", 2), ("lS", "<<=", 2), ("rS", ">>=", 2), ("eq", "==", 2), ("ne", "!=", 2), ("lt", "<", 2),
        ("gt", ">", 2), ("le", "<=", 2), ("ge", ">=", 2), ("ss", "<=>", 2), ("aa", "&&", 2), ("oo", "||", 2),
        ("pp", "++", 1), ("mm", "--", 1), ("cm", ",", 2), ("pm", "->*", 2), ("pt", "->", 2), ("dt", ".", 2),
        ("ds", ".*", 2), ("cl", "()", 0), ("ix", "[]", 0), ("qu", "?", 0), ("sz", "sizeof ", 1),
        ("az", "alignof ", 1), ("tw", "throw ", 1),
    ];
    OPERATORS.iter().find(|operator| operator.0 == code).map(|&(_, sign, operands)| (sign, operands))
}

impl Parser<'_> {
    pub(super) fn expression(&mut self) -> Option<Id> {
        self.nested(|parser| match parser.ahead() {
            [b'L', ..] => parser.literal(),
            [b'T', ..] => parser.template_parameter(),
            [b'0'..=b'9', ..] | [b'o', b'n', ..] => {
                parser.unqualified().and_then(|name| parser.with_arguments(name))
            }
            _ => parser.operation(),
        })
    }

    fn operand(&mut self) -> Option<Id> {
        self.expression().map(|expression| self.add(Node::Operand(expression)))
    }

    fn expressions(&mut self, end: &str) -> Option<Id> {
        self.until(end, Self::expression).map(|items| self.add(Node::List(items)))
    }

    fn operation(&mut self) -> Option<Id> {
        let code = self.take(2)?;
        let (pattern, parts): (_, &[Id]) = match code {
            "sr" => return self.dependent_name(),
            "sp" => return self.expression().map(|pattern| self.add(Node::Expansion(pattern))),
            "sZ" => return self.expression().map(|pack| self.add(Node::PackSize(pack))),
            "fp" if self.eat("T") => return Some(self.add(Node::Name("this"))),
            "fp" => ("{parm#%}", &[self.ordinal()?]),
            "il" => ("{%}", &[self.expressions("E")?]),
            "tl" => ("%{%}", &[self.ty()?, self.expressions("E")?]),
            "cl" => ("%(%)", &[self.callee()?, self.expressions("E")?]),
            "cv" => match (self.ty()?, self.eat("_")) {
                (ty, true) => ("(%)(%)", &[ty, self.expressions("E")?]),
                (ty, false) => ("(%)%", &[ty, self.operand()?]),
            },
            "sc" => ("static_cast<%>(%)", &[self.ty()?, self.expression()?]),
            "dc" => ("dynamic_cast<%>(%)", &[self.ty()?, self.expression()?]),
            "cc" => ("const_cast<%>(%)", &[self.ty()?, self.expression()?]),
            "rc" => ("reinterpret_cast<%>(%)", &[self.ty()?, self.expression()?]),
            "st" => ("sizeof (%)", &[self.ty()?]),
            "at" => ("alignof (%)", &[self.ty()?]),
            "nx" => ("noexcept(%)", &[self.expression()?]),
            "gs" => ("::%", &[self.expression()?]),
            "ix" => ("%[%]", &[self.operand()?, self.expression()?]),
            "qu" => ("%?% : %", &[self.operand()?, self.operand()?, self.operand()?]),
            "ad" => ("&%", &[self.addressed()?]),
            "nw" | "na" => return self.allocation(),
            "fl" => ("(...%%)", &[self.sign()?, self.operand()?]),
            "fr" => ("(%%...)", &self.sign().and_then(|sign| Some([self.operand()?, sign]))?),
            _ => {
                let (sign, operands) = operator_sign(code)?;
                let is_postfix = matches!(code, "pp" | "mm") && !self.eat("_");
                let sign = self.text(sign);
                match operands {
                    1 if is_postfix => ("%%", &[self.operand()?, sign]),
                    1 => ("%%", &[sign, self.operand()?]),
                    // A bare `>` would seem to end the template's arguments.
                    2 => (
                        if code == "gt" { "(%%%)" } else { "%%%" },
                        &[self.operand()?, sign, self.operand()?],
                    ),
                    _ => return None,
                }
            }
        };
        let expression = self.format(pattern, parts);
        Some(if matches!(code, "fp" | "il" | "tl") { self.add(Node::Simple(expression)) } else { expression })
    }

    fn sign(&mut self) -> Option<Id> {
        operator_sign(self.take(2)?).map(|(sign, _)| self.text(sign))
    }

    fn allocation(&mut self) -> Option<Id> {
        let has_place = !self.rest.starts_with('_');
        let (place, ty) = (self.expressions("_")?, self.ty()?);
        let new =
            if has_place { self.format("new (%) %", &[place, ty]) } else { self.format("new %", &[ty]) };
        if !self.eat("pi") {
            return self.expect("E").map(|()| new);
        }
        self.expressions("E").map(|arguments| self.format("%(%)", &[new, arguments]))
    }

    /// A function that is called is shown without its parameters' types.
    fn callee(&mut self) -> Option<Id> {
        let callee = self.expression()?;
        let name =
            if let Node::Function { name: Some(name), .. } = self.nodes[callee] { name } else { callee };
        Some(self.add(Node::Operand(name)))
    }

    /// So is a plain member whose address is taken.
    fn addressed(&mut self) -> Option<Id> {
        let operand = self.expression()?;
        Some(match self.nodes[operand] {
            Node::Function { name: Some(name), qualifiers: None, .. }
                if matches!(self.nodes[name], Node::Scoped(..)) =>
            {
                name
            }
            _ => self.add(Node::Operand(operand)),
        })
    }

    fn dependent_name(&mut self) -> Option<Id> {
        let is_path = !self.has_old_scopes && matches!(self.ahead(), [b'0'..=b'9' | b'L', ..]);
        let scope = if is_path { self.scopes(false) } else { self.ty() }?;
        let name = self.unqualified().map(|name| self.add(Node::Scoped(scope, name)))?;
        self.with_arguments(name)
    }

    fn literal(&mut self) -> Option<Id> {
        if self.eat("L_Z") || self.eat("LZ") {
            return self.encoding(false).filter(|_| self.eat("E"));
        }
        self.expect("L")?;
        let (code, ty) = (*self.ahead().first()?, self.ty()?);
        let sign = if self.eat("n") { "-" } else { "" };
        let digits = self.take_while(|byte| byte != b'E');
        self.expect("E")?;
        let value = [self.text(sign), self.text(digits)];
        Some(match (code, digits) {
            (_, "") => ty,
            (b'b', "0") => self.text("false"),
            (b'b', "1") => self.text("true"),
            (b'i', _) => self.format("%%", &value),
            (b'j', _) => self.format("%%u", &value),
            (b'l', _) => self.format("%%l", &value),
            (b'm', _) => self.format("%%ul", &value),
            (b'x', _) => self.format("%%ll", &value),
            (b'y', _) => self.format("%%ull", &value),
            (b'd'..=b'g', _) => self.format("(%)%[%]", &[ty, value[0], value[1]]),
            _ => self.format("(%)%%", &[ty, value[0], value[1]]),
        })
    }
}
