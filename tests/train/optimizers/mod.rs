//! Optimizers and parameter groups, against what `fixtures/make_optimizers.py` got from PyTorch.

mod cases;
mod language;
mod muon;
mod refusals;

use oarlock::optim::{self, AdamW, Groups, Optimizer, Rates, Sgd, Tensors};
use oarlock::{Checkpoints, DType, Result, Shard, Tensor, Tree, compile, run_on_threads};
use tempfile::TempDir;

use cases::{CASES, LAYOUTS, Values, optimizer, placed, pytorch, read, start, take_step};

/// The parameters after the steps of the fixture.
fn train(case: &str, (ranks, layout): (usize, &str), is_compiled: bool) -> Values {
    let all = run_on_threads(ranks, |world| {
        let plan = cases::plan(&world, layout)?;
        let (mut state, compiled) = (start(&plan, case)?, compile(take_step));
        for step in 1..=3 {
            let inputs = cases::inputs(&plan, state, step)?;
            state = if is_compiled { compiled.call(inputs) } else { take_step(inputs) }?;
        }
        for (path, parameter) in &state.0 {
            assert_eq!(*parameter.layout(), plan.stored(path, parameter.shape()), "{path}");
        }
        read(&state.0)
    });
    all.unwrap_or_else(|error| panic!("{case}, {layout}: {error}")).swap_remove(0)
}

fn largest_difference(got: &[f64], want: &[f64]) -> f64 {
    assert_eq!(got.len(), want.len());
    got.iter().zip(want).map(|(a, b)| (a - b).abs()).max_by(f64::total_cmp).unwrap()
}

#[test]
fn each_optimizer_gives_the_values_of_pytorch() {
    for case in CASES {
        let got = train(case, LAYOUTS[0], false);
        for (path, want) in pytorch(case) {
            // The rates add up to 0.35, and one rounding of `bf16` moves an element of a direction
            // by up to 2^-8. The order of a sum may flip one, which later iterations amplify.
            let is_rounded = case.starts_with("muon") && got[&path].len() > 15;
            let tolerance = if is_rounded { 0.35 * 4.0 / 256.0 } else { 2e-6 };
            let difference = largest_difference(&got[&path], &want);
            assert!(difference <= tolerance, "{case}: `{path}` is off by {difference}");
        }
    }
}

#[test]
fn the_same_gradients_give_the_same_bits_in_every_layout_compiled_or_not() {
    for case in &CASES[..4] {
        let alone = train(case, LAYOUTS[0], false);
        for layout in LAYOUTS {
            for is_compiled in [false, true] {
                assert!(train(case, layout, is_compiled) == alone, "{case}, {layout:?}");
            }
        }
    }
}

#[test]
fn a_run_resumes_in_another_layout() {
    for case in ["adagrad", "muon"] {
        let (folder, mut last) = (TempDir::new().unwrap(), Values::new());
        for (step, (ranks, layout)) in (1..).zip([(3, "fsdp"), (2, "pipeline"), (2, "tensor")]) {
            let all = run_on_threads(ranks, |world| {
                let plan = cases::plan(&world, layout)?;
                let mut checkpoints = Checkpoints::open(&world, folder.path())?;
                let mut state = start(&plan, case)?;
                assert_eq!(checkpoints.resume(&mut state)?.map_or(0, |it| it.step()), step - 1);
                let state = take_step(cases::inputs(&plan, state, step as usize)?)?;
                checkpoints.save(step, &state, &())?;
                checkpoints.wait()?;
                read(&state.0)
            });
            last = all.unwrap().swap_remove(0);
        }
        assert!(last == train(case, LAYOUTS[0], false), "{case}");
    }
}

