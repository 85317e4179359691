//! What a graph makes of several elementwise ops.

use oarlock_kernels::{Array, Chain, Link};

use super::{Local, Op};
use crate::Result;
use crate::spmd::rule::Rule;
use crate::tensor::shape::Type;

impl Op for Chain {
    fn name(&self) -> &'static str {
        "fused"
    }

    /// A function that is read several times gets a name, so the text grows only with the links.
    fn attributes(&self) -> String {
        let (mut shown, mut named) = (Vec::<String>::new(), Vec::new());
        for (index, &(link, dtype)) in self.links.iter().enumerate() {
            let operands = Vec::from_iter(link.operands().map(|it| &*shown[it])).join(", ");
            let mut text = match link {
                Link::Input(input) if self.swapped.contains(&input) => format!("swap(x{input})"),
                Link::Input(input) => format!("x{input}"),
                Link::Constant(number) => format!("{number:?}"),
                Link::Cast(_) => format!("{dtype}({operands})"),
                Link::Unary(op, _) => format!("{}({operands})", op.name()),
                Link::Binary(op, ..) => format!("{}({operands})", op.name()),
                Link::Select(..) => format!("select({operands})"),
            };
            let reads =
                self.links.iter().flat_map(|it| it.0.operands()).chain(self.results.clone());
            if link.is_function() && reads.filter(|&it| it == index).count() > 1 {
                let name = format!("y{}", named.len());
                named.push(format!("{name} = {}; ", std::mem::replace(&mut text, name.clone())));
            }
            shown.push(text);
        }
        named.concat() + &Vec::from_iter(self.results.iter().map(|&it| &*shown[it])).join(", ")
    }

    fn rule(&self, operands: &[&Type], results: &[Type]) -> Rule {
        Rule::elementwise(operands, results)
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        Ok(self.evaluate(operands, &local.results[0].local_shape())?)
    }
}
