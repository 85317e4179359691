//! The directory: its lock, what it keeps, and saves that fail.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};
use std::{fs, thread};

use oarlock::Checkpoints;
use serde_json::json;
use tempfile::TempDir;

use super::{assert_says, names, resume, saved, state};
use crate::support::on_mesh;

#[test]
fn the_last_checkpoints_are_kept_and_only_our_own_leftovers_go() {
    let folder = saved(&[8, 9, 10]);
    assert_eq!(names(&folder), [".lock", "step-10", "step-9"]);
    for name in [".unfinished-0123456789abcdef-11", "step-best"] {
        fs::create_dir(folder.path().join(name)).unwrap();
    }
    on_mesh(&[2], |mesh| {
        let three = NonZeroUsize::new(3).unwrap();
        let mut checkpoints = Checkpoints::open(mesh.world(), &folder)?.keep(three);
        let mut tree = state(mesh, 0)?;
        assert_eq!(checkpoints.resume(&mut tree)?.unwrap().step(), 10);
        assert_says(checkpoints.save(10, &tree, &()), "step 10 cannot be saved after step 10");
        [11, 12].iter().try_for_each(|&step| checkpoints.save(step, &tree, &()))?;
        checkpoints.wait()
    });
    assert_eq!(names(&folder), [".lock", "step-10", "step-11", "step-12", "step-best"]);
}

/// Resumes, and saves at each of these steps.
fn go_on(folder: &TempDir, keep: Option<usize>, steps: &[u64]) {
    on_mesh(&[2], |mesh| {
        let opened = Checkpoints::open(mesh.world(), folder)?;
        let mut checkpoints =
            keep.and_then(NonZeroUsize::new).into_iter().fold(opened, Checkpoints::keep);
        checkpoints.resume(&mut state(mesh, 0)?)?;
        steps.iter().try_for_each(|&step| checkpoints.save(step, &state(mesh, step)?, &step))?;
        checkpoints.wait()
    });
}

#[test]
fn a_job_keeps_as_many_as_the_one_that_it_resumes_unless_told_otherwise() {
    let folder = TempDir::new().unwrap();
    go_on(&folder, Some(4), &[1, 2]);
    go_on(&folder, None, &[3]);
    go_on(&folder, None, &[4, 5]);
    assert_eq!(names(&folder), [".lock", "step-2", "step-3", "step-4", "step-5"]);
    go_on(&folder, Some(2), &[6]);
    assert_eq!(names(&folder), [".lock", "step-5", "step-6"]);
}

#[test]
fn what_no_save_wrote_is_neither_deleted_nor_counted() {
    let (folder, elsewhere) = (saved(&[3, 4]), saved(&[2]));
    let path = |name: &str| folder.path().join(name);
    let others = [".unfinished-notes", "step-1", "step-3", "step-6", "step-7", "step-99"];
    for name in others {
        fs::create_dir_all(path(name)).unwrap();
        fs::write(path(name).join("notes"), "").unwrap();
    }
    std::os::unix::fs::symlink(elsewhere.path().join("step-2"), path("step-2")).unwrap();
    fs::rename(saved(&[0]).path().join("step-0"), path("step-00")).unwrap();
    go_on(&folder, Some(2), &[5, 7]);
    for name in others.map(|name| name.replace('7', "7~")) {
        assert_eq!(names(path(&name)), ["notes"]);
    }
    let is_whole = |name| path(name).join("manifest.json").exists();
    assert!(["step-00", "step-2", "step-5", "step-7"].map(is_whole) == [true; 4]);
    assert!(!path("step-4").exists());
}

#[test]
fn a_save_commits_with_no_further_call() {
    let folder = TempDir::new().unwrap();
    on_mesh(&[3], |mesh| {
        let mut checkpoints = Checkpoints::open(mesh.world(), &folder)?;
        checkpoints.save(5, &state(mesh, 5)?, &5)?;
        let started = Instant::now();
        while !folder.path().join("step-5").exists() {
            assert!(started.elapsed() < Duration::from_secs(60), "it was never committed");
            thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    });
    assert_eq!(resume(&folder), Ok(Some(5)));
}

#[test]
fn two_jobs_cannot_share_a_directory() {
    let folder = saved(&[1]);
    on_mesh(&[1], |mesh| {
        let _first = Checkpoints::open(mesh.world(), &folder)?;
        assert_says(resume(&folder), "another job is writing its checkpoints here");
        Ok(())
    });
    assert_eq!(resume(&folder), Ok(Some(1)));
}

#[test]
fn ranks_that_see_different_directories_are_told_to_share_one() {
    let hosts = [saved(&[]), saved(&[])];
    on_mesh(&[3], |mesh| {
        let opened = Checkpoints::open(mesh.world(), &hosts[mesh.world().rank() / 2]);
        assert_says(opened.map(drop), "rank 2 does not see what rank 0 writes here");
        Ok(())
    });
}

#[test]
fn a_path_that_is_no_directory_of_checkpoints_is_an_error() {
    let folder = saved(&[1]);
    assert_eq!(resume(folder.path().join("new/nested")), Ok(None));
    assert_says(resume(folder.path().join("step-1")), "give the directory that holds it");
    assert_says(resume(folder.path().join(".lock")), "checkpoints cannot be written here");
}

#[test]
fn after_a_failed_save_the_job_can_save_again() {
    let folder = TempDir::new().unwrap();
    on_mesh(&[2], |mesh| {
        let (rank, tree) = (mesh.world().rank(), state(mesh, 2)?);
        let mut checkpoints = Checkpoints::open(mesh.world(), &folder)?;
        assert_says(checkpoints.save(rank as u64, &tree, &()), "ranks 0 and 1 differ");
        let fewer = vec![tree["bias"].clone(); rank];
        assert_says(checkpoints.save(1, &fewer, &()), "ranks 0 and 1 differ");
        let leaf = |name| BTreeMap::from([(name, tree["bias"].clone())]);
        let twice = BTreeMap::from([("a", leaf("b.c")), ("a.b", leaf("c"))]);
        assert_says(checkpoints.save(1, &twice, &()), "the path `a.b.c` is taken");
        let keyed_by_pairs = BTreeMap::from([((1, 2), 3)]);
        assert_says(checkpoints.save(1, &tree, &keyed_by_pairs), "the metadata is not JSON");

        // It is too deep to be read again, which shows only as the manifest is made.
        checkpoints.save(2, &tree, &(0..200).fold(json!(0), |inner, _| json!([inner])))?;
        let ended =
            std::iter::repeat_with(|| checkpoints.is_saving()).find(|it| !matches!(it, Ok(true)));
        assert_says(ended.unwrap(), "step 2 was not saved");
        assert_eq!(names(&folder), [".lock"]);
        checkpoints.save(2, &tree, &2)?;
        checkpoints.wait()
    });
    assert_eq!(resume(&folder), Ok(Some(2)));
}
