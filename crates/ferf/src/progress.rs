//! A line on the terminal that shows how far long work has come.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ferf_analysis::Options;

/// Work that ends sooner shows nothing.
const FIRST_DRAW: Duration = Duration::from_millis(500);
const REDRAW: Duration = Duration::from_millis(100);

/// Shows the progress of the analysis that uses some options, and erases it when dropped.
pub struct Progress {
    drawer: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Progress {
    /// Does nothing unless standard error is a terminal.
    pub fn show(options: &mut Options) -> Self {
        if !io::stderr().is_terminal() {
            return Self { drawer: None };
        }
        let percent = Arc::new(AtomicU32::new(0));
        let reported = percent.clone();
        options.progress =
            Some(Arc::new(move |share| reported.store((100.0 * share) as u32, Ordering::Relaxed)));
        let (stop, stopped) = mpsc::channel();
        let draw = move || {
            let mut spinner = ['|', '/', '-', '\\'].into_iter().cycle();
            let mut pause = FIRST_DRAW;
            while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                let stage = match percent.load(Ordering::Relaxed) {
                    0 => "Reading".into(),
                    100.. => "Naming".into(),
                    percent => format!("Reading, {percent}%"),
                };
                let _ = write!(io::stderr(), "\r{} {stage}\x1b[K", spinner.next().unwrap_or(' '));
                pause = REDRAW;
            }
            if pause == REDRAW {
                let _ = write!(io::stderr(), "\r\x1b[K");
            }
        };
        Self { drawer: thread::Builder::new().spawn(draw).ok().map(|thread| (stop, thread)) }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.drawer.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
