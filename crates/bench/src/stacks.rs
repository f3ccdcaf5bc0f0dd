//! The stacks that each recorder's own reader gives, judged by one rule.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use ferf_binaries::{Binary, Origin};
use ferf_testkit::stdout;
use serde_json::Value;

use crate::setup::{Setup, Tool};

/// Parts of the names of the functions in which processes and threads begin.
const ROOTS: [&str; 5] = ["_start", "__libc_start_main", "_dl_start", "start_thread", "clone"];

/// Function names, innermost first.
pub struct Stack(Vec<String>);

impl Stack {
    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|frame| frame == name)
    }

    /// A stripped program's own `_start` has no name, so the frame inside it counts too.
    pub fn is_whole(&self) -> bool {
        let is_root = |name: &String| {
            ROOTS.iter().any(|root| {
                name.starts_with(root)
                    || name.starts_with(&format!("__GI___{root}"))
                    || name.starts_with(&format!("__{root}"))
            })
        };
        self.0.iter().rev().take(2).any(is_root) && !self.has("[missing frames]")
    }
}

/// Every sample's stack, even an empty one.
pub fn read(setup: &Setup, tool: &Tool, file: &Path) -> anyhow::Result<Vec<Stack>> {
    if tool.family() == "samply" {
        return read_firefox_profile(&serde_json::from_slice(&fs::read(file)?)?)
            .context("samply wrote a profile of another form");
    }
    let reader = if tool.family() == "ferf" { &setup.ferf } else { tool };
    let words = ["script", "-f", "-F", "tid,ip,sym", "--no-inline", "--max-stack", "8000", "-i"];
    let script = stdout(setup.command(reader)?.args(words).arg(file));
    let name =
        |frame: &str| frame.trim_start().split_once(' ').map_or_else(String::new, |(_, name)| name.into());
    Ok(script
        .split_terminator("\n\n")
        .map(|sample| Stack(sample.lines().skip(1).map(name).collect()))
        .collect())
}

/// samply leaves addresses unnamed. Its offsets are file offsets in the C library and in our own programs.
fn read_firefox_profile(profile: &Value) -> Option<Vec<Stack>> {
    let (mut binaries, mut stacks) = (HashMap::new(), Vec::new());
    for thread in profile["threads"].as_array()? {
        let cell = |table: &str, column: &str, row: u64| thread[table][column][row as usize].as_u64();
        let mut name = |frame: u64| {
            let library = cell(
                "resourceTable",
                "lib",
                cell("funcTable", "resource", cell("frameTable", "func", frame)?)?,
            )?;
            let origin = Origin::File {
                path: profile["libs"][library as usize]["path"].as_str()?.into(),
                build_id: None,
                inode: None,
            };
            let binary = binaries.entry(library).or_insert_with(|| Binary::new(origin, Arc::default()));
            Some(binary.name(binary.symbol(cell("frameTable", "address", frame)?).ok()?).into_owned())
        };
        let names: Vec<String> = (0..thread["frameTable"]["length"].as_u64()?)
            .map(|frame| name(frame).unwrap_or_default())
            .collect();
        // Samples that use no CPU time are those that samply adds for waiting threads.
        for sample in (0..thread["samples"]["length"].as_u64()?)
            .filter(|&sample| cell("samples", "threadCPUDelta", sample) != Some(0))
        {
            let nodes = std::iter::successors(cell("samples", "stack", sample), |&node| {
                cell("stackTable", "prefix", node)
            });
            stacks.push(Stack(
                nodes
                    .filter_map(|node| Some(names[cell("stackTable", "frame", node)? as usize].clone()))
                    .collect(),
            ));
        }
    }
    Some(stacks)
}
