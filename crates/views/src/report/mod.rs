//! `report`: a profile's rows, as text or JSON.

mod columns;
mod graph;
mod json;
mod text;

use ferf_analysis::{
    Detail, Dimension, Filter, GraphKey, GraphSpec, Names, Naming, Profile, Row, SortKey, Table, TableSpec,
    Threshold, Value,
};

pub use self::columns::Column;
use self::columns::Wording;
pub(crate) use self::json::open_list;
pub use self::json::write_json;
pub use self::text::{Figure, write_text};
use crate::digits;
pub use crate::sections::Grouping;
use crate::sections::{Section, sections};

/// The form of a call graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GraphMode {
    /// A tree, with percentages of the total.
    Graph,
    /// A tree, with percentages of each branch's parent.
    Fractal,
    /// Each stack as a column.
    Flat,
    /// Each stack on a line.
    Folded,
}

/// The number beside each branch of a call graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GraphValue {
    /// Its share.
    Percent,
    /// The sum of its samples' periods.
    Period,
    /// The number of its samples.
    Count,
}

/// What `-g` chooses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GraphStyle {
    /// The form.
    pub mode: GraphMode,
    /// Lighter branches are left out.
    pub min_percent: f64,
    /// The most branches shown at each level.
    pub limit: Option<usize>,
    /// Whether graphs lead from callers to callees.
    pub from_root: bool,
    /// What merges levels.
    pub key: GraphKey,
    /// The number beside each branch.
    pub value: GraphValue,
}

/// What a report shows.
#[derive(Clone, Debug, Default)]
pub struct ReportSpec {
    /// The columns that tell rows apart; at least one.
    pub columns: Vec<Column>,
    /// Whether the rows are branches, and not samples.
    pub branches: bool,
    /// Whether callers get rows, with the weight of all that they call.
    pub children: bool,
    /// The call graph under each row.
    pub graph: Option<GraphStyle>,
    /// Whether inlined functions are frames of their own.
    pub inlines: bool,
    /// How events are put side by side.
    pub grouping: Grouping,
    /// Whether each column is a level of a tree.
    pub is_hierarchy: bool,
    /// Whether percentages are of the samples that pass the filter, and not of all.
    pub is_relative: bool,
    /// Lighter rows are left out.
    pub percent_limit: f64,
    /// Whether rows without a function's name are left out.
    pub hides_unnamed: bool,
    /// The columns of numbers, which come first.
    pub figures: Vec<Figure>,
    /// What rows are in order of, if not their overhead with that of their children.
    pub order: Option<Figure>,
    /// Whether binaries show their folders.
    pub full_binary_path: bool,
    /// What stands between columns in place of spaces.
    pub separator: Option<String>,
    /// Whether to print rows alone.
    pub is_quiet: bool,
    /// Whether times have nine decimals, and not six.
    pub nanoseconds: bool,
    /// Whether source files show their folders.
    pub full_source_path: bool,
    /// The time filter, as the user wrote it.
    pub time_text: Option<String>,
}

impl ReportSpec {
    /// What a profile must keep for this report.
    pub fn detail(&self) -> Detail {
        let dimension = |column: &Column| {
            if let SortKey::Sample(dimension) = column.key { Some(dimension) } else { None }
        };
        Detail {
            dimensions: self.columns.iter().filter_map(dimension).collect(),
            stacks: self.has_stacks(),
            branches: self.branches,
            callees: false,
        }
    }

    /// How its frames must be named.
    pub fn naming(&self) -> Naming {
        let graph_key = self.graph.map_or(GraphKey::Function, |graph| graph.key);
        Naming {
            inlines: self.inlines && self.has_stacks(),
            lines: graph_key != GraphKey::Function
                || self.columns.iter().any(|column| column.key.needs_lines()),
            offsets: self.columns.iter().any(|column| column.key.needs_offsets()),
            paths: self.full_binary_path,
        }
    }

    fn has_stacks(&self) -> bool {
        self.children || self.graph.is_some()
    }

    /// The table for the first `keys` columns. Only the whole has call graphs.
    fn table(&self, keys: usize) -> TableSpec {
        let graph = self.graph.filter(|_| keys == self.columns.len()).map(|style| {
            let threshold =
                if style.mode == GraphMode::Fractal { Threshold::OfParent } else { Threshold::OfTotal };
            GraphSpec { from_root: style.from_root, key: style.key, threshold: threshold(style.min_percent) }
        });
        TableSpec {
            keys: self.columns[..keys].iter().map(|column| column.key).collect(),
            children: self.children,
            graph,
        }
    }
}

/// A profile, and how to show it.
pub struct Report<'a> {
    /// Folded with the spec's [`ReportSpec::detail`].
    pub profile: &'a Profile,
    /// Named with the spec's [`ReportSpec::naming`].
    pub names: &'a Names,
    /// The filter that both were made with.
    pub filter: &'a Filter,
    /// What to show.
    pub spec: &'a ReportSpec,
}

impl Report<'_> {
    fn wording(&self) -> Wording<'_> {
        Wording { spec: self.spec, address_digits: if self.profile.description.is_32_bit() { 8 } else { 16 } }
    }

    /// Where the kinds of core are rows, the event is not named for one of them.
    fn event_name(&self, event: usize) -> String {
        let event = &self.profile.description.events[event];
        let joins_kinds = self.spec.detail().dimensions.contains(&Dimension::CoreType);
        if joins_kinds { event.shared_name() } else { event.name.clone() }
    }

    fn sections(&self) -> Vec<Section> {
        let totals = if self.spec.is_relative {
            self.names.wanted_totals(self.profile)
        } else {
            self.profile.totals.clone()
        };
        sections(self.profile, &totals, self.spec.grouping, |event| self.event_name(event))
    }

    fn shown_rows<'t>(&self, section: &Section, table: &'t Table<'_>) -> impl Iterator<Item = Row<'t>> {
        let (limit, total, hides_unnamed) =
            (self.spec.percent_limit, section.totals[0].period, self.spec.hides_unnamed);
        let is_unnamed =
            |value: Value<'_>| matches!(value, Value::Function(function) if function.name.is_err());
        let heavy = table
            .rows()
            .take_while(move |row| limit == 0.0 || digits::percent(row.weight().period, total) >= limit);
        heavy.filter(move |row| !(hides_unnamed && row.values().any(is_unnamed)))
    }

    /// The one value that the filter leaves a column, which is then named once and not on every row.
    fn sole_value(&self, column: &Column) -> Option<&str> {
        let wanted = |column: &Column| match column.name {
            "comm" => &self.filter.comms[..],
            "dso" => &self.filter.dsos,
            "symbol" => &self.filter.symbols,
            _ => &[],
        };
        let others_remain = self.spec.columns.iter().any(|column| wanted(column).len() != 1);
        if let [value] = wanted(column) { others_remain.then_some(value) } else { None }
    }
}
