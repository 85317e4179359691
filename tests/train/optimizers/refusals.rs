use oarlock::optim::{self, AdamW, Groups, Matrix, Muon, Optimizer, Rates, Sgd, Tensors};
use oarlock::{Result, Tree, run_on_threads};

use super::cases::{self, Adagrad, CASES, placed, read, start};

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, cause: &str) {
    let error = outcome.expect_err(cause);
    assert!(error.message().contains(cause), "expected `{cause}` in: {error}");
}

#[test]
fn settings_that_would_be_ignored_or_misread_are_refused_by_name() {
    let plain = || Groups::new(AdamW::default());
    let mut restless = Muon::default();
    restless.momentum = f64::NAN;
    let reading = |pattern, matrix| Muon::default().matrix([pattern], matrix);
    let cases = [
        (plain().rate(["hea"], 2.0), "no trainable parameter's path matches `hea`"),
        (plain().weight_decay(["*.up.bias"], 0.0), "matches `*.up.bias`"),
        (plain().optimizer(["head", "tail"], Sgd::default()), "matches `tail`"),
        (plain().rate(["blocks"], 2.0).rate(["blocks.1"], 3.0), "`blocks.1` has no effect"),
        (plain().rate(["head"], -1.0), "the rate of `head` is -1"),
        (plain().weight_decay(["head"], f64::NAN), "the weight decay of `head` is NaN"),
        (Groups::new(Adagrad::default()).weight_decay(["head"], 0.1), "`head.bias` is given a"),
        (Groups::new(Muon::default()), "`blocks.0.up.bias` has the shape [7]"),
        (plain().optimizer(["heads"], Muon::default()), "`heads.in` has the shape [4, 3, 2]"),
        (
            plain().optimizer(["heads"], reading("**", Matrix::RowsFirst(3))),
            "RowsFirst(3) does not",
        ),
        (plain().optimizer(["heads"], reading("head", Matrix::RowsFirst(1))), "matches `head`"),
        (plain().optimizer(["head.weight"], restless), "the momentum is NaN"),
    ];
    run_on_threads(1, |world| {
        let model = placed(&cases::plan(&world, "data")?, 0)?;
        cases.iter().for_each(|(groups, cause)| assert_refused(groups.clone().init(&model), cause));
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_step_with_wrong_gradients_leaves_the_model_as_it_was() {
    run_on_threads(2, |world| {
        let plan = cases::plan(&world, "fsdp")?;
        for case in &CASES[..4] {
            let mut state = start(&plan, case)?;
            let before = read(&state)?;
            for (path, cause) in [("heads.out", "but has the gradient"), ("x", "is no float")] {
                let mut gradients = placed(&plan, 1)?;
                gradients.insert(path.into(), gradients["head.weight"].clone());
                assert_refused(
                    optim::step(&mut state.1, &mut state.0, gradients, 0.1, None),
                    cause,
                );
            }
            let mut new = cases::optimizer(case);
            let outcome = optim::step(&mut new, &mut state.0, placed(&plan, 1)?, 0.1, None);
            assert_refused(outcome, "the optimizer was not made for `blocks.0.");
            assert!(read(&state)? == before, "{case}");
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn state_that_a_skipped_step_could_not_take_back_is_refused() {
    #[derive(Clone, Default, Tree)]
    struct Counting {
        steps: u64,
    }

    impl Optimizer for Counting {
        fn init(&mut self, _: &Tensors) -> Result<()> {
            Ok(())
        }

        fn update(&mut self, _: &mut Tensors, _: Tensors, _: &Rates) -> Result<()> {
            self.steps += 1;
            Ok(())
        }
    }

    run_on_threads(1, |world| {
        let mut model = placed(&cases::plan(&world, "data")?, 0)?;
        let gradients = model.clone();
        let outcome = optim::step(&mut Counting::default(), &mut model, gradients, 0.1, None);
        assert_refused(outcome, "at `steps`");
        Ok(())
    })
    .unwrap();
}
