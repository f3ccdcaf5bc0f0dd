//! Intel Processor Trace: packets, control flow and time, decoded and encoded.
