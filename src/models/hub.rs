//! Downloads from the Hugging Face hub, into the cache that its own tools use.

use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, io, thread};

use ureq::http::{Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::errors::in_file;
use crate::{Error, ErrorKind, Result, progress};

/// One model on the hub.
#[derive(Debug)]
pub(super) struct Repository {
    id: String,
    cache: PathBuf,
}

/// How long the hub may be silent, unless `HF_HUB_DOWNLOAD_TIMEOUT` says otherwise.
const PATIENCE_SECONDS: u32 = 60;
/// The file that the holder of the lock is writing. With one name, a killed download leaves
/// nothing that the next does not replace.
const PARTIAL: &str = "download.incomplete";

impl Repository {
    /// Returns `None` unless `id` is of the form `name` or `owner/name`.
    pub fn named(id: &str) -> Option<Repository> {
        let is_name = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
        };
        (id.split('/').count() <= 2 && id.split('/').all(is_name)).then(|| Repository {
            id: id.to_owned(),
            cache: cache_root().join(format!("models--{}", id.replace('/', "--"))),
        })
    }

    /// The local copy of a file, or `None` if the model has no such file.
    pub fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        if let Some(known) = self.cached(name) {
            return Ok(known);
        }
        if variable("HF_HUB_OFFLINE").is_some_and(|value| !matches!(&*value, "0" | "false")) {
            return Err(
                self.error(format!("{name} is not in the cache, and HF_HUB_OFFLINE is set"))
            );
        }
        let commit = self.pinned_commit().map_or_else(|| self.ask_commit(), Ok)?;
        // One rank downloads while the others wait here, and they then find its file.
        let _lock = self.lock(name).map_err(|error| in_file(&self.cache, error))?;
        if let Some(known) = self.cached(name) {
            return Ok(known);
        }
        let response = self.request(Method::GET, name)?;
        let path = self
            .cache
            .join(if response.is_some() { "snapshots" } else { ".no_exist" })
            .join(&commit)
            .join(name);
        let found = response.is_some();
        self.save(&path, |file| {
            response.map_or(Ok(()), |response| download(response, name, file))
        })?;
        self.save(&self.cache.join("refs/main"), |file| {
            io::Write::write_all(file, commit.as_bytes())
        })?;
        Ok(found.then_some(path))
    }

    pub fn error(&self, message: impl Display) -> Error {
        Error::new(ErrorKind::Input, format!("{} is not a folder, and {message}", self.id))
    }

    /// What the cache knows: the file, that there is none, or nothing.
    fn cached(&self, name: &str) -> Option<Option<PathBuf>> {
        let commit = self.pinned_commit()?;
        let under = |kind: &str| {
            Some(self.cache.join(kind).join(&commit).join(name)).filter(|it| it.exists())
        };
        under("snapshots").map(Some).or_else(|| under(".no_exist").map(|_| None))
    }

    fn pinned_commit(&self) -> Option<String> {
        fs::read_to_string(self.cache.join("refs/main")).ok().map(|text| text.trim().to_owned())
    }

    fn ask_commit(&self) -> Result<String> {
        let response = self.request(Method::HEAD, "config.json")?;
        let response = response.ok_or_else(|| self.error("the hub has no model of that name"))?;
        let header = response.headers().get("x-repo-commit").and_then(|value| value.to_str().ok());
        let commit =
            header.filter(|it| !it.is_empty() && it.chars().all(|digit| digit.is_ascii_hexdigit()));
        Ok(commit.unwrap_or("main").to_owned())
    }

    /// Waits for whoever is downloading, and shows how far they are.
    fn lock(&self, name: &str) -> io::Result<File> {
        fs::create_dir_all(&self.cache)?;
        let directory = File::open(&self.cache)?;
        let bar = progress::bar(0, &format!("{name} {{bytes}}"));
        loop {
            match directory.try_lock() {
                Ok(()) => return Ok(directory),
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(50)),
            }
            if let (Some(bar), Ok(partial)) = (&bar, self.cache.join(PARTIAL).metadata()) {
                bar.set_position(partial.len());
            }
        }
    }

    /// Gives the file its name only once it is whole.
    fn save(&self, path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        let partial = self.cache.join(PARTIAL);
        let attempt = || -> io::Result<()> {
            let mut file = File::create(&partial)?;
            write(&mut file)?;
            file.sync_all()?;
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            fs::rename(&partial, path)
        };
        attempt().map_err(|error| {
            let _ = fs::remove_file(&partial);
            in_file(path, format!("the download failed: {error}"))
        })
    }

    /// Returns `None` for a file that the hub does not have.
    fn request(&self, method: Method, name: &str) -> Result<Option<Response<Body>>> {
        let endpoint =
            variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let url = format!("{}/{}/resolve/main/{name}", endpoint.trim_end_matches('/'), self.id);
        let failed = |cause: &dyn Display| self.error(format!("fetching {url} failed: {cause}"));
        let mut request = Request::builder().method(method).uri(&url);
        if let Some(token) = variable("HF_TOKEN") {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        match agent().run(request.body(()).map_err(|error| failed(&error))?) {
            Ok(response) => Ok(Some(response)),
            Err(ureq::Error::StatusCode(404)) => Ok(None),
            Err(ureq::Error::StatusCode(code @ (401 | 403))) => {
                Err(failed(&format!("status {code}; the model does not exist, or needs HF_TOKEN")))
            }
            Err(error) => Err(failed(&error)),
        }
    }
}

#[allow(deprecated, reason = "the other provider adds a large C library to every build")]
fn agent() -> Agent {
    let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
    let patience = Some(Duration::from_secs(seconds.unwrap_or(PATIENCE_SECONDS).into()));
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
        .timeout_connect(patience)
        .timeout_per_read(patience);
    config.build().into()
}

fn download(response: Response<Body>, name: &str, file: &mut File) -> io::Result<()> {
    let template = format!("{name} [{{bar:30}}] {{bytes}}/{{total_bytes}}, {{eta}} left");
    let bar = response.body().content_length().and_then(|length| progress::bar(length, &template));
    let body = response.into_body().into_reader();
    let mut body = bar.unwrap_or_else(indicatif::ProgressBar::hidden).wrap_read(body);
    io::copy(&mut body, file).map(drop)
}

fn cache_root() -> PathBuf {
    let user_cache = || {
        let home = || env::home_dir().unwrap_or_default().join(".cache");
        variable("XDG_CACHE_HOME").map_or_else(home, PathBuf::from)
    };
    let hf_home =
        || variable("HF_HOME").map_or_else(|| user_cache().join("huggingface"), PathBuf::from);
    variable("HF_HUB_CACHE").map_or_else(|| hf_home().join("hub"), PathBuf::from)
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
