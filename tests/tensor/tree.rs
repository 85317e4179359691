use std::collections::BTreeMap;

use oarlock::{Shard, Tensor, Tree, value_and_grad};

use crate::support::{assert_fails, counting, on_mesh, values};

#[derive(Clone, Tree)]
struct Layer {
    weight: Tensor,
    bias: Option<Tensor>,
    #[tree(skip)]
    scale: f64,
}

#[derive(Clone, Tree)]
struct Pair<T>(T, T);

#[derive(Clone, Tree)]
struct Model {
    layers: Vec<Layer>,
    r#type: BTreeMap<&'static str, Pair<Tensor>>,
}

#[test]
fn a_derived_tree_has_paths_and_gradients_of_its_own_shape() {
    on_mesh(&[2], |mesh| {
        let x = counting(&mesh.place([Shard(0)]), [3], 1)?;
        let layer = |bias, scale| Layer { weight: x.clone(), bias, scale };
        let model = Model {
            layers: vec![layer(None, 2.0), layer(Some(x.clone()), 3.0)],
            r#type: [("tied", Pair(x.clone(), x.clone()))].into(),
        };
        let paths = Vec::from_iter(model.leaves().into_iter().map(|(path, _)| path));
        let wanted =
            ["layers.0.weight", "layers.1.weight", "layers.1.bias", "type.tied.0", "type.tied.1"];
        assert_eq!(paths, wanted);

        let (loss, gradients) = value_and_grad(&model, |Model { layers, r#type }| {
            ((&layers[1].weight * layers[1].scale)? * &r#type["tied"].1)?.sum_all()
        })?;
        assert_eq!((loss.item::<f64>()?, gradients.layers[1].scale), (42.0, 3.0));
        for (path, gradient) in gradients.leaves() {
            let used = ["layers.1.weight", "type.tied.1"].contains(&&*path);
            assert_eq!(values(gradient)?, if used { [3.0, 6.0, 9.0] } else { [0.0; 3] }, "{path}");
        }
        Ok(())
    });
}

#[test]
fn two_trees_are_mapped_leaf_by_leaf_if_their_paths_agree() {
    on_mesh(&[2], |mesh| {
        let x = |first| counting(&mesh.place([Shard(0)]), [2], first);
        let own = Layer { weight: x(0)?, bias: Some(x(2)?), scale: 2.0 };
        let other = Layer { weight: x(10)?, bias: Some(x(20)?), scale: 3.0 };
        let mixed =
            own.zip_leaves(&other, |path, a, b| if path == "bias" { a * b } else { a - b })?;
        assert_eq!((values(&mixed.weight)?, mixed.scale), (vec![-10.0; 2], 2.0));
        assert_eq!(values(&mixed.bias.unwrap())?, [40.0, 63.0]);

        let fewer = Layer { bias: None, ..other };
        let add = |_: &str, a: &Tensor, b: &Tensor| a + b;
        assert_fails(own.zip_leaves(&fewer, add).map(drop), &["zip_leaves: ", "`bias`"]);
        assert_fails(fewer.zip_leaves(&own, add).map(drop), &["zip_leaves: ", "`bias`"]);
        Ok(())
    });
}
