//! Sharding rules, as data.

use std::ops::Range;

use smallvec::SmallVec;

use crate::Placement;
use crate::spmd::layout::Placements;
use crate::tensor::shape::Type;

/// The factor of each dimension of one tensor. `None` is a dimension that must stay whole.
pub(crate) type Factors = SmallVec<[Option<usize>; 6]>;

/// For each mesh axis, the placement that a result should take, if it matters.
pub(crate) type Destination = SmallVec<[Option<Placement>; 3]>;

/// How an op may be cut among ranks.
///
/// Factors are like the letters of an einsum: dimensions that share one are cut together. When a
/// mesh axis shards a factor, an operand without it is replicated, and a result without it is a
/// partial sum.
#[derive(Default)]
pub(crate) struct Rule {
    pub operands: Vec<Factors>,
    pub results: Vec<Factors>,
    /// Sets of operands in which the op is jointly linear. If one set is partial and the other
    /// operands are replicated, the results are partial.
    pub linear: Vec<SmallVec<[usize; 2]>>,
    /// The op gives the values of its operand, up to rounding.
    pub keeps_values: bool,
    /// The op puts in a constant, which only one term of a partial result may have.
    pub fills: bool,
    /// An operand that is added to the result, and so must be partial whenever the result is.
    pub addend: Option<usize>,
    /// The op combines the ranks' summaries itself, so a result without the factor is replicated.
    pub combines: bool,
    /// The op fetches the elements that it needs, wherever its operands are sharded.
    pub fetches: bool,
    /// Where an op that fetches sends its results, on the axes where they are not partial.
    pub destinations: Vec<Destination>,
    /// Factors whose pieces need each other, as the positions of attention do. Where one is divided,
    /// the op makes transfers of its own, which only a dry run can price.
    pub coupled: Range<usize>,
    /// Leaves no choice: all operands and results have these placements.
    pub fixed: Option<Placements>,
    pub exchange: Option<Exchange>,
    /// An operand that the op does not read. It never moves, and the others follow it.
    pub guide: Option<usize>,
}

/// An all-to-all that an op makes itself. It is the only way to divide the factor `to`: the tensors
/// that have that factor are sharded on it, and the others on one of `from`.
pub(crate) struct Exchange {
    pub from: Range<usize>,
    pub to: usize,
}

impl Rule {
    pub fn new(
        operands: impl IntoIterator<Item = Factors>,
        results: impl IntoIterator<Item = Factors>,
    ) -> Rule {
        let (operands, results) = (Vec::from_iter(operands), Vec::from_iter(results));
        Rule { operands, results, ..Rule::default() }
    }

    /// Each dimension of the results is a factor, and operands broadcast to it.
    pub fn elementwise(operands: &[&Type], results: &[Type]) -> Rule {
        let shape = &results[0].shape;
        let aligned = |operand: &&Type| {
            let dims = shape.len() - operand.ndim()..;
            let factor =
                |(dim, &size): (usize, &usize)| (size != 1 || shape[dim] == 1).then_some(dim);
            dims.zip(operand.shape.iter()).map(factor).collect()
        };
        Rule::new(operands.iter().map(aligned), results.iter().map(|_| factors(0..shape.len())))
    }

    pub fn fixed(placements: &Placements) -> Rule {
        Rule { fixed: Some(placements.clone()), ..Rule::default() }
    }

    pub fn linear_in(mut self, operands: impl IntoIterator<Item = usize>) -> Rule {
        let mut set = SmallVec::from_iter(operands);
        set.sort_unstable();
        self.linear.push(set);
        self
    }

    pub fn is_linear_in(&self, set: usize, operand: usize) -> bool {
        self.linear[set].binary_search(&operand).is_ok()
    }
}

/// Dimensions that can all be cut.
pub(crate) fn factors(ids: impl IntoIterator<Item = usize>) -> Factors {
    ids.into_iter().map(Some).collect()
}
