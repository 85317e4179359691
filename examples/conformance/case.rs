//! The format of a case.

use std::collections::BTreeMap;

use oarlock::{DType, Layout, Partial, Placement, Replicate, Result, Shard, Tensor};
use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Deserialize)]
pub struct Case {
    pub name: String,
    pub inputs: BTreeMap<String, Literal>,
    pub program: Vec<Statement>,
    expect: Option<BTreeMap<String, Literal>>,
    #[serde(default)]
    pub tolerance: f64,
    /// Whether an expected zero must have its sign.
    #[serde(default)]
    pub signed_zeros: bool,
    /// In place of `expect`: why the program must fail.
    pub error: Option<String>,
    pub mesh: Option<Vec<usize>>,
    pub placements: Option<BTreeMap<String, Vec<PlacementName>>>,
    #[serde(default)]
    pub expect_placements: BTreeMap<String, Vec<PlacementName>>,
    /// The most that any rank may receive while the program runs.
    pub max_bytes: Option<u64>,
}

#[derive(Deserialize)]
pub struct Statement {
    pub op: String,
    #[serde(rename = "in")]
    pub operands: Vec<String>,
    #[serde(rename = "out")]
    pub results: Vec<String>,
    #[serde(flatten)]
    pub attributes: Map<String, Value>,
}

/// A tensor's global value, in row-major order.
#[derive(Deserialize)]
pub struct Literal {
    pub dtype: DTypeName,
    pub shape: Vec<usize>,
    data: Vec<Number>,
}

/// A number of JSON, or one of the strings `inf`, `-inf` and `nan`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub enum Number {
    Integer(i64),
    Float(f64),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct DTypeName(pub DType);

/// `R`, `P` or `S<dim>`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct PlacementName(pub Placement);

impl Case {
    pub fn parse(line: &str) -> Result<Case, String> {
        let case: Case = serde_json::from_str(line).map_err(|cause| cause.to_string())?;
        if case.expect.is_some() == case.error.is_some() {
            return Err("it must have either `expect` or `error`".to_owned());
        }
        for (name, literal) in case.inputs.iter().chain(case.expected()) {
            let count = literal.shape.iter().fold(1usize, |count, &n| count.saturating_mul(n));
            if literal.data.len() != count {
                return Err(format!("the data of `{name}` do not fill {:?}", literal.shape));
            }
        }
        Ok(case)
    }

    pub fn expected(&self) -> impl Iterator<Item = (&String, &Literal)> {
        self.expect.iter().flatten()
    }
}

impl Literal {
    pub fn values(&self) -> Vec<f64> {
        self.data.iter().map(|number| number.to_f64()).collect()
    }

    pub fn place(&self, layout: &Layout) -> Result<Tensor> {
        // An `f64` does not hold every `i64`.
        let integer = |it: &Number| if let Number::Integer(it) = *it { Some(it) } else { None };
        let tensor = match self.data.iter().map(integer).collect::<Option<Vec<_>>>() {
            Some(integers) => layout.from_slice(&integers, &*self.shape)?,
            None => layout.from_slice(&self.values(), &*self.shape)?,
        };
        tensor.cast(self.dtype.0)
    }
}

impl Number {
    pub fn to_f64(self) -> f64 {
        match self {
            Number::Integer(integer) => integer as f64,
            Number::Float(float) => float,
        }
    }
}

impl TryFrom<Value> for Number {
    type Error = String;

    fn try_from(value: Value) -> Result<Number, String> {
        let float = || value.as_f64().or_else(|| value.as_str()?.parse().ok()).map(Number::Float);
        let number = value.as_i64().map(Number::Integer).or_else(float);
        number.ok_or_else(|| format!("{value} is not a number"))
    }
}

impl TryFrom<String> for DTypeName {
    type Error = String;

    fn try_from(name: String) -> Result<DTypeName, String> {
        let dtype = DType::ALL.iter().find(|dtype| dtype.name() == name);
        dtype.map(|&dtype| DTypeName(dtype)).ok_or_else(|| format!("`{name}` is not a dtype"))
    }
}

impl TryFrom<String> for PlacementName {
    type Error = String;

    fn try_from(name: String) -> Result<PlacementName, String> {
        let placement = match &*name {
            "R" => Some(Replicate),
            "P" => Some(Partial),
            _ => name.strip_prefix('S').and_then(|dim| dim.parse().ok()).map(Shard),
        };
        placement.map(PlacementName).ok_or_else(|| format!("`{name}` is not a placement"))
    }
}

pub fn placements(names: &[PlacementName]) -> Vec<Placement> {
    names.iter().map(|name| name.0).collect()
}
