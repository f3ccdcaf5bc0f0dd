//! Text, JSON and flame graph output.

pub mod raw;
