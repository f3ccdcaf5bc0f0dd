//! Turns linker names into the text that perf shows.
//!
//! C++ names follow the Itanium ABI's grammar and are laid out as `c++filt -i` and libstdc++ do. The
//! cpp_demangle crate drops parameters of template constructors and of packs, which no later pass can restore.

mod expressions;
mod names;
mod print;
mod tree;
mod types;

use std::borrow::Cow;

/// A symbol's name as text: Rust without its hash, C++ with its parameters.
pub(crate) fn display_name(raw: &[u8], demangle: bool) -> Cow<'_, str> {
    let name = String::from_utf8_lossy(raw);
    if demangle && name.starts_with('_') {
        // A symbol version, as in `@@GLIBCXX_3.4`, is no part of the mangling.
        let (mangled, version) = name.split_at(name.find('@').unwrap_or(name.len()));
        if let Some(demangled) = rust(mangled).or_else(|| cpp(mangled)) {
            return (demangled + version).into();
        }
    }
    name
}

fn rust(name: &str) -> Option<String> {
    // Only the hash tells Rust's older mangling from the name of a C++ variable.
    let is_rust = name.starts_with("_R") || name.contains("17h");
    is_rust.then(|| rustc_demangle::try_demangle(name))?.ok().map(|name| format!("{name:#}"))
}

fn cpp(name: &str) -> Option<String> {
    let name = name.strip_prefix("_Z")?;
    // Older compilers mangle dependent names in a way that can only be told from today's by trying both.
    [false, true].into_iter().find_map(|has_old_scopes| {
        let mut parser = tree::Parser::new(name, has_old_scopes);
        let root = parser.symbol()?;
        print::text(&parser.nodes, root)
    })
}

#[cfg(test)]
mod tests {
    use super::display_name;

    fn shown(name: &str) -> String {
        display_name(name.as_bytes(), true).into_owned()
    }

    #[test]
    fn rust_names_lose_their_hash() {
        assert_eq!(shown("_ZN4core3fmt5write17h0123456789abcdefE.llvm.42"), "core::fmt::write");
        assert_eq!(shown("_RNvCs15kBYyAo9fc_7mycrate7example"), "mycrate::example");
    }

    #[test]
    fn versions_and_plain_names_are_kept() {
        assert_eq!(shown("_Znwm@@GLIBCXX_3.4"), "operator new(unsigned long)@@GLIBCXX_3.4");
        assert_eq!(shown("f"), "f");
    }

    #[test]
    fn names_past_the_limits_stay_mangled() {
        let deep = format!("_Z1f{}i", "P".repeat(100_000));
        let doubling: String =
            "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ".chars().map(|n| format!("S_IS{n}_S{n}_E")).collect();
        for name in [
            deep,
            format!("_Z1f1aIiE{doubling}"),
            "_Z1fIT_EvT_".to_owned(),
            "_Z99999999999999999999f".to_owned(),
        ] {
            assert_eq!(shown(&name), name);
        }
    }
}
