//! A LoRA adapter that `peft` saved beside a model. It is merged into the weights as they load.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::file::TensorFile;
use crate::errors::in_file;
use crate::hub::fields::Fields;
use crate::{Result, Shape, Tensor};

#[derive(Debug)]
pub(in crate::hub) struct Adapter {
    pub(super) file: TensorFile,
    /// The names of the factors A and B, by the stored name of the weight that they change.
    factors: BTreeMap<String, [String; 2]>,
    settings: Lora,
}

/// What `adapter_config.json` says.
#[derive(Debug)]
pub(in crate::hub) struct Lora {
    /// `None` if layers differ in it.
    rank: Option<usize>,
    alpha: f64,
    rank_stabilized: bool,
    /// Whether the weights that it changes have their inputs first.
    fan_in_fan_out: bool,
    /// `None` if a pattern selects them.
    targets: Option<Vec<String>>,
}

/// Fields that are read, that change nothing in a trained adapter, or whose effect shows in the
/// names of its tensors. Any other must be unset, since each turns on a variant of LoRA.
const PLAIN_FIELDS: [&str; 24] = [
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_dropout",
    "megatron_core",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
    "unsloth_fixed",
    "use_rslora",
];
const ENDINGS: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
const ADVICE: &str = "merge the adapter with peft's `merge_and_unload`";

impl Lora {
    pub fn read(fields: &Fields) -> Result<Lora, String> {
        let is_set =
            |value: &Value| ![json!(null), json!(false), json!([]), json!({})].contains(value);
        let check = || {
            fields.only("peft_type", &[json!("LORA")])?;
            // The other ways to start an adapter also change the model's own weights.
            let starts = [json!(true), json!(false), json!("gaussian"), json!("eva")];
            fields.only("init_lora_weights", &starts)?;
            let mut set = fields.0.iter().filter(|(_, value)| is_set(value));
            match set.find(|(name, _)| !PLAIN_FIELDS.contains(&name.as_str())) {
                Some((name, _)) => Err(format!("`{name}` is not supported")),
                None => Ok(()),
            }
        };
        check().map_err(|message| format!("{message}; {ADVICE}"))?;
        let ranks_differ = fields.0.get("rank_pattern").is_some_and(is_set);
        Ok(Lora {
            rank: Some(fields.get("r")?.unwrap_or(8)).filter(|_| !ranks_differ),
            alpha: fields.get("lora_alpha")?.unwrap_or(8.0),
            rank_stabilized: fields.get("use_rslora")?.unwrap_or(false),
            fan_in_fan_out: fields.get("fan_in_fan_out")?.unwrap_or(false),
            targets: fields.get("target_modules").unwrap_or(None),
        })
    }

    fn targets(&self, module: &str) -> bool {
        let matches = |target: &String| format!(".{module}").ends_with(&format!(".{target}"));
        self.targets.as_ref().is_none_or(|targets| targets.iter().any(matches))
    }
}

impl Adapter {
    pub fn scaling(&self) -> String {
        let Lora { alpha, rank_stabilized, .. } = &self.settings;
        format!("`lora_alpha` {alpha} and `use_rslora` {rank_stabilized}")
    }

    pub fn open(path: PathBuf, settings: Lora) -> Result<Adapter> {
        let (file, mut factors) = (TensorFile::open(path)?, BTreeMap::new());
        for name in file.names() {
            let failed = |message: &str| in_file(&file.path, format!("`{name}` {message}"));
            let Some(module) = ENDINGS.iter().find_map(|ending| name.strip_suffix(ending)) else {
                return Err(failed(&format!("is no factor of a plain LoRA; {ADVICE}")));
            };
            let names = ENDINGS.map(|ending| format!("{module}{ending}"));
            if names.iter().any(|name| file.get(name).is_none()) {
                return Err(failed("lacks its other factor"));
            }
            if !settings.targets(module) {
                return Err(failed("is not among the adapter's `target_modules`"));
            }
            let module = module.trim_start_matches("base_model.model.");
            factors.insert(format!("{module}.weight"), names);
        }
        Ok(Adapter { file, factors, settings })
    }

    pub fn path(&self) -> &std::path::Path {
        &self.file.path
    }

    /// Fails unless everything that it changes is among a model's parameters.
    pub fn check_used(&self, is_parameter: impl Fn(&str) -> bool) -> Result<()> {
        match self.factors.iter().find(|(path, _)| !is_parameter(path)) {
            Some((path, [name, _])) => Err(in_file(
                self.path(),
                format!("`{name}` changes `{path}`, which is no weight of the model's own"),
            )),
            None => Ok(()),
        }
    }

    /// Adds the product of the factors, if there are any, to a weight that has one of these names
    /// and was stored with this shape. `inputs_first` overrules what the adapter says of that.
    pub fn merged(
        &self,
        mut names: impl Iterator<Item = String>,
        (stored, inputs_first): (&[usize], Option<bool>),
        weight: Tensor,
    ) -> Result<Tensor> {
        let Some((path, factors)) = names.find_map(|name| self.factors.get_key_value(&name)) else {
            return Ok(weight);
        };
        let [Some(a), Some(b)] = factors.each_ref().map(|name| self.file.get(name)) else {
            return Ok(weight);
        };
        let inputs_first = inputs_first.unwrap_or(self.settings.fan_in_fan_out);
        let (inputs, outputs) = match *stored {
            [rows, columns] if inputs_first => (rows, columns),
            [rows, columns] => (columns, rows),
            _ => return Err(a.error(format!("changes `{path}`, which is no matrix"))),
        };
        let rank = self.settings.rank.or(a.shape().first().copied()).unwrap_or(0).max(1);
        let everywhere = weight.mesh().replicated();
        let a = a.load(&Shape::from([rank, inputs]), &everywhere)?;
        let b = b.load(&Shape::from([outputs, rank]), &everywhere)?;
        let divisor =
            if self.settings.rank_stabilized { (rank as f64).sqrt() } else { rank as f64 };
        let change = (b * (self.settings.alpha / divisor))?.matmul(&a)?;
        let change = if inputs_first { change.transpose(0, 1)? } else { change };
        let change = change.reshape(weight.dims())?.reshard(weight.placements())?;
        weight + change
    }
}
