//! Asks the scheduler to let a thread that works in short bursts run as soon as it wakes.
#![allow(unsafe_code, reason = "sched_getattr and sched_setattr have no safe wrapper")]

/// The shortest turn that the kernel grants, in nanoseconds.
const SHORTEST_TURN: u64 = 100_000;

/// Gives the calling thread short turns, which puts it ahead of threads with longer ones and leaves its share
/// of the CPU as it is. It needs no privilege. Kernels before 6.12 ignore it.
pub fn wake_punctually() {
    let size = size_of::<libc::sched_attr>();
    // SAFETY: zeros are a valid sched_attr, and both calls keep within its size.
    unsafe {
        let mut attr: libc::sched_attr = std::mem::zeroed();
        let is_known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size, 0) == 0;
        if is_known && attr.sched_policy == libc::SCHED_OTHER as u32 {
            attr.sched_runtime = SHORTEST_TURN;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0);
        }
    }
}
