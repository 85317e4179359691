//! Moving elements costs exactly those that change owner.

use std::collections::BTreeSet;

use oarlock::{Key, Layout, Mesh, Partial, Replicate, Result, Shard, Tensor, concat, grad, stack};

use crate::catalog::{moves, renumbering_moves};
use crate::support::{Draw, counting, layouts, metered, on_mesh, values};

const MESHES: [&[usize]; 5] = [&[2], &[3], &[4], &[2, 3], &[2, 2, 2]];

/// The bytes of the elements that this rank holds `after` and did not `before`. Elements are told
/// apart by their values, which start from 1; the others are padding.
fn changed_owner(before: &[Tensor], after: &[Tensor]) -> Result<u64> {
    let held = |tensors: &[Tensor]| -> Result<BTreeSet<i64>> {
        let pieces = tensors.iter().map(Tensor::local_to_vec::<i64>).collect::<Result<Vec<_>>>()?;
        Ok(pieces.into_iter().flatten().filter(|&id| id > 0).collect())
    };
    Ok(8 * held(after)?.difference(&held(before)?).count() as u64)
}

#[test]
fn each_rank_receives_only_the_elements_that_it_lacks() {
    let rows = Vec::from_iter(moves().into_iter().chain(renumbering_moves()));
    for (seed, sizes) in (0..).zip(MESHES) {
        let totals = on_mesh(sizes, |mesh| {
            let draw = &mut Draw(Key::new(seed));
            for row in rows.iter().cycle().take(8 * rows.len()) {
                let program = (row.draw)(draw);
                let (first, alike) =
                    (draw.layout(mesh, program.inputs[0].shape.len(), false), draw.flag());
                let mut inputs = Vec::new();
                for (index, input) in program.inputs.iter().enumerate() {
                    let own = draw.layout(mesh, input.shape.len(), false);
                    let layout = if alike { &first } else { &own };
                    inputs.push(counting(layout, &*input.shape, 1 + 1000 * index)?);
                }
                let (results, received) = metered(mesh, || (program.run)(&inputs))?;
                assert_eq!(received, changed_owner(&inputs, &results)?, "{} of {inputs:?}", row.op);
            }
            Ok(mesh.world().bytes_received())
        });
        assert!(totals.iter().all(|&bytes| bytes > 0));
    }
}

#[test]
fn placements_pass_through_forward_and_backward() {
    for (seed, sizes) in (0..).zip(MESHES) {
        on_mesh(sizes, |mesh| {
            let draw = &mut Draw(Key::new(seed));
            for row in moves().iter().flat_map(|row| [row; 3]) {
                let program = (row.draw)(draw);
                let layout = draw.layout(mesh, program.inputs[0].shape.len(), true);
                let marked = |shape: &[usize]| Ok(counting(&layout, shape, 1)?.requires_grad());
                let inputs = program
                    .inputs
                    .iter()
                    .map(|it| marked(&it.shape))
                    .collect::<Result<Vec<_>>>()?;
                let ((), table) = mesh.world().explain(|| {
                    for result in (program.run)(&inputs)? {
                        assert_eq!(result.layout(), &layout, "{} of {inputs:?}", row.op);
                    }
                    Ok(())
                })?;
                assert!(table.transfers().iter().all(|it| it.kind == "exchange"), "{table}");

                let summed = layout
                    .placements()
                    .iter()
                    .map(|&it| if it == Partial { Replicate } else { it });
                let summed = mesh.place(Vec::from_iter(summed));
                let result = (program.run)(&inputs)?.remove(0);
                let loss = (&result * counting(&summed, result.shape(), 1))?.sum_all()?;
                let (_, table) =
                    mesh.world().explain(|| loss.gradients(&Vec::from_iter(&inputs)))?;
                assert!(table.transfers().iter().all(|it| it.kind == "exchange"), "{table}");
            }
            Ok(())
        });
    }
}

#[test]
fn a_partial_gradient_passes_back_with_no_sum() {
    on_mesh(&[3], |mesh| {
        let partial = mesh.place([Partial]);
        let (x, weights) =
            (counting(&partial, [3], 0)?.requires_grad(), counting(&partial, [6], 0)?);
        let moved = concat(&[&x.roll(1, 0)?, &x.flip(0)?], 0)?.reshard([Replicate])?;
        let loss = (moved * weights)?.sum_all()?;
        let ([dx], received) = metered(mesh, || grad(&loss, [&x]))?;
        assert_eq!((dx.placements(), received), (&[Partial][..], 0));
        assert_eq!(values(&dx)?, [1.0 + 5.0, 2.0 + 4.0, 0.0 + 3.0]);
        Ok(())
    });
}

