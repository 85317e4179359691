//! Validation, event files and option files.

use std::fs;
use std::process::{Command, Output};

use crate::job::{Job, assert_fails, assert_same, fixture, parse, pytorch};

#[test]
fn validation_is_the_mean_over_all_its_tokens_and_leaves_training_alone() {
    let job = Job::new(3);
    // The third batch of training, whose loss PyTorch gives after two updates.
    job.write("third.txt", &fixture("corpus.txt")[130..196]);
    let steps = job.train("--val-data third.txt --val-every 2 --steps 5");
    assert_same(&steps, &pytorch()[..5], 1e-4, "with validation");
    let of = |name: &str| Vec::from_iter(steps.iter().map(|step| step.rest[name].as_f64()));
    assert_eq!(
        Vec::from_iter(of("val_loss").iter().map(Option::is_some)),
        [false, true, false, true, true]
    );
    assert!((of("val_loss")[1].unwrap() - pytorch()[2].loss).abs() < 1e-4);
    assert!((of("val_perplexity")[1].unwrap().ln() - pytorch()[2].loss).abs() < 1e-4);
    assert!(of("seconds_left")[3] > Some(0.0) && of("seconds_left")[4] == Some(0.0));

    // Padding does not count, however many rows and ranks have nothing else. Nor is there dropout.
    job.write("short.txt", &fixture("corpus.txt")[..31]);
    let loss = |options: &str| {
        let steps = job.train(&format!("--val-data short.txt --steps 1 --lr 0 {options}"));
        steps[0].rest["val_loss"].as_f64().unwrap()
    };
    assert!((loss("--batch 1") - loss("--batch 9 --dropout 0.5 --parallel fsdp")).abs() < 1e-5);
    assert!((loss("--batch 1") - loss("--batch 1 --val-batches 2")).abs() > 1e-4);
}

#[test]
fn event_files_have_checksummed_records_of_each_step() {
    let job = Job::new(2);
    let steps = job.train("--tensorboard logs/run --steps 3");
    let files = Vec::from_iter(fs::read_dir(job.path("logs/run")).unwrap().flatten());
    assert!(files.len() == 1 && files[0].file_name().to_str().unwrap().contains("tfevents"));
    let (bytes, mut events) = (fs::read(files[0].path()).unwrap(), Vec::new());
    // The first record's length, and the checksum that TensorBoard computes for that.
    assert_eq!(bytes[..12], [26, 0, 0, 0, 0, 0, 0, 0, 18, 155, 216, 45]);
    let mut rest = &bytes[..];
    while let Some((length, tail)) = rest.split_first_chunk() {
        let (event, tail) = tail[4..].split_at(u64::from_le_bytes(*length) as usize);
        events.push(&event[9..]);
        rest = &tail[4..];
    }
    assert_eq!(events[..2], [&b"\x10\x00\x1a\x0dbrain.Event:2"[..], b"\x10\x00\x3a\x02\x08\x01"]);
    assert_eq!(events.len(), 2 + steps.len());
    for (event, step) in events[2..].iter().zip(steps) {
        let loss =
            [&b"\x0a\x11\x0a\x0atrain/loss\x15"[..], &(step.loss as f32).to_le_bytes()].concat();
        assert_eq!(event[..3], [0x10, step.step as u8, 0x2a]);
        assert!(event[5..].starts_with(&loss), "{event:?}");
    }
    job.fails("--tensorboard corpus.txt", 1, "corpus.txt: cannot write the events");
}

#[test]
fn a_failing_or_torn_metrics_file_costs_neither_the_run_nor_a_record() {
    let job = Job::new(1);
    let output = job.command("--steps 3 --metrics /dev/full --export out").output().unwrap();
    assert_fails(&output, 0, "warning: /dev/full: cannot write the metrics");
    assert!(job.path("out/model.safetensors").exists());

    let whole = r#"{"step":7,"loss":1.0,"grad_norm":1.0}"#;
    for before in [format!("{whole}\n{}", &whole[..14]), format!("{whole}\n\0\0"), whole.into()] {
        job.write("metrics.jsonl", before);
        assert!(job.command("--steps 1").output().unwrap().status.success());
        let text = fs::read_to_string(job.path("metrics.jsonl")).unwrap();
        assert_eq!(Vec::from_iter(text.lines().map(|it| parse(it.as_bytes())[0].step)), [7, 1]);
    }
}

#[test]
fn a_run_goes_on_when_nobody_reads_its_output() {
    let (job, (reader, writer)) = (Job::new(1), std::io::pipe().unwrap());
    drop(reader);
    let mut command = job.program(env!("CARGO_BIN_EXE_oarlock"));
    command.args("train --model model --data corpus.txt --steps 3 --export out".split(' '));
    assert!(command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap().success());
    assert!(job.path("out/model.safetensors").exists());
}

fn train(job: &Job, folder: &str, arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_oarlock"));
    command.current_dir(job.path(folder)).arg("train").args(arguments.split(' ')).output().unwrap()
}

#[test]
fn options_come_from_a_file_and_are_saved_so_that_they_repeat_the_run() {
    let job = Job::new(1);
    job.write(
        "run.toml",
        "\u{feff}model = 'model'\r\ndata = ['absent.txt']\r\nsteps = 4e1\nlr = 5.0\nweight_decay = 0.1\n\
         betas = [0.8, 0.9]\nno-shuffle = true\nparallel = 'fsdp'\nval-data = 'corpus.txt'\n",
    );
    let losses = |output: Output| {
        assert!(output.status.success(), "{output:?}");
        let stdout = String::from_utf8(output.stdout).unwrap();
        Vec::from_iter(stdout.lines().map(|line| line.split("  norm").next().unwrap().to_owned()))
    };
    let given = "--data corpus.txt --lr 1e-2 --mesh tensor=1";
    let first =
        losses(train(&job, ".", &format!("{given} --config run.toml --checkpoint-dir saved")));
    let rest = "--model model --steps 40 --weight-decay 0.1 --betas 0.8,0.9 --no-shuffle --val-data corpus.txt";
    assert_eq!(losses(train(&job, ".", &format!("{given} {rest}"))), first);

    let saved: toml::Table =
        fs::read_to_string(job.path("saved/options.toml")).unwrap().parse().unwrap();
    let shown =
        ["lr", "seq", "warmup", "val-every", "schedule"].map(|name| saved[name].to_string());
    assert_eq!(shown, ["0.01", "16", "2", "4", "\"cosine\""]);
    assert_eq!(losses(train(&job, "saved", "--config options.toml --checkpoint-dir again")), first);
}

#[test]
fn a_mistake_in_an_option_file_is_named_with_its_line() {
    let job = Job::new(2);
    let cases = [
        ("speed = 3", "line 2: `speed` is not an option"),
        ("clip = -1", "line 2: `clip`: `-1` is not a finite number of 0 or more"),
        ("dtype = 'f8'", "line 2: `dtype`: `f8` is not one of f32, bf16"),
        ("eager = 'yes'", "line 2: `eager` must be true or false"),
        ("[mesh]\ndata = 2", "line 2: `mesh` must be a string or a number"),
        ("val_every = 1\nval-every = 2", "line 2: `val_every` is given twice"),
        ("dtype = bf16", "line 2: string values must be quoted"),
        (&"#".repeat(1 << 20), "the file is past the limit of 1 MiB"),
    ];
    for (line, cause) in cases {
        job.write("run.toml", format!("seed = 1\n{line}\n"));
        job.fails("--config run.toml", 2, &format!("run.toml: {cause}"));
    }
}
