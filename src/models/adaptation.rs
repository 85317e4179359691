//! A LoRA as it applies to one model: which layers it adapts, and how their factors start.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use oarlock_plan::matches;
use serde_json::{Map, Value};

use crate::errors::in_file;
use crate::hub::{Adapter, Factor, Sides, WeightKind, Weights};
use crate::nn::{Init, Params};
use crate::{DType, Key, Result, Shape, Tensor, Tree, join_path};

#[derive(derive_more::Debug)]
#[debug("Lora({})", Value::from(fields.clone()))]
pub(crate) struct Adaptation {
    /// In the order of the model's layers.
    pub(super) modules: Vec<Module>,
    pub(super) dropout: f64,
    pub(super) frozen_dtype: DType,
    pub(super) start: Start,
    /// Those of `adapter_config.json`.
    pub(super) fields: Map<String, Value>,
}

#[derive(Debug, Clone)]
pub(super) enum Start {
    /// As in `peft`: A is uniform within one over the root of the inputs, and B is zero.
    Fresh(Key),
    Stored(Arc<Adapter>),
}

/// A linear layer of `transformers`, or a parameter of a mixture.
pub(super) struct Module {
    /// Such as `model.layers.0.mlp.up_proj`.
    pub name: String,
    /// What a stored adapter calls it.
    pub stored_name: String,
    /// How many experts there are, if each has factors of its own.
    pub experts: Option<usize>,
    pub inputs: usize,
    pub inputs_first: bool,
    /// Our layers that make it up. There are several if the files stack them, and the first then has
    /// the factor A for all.
    pub parts: Vec<Part>,
    pub rank: usize,
    pub scale: f64,
}

pub(super) struct Part {
    pub path: String,
    /// In a mixture, the name by which a target selects it.
    pub former_name: Option<String>,
    /// Which of the module's outputs it gives.
    pub outputs: Range<usize>,
    /// How many dimensions its weight has for the inputs, and for the outputs.
    pub dims: [usize; 2],
}

/// What [`Params`] hand to each linear layer while an adapted model is made.
pub(super) struct Adapting {
    adaptation: Arc<Adaptation>,
    /// The model's path in the user's struct. It may be empty.
    field: String,
}

/// The adapter of one layer, which is that layer's field `lora`. The experts of a mixture are a first
/// dimension of both factors.
#[derive(Debug, Clone, Tree)]
pub(super) struct LowRank {
    /// `[rank, inputs..]`. Absent if the layer shares that of the one before it.
    pub a: Option<Tensor>,
    /// `[outputs.., rank]`.
    pub b: Tensor,
    #[tree(skip)]
    pub scale: f64,
    #[tree(skip)]
    pub dropout: f64,
    /// Tells its dropout from that of the other layers.
    #[tree(skip)]
    pub index: u64,
}

impl Adaptation {
    /// The number of values in all factors.
    pub fn parameters(&self) -> f64 {
        let ranks = |it: &Module| it.rank as f64 * it.experts.unwrap_or(1) as f64;
        self.modules.iter().map(|it| ranks(it) * (it.inputs + it.outputs()) as f64).sum()
    }

    pub fn fields(&self) -> &Map<String, Value> {
        &self.fields
    }

    pub fn frozen_dtype(&self) -> DType {
        self.frozen_dtype
    }

    /// The adapter that it starts from, unless it is new.
    pub fn stored(&self) -> Option<&Adapter> {
        match &self.start {
            Start::Stored(adapter) => Some(adapter),
            Start::Fresh(_) => None,
        }
    }

    /// Fails if it starts from the very adapter that is merged into these weights.
    pub(super) fn check_apart_from(&self, weights: &Weights) -> Result<()> {
        let paths =
            self.stored().map(Adapter::path).zip(weights.adapter.as_ref().map(Adapter::path));
        match paths.filter(|(own, merged)| own.canonicalize().ok() == merged.canonicalize().ok()) {
            Some((own, _)) => Err(in_file(
                own,
                "this adapter lies beside the model and is merged into its weights, so it would \
                 count twice; move it to a folder of its own",
            )),
            None => Ok(()),
        }
    }

    /// The module that has the layer at this path, and that layer's place among its parts.
    pub(super) fn find(&self, layer: &str) -> Option<(usize, &Module, usize)> {
        self.modules.iter().enumerate().find_map(|(index, module)| {
            Some((index, module, module.parts.iter().position(|it| it.path == layer)?))
        })
    }

    /// How a `tensor` axis shards the factors of the weights that it shards along `dim`.
    ///
    /// The factor that has this dimension is cut like the weight, and the other along the rank. So no
    /// work is repeated, and only the small tensor between the factors moves. Among experts the other
    /// stays whole, so that nothing more moves between dispatch and combining.
    pub(super) fn tensor_shards(&self, weights: &str, dim: usize) -> Vec<(String, usize)> {
        let Some((layers, module, place)) = self.matching(weights) else { return Vec::new() };
        if module.experts.is_some() {
            return vec![(factor_path(layers, if dim == 1 { Factor::B } else { Factor::A }), dim)];
        }
        let [inputs, outputs] = module.parts[place].dims;
        let [a, b] = match module.inputs_first {
            true if dim < inputs => [1 + dim, outputs],
            true => [0, dim - inputs],
            false if dim < outputs => [0, dim],
            false => [1 + dim - outputs, outputs],
        };
        let a = (place == 0).then(|| (factor_path(layers, Factor::A), a));
        a.into_iter().chain([(factor_path(layers, Factor::B), b)]).collect()
    }

