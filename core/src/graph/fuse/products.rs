//! Has the kernel of a product add to a sum in place, which spares writing the product and reading it
//! back. Such sums are a residual stream, an adapter's change, and a gradient with several terms.

use std::sync::Arc;

use super::{REACH, is_partial, kernel, makers};
use crate::graph::{Block, Value};
use crate::ops::AddProduct;
use crate::spmd::layout::Spec;

/// The products that are joined into sums stay, unused.
pub(super) fn add_in_place(block: &mut Block, specs: &[Arc<Spec>], uses: &[usize]) {
    let (makers, nodes) = (makers(&block.nodes), &mut block.nodes);
    for position in 0..nodes.len() {
        let Some([x, y]) = nodes[position].summands(specs) else { continue };
        let joined = |[term, other]: [Value; 2]| {
            let made = *makers.get(&term).filter(|&&it| position - it <= REACH)?;
            let product = &nodes[made];
            // A product of partial factors checks its terms for overflow.
            let is_free = uses[term.index] == 1
                && product.task == nodes[position].task
                && product.operands.len() == 2
                && !product.operands.iter().any(|it| is_partial(&specs[it.index]));
            let op = AddProduct(product.kernel_of().filter(|_| is_free).cloned()?);
            Some((made, op, [&product.operands[..], &[other]].concat()))
        };
        let latest = [[x, y], [y, x]].into_iter().filter_map(joined).max_by_key(|it| it.0);
        if let Some((_, op, operands)) = latest {
            (nodes[position].action, nodes[position].operands) = (kernel(op, 0), operands);
        }
    }
}
