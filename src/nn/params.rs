use std::fmt::Display;
use std::io::Write;

use crate::models::Weights;
use crate::{Key, Plan, Result, Shape, Tensor, Tree, join_path};

/// Where a model's `f32` parameters come from, and where they go. Each rank draws or reads only
/// its own shards.
#[derive(Clone)]
pub struct Params<'a> {
    plan: &'a Plan,
    source: Source<'a>,
    path: String,
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Random(Key),
    Stored(&'a Weights),
}

/// How a parameter starts when it is not loaded.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// This value everywhere.
    Constant(f32),
    /// Normal, with mean zero and this standard deviation.
    Normal(f64),
    /// Uniform between minus and plus this bound.
    Uniform(f64),
}

impl<'a> Params<'a> {
    /// New parameters. Their values depend on the key and their paths, and not on the plan.
    pub fn random(plan: &'a Plan, key: Key) -> Params<'a> {
        Params { plan, source: Source::Random(key), path: String::new() }
    }

    /// Parameters from files, found by their paths.
    pub fn stored(plan: &'a Plan, weights: &'a Weights) -> Params<'a> {
        Params { plan, source: Source::Stored(weights), path: String::new() }
    }

    /// Those of one part of the model. Give it the name or index that the part has in the model's
    /// [`Tree`](crate::Tree), by which the plan knows it.
    pub fn at(&self, name: impl Display) -> Params<'a> {
        Params { path: join_path(&self.path, name), ..*self }
    }

    /// Whether the files, if there are any, have a tensor of this name.
    pub(crate) fn stores(&self, name: &str) -> bool {
        matches!(self.source, Source::Stored(weights) if weights.contains(&join_path(&self.path, name)))
    }

    /// Whether a language model's head is its table of tokens: as configured, unless the files
    /// have another.
    pub(crate) fn ties_head(&self, configured: bool) -> Result<bool> {
        match self.whole_files() {
            Some(weights) if configured => Ok(!weights.has_own_head()?),
            _ => Ok(configured),
        }
    }

    /// The model, once every stored tensor is in it or has been named.
    pub(crate) fn accounted_for<T: Tree>(&self, model: T) -> Result<T> {
        let Some(weights) = self.whole_files() else { return Ok(model) };
        if let Some(warning) = weights.check_used(&model)?
            && self.plan.mesh().world().rank() == 0
        {
            let _ = writeln!(std::io::stderr(), "warning: {warning}");
        }
        Ok(model)
    }

    /// The files, if these are the parameters of all that they hold.
    fn whole_files(&self) -> Option<&'a Weights> {
        match self.source {
            Source::Stored(weights) if self.path.is_empty() => Some(weights),
            _ => None,
        }
    }

    /// One parameter, in its stored layout.
    #[track_caller]
    pub fn get(&self, name: &str, shape: impl Into<Shape>, init: Init) -> Result<Tensor> {
        let (path, shape) = (join_path(&self.path, name), shape.into());
        let layout = self.plan.stored(&path, &shape);
        let key = match self.source {
            Source::Stored(weights) => return weights.load(&path, &shape, &layout),
            Source::Random(key) => key.named(&path),
        };
        match init {
            Init::Constant(value) => layout.full(shape, value),
            Init::Normal(deviation) => layout.normal(key, shape)? * deviation,
            Init::Uniform(bound) => (layout.uniform(key, shape)? * (2.0 * bound))? - bound,
        }
    }
}
