//! Turns linker names into the text that perf shows.

use std::borrow::Cow;

/// A symbol's name as text: Rust without its hash, C++ without its parameters.
pub(crate) fn display_name(raw: &[u8], demangle: bool) -> Cow<'_, str> {
    let name = String::from_utf8_lossy(raw);
    if demangle && let Some(demangled) = rust(&name).or_else(|| cpp(&name)) {
        return demangled.into();
    }
    name
}

fn rust(name: &str) -> Option<String> {
    rustc_demangle::try_demangle(name).ok().map(|name| format!("{name:#}"))
}

fn cpp(name: &str) -> Option<String> {
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    cpp_demangle::Symbol::new(name.strip_prefix("_Z").map(|_| name)?)
        .ok()?
        .demangle_with_options(&options)
        .ok()
}
