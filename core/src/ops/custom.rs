//! Ops that programs define.

use std::collections::BTreeMap;
use std::panic::Location;
use std::sync::Arc;

use oarlock_kernels::Array;

use super::{Local, Op};
use crate::autodiff::{Backward, Gradients, Saves};
use crate::error::ensure;
use crate::graph::trace::RowRange;
use crate::ops::apply::apply;
use crate::spmd::overflow::Terms;
use crate::spmd::rule::{Factors, Rule};
use crate::tensor::shape::{Type, agreed};
use crate::tensor::symbolic::Binder;
use crate::{DType, Error, Result, Shape, Shards, Tensor};

/// An op of your own: a function of local pieces, a sharding rule and a gradient.
///
/// The rule is a signature like `ij,j->i`, with a letter for each dimension of each operand and
/// of the result. Dimensions with one letter have one size, and are cut together.
///
/// - Ranks may cut a lower-case letter. If the result lacks it, each rank's result is a term of a
///   sum, and the op's result is partial.
/// - An upper-case letter is always whole.
/// - A leading `...` stands for any number of dimensions that may be cut, the same in each term.
///
/// Operands are moved only where they do not fit the rule.
#[derive(derive_more::Debug, Clone)]
#[debug("{name}: {signature}")]
pub struct CustomOp {
    name: &'static str,
    signature: String,
    dtype: Option<DType>,
    linear: Vec<Vec<usize>>,
    function: Arc<Function>,
    gradient: Option<Arc<Gradient>>,
    /// In a micro-batch, the rows that each operand has.
    rows: Vec<Option<RowRange>>,
    pub(crate) may_read_regions: bool,
}

type Function = dyn Fn(&Shards) -> Result<Tensor> + Send + Sync;
type Gradient = dyn Fn(&[Tensor], &Tensor, &Tensor) -> Result<Vec<Option<Tensor>>> + Send + Sync;

impl CustomOp {
    /// An op whose `function` computes this rank's piece of the result. Pieces may be empty.
    pub fn new(
        name: &'static str,
        signature: &str,
        function: impl Fn(&Shards) -> Result<Tensor> + Send + Sync + 'static,
    ) -> CustomOp {
        let (signature, function) = (signature.to_owned(), Arc::new(function));
        CustomOp {
            name,
            signature,
            dtype: None,
            linear: Vec::new(),
            function,
            gradient: None,
            rows: Vec::new(),
            may_read_regions: true,
        }
    }

    /// Sets the dtype of the result, which is otherwise that of the first operand.
    pub fn returning(self, dtype: DType) -> CustomOp {
        CustomOp { dtype: Some(dtype), ..self }
    }

    /// Says that the op is linear in these operands together, so it takes them partial and gives
    /// a partial result. A sum is `linear_in([0, 1])`; a product is linear in `[0]` and in `[1]`.
    pub fn linear_in(mut self, operands: impl Into<Vec<usize>>) -> CustomOp {
        self.linear.push(operands.into());
        self
    }

    /// Says that the function does not call [`Shards::region`]. A micro-batch may then give it rows
    /// that form no range, as those of time-first tokens do not.
    pub fn ignoring_regions(self) -> CustomOp {
        CustomOp { may_read_regions: false, ..self }
    }

    /// From the operands, the result and the result's gradient, `gradient` gives each operand's
    /// gradient, or `None` for zero.
    ///
    /// It works on global tensors, with any ops. So it needs no thought of ranks, and can be
    /// differentiated in turn.
    pub fn with_gradient(
        self,
        gradient: impl Fn(&[Tensor], &Tensor, &Tensor) -> Result<Vec<Option<Tensor>>>
        + Send
        + Sync
        + 'static,
    ) -> CustomOp {
        CustomOp { gradient: Some(Arc::new(gradient)), ..self }
    }

    /// Runs the op on at least one operand.
    #[track_caller]
    pub fn apply(&self, operands: &[&Tensor]) -> Result<Tensor> {
        if operands.is_empty() {
            let name = |message: &str| format!("{}: {message}", self.name);
            return Err(Error::invalid("there are no operands").locate(Location::caller(), name));
        }
        apply(self.clone(), Vec::from_iter(operands.iter().copied().cloned()))
    }
}

/// Clones of one op are equal, until one of them is given another rule or dtype.
impl PartialEq for CustomOp {
    fn eq(&self, other: &CustomOp) -> bool {
        let [own, others] = [self, other].map(|it| (&it.signature, it.dtype, &it.linear, &it.rows));
        Arc::ptr_eq(&self.function, &other.function) && own == others
    }
}

/// The label of a dimension is the code of its letter. Those that `...` stands for count from here.
const LEADING: usize = u8::MAX as usize;

impl CustomOp {
    pub(crate) fn on_rows(&self, rows: Vec<Option<RowRange>>) -> CustomOp {
        CustomOp { rows, ..self.clone() }
    }

    pub(crate) fn has_gradient(&self) -> bool {
        self.gradient.is_some()
    }

