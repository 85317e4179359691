//! Ranks that were given different jobs are told before the first step.

use std::fs::{self, File};
use std::process::Output;

use crate::job::{Job, assert_fails, fixture};

const TRAIN: &str = "train --model model --steps 2 --seq 8";

/// Runs `oarlock` with the `common` words, and then `last` on the last rank or `usual` on the others.
fn run(job: &Job, common: &str, usual: &str, last: &str) -> Output {
    let script = format!(
        "own='{usual}'; [ $RANK = {} ] && own='{last}'; exec \"$0\" {common} $own",
        job.ranks - 1
    );
    job.launch().args(["sh", "-c", &script, env!("CARGO_BIN_EXE_oarlock")]).output().unwrap()
}

#[track_caller]
fn assert_runs(output: &Output) {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// With copies of the model: `same`, one with another weight, another configuration, and no weights.
fn job_with_copies(ranks: usize) -> Job {
    let job = Job::new(ranks);
    let (config, weights) =
        (fixture("gpt2-tiny/config.json"), fixture("gpt2-tiny/model.safetensors"));
    for copy in ["same", "stale", "other", "bare"] {
        fs::create_dir(job.path(copy)).unwrap();
        job.write(&format!("{copy}/config.json"), &config);
        job.write(&format!("{copy}/model.safetensors"), &weights);
    }
    let mut stale = weights.clone();
    stale[weights.len() - 400] ^= 1;
    job.write("stale/model.safetensors", stale);
    job.remove("bare/model.safetensors");
    let mut other: serde_json::Value = serde_json::from_slice(&config).unwrap();
    other["layer_norm_epsilon"] = 0.5.into();
    job.write("other/config.json", other.to_string());
    job.write("copy.txt", fixture("corpus.txt"));
    let mut altered = fixture("corpus.txt");
    *altered.last_mut().unwrap() = b'#';
    job.write("altered.txt", altered);
    job
}

#[test]
fn the_error_names_the_difference_and_the_ranks() {
    let job = job_with_copies(3);
    let common = format!("{TRAIN} --parallel fsdp");
    for (last, difference) in [
        ("--data corpus.txt --lr 0.01", "--lr: ranks 0, 1 have 0.0001, but rank 2 has 0.01"),
        ("--data corpus.txt --eager", "--eager: ranks 0, 1 have false, but rank 2 has true"),
        ("--data corpus.txt --seq 9", "--seq: ranks 0, 1 have 8, but rank 2 has 9"),
        ("--data corpus.txt --export out", "--export: ranks 0, 1 have none, but rank 2 has one"),
        ("--data corpus.txt --parallel data", "--parallel or --mesh: ranks 0, 1 have fsdp=3"),
        ("--data altered.txt", "the contents of --data: ranks 0, 1 have"),
        ("--data corpus.txt --model other", "`layer_norm_epsilon` in the model's config.json"),
        ("--data corpus.txt --model stale", "the model's weights: ranks 0, 1 have files"),
        ("--data corpus.txt --model bare", "but rank 2 has random ones"),
    ] {
        assert_fails(&run(&job, &common, "--data corpus.txt", last), 1, difference);
    }
    let common = format!("{common} --data corpus.txt --val-data");
    assert_fails(&run(&job, &common, "copy.txt", "altered.txt"), 1, "the contents of --val-data");
}

#[test]
fn paths_and_spellings_may_differ() {
    let usual = "--data corpus.txt --parallel data --metrics out.jsonl --memory-limit 1G";
    let last =
        "--data copy.txt --model same --mesh data=3 --lr 1.0e-4 --warmup 0 --memory-limit 1024M";
    assert_runs(&run(&job_with_copies(3), TRAIN, usual, last));
}

#[test]
fn saved_plans_are_compared() {
    let job = Job::new(2);
    for count in [1, 2] {
        let words = format!(
            "plan --model model --batch 4 --seq 8 --ranks 2 --parallel data --micro-batches {count} --save {count}.json"
        );
        assert_runs(
            &job.program(env!("CARGO_BIN_EXE_oarlock")).args(words.split(' ')).output().unwrap(),
        );
    }
    let output = run(&job, &format!("{TRAIN} --data corpus.txt --plan"), "1.json", "2.json");
    assert_fails(&output, 1, "`micro_batches` in the plan: rank 0 has 1, but rank 1 has 2");
}

#[test]
fn generating_and_exporting_compare_too() {
    let job = job_with_copies(2);
    let generate = "generate --model model --prompt a --max-new-tokens 2";
    assert_runs(&run(&job, generate, "", "--model same"));
    assert_fails(&run(&job, generate, "", "--prompt b"), 1, "ranks disagree on --prompt");
    assert_fails(&run(&job, generate, "", "--model stale"), 1, "on the model's weights");

    job.train("--steps 1 --parallel data --checkpoint-dir first");
    job.train("--steps 1 --parallel data --checkpoint-dir second --lr 1");
    let output = run(&job, "export", "first out", "second out");
    assert_fails(&output, 1, "ranks disagree on the checkpoint");
}

#[test]
fn the_memory_of_a_host_is_shared_among_its_ranks_whatever_the_variables_say() {
    let job = Job::new(2);
    let memory = oarlock_kernels::memory_pools().iter().map(|pool| pool.total_bytes).min().unwrap();
    job.configure("n_embd", 1024);
    job.configure("n_layer", memory / 10 * 7 / 16 / (12 << 20));
    let mut command = job.launch();
    command.args(["env", "-u", "LOCAL_WORLD_SIZE", env!("CARGO_BIN_EXE_oarlock")]);
    command.args(TRAIN.split(' ')).args(["--data", "absent.txt", "--parallel", "data"]);
    assert_fails(&command.output().unwrap(), 1, "; try --parallel fsdp");
}

#[test]
fn a_stalled_holder_of_the_token_cache_is_named_and_leftovers_go() {
    let mut job = Job::new(1);
    job.write("big.txt", "a line\n".repeat(10_000));
    let options = "--data big.txt --steps 1 --parallel data";
    job.train(options);
    let names = fs::read_dir(job.path("token-cache")).unwrap().map(|it| it.unwrap().path());
    let lock = Vec::from_iter(names).into_iter().find(|it| it.extension().is_some()).unwrap();
    fs::remove_file(lock.with_extension("")).unwrap();

    let holder = File::open(&lock).unwrap();
    holder.lock().unwrap();
    job.launch_options = &["--timeout", "1"];
    job.fails(options, 1, "waiting for the token cache: rank 0 (process ");
    drop(holder);

    let [old, live] =
        ["old", "live"].map(|it| lock.with_extension(format!("far.1.{it}.incomplete")));
    File::create(&old).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    File::create(&live).unwrap();
    job.launch_options = &[];
    job.train(options);
    assert!(!old.exists() && live.exists());
}
