//! Every stored tensor counts as it does for `transformers`, or is named.

use std::collections::BTreeMap;
use std::fs;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::job::{Job, assert_fails, assert_same, pytorch};

/// Shapes and values, by name.
type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

const WEIGHTS: &str = "model/model.safetensors";
const TABLE: &str = "transformer.wte.weight";
const HEAD: &str = "lm_head.weight";
const QUICK: &str = "--steps 2 --parallel data";

fn read(job: &Job, name: &str) -> Tensors {
    let file = fs::read(job.path(name)).unwrap();
    let entry = |(name, view): (String, TensorView)| {
        let values = match view.dtype() {
            Dtype::F32 => {
                Vec::from_iter(view.data().as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)))
            }
            _ => view
                .data()
                .as_chunks()
                .0
                .iter()
                .map(|&it| oarlock::bf16::from_le_bytes(it).into())
                .collect(),
        };
        (name, (view.shape().to_vec(), values))
    };
    SafeTensors::deserialize(&file).unwrap().tensors().into_iter().map(entry).collect()
}

fn write(job: &Job, name: &str, tensors: &Tensors) {
    let bytes = |values: &[f32]| Vec::from_iter(values.iter().flat_map(|it| it.to_le_bytes()));
    let data = Vec::from_iter(tensors.values().map(|(_, values)| bytes(values)));
    let views = tensors.iter().zip(&data).map(|((name, (shape, _)), data)| {
        (name, TensorView::new(Dtype::F32, shape.clone(), data).unwrap())
    });
    job.write(name, safetensors::serialize(views, None).unwrap());
}

fn edit(job: &Job, change: impl FnOnce(&mut Tensors)) {
    let mut tensors = read(job, WEIGHTS);
    change(&mut tensors);
    write(job, WEIGHTS, &tensors);
}

fn wavy(shape: &[usize]) -> (Vec<usize>, Vec<f32>) {
    let values = (0..shape.iter().product()).map(|index: usize| (index as f32 * 1.7).sin() / 4.0);
    (shape.to_vec(), values.collect())
}

fn warnings(job: &Job, options: &str) -> String {
    let output = job.command(options).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{stderr}");
    stderr
}

#[test]
fn a_tied_pair_may_be_stored_under_either_name_or_both() {
    let job = Job::new(2);
    edit(&job, |tensors| drop(tensors.insert(HEAD.into(), tensors[TABLE].clone())));
    assert_same(&job.train("--parallel tensor"), &pytorch(), 1e-4, "both");
    edit(&job, |tensors| drop(tensors.remove(TABLE)));
    assert_same(&job.train("--parallel tensor"), &pytorch(), 1e-4, "only the head");
    job.configure("tie_word_embeddings", false);
    job.fails(QUICK, 1, "the weights have no tensor `wte.weight`");
}

#[test]
fn a_stored_head_that_differs_is_used_and_exported_although_the_configuration_ties_it() {
    let [tied, untied] = [true, false].map(|tied| {
        let job = Job::new(2);
        job.configure("tie_word_embeddings", tied);
        edit(&job, |tensors| drop(tensors.insert(HEAD.into(), wavy(&[131, 24]))));
        job
    });
    let steps = tied.train("--steps 2 --parallel tensor --checkpoint-dir run --export out");
    assert_same(&steps, &untied.train(QUICK), 1e-4, "the head");
    let mut export = tied.program(env!("CARGO_BIN_EXE_oarlock"));
    assert!(export.args(["export", "run", "again"]).output().unwrap().status.success());
    for folder in ["out", "again"] {
        let config = fs::read(tied.path(&format!("{folder}/config.json"))).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&config).unwrap()["tie_word_embeddings"], false);
        assert!(read(&tied, &format!("{folder}/model.safetensors")).contains_key(HEAD));
    }
    assert!(warnings(&tied, "--steps 3 --checkpoint-dir run").contains("ties lm_head"));

    let mut plan = tied.program(env!("CARGO_BIN_EXE_oarlock"));
    let job = "plan --model model --batch 5 --seq 13 --ranks 2 --cluster h100 --save saved.json";
    assert!(plan.args(job.split(' ')).output().unwrap().status.success());
    assert_same(&tied.train("--steps 2 --plan saved.json"), &steps, 1e-4, "a saved plan");
}

