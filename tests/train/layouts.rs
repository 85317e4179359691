//! Every layout gives one device's numbers.

use crate::job::{BACKENDS, IN_BF16, Job, assert_same, assert_within, pytorch};

pub const LAYOUTS: [(usize, &str); 10] = [
    (1, "--parallel data"),
    (2, "--parallel data"),
    (2, "--parallel fsdp"),
    (2, "--parallel tensor"),
    (3, "--parallel data"),
    (3, "--parallel fsdp"),
    (3, "--parallel tensor"),
    (4, "--mesh data=2,tensor=2"),
    (4, "--mesh tensor=2,fsdp=2"),
    (8, "--mesh data=2,fsdp=2,tensor=2"),
];

#[test]
fn losses_and_gradient_norms_are_those_of_pytorch() {
    for &backend in BACKENDS {
        for (ranks, layout) in LAYOUTS {
            let mut job = Job::new(ranks);
            job.backend = backend;
            let steps = job.train(layout);
            assert_same(&steps, &pytorch(), 1e-4, &format!("{ranks} ranks, {layout}, {backend}"));
            assert_eq!(steps[0].rest["backend"], backend);
        }
    }
}

#[test]
fn one_seed_gives_the_same_weights_order_and_dropout_in_every_layout() {
    let train = |ranks, options: &str| {
        let job = Job::new(ranks);
        job.remove("model/model.safetensors");
        job.configure("tie_word_embeddings", false);
        job.train(options)
    };
    let alone = train(1, "--dropout 0.2 --seed 7");
    for (ranks, layout) in LAYOUTS {
        let steps = train(ranks, &format!("--dropout 0.2 --seed 7 {layout}"));
        assert_same(&steps, &alone, 1e-4, &format!("{ranks} ranks, {layout}"));
    }
    for other in ["--dropout 0.2 --seed 8", "--dropout 0 --seed 7"] {
        assert!((train(1, other)[9].loss - alone[9].loss).abs() > 1e-3, "{other} changes nothing");
    }
}

#[test]
fn a_rank_may_have_no_rows() {
    let alone = Job::new(1).train("--batch 1");
    for layout in ["--parallel data", "--parallel fsdp", "--parallel tensor"] {
        assert_same(&Job::new(3).train(&format!("--batch 1 {layout}")), &alone, 1e-4, layout);
    }
}

#[test]
fn bf16_follows_f32_in_every_mode() {
    for (ranks, layout) in &LAYOUTS[..4] {
        let steps = Job::new(*ranks).train(&format!("--dtype bf16 {layout}"));
        assert_within(&steps, &pytorch(), IN_BF16, layout);
        assert!((steps[0].loss - pytorch()[0].loss).abs() > 1e-6, "nothing was rounded");
    }
}

#[test]
fn a_run_repeats_bit_for_bit() {
    let job = Job::new(3);
    assert_same(&job.train("--parallel fsdp"), &job.train("--parallel fsdp"), 0.0, "second run");
}

#[test]
fn metrics_have_time_memory_and_traffic() {
    let steps = Job::new(2).train("--steps 2 --parallel data");
    let number = |name: &str| steps[1].rest[name].as_f64().unwrap();
    assert!((number("tokens_per_s") * number("seconds") - 5.0 * 13.0).abs() < 1e-6);
    assert!(number("peak_rss_bytes") > 1e6);
    // Each of the 18,024 parameters' gradients once, and a few scalars.
    assert!((0.0..64.0).contains(&(number("comm_bytes") - 4.0 * 18_024.0)), "{steps:?}");
}
