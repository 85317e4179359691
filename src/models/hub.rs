//! Downloads from the Hugging Face hub, into the cache that its own tools use.

use std::fmt::Display;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use indicatif::ProgressBar;
use ureq::http::{Method, Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::data::{LARGEST_SETTINGS, read_text, user_cache};
use crate::errors::in_file;
use crate::{Error, ErrorKind, Result, progress};

/// One model on the hub. All its files come from one commit: that which the cache has as `main`.
#[derive(Debug)]
pub(super) struct Repository {
    id: String,
    cache: PathBuf,
}

/// How long the hub may be silent, unless `HF_HUB_DOWNLOAD_TIMEOUT` says otherwise.
const PATIENCE_SECONDS: u32 = 60;
/// Stands for the commit when a mirror does not tell it.
const MAIN: &str = "main";

impl Repository {
    /// Returns `None` unless `id` is of the form `name` or `owner/name`.
    pub fn named(id: &str) -> Option<Repository> {
        let is_name = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
        };
        let root = variable("HF_HUB_CACHE").map_or_else(|| home().join("hub"), PathBuf::from);
        (id.split('/').count() <= 2 && id.split('/').all(is_name)).then(|| Repository {
            id: id.to_owned(),
            cache: root.join(format!("models--{}", id.replace('/', "--"))),
        })
    }

    /// The local copy of a file, or `None` if the model has no such file.
    pub fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        if let Some(known) = self.cached(name) {
            return Ok(known);
        }
        if is_offline() {
            return Err(
                self.error(format!("{name} is not in the cache, and HF_HUB_OFFLINE is set"))
            );
        }
        let newest = self.pinned_commit().map_or_else(|| self.ask_commit(), Ok)?;
        let failed = |error| in_file(&self.cache, error);
        // One rank downloads while the others wait here, and they then find its file.
        let _lock = self.lock(&newest, name).map_err(failed)?;
        if let Some(known) = self.cached(name) {
            return Ok(known);
        }
        let commit = match self.pinned_commit() {
            Some(commit) => commit,
            None => self.pin(&newest).map(|()| newest).map_err(failed)?,
        };
        let found = self.download(&commit, name)?;
        let path =
            self.cache.join(if found { "snapshots" } else { ".no_exist" }).join(&commit).join(name);
        publish(&self.partial(&commit, name), &path).map_err(failed)?;
        Ok(found.then_some(path))
    }

    /// What the cache knows: the file, that there is none, or nothing.
    pub fn cached(&self, name: &str) -> Option<Option<PathBuf>> {
        let commit = self.pinned_commit()?;
        let under = |kind: &str| {
            Some(self.cache.join(kind).join(&commit).join(name)).filter(|it| it.exists())
        };
        under("snapshots").map(Some).or_else(|| under(".no_exist").map(|_| None))
    }

    pub fn error(&self, message: impl Display) -> Error {
        Error::new(ErrorKind::Input, format!("{} is not a folder, and {message}", self.id))
    }

    fn pinned_commit(&self) -> Option<String> {
        let text = fs::read_to_string(self.cache.join("refs/main")).ok()?;
        Some(text.trim().to_owned()).filter(|it| it == MAIN || is_commit(it))
    }

    fn pin(&self, commit: &str) -> io::Result<()> {
        let partial = self.cache.join("ref.incomplete");
        fs::write(&partial, commit)?;
        publish(&partial, &self.cache.join("refs/main"))
    }

    fn ask_commit(&self) -> Result<String> {
        let response = self.request(Method::HEAD, MAIN, "config.json", 0)?;
        if response.status() == StatusCode::NOT_FOUND {
            return Err(self.error("the hub has no model of that name"));
        }
        Ok(header(&response, "x-repo-commit").filter(|it| is_commit(it)).unwrap_or(MAIN).to_owned())
    }

    /// What the holder of the lock writes, and what it leaves for the next if it is interrupted.
    fn partial(&self, commit: &str, name: &str) -> PathBuf {
        self.cache.join(format!("{commit}-{name}.incomplete"))
    }

    fn lock(&self, commit: &str, name: &str) -> io::Result<File> {
        fs::create_dir_all(&self.cache)?;
        let (directory, partial) = (File::open(&self.cache)?, self.partial(commit, name));
        let bar = progress::bar(0, "{prefix} {bytes}").unwrap_or_else(ProgressBar::hidden);
        let bar = bar.with_prefix(name.to_owned());
        progress::wait_for_lock(&directory, &bar, || Some(partial.metadata().ok()?.len()))?;
        Ok(directory)
    }

    /// Completes the partial file, and returns whether the hub has the file. A transfer that breaks
    /// off is taken up again, for as long as each attempt gets further than those before.
    fn download(&self, commit: &str, name: &str) -> Result<bool> {
        let path = self.partial(commit, name);
        let failed = |error| in_file(&path, format!("the download failed: {error}"));
        let mut file = File::options().create(true).append(true).open(&path).map_err(failed)?;
        let length = |file: &File| file.metadata().map(|it| it.len()).map_err(failed);
        let mut furthest = 0;
        loop {
            // Without a commit, the file may have changed since its start was fetched.
            let start = if commit == MAIN { 0 } else { length(&file)? };
            let response = self.request(Method::GET, commit, name, start)?;
            let range = header(&response, "content-range").unwrap_or_default();
            let start = match response.status() {
                StatusCode::OK => 0,
                StatusCode::PARTIAL_CONTENT if range.starts_with(&format!("bytes {start}-")) => {
                    start
                }
                StatusCode::NOT_FOUND => return file.set_len(0).map(|()| false).map_err(failed),
                _ if start > 0 => {
                    file.set_len(0).map_err(failed)?;
                    continue;
                }
                status => return Err(failed(io::Error::other(format!("status {status}")))),
            };
            file.set_len(start).map_err(failed)?;
            match receive(response, name, start, &mut file) {
                Ok(()) => return file.sync_all().map(|()| true).map_err(failed),
                Err(_) if length(&file)? > furthest.max(start) => furthest = length(&file)?,
                Err(error) => return Err(failed(error)),
            }
        }
    }

    /// Asks for a file from byte `start` on. That there is no such file, or byte, is not an error.
    fn request(
        &self,
        method: Method,
        commit: &str,
        name: &str,
        start: u64,
    ) -> Result<Response<Body>> {
        let endpoint =
            variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let url = format!("{}/{}/resolve/{commit}/{name}", endpoint.trim_end_matches('/'), self.id);
        let failed = |cause: &dyn Display| self.error(format!("fetching {url} failed: {cause}"));
        let mut request = Request::builder().method(method).uri(&url);
        if let Some(token) = token() {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        let request = request.body(()).map_err(|error| failed(&error))?;
        let response = agent().run(request).map_err(|error| match self.pinned_commit() {
            Some(_) => failed(&format!("{error}; HF_HUB_OFFLINE=1 makes do with the cache")),
            None => failed(&error),
        })?;
        match (response.status().as_u16(), header(&response, "x-error-code")) {
            (404, Some("RevisionNotFound")) => Err(failed(&format!(
                "the hub no longer has this commit; delete {}",
                self.cache.display()
            ))),
            (200..300 | 404 | 416, _) => Ok(response),
            (code @ (401 | 403), _) => {
                Err(failed(&format!("status {code}; the model does not exist, or needs HF_TOKEN")))
            }
            (code, _) => Err(failed(&format!("status {code}"))),
        }
    }
}

