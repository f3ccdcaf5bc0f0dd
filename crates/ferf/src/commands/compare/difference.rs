//! Paired runs, reduced to a difference and its confidence interval.

use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::Statistics;

/// One thing measured in each run of both commands.
#[derive(Default)]
pub struct Measure {
    pub name: String,
    pub unit: String,
    /// Of A and of B, by round.
    pub values: [Vec<f64>; 2],
    /// Whether its event had to share a counter.
    pub is_estimate: bool,
    pub why_unknown: Option<&'static str>,
}

/// B less A.
pub struct Difference {
    pub means: [f64; 2],
    pub change: f64,
    /// Half the interval's width.
    pub margin: f64,
}

impl Measure {
    /// Student's interval over each round's difference, in which whatever drifts slowly cancels.
    pub fn difference(&self, confidence_percent: f64) -> Result<Difference, &'static str> {
        self.why_unknown.map_or(Ok(()), Err)?;
        let [a, b] = &self.values;
        let (changes, rounds) = (|| a.iter().zip(b).map(|(a, b)| b - a), a.len() as f64);
        let student = StudentsT::new(0.0, 1.0, rounds - 1.0).ok().filter(|_| a.len() == b.len());
        let quantile =
            student.ok_or("not counted in every run")?.inverse_cdf(0.5 + confidence_percent / 200.0);
        let margin = quantile * changes().std_dev() / rounds.sqrt();
        Ok(Difference { means: [a.mean(), b.mean()], change: changes().mean(), margin })
    }
}

impl Difference {
    pub fn verdict(&self) -> &'static str {
        match self.change {
            0.0 if self.margin == 0.0 => "same",
            change if change.abs() <= self.margin => "within noise",
            ..0.0 => "lower",
            _ => "higher",
        }
    }

    /// An amount as a percentage of A's mean, unless that is zero.
    pub fn percent(&self, amount: f64) -> Option<f64> {
        (self.means[0] != 0.0).then(|| 100.0 * amount / self.means[0])
    }
}

/// Student's data on two sleeping drugs, for which the paired interval is 0.7001 to 2.4599.
#[test]
fn the_interval_is_that_of_the_paired_t_test() {
    let a = vec![0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0];
    let b = vec![1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4];
    let measure = |a: &[f64], b: &[f64]| Measure { values: [a.into(), b.into()], ..Default::default() };
    let usual = measure(&a, &b).difference(95.0).unwrap();
    assert!((usual.change - 1.58).abs() < 1e-9 && (usual.margin - 0.8799).abs() < 1e-4, "{}", usual.margin);
    let verdict = |a, b, confidence| measure(a, b).difference(confidence).unwrap().verdict();
    assert_eq!(
        [usual.verdict(), verdict(&b, &a, 95.0), verdict(&a, &b, 99.9), verdict(&a, &a, 95.0)],
        ["higher", "lower", "within noise", "same"]
    );
}
