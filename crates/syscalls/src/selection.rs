//! Calls chosen by name.

use ferf_abi::printable;
use glob::Pattern;

use crate::{Call, NUMBERS, Role, Table};

/// A name that cannot choose a call.
#[derive(Debug, thiserror::Error)]
#[error("no system call matches '{}'; give names such as openat or 'open*', or a tracepoint as SYSTEM:NAME", printable(.0.as_bytes()))]
pub struct SelectionError(String);

/// The calls that some pattern matches, or all if there is none; less those that a `!` pattern matches.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    included: Vec<Pattern>,
    excluded: Vec<Pattern>,
}

impl Selection {
    /// Adds names, which may hold `*`, `?` and `[...]`. A `!` excludes its name and those after it.
    pub fn add(&mut self, names: &[&str]) -> Result<(), SelectionError> {
        let mut excludes = false;
        for name in names {
            excludes |= name.starts_with('!');
            let pattern =
                Pattern::new(name.trim_start_matches('!')).map_err(|_| SelectionError((*name).into()))?;
            if excludes { &mut self.excluded } else { &mut self.included }.push(pattern);
        }
        Ok(())
    }

    /// Whether it has no patterns.
    pub fn is_everything(&self) -> bool {
        self.included.is_empty() && self.excluded.is_empty()
    }

    /// Refuses a pattern that matches no call of a machine.
    pub fn check(&self, tables: &[Table]) -> Result<(), SelectionError> {
        let is_idle =
            |pattern: &&Pattern| !tables.iter().flat_map(Table::calls).any(|it| pattern.matches(it.name));
        let idle = self.included.iter().chain(&self.excluded).find(is_idle);
        idle.map_or(Ok(()), |pattern| Err(SelectionError(pattern.to_string())))
    }

    /// Whether it chooses a call; `None` stands for those without a name.
    pub fn contains(&self, call: Option<&Call>) -> bool {
        let is_in =
            |patterns: &[Pattern]| call.is_some_and(|it| patterns.iter().any(|one| one.matches(it.name)));
        (self.included.is_empty() || is_in(&self.included)) && !is_in(&self.excluded)
    }

    /// A filter for `raw_syscalls` that passes the chosen calls and those that `also` names; `None` for all.
    ///
    /// The kernel cannot tell it the caller's ABI, so a number passes if any of the tables needs it.
    pub fn kernel_filter(&self, tables: &[Table], also: impl Fn(&Call) -> bool) -> Option<String> {
        let has =
            |role| tables.iter().flat_map(Table::calls).any(|it| it.role == role && self.contains(Some(it)));
        let has_exec = has(Role::Exec);
        let is_needed = |call: Option<&Call>| {
            self.contains(call) || call.is_some_and(|call| also(call) || has_exec && call.role == Role::Exec)
        };
        let passes = |number: &i64| {
            let mut known = tables.iter().filter_map(|table| table.call(*number)).peekable();
            if known.peek().is_none() { is_needed(None) } else { known.any(|call| is_needed(Some(call))) }
        };
        let numbers: Vec<_> = (0..NUMBERS as i64).filter(passes).collect();
        let mut terms: Vec<_> = numbers
            .chunk_by(|a, b| a + 1 == *b)
            .map(|run| match run {
                [first, .., last] => format!("(id>={first}&&id<={last})"),
                _ => format!("id=={}", run[0]),
            })
            .collect();
        // A filter cannot be empty.
        terms.extend((is_needed(None) || has(Role::Sigreturn) || terms.is_empty()).then(|| "id<0".into()));
        terms.extend(is_needed(None).then(|| format!("id>={NUMBERS}")));
        (numbers.len() < NUMBERS).then(|| terms.join("||"))
    }
}
