//! What loops carry, and what they give.

use std::collections::BTreeMap;

use oarlock::{DType, Key, Tensor, Tree, concat, scan, stack, while_loop};

use super::check::{check, check_like, counter, float, floats, int, ints};

#[test]
fn one_variable_counts_to_ten() {
    check(
        [ints([1], [0]), ints([1], [10])],
        |[i, ten]| while_loop((i,), |(i,)| i.lt(&ten), |(i,)| Ok(((i + 1)?,))),
        &[ints([1], [10])],
    );
}

#[test]
fn the_limit_may_be_a_variable_that_stays_as_it_is() {
    check(
        [int(0), int(10)],
        |[i, ten]| while_loop((i, ten), |(i, ten)| i.lt(ten), |(i, ten)| Ok(((i + 1)?, ten))),
        &[int(10), int(10)],
    );
}

#[test]
fn a_list_of_variables_accumulates_a_tensor_from_outside() {
    check(
        [int(0), floats([10], 0..10), floats([10], [1])],
        |[i, memory, ones]| {
            let body = |it: Vec<Tensor>| Ok(vec![(&it[0] + 1)?, (&it[1] + &ones)?]);
            while_loop(vec![i, memory], |it| it[0].lt(10), body)
        },
        &[int(10), floats([10], 10..20)],
    );
}

#[test]
fn variables_may_be_structs_maps_and_lists_and_change_shape() {
    #[derive(Clone, Tree)]
    struct State {
        step: Tensor,
        map: BTreeMap<&'static str, Tensor>,
        list: Vec<Tensor>,
        maps: Vec<BTreeMap<&'static str, Tensor>>,
    }
    let body = |State { step, list, maps, .. }| {
        Ok(State {
            map: [("key", (&step + 1)?)].into(),
            list: vec![(list[0].reshape([2, -1])? + 1)?],
            maps: vec![[("key", (&maps[0]["key"] + 1)?.relu()?)].into()],
            step: (step + 1)?,
        })
    };
    check(
        [ints([1], [0]), ints([1, 2], [0]), floats([1], [0])],
        |[step, row, x]| {
            let (map, maps) = ([("key", step.clone())].into(), vec![[("key", x)].into()]);
            while_loop(State { step, map, list: vec![row], maps }, |it| it.step.lt(10), body)
        },
        &[ints([1], [10]), ints([1], [10]), ints([2, 1], [10]), floats([1], [10])],
    );
}

#[test]
fn an_inner_loop_goes_on_from_where_the_last_one_ended() {
    check(
        [int(0), floats([3, 3], 0..9), floats([3, 3], [0])],
        |[zero, x, sums]| {
            let inner = |(j, x, sums): (Tensor, Tensor, Tensor)| {
                let x = (x + 1)?;
                Ok(((j + 1)?, x.clone(), (sums + x)?))
            };
            let outer = |(i, state): (Tensor, (Tensor, Tensor, Tensor))| {
                let (j, x, sums) = while_loop(state, |(j, ..)| j.lt(3), inner)?;
                Ok(((i + 1)?, (j, x.clone(), (sums + x)?)))
            };
            Ok(while_loop((zero.clone(), (zero, x, sums)), |(i, _)| i.lt(2), outer)?.1.2)
        },
        // (x + 1) + (x + 2) + (x + 3), and then twice x + 3.
        &[floats([3, 3], (0..9).map(|x| 5 * x + 12))],
    );
}

#[test]
fn a_batch_is_shuffled_anew_in_each_iteration_beside_an_unused_variable() {
    check(
        [floats([3, 1, 4], 0..12), floats([3, 1, 1], [10, 12, 33])],
        |[x, y]| {
            let shuffle = |(i, batch, unused): (Tensor, Tensor, Tensor)| {
                let order = x.mesh().replicated().permutation(Key::new(0), batch.dim(0)?)?;
                Ok(((i + 1)?, batch.index_select(&order, 0)?, unused))
            };
            let first = (counter(&x, 0)?, concat(&[&x, &y], -1)?, y);
            let (_, batch, _) = while_loop(first, |(i, ..)| i.lt(5), shuffle)?;
            Ok((batch.shape_of()?, batch.sum(0)?))
        },
        &[ints([3], [3, 1, 5]), floats([1, 5], [12, 15, 18, 21, 55])],
    );
}

