//! What is saved is what is loaded, in any layout.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use oarlock::{
    Checkpoint, Checkpoints, DType, Device, Layout, Mesh, Partial, Replicate, Result, Shard,
    Tensor, Tree, grad,
};
use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{assert_says, contents, names, saved, state};
use crate::support::{counting, layouts, on_mesh, place};

const MESHES: [&[usize]; 4] = [&[1], &[3], &[2, 2], &[3, 2]];

fn save(mesh: &Mesh, folder: &TempDir, tree: &impl Tree) -> Result<()> {
    let mut checkpoints = Checkpoints::open(mesh.world(), folder)?;
    checkpoints.save(1, tree, &())?;
    checkpoints.wait()
}

#[test]
fn every_layout_loads_in_every_other() {
    // Uneven shards, empty shards, no elements and no dimensions.
    for shape in [&[5, 2, 3][..], &[1, 4], &[2, 0], &[]] {
        let want = Vec::from_iter((1..=shape.iter().product()).map(|it: usize| it as f64));
        for saving in MESHES {
            let folder = TempDir::new().unwrap();
            on_mesh(saving, |mesh| {
                let tensor = |layout: &Layout| counting(layout, shape, 1);
                let tree: Result<Vec<_>> = layouts(mesh, shape.len()).iter().map(tensor).collect();
                save(mesh, &folder, &tree?)
            });
            for loading in &MESHES[..3] {
                on_mesh(loading, |mesh| {
                    let checkpoint = Checkpoint::open(mesh.world(), &folder)?;
                    for layout in layouts(mesh, shape.len()) {
                        for (path, ..) in checkpoint.tensors() {
                            let tensor = checkpoint.tensor(path, &layout)?;
                            assert_eq!((tensor.layout(), &**tensor.shape()), (&layout, shape));
                            assert_eq!(tensor.to_vec::<f64>()?, want, "{path} of {saving:?}");
                        }
                    }
                    Ok(())
                });
            }
        }
    }
}

#[test]
fn pieces_of_several_blocks_are_cut_anywhere() {
    let (folder, shape) = (TempDir::new().unwrap(), [3, 307, 331]);
    on_mesh(&[2], |mesh| save(mesh, &folder, &counting(&mesh.place([Shard(1)]), shape, 0)?));
    on_mesh(&[3], |mesh| {
        for dim in 0..3 {
            let want = counting(&mesh.place([Shard(dim)]), shape, 0)?;
            let mut got = (&want * 0.0)?;
            Checkpoint::open(mesh.world(), &folder)?.load("", &mut got)?;
            assert!(got.local_to_vec::<f64>()? == want.local_to_vec::<f64>()?, "along {dim}");
        }
        Ok(())
    });
}

#[test]
fn floats_keep_their_bits_and_leaves_their_marks() {
    let folder = TempDir::new().unwrap();
    let bits = [0x7fc1_2345, 0x8000_0000, 0xff80_0000, 1, 0x3f80_0001, 0];
    on_mesh(&[2], |mesh| {
        let values = mesh.place([Shard(0)]).from_slice(&bits.map(f32::from_bits), [2, 3])?;
        // A view, whose elements do not lie in row-major order.
        save(mesh, &folder, &values.transpose(0, 1)?.requires_grad())?;
        let mut loaded = mesh.replicated().zeros([3, 2], DType::F32)?.requires_grad();
        Checkpoint::open(mesh.world(), &folder)?.load("", &mut loaded)?;
        let got = Vec::from_iter(loaded.to_vec::<f32>()?.into_iter().map(f32::to_bits));
        assert_eq!(got, [0, 3, 1, 4, 2, 5].map(|index| bits[index]));
        assert_eq!(grad(&loaded.sum_all()?, [&loaded])?[0].to_vec::<f32>()?, [1.0; 6]);
        Ok(())
    });
}

#[test]
fn replicas_are_written_once_by_all_ranks_with_no_transfer() {
    let folder = TempDir::new().unwrap();
    on_mesh(&[2, 2], |mesh| {
        let tensor = |placements| counting(&mesh.place(placements), [6, 4], 0);
        let (whole, halves) = (tensor([Replicate; 2])?, tensor([Replicate, Shard(1)])?);
        save(mesh, &folder, &(vec![whole; 4], vec![halves; 2]))?;
        assert_eq!(mesh.world().bytes_received(), 0);
        Ok(())
    });
    let step = folder.path().join("step-1");
    assert_eq!(names(&step).len(), 5);
    for rank in 0..4 {
        let file = fs::read(step.join(format!("rank-{rank}.safetensors"))).unwrap();
        let pieces = SafeTensors::deserialize(&file).unwrap().tensors();
        let bytes: usize = pieces.iter().map(|(_, piece)| piece.data().len()).sum();
        assert_eq!(bytes, 6 * (6 * 4 * 8) / 4, "rank {rank}");
    }
}

#[test]
fn an_update_in_place_does_not_reach_a_save_under_way() {
    let (folder, length) = (TempDir::new().unwrap(), 1 << 20);
    on_mesh(&[2], |mesh| {
        let mut x = mesh.place([Shard(0)]).zeros([length], DType::F32)?;
        let mut checkpoints = Checkpoints::open(mesh.world(), &folder)?;
        checkpoints.save(1, &x, &())?;
        for _ in 0..20 {
            x = (x + 1.0)?;
        }
        while checkpoints.is_saving()? {}
        assert_eq!(mesh.world().memory_use().live_bytes / (1 << 20), 2, "the snapshot is let go");
        Checkpoint::open(mesh.world(), &folder)?.load("", &mut x)?;
        assert_eq!(x.abs()?.max_all()?.item::<f32>()?, 0.0);
        Ok(())
    });
}

