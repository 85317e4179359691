//! What a steady training step asks of a GPU, counted on a stand-in driver that computes nothing.
//!
//! Counts, bytes and order are real. Times come from a rough model of an H100.

use std::collections::HashMap;
use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::job::{Job, fixture};

const GIB: f64 = (1u64 << 30) as f64;
/// What the `h100` cluster sets aside for the CUDA context and NCCL, which the stand-in lacks.
const RESERVED_BYTES: f64 = 1.7e9;

#[test]
fn a_steady_step_allocates_nothing_and_holds_what_is_predicted() {
    let job = llama_on_null_gpus(4);
    for layout in [
        "--batch 4 --parallel fsdp",
        "--batch 8 --mesh fsdp=2,tensor=2 --micro-batches 2",
        "--batch 4 --parallel data",
    ] {
        let (step, predicted) = (steady_step(&job, layout), predicted_bytes(&job, layout));
        println!("{layout}: {step:?}, {:.2} GiB predicted", predicted / GIB);
        assert_eq!(step.allocations, 0, "{layout}");
        let ratio = predicted / (step.peak_bytes + RESERVED_BYTES);
        assert!((1.0..1.05).contains(&ratio), "{layout}: {ratio}");
        assert!(step.collectives > 0 && step.compute_seconds > 0.0, "{layout}");
    }
}

#[test]
fn gradients_are_summed_while_kernels_run() {
    let step = steady_step(&llama_on_null_gpus(2), "--batch 2 --parallel data");
    assert!(step.exposed_seconds < 0.5 * step.transfer_seconds, "{step:?}");
}

#[test]
fn fsdp_takes_three_collectives_a_layer_and_hides_most_of_them() {
    let step = steady_step(&llama_on_null_gpus(4), "--batch 4 --parallel fsdp");
    // The table and the head count as two more layers, and a few sums are of scalars.
    assert!(step.collectives <= 3 * 6 + 4, "{step:?}");
    assert!(step.exposed_seconds < 0.3 * step.transfer_seconds, "{step:?}");
}

#[test]
fn a_gpu_that_is_nearly_full_is_not_emptied_in_each_step() {
    let (mut job, layout) = (llama_on_null_gpus(4), "--batch 4 --mesh fsdp=2,tensor=2");
    let room = predicted_bytes(&job, layout) - RESERVED_BYTES;
    job.environment.push(("NULL_GPU_GIB", (room / GIB).to_string()));
    assert_eq!(steady_step(&job, layout).allocations, 0);
}

#[test]
fn a_layer_takes_few_launches() {
    let (llama, gpt2) = (llama_on_null_gpus(2), llama_on_null_gpus(1));
    gpt2.write(
        "model/config.json",
        json!({"model_type": "gpt2", "n_layer": 4, "n_positions": 4096}).to_string(),
    );
    for (job, layout, each) in
        [(llama, "--batch 2 --parallel fsdp", 36), (gpt2, "--batch 1 --parallel data", 30)]
    {
        // The rest are the table, the loss and the optimizer.
        let step = steady_step(&job, layout);
        assert!((4 * each..=4 * each + 56).contains(&step.launches), "{layout}: {step:?}");
    }
}

#[test]
fn micro_batches_hold_sharded_gradients_in_place_of_narrow_shards() {
    let job = llama_on_null_gpus(4);
    let [one, two] = ["--batch 4", "--batch 8 --micro-batches 2"]
        .map(|batch| steady_step(&job, &format!("--parallel fsdp {batch}")).peak_bytes);
    let gradients = 4.0 * (4.0 * 218e6 + 2.0 * 32064.0 * 4096.0) / 4.0;
    assert!(two - one < 0.75 * gradients, "{one} and {two}");
}

#[derive(Debug, Default)]
struct Counts {
    /// Kernels and products.
    launches: i64,
    /// Groups of calls into NCCL.
    collectives: i64,
    /// Calls to the driver's allocator.
    allocations: i64,
    compute_seconds: f64,
    transfer_seconds: f64,
    /// How long kernels stand still for transfers.
    exposed_seconds: f64,
    /// The most that the driver has handed out, at any time in the job.
    peak_bytes: f64,
}

