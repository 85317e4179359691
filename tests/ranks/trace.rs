//! `launch --trace`.

use std::fs;

use oarlock::{DType, Shard};
use serde_json::Value;

use crate::harness::{BACKENDS, as_rank, launch, launch_self, run};

#[test]
fn one_timeline_has_the_kernels_and_transfers_of_every_rank() {
    let line = line!() + 3;
    as_rank(|world| {
        let x = world.mesh([("rows", 2)])?.place([Shard(0)]).ones([4, 3], DType::F32)?;
        x.roll(1, 0)?.exp().map(drop)
    });
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    for backend in BACKENDS {
        let job = run(&mut launch_self(backend, 2, &["--trace", path.to_str().unwrap()]));
        assert_eq!(job.status, Some(0), "{job:#?}");
        let events: Vec<Value> = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        let span = |rank: usize, category: &str, name: &str| {
            let is_it =
                |it: &&Value| it["pid"] == rank && it["cat"] == category && it["name"] == name;
            let [event] = Vec::from_iter(events.iter().filter(is_it))[..] else {
                panic!("{events:#?}")
            };
            let [start, length] = ["ts", "dur"].map(|key| event[key].as_f64().unwrap());
            assert_eq!(
                event["args"]["line"].as_str().unwrap().split(':').nth(1),
                Some(&*line.to_string())
            );
            (start..start + length, &event["args"])
        };
        for rank in 0..2 {
            let (exchange, details) = span(rank, "transfer", "exchange");
            assert_eq!(details["bytes"], 12);
            assert!(exchange.end <= span(rank, "kernel", "exp").0.start);
            // The ranks share a clock: neither has its row before the other has begun to send.
            assert!(span(1 - rank, "transfer", "exchange").0.start <= exchange.end);
        }
    }
}

#[test]
fn a_trace_that_cannot_be_written_is_an_error_before_any_rank_starts() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("absent/trace.json");
    let job = run(launch("shm", 2, &["--trace", path.to_str().unwrap()]).args(["echo", "started"]));
    assert_eq!((job.status, &*job.stdout), (Some(1), ""));
    assert!(job.stderr.contains("cannot write the trace"), "{job:#?}");
}
