//! Random x86-64 programs, and random runs of them. The benchmark makes its traces with this too.

use fastrand::Rng;
use ferf_intel_pt::{Classified, Encoder, Far, Flow};

/// Addresses cross a multiple of 4 GiB, so that every form of compression is needed.
pub const BASE: u64 = 0x7f00_ffff_f000;

const PLAIN: [&[u8]; 5] =
    [&[0x90], &[0x01, 0xd8], &[0x48, 0x8b, 0x07], &[0xb8, 1, 2, 3, 4], &[0xc5, 0xfd, 0x6f, 0x44, 0x24, 0x20]];

pub struct Program {
    pub code: Vec<u8>,
    /// By offset: the instruction that starts there, and the chance in 256 that its condition holds.
    instructions: Vec<Option<(Classified, u8)>>,
    functions: Vec<u64>,
}

/// What befalls a run.
#[derive(Clone, Copy)]
pub struct Weather {
    /// One instruction in this many meets an event.
    pub events_every: u32,
    /// Overflows, and returns to where no call was made.
    pub is_rough: bool,
}

impl Program {
    /// With `loops`, most of the time goes to short loops of about a hundred rounds.
    pub fn random(rng: &mut Rng, functions: usize, loops: bool) -> Self {
        let mut program = Self { code: Vec::new(), instructions: Vec::new(), functions: Vec::new() };
        for _ in 0..functions {
            let start = program.end();
            for _ in 0..rng.u32(2..10) {
                program.add_block(rng, loops);
            }
            program.add(&[0xc3], Flow::Return, 0);
            program.functions.push(start);
        }
        // The main loop calls them all.
        let main = program.end();
        program.add(&[0xff, 0xd0], Flow::IndirectCall, 0);
        program.add_direct(&[0xe9], Flow::Jump, main, 0);
        program.functions.push(main);
        program
    }

    fn end(&self) -> u64 {
        BASE + self.code.len() as u64
    }

    fn add(&mut self, bytes: &[u8], flow: Flow, chance: u8) {
        self.instructions.push(Some((Classified { len: bytes.len() as u8, flow }, chance)));
        self.code.extend(bytes);
        self.instructions.resize(self.code.len(), None);
    }

    fn add_direct(&mut self, opcode: &[u8], flow: fn(u64) -> Flow, target: u64, chance: u8) {
        let distance = target.wrapping_sub(self.end() + opcode.len() as u64 + 4) as u32;
        self.add(&[opcode, &distance.to_le_bytes()].concat(), flow(target), chance);
    }

    fn add_block(&mut self, rng: &mut Rng, loops: bool) {
        let start = self.end();
        for _ in 0..rng.u32(1..7) {
            self.add(PLAIN[rng.usize(..PLAIN.len())], Flow::Plain, 0);
        }
        let skipped = PLAIN[rng.usize(..PLAIN.len())];
        let after = self.end() + skipped.len() as u64;
        match rng.u32(..100) {
            0..50 if loops => self.add_direct(&[0x0f, 0x85], Flow::Conditional, start, 253),
            0..10 => self.add_direct(&[0x0f, 0x85], Flow::Conditional, start, 128),
            10..70 => self.add_direct(&[0x0f, 0x84], Flow::Conditional, after + 6, rng.u8(..)),
            70..78 => self.add_direct(&[0xe9], Flow::Jump, after + 5, 0),
            78..90 if !self.functions.is_empty() => {
                self.add_direct(&[0xe8], Flow::Call, self.functions[rng.usize(..self.functions.len())], 0);
            }
            90..92 => self.add(&[0xff, 0xd0], Flow::IndirectCall, 0),
            92..95 => self.add(&[0xff, 0xe0], Flow::IndirectJump, 0),
            95 => self.add_direct(&[0xe8], Flow::Call, self.end() + 5, 0),
            96 => self.add(&[0x0f, 0x05], Flow::Far(Far::SystemCall), 0),
            97 => self.add(&[0xf3, 0x0f, 0xae, 0xe0], Flow::PtWrite, 0),
            98 => {
                self.add(&[0x0f, 0x22, 0xd8], Flow::MovToCr3, 0);
                // Without a packet between them, libipt takes a later system call's TIP.PGD for this move's.
                self.add_direct(&[0x0f, 0x84], Flow::Conditional, after + 9, 128);
            }
            _ => {}
        }
        self.add(skipped, Flow::Plain, 0);
    }

    /// Runs `steps` instructions, and tells `ran` the address and time of each.
    pub fn run(
        &self,
        rng: &mut Rng,
        weather: Weather,
        steps: u64,
        encoder: &mut Encoder,
        mut ran: impl FnMut(u64, u64),
    ) {
        let main = self.functions[self.functions.len() - 1];
        let function = |rng: &mut Rng| self.functions[rng.usize(..self.functions.len() - 1)];
        let (mut address, mut returns, mut time, mut in_transaction) = (main, Vec::new(), 1 << 40, false);
        encoder.advance_time(time, 0);
        encoder.enable(address);
        for _ in 0..steps {
            if rng.u32(..weather.events_every) == 0 {
                let elsewhere = function(rng);
                address = befall(rng, weather, encoder, (address, elsewhere), &mut in_transaction);
            }
            let (instruction, chance) = self.instructions[(address - BASE) as usize].expect("an instruction");
            let following = address + u64::from(instruction.len);
            let next = match instruction.flow {
                Flow::Jump(target) | Flow::Call(target) => target,
                Flow::Conditional(target) if rng.u8(..) < chance => target,
                Flow::IndirectCall => function(rng),
                Flow::Return if weather.is_rough && rng.u8(..) < 8 => main,
                Flow::Return => returns.pop().unwrap_or(main),
                _ => following,
            };
            let cycles = rng.u64(..8);
            time += cycles;
            encoder.advance_time(time, cycles);
            ran(address, time);
            match instruction.flow {
                Flow::Call(_) | Flow::IndirectCall if next != following => returns.push(following),
                Flow::MovToCr3 => encoder.set_cr3(rng.u64(1..4) << 12, false),
                _ => {}
            }
            if matches!(instruction.flow, Flow::Far(_)) && rng.bool() {
                encoder.leave(address, instruction, None);
                encoder.enable(next);
            } else {
                encoder.instruction(address, instruction, next);
            }
            if instruction.flow == Flow::PtWrite {
                encoder.ptwrite(rng.u32(..).into(), rng.bool(), rng.bool().then_some(address));
            }
            address = next;
        }
        encoder.disable(address);
    }
}

/// Returns the address at which the run goes on.
fn befall(
    rng: &mut Rng,
    weather: Weather,
    encoder: &mut Encoder,
    (address, elsewhere): (u64, u64),
    in_transaction: &mut bool,
) -> u64 {
    match rng.u32(..5) {
        _ if *in_transaction && rng.bool() => {
            *in_transaction = false;
            encoder.abort(address, elsewhere);
            return elsewhere;
        }
        0 => {
            *in_transaction = !*in_transaction;
            encoder.transaction(address, *in_transaction);
        }
        1 => {
            encoder.set_cr3(rng.u64(1..4) << 12, rng.bool());
            encoder.interrupt(address, elsewhere);
            return elsewhere;
        }
        2 if weather.is_rough => {
            // The interrupt proves all that ran before the overflow.
            encoder.interrupt(address, address);
            encoder.overflow(Some(elsewhere));
            return elsewhere;
        }
        _ => {
            encoder.disable(address);
            encoder.enable(address);
        }
    }
    address
}
