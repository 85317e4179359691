//! The numbers, strings and keys of a tree.

use std::collections::BTreeMap;
use std::path::Path;

use oarlock::optim::AdamW;
use oarlock::{Checkpoint, Checkpoints, DType, Key, Mesh, Ragged, Result, Tensor, Tree};
use tempfile::TempDir;

use super::assert_says;
use crate::support::{counting, on_mesh};

#[derive(Clone, Tree)]
struct State {
    optimizer: AdamW,
    texts: Ragged,
    keys: [Key; 2],
    rows_seen: u64,
    best: Option<f32>,
    history: Vec<(usize, f64)>,
    names: BTreeMap<u32, (String, &'static str, DType, bool)>,
    #[tree(skip)]
    skipped: u8,
}

fn state(mesh: &Mesh, is_trained: bool) -> Result<State> {
    let values = counting(&mesh.replicated(), [3], 0)?;
    let mut state = State {
        optimizer: AdamW::new(&values)?,
        texts: Ragged::new(&values, if is_trained { vec![1, 2] } else { vec![3] })?,
        keys: [Key::new(0); 2],
        rows_seen: 0,
        best: None,
        history: Vec::new(),
        names: BTreeMap::from([(7, (String::new(), "", DType::F32, false))]),
        skipped: is_trained.into(),
    };
    if is_trained {
        state.keys = [Key::new(0).at(5), Key::new(1).varied(&mesh.replicated().scalar(3i64)?)?];
        (state.rows_seen, state.best) = (u64::MAX, Some(0.1));
        state.history = vec![(1, f64::NEG_INFINITY), (2, -0.0), (3, 5e-324)];
        state.names.insert(7, ("a \"b\"\n".into(), "c", DType::BF16, true));
    }
    Ok(state)
}

fn saved<T: Tree>(ranks: usize, tree: impl Fn(&Mesh) -> Result<T> + Sync) -> TempDir {
    let folder = TempDir::new().unwrap();
    on_mesh(&[ranks], |mesh| {
        let mut checkpoints = Checkpoints::open(mesh.world(), &folder)?;
        checkpoints.save(1, &tree(mesh)?, &())?;
        checkpoints.wait()
    });
    folder
}

fn resumed<T: Tree>(mesh: &Mesh, folder: &TempDir, mut tree: T) -> Result<T> {
    Checkpoints::open(mesh.world(), folder)?.resume(&mut tree).map(|_| tree)
}

#[test]
fn all_that_are_not_skipped_come_back_exactly() {
    let folder = saved(2, |mesh| state(mesh, true));
    on_mesh(&[3], |mesh| {
        let got = resumed(mesh, &folder, state(mesh, false)?)?;
        assert_eq!(got.difference(&State { skipped: 0, ..state(mesh, true)? }, ""), None);
        assert!(got.history[1].1.is_sign_negative());

        let mut part = (state(mesh, false)?.optimizer, None::<f32>);
        part.0.clip = Some(2.0);
        let checkpoint = Checkpoint::open(mesh.world(), &folder)?;
        checkpoint.load("optimizer", &mut part.0)?;
        checkpoint.load("best", &mut part.1)?;
        assert_eq!((part.0.clip, part.1), (Some(2.0), Some(0.1)));
        Ok(())
    });
}

#[test]
fn those_that_do_not_fit_are_named() {
    let map = |names: &[&'static str]| BTreeMap::from_iter(names.iter().map(|&name| (name, -1.5)));
    let folder = saved(1, |_| Ok(map(&["a", "b"])));
    on_mesh(&[2], |mesh| {
        assert_says(resumed(mesh, &folder, map(&["a"])), "it also has `b`");
        assert_says(resumed(mesh, &folder, map(&["a", "b", "c"])), "it has no `c`");
        let counts = BTreeMap::from([("a", 0u64), ("b", 0)]);
        assert_says(
            resumed(mesh, &folder, counts),
            r#"its `a` is "-1.5", which is of another type"#,
        );
        Ok(())
    });
}

#[test]
fn each_rank_gets_its_own_back_or_is_told() {
    let folder = saved(2, |mesh| Ok(vec![mesh.world().rank(); 1]));
    on_mesh(&[2], |mesh| {
        assert_eq!(resumed(mesh, &folder, Vec::<usize>::new())?, [mesh.world().rank()]);
        Ok(())
    });
    on_mesh(&[3], |mesh| {
        assert_says(resumed(mesh, &folder, vec![0usize]), "differs among the 2 ranks");
        Ok(())
    });
}

#[test]
fn a_checkpoint_from_before_they_were_stored_leaves_them_alone() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/checkpoint-v1/run");
    on_mesh(&[1], |mesh| {
        #[derive(Clone, Tree)]
        struct Norm {
            weight: Tensor,
            bias: Tensor,
            count: u32,
        }
        let zeros = mesh.replicated().zeros([4], DType::F32)?;
        let mut norm = Norm { weight: zeros.clone(), bias: zeros, count: 9 };
        Checkpoint::open(mesh.world(), &path)?.load("model.ln_f", &mut norm)?;
        assert!(norm.count == 9 && norm.weight.to_vec::<f32>()?[0] > 0.5);
        Ok(())
    });
}
