//! Parameter groups.

mod boxed;

use std::fmt;

use super::checks::check_size;
use super::optimizer::{Optimizer, Settings};
use super::pattern::Patterns;
use super::rates::Rates;
use super::tensors::{Tensors, check_gradients};
use crate::errors::invalid;
use crate::{HostValue, Result, Tensor, Tree, join_path};
use boxed::Boxed;

/// An optimizer that gives some parameters their own rate, weight decay or optimizer.
///
/// ```
/// use oarlock::optim::{AdamW, Groups, Muon};
///
/// let optimizer = Groups::new(AdamW::default())
///     .rate(["head"], 10.0)
///     .weight_decay(["**.bias", "**.norm"], 0.0)
///     .optimizer(["blocks.*.up.weight", "blocks.*.down.weight"], Muon::default());
/// ```
///
/// A pattern is the path of a parameter, or of a part of the model. In it, `*` stands for one name
/// or index, and `**` for any number of them. A parameter takes its rate, its decay and its
/// optimizer each from the first pattern of that kind that it fits. [`init`](Optimizer::init)
/// refuses a pattern that has no effect.
///
/// As a [`Tree`], it has the paths of its main optimizer, and the others below `groups.N`.
#[derive(Clone)]
pub struct Groups {
    /// The main optimizer comes first.
    optimizers: Vec<Boxed>,
    rules: Rules,
}

#[derive(Clone, Default, PartialEq)]
struct Rules {
    rates: Patterns<f64>,
    decays: Patterns<f64>,
    /// Indices of optimizers.
    owners: Patterns<usize>,
}

impl Groups {
    /// `main` takes each parameter that is given no other optimizer.
    pub fn new(main: impl Optimizer + Send + Sync + 'static) -> Groups {
        Groups { optimizers: vec![Box::new(main)], rules: Rules::default() }
    }

    /// Multiplies the learning rate of these parameters by `factor`.
    pub fn rate(
        mut self,
        patterns: impl IntoIterator<Item = impl AsRef<str>>,
        factor: f64,
    ) -> Groups {
        self.rules.rates.add(None, patterns, factor);
        self
    }

    /// Gives these parameters this weight decay, in place of their optimizer's.
    pub fn weight_decay(
        mut self,
        patterns: impl IntoIterator<Item = impl AsRef<str>>,
        weight_decay: f64,
    ) -> Groups {
        self.rules.decays.add(None, patterns, weight_decay);
        self
    }

    /// Has another optimizer update these parameters.
    pub fn optimizer(
        mut self,
        patterns: impl IntoIterator<Item = impl AsRef<str>>,
        optimizer: impl Optimizer + Send + Sync + 'static,
    ) -> Groups {
        self.rules.owners.add(None, patterns, self.optimizers.len());
        self.optimizers.push(Box::new(optimizer));
        self
    }

    /// For patterns below `part`, of which some may match nothing.
    pub(crate) fn weight_decay_within(
        mut self,
        part: &str,
        patterns: impl IntoIterator<Item = String>,
        weight_decay: f64,
    ) -> Groups {
        self.rules.decays.add(Some(part), patterns, weight_decay);
        self
    }

    /// For patterns below `part`, of which some may match nothing.
    pub(crate) fn optimizer_within(
        mut self,
        part: &str,
        patterns: Vec<String>,
        optimizer: impl Optimizer + Send + Sync + 'static,
    ) -> Groups {
        self.rules.owners.add(Some(part), patterns, self.optimizers.len());
        self.optimizers.push(Box::new(optimizer));
        self
    }
}

impl Rules {
    /// Moves the tensors of the optimizer with this index to a map of their own.
    fn take_owned(&self, tensors: &mut Tensors, index: usize) -> Tensors {
        tensors.extract_if(.., |path, _| self.owners.get(path).unwrap_or(0) == index).collect()
    }

    fn check(&self, parameters: &Tensors) -> Result<()> {
        for (name, patterns) in [("rate", &self.rates), ("weight decay", &self.decays)] {
            for (pattern, value) in patterns.iter() {
                check_size(&format!("the {name} of `{pattern}`"), value)?;
            }
            patterns.check(parameters)?;
        }
        self.owners.check(parameters)
    }

