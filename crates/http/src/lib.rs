//! Downloads over HTTP and HTTPS, within limits of time and size.

use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use ureq::Agent;
use ureq::tls::{Certificate, TlsConfig};

/// A server that sends less than this within each time-out is given up on, as by elfutils.
const LEAST_PROGRESS: u64 = 100 << 10;

/// Why a server gave no file.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say what each is")]
pub enum Error {
    #[error("{0}")]
    Request(#[from] ureq::Error),
    #[error("{0}")]
    Transfer(#[from] io::Error),
    #[error("it sends too slowly")]
    Slow,
    #[error("the server has no such file")]
    NotFound,
    #[error("the file is larger than {0} bytes")]
    TooLarge(u64),
}

/// What messages call a server. Its URL may hold a password.
pub fn host(url: &str) -> &str {
    let address = url.split_once("://").map_or(url, |(_, rest)| rest);
    address.rsplit('@').next().and_then(|rest| rest.split('/').next()).unwrap_or_default()
}

/// Makes requests, and keeps their connections.
pub struct Downloader {
    timeout: Option<Duration>,
    size_limit: u64,
    agent: Option<Agent>,
}

impl Downloader {
    /// `timeout` is for each step of a request. Nothing is read or sent yet.
    pub fn new(timeout: Option<Duration>, size_limit: u64) -> Self {
        Self { timeout, size_limit, agent: None }
    }

    /// Copies a file to `out`, and tells `progress` how many bytes have come, of how many.
    pub fn copy(
        &mut self,
        url: &str,
        out: &mut dyn Write,
        progress: &mut dyn FnMut(u64, Option<u64>),
    ) -> Result<(), Error> {
        let body = match self.agent.get_or_insert_with(|| agent(self.timeout)).get(url).call() {
            Err(ureq::Error::StatusCode(404)) => return Err(Error::NotFound),
            response => response?.into_body(),
        };
        let (size, mut body) = (body.content_length(), body.into_reader());
        let (mut buffer, mut received, mut checked) = (vec![0; 256 << 10], 0, (Instant::now(), 0));
        loop {
            if size.unwrap_or(0).max(received) > self.size_limit {
                return Err(Error::TooLarge(self.size_limit));
            }
            let len @ 1.. = body.read(&mut buffer)? else { return Ok(()) };
            out.write_all(&buffer[..len])?;
            received += len as u64;
            progress(received, size);
            if received - checked.1 >= LEAST_PROGRESS {
                checked = (Instant::now(), received);
            } else if self.timeout.is_some_and(|timeout| checked.0.elapsed() > timeout) {
                return Err(Error::Slow);
            }
        }
    }
}

/// Trusts the system's certificates, since companies run servers of their own.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but needs no build of AWS-LC")]
fn agent(timeout: Option<Duration>) -> Agent {
    let roots = rustls_native_certs::load_native_certs().certs;
    let tls = TlsConfig::builder()
        .root_certs(roots.iter().map(|root| Certificate::from_der(root).to_owned()).into())
        .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
    Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("ferf/", env!("CARGO_PKG_VERSION")))
        .timeout_resolve(timeout)
        .timeout_connect(timeout)
        .timeout_send_request(timeout)
        .timeout_recv_response(timeout)
        .timeout_per_read(timeout)
        .build()
        .into()
}
