//! Mistakes, and what a graph cannot express.

use std::cell::RefCell;
use std::collections::BTreeMap;

use oarlock::{
    DType, Result, Shard, Tensor, TensorArray, Tree, compile, concat, cond, grad, scan, switch,
    while_loop,
};

use super::check::{check_fails, counter, floats, int, ints};
use crate::support::{assert_fails, counting, on_mesh, values};

#[derive(Clone, Tree)]
struct State {
    step: Tensor,
    caches: Vec<BTreeMap<&'static str, Tensor>>,
    #[tree(skip)]
    width: usize,
}

#[test]
fn a_body_that_changes_its_variables_is_told_their_path() {
    type Change = fn(&mut State);
    let changes: [(Change, &str); 5] = [
        (|it| it.caches.push(it.caches[0].clone()), "structure or a host value at `caches.1`"),
        (|it| it.caches[0].clear(), "at `caches.0.k`"),
        (|it| it.caches[0].extend([("v", it.step.clone())]), "at `caches.0.v`"),
        (|it| it.caches[0].extend([("k", it.step.clone())]), "the dtype of `caches.0.k`: f64"),
        (|it| it.width = 2, "at `width`"),
    ];
    for (change, complaint) in changes {
        let body = |mut state: State| {
            change(&mut state);
            Ok(state)
        };
        let function = |[step, k]: [Tensor; 2]| {
            let first = State { step, caches: vec![[("k", k)].into()], width: 1 };
            while_loop(first, |it| it.step.lt(1), body)
        };
        check_fails([int(0), floats([2], [1])], function, &["while_loop: the body", complaint]);
    }
}

#[test]
fn a_predicate_must_be_one_boolean() {
    let named = |x: Tensor| BTreeMap::from([("count", x)]);
    let not_boolean = |[x]: [Tensor; 1]| while_loop(named(x), |it| &it["count"] + 1, Ok);
    check_fails([int(0)], not_boolean, &["one boolean, not i64[]", "`count` (i64[])"]);
    let several = |[x]: [Tensor; 1]| {
        while_loop(named(x), |it| it["count"].lt(1), |it| Ok(named((&it["count"] + 1)?)))
    };
    check_fails([ints([2, 2], [0])], several, &["while_loop: ", "bool[2, 2]"]);
    let pick = |[x]: [Tensor; 1]| cond(&x, || x.neg(), || x.abs());
    check_fails([int(1)], pick, &["cond: the predicate must be one boolean, not i64[]"]);
}

#[test]
fn loops_and_branches_check_their_arguments() {
    let x = || floats([2], [1]);
    let none = |[x]: [Tensor; 1]| while_loop(Vec::<Tensor>::new(), |_| x.any_all(), Ok);
    check_fails([x()], none, &["while_loop: there must be at least one variable"]);
    let twice = |[i]: [Tensor; 1]| switch(&i, &[1, 1], |_| i.neg());
    check_fails([int(0)], twice, &["switch: the cases [1, 1] have a number twice"]);
    let ragged = |[a, b]: [Tensor; 2]| scan((), &[a, b], |(), rows| Ok(((), rows)));
    check_fails([x(), floats([3], [1])], ragged, &["scan: the numbers of rows [2, 3] differ"]);
    let cast = |[x]: [Tensor; 1]| scan(x.clone(), &x, |it, _| Ok((it.cast(DType::F32)?, ())));
    check_fails([x()], cast, &["scan: the step changes the dtype of the value"]);
}

#[test]
fn the_errors_of_ops_keep_their_lines() {
    let mixed = |[a, b]: [Tensor; 2]| concat(&[&a, &b], 0);
    check_fails([floats([2], [1]), ints([2], [1])], mixed, &["concat: the dtypes f64 and i64"]);
    check_fails([floats([2, 2], [1]), floats([2, 3], [1])], mixed, &["concat: "]);
    check_fails([int(0)], |[_]| concat(&[], 0), &["concat: "]);
    check_fails([floats([3, 3], [1])], |[x]| x.roll(1, 10), &["roll: axis 10 is out of range"]);
}

