//! The placements of one forward pass on one mesh, as variables and tables of costs.
//!
//! There is a variable for how each op is shared out, for where each tensor rests, and for how each
//! parameter is kept. Equal layers get the very same tables.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use oarlock_core::DType;
use oarlock_core::Placement::{self, Partial, Replicate, Shard};
use oarlock_core::trace::{Datum, Flow, Operation, Probes, Strategy};
use oarlock_kernels::Dims;

use super::eliminate::{Elimination, Factor};
use super::prices::{Cost, Keeping, Placed, Prices, Resting};
use crate::plan::{Op, Parameter, Placements};

pub(super) struct Problem<'a> {
    flow: &'a Flow,
    prices: Prices<'a>,
    /// For each parameter, the stored placements that the user wants.
    pins: &'a [Option<Vec<Placement>>],
    pub sizes: Vec<usize>,
    pub tables: Vec<Vec<Cost>>,
    /// Each with its segment.
    pub factors: Vec<(Factor, usize)>,
    /// For each datum, op and parameter that has one, its variable and the kind of that.
    resting: Vec<Option<(usize, usize)>>,
    running: Vec<Option<(usize, usize)>>,
    keeping: Vec<usize>,
    resting_kinds: Vec<Vec<Resting>>,
    running_kinds: Vec<Vec<Arc<[Strategy]>>>,
    keepings: Vec<Keeping>,
    /// Only looked up, so its order decides nothing.
    known_tables: HashMap<TableKey, usize>,
}

/// The kinds of the variables, and whatever else the entries depend on.
#[derive(PartialEq, Eq, Hash)]
enum TableKey {
    Running { op: usize, saves: Vec<bool>, repeats: usize },
    Operand { op: usize, index: usize, datum: usize, repeats: usize },
    Result { op: usize, index: usize, datum: usize, repeats: usize },
    Handover { from: usize, to: usize, repeats: usize },
    Keeping { datum: usize, pin: Option<Vec<Placement>> },
    Input { datum: usize },
}

