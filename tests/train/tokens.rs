//! The tokens are those of `AutoTokenizer`, with one start token and one end token.

use std::collections::BTreeMap;
use std::fs;

use oarlock::models::ModelFiles;
use oarlock::{IGNORED_LABEL, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::corpus::{all, corpus, first_batch, lines};
use crate::job::{Job, assert_same, fixture};

type Files = BTreeMap<String, Value>;

fn write_all(job: &Job, files: &Files) {
    for (name, contents) in files {
        let text = contents.as_str().map_or_else(|| contents.to_string(), str::to_owned);
        job.write(&format!("model/{name}"), text);
    }
}

/// The folders are those of `fixtures/make_tokenizers.py`.
#[test]
fn any_mix_of_tokenizer_files_gives_the_tokens_of_transformers() -> Result<()> {
    #[derive(Deserialize)]
    struct Shared {
        texts: Vec<String>,
        vocabularies: BTreeMap<String, Files>,
    }
    #[derive(Deserialize)]
    struct Folder {
        vocabulary: String,
        files: Files,
        start: Vec<u32>,
        tokens: Vec<Vec<u32>>,
        decoded: String,
    }

    let text = String::from_utf8(fixture("tokenizers.jsonl")).unwrap();
    let (shared, folders) = text.split_once('\n').unwrap();
    let Shared { texts, vocabularies } = serde_json::from_str(shared).unwrap();
    let mut wrong = Vec::new();
    for line in folders.lines() {
        let (job, folder) = (Job::new(1), serde_json::from_str::<Folder>(line).unwrap());
        write_all(&job, &vocabularies[&folder.vocabulary]);
        write_all(&job, &folder.files);
        let read = || {
            let tokenizer = ModelFiles::open(job.path("model"))?.tokenizer()?.unwrap();
            let tokens: Vec<_> =
                texts.iter().map(|it| tokenizer.encode(it)).collect::<Result<_>>()?;
            Ok((tokenizer.encode_prompt("")?, tokenizer.decode(&tokens[1])?, tokens))
        };
        let got: Result<_> = read();
        if got.as_ref().ok() != Some(&(folder.start, folder.decoded, folder.tokens)) {
            wrong.push(format!("{line}\ngave {got:?}"));
        }
    }
    assert!(wrong.is_empty(), "{} differ:\n{}", wrong.len(), wrong.join("\n"));
    Ok(())
}

/// `<s>` is 1, `</s>` 2, `<turn>` 3, `ask` 4, `reply` 5 and a line end 6.
fn write_words(job: &Job, start: Option<u32>, end: &str) {
    let words = ["?", "<s>", "</s>", "<turn>", "ask", "reply", "\n"];
    let added = |id: usize| {
        json!({"id": id, "content": words[id], "special": id < 6, "normalized": false,
               "single_word": false, "lstrip": false, "rstrip": false})
    };
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    let template = |id: u32| {
        json!({
            "type": "TemplateProcessing", "pair": [text],
            "single": [{"SpecialToken": {"id": "start", "type_id": 0}}, text],
            "special_tokens": {"start": {"id": "start", "ids": [id], "tokens": [words[id as usize]]}},
        })
    };
    let definition = json!({
        "added_tokens": ([1, 2, 3, 6].map(added)),
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": start.map(template),
        "model": {"type": "WordLevel", "unk_token": "?", "vocab": BTreeMap::from_iter(words.into_iter().zip(0..))},
    });
    job.write("model/tokenizer.json", definition.to_string());
    let settings = json!({"bos_token": "<s>", "eos_token": end});
    job.write("model/tokenizer_config.json", settings.to_string());
}

fn tokens_of(job: &Job, names: &[&str]) -> Result<oarlock::data::Tokens> {
    let mut corpus = corpus(job, names);
    (corpus.end_of_text, corpus.other_ends) = (Some(2), vec![3]);
    corpus.tokens(ModelFiles::open(job.path("model"))?.tokenizer()?.as_ref())
}

#[test]
fn a_text_that_has_its_start_or_end_token_does_not_get_another() -> Result<()> {
    let job = Job::llama(1);
    write_words(&job, Some(1), "</s>");
    let tokenizer = ModelFiles::open(job.path("model"))?.tokenizer()?.unwrap();
    assert_eq!([tokenizer.encode_prompt("<s>ask")?, tokenizer.encode_prompt("ask")?], [[1, 4]; 2]);

    let texts = ["ask", "<s>ask</s>", "ask<turn>\n", "ask</s>ask"];
    job.write("records.jsonl", lines(texts.map(|text| json!({"text": text}))));
    let want = [&[1, 4, 2][..], &[1, 4, 2], &[1, 4, 3, 6], &[1, 4, 2, 4, 2]].concat();
    assert_eq!(all(tokens_of(&job, &["records.jsonl"])?), want);

    job.write("open.txt", "ask");
    job.write("ended.txt", "</s>reply</s>");
    let tokens = tokens_of(&job, &["open.txt", "ended.txt", "open.txt"])?;
    assert_eq!(all(tokens), [4, 2, 5, 2, 4]);

    let pairs = [("ask", " reply"), ("<s>ask", " reply</s>"), ("ask</s>", "")];
    job.write("pairs.jsonl", lines(pairs.map(|(q, a)| json!({"prompt": q, "completion": a}))));
    let [inputs, targets] = first_batch(tokens_of(&job, &["pairs.jsonl"])?, 3, 4);
    let skip = IGNORED_LABEL;
    assert_eq!(inputs, [[1, 4, 5, 2], [1, 4, 5, 2], [1, 4, 2, 2]].concat());
    assert_eq!(targets, [[skip, 5, 2, skip], [skip, 5, 2, skip], [skip, skip, 2, skip]].concat());

    write_words(&job, Some(2), "</s>");
    job.write("records.jsonl", lines(["ask", "reply"].map(|text| json!({"text": text}))));
    assert_eq!(all(tokens_of(&job, &["records.jsonl"])?), [2, 4, 2, 5, 2]);
    Ok(())
}

#[test]
fn a_pair_that_is_cut_keeps_its_start_token() -> Result<()> {
    for (start, opening) in [(Some(1), ""), (Some(1), "<s>"), (None, "<s>")] {
        let job = Job::llama(1);
        write_words(&job, start, "</s>");
        let prompt = format!("{opening}? ? ? ? ? ? ask ask");
        let pair = |completion| json!({"prompt": prompt, "completion": completion});
        job.write("pairs.jsonl", lines([pair(" reply".into()), pair(" reply".repeat(9))]));
        let [inputs, targets] = first_batch(tokens_of(&job, &["pairs.jsonl"])?, 2, 4);
        let skip = IGNORED_LABEL;
        assert_eq!(inputs, [[1, 4, 4, 5], [1, 4, 5, 5]].concat());
        assert_eq!(targets, [[skip, skip, 5, 2], [skip, 5, 5, 5]].concat());
    }
    Ok(())
}

#[test]
fn the_end_token_that_is_taught_is_one_at_which_the_export_stops() {
    let train = |completion: &str, configured: Value, generation: Option<Value>| {
        let job = Job::llama(1);
        write_words(&job, Some(1), "<turn>");
        job.configure("eos_token_id", configured);
        generation.inspect(|it| job.write("model/generation_config.json", it.to_string()));
        job.write("pair.jsonl", json!({"prompt": "ask", "completion": completion}).to_string());
        let steps = job.train("--data pair.jsonl --batch 1 --steps 1 --parallel data --export out");
        let read = |name| fs::read(job.path(name));
        let exported = read("out/generation_config.json").or_else(|_| read("out/config.json"));
        let exported: Value = serde_json::from_slice(&exported.unwrap()).unwrap();
        (steps, exported["eos_token_id"].clone())
    };
    let [second, third] = [" reply</s>", " reply<turn>"].map(|it| train(it, json!([2, 3]), None).0);
    assert!((second[0].loss - third[0].loss).abs() > 1e-2);
    let cases = [
        (json!([2, 3]), None, &third, json!([2, 3])),
        (json!(2), Some(json!({"eos_token_id": [2, 3]})), &third, json!([2, 3])),
        (json!(3), Some(json!({"eos_token_id": 2})), &second, json!(2)),
        (json!(2), Some(json!({})), &second, json!(2)),
        (json!(null), None, &third, json!(3)),
        (json!(50256), Some(json!({"eos_token_id": 50256})), &third, json!(3)),
    ];
    for (configured, generation, want, stops) in cases {
        let what = format!("{configured} and {generation:?}");
        let (steps, exported) = train(" reply", configured, generation);
        assert_same(&steps, want, 0.0, &what);
        assert_eq!(exported, stops, "{what}");
    }
}

#[test]
fn a_tokenizer_that_cannot_be_honoured_is_refused_by_name() {
    let pairs = json!({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": [], "dropout": 0.1}});
    let start = [json!({"SpecialToken": {"id": "<s>", "type_id": 0}})];
    let template =
        json!({"type": "TemplateProcessing", "single": start, "pair": [], "special_tokens": {}});
    let unfilled = json!({"model": pairs["model"], "post_processor": template});
    let cases = [
        (json!({"tokenizer.json": unfilled}), "its `post_processor` does not define"),
        (
            json!({"tokenizer_config.json": {"tokenizer_class": "T5Tokenizer"}}),
            "T5Tokenizer is not",
        ),
        (json!({"tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer"}}), "not the BPE"),
        (json!({"tokenizer_config.json": {"legacy": "no"}}), "tokenizer_config.json: `legacy`"),
        (json!({"special_tokens_map.json": {"eos_token": 2}}), "`eos_token` is not a token"),
        (json!({"added_tokens.json": "{"}), "added_tokens.json: invalid JSON"),
        (json!({"tokenizer.json": pairs}), "`dropout` is not supported"),
    ];
    for (files, cause) in cases {
        let job = Job::llama(1);
        write_words(&job, None, "</s>");
        write_all(&job, &serde_json::from_value(files).unwrap());
        let error = ModelFiles::open(job.path("model")).unwrap().tokenizer().unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
}

#[test]
fn pretrained_weights_train_on_bytes_only_if_those_are_their_tokens_or_on_request() {
    let job = Job::new(1);
    job.remove("model/model.safetensors");
    job.configure("vocab_size", 258);
    job.train("--steps 1 --parallel data --export out");
    job.fails("--model out", 1, "out: the model has 258 tokens but no tokenizer");
    job.train("--model out --steps 1 --parallel data --allow-bytes");
}
