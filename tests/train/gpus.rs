//! Training on GPUs: emulated ones if `OARLOCK_EMULATED_GPUS` is set, or else this host's.

use crate::job::{IN_BF16, Job, assert_within, pytorch};

#[test]
fn ranks_on_gpus_give_the_losses_of_pytorch() {
    let gpus = match oarlock_dist::gpus_for(1) {
        Ok(gpus) => gpus,
        Err(why) => {
            Job::new(2).fails("--device cuda", 1, &why.to_string());
            return oarlock_skip::skip(why);
        }
    };
    for (ranks, layout, tolerance) in [
        (2, "--parallel data", [1e-4, 1e-3]),
        (3, "--parallel fsdp", [1e-4, 1e-3]),
        (4, "--mesh data=2,tensor=2", [1e-4, 1e-3]),
        (3, "--parallel context", [1e-4, 1e-3]),
        (2, "--parallel fsdp --dtype bf16", IN_BF16),
    ] {
        let mut job = Job::new(ranks);
        job.backend = "nccl";
        job.environment.push(("OARLOCK_SHARE_GPU", u8::from(ranks > gpus).to_string()));
        let steps = job.train(&format!("--device cuda --steps 3 {layout}"));
        assert_within(&steps, &pytorch()[..3], tolerance, layout);
        assert_eq!(steps[0].rest["backend"], "nccl");
    }
}

#[test]
fn fused_launches_give_the_losses_of_a_cpu() {
    let gpus = match oarlock_dist::gpus_for(1) {
        Ok(gpus) => gpus,
        Err(why) => return oarlock_skip::skip(why),
    };
    // AdamW's first update follows the sign of each gradient, so runs in bf16 part after it.
    for (mut job, options, tolerance) in [
        (Job::new(2), "--steps 2 --parallel data --dropout 0.2", [1e-4, 1e-3]),
        (Job::llama(2), "--steps 2 --parallel fsdp --micro-batches 2", [1e-4, 1e-3]),
        (Job::llama(2), "--steps 1 --parallel fsdp --micro-batches 2 --dtype bf16", IN_BF16),
    ] {
        let on_cpu = job.train(&format!("--eager {options}"));
        job.backend = "nccl";
        job.environment.push(("OARLOCK_SHARE_GPU", u8::from(gpus < 2).to_string()));
        let steps = job.train(&format!("--device cuda {options}"));
        assert_within(&steps, &on_cpu, tolerance, options);
    }
}

#[test]
fn tf32_is_an_option_of_f32_on_gpus() {
    let mut job = Job::new(1);
    job.fails("--tf32", 1, "--tf32 is for --device cuda with --dtype f32");
    if let Err(why) = oarlock_dist::gpus_for(1) {
        return oarlock_skip::skip(why);
    }
    job.backend = "nccl";
    let [full, rounded] =
        ["", "--tf32"].map(|it| job.train(&format!("--device cuda --steps 1 {it}")));
    assert_within(&rounded, &pytorch()[..1], IN_BF16.map(|it| it / 8.0), "--tf32");
    assert_ne!(full[0].grad_norm, rounded[0].grad_norm);
}
