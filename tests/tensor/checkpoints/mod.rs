//! `Checkpoints` and `Checkpoint`.

mod damage;
mod directory;
mod host_values;
mod manifests;
mod values;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use oarlock::{Checkpoints, Mesh, Replicate, Result, Shard, Tensor};
use tempfile::TempDir;

use crate::support::{counting, on_mesh};

type State = BTreeMap<&'static str, Tensor>;

/// A sharded and a replicated tensor, whose elements count up from `first`.
fn state(mesh: &Mesh, first: u64) -> Result<State> {
    let tensor = |placement, shape: &[usize]| counting(&mesh.place([placement]), shape, first as _);
    Ok(State::from([("bias", tensor(Replicate, &[3])?), ("weight", tensor(Shard(0), &[5, 3])?)]))
}

/// A directory to which two ranks have saved `state` at each of these steps.
fn saved(steps: &[u64]) -> TempDir {
    let folder = TempDir::new().unwrap();
    on_mesh(&[2], |mesh| {
        let mut checkpoints = Checkpoints::open(mesh.world(), &folder)?;
        steps.iter().try_for_each(|&step| checkpoints.save(step, &state(mesh, step)?, &step))?;
        checkpoints.wait()
    });
    folder
}

/// The step from which three ranks resume, with the right values, or the error that all get.
fn resume(folder: impl AsRef<Path>) -> Result<Option<u64>, String> {
    let folder = folder.as_ref();
    let outcomes = on_mesh(&[3], |mesh| {
        let mut tree = state(mesh, 1000)?;
        let found = Checkpoints::open(mesh.world(), folder).and_then(|mut it| it.resume(&mut tree));
        if let Ok(Some(found)) = &found {
            assert_eq!(found.metadata::<u64>()?, found.step());
            for (got, want) in tree.values().zip(state(mesh, found.step())?.values()) {
                assert_eq!(got.to_vec::<f64>()?, want.to_vec::<f64>()?);
            }
        }
        Ok(found.map(|found| found.map(|it| it.step())).map_err(|error| error.to_string()))
    });
    assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]), "{outcomes:?}");
    outcomes[0].clone()
}

fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names =
        Vec::from_iter(entries.map(|it| it.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

/// Every file of every checkpoint.
fn contents(folder: impl AsRef<Path>) -> BTreeMap<PathBuf, Vec<u8>> {
    let steps = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()).filter(|it| it.is_dir());
    let files = steps.flat_map(|step| fs::read_dir(step).unwrap()).map(|it| it.unwrap().path());
    files.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(outcome: Result<T, impl ToString>, words: &str) {
    let message = outcome.map_err(|error| error.to_string()).unwrap_err();
    assert!(message.contains(words), "expected `{words}` in: {message}");
}
