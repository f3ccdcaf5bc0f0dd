//! The tree of a C++ name, and the parser's state. Substitutions make it a graph, so nodes are numbered.

pub(super) type Id = usize;

/// How deeply a name may nest. Real ones stay under a hundred.
pub(super) const DEPTH_LIMIT: u32 = 400;

pub(super) enum Node<'a> {
    /// An identifier, which needs no parentheses as an operand.
    Name(&'a str),
    Text(&'a str),
    Number(usize),
    /// Parts printed one after the other.
    Joined(Vec<Id>),
    /// Parts printed with commas between them.
    List(Vec<Id>),
    /// The arguments of a variadic template.
    Pack(Vec<Id>),
    Scoped(Id, Id),
    /// A function, and an entity declared in it.
    Local(Id, Id),
    /// A name and its `List` of arguments.
    Template(Id, Id),
    /// The name of a constructor or destructor.
    Structor(Id),
    /// The type that a conversion operator gives.
    Conversion(Id),
    /// A lambda's parameters, among which template parameters are `auto`.
    Signature(Id),
    Parameter(usize),
    Expansion(Id),
    PackSize(Id),
    /// An expression that is put in parentheses unless it is simple.
    Operand(Id),
    /// An expression that needs none.
    Simple(Id),
    Qualified(Id, &'static str),
    /// A pointer or reference, with its sign.
    Indirect(Id, &'static str),
    MemberPointer {
        class: Id,
        member: Id,
    },
    Array {
        element: Id,
        size: Id,
    },
    Function {
        name: Option<Id>,
        result: Option<Id>,
        parameters: Id,
        qualifiers: Option<Id>,
    },
}

pub(super) struct Parser<'a> {
    pub rest: &'a str,
    pub nodes: Vec<Node<'a>>,
    pub substitutions: Vec<Id>,
    /// The latest identifier, which is the class that a constructor is named after.
    pub class: &'a str,
    /// Set within a conversion operator's type, where template arguments belong to the operator.
    pub in_conversion: bool,
    pub has_old_scopes: bool,
    depth: u32,
}

impl<'a> Parser<'a> {
    pub(super) fn new(rest: &'a str, has_old_scopes: bool) -> Self {
        let (nodes, substitutions) = (Vec::with_capacity(64), Vec::with_capacity(32));
        Self { rest, nodes, substitutions, class: "", in_conversion: false, has_old_scopes, depth: 0 }
    }

    pub(super) fn add(&mut self, node: Node<'a>) -> Id {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    pub(super) fn text(&mut self, text: &'a str) -> Id {
        self.add(Node::Text(text))
    }

    /// A node that prints as `pattern`, with `parts` in place of its `%` signs.
    pub(super) fn format(&mut self, pattern: &'static str, parts: &[Id]) -> Id {
        let mut joined = Vec::with_capacity(2 * parts.len() + 1);
        for (index, text) in pattern.split('%').enumerate() {
            joined.extend((!text.is_empty()).then(|| self.text(text)));
            joined.extend(parts.get(index));
        }
        self.add(Node::Joined(joined))
    }

    /// Makes a node available to later substitutions.
    pub(super) fn remember(&mut self, id: Id) -> Id {
        self.substitutions.push(id);
        id
    }

    /// Runs a rule that may recur.
    pub(super) fn nested<T>(&mut self, rule: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.depth += 1;
        let parsed = if self.depth < DEPTH_LIMIT { rule(self) } else { None };
        self.depth -= 1;
        parsed
    }

    pub(super) fn ahead(&self) -> &'a [u8] {
        self.rest.as_bytes()
    }

    pub(super) fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    pub(super) fn expect(&mut self, prefix: &str) -> Option<()> {
        self.eat(prefix).then_some(())
    }

    pub(super) fn take(&mut self, len: usize) -> Option<&'a str> {
        let taken;
        (taken, self.rest) = self.rest.split_at_checked(len)?;
        Some(taken)
    }

    pub(super) fn take_while(&mut self, wanted: impl Fn(u8) -> bool) -> &'a str {
        self.take(self.rest.bytes().take_while(|&byte| wanted(byte)).count()).unwrap_or_default()
    }

    pub(super) fn digits(&mut self) -> &'a str {
        self.take_while(|byte| byte.is_ascii_digit())
    }

    /// Reads `_` as zero and `N_` as N + 1.
    pub(super) fn index(&mut self, radix: u32) -> Option<usize> {
        let digits = self.take_while(|byte| char::from(byte).is_digit(radix));
        self.expect("_")?;
        if digits.is_empty() {
            Some(0)
        } else {
            Some(usize::from(u16::from_str_radix(digits, radix).ok()?) + 1)
        }
    }

    /// An index, counted from one.
    pub(super) fn ordinal(&mut self) -> Option<Id> {
        let index = self.index(10)?;
        Some(self.add(Node::Number(index + 1)))
    }

    /// Repeats a rule up to and including `end`.
    pub(super) fn until(&mut self, end: &str, rule: fn(&mut Self) -> Option<Id>) -> Option<Vec<Id>> {
        let mut items = Vec::new();
        while !self.eat(end) {
            items.push(rule(self)?);
        }
        Some(items)
    }
}
