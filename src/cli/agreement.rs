//! What the ranks of a command compare: its options, and the contents of the files that they name.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use crate::agreement::{Terms, gather};
use crate::data::Tokens;
use crate::errors::in_file;
use crate::hub::{ModelFiles, Weights};
use crate::models::ModelConfig;
use crate::{Result, World};

/// Options of which only rank 0's matter.
const OF_RANK_0: [&str; 3] = ["metrics", "tensorboard", "json"];
/// Paths may differ between hosts, so what they hold is compared instead.
const PATHS: [&str; 8] =
    ["adapter", "chat-template", "model", "data", "val-data", "plan", "export", "checkpoint-dir"];
/// Fields of `config.json` that say only where it came from.
pub(super) const PROVENANCE: [&str; 2] = ["_name_or_path", "transformers_version"];
const BLOCK_BYTES: u64 = 1 << 20;

impl Terms {
    /// A command and all its options, so that none is forgotten, less those that are `set_apart`.
    pub fn of_command(command: &str, options: &toml::Table, set_apart: &[&str]) -> Terms {
        let program = format!("oarlock {} {command}", env!("CARGO_PKG_VERSION"));
        let mut terms = Terms::default().and("the command", program);
        for (name, value) in options {
            if ![&OF_RANK_0, set_apart].iter().any(|names| names.contains(&&**name)) {
                let shown = match value {
                    _ if PATHS.contains(&&**name) => "one".to_owned(),
                    toml::Value::String(text) if name == "prompt" => format!("{text:?}"),
                    toml::Value::String(text) => plain(text),
                    other => plain(&other.to_string()),
                };
                terms = terms.and(format_args!("--{name}"), shown);
            }
        }
        terms
    }

    pub fn and_config(self, files: &ModelFiles) -> Result<Terms> {
        let mut fields = files.config_fields()?;
        fields.retain(|name, _| !PROVENANCE.contains(&&**name));
        Ok(self.and_fields("the model's config.json", "", &fields.into()))
    }

    pub fn and_adapter(self, config: &ModelConfig) -> Result<Terms> {
        let Some(adaptation) = config.adaptation() else { return Ok(self) };
        let read = |(path, file)| checksum(file, 0, 1).map_err(|error| in_file(path, error));
        let sum = adaptation.stored().map(|it| read(it.file())).transpose()?;
        Ok(self
            .and_fields("the adapter's configuration", "", &adaptation.fields().clone().into())
            .and_any("the checksum of --adapter", sum.map(|it| format!("{it:016x}"))))
    }

    pub fn and_tokens(self, option: &str, tokens: &Tokens) -> Terms {
        let value = format!("{} tokens with the checksum {:016x}", tokens.count(), tokens.digest());
        self.and(format_args!("the contents of {option}"), value)
    }

    /// `None` stands for random weights. Every rank must call it.
    ///
    /// A rank loads only its own shards, so its tensors say nothing of a peer's. Where all ranks have
    /// opened the very same files, nothing is read. Otherwise the ranks of each copy share one reading.
    pub fn and_weights(self, world: &World, weights: Option<&Weights>) -> Result<Terms> {
        const NAME: &str = "the model's weights";
        let scaling = weights.and_then(|it| Some(it.adapter.as_ref()?.scaling()));
        let terms = self.and_any("the model's adapter", scaling);
        let files = Vec::from_iter(weights.into_iter().flat_map(Weights::files));
        let own: Vec<_> = files.iter().map(identity).collect::<Result<_>>()?;
        let all = gather(world, &own)?;
        if all.iter().all(|theirs| *theirs == own) {
            return Ok(terms);
        }
        let readers = Vec::from_iter((0..all.len()).filter(|&rank| all[rank] == own));
        let place = readers.partition_point(|&rank| rank < world.rank());
        let read = |&(path, file): &(&Path, &File)| {
            checksum(file, place, readers.len()).map_err(|error| in_file(path, error))
        };
        let shares = gather(world, &files.iter().map(read).collect::<Result<Vec<_>>>()?)?;
        let mut hasher = crc32fast::Hasher::new();
        let whole = |file: usize| readers.iter().fold(0, |whole, &rank| whole ^ shares[rank][file]);
        (0..files.len()).for_each(|file| hasher.update(&whole(file).to_le_bytes()));
        Ok(match weights {
            Some(_) => {
                terms.and(NAME, format!("files with the checksum {:08x}", hasher.finalize()))
            }
            None => terms.and(NAME, "random ones"),
        })
    }
}

/// An option's value, with its numbers in one spelling.
fn plain(text: &str) -> String {
    let number = |word: &str| {
        let whole = word.parse::<u64>().map(|it| it.to_string());
        whole.or_else(|_| word.parse::<f64>().map(|it| it.to_string())).unwrap_or(word.into())
    };
    Vec::from_iter(text.split(',').map(|word| number(word.trim()))).join(",")
}

/// The same on all hosts that share a file. No copy has both its inode and its time of change.
fn identity(&(path, file): &(&Path, &File)) -> Result<(u64, u64, [i64; 4])> {
    let it = file.metadata().map_err(|error| in_file(path, error))?;
    Ok((it.ino(), it.len(), [it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec()]))
}

/// Of one reader's blocks. The exclusive or over all readers does not depend on their number.
fn checksum(file: &File, place: usize, readers: usize) -> io::Result<u64> {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let (length, mut block, mut total) = (file.metadata()?.len(), Vec::new(), 0);
    for index in (0..length.div_ceil(BLOCK_BYTES)).skip(place).step_by(readers) {
        block.resize(BLOCK_BYTES.min(length - index * BLOCK_BYTES) as usize, 0);
        file.read_exact_at(&mut block, index * BLOCK_BYTES)?;
        // The product keeps like changes to two blocks, or their swap, from cancelling out.
        total ^= (index << 32 | u64::from(crc32fast::hash(&block))).wrapping_mul(ODD);
    }
    Ok(total)
}
