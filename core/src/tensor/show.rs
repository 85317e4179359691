//! An op that shows a value.

use std::io::Write;
use std::sync::Arc;

use crate::autodiff::Derivative;
use crate::ops::apply::composite;
use crate::ops::intrinsic::{Intrinsic, Passes, perform_all};
use crate::spmd::layout::Spec;
use crate::{Result, Tensor};

impl Tensor {
    /// Writes the label and the global value to rank 0's standard output. In a compiled function,
    /// that happens each time the graph runs. Every rank must call it.
    #[track_caller]
    pub fn print(&self, label: &str) -> Result<()> {
        composite("print", &[self], || {
            perform_all(Arc::new(Print(label.to_owned())), vec![everywhere(self)?]).map(drop)
        })
    }
}

fn everywhere(tensor: &Tensor) -> Result<Tensor> {
    let whole = tensor.mesh().whole();
    whole
        .world()
        .allow_transfers(|| tensor.detach().moved(whole.replicated().placements())?.sent_to(whole))
}

#[derive(Debug, PartialEq)]
struct Print(String);

impl Derivative for Print {}

impl Intrinsic for Print {
    fn name(&self) -> &'static str {
        "print"
    }

    fn attributes(&self) -> String {
        format!("{:?}", self.0)
    }

    fn passes(&self) -> Passes {
        Passes::NoElements
    }

    fn infer(&self, _: &[&Spec]) -> Result<Vec<Spec>> {
        Ok(Vec::new())
    }

    fn evaluate(&self, operands: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let (tensor, piece) = (&operands[0], everywhere(&operands[0])?.into_piece()?);
        if tensor.mesh().world().rank() == 0 {
            let text = format!(
                "{}: {} = {}\n",
                self.0,
                tensor.spec.ty,
                super::print::elements(&piece, None)
            );
            // A reader that has gone away must not fail one rank alone.
            let _ = std::io::stdout().write_all(text.as_bytes());
        }
        Ok(Vec::new())
    }

    fn has_effect(&self) -> bool {
        true
    }
}