#[test]
fn a_snapshot_of_any_dtype_holds_no_gpu_memory() -> Result<()> {
    if let Err(why) = oarlock_dist::gpus_for(1) {
        oarlock_skip::skip(why);
        return Ok(());
    }
    let (world, folder) = (oarlock::init(Device::Cuda)?, TempDir::new().unwrap());
    let mesh = world.mesh([("a", 1)])?;
    let (empty, mut checkpoints) = (world.memory_use(), Checkpoints::open(&world, &folder)?);
    let (tree, _) = sample(|_| mesh.replicated())?;
    checkpoints.save(1, &(tree, counting(&mesh.replicated(), [1 << 20], 0)?), &())?;
    assert_eq!(world.memory_use().live_bytes, empty.live_bytes);
    checkpoints.wait()?;
    let checkpoint = Checkpoint::open(&world, &folder)?;
    for (path, want) in sample(|_| mesh.replicated())?.0 {
        let got = checkpoint.tensor(&format!("0.{path}"), want.layout())?;
        assert_eq!((got.dtype(), got.to_vec::<f64>()?), (want.dtype(), want.to_vec()?), "{path}");
    }
    Ok(())
}

#[test]
fn a_part_loads_by_its_prefix() {
    let folder = TempDir::new().unwrap();
    on_mesh(&[2], |mesh| {
        let parts = [("model", state(mesh, 1)?), ("model_mean", state(mesh, 2)?)];
        save(mesh, &folder, &BTreeMap::from(parts))?;
        let (checkpoint, mut model) = (Checkpoint::open(mesh.world(), &folder)?, state(mesh, 0)?);
        checkpoint.load("model", &mut model)?;
        assert_eq!(model["bias"].to_vec::<f64>()?, [1.0, 2.0, 3.0]);
        let mut bias = model.remove("bias").unwrap();
        checkpoint.load("model_mean.bias", &mut bias)?;
        assert_eq!(bias.to_vec::<f64>()?, [2.0, 3.0, 4.0]);
        assert_says(checkpoint.load("model", &mut model), "it also has `model.bias`");
        assert_says(checkpoint.tensor("bias", bias.layout()), "it has no `bias`");
        assert_says(checkpoint.metadata::<String>(), "the metadata is another program's");
        Ok(())
    });
}

#[test]
fn one_checkpoint_opens_by_its_own_directory_under_any_name() {
    let folder = saved(&[1, 2]);
    fs::rename(folder.path().join("step-1"), folder.path().join("best")).unwrap();
    on_mesh(&[2], |mesh| {
        let step =
            |name| Checkpoint::open(mesh.world(), folder.path().join(name)).map(|it| it.step());
        assert_eq!([step("best")?, step("step-2")?, step("")?], [1, 2, 2]);
        assert_says(step("step-3"), "step-3: No such file");
        Ok(())
    });
}

/// What `fixtures/checkpoint-v1` holds, as saved by two by two ranks.
fn sample(layout: impl Fn(usize) -> Layout) -> Result<(BTreeMap<&'static str, Tensor>, Value)> {
    let values = [0.0, 1.0, 2.0, 3.0, 0.0, 5.0, 6.0, 7.0, 8.0];
    let mut tree = BTreeMap::new();
    for (index, &dtype) in DType::ALL.iter().enumerate() {
        tree.insert(dtype.name(), place(&layout(index), &[3, 3], dtype, &values)?);
    }
    tree.insert("empty", layout(0).zeros([0, 2], DType::F32)?);
    tree.insert("scalar", layout(0).mesh().replicated().scalar(i64::MIN)?);
    Ok((tree, json!({"rate": 0.1 + 0.2, "seed": u64::MAX, "note": "größe"})))
}

#[test]
fn version_1_is_still_read_and_written() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/checkpoint-v1/tree");
    let folder = TempDir::new().unwrap();
    on_mesh(&[2, 2], |mesh| {
        let choices = [[Shard(0), Shard(1)], [Replicate, Shard(0)], [Shard(1), Partial]];
        let (tree, metadata) = sample(|index| mesh.place(choices[index % 3]))?;
        let mut checkpoints = Checkpoints::open(mesh.world(), &folder)?;
        checkpoints.save(7, &tree, &metadata)?;
        checkpoints.wait()
    });
    assert!(contents(&folder).into_values().eq(contents(&fixture).into_values()));
    on_mesh(&[3], |mesh| {
        let (want, metadata) = sample(|_| mesh.place([Shard(1)]))?;
        let mut got = want.map_leaves(|_, it| it.layout().ones(it.shape(), it.dtype()))?;
        let checkpoint = Checkpoint::open(mesh.world(), &fixture)?;
        checkpoint.load("", &mut got)?;
        assert_eq!((checkpoint.step(), checkpoint.metadata()?), (7, metadata));
        for (got, (path, want)) in got.values().zip(&want) {
            assert_eq!(got.to_vec::<f64>()?, want.to_vec::<f64>()?, "{path}");
        }
        Ok(())
    });
}