#[test]
fn a_tensor_that_the_model_does_not_use_is_named() {
    let with = |names: &[&str]| {
        let job = Job::llama(1);
        job.configure("attention_bias", true);
        job.configure("mlp_bias", true);
        edit(&job, |tensors| tensors.extend(names.iter().map(|&it| (it.into(), wavy(&[12])))));
        job
    };
    let buffer = "model.layers.0.self_attn.rotary_emb.inv_freq";
    let said = warnings(&with(&[buffer, "score.weight", "lm_head.bias"]), QUICK);
    assert!(said.contains("no use for the stored lm_head.bias, score.weight\n"), "{said}");
    for name in [
        "model.layers.1.mlp.down_proj.weight_scale",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.7.input_layernorm.weight",
        "lm_head.weight_scale",
    ] {
        with(&[name]).fails(QUICK, 1, &format!("`{name}` is stored, but config.json has no place"));
    }
}

#[test]
fn shards_that_disagree_with_their_index_or_each_other_are_refused() {
    let job = Job::new(1);
    let mut first = read(&job, WEIGHTS);
    let mut second = first.split_off("transformer.ln_f");
    let names = first.keys().map(|it| (it, "a.safetensors"));
    let names = BTreeMap::from_iter(names.chain(second.keys().map(|it| (it, "b.safetensors"))));
    job.write("model/model.safetensors.index.json", json!({"weight_map": names}).to_string());
    assert!(warnings(&job, QUICK).contains("and not the shards"));

    job.remove(WEIGHTS);
    first.insert(TABLE.into(), wavy(&[131, 24]));
    write(&job, "model/a.safetensors", &first);
    write(&job, "model/b.safetensors", &second);
    job.fails(QUICK, 1, "b.safetensors: `transformer.wte.weight` is also in model/a.safetensors");
    second.retain(|name, _| name.contains("wpe"));
    write(&job, "model/b.safetensors", &second);
    job.fails(QUICK, 1, "the weights have no tensor `ln_f.weight`");
}

#[test]
fn a_damaged_weight_is_named_before_the_first_step_whichever_rank_holds_it() {
    let job = Job::new(2);
    job.write(WEIGHTS, [fs::read(job.path(WEIGHTS)).unwrap(), vec![0; 8]].concat());
    job.fails(QUICK, 1, "model.safetensors: the file is damaged");
    for (value, layout) in [(f32::NAN, "fsdp"), (f32::INFINITY, "pipeline"), (f32::NAN, "data")] {
        let job = Job::new(2);
        edit(&job, |tensors| tensors.get_mut("transformer.wpe.weight").unwrap().1[383] = value);
        let cause = format!("`wpe.weight` is not finite: element 383 is {value}");
        job.fails(&format!("--parallel {layout}"), 1, &cause);
        assert!(fs::read(job.path("metrics.jsonl")).unwrap_or_default().is_empty());
    }
}

/// Writes an adapter of rank 2 for one layer, and returns its change to the weight `[outputs, inputs]`.
fn write_adapter(job: &Job, module: &str, [outputs, inputs]: [usize; 2], more: Value) -> Vec<f32> {
    let mut settings = json!({"peft_type": "LORA", "r": 2, "lora_alpha": 6, "use_dora": false});
    settings.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    job.write("model/adapter_config.json", settings.to_string());
    let (a, b) = (wavy(&[2, inputs]), wavy(&[outputs, 2]));
    let product =
        |row: usize, column| b.1[2 * row] * a.1[column] + b.1[2 * row + 1] * a.1[inputs + column];
    let change = Vec::from_iter((0..outputs * inputs).map(|it| product(it / inputs, it % inputs)));
    let name = |factor| format!("base_model.model.{module}.lora_{factor}.weight");
    write(job, "model/adapter_model.safetensors", &[(name("A"), a), (name("B"), b)].into());
    change
}

