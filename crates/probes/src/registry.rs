//! The kernel's lists of probes, in tracefs.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use ferf_host::{CommandFile, Errno, Host, Sweeper, Tracefs};

use crate::definitions::describe;
use crate::names::path;
use crate::syntax::number;
use crate::{Error, Limits, Probe, Result, Subject, error};

/// One place of an event that the kernel has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Installed {
    /// Its group.
    pub group: String,
    /// Its event.
    pub event: String,
    /// Its binary; `None` in the kernel.
    pub file: Option<PathBuf>,
    is_return: bool,
    place: String,
    fields: Vec<String>,
}

impl Installed {
    fn parse(line: &str, is_user: bool) -> Option<Self> {
        let mut words = line.split_ascii_whitespace();
        let ((kind, name), place) = (words.next()?.split_once(':')?, words.next()?);
        let (group, event) = name.split_once('/')?;
        let (file, place) = if is_user {
            place.rsplit_once(':').map(|(file, place)| (Some(file.into()), place))?
        } else {
            (None, place)
        };
        let fields = words.filter_map(|field| field.split('=').next()).map(Into::into).collect();
        Some(Self {
            group: group.into(),
            event: event.into(),
            file,
            is_return: kind.starts_with('r'),
            place: place.into(),
            fields,
        })
    }

    /// Where it is and what it records, by the function and line that its file or kernel has there now.
    pub fn describe(&self, subject: Option<&Subject>) -> String {
        let suffix = if self.is_return { "%return" } else { "" };
        let point = subject.and_then(|subject| self.point(subject, suffix));
        describe(
            &point.unwrap_or_else(|| format!("{}{suffix}", self.place)),
            self.file.as_ref(),
            &self.fields,
        )
    }

    fn point(&self, subject: &Subject, suffix: &str) -> Option<String> {
        let (address, offset) = if self.file.is_some() {
            let offset = number(self.place.split('(').next()?)?;
            (subject.image().ok()?.address_of_offset(offset)?, offset)
        } else {
            let (name, distance) = self.place.split_once('+').unwrap_or((&self.place, "0"));
            let address = subject.address_of(name)?.checked_add(number(distance)?)?;
            (address, address)
        };
        let by_line = || {
            let function = subject.entries()?.instances_at(address).into_iter().next()?;
            let line = if address == function.entry {
                0
            } else {
                subject.binary.source(offset).pop()?.line?.checked_sub(function.line)?
            };
            let line = if line == 0 { String::new() } else { format!(":{line}") };
            Some(format!("{}{line}{suffix}@{}", path(&function.shown), function.file?))
        };
        by_line().or_else(|| {
            let function = subject.function_at(address)?;
            let distance = Some(address - function.address).filter(|&it| it > 0).map(|it| format!("+{it}"));
            Some(format!("{}{}{suffix}", path(&function.shown), distance.unwrap_or_default()))
        })
    }

    /// Its binary, or the kernel.
    pub fn subject(&self, host: &dyn Host) -> Option<Subject> {
        match &self.file {
            Some(path) => Subject::file(path, Limits::default()).ok(),
            None => Subject::kernel(host, None, false, Limits::default()).ok(),
        }
    }
}

/// The probes of the running kernel.
pub struct Registry<'a> {
    host: &'a dyn Host,
    tracefs: Tracefs,
}

fn list_name(is_user: bool) -> &'static str {
    if is_user { "uprobe_events" } else { "kprobe_events" }
}

fn removal(group: &str, event: &str) -> String {
    format!("-:{group}/{event}")
}

impl<'a> Registry<'a> {
    /// Finds tracefs.
    pub fn open(host: &'a dyn Host) -> Result<Self> {
        Ok(Self { host, tracefs: Tracefs::find(host).map_err(|cause| error!("{cause}"))? })
    }

    /// Every probe, the kernel's first.
    pub fn installed(&self) -> Result<Vec<Installed>> {
        let mut found = Vec::new();
        for is_user in [false, true] {
            match self.host.read(&self.tracefs.path(list_name(is_user))) {
                Ok(text) => found.extend(
                    String::from_utf8_lossy(&text).lines().filter_map(|line| Installed::parse(line, is_user)),
                ),
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                Err(cause) => {
                    return Err(error!("cannot read {}: {cause}; run ferf as root", list_name(is_user)));
                }
            }
        }
        Ok(found)
    }

    /// Whether the kernel has an event of any kind by this name.
    pub fn has(&self, group: &str, event: &str) -> bool {
        self.host.list(&self.tracefs.path(&format!("events/{group}/{event}"))).is_ok()
    }

