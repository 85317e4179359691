//! Training with a cap on the CPU's instruction set.

use crate::job::{IN_BF16, Job, assert_within, pytorch};

#[test]
fn every_level_gives_the_losses_of_pytorch() {
    let emulated = cfg!(feature = "emulator").then_some("emulated-bf16");
    for level in ["baseline", "AVX2", "avx512", "avx512_bf16"].into_iter().chain(emulated) {
        let mut job = Job::new(2);
        job.environment.push(("OARLOCK_CPU_ISA", level.to_owned()));
        for (dtype, tolerance) in [("f32", [1e-4, 1e-3]), ("bf16", IN_BF16)] {
            let steps = job.train(&format!("--steps 3 --parallel tensor --dtype {dtype}"));
            assert_within(&steps, &pytorch()[..3], tolerance, &format!("{dtype} on {level}"));
        }
    }
}

#[test]
fn an_unknown_level_is_refused() {
    let mut job = Job::new(1);
    job.environment.push(("OARLOCK_CPU_ISA", "avx3".to_owned()));
    job.fails("--steps 1", 1, "OARLOCK_CPU_ISA is `avx3`, but it takes baseline, avx2");
}