#[test]
fn a_lora_adapter_is_merged_in_any_layout() {
    let cases = [
        (Job::new as fn(_) -> _, "transformer.h.1.attn.c_attn", [72, 24], false, 3.0),
        (Job::llama, "model.layers.1.self_attn.q_proj", [48, 12], true, 6.0 / 2f32.sqrt()),
    ];
    for (job, module, shape @ [outputs, inputs], is_llama, scale) in cases {
        let (adapted, merged) = (job(3), job(1));
        let change = write_adapter(&adapted, module, shape, json!({"use_rslora": is_llama}));
        edit(&merged, |tensors| {
            let weight = &mut tensors.get_mut(&format!("{module}.weight")).unwrap().1;
            for (index, change) in change.iter().enumerate() {
                let transposed = index % inputs * outputs + index / inputs;
                weight[if is_llama { index } else { transposed }] += scale * change;
            }
        });
        let want = merged.train(QUICK);
        assert!((want[0].loss - job(1).train(QUICK)[0].loss).abs() > 1e-3);
        for layout in ["tensor", "fsdp", "pipeline"] {
            let steps = adapted.train(&format!("--steps 2 --parallel {layout} --export out"));
            assert_same(&steps, &want, 1e-5, layout);
        }
        assert_eq!(fs::read_dir(adapted.path("out")).unwrap().count(), 2);
    }
}

#[test]
fn an_adapter_that_cannot_be_merged_is_refused_by_name() {
    let layer = "transformer.h.0.mlp.c_fc";
    let cases = [
        (layer, json!({"use_dora": true}), "`use_dora` is not supported"),
        (layer, json!({"peft_type": "IA3"}), "`peft_type` is \"IA3\""),
        (layer, json!({"init_lora_weights": "pissa"}), "`init_lora_weights` is \"pissa\""),
        (layer, json!({"target_modules": ["c_attn"]}), "not among the adapter's `target_modules`"),
        (layer, json!({"r": 4}), "is [2, 24], but the configuration needs [4, 24]"),
        ("lm_head", json!({}), "changes `lm_head.weight`, which is no weight"),
    ];
    let job = Job::new(1);
    for (module, settings, cause) in cases {
        write_adapter(&job, module, [96, 24], settings);
        job.fails(QUICK, 1, cause);
    }
    job.remove("model/adapter_config.json");
    job.fails(QUICK, 1, "adapter_model.safetensors: it has no adapter_config.json");
    write_adapter(&job, layer, [96, 24], json!({}));
    job.remove("model/config.json");
    job.fails(QUICK, 1, "this adapter comes without its model");
}

#[test]
fn a_run_that_began_without_the_adapter_and_the_stored_head_resumes_without_them() {
    let job = Job::new(1);
    let want = job.train("--steps 3 --parallel data");
    job.train("--steps 1 --parallel data --checkpoint-dir run");
    let manifest = fs::read_to_string(job.path("run/step-1/manifest.json")).unwrap();
    let older = manifest.split_once(',').unwrap().1.replace("\"read_whole\"", "\"unknown\"");
    let checksum = crc32fast::hash(older.as_bytes());
    job.write("run/step-1/manifest.json", format!("{{\"crc32\":\"{checksum:08x}\",{older}"));

    write_adapter(&job, "transformer.h.0.mlp.c_fc", [96, 24], json!({}));
    edit(&job, |tensors| drop(tensors.insert(HEAD.into(), wavy(&[131, 24]))));
    let said = warnings(&job, "--steps 2 --parallel data --checkpoint-dir run");
    assert!(said.contains("without the model's adapter") && said.contains(HEAD), "{said}");
    let last = job.train("--steps 3 --parallel data --checkpoint-dir run");
    assert_same(&last, &want[2..], 1e-6, "after two resumptions");
}

#[test]
fn a_model_of_absurd_size_is_refused_before_it_is_planned() {
    let cases = [
        (Job::new(1), "n_layer", 1e9, "`n_layer` (1000000000) is past the limit of 1024"),
        (Job::new(1), "vocab_size", 1e18, "2.4e19 parameters are past the limit"),
        (Job::llama(1), "head_dim", 1e10, "the width of a head (10000000000) is past the limit"),
    ];
    for (job, field, size, cause) in cases {
        job.configure(field, size as u64);
        let plan = "plan --batch 4 --seq 8 --ranks 2 --cluster h100";
        for (command, cause) in [(plan, cause), ("generate --prompt a", "takes at least")] {
            let mut program = job.program(env!("CARGO_BIN_EXE_oarlock"));
            program.args(command.split(' ')).args(["--model", "model"]);
            assert_fails(&program.output().unwrap(), 1, cause);
        }
    }
}
