use oarlock_kernels::{Array, DType, Device};

/// Small whole numbers, whose sums are exact in any order.
fn numbers(on: &Device, shape: &[usize], seed: usize) -> Array {
    let count = shape.iter().product();
    let all = Vec::from_iter((0..count).map(|at: usize| ((at * at + seed) % 7) as f32 - 3.0));
    Array::from_slice(on, &all, shape).unwrap()
}

#[test]
fn threads_share_groups_of_any_sizes() {
    let (sizes, k, m) = ([3, 0, 400, 1, 0, 97], 70, 110);
    let n = sizes.iter().sum();
    for threads in [1, 2, 5] {
        let on = &Device::cpu(threads).unwrap();
        let (rows, others) = (numbers(on, &[n, k], 0), numbers(on, &[n, m], 1));
        let matrices = numbers(on, &[sizes.len(), m, k], 2).permute(&[0, 2, 1]).unwrap();
        let (mut products, mut outers, mut start) = (Vec::new(), Vec::new(), 0);
        for (group, size) in sizes.into_iter().enumerate() {
            let part = |x: &Array| {
                x.narrow(0, start..start + size).unwrap().reshape(&[1, size, x.shape()[1]]).unwrap()
            };
            let product = |a: Array, b: Array| a.matmul(&b, None).unwrap().to_vec::<f32>().unwrap();
            products.extend(product(part(&rows), matrices.narrow(0, group..group + 1).unwrap()));
            outers.extend(product(part(&rows).permute(&[0, 2, 1]).unwrap(), part(&others)));
            start += size;
        }
        let values = |x: oarlock_kernels::Result<Array>| x.unwrap().to_vec::<f32>().unwrap();
        assert!(values(rows.grouped_matmul(&matrices, &sizes, None)) == products);
        let sums = values(rows.grouped_matmul(&matrices, &sizes, Some(others.clone())));
        let terms = products.iter().zip(values(Ok(others.clone())));
        assert!(sums == Vec::from_iter(terms.map(|(product, addend)| product + addend)));
        assert!(values(rows.grouped_outer(&others, &sizes, rows.dtype())) == outers);
        assert!(rows.grouped_outer(&others, &sizes[1..], rows.dtype()).is_err());
    }
}

#[test]
fn rows_are_added_before_they_are_rounded() {
    let on = &Device::cpu(1).unwrap();
    let rows = Array::from_slice(on, &[256f32, 0.5, 1., 2., 1., 4.], &[3, 2]).unwrap();
    let indices = Array::from_slice(on, &[0i64, 1, 2, 2, -1, 3, -1, -1, -1], &[3, 3]).unwrap();
    let sums = rows.cast(DType::BF16).unwrap().sum_rows(&indices).unwrap();
    assert_eq!(sums.to_vec::<f32>().unwrap(), [258., 6.5, 1., 4., 0., 0.]);
}
