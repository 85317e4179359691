//! A tour of placements, which prints what each rank holds.
//!
//! ```text
//! cargo run --release --example placements
//! ```

use std::fmt::Write;

use oarlock::{Replicate, Result, Shard, Tensor, World, concat};

/// The ranks are threads here, so that their pieces can be printed side by side.
fn main() -> Result<()> {
    let ranks = oarlock::run_on_threads(4, tour)?;
    for (index, stop) in ranks[0].iter().enumerate() {
        println!("{}", stop.heading);
        for (rank, stops) in ranks.iter().enumerate() {
            println!("  rank {rank}: {}", stops[index].piece);
        }
        println!();
    }
    Ok(())
}

fn tour(world: World) -> Result<Vec<Stop>> {
    let line = world.mesh([("line", 4)])?;
    let grid = world.mesh([("row", 2), ("column", 2)])?;
    let mut stops = Vec::new();
    let mut show = |title: &str, make: &dyn Fn() -> Result<Tensor>| {
        let (tensor, table) = world.explain(make)?;
        let kinds = Vec::from_iter(table.transfers().iter().map(|transfer| transfer.kind));
        stops.push(Stop::new(title, &tensor, &kinds, table.bytes())?);
        Ok(tensor) as Result<Tensor>
    };

    show("Replicate: every rank holds it all", &|| line.replicated().arange(6))?;
    let x = show("Shard: pieces may be uneven, or empty", &|| line.place([Shard(0)]).arange(6))?;
    let total = show("Partial: the value is the sum of the ranks' terms", &|| x.sum_all())?;
    show("reshard adds the terms up", &|| total.reshard([Replicate]))?;
    show("roll sends only the elements that change owner", &|| x.roll(1, 0))?;
    show("So does concat", &|| concat(&[&x, &(&x + 10)?], 0))?;

    let matrix = show("On a grid, each axis has its own placement", &|| {
        grid.replicated().arange(12)?.reshape([4, 3])?.reshard([Shard(0), Shard(1)])
    })?;
    show("Two axes can cut one dimension", &|| matrix.reshard([Shard(0), Shard(0)]))?;
    show("A product over a sharded dimension is partial, at no cost", &|| {
        matrix.matmul(&grid.replicated().arange(3)?)
    })?;
    Ok(stops)
}

/// One tensor, as one rank sees it.
struct Stop {
    heading: String,
    piece: String,
}

impl Stop {
    fn new(title: &str, tensor: &Tensor, transfers: &[&str], received: u64) -> Result<Stop> {
        let heading = format!("{title}\n  {tensor:?} = {:?}", tensor.to_vec::<i64>()?);
        let mut piece = format!("{:?}", tensor.local_to_vec::<i64>()?);
        if tensor.ndim() > 0 {
            _ = write!(piece, " at {:?}", tensor.local_region());
        }
        if !transfers.is_empty() {
            _ = write!(piece, ", after {received} bytes by {}", transfers.join(" and "));
        }
        Ok(Stop { heading, piece })
    }
}
