//! A LoRA adapter as `peft` saves it. One that lies beside a model is merged into the weights as they
//! load.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::file::{Stored, TensorFile};
use super::lora_config::{ADVICE, LoraConfig, Sizing};
use super::lora_parameters::{is_of_experts, is_parameter, wrapped};
use super::mixture::Fused;
use super::names::spellings;
use super::pieces::{self, Piece};
use crate::errors::in_file;
use crate::{Layout, Result, Shape, Tensor};

#[derive(Debug)]
pub(crate) struct Adapter {
    file: TensorFile,
    /// By the name of the module that they change, or in a mixture that of the parameter.
    factors: BTreeMap<String, Factors>,
    pub config: LoraConfig,
}

#[derive(Debug)]
struct Factors {
    /// Those of A and B.
    names: [String; 2],
    sizing: Sizing,
}

/// The factors of a layer: A is `[rank, inputs]`, and B is `[outputs, rank]`. Those of a mixture's
/// experts have a first dimension more, but are stored as `[experts, rank, inputs]` and
/// `[outputs, rank, experts]`, flattened to matrices.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Factor {
    A,
    B,
}

/// The size of what a pair of factors changes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sides {
    pub experts: Option<usize>,
    pub outputs: usize,
    pub inputs: usize,
}

/// Where a weight lies in the files.
pub(super) struct Target<'a> {
    pub base: &'a str,
    /// That of the stored matrix, without the base.
    pub path: &'a str,
    pub stored_shape: &'a [usize],
    /// The weight may be only some of that matrix's rows, from this one on.
    pub first_row: usize,
    /// It overrules what the adapter says of that.
    pub inputs_first: Option<bool>,
}

const PREFIX: &str = "base_model.model.";

impl Factor {
    /// The name that `peft` stores it under.
    pub fn name(self, module: &str) -> String {
        format!("{PREFIX}{module}{}", self.ending())
    }

    pub fn stored_shape(self, sides: Sides, rank: usize) -> [usize; 2] {
        let ranks = rank.saturating_mul(sides.experts.unwrap_or(1));
        if self == Factor::A { [ranks, sides.inputs] } else { [sides.outputs, ranks] }
    }

    fn ending(self) -> &'static str {
        match self {
            Factor::A => ".lora_A.weight",
            Factor::B => ".lora_B.weight",
        }
    }
}

impl Adapter {
    pub(in crate::hub) fn open(path: PathBuf, config: LoraConfig) -> Result<Adapter> {
        let (file, mut found) = (TensorFile::open(path)?, BTreeMap::new());
        let failed = |name: &str, what: &str| in_file(&file.path, format!("`{name}` {what}"));
        let endings = [Factor::A, Factor::B].map(Factor::ending);
        for name in file.names() {
            let Some(module) = endings.iter().find_map(|ending| name.strip_suffix(ending)) else {
                let why = no_factor(&name, &config);
                return Err(failed(&name, &format!("is no factor of a plain LoRA{why}; {ADVICE}")));
            };
            let names = endings.map(|ending| format!("{module}{ending}"));
            if names.iter().any(|name| file.get(name).is_none()) {
                return Err(failed(&name, "lacks its other factor"));
            }
            if is_one_expert(module) {
                let advice = "loading and saving the adapter with a current peft fuses them";
                return Err(failed(&name, &format!("is a factor for a single expert; {advice}")));
            }
            let module = wrapped(module.trim_start_matches(PREFIX), |it| config.has_parameter(it));
            if found.insert(module, names.clone()).is_some_and(|other| other != names) {
                return Err(failed(&name, "changes a weight that other factors change too"));
            }
        }
        let modules = Vec::from_iter(found.keys().map(String::as_str));
        let sizings = config.select(&modules).map_err(|it| in_file(&file.path, it))?;
        let entry = |((module, names), sizing): ((String, [String; 2]), _)| match sizing {
            Some(sizing) => Ok((module, Factors { names, sizing })),
            None => {
                let field = if is_parameter(&module) { "parameters" } else { "modules" };
                Err(failed(&names[0], &format!("is not among the adapter's `target_{field}`")))
            }
        };
        let factors = found.into_iter().zip(sizings).map(entry).collect::<Result<_>>()?;
        Ok(Adapter { file, factors, config })
    }

    pub fn path(&self) -> &Path {
        &self.file.path
    }

    pub fn file(&self) -> (&Path, &File) {
        (&self.file.path, &self.file.file)
    }

    /// What scales it, which its file does not say.
    pub fn scaling(&self) -> String {
        let LoraConfig { sizing, rank_stabilized, .. } = &self.config;
        let others = self.factors.iter().filter(|(_, it)| it.sizing.alpha != sizing.alpha);
        let others = others.map(|(name, it)| format!(", {} for {name}", it.sizing.alpha));
        let (alpha, others) = (sizing.alpha, String::from_iter(others));
        format!("`lora_alpha` {alpha}{others} and `use_rslora` {rank_stabilized}")
    }

    /// What it calls the module at this path, if it changes that.
    pub fn module(&self, base: &str, path: &str) -> Option<&str> {
        spellings(base, path).find_map(|name| Some(self.factors.get_key_value(&name)?.0.as_str()))
    }

    /// Fails unless each module that it changes is a linear layer of the model.
    pub fn check_used(&self, is_layer: impl Fn(&str) -> bool) -> Result<()> {
        let Some((module, factors)) = self.factors.iter().find(|it| !is_layer(it.0)) else {
            return Ok(());
        };
        let (name, ending) = (&factors.names[0], if is_parameter(module) { "" } else { ".weight" });
        let message =
            format!("`{name}` changes `{module}{ending}`, which is no weight of the model's own");
        Err(in_file(self.path(), message))
    }

