//! How rows pass through one op. Its sharding rule says most of that: micro-batches are like ranks
//! that cannot communicate.

use std::sync::Arc;

use super::{Role, RowDim};
use crate::graph::trace::probe;
use crate::ops::{Op, custom};
use crate::spmd::rule::{Factors, Rule, factors};
use crate::tensor::shape::Type;
use crate::{Mesh, Result, Shape};

/// The roles in which a node takes its operands and gives its results.
pub(super) struct Signature {
    /// Any that it leaves out at the end are shared, as the numbers of an op's attributes are.
    pub operands: Vec<Role>,
    pub results: Vec<Role>,
}

/// Why an op cannot run on a micro-batch.
#[derive(Clone, Copy, PartialEq, derive_more::Display)]
pub(super) enum Obstacle {
    #[display("it needs all rows at once")]
    NeedsAllRows,
    #[display("it pairs each row with other rows")]
    PairsRows,
    #[display("it picks or moves rows by their position")]
    ReadsPosition,
    #[display("it needs a total over all rows")]
    NeedsTotal,
    #[display("its function communicates when rows are sharded")]
    Communicates,
    #[display("it does not keep the rows along one dimension of known size")]
    LosesRows,
}

pub(super) struct Kernel<'a> {
    pub op: &'a Arc<dyn Op>,
    pub operands: Vec<&'a Type>,
    pub results: Vec<Type>,
    pub rows: usize,
    pub mesh: &'a Mesh,
}

