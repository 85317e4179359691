//! Ranks that move equally many elements of different tensors are told so.

use std::env;

use oarlock::{
    DType, Device, Mesh, Replicate, Result, Shard, Tensor, World, compile, run_on_threads,
    value_and_grad,
};

use crate::gpus::on_gpus;
use crate::harness::{BACKENDS, as_rank_on, launch_self, run};

const OTHER_TENSORS: &str = "for tensors of other shapes or placements";

fn differ(world: &World, how: &str) -> Result<()> {
    let (mesh, me) = (world.mesh([("data", 2)])?, world.rank());
    let rows = |shape: &[usize]| mesh.place([Shard(0)]).ones(shape, DType::F32);
    let crossed = rows(&[2, 2 + me, 3 - me])?;
    let total = |x: &Tensor| x.sum(0)?.reshard([Replicate]);
    match how {
        "placement" => mesh.place([Shard(me)]).ones([2, 2], DType::F32)?.reshard([Replicate]),
        "shape" => total(&crossed),
        "op" => crossed.max(0),
        "route" => rows(&[4])?.roll(1 - 2 * me as isize, 0),
        "stage" => {
            let first = mesh.stage("data", 0)?.replicated().ones([2 + me, 3 - me], DType::F32)?;
            first.to_mesh(&mesh.stage("data", 1)?)?.to_mesh(&mesh)
        }
        "compiled" => compile(|x: Tensor| total(&x)).call(crossed),
        "bucket" => bucket(&mesh, [2 + me, 3 - me], false),
        _ => bucket(&mesh, [2, 2], me == 1),
    }
    .map(drop)
}

/// Sums two gradients in one collective. The later of them may come from another line.
fn bucket(mesh: &Mesh, sizes: [usize; 2], elsewhere: bool) -> Result<Tensor> {
    let x = mesh.place([Shard(0)]).ones([2, 1], DType::F32)?;
    let loss = |(a, b): &(Tensor, Tensor)| {
        let first = match elsewhere {
            true => x.matmul(a)?,
            false => x.exp()?.matmul(a)?,
        };
        first.sum_all()? + x.matmul(b)?.sum_all()?
    };
    let [a, b] = sizes.map(|size| mesh.replicated().ones([1, size], DType::F32));
    let gradients = compile(|weights: (Tensor, Tensor)| Ok(value_and_grad(&weights, loss)?.1));
    Ok(gradients.call((a?, b?))?.0)
}

#[test]
fn a_signature_covers_shapes_placements_and_routes() {
    for how in ["placement", "shape", "op", "route", "stage", "compiled", "bucket", "bucket line"] {
        let error = run_on_threads(2, |world| differ(&world, how)).expect_err(how);
        assert!(error.message().contains(OTHER_TENSORS), "{how}: {error}");
        assert!(!how.starts_with("bucket") || !error.message().contains("f32[2] at"), "{error}");
    }
}

#[test]
fn every_back_end_compares_them() {
    let device = if env::var_os("ON_GPUS").is_some() { Device::Cuda } else { Device::Cpu };
    as_rank_on(device, |world| differ(&world, &env::var("HOW").unwrap()));
    let mut jobs = Vec::from_iter(BACKENDS.iter().map(|backend| launch_self(backend, 2, &[])));
    if let Some(mut job) = on_gpus("nccl", 2, &[]) {
        job.env("ON_GPUS", "1");
        jobs.push(job);
    }
    for mut command in jobs {
        for how in ["bucket", "route"] {
            let job = run(command.env("HOW", how));
            assert!(job.status == Some(1) && job.stderr.contains(OTHER_TENSORS), "{job:#?}");
        }
    }
}
