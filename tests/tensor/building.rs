//! Making tensors, reading them and printing them.

use oarlock::{DType, Key, Partial, Replicate, Result, Shard};

use crate::support::{assert_fails, counting, in_every_layout, on_mesh, values};

#[test]
fn shards_are_cut_by_ceiling_and_later_axes_cut_the_pieces_of_earlier_ones() {
    let held = |sizes: &[usize], len| {
        on_mesh(sizes, |mesh| {
            mesh.place(vec![Shard(0); sizes.len()]).arange(len)?.local_to_vec::<i64>()
        })
    };
    assert_eq!(held(&[3], 4), [&[0, 1][..], &[2, 3], &[]]);
    assert_eq!(held(&[2, 2], 5), [&[0, 1][..], &[2], &[3], &[4]]);
}

#[test]
fn local_pieces_make_the_same_tensor_again() {
    in_every_layout(2, |layout| {
        let x = counting(layout, [5, 2], 0)?;
        let shape = Vec::from_iter(x.local_region().iter().map(|range| range.len()));
        let y = layout.from_local(&x.local_to_vec::<f64>()?, shape)?;
        assert_eq!((y.shape(), values(&y)?), (x.shape(), values(&x)?));
        Ok(())
    });
}

#[test]
fn pieces_that_do_not_fit_fail_on_every_rank_alike() {
    let messages = on_mesh(&[2], |mesh| {
        let (rank, rows) = (mesh.world().rank(), mesh.place([Shard(0)]));
        let (data, own) = ([0.0; 3], [rows.clone(), mesh.replicated()]);
        let errors = [
            assert_fails(rows.from_local(&data[..1 + 2 * rank], [1 + 2 * rank]), &["piece of [1]"]),
            assert_fails(rows.from_local(&data[..1 + rank], [1, 1 + rank]), &["rank 1 gave"]),
            assert_fails(rows.from_local(&data[..1 + rank], [1]), &["rank 1 gave 2 elements"]),
            assert_fails(rows.from_local(&data[..1], vec![1; 1 + rank]), &["dimensions"]),
            assert_fails(own[rank].from_local(&data, [3]), &["placements"]),
        ];
        let dtype = [DType::I32, DType::F32][rank];
        assert_fails(rows.map_local(&[], |it| it.layout().ones([1], dtype)), &["dtype"]);
        assert_eq!(rows.from_local(&[rank as i32], [1])?.to_vec::<i32>()?, [0, 1]);
        Ok(errors.map(|error| error.to_string()))
    });
    assert_eq!(messages[0], messages[1]);
}

#[test]
fn a_partial_scalar_reads_as_its_total() {
    on_mesh(&[3], |mesh| {
        let x = mesh.place([Partial]).from_local(&[1.0 + mesh.world().rank() as f64], [])?;
        assert_eq!(x.item::<f64>()?, 6.0);
        assert_eq!((&x + 1)?.item::<f64>()?, 7.0);
        assert_eq!(mesh.place([Partial]).scalar(5)?.item::<i32>()?, 5);
        Ok(())
    });
}

#[test]
fn random_values_depend_on_the_key_and_not_on_the_layout() {
    let draw = |layout: &oarlock::Layout, seed| -> Result<Vec<f64>> {
        let key = Key::new(seed);
        let mask = layout.ones([5, 7], DType::F32)?.dropout(0.5, key)?;
        let all = [layout.uniform(key, [5, 7])?, layout.normal(key, [5, 7])?, mask];
        Ok([values(&all[0])?, values(&all[1])?, values(&all[2])?].concat())
    };
    let [first, second] =
        [1, 2].map(|seed| on_mesh(&[1], |mesh| draw(&mesh.replicated(), seed)).remove(0));
    assert_ne!(first, second);
    in_every_layout(2, |layout| {
        assert_eq!(draw(layout, 1)?, first, "{layout}");
        Ok(())
    });
}

#[test]
fn a_permutation_has_each_index_once_and_favours_no_order() {
    on_mesh(&[3], |mesh| {
        for len in [0, 1, 2, 255, 256, 1000] {
            let mut order =
                mesh.place([Shard(0)]).permutation(Key::new(0), len)?.to_vec::<i64>()?;
            assert!(len < 3 || !order.is_sorted());
            order.sort_unstable();
            assert_eq!(order, Vec::from_iter(0..len as i64));
        }
        Ok(())
    });
    on_mesh(&[1], |mesh| {
        let mut counts = std::collections::BTreeMap::<Vec<i64>, usize>::new();
        for seed in 0..600 {
            *counts
                .entry(mesh.replicated().permutation(Key::new(seed), 3)?.to_vec()?)
                .or_default() += 1;
        }
        // 100 of each are due, with a standard deviation of 9.
        assert!(
            counts.len() == 6 && counts.values().all(|it| (64..136).contains(it)),
            "{counts:?}"
        );
        Ok(())
    });
}

#[test]
fn sums_of_small_integers_do_not_wrap() {
    on_mesh(&[2], |mesh| {
        let x = mesh.place([Shard(0)]).full([3], 200u8)?;
        assert_eq!((x.sum_all()?.dtype(), x.sum_all()?.item()?), (DType::I64, 600));
        assert_eq!(x.cumsum(0)?.to_vec::<i64>()?, [200, 400, 600]);
        Ok(())
    });
}

#[test]
fn one_rank_can_print_alone() {
    on_mesh(&[2], |mesh| {
        let x = counting(&mesh.place([Shard(0)]), [4, 2], 0)?;
        let (long, term) = (mesh.place([Replicate]).arange(100)?, x.sum_all()?);
        if mesh.world().rank() == 1 {
            assert_eq!(format!("{x:?}"), "f64[4, 2] as [Shard(0)] on a=2");
            let piece = "rank 1 holds [2..4, 0..2]\n[[4.00, 5.00],\n [6.00, 7.00]]";
            assert_eq!(format!("{x:.2}"), format!("{x:?}; {piece}"));
            assert_eq!(long.to_string(), format!("{long:?}\n[0, 1, 2, ..., 97, 98, 99]"));
            assert_eq!(term.to_string(), format!("{term:?}; rank 1 holds a term of []\n22.0"));
        }
        Ok(())
    });
}
