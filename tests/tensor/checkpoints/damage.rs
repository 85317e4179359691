//! Checkpoints that are damaged, foreign or of a newer format.

use std::fs;
use std::path::Path;

use oarlock::{Checkpoint, Checkpoints, DType, Shard};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use tempfile::TempDir;

use super::{State, assert_says, contents, names, resume, saved, state};
use crate::support::{counting, on_mesh};

const FILES: [&str; 3] = ["manifest.json", "rank-0.safetensors", "rank-1.safetensors"];

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_damaged_file_is_named_and_the_previous_checkpoint_serves() {
    let harms: [fn(&Path); 8] = [
        |path| fs::remove_file(path).unwrap(),
        |path| edit(path, Vec::clear),
        |path| edit(path, |bytes| bytes.truncate(bytes.len() - 1)),
        |path| edit(path, |bytes| bytes.push(b' ')),
        |path| edit(path, |bytes| bytes[12] ^= 1),
        |path| edit(path, |bytes| *bytes.iter_mut().nth_back(9).unwrap() ^= 1),
        |path| fs::remove_file(path).and_then(|()| fs::create_dir(path)).unwrap(),
        |path| {
            fs::remove_file(path).unwrap();
            mknodat(CWD, path, FileType::Fifo, Mode::RWXU, 0).unwrap();
        },
    ];
    for (harm, file) in harms.iter().flat_map(|harm| FILES.map(|file| (harm, file))) {
        let folder = saved(&[1, 2]);
        harm(&folder.path().join("step-2").join(file));
        assert_eq!(resume(&folder), Ok(Some(1)), "{file}");
        harm(&folder.path().join("step-1").join(file));
        for step in [1, 2] {
            assert_says(resume(&folder), &format!("step-{step}/{file}: "));
        }
        assert_eq!(names(&folder), [".lock", "step-1", "step-2"]);
    }
}

#[test]
fn no_byte_of_any_file_changes_unnoticed() {
    let folder = saved(&[1]);
    on_mesh(&[1], |mesh| {
        let mut tree = state(mesh, 0)?;
        let mut load = || Checkpoint::open(mesh.world(), &folder)?.load("", &mut tree);
        for (path, bytes) in contents(&folder) {
            for index in 0..bytes.len() {
                edit(&path, |bytes| bytes[index] ^= 1 << (index % 8));
                assert_says(load(), path.to_str().unwrap());
                fs::write(&path, &bytes).unwrap();
            }
        }
        load()
    });
}

#[test]
fn a_rank_reads_only_the_blocks_of_its_own_part() {
    let bytes_read = || -> usize {
        let counts = fs::read_to_string("/proc/thread-self/io").unwrap();
        counts.split_whitespace().nth(1).unwrap().parse().unwrap()
    };
    let (folder, shape) = (TempDir::new().unwrap(), [4, 1 << 17]);
    on_mesh(&[1], |mesh| {
        let mut checkpoints = Checkpoints::open(mesh.world(), &folder)?;
        checkpoints.save(1, &counting(&mesh.replicated(), shape, 0)?, &())?;
        checkpoints.wait()
    });
    on_mesh(&[4], |mesh| {
        // The first large buffer makes the allocator read the limits on memory.
        counting(&mesh.replicated(), [1 << 12], 0)?;
        let (checkpoint, before) = (Checkpoint::open(mesh.world(), &folder)?, bytes_read());
        checkpoint.tensor("", &mesh.place([Shard(0)]))?;
        assert_eq!(((bytes_read() - before) >> 10, mesh.world().bytes_received()), (1024, 0));
        Ok(())
    });
}

#[test]
fn damaged_checkpoints_are_set_aside_and_do_not_count_as_kept() {
    let folder = saved(&[2, 4]);
    for aside in [&["damaged-step-4"][..], &["damaged-step-4", "damaged-step-4~"]] {
        fs::remove_file(folder.path().join("step-4/rank-1.safetensors")).unwrap();
        on_mesh(&[2], |mesh| {
            let mut checkpoints = Checkpoints::open(mesh.world(), &folder)?;
            assert_eq!(checkpoints.resume(&mut state(mesh, 0)?)?.unwrap().step(), 2);
            checkpoints.save(4, &state(mesh, 4)?, &4)?;
            checkpoints.wait()
        });
        assert_eq!(names(&folder), [&[".lock"], aside, &["step-2", "step-4"]].concat());
        assert_eq!(resume(&folder), Ok(Some(4)));
    }
}

#[test]
fn a_checkpoint_under_another_steps_name_is_passed_over() {
    let folder = saved(&[1, 2]);
    fs::rename(folder.path().join("step-1"), folder.path().join("step-3")).unwrap();
    fs::write(folder.path().join("step-4"), "").unwrap();
    assert_eq!(resume(&folder), Ok(Some(2)));
}

#[test]
fn a_newer_format_stops_the_job_although_an_older_checkpoint_would_load() {
    let folder = saved(&[1, 2]);
    let newer = r#"{"format": "oarlock-checkpoint", "version": 2, "tensors": "elsewhere"}"#;
    fs::write(folder.path().join("step-2/manifest.json"), newer).unwrap();
    let before = contents(&folder);
    assert_says(resume(&folder), "step-2/manifest.json: the checkpoint has format version 2");
    assert!(contents(&folder) == before);
}

#[test]
fn another_model_is_refused_and_left_as_it_was() {
    let folder = saved(&[1, 2]);
    let before = contents(&folder);
    on_mesh(&[2], |mesh| {
        let ones = |shape: &[usize], dtype| mesh.replicated().ones(shape, dtype).map(Some);
        for (path, leaf, difference) in [
            ("weight", ones(&[3, 5], DType::F64)?, "its `weight` is f64[5, 3], not f64[3, 5]"),
            ("weight", ones(&[5, 3], DType::F32)?, "its `weight` is f64[5, 3], not f32[5, 3]"),
            ("weight", None, "it also has `weight`"),
            ("gain", ones(&[], DType::F64)?, "it has no `gain`"),
        ] {
            let mut tree: State = state(mesh, 9)?;
            tree.remove(path);
            tree.extend(leaf.map(|leaf| (path, leaf)));
            let mut checkpoints = Checkpoints::open(mesh.world(), &folder)?;
            assert_says(checkpoints.resume(&mut tree), &format!("another model: {difference}"));
            assert_says(checkpoints.save(3, &tree, &()), "step-2 is here already");
            assert_eq!(tree["bias"].to_vec::<f64>()?, [9.0, 10.0, 11.0]);
        }
        Ok(())
    });
    assert!(contents(&folder) == before);
}
