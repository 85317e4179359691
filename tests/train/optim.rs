use oarlock::optim::{AdamW, Schedule, Sgd, global_norm};
use oarlock::{DType, Partial, Replicate, Shard, Tensor, compile, run_on_threads};

#[track_caller]
fn assert_close(got: &[f64], want: &[f64]) {
    let close = got.len() == want.len() && got.iter().zip(want).all(|(a, b)| (a - b).abs() <= 1e-6);
    assert!(close, "got {got:?}, want {want:?}");
}

#[test]
fn the_global_norm_counts_a_replica_once() {
    run_on_threads(3, |world| {
        let mesh = world.mesh([("x", 3)])?;
        let placed =
            |placement, data: &[f32]| mesh.place([placement]).from_slice(data, [data.len()]);
        let tree =
            [placed(Shard(0), &[1.0, 2.0])?, placed(Replicate, &[4.0])?, placed(Partial, &[10.0])?];
        assert_close(&global_norm(&tree)?.to_vec()?, &[11.0]);
        Ok(())
    })
    .unwrap();
}

#[test]
fn sgd_applies_clipping_decay_and_momentum() {
    run_on_threads(2, |world| {
        let mesh = world.mesh([("x", 2)])?;
        let mut weights = mesh.place([Shard(0)]).from_slice(&[1.0, -2.0], [2])?;
        let mut sgd = Sgd::new(&weights)?;
        (sgd.momentum, sgd.weight_decay, sgd.clip) = (0.5, 0.1, Some(1.0));
        let gradient = mesh.place([Partial]).from_slice(&[3.0, 4.0], [2])?;

        assert_close(&sgd.step(&mut weights, gradient.clone(), 1.0)?.to_vec()?, &[5.0]);
        assert_close(&weights.to_vec()?, &[0.3, -2.6]);
        sgd.step(&mut weights, gradient, 1.0)?;
        assert_close(&weights.to_vec()?, &[0.3 - 0.63 - 0.35, -2.6 - 0.54 - 0.3]);
        assert_eq!(weights.placements(), [Shard(0)]);
        Ok(())
    })
    .unwrap();
}

#[test]
fn fused_adamw_agrees_with_its_composition_and_spares_other_handles() {
    run_on_threads(2, |world| {
        let layout = world.mesh([("x", 2)])?.place([Shard(0)]);
        let start = layout.from_slice(&[1.0f32, -0.5, 0.25], [3])?;
        let train = |dtype| {
            let mut weights = start.cast(dtype)?;
            let mut adamw = AdamW::new(&weights)?;
            adamw.clip = Some(0.5);
            for _ in 0..5 {
                let gradient = weights.sin()?;
                adamw.step(&mut weights, gradient, 0.1)?;
            }
            weights.to_vec::<f64>()
        };
        assert_close(&train(DType::F32)?, &train(DType::F64)?);
        assert!(train(DType::F32)?[0] < 0.6);
        assert_close(&start.to_vec()?, &[1.0, -0.5, 0.25]);
        Ok(())
    })
    .unwrap();
}

#[test]
fn skipped_steps_do_not_count_toward_the_bias_correction() {
    run_on_threads(2, |world| {
        let layout = world.mesh([("x", 2)])?.place([Shard(0)]);
        let step = |(mut adamw, mut weights, gradient): (AdamW, Tensor, Tensor)| {
            adamw.step(&mut weights, gradient, 0.1)?;
            Ok((adamw, weights))
        };
        let compiled = compile(step);
        for (dtype, is_compiled) in
            [DType::F32, DType::F64].map(|it| [(it, false), (it, true)]).concat()
        {
            let mut weights = layout.ones([2], dtype)?;
            let mut adamw = AdamW::new(&weights)?;
            for last in [f64::INFINITY, 2.0, f64::NAN, f64::NAN, -1.0] {
                let inputs = (adamw, weights, layout.from_slice(&[1.0, last], [2])?.cast(dtype)?);
                (adamw, weights) = if is_compiled { compiled.call(inputs) } else { step(inputs) }?;
            }
            // PyTorch's, for the two finite gradients.
            assert_close(&weights.to_vec()?, &[0.7981010, 0.8714673]);
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn gradients_whose_squares_overflow_are_clipped_and_not_skipped() {
    run_on_threads(2, |world| {
        let layout = world.mesh([("x", 2)])?.place([Shard(0)]);
        let mut weights = layout.from_slice(&[1.0, 1.0, f32::NEG_INFINITY], [3])?;
        let mut sgd = Sgd::new(&weights)?;
        sgd.clip = Some(1.0);
        let norm = sgd.step(&mut weights, layout.from_slice(&[3e30f32, -4e30, 0.0], [3])?, 1.0)?;
        assert_close(&[norm.item::<f64>()? / 1e30], &[5.0]);
        let weights = weights.to_vec()?;
        assert_close(&weights[..2], &[0.4, 1.8]);
        assert_eq!(weights[2], f64::NEG_INFINITY);
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_refused_step_leaves_the_model_as_it_was() {
    run_on_threads(1, |world| {
        let layout = world.mesh([("x", 1)])?.replicated();
        let ones = |size| layout.ones([size], DType::F32);
        let mut model = [ones(2)?, ones(3)?];
        let mut adamw = AdamW::new(&model)?;
        let error = adamw.step(&mut model, [ones(2)?, ones(4)?], 0.1).unwrap_err();
        assert!(error.message().starts_with("`1` is f32[3]"), "{error}");
        let error = adamw.step(&mut model, [ones(2)?, ones(3)?], f64::NAN).unwrap_err();
        assert!(error.message().starts_with("the learning rate is NaN"), "{error}");
        assert_close(&model[0].to_vec()?, &[1.0, 1.0]);
        Ok(())
    })
    .unwrap();
}

#[test]
fn schedules_warm_up_and_decay() {
    let rates = |schedule: Schedule| [1, 2, 3, 5, 7, 100].map(|step| schedule.at(step));
    assert_close(&rates(Schedule::constant(2.0, 0)), &[2.0; 6]);
    assert_close(&rates(Schedule::constant(2.0, 2)), &[1.0, 2.0, 2.0, 2.0, 2.0, 2.0]);
    assert_close(&rates(Schedule::cosine(2.0, 2, 6)), &[1.0, 2.0, 2.0, 1.1, 0.2, 0.2]);
}
