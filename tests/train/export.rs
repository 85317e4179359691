//! What comes out is what went in, or what was trained, in the form that it came in.

use std::fs;
use std::process::Command;

use safetensors::SafeTensors;
use serde_json::Value;

use crate::job::Job;

fn read(job: &Job, name: &str) -> Vec<u8> {
    fs::read(job.path(name)).unwrap()
}

/// Runs `oarlock export`, and returns what it said if it failed.
fn export(job: &Job, arguments: &str) -> Result<(), String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_oarlock"));
    command.current_dir(job.path(".")).arg("export").args(arguments.split(' '));
    let output = command.output().unwrap();
    output.status.success().then_some(()).ok_or(String::from_utf8(output.stderr).unwrap())
}

#[test]
fn untrained_weights_come_back_as_transformers_wrote_them_from_any_layout() {
    let layouts =
        [(1, ""), (3, "--parallel fsdp"), (3, "--parallel tensor"), (4, "--mesh fsdp=2,tensor=2")];
    for (ranks, layout) in layouts {
        let llama = Job::llama(ranks);
        llama.configure("attention_bias", true);
        llama.configure("mlp_bias", true);
        for (job, dtype, name) in [(Job::new(ranks), "f32", "float32"), (llama, "bf16", "bfloat16")]
        {
            job.write("model/tokenizer_config.json", "{}");
            job.train(&format!(
                "--steps 1 --lr 0 --export out/new --export-dtype {dtype} {layout}"
            ));
            let files =
                ["model", "out/new"].map(|it| read(&job, &format!("{it}/model.safetensors")));
            let [before, after] = files.each_ref().map(|it| SafeTensors::deserialize(it).unwrap());
            assert_eq!(before.len(), after.len());
            for (name, tensor) in before.tensors() {
                assert!(after.tensor(&name).unwrap() == tensor, "{name} with {layout}");
            }
            let config: Value = serde_json::from_slice(&read(&job, "out/new/config.json")).unwrap();
            assert_eq!((&config["dtype"], &config["vocab_size"]), (&name.into(), &131.into()));
            assert_eq!(read(&job, "out/new/tokenizer_config.json"), b"{}");
            assert_eq!(fs::read_dir(job.path("out/new")).unwrap().count(), 3);
        }
    }
}

#[test]
fn an_export_has_the_trained_weights_whether_from_the_run_or_its_checkpoint() {
    let job = Job::llama(2);
    let steps =
        job.train("--parallel tensor --val-data corpus.txt --export out --checkpoint-dir saved");
    let trained = steps[9].rest["val_loss"].as_f64().unwrap();
    let loss_of = |model: &str| {
        let steps = job.train(&format!("--model {model} --steps 1 --lr 0 --val-data corpus.txt"));
        steps[0].rest["val_loss"].as_f64().unwrap()
    };
    assert!((loss_of("out") - trained).abs() < 1e-5 && loss_of("model") > trained + 0.1);

    export(&job, "saved again").unwrap();
    assert!(read(&job, "again/model.safetensors") == read(&job, "out/model.safetensors"));
    export(&job, "saved/step-10 again --dtype f16").unwrap();
    assert!((1e-7..1e-2).contains(&(loss_of("again") - trained).abs()));

    job.configure("rope_theta", 5);
    let refusal = export(&job, "saved third").unwrap_err();
    assert!(refusal.contains("its `rope_theta` is 100.0, not 5; give --model"), "{refusal}");
}

#[test]
fn a_folder_that_should_not_be_written_is_refused_before_the_first_step() {
    let job = Job::new(2);
    job.train("--steps 1 --export out");
    job.write("metrics.jsonl", "");
    job.fails("--export ./model/", 1, "this is the model that training starts from");
    job.fails("--export corpus.txt", 1, "corpus.txt: the export cannot be written");
    job.configure("layer_norm_epsilon", 0.1);
    job.fails("--export out", 1, "out: this folder holds another model");
    assert_eq!(read(&job, "metrics.jsonl"), b"");
}

#[test]
fn weights_that_overflow_are_not_exported() {
    let job = Job::new(2);
    job.fails("--steps 1 --lr 1e6 --export out --export-dtype f16", 1, "is not finite in F16");
    assert!(!job.path("out/model.safetensors").exists());
}

fn names(job: &Job, folder: &str) -> Vec<String> {
    let top = job.path(folder);
    let entries = walkdir::WalkDir::new(&top).min_depth(1).sort_by_file_name().into_iter();
    entries.map(|it| it.unwrap().path().strip_prefix(&top).unwrap().display().to_string()).collect()
}

#[test]
fn an_export_holds_the_present_files_of_the_model_and_leaves_all_others() {
    const QUICK: &str = "--steps 1 --parallel data --export out";
    let job = Job::new(1);
    fs::create_dir(job.path("model/additional_chat_templates")).unwrap();
    for name in ["chat_template.jinja", "additional_chat_templates/old.jinja"] {
        job.write(&format!("model/{name}"), "old");
    }
    job.train(QUICK);
    assert_eq!(read(&job, "out/additional_chat_templates/old.jinja"), b"old");

    job.remove("model/chat_template.jinja");
    job.remove("model/additional_chat_templates/old.jinja");
    job.write("model/additional_chat_templates/tools.jinja", "new");
    let stale = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "vocab.json"];
    for name in stale.into_iter().chain(["README.md", "model-best.safetensors"]) {
        job.write(&format!("out/{name}"), "{}");
    }
    job.train(QUICK);
    let want = [
        "README.md",
        "additional_chat_templates",
        "additional_chat_templates/tools.jinja",
        "config.json",
        "model-best.safetensors",
        "model.safetensors",
    ];
    assert_eq!(names(&job, "out"), want);

    // An export that fails leaves the earlier one whole.
    let before = read(&job, "out/model.safetensors");
    job.write("model/additional_chat_templates/tools.jinja", "newer");
    job.fails(&format!("{QUICK} --lr 1e6 --export-dtype f16"), 1, "is not finite in F16");
    assert!(names(&job, "out") == want && read(&job, "out/model.safetensors") == before);
    assert_eq!(read(&job, "out/additional_chat_templates/tools.jinja"), b"new");

    // One that was killed as it moved its files into place is made again.
    fs::create_dir(job.path("out/.export.incomplete")).unwrap();
    fs::rename(job.path("out/config.json"), job.path("out/.export.incomplete/config.json"))
        .unwrap();
    job.train(QUICK);
    assert_eq!(names(&job, "out"), want);
}

#[test]
fn an_export_never_replaces_what_no_export_wrote() {
    let job = Job::new(1);
    job.train("--steps 1 --parallel data --export out");
    job.write("out/adapter_config.json", "{}");
    job.fails("--export out", 1, "out: this folder holds an adapter, adapter_config.json");
    job.write("tokenizer.json", "{}");
    job.fails("--export .", 1, "this folder holds another model's tokenizer.json");

    job.remove("model/model.safetensors");
    std::os::unix::fs::symlink("../out/model.safetensors", job.path("model/model.safetensors"))
        .unwrap();
    job.fails("--export out", 1, "this is the model that training starts from");
}