    fn commands(&self, is_user: bool) -> Result<CommandFile> {
        let (name, option) = if is_user { ("uprobes", "UPROBE") } else { ("kprobes", "KPROBE") };
        CommandFile::open(&self.tracefs.path(list_name(is_user))).map_err(|errno| match errno {
            Errno::NOENT => error!(
                "this kernel has no {name}, which need CONFIG_{option}_EVENTS{}",
                if is_user { "" } else { "; to probe a program, name it with -x" }
            ),
            errno => {
                error!("cannot change {}: {}; run ferf as root", list_name(is_user), io::Error::from(errno))
            }
        })
    }

    /// Adds all the events or none. Their names must be free, or their places would join another event.
    pub fn add(&self, probes: &[Probe]) -> Result<()> {
        if let Some(path) = probes.iter().flat_map(|probe| &probe.file).find(|path| !is_one_word(path)) {
            return Err(error!(
                "the kernel takes no path with a space, a # or other than UTF-8; make a hard link to {}",
                path.display()
            ));
        }
        for (index, probe) in probes.iter().enumerate() {
            let file = self.commands(probe.file.is_some())?;
            let added = probe
                .lines()
                .iter()
                .try_for_each(|line| file.send(line).map_err(|errno| self.refusal(line, errno)));
            if added.is_err() {
                for earlier in &probes[..=index] {
                    let _ =
                        self.commands(earlier.file.is_some())?.send(&removal(&earlier.group, &earlier.event));
                }
                return added;
            }
        }
        Ok(())
    }

    /// The kernel logs what it dislikes in a command: the reason, then the command, then a caret.
    fn refusal(&self, line: &str, errno: Errno) -> Error {
        let log = self.host.text(&self.tracefs.path("error_log")).unwrap_or_default();
        let log: Vec<_> = log.lines().collect();
        let logged = log.windows(2).rfind(|pair| pair[1].trim().strip_prefix("Command: ") == Some(line));
        let reason = logged.and_then(|pair| Some(pair[0].split_once("error: ")?.1.to_owned()));
        error!(
            "the kernel refuses '{line}': {}",
            reason.unwrap_or_else(|| io::Error::from(errno).to_string())
        )
    }

    /// Removes an event from all its places.
    pub fn remove(&self, probe: &Installed) -> Result<()> {
        let Installed { group, event, .. } = probe;
        self.commands(probe.file.is_some())?.send(&removal(group, event)).map_err(|errno| match errno {
            Errno::BUSY => error!("{group}:{event} is in use; stop what records it"),
            errno => error!("cannot remove {group}:{event}: {}", io::Error::from(errno)),
        })
    }

    /// Adds uprobes under a group that is this process's own, until the result is dropped or the process dies.
    pub fn add_temporary(&self, probes: &mut [Probe]) -> Result<Temporary> {
        let namespace = fs::metadata("/proc/self/ns/pid").map_or(0, |file| file.ino());
        let (prefix, pid) = (format!("ferf_{namespace}_"), std::process::id().to_string());
        // These are left only if their sweeper was killed too.
        let is_orphan = |owner: &str| owner == pid || self.host.list(&format!("/proc/{owner}")).is_err();
        for orphan in
            self.installed()?.iter().filter(|it| it.group.strip_prefix(&prefix).is_some_and(is_orphan))
        {
            let _ = self.remove(orphan);
        }
        let mut held = Vec::new();
        for probe in &mut *probes {
            probe.group = format!("{prefix}{pid}");
            if let Some(path) = probe.file.as_mut().filter(|path| !is_one_word(path)) {
                let file =
                    File::open(&*path).map_err(|cause| error!("cannot open {}: {cause}", path.display()))?;
                *path = format!("/proc/self/fd/{}", file.as_raw_fd()).into();
                held.push(file);
            }
        }
        let removals = probes.iter().map(|probe| removal(&probe.group, &probe.event)).collect();
        let sweeper = Sweeper::start(self.commands(true)?, removals)
            .map_err(|cause| error!("cannot start the process that removes the probes: {cause}"))?;
        self.add(probes).map(|()| Temporary { _sweeper: sweeper })
    }
}

fn is_one_word(path: &std::path::Path) -> bool {
    path.to_str().is_some_and(|text| !text.contains(|it: char| it.is_whitespace() || it == '#'))
}

/// Probes that are removed when this is dropped, which should be after their events are closed.
pub struct Temporary {
    _sweeper: Sweeper,
}
