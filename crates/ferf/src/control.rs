//! `--control`: lets another program start, stop and end a measurement.

use std::io::{self, Write};
use std::sync::atomic::Ordering;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Context;
use ferf_abi::{Event, printable};
use ferf_capture::{Cuts, Remote};
use ferf_host::channel::{Address, Channel, Request};
use ferf_host::{Control, Stop};
use ferf_perfdata::Features;
use ferf_views::raw::{EventDetail, write_events};

#[derive(clap::Args, Clone, Debug)]
pub struct ControlArgs {
    /// Obey enable, disable, evlist, ping, snapshot and stop from fifo:CTL[,ACK] or fd:CTL[,ACK]
    #[arg(long, value_name = "CHANNEL", help_heading = "Control")]
    control: Option<Address>,
}

impl ControlArgs {
    pub fn is_wanted(&self) -> bool {
        self.control.is_some()
    }

    pub fn check_delay(&self, delay: Duration) -> anyhow::Result<()> {
        anyhow::ensure!(
            delay != Duration::MAX || self.is_wanted(),
            "-D -1 waits for an enable command, so it needs --control"
        );
        Ok(())
    }

    /// Call this before opening anything else.
    pub fn open(&self) -> anyhow::Result<Option<Channel>> {
        self.control.as_ref().map(Channel::open).transpose().context("cannot use --control")
    }
}

/// The measurement that requests act on.
pub struct Controlled {
    pub remote: Remote,
    pub events: Vec<Event>,
    pub features: Features,
    pub cuts: Cuts,
    pub stop: Stop,
    pub is_quiet: bool,
}

/// The thread that serves a channel. Dropping it ends the measurement, once the last request is answered.
pub struct Listener(Stop, Option<JoinHandle<()>>);

impl Drop for Listener {
    fn drop(&mut self) {
        self.0.raise();
        self.1.take().map(JoinHandle::join);
    }
}

impl Controlled {
    pub fn listen(self, channel: Channel) -> io::Result<Listener> {
        let stop = self.stop.clone();
        let serve = move || {
            if let Err(error) = channel.serve(&self.stop, |request| self.obey(request)) {
                complain(&format!("cannot read the control channel: {error}"));
            }
        };
        Ok(Listener(stop, Some(thread::Builder::new().name("ferf-control".into()).spawn(serve)?)))
    }

    fn obey(&self, request: &Request) {
        match request {
            Request::Enable(name) => self.switch(name.as_deref(), Control::Enable, "enabled"),
            Request::Disable(name) => self.switch(name.as_deref(), Control::Disable, "disabled"),
            Request::Evlist(flag) => self.list(flag.as_deref()),
            Request::Snapshot => self.cuts.is_requested.store(true, Ordering::SeqCst),
            Request::Stop => self.stop.raise(),
            Request::Ping => {}
            Request::Unknown(line) => complain(&format!(
                "'{line}' is not a control command; use enable, disable, evlist, ping, snapshot or stop"
            )),
        }
    }

    fn switch(&self, name: Option<&str>, request: Control, state: &str) {
        match (self.remote.control(name, request), name) {
            (Err(errno), _) => complain(&format!("the events cannot be {state}: {}", io::Error::from(errno))),
            (Ok(false), _) => {
                complain(&format!("no event is called '{}'; evlist names them", name.unwrap_or_default()))
            }
            _ if self.is_quiet => {}
            (_, Some(name)) => _ = writeln!(io::stderr(), "Event {} {state}", printable(name.as_bytes())),
            (_, None) => _ = writeln!(io::stderr(), "Events {state}"),
        }
    }

    fn list(&self, flag: Option<&str>) {
        let detail = match flag {
            None => EventDetail::None,
            Some("-v") => EventDetail::Attr,
            Some("-g") => EventDetail::Group,
            Some("-F") => EventDetail::Rate,
            Some(_) => return complain("the control command evlist takes -v, -g or -F"),
        };
        let _ = write_events(&mut io::stderr().lock(), &self.events, &self.features, detail, false);
    }
}

fn complain(line: &str) {
    crate::output::warn([printable(line.as_bytes()).into()]);
}
