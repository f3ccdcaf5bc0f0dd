//! perf's `--control` protocol: commands from another program, and their acknowledgements.
#![allow(unsafe_code, reason = "an inherited descriptor is known only by its number")]

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, FromRawFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::str::FromStr;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{OFlags, fcntl_getfl};

use crate::{Errno, Stop};

/// perf sends the NUL too, and some clients read exactly five bytes.
const ACK: &[u8] = b"ack\n\0";
/// The rest of a longer line is dropped.
const LONGEST_COMMAND: usize = 4096;
/// A command with no line end is complete once nothing has followed it for this long.
const PAUSE: Duration = Duration::from_millis(50);

/// One end of a channel.
#[derive(Clone, Debug)]
enum End {
    Descriptor(i32),
    Fifo(String),
}

/// `fd:CTL[,ACK]` or `fifo:CTL[,ACK]`.
#[derive(Clone, Debug)]
pub struct Address {
    commands: End,
    acks: Option<End>,
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORMS: &str = "use fifo:PATH[,ACK_PATH] or fd:NUMBER[,ACK_NUMBER]";
        let (kind, ends) = text.split_once(':').ok_or(FORMS)?;
        let end = |text: &str| match kind {
            "fd" => text.parse().ok().filter(|&number| number >= 0).map(End::Descriptor).ok_or(FORMS),
            "fifo" if !text.is_empty() => Ok(End::Fifo(text.into())),
            _ => Err(FORMS),
        };
        let (commands, acks) = ends.split_once(',').unwrap_or((ends, ""));
        Ok(Self { commands: end(commands)?, acks: (!acks.is_empty()).then(|| end(acks)).transpose()? })
    }
}

impl End {
    /// A descriptor is copied, so that the measured command inherits the original and can use it too.
    fn open(&self, wrong_way: OFlags) -> io::Result<File> {
        match self {
            Self::Descriptor(number) => {
                // SAFETY: the call touches no memory, and fails on a number that is not open.
                let copy = unsafe { libc::fcntl(*number, libc::F_DUPFD_CLOEXEC, 0) };
                if copy < 0 {
                    let remedy = format!("open it first, as in 'exec {number}<>FIFO'");
                    return Err(io::Error::other(format!("descriptor {number} is not open; {remedy}")));
                }
                // SAFETY: the copy is new, and has no other owner.
                let file = unsafe { File::from_raw_fd(copy) };
                if fcntl_getfl(&file)? & OFlags::RWMODE == wrong_way {
                    let way = if wrong_way == OFlags::RDONLY { "writing" } else { "reading" };
                    return Err(io::Error::other(format!("descriptor {number} is not open for {way}")));
                }
                Ok(file)
            }
            Self::Fifo(path) if !fs::metadata(path).is_ok_and(|file| file.file_type().is_fifo()) => {
                Err(io::Error::other(format!("{path} is not a FIFO; make it with mkfifo")))
            }
            // Holding both ends lets the other program come and go.
            Self::Fifo(path) => (File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK))
                .open(path)
                .map_err(|error| io::Error::other(format!("{path}: {error}"))),
        }
    }
}

/// A copy of an inherited descriptor, which must be open for writing.
pub fn writer(number: i32) -> io::Result<File> {
    End::Descriptor(number).open(OFlags::RDONLY)
}

/// What the other program asks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// Start the event of this name, or all.
    Enable(Option<String>),
    /// Stop the event of this name, or all.
    Disable(Option<String>),
    /// List the events, with this flag of `evlist`.
    Evlist(Option<String>),
    /// Save what a flight recorder holds.
    Snapshot,
    /// End the measurement.
    Stop,
    /// Only acknowledge.
    Ping,
    /// A line that is none of these. perf does not acknowledge it.
    Unknown(String),
}

impl Request {
    fn parse(line: &str) -> Self {
        let (word, argument) =
            line.split_once(' ').map_or((line, None), |(word, rest)| (word, Some(rest.trim().into())));
        match word {
            "enable" => Self::Enable(argument),
            "disable" => Self::Disable(argument),
            "evlist" => Self::Evlist(argument),
            "snapshot" => Self::Snapshot,
            "stop" => Self::Stop,
            "ping" => Self::Ping,
            _ => Self::Unknown(line.into()),
        }
    }
}

/// An open channel.
pub struct Channel {
    commands: File,
    acks: Option<File>,
}

impl Channel {
    /// Opens it without waiting for the other program. Call this before opening anything else, which could
    /// take the number of a descriptor that the user forgot to open.
    pub fn open(address: &Address) -> io::Result<Self> {
        let open_acks = || address.acks.as_ref().map(|end| end.open(OFlags::RDONLY)).transpose();
        // The copy of one descriptor could likewise pass for the other.
        open_acks()?;
        Ok(Self { commands: address.commands.open(OFlags::WRONLY)?, acks: open_acks()? })
    }

    /// Passes each request to `obey` and then acknowledges it, until `stop` is raised or the channel closes.
    pub fn serve(mut self, stop: &Stop, mut obey: impl FnMut(&Request)) -> io::Result<()> {
        while let Some(line) = self.next_line(stop)? {
            let line = String::from_utf8_lossy(&line);
            if line.trim().is_empty() {
                continue;
            }
            let request = Request::parse(line.trim());
            obey(&request);
            if let Some(acks) = self.acks.as_mut().filter(|_| !matches!(request, Request::Unknown(_))) {
                // A client that does not read its acknowledgements must not hold up its commands.
                if is_ready(acks, PollFlags::OUT, stop, Some(Duration::ZERO))? {
                    let _ = acks.write(ACK);
                }
            }
        }
        Ok(())
    }

    /// Reads a byte at a time, so that what follows `stop` is left for the channel's next reader.
    fn next_line(&mut self, stop: &Stop) -> io::Result<Option<Vec<u8>>> {
        let (mut line, mut byte) = (Vec::new(), [0]);
        while !stop.is_raised() {
            if !is_ready(&self.commands, PollFlags::IN, stop, (!line.is_empty()).then_some(PAUSE))? {
                return Ok(Some(line));
            }
            match self.commands.read(&mut byte) {
                Ok(0) => return Ok(Some(line).filter(|line| !line.is_empty())),
                Ok(_) if matches!(byte, [b'\n' | 0]) => return Ok(Some(line)),
                Ok(_) if line.len() < LONGEST_COMMAND => line.extend(byte),
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                _ => {}
            }
        }
        Ok(None)
    }
}

/// Waits until the file is ready, `stop` is raised or the time is up.
fn is_ready(file: &File, wanted: PollFlags, stop: &Stop, timeout: Option<Duration>) -> io::Result<bool> {
    let watched = [(file.as_fd(), wanted), (stop.as_fd(), PollFlags::IN)];
    let mut polls = watched.map(|(fd, flags)| PollFd::from_borrowed_fd(fd, flags));
    let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
    loop {
        match poll(&mut polls, timeout.as_ref()) {
            Err(Errno::INTR) => {}
            result => return Ok(result.map(|_| !polls[0].revents().is_empty())?),
        }
    }
}
