//! Sentences about what a result lacks, why, and what to do about it.

use ferf_analysis::{Names, Profile, Summary, Unnamed};

use crate::digits::percent;

/// Things named for one reason, before the rest are only counted.
const NAMED: usize = 3;

/// What kept records from being read.
pub fn about_input(summary: &Summary) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(damage) = &summary.damage {
        notes.push(format!("The recording is damaged {damage}. What comes before is shown; copy or record it again for the rest."));
    }
    if let Some(first) = &summary.first_malformed {
        notes.push(format!(
            "{} records could not be read and were skipped; the first is {first}.",
            summary.malformed_records
        ));
    }
    if !summary.unknown_records.is_empty() {
        let counts =
            summary.unknown_records.iter().take(8).map(|(kind, count)| format!("{count} of type {kind}"));
        let total: u64 = summary.unknown_records.values().sum();
        notes.push(format!(
            "{total} records of unknown types were skipped ({}).",
            counts.collect::<Vec<_>>().join(", ")
        ));
    }
    if summary.overflowed_window {
        notes.push("Records are too far out of order to sort in memory, so some may be misplaced; record with a smaller -m.".into());
    }
    for (cause, count) in &summary.trace_gaps {
        notes.push(format!("The trace has {count} gap{} where {cause}.", if *count == 1 { "" } else { "s" }));
    }
    if summary.lost() > 0 {
        let share = percent(summary.lost(), summary.lost().saturating_add(summary.samples));
        notes
            .push(format!("{} samples ({share:.2}%) were lost in recording; {LOSS_REMEDY}.", summary.lost()));
    }
    notes
}

/// What to do about lost samples. A total can include samples that the kernel was too late to take, which no
/// size of ring saves, and a full ring says so only if it finds room again; so the cause cannot be told.
pub const LOSS_REMEDY: &str = "record with a larger -m or a lower -F";

/// Which samples lack names, and which stacks lack their outer frames.
pub fn about_profile(profile: &Profile, names: &Names) -> Vec<String> {
    let samples = profile.kept_samples();
    let mut causes: Vec<(Unnamed, Vec<String>, u64)> = Vec::new();
    for (cause, dso, weight) in names.unnamed(profile) {
        match causes.iter_mut().find(|(known, ..)| *known == cause) {
            Some((_, dsos, count)) => (dsos.push(dso.to_string()), *count += weight.samples).0,
            None => causes.push((cause, vec![dso.to_string()], weight.samples)),
        }
    }
    let mut notes = Vec::new();
    if !causes.is_empty() {
        notes.push(format!(
            "{} of the samples have no function name:",
            share(causes.iter().map(|(.., count)| count).sum(), samples)
        ));
    }
    for (cause, dsos, count) in causes {
        let dsos = some_of(&dsos);
        notes.push(format!("  {} in {dsos}: {}; {}.", share(count, samples), cause.reason(), cause.remedy()));
    }
    notes.extend(about_stacks(&profile.summary));
    notes
}

/// Which unwound stacks lack their outer frames.
pub fn about_stacks(summary: &Summary) -> Vec<String> {
    let stacks = summary.unwound_stacks();
    let heading =
        format!("{} of the stacks do not reach their root:", share(stacks - summary.whole_stacks(), stacks));
    let causes = summary.incomplete_stacks.iter().map(|(cause, count)| {
        format!("  {}: {}; {}.", share(*count, stacks), cause.reason(), cause.remedy())
    });
    (stacks > summary.whole_stacks()).then_some(heading).into_iter().chain(causes).collect()
}

/// The first few names, and the number of the rest.
pub fn some_of(names: &[String]) -> String {
    let (named, rest) = names.split_at(names.len().min(NAMED));
    if rest.is_empty() { named.join(", ") } else { format!("{} and {} more", named.join(", "), rest.len()) }
}

/// Never rounds something down to nothing.
fn share(part: u64, total: u64) -> String {
    let share = percent(part, total);
    if share < 0.005 { "Under 0.01%".into() } else { format!("{share:.2}%") }
}
