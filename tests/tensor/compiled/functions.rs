//! What `compile` captures, and when.

use std::cell::Cell;

use oarlock::{
    DType, Key, Result, Shard, Tensor, compile, concat, concat_by, cond, scan, while_loop,
};

use super::check::{check, counter, floats, int, ints};
use crate::support::{counting, on_mesh, values};

#[test]
fn sizes_are_values() {
    check(
        [floats([4, 1], [7])],
        |[x]| {
            let x = x.reshape((-1, x.dim(1)?))?;
            let zeros = x.mesh().replicated().zeros((x.dim(0)?, 1), DType::F32)?;
            Ok((zeros, (&x * (x.dim(0)? - 1)?)?))
        },
        &[floats([4, 1], [0]).of(DType::F32), floats([4, 1], [21])],
    );
}

#[test]
fn a_shape_may_give_the_shifts_of_a_roll() {
    let x = || floats([3, 3], 1..=9);
    check(
        [x()],
        |[x]| {
            Ok([x.roll_by(&x.shape_of()?.floor_div(2)?, [0, 1])?, x.roll_flat(1)?, x.roll(1, 0)?])
        },
        &[[9, 7, 8, 3, 1, 2, 6, 4, 5], [9, 1, 2, 3, 4, 5, 6, 7, 8], [7, 8, 9, 1, 2, 3, 4, 5, 6]]
            .map(|it| floats([3, 3], it)),
    );
    for empty in [floats([4, 0, 3], [0]), floats([0, 2], [0]).of(DType::Bool)] {
        check([empty.clone()], |[x]| x.roll_flat(1)?.roll(1, 0), &[empty]);
    }
}

#[test]
fn a_tensor_may_give_the_axis_of_a_concat() {
    for axis in [int(1).of(DType::I32), ints([1], [1]), int(-2)] {
        check(
            [ints([2, 1, 2], 0..4), ints([2, 2, 2], 4..12), axis],
            |[a, b, axis]| Ok((concat_by(&[&a, &b], &axis)?, concat(&[&a, &a], 0)?)),
            &[ints([2, 3, 2], [0, 1, 4, 5, 6, 7, 2, 3, 8, 9, 10, 11]), ints([4, 1, 2], 0..4)],
        );
    }
}

#[test]
fn host_values_select_what_is_captured_and_returned() {
    on_mesh(&[2], |mesh| {
        let captures = Cell::new(0);
        let function = compile(|(x, use_cache): (Tensor, bool)| {
            captures.set(captures.get() + 1);
            Ok(match use_cache {
                true => (Some(vec![(&x + 1)?, (&x + 2)?]), 1),
                false => (None, 0),
            })
        });
        for first in [0, 5] {
            let x = counting(&mesh.place([Shard(0)]), [1], first)?;
            assert!(matches!(function.call((x.clone(), false))?, (None, 0)));
            let (Some(results), 1) = function.call((x, true))? else { panic!("there is no list") };
            let results = [values(&results[0])?, values(&results[1])?].concat();
            assert_eq!(results, [first as f64 + 1.0, first as f64 + 2.0]);
        }
        assert_eq!(captures.get(), 2);
        Ok(())
    });
}

#[test]
fn one_graph_serves_all_sizes_that_are_unknown_and_no_others() {
    on_mesh(&[3], |mesh| {
        let captures = Cell::new(0);
        let mean = compile(|x: Tensor| {
            captures.set(captures.get() + 1);
            x.mean(0)
        });
        let mean = mean.with_unknown_size("", 0);
        for (rows, columns, count) in [(1, 1, 1), (7, 1, 1), (3, 1, 1), (3, 2, 2), (5, 1, 2)] {
            let x = counting(&mesh.place([Shard(0)]), [rows, columns], 0)?;
            assert_eq!(values(&mean.call(x.clone())?)?, values(&x.mean(0)?)?);
            assert_eq!(captures.get(), count);
        }
        Ok(())
    });
}

#[test]
fn loops_and_branches_are_neither_unrolled_nor_captured_again() {
    on_mesh(&[2], |mesh| {
        let captures = Cell::new(0);
        let counted = |x: Result<Tensor>| x.inspect(|_| captures.set(captures.get() + 1));
        let function = compile(|(trips, rows): (Tensor, Tensor)| {
            let (sum, _) = scan(rows.sum(0)?, &rows, |sum, row| Ok((counted(sum - row)?, ())))?;
            let body = |(i, x): (Tensor, Tensor)| {
                let x = cond(&i.rem(2)?.eq(0)?, || counted(&x + 1), || counted(&x + 10))?;
                Ok(((i + 1)?, x))
            };
            Ok(while_loop((counter(&rows, 0)?, sum), |(i, _)| i.lt(&trips), body)?.1)
        });
        let rows = counting(&mesh.place([Shard(1)]), [50, 2], 0)?;
        for (trips, wanted) in [(100, 550.0), (0, 0.0), (3, 12.0)] {
            let sums = function.call((counter(&rows, trips)?, rows.clone()))?;
            assert_eq!((values(&sums)?, captures.get()), (vec![wanted; 2], 3));
        }
        Ok(())
    });
}

#[test]
fn a_key_that_an_input_varies_draws_anew_from_one_graph() {
    on_mesh(&[2], |mesh| {
        let draw = |step: Tensor| mesh.place([Shard(0)]).normal(Key::new(0).varied(&step)?, [3]);
        let (compiled, step) = (compile(draw), |it: i64| mesh.replicated().scalar(it));
        let [first, second] = [1, 2].map(|it| values(&compiled.call(step(it)?)?));
        assert_eq!(second.clone()?, values(&draw(step(2)?)?)?);
        assert_ne!(first?, second?);
        Ok(())
    });
}

#[test]
fn a_compiled_function_may_call_another() {
    check(
        [floats([3], 1..=3)],
        |[x]| {
            let square = compile(|x: Tensor| &x * &x);
            square.call(square.call(x)?)
        },
        &[floats([3], [1, 16, 81])],
    );
}

/// The test starts itself again, to read what rank 0 writes.
#[test]
fn print_shows_a_value_each_time_the_graph_runs() {
    const CHILD: &str = "OARLOCK_TEST_PRINTS";
    if std::env::var_os(CHILD).is_some() {
        on_mesh(&[2], |mesh| {
            let function = compile(|x: Tensor| {
                let show = |i: Tensor| i.print("shown i").and_then(|()| i + 1);
                while_loop(counter(&x, 0)?, |i| i.lt(2), show)?;
                x.print("shown x")?;
                x.sin()?.sum_all()
            });
            for first in [1, 5] {
                let x = counting(&mesh.place([Shard(0)]), [3], first)?.requires_grad();
                // The gradient runs the graph again, in silence.
                oarlock::grad(&function.call(x.clone())?, [&x])?;
            }
            Ok(())
        });
        return;
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    let output = child.args(["--exact", &name]).env(CHILD, "1").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let shown = Vec::from_iter(text.lines().filter_map(|line| Some(line.split_once("shown ")?.1)));
    let call = |x| ["i: i64[] = 0", "i: i64[] = 1", x];
    let wanted = [call("x: f64[3] = [1.0, 2.0, 3.0]"), call("x: f64[3] = [5.0, 6.0, 7.0]")];
    assert_eq!(shown, wanted.concat(), "{text}");
}
