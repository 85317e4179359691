//! What a graph joins into one kernel gives the results of the ops one by one.

use oarlock::nn::Rotary;
use oarlock::optim::global_norm;
use oarlock::{
    DType, Key, Layout, Mesh, Replicate, Result, Routing, Shard, Tensor, compile, value_and_grad,
};

use crate::support::{Draw, assert_close, on_mesh, values};

const SHAPE: [usize; 3] = [3, 5, 4];

fn normal(layout: &Layout, shape: &[usize], dtype: DType, seed: u64) -> Result<Tensor> {
    layout.normal(Key::new(seed), shape)?.cast(dtype)
}

/// A program drawn from a seed, in which any value may feed any later op. It returns some of them.
fn program(seed: u64, [x, y, row]: &[Tensor; 3]) -> Result<Vec<Tensor>> {
    let (mut draw, mut made) = (Draw(Key::new(seed)), vec![x.clone(), y.clone()]);
    for step in 0..draw.size(1..=40) {
        let mut pick =
            |reach: usize| made[made.len() - draw.size(1..=reach.min(made.len()))].clone();
        let (a, b) = (pick(3), pick(if step % 3 == 0 { 40 } else { 4 }));
        let key = Key::new(seed).at(step as u64);
        made.push(match draw.size(0..=14) {
            0 | 1 => a + b,
            2 => a * b.tanh(),
            3 => a * row,
            4 => 0.3 - a,
            5 => a.silu(),
            6 => a.relu(),
            7 => a.lt(&b)?.select(&a, b * -0.0),
            8 => a.roll(2, -1),
            9 => (a * row)?.roll(-2, -1)? + b,
            10 => (a + b.dropout(0.25, key))?.layer_norm(row, row, 0.1),
            11 => a.rms_norm(row, 0.1)? + a,
            12 => (a.cast(DType::F32)? * 1.001)?.cast(x.dtype()),
            13 => a.flip(1),
            _ => a.transpose(0, 1)?.sigmoid()?.transpose(0, 1),
        }?);
    }
    let last = made.pop();
    Ok(made.into_iter().filter(|_| draw.size(0..=5) == 0).chain(last).collect())
}

#[test]
fn drawn_programs_and_their_gradients_are_as_they_run_eagerly() {
    on_mesh(&[2], |mesh| {
        for seed in 0..150 {
            let dtype = [DType::F32, DType::BF16, DType::F64][seed as usize % 3];
            let layout = mesh.place([[Replicate, Shard(0), Shard(1), Shard(2)][seed as usize % 4]]);
            let step = |inputs: [Tensor; 3]| {
                let loss = |inputs: &[Tensor; 3]| {
                    let mut sums =
                        program(seed, inputs)?.into_iter().map(|it| (&it * &inputs[0])?.sum_all());
                    let first = sums.next().expect("a program has a result")?;
                    sums.try_fold(first, |total, sum| total + sum)
                };
                Ok([program(seed, &inputs)?, value_and_grad(&inputs, loss)?.1.into()].concat())
            };
            let row = || normal(&mesh.replicated(), &SHAPE[2..], dtype, 3);
            let inputs = || {
                Ok::<_, oarlock::Error>([
                    normal(&layout, &SHAPE, dtype, 1)?,
                    normal(&layout, &SHAPE, dtype, 2)?,
                    row()?,
                ])
            };
            for (got, wanted) in compile(step).call(inputs()?)?.iter().zip(step(inputs()?)?) {
                assert_close(&values(got)?, &values(&wanted)?, 0.0, seed);
            }
        }
        Ok(())
    });
}

/// The names of the kernels of a lowered graph that have so many dimensions.
fn kernels(graph: &str, dims: &str) -> Vec<String> {
    let calls =
        graph.lines().filter_map(|line| line.split_once(" = ").filter(|it| it.0.contains(dims)));
    calls.map(|(_, call)| call.split(['(', '<']).next().unwrap().to_owned()).collect()
}

fn weights<const N: usize>(mesh: &Mesh, shape: &[usize]) -> [Tensor; N] {
    std::array::from_fn(|seed| normal(&mesh.replicated(), shape, DType::F32, seed as u64).unwrap())
}

