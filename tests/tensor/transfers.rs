//! `explain` and strict mode.

use oarlock::{Partial, Replicate, Shard, grad};

use crate::support::{assert_fails, counting, metered, on_mesh, values};

#[test]
fn explain_lists_each_transfer_with_its_line() {
    on_mesh(&[2], |mesh| {
        let x = counting(&mesh.place([Shard(0)]), [4, 3], 0)?;
        let line = line!();
        let program = || {
            let y = x.roll(1, 0)?;
            y.sum(0)?.reshard([Replicate])
        };
        let ((_, table), received) = metered(mesh, || mesh.world().explain(program))?;
        let (roll, reshard) =
            (format!("{}:{}", file!(), line + 2), format!("{}:{}", file!(), line + 3));
        let wanted = [
            "transfer    bytes  tensor     before      after        op       line",
            &format!("exchange    24     f64[4, 3]  [Shard(0)]  [Shard(0)]   roll     {roll}"),
            &format!("all_reduce  24     f64[3]     [Partial]   [Replicate]  reshard  {reshard}"),
            "this rank received 48 bytes",
        ];
        assert_eq!((table.to_string(), received), (wanted.join("\n"), 48));
        Ok(())
    });
}

#[test]
fn the_transfers_of_a_gradient_belong_to_the_line_of_its_op() {
    on_mesh(&[2], |mesh| {
        let x = counting(&mesh.place([Shard(0)]), [4], 0)?.requires_grad();
        let (loss, line) = (x.flip(0)?.sum_of_squares()?, line!());
        let (_, table) = mesh.world().explain(|| grad(&loss, [&x]))?;
        let [transfer] = table.transfers() else { panic!("{table}") };
        assert_eq!(
            (transfer.op, transfer.gradient, transfer.location.line()),
            ("flip", true, line)
        );

        let error = mesh.world().strict(|| grad(&loss, [&x])).unwrap_err();
        assert!(error.message().starts_with("gradient of flip: "), "{error}");
        assert_eq!(error.location().unwrap().line(), line);
        Ok(())
    });
}

#[test]
fn explanations_nest() {
    on_mesh(&[2], |mesh| {
        let (world, x) = (mesh.world(), counting(&mesh.place([Shard(0)]), [4], 0)?);
        let ((_, inner), outer) = world.explain(|| {
            x.flip(0)?;
            world.explain(|| x.roll(1, 0))
        })?;
        assert_eq!((inner.bytes(), outer.bytes()), (8, 24));
        assert!(world.explain(|| x.exp())?.1.transfers().is_empty());
        Ok(())
    });
}

#[test]
fn ranks_with_no_part_in_a_transfer_see_it_and_are_stopped_too() {
    let bytes = on_mesh(&[3], |mesh| {
        // The last rank holds nothing before, and nothing after.
        let (world, x) = (mesh.world(), counting(&mesh.place([Shard(0)]), [4], 0)?);
        assert_fails(world.strict(|| x.roll(1, 0)), &["roll: ", "exchange", "strict", "f64[4]"]);
        world.strict(|| x.roll(4, 0))?;
        let (y, table) = world.explain(|| x.roll(1, 0))?;
        assert_eq!(values(&y)?, [3.0, 0.0, 1.0, 2.0]);
        Ok(Vec::from_iter(table.transfers().iter().map(|transfer| transfer.bytes)))
    });
    assert_eq!(bytes, [[8], [8], [0]]);
}

#[test]
fn strict_mode_stops_ranks_that_could_reshape_in_place() {
    on_mesh(&[4], |mesh| {
        // Cut as 3, 3, 0, 0 and then as 2, 2, 2, 0: the last rank has nothing to do.
        let x = counting(&mesh.place([Shard(0)]), [2, 3], 0)?;
        assert_fails(mesh.world().strict(|| x.reshape(6)), &["reshape: ", "strict"]);
        mesh.world().strict(|| x.reshape([2, 1, 3]))?;
        Ok(())
    });
}

#[test]
fn strict_mode_allows_what_the_program_asks_for() {
    on_mesh(&[2], |mesh| {
        let world = mesh.world();
        let x = counting(&mesh.place([Shard(0)]), [4, 2], 0)?;
        let w = counting(&mesh.replicated(), [2], 1)?.requires_grad();
        world.strict(|| {
            let total = x.sum(0)?;
            assert_eq!(total.placements(), [Partial]);
            assert_fails(total.exp(), &["exp: ", "unrequested"]);
            assert_fails(x.max(0), &["max: ", "all_reduce"]);
            assert_fails(x.matmul(&x.transpose(0, 1)?), &["matmul: ", "unrequested"]);
            total.reshard([Replicate])?.exp()?;

            let y = x.matmul(&w)?;
            let rolled = world.allow_transfers(|| y.roll(1, 0))?;
            let [dw] = grad(&rolled.sum_of_squares()?, [&w])?;
            assert_eq!(values(&dw)?, [384.0, 472.0]);
            assert_fails(y.roll(1, 0), &["roll: "]);
            Ok(())
        })?;
        x.max(0).map(drop)
    });
}
