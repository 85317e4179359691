//! Finds the cheapest assignment of variables whose costs are tables over few of them, by dynamic
//! programming: each variable in turn is minimised out of the tables that have it.
//!
//! Eliminations with the same tables are done once. A stack of equal layers so costs one layer, and
//! then a doubling for each power of two.

use std::collections::{BTreeSet, HashMap};

/// A table, and the variables that index it, each with its stride.
#[derive(Clone)]
pub(super) struct Factor {
    pub table: usize,
    pub scope: Scope,
}

type Scope = Vec<(usize, usize)>;

/// The order of the work, which serves any values in the tables.
pub(super) struct Elimination {
    variables: usize,
    steps: Vec<Step>,
    /// Each variable, its step, and the variables that index that step's result.
    order: Vec<(usize, usize, Scope)>,
    /// False if a variable was too entangled, and was given its first value.
    pub is_exact: bool,
}

/// Makes a table from others. Its last size is that of the variable that it minimises out.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Step {
    sizes: Vec<usize>,
    /// Each table's stride along each size.
    tables: Vec<(usize, Vec<usize>)>,
}

/// The most sums that one step may take.
const MOST_WORK: usize = 1 << 22;

struct Builder<'a> {
    sizes: &'a [usize],
    factors: Vec<Factor>,
    /// The factors that each variable is in.
    touching: Vec<BTreeSet<usize>>,
    /// For each table, the longest chain of steps that leads to it.
    heights: Vec<usize>,
}

impl Builder<'_> {
    fn neighbours(&self, variable: usize) -> BTreeSet<usize> {
        let scopes = self.touching[variable].iter().flat_map(|&factor| &self.factors[factor].scope);
        scopes.map(|&(other, _)| other).filter(|&other| other != variable).collect()
    }

    /// Few neighbours keep tables small, and low tables first make equal layers meet as equals.
    fn priority(&self, variable: usize) -> (usize, usize, usize, usize) {
        let neighbours = self.neighbours(variable);
        let work = neighbours
            .iter()
            .fold(self.sizes[variable], |work, &it| work.saturating_mul(self.sizes[it]));
        let height =
            self.touching[variable].iter().map(|&it| self.heights[self.factors[it].table]).max();
        let width = if neighbours.len() > 2 { work } else { 0 };
        (width, height.unwrap_or(0), work, variable)
    }
}

impl Elimination {
    /// For variables with these numbers of values, and factors over the first so many tables.
    pub fn new(sizes: &[usize], mut factors: Vec<Factor>, tables: usize) -> Elimination {
        let mut touching = vec![BTreeSet::new(); sizes.len()];
        for (index, factor) in factors.iter_mut().enumerate() {
            factor.scope.retain(|&(variable, _)| sizes[variable] > 1);
            factor.scope.iter().for_each(|&(variable, _)| _ = touching[variable].insert(index));
        }
        let mut builder = Builder { sizes, factors, touching, heights: vec![0; tables] };
        let mut priorities = Vec::from_iter((0..sizes.len()).map(|it| builder.priority(it)));
        let mut queue = BTreeSet::from_iter(priorities.iter().copied());
        let mut this = Elimination {
            variables: sizes.len(),
            steps: Vec::new(),
            order: Vec::new(),
            is_exact: true,
        };
        let mut known = HashMap::new();
        while let Some(&(width, .., variable)) = queue.first() {
            let mut neighbours = builder.neighbours(variable);
            if width > MOST_WORK {
                let busiest =
                    neighbours.iter().copied().max_by_key(|&it| builder.touching[it].len());
                let fixed = busiest.unwrap_or(variable);
                neighbours = builder.neighbours(fixed);
                for factor in std::mem::take(&mut builder.touching[fixed]) {
                    builder.factors[factor].scope.retain(|&(other, _)| other != fixed);
                }
                queue.remove(&priorities[fixed]);
                this.is_exact = false;
            } else {
                queue.pop_first();
                this.eliminate(&mut builder, variable, &neighbours, &mut known);
            }
            for other in neighbours {
                queue.remove(&priorities[other]);
                priorities[other] = builder.priority(other);
                queue.insert(priorities[other]);
            }
        }
        this
    }

    fn eliminate(
        &mut self,
        builder: &mut Builder,
        variable: usize,
        neighbours: &BTreeSet<usize>,
        known: &mut HashMap<Step, usize>,
    ) {
        let all = Vec::from_iter(neighbours.iter().copied().chain([variable]));
        let factors = std::mem::take(&mut builder.touching[variable]);
        let strided = |&factor: &usize| {
            let Factor { table, scope } = &builder.factors[factor];
            let stride = |wanted: &usize| {
                scope.iter().filter(|(it, _)| it == wanted).map(|(_, stride)| stride).sum()
            };
            (*table, all.iter().map(stride).collect())
        };
        let mut step = Step {
            sizes: all.iter().map(|&it| builder.sizes[it]).collect(),
            tables: factors.iter().map(strided).collect(),
        };
        step.tables.sort();
        let first_table = builder.heights.len() - self.steps.len();
        let index = *known.entry(step).or_insert_with_key(|step| {
            builder.heights.push(
                step.tables.iter().map(|(table, _)| builder.heights[*table] + 1).max().unwrap_or(0),
            );
            self.steps.push(step.clone());
            self.steps.len() - 1
        });
        let (mut scope, mut stride) = (Vec::new(), 1);
        for &other in neighbours.iter().rev() {
            scope.push((other, stride));
            stride *= builder.sizes[other];
            builder.touching[other].retain(|factor| !factors.contains(factor));
            builder.touching[other].insert(builder.factors.len());
        }
        builder.factors.push(Factor { table: first_table + index, scope: scope.clone() });
        self.order.push((variable, index, scope));
    }

    /// The value of each variable for which the factors' sum is least. The lowest wins a tie.
    pub fn solve(&self, mut tables: Vec<Vec<f64>>) -> Vec<usize> {
        let mut choices = Vec::new();
        for step in &self.steps {
            let (least, chosen) = step.run(&tables);
            tables.push(least);
            choices.push(chosen);
        }
        let mut values = vec![0; self.variables];
        for (variable, step, scope) in self.order.iter().rev() {
            let index: usize = scope.iter().map(|&(other, stride)| values[other] * stride).sum();
            values[*variable] = choices[*step][index] as usize;
        }
        values
    }

    #[cfg(test)]
    pub fn distinct_steps(&self) -> usize {
        self.steps.len()
    }
}

impl Step {
    fn run(&self, tables: &[Vec<f64>]) -> (Vec<f64>, Vec<u32>) {
        let last = self.sizes.len() - 1;
        let (mut index, mut sums) = (vec![0; last], vec![0.0; self.sizes[last]]);
        let entry = |_| {
            sums.fill(0.0);
            for (table, strides) in &self.tables {
                let start: usize =
                    index.iter().zip(strides).map(|(index, stride)| index * stride).sum();
                let (line, stride) = (&tables[*table][start..], strides[last]);
                sums.iter_mut().enumerate().for_each(|(value, sum)| *sum += line[value * stride]);
            }
            for (index, &size) in index.iter_mut().zip(&self.sizes).rev() {
                *index = (*index + 1) % size;
                if *index > 0 {
                    break;
                }
            }
            let lower =
                |best: (f64, u32), (value, &sum)| if sum < best.0 { (sum, value) } else { best };
            (0..).zip(&sums).fold((f64::INFINITY, 0), lower)
        };
        (0..self.sizes[..last].iter().product::<usize>()).map(entry).unzip()
    }
}
