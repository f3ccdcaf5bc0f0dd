//! The JSON objects of both dialects, and the keys that they share.

use std::path::Path;

use serde_json::Value;

use crate::{Error, Event};

/// Keys that become terms, unless they are 0.
const TERMS: [(&str, &str); 14] = [
    ("UMask", "umask"),
    ("CounterMask", "cmask"),
    ("Invert", "inv"),
    ("Equal", "eq"),
    ("EdgeDetect", "edge"),
    ("AnyThread", "any"),
    ("PortMask", "ch_mask"),
    ("FCMask", "fc_mask"),
    ("NodeType", "type"),
    ("RdWrMask", "rdwrmask"),
    ("EnAllCores", "enallcores"),
    ("EnAllSlices", "enallslices"),
    ("SliceId", "sliceid"),
    ("ThreadMask", "threadmask"),
];

pub(super) fn parse(path: &Path, bytes: &[u8]) -> Result<Value, Error> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    serde_json::from_slice(bytes).map_err(|error| Error::in_file(path, format!("it is not JSON: {error}")))
}

/// One object of a file.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a> {
    pub object: &'a Value,
    path: &'a Path,
    number: usize,
}

impl<'a> Fields<'a> {
    /// The objects of an array.
    pub fn all(path: &'a Path, array: &'a Value) -> Result<Vec<Self>, Error> {
        let array = array.as_array().ok_or_else(|| Error::in_file(path, "it has no array of entries"))?;
        let entries = array.iter().zip(1..).map(|(object, number)| Self { object, path, number });
        entries
            .map(
                |entry| {
                    if entry.object.is_object() { Ok(entry) } else { Err(entry.error("it is not an object")) }
                },
            )
            .collect()
    }

    /// Another object, which errors place where this one is.
    pub fn with(self, object: &'a Value) -> Self {
        Self { object, ..self }
    }

    pub fn error(self, cause: impl Into<String>) -> Error {
        let mut names = ["EventName", "MetricName", "ArchStdEvent"].into_iter().map(|key| self.text(key));
        let name = names.find(|name| !name.is_empty()).map_or(String::new(), |name| format!(" ({name:.80})"));
        Error { place: format!("{}, entry {}{name}", self.path.display(), self.number), cause: cause.into() }
    }

    /// Empty if the key is absent.
    pub fn text(self, key: &str) -> String {
        match &self.object[key] {
            Value::Null => String::new(),
            Value::String(text) => text.trim().into(),
            other => other.to_string(),
        }
    }

    /// The first of a list of numbers.
    pub fn number(self, key: &str) -> Result<Option<u64>, Error> {
        let text = self.text(key);
        let first = text.split(',').next().unwrap_or_default().trim();
        let number =
            || parse_number(first).ok_or_else(|| self.error(format!("{key} is '{text:.40}', not a number")));
        (!first.is_empty()).then(number).transpose()
    }

    /// All but the event's terms.
    pub fn described(self, topic: &str) -> Result<Event, Error> {
        let (brief, long) = (self.text("BriefDescription"), self.text("PublicDescription"));
        Ok(Event {
            name: self.text("EventName").to_ascii_lowercase(),
            terms: String::new(),
            pmu: family(&self.text("Unit")),
            compat: self.compat()?,
            scale_unit: self.text("ScaleUnit"),
            topic: topic.into(),
            long: if long == brief { String::new() } else { long },
            brief,
            deprecated: self.text("Deprecated") == "1",
            latency: self.text("RetirementLatencyMean").parse().ok().filter(|mean: &f64| mean.is_finite()),
        })
    }

    pub fn compat(self) -> Result<String, Error> {
        let pattern = self.text("Compat");
        match (!pattern.is_empty()).then(|| crate::machine::whole(&pattern)) {
            Some(Err(error)) => Err(self.error(format!("Compat is not a regular expression: {error}"))),
            _ => Ok(pattern),
        }
    }

    /// The terms of the keys that both dialects have. `umask_extension` goes above the umask's first byte.
    pub fn terms(self, umask_extension: u64) -> Result<Vec<String>, Error> {
        if let Some(terms) = fixed_counter(&self.text("EventName").to_ascii_lowercase()) {
            return Ok(vec![terms.into()]);
        }
        let code = self.number("EventCode")?.unwrap_or(0) | self.number("ExtSel")?.unwrap_or(0) << 8;
        let mut terms = vec![match (self.number("ConfigCode")?, self.number("EventidCode")?) {
            (Some(config), _) => format!("config={config:#x}"),
            (_, Some(id)) => format!("eventid={id:#x}"),
            _ => format!("event={code:#x}"),
        }];
        for (key, term) in TERMS {
            let value =
                self.number(key)?.unwrap_or(0) | if key == "UMask" { umask_extension << 8 } else { 0 };
            terms.extend((value != 0).then(|| format!("{term}={value:#x}")));
        }
        let register = match self.number("MSRIndex")? {
            None | Some(0) => return Ok(terms),
            Some(0x1a6 | 0x1a7 | 0x3e0..=0x3e3) => "offcore_rsp",
            Some(0x3f6) => "ldlat",
            Some(0x3f7) => "frontend",
            Some(other) => {
                return Err(self.error(format!("MSRIndex {other:#x} is no register that ferf knows")));
            }
        };
        terms.extend(self.number("MSRValue")?.map(|value| format!("{register}={value:#x}")));
        Ok(terms)
    }
}

pub(super) fn parse_number(text: &str) -> Option<u64> {
    let hex = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"));
    hex.map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16)).ok()
}

/// Intel numbers the events of its oldest fixed counters in a way that Linux does not take.
fn fixed_counter(name: &str) -> Option<&'static str> {
    Some(match name {
        "inst_retired.any" | "inst_retired.any_p" => "event=0xc0",
        "cpu_clk_unhalted.thread" | "cpu_clk_unhalted.core" => "event=0x3c",
        "cpu_clk_unhalted.thread_any" => "event=0x3c,any=0x1",
        "cpu_clk_unhalted.ref" => "event=0x0,umask=0x3",
        _ => return None,
    })
}

/// Linux's name for the PMUs of a vendor's `Unit`, without `uncore_`.
pub(super) fn family(unit: &str) -> String {
    match &*unit.to_ascii_lowercase() {
        "cpu" | "core" | "default_core" => "",
        "cbo" => "cbox",
        "sbo" => "sbox",
        "qpi ll" => "qpi",
        "upi ll" => "upi",
        "imph-u" => "arb",
        "ncu" => "clock",
        "l3pmc" => "amd_l3",
        "dfpmc" => "amd_df",
        "umcpmc" => "amd_umc",
        "cpu-m-cf" => "cpum_cf",
        "cpu-m-sf" => "cpum_sf",
        "pai-crypto" => "pai_crypto",
        "pai-ext" => "pai_ext",
        other => other,
    }
    .into()
}

pub(super) fn groups(list: &str) -> Vec<String> {
    list.split(';').map(str::trim).filter(|group| !group.is_empty()).map(String::from).collect()
}
