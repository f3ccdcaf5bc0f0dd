//! Intel Processor Trace: packets, control flow and time, decoded and encoded.
//!
//! [`Parser`] and [`Packet::encode`] turn bytes into packets and back. An [`Encoder`] is told what a CPU did,
//! and writes the packets that the CPU would have. The crate does no I/O.

mod encoder;
pub mod listing;
mod packet;

pub use encoder::{Choices, Encoder, Timing};
pub use ferf_disasm::x86::{Bits, Classified, Far, Flow, classify};
pub use packet::{BadPacket, Ip, IpForm, PSB, Packet, Parser, Transaction, find_psb};
