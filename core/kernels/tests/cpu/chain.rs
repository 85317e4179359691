use oarlock_kernels::Link::{Constant, Input};
use oarlock_kernels::{Array, Binary, Chain, DType, Link, Unary};

use crate::support::*;

/// `function(x0 * x1 - 0.25) + x0 / x2`
fn around(function: Link) -> Chain {
    Chain(vec![
        Input(0),
        Input(1),
        Link::Binary(Binary::Mul, 0, 1),
        Constant(0.25),
        Link::Binary(Binary::Sub, 2, 3),
        function,
        Input(2),
        Link::Binary(Binary::Div, 0, 6),
        Link::Binary(Binary::Add, 5, 7),
    ])
}

/// One kernel for each link, with constants that are not rounded to 16 bits.
fn link_by_link(chain: &Chain, inputs: &[Array], shape: &[usize]) -> Vec<f64> {
    let (device, dtype) = (inputs[0].device(), inputs[0].dtype().widened());
    let mut all: Vec<Array> = Vec::new();
    for link in &chain.0 {
        let value = match *link {
            Input(input) => inputs[input].clone(),
            Constant(number) => array(device, dtype, &[number], &[]),
            Link::Unary(op, x) => all[x].clone().unary(op).unwrap(),
            Link::Binary(op, x, y) => all[x].clone().binary(op, all[y].clone(), shape, 0).unwrap(),
        };
        all.push(value.broadcast_to(shape).unwrap());
    }
    values(&all[all.len() - 1])
}

#[test]
fn every_function_gives_in_a_chain_what_it_gives_alone() {
    use Binary::{Add, Div, GeluGrad, Maximum, Minimum, Mul, Pow, Sub};
    use Unary::{Abs, Cos, Exp, Gelu, Log, Neg, Relu, Rsqrt, Sigmoid, Sign, Silu, Sin, Sqrt, Tanh};
    let unary = [Neg, Abs, Sign, Relu, Exp, Log, Sqrt, Rsqrt, Tanh, Sigmoid, Gelu, Silu, Sin, Cos];
    let binary = [Add, Sub, Mul, Div, Pow, Maximum, Minimum, GeluGrad];
    let device = cpu();
    let links = unary.map(|op| Link::Unary(op, 4)).into_iter();
    for chain in links.chain(binary.map(|op| Link::Binary(op, 4, 1))).map(around) {
        for dtype in [DType::F64, DType::F32, DType::F16, DType::BF16] {
            let inputs = [1, 2, 3].map(|seed| sample(&device, dtype, &[101], seed));
            let found = chain.evaluate(inputs.to_vec(), &[101]).unwrap();
            assert_close(
                &found,
                &link_by_link(&chain, &inputs, &[101]),
                2.0,
                &format!("{chain:?}"),
            );
        }
    }
}

#[test]
fn a_chain_takes_any_views_and_overwrites_only_what_it_owns() {
    let chain = around(Link::Unary(Unary::Tanh, 4));
    for (device, shape) in on_devices(&[[0, 3], [1, 1], [5, 37], [33, 2100]]) {
        for dtype in [DType::F32, DType::BF16] {
            for x in layouts(&device, dtype, &shape, 1) {
                let row = sample(&device, dtype, &shape[1..], 2);
                let (before, inputs) =
                    (values(&x), vec![x, row, array(&device, dtype, &[3.0], &[])]);
                let wanted = link_by_link(&chain, &inputs, &shape);
                assert_close(
                    &chain.evaluate(inputs.clone(), &shape).unwrap(),
                    &wanted,
                    2.0,
                    "shared",
                );
                assert_eq!(values(&inputs[0]), before);
                assert_close(&chain.evaluate(inputs, &shape).unwrap(), &wanted, 2.0, "in place");
            }
        }
    }
}

#[test]
fn a_malformed_chain_is_an_error() {
    let x = || vec![sample(&cpu(), DType::F32, &[3], 0)];
    let less = Link::Binary(Binary::Lt, 0, 0);
    for last in [Input(1), Constant(f64::NAN), Link::Unary(Unary::Neg, 1), less] {
        assert!(Chain(vec![Input(0), last]).evaluate(x(), &[3]).is_err(), "{last:?}");
    }
    assert!(Chain(Vec::new()).evaluate(x(), &[3]).is_err());
    assert!(Chain(vec![Input(0)]).evaluate(x(), &[4]).is_err());
}
