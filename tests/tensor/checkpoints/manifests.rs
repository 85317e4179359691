//! Properties of the manifest's reader, on manifests that are damaged at random or with care.

use std::fs::{self, File};
use std::path::PathBuf;

use oarlock::{Checkpoint, Key, Mesh, Result};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{assert_says, saved, state};
use crate::support::on_mesh;

/// A checkpoint whose manifest is replaced again and again.
struct Trial<'a> {
    mesh: &'a Mesh,
    folder: TempDir,
    text: Vec<u8>,
    fields: Value,
}

impl Trial<'_> {
    fn run(body: impl Fn(&Trial) + Sync) {
        on_mesh(&[1], |mesh| {
            let folder = saved(&[1]);
            let text = fs::read(folder.path().join("step-1/manifest.json")).unwrap();
            let mut fields: Value = serde_json::from_slice(&text).unwrap();
            fields.as_object_mut().unwrap().remove("crc32");
            let trial = Trial { mesh, folder, text, fields };
            body(&trial);
            trial.load_sealed(&trial.fields)
        });
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join("step-1/manifest.json")
    }

    /// What loads must have the right values.
    fn load(&self, text: &[u8]) -> Result<()> {
        fs::write(self.path(), text).unwrap();
        let mut tree = state(self.mesh, 0)?;
        Checkpoint::open(self.mesh.world(), &self.folder)?.load("", &mut tree)?;
        for (got, want) in tree.values().zip(state(self.mesh, 1)?.values()) {
            assert_eq!(got.to_vec::<f64>()?, want.to_vec::<f64>()?);
        }
        Ok(())
    }

    /// Gives the manifest the right checksum, so that the checks behind that one are reached.
    fn load_sealed(&self, fields: &Value) -> Result<()> {
        let rest = &fields.to_string()[1..];
        let checksum = crc32fast::hash(rest.as_bytes());
        self.load(format!(r#"{{"crc32":"{checksum:08x}",{rest}"#).as_bytes())
    }

    fn load_with(&self, pointer: &str, value: Value) -> Result<()> {
        let mut fields = self.fields.clone();
        *fields.pointer_mut(pointer).unwrap() = value;
        self.load_sealed(&fields)
    }
}

/// A pointer to every value within `value`.
fn pointers(value: &Value) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(fields) => fields.iter().map(|(name, it)| (name.clone(), it)).collect(),
        Value::Array(items) => items.iter().zip(0..).map(|(it, n)| (n.to_string(), it)).collect(),
        _ => Vec::new(),
    };
    let below = |(name, child)| {
        [String::new()].into_iter().chain(pointers(child)).map(move |rest| format!("/{name}{rest}"))
    };
    children.into_iter().flat_map(below).collect()
}

#[test]
fn random_damage_to_the_text_is_always_an_error() {
    Trial::run(|trial| {
        for seed in 0..3000 {
            let draw =
                |name: &str, count: usize| Key::new(seed).named(name).bits() as usize % count;
            let (mut text, length) = (trial.text.clone(), trial.text.len());
            let (at, from) = (draw("at", length), draw("from", length));
            let span = at..length.min(at + 1 + draw("span", 40));
            let noise = (0..span.len() as u64).map(|index| Key::new(seed).at(index).bits() as u8);
            match draw("kind", 5) {
                0 => text.truncate(at),
                1 => drop(text.drain(span)),
                2 => drop(text.splice(span, noise)),
                3 => drop(text.splice(span, trial.text[from..].iter().copied().take(30))),
                _ => text.insert(at, b"0-9e\"\\[]{},: "[draw("byte", 13)]),
            }
            if text != trial.text {
                assert_says(trial.load(&text), "manifest.json: ");
            }
        }
    });
}

#[test]
fn any_other_value_in_any_field_is_an_error() {
    Trial::run(|trial| {
        let numbers = [0, 1, 2, 3, 8, 1 << 31, 1 << 32, 1 << 61, 1 << 63, u64::MAX - 1, u64::MAX];
        let others = json!([null, true, -1, 0.5, 1e300, "", "I64", "U8", [], {}, [0], [1, 1, 1]]);
        let file = json!("rank-1.safetensors");
        let values = [&numbers.map(Value::from), &others.as_array().unwrap()[..], &[file]].concat();
        let all = pointers(&trial.fields);
        assert!(all.len() > 50);
        for pointer in all.iter().filter(|pointer| *pointer != "/metadata") {
            let old = trial.fields.pointer(pointer).unwrap();
            let nearby = old.as_u64().map(|it| [it + 1, it.wrapping_sub(1)].map(Value::from));
            for new in values.iter().chain(nearby.iter().flatten()).filter(|&new| new != old) {
                assert!(trial.load_with(pointer, new.clone()).is_err(), "{pointer} = {new}");
            }
        }
    });
}

#[test]
fn pieces_must_tile_their_tensor() {
    Trial::run(|trial| {
        // Rows 0 to 3 and 3 to 5 become 0 to 3 and 2 to 4, which are as many elements.
        let overlap = trial.load_with("/tensors/weight/pieces/1/start/0", json!(2));
        assert_says(overlap, "`weight` has pieces that overlap or leave a gap");
    });
}

#[test]
fn a_manifest_cannot_name_a_file_outside_its_directory() {
    Trial::run(|trial| {
        let (name, outside) = ("rank-1.safetensors", trial.folder.path().join("outside"));
        fs::copy(trial.path().with_file_name(name), &outside).unwrap();
        let detour = format!("../step-1/{name}");
        for other in ["../outside", outside.to_str().unwrap(), &detour, "a/", "./a", "..", ".", ""]
        {
            let fields = serde_json::from_str(&trial.fields.to_string().replace(name, other));
            let outcome = trial.load_sealed(&fields.unwrap());
            assert_says(outcome, "is not a file in the checkpoint's directory");
        }
    });
}

#[test]
fn fields_that_are_unknown_are_ignored() {
    Trial::run(|trial| {
        let mut fields = trial.fields.clone();
        fields["tensors"]["bias"]["note"] = json!([1]);
        trial.load_sealed(&fields).unwrap();
    });
}

/// Each would take hours, terabytes or the whole stack of a reader that trusted it.
#[test]
fn huge_and_deep_manifests_cost_no_more_than_their_length() {
    Trial::run(|trial| {
        let piece = |row: usize, shape: [usize; 2]| json!({"start": [row, 0], "shape": shape, "file": "rank-0.safetensors", "offset": 0, "crc32": [0]});
        let tensor =
            |shape: &[usize], pieces| json!({"dtype": "F64", "shape": shape, "pieces": pieces});
        let many = Vec::from_iter((0..50_000).map(|row| piece(row, [1, 3])));
        for (weight, cause) in [
            (tensor(&[50_000, 3], many), "do not fill it"),
            (tensor(&[1 << 40, 3], vec![piece(0, [1 << 40, 3])]), "the wrong number of checksums"),
            (tensor(&[1 << 40, 1 << 40], vec![]), "is too large"),
            (tensor(&[1; 100_000], vec![]), "is too large"),
        ] {
            assert_says(trial.load_with("/tensors/weight", weight), cause);
        }
        let deep = [r#"{"a":"#, &"[".repeat(1 << 20)].concat();
        assert_says(trial.load(deep.as_bytes()), "the manifest is damaged");
        File::create(trial.path()).unwrap().set_len(1 << 36).unwrap();
        assert_says(Checkpoint::open(trial.mesh.world(), &trial.folder), "too many for a manifest");
    });
}
