//! Micro-batches give the uncut step's numbers, or an error that names the op.

use oarlock::PipelineSchedule::GPipe;
use oarlock::{DType, Key, Plan, Ragged, Result, Tensor, compile};

use super::layers::{COUPLED, ENDINGS, Ending, INDEPENDENT, Layer};
use super::planner;
use super::step::Step;
use crate::support::{assert_close, on_mesh, values};

fn step(layer: Layer, ending: Ending) -> Step {
    Step { layers: vec![layer], ending, rows: 5, seed: 1 }
}

#[track_caller]
fn assert_refused(mean: Result<f64>, parts: &[&str]) {
    let error = mean.unwrap_err();
    assert_eq!(error.location().map(|it| it.file()), Some(file!()), "{error}");
    assert!(parts.iter().all(|part| error.message().contains(part)), "{error}");
}

#[test]
fn independent_rows_are_cut() {
    on_mesh(&[2], |mesh| {
        let plans =
            [Plan::new(mesh).data("a")?, Plan::new(mesh).pipeline("a", &[("1", 1), ("2", 1)])?];
        for (index, &(what, layer)) in INDEPENDENT.iter().enumerate() {
            let step = step(layer, ENDINGS[index % ENDINGS.len()].1);
            let wanted = step.on_one_device(mesh)?;
            for (plan, compiles) in plans.iter().flat_map(|it| [(it, false), (it, true)]) {
                let checked =
                    step.check(&plan.clone().micro_batches(3, GPipe)?, compiles, &wanted, what);
                checked.unwrap_or_else(|error| panic!("{what}, compiled: {compiles}: {error}"));
            }
        }
        Ok(())
    });
}

#[test]
fn rows_that_depend_on_each_other_are_refused_with_the_op_and_its_line() {
    on_mesh(&[1], |mesh| {
        let plan = Plan::new(mesh).micro_batches(2, GPipe)?;
        for &(op, layer) in COUPLED {
            let step = step(layer, ENDINGS[1].1);
            let planned = planner(mesh.world())
                .mesh([("a", 1)])
                .micro_batches(Some(2), GPipe)
                .plan(|plan| step.build(plan), |model, batch, key| step.loss(model, batch, key));
            for error in [step.check(&plan, false, &[], op).unwrap_err(), planned.unwrap_err()] {
                let start = format!("{op}: the batch cannot be cut into micro-batches: ");
                assert!(error.message().starts_with(&start), "{op}: {error}");
                assert!(error.location().unwrap().file().ends_with("layers.rs"), "{error}");
            }
        }
        Ok(())
    });
}

#[test]
fn the_planner_cuts_only_independent_rows_to_save_memory() {
    on_mesh(&[1], |mesh| {
        let fits_in_less = |layer: Layer| {
            let step = Step { rows: 4096, ..step(layer, ENDINGS[1].1) };
            let (build, planner) =
                (|plan: &Plan| step.build(plan), planner(mesh.world()).mesh([("a", 1)]));
            let loss = |model: &_, batch: &_, key| step.loss(model, batch, key);
            // The batch takes 72 bytes a row, and each activation 48.
            match planner.memory_limit(4096 * (2 * 72 + 48)).plan(build, loss) {
                Err(error) if error.message().starts_with("no plan") => Ok(false),
                plan => plan.map(|_| true),
            }
        };
        for name in ["dropout, time first", "noise for each row", "a recurrence from zeros"] {
            let (_, layer) = INDEPENDENT.iter().find(|it| it.0 == name).unwrap();
            assert!(fits_in_less(*layer)?, "{name}");
        }
        for &(op, layer) in &COUPLED[..4] {
            assert!(!fits_in_less(layer)?, "{op}");
        }
        Ok(())
    });
}

