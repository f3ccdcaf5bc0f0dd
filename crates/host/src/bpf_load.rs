//! The requests of `bpf()` that make maps and attach programs. Each lasts until its descriptor is closed.
#![allow(unsafe_code, reason = "bpf() has no safe wrapper")]

use std::ffi::{CStr, c_long};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use crate::linux::checked;
use crate::{Descriptor, Errno};

const MAP_CREATE: c_long = 0;
const MAP_UPDATE_ELEM: c_long = 2;
const PROG_LOAD: c_long = 5;
const RAW_TRACEPOINT_OPEN: c_long = 17;
const PROG_TYPE_RAW_TRACEPOINT: u32 = 17;
const F_SLEEPABLE: u32 = 1 << 4;
/// The kernel lends its readers of user memory only to programs that state a licence which suits the GPL.
const LICENCE: &CStr = c"Dual MIT/GPL";
const NAME: [u8; 16] = *b"ferf_trace\0\0\0\0\0\0";

/// # Safety
///
/// The pointers in `request`, the start of a `union bpf_attr`, must lead to as much as it says.
unsafe fn bpf(command: c_long, request: &[u8]) -> Result<c_long, Errno> {
    // SAFETY: these commands only read the request, and the caller answers for its pointers.
    checked(unsafe { libc::syscall(libc::SYS_bpf, command, request.as_ptr(), request.len()) })
}

/// # Safety
///
/// As for [`bpf`], with a command that returns a descriptor.
unsafe fn create(command: c_long, request: &[u8]) -> Result<OwnedFd, Errno> {
    // SAFETY: the descriptor is new.
    unsafe { bpf(command, request).map(|descriptor| OwnedFd::from_raw_fd(descriptor as i32)) }
}

fn address<T>(pointer: *const T) -> [u8; 8] {
    (pointer.expose_provenance() as u64).to_ne_bytes()
}

/// As `BPF_MAP_TYPE_*`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are the kernel's")]
pub enum MapKind {
    Hash = 1,
    Array = 2,
    PerfEventArray = 4,
    PercpuArray = 6,
}

/// A BPF map. The keys of a hash have eight bytes, and those of an array four.
pub struct BpfMap {
    descriptor: OwnedFd,
    kind: MapKind,
    value_size: usize,
}

impl BpfMap {
    /// An empty one.
    pub fn new(kind: MapKind, value_size: usize, entries: u32) -> Result<Self, Errno> {
        let key_size = if kind == MapKind::Hash { 8 } else { 4 };
        let request = [kind as u32, key_size, value_size as u32, entries].map(u32::to_ne_bytes).concat();
        // SAFETY: the request has no pointer.
        Ok(Self { descriptor: unsafe { create(MAP_CREATE, &request) }?, kind, value_size })
    }

    /// The number by which a program names it.
    pub fn number(&self) -> i32 {
        self.descriptor.as_raw_fd()
    }

    /// Sets a value, unless the map has one for each CPU.
    pub fn set(&self, key: u32, value: &[u8]) -> Result<(), Errno> {
        if value.len() != self.value_size || self.kind == MapKind::PercpuArray {
            return Err(Errno::INVAL);
        }
        let (wide, narrow) = (u64::from(key).to_ne_bytes(), key.to_ne_bytes());
        let key = if self.kind == MapKind::Hash { wide.as_ptr() } else { narrow.as_ptr() };
        let request = [&self.number().to_ne_bytes()[..], &[0; 4], &address(key), &address(value.as_ptr())];
        // SAFETY: the key and the value have the map's sizes.
        unsafe { bpf(MAP_UPDATE_ELEM, &request.concat()) }.map(drop)
    }

    /// Names the event through which programs write on a CPU.
    pub fn set_event(&self, cpu: u32, event: Descriptor) -> Result<(), Errno> {
        self.set(cpu, &event.0.to_ne_bytes())
    }
}

/// Runs `code` at each hit of a tracepoint, until the result is dropped.
pub fn attach_bpf(tracepoint: &CStr, code: &[[u8; 8]], may_sleep: bool) -> Result<OwnedFd, Errno> {
    let request = [
        &[PROG_TYPE_RAW_TRACEPOINT, code.len() as u32].map(u32::to_ne_bytes).concat()[..],
        &address(code.as_ptr()),
        &address(LICENCE.as_ptr()),
        // No log, and no kernel version.
        &[0; 20],
        &if may_sleep { F_SLEEPABLE } else { 0 }.to_ne_bytes(),
        &NAME,
    ];
    // SAFETY: the code is as long as is said, and the licence ends with a zero.
    let program = unsafe { create(PROG_LOAD, &request.concat()) }?;
    let request = [&address(tracepoint.as_ptr())[..], &program.as_raw_fd().to_ne_bytes()];
    // SAFETY: the name ends with a zero.
    unsafe { create(RAW_TRACEPOINT_OPEN, &request.concat()) }
}

/// The device and inode of this process's pid namespace, unless that is the machine's own.
pub fn inner_pid_namespace() -> Option<(u64, u64)> {
    const INITIAL: u64 = 0xefff_fffc;
    let file = std::fs::metadata("/proc/self/ns/pid").ok().filter(|file| file.ino() != INITIAL)?;
    Some((file.dev(), file.ino()))
}
