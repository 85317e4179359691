//! The frequencies of rotary positions, and the ways of stretching them over a longer context.

use std::f64::consts::TAU;

use serde_json::json;

use crate::hub::Fields;
use crate::nn::Rotary;

/// How rotary positions are slowed, by up to `factor`, to cover more than the `context` on which
/// the model was first trained.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// Not at all.
    None,
    /// Every frequency alike.
    Linear {
        /// Divides the frequencies.
        factor: f64,
    },
    /// Llama 3.1's: only the slow frequencies, with a blend that is linear in the frequency.
    Llama3 {
        /// Divides the slow frequencies.
        factor: f64,
        /// The first context, in tokens.
        context: f64,
        /// The turns within `context` below which a frequency is slow, and above which it is fast.
        turns: [f64; 2],
    },
    /// YaRN: only the slow frequencies, with a blend that is linear in their index.
    Yarn {
        /// Divides the slow frequencies.
        factor: f64,
        /// The first context, in tokens.
        context: f64,
        /// The turns within `context` below which a frequency is slow, and above which it is fast.
        turns: [f64; 2],
        /// Whether the blend starts and ends at whole indices.
        truncate: bool,
        /// Multiplies queries and keys.
        amplitude: f64,
    },
}

impl RopeScaling {
    pub(super) fn rotary(self, head_width: usize, base: f64) -> Rotary {
        let width = head_width as f64;
        let ramp = |x: f64, from: f64, to: f64| ((x - from) / (to - from)).clamp(0.0, 1.0);
        let frequency = |index: usize| {
            let plain = base.powf(-2.0 * index as f64 / width);
            let (factor, slowed) = match self {
                RopeScaling::None => (1.0, 0.0),
                RopeScaling::Linear { factor } => (factor, 1.0),
                RopeScaling::Llama3 { factor, context, turns: [slow, fast] } => {
                    (factor, ramp(plain * context / TAU, fast, slow))
                }
                RopeScaling::Yarn { factor, context, turns, truncate, .. } => {
                    let [slow, fast] = turns.map(|it| (context / it / TAU).log(base) * width / 2.0);
                    let (from, to) =
                        if truncate { (fast.floor(), slow.ceil()) } else { (fast, slow) };
                    let (from, to) = (from.max(0.0), to.min(width - 1.0));
                    (factor, ramp(index as f64, from, if from == to { to + 1e-3 } else { to }))
                }
            };
            plain * (1.0 - slowed + slowed / factor)
        };
        let amplitude =
            if let RopeScaling::Yarn { amplitude, .. } = self { amplitude } else { 1.0 };
        Rotary::with_frequencies((0..head_width / 2).map(frequency), amplitude)
    }

    /// The base and the scaling, from the fields of `config.json` in their older or newer form.
    pub(super) fn read(config: &Fields, positions: usize) -> Result<(f64, RopeScaling), String> {
        let older: Option<Fields> = config.get("rope_scaling")?;
        let (name, mut rope) = match older.filter(|fields| !fields.0.is_empty()) {
            Some(fields) => ("rope_scaling", fields),
            None => ("rope_parameters", config.get("rope_parameters")?.unwrap_or_default()),
        };
        for shared in ["rope_theta", "partial_rotary_factor"] {
            if let Some(value) = config.0.get(shared) {
                rope.0.entry(shared).or_insert(value.clone());
            }
        }
        // Unlike those, this one counts for more at the top than within.
        if let Some(context) = config.0.get(CONTEXT).filter(|value| !value.is_null()) {
            rope.0.insert(CONTEXT.to_owned(), context.clone());
        }
        if let Some((kind, _)) = rope.0.iter().find(|(_, value)| value.is_object()) {
            return Err(format!(
                "`{name}`: settings for one kind of layer, `{kind}`, are not supported"
            ));
        }
        // `transformers` takes this for no base at all, and not for the default.
        if rope.0.get("rope_theta").is_some_and(|base| base.is_null()) {
            return Err("`rope_theta` is null; give the base of the rotary frequencies".into());
        }
        let read = || Ok((positive(&rope, "rope_theta", Some(1e4))?, scaling(&rope, positions)?));
        read().map_err(|message: String| format!("`{name}`: {message}"))
    }
}

const CONTEXT: &str = "original_max_position_embeddings";

fn scaling(rope: &Fields, positions: usize) -> Result<RopeScaling, String> {
    rope.only("partial_rotary_factor", &[json!(1.0), json!(1)])?;
    let mut kind = "default".to_owned();
    rope.set(&mut kind, &["type", "rope_type"])?;
    let context = positive(rope, CONTEXT, Some(positions as f64))?;
    let turns = |names: [&str; 2], defaults: [Option<f64>; 2]| {
        let slow = positive(rope, names[0], defaults[0])?;
        match positive(rope, names[1], defaults[1])? {
            fast if slow < fast => Ok([slow, fast]),
            _ => Err(format!("`{}` must be less than `{}`", names[0], names[1])),
        }
    };
    match kind.as_str() {
        // Dynamic scaling starts past the model's positions, which no sequence may pass.
        "default" | "dynamic" => Ok(RopeScaling::None),
        "linear" => Ok(RopeScaling::Linear { factor: positive(rope, "factor", None)? }),
        "llama3" => Ok(RopeScaling::Llama3 {
            factor: positive(rope, "factor", None)?,
            context,
            turns: turns(["low_freq_factor", "high_freq_factor"], [None, None])?,
        }),
        "yarn" => {
            let factor = positive(rope, "factor", Some(positions as f64 / context))?;
            let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
            let amplitude = match (rope.get("mscale")?, rope.get("mscale_all_dim")?) {
                (Some(own), Some(all)) if own != 0.0 && all != 0.0 => gain(own) / gain(all),
                _ => gain(1.0),
            };
            Ok(RopeScaling::Yarn {
                factor,
                context,
                turns: turns(["beta_slow", "beta_fast"], [Some(1.0), Some(32.0)])?,
                truncate: rope.get("truncate")?.unwrap_or(!rope.0.contains_key("truncate")),
                amplitude: positive(rope, "attention_factor", Some(amplitude))?,
            })
        }
        _ => Err(format!(
            "`rope_type` is \"{kind}\", but only default, linear, dynamic, llama3 and yarn are \
             supported"
        )),
    }
}

fn positive(fields: &Fields, name: &str, default: Option<f64>) -> Result<f64, String> {
    match fields.get(name)?.or(default) {
        Some(value) if value > 0.0 => Ok(value),
        Some(value) => Err(format!("`{name}` is {value}, which is not positive")),
        None => Err(format!("`{name}` is missing")),
    }
}
