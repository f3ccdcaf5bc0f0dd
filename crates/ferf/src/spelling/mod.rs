//! Reads a command line as perf does, and spells it out for clap.
//!
//! perf takes `-z3` and `-Iax,bx`, a value that begins with a dash, `--no-` before any flag, and any prefix of
//! a name that is unique among its own flags. What perf has and ferf lacks is refused here, by name.

mod perf;

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::iter::Peekable;
use std::os::unix::ffi::OsStrExt;
use std::vec;

use clap::error::ErrorKind;
use clap::{Arg, Command, Error};

use crate::commands::is_register_list;

const REGISTER_FLAGS: [&str; 2] = ["intr_regs", "user_regs"];

/// Parses the words after `program`, or exits. `path` is the command that they belong to, such as `stat report`.
pub fn parse<T: clap::Parser>(program: OsString, path: &str, words: Vec<OsString>) -> T {
    try_parse(program, path, words).unwrap_or_else(|error| error.exit())
}

pub fn try_parse<T: clap::Parser>(program: OsString, path: &str, words: Vec<OsString>) -> Result<T, Error> {
    let command = T::command().args_override_self(true);
    let mut line = Line { rest: words.into_iter().peekable(), spelt: vec![(None, program)] };
    line.read(command.clone(), path)?;
    let words = line.spelt.into_iter().map(|(_, word)| word).chain(line.rest);
    T::from_arg_matches_mut(&mut command.try_get_matches_from(words)?)
}

struct Line {
    rest: Peekable<vec::IntoIter<OsString>>,
    /// The words for clap, each with the flag that it sets.
    spelt: Vec<(Option<clap::Id>, OsString)>,
}

impl Line {
    /// Reads up to the program that the command is to run, or up to a word that clap will refuse.
    fn read(&mut self, mut command: Command, path: &str) -> Result<(), Error> {
        // Building the root would build every command.
        if !path.is_empty() {
            command.build();
        }
        if path == "sched" {
            self.put_reader_first(&command);
        }
        // `sched record` and its like take the flags of `record`.
        let flags =
            Flags { command: &command, path: if path.ends_with(" record") { "record" } else { path } };
        while let Some(word) = self.rest.next_if(|word| word != "--") {
            let is_known = match word.as_bytes() {
                [b'-', b'-', long @ ..] => self.read_long(&flags, long)?,
                [b'-', letters @ ..] if !letters.is_empty() => self.read_letters(&flags, letters)?,
                _ => {
                    self.spelt.push((None, word.clone()));
                    // Help on a command that ferf lacks is refused as the command is.
                    if path.is_empty() && word == "help" {
                        continue;
                    }
                    let word = word.to_string_lossy();
                    if let Some(inner) = subcommand(&command, &word) {
                        return self.read(inner.clone(), format!("{path} {}", inner.get_name()).trim());
                    }
                    if perf::has_command(path, &word) {
                        return Err(lacks(
                            &format!("the command `{}`", format!("{path} {word}").trim()),
                            path,
                        ));
                    }
                    if command.get_positionals().all(Arg::is_trailing_var_arg_set) {
                        break;
                    }
                    continue;
                }
            };
            if !is_known {
                break;
            }
        }
        Ok(())
    }

    /// perf lets the flags that choose a recording come before the command that reads it.
    fn put_reader_first(&mut self, command: &Command) {
        let mut words: Vec<_> = self.rest.by_ref().collect();
        let named = |(place, word): (usize, &OsString)| {
            let is_value = place > 0 && (words[place - 1] == "-i" || words[place - 1] == "--input");
            Some((place, subcommand(command, word.to_str().filter(|_| !is_value)?)?.get_name()))
        };
        if let Some((place, _)) =
            words.iter().enumerate().find_map(named).filter(|(_, name)| *name != "record")
        {
            words[..=place].rotate_right(1);
        }
        self.rest = words.into_iter().peekable();
    }

    fn read_long(&mut self, flags: &Flags<'_>, text: &[u8]) -> Result<bool, Error> {
        let mut parts = text.splitn(2, |&byte| byte == b'=');
        let (typed, value) = (String::from_utf8_lossy(parts.next().unwrap_or_default()), parts.next());
        if ["list-opts", "list-cmds"].contains(&&*typed) {
            flags.list_and_exit(typed == "list-opts");
        }
        let Some(name) = flags.complete(&typed)? else {
            self.spelt.push((None, OsStr::from_bytes(&[b"--", text].concat()).into()));
            return Ok(false);
        };
        if let Some(flag) = flags.long(&name) {
            self.push(flag, value);
            return Ok(true);
        }
        let opposite = opposite(&name);
        let is_undone = |flag: &&Arg| !needs_value(flag) && !perf::is_on_by_default(flags.path, &opposite);
        let flag = flags.long(&opposite).filter(is_undone);
        let flag = flag.ok_or_else(|| flags.lacks(&format!("--{name}")))?;
        if value.is_some() {
            return Err(Error::raw(ErrorKind::TooManyValues, format!("--{name} takes no value\n")));
        }
        self.spelt.retain(|(id, _)| id.as_ref() != Some(flag.get_id()));
        Ok(true)
    }

