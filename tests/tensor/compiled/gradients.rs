//! Gradients through loops, `recompute` and compiled calls.

use oarlock::{
    Key, Result, Shard, Tensor, TensorArray, compile, cond, grad, recompute, scan, stack,
    value_and_grad, while_loop,
};

use super::check::{Literal, check, check_like, counter, float, floats, int};
use crate::support::{assert_close, counting, on_mesh, values};

/// `y`, and three orders of its gradients.
fn three_orders(mut y: Tensor, xs: &[Tensor]) -> Result<Vec<Tensor>> {
    let mut all = vec![y.clone()];
    for _ in 0..3 {
        let gradients = y.gradients(&Vec::from_iter(xs))?;
        y = gradients.iter().try_fold((&y * 0)?, |sum, it| sum + it.sin()?.sum_all())?;
        all.extend(gradients);
    }
    Ok(all)
}

fn small(shape: &[usize]) -> Literal {
    floats(shape, [0.25, -0.5, 0.125, 0.75, -0.375])
}

/// A loop with so many iterations.
fn repeated(trips: i64, x: Tensor, body: &dyn Fn(Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let first = (counter(&x, 0)?, x);
    Ok(while_loop(first, |(i, _)| i.lt(trips), |(i, x)| Ok(((i + 1)?, body(x)?)))?.1)
}

#[test]
fn only_the_last_square_counts() {
    check(
        [floats([1], [1]), floats([1], [1])],
        |[i, x]| {
            let square = |(i, _): (Tensor, Tensor)| Ok(((&i + 1)?, (&i * &i)?));
            let y = while_loop((i.clone(), x.clone()), |(i, _)| i.lt(11), square)?.1.mean_all()?;
            Ok((grad(&y, [&i, &x])?, y))
        },
        &[floats([1], [20]), floats([1], [0]), float(100)],
    );
}

#[test]
fn a_product_has_a_gradient_for_its_counter_too() {
    let function = |[i, x]: [Tensor; 2]| {
        let multiply = |(i, x): (Tensor, Tensor)| Ok(((&i + 1)?, (x * i)?));
        let y = while_loop((i.clone(), x.clone()), |(i, _)| i.lt(3), multiply)?.1.mean_all()?;
        Ok((grad(&y, [&i, &x])?, y))
    };
    let one = |value: i32| floats([1], [value]);
    check([one(1), one(1)], function, &[one(3), one(2), float(2)]);
    // With no iterations, the result is `x`.
    check([one(3), one(5)], function, &[one(0), one(1), float(5)]);
}

#[test]
fn a_power_has_its_derivatives_of_every_order() {
    for (trips, wanted) in [(5, [32, 80, 160, 240, 240]), (0, [1, 0, 0, 0, 0])] {
        check(
            [float(2), int(trips)],
            |[x, trips]| {
                let multiply = |(i, y): (Tensor, Tensor)| Ok(((i + 1)?, (y * &x)?));
                let first = (counter(&x, 0)?, x.mesh().replicated().scalar(1.0)?);
                let mut all = vec![while_loop(first, |(i, _)| i.lt(&trips), multiply)?.1];
                for order in 0..4 {
                    all.extend(grad(&all[order], [&x])?);
                }
                Ok(all)
            },
            &wanted.map(float),
        );
    }
}

#[test]
fn nested_loops_and_branches_match_their_unrolled_form_to_the_third_order() {
    check_like(
        [small(&[3, 2]), small(&[2, 2])],
        |[x, w]| {
            let step = |x: Tensor| cond(&x.sum_all()?.gt(0)?, || x.matmul(&w), || x.cos());
            let y = repeated(2, x.clone(), &|x| repeated(2, x, &step)?.tanh()?.roll(1, 0))?;
            three_orders(y.sum_all()?, &[x, w])
        },
        |[x, w]| {
            let step =
                |x: Tensor| if x.sum_all()?.item::<f64>()? > 0.0 { x.matmul(&w) } else { x.cos() };
            let y = (0..2).try_fold(x.clone(), |x, _| step(step(x)?)?.tanh()?.roll(1, 0))?;
            three_orders(y.sum_all()?, &[x, w])
        },
    );
}

#[test]
fn scan_matches_its_unrolled_form_to_the_third_order() {
    let cell = |h: &Tensor, row: Tensor, w: &Tensor| (h.matmul(w)? + row)?.tanh();
    check_like(
        [small(&[2]), small(&[2, 2]), small(&[2, 2])],
        |[h, rows, w]| {
            let step = |h, row| cell(&h, row, &w).map(|h| (h.clone(), h));
            let (last, all) = scan(h.clone(), &rows, step)?;
            three_orders((all * last)?.sum_all()?, &[h, rows, w])
        },
        |[h, rows, w]| {
            let [a, b] = rows.unstack(0)?;
            let first = cell(&h, a, &w)?;
            let last = cell(&first, b, &w)?;
            three_orders((stack(&[&first, &last], 0)? * last)?.sum_all()?, &[h, rows, w])
        },
    );
}

#[test]
fn recompute_changes_no_gradient_and_no_random_number() {
    let function = |again: bool| {
        move |[x, w]: [Tensor; 2]| {
            let block = |x: &Tensor| x.matmul(&w)?.sin()?.dropout(0.25, Key::new(3));
            let layer = |x: Tensor| if again { recompute(&x, block) } else { block(&x) };
            let looped = |x: &Tensor| repeated(2, x.clone(), &layer);
            let y = if again {
                recompute(&layer(x.clone())?, looped)
            } else {
                looped(&layer(x.clone())?)
            };
            three_orders(y?.sum_all()?, &[x, w])
        }
    };
    check_like([small(&[5, 2]), small(&[2, 2])], function(true), function(false));
}

#[test]
fn a_branch_within_recompute_may_use_a_number_that_has_a_gradient() {
    on_mesh(&[2], |mesh| {
        let x = counting(&mesh.place([Shard(0)]), [2], 1)?.requires_grad();
        let block = |x: &Tensor| {
            let three = mesh.replicated().scalar(3.0)?.requires_grad();
            let y = (x * &three)?;
            cond(&x.sum_all()?.gt(0)?, || &y * &three, || y.neg())
        };
        let [slope] = grad(&recompute(&x, block)?.sum_all()?, [&x])?;
        assert_eq!(values(&slope)?, [9.0, 9.0]);
        Ok(())
    });
}

#[test]
fn a_body_may_take_gradients_of_its_own() {
    // Each step of descent on (w - target)² halves the distance, so three leave an eighth.
    check(
        [floats([2], [8, 16]), floats([2], [0, 8])],
        |[start, target]| {
            let descend = |w: Tensor| {
                let (_, slope) = value_and_grad(&w, |w| (w - &target)?.pow(2)?.sum_all())?;
                w - slope * 0.25
            };
            let w = repeated(3, start.clone(), &descend)?;
            Ok((grad(&w.sum_all()?, [&start, &target])?, w))
        },
        &[floats([2], [0.125]), floats([2], [0.875]), floats([2], [1, 9])],
    );
    // For a tensor from outside, of which the variable is independent or detached.
    check(
        [floats([2], [1, 2]), floats([2], [1])],
        |[x, y]| {
            let step = |y: Tensor| Ok(grad(&(&x * &x * &y.detach())?.sum_all()?, [&x])?[0].clone());
            repeated(2, y, &step)
        },
        &[floats([2], [4, 16])],
    );
}

#[test]
fn a_gradient_flows_through_a_compiled_call() {
    on_mesh(&[3], |mesh| {
        let x = (counting(&mesh.place([Shard(0)]), [4, 2], 0)? * 0.125)?.requires_grad();
        let held = (counting(&mesh.replicated(), [2, 2], 1)? * 0.25)?.requires_grad();
        let function = |x: Tensor| {
            let body = |(x, mut all): (Tensor, TensorArray)| {
                all.push(&x.matmul(&held)?.sin()?.dropout(0.25, Key::new(0))?)?;
                Ok((all.read((all.length()? - 1)?)?, all))
            };
            let first = (x, TensorArray::new(mesh, held.dtype()));
            while_loop(first, |(_, all)| all.length()?.lt(2), body)?.1.concat(0)
        };
        let (sized, any_rows) = (compile(function), compile(function).with_unknown_size("", 0));
        let observe = |call: &dyn Fn(Tensor) -> Result<Tensor>| {
            let y = repeated(2, x.clone(), call)?.sum_all()?;
            let all = three_orders(y, &[x.clone(), held.clone()])?;
            all.iter().map(values).collect::<Result<Vec<_>>>().map(|it| it.concat())
        };
        let wanted = observe(&function)?;
        assert_close(&observe(&|x| sized.call(x))?, &wanted, 1e-12, "known sizes");
        assert_close(&observe(&|x| any_rows.call(x))?, &wanted, 1e-12, "unknown sizes");
        Ok(())
    });
}

#[test]
fn a_long_loop_is_differentiated_and_dropped_on_a_small_stack() {
    const TRIPS: i64 = 3000;
    on_mesh(&[1], |mesh| {
        let function = |x: Tensor| {
            let append = |mut all: TensorArray| all.push(&(all.read(0)? * &x)?).map(|()| all);
            let (x, mut first) = (x.clone(), TensorArray::new(mesh, x.dtype()));
            first.push(&x)?;
            let all = while_loop(first, |all| all.length()?.le(TRIPS), append)?;
            let y = repeated(TRIPS, all.stack(0)?.sum_all()?, &|y| y + &x)?;
            Ok(grad(&y, [&x])?[0].clone())
        };
        let run = || {
            let x = mesh.replicated().scalar(2.0)?.requires_grad();
            Ok([function(x.clone())?.item::<i64>()?, compile(function).call(x)?.item()?])
        };
        let gradients: Result<_> = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(256 << 10);
            thread.spawn_scoped(scope, run).unwrap().join().unwrap()
        });
        assert_eq!(gradients?, [1 + 5 * TRIPS; 2]);
        Ok(())
    });
}
