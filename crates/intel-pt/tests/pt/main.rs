//! Packets and flow, against the encoder and against libipt.

mod flow;
mod packets;
mod program;
mod scripts;
mod witness;
