//! A source line as perf words it.

use ferf_analysis::Line;

/// `file:line`; or, where there is no line, `function+offset` or `binary[address]`.
pub fn text(line: &Line, function: Option<&str>, dso: &str, is_full_path: bool) -> String {
    match (line, function) {
        (Line::Known(path, line), _) => format!("{}:{line}", file(path, is_full_path)),
        (Line::Unknown(offset), Some(function)) => format!("{function}+{offset}"),
        (Line::Unknown(address), None) => format!("{dso}[{address:x}]"),
    }
}

/// The path, or its last part.
pub fn file(path: &str, is_full_path: bool) -> &str {
    if is_full_path { path } else { path.rsplit('/').next().unwrap_or(path) }
}
