//! Text, JSON and flame graph output.
