//! Generation, against what `fixtures/make_generations.py` got from `transformers`.

use std::collections::BTreeSet;
use std::process::Output;

use oarlock::models::{Decoding, Generation, LanguageModel, ModelConfig, ModelFiles, Sampling};
use oarlock::nn::Params;
use oarlock::{DType, Key, Result, Tensor, Tree, World, compile, run_on_threads};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::job::{Job, assert_fails, fixture};

const NEW_TOKENS: usize = 12;
const MODELS: [(&str, f64); 2] = [("gpt2-tiny", 16.0), ("llama-tiny", 1.0)];

#[derive(Debug, Deserialize)]
struct Case {
    model: String,
    prompt: String,
    beams: usize,
    ends: Vec<u32>,
    tokens: Vec<u32>,
    log_probabilities: Vec<f32>,
}

fn cases(model: &str) -> Vec<Case> {
    let lines = fixture("generations.jsonl");
    let all = serde_json::Deserializer::from_slice(&lines).into_iter::<Case>();
    let cases = Vec::from_iter(all.map(Result::unwrap).filter(|case| case.model == model));
    assert!(!cases.is_empty());
    cases
}

/// A tiny model, tensor-parallel, with its matrices scaled.
fn load(world: &World, (name, scale): (&str, f64)) -> Result<LanguageModel> {
    let files = ModelFiles::open(format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR")))?;
    let (config, weights) = (ModelConfig::read(&files)?, files.weights()?.unwrap());
    let plan = config.plan(&world.mesh([("tensor", world.size())])?)?;
    let model = LanguageModel::new(&Params::stored(&plan, &weights), &config)?;
    let model = model.map_leaves(|path, leaf| {
        leaf * if path.ends_with("weight") && leaf.ndim() > 1 { scale } else { 1.0 }
    })?;
    plan.compute(&model, DType::F32)
}

fn generation(max_new_tokens: usize, decoding: Decoding) -> Generation {
    let mut generation = Generation::new(max_new_tokens);
    generation.decoding = decoding;
    generation
}

fn sampled(seed: u64, temperature: f64, top_k: Option<usize>, top_p: f64) -> Decoding {
    let mut sampling = Sampling::new(Key::new(seed));
    (sampling.temperature, sampling.top_k, sampling.top_p) = (temperature, top_k, top_p);
    Decoding::Sampled(sampling)
}

fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

fn rows(model: &LanguageModel, tokens: &[u32], count: usize) -> Result<Tensor> {
    let ids = Vec::from_iter(tokens.iter().map(|&id| i64::from(id)));
    model.leaves()[0].1.mesh().replicated().from_slice(&ids, [count, ids.len() / count])
}

fn is_close(got: &[f32], want: &[f32]) -> bool {
    got.len() == want.len() && got.iter().zip(want).all(|(got, want)| (got - want).abs() <= 1e-4)
}

#[test]
fn greedy_and_beam_search_give_the_tokens_of_transformers() -> Result<()> {
    for (ranks, tiny) in (1..=3).flat_map(|ranks| MODELS.map(|tiny| (ranks, tiny))) {
        run_on_threads(ranks, |world| {
            let model = load(&world, tiny)?;
            for case in cases(tiny.0) {
                let mut generation = generation(NEW_TOKENS, Decoding::Beams(case.beams));
                generation.end_of_text = case.ends.clone();
                let got = model.generate(&bytes(&case.prompt), &generation)?;
                let same = got.tokens == case.tokens
                    && is_close(&got.log_probabilities, &case.log_probabilities);
                assert!(same, "on {ranks} ranks, got {got:?} for {case:?}");
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn samples_depend_on_the_key_and_not_on_the_ranks() -> Result<()> {
    let draw = |ranks| {
        run_on_threads(ranks, |world| {
            let model = load(&world, MODELS[1])?;
            let ways = [
                sampled(0, 1.0, None, 1.0),
                sampled(1, 1.0, None, 1.0),
                sampled(0, 2.0, Some(50), 0.9),
                sampled(0, 1e6, Some(1000), 1.0),
                // Each of these leaves only the likeliest token.
                sampled(0, 1e-300, None, 1.0),
                sampled(0, 1e-37, None, 1.0),
                sampled(0, 1.0, Some(1), 1.0),
                sampled(0, 1.0, None, 0.0),
            ];
            let tokens =
                |way| Ok(model.generate(&bytes("Row"), &generation(NEW_TOKENS, way))?.tokens);
            ways.into_iter().map(tokens).collect::<Result<Vec<_>>>()
        })
    };
    let (alone, greedy) = (draw(1)?.remove(0), cases(MODELS[1].0).remove(0).tokens);
    assert_eq!(draw(3)?, vec![alone.clone(); 3]);
    assert!(alone[0] != alone[1] && alone[..4].iter().all(|tokens| *tokens != greedy));
    assert!(BTreeSet::from_iter(&alone[3]).len() >= 9, "steps share their noise: {:?}", alone[3]);
    assert!(alone[4..].iter().all(|tokens| *tokens == greedy), "{alone:?}");
    Ok(())
}

/// With its blocks at zero and one row for all tokens and positions, GPT-2 gives the same logits at
/// every step, so one text is many draws.
#[test]
fn samples_follow_the_chosen_distribution() -> Result<()> {
    const DRAWS: usize = 600;
    let job = Job::new(1);
    for (field, value) in [("n_positions", DRAWS + 1), ("vocab_size", 4), ("n_layer", 1)] {
        job.configure(field, value);
    }
    run_on_threads(1, |world| {
        let config = ModelConfig::read(&ModelFiles::open(job.path("model"))?)?;
        let plan = config.plan(&world.mesh([("tensor", 1)])?)?;
        let model = LanguageModel::new(&Params::random(&plan, Key::new(0)), &config)?;
        let model = model.map_leaves(|path, leaf| match path {
            "wte.weight" => {
                let logits = [0.1f32, 0.4, 0.2, 0.3].map(|it| it.ln() / 24.0);
                leaf.layout().from_slice(&logits, [4, 1])?.broadcast_to([4, 24])
            }
            _ => leaf.layout().full(leaf.dims(), f32::from(path == "ln_f.bias")),
        })?;
        for (way, weights) in [
            (sampled(0, 1.0, None, 1.0), [1.0, 4.0, 2.0, 3.0]),
            (sampled(1, 0.5, Some(3), 1.0), [0.0, 16.0, 4.0, 9.0]),
            // The best two have 0.7 of all, but 0.78 of the best three.
            (sampled(2, 1.0, None, 0.75), [0.0, 4.0, 2.0, 3.0]),
            (sampled(3, 1.0, Some(3), 0.75), [0.0, 4.0, 0.0, 3.0]),
        ] {
            let tokens = model.generate(&[0], &generation(DRAWS, way))?.tokens;
            for (id, weight) in (0..).zip(weights) {
                let count = tokens.iter().filter(|&&token| token == id).count() as f64;
                let chance = weight / weights.iter().sum::<f64>();
                let mean = DRAWS as f64 * chance;
                let deviation = (mean * (1.0 - chance)).sqrt();
                assert!((count - mean).abs() <= 4.0 * deviation, "{way:?}: {count} of {id}");
            }
        }
        Ok(())
    })
    .map(drop)
}

#[test]
fn one_graph_gives_the_logits_of_any_batch_and_length() -> Result<()> {
    run_on_threads(2, |world| {
        for tiny in MODELS {
            let (model, captures) = (load(&world, tiny)?, std::cell::Cell::new(0));
            let logits = compile(|tokens: Tensor| {
                captures.set(captures.get() + 1);
                model.logits(&tokens, None)
            });
            let logits = logits.with_unknown_size("", 0).with_unknown_size("", 1);
            for (text, count) in [("a", 1), ("oarlocks!", 3), ("sixteen in a row", 1)] {
                let tokens = rows(&model, &bytes(text), count)?;
                let want = model.logits(&tokens, None)?.to_vec()?;
                assert!(is_close(&logits.call(tokens)?.to_vec()?, &want), "{tiny:?}: {text}");
            }
            let too_long =
                logits.call(rows(&model, &[7; 65], 1)?).and_then(|it| it.to_vec::<f32>());
            assert!(too_long.unwrap_err().to_string().contains("out of range"));
            assert_eq!(captures.get(), 1);
        }
        Ok(())
    })
    .map(drop)
}

#[test]
fn the_library_refuses_what_it_cannot_generate() -> Result<()> {
    run_on_threads(2, |world| {
        let model = load(&world, MODELS[0])?;
        for (decoding, cause) in [
            (Decoding::Beams(0), "not 0"),
            (sampled(0, f64::NAN, None, 1.0), "temperature"),
            (sampled(0, 1.0, Some(0), 1.0), "top-k"),
            (sampled(0, 1.0, None, 1.5), "top-p"),
        ] {
            let error = model.generate(&[1], &generation(2, decoding)).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
        let damaged = model.map_leaves(|_, leaf| leaf * f64::NAN)?;
        for decoding in [Decoding::Greedy, Decoding::Beams(2), sampled(0, 1.0, Some(5), 0.9)] {
            let error = damaged.generate(&[1], &generation(2, decoding)).unwrap_err();
            assert!(error.to_string().contains("not finite"), "{error}");
        }
        Ok(())
    })
    .map(drop)
}

fn run(job: &Job, prompt: &str, options: &str) -> Output {
    let mut command = job.launch();
    command.args(["oarlock", "generate", "--model", "model", "--prompt", prompt]);
    command.args(options.split_whitespace()).output().unwrap()
}

#[track_caller]
fn printed(job: &Job, prompt: &str, options: &str) -> String {
    let output = run(job, prompt, options);
    assert!(output.status.success(), "{options}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs a case of the tiny Llama, and gives the text.
#[track_caller]
fn check_command(job: &Job, case: &Case, options: &str) -> String {
    job.write("model/generation_config.json", json!({"eos_token_id": case.ends}).to_string());
    let options = format!("--json --max-new-tokens {NEW_TOKENS} --beams {} {options}", case.beams);
    let record: Value = serde_json::from_str(&printed(job, &case.prompt, &options)).unwrap();
    assert_eq!(record["tokens"], json!(case.tokens), "{case:?}");
    record["text"].as_str().unwrap().to_owned()
}

#[test]
fn the_command_prints_the_prompt_and_its_continuation_once() {
    let (job, cases) = (Job::llama(2), cases("llama-tiny"));
    let text = |tokens: &[u32]| {
        let new = Vec::from_iter(tokens.iter().map(|&id| id as u8));
        format!("Row{}", String::from_utf8_lossy(&new))
    };
    let ended = &cases[1];
    let want = text(&ended.tokens[..ended.tokens.len() - 1]);
    job.configure("eos_token_id", ended.ends[0]);
    assert_eq!(printed(&job, "Row", "--parallel tensor"), format!("{want}\n"));
    assert_eq!(printed(&job, "Row", "--max-new-tokens 0"), "Row\n");
    // The generation configuration wins.
    assert_eq!(check_command(&job, &cases[0], ""), text(&cases[0].tokens));
    assert_eq!(check_command(&job, &cases[3], ""), text(&cases[3].tokens));

    let sample = |seed| printed(&job, "Row", &format!("--top-k 40 --dtype bf16 --seed {seed}"));
    assert!(sample(1) == sample(1) && sample(1) != sample(2));
}

#[test]
fn the_command_uses_the_tokenizer() {
    let job = Job::llama(1);
    let words = (1..131).map(|id| (format!("▁w{id}"), json!(id)));
    let vocabulary = serde_json::Map::from_iter(words.chain([("<s>".to_owned(), json!(0))]));
    let spaces = json!({"type": "Metaspace", "replacement": "▁"});
    let text = |id| json!({"Sequence": {"id": id, "type_id": 0}});
    let definition = json!({
        "added_tokens": [{"id": 0, "content": "<s>", "special": true, "single_word": false,
                          "lstrip": false, "rstrip": false, "normalized": false}],
        "pre_tokenizer": spaces,
        "decoder": spaces,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text("A")],
            "pair": [text("A"), text("B")],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<s>"},
    });
    job.write("model/tokenizer.json", definition.to_string());
    let generate = |prompt| -> Value {
        serde_json::from_str(&printed(&job, prompt, "--json --max-new-tokens 2")).unwrap()
    };
    let record = generate("w5 w9");
    assert_eq!(record["prompt_tokens"], json!([0, 5, 9]));
    assert_eq!(record["text"], format!("w5 w9 w{} w{}", record["tokens"][0], record["tokens"][1]));
    assert_eq!(generate("")["prompt_tokens"], json!([0]));
}

#[test]
fn the_command_names_what_is_wrong() {
    let job = Job::new(2);
    let fails = |prompt: &str, options: &str, status: i32, cause: &str| {
        assert_fails(&run(&job, prompt, options), status, cause);
    };
    fails("", "", 1, "the prompt is empty");
    fails("seventeen letters", "", 1, "17 tokens are more than the model's 16 positions");
    fails("Row", "--max-new-tokens 14", 1, "room for 13 new tokens");
    fails("Row", &format!("--max-new-tokens {}", usize::MAX), 1, "room for 13 new tokens");
    fails("é", "", 1, "the token 195, but the model has only 131");
    fails("Row", "--beams 132", 1, "131 tokens, not 132");
    fails("Row", "--beams 0", 2, "not a positive whole number");
    fails("Row", "--beams 2 --top-k 3", 2, "cannot be used with");
    fails("Row", "--top-p 1.5", 2, "not a number from 0 to 1");
    let filled: Value = serde_json::from_str(&printed(&job, "Row", "--json")).unwrap();
    assert_eq!(filled["tokens"].as_array().unwrap().len(), 13);

    job.write("model/generation_config.json", r#"{"eos_token_id": "end"}"#);
    fails("Row", "", 1, "generation_config.json: `eos_token_id`");
    job.remove("model/generation_config.json");
    job.remove("model/model.safetensors");
    fails("Row", "", 1, "there are no weights");
}

#[test]
fn ranks_on_gpus_give_the_tokens_of_transformers() {
    let mut job = Job::llama(2);
    let gpus = match oarlock_dist::gpus_for(1) {
        Ok(gpus) => gpus,
        Err(why) => {
            assert_fails(&run(&job, "Row", "--device cuda"), 1, &why.to_string());
            return oarlock_skip::skip(why);
        }
    };
    let sample = "--max-new-tokens 4 --top-p 0.9";
    let on_cpus = printed(&job, "Row", sample);
    job.backend = "nccl";
    job.environment.push(("OARLOCK_SHARE_GPU", u8::from(gpus < 2).to_string()));
    assert_eq!(printed(&job, "Row", &format!("{sample} --device cuda")), on_cpus);
    check_command(&job, &cases("llama-tiny")[8], "--device cuda");
}
