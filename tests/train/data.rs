use oarlock::data::{Batches, Tokens};
use oarlock::models::ModelFiles;
use oarlock::{Key, Result, Shard, run_on_threads};
use tokenizers::AddedToken;
use tokenizers::models::bpe::BPE;

use crate::job::Job;

/// The first token of each row of the first `count` batches, over a corpus that counts from 0.
fn row_starts(ranks: usize, tokens: u32, shuffle: Option<Key>, count: u64) -> Vec<Vec<i64>> {
    let all = run_on_threads(ranks, |world| {
        let layout = world.mesh([("data", ranks)])?.place([Shard(0)]);
        let batches = Batches::new(Tokens::from_iter(0..tokens), 4, 3, shuffle)?;
        let starts = |index| {
            let batch = batches.get(index, &layout)?;
            assert_eq!(batch.targets.to_vec::<i64>()?, (&batch.inputs + 1)?.to_vec::<i64>()?);
            batch.inputs.slice(1, ..1)?.to_vec()
        };
        (0..count).map(starts).collect::<Result<Vec<_>>>()
    });
    all.unwrap().remove(0)
}

#[test]
fn batches_in_order_start_over_when_the_next_would_not_fit() {
    assert_eq!(row_starts(3, 25, None, 3), [[0, 3, 6, 9], [12, 15, 18, 21], [0, 3, 6, 9]]);
    assert_eq!(row_starts(3, 24, None, 2), [[0, 3, 6, 9], [0, 3, 6, 9]]);
}

#[test]
fn each_shuffled_pass_has_every_row_once_whatever_the_layout() {
    let starts = row_starts(1, 121, Some(Key::new(1)), 20);
    let (first, second) = (starts[..10].concat(), starts[10..].concat());
    assert!(first != second && !first.is_sorted());
    for mut pass in [first, second] {
        pass.sort_unstable();
        assert_eq!(pass, Vec::from_iter((0..120).step_by(3)));
    }
    assert_eq!(row_starts(3, 121, Some(Key::new(1)), 20), starts);
    assert_ne!(row_starts(1, 121, Some(Key::new(2)), 20), starts);
}

#[test]
fn merges_are_read_with_any_line_ends_and_must_not_be_empty() -> Result<()> {
    let job = Job::new(1);
    job.write("model/vocab.json", r#"{"a": 0, "b": 1, "Ġ": 2, "Ġa": 3, "Ġab": 4}"#);
    let tokenizer = |merges: &str| {
        job.write("model/merges.txt", merges);
        ModelFiles::open(job.path("model"))?.tokenizer()
    };
    for merges in ["#version: 0.2\rĠ a\rĠa b\r", "#version: 0.2 \nĠ a  \n  \nĠa b\t\r\n"] {
        assert_eq!(tokenizer(merges)?.unwrap().encode("b ab")?, [1, 4], "{merges:?}");
    }
    for (merges, cause) in [("", "the file is empty"), ("Ġ c", "Token `c`")] {
        let error = tokenizer(merges).unwrap_err();
        assert!(
            error.message().contains(&format!("merges.txt: invalid tokenizer: {cause}")),
            "{error}"
        );
    }
    Ok(())
}

#[test]
fn long_text_is_tokenized_as_if_in_one_piece() -> Result<()> {
    let job = Job::new(1);
    job.write(
        "model/vocab.json",
        r#"{"a": 0, "b": 1, "Ġ": 2, "Ġa": 3, "Ġab": 4, "<|endoftext|>": 5, "Ċ": 6}"#,
    );
    job.write("model/merges.txt", "#version: 0.2\nĠ a\nĠa b\n");
    let tokenizer = ModelFiles::open(job.path("model"))?.tokenizer()?.unwrap();
    assert_eq!(tokenizer.encode("b ab<|endoftext|>")?, [1, 4, 5]);
    assert_eq!(tokenizer.encode(&" ab  ab".repeat(20_000))?, [4, 2, 4].repeat(20_000));
    // Lines with no spaces, as in Chinese, are cut too, but never inside a token.
    assert_eq!(tokenizer.encode(&"b\n".repeat(40_000))?, [1, 6].repeat(40_000));
    let path = |name| job.path(name).display().to_string();
    let mut spanning = tokenizers::Tokenizer::new(
        BPE::from_file(&path("model/vocab.json"), &path("model/merges.txt")).build().unwrap(),
    );
    spanning.add_tokens([AddedToken::from("a b", false)]).unwrap();
    job.configure("tokenizer_class", "TokenizersBackend");
    spanning.save(job.path("model/tokenizer.json"), false).unwrap();
    let tokenizer = ModelFiles::open(job.path("model"))?.tokenizer()?.unwrap();
    assert_eq!(tokenizer.encode(&"a b".repeat(11_000))?, [7].repeat(11_000));
    Ok(())
}
