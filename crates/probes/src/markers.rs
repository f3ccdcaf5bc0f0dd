//! SDT markers, and their arguments, which are operands in the assembler's syntax.

use ferf_binaries::{Base, Marker, Term};
use ferf_disasm::Isa;

use crate::arguments::Field;
use crate::fetch::{Fetched, Fetcher, X86_64};
use crate::places::Site;
use crate::syntax::{number, unbracketed};
use crate::{Filter, Result, Subject, error};

impl Subject {
    pub(crate) fn marker_sites(&self, provider: &str, name: &str) -> Result<Vec<Site>> {
        if self.path.is_none() {
            return Err(error!("a marker is in a program or a library; name that with -x"));
        }
        let (providers, names) = (Filter::parse(provider)?, Filter::parse(name)?);
        let markers = self.image()?.markers().into_iter();
        let site = |marker: Marker| Site {
            address: marker.address,
            function: marker.name.clone(),
            marker: Some(marker),
            ..Site::default()
        };
        let sites: Vec<_> = markers
            .filter(|it| providers.passes(&[&it.provider]) && names.passes(&[&it.name]))
            .map(site)
            .collect();
        let missing = || {
            error!(
                "{} has no marker sdt_{provider}:{name}; 'ferf probe -F sdt_*' lists its markers",
                self.name()
            )
        };
        Some(sites).filter(|sites| !sites.is_empty()).ok_or_else(missing)
    }
}

/// Each argument's name, and its field or the reason that it has none.
pub(crate) fn fields(marker: &Marker, fetcher: &Fetcher<'_>) -> Vec<(String, Fetched<Field>)> {
    let text = &marker.arguments;
    let mut start = 0;
    let ends = unbracketed(text).filter(|(_, it)| *it == ' ').map(|(at, _)| at).chain([text.len()]);
    let words =
        ends.map(|end| text[std::mem::replace(&mut start, end)..end].trim()).filter(|word| !word.is_empty());
    let field = |(word, place): (&str, usize)| {
        let name = format!("arg{place}");
        let read = read(word, fetcher)
            .unwrap_or_else(|| Err(format!("the kernel cannot read the operand '{word}'")));
        (
            name.clone(),
            read.map(|(fetch, kind)| Field {
                name: Some(name.clone()),
                fetch,
                kind: Some(kind),
                label: name,
            }),
        )
    };
    words.zip(1..).map(field).collect()
}

fn read(word: &str, fetcher: &Fetcher<'_>) -> Option<Fetched<(String, String)>> {
    let (size, operand) = word.split_once('@').unwrap_or(("8", word));
    let bytes: i8 = size
        .trim_end_matches('f')
        .parse()
        .ok()
        .filter(|bytes: &i8| [1, 2, 4, 8].contains(&bytes.unsigned_abs()))?;
    let letter = if size.ends_with('f') {
        'x'
    } else if bytes < 0 {
        's'
    } else {
        'u'
    };
    let (term, is_memory) = match fetcher.subject.isa()? {
        Isa::X86_64 => x86_64(operand, fetcher.subject)?,
        Isa::Arm64 => arm64(operand)?,
        _ => return None,
    };
    let fetch = if is_memory { fetcher.memory(&term) } else { fetcher.value(&term) };
    Some(fetch.map(|fetch| (fetch, format!("{letter}{}", bytes.abs() * 8))))
}

fn signed(text: &str) -> Option<i64> {
    let magnitude = number(text.trim_start_matches(['-', '+']))?.cast_signed();
    Some(if text.starts_with('-') { magnitude.wrapping_neg() } else { magnitude })
}

fn x86_64(operand: &str, subject: &Subject) -> Option<(Term, bool)> {
    let register = |name: &str| {
        let name = name.strip_prefix('%')?;
        let is_meant = |own: &&str| match own.strip_prefix('r') {
            Some(_) => name.trim_end_matches(['d', 'w', 'b']) == *own,
            None => {
                name.trim_start_matches(['r', 'e']) == *own
                    || name.strip_suffix('l') == Some(own.trim_end_matches('x'))
            }
        };
        X86_64.iter().position(is_meant).map(|number| Base::Register(number as u16))
    };
    if let Some(constant) = operand.strip_prefix('$') {
        return Some((Term::new(Base::Zero, signed(constant)?), false));
    }
    let Some((distance, base)) = operand.strip_suffix(')').and_then(|it| it.split_once('(')) else {
        return Some((Term::new(register(operand)?, 0), false));
    };
    if base != "%rip" {
        return Some((
            Term::new(register(base)?, if distance.is_empty() { 0 } else { signed(distance)? }),
            true,
        ));
    }
    // Files may each have a static variable of this name.
    let symbol =
        |name: &str| match &subject.image().ok()?.definitions(|stored, _| stored == name.as_bytes())[..] {
            [only] => Some(only.address.cast_signed()),
            _ => None,
        };
    let address = distance
        .split('+')
        .try_fold(0i64, |sum, part| Some(sum.wrapping_add(signed(part).or_else(|| symbol(part))?)))?;
    Some((Term::new(Base::Load, address), true))
}

fn arm64(operand: &str) -> Option<(Term, bool)> {
    let register = |name: &str| match name {
        "sp" => Some(Base::Register(31)),
        "xzr" | "wzr" => Some(Base::Zero),
        _ => name.strip_prefix(['x', 'w'])?.parse().ok().map(Base::Register),
    };
    let constant = |text: &str| signed(text.trim().trim_start_matches('#'));
    if let Some(inner) = operand.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
        let (base, offset) = inner.split_once(',').unwrap_or((inner, "0"));
        return Some((Term::new(register(base)?, constant(offset)?), true));
    }
    let term = register(operand)
        .map(|base| Term::new(base, 0))
        .or_else(|| Some(Term::new(Base::Zero, constant(operand)?)));
    Some((term?, false))
}
