//! `mapfile.csv`, which says where each CPU's files are.

use std::path::Path;

use crate::{Error, machine};

pub(super) struct Row {
    /// Which CPUs it is for.
    pub pattern: String,
    /// A file or a folder, from the mapfile's.
    pub path: String,
    pub kind: String,
    /// Which of a hybrid CPU's cores, in Intel's dialect.
    pub role: String,
}

pub(super) fn parse(path: &Path, bytes: &[u8]) -> Result<Vec<Row>, Error> {
    let mut format = csv::ReaderBuilder::new();
    format.has_headers(false).flexible(true).comment(Some(b'#')).trim(csv::Trim::All);
    let mut rows = Vec::new();
    for record in format.from_reader(bytes).records() {
        let record = record.map_err(|error| Error::in_file(path, error))?;
        let field = |index| record.get(index).unwrap_or_default().to_owned();
        if record.iter().all(str::is_empty)
            || field(0).starts_with('#')
            || field(1).eq_ignore_ascii_case("version")
        {
            continue;
        }
        let row = Row { pattern: field(0), path: field(2), kind: field(3), role: field(6) };
        let fail = |cause: &str| Error::in_file(path, format!("the line of '{:.60}': {cause}", row.pattern));
        if row.pattern.is_empty() || row.path.is_empty() {
            return Err(fail("it needs a CPU, a version, a path and a type, between commas"));
        }
        if row.path.split('/').any(|part| part == "..") {
            return Err(fail("its path leaves the folder"));
        }
        machine::whole(&row.pattern)
            .map_err(|error| fail(&format!("it is not a regular expression: {error}")))?;
        rows.push(row);
    }
    Ok(rows)
}
