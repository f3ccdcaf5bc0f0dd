//! Every field of a sample, as `-D` shows them.

use ferf_abi::{
    Attr, BranchSampleType, BranchStack, ByteOrder, Counters, ReadFormat, Record, Register, RegisterBlock,
    Sample, SampleType, WideClass, Words, context,
};

use super::dump::Dump;
use super::header::core_capability;
use super::notation::{Hex, hex_digits, size_name};

pub fn write_sample(out: &mut Vec<u8>, dump: &Dump, record: &Record<'_>, attr: &Attr, sample: &Sample<'_>) {
    let has = |field: SampleType| attr.sample_type.intersects(field);
    let is_call_stack = attr.branch_sample_type.contains(BranchSampleType::CALL_STACK);
    put!(out, "(IP, {:#x}): {}/{}: {}", sample.misc, sample.pid, sample.tid, Hex(sample.ip));
    put!(out, " period: {} addr: {}\n", sample.period, Hex(sample.addr));
    if has(SampleType::CALLCHAIN) {
        if is_call_stack {
            write_joined_chain(out, sample);
        }
        write_chain(out, sample.callchain);
        if sample.deferred_cookie().is_some() {
            put!(out, "...... (deferred)\n");
        }
    }
    if has(SampleType::BRANCH_STACK) {
        if is_call_stack {
            put!(out, "... branch callstack: nr:{}\n", sample.branches.iter().len() + 1);
            write_addresses(out, call_stack(&sample.branches));
        } else {
            write_branches(out, &sample.branches, record.order);
        }
        if attr.branch_sample_type.contains(BranchSampleType::COUNTERS) {
            write_branch_counters(out, dump, sample.branches.counters);
        }
    }
    for (name, block) in [("user", RegisterBlock::User), ("intr", RegisterBlock::Interrupt)] {
        write_registers(out, (name, block), sample, attr, dump.description.elf_machine.unwrap_or(0));
    }
    if has(SampleType::STACK_USER) {
        // perf gives the place of the size that comes before the copy.
        let stack = sample.user_stack.bytes;
        let offset = stack.as_ptr().addr() - record.bytes.as_ptr().addr() - 8;
        put!(out, "... ustack: size {}, offset {offset:#x}\n", stack.len());
    }
    write_memory_fields(out, attr, sample);
    if has(SampleType::READ) {
        write_counters(out, &sample.counters, attr.read_format);
    }
}

fn write_memory_fields(out: &mut Vec<u8>, attr: &Attr, sample: &Sample<'_>) {
    let has = |field: SampleType| attr.sample_type.intersects(field);
    let [weight, latency, third] = sample.weights(attr);
    if has(SampleType::WEIGHT_STRUCT) {
        put!(out, "... weight: {weight},{latency:#x},{third:#x}\n");
    } else if has(SampleType::WEIGHT) {
        put!(out, "... weight: {weight}\n");
    }
    if has(SampleType::DATA_SRC) {
        put!(out, " . data_src: {:#x}\n", sample.data_src);
    }
    if has(SampleType::PHYS_ADDR) {
        put!(out, " .. phys_addr: {:#x}\n", sample.phys_addr);
    }
    let pages = [
        (SampleType::DATA_PAGE_SIZE, "data", sample.data_page_size),
        (SampleType::CODE_PAGE_SIZE, "code", sample.code_page_size),
    ];
    for (_, kind, size) in pages.into_iter().filter(|&(field, ..)| has(field)) {
        put!(out, " .. {kind} page size: {}\n", if size == 0 { "N/A".into() } else { size_name(size) });
    }
    if has(SampleType::TRANSACTION) {
        put!(out, "... transaction: {:x}\n", sample.transaction);
    }
}

/// Starts the line of one entry in a list of addresses.
fn write_entry(out: &mut Vec<u8>, index: usize, address: u64) {
    put!(out, "..... {index:2}: ");
    out.extend_from_slice(address.to_be_bytes().map(hex_digits).as_flattened());
}

fn write_addresses(out: &mut Vec<u8>, addresses: impl Iterator<Item = u64>) {
    for (index, address) in addresses.enumerate() {
        write_entry(out, index, address);
        out.push(b'\n');
    }
}

pub fn write_chain(out: &mut Vec<u8>, chain: Words<'_>) {
    put!(out, "... FP chain: nr:{}\n", chain.len());
    for (index, address) in chain.iter().enumerate() {
        write_entry(out, index, address);
        out.extend_from_slice(match address {
            context::HV => b" (PERF_CONTEXT_HV)\n",
            context::KERNEL => b" (PERF_CONTEXT_KERNEL)\n",
            context::USER => b" (PERF_CONTEXT_USER)\n",
            context::USER_DEFERRED => b" (PERF_CONTEXT_USER_DEFERRED)\n",
            context::GUEST => b" (PERF_CONTEXT_GUEST)\n",
            context::GUEST_KERNEL => b" (PERF_CONTEXT_GUEST_KERNEL)\n",
            context::GUEST_USER => b" (PERF_CONTEXT_GUEST_USER)\n",
            _ => b"\n",
        });
    }
}

