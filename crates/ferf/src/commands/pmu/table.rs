//! Findings, as an event table in perf's dialect.

use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};
use ferf_calibrate::{Discovery, Finding};
use ferf_events::Pmu;
use ferf_host::Host;
use serde_json::{Value, json};

use crate::output;

const MODEL: &str = "discovered";

pub struct Table<'a> {
    folder: &'a Path,
    cpu_ids: Vec<String>,
    events: Vec<Value>,
}

/// Of the codes that count one thing, the best fit has the plain name.
pub fn named(discovery: &Discovery) -> impl Iterator<Item = (String, &Finding)> {
    discovery.findings.iter().map(|finding| {
        let Finding { code, guess } = finding;
        let alike = discovery.findings.iter().filter(|other| other.guess.quantity == guess.quantity);
        let best = alike.min_by(|one, other| one.guess.doubt().total_cmp(&other.guess.doubt()));
        let name = format!("{MODEL}.{}", guess.quantity.name);
        match code.umask {
            _ if best.is_some_and(|best| best.code == *code) => (name, finding),
            Some(umask) => (format!("{name}_{:02x}_{umask:02x}", code.event), finding),
            None => (format!("{name}_{:02x}", code.event), finding),
        }
    })
}

impl<'a> Table<'a> {
    /// Refuses a folder whose map file is somebody else's.
    pub fn start(host: &dyn Host, folder: &'a Path) -> anyhow::Result<Self> {
        ensure!(
            !folder.join("mapfile.csv").exists() || folder.join(MODEL).is_dir(),
            "{} holds other event tables; name a new folder with -o",
            folder.display()
        );
        let cpu_ids = ferf_tables::cpu_ids(host);
        ensure!(
            !cpu_ids.contains(&String::new()),
            "the kernel does not say which CPU this is; set PERF_CPUID"
        );
        Ok(Self { folder, cpu_ids, events: Vec::new() })
    }

    pub fn add(&mut self, pmu: &Pmu, discovery: &Discovery) {
        for (name, Finding { code, guess }) in named(discovery) {
            let loops = guess.evidence.iter();
            let loops: Vec<_> =
                loops.map(|it| format!("{} {:.3}/{:.3}", it.name, it.counted, it.expected)).collect();
            let mut event = json!({
                "EventName": name,
                "EventCode": format!("{:#04x}", code.event),
                "Unit": pmu.name,
                "BriefDescription": format!("Seems to count {}: {}", guess.quantity.description, guess.fit()),
                "PublicDescription": format!("Counted/expected, per iteration of each loop: {}", loops.join("; ")),
            });
            if let Some(umask) = code.umask {
                event["UMask"] = format!("{umask:#04x}").into();
            }
            self.events.push(event);
        }
    }

    pub fn write(self) -> anyhow::Result<()> {
        ensure!(
            !self.events.is_empty(),
            "no code counts anything that the loops know; try others with --codes"
        );
        let model = self.folder.join(MODEL);
        fs::create_dir_all(&model).with_context(|| format!("cannot make {}", model.display()))?;
        output::to_path(&model.join("events.json"), |out| {
            serde_json::to_writer_pretty(&mut *out, &self.events)?;
            writeln!(out)
        })?;
        output::to_path(&self.folder.join("mapfile.csv"), |out| {
            writeln!(out, "Family-model,Version,Filename,EventType")?;
            self.cpu_ids.iter().try_for_each(|id| writeln!(out, "{id},v1,{MODEL},core"))
        })
    }
}