#[test]
fn a_step_whose_norm_is_not_finite_changes_nothing() {
    run_on_threads(4, |world| {
        let plan = cases::plan(&world, "pipeline,fsdp")?;
        for case in &CASES[..4] {
            let state = take_step(cases::inputs(&plan, start(&plan, case)?, 1)?)?;
            let (before, (state, mut gradients, lr)) =
                (read(&state)?, cases::inputs(&plan, state, 2)?);
            gradients.insert("head.bias".into(), (&gradients["head.bias"] * f64::INFINITY)?);
            let inputs = (state, gradients, lr);
            for after in [take_step(inputs.clone())?, compile(take_step).call(inputs)?] {
                assert!(read(&after)? == before, "{case}");
            }
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_parameter_with_no_gradient_is_left_alone_and_needs_no_state() {
    let (frozen, idle) = ("blocks.0.up.weight", "blocks.2.up.weight");
    run_on_threads(2, |world| {
        let plan = cases::plan(&world, "fsdp")?;
        for case in &CASES[..4] {
            let (mut model, mut optimizer) = (placed(&plan, 0)?, optimizer(case));
            let mut trainable = optim::parameters(&model);
            trainable.remove(frozen);
            optimizer.init(&trainable)?;
            assert!(!optimizer.leaves().iter().any(|(path, _)| path.ends_with(frozen)), "{case}");

            let mut gradients = placed(&plan, 1)?;
            gradients.remove(frozen);
            optim::step(&mut optimizer, &mut model, gradients.clone(), 0.1, None)?;
            let before = read(&(model.clone(), optimizer.clone()))?;
            gradients.remove(idle);
            optim::step(&mut optimizer, &mut model, gradients, 0.1, None)?;
            for (path, after) in read(&(model, optimizer))? {
                let is_left = path.ends_with(frozen) || path.ends_with(idle);
                assert_eq!(after == before[&path], is_left, "{case}: {path}");
            }
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn groups_keep_the_paths_and_the_bits_of_their_main_optimizer() {
    run_on_threads(2, |world| {
        let plan = cases::plan(&world, "fsdp")?;
        let mut plain = (placed(&plan, 0)?, AdamW::new(&placed(&plan, 0)?)?);
        let mut grouped = (placed(&plan, 0)?, Groups::new(AdamW::default()).rate(["head"], 1.0));
        grouped.1.init(&grouped.0)?;
        plain.1.clip = Some(1.0);
        plain.1.step(&mut plain.0, placed(&plan, 1)?, 0.1)?;
        optim::step(&mut grouped.1, &mut grouped.0, placed(&plan, 1)?, 0.1, Some(1.0))?;
        assert!(read(&plain)? == read(&grouped)?);
        assert!(
            ["1.steps", "1.first.head.bias"]
                .iter()
                .all(|it| read(&plain).unwrap().contains_key(*it))
        );
        Ok(())
    })
    .unwrap();
}

#[test]
fn an_optimizer_s_own_clip_holds_behind_the_trait() {
    run_on_threads(1, |world| {
        let mesh = world.mesh([("x", 1)])?;
        let vector = |data: [f32; 2]| mesh.replicated().from_slice(&data, [2]);
        for (outer, moved) in [(None, 2.0), (Some(3.0), 2.0), (Some(1.0), 1.0)] {
            let mut weights = vector([0.0, 0.0])?;
            let mut sgd = Sgd::new(&weights)?;
            sgd.clip = Some(2.0);
            optim::step(&mut sgd, &mut weights, vector([3.0, 4.0])?, 1.0, outer)?;
            assert!(largest_difference(&weights.to_vec()?, &[-0.6 * moved, -0.8 * moved]) < 1e-5);
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn update_takes_gradients_as_they_are() {
    run_on_threads(2, |world| {
        let plan = cases::plan(&world, "tensor")?;
        for case in CASES {
            let (mut direct, mut stepped) = (start(&plan, case)?, start(&plan, case)?);
            direct.1.update(&mut direct.0, placed(&plan, 1)?, &Rates::new(0.1, plan.mesh())?)?;
            optim::step(&mut stepped.1, &mut stepped.0, placed(&plan, 1)?, 0.1, None)?;
            assert!(read(&direct)? == read(&stepped)?, "{case}");
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn parameters_keep_their_dtypes() {
    run_on_threads(2, |world| {
        let plan = cases::plan(&world, "fsdp")?;
        for case in &CASES[..4] {
            let want = read(&take_step(cases::inputs(&plan, start(&plan, case)?, 1)?)?.0)?;
            for dtype in [DType::BF16, DType::F64] {
                let cast = |tree: Tensors| tree.map_leaves(|_, leaf| leaf.cast(dtype));
                let (model, mut optimizer) = (cast(placed(&plan, 0)?)?, optimizer(case));
                optimizer.init(&model)?;
                let (state, gradients, lr) = cases::inputs(&plan, (model, optimizer), 1)?;
                let (model, _) = compile(take_step).call((state, cast(gradients)?, lr))?;
                assert!(model.values().all(|it| it.dtype() == dtype), "{case}");
                for (path, got) in read(&model)? {
                    assert!(largest_difference(&got, &want[&path]) < 0.01, "{case}: {path}");
                }
            }
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn adamw_in_groups_updates_in_place() {
    const SIZE: usize = 1 << 18;
    run_on_threads(1, |world| {
        let ones = || -> Result<Vec<Tensor>> {
            let layout = world.mesh([("x", 1)])?.place([Shard(0)]);
            (0..4).map(|_| layout.normal(oarlock::Key::new(0), [SIZE])).collect()
        };
        let (mut model, mut optimizer) = (ones()?, Groups::new(AdamW::default()).rate(["1"], 2.0));
        optimizer.init(&optim::parameters(&model))?;
        optim::step(&mut optimizer, &mut model, ones()?, 0.1, Some(1.0))?;
        optim::step(&mut optimizer, &mut model, ones()?, 0.1, Some(1.0))?;
        // Four parameters, each with a gradient and two moments.
        let peak = world.memory_use().peak_bytes;
        assert!(peak < 4 * SIZE * 16 + 4 * SIZE / 2, "{peak}");
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_change_of_a_setting_shows_and_is_captured_anew() {
    let mut decayed = AdamW::default();
    decayed.weight_decay = 0.5;
    let plain = || Groups::new(AdamW::default());
    let all = [
        plain(),
        Groups::new(decayed.clone()),
        Groups::new(Sgd::default()),
        plain().rate(["a"], 2.0),
        plain().rate(["a"], 3.0),
        plain().rate(["b"], 2.0),
        plain().weight_decay(["a"], 2.0),
        plain().optimizer(["a"], AdamW::default()),
        plain().optimizer(["b"], AdamW::default()),
        plain().optimizer(["a"], decayed),
    ];
    for (i, one) in all.iter().enumerate() {
        for (j, other) in all.iter().enumerate() {
            assert_eq!(one.settings() == other.settings(), i == j, "{one:?} and {other:?}");
            assert_eq!(one.difference(other, "").is_none(), i == j, "{one:?} and {other:?}");
        }
    }
}