/// When the branches are the calls in progress: the innermost callee, then each caller.
fn call_stack<'a>(branches: &BranchStack<'a>) -> impl Iterator<Item = u64> + use<'a> {
    branches.iter().take(1).map(|branch| branch.to).chain(branches.iter().map(|branch| branch.from))
}

/// The kernel's part of the chain, continued by the hardware's call stack.
fn write_joined_chain(out: &mut Vec<u8>, sample: &Sample<'_>) {
    let calls = sample.branches.iter().len();
    if let Some(marker) =
        sample.callchain.iter().position(|word| word == context::USER).filter(|_| calls != 0)
    {
        put!(out, "... LBR call chain: nr:{}\n", marker + calls + 2);
        write_addresses(out, sample.callchain.iter().take(marker + 1).chain(call_stack(&sample.branches)));
    }
}

fn write_branches(out: &mut Vec<u8>, branches: &BranchStack<'_>, order: ByteOrder) {
    put!(out, "... branch stack: nr:{}\n", branches.iter().len());
    for (index, (branch, flags)) in
        branches.iter().zip(branches.entries.iter().skip(2).step_by(3)).enumerate()
    {
        write_entry(out, index, branch.from);
        put!(out, " -> {:016x} {} cycles ", branch.to, branch.cycles);
        let marks = [
            (branch.mispredicted, b'M'),
            (branch.predicted, b'P'),
            (branch.abort, b'A'),
            (branch.in_tx, b'T'),
        ];
        out.extend(marks.map(|(is_set, letter)| if is_set { letter } else { b' ' }));
        let reserved = if order == ByteOrder::Little { flags >> 34 } else { flags << 34 >> 34 };
        put!(out, " {reserved:x} {} {}\n", branch.kind_name(), branch.speculation_name());
    }
}

fn write_branch_counters(out: &mut Vec<u8>, dump: &Dump, counters: Words<'_>) {
    let capability = |name| core_capability(&dump.header.features, name).unwrap_or("unknown");
    let (width, count) = (capability("branch_counter_width"), capability("branch_counter_nr"));
    put!(
        out,
        "... branch stack counters: nr:{} (counter width: {width} max counter nr:{count})\n",
        counters.len()
    );
    write_addresses(out, counters.iter());
}

fn write_registers(
    out: &mut Vec<u8>,
    (kind, block): (&str, RegisterBlock),
    sample: &Sample<'_>,
    attr: &Attr,
    elf_machine: u16,
) {
    let registers = block.of(sample);
    if registers.abi == 0 {
        return;
    }
    let abi = ["none", "32-bit", "64-bit", "unknown"][registers.abi as usize & 3];
    let layout = if registers.has_simd() { " SIMD" } else { "" };
    put!(out, "... {kind} regs: mask {:#x} ABI {abi}{layout}\n", registers.mask);
    for (bit, value) in registers.iter() {
        let register = Register::at(elf_machine, bit, registers.has_simd());
        let name = crate::script::register_name(register, block, sample);
        if register.is_shadow_stack_pointer() && value == 0 {
            put!(out, ".... {name:5} absent\n");
        } else {
            put!(out, ".... {name:5} {value:#018x}\n");
        }
    }
    if !registers.simd.values.is_empty() {
        let names = ["nr_vectors", "vector_qwords", "nr_pred", "pred_qwords"];
        put!(out, "... SIMD ABI");
        names.iter().zip(registers.simd.counts.iter()).for_each(|(name, count)| put!(out, " {name} {count}"));
        put!(out, "\n");
    }
    for wide in registers.simd.iter(block.masks(attr)) {
        let class = WideClass::name_of(elf_machine, wide.is_predicate, wide.words.len());
        for (index, value) in wide.words.iter().enumerate() {
            let part = if wide.words.len() == 1 { String::new() } else { format!("[{index}]") };
            put!(out, ".... {class}[{}]{part} {value:#018x}\n", wide.number);
        }
    }
}

fn write_counters(out: &mut Vec<u8>, counters: &Counters<'_>, format: ReadFormat) {
    put!(out, "... sample_read:\n");
    for (kind, time) in [("enabled", counters.time_enabled()), ("running", counters.time_running())] {
        time.inspect(|time| put!(out, "...... time {kind} {time:016x}\n"));
    }
    if format.contains(ReadFormat::GROUP) {
        put!(out, ".... group nr {}\n", counters.iter().len());
    }
    for counter in counters.iter() {
        put!(out, "..... id {:016x}, value {:016x}", counter.id, counter.value);
        if format.contains(ReadFormat::LOST) {
            put!(out, ", lost {}", counter.lost);
        }
        out.push(b'\n');
    }
}
