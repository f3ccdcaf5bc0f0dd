//! What each call of an ABI is named, takes and returns.

use foldhash::HashMap;

use crate::Abi;
use crate::constants::{self, Set};

/// Every call with a name has a lower number.
pub const NUMBERS: usize = 1024;

/// How an argument or a result is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Hex,
    /// 32 flags without names.
    Bits,
    Int,
    Uint,
    Long,
    Ulong,
    /// 64 bits, which a 32-bit ABI spreads over registers in its own way.
    Wide,
    /// A number that is worth showing when it is zero.
    Id,
    Fd,
    Dirfd,
    /// A descriptor, unless the flags before it make the mapping anonymous.
    MappedFd,
    Text,
    Mode,
    /// A mode that counts only if the flags before it create a file.
    CreationMode,
    /// An option of the level before it.
    SocketOption,
    /// What the command before it takes.
    FcntlArgument,
    /// Constants, by their place among the table's sets.
    Set(usize),
    /// A number of ready descriptors.
    Ready,
}

/// What pairing must know of a call whose entry and exit do not simply alternate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It returns once, under its own number.
    Plain,
    /// It never returns.
    Exit,
    /// It also returns in the new task.
    Fork,
    /// It may return under another number, and in another thread.
    Exec,
    /// It may return as call -1, and its result is whatever the interrupted code had in that register.
    Sigreturn,
}

/// One system call.
#[derive(Debug)]
pub struct Call {
    /// As in `__NR_name`.
    pub name: &'static str,
    /// How it returns.
    pub role: Role,
    /// The name of the call that it is a variant of, or its own.
    pub(crate) family: &'static str,
    /// `None` if they are not known.
    pub(crate) arguments: Option<Vec<(&'static str, Kind)>>,
    pub(crate) result: Kind,
}

impl Call {
    /// A bit for each argument that points to text.
    pub fn text_arguments(&self) -> u8 {
        self.kinds().enumerate().map(|(place, kind)| u8::from(kind == Kind::Text) << place).sum()
    }

    /// Whether it takes a descriptor.
    pub fn takes_descriptor(&self) -> bool {
        self.kinds().any(|kind| matches!(kind, Kind::Fd | Kind::Dirfd | Kind::MappedFd))
    }

    fn kinds(&self) -> impl Iterator<Item = Kind> {
        self.arguments.iter().flatten().map(|(_, kind)| *kind)
    }
}

/// The calls of one ABI. The default has none, for an ABI that is not known.
#[derive(Debug, Default)]
pub struct Table {
    pub(crate) is_32_bit: bool,
    calls: Vec<Option<Call>>,
    pub(crate) sets: Vec<(&'static str, Set)>,
}

impl Table {
    /// Reads the built-in descriptions.
    pub fn new(abi: Abi) -> Self {
        let sets = constants::sets(abi).into_iter().collect();
        let mut table = Self { is_32_bit: abi.is_32_bit(), calls: Vec::new(), sets };
        let signatures: HashMap<_, _> = abi.lines(include_str!("signatures.txt")).collect();
        let call = |name: &'static str| {
            // Wider variants take the same arguments as the original, unless they have a line of their own.
            let originals = ["", "_time64", "_time32", "64", "32"].map(|suffix| name.strip_suffix(suffix));
            let family = originals.into_iter().flatten().find(|name| signatures.contains_key(name));
            table.describe(name, family.unwrap_or(name), family.map(|family| signatures[family]))
        };
        let calls = (0..NUMBERS).map(|number| abi.call_name(number).map(call)).collect();
        table.calls = calls;
        table
    }

    /// The tables of a kernel's own programs, and of its 32-bit ones.
    pub fn pair(abi: Abi) -> [Self; 2] {
        [Self::new(abi), abi.compat().map(Self::new).unwrap_or_default()]
    }

    fn describe(&self, name: &'static str, family: &'static str, signature: Option<&'static str>) -> Call {
        let (arguments, result) =
            signature.map(|text| text.split_once('>').unwrap_or((text, "long"))).unzip();
        let argument = |word: &'static str| {
            word.split_once(':').map_or((word, Kind::Hex), |(name, kind)| (name, self.kind(kind)))
        };
        let role = match name {
            _ if result == Some("never") => Role::Exit,
            "clone" | "clone3" | "fork" | "vfork" => Role::Fork,
            "execve" | "execveat" => Role::Exec,
            "rt_sigreturn" | "sigreturn" => Role::Sigreturn,
            _ => Role::Plain,
        };
        let arguments = arguments.map(|text| text.split_whitespace().map(argument).collect());
        Call { name, role, family, arguments, result: self.kind(result.unwrap_or("long")) }
    }

    pub(crate) fn kind(&self, name: &str) -> Kind {
        match name {
            "bits" => Kind::Bits,
            "int" => Kind::Int,
            "uint" => Kind::Uint,
            "long" => Kind::Long,
            "ulong" => Kind::Ulong,
            "wide" => Kind::Wide,
            "id" => Kind::Id,
            "fd" => Kind::Fd,
            "dirfd" => Kind::Dirfd,
            "mapped_fd" => Kind::MappedFd,
            "text" => Kind::Text,
            "mode" => Kind::Mode,
            "creation_mode" => Kind::CreationMode,
            "option" => Kind::SocketOption,
            "fcntl_arg" => Kind::FcntlArgument,
            "ready" => Kind::Ready,
            _ => self.sets.iter().position(|(set, _)| *set == name).map_or(Kind::Hex, Kind::Set),
        }
    }

    /// The value of a constant, such as `CLOEXEC` in `open`.
    pub(crate) fn constant(&self, set: &str, name: &str) -> Option<u32> {
        self.sets.iter().find(|(known, _)| *known == set)?.1.value_of(name)
    }

    /// The call with this number.
    #[inline]
    pub fn call(&self, number: i64) -> Option<&Call> {
        self.calls.get(usize::try_from(number).ok()?)?.as_ref()
    }

    /// Every call.
    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.calls.iter().flatten()
    }

    /// A register without the bits that the ABI lacks.
    #[inline]
    pub fn unsigned(&self, register: u64) -> u64 {
        if self.is_32_bit { u64::from(register as u32) } else { register }
    }

    /// The same, with its sign.
    #[inline]
    pub fn signed(&self, register: u64) -> i64 {
        if self.is_32_bit { i64::from(register as i32) } else { register as i64 }
    }
}
