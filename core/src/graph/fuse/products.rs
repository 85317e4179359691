//! Has the kernel of a product add to a sum in place, which spares writing the product and reading it
//! back. Such sums are a residual stream, an adapter's change, and a gradient with several terms.

use std::sync::Arc;

use super::{REACH, is_partial, makers};
use crate::graph::{Action, Block, Node, Value};
use crate::ops::{AddProduct, Grouped, Op};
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
                && !product.operands.iter().any(|it| is_partial(&specs[it.index]));
            let op = adding(product).filter(|_| is_free)?;
            Some((made, op, [&product.operands[..], &[other]].concat()))
        };
        let latest = [[x, y], [y, x]].into_iter().filter_map(joined).max_by_key(|it| it.0);
        if let Some((_, op, operands)) = latest {
            nodes[position].action = Action::Kernel { op, symbols: 0, sized: true };
            nodes[position].operands = operands;
        }
    }
}

/// If a node is a product, the op that adds it to one more operand.
fn adding(node: &Node) -> Option<Arc<dyn Op>> {
    match node.kernel_of::<Grouped>() {
        Some(grouped) => grouped.adding(),
        None if node.operands.len() == 2 => Some(Arc::new(AddProduct(node.kernel_of().cloned()?))),
        None => None,
    }
}
