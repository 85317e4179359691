//! Compiles every kernel, for every op and dtype, with the real NVRTC, which needs no GPU.

use std::collections::BTreeMap;

use super::formula::Formula;
use super::{
    adamw, attention, channels, conv, copies, cross_entropy, index, matmul, norm, pool, reduce,
    sight,
};
use crate::cuda::Library;
use crate::cuda::compiler::{Kernel, options};
use crate::cuda::nvidia::nvrtc;
use crate::{Binary, Chain, DType, Distribution, Link, Reduction, Unary};

#[test]
fn every_kernel_compiles_for_ampere() {
    compile_all("-arch=sm_80");
}

#[test]
fn every_kernel_compiles_for_hopper() {
    compile_all("-arch=sm_90a");
}

#[test]
fn the_catalog_leaves_no_kernel_out() {
    let kernels = catalog();
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/cuda/cu")).unwrap() {
        let text = std::fs::read_to_string(file.unwrap().path()).unwrap();
        for rest in text.replace("#define KERNEL", "").split("KERNEL ").skip(1) {
            let name = rest.split('(').next();
            assert!(kernels.iter().any(|kernel| kernel.name.split('<').next() == name), "{name:?}");
        }
    }
}

fn compile_all(target: &str) {
    if let Err(why) = Library::Nvrtc.load() {
        return oarlock_skip::skip(format!("compiling with {target} needs NVRTC: {why}"));
    }
    // One program for each unit is faster than one for each kernel.
    let mut programs = BTreeMap::new();
    for (index, kernel) in catalog().into_iter().enumerate() {
        let (source, names): &mut (String, Vec<_>) =
            programs.entry(kernel.unit.name).or_insert_with(|| (kernel.unit.text.into(), vec![]));
        let unique = |text: &str| text.replace("Formula", &format!("Formula{index}"));
        *source += &unique(&kernel.generated);
        names.push(unique(&kernel.name));
    }
    for (source, names) in programs.values() {
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        let compiled = nvrtc::compile(source, &names, &options(target));
        assert!(compiled.unwrap_or_else(|why| panic!("{why}")).cubin.starts_with(b"\x7fELF"));
    }
}

fn catalog() -> Vec<Kernel> {
    let mut kernels = vec![adamw::kernel(), reduce::sum_squares_kernel(), sight::spans_kernel()];
    kernels.extend(formulas().into_iter().map(|formula| formula.kernel));
    for &dtype in DType::ALL {
        kernels.extend(
            [index::gather_kernel, reduce::top_k_kernel, reduce::merge_runs_kernel]
                .map(|of| of(dtype)),
        );
        for by_columns in [false, true] {
            use Reduction::*;
            for op in [Sum, Max, Min, SumOfSquares, WideSumOfSquares, LogSumExp] {
                kernels.extend(
                    op.result(dtype).map(|to| reduce::reduce_kernel(op, by_columns, dtype, to)),
                );
            }
        }
        kernels.extend(dtype.is_float().then(|| reduce::normalizers_kernel(dtype)));
        kernels.extend(dtype.is_float().then(|| index::sum_rows_kernel(dtype)));
        kernels.push(copies::kernel([dtype; 2]));
        if dtype.is_float() {
            kernels.push(cross_entropy::kernel("cross_entropies", dtype));
            let direct = ["depthwise_input", "depthwise_weight", "depthwise_output"];
            kernels
                .extend(["unfold", "fold"].iter().chain(&direct).map(|it| conv::kernel(it, dtype)));
            kernels.extend(["max_pool", "avg_pool", "unpool"].map(|it| pool::kernel(it, dtype)));
            kernels
                .extend(["channel_sums", "channel_affine"].map(|it| channels::kernel(it, dtype)));
        }
        if dtype != DType::Bool {
            kernels.extend(
                [index::scatter_add_kernel, reduce::cumsum_kernel, matmul::kernel]
                    .map(|of| of(dtype)),
            );
        }
        if dtype.widened() == DType::F32 {
            kernels.push(cross_entropy::kernel("cross_entropy_grad", dtype));
            kernels.extend([[DType::F32, dtype], [dtype, DType::F32]].map(copies::kernel));
            // Other numbers of held packs only repeat the same code.
            for (held, whole) in [(0, false), (2, false), (3, true)] {
                let dtypes = [dtype, if dtype == DType::BF16 { DType::F32 } else { dtype }];
                kernels.extend(
                    ["norm", "norm_grad"].map(|name| norm::kernel(name, dtypes, held, whole)),
                );
            }
            kernels.extend(
                ["attention_dots", "attention_bias_grad"].map(|it| attention::kernel(it, dtype)),
            );
            for part in ["", "_normalizers", "_query_grad", "_key_grad"] {
                let name = format!("attention{part}");
                kernels.extend([false, true].map(|it| attention::scoring_kernel(&name, dtype, it)));
            }
        }
    }
    let mut seen = std::collections::HashSet::new();
    kernels.retain(|kernel| seen.insert(kernel.clone()));
    kernels
}

fn formulas() -> Vec<Formula> {
    let mut formulas = vec![Formula::iota()];
    formulas.extend(
        [Distribution::Bits, Distribution::Uniform, Distribution::Normal].map(Formula::random),
    );
    for &dtype in DType::ALL {
        formulas.extend([Formula::fill(dtype), Formula::select(dtype)]);
        formulas.extend(dtype.is_float().then(|| Formula::dropout(dtype)));
        let mut links = vec![Link::Input(0), Link::Input(1), Link::Constant(-0.5)];
        for op in Unary::ALL.into_iter().filter(|op| op.accepts(dtype)) {
            links.push(Link::Unary(op, links.len() - 1));
        }
        for op in Binary::ALL.into_iter().filter(|op| op.result(dtype) == Some(dtype)) {
            links.push(Link::Binary(op, links.len() - 1, links.len() % 2));
        }
        let (mut links, end) = (Vec::from_iter(links.iter().map(|&it| (it, dtype))), links.len());
        links.extend([
            (Link::Binary(Binary::Lt, 0, 1), DType::Bool),
            (Link::Select(end, end - 1, 2), dtype),
            (Link::Cast(end + 1), dtype.widened()),
        ]);
        let chain = Chain { links, results: vec![end, end + 2], swapped: Vec::new() };
        formulas.extend(dtype.is_float().then(|| Formula::chain(&chain, 2)));
        formulas.extend(DType::ALL.iter().map(|&to| Formula::copy(dtype, to)));
        formulas.extend(
            Unary::ALL.iter().filter(|op| op.accepts(dtype)).map(|&op| Formula::unary(op, dtype)),
        );
        for op in Binary::ALL {
            formulas.extend(op.result(dtype).map(|result| Formula::binary(op, [dtype; 2], result)));
        }
        if dtype.widened() != dtype {
            let mixed = [[dtype, DType::F32], [DType::F32, dtype]];
            formulas.extend(mixed.map(|operands| Formula::binary(Binary::Div, operands, dtype)));
        }
    }
    formulas
}
