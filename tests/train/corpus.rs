//! From files to the exact tokens and targets, through the cache.

use std::fs;
use std::os::unix::fs::MetadataExt;

use oarlock::data::{Batches, Corpus, RecordFields, Tokens};
use oarlock::models::ModelFiles;
use oarlock::{IGNORED_LABEL, Result, run_on_threads};
use serde_json::{Value, json};

use crate::job::{Job, assert_same};

pub fn corpus(job: &Job, names: &[&str]) -> Corpus {
    let mut corpus = Corpus::new(names.iter().map(|name| job.path(name)));
    corpus.cache = job.path("token-cache");
    corpus
}

/// The inputs and the targets of the first batch.
pub fn first_batch(tokens: Tokens, rows: usize, length: usize) -> [Vec<i64>; 2] {
    let batches = Batches::padded(tokens, rows, length).unwrap();
    let read = run_on_threads(1, |world| {
        let batch = batches.get(0, &world.mesh([("data", 1)])?.replicated())?;
        Ok([batch.inputs.to_vec()?, batch.targets.to_vec()?])
    });
    read.unwrap().remove(0)
}

pub fn all(tokens: Tokens) -> Vec<u32> {
    let count = tokens.count();
    let [inputs, targets] = first_batch(tokens, 1, count);
    assert_eq!(targets[count - 1], IGNORED_LABEL);
    inputs.into_iter().map(|token| token as u32).collect()
}

fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

