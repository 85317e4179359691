//! Stages of a mesh, and hand-written pipelines.

use oarlock::PipelineSchedule::{GPipe, OneForwardOneBackward};
use oarlock::{DType, Key, Plan, Replicate, Result, Shard, Tensor, compile, grad, value_and_grad};

use crate::support::{assert_close, assert_fails, counting, metered, on_mesh, values};

#[test]
fn tensors_and_gradients_move_between_stages() {
    on_mesh(&[3, 2], |mesh| {
        let (first, last, own) = (mesh.stage("a", 0)?, mesh.stage("a", 2)?, mesh.coordinates()[0]);
        assert_eq!((first.sizes(), first.whole()), (&[1, 2][..], mesh));
        assert_eq!(first.has_this_rank(), own == 0);

        let x = counting(&first.place([Replicate, Shard(0)]), [4], 1)?.requires_grad();
        let (sent, received) = metered(mesh, || x.to_mesh(&last))?;
        assert_eq!((sent.mesh(), sent.placements()), (&last, x.placements()));
        assert_eq!(received, if own == 2 { 2 * 8 } else { 0 });
        assert_eq!(values(&sent.to_mesh(mesh)?)?, [1.0, 2.0, 3.0, 4.0]);

        let product = (&x * &sent)?;
        assert_eq!(product.mesh(), &last);
        let [gradient] = grad(&product.sum_all()?, [&x])?;
        assert_eq!(gradient.layout(), x.layout());
        assert_eq!(values(&gradient)?, [2.0, 4.0, 6.0, 8.0]);

        assert_fails(x.to_mesh(&mesh.stage("b", 0)?), &["to_mesh: ", "not parts of one mesh"]);
        for missing in [mesh.stage("a", 3), mesh.stage("c", 0), first.stage("b", 0)] {
            assert!(missing.unwrap_err().message().contains("has no stage"));
        }
        Ok(())
    });
}

#[test]
fn a_bad_index_on_one_stage_fails_on_all_ranks() {
    on_mesh(&[3], |mesh| {
        let table = counting(&mesh.stage("a", 1)?.replicated(), [3, 2], 0)?;
        let look_up = |(table, ids): (Tensor, Tensor)| {
            table.embedding(&ids)?.to_mesh(&mesh.stage("a", 2)?)?.sum_all()
        };
        let compiled = compile(look_up);
        for call in [&look_up as &dyn Fn(_) -> _, &|inputs| compiled.call(inputs)] {
            let read = |id: i64| values(&call((table.clone(), mesh.replicated().full([1], id)?))?);
            let error = read(7).unwrap_err();
            assert!(error.to_string().contains("embedding: index 7"), "{error}");
            assert_eq!(read(2)?, [9.0]);
        }
        Ok(())
    });
}

/// Rows and the weight with which each counts.
type Batch = (Tensor, Tensor);

/// The first layer is also the last.
fn loss(layers: &[Tensor; 3], (x, weights): &Batch, _: Key) -> Result<(Tensor, Tensor)> {
    let y =
        [0, 1, 1, 2, 2, 0].iter().try_fold(x.clone(), |x, &it| x.matmul(&layers[it])?.tanh())?;
    Ok(((y.sum(1)? * weights)?.sum_all()?, weights.sum_all()?))
}

fn build(plan: &Plan, rows: usize) -> Result<([Tensor; 3], Batch)> {
    let layer = |seed| plan.mesh().replicated().normal(Key::new(seed), [8, 8])? * 0.3;
    // No row of the first micro-batch counts.
    let weights = plan.batch().arange(rows as i64)?.ge(3)?.cast(DType::F32)?;
    let x = plan.batch().normal(Key::new(3), [rows, 8])?;
    Ok(([layer(0)?, layer(1)?, layer(2)?], (x, weights)))
}

#[test]
fn a_pipeline_with_a_tied_weight_has_the_gradients_of_the_whole_batch() {
    on_mesh(&[3, 2], |mesh| {
        let plan = Plan::new(mesh).pipeline("a", &[("1", 1), ("2", 2)])?.fsdp("b")?;
        let (layers, batch) = build(&plan, 7)?;
        let (mean, wanted) = value_and_grad(&layers, |layers| {
            loss(layers, &batch, Key::new(0)).and_then(|(sum, count)| sum / count)
        })?;
        let layers = plan.store(&layers)?;
        assert_eq!(layers[2].mesh(), &mesh.stage("a", 2)?);
        for (count, schedule) in [(1, GPipe), (3, GPipe), (4, OneForwardOneBackward)] {
            let plan = plan.clone().micro_batches(count, schedule)?;
            let step = |(layers, batch)| {
                plan.value_and_grad(&layers, &batch, Key::new(0), DType::F32, loss)
            };
            let inputs = (layers.clone(), batch.clone());
            for (got, gradients) in [step(inputs.clone())?, compile(step).call(inputs)?] {
                assert_close(&values(&got)?, &values(&mean)?, 1e-5, count);
                for ((got, wanted), layer) in gradients.iter().zip(&wanted).zip(&layers) {
                    assert_eq!(got.layout(), layer.layout());
                    assert_close(&values(got)?, &values(wanted)?, 1e-5, count);
                }
            }
        }

        let message = |result: Result<Plan>| result.unwrap_err().message().to_owned();
        assert!(message(Plan::new(mesh).pipeline("a", &[("1", 3)])).contains("has no stage 3"));
        assert!(message(plan.clone().pipeline("b", &[])).contains("a pipeline already"));
        assert!(message(plan.micro_batches(0, GPipe)).contains("at least one micro-batch"));
        Ok(())
    });
}

#[test]
fn one_forward_one_backward_holds_fewer_activations_than_gpipe() {
    let peaks = |schedule| {
        on_mesh(&[2], |mesh| {
            let plan = Plan::new(mesh).pipeline("a", &[("2", 1)])?.micro_batches(16, schedule)?;
            let (layers, batch) = build(&plan, 1024)?;
            let step = compile(|(layers, batch)| {
                plan.value_and_grad(&layers, &batch, Key::new(0), DType::F32, loss)
            });
            step.call((plan.store(&layers)?, batch))?;
            Ok(mesh.world().memory_use().peak_bytes)
        })
    };
    // Each stage keeps three results for each row that it has in flight.
    let (of_all_rows, few, all) = (3 * 1024 * 8 * 4, peaks(OneForwardOneBackward), peaks(GPipe));
    assert!((0..2).all(|it| few[it] + of_all_rows / 2 < all[it]), "{few:?}, {all:?}");
}