#[test]
fn a_rotation_is_one_kernel_in_each_pass() {
    on_mesh(&[1], |mesh| {
        let rotation = Rotary::with_frequencies([1.0, 0.1], 1.0)
            .at(&mesh.replicated().arange(5)?, DType::F32)?;
        let step = compile(|[x, dy]: [Tensor; 2]| {
            value_and_grad(&x, |x| rotation.apply(x)?.transpose(0, 1)?.matmul(&dy)?.sum_all())
        });
        let inputs =
            [weights::<1>(mesh, &SHAPE)[0].clone(), weights::<1>(mesh, &[4, 2])[0].clone()];
        assert_eq!(kernels(&step.lowered(&inputs)?, "[3, 5, 4]"), ["fused", "permute", "fused"]);
        Ok(())
    });
}

#[test]
fn a_gated_block_keeps_no_activation_and_has_no_sum_of_its_own() {
    on_mesh(&[1], |mesh| {
        let ([x], [gain]) = (weights(mesh, &[5, 4]), weights(mesh, &[4]));
        let step = compile(|([gate, up, down], x): ([Tensor; 3], Tensor)| {
            let block = |x: Tensor, [gate, up, down]: &[Tensor; 3]| {
                let normed = x.rms_norm(&gain, 1e-5)?;
                let gated = (normed.matmul(gate)?.silu()? * normed.matmul(up))?;
                x + oarlock::einsum("ti,wi->tw", &gated, down)
            };
            value_and_grad(&([gate, up, down], x), |(weights, x)| {
                (0..3).try_fold(x.clone(), |x, _| block(x, weights))?.sum_all()
            })
        });
        let graph = step.lowered(&(weights(mesh, &[4, 6]), x))?;
        let wide = kernels(&graph, "[5, 6]");
        assert!(wide.iter().all(|it| it == "contract" || it == "fused"), "{graph}");
        assert_eq!(wide.iter().filter(|it| *it == "fused").count(), 6, "{graph}");
        assert!(graph.contains("fused<mul(silu(x0), x1)>") && !graph.contains(" add("), "{graph}");
        Ok(())
    });
}

#[test]
fn a_product_adds_to_a_sum_as_the_two_ops_do() {
    on_mesh(&[2], |mesh| {
        for [of_x, of_weight] in [[Replicate; 2], [Shard(0), Replicate], [Shard(1), Shard(0)]] {
            let sum = |[x, weight]: [Tensor; 2]| {
                (x.matmul(&weight)? + x.tanh()?.matmul(&weight))?.transpose(0, 1)
            };
            let [x, weight] = [(of_x, [5, 300]), (of_weight, [300, 7])]
                .map(|(placement, shape)| normal(&mesh.place([placement]), &shape, DType::F32, 1));
            let (compiled, inputs) = (compile(sum), [x?, weight?]);
            assert!(compiled.lowered(&inputs)?.contains("add_product"));
            assert_close(
                &values(&compiled.call(inputs.clone())?)?,
                &values(&sum(inputs)?)?,
                1e-5,
                of_x,
            );
        }
        Ok(())
    });
}

#[test]
fn a_mixture_has_one_chain_in_each_pass_and_adds_its_gradients_in_place() {
    on_mesh(&[2], |mesh| {
        for [of_tokens, of_gate, of_down] in [
            [Replicate; 3],
            [Shard(0); 3],
            [Shard(0), Replicate, Replicate],
            [Replicate, Shard(1), Shard(2)],
        ] {
            let step = |inputs: [Tensor; 5]| {
                value_and_grad(&inputs, |[x, scores, gate, up, down]| {
                    let routing = Routing::top_k(scores, 2, gate)?;
                    let rows = routing.dispatch(x)?;
                    let gated = routing.grouped_linear(&rows, gate)?.silu()?;
                    let hidden = routing.weigh(&(gated * routing.grouped_linear(&rows, up))?)?;
                    let y = routing.combine_unweighted(&routing.grouped_linear(&hidden, down)?)?;
                    y.sum_of_squares()
                })
            };
            let draw = |placement, shape: &[usize], seed| {
                normal(&mesh.place([placement]), shape, DType::F32, seed)
            };
            let inputs = [
                draw(of_tokens, &[9, 4], 1)?,
                draw(of_tokens, &[9, 3], 2)?,
                draw(of_gate, &[3, 6, 4], 3)?,
                draw(of_gate, &[3, 6, 4], 4)?,
                draw(of_down, &[3, 4, 6], 5)?,
            ];
            let compiled = compile(step);
            let graph = compiled.lowered(&inputs)?;
            assert_eq!(graph.matches("silu").count(), 3, "{graph}");
            assert_eq!(graph.lines().filter(|it| it.contains("silu")).count(), 2, "{graph}");
            assert!(graph.contains("add_grouped_linear"), "{graph}");
            let [fused, eager] = [compiled.call(inputs.clone())?, step(inputs)?];
            for (fused, eager) in fused.1.iter().zip(&eager.1) {
                assert_close(&values(fused)?, &values(eager)?, 1e-5, of_gate);
            }
        }
        Ok(())
    });
}