#[test]
fn only_linear_functions_of_a_total_are_cut() {
    on_mesh(&[1], |mesh| {
        let (plan, all) = (Plan::new(mesh).micro_batches(2, GPipe)?, mesh.replicated());
        let (w, x) = (all.ones([1], DType::F32)?, all.from_slice(&[1f32, 2.0, 3.0], [3, 1])?);
        let mean = |of_total: &dyn Fn(Tensor) -> Result<Tensor>| {
            let loss =
                |w: &Tensor, x: &Tensor, _| Ok((of_total((x * w)?.sum(0)?)?, all.scalar(1i64)?));
            plan.value_and_grad(&w, &x, Key::new(0), DType::F32, loss)?.0.item::<f64>()
        };
        assert_eq!(mean(&|it| (it + 1)?.pad(0, 1, 0, 0f32)?.sum_all())?, 7.0);
        assert_refused(
            mean(&|it| it.pad(0, 1, 0, 1f32)?.sum_all()),
            &["pad: ", "total over all rows"],
        );
        assert_refused(mean(&|it| it.sqrt()?.sum_all()), &["sqrt: ", "from `sum` at ", file!()]);
        assert_refused(mean(&|it| (&it * &it)?.sum_all()), &["mul: ", "total over all rows"]);
        assert_refused(mean(&|it| all.scalar(it.item::<f32>()?)), &["item: ", "no value"]);
        Ok(())
    });
}

#[test]
fn a_ragged_batch_is_cut_only_if_its_sequences_do_not_matter() {
    on_mesh(&[2], |mesh| {
        let (plan, all) = (Plan::new(mesh).data("a")?.micro_batches(2, GPipe)?, mesh.replicated());
        let tokens = plan.batch().from_slice(&[1f32, 2.0, 3.0, 4.0, 5.0], [5])?;
        let batch = (Ragged::new(&tokens, [1, 4])?, all.from_slice(&[1f32, 2.0], [2])?);
        let mean = |total: &dyn Fn(Tensor, &[usize]) -> Result<Tensor>| {
            let loss = |w: &Tensor, (tokens, scales): &(Ragged, Tensor), _| {
                let sum = total((tokens.values() * w)?, tokens.lengths())?;
                Ok(((sum * scales.sum_all())?, all.scalar(tokens.lengths().len() as i64)?))
            };
            plan.value_and_grad(&all.scalar(1f32)?, &batch, Key::new(0), DType::F32, loss)?
                .0
                .item::<f64>()
        };
        assert_eq!(mean(&|tokens, _| tokens.sum_all())?, 22.5);
        assert_refused(
            mean(&|it, lengths| it.split(lengths, 0)?[1].max_all()),
            &["split: ", "position"],
        );
        Ok(())
    });
}

#[test]
fn rows_may_have_a_length_that_is_unknown() {
    on_mesh(&[2], |mesh| {
        let loss = |w: &Tensor, x: &Tensor, key| {
            let y = (x * w)?.unsqueeze(2)?.dropout(0.5, key)?;
            Ok((y.mean(1)?.sum_all()?, mesh.replicated().scalar(1i64)?))
        };
        let whole = Plan::new(mesh).data("a")?;
        let (cut, w) = (whole.clone().micro_batches(2, GPipe)?, mesh.replicated().scalar(2f32)?);
        let step = compile(|x| cut.value_and_grad(&w, &x, Key::new(1), DType::F32, loss));
        let step = step.with_unknown_size("", 1);
        for length in [3, 8] {
            let x = whole.batch().normal(Key::new(0), [5, length])?;
            let (wanted, _) = whole.value_and_grad(&w, &x, Key::new(1), DType::F32, loss)?;
            assert_close(&values(&step.call(x)?.0)?, &values(&wanted)?, 1e-6, length);
        }
        Ok(())
    });
}

/// Each term of the loss is `w * 1`, so the mean and its gradient are one.
#[test]
fn totals_of_16_bit_numbers_neither_stall_nor_overflow() {
    use DType::{BF16, F16, F32};
    on_mesh(&[2], |mesh| {
        for (stored, computed, summed, parts, width) in [
            (F32, BF16, BF16, 300, 1),
            (BF16, BF16, F32, 300, 1),
            (F16, F16, F32, 2, 1 << 16),
            (F32, F16, F32, 2, 1 << 17),
        ] {
            let plan = Plan::new(mesh).data("a")?.micro_batches(parts, GPipe)?;
            let w = mesh.replicated().ones([1, 1], stored)?;
            let x = plan.batch().ones([parts, width, 1], computed)?;
            let (loss, slope) = plan.value_and_grad(&w, &x, Key::new(0), computed, |w, x, _| {
                Ok((x.matmul(w)?.cast(summed)?.sum_all()?, x.gt(0)?.sum_all()?))
            })?;
            assert_eq!((loss.dtype(), slope.dtype()), (summed, stored));
            assert_eq!([loss.item::<f64>()?, slope.item()?], [1.0; 2], "{stored} as {computed}");
        }
        Ok(())
    });
}
