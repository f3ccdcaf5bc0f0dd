//! Threads that decode a ring's pieces ahead of the sequencer, and no further than a bounded queue allows.
//!
//! They are not the pool's workers, which wait for the sequencer's lock while it waits for them.

use std::io;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use ferf_intel_pt::Decoder;

use super::Tracer;
use super::code::Program;
use super::cutter::Cutter;
use super::steps::{Step, Stepper};
use super::survey::Ring;
use crate::pipeline::lock;
use crate::timeline::Timeline;

/// The blocks of steps that may wait for each piece. With several lanes that must be most of a piece, or
/// they would only take turns.
const BLOCKS_AHEAD: [usize; 2] = [2, 24];

type Blocks = Receiver<Vec<Step>>;

/// One ring's steps, in order. Its threads end when it is dropped.
pub(super) struct Feed {
    pieces: Receiver<io::Result<Blocks>>,
    piece: Option<Blocks>,
    lanes: Vec<JoinHandle<()>>,
}

impl Feed {
    pub fn start(
        tracer: &Arc<Tracer>,
        ring: &Arc<Ring>,
        timeline: &Arc<Timeline>,
        lanes: usize,
    ) -> io::Result<Self> {
        let (sender, pieces) = sync_channel(lanes);
        let cutter = Arc::new(Mutex::new((Cutter::new(tracer.clone(), ring.clone()), sender)));
        let start = |_| {
            let (cutter, tracer, ring, timeline) =
                (cutter.clone(), tracer.clone(), ring.clone(), timeline.clone());
            let room = BLOCKS_AHEAD[usize::from(lanes > 1)];
            let lane = move || decode(&cutter, Program::new(&tracer, &ring, &timeline), room);
            std::thread::Builder::new().name("ferf-decoder".into()).spawn(lane)
        };
        Ok(Self { pieces, piece: None, lanes: (0..lanes).map(start).collect::<io::Result<_>>()? })
    }

    /// The next steps, or none at the end.
    pub fn next(&mut self) -> io::Result<Option<Vec<Step>>> {
        loop {
            if let Some(block) = self.piece.as_ref().and_then(|piece| piece.recv().ok()) {
                return Ok(Some(block));
            }
            let Ok(piece) = self.pieces.recv() else { break };
            self.piece = Some(piece?);
        }
        if let Some(panic) = self.lanes.drain(..).find_map(|lane| lane.join().err()) {
            std::panic::resume_unwind(panic);
        }
        Ok(None)
    }
}

fn decode(cutter: &Mutex<(Cutter, SyncSender<io::Result<Blocks>>)>, mut program: Program<'_>, room: usize) {
    let mut decoder = Decoder::default();
    // A piece's place in the order is taken under the same lock as the piece.
    let next = || {
        let ((cutter, order), (sender, blocks)) = (&mut *lock(cutter), sync_channel(room));
        match cutter.next().transpose()? {
            Ok(piece) => order.send(Ok(blocks)).ok().map(|()| (piece, sender)),
            Err(error) => order.send(Err(error)).ok().and(None),
        }
    };
    while let Some((piece, sender)) = next() {
        let mut stepper = Stepper::new(&mut program, &piece, sender);
        decoder.decode(&piece.config, &piece.bytes, piece.range.clone(), &mut stepper);
        stepper.finish();
    }
}
