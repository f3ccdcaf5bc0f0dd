//! Machine instructions of every architecture: text, length and kind of branch.
