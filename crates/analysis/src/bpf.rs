//! Joins the BPF functions that the kernel announces to their code and lines.
//!
//! Names and addresses are both reused. A program's symbols come just before the record that gives its id, so
//! the latest symbol at each of the program's addresses is its own.

use std::sync::{Arc, OnceLock};

use ferf_abi::bpf::{Catalog, Function, Program};
use ferf_abi::sideband::Ksymbol;
use ferf_abi::{Description, Malformed, Record, bpf, printable};
use ferf_binaries::{GeneratedBody, GeneratedFunction, GeneratedLine, Machine, Missing};
use ferf_kernel_types::Btf;
use foldhash::HashMap;

use crate::object::machine_of;

/// How the kernel's name for a BPF function starts.
pub(crate) const NAME_PREFIX: &[u8] = b"bpf_prog_";

/// A function, with the program and the BTF that describe it.
struct Described {
    function: Function,
    program: Arc<Program>,
    types: Option<Arc<[u8]>>,
}

pub(crate) struct BpfFunctions {
    catalog: Catalog,
    machine: Machine,
    elf_flags: Option<u32>,
    /// Functions whose program has yet to be named, by address and size.
    unjoined: HashMap<(u64, u32), Arc<OnceLock<Described>>>,
}

impl BpfFunctions {
    pub fn new(description: &Description) -> Self {
        let (catalog, elf_flags) = (description.bpf.clone(), description.elf_flags);
        Self { catalog, machine: machine_of(description), elf_flags, unjoined: HashMap::default() }
    }

    /// Takes a record that may hold a program.
    pub fn note(&mut self, record: &Record<'_>) -> Result<(), Malformed> {
        self.catalog.note(record)
    }

    /// The function that a symbol stands for, unless it is other code, such as a trampoline.
    pub fn announce(&mut self, symbol: &Ksymbol<'_>) -> Option<GeneratedFunction> {
        if symbol.kind != bpf::SYMBOL_KIND || !symbol.name.starts_with(NAME_PREFIX) {
            return None;
        }
        let described = Arc::<OnceLock<Described>>::default();
        self.unjoined.insert((symbol.addr, symbol.len), described.clone());
        let is_64 = self.machine.is_64;
        let load = move || described.get().and_then(|it| it.body(is_64)).ok_or(Missing::BpfCodeNotRecorded);
        let name = printable(symbol.name).into();
        let mut function = GeneratedFunction::new(name, symbol.addr, symbol.len.into(), self.machine, load);
        function.elf_flags = self.elf_flags;
        Some(function)
    }

    /// Takes the id of the program whose functions have been announced.
    pub fn join(&mut self, id: u32) {
        let Some(program) = self.catalog.programs().get(&id) else { return };
        let types = self.catalog.types().get(&program.types_id());
        for function in program.functions().unwrap_or_default() {
            if let Some(described) = self.unjoined.remove(&(function.address, function.size)) {
                described.get_or_init(|| Described {
                    function,
                    program: program.clone(),
                    types: types.cloned(),
                });
            }
        }
    }
}

impl Described {
    fn body(&self, is_64: bool) -> Option<GeneratedBody> {
        let btf = self.types.as_deref().and_then(Btf::parse);
        let text = |offset| Some(Arc::<str>::from(String::from_utf8_lossy(btf?.string(offset)?)));
        let line = |line: bpf::Line| {
            // Some 32-bit kernels extend the sign of a line's address.
            let address = if is_64 { line.address } else { line.address & u64::from(u32::MAX) };
            let addresses = Some(self.function.addresses()).filter(|range| range.contains(&address))?;
            let (file, text) = (text(line.file)?, text(line.text).filter(|text| !text.is_empty()));
            Some(GeneratedLine { offset: address - addresses.start, file, line: line.number, text })
        };
        let code = self.program.code(&self.function).ok()?.to_vec();
        Some(GeneratedBody { code, lines: self.program.lines().filter_map(line).collect(), unwind: None })
    }
}
