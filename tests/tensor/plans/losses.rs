//! Losses with extra terms, metrics, state and frozen parameters.

use oarlock::PipelineSchedule::OneForwardOneBackward;
use oarlock::nn::{Init, Params};
use oarlock::{
    DType, Key, Loss, Outcome, Plan, Result, Tensor, Tree, World, compile, freeze, recompute,
    run_on_threads, value_and_grad,
};

use super::planner;
use crate::support::{assert_close, values};

const ROWS: usize = 7;
const WIDTH: usize = 12;

#[derive(Clone, Tree)]
struct Model {
    base: Vec<Tensor>,
    head: Tensor,
    variance: Tensor,
}

fn build(plan: &Plan) -> Result<(Model, Tensor)> {
    let params = Params::random(plan, Key::new(0));
    let weight = |name| params.get(name, [WIDTH, WIDTH], Init::Normal(0.4));
    let model = Model {
        base: vec![weight("base.0")?, weight("base.1")?],
        head: weight("head")?,
        variance: params.get("variance", [WIDTH], Init::Constant(1.5))?,
    };
    Ok((model, plan.batch().normal(Key::new(1), [ROWS, WIDTH])?))
}

/// The hidden rows, and the sums and counts of the main term, of an extra one and of a metric.
fn figures(model: &Model, x: &Tensor) -> Result<(Tensor, [[Tensor; 2]; 3])> {
    let hidden = x.cast(model.head.dtype())?.matmul(&model.base[0])?.tanh()?;
    let hidden = hidden.matmul(&model.base[1])?.tanh()?;
    let y = (&hidden / &model.variance)?.matmul(&model.head)?.cast(DType::F32)?;
    let (rows, is_large) = (x.mesh().replicated().scalar(ROWS as i64)?, x.gt(0.5)?);
    let main = [(&y * &y)?.sum_all()?, rows.clone()];
    let extra = [(y.abs()? * is_large.cast(DType::F32))?.sum_all()?, is_large.sum_all()?];
    Ok((hidden.cast(DType::F32)?, [main, extra, [y.gt(0)?.sum_all()?, rows]]))
}

fn next_variance(old: &Tensor, [mean, square]: [Tensor; 2]) -> Result<Tensor> {
    (old * 0.999)? + (square - &mean * &mean)? * 0.001
}

fn loss(model: &Model, x: &Tensor, _: Key) -> Result<Loss> {
    let (hidden, [main, extra, metric]) = figures(&freeze(model, &["base.0"])?, x)?;
    let moments = [hidden.mean(0)?, (&hidden * &hidden)?.mean(0)?];
    let ([sum, count], [positive, rows], [sizes, large]) = (main, metric, extra);
    Ok(Loss::new(sum, count)
        .metric("positive", positive, rows)
        .update("variance", moments, next_variance)
        .term("size", sizes, large))
}

/// The loss, the two figures, the gradients that train and the update, with no plan's help.
fn on_one_device(world: &World) -> Result<Vec<f64>> {
    let (model, x) = build(&Plan::new(&world.mesh([("all", world.size())])?))?;
    let mean = |[sum, count]: &[Tensor; 2]| sum.cast(DType::F32)? / count.cast(DType::F32);
    let (loss, gradients) = value_and_grad(&model, |model| {
        let (_, [main, extra, _]) = figures(model, &x)?;
        mean(&main)? + mean(&extra)
    })?;
    let (hidden, [_, extra, metric]) = figures(&model, &x)?;
    let moments = [hidden.mean(0)?, (&hidden * &hidden)?.mean(0)?];
    let variance = next_variance(&model.variance, moments)?;
    let Model { base, head, .. } = gradients;
    flattened(&[loss, mean(&metric)?, mean(&extra)?, base[1].clone(), head, variance])
}

fn flattened(tensors: &[Tensor]) -> Result<Vec<f64>> {
    Ok(tensors.iter().map(values).collect::<Result<Vec<_>>>()?.concat())
}

fn step(plan: &Plan, dtype: DType, (model, x): (Model, Tensor)) -> Result<Vec<Tensor>> {
    let Outcome { loss, figures, gradients, updates, .. } =
        plan.gradients(&model, &x, Key::new(2), dtype, loss)?;
    let parts = [figures, gradients, updates];
    let names = Vec::from_iter(parts.iter().flat_map(|part| part.keys()));
    assert_eq!(names, ["positive", "size", "base.1", "head", "variance"]);
    assert_eq!(parts[2]["variance"].layout(), model.variance.layout());
    Ok([loss].into_iter().chain(parts.into_iter().flat_map(|part| part.into_values())).collect())
}

fn plans(world: &World) -> Result<Vec<Plan>> {
    let on = |axes: [(&str, usize); 2]| Ok::<_, oarlock::Error>(Plan::new(&world.mesh(axes)?));
    let stages = [("head", 1), ("variance", 0)];
    let planned = |count| planner(world).micro_batches(count, OneForwardOneBackward);
    Ok(vec![
        on([("a", 2), ("b", 2)])?.data("a")?.tensor("b", &[("base.*", 1), ("variance", 0)])?,
        on([("a", 4), ("b", 1)])?.fsdp("a")?.micro_batches(3, OneForwardOneBackward)?,
        (on([("a", 2), ("b", 2)])?.pipeline("a", &stages)?.fsdp("b")?)
            .micro_batches(2, OneForwardOneBackward)?,
        planned(None).plan_loss(build, loss)?,
        planned(Some(2)).mesh([("pipeline", 2), ("b", 2)]).plan_loss(build, loss)?,
    ])
}

