//! The hand-written plans of the model families, by the names of a mesh's axes.

use oarlock::models::{LanguageModel, ModelConfig, ModelFiles, gpt2};
use oarlock::nn::Params;
use oarlock::{DType, Key, Tree, run_on_threads};

use crate::job::{Job, assert_same, pytorch};

#[test]
fn a_second_axis_of_one_kind_has_the_name_that_the_planner_gives_it() {
    for mesh in ["tensor=2,tensor2=2", "fsdp=2,fsdp2=2", "data=2,data2=2"] {
        let steps = Job::new(4).train(&format!("--steps 2 --mesh {mesh}"));
        assert_same(&steps, &pytorch()[..2], 1e-4, mesh);
    }
    Job::new(4).fails("--mesh pipeline=2,pipeline2=2", 2, "`pipeline2` is not one of");
}

#[test]
fn a_pipeline_axis_shares_out_the_layers() {
    let mut deep = gpt2::Config::default();
    (deep.vocabulary, deep.positions, deep.layers, deep.width, deep.heads) = (32, 8, 11, 8, 2);
    let job = Job::llama(1);
    let llama = ModelConfig::read(&ModelFiles::open(job.path("model")).unwrap()).unwrap();
    for (config, first, last) in [
        (ModelConfig::Gpt2(deep), ["wte.", "h.1.", "h.5."], ["h.6.", "h.10.", "ln_f."]),
        (
            llama,
            ["embed_tokens.", "layers.0.mlp", "layers.0.self"],
            ["layers.1.", "norm.", "norm."],
        ),
    ] {
        run_on_threads(2, |world| {
            let plan = config.plan(&world.mesh([("pipeline", 2)])?)?;
            let model = LanguageModel::new(&Params::random(&plan, Key::new(0)), &config)?;
            for (stage, prefixes) in [first, last].into_iter().enumerate() {
                for prefix in prefixes {
                    let leaves = model.leaves();
                    let (_, leaf) = leaves.iter().find(|it| it.0.starts_with(prefix)).unwrap();
                    assert_eq!(leaf.mesh(), &plan.mesh().stage("pipeline", stage)?, "{prefix}");
                }
            }
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn only_the_norms_stay_f32_in_a_step_of_bf16() {
    for (name, norms_of_a_layer) in [("gpt2-tiny", 4), ("qwen3-moe-tiny", 4), ("gemma3-tiny", 6)] {
        let folder = format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"));
        let config = ModelConfig::read(&ModelFiles::open(folder).unwrap()).unwrap();
        run_on_threads(2, |world| {
            let plan = config.plan(&world.mesh([("fsdp", 2)])?)?;
            let model = LanguageModel::new(&Params::random(&plan, Key::new(0)), &config)?;
            let computed = plan.compute(&model, DType::BF16)?;
            let mut wide = computed.leaves();
            wide.retain(|(_, it)| it.dtype() == DType::F32);
            assert!(wide.iter().all(|(_, it)| it.ndim() == 1), "{name}");
            let in_first_layer = wide.iter().filter(|(path, _)| path.contains(".0.")).count();
            assert_eq!(in_first_layer, norms_of_a_layer, "{name}");
            Ok(())
        })
        .unwrap();
    }
}
