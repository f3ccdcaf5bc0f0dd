//! Locations, written as the kernel's fetch arguments.

use ferf_binaries::{Base, Term};
use ferf_disasm::Isa;

use crate::Subject;

/// Why something cannot be fetched.
pub(crate) type Fetched<T> = Result<T, String>;

/// The kernel's names for x86-64's registers, by DWARF number.
pub(crate) const X86_64: [&str; 16] =
    ["ax", "dx", "cx", "bx", "si", "di", "bp", "sp", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15"];

/// Writes terms for a probe at one address.
pub(crate) struct Fetcher<'a> {
    pub subject: &'a Subject,
    pub address: u64,
}

impl Fetcher<'_> {
    /// What is stored at the address that a term gives.
    pub fn memory(&self, term: &Term) -> Fetched<String> {
        let mut offsets: Vec<_> = term.loads.iter().copied().chain([term.offset]).collect();
        let mut text = match term.base {
            Base::Register(number) => self.register(number)?,
            Base::FrameAddress => {
                let (number, offset) = self
                    .subject
                    .frames
                    .frame_address(self.address)
                    .ok_or("its frame is not described here")?;
                offsets[0] = offsets[0].wrapping_add(offset);
                self.register(number)?
            }
            Base::Load => self.global(offsets.remove(0).cast_unsigned())?,
            Base::Zero => format!("@{:#x}", offsets.remove(0)),
        };
        for offset in offsets {
            text = format!("{offset:+}({text})");
        }
        Ok(text)
    }

    /// The number that a term gives.
    pub fn value(&self, term: &Term) -> Fetched<String> {
        match (term.base, term.loads.split_last(), term.offset) {
            (Base::Zero, None, constant) => Ok(format!("\\{constant}")),
            (Base::Register(number), None, 0) => self.register(number),
            (base, Some((&offset, loads)), 0) => self.memory(&Term { base, loads: loads.into(), offset }),
            _ => Err(ferf_binaries::Unavailable::Computed.to_string()),
        }
    }

    /// The register in which a function gets an integer argument, counted from 1.
    pub fn argument(&self, number: usize) -> Fetched<String> {
        let registers: &[u16] = if self.subject.isa() == Some(Isa::Arm64) {
            &[0, 1, 2, 3, 4, 5, 6, 7]
        } else {
            &[5, 4, 1, 2, 8, 9]
        };
        self.register(
            *registers.get(number.wrapping_sub(1)).ok_or("no register holds an argument of this number")?,
        )
    }

    fn register(&self, number: u16) -> Fetched<String> {
        match (self.subject.isa(), number) {
            (Some(Isa::X86_64), 0..16) => Ok(format!("%{}", X86_64[usize::from(number)])),
            (Some(Isa::Arm64), 0..31) => Ok(format!("%x{number}")),
            (Some(Isa::Arm64), 31) => Ok("%sp".into()),
            (Some(Isa::X86_64 | Isa::Arm64), _) => {
                Err("it is in a floating-point or vector register, which the kernel cannot read".into())
            }
            _ => Err("ferf knows the registers of x86-64 and arm64 only".into()),
        }
    }

    fn global(&self, address: u64) -> Fetched<String> {
        let image = self.subject.image().map_err(|error| error.0)?;
        if self.subject.path.is_none() {
            let per_cpu = image.section(".data..percpu");
            if per_cpu
                .is_some_and(|section| address.wrapping_sub(section.address) < section.data.len() as u64)
            {
                return Err("each CPU has its own".into());
            }
            let text = self.subject.address_of("_text").ok_or("vmlinux has no _text")?;
            return Ok(format!("@_text{:+}", address.wrapping_sub(text).cast_signed()));
        }
        // The kernel adds the number to the probe's address less its file offset, whatever segment that leads to.
        let shift = self
            .address
            .wrapping_sub(image.offset_of_address(self.address).ok_or("the probe is not in the file")?);
        let at = |address: u64| format!("@+{}", address.wrapping_sub(shift).cast_signed());
        Ok(image
            .slot_of_variable(address)
            .map_or_else(|| at(address), |(slot, into)| format!("+{into}({})", at(slot))))
    }
}
