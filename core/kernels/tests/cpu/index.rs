use oarlock_kernels::{Array, DType, Device, Fault, Window};

use crate::support::*;

/// Gathers `m` along the middle of `shape`, and adds as many back, with indices from -20 to 20.
fn check(device: &Device, dtype: DType, shape: [usize; 3], m: usize, layout: usize) {
    let (window, picked) = (Window { start: 3, total: 18, tag: 9 }, [shape[0], m, shape[2]]);
    let source = layouts(device, dtype, &shape, 1).remove(layout);
    let terms = layouts(device, dtype, &picked, 2).remove(layout);
    let chosen = layouts(device, DType::I64, &picked, 3).remove(4 - layout);
    let (elements, addends, choices) = (values(&source), values(&terms), values(&chosen));
    let (mut gathered, mut sums) = (vec![0.0; chosen.len()], elements.clone());
    for (at, index) in indices(&picked).enumerate() {
        if (3.0..3.0 + shape[1] as f64).contains(&choices[at]) {
            let target = position(&[index[0], choices[at] as usize - 3, index[2]], &shape);
            gathered[at] = elements[target];
            sums[target] += addends[at];
        }
    }
    let first_bad = choices.iter().find(|&choice| !(0.0..18.0).contains(choice));
    let fault = first_bad.map(|&value| Fault { tag: 9, value: value as i64 });
    assert_eq!(values(&source.gather(1, &chosen, window).unwrap()), gathered);
    assert_eq!(device.take_fault().unwrap(), fault);
    if dtype != DType::Bool {
        let result = source.scatter_add(1, &chosen, &terms, window).unwrap();
        assert_close(&result, &sums, m as f64, "scatter_add");
        assert_eq!(device.take_fault().unwrap(), fault.filter(|_| !result.is_empty()));
    }
}

#[test]
fn gather_and_scatter_match_on_every_dtype_and_layout() {
    let cases = [([2, 11, 5], 23), ([3, 11, 1], 9), ([2, 0, 3], 4), ([2, 5, 3], 0)];
    for (&dtype, (shape, m)) in DType::ALL.iter().flat_map(|dtype| cases.map(|case| (dtype, case)))
    {
        (0..5).for_each(|layout| check(&cpu(), dtype, shape, m, layout));
    }
    for (device, layout) in on_devices(&[0, 4]) {
        check(&device, DType::F32, [2, 11, 1100], 61, layout);
        check(&device, DType::F32, [23, 11, 1], 2100, layout);
    }
}

#[test]
fn an_index_held_elsewhere_is_no_fault() {
    let x = array(&cpu(), DType::F32, &[5.0, 6.0], &[2]);
    let chosen = Array::from_slice(x.device(), &[0i64, 3, 2, 4], &[4]).unwrap();
    let gathered = x.gather(0, &chosen, Window { start: 2, total: 5, tag: 0 }).unwrap();
    assert_eq!(values(&gathered), [0.0, 6.0, 5.0, 0.0]);
    assert_eq!(x.device().take_fault().unwrap(), None);
}
