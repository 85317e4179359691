//! The groups of language models, against `transformers` with PyTorch's optimizers.

use oarlock::hub::ModelFiles;
use oarlock::models::{LanguageModel, ModelConfig};
use oarlock::nn::Params;
use oarlock::optim::{self, AdamW, Groups, Muon, Optimizer, Sgd, Tensors};
use oarlock::{DType, Key, PipelineSchedule, Plan, Result, Tensor, Tree, compile, run_on_threads};

use super::largest_difference;
use crate::job::{Job, Step, assert_same, fixture};

/// The family, the optimizer, what decays, and PyTorch's steps.
type Reference = (String, String, String, Vec<Step>);

fn references() -> Vec<Reference> {
    let lines = fixture("language_optimizers.jsonl");
    serde_json::Deserializer::from_slice(&lines).into_iter().map(Result::unwrap).collect()
}

/// Another order of sums flips some of Muon's roundings to `bf16`. The tiny Llama's large weights
/// make the most of that: up to 3e-4, where another choice of decay moves its loss by 4e-2.
fn tolerance((family, kind, ..): &Reference) -> f64 {
    match (kind.as_str(), family.as_str()) {
        ("muon", "llama") => 1e-3,
        ("muon", _) => 1e-4,
        _ => 1e-5,
    }
}

fn job(family: &str, ranks: usize) -> Job {
    if family == "gpt2" {
        return Job::new(ranks);
    }
    let job = Job::llama(ranks);
    ["attention_bias", "mlp_bias"].iter().for_each(|field| job.configure(field, true));
    job
}

fn train((family, kind, decay, steps): &Reference, axes: &[(&str, usize)]) -> Vec<f64> {
    let job = job(family, 1);
    let files = ModelFiles::open(job.path("model").to_str().unwrap()).unwrap();
    let config = ModelConfig::read(&files).unwrap();
    let (mut adamw, mut sgd, mut muon) = (AdamW::default(), Sgd::default(), Muon::default());
    (adamw.weight_decay, sgd.weight_decay, muon.weight_decay) = (0.5, 0.5, 0.5);
    let mut groups = match kind.as_str() {
        "sgd" => Groups::new(sgd),
        "muon" => Groups::new(adamw).muon_for_layers("", &config, muon).unwrap(),
        _ => Groups::new(adamw),
    };
    if decay == "matrices" {
        groups = groups.decay_only_matrices("", &config).unwrap();
    }
    let corpus = Vec::from_iter(fixture("corpus.txt").into_iter().map(i64::from));
    let loss = |model: &LanguageModel, [inputs, targets]: &[Tensor; 2], _| {
        let losses = model.logits(inputs, None)?.cross_entropies(targets)?;
        Ok((losses.sum_all()?, targets.ge(0)?.sum_all()?))
    };
    let all = run_on_threads(axes.iter().map(|it| it.1).product(), |world| {
        let mut plan = config.plan(&world.mesh(axes.iter().copied())?)?;
        if axes[0].0 == "pipeline" {
            plan = plan.micro_batches(2, PipelineSchedule::default())?;
        }
        let weights = files.weights()?.unwrap();
        let model = LanguageModel::new(&Params::stored(&plan, &weights), &config)?;
        let mut state = (model, groups.clone());
        state.1.init(&optim::parameters(&state.0))?;
        let step = compile(|((mut model, mut optimizer), batch): ((_, Groups), _)| {
            let (mean, gradients) =
                plan.value_and_grad(&model, &batch, Key::new(0), DType::F32, loss)?;
            optim::step(&mut optimizer, &mut model, gradients, 0.01, Some(1.0))?;
            Ok(((model, optimizer), mean))
        });
        let mut losses = Vec::new();
        for index in 0..steps.len() {
            let rows =
                |shift| plan.batch().from_slice(&corpus[index * 65 + shift..][..65], [5, 13]);
            let mean;
            (state, mean) = step.call((state, [rows(0)?, rows(1)?]))?;
            losses.push(mean.item()?);
        }
        Ok(losses)
    });
    all.unwrap().swap_remove(0)
}

#[test]
fn each_layout_gives_the_losses_of_pytorch() {
    let layouts: [&[_]; 4] =
        [&[("data", 2)], &[("fsdp", 3)], &[("tensor", 3)], &[("pipeline", 2), ("tensor", 2)]];
    for reference @ (family, kind, decay, steps) in &references() {
        let (want, alone) = (steps.iter().map(|it| it.loss), train(reference, &[("data", 1)]));
        let tolerance = tolerance(reference);
        let difference = largest_difference(&alone, &Vec::from_iter(want));
        assert!(difference <= tolerance, "{family}, {kind}, {decay}: {difference}");
        for axes in layouts.iter().filter(|_| kind != "sgd" && decay == "matrices") {
            let difference = largest_difference(&train(reference, axes), &alone);
            assert!(difference <= tolerance, "{family}, {kind}, {axes:?}: {difference}");
        }
    }
}

#[test]
fn muon_on_gpus_gives_the_losses_of_pytorch() {
    let gpus = match oarlock_dist::gpus_for(1) {
        Ok(gpus) => gpus,
        Err(why) => return oarlock_skip::skip(why),
    };
    let mut job = Job::new(3);
    job.backend = "nccl";
    job.environment.push(("OARLOCK_SHARE_GPU", u8::from(job.ranks > gpus).to_string()));
    let got =
        job.train("--device cuda --steps 3 --parallel fsdp --optimizer muon --weight-decay 0.5");
    let is_wanted = |it: &Reference| [&it.0, &it.1, &it.2] == ["gpt2", "muon", "all"];
    let want = references().into_iter().find(is_wanted).unwrap().3;
    // A GPU rounds twice where PyTorch rounds once, so most elements of a direction differ.
    assert_same(&got, &want[..3], 5e-4, "on GPUs");
}

#[test]
fn a_field_s_groups_pass_over_what_is_frozen_but_not_over_a_wrong_path() {
    let config =
        ModelConfig::read(&ModelFiles::open("tests/fixtures/llama-tiny").unwrap()).unwrap();
    let groups = |path| -> Result<Groups> {
        let plain = Groups::new(AdamW::default());
        plain.muon_for_layers(path, &config, Muon::default())?.decay_only_matrices(path, &config)
    };
    run_on_threads(1, |world| {
        let plan = Plan::new(&world.mesh([("x", 1)])?);
        let body = LanguageModel::new(&Params::random(&plan, Key::new(0)), &config)?;
        let mut trainable: Tensors = optim::parameters(&[body]);
        trainable.retain(|path, _| path.contains("1.mlp") || path.contains("lm_head"));

        let mut optimizer = groups("0")?;
        optimizer.init(&trainable)?;
        let paths = Vec::from_iter(optimizer.leaves().into_iter().map(|(path, _)| path));
        let muon = |name| format!("groups.0.momenta.0.layers.1.mlp.{name}_proj.weight");
        assert_eq!(paths[..3], ["steps", "first.0.lm_head.weight", "second.0.lm_head.weight"]);
        assert_eq!(paths[3..], ["down", "gate", "up"].map(muon));

        let error = groups("body")?.init(&trainable).unwrap_err();
        assert!(error.message().contains("path matches `body`"), "{error}");
        Ok(())
    })
    .unwrap();
}
