//! Asking for a LoRA, and finding the layers that it adapts.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use super::adaptation::{Adaptation, Module, Part, Start};
use super::checks::check_fractions;
use super::{LanguageModel, ModelConfig};
use crate::errors::{in_file, invalid};
use crate::hub::{
    ALL_LINEAR, Adapter, Fields, LoraConfig, ModelFiles, Sizing, Targets, WeightKind, is_parameter,
};
use crate::nn::Params;
use crate::{DType, Key, Plan, Result, Tree, World};

/// A low-rank adapter (LoRA) for the linear layers of a language model, as `peft` has it.
///
/// A model whose configuration [has one](ModelConfig::set_lora) trains only the adapter, and its own
/// weights are frozen. A layer's factors have the paths `lora.a` and `lora.b` below its own.
///
/// ```
/// use oarlock::models::{LanguageModel, Lora, ModelConfig, ModelFiles};
/// use oarlock::nn::Params;
/// use oarlock::{Key, Tree};
///
/// oarlock::run_on_threads(2, |world| {
///     let files = ModelFiles::open("tests/fixtures/gpt2-tiny")?;
///     let mut config = ModelConfig::read(&files)?;
///     config.set_lora(Lora::new(4, Key::new(0)).alpha(16.0).targets("c_attn,c_fc"))?;
///
///     let plan = config.plan(&world.mesh([("tensor", 2)])?)?;
///     let weights = files.weights()?.expect("the folder has weights");
///     let model = LanguageModel::new(&Params::stored(&plan, &weights), &config)?;
///     assert!(model.leaves().iter().any(|(path, _)| path == "h.0.mlp.c_fc.lora.a"));
///     Ok(())
/// })?;
/// # Ok::<(), oarlock::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Lora {
    config: LoraConfig,
    start: Start,
    frozen_dtype: DType,
}

/// Far past any real adapter, and small enough that no size overflows.
const HIGHEST_RANK: usize = 1 << 16;

impl Lora {
    /// A new adapter for every linear layer but the head, with an alpha of 8 and no dropout. It
    /// changes nothing at first. Its factors A depend on the key, and not on the plan.
    pub fn new(rank: usize, key: Key) -> Lora {
        Lora { config: LoraConfig::new(rank), start: Start::Fresh(key), frozen_dtype: DType::F32 }
    }

    /// The adapter that `peft` or an [`Export`](super::Export) has saved in a folder, or on the hub.
    /// An option that cannot be honoured is an error.
    pub fn open(folder: impl AsRef<Path>) -> Result<Lora> {
        let adapter = ModelFiles::lone_adapter(folder.as_ref())?;
        if let Some(which) = &adapter.config.trained_biases {
            let message = format!("`bias` is {which:?}, but only \"none\" is supported");
            return Err(in_file(folder.as_ref(), message));
        }
        let (config, start) = (adapter.config.clone(), Start::Stored(adapter.into()));
        Ok(Lora { config, start, frozen_dtype: DType::F32 })
    }

    /// A new adapter with these fields of `adapter_config.json`.
    pub(crate) fn with_fields(fields: &Fields, key: Key) -> Result<Lora> {
        Ok(Lora { config: LoraConfig::read(fields).map_err(invalid)?, ..Lora::new(0, key) })
    }

    /// Multiplies the adapter's output by `alpha / rank`.
    pub fn alpha(mut self, alpha: f64) -> Lora {
        self.config.sizing.alpha = alpha;
        self
    }

    /// Whether alpha is divided by the root of the rank instead, as with `use_rslora`.
    pub fn rank_stabilized(mut self, is_on: bool) -> Lora {
        self.config.rank_stabilized = is_on;
        self
    }

    /// Adapts the layers whose names in `transformers` end in one of these, such as `q_proj,v_proj`.
    /// It also takes `all-linear`, or a regular expression for the whole name.
    pub fn targets(mut self, targets: &str) -> Lora {
        let is_list = targets.chars().all(|it| it.is_alphanumeric() || "_., ".contains(it));
        self.config.targets = Some(match is_list {
            true => Targets::Names(targets.split(',').map(|it| it.trim().to_owned()).collect()),
            false => Targets::Pattern(targets.to_owned()),
        });
        self
    }

    /// The probability of the dropout on the adapter's input. Like the model's own, it applies only
    /// in a forward pass that has a key.
    pub fn dropout(mut self, probability: f64) -> Lora {
        self.config.dropout = probability;
        self
    }

