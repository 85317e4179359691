//! Layers for images and signals: `[batch, channels, height, width]` or `[batch, channels, length]`.

use std::collections::BTreeMap;

use super::{Init, Params};
use crate::{Convolution, Loss, Pooling, Result, Tensor, Tree, join_path};

/// A convolution, or a transposed one, over as many dimensions as its kernel has: one or two.
#[derive(Debug, Clone, Tree)]
pub struct Conv {
    /// As in PyTorch: `[outputs, inputs / groups, kernel..]`, or `[inputs, outputs / groups,
    /// kernel..]` if it is transposed.
    pub weight: Tensor,
    /// One for each output channel.
    pub bias: Option<Tensor>,
    #[tree(skip)]
    options: Convolution,
    #[tree(skip)]
    is_transposed: bool,
}

impl Conv {
    /// A layer between so many input and output `channels`, whose bias starts at zero.
    #[track_caller]
    pub fn new(
        params: &Params,
        channels: [usize; 2],
        kernel: &[usize],
        options: Convolution,
        init: Init,
    ) -> Result<Conv> {
        let bias = Some(params.get("bias", [channels[1]], Init::Constant(0.0))?);
        Ok(Conv { bias, ..Conv::without_bias(params, channels, kernel, options, init)? })
    }

    /// A layer with only a weight.
    #[track_caller]
    pub fn without_bias(
        params: &Params,
        [inputs, outputs]: [usize; 2],
        kernel: &[usize],
        options: Convolution,
        init: Init,
    ) -> Result<Conv> {
        let groups = options.groups();
        if groups == 0 || inputs % groups != 0 || outputs % groups != 0 {
            let cause =
                format!("{inputs} and {outputs} channels do not make {groups} equal groups");
            return Err(crate::errors::invalid(format!("Conv: {cause}")));
        }
        let weight = params.get("weight", [&[outputs, inputs / groups], kernel].concat(), init)?;
        Ok(Conv { weight, bias: None, options, is_transposed: false })
    }

    /// [`new`](Conv::new), for a transposed convolution.
    #[track_caller]
    pub fn transposed(
        params: &Params,
        [inputs, outputs]: [usize; 2],
        kernel: &[usize],
        options: Convolution,
        init: Init,
    ) -> Result<Conv> {
        let reverse = Conv::without_bias(params, [outputs, inputs], kernel, options, init)?;
        let bias = Some(params.get("bias", [outputs], Init::Constant(0.0))?);
        Ok(Conv { bias, is_transposed: true, ..reverse })
    }

    /// Maps `[batch, inputs, ..]` to `[batch, outputs, ..]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (weight, bias, options) = (&self.weight, self.bias.as_ref(), &self.options);
        match (self.is_transposed, weight.ndim()) {
            (false, 3) => x.conv1d(weight, bias, options),
            (false, _) => x.conv2d(weight, bias, options),
            (true, 3) => x.conv_transpose1d(weight, bias, options),
            (true, _) => x.conv_transpose2d(weight, bias, options),
        }
    }
}

/// Max or average pooling over the one or two dimensions after the batch and the channels.
#[derive(Debug, Clone, Tree)]
pub struct Pool {
    #[tree(skip)]
    options: Pooling,
    #[tree(skip)]
    is_max: bool,
}

impl Pool {
    /// Takes the largest element of each window.
    pub fn max(options: Pooling) -> Pool {
        Pool { options, is_max: true }
    }

    /// Takes the mean of each window.
    pub fn average(options: Pooling) -> Pool {
        Pool { options, is_max: false }
    }

    /// Pools `[batch, channels, ..]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match (self.is_max, x.ndim()) {
            (true, 3) => x.max_pool1d(&self.options),
            (true, _) => x.max_pool2d(&self.options),
            (false, 3) => x.avg_pool1d(&self.options),
            (false, _) => x.avg_pool2d(&self.options),
        }
    }
}

