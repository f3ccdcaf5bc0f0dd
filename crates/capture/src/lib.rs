//! Runs a plan of events: rings, the workload and initial process state.
