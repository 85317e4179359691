//! Where Muon's iteration runs, and what that moves.

use oarlock::optim::{self, Muon, Optimizer};
use oarlock::{DType, Key, Partial, Placement, Replicate, Result, Shard, Tensor, run_on_threads};

/// For each rank, the matrices after one step and the bytes that it received.
fn step(ranks: usize, count: u64, placement: Placement) -> Vec<(Vec<Vec<f32>>, u64)> {
    let all = run_on_threads(ranks, |world| {
        let layout = world.mesh([("x", ranks)])?.place([placement]);
        let draw = |key: Key| -> Result<Vec<Tensor>> {
            (0..count).map(|it| layout.normal(key.at(it), [120, 96])).collect()
        };
        let (mut model, gradients) = (draw(Key::new(0))?, draw(Key::new(1))?);
        let mut muon = Muon::default();
        muon.init(&optim::parameters(&model))?;
        let before = world.bytes_received();
        optim::step(&mut muon, &mut model, gradients, 0.1, None)?;
        let received = world.bytes_received() - before;
        Ok((model.iter().map(Tensor::to_vec).collect::<Result<_>>()?, received))
    });
    all.unwrap()
}

#[test]
fn ranks_take_different_matrices_and_move_only_bf16() {
    let (alone, matrix) = (step(1, 4, Replicate).swap_remove(0).0, 120 * 96 * 2);
    // A replica receives the three results of the others. A shard receives the rest of the matrix
    // that it takes, and then its quarter of three results.
    for (placement, bytes) in [(Replicate, 3 * matrix), (Shard(1), 2 * 3 * matrix / 4)] {
        for (values, received) in step(4, 4, placement) {
            assert!(values == alone, "{placement:?}");
            assert!((bytes..bytes + 64).contains(&received), "{placement:?}: {received}");
        }
    }
}

#[test]
fn one_matrix_goes_whole_to_one_rank() {
    let all = step(3, 1, Shard(0));
    assert!(all[2].0 == step(1, 1, Replicate)[0].0);
    let third = 120 * 96 * 2 / 3;
    for ((_, received), bytes) in all.into_iter().zip([2 * third, third, third]) {
        assert!((bytes..bytes + 64).contains(&received), "{received} for {bytes}");
    }
}

#[test]
fn a_gradient_of_zeros_only_decays_and_a_matrix_may_be_empty() {
    run_on_threads(2, |world| {
        let mesh = world.mesh([("x", 2)])?;
        let ones = |shape: [usize; 2]| mesh.place([Shard(0)]).ones(shape, DType::F32);
        let mut model = [ones([3, 2])?, ones([0, 2])?, ones([1, 1])?];
        let zeros = |it: &Tensor| mesh.place([Partial]).zeros(it.shape(), DType::F32);
        let (gradients, mut muon) =
            (model.each_ref().map(|it| zeros(it).unwrap()), Muon::default());
        muon.init(&optim::parameters(&model))?;
        optim::step(&mut muon, &mut model, gradients, 0.5, None)?;
        assert_eq!(model[0].to_vec::<f32>()?, [0.95; 6]);
        assert_eq!(model[2].to_vec::<f32>()?, [0.95]);
        Ok(())
    })
    .unwrap();
}