    /// The dtype in which the model's own weights are held. The default is `f32`. Give the dtype
    /// that you compute in, so that no step makes a copy of them. The factors are always `f32`.
    pub fn frozen_dtype(mut self, dtype: DType) -> Lora {
        self.frozen_dtype = dtype;
        self
    }

    fn adapt(self, base: &str, mut modules: Vec<Module>) -> Result<Adaptation, String> {
        let Lora { mut config, start, frozen_dtype } = self;
        if !frozen_dtype.is_float() {
            return Err(format!("frozen weights cannot be held as {frozen_dtype}"));
        }
        check_fractions(&[("lora_dropout", config.dropout)])?;
        config.fan_in_fan_out = modules.iter().any(|it| it.inputs_first);
        let sizings = match &start {
            Start::Fresh(_) => select_new(&mut config, &modules)?,
            Start::Stored(adapter) => select_stored(&config, adapter, base, &mut modules)?,
        };
        let names = Vec::from_iter(modules.iter().map(|it| it.name.as_str()));
        if let Some(name) = config.stray_parameter(&names) {
            return Err(format!(
                "`target_parameters` has {name:?}, but can name only a mixture's routers and experts"
            ));
        }
        // Among `target_modules`, the end of such a name would mean the experts too.
        let left_out = modules.iter().flat_map(Module::former_names).map(|it| (it, None));
        let all = names.into_iter().zip(sizings.iter().copied()).chain(left_out);
        let fields = config.fields(&Vec::from_iter(all));
        let mut adapted = Vec::new();
        for (module, sizing) in modules.into_iter().zip(sizings) {
            let Some(sizing @ Sizing { rank, alpha }) = sizing else { continue };
            if !(1..=HIGHEST_RANK).contains(&rank) {
                return Err(format!("the adapter's rank, {rank}, is not from 1 to {HIGHEST_RANK}"));
            } else if !(alpha as f32).is_finite() {
                return Err(format!("`lora_alpha` is {alpha:e}, which is not finite in f32"));
            } else if config.dropout > 0.0 && is_parameter(&module.name) {
                return Err(format!(
                    "as in peft, `{}` cannot have an adapter with dropout; set `lora_dropout` to 0, \
                     or name other targets, such as q_proj,k_proj,v_proj,o_proj",
                    module.name
                ));
            }
            adapted.push(Module { rank, scale: config.scale(sizing), ..module });
        }
        if adapted.is_empty() {
            return Err("the adapter changes none of the model's layers".to_owned());
        }
        Ok(Adaptation { modules: adapted, dropout: config.dropout, frozen_dtype, start, fields })
    }
}

impl ModelConfig {
    /// Adapts the model, in place of any earlier [`Lora`]. Models, plans and parameter groups that
    /// are made from the configuration afterwards all have the adapter. Set the sizes first.
    ///
    /// It fails if a target matches no layer, or if a stored adapter is not for this model.
    pub fn set_lora(&mut self, lora: Lora) -> Result<()> {
        let (modules, base) = (self.linear_modules()?, self.outline().names.base);
        let adaptation = match lora.start.clone() {
            Start::Fresh(_) => lora.adapt(base, modules).map_err(invalid)?,
            Start::Stored(adapter) => {
                let stored = |it: &Module| adapter.module(base, &it.name[base.len()..]);
                let known = BTreeSet::from_iter(modules.iter().filter_map(stored));
                adapter.check_used(|module| known.contains(module))?;
                for (name, it) in modules.iter().filter_map(|it| Some((stored(it)?, it))) {
                    adapter.check_shapes(name, it.sides())?;
                }
                lora.adapt(base, modules).map_err(|it| in_file(adapter.path(), it))?
            }
        };
        *self.family_mut().adaptation_mut() = Some(Arc::new(adaptation));
        Ok(())
    }

    pub(crate) fn adaptation(&self) -> Option<&Adaptation> {
        self.outline().adaptation.map(|it| &**it)
    }

