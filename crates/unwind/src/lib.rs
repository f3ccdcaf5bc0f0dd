//! Walks a copied stack by its call frame information.
//!
//! An [`Unwinder`] takes a sample's [`Registers`] and [`Stack`], asks the caller which binary holds each
//! address, and visits one [`Frame`] after another until it can name the [`End`]. It never guesses: a
//! frame is right, or the walk ends with the reason. The caller owns the address maps and the names.
//!
//! `.eh_frame`, `.debug_frame` and `.ARM.exidx` are all reduced to one kind of rule, which is cached by
//! binary and offset. One walker applies the rules of every [`Arch`]; what differs is in a table.
//!
//! Code that no table describes, such as a runtime's, is crossed by what its instructions do to the stack, or by
//! its frame record.
//!
//! A cut walk can go on through other [`Memory`], such as a live stack that was read a moment later.
//! [`Unwinder::fit`] and [`Unwinder::has_twin`] say what the code has to say of the callers found there.

mod arch;
mod cache;
mod callers;
mod calls;
mod dwarf;
mod exidx;
mod expression;
mod frame_pointer;
mod frame_size;
mod idioms;
mod imports;
mod info;
mod registers;
mod rule;
mod stack;
mod twins;
mod undescribed;
mod walk;

pub use arch::Arch;
pub use callers::Fit;
pub use info::CallFrameInfo;
pub use registers::Registers;
pub use stack::{Memory, Stack};
pub use twins::Twin;
pub use walk::{End, Frame, Located, Unwinder};
