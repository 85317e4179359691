//! Ops that programs define, and the escape to local pieces.

use oarlock::{Combine, CustomOp, DType, Partial, Replicate, Shard, Shards, concat, grad};

use crate::support::{
    assert_close, assert_fails, counting, in_every_layout, metered, on_mesh, values,
};

/// Each row's dot product with a vector, in plain Rust.
fn row_dot() -> CustomOp {
    let function = |shards: &Shards| {
        let (matrix, vector) = (values(&shards[0])?, values(&shards[1])?);
        let dot =
            |row: usize| matrix[row * vector.len()..].iter().zip(&vector).map(|(a, b)| a * b).sum();
        let rows = shards[0].shape()[0];
        shards.layout().from_slice::<f64>(&Vec::from_iter((0..rows).map(dot)), [rows])
    };
    let op = CustomOp::new("row_dot", "ij,j->i", function).linear_in([0]).linear_in([1]);
    op.with_gradient(|operands, _, dy| {
        Ok(vec![Some((dy.unsqueeze(1)? * &operands[1])?), Some(dy.matmul(&operands[0])?)])
    })
}

#[test]
fn a_custom_op_and_its_gradients_match_the_built_in_one_in_every_layout() {
    in_every_layout(2, |layout| {
        let matrix = counting(layout, [4, 2], 0)?.requires_grad();
        let vector = counting(&layout.mesh().replicated(), [2], 3)?.requires_grad();
        let mut found = Vec::new();
        for y in [row_dot().apply(&[&matrix, &vector])?, matrix.matmul(&vector)?] {
            let [dm, dv] = grad(&y.sum_of_squares()?, [&matrix, &vector])?;
            let [second] = grad(&dv.sum_of_squares()?, [&matrix])?;
            found.push([values(&y)?, values(&dm)?, values(&dv)?, values(&second)?]);
        }
        assert_eq!(found[0], found[1], "{layout}");
        Ok(())
    });
}

#[test]
fn the_signature_decides_what_moves() {
    on_mesh(&[3], |mesh| {
        let vector = counting(&mesh.replicated(), [3], 0)?;
        for (given, result) in [(Shard(0), Shard(0)), (Shard(1), Partial), (Partial, Partial)] {
            let matrix = counting(&mesh.place([given]), [4, 3], 0)?;
            let y = mesh.world().strict(|| row_dot().apply(&[&matrix, &vector]))?;
            assert_eq!(y.placements(), [result]);
        }
        let whole_rows = CustomOp::new("best", "...W->...", |shards| shards[0].argmax(-1));
        let x = counting(&mesh.place([Shard(1)]), [3, 6], 0)?;
        let (y, received) = metered(mesh, || whole_rows.returning(DType::I64).apply(&[&x]))?;
        assert_eq!((y.placements(), received), (&[Shard(0)][..], 4 * 8));
        assert_eq!(y.to_vec::<i64>()?, [5; 3]);
        Ok(())
    });
}

#[test]
fn a_local_function_can_call_collectives() {
    let normalize = CustomOp::new("normalize", "i->i", |shards| {
        let mut total = shards[0].sum_all()?;
        if shards.placements(0)[1] == Shard(0) {
            total = shards.all_reduce("b", &total, Combine::Sum)?;
        }
        &shards[0] / total
    });
    on_mesh(&[2, 3], |mesh| {
        let x = counting(&mesh.place([Replicate, Shard(0)]), [4], 1)?;
        let (y, table) = mesh.world().explain(|| mesh.world().strict(|| normalize.apply(&[&x])))?;
        let rows = Vec::from_iter(table.transfers().iter().map(|it| (it.op, it.kind)));
        assert_eq!(rows, [("normalize", "all_reduce")]);
        assert_close(&values(&y)?, &[0.1, 0.2, 0.3, 0.4], 1e-15, &y);
        Ok(())
    });
}

