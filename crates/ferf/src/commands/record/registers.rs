//! `-I` and `--user-regs`.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use ferf_abi::RegisterBlock;
use ferf_events::{Plan, RegisterRequest};
use ferf_host::Host;

const LIST: &str = "?";

#[derive(clap::Args, Clone, Debug)]
#[group(id = "registers")]
pub struct RegisterArgs {
    /// Record these registers of the interrupted code, as in -Iax,r16,ssp,zmm; -I? lists them [default: the
    /// classic ones]
    #[arg(short = 'I', long, value_name = "NAME,...", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "", help_heading = "Contents")]
    intr_regs: Option<String>,
    /// Record these registers of user space, even in a sample of the kernel; --user-regs=? lists them
    #[arg(long, value_name = "NAME,...", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "", help_heading = "Contents")]
    user_regs: Option<String>,
}

impl RegisterArgs {
    fn lists(&self) -> impl Iterator<Item = (RegisterBlock, &str)> {
        [(RegisterBlock::Interrupt, &self.intr_regs), (RegisterBlock::User, &self.user_regs)]
            .into_iter()
            .filter_map(|(block, list)| Some((block, list.as_deref()?)))
    }

    pub fn is_wanted(&self) -> bool {
        self.lists().next().is_some()
    }

    /// The block whose registers are to be listed, in place of a recording.
    pub fn listed_block(&self) -> Option<RegisterBlock> {
        self.lists().find(|(_, list)| *list == LIST).map(|(block, _)| block)
    }

    /// Adds the registers to the plan, and returns the mask of the user's that are to be stored.
    pub fn apply(&self, host: &Arc<dyn Host>, plan: &mut Plan) -> anyhow::Result<u64> {
        if !self.is_wanted() {
            return Ok(0);
        }
        let mut request = request()?;
        let added = self.lists().try_for_each(|(block, list)| request.add(block, list));
        added.and_then(|()| request.apply(host, plan)).map_err(|cause| anyhow!(cause))
    }
}

/// What `-I?` prints.
pub fn available(host: &Arc<dyn Host>, plan: &Plan, block: RegisterBlock) -> anyhow::Result<String> {
    let names = request()?.available(host, plan, block).map_err(|cause| anyhow!(cause))?;
    Ok(format!("available registers: {}", names.join(" ")))
}

/// Whether the word after `-I` is its value, and not a command such as `ip` or `ss`.
pub fn is_register_list(word: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_program = || std::env::split_paths(&path).any(|folder| folder.join(word).exists());
    word == LIST || request().is_ok_and(|mut it| it.add(RegisterBlock::User, word).is_ok()) && !is_program()
}

fn request() -> anyhow::Result<RegisterRequest> {
    super::args::elf_machine().map(RegisterRequest::new).context("cannot name this architecture's registers")
}
