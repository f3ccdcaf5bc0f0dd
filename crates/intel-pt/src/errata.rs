//! Faults of particular CPUs that a decoder must be told of.
//!
//! Those whose packets could mean nothing else are undone on every CPU: BDM70 (a FUP in a PSB+ just before
//! TIP.PGE), SKD010 (no FUP after OVF), APL11 and APL12 (a stray TIP.PGD or FUP after OVF). SKL014 (a TIP.PGD with
//! no address) needs only [`Code::is_traced`](crate::Code::is_traced). SKL168 (a lost CYC) harms only a
//! calibration of cycles against time, and none is made.

use crate::packet::{BadPacket, Packet, Parser};

/// The errata to work around, by Intel's names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Errata {
    /// The branch just before a transaction's abort may have the wrong target.
    pub bdm64: bool,
    /// An OVF may replace all but the first byte of a CYC.
    pub skd007: bool,
    /// A VM entry that ends tracing may get a FUP, as if it had not run.
    pub skd022: bool,
    /// In a guest with a scaled or offset TSC, a TMA is corrupt and has an extra byte.
    pub skz84: bool,
}

impl Errata {
    /// Those of a CPU, by the family and model that /proc/cpuinfo shows.
    pub fn of_cpu(family: u32, model: u32) -> Self {
        let is = |models: &[u32]| family == 6 && models.contains(&model);
        let skylake_client = is(&[0x4e, 0x5e, 0x8e, 0x9e, 0xa5, 0xa6]);
        let server = is(&[0x55, 0x6a, 0x6c, 0x8f, 0xad, 0xae, 0xcf]) || (family, model) == (0x13, 1);
        let later_client = is(&[0x66, 0x7d, 0x7e, 0x8c, 0x8d, 0xa7, 0xa8]);
        let hybrid = is(&[0x97, 0x9a, 0xaa, 0xac, 0xb5, 0xb7, 0xba, 0xbd, 0xbf, 0xc5, 0xc6, 0xcc, 0xd5])
            || matches!((family, model), (0x12, 1 | 3));
        Self {
            bdm64: is(&[0x3d, 0x47, 0x4f, 0x56]),
            skd007: skylake_client,
            skd022: skylake_client || server || later_client || hybrid,
            skz84: server,
        }
    }

    /// The next packet as the CPU meant it.
    #[inline]
    pub(crate) fn parse(self, parser: &mut Parser, bytes: &[u8]) -> Result<(Packet, usize), BadPacket> {
        match *bytes {
            [cyc, 2, 0xf3, ..] if self.skd007 && cyc & 7 == 7 => Ok((parser.parse(&bytes[1..])?.0, 3)),
            [2, 0x73, _, _, reserved, _, top, _, ..] if self.skz84 && (reserved != 0 || top > 1) => {
                Ok((Packet::Pad, 8))
            }
            _ => parser.parse(bytes),
        }
    }
}
