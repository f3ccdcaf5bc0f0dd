//! Checks names, inlines and lines against binutils, LLVM and perf, on binaries built here.

mod cache;
mod fixture;
mod generated;
mod kernel;
mod layouts;
mod lists;
mod names;
mod search;