#[test]
fn a_large_gradient_is_squared_before_the_next_is_computed() {
    on_mesh(&[1], |mesh| {
        let norm = |(weights, x): ([Tensor; 2], Tensor)| {
            let loss = |[a, b]: &[Tensor; 2]| x.matmul(a)?.tanh()?.matmul(b)?.sum_of_squares();
            global_norm(&value_and_grad(&weights, loss)?.1)
        };
        let ([x], compiled) = (weights(mesh, &[2, 400]), compile(norm));
        let inputs = (weights(mesh, &[400, 400]), x);
        let graph = compiled.lowered(&inputs)?;
        let lines = Vec::from_iter(graph.lines());
        let gives_gradient = |line: &str| line.contains("[400, 400]") && line.contains("contract");
        let after = Vec::from_iter(lines.windows(2).filter(|it| gives_gradient(it[0])));
        assert!(
            after.len() == 2 && after.iter().all(|it| it[1].contains("sum_of_squares")),
            "{graph}"
        );
        assert_eq!(values(&compiled.call(inputs.clone())?)?, values(&norm(inputs)?)?);
        Ok(())
    });
}

#[test]
fn a_sum_may_be_the_weight_of_its_own_norm() {
    on_mesh(&[1], |mesh| {
        let normed = |[x, y]: [Tensor; 2]| {
            let sum = (x + y)?;
            sum.rms_norm(&sum, 1e-5)
        };
        let inputs = weights(mesh, &[8]);
        assert_eq!(values(&compile(normed).call(inputs.clone())?)?, values(&normed(inputs)?)?);
        Ok(())
    });
}

#[test]
fn the_gradient_of_a_narrow_copy_is_not_rounded() {
    on_mesh(&[2], |mesh| {
        // 257 terms of 1, and their sum has nine bits.
        let x = mesh.place([Shard(0)]).ones([514, 2], DType::BF16)?;
        let parameters =
            [mesh.replicated().ones([2, 3], DType::F32)?, mesh.replicated().ones([2], DType::F32)?];
        let plan = oarlock::Plan::new(mesh);
        let (_, gradients) = value_and_grad(&parameters, |parameters| {
            let [weight, gain] = plan.compute(parameters, DType::BF16)?;
            x.matmul(&weight)?.sum_all()? + x.rms_norm(&gain, 0.0)?.sum_all()
        })?;
        for gradient in gradients {
            assert!(values(&gradient)?.iter().all(|&it| it == 514.0), "{gradient}");
        }
        Ok(())
    });
}

#[test]
fn a_norm_of_narrow_rows_takes_a_weight_that_is_not_rounded() {
    on_mesh(&[2], |mesh| {
        for placement in [Shard(0), Shard(1)] {
            // In 16 bits the weight would be 1, and the result 0.
            let x = mesh.replicated().from_slice(&[1f32, -1.0, 1.0, -1.0], [2, 2])?;
            let x = (x / 2)?.cast(DType::BF16)?.reshard([placement])?;
            let [weight, bias] = [1.0 + 1.0 / 1024.0, -1f32]
                .map(|it| mesh.replicated().from_slice(&[it; 2], [2]).unwrap());
            let normed = |x: Tensor| (&x + &x)?.layer_norm(&weight, &bias, 0.0);
            for y in [compile(normed).call(x.clone())?, normed(x)?] {
                assert_eq!((y.dtype(), values(&y)?[0]), (DType::BF16, 1.0 / 1024.0));
            }
        }
        Ok(())
    });
}
