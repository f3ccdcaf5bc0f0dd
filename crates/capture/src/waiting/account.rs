//! One thread's time. Each nanosecond from its start to its end is charged exactly once.

use ferf_abi::ThreadState::{self, Blocked, Preempted, Running, Unknown};
use foldhash::HashMap;

/// A call chain as the kernel writes it; empty if it is not known.
pub(super) type Chain = Vec<u64>;

/// Time that has yet to be written.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sum {
    pub nanoseconds: u64,
    /// When its last part ended.
    pub until: u64,
}

pub(super) struct Account {
    pub pid: i32,
    pub cpu: i32,
    /// The chain of the switch that the thread is making.
    pub leaving: Chain,
    pub sums: HashMap<(ThreadState, Chain), Sum>,
    /// `Unknown` stands for one state that has lasted since `entered`, which the next record may reveal.
    state: ThreadState,
    chain: Chain,
    entered: u64,
    charged_until: u64,
    /// Running time that no sample has taken.
    unsampled: u64,
}

impl Account {
    pub fn new(pid: i32, state: ThreadState, time: u64) -> Self {
        let (leaving, chain, sums) = Default::default();
        Self { pid, cpu: 0, leaving, sums, state, chain, entered: time, charged_until: time, unsampled: 0 }
    }

    /// Forgets the time before the recording began.
    pub fn begin(&mut self, time: u64) {
        self.sums.clear();
        (self.charged_until, self.unsampled) = (time, 0);
    }

    /// Gives up what was known, since records between these times were lost.
    pub fn doubt(&mut self, from: u64, time: u64) {
        self.charge(from);
        self.leaving.clear();
        self.expect(|_| false, time);
    }

    /// The thread leaves its CPU.
    pub fn switch_out(&mut self, is_preempted: bool, time: u64) {
        self.run_until(time);
        self.enter(if is_preempted { Preempted } else { Blocked }, time);
        std::mem::swap(&mut self.chain, &mut self.leaving);
    }

    pub fn blocked_for(&self, time: u64) -> u64 {
        if self.state == Blocked { time.saturating_sub(self.entered) } else { 0 }
    }

    /// The thread gets a CPU.
    pub fn switch_in(&mut self, time: u64) {
        self.expect(|state| state != Running, time);
        self.leaving.clear();
        self.enter(Running, time);
    }

    /// A look that began at `began` has just found the thread blocked. It counts if nothing happened meanwhile.
    pub fn found_blocked(&mut self, began: u64, chain: Chain) {
        if self.entered <= began && matches!(self.state, Blocked | Unknown) && self.chain.is_empty() {
            (self.state, self.chain) = (Blocked, chain);
        }
    }

    /// The thread is running. Returns the time that a sample stands for, given their usual distance.
    pub fn sample(&mut self, period: u64, time: u64) -> u64 {
        self.run_until(time);
        // A longer run has samples missing, in the kernel for instance, and is not all this one's.
        let share = if self.unsampled <= period.saturating_add(period / 2) { self.unsampled } else { period };
        self.unsampled -= share;
        share
    }

    /// The thread is running.
    pub fn run_until(&mut self, time: u64) {
        self.expect(|state| matches!(state, Running | Unknown), time);
        self.state = Running;
        self.charge(time);
    }

    /// Charges a wait if `piece` or more of it is owed, and all running time but `reserve`.
    pub fn settle(&mut self, time: u64, piece: u64, reserve: u64) {
        if self.state == Running || time.saturating_sub(self.charged_until) >= piece {
            self.charge(time);
        }
        let excess = self.unsampled.saturating_sub(reserve);
        self.unsampled -= excess;
        self.add((Running, Chain::new()), excess, time);
    }

    /// If the state is not one that the newest record allows, the time since the last one is unknown.
    fn expect(&mut self, is_possible: impl Fn(ThreadState) -> bool, time: u64) {
        if !is_possible(self.state) {
            self.state = Unknown;
            self.chain.clear();
            self.enter(Unknown, time);
        }
    }

    fn enter(&mut self, state: ThreadState, time: u64) {
        self.charge(time);
        self.chain.clear();
        (self.state, self.entered) = (state, time);
    }

    fn charge(&mut self, time: u64) {
        let nanoseconds = time.saturating_sub(self.charged_until);
        self.charged_until += nanoseconds;
        match self.state {
            Running => self.unsampled += nanoseconds,
            state => self.add((state, self.chain.clone()), nanoseconds, time),
        }
    }

    fn add(&mut self, key: (ThreadState, Chain), nanoseconds: u64, until: u64) {
        if nanoseconds > 0 {
            let sum = self.sums.entry(key).or_default();
            *sum = Sum { nanoseconds: sum.nanoseconds + nanoseconds, until };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn close(mut account: Account, time: u64) -> Vec<(&'static str, Chain, u64)> {
        account.settle(time, 0, 0);
        let mut sums: Vec<_> = account
            .sums
            .into_iter()
            .map(|((state, chain), sum)| (state.name(), chain, sum.nanoseconds))
            .collect();
        sums.sort();
        sums
    }

    #[test]
    fn a_look_counts_only_if_the_thread_stayed_blocked() {
        let mut account = Account::new(1, Running, 0);
        account.switch_out(false, 0);
        account.switch_in(10);
        account.switch_out(false, 11);
        account.found_blocked(9, vec![1]);
        account.switch_in(20);
        account.found_blocked(19, vec![2]);
        account.switch_out(false, 20);
        account.found_blocked(25, vec![3]);
        assert_eq!(
            close(account, 50),
            [("[blocked]", vec![], 19), ("[blocked]", vec![3], 30), ("[unsampled]", vec![], 1)]
        );
    }

    #[test]
    fn a_stack_does_not_outlast_a_loss() {
        let mut account = Account::new(1, Running, 0);
        account.leaving = vec![1];
        account.switch_out(false, 0);
        account.doubt(10, 15);
        account.found_blocked(20, vec![2]);
        let expected =
            [("[blocked]", vec![1], 10), ("[blocked]", vec![2], 35), ("[unknown state]", vec![], 5)];
        assert_eq!(close(account, 50), expected);
    }

    #[test]
    fn a_sample_does_not_take_the_time_of_missing_ones() {
        let mut account = Account::new(1, Running, 0);
        assert_eq!([account.sample(10, 12), account.sample(10, 112)], [12, 10]);
        assert_eq!(close(account, 112), [("[unsampled]", vec![], 90)]);
    }
}
