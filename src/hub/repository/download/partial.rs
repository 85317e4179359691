//! A file on its way into the cache, and the check that it must pass first.

use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256};
use indicatif::ProgressBar;
use tempfile::NamedTempFile;

use super::client::{Client, Description};
use super::failure::{Failure, Retries};
use crate::files::{TEMPORARY, temporary_for};
use crate::hub::repository::cache::{Cache, MAIN};

/// A partial file that has not grown for so long has lost its writer.
const ABANDONED: Duration = Duration::from_secs(60);

/// The downloads of one file that are under way, or were broken off.
pub(super) struct Partials<'a> {
    cache: &'a Cache,
    file: &'a Description,
    /// The name of its blob.
    key: String,
}

impl<'a> Partials<'a> {
    pub fn of(cache: &'a Cache, file: &'a Description) -> Result<Partials<'a>, Failure> {
        let key = match (&file.hash, file.size) {
            (Some(hash), _) => hash.clone(),
            (None, Some(_)) => format!("{}-{}", file.commit, file.name.replace('/', "--")),
            (None, None) => {
                return Err(Failure::Refused("the hub tells neither its size nor its hash".into()));
            }
        };
        Ok(Partials { cache, file, key })
    }

    pub fn blob(&self) -> PathBuf {
        self.cache.folder.join("blobs").join(&self.key)
    }

    /// The one that `huggingface_hub` takes too.
    pub fn lock_path(&self) -> PathBuf {
        let model = self.cache.folder.file_name().unwrap_or_default();
        self.cache.folder.with_file_name(".locks").join(model).join(format!("{}.lock", self.key))
    }

    /// How far the furthest is, whichever program writes it.
    pub fn longest(&self) -> Option<u64> {
        self.starting_with(&self.key).iter().map(|(_, found)| found.len()).max()
    }

    /// A whole and verified copy. What has come of a download that fails is left for the next.
    pub fn complete(&self, client: &Client, bar: &ProgressBar) -> Result<NamedTempFile, Failure> {
        let mut own = temporary_for(&self.blob())?;
        self.take_over(own.as_file_mut())?;
        let mut is_last_try = false;
        loop {
            if let Err(failure) = self.receive(client, own.as_file(), bar) {
                let is_useful = self.file.hash.is_some() && own.as_file().metadata()?.len() > 0;
                own.disable_cleanup(is_useful && !matches!(failure, Failure::Disk(_)));
                return Err(failure);
            }
            match verify(own.as_file(), self.file) {
                Ok(()) => return Ok(own.as_file().sync_all().map(|()| own)?),
                Err(Failure::Broken(_)) if !is_last_try => own.as_file().set_len(0)?,
                Err(failure) => {
                    self.clear();
                    return Err(failure);
                }
            }
            is_last_try = true;
        }
    }

    pub fn clear(&self) {
        self.ours().into_iter().for_each(|(path, _)| drop(fs::remove_file(path)));
    }

    /// Starts from a copy of the furthest, since its writer may still be alive.
    fn take_over(&self, own: &mut File) -> io::Result<()> {
        let earlier = self.ours();
        let fits =
            |length| self.file.hash.is_some() && self.file.size.is_none_or(|it| length <= it);
        let furthest = earlier.iter().filter(|it| fits(it.1.len())).max_by_key(|it| it.1.len());
        if let Some((path, found)) = furthest
            && let Ok(source) = File::open(path)
        {
            io::copy(&mut source.take(found.len()), own)?;
        }
        for (path, found) in earlier {
            if found.modified()?.elapsed().is_ok_and(|idle| idle > ABANDONED) {
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }

    /// A transfer that breaks off is taken up again, for as long as the attempts get further.
    fn receive(&self, client: &Client, own: &File, bar: &ProgressBar) -> Result<(), Failure> {
        let length = || own.metadata().map(|it| it.len());
        let (mut retries, mut furthest) = (Retries::default(), length()?);
        while let Err(failure) = self.append(client, own, bar) {
            match matches!(failure, Failure::Broken(_)) && length()? > furthest {
                true => (retries, furthest) = (Retries::default(), length()?),
                false => retries.pause_after(failure)?,
            }
        }
        Ok(())
    }

    fn append(&self, client: &Client, own: &File, bar: &ProgressBar) -> Result<(), Failure> {
        // With neither hash nor commit, the file may have changed since its start was fetched.
        let is_fixed = self.file.hash.is_some() || self.file.commit != MAIN;
        let start = if is_fixed { own.metadata()?.len() } else { 0 };
        if self.file.size == Some(start) {
            return Ok(());
        }
        let mut body = client.open(self.file, start)?;
        let mut end = body.start;
        own.set_len(end)?;
        while self.file.size.is_none_or(|size| end <= size)
            && let Some(chunk) = body.chunk()?
        {
            own.write_all_at(&chunk, end)?;
            end += chunk.len() as u64;
            bar.set_position(end);
        }
        match self.file.size {
            Some(size) if end < size => Err(wrong_size(end, size)),
            _ => Ok(()),
        }
    }

    fn ours(&self) -> Vec<(PathBuf, Metadata)> {
        let Description { commit, name, .. } = self.file;
        // Oarlock 0.1 kept its partial file here.
        let earlier = self.cache.folder.join(format!("{commit}-{name}.incomplete"));
        let mut found = self.starting_with(&format!("{}{TEMPORARY}", self.key));
        found.extend(earlier.metadata().map(|it| (earlier, it)));
        found
    }

    fn starting_with(&self, prefix: &str) -> Vec<(PathBuf, Metadata)> {
        let blobs = self.cache.folder.join("blobs").read_dir().into_iter().flatten().flatten();
        let named = blobs.filter(|it| it.file_name().to_string_lossy().starts_with(prefix));
        named.filter_map(|it| Some((it.path(), it.metadata().ok()?))).collect()
    }
}

/// Fails unless `copy` has the size and the hash that the hub has given.
pub(super) fn verify(mut copy: &File, file: &Description) -> Result<(), Failure> {
    let length = copy.metadata()?.len();
    if let Some(size) = file.size.filter(|&size| size != length) {
        return Err(wrong_size(length, size));
    }
    let Some(hash) = &file.hash else { return Ok(()) };
    let mut hashers = vec![Context::new(if hash.len() == 64 { &SHA256 } else { &SHA1 })];
    if hash.len() == 40 {
        // Git puts a header before the bytes, and some mirrors do not.
        hashers.push(Context::new(&SHA1));
        hashers[0].update(format!("blob {length}\0").as_bytes());
    }
    copy.rewind()?;
    let mut reader = BufReader::with_capacity(1 << 20, copy);
    while let block @ [_, ..] = reader.fill_buf()? {
        hashers.iter_mut().for_each(|hasher| hasher.update(block));
        let count = block.len();
        reader.consume(count);
        crate::report_progress();
    }
    let hex = |hasher: Context| {
        String::from_iter(hasher.finish().as_ref().iter().map(|byte| format!("{byte:02x}")))
    };
    match hashers.into_iter().map(hex).any(|found| found == *hash) {
        true => Ok(()),
        false => Err(Failure::Broken(format!("what came is damaged: its hash is not {hash}"))),
    }
}

fn wrong_size(length: u64, size: u64) -> Failure {
    Failure::Broken(format!("what came is damaged: it has {length} bytes, and its size is {size}"))
}
