use oarlock::{DType, Layout, Result, Shard, grad};

use crate::support::{assert_fails, counting, in_every_layout, metered, on_mesh, place, values};

/// Rolls a row-major array on the host, one axis after another.
fn rolled(data: &[f64], shape: &[usize], shifts: [i64; 2], axes: [i64; 2]) -> Vec<f64> {
    let mut data = data.to_vec();
    for (shift, axis) in shifts.into_iter().zip(axes) {
        let dim = axis.rem_euclid(shape.len() as i64) as usize;
        let inner: usize = shape[dim + 1..].iter().product();
        for block in data.chunks_mut(shape[dim] * inner) {
            block.rotate_right(shift.rem_euclid(shape[dim] as i64) as usize * inner);
        }
    }
    data
}

/// Checks the result, its layout and, for floats, that a gradient rolls back.
fn check(
    layout: &Layout,
    dtype: DType,
    shape: &[usize],
    shifts: [i64; 2],
    axes: [i64; 2],
) -> Result<()> {
    let modulus = if dtype == DType::Bool { 2 } else { 29 };
    let data = Vec::from_iter(
        (0..shape.iter().product()).map(|it: usize| ((it + it / 7) % modulus) as f64),
    );
    let x = place(layout, shape, dtype, &data)?.requires_grad();
    let y = x.roll(shifts, axes)?;
    assert_eq!((y.dtype(), y.shape(), y.layout()), (dtype, x.shape(), x.layout()));
    assert_eq!(values(&y)?, rolled(&data, shape, shifts, axes), "{y:?}");
    if dtype.is_float() {
        let [dx] = grad(&(&y * y.detach())?.sum_all()?, [&x])?;
        assert_eq!(values(&dx)?, data, "{y:?}");
    }
    Ok(())
}

#[test]
fn shifts_larger_than_the_size_on_several_axes() {
    in_every_layout(3, |layout| check(layout, DType::F64, &[100, 4, 5], [101, -1], [0, -2]));
}

#[test]
fn negative_axes() {
    in_every_layout(3, |layout| check(layout, DType::F32, &[10, 5, 5], [8, -1], [-1, -2]));
}

#[test]
fn the_shifts_of_a_repeated_axis_add_up() {
    in_every_layout(2, |layout| {
        check(layout, DType::F32, &[11, 11], [1, 1], [-1, 1])?;
        check(layout, DType::F32, &[11, 11], [i64::MAX, i64::MAX], [0, 0])
    });
}

#[test]
fn every_dtype() {
    on_mesh(&[3], |mesh| {
        for &dtype in DType::ALL {
            check(&mesh.place([Shard(0)]), dtype, &[100, 4, 5], [101, -1], [0, -2])?;
            check(&mesh.place([Shard(1)]), dtype, &[100, 10, 5], [8, -1], [-1, -2])?;
            check(&mesh.place([Shard(1)]), dtype, &[11, 11], [1, 1], [-1, 1])?;
        }
        Ok(())
    });
}

#[test]
fn with_no_axis_the_tensor_rolls_as_if_flat() {
    in_every_layout(2, |layout| {
        let x = counting(layout, [3, 3], 1)?;
        assert_eq!(x.roll_flat(1)?.to_vec::<i32>()?, [9, 1, 2, 3, 4, 5, 6, 7, 8]);
        assert_eq!(x.roll_flat(-13)?.to_vec::<i32>()?, [5, 6, 7, 8, 9, 1, 2, 3, 4]);
        assert_eq!(x.roll(1, 0)?.to_vec::<i32>()?, [7, 8, 9, 1, 2, 3, 4, 5, 6]);
        assert_eq!(x.roll_flat(1)?.layout(), layout);
        let odd = x.cast(DType::I32)?.rem(2)?.cast(DType::Bool)?;
        assert_eq!(odd.roll_flat(1)?.to_vec::<i32>()?, [1, 1, 0, 1, 0, 1, 0, 1, 0]);
        assert_eq!(odd.roll(1, 0)?.to_vec::<i32>()?, [1, 0, 1, 1, 0, 1, 0, 1, 0]);
        Ok(())
    });
}

#[test]
fn shifts_as_a_tensor() {
    in_every_layout(2, |layout| {
        let x = counting(layout, [3, 3], 0)?;
        let halves = x.shape_of()?.floor_div(2)?;
        assert_eq!(x.roll_by(&halves, [0, 1])?.to_vec::<i32>()?, [8, 6, 7, 2, 0, 1, 5, 3, 4]);
        Ok(())
    });
}

#[test]
fn tensors_with_no_elements() {
    in_every_layout(2, |layout| {
        for shape in [&[0, 3][..], &[4, 0, 3]] {
            let x = counting(layout, shape, 0)?;
            for y in [x.roll_flat(1)?, x.roll(1, 0)?] {
                assert_eq!((y.shape(), y.layout(), values(&y)?), (x.shape(), layout, vec![]));
            }
        }
        Ok(())
    });
}

#[test]
fn rolling_by_one_row_sends_one_row_each_way() {
    on_mesh(&[2], |mesh| {
        let x = mesh.place([Shard(0)]).zeros([4096, 64], DType::F32)?.requires_grad();
        let (y, forward) = metered(mesh, || x.roll(1, 0))?;
        let (_, backward) = metered(mesh, || grad(&y.sum_of_squares()?, [&x]))?;
        assert_eq!((forward, backward), (64 * 4, 64 * 4));
        Ok(())
    });
}

#[test]
fn misuse() {
    on_mesh(&[2], |mesh| {
        let x = counting(&mesh.place([Shard(0)]), [3, 3], 0)?;
        assert_fails(x.roll(1, 10), &["roll", "axis 10", "f64[3, 3]"]);
        assert_fails(x.roll([1, 2], 0), &["roll", "[1, 2]", "f64[3, 3]"]);
        assert_fails(x.roll_by(&x.shape_of()?, 0), &["roll_by", "[3, 3] do not pair"]);
        assert_fails(x.roll_by(&x, [0, 1]), &["roll_by", "integer"]);
        Ok(())
    });
}