impl<'a> Problem<'a> {
    /// The first data of the flow are the parameters, with one pin each, and then `inputs` others.
    pub fn new(
        flow: &'a Flow,
        prices: Prices<'a>,
        probes: &mut Probes,
        pins: &'a [Option<Vec<Placement>>],
        inputs: usize,
    ) -> Problem<'a> {
        let flags = Vec::from_iter(prices.sizes.iter().map(|&size| size.min(2)).chain([2]));
        let keeping = |picks: Dims| Keeping {
            sharded: picks.iter().map(|&it| it == 1).collect(),
            held: picks[picks.len() - 1] == 1,
        };
        let mut problem = Problem {
            flow,
            keepings: combinations(&flags).map(keeping).collect(),
            prices,
            pins,
            sizes: Vec::new(),
            tables: Vec::new(),
            factors: Vec::new(),
            resting: Vec::new(),
            running: Vec::new(),
            keeping: Vec::new(),
            resting_kinds: Vec::new(),
            running_kinds: Vec::new(),
            known_tables: HashMap::new(),
        };
        problem.add_data(pins.len() + inputs);
        (0..pins.len()).for_each(|index| problem.add_parameter(index));
        (pins.len()..pins.len() + inputs).for_each(|index| problem.add_input(index));
        let (mut kinds, mut kept) = (HashMap::new(), BTreeSet::from_iter(0..pins.len()));
        for operation in &flow.operations {
            problem.add_operation(operation, probes, &mut kinds, &mut kept);
        }
        flow.handovers.iter().for_each(|&[from, to]| problem.add_handover(from, to));
        problem
    }

    pub fn elimination(&self) -> Elimination {
        Elimination::new(
            &self.sizes,
            self.factors.iter().map(|(factor, _)| factor.clone()).collect(),
            self.tables.len(),
        )
    }

    pub fn weighted(&self, weights: &Cost) -> Vec<Vec<f64>> {
        self.tables
            .iter()
            .map(|table| table.iter().map(|cost| cost.dot(weights)).collect())
            .collect()
    }

    /// What each segment costs with these values of the variables.
    pub fn segments(&self, values: &[usize]) -> Vec<Cost> {
        let mut costs = vec![Cost::default(); self.flow.segments];
        for (Factor { table, scope }, segment) in &self.factors {
            costs[*segment] += self.tables[*table]
                [scope.iter().map(|&(variable, stride)| values[variable] * stride).sum::<usize>()];
        }
        costs
    }

    pub fn placements(&self, datum: usize, values: &[usize]) -> Placed {
        match self.resting[datum] {
            Some((variable, kind)) => self.resting_kinds[kind][values[variable]].value.clone(),
            None => self.prices.sizes.iter().map(|_| Replicate).collect(),
        }
    }

    pub fn parameter(&self, index: usize, values: &[usize], stage: usize) -> Parameter {
        let (compute, keeping) =
            (self.placements(index, values), &self.keepings[values[self.keeping[index]]]);
        let stored = self.stored(index, &compute, keeping);
        Parameter {
            held: keeping.held && stored != compute,
            stored: Placements(stored.to_vec()),
            compute: Placements(compute.to_vec()),
            stage,
        }
    }

    pub fn ops(&self, values: &[usize]) -> Vec<Op> {
        let op = |(operation, running): (&Operation, &Option<(usize, usize)>)| {
            let operands = running.map(|(variable, kind)| {
                let strategies = chosen(&self.running_kinds[kind], values[variable]);
                (0..operation.operands.len())
                    .map(|it| Placements(Resting::operand(&strategies, it).value.to_vec()))
                    .collect()
            });
            let placed = operation.results.iter().take_while(|&&it| self.resting[it].is_some());
            let results =
                placed.map(|&it| Placements(self.placements(it, values).to_vec())).collect();
            Op { op: operation.name.to_owned(), operands: operands.unwrap_or_default(), results }
        };
        self.flow.operations.iter().zip(&self.running).map(op).collect()
    }

    fn stored(&self, index: usize, compute: &[Placement], keeping: &Keeping) -> Placed {
        let chosen = || self.prices.stored(&self.flow.data[index], compute, keeping);
        self.pins[index].as_deref().map_or_else(chosen, Placed::from)
    }

    fn variable(&mut self, size: usize) -> usize {
        self.sizes.push(size);
        self.sizes.len() - 1
    }

    fn add_factor(
        &mut self,
        variables: &[usize],
        segment: usize,
        key: TableKey,
        cost: impl Fn(&Self, &[usize]) -> Cost,
    ) {
        let sizes = Vec::from_iter(variables.iter().map(|&it| self.sizes[it]));
        let table = self.known_tables.get(&key).copied().unwrap_or_else(|| {
            let table = combinations(&sizes).map(|values| cost(self, &values)).collect();
            self.tables.push(table);
            self.known_tables.insert(key, self.tables.len() - 1);
            self.tables.len() - 1
        });
        let scope =
            (0..sizes.len()).map(|it| (variables[it], sizes[it + 1..].iter().product())).collect();
        self.factors.push((Factor { table, scope }, segment));
    }

    fn add_data(&mut self, inputs: usize) {
        let mut kinds = BTreeMap::new();
        for (index, datum) in self.flow.data.iter().enumerate() {
            let key = (datum.dtype.name(), &datum.shape[..], datum.is_tracked, index < inputs);
            let entry = (!datum.is_constant).then(|| {
                let kind = *kinds.entry(key).or_insert_with(|| {
                    self.resting_kinds.push(restings(datum, &self.prices.sizes, index < inputs));
                    self.resting_kinds.len() - 1
                });
                (self.variable(self.resting_kinds[kind].len()), kind)
            });
            self.resting.push(entry);
        }
    }

    fn add_parameter(&mut self, index: usize) {
        let (datum, variable) = (&self.flow.data[index], self.variable(self.keepings.len()));
        self.keeping.push(variable);
        let Some((resting, kind)) = self.resting[index] else { return };
        let key = TableKey::Keeping { datum: kind, pin: self.pins[index].clone() };
        self.add_factor(&[resting, variable], datum.segment, key, |this, values| {
            let (compute, keeping) =
                (&this.resting_kinds[kind][values[0]], &this.keepings[values[1]]);
            this.prices.keeping(
                datum,
                compute,
                &this.stored(index, &compute.value, keeping),
                keeping.held,
            )
        });
    }

    /// Each rank loads what it needs of an input, so only its memory counts.
    fn add_input(&mut self, index: usize) {
        let (datum, Some((variable, kind))) = (&self.flow.data[index], self.resting[index]) else {
            return;
        };
        self.add_factor(
            &[variable],
            datum.segment,
            TableKey::Input { datum: kind },
            |this, values| {
                let bytes = this.prices.piece(datum, &this.resting_kinds[kind][values[0]].value)
                    * datum.dtype.size() as f64;
                Cost {
                    forward: this.prices.cluster.pass_seconds(bytes),
                    saved: bytes,
                    ..Cost::default()
                }
            },
        );
    }

    /// `kept` has the data whose memory is counted already.
    fn add_operation(
        &mut self,
        operation: &'a Operation,
        probes: &mut Probes,
        kinds: &mut HashMap<&'a str, usize>,
        kept: &mut BTreeSet<usize>,
    ) {
        let (flow, Operation { operands, results, .. }) = (self.flow, operation);
        if operands.is_empty() || flow.data[results[0]].is_constant {
            return self.running.push(None);
        }
        let op = *kinds.entry(&operation.signature).or_insert_with(|| {
            let axes = self.prices.sizes.iter().enumerate();
            self.running_kinds.push(
                axes.map(|(axis, &ranks)| probes.strategies(flow, operation, axis, ranks))
                    .collect(),
            );
            self.running_kinds.len() - 1
        });
        let variable = self.variable(self.running_kinds[op].iter().map(|it| it.len()).product());
        self.running.push(Some((variable, op)));
        let Datum { segment, repeats, .. } = flow.data[results[0]];

        let all = Vec::from_iter(operands.iter().chain(results).copied());
        let saves = Vec::from_iter(
            all.iter().zip(&operation.saves).map(|(&datum, &saves)| saves && kept.insert(datum)),
        );
        self.add_factor(
            &[variable],
            segment,
            TableKey::Running { op, saves: saves.clone(), repeats },
            |this, values| {
                let strategies = chosen(&this.running_kinds[op], values[0]);
                let bytes = |index: usize| {
                    let placed = match index.checked_sub(operands.len()) {
                        Some(result) => Resting::result(&strategies, result),
                        None => Resting::operand(&strategies, index),
                    };
                    let datum = &flow.data[all[index]];
                    this.prices.piece(datum, &placed.value)
                        * (datum.dtype.size() * datum.repeats) as f64
                };
                let saved = (0..all.len()).filter(|&index| saves[index]).map(bytes).sum();
                Cost {
                    saved,
                    ..this.prices.running(&strategies, &this.running_kinds[op][0][0], repeats)
                }
            },
        );
        for (index, &datum) in operands.iter().enumerate() {
            let Some((resting, kind)) = self.resting[datum] else { continue };
            // A move that does not depend on the iteration leaves its loop.
            let is_parameter = datum < self.pins.len();
            let (datum, repeats) = (&flow.data[datum], repeats.min(flow.data[datum].repeats));
            self.add_factor(
                &[resting, variable],
                segment,
                TableKey::Operand { op, index, datum: kind, repeats },
                |this, values| {
                    let used = Resting::operand(&chosen(&this.running_kinds[op], values[1]), index);
                    let resting = &this.resting_kinds[kind][values[0]];
                    match is_parameter {
                        true => this.prices.passing_parameter(datum, resting, &used),
                        false => this.prices.passing(datum, repeats, resting, &used),
                    }
                },
            );
        }
        for (index, &datum) in results.iter().enumerate() {
            let (datum, Some((resting, kind))) = (&flow.data[datum], self.resting[datum]) else {
                continue;
            };
            self.add_factor(
                &[variable, resting],
                segment,
                TableKey::Result { op, index, datum: kind, repeats },
                |this, values| {
                    let made = Resting::result(&chosen(&this.running_kinds[op], values[0]), index);
                    this.prices.passing(datum, repeats, &made, &this.resting_kinds[kind][values[1]])
                },
            );
        }
    }

    fn add_handover(&mut self, from: usize, to: usize) {
        let [source, target] = [from, to].map(|it| &self.flow.data[it]);
        let Some(((giver, from), (taker, to))) =
            self.resting[from].zip(self.resting[to]).filter(|_| from != to)
        else {
            return;
        };
        let repeats = source.repeats.min(target.repeats);
        self.add_factor(
            &[giver, taker],
            target.segment,
            TableKey::Handover { from, to, repeats },
            |this, values| {
                this.prices.passing(
                    source,
                    repeats,
                    &this.resting_kinds[from][values[0]],
                    &this.resting_kinds[to][values[1]],
                )
            },
        );
    }
}

