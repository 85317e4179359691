//! The planner on losses that it has never seen. The clusters are given, so nothing is measured.

use oarlock::nn::{Init, Params};
use oarlock::{
    DType, Key, Plan, Planner, Replicate, Result, Shard, Tensor, TensorArray, compile, cond,
    recompute, run_on_threads, scan, value_and_grad, while_loop,
};
use serde_json::Value;

use super::planner;
use crate::support::{assert_close, values};

type Model = [Tensor; 3];
/// What comes between the first layer and the last, from the middle weight and the activations.
type Middle = fn(&Tensor, Tensor) -> Result<Tensor>;

const WIDTH: usize = 16;
const PLAIN: Middle = |weight, x| layer(weight, &x);

fn layer(weight: &Tensor, x: &Tensor) -> Result<Tensor> {
    x.matmul(weight)?.tanh()
}

fn build(plan: &Plan, rows: usize) -> Result<(Model, Tensor)> {
    let params = Params::random(plan, Key::new(0));
    let weight = |name| params.get(name, [WIDTH, WIDTH], Init::Normal(0.3));
    Ok((
        [weight("0")?, weight("1")?, weight("2")?],
        plan.batch().normal(Key::new(1), [rows, WIDTH])?,
    ))
}

fn loss(middle: Middle) -> impl Fn(&Model, &Tensor, Key) -> Result<(Tensor, Tensor)> {
    move |[first, second, last], x, _| {
        let y = layer(last, &middle(second, layer(first, x)?)?)?;
        Ok(((&y * &y)?.sum_all()?, x.mesh().replicated().scalar(x.shape()[0] as i64)?))
    }
}

/// Plans, and checks the loss and the gradients against those of no plan.
fn checked(planner: &Planner, rows: usize, middle: Middle, what: &str) -> Result<Plan> {
    let (loss, key) = (loss(middle), Key::new(2));
    let plan = planner.plan(|plan| build(plan, rows), &loss)?;
    let (model, x) = build(&Plan::new(plan.mesh()), rows)?;
    let (mean, wanted) = value_and_grad(&model, |model| loss(model, &x, key)?.0 / rows as f64)?;
    let step = compile(|(model, x)| plan.value_and_grad(&model, &x, key, DType::F32, &loss));
    let (got, gradients) = step.call(build(&plan, rows)?)?;
    for (got, wanted) in gradients.iter().zip(&wanted).chain([(&got, &mean)]) {
        assert_close(&values(got)?, &values(wanted)?, 1e-5, (what, plan.mesh()));
    }
    Ok(plan.clone())
}

/// Its file, which only rank 0 writes.
fn saved(plan: &Plan) -> Result<Option<Value>> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("plan.json");
    plan.save(&build(plan, 1)?.0, &path)?;
    Ok(std::fs::read(path).ok().map(|text| serde_json::from_slice(&text).unwrap()))
}

#[test]
fn control_flow_has_the_gradients_of_no_plan() {
    let cases: [(&str, Middle); 7] = [
        ("a counted loop", |weight, x| {
            let start = (x.mesh().replicated().scalar(0i64)?, x);
            Ok(while_loop(
                start,
                |(it, _)| it.lt(3),
                |(it, x)| Ok(((it + 1)?, layer(weight, &x)?)),
            )?
            .1)
        }),
        ("a loop on data", |weight, x| {
            while_loop(x, |x| x.max_all()?.gt(0.2), |x| layer(weight, &x)? * 0.3)
        }),
        ("branches", |weight, x| {
            let is_large = (&x * &x)?.mean_all()?.gt(0.01)?;
            let y = cond(&is_large, || layer(weight, &x), || Ok(x.clone()))?;
            cond(&y.max_all()?.gt(2)?, || layer(weight, &y), || y.roll(1, 1))
        }),
        ("an array", |weight, x| {
            let mut array = TensorArray::new(x.mesh(), x.dtype());
            array.push(&layer(weight, &x)?)?;
            array.push(&x)?;
            array.stack(0)?.sum(0)? * array.read(0)?
        }),
        ("a scan", |weight, x| {
            let (last, all) = scan(x, weight, |x, row| Ok(((&x + row)?.tanh()?, x)))?;
            last + all.mean(0)
        }),
        ("recompute", |weight, x| recompute(&x, |x| layer(weight, &layer(weight, x)?))),
        ("detach", |weight, x| layer(weight, &x.detach())? + layer(&weight.detach(), &x)),
    ];
    for ranks in [2, 4] {
        run_on_threads(ranks, |world| {
            for (what, middle) in cases {
                checked(&planner(&world), 8, middle, what)?;
            }
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn pins_and_reshards_are_kept() {
    run_on_threads(2, |world| {
        let on_mesh = planner(&world).mesh([("a", 2)]);
        for placement in [Replicate, Shard(0), Shard(1)] {
            let plan = checked(&on_mesh.clone().pin("1", [placement]), 8, PLAIN, "pinned")?;
            assert_eq!(plan.stored("1", &[WIDTH, WIDTH]).placements(), [placement]);
        }
        let refusal = |planner: Planner| checked(&planner, 8, PLAIN, "").unwrap_err().to_string();
        assert!(refusal(on_mesh.clone().pin("3", [Shard(0)])).contains("matches `3`"));
        assert!(refusal(on_mesh.clone().pin("1", [Shard(2)])).contains("no dimension 2"));
        assert!(refusal(planner(&world).pin("1", [Shard(0)])).contains("needs a mesh"));

        // With many rows, only a `reshard` is a reason to move activations.
        let received = |middle: Middle| {
            let plan = checked(&on_mesh, 256, middle, "resharded")?;
            Ok(on_mesh.predict(&plan, |plan| build(plan, 256), loss(middle))?.comm_bytes)
        };
        let both_ways: Middle =
            |weight, x| layer(weight, &x.reshard([Shard(0)])?.reshard([Shard(1)])?);
        let (free, kept): (Result<u64>, Result<u64>) = (received(PLAIN), received(both_ways));
        assert!(kept? >= free? + (256 * WIDTH * 4 / 4) as u64);
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_loss_that_suits_no_mesh_asks_for_one() {
    run_on_threads(8, |world| {
        // Only a pipeline has three axes, and one layer makes only one stage.
        let loss = |[weight, ..]: &Model, x: &Tensor, _| {
            let sum = layer(weight, &x.reshard([Replicate, Shard(0), Shard(1)])?)?.sum_all()?;
            Ok((sum, x.mesh().replicated().scalar(1i64)?))
        };
        let error = planner(&world).plan(|plan| build(plan, 8), loss).err().unwrap();
        assert!(error.message().contains("give the planner a mesh"), "{error}");
        Ok(())
    })
    .unwrap();
}

#[test]
fn one_cluster_gives_one_plan_which_may_be_saved_and_loaded() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("plan.json");
    let plans = |_| {
        let all = run_on_threads(4, |world| {
            let plan = checked(&planner(&world), 8, PLAIN, "plain")?;
            plan.save(&build(&plan, 8)?.0, &path)?;
            world.barrier()?;
            let file = saved(&plan)?;
            assert_eq!(saved(&Plan::load(&world, &path)?)?, file);
            Ok(file)
        });
        all.unwrap().swap_remove(0).unwrap()
    };
    let [first, second] = [0, 1].map(plans);
    assert_eq!(first, second);
    assert!(first["ops"].to_string().contains('S'), "nothing is shared out: {first}");
}
