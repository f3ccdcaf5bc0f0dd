//! Lays out a C++ name's tree.
//!
//! A type is printed in two halves, since a declarator goes in the middle: `void (*` and `)(int)`.

use super::tree::{DEPTH_LIMIT, Id, Node};

/// Substitutions let a short name stand for an enormous one. Past these limits it stays mangled.
const STEP_LIMIT: u32 = 1 << 19;
const LENGTH_LIMIT: usize = 1 << 20;

/// An index into `Printer::scopes`, or none outside all templates.
type Scope = Option<usize>;

struct Printer<'t> {
    nodes: &'t [Node<'t>],
    output: String,
    /// The last byte written, even if it was then taken back: `A<B<C>>` follows an empty pack.
    last: u8,
    /// The arguments of each function template met, and the scope in which they themselves are read.
    scopes: Vec<(&'t [Id], Scope)>,
    /// The scope in which a parameter was first the target of a reference, which it keeps when substituted.
    homes: Vec<(Id, Scope)>,
    /// The element of the packs that an expansion has reached.
    element: usize,
    in_signature: bool,
    /// The arguments of the template whose name is being printed, for a conversion operator.
    own_arguments: Option<Id>,
    depth: u32,
    steps: u32,
}

pub(super) fn text(nodes: &[Node<'_>], root: Id) -> Option<String> {
    let mut printer = Printer {
        nodes,
        output: String::with_capacity(256),
        last: 0,
        scopes: Vec::new(),
        homes: Vec::new(),
        element: 0,
        in_signature: false,
        own_arguments: None,
        depth: 0,
        steps: 0,
    };
    printer.whole(root, None).map(|()| printer.output)
}

impl<'t> Printer<'t> {
    fn put(&mut self, text: &str) {
        self.output.push_str(text);
        self.last = text.bytes().last().unwrap_or(self.last);
    }

    fn limited<T>(&mut self, step: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.steps += 1;
        self.depth += 1;
        let is_allowed =
            self.depth < DEPTH_LIMIT && self.steps < STEP_LIMIT && self.output.len() < LENGTH_LIMIT;
        let outcome = if is_allowed { step(self) } else { None };
        self.depth -= 1;
        outcome
    }

    fn argument(&self, index: usize, scope: Scope) -> Option<(Id, Scope)> {
        let (arguments, outer) = self.scopes[scope?];
        Some((*arguments.get(index)?, outer))
    }

    /// What a node stands for once template parameters are replaced.
    fn resolve(&self, mut id: Id, mut scope: Scope) -> Option<(Id, Scope)> {
        while let (&Node::Parameter(index), false) = (&self.nodes[id], self.in_signature) {
            (id, scope) = self.argument(index, scope)?;
            if let Node::Pack(elements) = &self.nodes[id] {
                id = *elements.get(self.element)?;
            }
        }
        Some((id, scope))
    }

    fn enter(&mut self, arguments: Id, outer: Scope) -> Scope {
        let Node::List(arguments) = &self.nodes[arguments] else { return outer };
        self.scopes.push((arguments, outer));
        Some(self.scopes.len() - 1)
    }

    /// The target and sign of a pointer or reference. A reference to a reference collapses.
    fn target(
        &mut self,
        target: Id,
        sign: &'static str,
        mut scope: Scope,
    ) -> Option<(Id, Scope, &'static str)> {
        if sign != "*" && !self.in_signature && matches!(self.nodes[target], Node::Parameter(_)) {
            match self.homes.iter().find(|&&(parameter, _)| parameter == target) {
                Some(&(_, home)) => scope = home,
                None => self.homes.push((target, scope)),
            }
        }
        let (target, scope) = self.resolve(target, scope)?;
        Some(match self.nodes[target] {
            Node::Indirect(inner, own @ ("&" | "&&")) if sign != "*" => {
                (inner, scope, if own == "&" { own } else { sign })
            }
            _ => (target, scope, sign),
        })
    }

    /// What opens the parentheses around a declarator of this type, if it needs any.
    fn opening(&mut self, id: Id, scope: Scope) -> Option<&'static str> {
        let (id, scope) = self.resolve(id, scope)?;
        match self.nodes[id] {
            Node::Function { name: None, .. } => Some("("),
            Node::Array { .. } => Some(" ("),
            Node::Qualified(inner, _) => self.limited(|printer| printer.opening(inner, scope)),
            _ => None,
        }
    }

    fn whole(&mut self, id: Id, scope: Scope) -> Option<()> {
        if self.left(id, scope)? { self.right(id, scope) } else { Some(()) }
    }

    /// Prints what precedes a declarator, and tells whether anything must follow it.
    fn left(&mut self, id: Id, scope: Scope) -> Option<bool> {
        let (id, scope) = self.resolve(id, scope)?;
        self.limited(|printer| match printer.nodes[id] {
            Node::Qualified(inner, text) => {
                let is_open = printer.left(inner, scope)?;
                let (inner, _) = printer.resolve(inner, scope)?;
                if !matches!(printer.nodes[inner], Node::Qualified(_, own) if own == text) {
                    printer.put(text);
                }
                Some(is_open)
            }
            Node::Indirect(target, sign) => {
                let (target, scope, sign) = printer.target(target, sign, scope)?;
                let is_open = printer.left(target, scope)?;
                let opening = printer.opening(target, scope);
                printer.put(opening.unwrap_or(""));
                printer.put(sign);
                Some(is_open)
            }
            Node::MemberPointer { class, member } => {
                let is_open = printer.left(member, scope)?;
                let opening = printer.opening(member, scope);
                printer.put(opening.unwrap_or(" "));
                printer.whole(class, scope)?;
                printer.put("::*");
                Some(is_open)
            }
            Node::Array { element, .. } => printer.left(element, scope).map(|_| true),
            Node::Function { name, result, .. } => printer.function_head(id, name, result, scope),
            _ => printer.plain(id, scope).map(|()| false),
        })
    }

    /// Prints a function type up to its declarator, or all of a named function.
    fn function_head(&mut self, id: Id, name: Option<Id>, result: Option<Id>, outer: Scope) -> Option<bool> {
        let mut entity = name;
        while let Some(&Node::Local(_, inner)) = entity.map(|entity| &self.nodes[entity]) {
            entity = Some(inner);
        }
        let scope = match entity.map(|entity| &self.nodes[entity]) {
            Some(&Node::Template(_, arguments)) => self.enter(arguments, outer),
            _ => outer,
        };
        if let Some(result) = result
            && !self.left(result, scope)?
        {
            self.put(" ");
        }
        let Some(name) = name else { return Some(true) };
        self.whole(name, outer)?;
        self.right(id, scope).map(|()| false)
    }

    fn right(&mut self, id: Id, scope: Scope) -> Option<()> {
        let (id, scope) = self.resolve(id, scope)?;
        self.limited(|printer| match printer.nodes[id] {
            Node::Qualified(inner, _) => printer.right(inner, scope),
            Node::Indirect(target, sign) => {
                let (target, scope, _) = printer.target(target, sign, scope)?;
                printer.close(target, scope)
            }
            Node::MemberPointer { member, .. } => printer.close(member, scope),
            Node::Array { element, size } => {
                printer.enclose(if printer.last == b']' { "[" } else { " [" }, size, "]", scope)?;
                printer.right(element, scope)
            }
            Node::Function { result, parameters, qualifiers, .. } => {
                printer.enclose("(", parameters, ")", scope)?;
                qualifiers.map_or(Some(()), |qualifiers| printer.whole(qualifiers, scope))?;
                result.map_or(Some(()), |result| printer.right(result, scope))
            }
            _ => Some(()),
        })
    }

    fn close(&mut self, target: Id, scope: Scope) -> Option<()> {
        if self.opening(target, scope).is_some() {
            self.put(")");
        }
        self.right(target, scope)
    }

    fn enclose(&mut self, before: &str, id: Id, after: &str, scope: Scope) -> Option<()> {
        self.put(before);
        self.whole(id, scope).map(|()| self.put(after))
    }

    /// Prints a node that is no declarator.
    fn plain(&mut self, id: Id, scope: Scope) -> Option<()> {
        match self.nodes[id] {
            Node::Name(text) | Node::Text(text) => self.put(text),
            Node::Number(number) => self.put(&number.to_string()),
            Node::Parameter(index) => self.put(&format!("auto:{}", index + 1)),
            Node::Joined(ref parts) => parts.iter().try_for_each(|&part| self.whole(part, scope))?,
            Node::List(ref items) | Node::Pack(ref items) => self.list(items, scope)?,
            Node::Scoped(outer, name) | Node::Local(outer, name) => {
                self.whole(outer, scope)?;
                self.enclose("::", name, "", scope)?;
            }
            Node::Template(name, arguments) => {
                let outer = self.own_arguments.replace(arguments);
                self.whole(name, scope)?;
                self.own_arguments = outer;
                self.enclose(if self.last == b'<' { " <" } else { "<" }, arguments, "", scope)?;
                self.put(if self.last == b'>' { " >" } else { ">" });
            }
            Node::Structor(inner) | Node::Simple(inner) => self.whole(inner, scope)?,
            Node::Conversion(target) => {
                let scope = self.own_arguments.map_or(scope, |arguments| self.enter(arguments, scope));
                self.enclose("operator ", target, "", scope)?;
            }
            Node::Signature(parameters) => {
                let outer = std::mem::replace(&mut self.in_signature, true);
                self.whole(parameters, scope)?;
                self.in_signature = outer;
            }
            Node::Expansion(pattern) => self.expand(pattern, scope)?,
            Node::PackSize(pack) => {
                let size = self.pack_size(pack, scope).unwrap_or(0);
                self.put(&size.to_string());
            }
            Node::Operand(inner) => self.operand(inner, scope)?,
            _ => return None,
        }
        Some(())
    }

    fn operand(&mut self, id: Id, scope: Scope) -> Option<()> {
        let is_simple = matches!(self.nodes[id], Node::Name(_) | Node::Scoped(..) | Node::Simple(_));
        if is_simple { self.whole(id, scope) } else { self.enclose("(", id, ")", scope) }
    }

    /// Empty packs at the end of a list leave no commas.
    fn list(&mut self, items: &[Id], scope: Scope) -> Option<()> {
        let mut end = self.output.len();
        for (index, &item) in items.iter().enumerate() {
            self.put(if index == 0 { "" } else { ", " });
            let start = self.output.len();
            self.whole(item, scope)?;
            if self.output.len() > start {
                end = self.output.len();
            }
        }
        self.output.truncate(end);
        Some(())
    }

    fn expand(&mut self, pattern: Id, scope: Scope) -> Option<()> {
        let Some(size) = self.pack_size(pattern, scope) else {
            return self.operand(pattern, scope).map(|()| self.put("..."));
        };
        let outer = self.element;
        for element in 0..size {
            self.element = element;
            self.enclose(if element == 0 { "" } else { ", " }, pattern, "", scope)?;
        }
        self.element = outer;
        Some(())
    }

    /// The length of the first pack that a pattern mentions.
    fn pack_size(&mut self, id: Id, scope: Scope) -> Option<usize> {
        let nodes = self.nodes;
        let parts: &[Id] = match nodes[id] {
            Node::Parameter(index) if !self.in_signature => {
                let Node::Pack(elements) = &nodes[self.argument(index, scope)?.0] else { return None };
                return Some(elements.len());
            }
            Node::Joined(ref parts) | Node::List(ref parts) | Node::Pack(ref parts) => parts,
            Node::Scoped(first, second)
            | Node::Template(first, second)
            | Node::MemberPointer { class: first, member: second }
            | Node::Array { size: first, element: second }
            | Node::Function { result: Some(first), parameters: second, .. } => &[first, second],
            Node::Operand(inner)
            | Node::Simple(inner)
            | Node::Qualified(inner, _)
            | Node::Indirect(inner, _) => &[inner],
            _ => &[],
        };
        self.limited(|printer| parts.iter().find_map(|&part| printer.pack_size(part, scope)))
    }
}
