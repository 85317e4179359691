use oarlock::{
    DType, Layout, Partial, Ragged, Replicate, Result, Shard, Tensor, concat, concat_by, grad,
};

use crate::support::{
    assert_close, assert_fails, counting, in_every_layout, metered, on_mesh, place, values,
};

/// Joins row-major arrays on the host: for each index before `dim`, a run from each in turn.
fn joined(parts: &[Vec<f64>], shapes: &[&[usize]], dim: usize) -> Vec<f64> {
    let run = |index: usize, part: usize| {
        let length: usize = shapes[part][dim..].iter().product();
        parts[part][index * length..][..length].to_vec()
    };
    let outer = 0..shapes[0][..dim].iter().product();
    outer.flat_map(|index| (0..parts.len()).flat_map(move |part| run(index, part))).collect()
}

/// Checks the result, its layout and, for floats, that each part gets its own share of a gradient.
fn check(layout: &Layout, dtype: DType, shapes: &[&[usize]], axis: isize) -> Result<()> {
    let dim = axis.rem_euclid(shapes[0].len() as isize) as usize;
    let modulus = if dtype == DType::Bool { 2 } else { 29 };
    let numbered = |(part, shape): (usize, &&[usize])| {
        Vec::from_iter(
            (0..shape.iter().product())
                .map(|it: usize| ((it + it / 3 + 7 * part) % modulus) as f64),
        )
    };
    let data = Vec::from_iter(shapes.iter().enumerate().map(numbered));
    let placed = |(shape, data): (&&[usize], &Vec<f64>)| {
        Ok(place(layout, shape, dtype, data)?.requires_grad())
    };
    let parts = shapes.iter().zip(&data).map(placed).collect::<Result<Vec<_>>>()?;
    let parts = Vec::from_iter(&parts);

    let y = concat(&parts, axis)?;
    let mut shape = shapes[0].to_vec();
    shape[dim] = shapes.iter().map(|it| it[dim]).sum();
    assert_eq!((y.dtype(), &**y.shape(), y.layout()), (dtype, &*shape, parts[0].layout()));
    assert_eq!(values(&y)?, joined(&data, shapes, dim), "{y:?}");
    if dtype.is_float() {
        let gradients = (&y * y.detach())?.sum_all()?.gradients(&parts)?;
        assert_eq!(gradients.iter().map(values).collect::<Result<Vec<_>>>()?, data, "{y:?}");
    }
    Ok(())
}

const UNEQUAL: [&[usize]; 3] = [&[5, 1, 4, 5], &[5, 2, 4, 5], &[5, 3, 4, 5]];

#[test]
fn parts_of_unequal_and_equal_sizes() {
    in_every_layout(4, |layout| {
        check(layout, DType::F64, &UNEQUAL, 1)?;
        check(layout, DType::F64, &[&[2, 3, 4, 5][..]; 3], 1)
    });
}

#[test]
fn every_dtype() {
    on_mesh(&[3], |mesh| {
        for placement in [Shard(0), Shard(1), Replicate] {
            for &dtype in DType::ALL {
                check(&mesh.place([placement]), dtype, &UNEQUAL, 1)?;
            }
        }
        Ok(())
    });
}

#[test]
fn negative_axes() {
    in_every_layout(2, |layout| {
        check(layout, DType::F64, &UNEQUAL, -3)?;
        check(layout, DType::I64, &[&[2, 3], &[2, 3], &[2, 2]], -1)
    });
}

#[test]
fn parts_and_results_with_no_elements() {
    in_every_layout(2, |layout| {
        check(layout, DType::F64, &[&[2, 3, 4, 5], &[2, 3, 4, 5], &[0, 3, 4, 5]], 0)?;
        check(layout, DType::F64, &[&[5, 1, 4, 5], &[5, 0, 4, 5], &[5, 3, 4, 5]], 1)?;
        check(layout, DType::F64, &[&[2, 0, 4, 5], &[2, 3, 4, 5], &[2, 3, 4, 5]], 1)?;
        check(layout, DType::F64, &[&[2, 0, 1, 5], &[2, 0, 2, 5], &[2, 0, 4, 5]], 2)?;
        check(layout, DType::F64, &[&[0, 1, 2, 3][..]; 3], 2)?;
        check(layout, DType::F64, &[&[0, 0, 0, 0][..]; 3], 2)
    });
}

