//! Each plan moves and holds what its theory says, and no more.

use oarlock::models::gpt2::{self, Config, Gpt2};
use oarlock::nn::Params;
use oarlock::{DType, Key, Plan, Replicate, Shard, Tree, run_on_threads, value_and_grad};

const LAYERS: usize = 8;
const WIDTH: usize = 64;
const VOCABULARY: usize = 100;

struct Cost {
    parameters: usize,
    /// Of `f32`.
    elements_received: usize,
    elements_stored: usize,
    elements_at_peak: usize,
}

/// One forward and backward pass on two ranks.
fn cost(axis: &str, [rows, length]: [usize; 2]) -> Cost {
    let costs = run_on_threads(2, |world| {
        let mut config = Config::default();
        (config.layers, config.width, config.heads) = (LAYERS, WIDTH, 4);
        (config.vocabulary, config.positions) = (VOCABULARY, length);
        let plan = gpt2::plan(&world.mesh([(axis, 2)])?, &config)?;
        let model = Gpt2::new(&Params::random(&plan, Key::new(0)), &config)?;
        let elements_stored = world.memory_use().live_bytes / 4;
        assert_eq!(world.bytes_received(), 0);

        let tokens = plan.batch().ones([rows, length], DType::I64)?;
        let (_, gradients) = value_and_grad(&model, |model| {
            plan.compute(model, DType::F32)?
                .logits(&tokens, Some(Key::new(1)))?
                .cross_entropy(&tokens)
        })?;
        for ((path, parameter), (_, gradient)) in model.leaves().into_iter().zip(gradients.leaves())
        {
            assert_eq!(gradient.layout(), parameter.layout(), "{path}");
        }
        Ok(Cost {
            parameters: model.leaves().iter().map(|(_, leaf)| leaf.shape().numel()).sum(),
            elements_received: world.bytes_received() as usize / 4,
            elements_stored,
            elements_at_peak: world.memory_use().peak_bytes / 4,
        })
    });
    costs.unwrap().remove(0)
}

#[test]
fn data_sums_each_gradient_once() {
    let Cost { parameters, elements_received, .. } = cost("data", [4, 8]);
    assert!((parameters..parameters + 8).contains(&elements_received), "{elements_received}");
}

#[test]
fn fsdp_holds_half_and_gathers_op_by_op() {
    let Cost { parameters, elements_received, elements_stored, elements_at_peak } =
        cost("fsdp", [2, 2]);
    assert!(elements_stored * 100 < parameters * 51, "{elements_stored} of {parameters}");
    // Half the parameters and half the gradients. Keeping what was gathered would double that.
    assert!(elements_at_peak * 10 < parameters * 12, "{elements_at_peak} of {parameters}");
    // Half of each parameter comes in each pass, and half of each gradient.
    assert!(elements_received * 100 < parameters * 152, "{elements_received} of {parameters}");
}

#[test]
fn tensor_moves_only_activations_even_when_weights_are_smaller() {
    for [rows, length] in [[2, 4], [16, 64]] {
        let Cost { parameters, elements_received, elements_stored, .. } =
            cost("tensor", [rows, length]);
        assert!(elements_stored * 100 < parameters * 52, "{elements_stored} of {parameters}");
        // Two sums of the residual stream for each block and one for the tables, in each pass.
        let activations = 2 * (2 * LAYERS + 1) * rows * length * WIDTH;
        // Then the gradients of the norms and the positions, and the loss's number for each token.
        let small = (4 * LAYERS + 2 + length) * WIDTH + rows * length + 8;
        assert!(
            (activations..=activations + small).contains(&elements_received),
            "{elements_received} for {activations}"
        );
    }
}

#[test]
fn fsdp_prefers_an_even_dimension_that_is_not_yet_sharded() {
    run_on_threads(4, |world| {
        let mesh = world.mesh([("fsdp", 2), ("tensor", 2)])?;
        let plan = Plan::new(&mesh).fsdp("fsdp")?.tensor("tensor", &[("*.cut", 0)])?;
        let stored = |path, shape: &[usize]| plan.stored(path, shape).placements().to_vec();
        assert_eq!(stored("a.other", &[50257, 8]), [Shard(0), Replicate]);
        assert_eq!(stored("a.other", &[3, 8]), [Shard(1), Replicate]);
        assert_eq!(stored("a.cut", &[8, 8]), [Shard(1), Shard(0)]);
        assert_eq!(stored("a.cut", &[8]), [Shard(0), Shard(0)]);
        assert_eq!(stored("a.b.cut", &[]), [Replicate, Replicate]);

        let model = plan.store(&vec![mesh.replicated().ones([4], DType::F32)?])?;
        assert_eq!(model[0].placements(), [Shard(0), Replicate]);
        let message = |error: oarlock::Error| error.message().to_owned();
        assert_eq!(
            plan.compute(&model, DType::F32).map_err(message).unwrap_err(),
            "plan: no parameter's path matches `*.cut`"
        );
        assert_eq!(
            plan.clone().data("fsdp").map_err(message).unwrap_err(),
            "plan: the axis `fsdp` is already in use"
        );
        assert_eq!(
            plan.data("rows").map_err(message).unwrap_err(),
            "plan: the mesh fsdp=2,tensor=2 has no axis `rows`"
        );
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_layer_that_its_plan_does_not_fit_names_the_line_that_made_it() {
    use oarlock::nn::{Init, Linear};

    let made = run_on_threads(1, |world| {
        let plan = oarlock::Plan::new(&world.mesh([("a", 1)])?).tensor("a", &[("weight", 5)])?;
        Linear::new(&Params::random(&plan, Key::new(0)), &[2], &[2], Init::Normal(1.0)).map(drop)
    });
    assert_eq!(made.unwrap_err().location().unwrap().file(), file!());
}