    fn read_letters(&mut self, flags: &Flags<'_>, mut letters: &[u8]) -> Result<bool, Error> {
        while let [letter, rest @ ..] = letters {
            let Some(flag) = flags.short(char::from(*letter))? else {
                self.spelt.push((None, OsStr::from_bytes(&[b"-", letters].concat()).into()));
                return Ok(false);
            };
            if flag.get_action().takes_values() {
                let value = rest.strip_prefix(b"=").filter(|value| !value.is_empty()).unwrap_or(rest);
                self.push(flag, Some(value).filter(|value| !value.is_empty()));
                break;
            }
            // `-h` is shorter than `--help`, so a letter stays one.
            match flag.get_short() {
                Some(letter) => self.spelt.push((Some(flag.get_id().clone()), format!("-{letter}").into())),
                None => self.push(flag, None),
            }
            letters = rest;
        }
        Ok(true)
    }

    /// Adds a flag, with its value or with the next word if that is one.
    fn push(&mut self, flag: &Arg, value: Option<&[u8]>) {
        let is_value = |next: &OsString| {
            if flag.is_require_equals_set() {
                REGISTER_FLAGS.contains(&flag.get_id().as_str())
                    && next.to_str().is_some_and(is_register_list)
            } else {
                // clap itself gathers the words of a flag that takes several.
                let takes_one = flag.get_num_args().is_some_and(|count| count.max_values() == 1);
                takes_one && (needs_value(flag) || !next.as_bytes().starts_with(b"-"))
            }
        };
        let value =
            value.map(|value| OsStr::from_bytes(value).into()).or_else(|| self.rest.next_if(is_value));
        let short = || format!("-{}", flag.get_short().unwrap_or_default());
        let mut word = OsString::from(flag.get_long().map_or_else(short, |long| format!("--{long}")));
        word.extend(value.into_iter().flat_map(|value| ["=".into(), value]));
        self.spelt.push((Some(flag.get_id().clone()), word));
    }
}

/// A command's flags, in ferf and in perf.
struct Flags<'a> {
    command: &'a Command,
    path: &'a str,
}

impl<'a> Flags<'a> {
    fn long(&self, name: &str) -> Option<&'a Arg> {
        self.command.get_arguments().find(|flag| long_names(flag).any(|long| long == name))
    }

    fn short(&self, letter: char) -> Result<Option<&'a Arg>, Error> {
        let own = self.command.get_arguments().find(|flag| {
            flag.get_short() == Some(letter)
                || flag.get_all_short_aliases().is_some_and(|all| all.contains(&letter))
        });
        match (own, perf::short_flag(self.path, letter)) {
            (None, Some("")) => Err(self.lacks(&format!("-{letter}"))),
            (None, Some(name)) => {
                self.long(name).map(Some).ok_or_else(|| self.lacks(&format!("-{letter}/--{name}")))
            }
            _ => Ok(own),
        }
    }

    /// The whole name that was meant. Flags that only ferf has never change what a prefix means to perf.
    fn complete(&self, typed: &str) -> Result<Option<String>, Error> {
        let perfs = || perf::long_flags(self.path);
        let own = || self.command.get_arguments().flat_map(long_names);
        let negated = opposite(typed);
        if perfs().any(|name| name == typed || name == negated)
            || own().any(|name| name == typed || name == negated)
        {
            return Ok(Some(typed.into()));
        }
        let begun =
            |name: &str| [name.into(), opposite(name)].into_iter().find(|name| name.starts_with(typed));
        let mut names: Vec<_> = perfs().filter_map(begun).collect();
        if names.is_empty() {
            names.extend(own().filter_map(begun));
        }
        names.sort();
        names.dedup();
        if names.len() > 1 {
            let message = format!("--{typed} is ambiguous; it could be --{}\n", names.join(" or --"));
            return Err(Error::raw(ErrorKind::UnknownArgument, message));
        }
        Ok(names.pop())
    }

    fn lacks(&self, flag: &str) -> Error {
        lacks(&format!("the flag `{}`", format!("{} {flag}", self.path).trim()), self.path)
    }

    /// What perf's shell completion asks for.
    fn list_and_exit(&self, is_of_flags: bool) -> ! {
        let names: Vec<_> = if is_of_flags {
            self.command.get_arguments().flat_map(long_names).map(|name| format!("--{name}")).collect()
        } else {
            self.command.get_subcommands().map(|command| command.get_name().into()).collect()
        };
        std::process::exit(writeln!(io::stdout(), "{}", names.join(" ")).is_err().into())
    }
}

/// The command that a word names or begins. clap decides whether a prefix will do.
fn subcommand<'a>(command: &'a Command, word: &str) -> Option<&'a Command> {
    let may_be_program = command.get_positionals().next().is_some();
    let mut begun =
        command.get_subcommands().filter(|inner| !may_be_program && inner.get_name().starts_with(word));
    command.find_subcommand(word).or_else(|| begun.next().filter(|_| begun.next().is_none()))
}

fn long_names(flag: &Arg) -> impl Iterator<Item = &str> {
    flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default())
}

fn needs_value(flag: &Arg) -> bool {
    flag.get_num_args().is_some_and(|count| count.min_values() > 0)
}

fn opposite(name: &str) -> String {
    name.strip_prefix("no-").map_or_else(|| format!("no-{name}"), String::from)
}

fn lacks(what: &str, path: &str) -> Error {
    let help = format!("ferf help {path}");
    let message = format!("perf has {what}, and ferf does not; `{}` lists what it has\n", help.trim());
    Error::raw(ErrorKind::UnknownArgument, message)
}
