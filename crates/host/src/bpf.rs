//! The requests of `bpf()` that read what is loaded. They change nothing.
#![allow(unsafe_code, reason = "bpf() has no safe wrapper")]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use ferf_abi::bpf::Program;

use crate::linux::checked;
use crate::{Errno, LoadedBpf};

const PROG_GET_NEXT_ID: libc::c_long = 11;
const PROG_GET_FD_BY_ID: libc::c_long = 13;
const OBJ_GET_INFO_BY_FD: libc::c_long = 15;
const BTF_GET_FD_BY_ID: libc::c_long = 19;

/// The start of `union bpf_attr`, as all four requests see it. The kernel takes the rest for zeros.
#[derive(Default)]
#[repr(C, align(8))]
struct Request {
    id_or_descriptor: u32,
    next_id_or_size: u32,
    info: u64,
}

/// # Safety
///
/// Whatever `request.info` leads to must be writable, and as large as it is said to be.
unsafe fn bpf(command: libc::c_long, request: &mut Request) -> Result<libc::c_long, Errno> {
    // SAFETY: the request is as long as is said, and the caller answers for its pointer.
    checked(unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *request, size_of::<Request>()) })
}

pub fn next_program(after: u32) -> Result<u32, Errno> {
    let mut request = Request { id_or_descriptor: after, ..Request::default() };
    // SAFETY: the request has no pointer.
    unsafe { bpf(PROG_GET_NEXT_ID, &mut request) }.map(|_| request.next_id_or_size)
}

fn open(command: libc::c_long, id: u32) -> Result<OwnedFd, Errno> {
    let mut request = Request { id_or_descriptor: id, ..Request::default() };
    // SAFETY: the request has no pointer, and its result is a new descriptor.
    unsafe { bpf(command, &mut request).map(|descriptor| OwnedFd::from_raw_fd(descriptor as i32)) }
}

/// # Safety
///
/// The pointers in `info` must lead to writable arrays of the sizes that it states.
unsafe fn describe(object: &OwnedFd, info: &mut [u8]) -> Result<(), Errno> {
    let mut request = Request {
        id_or_descriptor: object.as_raw_fd() as u32,
        next_id_or_size: info.len() as u32,
        info: info.as_mut_ptr().expose_provenance() as u64,
    };
    // SAFETY: `info` is writable, and the caller answers for its pointers.
    unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut request) }.map(drop)
}

pub fn program(id: u32, wants_types: &dyn Fn(u32) -> bool) -> Result<LoadedBpf, Errno> {
    // While it is held, neither the program nor its BTF can go.
    let held = open(PROG_GET_FD_BY_ID, id)?;
    // SAFETY: `fetch` points the struct into a buffer that it has sized by the struct's own counts.
    let program = Program::fetch(|info, _arrays| unsafe { describe(&held, info) })?;
    let types =
        Some(program.types_id()).filter(|&id| id != 0 && wants_types(id)).and_then(|id| types(id).ok());
    Ok(LoadedBpf { program, types })
}

fn types(id: u32) -> Result<Vec<u8>, Errno> {
    // `struct bpf_btf_info` starts with a pointer and a size.
    let (held, mut info) = (open(BTF_GET_FD_BY_ID, id)?, [0; 12]);
    // SAFETY: the size is zero.
    unsafe { describe(&held, &mut info)? };
    let [.., a, b, c, d] = info;
    let mut blob = vec![0u8; u32::from_ne_bytes([a, b, c, d]) as usize];
    info[..8].copy_from_slice(&(blob.as_mut_ptr().expose_provenance() as u64).to_ne_bytes());
    // SAFETY: the pointer is that of a buffer of the stated size.
    unsafe { describe(&held, &mut info)? };
    Ok(blob)
}
