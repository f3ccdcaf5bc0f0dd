//! The perf.data container, read and written.
