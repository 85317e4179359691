use oarlock_kernels::Link::{Cast, Constant, Input, Select};
use oarlock_kernels::{Array, Binary, Chain, DType, Link, Unary};

use crate::support::*;

fn chain_in(dtype: DType, links: &[Link]) -> Chain {
    let (results, swapped) = (vec![links.len() - 1], Vec::new());
    Chain { links: links.iter().map(|&link| (link, dtype)).collect(), results, swapped }
}

/// `function(x0 * x1 - 0.25) + x0 / x2`
fn around(function: Link, dtype: DType) -> Chain {
    let links = [
        Input(0),
        Input(1),
        Link::Binary(Binary::Mul, 0, 1),
        Constant(0.25),
        Link::Binary(Binary::Sub, 2, 3),
        function,
        Input(2),
        Link::Binary(Binary::Div, 0, 6),
        Link::Binary(Binary::Add, 5, 7),
    ];
    chain_in(dtype, &links)
}

/// One kernel for each link, with constants that are not rounded to 16 bits.
fn link_by_link(chain: &Chain, inputs: &[Array], shape: &[usize]) -> Vec<Vec<f64>> {
    let (device, mut all) = (inputs[0].device(), Vec::<Array>::new());
    for &(link, dtype) in &chain.links {
        let value = match link {
            Input(input) if chain.swapped.contains(&input) => {
                let mut swapped = values(&inputs[input].broadcast_to(shape).unwrap());
                let width = shape[shape.len() - 1];
                swapped.chunks_mut(width).for_each(|row| row.rotate_left(width / 2));
                Ok(array(device, dtype, &swapped, shape))
            }
            Input(input) => Ok(inputs[input].clone()),
            Constant(number) => Ok(array(device, dtype.widened(), &[number], &[])),
            Cast(x) => all[x].cast(dtype),
            Link::Unary(op, x) => all[x].clone().unary(op),
            Link::Binary(op, x, y) => all[x].clone().binary(op, all[y].clone(), shape, 0),
            Select(condition, x, y) => all[condition].select(&all[x], &all[y], shape),
        };
        all.push(value.unwrap().broadcast_to(shape).unwrap());
    }
    chain.results.iter().map(|&result| values(&all[result])).collect()
}

/// Once with the inputs shared, and once free to overwrite them.
#[track_caller]
fn check(chain: &Chain, inputs: Vec<Array>, shape: &[usize]) {
    let (before, wanted) = (values(&inputs[0]), link_by_link(chain, &inputs, shape));
    let shared = chain.evaluate(inputs.clone(), shape).unwrap();
    assert!(values(&inputs[0]) == before);
    for results in [shared, chain.evaluate(inputs, shape).unwrap()] {
        assert_eq!(results.len(), wanted.len());
        for ((found, wanted), &link) in results.iter().zip(&wanted).zip(&chain.results) {
            assert_eq!((found.shape(), found.dtype()), (shape, chain.links[link].1));
            assert_close(found, wanted, 2.0, &format!("{chain:?}"));
        }
    }
}

#[test]
fn every_function_gives_in_a_chain_what_it_gives_alone() {
    use Binary::{Add, Div, GeluGrad, Maximum, Minimum, Mul, Pow, SiluGrad, Sub};
    use Unary::{Abs, Cos, Exp, Gelu, Log, Neg, Relu, Rsqrt, Sigmoid, Sign, Silu, Sin, Sqrt, Tanh};
    let unary = [Neg, Abs, Sign, Relu, Exp, Log, Sqrt, Rsqrt, Tanh, Sigmoid, Gelu, Silu, Sin, Cos];
    let binary = [Add, Sub, Mul, Div, Pow, Maximum, Minimum, GeluGrad, SiluGrad];
    let links = unary.map(|op| Link::Unary(op, 4)).into_iter();
    for link in links.chain(binary.map(|op| Link::Binary(op, 4, 1))) {
        for dtype in [DType::F64, DType::F32, DType::F16, DType::BF16] {
            let (device, chain) = (cpu(), around(link, dtype));
            check(
                &chain,
                [1, 2, 3].map(|seed| sample(&device, dtype, &[101], seed)).into(),
                &[101],
            );
        }
    }
}

#[test]
fn a_chain_takes_any_views_and_overwrites_only_what_it_owns() {
    for (device, shape) in on_devices(&[[0, 3], [1, 1], [5, 37], [33, 2100]]) {
        for dtype in [DType::F32, DType::BF16] {
            for x in layouts(&device, dtype, &shape, 1) {
                let (row, three) =
                    (sample(&device, dtype, &shape[1..], 2), array(&device, dtype, &[3.0], &[]));
                check(&around(Link::Unary(Unary::Tanh, 4), dtype), vec![x, row, three], &shape);
            }
        }
    }
}