/// Four layers of Llama 8B, and a quarter of its vocabulary.
fn llama_on_null_gpus(ranks: usize) -> Job {
    let mut job = Job::new(ranks);
    let config = json!({
        "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336,
        "num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 4,
        "vocab_size": 32064, "max_position_embeddings": 4096, "tie_word_embeddings": false,
    });
    job.write("model/config.json", config.to_string());
    job.remove("model/model.safetensors");
    job.write("tokens.bin", [1, 0].repeat(1 << 18));

    job.write("null_gpu.c", fixture("null_gpu.c"));
    let nvml = "libnvidia-ml.so.1";
    let mut cc = job.program("cc");
    cc.args(["-shared", "-fPIC", "null_gpu.c", "-o", nvml, &format!("-Wl,-soname,{nvml}")]);
    succeed(&mut cc);
    // The others are one library, which does not answer to NVML's name.
    succeed(job.program("cc").args(["-shared", "-fPIC", "null_gpu.c", "-o", "null.so"]));
    for library in ["libcuda.so.1", "libnvrtc.so.13", "libcublasLt.so.13", "libnccl.so.2"] {
        std::os::unix::fs::symlink("null.so", job.path(library)).unwrap();
    }
    let path = |name| job.path(name).display().to_string();
    let variables = [
        ("OARLOCK_EMULATED_GPUS", String::new()),
        ("OARLOCK_CUDA_PATH", path(".")),
        ("OARLOCK_KERNEL_CACHE", path("kernels")),
        ("NULL_GPU_LOG", path("calls")),
    ];
    job.environment.extend(variables);
    job
}

const JOB: &str = "--model model --dtype bf16 --seq 4096";

fn predicted_bytes(job: &Job, layout: &str) -> f64 {
    let options = format!("plan --cluster h100 --json --ranks {} {JOB} {layout}", job.ranks);
    let report = succeed(job.program(env!("CARGO_BIN_EXE_oarlock")).args(options.split(' ')));
    let report: Value = serde_json::from_slice(&report).unwrap();
    report["peak_bytes"].as_f64().unwrap_or_else(|| panic!("{report}"))
}

/// The third step, on rank 0.
fn steady_step(job: &Job, layout: &str) -> Counts {
    let [before, after] = [2, 3].map(|steps| totals(job, layout, steps));
    Counts {
        launches: after.launches - before.launches,
        collectives: after.collectives - before.collectives,
        allocations: after.allocations - before.allocations,
        compute_seconds: after.compute_seconds - before.compute_seconds,
        transfer_seconds: after.transfer_seconds - before.transfer_seconds,
        exposed_seconds: after.exposed_seconds - before.exposed_seconds,
        peak_bytes: after.peak_bytes,
    }
}

/// Runs a job, and plays its calls on a clock for each stream.
fn totals(job: &Job, layout: &str, steps: usize) -> Counts {
    let options =
        format!("oarlock train --device cuda --data tokens.bin --steps {steps} {JOB} {layout}");
    succeed(job.launch().args(options.split(' ')));
    let calls = fs::read_to_string(job.path("calls")).unwrap();
    let (mut clocks, mut events) = (HashMap::<&str, f64>::new(), HashMap::new());
    let mut counts = Counts::default();
    let number = |word: &str| word.parse::<f64>().unwrap();
    let mut latency = 0.0;
    for line in calls.lines() {
        match *Vec::from_iter(line.splitn(3, ' ')) {
            [kind @ ("kernel" | "product"), stream, flops] => {
                let seconds = 2e-6 + if kind == "product" { number(flops) / 700e12 } else { 0.0 };
                *clocks.entry(stream).or_default() += seconds;
                counts.compute_seconds += seconds;
                counts.launches += 1;
            }
            ["open"] => (counts.collectives, latency) = (counts.collectives + 1, 25e-6),
            ["transfer", stream, bytes] => {
                let seconds = number(bytes) / 350e9 + std::mem::take(&mut latency);
                *clocks.entry(stream).or_default() += seconds;
                counts.transfer_seconds += seconds;
            }
            ["record", stream, event] => _ = events.insert(event, clocks.get(stream).copied()),
            ["wait", stream, event] => {
                let clock = clocks.entry(stream).or_default();
                *clock = clock.max(events[event].unwrap_or(0.0));
            }
            ["allocate", held] => {
                counts.allocations += 1;
                counts.peak_bytes = counts.peak_bytes.max(number(held));
            }
            _ => assert_eq!(line, "close"),
        }
    }
    counts.exposed_seconds = clocks.into_values().fold(0.0, f64::max) - counts.compute_seconds;
    counts
}

#[track_caller]
fn succeed(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}
