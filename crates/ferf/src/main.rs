//! The `ferf` command.

fn main() {}
