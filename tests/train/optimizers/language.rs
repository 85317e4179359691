//! The groups of language models, against `transformers` with PyTorch's optimizers.

use std::path::Path;

use oarlock::hub::ModelFiles;
use oarlock::models::{LanguageModel, ModelConfig};
use oarlock::nn::Params;
use oarlock::optim::{self, AdamW, Groups, Muon, Optimizer, Tensors};
use oarlock::{Key, Plan, Result, Tree, run_on_threads};

#[test]
fn a_field_s_groups_pass_over_what_is_frozen_but_not_over_a_wrong_path() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/llama-tiny");
    let config = ModelConfig::read(&ModelFiles::open(folder.to_str().unwrap()).unwrap()).unwrap();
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