#[test]
fn terms_metrics_and_state_are_those_of_one_device_under_any_plan() {
    run_on_threads(4, |world| {
        let wanted = on_one_device(&world)?;
        for (index, plan) in plans(&world)?.iter().enumerate() {
            let eager = step(plan, DType::F32, build(plan)?)?;
            let compiled = compile(|it| step(plan, DType::F32, it)).call(build(plan)?)?;
            assert_close(&flattened(&eager)?, &wanted, 1e-5, (index, "eager"));
            assert_close(&flattened(&compiled)?, &wanted, 1e-5, (index, "compiled"));

            let (model, x) = build(plan)?;
            assert_eq!(plan.trainable(&model, &x, DType::F32, loss)?, ["base.1", "head"]);
            let figures = plan.evaluate(&model, &x, Key::new(2), DType::F32, loss)?;
            let means = figures.iter().map(|it| (&it.sum / &it.count)?.item::<f64>());
            let [main, size, positive] = means.collect::<Result<Vec<_>>>()?[..] else { panic!() };
            assert_close(&[main + size, positive, size], &wanted[..3], 1e-5, (index, "evaluated"));
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn state_keeps_its_precision_in_a_bf16_step() {
    run_on_threads(4, |world| {
        let wanted = on_one_device(&world)?;
        for plan in plans(&world)? {
            let variance = values(&step(&plan, DType::BF16, build(&plan)?)?[5])?;
            // The update is a tenth of a bf16 step of the state, and is itself good to about 1%.
            assert_close(&variance, &wanted[wanted.len() - WIDTH..], 2e-5, plan.mesh());
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_frozen_weight_is_neither_reduced_nor_priced_as_trained() {
    type Forward = fn(&Tensor, &Tensor) -> Result<Tensor>;
    const BYTES: u64 = 4 * 256 * 256;
    let build = |plan: &Plan| {
        let params = Params::random(plan, Key::new(0));
        let weight = params.get("0", [256, 256], Init::Normal(0.1))?;
        let gain = params.get("1", [256], Init::Constant(1.0))?;
        Ok(([weight, gain], plan.batch().normal(Key::new(1), [2, 256])?))
    };
    let cases: [(Forward, bool); 3] = [
        (|weight, x| x.matmul(weight), false),
        (|weight, x| x.matmul(&weight.detach()), true),
        (|weight, x| recompute(x, |x| x.matmul(&weight.detach())), true),
    ];
    run_on_threads(2, |world| {
        let plan = Plan::new(&world.mesh([("data", 2)])?).data("data")?;
        for (forward, is_frozen) in cases {
            let loss = |[weight, gain]: &[Tensor; 2], x: &Tensor, _| {
                let sum = (forward(weight, x)? * gain)?.sum_of_squares()?;
                Ok((sum, x.mesh().replicated().scalar(2i64)?))
            };
            let ((model, x), before) = (build(&plan)?, world.bytes_received());
            let outcome = plan.gradients(&model, &x, Key::new(2), DType::F32, loss)?;
            assert_eq!(outcome.gradients.contains_key("0"), !is_frozen);
            assert_eq!(world.bytes_received() - before < BYTES / 100, is_frozen);

            let prediction = planner(&world).predict(&plan, build, loss)?;
            assert_eq!(prediction.comm_bytes < BYTES / 100, is_frozen);
            assert_eq!(prediction.peak_bytes < BYTES * 5 / 4, is_frozen);
            let chosen = planner(&world).memory_limit(BYTES * 3 / 4).plan(build, loss);
            assert_eq!(chosen.is_ok(), is_frozen);
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_loss_that_cannot_be_honoured_is_refused() {
    type Change = fn(Loss, &Model, Tensor) -> Result<Loss>;
    fn same(_: &Tensor, [total]: [Tensor; 1]) -> Result<Tensor> {
        Ok(total)
    }
    let cases: [(Change, &str); 6] = [
        (
            |loss, _, x| Ok(loss.metric("size", x.sum_all()?, x.sum_all()?)),
            "two figures named `size`",
        ),
        (
            |loss, _, x| Ok(loss.metric("rows", x.sum(0)?, x.sum_all()?)),
            "`rows` must give a float scalar",
        ),
        (|loss, _, x| Ok(loss.update("mean", [x.sum(0)?], same)), "`mean`, which the model lacks"),
        (|loss, _, x| Ok(loss.update("variance", [x.sum(0)?], same)), "updates `variance` twice"),
        (
            |loss, _, x| Ok(loss.update("head", [x.sum(0)?], same)),
            "the update of `head` has the shape",
        ),
        (|loss, model, _| freeze(model, &["base.2"]).map(|_| loss), "matches `base.2`"),
    ];
    run_on_threads(1, |world| {
        let plan = Plan::new(&world.mesh([("all", 1)])?);
        let (model, x) = build(&plan)?;
        for (change, wanted) in cases {
            let changed = |m: &Model, x: &Tensor, key| change(loss(m, x, key)?, m, x.clone());
            let error = plan.gradients(&model, &x, Key::new(2), DType::F32, changed).unwrap_err();
            assert!(error.message().contains(wanted), "{error}");
        }
        let largest = |m: &Model, x: &Tensor, key| {
            Ok(loss(m, x, key)?.update("head", [x.max(0)?], |old, [most]| old * most))
        };
        let plan = plan.micro_batches(2, OneForwardOneBackward)?;
        let error = plan.gradients(&model, &x, Key::new(2), DType::F32, largest).unwrap_err();
        assert!(error.message().starts_with("max: the batch cannot be cut"), "{error}");
        Ok(())
    })
    .unwrap();
}
