//! The tensors of a set of safetensors files, by name.

use std::any::Any;
use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use oarlock_core::progress::Working;

use super::adapter::{Adapter, Target};
use super::file::{Stored, TensorFile};
use super::names::spellings;
use super::pieces::{self, Piece};
use crate::errors::{in_file, invalid};
use crate::nn::{Loader, Params};
use crate::{DType, Error, Layout, Plan, Result, Shape, Tensor};

/// Weights in safetensors files, of which each rank reads only its own shards.
#[derive(Debug)]
pub struct Weights {
    files: Vec<TensorFile>,
    /// The file that has each tensor.
    pub(super) names: BTreeMap<String, usize>,
    /// It is merged into them as they load.
    pub(crate) adapter: Option<Adapter>,
    pub(super) has_own_head: OnceLock<bool>,
    /// Whether tensors that the configuration has no place for are passed over.
    pub(super) is_lenient: bool,
}

impl Weights {
    /// Reads the files' headers, and checks that the files are whole.
    pub fn open(paths: impl IntoIterator<Item = PathBuf>) -> Result<Weights> {
        let files: Vec<_> = paths.into_iter().map(TensorFile::open).collect::<Result<_>>()?;
        let mut names = BTreeMap::new();
        for (index, file) in files.iter().enumerate() {
            for name in file.names() {
                if let Some(earlier) = names.insert(name.clone(), index) {
                    let earlier = files[earlier].path.display();
                    return Err(in_file(&file.path, format!("`{name}` is also in {earlier}")));
                }
            }
        }
        let has_own_head = OnceLock::new();
        Ok(Weights { files, names, adapter: None, has_own_head, is_lenient: false })
    }

    /// The 16-bit dtype that most of their elements are stored in, or else `f32`.
    pub(in crate::hub) fn dtype(&self) -> DType {
        let elements = |dtype| {
            let stored = self.names.keys().filter_map(|name| self.exact(name));
            let stored = stored.filter(|it| it.dtype() == dtype);
            stored.map(|it| it.shape().iter().product::<usize>()).sum::<usize>()
        };
        let floats = [DType::F16, DType::BF16, DType::F32];
        floats.into_iter().max_by_key(|&dtype| elements(dtype)).unwrap_or(DType::F32)
    }

    /// All that are read, the adapter's last.
    pub(crate) fn files(&self) -> impl Iterator<Item = (&Path, &File)> {
        let files = self.files.iter().map(|it| (&*it.path, &it.file));
        files.chain(self.adapter.as_ref().map(Adapter::file))
    }

    /// The same, read only as far as the configuration asks for them, with a tied head tied.
    pub(in crate::hub) fn lenient(self) -> Weights {
        Weights { has_own_head: false.into(), is_lenient: true, ..self }
    }

    /// Reads the parameter at `path` from `stored`, and merges the adapter into it.
    pub(super) fn read(
        &self,
        stored: Option<Stored>,
        (base, path, inputs_first): (&str, &str, Option<bool>),
        shape: &Shape,
        layout: &Layout,
    ) -> Result<Tensor> {
        let _working = Working::start();
        let stored = stored.ok_or_else(|| self.lacks(path))?;
        let target =
            Target { base, path, stored_shape: stored.shape(), first_row: 0, inputs_first };
        self.merged(&target, stored.load(shape, layout)?)
    }

    /// Reads this rank's shard of a parameter whose elements are those of these equally large tensors.
    pub(crate) fn joined(
        &self,
        names: &[String],
        shape: &Shape,
        layout: &Layout,
    ) -> Result<Tensor> {
        let _working = Working::start();
        let piece = |name| {
            let stored = self.exact(name).ok_or_else(|| self.lacks(name))?;
            match Shape::from(stored.shape()).numel() * names.len() == shape.numel() {
                true => Ok(Piece { stored, start: 0 }),
                false => Err(stored.error(format!("is no part of a tensor of {shape}"))),
            }
        };
        match &names.iter().map(String::as_str).map(piece).collect::<Result<Vec<_>>>()?[..] {
            [] => Err(invalid("a parameter has no stored tensor")),
            [whole] => whole.stored.load(shape, layout),
            all => pieces::load(all, shape, layout),
        }
    }

    pub(super) fn merged(&self, target: &Target, weight: Tensor) -> Result<Tensor> {
        match &self.adapter {
            Some(adapter) => adapter.merged(target, weight),
            None => Ok(weight),
        }
    }

    pub(super) fn lacks(&self, path: &str) -> Error {
        let message = format!("the weights have no tensor `{path}`");
        self.files.first().map_or_else(|| invalid(&message), |it| in_file(&it.path, &message))
    }

    pub(super) fn stored_name(&self, base: &str, path: &str) -> Option<&str> {
        spellings(base, path).find_map(|name| Some(self.names.get_key_value(&name)?.0.as_str()))
    }

    pub(super) fn find<'a>(&'a self, base: &str, path: &'a str) -> Option<Stored<'a>> {
        Some(self.exact(self.stored_name(base, path)?)?.called(path))
    }

    pub(super) fn exact<'a>(&'a self, name: &'a str) -> Option<Stored<'a>> {
        self.files[*self.names.get(name)?].get(name)
    }
}

impl Loader for Weights {
    fn load(&self, path: &str, shape: &Shape, layout: &Layout) -> Result<Tensor> {
        self.read(self.find("", path), ("", path, None), shape, layout)
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }
}

impl<'a> Params<'a> {
    /// Parameters from files, found by their paths. A [pretrained model](crate::models) finds its
    /// own under their usual names, in whichever field of your struct it is.
    pub fn stored(plan: &'a Plan, weights: &'a Weights) -> Params<'a> {
        Params::loaded(plan, weights)
    }
}