pub fn lines(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

#[test]
fn files_and_folders_are_read_in_order_with_an_end_between_documents() -> Result<()> {
    let job = Job::new(1);
    fs::create_dir_all(job.path("set/b")).unwrap();
    job.write("set/a.txt", "one");
    job.write("set/.hidden", "never");
    job.write("set/b/empty.txt", "");
    job.write("set/b/records.jsonl", lines(["two", "", "three"].map(|it| json!({"body": it}))));
    job.write("set/c.txt", "four");
    job.write("more.bin", [b'!', 0]);
    let mut corpus = corpus(&job, &["set", "more.bin"]);
    (corpus.fields, corpus.end_of_text) = (RecordFields::Text("body".into()), Some(b'|'.into()));
    assert_eq!(all(corpus.tokens(None)?), bytes("one|two|three|four!"));
    Ok(())
}

#[test]
fn any_number_of_token_files_are_one_sequence() -> Result<()> {
    let job = Job::new(1);
    fs::create_dir(job.path("shards")).unwrap();
    for index in 0..200u32 {
        let mut header = Vec::from_iter([20240801u32, 7, 1].into_iter().flat_map(u32::to_le_bytes));
        header.resize(1024, 0);
        job.write(
            &format!("shards/{index:03}.bin"),
            [&header[..], &(index << 10).to_le_bytes()].concat(),
        );
    }
    let want = Vec::from_iter((0..200).map(|index| index << 10));
    assert_eq!(all(corpus(&job, &["shards"]).tokens(None)?), want);
    Ok(())
}

#[test]
fn a_pair_has_its_own_row_in_which_only_the_completion_counts() -> Result<()> {
    let job = Job::new(1);
    let pairs = [("ab", "C"), ("abcdefg", "H"), ("abcde", "FGHIJ"), ("", "ABCDEFGH")];
    job.write("pairs.jsonl", lines(pairs.map(|(q, a)| json!({"prompt": q, "completion": a}))));
    let mut corpus = corpus(&job, &["pairs.jsonl"]);
    corpus.end_of_text = Some(b'|'.into());
    let show = |token: i64| if token > 0 { token as u8 as char } else { '.' };
    let [inputs, targets] = first_batch(corpus.tokens(None)?, 5, 5)
        .map(|it| String::from_iter(it.into_iter().map(show)));
    assert_eq!(inputs, ["abC|.", "defgH", "cdeFG", "ABCDE", "....."].concat());
    assert_eq!(targets, [".C|..", "...H|", "..FGH", "BCDEF", "....."].concat());
    Ok(())
}

#[test]
fn the_loss_is_the_mean_over_the_counted_tokens_of_all_ranks() {
    let pairs = [("a long question", "?"), ("q", "a long answer")];
    let train = |ranks, pairs: &[(&str, &str)], options: &str| {
        let job = Job::new(ranks);
        job.write("pairs.jsonl", lines(pairs.iter().map(|(q, a)| json!({"q": q, "a": a}))));
        let batch = pairs.len();
        job.train(&format!(
            "--data pairs.jsonl --pair-fields q,a --steps 2 --batch {batch} {options}"
        ))
    };
    let both = train(1, &pairs, "");
    let [one, thirteen] = pairs.map(|pair| train(1, &[pair], "")[0].loss);
    assert!((both[0].loss - (one + 13.0 * thirteen) / 14.0).abs() < 1e-5);
    for layout in ["--parallel data", "--parallel fsdp", "--parallel tensor"] {
        assert_same(&train(3, &pairs, layout), &both, 1e-4, layout);
    }
}

/// Like Llama 2's, it puts a space before every text and a start token on request.
fn write_spacing_tokenizer(job: &Job) -> tokenizers::Tokenizer {
    let start = json!({"SpecialToken": {"id": "<s>", "type_id": 0}});
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    let definition = json!({
        "normalizer": {"type": "Sequence", "normalizers": [
            {"type": "Prepend", "prepend": "_"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "_"},
        ]},
        "post_processor": {
            "type": "TemplateProcessing", "single": [start, text], "pair": [text],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [9], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "BPE", "merges": ["_ a", "_a b"],
            "vocab": {"_": 1, "a": 2, "b": 3, "\n": 4, "_a": 5, "_ab": 70000, "<s>": 9},
        },
    });
    job.write("model/tokenizer.json", definition.to_string());
    job.configure("tokenizer_class", "TokenizersBackend");
    definition.to_string().parse().unwrap()
}

#[test]
fn a_long_text_and_a_record_get_the_tokens_that_they_would_in_one_piece() -> Result<()> {
    let job = Job::new(1);
    let reference = write_spacing_tokenizer(&job);
    let tokenizer = ModelFiles::open(job.path("model"))?.tokenizer()?;
    // The tokenizer drops the letters that it lacks, which makes a long text quick to encode.
    let text = format!("ab  a{} b ab\n", "𝔸".repeat(20)).repeat(7000);
    job.write("long.txt", &text);
    let want = reference.encode_fast(text, false).unwrap();
    assert!(all(corpus(&job, &["long.txt"]).tokens(tokenizer.as_ref())?) == want.get_ids());

    job.write("pair.jsonl", json!({"prompt": "b a", "completion": "b b"}).to_string());
    let tokens = corpus(&job, &["pair.jsonl"]).tokens(tokenizer.as_ref())?;
    let skip = IGNORED_LABEL;
    assert_eq!(first_batch(tokens, 1, 5), [[9, 1, 3, 70000, 1], [skip, skip, 70000, 1, 3]]);
    Ok(())
}

#[test]
fn text_is_tokenized_once_and_again_only_when_something_has_changed() -> Result<()> {
    let job = Job::new(3);
    let cached = || {
        let paths = fs::read_dir(job.path("token-cache")).unwrap().map(|it| it.unwrap().path());
        let paths = paths.filter(|path| path.extension().is_none_or(|it| it != "lock"));
        Vec::from_iter(paths.map(|path| (path.metadata().unwrap().ino(), path)))
    };
    let text = "a line\n".repeat(10_000);
    job.write("big.txt", &text);
    job.train("--data big.txt --steps 1");
    let (first, mut corpus) = (cached(), corpus(&job, &["big.txt"]));
    assert!(all(corpus.tokens(None)?) == bytes(&text));
    assert_eq!((cached(), first.len()), (first.clone(), 1));

    fs::File::options().write(true).open(&first[0].1).unwrap().set_len(999).unwrap();
    assert!(all(corpus.tokens(None)?) == bytes(&text), "a cut cache file was used");
    job.write("big.txt", text.to_uppercase());
    assert!(all(corpus.tokens(None)?) == bytes(&text.to_uppercase()), "old tokens were used");
    assert_eq!(cached().len(), 1);

    write_spacing_tokenizer(&job);
    let tokenizer = ModelFiles::open(job.path("model"))?.tokenizer()?;
    assert_eq!(all(corpus.tokens(tokenizer.as_ref())?)[..3], [1, 1, 4]);
    job.write("big.txt", text + "\0");
    assert!(corpus.tokens(None).is_err() && cached().len() == 2, "a partial file is left");
    corpus.cache = job.path("corpus.txt");
    assert!(
        corpus.tokens(None).unwrap_err().message().contains("the token cache cannot be written")
    );
    Ok(())
}

#[test]
fn the_digest_follows_the_tokens_and_pairs_and_not_the_files() -> Result<()> {
    let job = Job::new(1);
    let digest = |names: &[&str]| corpus(&job, names).tokens(None).map(|it| it.digest());
    let text = "a line\n".repeat(10_000);
    let mut raw = Vec::from_iter(text.bytes().flat_map(|byte| [byte, 0]));
    job.write("whole.txt", &text);
    job.write("a.bin", &raw[..70_000]);
    job.write("b.bin", &raw[70_000..]);
    job.write("c.bin", &raw[..2]);
    let want = Tokens::from_iter(text.bytes()).digest();
    for names in [&["whole.txt"][..], &["a.bin", "b.bin"]].repeat(2) {
        assert_eq!(digest(names)?, want);
    }
    assert_ne!(digest(&["c.bin", "b.bin"])?, digest(&["b.bin", "c.bin"])?);
    raw[100_000] += 1;
    job.write("b.bin", &raw[70_000..]);
    assert_ne!(digest(&["a.bin", "b.bin"])?, want);

    job.write("a.jsonl", json!({"prompt": "ab", "completion": "c"}).to_string());
    job.write("b.jsonl", json!({"prompt": "a", "completion": "bc"}).to_string());
    assert_ne!(digest(&["a.jsonl"])?, digest(&["b.jsonl"])?);

    let mut uncached = corpus(&job, &["a.bin"]);
    uncached.cache = job.path("corpus.txt");
    assert_eq!(uncached.tokens(None)?.digest(), digest(&["a.bin"])?);
    Ok(())
}

#[test]
fn a_token_file_is_not_read_with_the_wrong_width() -> Result<()> {
    let job = Job::new(1);
    let read = |name, tokens: &[u32], width: usize| {
        let bytes =
            tokens.iter().flat_map(|&it| u64::from(it).to_le_bytes().into_iter().take(width));
        job.write(name, Vec::from_iter(bytes));
        corpus(&job, &[name]).tokens(None).map(all)
    };
    let [small, large] =
        [1000, 128_256].map(|size| Vec::from_iter((0..999).map(|it| it * 7919 % size)));
    assert_eq!(read("a.bin", &large, 4)?, large);
    assert_eq!(read("a.bin", &small, 2)?, small);
    assert_eq!(read("a.u16", &small, 4)?.len(), 2 * small.len());
    let refusal = |outcome: Result<Vec<u32>>| outcome.unwrap_err().to_string();
    assert!(refusal(read("a.bin", &small, 4)).contains("end the name in .u32"));
    for name in ["a.bin", "a.u32"] {
        assert!(refusal(read(name, &large, 8)).contains("these tokens have 64 bits"));
    }
    assert!(refusal(read("a.bin", &b"\x93NUMPY".map(u32::from), 1)).contains("a NumPy file"));
    read("a.u32", &small[1..], 2)?;
    let hint = corpus(&job, &["a.u32"]).tokens(None)?.check_vocabulary(1000);
    assert!(hint.unwrap_err().message().contains("end the file's name in .u16"));
    Ok(())
}

#[test]
fn links_in_a_folder_are_followed_but_not_in_circles() -> Result<()> {
    let job = Job::new(1);
    let link = |target: &str, name| std::os::unix::fs::symlink(target, job.path(name)).unwrap();
    fs::create_dir_all(job.path(".set/inner")).unwrap();
    job.write(".set/inner/a.txt", "one");
    link("inner", ".set/again");
    link("nowhere", ".set/.#lock");
    assert_eq!(all(corpus(&job, &[".set"]).tokens(None)?), bytes("oneone"));
    link("..", ".set/inner/up");
    let error = corpus(&job, &[".set"]).tokens(None).unwrap_err();
    assert!(error.message().contains("again/up: this link leads back"), "{error}");
    Ok(())
}
