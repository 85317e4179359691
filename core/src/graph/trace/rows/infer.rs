//! Gives each value of a graph its role.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::ops::{Kernel, Obstacle, Signature};
use super::{Cut, Role, RowDim, totals};
use crate::graph::trace::{Trace, Traced};
use crate::graph::{Action, Block, Node, Value};
use crate::ops::intrinsic::Passes;
use crate::ops::{CustomOp, custom};
use crate::spmd::layout::Spec;
use crate::spmd::world::Call;
use crate::tensor::shape::{Form, Type};
use crate::{DType, Error, Result, Shape, Tensor};

/// The cut in which the inputs and the results have these roles. It covers the gradients of custom
/// ops too. Of the values in `may_add_up`, ops may take the totals.
pub(super) fn cut(
    trace: &Trace,
    rows: usize,
    [mut inputs, results]: [Vec<Role>; 2],
    may_add_up: BTreeSet<Value>,
) -> Result<Cut> {
    let block = &trace.block;
    inputs.resize(block.params.len(), Role::Shared);
    let is_scale_sensitive = trace.specs.iter().any(|it| it.ty.dtype == DType::F16);
    let cut = Cut { rows, results: results.clone(), is_scale_sensitive, ..Cut::default() };
    let mut inference = Inference { trace, cut, may_add_up, summed_by: BTreeMap::new() };
    inference.block(block, &inputs)?;
    let mut demands = Demands::new();
    for (&value, &role) in block.results.iter().zip(&results) {
        demand(&mut demands, value, role);
    }
    inference.narrow(block, &mut demands);
    inference.check(block)?;
    for (&value, role) in block.results.iter().zip(results) {
        let made_by = block.nodes.iter().find(|node| node.values().any(|it| it == value));
        inference
            .check_use(value, role)
            .map_err(|obstacle| inference.refusal(made_by.and_then(|it| it.call), obstacle))?;
    }
    inference.cut.passes = totals::passes(&block.nodes, |node| inference.totals_taken(node));
    Ok(inference.cut)
}

struct Inference<'a> {
    trace: &'a Trace,
    cut: Cut,
    may_add_up: BTreeSet<Value>,
    /// For each sum, the call that added up the rows.
    summed_by: BTreeMap<Value, Call>,
}

/// The role in which all uses take a value, or `Shared` if they differ.
type Demands = BTreeMap<Value, Role>;

fn demand(demands: &mut Demands, value: Value, role: Role) {
    let known = demands.entry(value).or_insert(role);
    if *known != role {
        *known = Role::Shared;
    }
}

