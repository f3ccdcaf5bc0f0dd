//! Installed tables: one file of JSON lines for each import, as `docs/events.md` describes.

use std::cmp::Reverse;
use std::env;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use memchr::{memchr, memmem};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::entry::Table;
use crate::{Definition, Error, Event, machine};

const FORMAT: u32 = 1;
const EXTENSION: &str = "jsonl";
const SUBFOLDER: &str = "ferf/tables";

/// A file's first line.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Index {
    format: u32,
    /// Patterns of CPU ids, each with the number of its table. The first that matches wins.
    cpus: Vec<(String, usize)>,
    /// The tables that apply whatever the CPU.
    always: Vec<usize>,
    /// The length in bytes of each table's lines.
    lengths: Vec<u64>,
}

/// The tables of one import.
#[derive(Default)]
pub struct Collection {
    pub(crate) tables: Vec<Table>,
    pub(crate) cpus: Vec<(String, usize)>,
    pub(crate) always: Vec<usize>,
    /// The entries that were left out, each with the reason.
    pub omissions: Vec<Error>,
}

impl Collection {
    /// The numbers of tables, events and metrics.
    pub fn counts(&self) -> [usize; 3] {
        let sum = |count: fn(&Table) -> usize| self.tables.iter().map(count).sum();
        [self.tables.len(), sum(|table| table.events.len()), sum(|table| table.metrics.len())]
    }

    /// Whether one of the tables is for this CPU.
    pub fn covers(&self, cpu_id: &str) -> bool {
        self.cpus.iter().any(|(pattern, _)| machine::covers(pattern, cpu_id))
    }

    /// Writes the file at `path`. An earlier one stays whole until the new one is.
    pub fn install(&self, path: &Path) -> Result<(), Error> {
        let write = || -> io::Result<()> {
            let (mut lines, mut lengths) = (Vec::new(), Vec::new());
            for table in &self.tables {
                let start = lines.len();
                table.events.iter().try_for_each(|event| write_line(&mut lines, event))?;
                table.metrics.iter().try_for_each(|metric| write_line(&mut lines, metric))?;
                lengths.push((lines.len() - start) as u64);
            }
            let index =
                Index { format: FORMAT, cpus: self.cpus.clone(), always: self.always.clone(), lengths };
            let folder = path.parent().unwrap_or(path);
            fs::create_dir_all(folder)?;
            let mut file =
                tempfile::Builder::new().permissions(Permissions::from_mode(0o644)).tempfile_in(folder)?;
            write_line(&mut file, &index)?;
            file.write_all(&lines)?;
            file.as_file().sync_all()?;
            Ok(file.persist(path).map(drop)?)
        };
        write().map_err(|error| Error::in_file(path, error))
    }
}

fn write_line(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    out.write_all(&serde_json::to_vec(value)?)?;
    out.write_all(b"\n")
}

/// Where the import of this name is kept in a folder.
pub fn path(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("{name}.{EXTENSION}"))
}

/// The folder of the user's own tables.
pub fn user_folder() -> Option<PathBuf> {
    let data = env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    Some(data.or_else(|| Some(env::home_dir()?.join(".local/share")))?.join(SUBFOLDER))
}

/// The user's folder, then the system's.
pub(crate) fn folders() -> Vec<PathBuf> {
    let system = env::var_os("XDG_DATA_DIRS").filter(|list| !list.is_empty());
    let system = system.unwrap_or_else(|| "/usr/local/share:/usr/share".into());
    let system = env::split_paths(&system).filter(|folder| folder.is_absolute());
    user_folder().into_iter().chain(system.map(|folder| folder.join(SUBFOLDER))).collect()
}

/// The lines of one table. Only those that are asked for are parsed.
pub(crate) struct Section {
    path: PathBuf,
    lines: Vec<u8>,
    /// The ids of the machine's CPUs that it is for.
    pub cpu_ids: Vec<String>,
}

impl Section {
    /// The tables for these CPUs, from each folder's newest file to its oldest.
    pub fn load(folders: &[PathBuf], cpu_ids: &[String]) -> Result<Vec<Self>, Error> {
        let mut sections = Vec::new();
        for folder in folders {
            let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
            let mut paths: Vec<_> = paths
                .filter(|path| path.extension().is_some_and(|end| end == EXTENSION) && path.is_file())
                .collect();
            paths.sort_by_cached_key(|path| {
                (Reverse(path.metadata().and_then(|file| file.modified()).ok()), path.clone())
            });
            for path in paths {
                sections.extend(Self::read(&path, cpu_ids).map_err(|error| damaged(&path, error))?);
            }
        }
        Ok(sections)
    }

    fn read(path: &Path, cpu_ids: &[String]) -> io::Result<Vec<Self>> {
        let (mut file, mut first) = (BufReader::new(File::open(path)?), String::new());
        let start = file.read_line(&mut first)? as u64;
        let index: Index = serde_json::from_str(&first)?;
        if index.format != FORMAT {
            return Err(io::Error::other(format!(
                "its format is {}, and this ferf reads {FORMAT}",
                index.format
            )));
        }
        let end = index.lengths.iter().try_fold(start, |sum, &length| sum.checked_add(length));
        if end != Some(file.get_ref().metadata()?.len()) {
            return Err(io::Error::other("its length is not what its first line says"));
        }
        let table_of =
            |id: &String| Some(index.cpus.iter().find(|(pattern, _)| machine::covers(pattern, id))?.1);
        let chosen: Vec<_> = cpu_ids.iter().map(|id| (id, table_of(id))).collect();
        let (mut sections, mut offset) = (Vec::new(), start);
        for (table, &length) in index.lengths.iter().enumerate() {
            let users = chosen.iter().filter(|(_, own)| *own == Some(table) || index.always.contains(&table));
            let cpu_ids: Vec<_> = users.map(|&(id, _)| id.clone()).collect();
            if !cpu_ids.is_empty() {
                let mut lines = Vec::new();
                file.seek(SeekFrom::Start(offset))?;
                (&mut file).take(length).read_to_end(&mut lines)?;
                sections.push(Self { path: path.into(), lines, cpu_ids });
            }
            offset += length;
        }
        Ok(sections)
    }

    /// The events of this lower-case name, or all.
    pub fn events(&self, name: Option<&str>) -> Result<Vec<Event>, Error> {
        self.entries(&format!(
            "{{\"event\":{}",
            name.map_or(String::new(), |name| serde_json::json!(name).to_string())
        ))
    }

    pub fn metrics(&self) -> Result<Vec<Definition>, Error> {
        self.entries("{\"metric\":")
    }

    fn entries<T: DeserializeOwned>(&self, opening: &str) -> Result<Vec<T>, Error> {
        let starts = memmem::find_iter(&self.lines, opening);
        let lines = starts.filter(|&at| at == 0 || self.lines[at - 1] == b'\n').map(|at| {
            let rest = &self.lines[at..];
            serde_json::from_slice(&rest[..memchr(b'\n', rest).unwrap_or(rest.len())])
        });
        lines.collect::<Result<_, _>>().map_err(|error| damaged(&self.path, error.into()))
    }
}

fn damaged(path: &Path, error: io::Error) -> Error {
    Error::in_file(path, format!("{error}; delete it, or import its tables again"))
}