/// Batch normalisation over the global batch, with running statistics for evaluation.
#[derive(Debug, Clone, Tree)]
pub struct BatchNorm {
    /// Starts at one.
    pub weight: Tensor,
    /// Starts at zero.
    pub bias: Tensor,
    /// State, which starts at zero.
    #[tree(keep_dtype)]
    pub running_mean: Tensor,
    /// State, which starts at one.
    #[tree(keep_dtype)]
    pub running_var: Tensor,
    #[tree(skip)]
    path: String,
    #[tree(skip)]
    eps: f64,
    #[tree(skip)]
    momentum: f64,
}

/// Tells the [`BatchNorm`] layers of one forward pass whether it trains, and takes their updates to
/// its [`Loss`].
#[derive(Debug, Clone)]
pub struct RunningStats {
    is_training: bool,
    /// By path, the part of the old value that is kept, and what is added to it.
    updates: BTreeMap<String, (f64, Tensor)>,
}

impl BatchNorm {
    /// A layer that adds `eps` to the variance. Each batch's statistics have the weight `momentum`
    /// in the running ones. PyTorch's defaults are 1e-5 and 0.1.
    #[track_caller]
    pub fn new(params: &Params, channels: usize, eps: f64, momentum: f64) -> Result<BatchNorm> {
        Ok(BatchNorm {
            weight: params.get("weight", [channels], Init::Constant(1.0))?,
            bias: params.get("bias", [channels], Init::Constant(0.0))?,
            running_mean: params.get("running_mean", [channels], Init::Constant(0.0))?,
            running_var: params.get("running_var", [channels], Init::Constant(1.0))?,
            path: params.path.clone(),
            eps,
            momentum,
        })
    }

    /// Normalises `[batch, channels, ..]`: in training by the batch's statistics, which it notes in
    /// `stats`, and otherwise by the running ones.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, stats: &mut RunningStats) -> Result<Tensor> {
        if !stats.is_training {
            let running = [self.running_mean.detach(), self.running_var.detach()];
            return x.batch_norm_with(running.each_ref(), &self.weight, &self.bias, self.eps);
        }
        let (y, statistics) = x.batch_norm(&self.weight, &self.bias, self.eps)?;
        for (name, statistic) in ["running_mean", "running_var"].into_iter().zip(statistics) {
            let (path, keep) = (join_path(&self.path, name), 1.0 - self.momentum);
            let own = (statistic * self.momentum)?;
            // A layer that runs twice moves its statistics twice.
            let update = match stats.updates.remove(&path) {
                Some((kept, added)) => (kept * keep, ((added * keep)? + own)?),
                None => (keep, own),
            };
            stats.updates.insert(path, update);
        }
        Ok(y)
    }
}

impl RunningStats {
    /// For a pass that trains, or one that evaluates. A trainer's loss trains when it has a key.
    pub fn new(is_training: bool) -> RunningStats {
        RunningStats { is_training, updates: BTreeMap::new() }
    }

    /// The loss, with an [update](Loss::update) for the statistics of each layer that has trained.
    pub fn update(self, loss: impl Into<Loss>) -> Loss {
        self.updates.into_iter().fold(loss.into(), |loss, (path, (keep, added))| {
            loss.update(&path, [added], move |old, [added]| {
                (old.cast(added.dtype())? * keep)? + added
            })
        })
    }
}

/// Normalisation over each group of channels within each row.
#[derive(Debug, Clone, Tree)]
pub struct GroupNorm {
    /// Starts at one.
    pub weight: Tensor,
    /// Starts at zero.
    pub bias: Tensor,
    #[tree(skip)]
    groups: usize,
    #[tree(skip)]
    eps: f64,
}

impl GroupNorm {
    /// A layer that adds `eps` to the variance.
    #[track_caller]
    pub fn new(params: &Params, groups: usize, channels: usize, eps: f64) -> Result<GroupNorm> {
        let weight = params.get("weight", [channels], Init::Constant(1.0))?;
        let bias = params.get("bias", [channels], Init::Constant(0.0))?;
        Ok(GroupNorm { weight, bias, groups, eps })
    }

    /// Normalises `[batch, channels, ..]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.group_norm(self.groups, &self.weight, &self.bias, self.eps)
    }
}