/// Checks the values and the bytes of an op that keeps every element of `inputs`, and of its gradient.
fn check_both_ways(inputs: &[Tensor], op: impl Fn(&[&Tensor]) -> Result<Tensor>) -> Result<Tensor> {
    let (mesh, marked) = (inputs[0].mesh(), inputs.iter().map(|it| it.clone().requires_grad()));
    let marked = Vec::from_iter(marked);
    let (y, received) = metered(mesh, || op(&Vec::from_iter(&marked)))?;
    let results = [y.clone()];
    assert_eq!(received, changed_owner(inputs, &results)?, "{inputs:?} to {y:?}");

    // The gradient of each element is its value.
    let loss = (&y * y.detach())?.sum_all()?;
    let (gradients, received) = metered(mesh, || loss.gradients(&Vec::from_iter(&marked)))?;
    assert_eq!(received, changed_owner(&results, inputs)?, "{y:?} back to {inputs:?}");
    for (gradient, input) in gradients.iter().zip(inputs) {
        assert_eq!(gradient.local_to_vec::<f64>()?, input.local_to_vec::<f64>()?, "{input:?}");
    }
    Ok(y)
}

fn whole_layouts(mesh: &Mesh, ndim: usize) -> impl Iterator<Item = Layout> {
    layouts(mesh, ndim).into_iter().filter(|layout| !layout.placements().contains(&Partial))
}

#[test]
fn reshape_moves_only_what_changes_owner_from_every_layout() {
    let pairs: [(&[usize], &[usize]); 8] = [
        (&[7, 5], &[35]),
        (&[7, 5], &[5, 7]),
        (&[3, 5, 7], &[105]),
        (&[2, 5, 3], &[3, 1, 10]),
        (&[3, 3, 2, 5], &[9, 10]),
        (&[1, 5, 1], &[5]),
        (&[5, 1, 3], &[1, 15]),
        (&[1], &[]),
    ];
    for sizes in MESHES.into_iter().chain([&[1, 2][..]]) {
        on_mesh(sizes, |mesh| {
            for (from, to) in pairs {
                for layout in whole_layouts(mesh, from.len()) {
                    let x = [counting(&layout, from, 1)?];
                    let y = check_both_ways(&x, |x| x[0].reshape(to))?;
                    assert_eq!(values(&y)?, values(&x[0])?, "{x:?} to {y:?}");
                }
            }
            let rows = mesh.place(vec![Shard(0); sizes.len()]);
            assert_eq!(counting(&rows, [7, 5], 1)?.reshape(-1)?.layout(), &rows);
            Ok(())
        });
    }
}

#[test]
fn gradients_go_straight_back_to_operands_that_lie_differently() {
    for sizes in [&[3][..], &[2, 2]] {
        on_mesh(sizes, |mesh| {
            for first in whole_layouts(mesh, 2) {
                for second in whole_layouts(mesh, 2) {
                    let parts = [counting(&first, [7, 5], 1)?, counting(&second, [4, 5], 100)?];
                    check_both_ways(&parts, |parts| concat(parts, 0))?;
                }
            }
            Ok(())
        });
    }
}

#[test]
fn a_shard_of_size_1_follows_its_dimension_past_another() {
    on_mesh(&[2], |mesh| {
        let x = counting(&mesh.place([Shard(0)]), [1, 6], 1)?;
        mesh.world().strict(|| {
            assert_eq!(stack(&[&x, &x], 0)?.placements(), [Shard(1)]);
            assert_eq!(x.unsqueeze(1)?.placements(), [Shard(0)]);
            assert_eq!(x.unsqueeze(0)?.squeeze(0)?.placements(), [Shard(0)]);
            Ok(())
        })
    });
}

#[test]
fn a_sharded_table_of_booleans_stays_where_it_is() {
    on_mesh(&[3], |mesh| {
        let table = counting(&mesh.place([Shard(0)]), [3000, 2], 0)?.gt(4000)?;
        let ids = mesh.replicated().from_slice(&[2999, 0, 2000], [3])?;
        let (rows, received) = metered(mesh, || table.embedding(&ids))?;
        assert_eq!(rows.to_vec::<bool>()?, [true, true, false, false, false, true]);
        assert!(received <= 12, "{received}");
        Ok(())
    });
}

