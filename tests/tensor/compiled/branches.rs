//! `cond` and `switch`.

use oarlock::{
    DType, Error, ErrorKind, Tensor, TensorArray, concat, cond, grad, switch, while_loop,
};

use super::check::{check, check_fails, counter, float, floats, int, ints};

#[test]
fn a_switch_chooses_the_step_of_a_loop() {
    let step = |i: Tensor| {
        switch(&i, &[2, 5], |case| match case {
            Some(2) => &i + 3,
            Some(_) => &i * &i,
            None => &i + 1,
        })
    };
    check([ints([1], [1])], |[i]| while_loop(i, |i| i.lt(10), step), &[ints([1], [25])]);
}

#[test]
fn branches_may_give_other_sizes_and_have_their_own_gradients() {
    let function = |[x, limit]: [Tensor; 2]| {
        let (then, otherwise) = (|| concat(&[&x, &(&x * &x)?], 0), || x.slice(0, 1..));
        let y = cond(&x.sum_all()?.gt(limit)?, then, otherwise)?;
        Ok((grad(&y.sum_all()?, [&x])?, y))
    };
    let x = || floats([3], 1..=3);
    check([x(), float(5)], function, &[floats([3], [3, 5, 7]), floats([6], [1, 2, 3, 1, 4, 9])]);
    check([x(), float(6)], function, &[floats([3], [0, 1, 1]), floats([2], [2, 3])]);
}

#[test]
fn an_error_counts_only_in_the_branch_that_is_taken() {
    let function = |[case, x, zero]: [Tensor; 3]| {
        let y = switch(&case, &[0, 1, 2, 3, 4], |case| match case {
            Some(0) => x.index_select(&(&zero + 7)?.reshape(1)?, 0),
            Some(1) => counter(&x, 1)?.floor_div(&zero)?.cast(DType::F64)?.reshape(1),
            Some(2) => &x + x.slice(0, 1..),
            Some(3) => TensorArray::new(x.mesh(), DType::F64).read(0),
            Some(_) => x.slice(0, ..0)?.max_keepdim(0),
            None => &x * &x,
        })?;
        Ok((grad(&y.sum_all()?, [&x])?, y))
    };
    let inputs = |case| [int(case), floats([3], 1..=3), int(0)];
    check(inputs(9), function, &[floats([3], [2, 4, 6]), floats([3], [1, 4, 9])]);
    for (case, cause) in (0..).zip(["index 7", "by zero", "broadcast", "read", "max"]) {
        check_fails(inputs(case), function, &[cause]);
    }
}

#[test]
fn a_branch_may_be_an_error_of_the_program() {
    crate::support::on_mesh(&[2], |mesh| {
        let root = oarlock::compile(|x: Tensor| {
            cond(&x.lt(0)?, || Err(Error::new(ErrorKind::Value, "it is negative")), || x.sqrt())
        });
        let error = root.call(mesh.replicated().scalar(-4.0)?).unwrap_err();
        assert_eq!((error.kind(), error.message()), (ErrorKind::Value, "cond: it is negative"));
        assert_eq!(root.call(mesh.replicated().scalar(4.0)?)?.item::<f64>()?, 2.0);
        Ok(())
    });
}

#[test]
fn a_branch_may_need_sizes_that_only_later_iterations_have() {
    check(
        [int(0), floats([0], [0]), floats([1], [1])],
        |[i, all, first]| {
            let body = |(i, all): (Tensor, Tensor)| {
                let next = cond(&i.gt(0)?, || all.max_keepdim(0)? * 2, || Ok(first.clone()))?;
                Ok(((i + 1)?, concat(&[&all, &next], 0)?))
            };
            let (_, all) = while_loop((i, all), |(i, _)| i.lt(4), body)?;
            Ok((grad(&all.sum_all()?, [&first])?, all))
        },
        &[floats([1], [15]), floats([4], [1, 2, 4, 8])],
    );
}

#[test]
fn an_error_in_a_loop_counts_only_if_the_body_runs() {
    let function = |[trips, x, index]: [Tensor; 3]| {
        let empty = TensorArray::new(x.mesh(), DType::F64);
        let test = |(i, _): &(Tensor, Tensor)| i.lt(&trips);
        let look_up = |(i, y): (Tensor, Tensor)| Ok(((i + 1)?, (y + x.index_select(&index, 0))?));
        let (i, y) = while_loop((counter(&x, 0)?, x.clone()), test, look_up)?;
        let read = |(i, y): (Tensor, Tensor)| Ok(((i + 1)?, (y + empty.read(0))?));
        Ok(while_loop(((i * 0)?, y), test, read)?.1)
    };
    let x = || floats([3], 1..=3);
    check([int(0), x(), int(5)], function, &[x()]);
    check_fails([int(1), x(), int(0)], function, &["read: "]);
}
