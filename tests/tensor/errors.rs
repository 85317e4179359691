//! Misuse is an error that names the op, the shapes and the caller's line. The ranks can go on.

use oarlock::{Attention, DType, ErrorKind, Key, Partial, Shard, concat, einsum, grad, stack};

use crate::support::{assert_fails, counting, on_mesh};

#[test]
fn operands_that_do_not_fit() {
    on_mesh(&[3], |mesh| {
        let rows = mesh.place([Shard(0)]);
        let (x, y) = (counting(&rows, [4, 3], 0)?, counting(&rows, [4, 2], 0)?);
        let (ints, empty) = (x.cast(DType::I32)?, counting(&rows, [0, 3], 0)?);
        let other = mesh.world().mesh([("other", 3)])?.replicated().scalar(1.0)?;
        let (key, it) = (Key::new(0), "f64[4, 3] as [Shard(0)] on a=3");

        let error = assert_fails(&x + &y, &["add: ", it, "f64[4, 2]"]);
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert_fails(&x * &ints, &["mul: ", it, "i32[4, 3]"]);
        assert_fails(&x - &other, &["sub: ", "different meshes"]);
        assert_fails(&ints + 0.5, &["add: ", "0.5 is not a value of i32"]);
        assert_fails(1.0 / &ints, &["div: ", "i32[4, 3]"]);
        assert_fails(ints.exp(), &["exp: ", "i32[4, 3]"]);
        assert_fails(x.and(&x), &["and: ", it]);
        assert_fails(x.select(&x, 0), &["select: ", "bool", it]);
        assert_fails(x.matmul(&y), &["matmul: ", it, "f64[4, 2]"]);
        assert_fails(x.linear(&y, None, 3), &["linear: ", it]);
        assert_fails(einsum("ij,jk", &x, &y), &["einsum: ", "`ij,jk`"]);
        assert_fails(x.sum(2), &["sum: ", "axis 2", it]);
        assert_fails(x.mean([0, -2]), &["mean: ", "twice", it]);
        assert_fails(empty.max(0), &["max: ", "empty", "f64[0, 3]"]);
        assert_fails(empty.argmax(0), &["argmax: ", "empty", "f64[0, 3]"]);
        assert_fails(x.topk(4, 1), &["topk: ", "k is 4", it]);
        assert_fails(x.cumsum(-3), &["cumsum: ", "axis -3", it]);
        assert_fails(ints.softmax(0), &["softmax: ", "i32[4, 3]"]);
        assert_fails(x.reshape([5, -1]), &["reshape: ", "[5, -1]", it]);
        assert_fails(x.squeeze(0), &["squeeze: ", it]);
        assert_fails(x.permute(0), &["permute: ", it]);
        assert_fails(x.broadcast_to([4, 2]), &["broadcast_to: ", "[4, 2]", it]);
        assert_fails(x.split(&[1, 2], 0), &["split: ", "[1, 2]", it]);
        assert_fails(x.unstack::<2>(0), &["unstack: ", it]);
        assert_fails(x.slice_step(0, .., 0), &["slice: ", "step", it]);
        assert_fails(stack(&[&x, &y], 0), &["stack: ", it, "f64[4, 2]"]);
        assert_fails(x.index_select(&y, 0), &["index_select: ", "integers", it]);
        assert_fails(y.take_along_axis(&ints, 0), &["take_along_axis: ", "i32[4, 3]"]);
        assert_fails(x.layer_norm(&y, &y, 1e-5), &["layer_norm: ", it, "f64[4, 2]"]);
        assert_fails(x.cross_entropy(&ints), &["cross_entropy: ", it, "i32[4, 3]"]);
        assert_fails(x.attention(&x, &x, Attention::full()), &["attention: ", it]);
        assert_fails(x.dropout(1.0, key), &["dropout: ", "probability", it]);
        assert_fails(x.reshard([Shard(2)]), &["reshard: ", "no dimension 2", it]);
        assert_fails(x.reshard([Shard(0); 2]), &["reshard: ", "one placement for each axis"]);
        assert_fails(x.gt(0)?.reshard([Partial]), &["reshard: ", "bool[4, 3]"]);
        assert_fails(x.item::<f64>(), &["item: ", it]);
        assert_fails(grad(&x, [&x]), &["grad: ", "one element", it]);
        assert_fails(grad(&x.sum_all()?, [&x]), &["grad: ", "requires_grad"]);
        assert_fails(rows.from_slice(&[1, 2], [3]), &["from_slice: ", "[3]"]);
        assert_fails(rows.scalar(1), &["i32[] has no dimension 0"]);
        assert_fails(mesh.world().mesh([("a", 2)]), &["mesh: ", "a=2", "the job has 3"]);
        assert_fails(mesh.world().mesh([("a", 3), ("a", 1)]), &["mesh: ", "named `a`"]);

        assert_eq!(x.sum_all()?.item::<f64>()?, 66.0);
        Ok(())
    });
}