/// Every way for a tensor to rest. The first serves any op.
fn restings(datum: &Datum, sizes: &[usize], is_input: bool) -> Vec<Resting> {
    let on_axis = |&ranks: &usize| {
        let shards =
            (0..datum.shape.len()).filter(|&dim| datum.shape[dim] > 1).map(|dim| [Shard(dim); 2]);
        let partial = (!is_input && datum.dtype != DType::Bool).then_some([Partial, Replicate]);
        let all = datum
            .is_tracked
            .then_some([Replicate, Partial])
            .into_iter()
            .chain([[Replicate; 2]])
            .chain(shards)
            .chain(partial);
        if ranks == 1 { vec![[Replicate; 2]] } else { all.collect() }
    };
    let options = Vec::from_iter(sizes.iter().map(on_axis));
    let resting = |picks: Dims| {
        let [value, gradient] = [0, 1]
            .map(|side| picks.iter().zip(&options).map(|(&pick, it)| it[pick][side]).collect());
        Resting { value, gradient }
    };
    combinations(&Vec::from_iter(options.iter().map(Vec::len))).map(resting).collect()
}

/// The strategy on each axis that one value of an op's variable stands for.
fn chosen(options: &[Arc<[Strategy]>], mut value: usize) -> smallvec::SmallVec<[&Strategy; 4]> {
    let pick = |options: &'_ Arc<[Strategy]>| {
        let index = value % options.len();
        value /= options.len();
        index
    };
    options.iter().map(pick).zip(options).map(|(index, options)| &options[index]).collect()
}

/// Every list of indices below these sizes, the last varying fastest.
pub(super) fn combinations(sizes: &[usize]) -> impl Iterator<Item = Dims> {
    let digits = move |mut number: usize| {
        let mut digits = Dims::from(sizes);
        for digit in digits.iter_mut().rev() {
            (*digit, number) = (number % *digit, number / *digit);
        }
        digits
    };
    (0..sizes.iter().product()).map(digits)
}
