//! What can be probed: functions, lines and variables.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ferf_binaries::{Location, Variable};

use crate::names::path;
use crate::places::{is_file, owner};
use crate::syntax::{Place, Within};
use crate::{Filter, Point, Result, Subject, error};

/// A stretch of a source file.
#[derive(Clone, Debug)]
pub struct Listing {
    /// The function, or `None` if lines were asked for by file.
    pub function: Option<String>,
    /// The file's path, as the compiler knew it.
    pub file: Arc<str>,
    /// The line that is numbered 0.
    pub base: u32,
    /// The lines to show.
    pub lines: RangeInclusive<u32>,
    /// Those that can be probed.
    pub probed: BTreeSet<u32>,
}

/// The variables that can be read at one place.
#[derive(Clone, Debug)]
pub struct Scope {
    /// The place, as `function+offset`.
    pub place: String,
    /// The type and the name of each.
    pub variables: BTreeSet<(String, String)>,
}

impl Subject {
    /// The names of its functions and markers that pass a filter.
    pub fn function_names(&self, filter: &Filter) -> BTreeSet<String> {
        let own = self.functions(|_, _| true).into_iter().map(|symbol| symbol.shown);
        let markers = self.image().map(|image| image.markers()).unwrap_or_default();
        let markers = markers.into_iter().map(|it| format!("sdt_{}:{}", it.provider, it.name));
        let all = own.chain(markers).chain(self.listed_functions(b" ").map(|(_, name, _)| name.to_owned()));
        all.filter(|name| filter.passes(&[name, &path(name)])).collect()
    }

    /// The lines of `FUNCTION[@FILE][:FIRST[-LAST|+COUNT]]` or `FILE[:FIRST[-LAST|+COUNT]]`.
    pub fn listings(&self, text: &str) -> Result<Vec<Listing>> {
        let entries = self.entries_for("-L")?;
        let (subject, span) = span(text)?;
        let mut listings = Vec::new();
        match Point::parse(&format!("{subject}:1"))?.place {
            Place::Line { file, .. } => {
                let statements = entries.statements(&|path| is_file(path, &file));
                for file in statements.iter().map(|it| it.file.clone()).collect::<BTreeSet<_>>() {
                    let probed = statements.iter().filter(|it| it.file == file).map(|it| it.line).collect();
                    listings.push(Listing {
                        function: None,
                        file,
                        base: 0,
                        lines: *span.start().max(&1)..=*span.end(),
                        probed,
                    });
                }
            }
            Place::Function { name, file, within: Within::Line(_) } => {
                let copies = self.copies(&name, file.as_deref())?;
                let starts = copies
                    .iter()
                    .filter_map(|site| Some((site.scope.as_ref()?.file.clone()?, site.scope.as_ref()?.line)));
                for (file, base) in starts.collect::<BTreeSet<_>>() {
                    let scopes: Vec<_> =
                        copies.iter().flat_map(|site| &site.scope).filter(|it| it.line == base).collect();
                    let statements = scopes.iter().flat_map(|scope| entries.statements_in(scope));
                    let own = statements
                        .filter(|it| it.file == file && owner(entries, it).is_some_and(|it| it.line == base));
                    let probed: BTreeSet<_> = own.map(|it| it.line).chain([base]).collect();
                    let last = if *span.end() == u32::MAX {
                        probed.last().map_or(base, |&last| last)
                    } else {
                        base.saturating_add(*span.end())
                    };
                    let lines = base.saturating_add(*span.start())..=last;
                    listings.push(Listing {
                        function: Some(path(&scopes[0].shown)),
                        file,
                        base,
                        lines,
                        probed,
                    });
                }
            }
            _ => {}
        }
        Some(listings)
            .filter(|it| !it.is_empty())
            .ok_or_else(|| error!("the debug information of {} has no lines for '{subject}'", self.name()))
    }

    /// The variables at each place of a point.
    pub fn scopes(&self, point: &Point) -> Result<Vec<Scope>> {
        let entries = self.entries_for("-V")?;
        let mut scopes = Vec::new();
        for mut site in self.sites(point)? {
            let variables = if point.is_return() { Vec::new() } else { self.variables(&mut site, |_| true) };
            let is_here = |variable: &Variable| !matches!(variable.location, Location::Unavailable(_));
            let typed = |it: Variable| {
                (it.kind.map_or("(unknown_type)".into(), |kind| entries.type_name(kind)), it.name)
            };
            scopes.push(Scope {
                place: self.describe_site(&site),
                variables: variables.into_iter().filter(is_here).map(typed).collect(),
            });
        }
        Ok(scopes)
    }
}

/// What comes before a span of lines, and the span.
fn span(text: &str) -> Result<(&str, RangeInclusive<u32>)> {
    let Some((subject, span)) =
        text.rsplit_once(':').filter(|(_, span)| span.starts_with(|first: char| first.is_ascii_digit()))
    else {
        return Ok((text, 0..=u32::MAX));
    };
    let read = || {
        let (first, rest) = span.split_at(span.find(['-', '+']).unwrap_or(span.len()));
        let first: u32 = first.parse().ok()?;
        let last = match rest.split_at_checked(1) {
            None => u32::MAX,
            Some(("-", last)) => last.parse().ok()?,
            Some((_, count)) => first.checked_add(count.parse().ok()?)?.checked_sub(1)?,
        };
        (first <= last).then_some(first..=last)
    };
    Ok((
        subject,
        read()
            .ok_or_else(|| error!("'{span}' is no span of lines; write FIRST, FIRST-LAST or FIRST+COUNT"))?,
    ))
}