    /// All that can be adapted, with no rank yet.
    fn linear_modules(&self) -> Result<Vec<Module>> {
        let (mut plain, names) = (self.clone(), self.outline().names);
        *plain.family_mut().adaptation_mut() = None;
        let plan = Plan::new(&World::meta(0, 1).mesh([("rank", 1)])?);
        let model = LanguageModel::new(&Params::random(&plan, Key::new(0)), &plain)?;
        let mut modules: Vec<Module> = Vec::new();
        for (path, leaf) in model.leaves() {
            let (experts, row_dims, inputs_first) = match names.kind(&path, leaf.shape())? {
                WeightKind::Linear { row_dims, inputs_first } => (0, row_dims, inputs_first),
                WeightKind::Router => (0, 1, false),
                WeightKind::Experts => (1, 1, false),
                WeightKind::Embedding | WeightKind::Vector => continue,
            };
            let (Some(layer), Some(whole)) = (path.strip_suffix(".weight"), names.adapted(&path))
            else {
                continue;
            };
            let (experts, matrix) = leaf.shape().split_at(experts);
            let (rows, columns) = matrix.split_at(row_dims);
            let sides = if inputs_first { [rows, columns] } else { [columns, rows] };
            let [inputs, outputs]: [usize; 2] = sides.map(|it| it.iter().product());
            let name = format!("{}{whole}", names.base);
            if modules.last().is_none_or(|it| it.name != name) {
                let (stored_name, parts) = (name.clone(), Vec::new());
                let (rank, scale) = (0, 0.0);
                modules.push(Module {
                    name,
                    stored_name,
                    experts: experts.first().copied(),
                    inputs,
                    inputs_first,
                    parts,
                    rank,
                    scale,
                });
            }
            let module = modules.last_mut().expect("there is one now");
            let (first, dims) = (module.outputs(), sides.map(<[usize]>::len));
            let former_name =
                names.mixture.fused(&path).map(|it| format!("{}{}", names.base, it.layer));
            module.parts.push(Part {
                path: layer.into(),
                former_name,
                outputs: first..first + outputs,
                dims,
            });
        }
        Ok(modules)
    }
}

/// Unlike `peft`, it refuses each target that matches nothing, since that is a slip.
fn select_new(config: &mut LoraConfig, modules: &[Module]) -> Result<Vec<Option<Sizing>>, String> {
    let mut names = Vec::new();
    for module in modules {
        match module.former_names() {
            layers if layers.is_empty() => names.push(module.name.as_str()),
            layers => {
                config.convert_targets(&module.name, &layers)?;
                names.extend(layers);
            }
        }
    }
    let each = match &config.targets {
        Some(Targets::Names(all)) => {
            Vec::from_iter(all.iter().map(|it| (it, Targets::Names(vec![it.clone()]))))
        }
        Some(targets @ Targets::Pattern(pattern)) => vec![(pattern, targets.clone())],
        None => Vec::new(),
    };
    for (text, target) in each {
        if !target.select(&names)?.contains(&true) {
            let endings = BTreeSet::from_iter(names.iter().filter_map(|it| it.rsplit('.').next()));
            return Err(format!(
                "the LoRA target {text:?} matches no linear layer, and the embeddings and the head \
                 cannot be adapted; the choices are {}, {ALL_LINEAR}, or a regular expression for \
                 whole names such as {}",
                Vec::from_iter(endings).join(", "),
                names.first().unwrap_or(&""),
            ));
        }
    }
    config.select(&Vec::from_iter(modules.iter().map(|it| it.name.as_str())))
}

/// The adapter must have factors for just the layers that `config` selects.
fn select_stored(
    config: &LoraConfig,
    adapter: &Adapter,
    base: &str,
    modules: &mut [Module],
) -> Result<Vec<Option<Sizing>>, String> {
    let stored =
        Vec::from_iter(modules.iter().map(|it| adapter.module(base, &it.name[base.len()..])));
    for (module, name) in modules.iter_mut().zip(&stored) {
        module.stored_name = name.unwrap_or(&module.name).to_owned();
    }
    let names = Vec::from_iter(modules.iter().map(|it| it.stored_name.as_str()));
    let check = |((sizing, stored), name): ((Option<Sizing>, Option<&str>), &&str)| match (
        sizing, stored,
    ) {
        (Some(_), None) if config.targets.is_some() => {
            Err(format!("the configuration selects `{name}`, for which there are no factors"))
        }
        (None, Some(_)) => Err(format!("`{name}` has factors, but is not among the targets")),
        _ => Ok(sizing.filter(|_| stored.is_some())),
    };
    config.select(&names)?.into_iter().zip(stored).zip(&names).map(check).collect()
}
