//! Sharded checkpoints. `docs/checkpoints.md` defines their format.

mod directory;
mod files;
mod load;
mod manifest;
mod ranks;
mod retention;
mod save;
mod shard;
mod snapshot;
mod values;

use std::num::NonZeroUsize;
use std::path::Path;

use oarlock_core::{Result, Tree, World};
use serde::Serialize;

use directory::{Directory, Entry};
use files::refusal;
pub use load::Checkpoint;
use manifest::Manifest;
use ranks::Ranks;
use retention::Retention;
use save::{Commit, Save};
use values::Values;

/// A directory of checkpoints, to which this job alone writes.
///
/// Every rank makes the same calls, and gets the same errors. Each writes its own part of the
/// tensors in the background, and any number of ranks can load them in any layout.
///
/// ```
/// use oarlock_core::Placement::Shard;
/// use oarlock_dist::{Checkpoints, run_on_threads};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let folder = folder.path();
/// for (ranks, steps) in [(2, 5), (3, 8)] {
///     run_on_threads(ranks, |world| {
///         let mut state = world.mesh([("data", ranks)])?.place([Shard(0)]).full([4], 0.0)?;
///         let mut checkpoints = Checkpoints::open(&world, folder)?;
///         let done = checkpoints.resume(&mut state)?.map_or(0, |found| found.step());
///         for step in done + 1..=steps {
///             state = (state + 1.0)?;
///             checkpoints.save(step, &state, &())?;
///         }
///         assert_eq!(state.to_vec::<f64>()?, [steps as f64; 4]);
///         checkpoints.wait()
///     })?;
/// }
/// # Ok::<(), oarlock_core::Error>(())
/// ```
pub struct Checkpoints {
    // First, so that it ends before the directory's lock is released.
    pending: Option<Save>,
    world: World,
    directory: Directory,
    retention: Retention,
    /// Checkpoints that were there at the start, and that the job has not resumed from.
    unclaimed: Vec<Entry>,
    /// Damaged checkpoints that `resume` skipped. The next save renames them.
    damaged: Vec<Entry>,
    last_step: Option<u64>,
}

impl Checkpoints {
    /// Creates the directory if need be, and locks it until this is dropped or the process ends.
    ///
    /// It fails if another job holds the lock, or if the ranks do not all see the same directory.
    #[track_caller]
    pub fn open(world: &World, directory: impl AsRef<Path>) -> Result<Checkpoints> {
        let (ranks, path) = (Ranks::of(world), directory.as_ref());
        let directory = Directory::claim(ranks, path)?;
        let unclaimed = ranks.on_rank_0(|| directory::list(path))?;
        Ok(Checkpoints {
            pending: None,
            world: world.clone(),
            retention: Retention::new(&directory, &unclaimed),
            directory,
            unclaimed,
            damaged: Vec::new(),
            last_step: None,
        })
    }

    /// Keeps this many checkpoints. Older ones are deleted once a new one is complete.
    ///
    /// Otherwise a job keeps as many as the one that it resumes did, and a new job keeps two.
    pub fn keep(mut self, count: NonZeroUsize) -> Checkpoints {
        self.retention.given = Some(count);
        self
    }

    /// Supplies the `keep` count of an earlier job whose checkpoints do not record it.
    #[doc(hidden)]
    pub fn assume_kept(mut self, count: Option<NonZeroUsize>) -> Checkpoints {
        self.retention.assume(count);
        self
    }

    /// How many checkpoints the job that this one resumes kept, if known, and how many this keeps.
    #[doc(hidden)]
    pub fn kept(&self) -> (Option<NonZeroUsize>, NonZeroUsize) {
        (self.retention.inherited, self.retention.count())
    }

    /// The newest checkpoint here that opens, without loading it. Every rank must call it.
    #[track_caller]
    pub fn newest(&self) -> Option<Checkpoint> {
        Checkpoint::peek(&self.world, self.directory.path())
    }

