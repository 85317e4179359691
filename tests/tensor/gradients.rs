use oarlock::{DType, Replicate, Result, Shard, Tensor, grad, value_and_grad};

use crate::support::{counting, in_every_layout, metered, on_mesh, values};

#[test]
fn a_gradient_lies_as_its_tensor_does_and_is_zero_if_unused() {
    on_mesh(&[2, 2], |mesh| {
        let x = counting(&mesh.place([Shard(0), Replicate]), [3, 2], 0)?.requires_grad();
        let w = counting(&mesh.place([Replicate, Shard(1)]), [2, 3], 0)?.requires_grad();
        let unused = counting(&mesh.place([Shard(0), Shard(0)]), [3], 0)?.requires_grad();
        let loss = (x.matmul(&w)?.sum_all()? + unused.detach().sum_all())?;
        let [dx, dw, zeros] = grad(&loss, [&x, &w, &unused])?;
        assert_eq!(
            [dx.layout(), dw.layout(), zeros.layout()],
            [x.layout(), w.layout(), unused.layout()]
        );
        assert_eq!(dx.to_vec::<i32>()?, [3, 12, 3, 12, 3, 12]);
        assert_eq!(dw.to_vec::<i32>()?, [6, 6, 6, 9, 9, 9]);
        assert_eq!(zeros.to_vec::<i32>()?, [0; 3]);
        Ok(())
    });
}

#[test]
fn ties_share_a_gradient_and_kinks_have_none() {
    in_every_layout(1, |layout| {
        let x = (counting(layout, [5], 0)? - 2)?.requires_grad();
        let slope = |y: Result<Tensor>| values(&grad(&y?.sum_all()?, [&x])?[0]);
        assert_eq!(slope(x.abs()?.max_all())?, [-0.5, 0.0, 0.0, 0.0, 0.5]);
        assert_eq!(slope(x.maximum(1))?, [0.0, 0.0, 0.0, 0.5, 1.0]);
        assert_eq!(slope(x.abs()? + x.relu())?, [-1.0, -1.0, 0.0, 2.0, 2.0]);
        Ok(())
    });
}

#[test]
fn value_and_grad_nests() {
    in_every_layout(1, |layout| {
        let cubes = |x: &Tensor| ((x * x)? * x)?.sum_all();
        let (slopes, curvature) =
            value_and_grad(&counting(layout, [3], 1)?, |x| value_and_grad(x, cubes)?.1.sum_all())?;
        assert_eq!((slopes.item::<f64>()?, values(&curvature)?), (42.0, vec![6.0, 12.0, 18.0]));
        Ok(())
    });
}

#[test]
fn a_weight_used_many_times_has_its_gradient_summed_once() {
    on_mesh(&[2], |mesh| {
        let x = counting(&mesh.place([Shard(0)]), [4, 3], 0)?;
        let w = counting(&mesh.replicated(), [3, 3], 0)?;
        let thrice = |w: &Tensor| x.matmul(w)?.matmul(w)?.matmul(w)?.sum_all();
        let (_, table) = mesh.world().explain(|| value_and_grad(&w, thrice))?;
        assert_eq!((table.transfers().len(), table.bytes()), (1, 9 * 8), "{table}");
        Ok(())
    });
}

#[test]
fn a_parameter_is_gathered_for_each_use_and_its_gradient_comes_back_as_stored() {
    on_mesh(&[2], |mesh| {
        let x = counting(&mesh.place([Shard(0)]), [2, 4], 0)?.cast(DType::BF16)?;
        let w = counting(&mesh.place([Shard(0)]), [4, 2], 0)?.cast(DType::F32)?;
        let loss = |(x, w): &(Tensor, Tensor)| {
            x.matmul(&w.computed_as(DType::BF16, [Replicate])?)?.cast(DType::F32)?.sum_all()
        };
        let step = || mesh.world().strict(|| value_and_grad(&(x.clone(), w.clone()), loss));
        let ((_, (_, dw)), received) = metered(mesh, step)?;
        assert_eq!((dw.dtype(), dw.layout()), (DType::F32, w.layout()));
        assert_eq!(dw.to_vec::<i32>()?, [4, 4, 6, 6, 8, 8, 10, 10]);
        // Half the weight in bf16, forward and backward, then half its gradient in f32.
        assert_eq!(received, 2 * 4 * 2 + 4 * 4);
        Ok(())
    });
}

#[test]
fn value_and_grad_leaves_nothing_of_the_forward_pass() {
    on_mesh(&[1], |mesh| {
        const BYTES: usize = 8 * 10_000;
        let x = mesh.replicated().full([10_000], 0.5)?;
        let chain = |x: &Tensor| (0..20).try_fold(x.clone(), |x, _| x.sin())?.sum_all();
        let _results = value_and_grad(&x, chain)?;
        let memory = mesh.world().memory_use();
        assert!(memory.live_bytes < 3 * BYTES && memory.peak_bytes < 24 * BYTES, "{memory:?}");
        Ok(())
    });
}

#[test]
fn a_chain_of_100_000_ops_is_differentiated_and_dropped() {
    on_mesh(&[1], |mesh| {
        let x = mesh.replicated().scalar(1.0)?.requires_grad();
        let y = (0..100_000).try_fold(x.clone(), |y, _| y + &x)?;
        assert_eq!(grad(&y, [&x])?[0].item::<f64>()?, 100_001.0);
        drop(y);
        assert!(mesh.world().memory_use().live_bytes < 100);
        Ok(())
    });
}
