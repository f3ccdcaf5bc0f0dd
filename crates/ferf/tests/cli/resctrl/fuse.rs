//! Mounts a [`Model`] through FUSE, so that real system calls reach it. The protocol is that of linux/fuse.h.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use ferf_abi::{ByteOrder, Reader, Writer};
use ferf_testkit::{TempDir, program, scratch, skip};
use rustix::io::Errno;

use super::model::{Model, Node};

const ORDER: ByteOrder = ByteOrder::NATIVE;
const LOOKUP: u32 = 1;
const GETATTR: u32 = 3;
const MKDIR: u32 = 9;
const RMDIR: u32 = 11;
const OPEN: u32 = 14;
const READ: u32 = 15;
const WRITE: u32 = 16;
const INIT: u32 = 26;
const OPENDIR: u32 = 27;
const READDIR: u32 = 28;
/// FORGET, INTERRUPT and BATCH_FORGET.
const UNANSWERED: [u32; 3] = [2, 36, 42];
const ATOMIC_O_TRUNC: u32 = 1 << 3;
const DIRECT_IO: u32 = 1;

/// A model, mounted in a temporary folder until this is dropped.
pub struct Mounted {
    pub scratch: TempDir,
    pub root: PathBuf,
    model: Arc<Mutex<Model>>,
}

impl Mounted {
    pub fn new(model: Model) -> Option<Self> {
        let (mount, scratch) = (program("mount")?, scratch());
        let root = scratch.path().join("resctrl");
        fs::create_dir(&root).unwrap();
        let device = File::options().read(true).write(true).open("/dev/fuse").ok().filter(|device| {
            let options = "fd=0,rootmode=40000,user_id=0,group_id=0";
            let mut mount = Command::new(mount);
            mount.args(["-c", "-i", "-t", "fuse", "-o", options, "model"]).arg(&root);
            mount.stdin(device.try_clone().unwrap()).output().unwrap().status.success()
        });
        let Some(device) = device else {
            skip("this user cannot mount through /dev/fuse");
            return None;
        };
        let model = Arc::new(Mutex::new(model));
        let server = Server { model: model.clone(), paths: vec![String::new(); 2], text: Vec::new() };
        thread::spawn(move || server.run(device));
        Some(Self { scratch, root, model })
    }

    pub fn model(&self) -> MutexGuard<'_, Model> {
        self.model.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = Command::new("umount").args(["-c", "-i", "-l"]).arg(&self.root).status();
    }
}

struct Server {
    model: Arc<Mutex<Model>>,
    /// By node id. The root is 1.
    paths: Vec<String>,
    /// As in a seq_file, a read at the start makes the text, and the reads after it continue in that.
    text: Vec<u8>,
}

impl Server {
    fn run(mut self, mut device: File) {
        let mut request = vec![0; 1 << 16];
        while let Ok(length) = device.read(&mut request) {
            let mut r = Reader::new(&request[4..length], ORDER);
            let (opcode, unique, node) = (r.u32().unwrap(), r.u64().unwrap(), r.u64().unwrap());
            let [_uid, _gid, caller, _] = [(); 4].map(|()| r.u32().unwrap());
            if UNANSWERED.contains(&opcode) {
                continue;
            }
            let (mut body, mut reply) = (Vec::new(), Vec::new());
            let outcome = self.answer(opcode, node, caller, r, &mut Writer::new(&mut body, ORDER));
            let error = outcome.err().map_or(0, |errno| -errno.raw_os_error());
            Writer::new(&mut reply, ORDER).u32(16 + body.len() as u32).i32(error).u64(unique).bytes(&body);
            // The caller may have been killed.
            let _ = device.write(&reply);
        }
    }

    fn answer(
        &mut self,
        opcode: u32,
        node: u64,
        caller: u32,
        mut r: Reader,
        w: &mut Writer,
    ) -> Result<(), Errno> {
        let mut model = self.model.lock().unwrap_or_else(PoisonError::into_inner);
        let path = self.paths[node as usize].clone();
        let child = |r: &Reader| {
            Path::new(&path).join(str::from_utf8(r.trailing_text()).unwrap()).display().to_string()
        };
        match opcode {
            INIT => _ = w.u32(7).u32(22).u32(0).u32(ATOMIC_O_TRUNC).u32(0).u32(4096),
            LOOKUP | MKDIR => {
                r.bytes(if opcode == MKDIR { 8 } else { 0 }).unwrap();
                let child = child(&r);
                if opcode == MKDIR {
                    model.mkdir(&child)?;
                }
                let found = model.node(&child)?;
                let id = self.paths.iter().position(|known| *known == child).unwrap_or_else(|| {
                    self.paths.push(child);
                    self.paths.len() - 1
                });
                attributes(w.u64(id as u64).zeros(32), id as u64, &found);
            }
            GETATTR => model.node(&path).map(|found| attributes(w.zeros(16), node, &found))?,
            RMDIR => model.rmdir(&child(&r))?,
            OPEN | OPENDIR => _ = w.u64(0).u32(if opcode == OPEN { DIRECT_IO } else { 0 }).u32(0),
            READ => {
                let (_, offset, size) = (r.u64(), r.u64().unwrap() as usize, r.u32().unwrap() as usize);
                if offset == 0 {
                    self.text = model.read(&path)?.into();
                }
                let rest = self.text.get(offset..).unwrap_or_default();
                w.bytes(&rest[..size.min(rest.len())]);
            }
            WRITE => {
                let text = &r.rest()[40..];
                model.write(&path, str::from_utf8(text).unwrap(), caller)?;
                w.u32(text.len() as u32).u32(0);
            }
            READDIR => {
                let (Node::Folder(names), _, offset) = (model.node(&path)?, r.u64(), r.u64().unwrap()) else {
                    return Err(Errno::NOTDIR);
                };
                for (next, name) in (1..).zip(names).skip(offset as usize).take(12) {
                    let found = model.node(&Path::new(&path).join(&name).display().to_string());
                    let (kind, padding) =
                        (mode(&found.unwrap()) >> 12, name.len().next_multiple_of(8) - name.len());
                    w.u64(u32::MAX.into()).u64(next).u32(name.len() as u32).u32(kind);
                    w.bytes(name.as_bytes()).zeros(padding);
                }
            }
            _ => return Err(Errno::NOSYS),
        }
        Ok(())
    }
}

fn mode(node: &Node) -> u32 {
    if matches!(node, Node::Folder(_)) { 0o40755 } else { 0o100644 }
}

fn attributes(w: &mut Writer, id: u64, node: &Node) {
    w.u64(id).zeros(52).u32(mode(node)).u32(1).zeros(20);
}