impl Kernel<'_> {
    /// Some operand is not shared. Those that are may be taken in any role.
    pub fn forward(&self, given: &[Role]) -> Result<Signature, Obstacle> {
        let given = &given[..self.operands.len()];
        let with_rows = given.iter().enumerate().find_map(|(index, role)| match role {
            Role::Rows(along) => Some((index, *along)),
            _ => None,
        });
        let signature = match with_rows {
            None => self.distributed(given)?,
            Some((_, along)) if self.op.is_reshape() => {
                let shapes = [&self.operands[0].shape, &self.results[0].shape];
                let after = reshaped(shapes, along, self.rows).ok_or(Obstacle::LosesRows)?;
                Signature { operands: vec![Role::Rows(along)], results: vec![Role::Rows(after)] }
            }
            Some((index, along)) => {
                let rule = self.rule();
                let factor = rule.operands[index][along.dim].ok_or(Obstacle::NeedsAllRows)?;
                self.divided(&rule, factor, along.inner)?
            }
        };
        let differs = |(own, taken): &(&Role, &Role)| own != taken && **own != Role::Shared;
        match given.iter().zip(&signature.operands).find(differs) {
            Some((Role::Sum, _)) => Err(Obstacle::NeedsTotal),
            Some(_) => Err(Obstacle::PairsRows),
            None => Ok(signature),
        }
    }

    /// How it makes only some rows of its result, if it can.
    pub fn backward(&self, along: RowDim) -> Option<Signature> {
        if self.op.is_reshape() {
            let shapes = [&self.results[0].shape, &self.operands[0].shape];
            let operands = vec![Role::Rows(reshaped(shapes, along, self.rows)?)];
            return Some(Signature { operands, results: vec![Role::Rows(along)] });
        }
        let rule = self.rule();
        let factor = (*rule.results[0].get(along.dim)?).filter(|_| custom(self.op).is_none())?;
        self.divided(&rule, factor, along.inner).ok()
    }

    /// Each micro-batch applies the op to its terms.
    fn distributed(&self, given: &[Role]) -> Result<Signature, Obstacle> {
        let sums = Vec::from_iter((0..given.len()).filter(|&it| given[it] == Role::Sum));
        let mut rule = self.rule();
        if rule.keeps_values {
            rule = rule.linear_in([0]);
        }
        let set = rule.linear.iter().find(|set| sums.iter().all(|it| set.contains(it)));
        let set = set.filter(|_| !rule.fills).ok_or(Obstacle::NeedsTotal)?;
        let role = |index| if set.contains(&index) { Role::Sum } else { Role::Shared };
        let operands = (0..given.len()).map(role).collect();
        Ok(Signature { operands, results: vec![Role::Sum; self.results.len()] })
    }

    /// Each micro-batch takes its range of a factor.
    fn divided(&self, rule: &Rule, factor: usize, inner: usize) -> Result<Signature, Obstacle> {
        let dim_in = |factors: &Factors| factors.iter().position(|&it| it == Some(factor));
        let role = |factors: &Factors| dim_in(factors).map(|dim| Role::Rows(RowDim { dim, inner }));
        let is_folded = rule.results.iter().any(|it| dim_in(it).is_none());
        if is_folded && rule.combines || rule.coupled.contains(&factor) {
            return Err(Obstacle::NeedsAllRows);
        }
        let period = self.rows * inner;
        let (first, ty) = match rule.operands.first() {
            Some(factors) => (factors, self.operands[0]),
            None => (&rule.results[0], &self.results[0]),
        };
        if dim_in(first).is_some_and(|dim| self.op.reads_position(&self.operands, dim, period)) {
            return Err(Obstacle::ReadsPosition);
        }
        // Draws and a custom op's indices continue along a range, so the rows must form one.
        let dims = Vec::from_iter(rule.operands.iter().map(dim_in));
        let is_one_range = dim_in(first).is_none_or(|dim| ty.shape[dim] == period)
            && dims
                .iter()
                .zip(&self.operands)
                .all(|(dim, ty)| dim.is_none_or(|it| ty.shape[it] == period));
        let draws_in_place = self.op.key().is_some() && self.operands.len() != 1;
        if !is_one_range
            && (draws_in_place || custom(self.op).is_some_and(|it| it.may_read_regions))
        {
            return Err(Obstacle::LosesRows);
        }
        if custom(self.op).is_some()
            && probe::communicates(self.op, &self.operands, &dims, self.mesh)
        {
            return Err(Obstacle::Communicates);
        }
        let operand = |(index, factors)| match role(factors) {
            None if is_folded && rule.addend == Some(index) => Role::Sum,
            role => role.unwrap_or(Role::Shared),
        };
        Ok(Signature {
            operands: rule.operands.iter().enumerate().map(operand).collect(),
            results: rule.results.iter().map(|it| role(it).unwrap_or(Role::Sum)).collect(),
        })
    }

    /// An op that fixes its placements still works element by element.
    fn rule(&self) -> Rule {
        let rule = self.op.rule(&self.operands, &self.results);
        if rule.fixed.is_none() {
            return rule;
        }
        let all = |ty: &Type| factors(0..ty.ndim());
        Rule::new(self.operands.iter().copied().map(all), self.results.iter().map(all))
            .linear_in(0..self.operands.len())
    }
}

/// Where the rows lie after a reshape. The sizes before them or those after them must be known.
fn reshaped([from, to]: [&Shape; 2], along: RowDim, rows: usize) -> Option<RowDim> {
    let product = |sizes: &[usize]| {
        let is_counted = !sizes.contains(&Shape::UNKNOWN) && !sizes.contains(&0);
        is_counted.then(|| sizes.iter().product::<usize>())
    };
    let quotient = |a: usize, b: usize| (b > 0 && a.is_multiple_of(b)).then(|| a / b);
    let outer = quotient(product(&from[along.dim..=along.dim])?, rows * along.inner)?;
    let before = product(&from[..along.dim]).map(|it| it * outer);
    let after = product(&from[along.dim + 1..]).map(|it| it * along.inner);
    (0..to.len()).find_map(|dim| {
        let each = quotient(product(&to[dim..=dim])?, rows)?;
        let by_after = || quotient(after?, product(&to[dim + 1..])?);
        let by_before = || quotient(each, quotient(before?, product(&to[..dim])?)?);
        let inner = by_after().or_else(by_before).filter(|&it| each.is_multiple_of(it))?;
        Some(RowDim { dim, inner })
    })
}