#[test]
fn hundreds_of_parts() {
    let shapes = Vec::from_iter([&[1, 2][..], &[0, 2], &[4, 2]].into_iter().cycle().take(600));
    on_mesh(&[3], |mesh| check(&mesh.place([Shard(0)]), DType::F32, &shapes, 0));
}

#[test]
fn a_large_feature_map_stays_sharded_by_channel() {
    on_mesh(&[2], |mesh| {
        let by_channel = mesh.place([Shard(1)]);
        let part = |first: i32, channels: usize| {
            let numbers = (mesh.place([Shard(0)]).arange(channels)? + first)?.cast(DType::F32)?;
            by_channel.zeros([1, channels, 170, 256], DType::F32)? + numbers.reshape([-1, 1, 1])
        };
        let parts = [part(0, 256)?, part(256, 128)?, part(384, 128)?];
        let (y, received) = metered(mesh, || concat(&parts.each_ref(), 1))?;
        assert_eq!((&**y.shape(), y.layout()), (&[1, 512, 170, 256][..], &by_channel));
        assert_eq!(received, 128 * 170 * 256 * 4);
        let channels = Vec::from_iter((0..512).map(f64::from));
        assert_eq!(values(&y.min([0, 2, 3])?)?, channels);
        assert_eq!(values(&y.max([0, 2, 3])?)?, channels);
        Ok(())
    });
}

#[test]
fn parts_sharded_off_the_axis_need_no_transfer() {
    on_mesh(&[2], |mesh| {
        let part = |rows| {
            Ok(counting(&mesh.place([Shard(2)]), [rows, 4, 4], 0)?.requires_grad()) as Result<_>
        };
        let parts = [part(16)?, part(64)?, part(16)?];
        let gradients = mesh.world().strict(|| {
            let y = concat(&parts.each_ref(), 0)?;
            assert_eq!(y.placements(), [Shard(2)]);
            grad(&y.sum_of_squares()?, parts.each_ref())
        })?;
        assert_eq!(mesh.world().bytes_received(), 0);
        for (gradient, part) in gradients.iter().zip(&parts) {
            assert_eq!(
                (gradient.layout(), values(gradient)?),
                (part.layout(), values(&(part * 2)?)?)
            );
        }
        Ok(())
    });
}

#[test]
fn parts_with_different_placements() {
    on_mesh(&[3], |mesh| {
        let part = |placement, first| counting(&mesh.place([placement]), [4, 3], first);
        let parts =
            [part(Shard(0), 0)?, part(Replicate, 12)?, part(Shard(1), 24)?, part(Partial, 36)?];
        let y = concat(&parts.each_ref(), 0)?;
        assert!(matches!(y.placements(), [Shard(_)]));
        assert_eq!(values(&y)?, Vec::from_iter((0..48).map(f64::from)));
        Ok(())
    });
}

#[test]
fn the_axis_as_a_tensor() {
    in_every_layout(2, |layout| {
        let (x, y) = (counting(layout, [2, 1, 2, 1], 0)?, counting(layout, [2, 2, 2, 1], 4)?);
        let by_rank = layout.mesh().place(vec![Shard(0); layout.placements().len()]);
        for axis in [by_rank.full([1], 1i32)?, by_rank.full([1], 1i64)?, by_rank.full([1], -3i64)?]
        {
            assert_eq!(
                concat_by(&[&x, &y], &axis)?.to_vec::<i32>()?,
                [0, 1, 4, 5, 6, 7, 2, 3, 8, 9, 10, 11]
            );
        }
        Ok(())
    });
}

