//! Optimizer steps, which a graph cannot skip from the host.

use oarlock::optim::{AdamW, Sgd};
use oarlock::{DType, Result, Shard, Tensor, Tree, compile, run_on_threads};

#[test]
fn a_gradient_that_is_not_finite_leaves_the_weights_and_all_state_alone() {
    type Step<O> = fn(&mut O, &mut Tensor, Tensor) -> Result<Tensor>;
    fn check<O: Tree>(weights: &Tensor, optimizer: O, step: Step<O>) -> Result<()> {
        let function = |(mut optimizer, mut weights, gradient): (O, Tensor, Tensor)| {
            let norm = step(&mut optimizer, &mut weights, gradient)?;
            Ok(((optimizer, weights), norm))
        };
        let contents = |state: &(O, Tensor)| {
            let leaves = state.leaves().into_iter();
            leaves.map(|(_, leaf)| leaf.to_vec::<f64>()).collect::<Result<Vec<_>>>()
        };
        let (state, _) = function((optimizer, weights.clone(), weights.sin()?))?;
        let before = contents(&state)?;
        assert_ne!(before.last(), Some(&weights.to_vec()?));
        for bad in [f64::NAN, f64::INFINITY] {
            // Only one rank has the bad element.
            let gradient = weights.layout().from_slice(&[1.0, 1.0, bad], [3])?;
            let inputs = (state.0.clone(), state.1.clone(), gradient.cast(weights.dtype())?);
            for (after, norm) in [function(inputs.clone())?, compile(function).call(inputs)?] {
                assert!(!norm.item::<f64>()?.is_finite());
                assert_eq!(contents(&after)?, before);
            }
        }
        Ok(())
    }
    run_on_threads(2, |world| {
        let start = world.mesh([("x", 2)])?.place([Shard(0)]).from_slice(&[1.0, -0.5, 2.0], [3])?;
        for (dtype, clip) in [(DType::F32, None), (DType::F32, Some(0.5)), (DType::F64, Some(0.5))]
        {
            let weights = start.cast(dtype)?;
            let (mut adamw, mut sgd) = (AdamW::new(&weights)?, Sgd::new(&weights)?);
            (adamw.clip, sgd.clip, sgd.momentum, sgd.weight_decay) = (clip, clip, 0.5, 0.1);
            check(&weights, adamw, |it, weights, gradient| it.step(weights, gradient, 0.1))?;
            check(&weights, sgd, |it, weights, gradient| it.step(weights, gradient, 0.1))?;
        }
        Ok(())
    })
    .unwrap();
}
