//! A tracefs `format` file.

use std::sync::{Arc, OnceLock};

use crate::expression::Record;
use crate::template::Template;
use crate::tracing_data::Kernel;
use crate::{Field, parser, render};

/// Gives the kernel function at an address, and the offset into it.
pub type Symbols<'a> = dyn Fn(u64) -> Option<(Arc<str>, u64)> + 'a;

fn values<'a>(text: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    text.lines().filter_map(move |line| line.trim().strip_prefix(key)).map(str::trim)
}

/// The id in a `format` file, which is the `config` of the tracepoint's attr.
pub fn format_id(text: &str) -> Option<u64> {
    values(text, "ID:").next()?.parse().ok()
}

/// The names of the fields in a `format` file.
pub fn field_names(text: &str) -> Vec<String> {
    values(text, "field:").filter_map(|line| Some(Field::parse(line, 8, false)?.name().into())).collect()
}

/// The layout of one tracepoint's records, and how to print them.
#[derive(Debug)]
pub struct Format {
    system: Arc<str>,
    name: Box<str>,
    fields: Vec<Field>,
    print_fmt: Box<str>,
    template: OnceLock<Option<Template>>,
    kernel: Arc<Kernel>,
}

impl Format {
    pub(crate) fn parse(system: Arc<str>, text: &[u8], kernel: &Arc<Kernel>) -> Option<(u64, Self)> {
        let text = String::from_utf8_lossy(text);
        let (layout, print_fmt) = text.split_once("\nprint fmt:").unwrap_or((&text, ""));
        let values = |key| values(layout, key);
        let format = Self {
            system,
            name: values("name:").next()?.into(),
            fields: values("field:")
                .filter_map(|line| Field::parse(line, kernel.long_size, kernel.big_endian))
                .collect(),
            print_fmt: print_fmt.into(),
            template: OnceLock::new(),
            kernel: Arc::clone(kernel),
        };
        Some((format_id(layout)?, format))
    }

    /// The `sched` of `sched:sched_switch`, as the recording spells it.
    pub fn system(&self) -> &str {
        &self.system
    }

    /// The `sched_switch` of `sched:sched_switch`, as the recording spells it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Every field, the `common_` ones first.
    pub fn fields(&self) -> &[Field] {
        &self.fields
    }

    /// The field of this name.
    pub fn field(&self, name: &str) -> Option<&Field> {
        self.fields.iter().find(|field| field.name() == name)
    }

    /// Appends the text of one sample, on one line and with control characters escaped.
    ///
    /// A value that the record lacks, or that needs a kernel variable, prints as `?`. One that only
    /// kernel code can make prints as the fields that it is made of, in braces. A `print fmt` that does not
    /// compile gives way to `field=value` pairs.
    pub fn print(&self, raw: &[u8], symbols: &Symbols<'_>, out: &mut Vec<u8>) {
        let record = Record { raw, kernel: &self.kernel };
        match self.template() {
            Some(template) => template.print(&record, symbols, out),
            None => render::fields(&self.fields, &record, out),
        }
    }

    /// Appends one field: as [`Self::print`] shows it after `name=`, or else, or if `is_raw`, as a value.
    pub fn print_field(
        &self,
        field: &Field,
        is_raw: bool,
        raw: &[u8],
        symbols: &Symbols<'_>,
        out: &mut Vec<u8>,
    ) {
        let (record, layout) = (Record { raw, kernel: &self.kernel }, &field.layout);
        if let Some(template) = self.template().filter(|_| !field.is_text())
            && (!is_raw && template.print_labelled(field.name(), &record, symbols, out).is_some()
                || template.print_argument(layout, &record, symbols, out).is_some())
        {
            return;
        }
        render::or_unknown(out, |out| match field.number(raw) {
            Some(value) if layout.is_word && !layout.element.signed && layout.is_scalar() => {
                render::address(value, out);
                Some(())
            }
            _ => render::field_value(layout, &record, out),
        });
    }

    /// How many of its values only kernel code can make; `None` if its `print fmt` does not compile.
    pub fn kernel_made_values(&self) -> Option<usize> {
        self.template().map(Template::kernel_made_values)
    }

    fn template(&self) -> Option<&Template> {
        let compile = || {
            let (text, arguments) = parser::parse(&self.print_fmt, &self.fields, self.kernel.long_size)?;
            Template::new(&text, arguments, self.kernel.long_size)
        };
        self.template.get_or_init(compile).as_ref()
    }
}
