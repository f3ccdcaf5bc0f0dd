//! Event syntax and PMUs, turned into a plan of what to open.
