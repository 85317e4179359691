//! Reading a checkpoint into any layout.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::{Path, PathBuf};

use oarlock_core::progress::Working;
use oarlock_core::{
    DType, Element, Error, ErrorKind, Layout, Result, Shape, Tensor, Tree, World, join_path,
};
use oarlock_kernels::with_element;
use serde::Deserialize;

use super::directory::{self, Entry};
use super::files::{fault, refusal, warn};
use super::manifest::{self, Manifest, StoredTensor};
use super::ranks::Ranks;
use super::shard::{self, PieceReader};
use super::values::is_below;

/// One saved step, open for reading. [`Checkpoints`](super::Checkpoints) writes them.
///
/// Every rank makes the same calls, and gets the same errors. Each reads only the blocks that hold
/// its own part of a tensor, and checks their checksums.
#[derive(derive_more::Debug)]
#[debug("Checkpoint({})", path.display())]
pub struct Checkpoint {
    world: World,
    path: PathBuf,
    manifest: Manifest,
}

impl Checkpoint {
    /// Opens a `step-<n>` directory, or the newest one in a directory of them that has its manifest
    /// and all its files. It takes no lock, and writes nothing.
    #[track_caller]
    pub fn open(world: &World, path: impl AsRef<Path>) -> Result<Checkpoint> {
        let (ranks, path) = (Ranks::of(world), path.as_ref());
        let list = || (!directory::is_checkpoint(path)).then(|| directory::list(path)).transpose();
        match ranks.on_rank_0(list)? {
            None => Checkpoint::at(ranks, path.into()),
            Some(entries) if entries.is_empty() => Err(fault(path, "there is no checkpoint here")),
            Some(entries) => Checkpoint::newest(ranks, path, &entries, &mut |_| Ok(())),
        }
    }

    /// Whether [`open`](Checkpoint::open) would find a checkpoint to try. It does not communicate.
    #[doc(hidden)]
    pub fn is_at(path: &Path) -> bool {
        directory::is_checkpoint(path) || directory::list(path).is_ok_and(|it| !it.is_empty())
    }

    /// The newest checkpoint in a directory that opens. It does not warn of those that do not.
    #[doc(hidden)]
    #[track_caller]
    pub fn peek(world: &World, directory: &Path) -> Option<Checkpoint> {
        let ranks = Ranks::of(world);
        let entries = ranks.on_rank_0(|| directory::list(directory)).ok()?;
        entries.iter().find_map(|entry| Checkpoint::at(ranks, directory.join(&entry.name)).ok())
    }

    /// Its directory.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The step at which it was saved.
    pub fn step(&self) -> u64 {
        self.manifest.step
    }

    /// The metadata with which it was saved.
    pub fn metadata<'a, M: Deserialize<'a>>(&'a self) -> Result<M> {
        M::deserialize(&self.manifest.metadata).map_err(|cause| {
            refusal(&self.path, format!("the metadata is another program's: {cause}"))
        })
    }

