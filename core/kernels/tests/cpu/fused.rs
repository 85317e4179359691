use oarlock_kernels::{AdamW, Array, DType, Norm, Reduction, Update};

use crate::support::*;

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let len = values.len();
    values.sum::<f64>() / len as f64
}

fn check_norm(norm: Norm, x: &Array) {
    let (rows, width) = (x.shape()[0], x.shape()[1]);
    let dtype = if width % 2 == 0 { DType::F32 } else { x.dtype() };
    let [weight, bias] = [2, 3].map(|seed| sample(x.device(), dtype, &[width], seed));
    let (dy, bias) = (sample(x.device(), x.dtype(), x.shape(), 4), norm.centered.then_some(&bias));
    let (w, b) = (values(&weight), bias.map_or(vec![0.0; width], values));
    let (mut y, mut dx, mut dw, mut db) = (vec![], vec![], vec![0.0; width], vec![0.0; width]);
    let centered = f64::from(norm.centered);
    for (x, dy) in values(x).chunks(width).zip(values(&dy).chunks(width)) {
        let center = centered * mean(x.iter().copied());
        let deviation = (mean(x.iter().map(|x| (x - center).powi(2))) + norm.eps).sqrt();
        let unit = |i: usize| (x[i] - center) / deviation;
        let shift = centered * mean((0..width).map(|i| dy[i] * w[i]));
        let slope = mean((0..width).map(|i| dy[i] * w[i] * unit(i)));
        for i in 0..width {
            y.push(unit(i) * w[i] + b[i]);
            dx.push((dy[i] * w[i] - shift - unit(i) * slope) / deviation);
            dw[i] += dy[i] * unit(i);
            db[i] += dy[i];
        }
    }
    assert_close(&x.norm(norm, &weight, bias).unwrap(), &y, 8.0, "norm");
    let grads = x.norm_grad(norm, &weight, &dy, None).unwrap();
    for (grad, expected) in grads.iter().zip([dx, dw, db]) {
        assert_close(grad, &expected, 8.0 + rows as f64, "the gradient of a norm");
    }
}

#[test]
fn norms_and_their_gradients_match() {
    for (device, shape) in on_devices(&[[0, 4], [3, 1], [5, 37], [3, 1100], [401, 250]]) {
        for (dtype, centered) in FUSABLE.into_iter().flat_map(|d| [(d, true), (d, false)]) {
            let x = sample(&device, dtype, &[shape[1], shape[0]], 1).permute(&[1, 0]).unwrap();
            check_norm(Norm { centered, eps: 0.01 }, &x);
        }
    }
}

#[test]
fn the_gradient_of_cross_entropy_matches() {
    for (device, [rows, classes]) in on_devices(&[[0, 3], [4, 1], [5, 37], [33, 2100]]) {
        let labels: Vec<i64> = (0..rows as i64).map(|row| row * row * 2 - 1).collect();
        let label_array = Array::from_slice(&device, &labels, &[rows]).unwrap();
        let scales = sample(&device, DType::F32, &[rows], 2);
        let cases = FUSABLE.map(|dtype| layouts(&device, dtype, &[rows, classes], 1));
        for logits in cases.into_iter().flatten() {
            let log_sums = logits.cast(DType::F64).unwrap().reduce(Reduction::LogSumExp, &[1]);
            let (log_sums, normalizers) = (log_sums.unwrap(), logits.normalizers().unwrap());
            let (x, sums, factors) = (values(&logits), values(&log_sums), values(&scales));
            let slope = |at: usize| {
                let (row, class) = (at / classes, (at % classes + 7) as i64);
                ((x[at] - sums[row]).exp() - f64::from(class == labels[row])) * factors[row]
            };
            let expected: Vec<f64> = (0..x.len()).map(slope).collect();
            let grad =
                |x: Array| x.cross_entropy_grad(7, &label_array, &normalizers, &scales).unwrap();
            assert_close(&grad(logits.clone()), &expected, 2.0, "shared logits");
            assert_close(&grad(logits), &expected, 2.0, "logits in place");
        }
    }
}

#[test]
fn adamw_matches_over_several_steps() {
    for (device, len) in on_devices(&[0, 37, 100_003]) {
        let zeros = Array::zeros(&device, DType::F32, &[len]).unwrap();
        let mut state = [sample(&device, DType::F32, &[len], 0), zeros.clone(), zeros];
        let [mut p, mut m, mut v] = state.each_ref().map(values);
        for step in 1..4 {
            let grad = sample(&device, DType::F32, &[len], step);
            for (i, g) in values(&grad).into_iter().map(|g| 0.5 * g).enumerate() {
                (m[i], v[i]) = (0.9 * m[i] + 0.1 * g, 0.95 * v[i] + 0.05 * g * g);
                let [first, second] = [0.9f64, 0.95].map(|beta| 1.0 - beta.powi(step as i32));
                p[i] = p[i] * 0.98 - 0.1 * (m[i] / first) / ((v[i] / second).sqrt() + 1e-3);
            }
            let adamw = AdamW { lr: 0.1, betas: [0.9, 0.95], eps: 1e-3, weight_decay: 0.2 };
            let [scale, count] = [(DType::F32, 0.5), (DType::I64, step as f64)]
                .map(|(dtype, value)| array(&device, dtype, &[value], &[]));
            let update = Update { step: adamw, gradient: grad, scale, count, state };
            state = Update::apply(vec![update]).unwrap().remove(0);
        }
        for (array, expected) in state.iter().zip([p, m, v]) {
            assert_close(array, &expected, 4.0, "AdamW");
        }
    }
}
