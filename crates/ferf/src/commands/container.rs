//! The flags of `report` and `script` that show the file itself.

use std::path::Path;

use ferf_perfdata::Reader;
use ferf_views::raw;

use crate::output;

#[derive(clap::Args)]
#[command(next_help_heading = "The file itself")]
pub struct ContainerArgs {
    /// First print the machine, the command line and the events
    #[arg(long)]
    pub header: bool,
    /// Print only those
    #[arg(long)]
    header_only: bool,
    /// Add topology and caches to the header
    #[arg(short = 'I', long)]
    show_info: bool,
    /// Print every record in hex and decoded, in place of the usual output
    #[arg(short = 'D', long, conflicts_with = "FilterArgs")]
    dump_raw_trace: bool,
}

impl ContainerArgs {
    /// Prints what was asked for, and returns whether that is all there is to print.
    pub fn print(&self, reader: &mut Reader, path: &Path, dump_ends_in_stats: bool) -> anyhow::Result<bool> {
        if self.header || self.header_only {
            output::to_stdout(|out| raw::write_header(out, reader, self.show_info))?;
        }
        if self.dump_raw_trace && !self.header_only {
            let path = path.to_string_lossy();
            output::warn_of_damage(raw::write_dump(
                &mut output::stdout()?,
                reader,
                &path,
                dump_ends_in_stats,
            )?);
        }
        Ok(self.header_only || self.dump_raw_trace)
    }
}
