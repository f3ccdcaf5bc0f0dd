//! The names of flags and of other constant arguments.

use foldhash::HashMap;

use crate::Abi;
use crate::text::{decimal, hex};

#[derive(Clone, Copy, Debug)]
struct Constant {
    name: &'static str,
    /// The name stands for this value of the bits in `mask`.
    value: u32,
    mask: u32,
    #[cfg_attr(not(test), expect(dead_code, reason = "tests find the constant in C's headers by it"))]
    spelling: &'static str,
}

/// The names for one kind of argument.
#[derive(Clone, Debug, Default)]
pub(crate) struct Set(Vec<Constant>);

/// Every set of an ABI, by name.
pub(crate) fn sets(abi: Abi) -> HashMap<&'static str, Set> {
    let number = |text: &str| match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    };
    let (mut sets, mut additions) = (HashMap::<_, Set>::default(), Vec::new());
    for (set, rest) in abi.lines(include_str!("constants.txt")) {
        let mut words = rest.split(' ');
        let (spelling, field) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
        if spelling == "+" {
            additions.push((set, field));
        }
        let constant = |word: &'static str| {
            let (name, value) = word.split_once('=')?;
            let value = number(value)?;
            let mask = match field {
                "|" => value,
                "=" => u32::MAX,
                _ => number(field.strip_prefix('&')?)?,
            };
            Some(Constant { name, value, mask, spelling })
        };
        sets.entry(set).or_default().0.extend(words.filter_map(constant));
    }
    for (set, other) in additions {
        let added = sets[other].0.clone();
        sets.entry(set).or_default().0.extend(added);
    }
    sets
}

impl Set {
    pub fn names_zero(&self) -> bool {
        self.0.iter().any(|constant| constant.value == 0)
    }

    pub fn value_of(&self, name: &str) -> Option<u32> {
        self.0.iter().find(|constant| constant.name == name).map(|constant| constant.value)
    }

    /// Appends the names, joined by `|`, and then the bits that have none.
    pub fn write(&self, value: u32, out: &mut Vec<u8>) {
        let mut named = 0;
        for constant in &self.0 {
            if value & constant.mask == constant.value && named & constant.mask == 0 {
                out.extend((named != 0).then_some(b'|'));
                out.extend_from_slice(constant.name.as_bytes());
                named |= constant.mask;
            }
        }
        let is_list = || self.0.iter().all(|constant| constant.mask != constant.value);
        if named == 0 && (value == 0 || (value as i32) < 256 && value as i32 > -256 && is_list()) {
            decimal(out, value as i32);
        } else if value & !named != 0 {
            out.extend((named != 0).then_some(b'|'));
            hex(out, (value & !named).into());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Write;

    use super::*;
    use crate::NUMBERS;

    const KERNEL_HEADERS: &str = "asm/unistd linux/fcntl linux/stat linux/mman linux/fadvise linux/futex \
        asm/signal linux/sched linux/fs linux/wait linux/time linux/resource asm/termbits asm/ioctls linux/prctl \
        linux/eventpoll linux/random linux/mount linux/memfd linux/close_range linux/bpf";
    /// The kernel leaves these to the C library's headers.
    const LIBRARY_HEADERS: &str = "sys/socket netinet/in netinet/tcp";
    const LIBRARY_SETS: [&str; 7] =
        ["family", "socket", "level", "socket_option", "tcp_option", "msg", "shutdown"];

    /// C that compiles only if the tables agree with its headers.
    fn assertions(abi: Abi, of_library: bool) -> String {
        let x86 = if matches!(abi, Abi::I386 | Abi::X86_64) { " asm/prctl" } else { "" };
        let headers = if of_library { LIBRARY_HEADERS.into() } else { format!("{KERNEL_HEADERS}{x86}") };
        let mut source: String = headers.split(' ').map(|name| format!("#include <{name}.h>\n")).collect();
        for (_, set) in sets(abi).into_iter().filter(|(name, _)| LIBRARY_SETS.contains(name) == of_library) {
            for Constant { name, value, spelling, .. } in set.0.into_iter().filter(|it| it.spelling != "*_OK")
            {
                let name = spelling.replace('*', name);
                writeln!(source, "_Static_assert((unsigned) {name} == {value}u, \"{name}\");").unwrap();
            }
        }
        // Headers lack the calls that are newer than they are.
        for (number, name) in (0..NUMBERS).filter_map(|number| Some((number, abi.call_name(number)?))) {
            let check = format!("_Static_assert(__NR_{name} == {number}, \"{name}\");");
            writeln!(source, "#ifdef __NR_{name}\n{check}\n#endif").unwrap();
        }
        source
    }

    #[test]
    fn numbers_and_constants_are_those_of_each_architectures_headers() {
        let folder = ferf_testkit::scratch();
        for (abi, triple, macros) in [
            (Abi::X86_64, "x86_64-linux-gnu", "__x86_64__ __LP64__"),
            (Abi::I386, "i686-linux-gnu", "__i386__"),
            (Abi::Arm64, "aarch64-linux-gnu", "__aarch64__ __LP64__"),
            (Abi::Arm, "arm-linux-gnueabihf", "__arm__ __ARM_EABI__ __ARM_PCS_VFP"),
            (Abi::S390x, "s390x-linux-gnu", "__s390__ __s390x__ __LP64__"),
            (Abi::Riscv64, "riscv64-linux-gnu", "__riscv __LP64__"),
            (Abi::Ppc64, "powerpc64le-linux-gnu", "__powerpc__ __powerpc64__ __LP64__"),
        ] {
            let Some(headers) = ferf_testkit::installed(&format!("/usr/{triple}/include/linux")) else {
                continue;
            };
            // Constants need no cross compiler: only that architecture's headers, and its macros.
            let mut flags = vec!["-fsyntax-only".into(), "-U__x86_64__".into(), "-U__aarch64__".into()];
            flags.extend(macros.split(' ').map(|name| format!("-D{name}")));
            flags.push(format!("-I{}/..", headers.display()));
            ferf_testkit::compile("gcc", folder.path(), "kernel.c", &assertions(abi, false), &flags);
        }
        ferf_testkit::compile("gcc", folder.path(), "library.c", &assertions(Abi::X86_64, true), &["-c"]);
    }

    #[test]
    fn bits_without_a_name_are_kept() {
        let text = |abi, set: &str, value| {
            let mut out = Vec::new();
            sets(abi)[set].write(value, &mut out);
            String::from_utf8(out).unwrap()
        };
        assert_eq!(text(Abi::X86_64, "open", 0x4010_1000), "RDONLY|SYNC|0x40000000");
        assert_eq!(text(Abi::X86_64, "open", 0x4001), "WRONLY|DIRECT");
        assert_eq!(text(Abi::Arm64, "open", 0x4001), "WRONLY|DIRECTORY");
        assert_eq!(text(Abi::X86_64, "signal", 34), "34");
        assert_eq!(text(Abi::X86_64, "prot", 0), "NONE");
    }
}
