//! `record --resctrl`: readings of cache occupancy and memory bandwidth, among the samples.

use std::sync::Arc;
use std::time::Duration;

use ferf_abi::printable;
use ferf_capture::{Inbox, Session, Target};
use ferf_host::{Host, Stop};
use ferf_resctrl::{Layout, Mount, Sampler};

use super::{Args, say};
use crate::measured;
use crate::monitored::MonitorArgs;

#[derive(clap::Args, Clone, Debug)]
pub struct ResctrlArgs {
    /// Also record cache occupancy and memory bandwidth, once in this many milliseconds [default: 100]
    #[arg(long, value_name = "MS", num_args = 0..=1, require_equals = true, default_missing_value = "100")]
    #[arg(value_parser = measured::milliseconds, help_heading = "Cache and memory")]
    #[arg(conflicts_with_all = ["no_inherit", "per_thread"])]
    resctrl: Option<Duration>,
    #[command(flatten)]
    monitor: MonitorArgs,
}

impl ResctrlArgs {
    pub fn is_on(&self) -> bool {
        self.resctrl.is_some()
    }
}

/// The readings that are being taken. Dropping it restores every membership.
pub struct Readings {
    sampler: Sampler,
    inbox: Inbox,
}

impl Readings {
    /// If they were asked for. The session must not have started.
    pub fn start(
        host: &Arc<dyn Host>,
        args: &Args,
        session: &mut Session,
        target: &Target,
        stop: &Stop,
    ) -> anyhow::Result<Option<Self>> {
        let flags = &args.resctrl;
        flags.monitor.check(flags.is_on(), "--resctrl")?;
        let Some((interval, clock)) = flags.resctrl.zip(args.clock()) else { return Ok(None) };
        args.wall.refuse(&[("--resctrl", true)])?;
        let mount = Mount::find(host)?;
        let layout = Layout::new(&mount, &[])?;
        let mut monitor = flags.monitor.open(&(mount, layout), target, stop)?;
        tell(args, monitor.take_notices());
        let inbox = session.inbox();
        let sink = inbox.clone();
        let sampler = Sampler::start(monitor, interval, clock, move |records| sink.put(&records))?;
        Ok(Some(Self { sampler, inbox }))
    }

    /// Removes the groups, and returns the records that came too late for the session.
    pub fn finish(mut self, args: &Args) -> Vec<u8> {
        tell(args, self.sampler.finish());
        self.inbox.take()
    }
}

fn tell(args: &Args, notices: Vec<String>) {
    notices.iter().for_each(|notice| say(args, &format!("ferf: {}", printable(notice.as_bytes()))));
}