#[test]
fn a_captured_tensor_has_no_value_and_does_not_outlive_its_block() {
    on_mesh(&[2], |mesh| {
        let (x, leaked) = (counting(&mesh.place([Shard(0)]), [3], 0)?, RefCell::new(None));
        let function = compile(|x: Tensor| {
            assert_fails(x.to_vec::<f64>(), &["to_vec: a tensor has no value while"]);
            assert_fails(counter(&x, 1)?.lt(x.dim(0)?)?.item::<bool>(), &["has no value"]);
            let leak = || Ok(leaked.borrow_mut().insert(x.sin()?).clone());
            let y = cond(&x.sum_all()?.gt(0)?, leak, || x.cos())?;
            assert_fails(leaked.take().unwrap() + 1, &["add: a captured tensor is used outside"]);
            Ok(leaked.borrow_mut().insert(y).clone())
        });
        let function = function.with_unknown_size("", 0);
        assert_eq!(values(&function.call(x.clone())?)?, values(&x.sin()?)?);
        let leaked = leaked.take().unwrap();
        assert_fails(leaked.exp(), &["exp: a captured tensor is used outside"]);
        assert_fails(leaked.to_vec::<f64>(), &["used outside"]);
        assert_fails(function.call(leaked), &["compile: ", "used outside"]);
        assert_fails(compile(|()| Ok(())).call(()), &["at least one tensor"]);
        let copy = || compile(|it: [Tensor; 1]| Ok(it));
        assert_fails(copy().with_unknown_size("y", 0).call([x.clone()]), &["the path `y`"]);
        assert_fails(copy().with_unknown_size("", 1).call([x]), &["`0`: axis 1 is out of range"]);
        Ok(())
    });
}

#[test]
fn what_a_graph_cannot_express_is_refused_even_in_a_branch_that_is_not_taken() {
    type Block = fn(&Tensor) -> Result<Tensor>;
    let blocks: [(Block, &str); 8] = [
        (|x| x * x.sum_all()?.item::<f64>()?, "has no value while"),
        (
            |x| cond(&x.sum_all()?.gt(0)?, || x.sum(0), || x.neg()),
            "the value different numbers of dimensions",
        ),
        (
            |x| cond(&x.sum_all()?.gt(0)?, || x.lt(0), || x.neg()),
            "the branches differ in the dtype",
        ),
        (
            |x| while_loop(x.clone(), |x| x.sum_all()?.lt(9), |x| x.unsqueeze(0)),
            "from f64[3] to f64[1, 3]",
        ),
        (
            |x| {
                let mut array = TensorArray::new(x.mesh(), x.dtype());
                array.push(x).and(array.push(&x.sum_all()?)).and(array.read(0))
            },
            "items of an array must have one number of dimensions",
        ),
        (
            |x| descend(x, x.clone(), |y| Ok(y.clone())),
            "flow back through `1` to earlier iterations",
        ),
        (|x| descend(x, x.detach(), |y| y + 0), "flow back through `1` to earlier iterations"),
        (
            |x| {
                let inner = |y: Tensor| descend(x, y, |y| Ok(y.detach()))? * x;
                while_loop(x.detach(), |y| y.sum_all()?.lt(9), inner)
            },
            "flow back through the value to earlier iterations",
        ),
    ];
    /// A loop whose body takes a gradient for `x`, of a value that depends on its variable.
    fn descend(x: &Tensor, first: Tensor, next: Block) -> Result<Tensor> {
        let body = |(i, y): (Tensor, Tensor)| {
            let [slope] = grad(&(&y * x)?.sum_all()?, [x])?;
            Ok(((i + 1)?, next(&(slope + x)?)?))
        };
        Ok(while_loop((counter(x, 0)?, first), |(i, _)| i.lt(2), body)?.1)
    }
    on_mesh(&[2], |mesh| {
        for (block, cause) in blocks {
            let function = |x: Tensor| cond(&x.sum_all()?.lt(0)?, || block(&x), || x.neg());
            let x = counting(&mesh.place([Shard(0)]), [3], 0)?.requires_grad();
            let error = compile(function).call(x).expect_err(cause);
            assert!(error.message().contains(cause), "{error}");
            assert_eq!(error.location().map(|it| it.file()), Some(file!()), "{error}");
        }
        Ok(())
    });
}

#[test]
fn a_compiled_loop_cannot_end_before_its_variables_have_their_dimensions() {
    on_mesh(&[2], |mesh| {
        let x = counting(&mesh.place([Shard(0)]), [3], 0)?;
        let function =
            compile(|sum: Tensor| while_loop(sum, |it| it.max_all()?.lt(5), |it| it + &x));
        assert_eq!(values(&function.call(mesh.replicated().scalar(0.0)?)?)?, [0.0, 3.0, 6.0]);
        let error = function.call(mesh.replicated().scalar(5.0)?).unwrap_err();
        assert!(
            error.message().contains("from f64[] to f64[3], so a compiled loop cannot end"),
            "{error}"
        );
        Ok(())
    });
}