#[test]
fn no_rank_allocates_the_whole_tensor() {
    const SHAPE: [usize; 2] = [1001, 30];
    let whole = 8 * SHAPE[0] * SHAPE[1];
    let ops: [fn(&Tensor) -> Result<Tensor>; 12] = [
        |x| x.roll(333, 0),
        |x| x.roll_flat(-7777),
        |x| x.flip([0, 1]),
        |x| x.pad(0, 20, 3, 1.0),
        |x| x.slice(0, 17..),
        |x| x.slice_step(0, .., 2),
        |x| concat(&Vec::from_iter(x.split(&[400, 601], 0)?.iter().rev()), 0),
        |x| stack(&[&x.slice(0, ..500)?, &x.slice(0, 501..)?], 0),
        |x| x.reshape(-1),
        |x| x.transpose(0, 1)?.reshape(-1),
        |x| x.reshard([Shard(1)]),
        |x| {
            let mut y = x.clone();
            y.assign_slice(0, ..500, x.slice(0, 501..)).map(|()| y)
        },
    ];
    for (index, op) in ops.iter().enumerate() {
        let largest = on_mesh(&[4], |mesh| {
            let x = mesh.place([Shard(0)]).full(SHAPE, 1.0)?.requires_grad();
            let y = op(&x)?;
            grad(&(&y * &y)?.sum_all()?, [&x])?;
            Ok(mesh.world().memory_use().largest_buffer_bytes)
        });
        assert!(largest.iter().all(|&bytes| bytes < whole * 3 / 10), "op {index}: {largest:?}");
    }
}

#[test]
fn reshard_goes_between_every_pair_of_layouts() {
    let check = |mesh: &Mesh, shape: &[usize]| {
        let all = layouts(mesh, shape.len());
        for from in &all {
            let x = counting(from, shape, 1)?;
            for to in &all {
                let (y, received) = metered(mesh, || x.reshard(to.placements()))?;
                assert_eq!(y.layout(), to);
                let wanted = Vec::from_iter((1..=x.shape().numel()).map(|it| it as f64));
                assert_eq!(values(&y)?, wanted, "{from} to {to}");

                let (ranks, own) =
                    (mesh.sizes()[0] as u64, 8 * y.local_to_vec::<f64>()?.len() as u64);
                let due = match (from.placements(), to.placements()) {
                    ([_], [Partial]) => 0,
                    ([Partial], [Replicate]) => 2 * (own - own / ranks),
                    ([Partial], [Shard(_)]) => own * (ranks - 1),
                    (from, to) if from.contains(&Partial) || to.contains(&Partial) => continue,
                    _ => changed_owner(std::slice::from_ref(&x), &[y])?,
                };
                assert_eq!(received, due, "{shape:?} from {from} to {to}");
            }
        }
        Ok(())
    };
    for sizes in [&[1][..], &[3], &[2, 2], &[3, 2], &[1, 2]] {
        on_mesh(sizes, |mesh| {
            [&[][..], &[5, 4], &[1, 7], &[0, 2]]
                .into_iter()
                .try_for_each(|shape| check(mesh, shape))
        });
    }
    on_mesh(&[2, 2, 2], |mesh| check(mesh, &[11]));
}

#[test]
fn folds_along_a_sharded_axis_exchange_only_summaries() {
    on_mesh(&[3], |mesh| {
        let x = mesh.place([Shard(1)]).normal(Key::new(0), [2, 3000])?.requires_grad();
        let ids = mesh.replicated().from_slice(&[2999, 0], [2])?;
        let ones = mesh.place([Shard(0)]).ones([3000], x.dtype())?;
        let ops: [&dyn Fn() -> Result<Tensor>; 12] = [
            &|| x.sum(1),
            &|| x.mean(1),
            &|| x.max(1),
            &|| x.logsumexp(1),
            &|| x.softmax(1),
            &|| x.log_softmax(1),
            &|| x.cumsum(1),
            &|| x.topk(3, 1)?.0 + x.argmax(1)?.cast(x.dtype())?.unsqueeze(1),
            &|| x.index_select(&ids, 1),
            &|| x.take_along_axis(&ids.unsqueeze(1)?, 1),
            &|| x.cross_entropy(&ids),
            &|| x.layer_norm(&ones, &ones, 1e-5),
        ];
        for (index, op) in ops.iter().enumerate() {
            let (_, table) = mesh.world().explain(|| grad(&op()?.sin()?.sum_all()?, [&x]))?;
            assert!(table.bytes() <= 400, "op {index}:\n{table}");
        }
        Ok(())
    });
}