impl Inference<'_> {
    /// Follows the roles forward from the parameters of a block, and gives those of its results.
    fn block(&mut self, block: &Block, params: &[Role]) -> Result<Vec<Role>> {
        self.cut.roles.extend(block.params.iter().map(|it| it.value).zip(params.iter().copied()));
        for node in &block.nodes {
            let signature = self.node(node)?;
            self.assign(node, signature);
        }
        Ok(self.roles(&block.results))
    }

    fn node(&mut self, node: &Node) -> Result<Signature> {
        let given = self.roles(&node.operands);
        let signature = match &node.action {
            Action::Loop { test, body } => {
                let mut variables = given;
                loop {
                    let params = [&[Role::Shared], &variables[..]].concat();
                    self.block(test, &params)?;
                    let mut results = self.block(body, &params)?;
                    self.join(node, &mut results, &variables)?;
                    if results.starts_with(&variables) {
                        results.push(Role::Shared);
                        break Ok(Signature { operands: variables, results });
                    }
                    variables = results[..variables.len()].to_vec();
                }
            }
            Action::Branch(arms) => {
                let mut results = vec![Role::Shared; node.results.len()];
                for arm in arms {
                    let own = self.block(arm, &[])?;
                    self.join(node, &mut results, &own)?;
                }
                Ok(Signature { operands: vec![Role::Shared], results })
            }
            Action::Call(block) => {
                Ok(Signature { results: self.block(block, &given)?, operands: given })
            }
            _ => self.forward(node, given.clone()).or_else(|obstacle| {
                let with_total = |(value, role): (&Value, Role)| match role {
                    Role::Sum if self.may_add_up.contains(value) => Role::Shared,
                    _ => role,
                };
                let given = node.operands.iter().zip(given).map(with_total).collect();
                self.forward(node, given).map_err(|_| obstacle)
            }),
        };
        signature.map_err(|obstacle| self.refusal_of(node, obstacle))
    }

    /// For a node that has no blocks.
    fn forward(&self, node: &Node, given: Vec<Role>) -> Result<Signature, Obstacle> {
        match node.action {
            _ if given.iter().all(|&it| it == Role::Shared) => {
                Ok(Signature { operands: given, results: vec![Role::Shared; node.results.len()] })
            }
            Action::Kernel { .. } => self.kernel(node).forward(&given),
            _ => forward_intrinsic(node, &given),
        }
    }

    /// The values whose totals a node takes, or any node within it.
    fn totals_taken(&self, node: &Node) -> Vec<Value> {
        let uses = node.nested().into_iter().flat_map(|it| self.uses(it));
        uses.filter(|&(value, role)| self.cut.takes_total(value, role)).map(|it| it.0).collect()
    }

    /// Gives each of `roles` one that also suits the other.
    fn join(&self, node: &Node, roles: &mut [Role], others: &[Role]) -> Result<()> {
        for (role, &other) in roles.iter_mut().zip(others) {
            *role = joined(*role, other).map_err(|obstacle| self.refusal(node.call, obstacle))?;
        }
        Ok(())
    }

    fn assign(&mut self, node: &Node, Signature { mut operands, results }: Signature) {
        operands.resize(node.operands.len(), Role::Shared);
        let inner_results = node.blocks().flat_map(|block| &block.results);
        let summed_by = (node.operands.iter().chain(inner_results))
            .find_map(|value| self.summed_by.get(value).copied())
            .or(node.call);
        for (value, role) in node.values().zip(results) {
            self.cut.roles.insert(value, role);
            self.summed_by.extend(summed_by.filter(|_| role == Role::Sum).map(|it| (value, it)));
        }
        self.cut.operands.extend(node.values().next().map(|first| (first, operands)));
    }

    /// Lets a micro-batch make only its own rows of a shared value, if no use needs more. That
    /// spares it the whole of a large noise or of a state of zeros.
    fn narrow(&mut self, block: &Block, demands: &mut Demands) {
        for node in block.nodes.iter().rev() {
            if let [result] = &node.results[..]
                && self.cut.role(result.value) == Role::Shared
                && let Some(&wanted) = demands.get(&result.value)
                && let Some(signature) = self.backward(node, wanted)
            {
                self.assign(node, signature);
            }
            self.uses(node).into_iter().for_each(|(value, role)| demand(demands, value, role));
            node.blocks().for_each(|inner| self.narrow(inner, demands));
        }
    }

    /// The way in which a node of shared operands gives its one result in the wanted role.
    fn backward(&self, node: &Node, wanted: Role) -> Option<Signature> {
        let signature = match (&node.action, wanted, passes(node)) {
            (Action::Kernel { .. }, Role::Rows(along), _) => self.kernel(node).backward(along)?,
            (_, Role::Rows(_) | Role::Sum, Passes::Operands(passed)) => {
                passing(node, passed, wanted, wanted)
            }
            _ => return None,
        };
        let operands = node.operands.iter().zip(&signature.operands);
        let mut all =
            operands.map(|(&it, &role)| (it, role)).chain([(node.results[0].value, wanted)]);
        all.all(|(value, role)| self.has_room(value, role)).then_some(signature)
    }

    /// Whether every value can be had in the role in which it is used.
    fn check(&mut self, block: &Block) -> Result<()> {
        for node in &block.nodes {
            node.blocks().try_for_each(|inner| self.check(inner))?;
            let results = node.values().map(|value| (value, self.cut.role(value)));
            for (value, role) in self.uses(node).into_iter().chain(results) {
                self.check_use(value, role).map_err(|it| self.refusal_of(node, it))?;
            }
            if let Action::Kernel { op, .. } = &node.action
                && let Some(op) = custom(op).filter(|it| it.has_gradient())
                && self.trace.differentiated.contains(&node.results[0].value)
            {
                self.cut.is_scale_sensitive = true;
                self.cut_gradient(node, op).map_err(|error| node.blame(error))?;
            }
        }
        Ok(())
    }

    fn cut_gradient(&mut self, node: &Node, op: &CustomOp) -> Result<()> {
        let (result, roles) =
            (&node.results[0], Vec::from_iter(self.uses(node).iter().map(|it| it.1)));
        if result.spec.ty.dtype.is_float() && roles.iter().any(|&it| it != Role::Shared) {
            let role = self.cut.role(result.value);
            let gradient = CutGradient::of(op, &self.kernel(node), &roles, role)?;
            self.cut.gradients.insert(result.value, Arc::new(gradient));
        }
        Ok(())
    }

    fn check_use(&self, value: Value, wanted: Role) -> Result<(), Obstacle> {
        let ty = self.trace.type_of(value);
        let is_empty = ty.form == Form::Unwritten;
        match (self.cut.role(value), wanted) {
            _ if !self.has_room(value, wanted) => Err(Obstacle::LosesRows),
            (own, _) if own == wanted => Ok(()),
            (Role::Shared, _) if !ty.is_array() || is_empty => Ok(()),
            (Role::Sum, _) if self.may_add_up.contains(&value) => Ok(()),
            (Role::Sum, _) => Err(Obstacle::NeedsTotal),
            (Role::Rows(_), Role::Shared | Role::Sum) => Err(Obstacle::NeedsAllRows),
            _ => Err(Obstacle::LosesRows),
        }
    }

    /// Whether the sizes of a value are known to suit a role.
    fn has_room(&self, value: Value, role: Role) -> bool {
        let Role::Rows(RowDim { dim, inner }) = role else { return true };
        let ty = self.trace.type_of(value);
        let fits = |&size: &usize| size != Shape::UNKNOWN && size % (self.cut.rows * inner) == 0;
        ty.form == Form::Unwritten || ty.shape.get(dim).is_some_and(fits)
    }

    /// Its operands and what its blocks give, each with the role in which the node takes it.
    fn uses(&self, node: &Node) -> Vec<(Value, Role)> {
        if let Passes::NoElements = passes(node) {
            return Vec::new();
        }
        let taken = node.values().next().and_then(|first| self.cut.operands.get(&first));
        let taken = taken.cloned().unwrap_or_else(|| self.roles(&node.operands));
        let mut uses = Vec::from_iter(node.operands.iter().copied().zip(taken));
        let giving = match &node.action {
            Action::Loop { body, .. } => vec![body],
            _ => node.blocks().filter(|block| block.failure().is_none()).collect(),
        };
        for block in giving {
            uses.extend(
                block.results.iter().copied().zip(node.values().map(|it| self.cut.role(it))),
            );
        }
        uses
    }

    fn roles(&self, values: &[Value]) -> Vec<Role> {
        values.iter().map(|&value| self.cut.role(value)).collect()
    }

    fn kernel<'a>(&'a self, node: &'a Node) -> Kernel<'a> {
        let Action::Kernel { op, .. } = &node.action else { unreachable!("it is a kernel") };
        Kernel {
            op,
            operands: self.trace.operand_types(node),
            results: node.results.iter().map(|it| Type::clone(&it.spec.ty)).collect(),
            rows: self.cut.rows,
            mesh: &self.trace.mesh,
        }
    }

    /// For a total, it also names the call that took it.
    fn refusal_of(&self, node: &Node, obstacle: Obstacle) -> Error {
        let total = node.operands.iter().find_map(|value| self.summed_by.get(value));
        match total.filter(|&&it| obstacle == Obstacle::NeedsTotal && Some(it) != node.call) {
            Some(call) => {
                let (op, origin) = (call.op, call.origin());
                self.refusal(node.call, format!("{obstacle}, from `{op}` at {origin}"))
            }
            None => self.refusal(node.call, obstacle),
        }
    }

    fn refusal(&self, call: Option<Call>, cause: impl std::fmt::Display) -> Error {
        let error = Error::invalid(format!("the batch cannot be cut into micro-batches: {cause}"));
        call.into_iter().fold(error.of_capture(), |error, call| call.blame(error))
    }
}