#[test]
fn ragged_sequences_keep_their_lengths() {
    in_every_layout(1, |layout| {
        let part = |first| Ragged::new(&counting(layout, [100], first)?.requires_grad(), [20, 80]);
        let parts = [part(0)?, part(100)?, part(200)?];
        let all = Ragged::concat(&parts.each_ref())?;
        assert_eq!(all.lengths(), [20, 80, 20, 80, 20, 80]);
        assert_eq!(values(all.values())?, Vec::from_iter((0..300).map(f64::from)));
        let [gradient] = grad(&all.values().sum_of_squares()?, [parts[1].values()])?;
        assert_eq!(values(&gradient)?, values(&(parts[1].values() * 2)?)?);
        assert_fails(Ragged::new(all.values(), [20, 80]), &["[20, 80] do not add up to 300"]);
        Ok(())
    });
}

#[test]
fn the_result_goes_into_an_existing_tensor_with_its_gradients() {
    in_every_layout(3, |layout| {
        let part = || Ok(counting(layout, [2, 3, 4], 0)?.requires_grad()) as Result<_>;
        let parts = [part()?, part()?, part()?];
        let home = layout.mesh().place(vec![Shard(2); layout.placements().len()]);
        let mut out = home.ones([2, 3, 12], DType::F64)?.requires_grad();
        out.assign(concat(&parts.each_ref(), -1))?;
        assert_eq!(
            (out.layout(), values(&out)?),
            (&home, values(&concat(&parts.each_ref(), -1)?)?)
        );
        for gradient in grad(&out.mean_all()?, parts.each_ref())? {
            assert_eq!(values(&gradient)?, [1.0 / 72.0; 24]);
        }
        Ok(())
    });
}

#[test]
fn second_and_third_gradients() {
    in_every_layout(2, |layout| {
        let x = counting(layout, [2, 3, 4], 0)?.requires_grad();
        let y = counting(layout, [2, 3, 4], 24)?.requires_grad();
        let mut derivative = concat(&[&x, &y], 1)?.pow(4)?;
        for (factor, power) in [(4.0, 3), (12.0, 2), (24.0, 1)] {
            derivative = concat(&grad(&derivative.sum_all()?, [&x, &y])?.each_ref(), 0)?;
            let wanted = Vec::from_iter((0..48).map(|it| factor * f64::from(it).powi(power)));
            assert_close(&values(&derivative)?, &wanted, 1e-14, layout);
        }
        Ok(())
    });
}

#[test]
fn misuse() {
    on_mesh(&[2], |mesh| {
        let zeros = |shape: &[usize], dtype| mesh.place([Shard(0)]).zeros(shape, dtype);
        let (x, half) = (zeros(&[2, 4], DType::F32)?, zeros(&[2, 4], DType::F16)?);
        let (wide, deep) = (zeros(&[2, 5], DType::F32)?, zeros(&[2, 4, 1], DType::F32)?);
        let (float, two) = (mesh.replicated().scalar(3.2)?, mesh.replicated().scalar(2)?);
        let none: [&Tensor; 0] = [];
        assert_fails(concat(&none, 0), &["concat", "no tensors"]);
        assert_fails(concat(&[&x, &half], 0), &["concat", "f32[2, 4]", "f16[2, 4]"]);
        assert_fails(concat(&[&x, &wide], 0), &["concat", "[2, 4] and [2, 5]"]);
        assert_fails(concat(&[&x, &deep], 0), &["concat", "[2, 4] and [2, 4, 1]"]);
        assert_fails(concat(&[&x, &x], 2), &["concat", "axis 2", "f32[2, 4]"]);
        assert_fails(concat_by(&[&x, &x], &float), &["concat_by", "one integer"]);
        assert_fails(concat_by(&[&x, &x], &two), &["concat_by", "axis 2"]);
        Ok(())
    });
}
