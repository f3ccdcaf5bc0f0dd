//! Intel Processor Trace: packets, control flow and time, decoded and encoded.
//!
//! [`Parser`] and [`Packet::encode`] turn bytes into packets and back. An [`Encoder`] is told what a CPU did,
//! and writes the packets that the CPU would have. A [`Decoder`] does the reverse: it takes instructions from the
//! caller's [`Code`] and tells its [`Sink`] what ran. [`pieces`] cuts a trace for several threads. The crate does no I/O.

mod decoder;
mod encoder;
mod errata;
pub mod listing;
mod packet;

pub use decoder::{Branch, BranchFlags, Cause, Code, Config, Decoder, Gap, Run, Sink, Space, State, pieces};
pub use encoder::{Choices, Encoder, Timing};
pub use errata::Errata;
pub use ferf_disasm::x86::{Bits, Classified, Far, Flow, classify};
pub use packet::{BadPacket, Ip, IpForm, PSB, Packet, Parser, Transaction, find_psb};
