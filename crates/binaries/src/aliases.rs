//! Chooses one name for an address that has several, so that it is the one that perf shows.

use std::borrow::Cow;
use std::cmp::Reverse;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Binding {
    Weak,
    Local,
    Global,
}

/// How well a symbol's table entry recommends it. Greater is better, and earlier fields weigh more.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Standing {
    pub has_size: bool,
    pub has_type: bool,
    pub binding: Binding,
}

/// The best of symbols that start together. Among equals it is the one with the fewest leading
/// underscores, then the longest name, then the first.
pub(crate) fn best<'a, T: Copy>(
    aliases: impl Iterator<Item = T> + Clone,
    standing: impl Fn(T) -> Standing,
    name: impl Fn(T) -> Cow<'a, str>,
) -> Option<T> {
    let top = aliases.clone().map(&standing).max()?;
    let mut equals = aliases.filter(|&alias| standing(alias) == top);
    if equals.clone().nth(1).is_none() {
        return equals.next();
    }
    equals.min_by_key(|&alias| {
        let name = name(alias);
        // Older kernels define each `sys_x` a second time as `SyS_x`.
        let is_wrapper = name.starts_with("SyS") || name.starts_with("compat_SyS");
        (name.bytes().take_while(|&byte| byte == b'_').count(), Reverse(name.len()), is_wrapper)
    })
}