#[test]
fn a_bad_value_on_one_rank_fails_on_all_at_the_next_read() {
    on_mesh(&[3], |mesh| {
        let table = counting(&mesh.replicated(), [3, 5], 0)?;
        let last_is = |value: i64| mesh.place([Shard(0)]).from_slice(&[1, 2, value], [3]);
        let (big, negative, zero) = (last_is(7)?, last_is(-1)?, last_is(0)?);
        let read = |result: oarlock::Result<oarlock::Tensor>| result.unwrap().to_vec::<f64>();

        let error = assert_fails(read(table.embedding(&big)), &["embedding: index 7", "size 3"]);
        assert_eq!(error.kind(), ErrorKind::Value);
        assert_fails(read(table.index_select(&negative, 1)), &["index_select: index -1"]);
        assert_fails(read(table.cross_entropy(&big)), &["cross_entropy: label 7", "5 classes"]);
        assert_fails(read(big.floor_div(&zero)), &["floor_div: ", "by zero"]);
        assert_fails(read(table.slice(1, ..0)?.embedding(&big)), &["embedding: index 7"]);
        assert_eq!(read(zero.rem(&big))?, [0.0; 3]);
        Ok(())
    });
}

#[test]
fn sizes_that_overflow_or_cannot_be_allocated() {
    on_mesh(&[2], |mesh| {
        let (rows, key, huge) = (mesh.place([Shard(0)]), Key::new(0), 1usize << 50);
        let x = counting(&rows, [2, 1], 0)?;
        let wide = x.broadcast_to([2, 1 << 58])?;
        assert_fails(rows.zeros([huge, huge], DType::U8), &["zeros: ", "overflows"]);
        assert_fails(rows.zeros([0, huge, huge], DType::U8), &["zeros: ", "overflows"]);
        assert_fails(rows.from_slice(&[1], [usize::MAX, 3]), &["from_slice: "]);
        assert_fails(rows.arange(usize::MAX), &["arange: ", "overflows"]);
        assert_fails(x.broadcast_to([huge, 2, huge]), &["broadcast_to: ", "overflows"]);
        assert_fails(x.pad(0, usize::MAX, 2, 0), &["pad: ", "overflows"]);
        assert_fails(x.reshape([huge, huge]), &["reshape: ", "f64[2, 1]"]);
        assert_fails(x.split(&[usize::MAX, 3], 0), &["split: ", "f64[2, 1]"]);
        assert_fails(concat(&[&wide; 100], 1), &["concat: ", "overflows"]);

        let error = assert_fails(rows.normal(key, [huge]), &["normal: ", "out of memory"]);
        assert_eq!(error.kind(), ErrorKind::Device);
        assert_fails(rows.permutation(key, huge), &["permutation: ", "out of memory"]);
        assert_fails(x.pad(1, huge, 0, 0), &["pad: ", "out of memory"]);
        assert_fails(wide.exp(), &["exp: ", "out of memory"]);
        assert_fails(wide.to_vec::<f64>(), &["to_vec: ", "out of memory"]);
        assert_eq!(x.to_vec::<i32>()?, [0, 1]);
        Ok(())
    });
}