#[test]
fn a_chain_gives_several_dtypes_from_swapped_halves() {
    let [narrow, wide] = [DType::BF16, DType::F32];
    let links = vec![
        (Input(0), narrow),
        (Input(1), narrow),
        (Link::Binary(Binary::Mul, 0, 1), narrow),
        (Link::Binary(Binary::Lt, 2, 0), DType::Bool),
        (Cast(2), wide),
        (Input(2), wide),
        (Select(3, 4, 5), wide),
        (Link::Binary(Binary::Add, 2, 1), narrow),
    ];
    let chain = Chain { links, results: vec![7, 3, 2, 6], swapped: vec![1, 2] };
    for (device, shape) in on_devices(&[[3, 0, 2], [2, 3, 2], [7, 50, 64], [2, 9, 4100]]) {
        for y in layouts(&device, narrow, &shape, 2) {
            let (x, row) =
                (sample(&device, narrow, &shape, 1), sample(&device, wide, &shape[2..], 3));
            check(&chain, vec![x, y, row], &shape);
        }
    }
}

#[test]
fn a_silu_shares_its_sigmoid_only_with_its_own_gradient() {
    let (silu, gradient) = (Link::Unary(Unary::Silu, 0), |x| Link::Binary(Binary::SiluGrad, x, 1));
    for (device, shape) in on_devices(&[[1, 1], [33, 2100]]) {
        for dtype in [DType::F64, DType::F32, DType::BF16] {
            for last in [[silu, gradient(0)], [gradient(0), silu], [silu, gradient(2)]] {
                let links = [[Input(0), Input(1)], last].concat();
                let chain = Chain { results: vec![2, 3], ..chain_in(dtype, &links) };
                check(
                    &chain,
                    [1, 2].map(|seed| sample(&device, dtype, &shape, seed)).into(),
                    &shape,
                );
            }
        }
    }
}

#[test]
fn a_rotation_takes_any_views() {
    let (mul, add) = (|x, y| Link::Binary(Binary::Mul, x, y), Link::Binary(Binary::Add, 4, 5));
    let links = [Input(0), Input(1), Input(2), Input(3), mul(0, 1), mul(2, 3), add];
    for (device, shape) in on_devices(&[[3, 0, 2], [2, 3, 2], [7, 150, 64], [2, 9, 4100]]) {
        for dtype in [DType::F64, DType::F32, DType::BF16] {
            for (x, swapped) in layouts(&device, dtype, &shape, 1)
                .into_iter()
                .flat_map(|x| [(x.clone(), vec![2]), (x, vec![2, 3])])
            {
                let [cos, sin] = [2, 3].map(|seed| sample(&device, dtype, &shape[1..], seed));
                let chain = Chain { swapped, ..chain_in(dtype, &links) };
                check(&chain, vec![x.clone(), cos.clone(), x.clone(), sin.clone()], &shape);
                // This one is overwritten.
                check(&chain, vec![sample(&device, dtype, &shape, 4), cos, x, sin], &shape);
            }
        }
    }
}

#[test]
fn results_lie_in_memory_as_the_first_input_does() {
    let x = sample(&cpu(), DType::F32, &[2, 5, 3, 4], 1).permute(&[0, 2, 1, 3]).unwrap();
    let chain = chain_in(DType::F32, &[Input(0), Link::Unary(Unary::Neg, 0)]);
    let negated = chain.evaluate(vec![x.clone()], x.shape()).unwrap().remove(0);
    assert!(negated.permute(&[0, 2, 1, 3]).unwrap().is_contiguous());
    check(&chain, vec![x], &[2, 3, 5, 4]);
}

#[test]
fn a_malformed_chain_is_an_error() {
    let x = || vec![sample(&cpu(), DType::F32, &[3], 0)];
    let less = Link::Binary(Binary::Lt, 0, 0);
    for last in [Input(1), Constant(f64::NAN), Link::Unary(Unary::Neg, 1), less, Select(0, 0, 0)] {
        assert!(chain_in(DType::F32, &[Input(0), last]).evaluate(x(), &[3]).is_err(), "{last:?}");
    }
    let plain = chain_in(DType::F32, &[Input(0)]);
    assert!(plain.evaluate(x(), &[3]).is_ok() && plain.evaluate(x(), &[4]).is_err());
    assert!(Chain::default().evaluate(x(), &[3]).is_err());
    assert!(chain_in(DType::F64, &[Input(0)]).evaluate(x(), &[3]).is_err());
    assert!(Chain { results: vec![0, 0], ..plain.clone() }.evaluate(x(), &[3]).is_err());
    assert!(Chain { swapped: vec![0], ..plain }.evaluate(x(), &[3]).is_err());
}
