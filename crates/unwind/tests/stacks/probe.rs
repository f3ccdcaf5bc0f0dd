//! Builds and runs `probe.c`, and reads what it wrote.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use ferf_binaries::{Binary, Origin};
use ferf_testkit::TempDir;
use ferf_unwind::{Arch, CallFrameInfo, End, Frame, Located, Registers, Stack, Unwinder};

pub struct Sample {
    pub registers: Registers,
    pub stack: Vec<u8>,
    /// libgcc's backtrace: the instruction pointer, then return addresses.
    pub truth: Vec<u64>,
}

pub struct Mapping {
    pub range: Range<u64>,
    pub offset: u64,
    pub path: PathBuf,
    pub info: Option<CallFrameInfo>,
}

pub struct Probe {
    pub samples: Vec<Sample>,
    pub mappings: Vec<Mapping>,
    pub program: PathBuf,
    arch: Arch,
    _dir: TempDir,
}

impl Probe {
    /// Runs on this machine, which must be an x86-64 one.
    pub fn native(flags: &[&str]) -> Option<Self> {
        if !cfg!(target_arch = "x86_64") {
            ferf_testkit::skip("the probe single-steps only on x86");
            return None;
        }
        let arch = if flags.contains(&"-m32") { Arch::I386 } else { Arch::X86_64 };
        Self::run(arch, "gcc", flags, |_| Command::new("./probe"))
    }

    /// Runs on an emulated kernel.
    pub fn in_guest(arch: Arch, machine: &str, compiler: &str, flags: &[&str]) -> Option<Self> {
        Self::run(arch, &ferf_testkit::cross_compiler(compiler)?, &[flags, &["-static"]].concat(), |dir| {
            let mut guest = ferf_testkit::tool("guest");
            guest.arg(machine).arg(dir).args(["--", "./probe"]);
            guest
        })
    }

    fn run(arch: Arch, compiler: &str, flags: &[&str], command: impl Fn(&Path) -> Command) -> Option<Self> {
        let dir = ferf_testkit::scratch();
        let flags = [&["-O2", "-pthread", "-Wl,-z,lazy"], flags].concat();
        let program =
            ferf_testkit::compile(compiler, dir.path(), "probe.c", include_str!("probe.c"), &flags)?;
        ferf_testkit::stdout(command(dir.path()).current_dir(&dir));
        let maps = fs::read_to_string(dir.path().join("maps")).unwrap();
        let mappings = maps.lines().filter_map(|line| mapping(line, dir.path())).collect();
        let samples = samples(arch, &fs::read(dir.path().join("samples")).unwrap());
        assert!(samples.len() > 50, "{} samples", samples.len());
        Some(Self { samples, mappings, program, arch, _dir: dir })
    }

    /// Changes a section of the program. Call it before the first walk.
    pub fn edit_section(&self, name: &str, edit: impl FnOnce(&mut [u8])) {
        let headers = ferf_testkit::stdout(Command::new("readelf").arg("-SW").arg(&self.program));
        let mut columns = headers.split_whitespace().skip_while(|&word| word != name).skip(3);
        let [offset, size] = [(); 2].map(|()| usize::from_str_radix(columns.next().unwrap(), 16).unwrap());
        let mut bytes = fs::read(&self.program).unwrap();
        edit(&mut bytes[offset..][..size]);
        fs::write(&self.program, bytes).unwrap();
    }

    pub fn locate(&self, address: u64) -> Option<Located<'_>> {
        let (id, mapping) =
            (0..).zip(&self.mappings).find(|(_, mapping)| mapping.range.contains(&address))?;
        Some(Located {
            id,
            info: mapping.info.as_ref(),
            offset: address - mapping.range.start + mapping.offset,
        })
    }

    pub fn stack<'a>(&self, sample: &'a Sample, part: Range<usize>) -> Stack<'a> {
        let start = sample.registers.sp() + part.start as u64;
        Stack { start, bytes: &sample.stack[part], big_endian: self.arch == Arch::S390x }
    }

    pub fn walk(&self, unwinder: &mut Unwinder, sample: &Sample) -> (Vec<Frame>, End) {
        let (mut frames, stack) = (Vec::new(), self.stack(sample, 0..sample.stack.len()));
        let locate = |address| self.locate(address);
        let end = unwinder.unwind(&mut sample.registers.clone(), &stack, locate, |frame| frames.push(*frame));
        (frames, end)
    }
}

fn mapping(line: &str, dir: &Path) -> Option<Mapping> {
    let [range, permissions, offset, _, _, name] = *line.split_whitespace().collect::<Vec<_>>() else {
        return None;
    };
    let hex = |text| u64::from_str_radix(text, 16).unwrap();
    let (start, end) = range.split_once('-')?;
    let path = dir.join(if name.ends_with("/probe") { "probe" } else { name });
    let origin = Origin::File { path: path.clone(), build_id: None, inode: None };
    let info = Some(CallFrameInfo::new(Arc::new(Binary::new(origin, Arc::default()))));
    permissions.contains('x').then(|| Mapping {
        range: hex(start)..hex(end),
        offset: hex(offset),
        path,
        info,
    })
}

fn samples(arch: Arch, mut bytes: &[u8]) -> Vec<Sample> {
    fn words(bytes: &mut &[u8], count: u64) -> Vec<u64> {
        let (words, _) = bytes.split_off(..8 * count as usize).unwrap().as_chunks();
        words.iter().map(|&word| u64::from_le_bytes(word)).collect()
    }
    let (abi, mask) = (if matches!(arch, Arch::I386 | Arch::Arm) { 1 } else { 2 }, arch.sample_mask());
    let mut samples = Vec::new();
    while !bytes.is_empty() {
        let values = (0..).zip(words(&mut bytes, 34)).filter(|(bit, _)| mask >> bit & 1 == 1);
        let registers = Registers::from_sample(arch, abi, mask, values.map(|(_, value)| value)).unwrap();
        let count = words(&mut bytes, 1)[0];
        let truth = words(&mut bytes, count);
        let size = words(&mut bytes, 1)[0] as usize;
        samples.push(Sample { registers, truth, stack: bytes.split_off(..size).unwrap().into() });
    }
    samples
}
