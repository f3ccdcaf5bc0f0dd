//! The perf_event ABI: attrs, records and samples, in both byte orders.
