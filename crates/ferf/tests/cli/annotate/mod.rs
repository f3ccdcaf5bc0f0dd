//! `annotate`, beside perf and the objdumps.

mod generated;
mod machines;
mod native;

use std::collections::BTreeMap;
use std::process::Command;

use ferf_testkit::stdout;
use serde_json::Value;

/// The functions of the first event, from a command that prints JSON.
fn functions(command: &mut Command) -> Vec<Value> {
    let mut all: Value = serde_json::from_str(&stdout(command)).unwrap();
    serde_json::from_value(all["events"][0]["functions"].take()).unwrap()
}

fn instructions(function: &Value) -> &[Value] {
    function["instructions"].as_array().unwrap_or_else(|| panic!("{function}"))
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok()
}

fn address(object: &Value) -> u64 {
    hex(text(object, "address")).unwrap()
}

fn text<'a>(object: &'a Value, member: &str) -> &'a str {
    object[member].as_str().unwrap_or_default()
}

fn len(instruction: &Value) -> u64 {
    text(instruction, "bytes").split(' ').count() as u64
}

/// An instruction as GNU objdump shows it.
#[derive(Debug)]
struct Listed {
    len: u64,
    /// With single spaces.
    text: String,
}

/// The instructions in the output of `objdump -w`, by address.
fn listed(output: &str) -> BTreeMap<u64, Listed> {
    let instruction = |line: &str| {
        let (address, rest) = line.split_once(":\t")?;
        let (bytes, text) = rest.split_once('\t')?;
        let len = bytes.bytes().filter(u8::is_ascii_hexdigit).count() as u64 / 2;
        Some((hex(address)?, Listed { len, text: text.split_whitespace().collect::<Vec<_>>().join(" ") }))
    };
    output.lines().filter_map(instruction).collect()
}
