//! One case on one mesh: placing the inputs, running the program and judging its results.

use std::collections::BTreeMap;
use std::num::FpCategory;
use std::ops::Range;

use oarlock::{
    DType, ErrorKind, Key, Mesh, Partial, Placement, Replicate, Result, Shard, Tensor, Tree, World,
    compile,
};

use super::case::{Case, Literal, placements};
use super::interpreter::{self, Stop, through_library};
use super::values::{Value, Values, named};

/// A case, and how to draw placements for it.
pub struct Trials<'a> {
    pub case: &'a Case,
    pub key: Key,
    pub count: u64,
    pub compiled: bool,
    /// Whether a compiled program is captured without the sizes of its inputs.
    pub unknown_sizes: bool,
}

/// What is wrong, if anything.
type Verdict = Option<String>;

impl Trials<'_> {
    /// Every rank gets the same verdict.
    pub fn run(&self, world: &World, sizes: &[usize]) -> Result<Verdict> {
        let mesh = world.mesh(sizes.iter().enumerate().map(|(i, &n)| (format!("axis{i}"), n)))?;
        let count = if self.case.placements.is_some() { 1 } else { self.count };
        for trial in 0..count {
            let key = self.key.named(&mesh.to_string()).at(trial);
            let (mut inputs, mut placed) = (Values::new(), BTreeMap::new());
            for (name, literal) in &self.case.inputs {
                let chosen = match self.case.placements.as_ref().and_then(|all| all.get(name)) {
                    Some(given) => placements(given),
                    None => draw(literal, sizes.len(), key.named(name)),
                };
                let input =
                    place(literal, &mesh, &chosen, key.named(name), self.case.signed_zeros)?;
                inputs.insert(name.clone(), Value::from(input));
                placed.insert(name, chosen);
            }
            let own = match (self.judge(&mesh, inputs), &self.case.error) {
                (Err(Stop::Refused(error)), _) if error.kind() == ErrorKind::Transport => {
                    return Err(error);
                }
                (Err(Stop::Refused(_)), Some(_)) => None,
                (Err(Stop::Refused(error)), None) => Some(error.to_string()),
                (Err(Stop::Unsupported(cause)), _) => Some(cause),
                (Ok(verdict), _) => verdict,
            };
            if let Some(failure) = agree(world, own)? {
                return Ok(Some(format!("placements {placed:?}: {failure}")));
            }
        }
        Ok(None)
    }

    fn judge(&self, mesh: &Mesh, inputs: Values) -> Result<Verdict, Stop> {
        let (case, before) = (self.case, mesh.world().bytes_received());
        let outcome = self.results(mesh, inputs);
        let received = mesh.world().bytes_received() - before;
        // Any read brings out the errors in values, so none is left for the next case.
        let read = mesh.replicated().scalar(0)?.item::<i32>();
        let values = outcome?;
        read?;

        if let Some(cause) = &case.error {
            for tensor in values.values().filter_map(|value| value.tensor().ok()) {
                tensor.to_vec::<f64>()?;
            }
            return Ok(Some(format!("there was no error for: {cause}")));
        }
        // Every rank makes every read, whatever it has found so far.
        let mut failures = Vec::new();
        for (name, wanted) in case.expected() {
            let failure = compare(named(&values, name)?.tensor()?, wanted, case)?;
            failures.extend(failure.map(|failure| format!("`{name}` {failure}")));
        }
        if self.unknown_sizes {
            // Placements that were chosen without the sizes may move more.
            return Ok(failures.into_iter().next());
        }
        for (name, wanted) in &case.expect_placements {
            let (got, wanted) = (named(&values, name)?.tensor()?.placements(), placements(wanted));
            if got != wanted {
                failures.push(format!("`{name}` lies as {got:?}, not {wanted:?}"));
            }
        }
        if let Some(most) = case.max_bytes.filter(|&most| received > most) {
            failures
                .push(format!("{received} bytes were received, and the most allowed is {most}"));
        }
        Ok(failures.into_iter().next())
    }

    /// Those that the case expects, or all if it expects an error.
    fn results(&self, mesh: &Mesh, inputs: Values) -> Result<Values, Stop> {
        let Case { program, error, expect_placements, .. } = self.case;
        let is_result = |name: &String| {
            error.is_some()
                || expect_placements.contains_key(name)
                || self.case.expected().any(|it| it.0 == name)
        };
        through_library(|pass| {
            // A program may have no inputs, and a compiled function needs a tensor.
            let function = |(inputs, _): (Values, Tensor)| {
                let mut values = inputs.map_leaves(|_, input| Ok(input.clone().requires_grad()))?;
                interpreter::run(program, mesh, &mut values).map_err(pass)?;
                values.retain(|name, _| is_result(name));
                Ok(values)
            };
            let inputs = (inputs, mesh.replicated().scalar(0)?);
            if !self.compiled {
                return function(inputs);
            }
            let mut compiled = compile(function);
            for (path, input) in inputs.leaves().into_iter().filter(|_| self.unknown_sizes) {
                for axis in 0..input.ndim() as isize {
                    compiled = compiled.with_unknown_size(&path, axis);
                }
            }
            compiled.call(inputs)
        })
    }
}

