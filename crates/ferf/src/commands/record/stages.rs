//! What records pass through between the rings and the file: unwinding, waiting time and the build-id cache.

use std::time::SystemTime;

use ferf_abi::live::LiveStacks;
use ferf_abi::{Chunk, Event, Source};
use ferf_analysis::unwinding;
use ferf_capture::waiting::Ledger;
use ferf_capture::{Session, Target};
use ferf_host::Stop;

use super::keeper::{Keeper, WithRuntimes};
use super::series::Series;
use super::{Args, say, wall};

pub struct Stages {
    /// The events as the file describes them.
    pub events: Vec<Event>,
    /// The events as they are once unwound, if they are.
    unwound: Option<Vec<Event>>,
    live: Option<LiveStacks>,
    ledger: Option<Ledger>,
    keeper: Keeper,
    /// A time before the command started.
    began: SystemTime,
}

impl Stages {
    /// The session must not have started.
    pub fn new(
        args: &Args,
        session: &mut Session,
        target: &Target,
        is_traced: bool,
        kept_registers: u64,
    ) -> anyhow::Result<Self> {
        let mut keeper = Keeper::new(args, session)?;
        let live =
            if args.keep_stacks { None } else { session.observe_stacks(super::args::stack_pointer())? };
        let events = &session.description().events;
        let unwinds = !args.keep_stacks && events.iter().any(|event| event.attr.has_stack_copy());
        let unwound = unwinds.then(|| unwinding::stored_events(events, kept_registers));
        let events = unwound.clone().unwrap_or_else(|| events.to_vec());
        let ledger = args.wall.ledger(&events, target, args.switch_events);
        let events = ledger.as_ref().map_or(events, |ledger| ledger.events().to_vec());
        keeper.expect(&events, is_traced || args.buildid_all);
        Ok(Self { events, unwound, live, ledger, began: SystemTime::now(), keeper })
    }

    /// Moves the session's records to the recording. Returns the share of whole stacks, if it unwinds.
    pub fn copy(
        &mut self,
        session: &mut Session,
        recording: &mut Series<'_>,
        stop: &Stop,
    ) -> anyhow::Result<Option<f64>> {
        let (keeper, mut ledger) = (&mut self.keeper, self.ledger.as_mut());
        let search = keeper.search();
        let session = &mut WithRuntimes::new(session, self.began, ledger.is_some());
        let mut write = |records: &[u8], trace: &[u8]| {
            if !trace.is_empty() {
                return recording.write_trace(records, trace).inspect_err(|_| stop.raise());
            }
            let accounted = ledger.as_mut().map(|ledger| ledger.pass(records));
            let records = accounted.as_deref().unwrap_or(records);
            keeper.note(records);
            recording.write(records).inspect_err(|_| stop.raise())
        };
        let Some(stored) = &self.unwound else {
            let mut chunk = Chunk::default();
            while session.fill(&mut chunk)? {
                write(chunk.bytes(), &chunk.trace)?;
            }
            return Ok(None);
        };
        let summary = unwinding::run(
            session,
            &ferf_analysis::Options { search, ..Default::default() },
            stored,
            self.live.take(),
            |records| write(records, &[]),
        )?;
        ledger.map_or(Ok(()), |ledger| {
            let records = ledger.finish();
            keeper.note(&records);
            recording.write(&records)
        })?;
        let unwound = Some(summary.unwound_stacks()).filter(|&stacks| stacks > 0);
        let share = unwound.map(|stacks| summary.whole_stacks() as f64 / stacks as f64);
        summary.damage.map_or(Ok(share), |damage| Err(damage.into()))
    }

    /// Waits for the cache, and tells what the recording lacks.
    pub fn finish(self, args: &Args, session: &Session) {
        let mut totals = session.totals();
        if let Some(ledger) = &self.ledger {
            (totals.samples, totals.sample_times) = ledger.samples();
            wall::shortfall(ledger).iter().for_each(|line| say(args, line));
        }
        self.keeper.finish().inspect(|warning| say(args, &format!("ferf: {warning}")));
        super::trace::shortfall(&totals).inspect(|line| say(args, line));
        let lost = totals.lost();
        if lost > 0 {
            let remedy = ferf_views::notes::LOSS_REMEDY;
            let share = 100.0 * lost as f64 / (lost + totals.samples) as f64;
            say(args, &format!("ferf: lost {lost} samples ({share:.1}%); {remedy}"));
        }
    }
}