    /// Loads the newest intact checkpoint into `tree`, as [`Checkpoint::load`] does. It returns
    /// `None` only if the directory has no checkpoints, and it changes no file.
    ///
    /// A damaged checkpoint is skipped, with a warning on standard error. It is an error if all
    /// are damaged, or if one has other tensors or host values than `tree`, or a newer format.
    #[track_caller]
    pub fn resume(&mut self, tree: &mut impl Tree) -> Result<Option<Checkpoint>> {
        self.wait()?;
        let (ranks, path) = (Ranks::of(&self.world), self.directory.path());
        let mut entries = ranks.on_rank_0(|| directory::list(path))?;
        if entries.is_empty() {
            return Ok(None);
        }
        let load = &mut |checkpoint: &Checkpoint| checkpoint.fill(ranks, "", tree, true);
        let checkpoint = Checkpoint::newest(ranks, path, &entries, load)?;
        entries.retain(|entry| entry.step > checkpoint.step());
        (self.unclaimed, self.damaged) = (Vec::new(), entries);
        self.last_step = Some(checkpoint.step());
        self.retention.inherited = checkpoint.keep().or(self.retention.assumed);
        Ok(Some(checkpoint))
    }

    /// Starts to write `tree` and `metadata` to `step-<step>/`, once the last save has ended.
    /// Steps must increase. If the directory has an earlier job's checkpoints, resume first.
    ///
    /// What is written is the value at this call, whatever happens to `tree` later. That takes up
    /// to one copy of this rank's part in the host's memory, and none on a GPU. The metadata is
    /// rank 0's. Call [`wait`](Checkpoints::wait) before the program ends.
    #[track_caller]
    pub fn save(&mut self, step: u64, tree: &impl Tree, metadata: &impl Serialize) -> Result<()> {
        self.wait()?;
        let (ranks, path) = (Ranks::of(&self.world), self.directory.path());
        if let Some(Entry { name, .. }) = self.unclaimed.first() {
            let message = format!("{name} is here already: resume from it, or save elsewhere");
            return Err(refusal(path, message));
        }
        if let Some(last) = self.last_step.filter(|&last| last >= step) {
            return Err(refusal(path, format!("step {step} cannot be saved after step {last}")));
        }
        let pieces = snapshot::take(ranks, step, &tree.leaves())?;
        let values = Values::of(ranks, tree)?;
        let metadata = serde_json::to_value(metadata)
            .map_err(|cause| refusal(path, format!("the metadata is not JSON: {cause}")));
        let metadata = ranks.agree(metadata)?;
        ranks.on_rank_0(|| self.directory.prepare(step, &self.damaged))?;
        self.damaged.clear();

        let keep = self.retention.recorded();
        let commit = (self.world.rank() == 0).then(|| Commit {
            directory: self.directory.clone(),
            manifest: Manifest { step, keep, metadata, values, ..Manifest::of(&tree.leaves()) },
            ranks: self.world.size(),
            retention: self.retention,
        });
        let save = Save::start(step, self.directory.draft(step), self.world.rank(), pieces, commit);
        self.pending = Some(ranks.agree(save)?);
        Ok(())
    }

    /// Whether a save is under way. If one has failed, this is the error, which would otherwise
    /// show only at the next [`save`](Checkpoints::save) or [`wait`](Checkpoints::wait).
    #[track_caller]
    pub fn is_saving(&mut self) -> Result<bool> {
        let Some(save) = &mut self.pending else { return Ok(false) };
        if save.is_running(Ranks::of(&self.world))? {
            return Ok(true);
        }
        self.wait().map(|()| false)
    }

    /// Returns once the last save is complete and on disk. If it failed, the earlier checkpoints
    /// are unchanged, and the job may save again.
    #[track_caller]
    pub fn wait(&mut self) -> Result<()> {
        let Some(save) = self.pending.take() else { return Ok(()) };
        self.last_step = Some(save.finish(Ranks::of(&self.world))?);
        Ok(())
    }
}
