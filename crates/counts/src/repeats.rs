//! The mean of several runs, and how far it can be trusted.

use std::collections::BTreeMap;

use crate::{Count, Reading, Row, Slot};

/// A running mean and variance, by Welford's method.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mean {
    count: f64,
    mean: f64,
    squares: f64,
}

impl Mean {
    /// Takes in one more value.
    pub fn add(&mut self, value: f64) {
        let before = value - self.mean;
        self.count += 1.0;
        self.mean += before / self.count;
        self.squares += before * (value - self.mean);
    }

    /// The mean.
    pub fn value(&self) -> f64 {
        self.mean
    }

    /// The standard error of the mean.
    pub fn error(&self) -> f64 {
        if self.count < 2.0 { 0.0 } else { (self.squares / (self.count - 1.0) / self.count).sqrt() }
    }

    /// That error as a percentage of the mean.
    pub fn noise(&self) -> f64 {
        if self.mean == 0.0 { 0.0 } else { 100.0 * self.error() / self.mean }
    }
}

/// What makes rows of different runs the same.
type Key = (usize, String, [Option<String>; 2], Slot, Vec<(&'static str, String)>);

/// The rows of several runs.
#[derive(Debug, Default)]
pub struct Repeats {
    rows: Vec<(Row, Mean)>,
    index: BTreeMap<Key, usize>,
    runs: u64,
}

impl Repeats {
    /// Takes in one more run.
    pub fn add(&mut self, rows: Vec<Row>) {
        self.runs += 1;
        for row in rows {
            let limits = [row.kind_of_core.clone(), row.cgroup.clone()];
            let key = (row.origin, row.name.clone(), limits, row.slot.clone(), row.tags.clone());
            let index = *self.index.entry(key).or_insert_with(|| {
                self.rows.push((Row { raw: Reading::default(), ..row.clone() }, Mean::default()));
                self.rows.len() - 1
            });
            let (sum, mean) = &mut self.rows[index];
            sum.raw = sum.raw.plus(row.raw);
            row.count.value().inspect(|&value| mean.add(value));
            if !matches!(sum.count, Count::Value(_)) && row.count != Count::NeverRanHere {
                sum.count = row.count;
            }
        }
    }

    /// The rows of the mean run.
    pub fn rows(self) -> Vec<Row> {
        let average = |(row, mean): (Row, Mean)| Row {
            count: if let Count::Value(_) = row.count { Count::Value(mean.value()) } else { row.count },
            raw: Reading {
                value: row.raw.value / self.runs,
                enabled: row.raw.enabled / self.runs,
                running: row.raw.running / self.runs,
            },
            noise: (self.runs > 1).then(|| mean.noise()),
            ..row
        };
        self.rows.into_iter().map(average).collect()
    }
}
