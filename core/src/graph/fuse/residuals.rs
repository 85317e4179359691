//! Has the kernel of a norm make the sum that it normalises, and that of its gradient add the
//! gradient that bypasses it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use oarlock_kernels::Norm;

use super::{REACH, is_partial, kernel, makers};
use crate::graph::{Block, Node, Value};
use crate::ops::{Dropout, NormGrad, ResidualNorm};
use crate::spmd::layout::Spec;

pub(super) fn add_within_norms(block: &mut Block, specs: &[Arc<Spec>], uses: &[usize]) {
    let mut pass = Pass { makers: makers(&block.nodes), nodes: &mut block.nodes, specs, uses };
    let positions = 0..pass.nodes.len();
    let sums = positions.filter_map(|it| pass.forward(it).or_else(|| pass.backward(it)));
    let (joined, mut position) = (BTreeSet::from_iter(sums), 0..);
    block.nodes.retain(|_| position.next().is_some_and(|it| !joined.contains(&it)));
}

/// Its methods return the position of the sum that they have joined.
struct Pass<'a> {
    nodes: &'a mut [Node],
    makers: BTreeMap<Value, usize>,
    specs: &'a [Arc<Spec>],
    uses: &'a [usize],
}

impl Pass<'_> {
    fn forward(&mut self, position: usize) -> Option<usize> {
        let node = &self.nodes[position];
        let (&norm, sum) = (node.kernel_of::<Norm>()?, node.operands[0]);
        let added = self.maker_near(sum, position)?;
        let mut summands = self.nodes[added].summands(self.specs)?;
        let is_read =
            self.nodes[added + 1..position].iter().flat_map(Node::uses).any(|it| it == sum)
                || node.operands[1..].contains(&sum);
        let spec = &self.specs[sum.index];
        if is_read || is_partial(spec) || spec.ty.routed.is_some() {
            return None;
        }
        summands.sort_by_key(|it| self.makers.get(it));
        let [x, mut branch] = summands;
        let dropped = self.maker_near(branch, added).filter(|_| self.uses[branch.index] == 1);
        let dropped = dropped.map(|it| &self.nodes[it]);
        let dropout = dropped.and_then(Node::kernel_of::<Dropout>).copied();
        let mut symbols = &[][..];
        if let Some(dropped) = dropped.filter(|_| dropout.is_some()) {
            (branch, symbols) = (dropped.operands[0], &dropped.operands[1..]);
        }
        self.nodes[position] = node.beside(
            kernel(ResidualNorm { norm, dropout }, symbols.len()),
            [&[x, branch], &node.operands[1..], symbols].concat(),
            [&self.nodes[added].results[..], &node.results].concat(),
        );
        self.makers.insert(sum, position);
        Some(added)
    }

    fn backward(&mut self, position: usize) -> Option<usize> {
        let mut summands = self.nodes[position].summands(self.specs)?;
        summands.sort_by_key(|it| self.makers.get(it));
        let [addend, dx] = summands;
        let made =
            self.maker_near(dx, position).filter(|it| self.makers.get(&addend) != Some(it))?;
        let (sum, gradient) = (self.nodes[position].results[0].clone(), &mut self.nodes[made]);
        let fits = gradient.kernel_of::<NormGrad>().is_some()
            && gradient.operands.len() == 3
            && gradient.results[0].value == dx
            && self.uses[dx.index] == 1
            && sum.spec.ty.routed.is_none();
        fits.then(|| {
            self.makers.insert(sum.value, made);
            gradient.operands.push(addend);
            gradient.results[0] = sum;
            position
        })
    }

    fn maker_near(&self, value: Value, position: usize) -> Option<usize> {
        let is_near = |&it: &usize| {
            (1..=REACH).contains(&position.wrapping_sub(it))
                && self.nodes[it].task == self.nodes[position].task
        };
        self.makers.get(&value).copied().filter(is_near)
    }
}