    fn applied_to(&self, mut rates: Rates, parameters: &Tensors) -> Rates {
        for path in parameters.keys() {
            if let Some(factor) = self.rates.get(path) {
                *rates.factors.entry(path.clone()).or_insert(1.0) *= factor;
            }
            rates.decays.extend(self.decays.get(path).map(|decay| (path.clone(), decay)));
        }
        rates
    }
}

impl Optimizer for Groups {
    const APPLIES_SCALE: bool = true;

    fn init(&mut self, parameters: &Tensors) -> Result<()> {
        self.rules.check(parameters)?;
        let mut left = parameters.clone();
        for (index, optimizer) in self.optimizers.iter_mut().enumerate() {
            let own = self.rules.take_owned(&mut left, index);
            let decays = |path: &&String| self.rules.decays.get(path).is_some_and(|it| it != 0.0);
            if let Some(path) = own.keys().find(decays)
                && !optimizer.settings().contains_key("weight_decay")
            {
                return Err(invalid(format!(
                    "`{path}` is given a weight decay, but its optimizer has no such setting"
                )));
            }
            if !own.is_empty() {
                optimizer.init(&own)?;
            }
        }
        Ok(())
    }

    fn settings(&self) -> Settings {
        let mut settings = Settings::new();
        for (index, optimizer) in self.optimizers.iter().enumerate() {
            let named = |(name, value)| (join_path(&path_of("", index), name), value);
            settings.extend(optimizer.settings().into_iter().map(named));
        }
        // The order of the patterns matters, so each kind is one setting.
        let mut list = |name: &str, entries: Vec<String>| {
            if !entries.is_empty() {
                settings.insert(format!("groups.{name}"), entries.join(", "));
            }
        };
        let Rules { rates, decays, owners } = &self.rules;
        let entry = |(pattern, value): (&str, f64)| format!("{pattern}: {value}");
        let owner = |(pattern, index)| format!("{pattern}: {}", path_of("", index));
        list("rate", rates.iter().map(entry).collect());
        list("weight_decay", decays.iter().map(entry).collect());
        list("optimizer", owners.iter().map(owner).collect());
        settings
    }

    fn update(
        &mut self,
        parameters: &mut Tensors,
        mut gradients: Tensors,
        rates: &Rates,
    ) -> Result<()> {
        check_gradients(parameters, &gradients)?;
        let rates = self.rules.applied_to(rates.clone(), &gradients);
        for (index, optimizer) in self.optimizers.iter_mut().enumerate() {
            let gradients = self.rules.take_owned(&mut gradients, index);
            if !gradients.is_empty() {
                optimizer.update(parameters, gradients, &rates)?;
            }
        }
        Ok(())
    }
}

/// Where an optimizer's state lies. Adding groups leaves the main one's paths as they were.
fn path_of(prefix: &str, index: usize) -> String {
    match index.checked_sub(1) {
        Some(group) => join_path(prefix, format_args!("groups.{group}")),
        None => prefix.to_owned(),
    }
}

impl Tree for Groups {
    fn visit<'a>(&'a self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a Tensor)) {
        for (index, optimizer) in self.optimizers.iter().enumerate() {
            optimizer.tensors(&path_of(prefix, index), visitor);
        }
    }

    fn visit_mut<'a>(&'a mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a mut Tensor)) {
        for (index, optimizer) in self.optimizers.iter_mut().enumerate() {
            optimizer.tensors_mut(&path_of(prefix, index), visitor);
        }
    }

    fn visit_host_values(
        &mut self,
        prefix: &str,
        visitor: &mut dyn FnMut(&str, &mut dyn HostValue),
    ) {
        for (index, optimizer) in self.optimizers.iter_mut().enumerate() {
            optimizer.host_values(&path_of(prefix, index), visitor);
        }
    }

    fn difference(&self, other: &Groups, prefix: &str) -> Option<String> {
        if self.rules != other.rules || self.optimizers.len() != other.optimizers.len() {
            return Some(join_path(prefix, "groups"));
        }
        let mut pairs = self.optimizers.iter().zip(&other.optimizers).enumerate();
        pairs.find_map(|(index, (own, other))| own.differs_from(&**other, &path_of(prefix, index)))
    }
}

impl fmt::Debug for Groups {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Groups").field(&self.settings()).finish()
    }
}
