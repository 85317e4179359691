//! The hand-written plans of the model families, by the names of a mesh's axes.

use std::collections::BTreeMap;

use oarlock::models::{LanguageModel, ModelConfig, ModelFiles, gpt2};
use oarlock::nn::{Init, LayerNorm, Linear, Params};
use oarlock::{DType, Key, Plan, Tensor, Tree, run_on_threads};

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

#[test]
fn marked_fields_and_a_pretrained_models_norms_stay_f32_inside_any_struct() {
    #[derive(Clone, Tree)]
    struct Head {
        #[tree(keep_dtype)]
        scale: LayerNorm,
        unmarked_norm: LayerNorm,
        out: Linear,
    }

    let folder = format!("{}/tests/fixtures/qwen3-moe-tiny", env!("CARGO_MANIFEST_DIR"));
    let config = ModelConfig::read(&ModelFiles::open(folder).unwrap()).unwrap();
    run_on_threads(1, |world| {
        let plan = Plan::new(&world.mesh([("data", 1)])?);
        let params = Params::random(&plan, Key::new(0));
        let body = LanguageModel::new(&params, &config)?;
        let norm = |name| LayerNorm::new(&params.at(name), 4, 1e-5);
        let out = Linear::new(&params.at("out"), &[4], &[2], Init::Normal(0.1))?;
        let head = Head { scale: norm("scale")?, unmarked_norm: norm("unmarked_norm")?, out };
        let wide = |leaves: Vec<(String, &Tensor)>| {
            Vec::from_iter(
                leaves.into_iter().filter(|it| it.1.dtype() == DType::F32).map(|it| it.0),
            )
        };
        let alone = wide(plan.compute(&body, DType::BF16)?.leaves());
        let mut expected = Vec::from_iter(alone.iter().map(|path| format!("0.{path}")));
        expected.extend(["1.a.0.scale.weight", "1.a.0.scale.bias"].map(String::from));
        let both = (Some(body), BTreeMap::from([("a", vec![head])]));
        assert_eq!(wide(plan.compute(&both, DType::BF16)?.leaves()), expected);
        Ok(())
    })
    .unwrap();
}
