//! What the names of a program stand for.

use std::collections::BTreeMap;

use oarlock::{Tensor, TensorArray, Tree};

use super::interpreter::Stop;

pub type Values = BTreeMap<String, Value>;

/// One or the other.
#[derive(Clone, Tree)]
pub struct Value {
    tensor: Option<Tensor>,
    array: Option<TensorArray>,
}

pub fn named<'a>(values: &'a Values, name: &str) -> Result<&'a Value, Stop> {
    values.get(name).ok_or_else(|| Stop::Unsupported(format!("`{name}` is not defined")))
}

impl Value {
    pub fn tensor(&self) -> Result<&Tensor, Stop> {
        self.tensor.as_ref().ok_or_else(|| Stop::Unsupported("an array stands for a tensor".into()))
    }

    pub fn array(&self) -> Result<&TensorArray, Stop> {
        self.array.as_ref().ok_or_else(|| Stop::Unsupported("a tensor stands for an array".into()))
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Value {
        Value { tensor: Some(tensor), array: None }
    }
}

impl From<TensorArray> for Value {
    fn from(array: TensorArray) -> Value {
        Value { tensor: None, array: Some(array) }
    }
}