fn passes(node: &Node) -> Passes {
    match &node.action {
        Action::Intrinsic(intrinsic) => intrinsic.passes(),
        Action::Move { .. } | Action::Send | Action::Detach => Passes::Operands(&[0]),
        _ => Passes::Nothing,
    }
}

/// For what has no sharding rule, and only hands values on.
fn forward_intrinsic(node: &Node, given: &[Role]) -> Result<Signature, Obstacle> {
    match passes(node) {
        Passes::Nothing => Ok(passing(node, &[], Role::Shared, Role::Shared)),
        Passes::NoElements => {
            let results = vec![Role::Shared; node.results.len()];
            Ok(Signature { operands: given.to_vec(), results })
        }
        Passes::Operands(passed) => {
            let mut roles = passed.iter().filter_map(|&index| given.get(index).copied());
            let role = roles.try_fold(Role::Shared, joined)?;
            Ok(passing(node, passed, role, role))
        }
        Passes::Stacked { axis } => {
            let ndim = node.results[0].spec.ty.ndim() as isize;
            let result = match given[0] {
                Role::Rows(it) if it.dim as isize >= axis.rem_euclid(ndim) => {
                    Role::Rows(RowDim { dim: it.dim + 1, ..it })
                }
                role => role,
            };
            Ok(passing(node, &[0], given[0], result))
        }
    }
}

