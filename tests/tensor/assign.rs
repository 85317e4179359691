use oarlock::{DType, Shard, grad};

use crate::support::{assert_fails, counting, in_every_layout, on_mesh, values};

#[test]
fn a_slice_takes_the_value_and_its_gradient() {
    in_every_layout(2, |layout| {
        let old = counting(layout, [4, 2], 0)?.requires_grad();
        let row = counting(&layout.mesh().replicated(), [2], 10)?.requires_grad();
        let mut x = old.clone();
        x.assign_slice(0, -3..-1, &row)?;
        x.assign_slice(0, ..1, 7)?;
        assert_eq!((x.layout(), x.to_vec::<i32>()?), (layout, vec![7, 7, 10, 11, 10, 11, 6, 7]));
        assert_eq!(old.to_vec::<i32>()?, [0, 1, 2, 3, 4, 5, 6, 7]);

        let [d_old, d_row] = grad(&x.sum_of_squares()?, [&old, &row])?;
        assert_eq!(d_old.to_vec::<i32>()?, [0, 0, 0, 0, 0, 0, 12, 14]);
        assert_eq!(d_row.to_vec::<i32>()?, [40, 44]);
        Ok(())
    });
}

#[test]
fn earlier_ops_keep_the_values_that_their_gradients_need() {
    on_mesh(&[2], |mesh| {
        let x = counting(&mesh.place([Shard(0)]), [3], 1)?.requires_grad();
        let mut y = (&x * 1)?;
        let loss = y.sum_of_squares()?;
        y.assign_slice(0, .., 0)?;
        assert_eq!(values(&grad(&loss, [&x])?[0])?, [2.0, 4.0, 6.0]);
        Ok(())
    });
}

#[test]
fn a_parameter_still_has_gradients_after_an_update() {
    on_mesh(&[2], |mesh| {
        let mut w = counting(&mesh.place([Shard(0)]), [3], 1)?.requires_grad();
        for _ in 0..2 {
            let [dw] = grad(&w.sum_of_squares()?, [&w])?;
            w.assign(w.detach() - dw.detach() * 0.25)?;
        }
        assert_eq!(values(&w)?, [0.25, 0.5, 0.75]);
        Ok(())
    });
}

#[test]
fn a_slice_is_written_in_place() {
    on_mesh(&[2], |mesh| {
        let mut x = mesh.place([Shard(0)]).zeros([1000, 100], DType::F32)?;
        let before = mesh.world().memory_use().peak_bytes;
        x.assign_slice(0, 498..503, 1)?;
        assert!(mesh.world().memory_use().peak_bytes < before + before / 10);
        assert_eq!(x.sum_all()?.item::<f32>()?, 500.0);
        Ok(())
    });
}

#[test]
fn a_failed_assignment_changes_nothing() {
    on_mesh(&[2], |mesh| {
        let mut x = counting(&mesh.place([Shard(0)]), [4], 0)?;
        let (y, ints) = (counting(x.layout(), [2], 8)?, x.cast(DType::I32)?);
        assert_fails(x.assign(&y), &["assign", "f64[4]", "f64[2]"]);
        assert_fails(x.assign(&ints), &["assign", "f64[4]", "i32[4]"]);
        assert_fails(x.assign_slice(0, 1.., &y), &["assign_slice", "f64[4]", "f64[2]"]);
        assert_fails(x.assign_slice(1, .., &y), &["assign_slice", "axis 1"]);
        assert_fails(mesh.world().strict(|| x.assign_slice(0, 2.., &y)), &["strict"]);
        assert_eq!(values(&x)?, [0.0, 1.0, 2.0, 3.0]);
        Ok(())
    });
}
