//! Finds a recorded binary and names its addresses.
