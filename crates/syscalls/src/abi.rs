//! The ways in which programs call a kernel.

/// One numbering of calls and of their constants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are the architectures'")]
pub enum Abi {
    Arm,
    Arm64,
    I386,
    Ppc64,
    Riscv64,
    S390x,
    X86_64,
}

impl Abi {
    /// That of a kernel with this `uname -m`.
    pub fn of_machine(name: &str) -> Option<Self> {
        Some(match name {
            "x86_64" => Self::X86_64,
            "i386" | "i486" | "i586" | "i686" => Self::I386,
            "aarch64" | "aarch64_be" | "arm64" => Self::Arm64,
            "ppc64" | "ppc64le" => Self::Ppc64,
            "riscv64" => Self::Riscv64,
            "s390x" => Self::S390x,
            _ if name.starts_with("arm") => Self::Arm,
            _ => return None,
        })
    }

    /// That of the 32-bit programs on such a kernel, if it is known here.
    pub fn compat(self) -> Option<Self> {
        match self {
            Self::X86_64 => Some(Self::I386),
            Self::Arm64 => Some(Self::Arm),
            _ => None,
        }
    }

    /// Whether its registers have 32 bits.
    pub fn is_32_bit(self) -> bool {
        matches!(self, Self::Arm | Self::I386)
    }

    pub(crate) fn call_name(self, number: usize) -> Option<&'static str> {
        let name = match self {
            Self::Arm => syscalls::arm::Sysno::new(number)?.name(),
            Self::Arm64 => syscalls::aarch64::Sysno::new(number)?.name(),
            Self::I386 => syscalls::x86::Sysno::new(number)?.name(),
            Self::Ppc64 => syscalls::powerpc64::Sysno::new(number)?.name(),
            Self::Riscv64 => syscalls::riscv64::Sysno::new(number)?.name(),
            Self::S390x => syscalls::s390x::Sysno::new(number)?.name(),
            Self::X86_64 => syscalls::x86_64::Sysno::new(number)?.name(),
        };
        // The crate gives 64-bit kernels calls that only 32-bit ones have, and one name that no kernel has.
        (self.is_32_bit() || !name.ends_with("time64"))
            .then(|| if name == "fstatat" { "newfstatat" } else { name.trim_start_matches("r#") })
    }

    /// The lines of a built-in table that apply here: the first word without its `@ABI,...`, and the rest.
    pub(crate) fn lines(self, table: &'static str) -> impl Iterator<Item = (&'static str, &'static str)> {
        let own = format!("{self:?}").to_lowercase();
        table.lines().filter(|line| !line.starts_with('#')).filter_map(move |line| {
            let (head, rest) = line.split_once(' ').unwrap_or((line, ""));
            let (name, abis) = head.split_once('@').unwrap_or((head, &own));
            abis.split(',').any(|abi| abi == own).then_some((&head[..name.len()], rest))
        })
    }
}
