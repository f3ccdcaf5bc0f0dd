//! Calls and their results as text, in the notation of `perf trace`.

use std::io::{self, Write};
use std::sync::OnceLock;

use ferf_abi::write_printable;

use crate::table::Kind;
use crate::{Descriptors, Table};

// These are the same on every architecture that has a table.
pub(crate) const AT_FDCWD: i32 = -100;
pub(crate) const O_TMPFILE: u64 = 0x40_0000;
const O_CREAT: u64 = 0x40;
const MAP_ANONYMOUS: u64 = 0x20;
/// From here on, errors are the kernel's own, which programs never see.
const FIRST_INTERNAL_ERRNO: u16 = 512;

/// What is known of a call beyond its registers.
#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    /// What its pointers to text led to, newest last.
    pub strings: &'a [(u64, Vec<u8>)],
    /// Its process's open files.
    pub descriptors: &'a Descriptors,
}

/// The newest text that was found at `address`.
pub(crate) fn text_at(strings: &[(u64, Vec<u8>)], address: u64) -> Option<&[u8]> {
    strings.iter().rfind(|(at, _)| *at == address).map(|(_, text)| &text[..])
}

pub(crate) fn decimal(out: &mut Vec<u8>, value: impl itoa::Integer) {
    out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
}

pub(crate) fn hex(out: &mut Vec<u8>, value: u64) {
    let _ = write!(out, "{value:#x}");
}

/// The error that a result stands for.
#[inline]
pub fn errno_of(result: i64) -> Option<u16> {
    (-4095..0).contains(&result).then(|| -result as u16)
}

/// Such as `ENOENT`.
pub fn errno_name(errno: u16) -> Option<&'static str> {
    syscalls::Errno::new(errno.into()).name()
}

fn errno_text(errno: u16) -> Option<&'static str> {
    static TEXTS: OnceLock<Vec<String>> = OnceLock::new();
    if errno >= FIRST_INTERNAL_ERRNO {
        return syscalls::Errno::new(errno.into()).description();
    }
    let text = |errno: u16| {
        io::Error::from_raw_os_error(errno.into()).to_string().replace(&format!(" (os error {errno})"), "")
    };
    Some(&TEXTS.get_or_init(|| (0..FIRST_INTERNAL_ERRNO).map(text).collect())[usize::from(errno)])
}

impl Table {
    /// Appends a call's name, or else `syscall_NUMBER`.
    pub fn write_name(&self, number: i64, out: &mut Vec<u8>) {
        match self.call(number) {
            Some(call) => out.extend_from_slice(call.name.as_bytes()),
            None => _ = write!(out, "syscall_{number}"),
        }
    }

    /// Appends `name(argument: value, ...)`. As in perf, a zero that has no meaning of its own is left out.
    pub fn write_call(&self, number: i64, values: &[u64; 6], around: Surroundings<'_>, out: &mut Vec<u8>) {
        self.write_name(number, out);
        out.push(b'(');
        let start = out.len();
        let known = self.call(number).and_then(|call| call.arguments.as_deref());
        let split = known.and_then(|known| known.iter().position(|(_, kind)| *kind == Kind::Wide));
        let raw_from = if known.is_none() { Some(0) } else { split.filter(|_| self.is_32_bit) };
        let named = &known.unwrap_or_default()[..raw_from.or(known.map(<[_]>::len)).unwrap_or(0)];
        let raw = ["arg0", "arg1", "arg2", "arg3", "arg4", "arg5"].map(|name| (name, Kind::Hex));
        let mut previous = 0;
        for ((name, kind), value) in named.iter().chain(&raw[raw_from.unwrap_or(6)..]).zip(values) {
            let value = self.unsigned(*value);
            if let Some(kind) = self.shown_as(*kind, value, previous) {
                if out.len() > start {
                    out.extend_from_slice(b", ");
                }
                out.extend_from_slice(name.as_bytes());
                out.extend_from_slice(b": ");
                self.write_value(kind, value, around, out);
            }
            previous = value;
        }
        out.push(b')');
    }

