//! Makes a recording's file or directory, without losing what was there.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::process::geteuid;

use super::WriteError;
use crate::layout::{MAIN_FILE, data_file_number};

/// Recordings hold stack contents and kernel addresses, so only their owner may read them.
const PRIVATE: u32 = 0o600;

/// A new file that takes the place of another only once it is whole. If it is dropped, the other stays.
pub struct Replacement {
    new: tempfile::TempPath,
    place: PathBuf,
}

impl Replacement {
    /// An empty file beside `place`; `None` if that is a FIFO or a device, which is written as it is.
    pub fn of(place: &Path) -> io::Result<Option<Self>> {
        if is_opened_in_place(place) {
            return Ok(None);
        }
        let place = std::path::absolute(place)?;
        let new = tempfile::NamedTempFile::with_prefix_in(".ferf-", place.parent().unwrap_or(&place))?;
        Ok(Some(Self { new: new.into_temp_path(), place }))
    }

    /// Where to write it.
    pub fn path(&self) -> &Path {
        &self.new
    }

    /// Puts it in its place. What was there is kept as `.old`.
    pub fn commit(self) -> Result<(), WriteError> {
        make_room(&self.place)?;
        Ok(self.new.persist(&self.place).map_err(|failure| failure.error)?)
    }
}

fn is_opened_in_place(path: &Path) -> bool {
    // `/dev/stdout` leads to whatever the shell opened, and is not ours to rename.
    let is_descriptor = path.is_symlink() && (path.starts_with("/dev") || path.starts_with("/proc"));
    is_descriptor || fs::metadata(path).is_ok_and(|existing| !existing.is_file() && !existing.is_dir())
}

/// Opens a FIFO or a device as it is, and anything else afresh.
pub fn create_file(path: &Path) -> Result<File, WriteError> {
    if is_opened_in_place(path) {
        return Ok(OpenOptions::new().write(true).truncate(true).open(path)?);
    }
    // Whoever made an empty file for us, with mktemp say, may still hold it open.
    let is_ours_and_empty =
        |file: fs::Metadata| file.is_file() && file.len() == 0 && file.uid() == geteuid().as_raw();
    if fs::symlink_metadata(path).is_ok_and(is_ours_and_empty) {
        let file = OpenOptions::new().write(true).open(path)?;
        file.set_permissions(Permissions::from_mode(PRIVATE))?;
        return Ok(file);
    }
    make_room(path)?;
    Ok(create_private(path)?)
}

/// Returns the directory's main file.
pub fn create_directory(path: &Path) -> Result<File, WriteError> {
    make_room(path)?;
    DirBuilder::new().mode(0o700).create(path)?;
    Ok(create_private(&path.join(MAIN_FILE))?)
}

pub fn create_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create_new(true).mode(PRIVATE).open(path)
}

fn make_room(path: &Path) -> Result<(), WriteError> {
    let existing = match fs::symlink_metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        existing => existing?,
    };
    if existing.is_file() && existing.len() == 0 {
        return Ok(fs::remove_file(path)?);
    }
    if path.is_dir() {
        check_is_recording(path)?;
    } else if path.exists() && !path.is_file() {
        return Err(WriteError::InTheWay(path.into()));
    }
    let mut old = path.components().as_path().as_os_str().to_owned();
    old.push(".old");
    let old = Path::new(&old);
    match fs::symlink_metadata(old) {
        Ok(older) if older.is_dir() => check_is_recording(old).and_then(|()| Ok(fs::remove_dir_all(old)?))?,
        Ok(_) if existing.is_dir() => fs::remove_file(old)?,
        _ => {}
    }
    Ok(fs::rename(path, old)?)
}

/// Only a directory that holds a recording and nothing else is moved or removed.
fn check_is_recording(directory: &Path) -> Result<(), WriteError> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name();
        let is_data =
            (name == MAIN_FILE || data_file_number(&name).is_some()) && entry.file_type()?.is_file();
        if !is_data && name != "kcore_dir" {
            return Err(WriteError::InTheWay(directory.into()));
        }
    }
    Ok(())
}
