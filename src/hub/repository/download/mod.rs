//! Filling the cache from the hub.
//!
//! `hf-hub` brings the bytes, but its own cache is not used. That keeps whatever the hub sends, an
//! error page too, remembers any 404, fails without `flock`, waits only 10 s for another process,
//! and starts a broken download again.

mod client;
mod failure;
mod lock;
mod partial;
mod variables;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::cache::{Cache, MAIN};
use crate::files::temporary_for;
use crate::hub::file_names::CONFIG;
use crate::progress;
use client::{Client, Description};
use failure::{Failure, Retries};
use lock::{DownloadLock, create};
use partial::Partials;

#[derive(Debug)]
pub(super) struct Downloader {
    client: Client,
    /// The files at the model's top, if the hub lists them.
    top: OnceLock<Option<Vec<String>>>,
}

impl Downloader {
    pub fn new(id: &str) -> Result<Downloader, String> {
        Ok(Downloader { client: Client::new(id)?, top: OnceLock::new() })
    }

    /// Brings a file into the cache. It returns `None` if the model has no such file.
    pub fn fetch(&self, cache: &Cache, name: &str) -> Result<Option<PathBuf>, String> {
        let fetch = || {
            let commit = self.commit(cache)?;
            let Some(file) = self.describe(cache, commit, name)? else { return Ok(None) };
            let path = cache.snapshot(commit).join(name);
            // Where locks do not reach, another host may have finished first.
            let stored = self.store(cache, &file, &path);
            if path.exists() { Ok(Some(path)) } else { stored.map(|()| Some(path)) }
        };
        fetch().map_err(|failure| match failure {
            Failure::Disk(cause) => {
                format!("{name} cannot be put in the cache, {}: {cause}", cache.folder.display())
            }
            Failure::CommitGone(cause) => format!(
                "fetching {name} failed: {cause}; delete {} to take the newest commit",
                cache.main_ref().display()
            ),
            other => format!("fetching {name} from {} failed: {other}", self.client.endpoint()),
        })
    }

    pub fn list(&self, cache: &Cache, folder: &str) -> Option<Vec<String>> {
        let commit = self.commit(cache).ok()?;
        Retries::run(|| self.client.list(commit, folder)).ok()
    }

    /// Whether the hub has described a file, or said that there is none.
    pub fn has_answered(&self) -> bool {
        self.client.has_answered()
    }

    /// The cache's commit, or else the newest, which then becomes the cache's.
    fn commit<'a>(&self, cache: &'a Cache) -> Result<&'a str, Failure> {
        if let Some(commit) = cache.commit() {
            return Ok(commit);
        }
        // Every model has a configuration, so the hub's answer for it tells the commit.
        let newest = Retries::run(|| self.client.describe(MAIN, CONFIG))?.commit;
        let mut temporary = temporary_for(&cache.main_ref())?;
        temporary.write_all(newest.as_bytes())?;
        // Of ranks that ask at once, the first decides. What is there may also be damaged.
        if let Err(taken) = temporary.persist_noclobber(cache.main_ref())
            && cache.commit().is_none()
        {
            taken.file.persist(cache.main_ref()).map_err(io::Error::from)?;
        }
        cache.commit().ok_or_else(|| io::Error::other("its commit cannot be read back").into())
    }

    fn describe(
        &self,
        cache: &Cache,
        commit: &str,
        name: &str,
    ) -> Result<Option<Description>, Failure> {
        let is_listed = || {
            let top = self.top.get_or_init(|| self.list(cache, "")).as_ref()?;
            (top.iter().any(|it| it == CONFIG) && !name.contains('/'))
                .then(|| top.iter().any(|it| it == name))
        };
        Retries::run(|| {
            let is_certain = match self.client.describe(commit, name) {
                Err(Failure::NotFound { is_certain: true, .. }) => true,
                // Some mirrors say no more than this, but so does a proxy that has failed.
                Err(Failure::NotFound { cause, .. }) => match is_listed() {
                    Some(true) => return Err(Failure::Broken(cause)),
                    listed => listed.is_some(),
                },
                other => return other.map(Some),
            };
            if is_certain && commit != MAIN {
                // A cache that cannot be written only has to ask again.
                let _ = create(&cache.absences(commit).join(name));
            }
            Ok(None)
        })
    }

    /// One process downloads while the others wait, and they then find its file.
    fn store(&self, cache: &Cache, file: &Description, path: &Path) -> Result<(), Failure> {
        let partials = Partials::of(cache, file)?;
        let template = "{prefix} [{bar:24}] {bytes}/{total_bytes}, {eta} left";
        let bar = progress::bar(file.size.unwrap_or(0), template).with_prefix(file.name.clone());
        let position = || partials.longest().inspect(|&length| bar.set_position(length));
        let _lock = DownloadLock::take(&partials.lock_path(), position);
        if path.exists() {
            return Ok(());
        }
        let blob = partials.blob();
        if !File::open(&blob).is_ok_and(|blob| partial::verify(&blob, file).is_ok()) {
            partials.complete(&self.client, &bar)?.persist(&blob).map_err(io::Error::from)?;
            partials.clear();
        }
        Ok(link(&blob, path, &file.name)?)
    }
}

/// Gives a blob its name in a snapshot, by a relative link where the file system has links.
fn link(blob: &Path, path: &Path, name: &str) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let up = "../".repeat(1 + name.split('/').count());
    let target = Path::new(&up).join("blobs").join(blob.file_name().unwrap_or_default());
    match symlink(target, path) {
        Err(_) if !path.exists() => fs::rename(blob, path),
        _ => Ok(()),
    }
}