    /// The path, dtype and global shape of each tensor, in the order of the paths.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, DType, Shape)> {
        let tensors = self.manifest.tensors.iter();
        tensors.map(|(path, stored)| (&**path, stored.dtype, Shape::from(&stored.shape[..])))
    }

    /// Gives each leaf of `tree` its saved value, in the layout and on the device that it has now.
    ///
    /// The leaves must have the paths, dtypes and shapes of the tensors that were saved below
    /// `prefix`, such as `"model"`, or `""` for all. They are replaced one by one, to need little
    /// memory, so after an error in a file some may have their new values.
    ///
    /// The tree's numbers, strings and keys get their saved values too, if the checkpoint has any.
    #[track_caller]
    pub fn load(&self, prefix: &str, tree: &mut impl Tree) -> Result<()> {
        self.fill(Ranks::of(&self.world), prefix, tree, false)
    }

    /// One tensor, in `layout`.
    #[track_caller]
    pub fn tensor(&self, path: &str, layout: &Layout) -> Result<Tensor> {
        Ranks::of(&self.world).agree(self.read(path, layout))
    }

    /// The first of `entries` that opens and that `attempt` finds no damage in.
    pub(super) fn newest(
        ranks: Ranks,
        directory: &Path,
        entries: &[Entry],
        attempt: &mut dyn FnMut(&Checkpoint) -> Result<()>,
    ) -> Result<Checkpoint> {
        let mut faults = Vec::new();
        for entry in entries {
            let found = Checkpoint::at(ranks, directory.join(&entry.name)).and_then(|found| {
                if found.step() != entry.step {
                    let message = format!("it is that of step {}", found.step());
                    return Err(fault(&found.path.join(manifest::NAME), message));
                }
                attempt(&found).map(|()| found)
            });
            match found {
                Ok(found) => {
                    for fault in faults.iter().filter(|_| ranks.world.rank() == 0) {
                        warn(format_args!("{fault}; using {} instead", found.path.display()));
                    }
                    return Ok(found);
                }
                Err(error) if error.kind() == ErrorKind::Input => faults.push(error.to_string()),
                Err(error) => return Err(error),
            }
        }
        Err(fault(directory, format!("no checkpoint here can be used: {}", faults.join("; "))))
    }

    /// How many checkpoints its job kept, if it says.
    pub(super) fn keep(&self) -> Option<NonZeroUsize> {
        self.manifest.keep
    }

    pub(super) fn fill<T: Tree>(
        &self,
        ranks: Ranks,
        prefix: &str,
        tree: &mut T,
        needs_all_values: bool,
    ) -> Result<()> {
        let full =
            |path: &str| if path.is_empty() { prefix.into() } else { join_path(prefix, path) };
        let restore = |tree: &mut T| {
            let Some(values) = &self.manifest.values else { return Ok(()) };
            let restored = values.restore(&self.world, prefix, tree, needs_all_values);
            restored.map_err(|cause| {
                refusal(&self.path, format!("the checkpoint does not fit: {cause}"))
            })
        };
        let mut load = || {
            let wanted = tree.leaves().into_iter().map(|(path, leaf)| (full(&path), leaf));
            self.check_fit(prefix, &Vec::from_iter(wanted))?;
            // Tried on a copy, so that values which do not fit leave the tree as it was.
            restore(&mut tree.clone())?;
            for (path, leaf) in tree.leaves_mut() {
                *leaf = leaf.with_value(self.read(&full(&path), leaf.layout())?);
            }
            Ok(())
        };
        ranks.agree(load()).and_then(|()| restore(tree))
    }

    /// The ranks share out the checks of the files' lengths and headers.
    fn at(ranks: Ranks, path: PathBuf) -> Result<Checkpoint> {
        let world = ranks.world.clone();
        let manifest = ranks.agree(Manifest::read(&path).and_then(|manifest| {
            let mut own = manifest.files.iter().skip(world.rank()).step_by(world.size());
            own.try_for_each(|(name, stored)| shard::check(&path.join(name), stored))?;
            Ok(manifest)
        }))?;
        // Each rank reads its own path, which on another host may hold a stale copy.
        let checksum =
            crc32fast::hash(&serde_json::to_vec(&manifest).map_err(|it| fault(&path, it))?);
        let all = ranks.gather(&[i64::from(checksum)])?;
        if let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) {
            let message =
                format!("ranks disagree on the checkpoint: rank {rank} has another than rank 0");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        Ok(Checkpoint { world, path, manifest })
    }

    fn check_fit(&self, prefix: &str, wanted: &[(String, &Tensor)]) -> Result<()> {
        for (path, leaf) in wanted {
            let StoredTensor { dtype, shape, .. } = self.stored(path)?;
            if (*dtype, &shape[..]) != (leaf.dtype(), &leaf.shape()[..]) {
                let own = format!("{}{}", leaf.dtype(), leaf.shape());
                return Err(self.foreign(format!("its `{path}` is {dtype}{shape:?}, not {own}")));
            }
        }
        let wanted = BTreeSet::from_iter(wanted.iter().map(|(path, _)| path));
        match self
            .manifest
            .tensors
            .keys()
            .find(|path| is_below(prefix, path) && !wanted.contains(path))
        {
            Some(path) => Err(self.foreign(format!("it also has `{path}`"))),
            None => Ok(()),
        }
    }

    fn stored(&self, path: &str) -> Result<&StoredTensor> {
        self.manifest.tensors.get(path).ok_or_else(|| self.foreign(format!("it has no `{path}`")))
    }

    fn foreign(&self, difference: String) -> Error {
        refusal(&self.path, format!("the checkpoint belongs to another model: {difference}"))
    }

    /// It does not communicate.
    fn read(&self, path: &str, layout: &Layout) -> Result<Tensor> {
        let _working = Working::start();
        let stored = self.stored(path)?;
        with_element!(stored.dtype, T => layout.from_fn::<T>(&stored.shape[..], |region| {
            self.elements(path, &self.bytes(path, stored, region)?)
        }))
    }

    /// The box `wanted` of a tensor, from each piece that overlaps it.
    fn bytes(&self, path: &str, stored: &StoredTensor, wanted: &[Range<usize>]) -> Result<Vec<u8>> {
        let size = stored.dtype.size();
        let length = wanted.iter().map(Range::len).product::<usize>() * size;
        let mut bytes = room(path, length)?;
        bytes.resize(length, 0);
        for piece in &stored.pieces {
            let region = piece.region();
            let both =
                region.iter().zip(wanted).map(|(a, b)| a.start.max(b.start)..a.end.min(b.end));
            let both = Vec::from_iter(both);
            if both.iter().any(Range::is_empty) {
                continue;
            }
            let (source, target) = (Window::of(&both, &region), Window::of(&both, wanted));
            let mut reader = PieceReader::open(&self.path, path, stored.dtype, piece)?;
            // Both list the same elements in the same order, but in runs of different lengths.
            let (mut sources, mut from) = (source.shape.runs(&source.part), 0..0);
            for mut to in target.shape.runs(&target.part) {
                while !to.is_empty() {
                    if from.is_empty() {
                        let Some(next) = sources.next() else { break };
                        from = next;
                    }
                    let count = from.len().min(to.len());
                    reader
                        .read(from.start * size, &mut bytes[to.start * size..][..count * size])?;
                    (from.start, to.start) = (from.start + count, to.start + count);
                }
            }
        }
        Ok(bytes)
    }

    fn elements<T: Element>(&self, path: &str, bytes: &[u8]) -> Result<Vec<T>> {
        let mut elements = room(path, bytes.len() / size_of::<T>())?;
        for bytes in bytes.chunks_exact(size_of::<T>()) {
            let element = bytemuck::checked::try_pod_read_unaligned(bytes);
            let invalid = |_| fault(&self.path, format!("`{path}` holds an invalid {}", T::DTYPE));
            elements.push(element.map_err(invalid)?);
        }
        Ok(elements)
    }
}

/// A part of a box, in that box's own indices.
struct Window {
    shape: Shape,
    part: Vec<Range<usize>>,
}

impl Window {
    fn of(part: &[Range<usize>], whole: &[Range<usize>]) -> Window {
        let within =
            part.iter().zip(whole).map(|(it, all)| it.start - all.start..it.end - all.start);
        Window { shape: whole.iter().map(Range::len).collect(), part: within.collect() }
    }
}

fn room<T>(path: &str, count: usize) -> Result<Vec<T>> {
    let mut room = Vec::new();
    let full = |_| Error::new(ErrorKind::Device, format!("the host has no room to load `{path}`"));
    room.try_reserve_exact(count).map(|()| room).map_err(full)
}
