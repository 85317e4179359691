//! Elementwise nodes as formulas over the graph's values.

use std::collections::BTreeMap;
use std::sync::Arc;

use oarlock_kernels::{Binary, Chain, Link, Unary};

use super::{is_checked_for_overflow, is_partial};
use crate::DType;
use crate::graph::{Node, Value};
use crate::ops::{Cast, Rearrange, Select, WithScalar};
use crate::spmd::layout::Spec;

/// A value that a formula reads.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Input {
    pub value: Value,
    /// Whether it is read with the halves of its last dimension swapped, as rotary positions do.
    pub is_swapped: bool,
}

/// Links, of which no two are alike.
#[derive(Clone, Default)]
pub(super) struct Formula {
    pub inputs: Vec<Input>,
    pub links: Vec<(Link, DType)>,
    /// The values of the graph that some links are.
    pub results: Vec<(Value, usize)>,
}

impl Formula {
    /// `numbers` has the values that are finite floats on the host.
    pub fn of(node: &Node, specs: &[Arc<Spec>], numbers: &BTreeMap<Value, f64>) -> Option<Formula> {
        let function = function(node, specs)?;
        let (mut formula, result) = (Formula::default(), &node.results[0]);
        let operands = Vec::from_iter(node.operands.iter().map(|&value| {
            let (dtype, is_swapped) = (specs[value.index].ty.dtype, function.is_none());
            match numbers.get(&value) {
                Some(&number) => formula.link(Link::Constant(number), dtype),
                None => formula.input(Input { value, is_swapped }, dtype),
            }
        }));
        let last = function.map_or(0, |function| {
            formula.link(function.renumbered(|it| operands[it]), result.spec.ty.dtype)
        });
        formula.results.push((result.value, last));
        let is_wide = |it: &(Link, DType)| it.1 == DType::F64;
        let floats = || formula.links.iter().filter(|it| it.1 != DType::Bool);
        let has_one_width = floats().all(|it| it.1.is_float() && is_wide(it) == formula.is_f64());
        (has_one_width && floats().count() > 0 && !formula.inputs.is_empty()).then_some(formula)
    }

    pub fn is_f64(&self) -> bool {
        self.links.iter().any(|it| it.1 == DType::F64)
    }

    pub fn functions(&self) -> impl Iterator<Item = Link> {
        self.links.iter().map(|it| it.0).filter(|it| it.is_function())
    }

    /// This formula, and then another that may read its results as they lie.
    pub fn followed_by(mut self, next: &Formula) -> Formula {
        let mut places = Vec::new();
        for &(link, dtype) in &next.links {
            places.push(match link {
                Link::Input(input) => self.input(next.inputs[input], dtype),
                _ => self.link(link.renumbered(|it| places[it]), dtype),
            });
        }
        self.results.extend(next.results.iter().map(|&(value, link)| (value, places[link])));
        self
    }

    /// This formula, with the one that gives an input in place of that input.
    pub fn inlining(&self, inner: &Formula) -> Formula {
        let mut joined = inner.clone().followed_by(self);
        joined.results.drain(..inner.results.len());
        joined
    }

    /// The formula for its results with their halves swapped. `has_halves` says which of its inputs
    /// do not repeat one element along that dimension.
    pub fn swapped(mut self, has_halves: impl Fn(Value) -> bool) -> Formula {
        self.inputs.iter_mut().for_each(|it| it.is_swapped ^= has_halves(it.value));
        self
    }

    /// The kernel that gives these results.
    pub fn chain(&self, results: &[(Value, usize)]) -> Chain {
        let swapped = (0..self.inputs.len()).filter(|&it| self.inputs[it].is_swapped).collect();
        let mut chain = Chain { links: self.links.clone(), results: Vec::new(), swapped };
        chain.results.extend(results.iter().map(|it| it.1));
        chain
    }

    fn input(&mut self, input: Input, dtype: DType) -> usize {
        let own = self.results.iter().find(|it| it.0 == input.value && !input.is_swapped);
        if let Some(&(_, link)) = own {
            return link;
        }
        let index = place_in(&mut self.inputs, input, |a, b| a == b);
        self.link(Link::Input(index), dtype)
    }

    fn link(&mut self, link: Link, dtype: DType) -> usize {
        place_in(&mut self.links, (link, dtype), |a, b| match (a.0, b.0) {
            // The two zeros are equal, and not alike.
            (Link::Constant(x), Link::Constant(y)) => (x.to_bits(), a.1) == (y.to_bits(), b.1),
            _ => a == b,
        })
    }
}

/// Where an item is in a list, to which it is added if it is new.
fn place_in<T>(list: &mut Vec<T>, item: T, are_alike: impl Fn(&T, &T) -> bool) -> usize {
    list.iter().position(|known| are_alike(known, &item)).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

/// If the node can be in a chain, its op on its own operands, or `None` for a swap of halves.
fn function(node: &Node, specs: &[Arc<Spec>]) -> Option<Option<Link>> {
    let (result, first) = (&node.results.first()?.spec, &specs[node.operands.first()?.index]);
    if [result, first].iter().any(|it| is_checked_for_overflow(it)) {
        return None;
    }
    if node.kernel_of::<Rearrange>().is_some_and(|it| it.swaps_halves(first, result)) {
        return Some(None);
    }
    let binary = node.kernel_of().or(node.kernel_of::<WithScalar>().map(|it| &it.op));
    let link = match (node.kernel_of::<Unary>(), binary) {
        (Some(&op), _) if first.ty.dtype.is_float() => Link::Unary(op, 0),
        // Whether such an op checks its terms for overflow depends on its own operands.
        (_, Some(Binary::Mul | Binary::Div)) if is_partial(result) => return None,
        (_, Some(&op)) if first.ty.dtype.is_float() => Link::Binary(op, 0, 1),
        _ if !result.ty.dtype.is_float() => return None,
        _ if node.kernel_of::<Cast>().is_some() => Link::Cast(0),
        _ => node.kernel_of::<Select>().map(|_| Link::Select(0, 1, 2))?,
    };
    Some(Some(link))
}
