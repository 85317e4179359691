//! Reading the fields of a `config.json`.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

/// A JSON object, with errors that name the field at fault.
#[derive(Debug, Clone, Default, Deserialize)]
pub(super) struct Fields(pub Map<String, Value>);

impl Fields {
    /// The architecture, which must be one of `known`.
    pub fn model_type(&self, known: &[&'static str]) -> Result<&'static str, String> {
        let kind =
            self.0.get("model_type").ok_or("there is no `model_type` to name the architecture")?;
        let found = known.iter().find(|&known| kind == known).ok_or_else(|| {
            format!("unknown architecture {kind}; the known ones are {}", known.join(", "))
        })?;
        self.only("is_causal", &[json!(true)])?;
        self.only("pruned_heads", &[json!({})])?;
        self.only("add_cross_attention", &[json!(false)])?;
        self.only("transformers_weights", &[json!(super::names::WEIGHTS)])?;
        self.without(&[
            "quantization_config",
            "auto_map",
            "per_layer_config",
            "configuration_files",
        ])?;
        Ok(found)
    }

    /// The field, unless it is absent or null.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, String> {
        let mut value = None;
        self.set(&mut value, &[name]).map(|()| value)
    }

    /// Overwrites `setting` with the field that has one of its names, if there is one.
    pub fn set<T: DeserializeOwned>(&self, setting: &mut T, names: &[&str]) -> Result<(), String> {
        for (name, value) in names.iter().filter_map(|&name| self.0.get_key_value(name)) {
            *setting = T::deserialize(value).map_err(|error| format!("`{name}`: {error}"))?;
        }
        Ok(())
    }

    /// Overwrites `ids` with `eos_token_id`, which may be one, several or null.
    pub fn set_end_of_text(&self, ids: &mut Vec<u32>) -> Result<(), String> {
        const NAME: &str = "eos_token_id";
        match self.0.get(NAME) {
            Some(Value::Array(_)) | None => self.set(ids, &[NAME]),
            Some(_) => self.get::<u32>(NAME).map(|id| *ids = Vec::from_iter(id)),
        }
    }

    /// Refuses a field that is set to anything but one of `values`.
    pub fn only(&self, name: &str, values: &[Value]) -> Result<(), String> {
        match self.0.get(name).filter(|value| !value.is_null() && !values.contains(value)) {
            Some(value) => Err(format!("`{name}` is {value}, but only {} is supported", values[0])),
            None => Ok(()),
        }
    }

    /// Refuses any of these fields that is set.
    pub fn without(&self, names: &[&str]) -> Result<(), String> {
        match names.iter().find(|&&name| self.0.get(name).is_some_and(|value| !value.is_null())) {
            Some(name) => Err(format!("`{name}` is not supported")),
            None => Ok(()),
        }
    }
}

/// Far past any real model, and small enough that describing one neither overflows nor fills memory.
pub(super) fn check_scale(
    layers: (&str, usize),
    head_width: usize,
    parameters: f64,
) -> Result<(), String> {
    const MOST_LAYERS: usize = 1024;
    const WIDEST_HEAD: usize = 1 << 16;
    const MOST_PARAMETERS: f64 = 1e14;
    if layers.1 > MOST_LAYERS {
        Err(format!("`{}` ({}) is past the limit of {MOST_LAYERS} layers", layers.0, layers.1))
    } else if parameters > MOST_PARAMETERS {
        Err(format!(
            "the model's {parameters:.1e} parameters are past the limit of {MOST_PARAMETERS:e}"
        ))
    } else if head_width > WIDEST_HEAD {
        Err(format!("the width of a head ({head_width}) is past the limit of {WIDEST_HEAD}"))
    } else {
        Ok(())
    }
}

pub(super) fn check_sizes(sizes: &[(&str, usize)]) -> Result<(), String> {
    match sizes.iter().find(|(_, size)| *size == 0) {
        Some((name, _)) => Err(format!("`{name}` must not be 0")),
        None => Ok(()),
    }
}

pub(super) fn check_fractions(fractions: &[(&str, f64)]) -> Result<(), String> {
    match fractions.iter().find(|(_, value)| !(0.0..1.0).contains(value)) {
        Some((name, value)) => Err(format!("`{name}` is {value}, which is not in [0, 1)")),
        None => Ok(()),
    }
}

pub(super) fn check_multiple(whole: (&str, usize), part: (&str, usize)) -> Result<(), String> {
    match whole.1.is_multiple_of(part.1) {
        true => Ok(()),
        false => Err(format!(
            "`{}` ({}) is not a multiple of `{}` ({})",
            whole.0, whole.1, part.0, part.1
        )),
    }
}