#[test]
fn the_trip_count_may_depend_on_data_that_lies_anyhow() {
    for (limit, trips, factor) in [(0, 0, 1), (100, 3, 8)] {
        check(
            [floats([5], 1..=5), float(limit)],
            |[x, limit]| {
                let double = |(trips, x): (Tensor, Tensor)| Ok(((trips + 1)?, (x * 2)?));
                while_loop((counter(&x, 0)?, x), |(_, x)| x.sum_all()?.lt(&limit), double)
            },
            &[int(trips), floats([5], (1..=5).map(|x| x * factor))],
        );
    }
}

#[test]
fn a_loop_may_shrink_one_tensor_until_it_is_empty_and_grow_another() {
    check(
        [floats([4, 2], 0..8), floats([0, 2], [0])],
        |[from, to]| {
            let body = |(from, to): (Tensor, Tensor)| {
                Ok((from.slice(0, ..-1)?, concat(&[&to, &from.slice(0, -1..)?], 0)?))
            };
            while_loop((from, to), |(from, _)| from.is_empty()?.not(), body)
        },
        &[floats([0, 2], [0]), floats([4, 2], [6, 7, 4, 5, 2, 3, 0, 1])],
    );
}

#[test]
fn a_sum_may_start_as_a_scalar() {
    check(
        [int(3), float(1), floats([2, 3], 0..6)],
        |[trips, start, x]| {
            // `late` gets its dimensions one iteration after `sum`.
            let add = |(i, sum, _): (Tensor, Tensor, Tensor)| Ok(((i + 1)?, (&sum + &x)?, sum));
            let first = (counter(&x, 0)?, start.clone(), start.clone());
            let (_, sum, late) = while_loop(first, |(i, ..)| i.lt(&trips), add)?;
            Ok((oarlock::grad(&(&sum + &late)?.sum_all()?, [&start, &x])?, sum))
        },
        &[float(12), floats([2, 3], [5]), floats([2, 3], (0..6).map(|x| 3 * x + 1))],
    );
}

#[test]
fn random_ops_are_fresh_in_each_iteration_and_alike_in_each_mode() {
    let draws = |[x]: [Tensor; 1]| {
        let everywhere = x.mesh().replicated();
        let draw = || everywhere.uniform(Key::new(1), [1])?.cast(DType::F64);
        let inner = |(j, all): (Tensor, Tensor)| Ok(((j + 1)?, concat(&[&all, &draw()?], 0)?));
        // `last` changes its dimensions, so the first iteration stands before the compiled loop.
        let outer = |(i, all, _last): (Tensor, Tensor, Tensor)| {
            let (_, all) = while_loop((counter(&x, 0)?, all), |(j, _)| j.lt(2), inner)?;
            Ok(((i + 1)?, concat(&[&all, &draw()?], 0)?, x.dropout(0.5, Key::new(2))?))
        };
        let first = (counter(&x, 0)?, draw()?, x.sum_all()?);
        let (_, all, last) = while_loop(first, |(i, ..)| i.lt(3), outer)?;
        Ok((all, last))
    };
    check_like([floats([7], 1..8)], draws, draws);
    let equal_pairs = |inputs| {
        let (all, _) = draws(inputs)?;
        all.unsqueeze(1)?.eq(&all)?.cast(DType::I64)?.sum_all()
    };
    check([floats([7], 1..8)], equal_pairs, &[int(10)]);
}

#[test]
fn scan_carries_a_value_and_stacks_a_tree() {
    check(
        [floats([2], [0]), floats([3, 2], 1..=6), ints([3], [1, 0, 2])],
        |[start, rows, weights]| {
            scan(start, &(rows, weights), |total, (row, weight)| {
                let total = (total + row * weight.cast(DType::F64))?;
                Ok((total.clone(), (total, (weight + 1)?)))
            })
        },
        &[floats([2], [11, 14]), floats([3, 2], [1, 2, 1, 2, 11, 14]), ints([3], [2, 1, 3])],
    );
}

#[test]
fn scan_over_no_rows_gives_the_shapes_of_its_results() {
    check(
        [floats([2], [1, 2]), floats([0, 2], [0])],
        |[start, rows]| {
            let step = |x: Tensor, row: Tensor| Ok(((&x * &row)?, stack(&[&x, &row, &x], 0)?));
            let (last, all) = scan(start.clone(), &rows, step)?;
            let gradients = oarlock::grad(&(last.sum_all()? + all.sum_all())?, [&start, &rows])?;
            // With no rows, nothing tells a size that was unknown.
            assert!(*all.shape() == [0, 3, 2] || !start.shape().is_known(), "{all:?}");
            Ok((last, all.shape_of()?.slice(0, ..2)?, gradients))
        },
        &[floats([2], [1, 2]), ints([2], [0, 3]), floats([2], [1]), floats([0, 2], [0])],
    );
}