/// Whether the user has forbidden requests.
pub(super) fn is_offline() -> bool {
    let is_on = |value: String| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase());
    variable("HF_HUB_OFFLINE").is_some_and(is_on)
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
        .http_status_as_error(false)
        .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
        .timeout_connect(patience)
        .timeout_per_read(patience);
    config.build().into()
}

/// Appends the body, which starts at byte `start` of the file.
fn receive(response: Response<Body>, name: &str, start: u64, file: &mut File) -> io::Result<()> {
    let template = "{prefix} [{bar:24}] {bytes}/{total_bytes}, {eta} left";
    let bar = response.body().content_length().and_then(|it| progress::bar(start + it, template));
    let bar =
        bar.unwrap_or_else(ProgressBar::hidden).with_position(start).with_prefix(name.to_owned());
    io::copy(&mut bar.wrap_read(response.into_body().into_reader()), file).map(drop)
}

/// Gives a whole file its name.
fn publish(partial: &Path, path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    fs::rename(partial, path)
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn is_commit(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|digit| digit.is_ascii_hexdigit())
}

/// `HF_TOKEN`, or else what `hf auth login` has saved.
fn token() -> Option<String> {
    let saved = || read_text(&home().join("token"), LARGEST_SETTINGS).ok();
    variable("HF_TOKEN").or_else(saved).map(|it| it.trim().to_owned()).filter(|it| !it.is_empty())
}

fn home() -> PathBuf {
    variable("HF_HOME").map_or_else(|| user_cache().join("huggingface"), PathBuf::from)
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
