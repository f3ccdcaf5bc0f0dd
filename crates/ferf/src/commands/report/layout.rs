//! The flags of `report` that shape its columns: -F and --time-quantum.

use ferf_views::report::{Column, Figure};

#[derive(Clone, Default)]
pub struct Fields {
    /// Whether these replace the usual columns, or add to them.
    pub is_whole: bool,
    pub figures: Vec<Figure>,
    keys: Vec<String>,
}

impl Fields {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut this = Self { is_whole: !text.starts_with('+'), ..Self::default() };
        for name in text.trim_start_matches('+').split([',', ' ']).filter(|name| !name.is_empty()) {
            match Figure::named(name).filter(|_| Column::named(name).is_none()) {
                None => this.keys.push(name.into()),
                Some(_) if !this.keys.is_empty() => {
                    return Err(format!("put {name} before {}", this.keys[0]));
                }
                Some(figure) if this.figures.contains(&figure) => {}
                Some(figure) => this.figures.push(figure),
            }
        }
        if this.is_whole && this.figures.is_empty() {
            return Err("begin with overhead, overhead_children, sample or period".into());
        }
        Ok(this)
    }

    /// The figures to print, given which of the usual ones other flags ask for.
    pub fn figures_with(&self, usual: [(bool, Figure); 4]) -> Vec<Figure> {
        let is_share = |figure| matches!(figure, Figure::Children | Figure::Own);
        let usual = usual.into_iter().filter(|&(is_shown, figure)| {
            is_shown && !self.figures.contains(&figure) && !(self.is_whole && is_share(figure))
        });
        let mut figures: Vec<_> = usual.map(|(_, figure)| figure).collect();
        let place = if self.is_whole { 0 } else { figures.len() };
        figures.splice(place..place, self.figures.iter().copied());
        figures
    }

    /// The sort keys, given those of `--sort` and the usual ones.
    pub fn keys_with(&self, sort: Option<&str>, usual: &str) -> String {
        format!("{},{}", self.keys.join(","), sort.unwrap_or(if self.is_whole { "" } else { usual }))
    }
}

pub fn nanoseconds(text: &str) -> Result<u64, &'static str> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = match &text[digits.len()..] {
        "s" => 1_000_000_000,
        "ms" => 1_000_000,
        "us" => 1000,
        "ns" => 1,
        _ => 0,
    };
    let length = digits.trim().parse::<u64>().ok().and_then(|count| count.checked_mul(unit));
    length.filter(|&length| length > 0).ok_or("give a time such as 10ms, in s, ms, us or ns")
}