    /// Fails unless a module's factors fit a layer of this size.
    pub fn check_shapes(&self, module: &str, sides: Sides) -> Result<()> {
        let rank = self.factors[module].sizing.rank.max(1);
        let check = |it: Factor| self.stored(module, it).check_shape(&it.stored_shape(sides, rank));
        [Factor::A, Factor::B].into_iter().try_for_each(check)
    }

    /// Reads this rank's shard of a factor whose shape has been checked, from one of its rows on.
    pub fn load(
        &self,
        (module, factor, first_row): (&str, Factor, usize),
        shape: &Shape,
        layout: &Layout,
    ) -> Result<Tensor> {
        let stored = self.stored(module, factor);
        let width = stored.shape()[1];
        if factor == Factor::A || !is_of_experts(module) {
            return pieces::load(&[Piece { stored, start: first_row * width }], shape, layout);
        }
        layout.from_fn(shape, |region| {
            let [experts, rows, ranks] = [0, 1, 2].map(|dim| region[dim].clone());
            let run = (first_row + rows.start) * width..(first_row + rows.end) * width;
            let lines = stored.read(std::iter::once(run.clone()), run.len())?;
            let mut values = Vec::with_capacity(experts.len() * rows.len() * ranks.len());
            for expert in experts {
                for line in lines.chunks(width) {
                    values.extend(ranks.clone().map(|rank| line[rank * shape[0] + expert]));
                }
            }
            Ok(values)
        })
    }

    /// Adds the product of the factors to a weight, if it has any.
    pub(super) fn merged(&self, target: &Target, weight: Tensor) -> Result<Tensor> {
        let layer = target.path.strip_suffix(".weight");
        let Some(module) = layer.and_then(|it| self.module(target.base, it)) else {
            return Ok(weight);
        };
        let inputs_first = target.inputs_first.unwrap_or(self.config.fan_in_fan_out);
        let [outputs, inputs] = match *target.stored_shape {
            [rows, columns] if inputs_first => [columns, rows],
            [rows, columns] => [rows, columns],
            _ => {
                let message = format!("changes `{module}.weight`, which is no matrix");
                return Err(self.stored(module, Factor::A).error(message));
            }
        };
        let rows = target.first_row..target.first_row + weight.shape().numel() / inputs.max(1);
        self.merge_rows(
            module,
            (Sides { experts: None, outputs, inputs }, rows),
            inputs_first,
            weight,
        )
    }

    /// The same for a router, or for one of the matrices of all experts.
    pub(super) fn merged_mixture(
        &self,
        base: &str,
        fused: &Fused,
        weight: Tensor,
    ) -> Result<Tensor> {
        let (Some(module), [experts @ .., rows, inputs]) =
            (self.module(base, &fused.whole), &weight.shape()[..])
        else {
            return Ok(weight);
        };
        let sides = Sides {
            experts: experts.first().copied(),
            outputs: fused.count * rows,
            inputs: *inputs,
        };
        let rows = fused.index * rows..(fused.index + 1) * rows;
        self.merge_rows(module, (sides, rows), false, weight)
    }

    fn merge_rows(
        &self,
        module: &str,
        (sides, rows): (Sides, Range<usize>),
        inputs_first: bool,
        weight: Tensor,
    ) -> Result<Tensor> {
        self.check_shapes(module, sides)?;
        let (sizing, everywhere) = (self.factors[module].sizing, weight.mesh().replicated());
        let load = |factor, first_row, matrix: [usize; 2]| {
            let shape = Shape::from(&[sides.experts.as_slice(), &matrix].concat()[..]);
            self.load((module, factor, first_row), &shape, &everywhere)
        };
        let a = load(Factor::A, 0, [sizing.rank, sides.inputs])?;
        let b = load(Factor::B, rows.start, [rows.len(), sizing.rank])?;
        merge(weight, [a, b], self.config.scale(sizing), inputs_first)
    }

    fn stored(&self, module: &str, factor: Factor) -> Stored<'_> {
        let name = &self.factors[module].names[factor as usize];
        self.file.get(name).expect("both factors were found on opening")
    }
}

/// `weight + scale · B A`, in the layout of the weight. The factors are matrices, or one for each expert,
/// that every rank of its mesh has whole.
pub(crate) fn merge(
    weight: Tensor,
    [a, b]: [Tensor; 2],
    scale: f64,
    inputs_first: bool,
) -> Result<Tensor> {
    let change = (b * scale)?.matmul(&a)?;
    let change = if inputs_first { change.transpose(0, 1)? } else { change };
    let change = change.reshape(weight.dims())?.reshard(weight.placements())?;
    weight + change
}

/// `transformers` 4 had a linear layer for each matrix of each expert.
fn is_one_expert(module: &str) -> bool {
    module
        .split_once(".experts.")
        .is_some_and(|it| it.1.starts_with(|it: char| it.is_ascii_digit()))
}

/// Why an adapter has a tensor of this name, if that is known.
fn no_factor(name: &str, config: &LoraConfig) -> String {
    match &config.trained_biases {
        Some(which) if name.ends_with(".bias") => {
            format!(", and `bias` {which:?} is not supported")
        }
        _ if name.contains(".lora_embedding_") || name.ends_with(".base_layer.weight") => {
            ", and `target_modules` may name neither an embedding nor the head".to_owned()
        }
        _ => String::new(),
    }
}