fn passing(node: &Node, passed: &[usize], taken: Role, given: Role) -> Signature {
    let role = |index| if passed.contains(&index) { taken } else { Role::Shared };
    let operands = (0..node.operands.len()).map(role).collect();
    Signature { operands, results: vec![given; node.results.len()] }
}

/// The role of a value that may be either of two.
fn joined(a: Role, b: Role) -> Result<Role, Obstacle> {
    match (a, b) {
        (Role::Shared, role) | (role, Role::Shared) => Ok(role),
        _ if a == b => Ok(a),
        _ => Err(Obstacle::LosesRows),
    }
}

/// The gradient of a custom op. It is code on global tensors like the loss, and is cut like it.
pub(super) struct CutGradient {
    pub trace: Trace,
    pub cut: Cut,
    /// Which operands it gives a gradient.
    pub gives: Vec<bool>,
}

impl CutGradient {
    /// For an op that takes its operands and gives its result in these roles.
    pub fn of(
        op: &CustomOp,
        kernel: &Kernel,
        operands: &[Role],
        result: Role,
    ) -> Result<CutGradient> {
        let types = kernel.operands.iter().copied().chain([&kernel.results[0]; 2]);
        let input = |ty: &Type| {
            Tensor::absent(Spec { ty: ty.clone(), layout: kernel.mesh.replicated() }.into())
        };
        let mut gives = Vec::new();
        let trace =
            Trace::capture(kernel.mesh, [&[], &Vec::from_iter(types.map(input))], false, |all| {
                let [operands @ .., result, cotangent] = &all[..] else { unreachable!() };
                let gradients = op.gradients(operands, result, cotangent)?;
                gives.extend(gradients.iter().map(Option::is_some));
                Ok(Traced {
                    results: gradients.into_iter().flatten().collect(),
                    ..Traced::default()
                })
            })?;
        // What all micro-batches share gets a term of its gradient from each, and the reverse.
        let of_gradient = |role: Role| match role {
            Role::Shared => Role::Sum,
            Role::Sum => Role::Shared,
            Role::Rows(_) => role,
        };
        let inputs = [operands, &[result, of_gradient(result)]].concat();
        let given = operands.iter().zip(&gives).filter(|(_, gives)| **gives);
        let results = given.map(|(&role, _)| of_gradient(role)).collect();
        let cut = cut(&trace, kernel.rows, [inputs, results], BTreeSet::new())?;
        Ok(CutGradient { trace, cut, gives })
    }
}
