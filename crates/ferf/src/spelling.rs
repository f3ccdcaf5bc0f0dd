//! perf's spellings of flags that clap cannot read, put another way.
//!
//! clap wants an `=` before an optional value, where perf takes `-z3`, `-Se` and `-Iax,bx`.

use std::ffi::OsString;

use clap::{Arg, Command};

use crate::commands::is_register_list;

/// The short flags with optional values. Without one of them, there is no need to build the flags twice.
const SUSPECTS: [char; 3] = ['z', 'S', 'I'];
const REGISTER_FLAGS: [&str; 2] = ["intr_regs", "user_regs"];

/// Rewrites the words of `ferf COMMAND FLAGS...`, up to the program that the command is to run.
pub fn for_clap(mut words: Vec<OsString>, root: impl FnOnce() -> Command) -> Vec<OsString> {
    let is_suspect =
        |word: &str| word.starts_with('-') && (word.contains(SUSPECTS) || word.ends_with("-regs"));
    if !words.iter().filter_map(|word| word.to_str()).any(is_suspect) {
        return words;
    }
    let mut root = root();
    let Some(command) = root.find_subcommand_mut(&words[1.min(words.len() - 1)]) else { return words };
    command.build();
    let mut place = 2;
    while let Some(word) = words.get(place).map(|word| word.to_string_lossy().into_owned()) {
        if !word.starts_with('-') || word == "--" {
            break;
        }
        if let Some((flag, end)) = valued_flag(command, &word) {
            let (head, value) = word.split_at(end);
            let takes_next = || {
                let next = words.get(place + 1).and_then(|next| next.to_str());
                REGISTER_FLAGS.contains(&flag.get_id().as_str()) && next.is_some_and(is_register_list)
            };
            if !flag.is_require_equals_set() {
                place += usize::from(value.is_empty());
            } else if value.is_empty() && takes_next() {
                words[place] = format!("{head}={}", words.remove(place + 1).display()).into();
            } else if !value.is_empty() && !value.starts_with('=') {
                words[place] = format!("{head}={value}").into();
            }
        }
        place += 1;
    }
    words
}

/// The flag in a word that takes a value, and where its name ends.
fn valued_flag<'a>(command: &'a Command, word: &str) -> Option<(&'a Arg, usize)> {
    let takes_value = |(flag, _): &(&Arg, usize)| flag.get_action().takes_values();
    let Some(long) = word.strip_prefix("--") else {
        let short = |letter| command.get_arguments().find(|flag| flag.get_short() == Some(letter));
        return word
            .char_indices()
            .skip(1)
            .map_while(|(at, letter)| Some((short(letter)?, at + 1)))
            .find(takes_value);
    };
    let name = long.split('=').next()?;
    let matching =
        command.get_arguments().filter(|flag| flag.get_long().is_some_and(|long| long.starts_with(name)));
    // A whole name wins over those that it begins.
    matching
        .min_by_key(|flag| flag.get_long().map(str::len))
        .map(|flag| (flag, 2 + name.len()))
        .filter(takes_value)
}
