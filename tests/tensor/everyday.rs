//! What `tests/cases/everyday.jsonl` cannot say of its ops: their errors, the bytes of their
//! gradients, and random draws.

use oarlock::{DType, ErrorKind, Key, Partial, Replicate, Shard, Tensor, grad};

use crate::support::{assert_fails, counting, in_every_layout, metered, on_mesh, values};

#[test]
fn an_index_out_of_range_is_a_value_error_on_every_rank() {
    in_every_layout(1, |layout| {
        let all = layout.mesh().replicated();
        let (x, empty) = (counting(layout, [3], 0)?, layout.zeros([0], DType::F64)?);
        for bad in [-1i64, 3] {
            let indices = layout.from_slice(&[0, 1, bad], [3])?;
            let results: [(&str, &dyn Fn() -> oarlock::Result<Tensor>); 5] = [
                ("scatter_add", &|| x.scatter_add(&indices, &x, 0)),
                ("scatter_add", &|| empty.scatter_add(&indices, &x, 0)),
                ("index_add", &|| x.index_add(&indices, &x, 0)),
                ("one_hot", &|| indices.one_hot(3, DType::F32)),
                ("one_hot", &|| indices.one_hot(0, DType::F32)),
            ];
            for (op, result) in results {
                let error = result()?.to_vec::<f64>().unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Value);
                assert!(error.message().starts_with(&format!("{op}: index ")), "{error}");
                assert_eq!(all.scalar(1)?.item::<i32>()?, 1);
            }
        }
        Ok(())
    });
}

#[test]
fn operands_that_do_not_fit_are_refused() {
    on_mesh(&[2], |mesh| {
        let (all, key) = (mesh.replicated(), Key::new(0));
        let (x, row) = (counting(&all, [2, 3], 0)?, counting(&all, [3], 0)?);
        let (ids, wide) = (all.zeros([4, 3], DType::I64)?, all.zeros([2, 4], DType::I64)?);
        assert_fails(x.scatter_add(&ids, &x, 0), &["scatter_add: ", "must be [4, 3]"]);
        assert_fails(x.scatter_add(&wide, &x, 0), &["scatter_add: ", "off the axis"]);
        assert_fails(x.scatter_add(&ids, &row, 0), &["scatter_add: ", "dimensions"]);
        assert_fails(x.scatter_add(&x, &x, 0), &["scatter_add: ", "integers"]);
        assert_fails(x.scatter_add(&ids, &ids, 0), &["scatter_add: ", "dtypes"]);
        assert_fails(x.index_add(&ids, &x, 0), &["index_add: ", "must be [4, 3, 3]"]);
        assert_fails(x.one_hot(3, DType::F32), &["one_hot: ", "integers"]);
        assert_fails(ids.one_hot(-1, DType::F32), &["one_hot: ", "negative"]);
        assert_fails(ids.var(0, 1), &["var: ", "floats"]);
        assert_fails(ids.clamp(0, 0.5), &["clamp: ", "0.5"]);
        assert_fails(row.tril(0), &["tril: ", "two dimensions"]);
        assert_fails(row.sort(1), &["sort: ", "axis"]);
        assert_fails(all.randint(key, [2], 3, 3), &["randint: ", "3..3 is empty"]);
        assert_fails(all.randint(key, [2], -2, i64::MAX), &["randint: ", "more than"]);
        Ok(())
    });
}

#[test]
fn ops_within_rows_move_nothing_forward_or_backward() {
    on_mesh(&[3], |mesh| {
        let by_rows = mesh.place([Shard(0)]);
        let x = counting(&by_rows, [4, 5], 0)?.sin()?.requires_grad();
        let (_, received) = metered(mesh, || {
            let ids = by_rows.randint(Key::new(0), [4, 5], 0, 5)?;
            let y = x.sort(1)?.0.scatter_add(&ids, &x.tril(0)?, 1)?.clamp(-0.5, &x)?;
            let y = ((y.softplus()? * x.std_keepdim(1, 1))? + ids.one_hot(5, DType::F64)?.sum(1))?;
            grad(&y.transpose(0, 1)?.triu(1)?.sum_all()?, [&x])
        })?;
        assert_eq!(received, 0);
        Ok(())
    });
}

#[test]
fn ops_along_a_sharded_axis_move_what_the_manual_says() {
    on_mesh(&[2], |mesh| {
        let (by_rows, all) = (mesh.place([Shard(0)]), mesh.replicated());
        let (x, ids) = (counting(&by_rows, [8, 4], 0)?, by_rows.randint(Key::new(0), [8], 0, 3)?);
        // Half of this rank's 16 elements change owner, and no index does.
        let ((_, order), received) = metered(mesh, || x.sort_descending(0))?;
        assert_eq!((order.placements(), received), (&[Shard(1)][..], 8 * 8));
        // Two all-reduces and a reduce-scatter, each of four numbers.
        assert_eq!(metered(mesh, || x.var(0, 1))?.1, (4 + 4 + 2) * 8);

        let (sums, received) = metered(mesh, || counting(&all, [3, 4], 0)?.index_add(&ids, &x, 0))?;
        assert_eq!((sums.placements(), received), (&[Partial][..], 0));
        let (ids, x) = (ids.reshard([Replicate])?, x.reshard([Replicate])?);
        let (owned, received) =
            metered(mesh, || counting(&by_rows, [3, 4], 0)?.index_add(&ids, &x, 0))?;
        assert_eq!((owned.placements(), received), (&[Shard(0)][..], 0));
        assert_eq!(values(&owned)?, values(&sums)?);
        Ok(())
    });
}

#[test]
fn randint_is_even_over_short_and_long_ranges() {
    const DRAWS: usize = 6000;
    on_mesh(&[2], |mesh| {
        // A third of 32 bits is left over after the last whole multiple of the second range.
        for (low, third) in [(-1, 1), (0, 1i64 << 30), (i64::MIN, 1 << 58)] {
            let drawn =
                mesh.place([Shard(0)]).randint(Key::new(3), [DRAWS], low, low + 3 * third)?;
            let thirds = (drawn - low)?.floor_div(third)?.one_hot(3, DType::I64)?.sum(0)?;
            // A count's standard deviation is 37.
            let counts = values(&thirds)?;
            assert!(counts.iter().all(|it| (it - 2000.0).abs() < 150.0), "{low}: {counts:?}");
        }
        Ok(())
    });
}

#[test]
fn indices_may_be_smaller_than_the_tensor_and_the_values() {
    in_every_layout(2, |layout| {
        let (x, added) = (counting(layout, [2, 3], 0)?, counting(layout, [3, 4], 10)?);
        let indices = layout.from_slice(&[1, 0, 1, 1], [2, 2])?;
        let sums = x.scatter_add(&indices, &added, 0)?;
        assert_eq!(values(&sums)?, [0.0, 12.0, 2.0, 27.0, 19.0, 5.0]);
        Ok(())
    });
}
