//! Numbers at the ends of their dtypes, where `tests/cases/extremes.jsonl` cannot go.

use oarlock::{CustomOp, DType, Key, Partial, Replicate, Shard, Tensor, compile, value_and_grad};

use crate::support::{metered, on_mesh, values};

const INFINITY: f64 = f64::INFINITY;

#[test]
fn a_partial_product_moves_nothing_unless_a_term_overflows() {
    on_mesh(&[2, 2], |mesh| {
        let (world, by_columns) = (mesh.world(), mesh.place([Replicate, Shard(0)]));
        let terms = mesh.place([Shard(0), Shard(1)]).from_slice(&[3.0, 5.0, -1.0, -6.0], [2, 2])?;
        let sums = terms.sum(0)?;
        // The infinity is on the ranks of one column alone.
        for (factors, wanted) in [([4.0, 8.0], [8.0, -8.0]), ([4.0, INFINITY], [8.0, -INFINITY])] {
            let (moves, factors) =
                (factors[1].is_infinite(), by_columns.from_slice(&factors, [2])?);
            let product = || world.explain(|| world.strict(|| &sums * &factors));
            let ((product, table), received) = metered(mesh, product)?;
            assert_eq!(product.placements(), [Partial, Shard(0)]);
            assert_eq!(values(&product)?, wanted);
            assert_eq!((table.transfers().len(), table.bytes()), (moves.into(), received));
        }
        Ok(())
    });
}

#[test]
fn a_partial_sum_times_zero_has_the_sign_of_the_sum() {
    on_mesh(&[2], |mesh| {
        let sum = mesh.place([Shard(0)]).from_slice(&[3.0, -5.0], [2])?.sum_all()?;
        for zero in [(&sum * 0.0)?, (&sum / INFINITY)?] {
            assert_eq!(values(&(1.0 / zero)?)?, [-INFINITY]);
        }
        Ok(())
    });
}

#[test]
fn dropout_and_custom_ops_do_not_overflow_term_by_term() {
    on_mesh(&[2], |mesh| {
        let term = [40000.0, -39936.0][mesh.world().rank()];
        let partial = mesh.place([Partial]);
        let x = partial.from_local(&[oarlock::f16::from_f32(term); 8], [8])?;
        let whole = x.reshard([Replicate])?;
        let dropped = values(&x.dropout(0.5, Key::new(0))?)?;
        assert_eq!(dropped, values(&whole.dropout(0.5, Key::new(0))?)?);
        assert!(dropped.contains(&128.0));

        let times_infinity = CustomOp::new("scale", "i->i", |x| &x[0] * INFINITY).linear_in([0]);
        assert_eq!(values(&times_infinity.apply(&[&x.cast(DType::F32)?])?)?, [INFINITY; 8]);
        Ok(())
    });
}

#[test]
fn a_count_beside_f16_does_not_overflow() {
    const COUNT: usize = 1 << 17;
    on_mesh(&[2], |mesh| {
        let x = mesh.place([Shard(0)]).full([COUNT], oarlock::f16::from_f32(256.0))?;
        let function = |x: Tensor| {
            let share = (((&x / x.dim(0)?)? * 2.0)? * &x)?.max_all()?;
            let (_, slope) = value_and_grad(&x, |x| x.mean_all()? * 128.0)?;
            Ok([share, x.mean_all()?, slope.max_all()?])
        };
        let unsized_function = compile(function).with_unknown_size("", 0);
        for results in
            [function(x.clone())?, compile(function).call(x.clone())?, unsized_function.call(x)?]
        {
            let results = results.map(|it| it.item::<f64>().unwrap());
            assert_eq!(results, [1.0, 256.0, 1.0 / 1024.0]);
        }
        Ok(())
    });
}

#[test]
fn a_fill_that_overflows_is_infinite() {
    on_mesh(&[2], |mesh| {
        let mut x = mesh.place([Shard(0)]).ones([2], DType::F16)?;
        x.assign_slice(0, ..1, 65504)?;
        assert_eq!(values(&x.pad(0, 1, 0, -1e9)?)?, [-INFINITY, 65504.0, 1.0]);
        Ok(())
    });
}