    /// Calls the gradient, which it must have, and checks what that gives.
    pub(crate) fn gradients(
        &self,
        operands: &[Tensor],
        result: &Tensor,
        cotangent: &Tensor,
    ) -> Result<Gradients> {
        let (gradient, count) = (self.gradient.as_ref().expect("it has one"), operands.len());
        let gradients = gradient(operands, result, cotangent)?;
        ensure!(gradients.len() == count, "it gave {} gradients, not {count}", gradients.len());
        for (gradient, operand) in gradients.iter().zip(operands) {
            if let Some(gradient) = gradient {
                let fits = gradient.shape().agreed(operand.shape()).is_some()
                    && gradient.mesh().is_kin(operand.mesh());
                ensure!(fits, "it gave {gradient:?} for the operand {operand:?}");
            }
        }
        Ok(gradients)
    }

    /// The labels of each operand, and then of the result.
    fn labels(&self, operands: &[&Type]) -> Result<Vec<Vec<usize>>> {
        let signature = &self.signature;
        let malformed = || Error::invalid(format!("`{signature}` is not of the form `ij,j->i`"));
        let (given, result) = signature.split_once("->").ok_or_else(malformed)?;
        let terms = Vec::from_iter(given.split(',').chain([result]).map(str::trim));
        let count = terms.len() - 1;
        ensure!(count == operands.len(), "`{signature}` takes {count} operands");
        let leading = terms.iter().zip(operands).find_map(|(term, operand)| {
            Some(operand.ndim().saturating_sub(term.strip_prefix("...")?.len()))
        });
        let parse = |term: &str| {
            let (leading, letters) = match term.strip_prefix("...") {
                Some(letters) => (leading.ok_or_else(malformed)?, letters),
                None => (0, term),
            };
            ensure!(letters.bytes().all(|it| it.is_ascii_alphabetic()), "{}", malformed());
            let repeats = letters.chars().any(|letter| letters.matches(letter).count() > 1);
            ensure!(!repeats, "a letter repeats within a term of `{signature}`");
            Ok((LEADING..LEADING + leading).chain(letters.bytes().map(usize::from)).collect())
        };
        terms.into_iter().map(parse).collect()
    }
}

impl Op for CustomOp {
    fn name(&self) -> &'static str {
        self.name
    }

    fn bound(&self, bind: &mut Binder) -> Result<Option<Arc<dyn Op>>> {
        let rows = self.rows.iter().map(|rows| rows.map(|it| it.bound(bind)).transpose());
        Ok(Some(Arc::new(self.on_rows(rows.collect::<Result<_>>()?))))
    }

    fn runs_user_code(&self) -> bool {
        true
    }

    fn may_fault(&self) -> bool {
        true
    }

    fn infer(&self, operands: &[&Type]) -> Result<Vec<Type>> {
        let (labels, signature) = (self.labels(operands)?, &self.signature);
        let known = |set: &Vec<usize>| set.iter().all(|&index| index < operands.len());
        ensure!(self.linear.iter().all(known), "`linear_in` names an operand that it lacks");
        let mut sizes = BTreeMap::new();
        for (index, (labels, operand)) in labels.iter().zip(operands).enumerate() {
            let agrees = |(label, size)| {
                let known = sizes.entry(label).or_insert(size);
                agreed(*known, size).map(|size| *known = size).is_some()
            };
            let fits = labels.len() == operand.ndim()
                && labels.iter().zip(operand.shape.iter().copied()).all(agrees);
            ensure!(fits, "operand {index} does not fit `{signature}`");
        }
        let shape = labels[operands.len()].iter().map(|label| sizes.get(label).copied());
        let unknown =
            || Error::invalid(format!("only the result of `{signature}` has some letter"));
        let shape = shape.collect::<Option<Shape>>().ok_or_else(unknown)?;
        Ok(vec![Type::new(self.dtype.unwrap_or(operands[0].dtype), shape)])
    }

    fn rule(&self, operands: &[&Type], _: &[Type]) -> Rule {
        let is_whole = |label| u8::try_from(label).is_ok_and(|it| it.is_ascii_uppercase());
        let factor = |label: usize| (!is_whole(label)).then_some(label);
        let labels = self.labels(operands).expect("the type rule has accepted the signature");
        let mut terms: Vec<Factors> =
            labels.into_iter().map(|it| it.into_iter().map(factor).collect()).collect();
        let result = terms.pop();
        self.linear.iter().fold(Rule::new(terms, result), |rule, set| rule.linear_in(set.clone()))
    }

    fn terms(&self, operands: &[Tensor]) -> Terms {
        Terms::of_product(operands)
    }

    fn run(&self, local: &Local, operands: Vec<Array>) -> Result<Vec<Array>> {
        let piece = Shards::run(local.mesh, local.operands, &self.rows, operands, &*self.function)?;
        let due = Type::new(local.results[0].ty.dtype, &*local.results[0].local_shape());
        let given = Type::new(piece.dtype(), piece.shape());
        ensure!(given == due, "its function gave a piece of {given}, not {due}");
        Ok(vec![piece])
    }

    fn saves(&self) -> Saves {
        if self.gradient.is_some() { Saves::Everything } else { Saves::Nothing }
    }

    fn gradient(&self, backward: &mut Backward) -> Result<Gradients> {
        ensure!(self.has_gradient(), "the op was defined without one");
        let operands = backward.saved_operands()?;
        self.gradients(&operands, &backward.result(0)?, &backward.cotangent(0)?)
    }
}
