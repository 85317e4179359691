use super::config::Config;
use crate::nn::{Init, Params};
use crate::{Result, Tensor, Tree};

/// An RMS norm whose weight may be stored as its difference from one, as Gemma's is.
#[derive(Debug, Clone, Tree)]
pub(super) struct Norm {
    #[tree(keep_dtype)]
    weight: Tensor,
    #[tree(skip)]
    adds_one: bool,
    #[tree(skip)]
    eps: f64,
}

impl Norm {
    pub fn new(params: &Params, width: usize, config: &Config) -> Result<Norm> {
        let adds_one = config.variant.norms_add_one;
        let weight = params.get("weight", [width], Init::Constant(f32::from(!adds_one)))?;
        Ok(Norm { weight, adds_one, eps: config.eps })
    }

    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self.adds_one {
            // A frozen weight may be stored in 16 bits, which the sum would not fit.
            true => x.rms_norm(&(self.weight.cast(x.dtype().widened())? + 1.0)?, self.eps),
            false => x.rms_norm(&self.weight, self.eps),
        }
    }
}

/// Applies a norm that only some relatives have.
#[track_caller]
pub(super) fn normed(norm: &Option<Norm>, x: Tensor) -> Result<Tensor> {
    match norm {
        Some(norm) => norm.forward(&x),
        None => Ok(x),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, run_on_threads};

    #[test]
    fn one_plus_a_weight_of_16_bits_is_not_rounded() {
        run_on_threads(1, |world| {
            let layout = world.mesh([("data", 1)])?.replicated();
            // In bf16, the next number after 1 is 1 + 1/128.
            let weight = layout.from_slice(&[1.0f32 / 256.0; 2], [2])?.cast(DType::BF16)?;
            let norm = Norm { weight, adds_one: true, eps: 0.0 };
            let x = layout.from_slice(&[1.0f32, 0.0], [2])?.cast(DType::BF16)?;
            // The root of 2 is 181.02 / 128, which the weight lifts to 181.73 / 128.
            let y = norm.forward(&x)?.cast(DType::F32)?.to_vec::<f32>()?;
            assert_eq!(y, [182.0 / 128.0, 0.0]);
            Ok(())
        })
        .unwrap();
    }
}
