//! Reading one model's part of the cache, which needs neither the client nor leave to write.

use std::path::PathBuf;
use std::sync::OnceLock;

use super::variables;
use crate::files::{LARGEST_SETTINGS, read_text};

/// The branch. It also stands for the commit when a mirror does not tell that.
pub(super) const MAIN: &str = "main";

#[derive(Debug)]
pub(super) struct Cache {
    pub folder: PathBuf,
    /// Read once, since another program may move `main` while this one runs.
    commit: OnceLock<String>,
}

/// What is known of a file of the model.
#[derive(Debug)]
pub(in crate::hub) enum Presence {
    /// This is its local copy.
    Found(PathBuf),
    /// The model has no such file.
    Absent,
    /// The cache knows nothing of it, and the hub cannot be asked, for this reason.
    Unknown(String),
}

impl Cache {
    pub fn of(id: &str) -> Cache {
        let folder = variables::cache_root().join(format!("models--{}", id.replace('/', "--")));
        Cache { folder, commit: OnceLock::new() }
    }

    pub fn commit(&self) -> Option<&str> {
        let read = || {
            let text = read_text(&self.main_ref(), LARGEST_SETTINGS).ok()?;
            let commit = Some(text.trim()).filter(|&it| it == MAIN || is_hex(it))?;
            Some(self.commit.get_or_init(|| commit.to_owned()))
        };
        self.commit.get().or_else(read).map(String::as_str)
    }

    /// The file, or that there is none, if the cache knows.
    pub fn look_up(&self, name: &str) -> Option<Presence> {
        let commit = self.commit()?;
        match self.snapshot(commit).join(name) {
            path if path.exists() => Some(Presence::Found(path)),
            _ => self.absences(commit).join(name).is_file().then_some(Presence::Absent),
        }
    }

    /// The files in a folder of the model, each with its path from the model's top.
    pub fn list(&self, folder: &str) -> impl Iterator<Item = String> {
        let entries = self.commit().and_then(|it| self.snapshot(it).join(folder).read_dir().ok());
        let files = entries.into_iter().flatten().flatten().filter(|it| it.path().is_file());
        files
            .filter_map(move |it| Some(PathBuf::from(folder).join(it.file_name()).to_str()?.into()))
    }

    pub fn has_weights(&self) -> bool {
        self.list("").any(|name| name.ends_with(".safetensors"))
    }

    pub fn main_ref(&self) -> PathBuf {
        self.folder.join("refs").join(MAIN)
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// Has an empty file for each that the commit is known to lack.
    pub fn absences(&self, commit: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit)
    }
}

pub(super) fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|digit| digit.is_ascii_hexdigit())
}
