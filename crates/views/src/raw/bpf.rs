//! The header's lines about the BPF programs that were loaded.

use std::collections::BTreeMap;

use ferf_abi::bpf::Program;
use ferf_abi::{Malformed, printable};
use ferf_kernel_types::{Btf, TypeNames};
use ferf_perfdata::Header;

pub fn write_type_ids(out: &mut Vec<u8>, header: &Header) {
    let catalog = header.bpf();
    if catalog.types().is_empty() {
        put!(out, "# btf info empty\n");
    }
    catalog.types().keys().for_each(|id| put!(out, "# btf info of id {id}\n"));
}

pub fn write_programs(out: &mut Vec<u8>, header: &Header) {
    let catalog = header.bpf();
    if catalog.programs().is_empty() {
        put!(out, "# bpf_prog_info empty\n");
    }
    let names: BTreeMap<_, _> =
        catalog.types().iter().filter_map(|(&id, blob)| Some((id, Btf::parse(blob)?.type_names()))).collect();
    for (id, program) in catalog.programs() {
        if write_program(out, program, names.get(&program.types_id())).is_err() {
            put!(out, "# bpf_prog_info {id}: incomplete\n");
        }
    }
}

fn write_program(
    out: &mut Vec<u8>,
    program: &Program,
    names: Option<&TypeNames<'_>>,
) -> Result<(), Malformed> {
    let (id, functions) = (program.id(), program.functions()?);
    if functions.len() != 1 {
        put!(out, "# bpf_prog_info {id}:\n");
    }
    for function in &functions {
        let name =
            program.symbol_name(function, names.zip(function.type_id).and_then(|(all, id)| all.get(id)))?;
        let label = match functions.len() {
            1 => format!("bpf_prog_info {id}"),
            _ => format!("\tsub_prog {}", function.index),
        };
        put!(out, "# {label}: {} addr {:#x} size {}\n", printable(&name), function.address, function.size);
    }
    Ok(())
}
