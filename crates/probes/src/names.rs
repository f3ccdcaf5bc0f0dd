//! Which functions a name means.

use glob::Pattern;
use memchr::memmem::Finder;

use crate::syntax::unbracketed;
use crate::{Result, error};

/// How well a function fits a name. Only the best fits count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fit {
    Whole,
    /// The name leaves out outer namespaces.
    Tail,
    Glob,
}

pub(crate) struct Wanted<'a> {
    name: &'a str,
    glob: Option<Pattern>,
    /// A word that every mangling of the name holds, so that few names need demangling.
    pub word: Finder<'static>,
}

impl<'a> Wanted<'a> {
    pub fn new(name: &'a str) -> Self {
        let path = path(name);
        let words = path
            .rsplit("::")
            .next()
            .unwrap_or_default()
            .split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
        let word =
            words.max_by_key(|word| word.len()).filter(|_| !name.contains('[') && !name.contains("operator"));
        let glob = Pattern::new(name).ok().filter(|_| name.contains(['*', '?', '[']));
        Self { name, glob, word: Finder::new(word.unwrap_or_default()).into_owned() }
    }

    pub fn may_be(&self, stored: &[u8]) -> bool {
        self.word.find(stored).is_some()
    }

    pub fn fit(&self, stored: &str, shown: &str) -> Option<Fit> {
        if self.name == stored || self.name == shown {
            return Some(Fit::Whole);
        }
        let path = path(shown);
        let unadorned = shown.split(" [clone ").next().unwrap_or(shown);
        let forms = [unadorned, &path, stored];
        // A C++ template's name follows its return type.
        let is_tail = |form: &str| {
            form.strip_suffix(self.name).is_some_and(|head| head.ends_with("::") || head.ends_with(' '))
        };
        let before_parameters =
            unbracketed(unadorned).filter(|(_, it)| *it == '(').last().map(|(at, _)| &unadorned[..at]);
        if forms.contains(&self.name) {
            Some(Fit::Whole)
        } else if forms.into_iter().chain(before_parameters).any(is_tail) {
            Some(Fit::Tail)
        } else {
            self.glob.as_ref().filter(|glob| forms.iter().any(|form| glob.matches(form))).map(|_| Fit::Glob)
        }
    }
}

/// Whether a symbol is a part that the compiler split from a function, and so no place where calls begin.
pub(crate) fn is_fragment(stored: &str) -> bool {
    stored.split('.').skip(1).any(|suffix| suffix == "cold" || suffix == "part")
}

/// A function's scopes and name, without types, parameters and the compiler's suffixes.
pub(crate) fn path(shown: &str) -> String {
    let mut name = shown.replace("(anonymous namespace)::", "");
    // Rust writes a method as `<Type as Trait>::name`, or as `module::<impl Trait for Type>::name`.
    if let Some((_, method)) = name.split_once("::<impl ") {
        name = format!("<{}", method.split_once(" for ").map_or(method, |(_, rest)| rest));
    }
    if name.starts_with('<')
        && let Some((end, _)) = { unbracketed(&name).nth(1) }
        && let Some(inner) = name[1..end].strip_suffix('>')
    {
        let cut = unbracketed(inner).map(|(at, _)| at).find(|&at| inner[at..].starts_with(" as "));
        name = format!("{}{}", &inner[..cut.unwrap_or(inner.len())], &name[end..]);
    }
    let (mut path, mut is_after_parameters) = (String::new(), false);
    for (at, character) in unbracketed(&name) {
        match character {
            _ if path.ends_with("operator") && !character.is_alphanumeric() && character != '_' => {
                let end = name[at..]
                    .char_indices()
                    .skip(1)
                    .find(|(_, it)| *it == '(')
                    .map_or(name.len(), |(end, _)| at + end);
                return path + &name[at..end];
            }
            '.' => break,
            '(' => is_after_parameters = true,
            ':' => {
                is_after_parameters = false;
                path.push(':');
            }
            '<' | '[' => {}
            _ if is_after_parameters => {}
            '{' => path.push_str("{}"),
            ' ' => path.clear(),
            _ => path.push(character),
        }
    }
    path.replace("::::", "::").trim_end_matches("::").into()
}

/// The nearest thing to `text` that the kernel takes as a name, of at most `limit` bytes.
pub(crate) fn identifier(text: &str, limit: usize) -> String {
    let name = text.replace("::", "_").replace(|it: char| !it.is_ascii_alphanumeric(), "_");
    let tail = &name[name.len().saturating_sub(limit - 1)..];
    if tail.starts_with(|first: char| !first.is_ascii_digit()) { tail.into() } else { format!("_{tail}") }
}

/// Globs joined by `&` and `|`, each perhaps after `!`.
#[derive(Clone, Debug)]
pub struct Filter(Vec<Vec<(bool, Pattern)>>);

impl Filter {
    /// Reads a filter.
    pub fn parse(text: &str) -> Result<Self> {
        let glob = |term: &str| {
            let (is_wanted, glob) = term.trim().strip_prefix('!').map_or((true, term), |rest| (false, rest));
            if glob.trim().starts_with('(') {
                return Err(error!(
                    "'{text}': brackets are not supported in a filter; & binds tighter than |"
                ));
            }
            Ok((
                is_wanted,
                Pattern::new(glob.trim()).map_err(|cause| error!("'{text}' is no pattern: {}", cause.msg))?,
            ))
        };
        text.split('|').map(|all| all.split('&').map(glob).collect()).collect::<Result<_>>().map(Self)
    }

    /// Whether a thing that goes by these names passes.
    pub fn passes(&self, names: &[&str]) -> bool {
        let holds =
            |(is_wanted, glob): &(bool, Pattern)| names.iter().any(|name| glob.matches(name)) == *is_wanted;
        self.0.iter().any(|all| all.iter().all(holds))
    }
}

#[test]
fn paths_are_bare() {
    for (shown, expected) in [
        ("int ns::most<int>(int, int)", "ns::most"),
        ("ns::(anonymous namespace)::A<b::C>::get[abi:cxx11]() const [clone .isra.0]", "ns::A::get"),
        ("A::operator<<(int)", "A::operator<<"),
        ("A::operator()(int) const", "A::operator()"),
        ("<app::Tree<u8> as core::ops::Drop>::drop", "app::Tree::drop"),
        ("app::io::<impl core::fmt::Debug for app::Tree>::fmt", "app::Tree::fmt"),
        ("app::parse::<u8>", "app::parse"),
        ("work.constprop.0", "work"),
    ] {
        assert_eq!(path(shown), expected);
    }
}
