//! Recordings written and read back, damaged, and exchanged with both perfs.

mod damage;
mod fixture;
mod forms;
mod perfs;
