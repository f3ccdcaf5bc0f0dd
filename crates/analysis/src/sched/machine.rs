//! The state of every thread and CPU, step by step.

use std::io;

use foldhash::HashMap;

use super::gaps::Gaps;
use super::steps::{Action, Named, Step};
use super::{Arrival, Happening, Moment, Thread, Turn};
use crate::timeline::unnamed_comm;

const RUNNABLE: char = 'R';

/// What is known of a thread's wait.
#[derive(Clone, Copy, Default)]
struct Waiting {
    /// When its last turn ended, and in what state.
    left: Option<(u64, char)>,
    runnable_since: Option<u64>,
    is_new: bool,
    is_named: bool,
}

#[derive(Clone, Copy)]
struct Running {
    thread: usize,
    since: u64,
    arrival: Arrival,
}

#[derive(Default)]
pub(super) struct Machine {
    pub threads: Vec<Thread>,
    pub gaps: Gaps,
    /// One for each thread.
    waits: Vec<Waiting>,
    /// The thread that has an id now; and, by its CPU, each idle task.
    by_id: HashMap<(i32, Option<i32>), usize>,
    running: HashMap<i32, Running>,
}

impl Machine {
    pub fn apply(
        &mut self,
        step: &Step,
        observe: &mut impl FnMut(&Moment<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let Step { time, cpu, .. } = *step;
        let (thread, happening) = match &step.action {
            Action::Switch { previous, next, state, callers } => {
                let thread = self.leaving(step, previous);
                let ran = self.running.get(&cpu).copied().filter(|running| running.thread == thread);
                let turn = Turn {
                    arrival: ran.map(|running| running.arrival).unwrap_or_default(),
                    run: ran.and_then(|running| self.gaps.measure(running.since, time)),
                    state: *state,
                    priority: previous.priority,
                    callers: callers.as_deref(),
                    next_comm: next.comm,
                };
                let waiting = &mut self.waits[thread];
                (waiting.left, waiting.is_new) = (Some((time, *state)), false);
                waiting.runnable_since = (*state == RUNNABLE).then_some(time);
                let Running { thread: next, arrival, .. } = self.arrive(step, next);
                (thread, Happening::Switch { turn, next: &self.threads[next], next_delay: arrival.delay })
            }
            Action::Wake(task) => {
                let (thread, by) = (self.named(task, cpu), self.current(step));
                let waiting = &mut self.waits[thread];
                // After a loss, this may not be the wait that was seen to begin.
                let earlier =
                    waiting.runnable_since.filter(|&since| self.gaps.measure(since, time).is_some());
                waiting.runnable_since = earlier.or(waiting.runnable_since.is_none().then_some(time));
                (thread, Happening::Wake { by: &self.threads[by] })
            }
            &Action::Migrate { ref task, from, to } => {
                let (thread, by) = (self.named(task, cpu), self.current(step));
                (thread, Happening::Migrate { by: &self.threads[by], from, to })
            }
            Action::Runtime { task, nanoseconds } => {
                (self.named(task, cpu), Happening::Runtime(*nanoseconds))
            }
            Action::Lost(count) => (self.find(0, cpu), Happening::Lost(*count)),
            Action::Rename(_) | Action::Fork { .. } => {
                self.describe(step);
                return Ok(());
            }
        };
        observe(&Moment { time, cpu, thread: &self.threads[thread], happening })
    }

    fn find(&mut self, tid: i32, cpu: i32) -> usize {
        *self.by_id.entry((tid, (tid == 0).then_some(cpu))).or_insert_with(|| {
            let comm = if tid == 0 { "swapper".into() } else { unnamed_comm(tid).into() };
            self.threads.push(Thread { index: self.threads.len(), tid, pid: None, parent: None, comm });
            self.waits.push(Waiting { is_named: tid == 0, ..Waiting::default() });
            self.threads.len() - 1
        })
    }

    fn named(&mut self, task: &Named, cpu: i32) -> usize {
        let thread = self.find(task.tid, cpu);
        if !std::mem::replace(&mut self.waits[thread].is_named, true) {
            self.threads[thread].comm = task.comm.printable();
        }
        thread
    }

    /// The thread that an event interrupted. One that is exiting has no ids, and only its CPU tells.
    fn current(&mut self, step: &Step) -> usize {
        let on_cpu = self.running.get(&step.cpu).filter(|_| step.tid < 0).map(|running| running.thread);
        on_cpu.unwrap_or_else(|| self.find(step.tid, step.cpu))
    }

    fn leaving(&mut self, step: &Step, task: &Named) -> usize {
        let index = self.named(task, step.cpu);
        let thread = &mut self.threads[index];
        if step.tid == task.tid {
            thread.pid = Some(step.pid).filter(|&pid| pid > 0).or(thread.pid);
        } else if step.tid >= 0 && task.tid != 0 {
            // The recorder was in a pid namespace, and its records of this id are about another thread.
            (thread.comm, thread.pid, thread.parent) = (task.comm.printable(), None, None);
        }
        index
    }

    fn arrive(&mut self, step: &Step, task: &Named) -> Running {
        let thread = self.named(task, step.cpu);
        let waiting = &mut self.waits[thread];
        let since = |start| self.gaps.measure(start, step.time);
        let (left, delay) = (waiting.left.take(), waiting.runnable_since.take().and_then(since));
        let arrival = Arrival {
            wait: if std::mem::take(&mut waiting.is_new) {
                delay.and(Some(0))
            } else {
                left.and_then(|(time, _)| since(time))
            },
            delay,
            last_state: left.map(|(_, state)| state),
            priority: Some(task.priority),
        };
        let running = Running { thread, since: step.time, arrival };
        self.running.insert(step.cpu, running);
        running
    }

    /// Applies a record of a name or of a fork.
    fn describe(&mut self, step: &Step) {
        if step.tid == 0 {
            return;
        }
        if let Action::Fork { is_new: true, .. } = step.action {
            self.by_id.remove(&(step.tid, None));
        }
        let index = self.find(step.tid, step.cpu);
        self.threads[index].pid = Some(step.pid);
        match step.action {
            Action::Rename(ref comm) => {
                (self.threads[index].comm, self.waits[index].is_named) = (comm.clone(), true)
            }
            Action::Fork { parent, parent_thread, is_new } => {
                self.threads[index].parent = Some(if step.pid == step.tid { parent } else { step.pid });
                self.waits[index].is_new = is_new;
                let forker = self.find(parent_thread, step.cpu);
                if is_new && self.waits[forker].is_named {
                    self.threads[index].comm = self.threads[forker].comm.clone();
                    self.waits[index].is_named = true;
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn task(tid: i32) -> Named {
        Named { tid, comm: Default::default(), priority: 120 }
    }

    fn step(time: u64, cpu: i32, action: Action) -> Step {
        Step { time, cpu, pid: -1, tid: -1, action }
    }

    fn switch(time: u64, cpu: i32, from: i32, to: i32) -> Step {
        step(time, cpu, Action::Switch { previous: task(from), next: task(to), state: 'S', callers: None })
    }

    /// The wait, the delay and the length of each of task 7's turns.
    fn turns(steps: &[Step]) -> Vec<[Option<u64>; 3]> {
        let (mut machine, mut turns) =
            (Machine { gaps: Gaps::among(steps), ..Machine::default() }, Vec::new());
        let mut observe = |moment: &Moment<'_>| {
            if let (7, Happening::Switch { turn, .. }) = (moment.thread.tid, moment.happening) {
                turns.push([turn.arrival.wait, turn.arrival.delay, turn.run]);
            }
            Ok(())
        };
        steps.iter().for_each(|step| machine.apply(step, &mut observe).unwrap());
        turns
    }

    #[test]
    fn a_loss_on_another_cpu_hides_the_times_that_span_it() {
        let wake = |time| step(time, 0, Action::Wake(task(7)));
        let mut steps = vec![
            switch(10, 0, 7, 0),
            wake(20),
            switch(21, 1, 0, 8),
            switch(22, 1, 8, 0),
            switch(50, 0, 0, 7),
            switch(55, 0, 7, 0),
            wake(70),
            switch(73, 0, 0, 7),
            switch(80, 0, 7, 0),
        ];
        assert_eq!(turns(&steps), [[None; 3], [Some(40), Some(30), Some(5)], [Some(18), Some(3), Some(7)]]);
        // Task 7 may have run on CPU 1 at any time until 60, which is told only after its turn on CPU 0.
        steps.insert(6, step(60, 1, Action::Lost(4)));
        assert_eq!(turns(&steps), [[None; 3], [None; 3], [None, Some(3), Some(7)]]);
    }
}