    /// The patterns for the factors of the weights that match this one.
    pub(super) fn factors(&self, weights: &str) -> Vec<String> {
        let Some((layers, _, place)) = self.matching(weights) else { return Vec::new() };
        [Factor::A, Factor::B][place.min(1)..].iter().map(|&it| factor_path(layers, it)).collect()
    }

    /// The pattern for the layers of these weights, the first module that has one, and its place there.
    fn matching<'a>(&self, weights: &'a str) -> Option<(&'a str, &Module, usize)> {
        let layers = weights.strip_suffix(".weight")?;
        self.modules.iter().find_map(|module| {
            Some((layers, module, module.parts.iter().position(|it| matches(layers, &it.path))?))
        })
    }
}

impl Module {
    pub fn outputs(&self) -> usize {
        self.parts.last().map_or(0, |it| it.outputs.end)
    }

    pub fn sides(&self) -> Sides {
        Sides { experts: self.experts, outputs: self.outputs(), inputs: self.inputs }
    }

    pub fn former_names(&self) -> Vec<&str> {
        self.parts.iter().filter_map(|it| it.former_name.as_deref()).collect()
    }
}

impl Adapting {
    pub fn new(adaptation: &Arc<Adaptation>, params: &Params) -> Adapting {
        Adapting { adaptation: adaptation.clone(), field: params.path.clone() }
    }

    /// `params` as they are for an adapted model, whose own weights are frozen.
    pub fn params<'a>(&'a self, params: &Params<'a>) -> Params<'a> {
        params.cast(self.adaptation.frozen_dtype).with_context(self)
    }
}

impl LowRank {
    /// That of the layer which `params` are for, if it is adapted. Its factors are `f32`.
    pub fn new(params: &Params, input: &[usize], output: &[usize]) -> Result<Option<LowRank>> {
        let Some(Adapting { adaptation, field }) = params.context() else { return Ok(None) };
        let layer = params.path[field.len()..].trim_start_matches('.');
        let Some((index, module, place)) = adaptation.find(layer) else { return Ok(None) };
        let factor = |factor, shape: Vec<usize>, first_row| {
            let (path, shape) = (factor_path(&params.path, factor), Shape::from(&shape[..]));
            let layout = params.plan.stored(&path, &shape);
            match (&adaptation.start, factor) {
                (Start::Stored(adapter), _) if !layout.mesh().world().device().is_meta() => {
                    adapter.load((&module.stored_name, factor, first_row), &shape, &layout)
                }
                (Start::Fresh(key), Factor::A) => {
                    let init = Init::Uniform((module.inputs as f64).sqrt().recip());
                    Params::random(params.plan, *key).get(&path, shape, init)
                }
                _ => layout.zeros(shape, DType::F32),
            }
        };
        let (experts, rank) = (module.experts.as_slice(), &[module.rank][..]);
        Ok(Some(LowRank {
            a: (place == 0)
                .then(|| factor(Factor::A, [experts, rank, input].concat(), 0))
                .transpose()?,
            b: factor(
                Factor::B,
                [experts, output, rank].concat(),
                module.parts[place].outputs.start,
            )?,
            scale: module.scale,
            dropout: adaptation.dropout,
            index: index as u64,
        }))
    }
}

/// Models that differ only in how they started compute alike.
impl PartialEq for Adaptation {
    fn eq(&self, other: &Adaptation) -> bool {
        (&self.fields, self.frozen_dtype) == (&other.fields, other.frozen_dtype)
    }
}

pub(super) fn factor_path(layer: &str, factor: Factor) -> String {
    join_path(layer, if factor == Factor::A { "lora.a" } else { "lora.b" })
}

pub(crate) fn is_factor(path: &str) -> bool {
    path.ends_with(".lora.a") || path.ends_with(".lora.b")
}

/// What the parameter at this path is in the files of `peft`, if it is a factor.
pub(super) fn factor_kind(path: &str, shape: &[usize]) -> Option<WeightKind> {
    let row_dims = || if path.ends_with(".a") { 1 } else { shape.len() - 1 };
    is_factor(path).then(|| WeightKind::Linear { row_dims: row_dims(), inputs_first: false })
}

/// The leaves that a model has without its adapter.
pub(super) fn own_leaves(model: &impl Tree) -> Vec<(String, &Tensor)> {
    model.leaves().into_iter().filter(|(path, _)| !is_factor(path)).collect()
}

/// A model as a forward pass must use it: if it is adapted, no gradient reaches its own weights.
pub(super) fn frozen<'a, M: Tree>(
    model: &'a M,
    adaptation: Option<&Arc<Adaptation>>,
) -> Result<Cow<'a, M>> {
    let freeze =
        |path: &str, it: &Tensor| Ok(if is_factor(path) { it.clone() } else { it.detach() });
    Ok(if adaptation.is_some() {
        Cow::Owned(model.map_leaves(freeze)?)
    } else {
        Cow::Borrowed(model)
    })
}
