//! The hand-written plans of the model families, by the names of a mesh's axes.

use oarlock::models::{LanguageModel, ModelConfig, ModelFiles, gpt2};
use oarlock::nn::Params;
use oarlock::{Key, Tree, run_on_threads};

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
