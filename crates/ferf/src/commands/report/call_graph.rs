//! The argument of `report -g`.

use ferf_analysis::GraphKey;
use ferf_views::report::{GraphMode, GraphStyle, GraphValue};

/// What the words after `-g` ask for.
#[derive(Clone, Copy, Debug)]
pub struct CallGraphRequest {
    /// `None` for no graphs.
    style: Option<GraphStyle>,
    has_direction: bool,
}

impl Default for CallGraphRequest {
    fn default() -> Self {
        let style = GraphStyle {
            mode: GraphMode::Graph,
            min_percent: 0.5,
            limit: None,
            from_root: false,
            key: GraphKey::Function,
            value: GraphValue::Percent,
        };
        Self { style: Some(style), has_direction: false }
    }
}

impl CallGraphRequest {
    pub fn wants_graphs(self) -> bool {
        self.style.is_some()
    }

    /// The style, leading from the root or from the leaf as given unless the words chose.
    pub fn style(self, from_root: bool) -> Option<GraphStyle> {
        self.style.map(|style| if self.has_direction { style } else { GraphStyle { from_root, ..style } })
    }

    /// Words come in any order and may be shortened. The first number is the threshold, the second the limit.
    pub fn parse(text: &str) -> Result<Self, String> {
        const WORDS: [&str; 13] = [
            "none", "graph", "flat", "fractal", "folded", "caller", "callee", "function", "address",
            "srcline", "percent", "period", "count",
        ];
        let (mut request, mut has_threshold) = (Self::default(), false);
        for word in text.split(',').map(str::trim).filter(|word| !word.is_empty()) {
            let Some(style) = &mut request.style else { break };
            let unknown = || format!("'{word}' is neither a number nor one of {}", WORDS.join(", "));
            match WORDS.into_iter().find(|known| known.starts_with(word)) {
                Some("none") => request.style = None,
                Some("graph") => style.mode = GraphMode::Graph,
                Some("flat") => style.mode = GraphMode::Flat,
                Some("fractal") => style.mode = GraphMode::Fractal,
                Some("folded") => style.mode = GraphMode::Folded,
                Some(direction @ ("caller" | "callee")) => {
                    (style.from_root, request.has_direction) = (direction == "caller", true)
                }
                Some("function") => style.key = GraphKey::Function,
                Some("address") => style.key = GraphKey::Address,
                Some("srcline") => style.key = GraphKey::Line,
                Some("percent") => style.value = GraphValue::Percent,
                Some("period") => style.value = GraphValue::Period,
                Some(_) => style.value = GraphValue::Count,
                None if has_threshold => {
                    style.limit = Some(word.parse().map_err(|_| unknown())?).filter(|&limit| limit != 0)
                }
                None => (style.min_percent, has_threshold) = (percentage(word).map_err(|_| unknown())?, true),
            }
        }
        Ok(request)
    }

    /// As in perf, `--percent-limit` is the graphs' threshold too.
    pub fn with_threshold(self, min_percent: Option<f64>) -> Self {
        let style = self
            .style
            .map(|style| GraphStyle { min_percent: min_percent.unwrap_or(style.min_percent), ..style });
        Self { style, ..self }
    }
}

pub fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_end_matches('%').parse().ok();
    number.filter(|number| (0.0..=100.0).contains(number)).ok_or("expected a percentage from 0 to 100")
}
