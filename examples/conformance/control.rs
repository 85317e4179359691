//! The statements of loops, branches and arrays.

use std::collections::BTreeMap;

use oarlock::{Mesh, TensorArray, cond, switch, while_loop};
use serde::Deserialize;

use super::case::{DTypeName, Statement};
use super::interpreter::{Stop, run, through_library};
use super::values::{Value, Values, named};

#[derive(Deserialize)]
struct Block {
    #[serde(default)]
    params: Vec<String>,
    program: Vec<Statement>,
    results: Vec<String>,
}

/// Returns `None` for a statement of another kind.
pub fn evaluate(
    it: &Statement,
    mesh: &Mesh,
    operands: &[&Value],
    around: &Values,
) -> Result<Option<Vec<Value>>, Stop> {
    let call = |block: &Block, arguments: Vec<Value>| {
        let mut values = around.clone();
        values.extend(block.params.iter().cloned().zip(arguments));
        run(&block.program, mesh, &mut values)?;
        block
            .results
            .iter()
            .map(|name| named(&values, name).cloned())
            .collect::<Result<Vec<_>, _>>()
    };
    let result: Value = match (it.op.as_str(), operands) {
        ("while_loop", variables) => {
            let (test, body) = (it.get("cond")?, it.get("body")?);
            let predicate = |variables: &Vec<Value>| match &*call(&test, variables.clone())? {
                [predicate] => predicate.tensor().cloned(),
                _ => Err(Stop::Unsupported("`cond` must have one result".into())),
            };
            let variables = variables.iter().copied().cloned().collect();
            return through_library(|pass| {
                while_loop(
                    variables,
                    |it| predicate(it).map_err(pass),
                    |it| call(&body, it).map_err(pass),
                )
                .map(Some)
            });
        }
        ("cond", [predicate]) => {
            let (predicate, then, otherwise) =
                (predicate.tensor()?, it.get("then")?, it.get("else")?);
            return through_library(|pass| {
                let arm = |block| call(block, Vec::new()).map_err(pass);
                cond(predicate, || arm(&then), || arm(&otherwise)).map(Some)
            });
        }
        ("switch", [index]) => {
            let (index, default) = (index.tensor()?, it.get("default")?);
            let cases: BTreeMap<i64, Block> = it.get("cases")?;
            let block = |case: Option<i64>| case.map_or(&default, |case| &cases[&case]);
            return through_library(|pass| {
                let arm = |case| call(block(case), Vec::new()).map_err(pass);
                switch(index, &Vec::from_iter(cases.keys().copied()), arm).map(Some)
            });
        }

        ("array_new", []) => TensorArray::new(mesh, it.get::<DTypeName>("dtype")?.0).into(),
        ("array_write", [array, index, item]) => {
            let mut array = array.array()?.clone();
            array.write(index.tensor()?, item.tensor()?)?;
            array.into()
        }
        ("array_read", [array, index]) => array.array()?.read(index.tensor()?)?.into(),
        ("array_length", [array]) => array.array()?.length()?.into(),
        ("array_slice", [array, start, stop]) => {
            array.array()?.slice(start.tensor()?, stop.tensor()?)?.into()
        }
        ("array_pop", [array]) => {
            let mut array = array.array()?.clone();
            let item = array.pop(it.get::<i64>("index")?)?;
            return Ok(Some(vec![array.into(), item.into()]));
        }
        ("array_stack", [array]) => array.array()?.stack(it.get("axis")?)?.into(),
        ("array_concat", [array]) => array.array()?.concat(it.get("axis")?)?.into(),
        _ => return Ok(None),
    };
    Ok(Some(vec![result]))
}
