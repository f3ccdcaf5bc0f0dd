//! Fetches binaries and debug files from debuginfod servers, into the cache that elfutils' client keeps.
//!
//! A [`Client`] exists only if `DEBUGINFOD_URLS` names a server. It knows nothing of ELF: the caller checks
//! each file before it enters the cache.

use std::env;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ferf_http::Downloader;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
/// Above any distribution's largest debug file.
const DEFAULT_SIZE_LIMIT: u64 = 16 << 30;
/// For how long an empty file in the cache says that no server has the real one.
const MISS_LASTS: Duration = Duration::from_secs(600);

/// What a server may have of a build.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The program or library.
    Executable,
    /// Its symbols and DWARF.
    DebugInfo,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Executable => "executable",
            Self::DebugInfo => "debuginfo",
        }
    }
}

/// Why a server gave no file, other than that it has none.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say what each is")]
pub enum Error {
    #[error("{0}")]
    Download(ferf_http::Error),
    #[error("{0}")]
    Cache(#[from] io::Error),
    #[error("the file is larger than DEBUGINFOD_MAXSIZE allows")]
    TooLarge,
    #[error("it sent another build than the one asked for")]
    OtherBuild,
    #[error("ima:enforcing asks for signatures, which ferf cannot check")]
    Unsigned,
}

/// What happens during a fetch.
#[derive(Debug)]
#[allow(missing_docs, reason = "the fields say what they are")]
pub enum Report<'a> {
    /// A server is being asked, or is sending.
    Progress { received: u64, size: Option<u64> },
    /// A server failed. Unless the fault was the file's, it is not asked again.
    Failure { host: &'a str, error: Error },
}

/// One file to be fetched.
pub struct Request<'a> {
    /// The build id, in hex.
    pub build_id: &'a str,
    /// Which of its files.
    pub kind: Kind,
    /// Whether a file is of that build.
    pub is_right: &'a dyn Fn(&Path) -> bool,
}

struct Server {
    url: String,
    needs_signatures: bool,
    has_failed: bool,
}

/// The folder in which clients keep each build's files, as `BUILD_ID/debuginfo` and `BUILD_ID/executable`.
pub fn cache_folder() -> Option<PathBuf> {
    let folder = |name| env::var_os(name).filter(|folder| !folder.is_empty()).map(PathBuf::from);
    folder("DEBUGINFOD_CACHE_PATH")
        .or_else(|| Some(env::home_dir()?.join(".debuginfod_client_cache")).filter(|old| old.is_dir()))
        .or_else(|| Some(folder("XDG_CACHE_HOME")?.join("debuginfod_client")))
        .or_else(|| Some(env::home_dir()?.join(".cache/debuginfod_client")))
}

/// Asks the servers in turn.
pub struct Client {
    servers: Vec<Server>,
    folder: PathBuf,
    downloader: Downloader,
}

impl Client {
    /// `None` unless `DEBUGINFOD_URLS` names a server. Nothing is sent yet.
    pub fn from_environment() -> Option<Self> {
        let (mut servers, mut needs_signatures) = (Vec::new(), false);
        for word in env::var("DEBUGINFOD_URLS").ok()?.split_whitespace() {
            match word.strip_prefix("ima:") {
                Some(policy) => needs_signatures = policy == "enforcing",
                None => servers.push(Server {
                    url: word.trim_end_matches('/').into(),
                    needs_signatures,
                    has_failed: false,
                }),
            }
        }
        // Zero or less means no limit.
        let limit =
            |name| Some(u64::try_from(env::var(name).ok()?.parse::<i64>().ok()?).ok().filter(|&n| n > 0));
        let seconds = |seconds: u64| Duration::from_secs(seconds.min(u32::MAX.into()));
        let timeout = limit("DEBUGINFOD_TIMEOUT").map_or(Some(DEFAULT_TIMEOUT), |limit| limit.map(seconds));
        let size_limit =
            limit("DEBUGINFOD_MAXSIZE").map_or(DEFAULT_SIZE_LIMIT, |limit| limit.unwrap_or(u64::MAX));
        (!servers.is_empty()).then_some(Self {
            servers,
            folder: cache_folder()?,
            downloader: Downloader::new(timeout, size_limit),
        })
    }

    /// Puts a file in the cache, and tells whether it did. That no server has it is remembered for ten minutes.
    pub fn fetch(&mut self, request: &Request<'_>, report: &mut dyn FnMut(Report<'_>)) -> bool {
        let path = self.folder.join(request.build_id).join(request.kind.name());
        let age = |file: &fs::Metadata| file.modified().ok()?.elapsed().ok();
        let is_recent_miss =
            |file: fs::Metadata| file.len() == 0 && age(&file).is_some_and(|age| age < MISS_LASTS);
        if fs::metadata(&path).is_ok_and(is_recent_miss) || (request.is_right)(&path) {
            return false;
        }
        let mut misses = 0;
        for index in 0..self.servers.len() {
            if self.servers[index].has_failed {
                continue;
            }
            match self.download(index, request, &path, report) {
                Ok(()) => return true,
                Err(Error::Download(ferf_http::Error::NotFound)) => misses += 1,
                Err(error) => {
                    let server = &mut self.servers[index];
                    server.has_failed = !matches!(error, Error::TooLarge | Error::OtherBuild);
                    report(Report::Failure { host: ferf_http::host(&server.url), error });
                }
            }
        }
        if misses == self.servers.len() {
            // Failing to remember costs only another request.
            let _ = self.new_file(request).and_then(|empty| Ok(empty.persist(&path)?));
        }
        false
    }

    fn new_file(&self, request: &Request<'_>) -> io::Result<tempfile::NamedTempFile> {
        let folder = self.folder.join(request.build_id);
        fs::create_dir_all(&folder).and_then(|()| tempfile::NamedTempFile::new_in(folder))
    }

    fn download(
        &mut self,
        server: usize,
        request: &Request<'_>,
        path: &Path,
        report: &mut dyn FnMut(Report<'_>),
    ) -> Result<(), Error> {
        let Server { url, needs_signatures: false, .. } = &self.servers[server] else {
            return Err(Error::Unsigned);
        };
        report(Report::Progress { received: 0, size: None });
        let url = format!("{url}/buildid/{}/{}", request.build_id, request.kind.name());
        let mut file = self.new_file(request)?;
        let mut progress = |received, size| report(Report::Progress { received, size });
        self.downloader.copy(&url, &mut file, &mut progress).map_err(|error| match error {
            ferf_http::Error::TooLarge(_) => Error::TooLarge,
            other => Error::Download(other),
        })?;
        if !(request.is_right)(file.path()) {
            return Err(Error::OtherBuild);
        }
        Ok(file.persist(path).map(drop).map_err(io::Error::from)?)
    }
}