fn draw(literal: &Literal, axes: usize, key: Key) -> Vec<Placement> {
    let mut choices = Vec::from_iter((0..literal.shape.len()).map(Shard).chain([Replicate]));
    if matches!(literal.dtype.0, DType::F32 | DType::F64) {
        choices.push(Partial);
    }
    (0..axes as u64).map(|axis| choices[key.at(axis).bits() as usize % choices.len()]).collect()
}

/// Of a partial input, one rank holds what the others' small non-zero integers leave over. Where
/// that would not be exact, the others hold zeros.
fn place(
    literal: &Literal,
    mesh: &Mesh,
    placements: &[Placement],
    key: Key,
    signed_zeros: bool,
) -> Result<Tensor> {
    if !placements.contains(&Partial) {
        return literal.place(&mesh.place(placements));
    }
    let (mut terms, mut own) = (1, 0);
    for ((&size, &index), &placement) in mesh.sizes().iter().zip(mesh.coordinates()).zip(placements)
    {
        if placement == Partial {
            (terms, own) = (terms * size, own * size + index);
        }
    }
    let holder = key.bits() as usize % terms;
    let integer = |term: usize, element: usize| {
        [-3.0, -2.0, -1.0, 1.0, 2.0, 3.0]
            [key.at((element * terms + term) as u64).bits() as usize % 6]
    };
    let term = |(element, value): (usize, f64)| {
        let is_exact = value.abs() < 65536.0 && (value * 64.0).fract() == 0.0;
        if !is_exact || (value == 0.0 && (signed_zeros || value.is_sign_negative())) {
            return if own == holder { value } else { 0f64.copysign(value) };
        }
        let others = (0..terms).filter(|&term| term != holder).map(|term| integer(term, element));
        if own == holder { value - others.sum::<f64>() } else { integer(own, element) }
    };
    let whole_term = Vec::from_iter(literal.values().into_iter().enumerate().map(term));

    let summed = placements.iter().map(|&it| if it == Partial { Replicate } else { it });
    let cut = mesh.place(Vec::from_iter(summed)).from_slice(&whole_term, &*literal.shape)?;
    let shape = Vec::from_iter(cut.local_region().iter().map(Range::len));
    match literal.dtype.0 {
        DType::F64 => mesh.place(placements).from_local(&cut.local_to_vec::<f64>()?, shape),
        _ => mesh.place(placements).from_local(&cut.local_to_vec::<f32>()?, shape),
    }
}

fn compare(got: &Tensor, wanted: &Literal, case: &Case) -> Result<Verdict> {
    if got.dtype() != wanted.dtype.0 || **got.shape() != wanted.shape {
        return Ok(Some(format!("is {got:?}, not {}{:?}", wanted.dtype.0, wanted.shape)));
    }
    let close = |got: f64, wanted: f64| match wanted.classify() {
        FpCategory::Nan => got.is_nan(),
        FpCategory::Infinite => got == wanted,
        FpCategory::Zero if case.signed_zeros => got.to_bits() == wanted.to_bits(),
        _ => (got - wanted).abs() <= case.tolerance * (1.0 + wanted.abs()),
    };
    let mut pairs = got.to_vec::<f64>()?.into_iter().zip(wanted.values()).enumerate();
    let wrong = pairs.find(|&(_, (got, wanted))| !close(got, wanted));
    Ok(wrong.map(|(index, (got, wanted))| format!("has {got} at {index}, not {wanted}")))
}

/// The verdict of the first rank that found something wrong.
fn agree(world: &World, own: Verdict) -> Result<Verdict> {
    const LONGEST: usize = 1024;
    let mut text =
        own.map(|it| format!("rank {}: {it}", world.rank())).unwrap_or_default().into_bytes();
    text.resize(LONGEST, 0);
    let by_rank = world.mesh([("ranks", world.size())])?.place([Shard(0)]);
    let all = by_rank.from_local(&text, [LONGEST])?.to_vec::<u8>()?;
    let first = all.chunks(LONGEST).find(|text| text[0] != 0);
    Ok(first.map(|text| String::from_utf8_lossy(text).trim_end_matches('\0').to_owned()))
}
