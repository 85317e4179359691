//! What a graph communicates, and how often.

use oarlock::{
    Partial, Replicate, Result, Shard, Tensor, TensorArray, Tree, compile, cond, value_and_grad,
    while_loop,
};

use super::check::{counter, without_sizes};
use crate::support::{assert_close, counting, on_mesh, values};

/// The kinds of the transfers of a compiled function, which must give what it gives eagerly.
fn transfers<O: Tree>(
    inputs: &[Tensor],
    sized: bool,
    function: impl Fn(Vec<Tensor>) -> Result<O>,
) -> Result<Vec<&'static str>> {
    let (compiled, inputs) = (compile(&function), inputs.to_vec());
    let compiled = if sized { compiled } else { without_sizes(compiled, &inputs) };
    let (got, table) = inputs[0].mesh().world().explain(|| compiled.call(inputs.clone()))?;
    for ((path, got), (_, wanted)) in got.leaves().into_iter().zip(function(inputs)?.leaves()) {
        assert_close(&values(got)?, &values(wanted)?, 1e-12, path);
    }
    Ok(table.transfers().iter().map(|transfer| transfer.kind).collect())
}

fn repeated(
    trips: i64,
    x: &Tensor,
    body: impl Fn(Tensor, &Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let first = (counter(x, 0)?, x.clone());
    Ok(while_loop(first, |(i, _)| i.lt(trips), |(i, x)| Ok(((&i + 1)?, body(x, &i)?)))?.1)
}

#[test]
fn the_gradient_of_a_weight_that_a_loop_uses_is_summed_once() {
    on_mesh(&[3], |mesh| {
        let batch = counting(&mesh.place([Shard(0)]), [7, 4], 0)?.sin()?;
        let inputs = [batch, counting(&mesh.replicated(), [4, 4], 0)?.cos()?];
        let function = |it: Vec<Tensor>| {
            let loss = |w: &Tensor| {
                let cell = |h: Tensor| h.matmul(w)?.tanh();
                let inner = |h, i: &Tensor| cond(&i.eq(1)?, || cell(Tensor::clone(&h)), || h.sin());
                repeated(5, &it[0], |h, _| repeated(2, &cell(h)?, inner))?.sum_all()
            };
            Ok(value_and_grad(&it[1], loss)?.1)
        };
        for sized in [true, false] {
            assert_eq!(transfers(&inputs, sized, function)?, ["all_reduce"]);
        }
        let (_, eager) = mesh.world().explain(|| function(inputs.to_vec()))?;
        assert_eq!(eager.transfers().len(), 1, "{eager}");
        Ok(())
    });
}

#[test]
fn a_reshard_that_does_not_depend_on_the_iteration_happens_once() {
    on_mesh(&[2], |mesh| {
        let order = mesh.replicated().from_slice(&[1i64, 0], [2])?;
        let inputs = [
            counting(&mesh.replicated(), [2, 4], 0)?,
            counting(&mesh.place([Shard(1)]), [2, 4], 0)?,
        ];
        let whole = |x: Tensor| x.reshard([Replicate]);
        let plain = |it: Vec<Tensor>| repeated(4, &it[0], |x, _| x + whole(it[1].sin()?));
        // A look-up may fail, so it cannot leave a loop that may have no iterations.
        let nested = |trips| {
            let order = &order;
            move |it: Vec<Tensor>| {
                let add = |x: &Tensor| x + whole(it[1].index_select(order, 0)?);
                let inner = |x, i: &Tensor| cond(&i.gt(0)?, || add(&x), || x.neg());
                repeated(trips, &it[0], |x, _| repeated(3, &x, inner))
            }
        };
        for sized in [true, false] {
            assert_eq!(transfers(&inputs, sized, plain)?, ["all_gather"]);
            assert_eq!(transfers(&inputs, sized, nested(4))?, ["all_gather"]);
            assert_eq!(transfers(&inputs, sized, nested(0))?, [""; 0]);
        }
        // What an outer loop varies is computed anew each time that the inner one starts.
        let restarted = |it: Vec<Tensor>| {
            let outer =
                |x, i: &Tensor| repeated(3, &x, |x, _| x + whole(it[1].index_select(i, 0)?));
            repeated(2, &it[0], outer)
        };
        assert_eq!(transfers(&inputs, true, restarted)?, ["all_gather"; 2]);
        Ok(())
    });
}

#[test]
fn variables_take_the_placements_that_the_body_gives_them() {
    on_mesh(&[2], |mesh| {
        let inputs =
            [counting(&mesh.replicated(), [4], 0)?, counting(&mesh.place([Shard(0)]), [4], 0)?];
        let terms = counting(&mesh.place([Partial]), [4], 0)?;
        let sharded = |it: Vec<Tensor>| repeated(9, &it[0], |x, _| (x + &it[1])?.sin());
        let partial = |it: Vec<Tensor>| repeated(9, &it[0], |x, _| x + &terms);
        let chosen =
            |it: Vec<Tensor>| cond(&it[0].sum_all()?.gt(0)?, || it[0].neg(), || it[1].neg());
        let listed = |it: Vec<Tensor>| {
            let push = |mut all: TensorArray| all.push(&it[1]).map(|()| all);
            while_loop(TensorArray::new(mesh, it[1].dtype()), |all| all.length()?.lt(3), push)?
                .stack(0)
        };
        let functions: [(&dyn Fn(_) -> _, _); 4] =
            [(&sharded, Shard(0)), (&partial, Partial), (&chosen, Shard(0)), (&listed, Shard(1))];
        for (function, placement) in functions {
            assert_eq!(transfers(&inputs, true, function)?, [""; 0]);
            assert_eq!(compile(function).call(inputs.to_vec())?.placements(), [placement]);
        }
        Ok(())
    });
}

#[test]
fn unused_and_repeated_transfers_are_dropped() {
    on_mesh(&[2], |mesh| {
        let function = |it: Vec<Tensor>| {
            let _unused = repeated(3, &it[0], |x, _| x.roll(1, 0))?;
            it[0].sin()?.reshard([Replicate])? * it[0].sin()?.reshard([Replicate])
        };
        let x = counting(&mesh.place([Shard(0)]), [4], 0)?;
        assert_eq!(transfers(&[x], true, function)?, ["all_gather"]);
        Ok(())
    });
}

#[test]
fn small_gradients_share_one_collective() {
    for (placement, kind) in [(Replicate, "all_reduce"), (Shard(0), "reduce_scatter")] {
        on_mesh(&[3], |mesh| {
            let batch = counting(&mesh.place([Shard(0)]), [6, 4], 0)?.sin()?;
            let weight = |first| counting(&mesh.place([placement]), [4, 4], first)?.cos();
            let function = |weights: Vec<Tensor>| {
                let layer = |x: Tensor, w: &Tensor| {
                    x.matmul(&w.computed_as(w.dtype(), [Replicate])?)?.tanh()
                };
                let loss = |all: &Vec<Tensor>| all.iter().try_fold(batch.clone(), layer)?.sum_all();
                Ok(value_and_grad(&weights, loss)?.1)
            };
            let mut kinds = transfers(&[weight(0)?, weight(1)?, weight(2)?], true, function)?;
            kinds.retain(|&kind| kind != "all_gather");
            assert_eq!(kinds, [kind]);
            Ok(())
        });
    }
}

#[test]
fn strict_mode_is_that_of_each_call_and_not_of_the_first() {
    on_mesh(&[2], |mesh| {
        let (world, x) = (mesh.world(), counting(&mesh.place([Shard(0)]), [4], 0)?);
        let [first, second] = [(); 2].map(|()| compile(|x: Tensor| x.roll(1, 0)));
        assert!(world.strict(|| first.call(x.clone())).is_err());
        assert_eq!(values(&first.call(x.clone())?)?, [3.0, 0.0, 1.0, 2.0]);
        world.allow_transfers(|| second.call(x.clone()))?;
        let error = world.strict(|| second.call(x.clone())).unwrap_err();
        assert!(error.message().contains("roll: it needs an unrequested exchange"), "{error}");
        Ok(())
    });
}