#[test]
fn ranks_can_trade_pieces_of_any_size() {
    on_mesh(&[3], |mesh| {
        let (rows, rank) = (mesh.place([Shard(0)]), mesh.world().rank());
        let x = counting(&rows, [4], 0)?;
        let backward = mesh.replicated().map_local(&[&x], |shards| {
            assert_eq!(shards.region(0), x.local_region());
            concat(&Vec::from_iter(shards.all_gather("a", &shards[0])?.iter().rev()), 0)
        })?;
        assert_eq!(values(&backward)?, [2.0, 3.0, 0.0, 1.0]);

        let x = counting(&rows, [6], 0)?;
        let pass_on = |shards: &Shards| {
            let nothing = shards[0].slice(0, ..0)?;
            let mut pieces = [&nothing; 3];
            pieces[(rank + 1) % 3] = &shards[0];
            Ok(shards.all_to_all("a", &pieces)?.remove((rank + 2) % 3))
        };
        let (y, received) = metered(mesh, || rows.map_local(&[&x], pass_on))?;
        assert_eq!((values(&y)?, received), (values(&x.roll(2, 0)?)?, 2 * 8));
        Ok(())
    });
}

#[test]
fn a_bad_value_in_one_rank_s_function_fails_on_all() {
    on_mesh(&[2], |mesh| {
        let x = mesh.place([Shard(0)]).arange(2)?;
        let function = |shards: &Shards| match mesh.world().rank() {
            0 => Ok(shards[0].clone()),
            _ => shards[0].index_select(&shards[0], 0),
        };
        assert_fails(x.layout().map_local(&[&x], function)?.to_vec::<i64>(), &["bad index"]);
        assert_eq!(x.to_vec::<i64>()?, [0, 1]);
        Ok(())
    });
}

#[test]
fn misuse() {
    on_mesh(&[2], |mesh| {
        let (rows, rank) = (mesh.place([Shard(0)]), mesh.world().rank() as isize);
        let x = counting(&rows, [4], 0)?;
        let (marked, global) = (x.clone().requires_grad(), x.clone());
        let op = |signature| CustomOp::new("mine", signature, |shards| Ok(shards[0].clone()));
        let local = |function: &dyn Fn(&Shards) -> _| {
            rows.map_local(&[&x], function).unwrap_err().to_string()
        };

        assert_fails(op("i").apply(&[&x]), &["mine: ", "not of the form", "f64[4]"]);
        assert_fails(op("i->i").apply(&[]), &["mine: ", "no operands"]);
        assert_fails(op("i,i->i").apply(&[&x]), &["takes 2 operands"]);
        assert_fails(op("ij->i").apply(&[&x]), &["operand 0 does not fit"]);
        assert_fails(op("i,i->i").apply(&[&x, &x.slice(0, 1..)?]), &["operand 1 does not fit"]);
        assert_fails(op("i->j").apply(&[&x]), &["only the result"]);
        assert_fails(op("i->").apply(&[&x]), &["a piece of f64[2], not f64[]"]);
        assert_fails(op("i->i").linear_in([1]).apply(&[&x]), &["linear_in"]);
        let loss = |op: CustomOp| op.apply(&[&marked])?.sum_all();
        let error = grad(&loss(op("i->i"))?, [&marked]).unwrap_err();
        assert_eq!(error.message(), "gradient of mine: the op was defined without one");
        let wrong = op("i->i").with_gradient(|_, _, dy| Ok(vec![Some(dy.sum_all()?)]));
        assert!(grad(&loss(wrong)?, [&marked]).unwrap_err().message().contains("operand f64[4]"));

        assert_fails(rows.map_local(&[&marked], |it| Ok(it[0].clone())), &["wants a gradient"]);
        assert!(local(&|_| Ok(global.clone())).contains("expected a local piece"));
        assert!(local(&|it| it[0].slice(0, 1 - rank..)).contains("rank 0 gave a piece of [1]"));
        assert!(local(&|it| it.all_reduce("z", &it[0], Combine::Max)).contains("no axis `z`"));
        let uneven = |it: &Shards| it.all_reduce("a", &it[0].slice(0, rank..)?, Combine::Max);
        assert!(local(&uneven).contains("shapes differ"));
        assert_eq!(values(&x)?, [0.0, 1.0, 2.0, 3.0]);
        Ok(())
    });
}
