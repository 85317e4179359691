//! How much memory a graph takes, in tensors of one size.

use oarlock::{DType, Mesh, Result, Shard, Tensor, compile, recompute, value_and_grad, while_loop};

use super::check::counter;
use crate::support::on_mesh;

/// The most tensors like `x` that a rank holds at once while `run` has `x`, rounded to the nearest.
fn peak(run: impl Fn(Tensor) -> Result<Tensor> + Sync) -> usize {
    const OWN_BYTES: usize = 1 << 18;
    let peak = |mesh: &Mesh| {
        run(mesh.place([Shard(0)]).ones([2 * OWN_BYTES / 4], DType::F32)?)?;
        Ok((mesh.world().memory_use().peak_bytes + OWN_BYTES / 2) / OWN_BYTES)
    };
    on_mesh(&[2], peak)[0]
}

#[test]
fn a_value_is_overwritten_at_its_last_use() {
    let step = |x: &Tensor| (x.sin()? * x + &x.cos()?)?.tanh();
    let looped = |x: Tensor| {
        let body = |(i, x): (Tensor, Tensor)| Ok(((i + 1)?, step(&x)?));
        Ok(while_loop((counter(&x, 0)?, x), |(i, _)| i.lt(5), body)?.1)
    };
    assert!(peak(looped) >= 3);
    assert_eq!(peak(|x| compile(looped).call(x)), 1);
}

#[test]
fn an_input_that_another_handle_holds_is_spared() {
    let spare = |x: Tensor| {
        let y = compile(|x: Tensor| (x * 2)? + 1).call(x.clone())?;
        assert_eq!((x.max_all()?.item::<f32>()?, y.min_all()?.item::<f32>()?), (1.0, 3.0));
        Ok(y)
    };
    assert_eq!(peak(spare), 2);
}

#[test]
fn a_loop_keeps_nothing_for_a_gradient_that_nobody_takes() {
    let looped = |x: Tensor| {
        let body = |(i, x): (Tensor, Tensor)| Ok(((i + 1)?, x.sin()?));
        Ok(while_loop((counter(&x, 0)?, x.requires_grad()), |(i, _)| i.lt(50), body)?.1)
    };
    assert_eq!(peak(|x| compile(looped).call(x)), 1);
}

#[test]
fn recompute_keeps_only_the_inputs_of_its_blocks() {
    const BLOCKS: usize = 6;
    const OPS: usize = 6;
    let gradient = |again: bool| {
        move |x: Tensor| {
            let block = |x: &Tensor| (0..OPS).try_fold(x.clone(), |x, _| x.sin());
            let layer = |x: Tensor, _| if again { recompute(&x, block) } else { block(&x) };
            Ok(value_and_grad(&x, |x| (0..BLOCKS).try_fold(x.clone(), layer)?.sum_all())?.1)
        }
    };
    for compiled in [false, true] {
        let run =
            |again, x| if compiled { compile(gradient(again)).call(x) } else { gradient(again)(x) };
        let [kept, recomputed] = [false, true].map(|again| peak(|x| run(again, x)));
        // The input of each block, the values of one, a cotangent, a cosine, and their product.
        assert!(recomputed <= BLOCKS + OPS + 3, "{recomputed}");
        // In a graph, the last block's values may share a kernel with their gradient.
        assert!(kept >= (BLOCKS - usize::from(compiled)) * OPS, "{kept}");
    }
}
