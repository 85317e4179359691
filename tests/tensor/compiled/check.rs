//! Runs one function eagerly and compiled, on several meshes, from drawn placements.

use oarlock::{Compiled, DType, Key, Mesh, Result, Shape, Tensor, Tree, compile};

use crate::support::{Draw, assert_close, on_mesh, place, values};

/// A global value.
#[derive(Clone)]
pub struct Literal {
    dtype: DType,
    shape: Shape,
    values: Vec<f64>,
}

type Function<'a> = dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Sync + 'a;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Mode {
    Eager,
    Compiled,
    UnknownSizes,
}

/// `f64`. The values repeat until they fill the shape.
pub fn floats(shape: impl Into<Shape>, values: impl IntoIterator<Item: Into<f64>>) -> Literal {
    let (shape, values) = (shape.into(), Vec::from_iter(values.into_iter().map(Into::into)));
    let values = values.into_iter().cycle().take(shape.numel()).collect();
    Literal { dtype: DType::F64, shape, values }
}

/// `i64`.
pub fn ints(shape: impl Into<Shape>, values: impl IntoIterator<Item = i32>) -> Literal {
    floats(shape, values).of(DType::I64)
}

pub fn float(value: impl Into<f64>) -> Literal {
    floats([], [value])
}

pub fn int(value: i32) -> Literal {
    ints([], [value])
}

impl Literal {
    pub fn of(self, dtype: DType) -> Literal {
        Literal { dtype, ..self }
    }
}

/// A replicated `i64` scalar on the mesh of `like`.
pub fn counter(like: &Tensor, value: i64) -> Result<Tensor> {
    like.mesh().replicated().scalar(value)
}

/// The function must give `wanted` in every mode. Gradients can be taken for its inputs.
pub fn check<const N: usize, O: Tree>(
    inputs: [Literal; N],
    function: impl Fn([Tensor; N]) -> Result<O> + Sync,
    wanted: &[Literal],
) {
    in_every_mode(&inputs, &flat(function), &|results, what| {
        let results = results.unwrap_or_else(|error| panic!("{what}: {error}"));
        assert_eq!(results.len(), wanted.len(), "{what}");
        for (index, (got, wanted)) in results.iter().zip(wanted).enumerate() {
            let what = format!("result {index}, {what}");
            assert_eq!((got.dtype, &got.shape), (wanted.dtype, &wanted.shape), "{what}");
            assert_close(&got.values, &wanted.values, 1e-12, what);
        }
    });
}

/// The function must give in every mode what `reference` gives eagerly on one rank.
pub fn check_like<const N: usize, O: Tree>(
    inputs: [Literal; N],
    function: impl Fn([Tensor; N]) -> Result<O> + Sync,
    reference: impl Fn([Tensor; N]) -> Result<O> + Sync,
) {
    let reference = flat(reference);
    let wanted = on_mesh(&[1], |mesh| run(&reference, placed(&inputs, mesh, 0)?, Mode::Eager));
    check(inputs, function, &wanted[0]);
}

/// The function must fail in every mode, at a line of these tests, with all `parts` in its message.
pub fn check_fails<const N: usize, O: Tree>(
    inputs: [Literal; N],
    function: impl Fn([Tensor; N]) -> Result<O> + Sync,
    parts: &[&str],
) {
    in_every_mode(&inputs, &flat(function), &|results, what| {
        let Err(error) = results else { panic!("{what}: there was no error") };
        let text = error.to_string();
        assert!(parts.iter().all(|part| text.contains(part)), "{what}: {text}");
        let line =
            error.location().filter(|it| it.file().contains("compiled") && it.file() != file!());
        assert!(line.is_some(), "{what}: {text}");
    });
}

/// Leaves every size of these inputs unknown.
pub fn without_sizes<'a, I: Tree, O: Tree>(
    mut compiled: Compiled<'a, I, O>,
    inputs: &I,
) -> Compiled<'a, I, O> {
    for (path, input) in inputs.leaves() {
        for axis in 0..input.ndim() as isize {
            compiled = compiled.with_unknown_size(&path, axis);
        }
    }
    compiled
}

fn flat<const N: usize, O: Tree>(
    function: impl Fn([Tensor; N]) -> Result<O> + Sync,
) -> impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + Sync {
    move |inputs| {
        let results = function(std::array::from_fn(|it| inputs[it].clone().requires_grad()))?;
        Ok(results.leaves().into_iter().map(|(_, leaf)| leaf.clone()).collect())
    }
}

fn in_every_mode(
    inputs: &[Literal],
    function: &Function,
    judge: &(dyn Fn(Result<Vec<Literal>>, String) + Sync),
) {
    for (sizes, draws) in [(&[1][..], 1), (&[2], 1), (&[3], 1), (&[2, 2], 2)] {
        on_mesh(sizes, |mesh| {
            for draw in 0..draws {
                for mode in [Mode::Eager, Mode::Compiled, Mode::UnknownSizes] {
                    let inputs = placed(inputs, mesh, draw)?;
                    let what = format!("{mode:?} on {inputs:?}");
                    judge(run(function, inputs, mode), what);
                }
            }
            Ok(())
        });
    }
}

fn placed(inputs: &[Literal], mesh: &Mesh, draw: u64) -> Result<Vec<Tensor>> {
    let draw = &mut Draw(Key::new(draw).named(&mesh.to_string()));
    let placed = |Literal { dtype, shape, values }: &Literal| {
        place(&draw.layout(mesh, shape.len(), true), shape, *dtype, values)
    };
    inputs.iter().map(placed).collect()
}

fn run(function: &Function, inputs: Vec<Tensor>, mode: Mode) -> Result<Vec<Literal>> {
    let compiled = compile(|inputs: Vec<Tensor>| function(&inputs));
    let results = match mode {
        Mode::Eager => function(&inputs),
        Mode::Compiled => compiled.call(inputs),
        Mode::UnknownSizes => without_sizes(compiled, &inputs).call(inputs),
    };
    let read = |it: &Tensor| {
        Ok(Literal { dtype: it.dtype(), shape: it.shape().clone(), values: values(it)? })
    };
    results?.iter().map(read).collect()
}