    /// Settles the kinds that depend on the argument before. `None` if there is nothing to show.
    fn shown_as(&self, kind: Kind, value: u64, previous: u64) -> Option<Kind> {
        let is = |set, name| self.constant(set, name) == Some(previous as u32);
        let is_any = |names: &[&'static str]| names.iter().any(|name| is("fcntl", name));
        let kind = match kind {
            Kind::MappedFd => return (previous & MAP_ANONYMOUS == 0).then_some(Kind::Fd),
            Kind::CreationMode => return (previous & (O_CREAT | O_TMPFILE) != 0).then_some(Kind::Mode),
            Kind::SocketOption if is("level", "SOCKET") => self.kind("socket_option"),
            Kind::SocketOption if is("level", "TCP") => self.kind("tcp_option"),
            Kind::SocketOption => Kind::Int,
            Kind::FcntlArgument if is_any(&["GETFD", "GETFL", "GETPIPE_SZ", "GET_SEALS"]) => return None,
            Kind::FcntlArgument if is_any(&["DUPFD", "DUPFD_CLOEXEC", "SETPIPE_SZ", "SETOWN"]) => Kind::Id,
            Kind::FcntlArgument if is_any(&["SETFD"]) => self.kind("descriptor"),
            Kind::FcntlArgument if is_any(&["SETFL"]) => self.kind("open"),
            _ => kind,
        };
        let is_shown = match kind {
            Kind::Id | Kind::Fd | Kind::Dirfd | Kind::Mode => true,
            Kind::Set(set) => value as u32 != 0 || self.sets[set].1.names_zero(),
            Kind::Bits | Kind::Int | Kind::Uint => value as u32 != 0,
            _ => value != 0,
        };
        is_shown.then_some(kind)
    }

    fn write_value(&self, kind: Kind, value: u64, around: Surroundings<'_>, out: &mut Vec<u8>) {
        match kind {
            Kind::Dirfd if value as i32 == AT_FDCWD => out.extend_from_slice(b"CWD"),
            Kind::Fd | Kind::Dirfd => {
                decimal(out, value as i32);
                if let Some(path) = around.descriptors.path(value as i32) {
                    out.push(b'<');
                    write_printable(out, path);
                    out.push(b'>');
                }
            }
            Kind::Text => match text_at(around.strings, value) {
                Some(text) => write_quoted(text, out),
                None => hex(out, value),
            },
            Kind::Set(set) => self.sets[set].1.write(value as u32, out),
            _ => self.write_number(kind, value, out),
        }
    }

    fn write_number(&self, kind: Kind, value: u64, out: &mut Vec<u8>) {
        match kind {
            Kind::Int | Kind::Id => decimal(out, value as i32),
            Kind::Uint => decimal(out, value as u32),
            Kind::Long | Kind::Wide | Kind::Ready => decimal(out, self.signed(value)),
            Kind::Ulong => decimal(out, value),
            Kind::Mode => _ = write!(out, "0{:02o}", value as u16),
            Kind::Bits => hex(out, u64::from(value as u32)),
            _ => hex(out, value),
        }
    }

    /// Appends what a call returned; for a failure, -1 and the error.
    pub fn write_result(&self, number: i64, result: i64, out: &mut Vec<u8>) {
        let call = self.call(number);
        if let Some(errno) = errno_of(result) {
            let _ = match errno_name(errno).zip(errno_text(errno)) {
                Some((name, text)) => write!(out, "-1 {name} ({text})"),
                None => write!(out, "-1 (errno {errno})"),
            };
            return;
        }
        let kind = call.map_or(Kind::Long, |call| call.result);
        self.write_number(kind, self.unsigned(result as u64), out);
        if kind == Kind::Ready && result == 0 {
            out.extend_from_slice(b" (Timeout)");
        }
    }
}

fn write_quoted(text: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    for piece in text.split_inclusive(|byte| b"\"\\".contains(byte)) {
        let (plain, special) = piece.split_at(piece.len() - usize::from(matches!(piece, [.., b'"' | b'\\'])));
        write_printable(out, plain);
        out.extend(special.iter().flat_map(|&byte| [b'\\', byte]));
    }
    out.push(b'"');
}
