//! One suite for every communicator.

use std::ops::Range;

use oarlock_core::spmd::{Combine, Communicator};
use oarlock_core::{ErrorKind, Result, World};
use oarlock_kernels::{Array, DType, Device, Element, Scalar, bf16, with_element};

use crate::harness::{here, in_processes, on_every_backend};

/// Elements of `f32` that take several packets on every back end, the last of them short.
const LONG: usize = 600_011;

#[test]
fn every_collective_gives_the_right_elements() {
    on_every_backend(&[1, 2, 3, 4, 6], |world| {
        every_collective(&world).and_then(|()| floats_add_in_rank_order(&world))
    });
}

#[test]
fn a_message_may_pass_two_gibibytes() {
    in_processes(&[2], |world| {
        let group = world.communicator();
        // A prime period shows any part that lands in the wrong place.
        let pattern =
            |factor| (0..251 << 12).map(|i| ((i % 251) * factor) as u8).collect::<Vec<_>>();
        let (once, twice) = (pattern(1), pattern(2));
        let mut data = Array::scratch(world.device(), DType::U8, &[(1 << 31) + 4099])?;
        if world.rank() == 0 {
            for chunk in data.host_bytes_mut()?.chunks_mut(once.len()) {
                chunk.copy_from_slice(&once[..chunk.len()]);
            }
        }
        let data = group.all_reduce(group.broadcast(data, 0, here())?, Combine::Sum, here())?;
        assert!(data.host_bytes()?.chunks(twice.len()).all(|chunk| twice.starts_with(chunk)));
        Ok(())
    });
}

#[test]
fn many_more_ranks_than_cores_keep_step() {
    let totals = oarlock_dist::run_on_threads(12, |world| {
        let mut total = Array::from_slice(world.device(), &[world.rank() as i64], &[1])?;
        for _ in 0..300 {
            total = world.communicator().all_reduce(total, Combine::Sum, here())?;
            total = Array::from_slice(world.device(), &[total.to_vec::<i64>()?[0] % 1009], &[1])?;
        }
        Ok(total.to_vec::<i64>()?[0])
    });
    assert_eq!(totals.unwrap(), [(1..300).fold(66, |total, _| total * 12 % 1009); 12]);
}

pub fn every_collective(world: &World) -> Result<()> {
    let group = &**world.communicator();
    for &dtype in DType::ALL {
        for length in [0, 1, 5, 1031] {
            Suite { group, device: world.device(), dtype, length }.run()?;
        }
    }
    // Long enough for an all-reduce in two steps, and in pieces that the ranks do not divide.
    for (dtype, length) in [(DType::BF16, 20_011), (DType::F64, 5003), (DType::F32, LONG)] {
        Suite { group, device: world.device(), dtype, length }.run()?;
    }
    sub_groups(world)?;
    special_values(world)?;
    bad_arguments_leave_the_group_usable(world)
}

struct Suite<'a> {
    group: &'a dyn Communicator,
    device: &'a Device,
    dtype: DType,
    length: usize,
}

/// Elements repeat after this many, a prime, so that long vectors are cheap to make.
const PERIOD: usize = 1009;

/// Small enough for every dtype to hold a sum of six exactly. Often zero, for `bool`.
fn value(source: usize, index: usize) -> i64 {
    ((index % PERIOD * (2 * source + 7) + source * 13) % 61).saturating_sub(20) as i64
}

impl Suite<'_> {
    fn run(&self) -> Result<()> {
        let Suite { group, dtype, length, .. } = *self;
        let (me, ranks) = (group.rank(), group.size());
        let own = |source, range| self.vector(range, |index| value(source, index));
        let folded = |combine, range| {
            self.vector(range, |index| {
                let values = (0..ranks).map(|rank| value(rank, index));
                match combine {
                    Combine::Sum => values.sum(),
                    Combine::Max => values.max().unwrap(),
                    Combine::Min => values.min().unwrap(),
                }
            })
        };
        let mine = own(me, 0..length);
        group.barrier(here())?;

        for root in [0, ranks - 1] {
            self.check(
                "broadcast",
                &group.broadcast(mine.clone(), root, here())?,
                own(root, 0..length),
            );
        }
        for combine in [Combine::Sum, Combine::Max, Combine::Min] {
            if (dtype, combine) != (DType::Bool, Combine::Sum) {
                let result = group.all_reduce(mine.clone(), combine, here())?;
                self.check("all-reduce", &result, folded(combine, 0..length));
            }
        }
        self.check("a shared input", &mine, own(me, 0..length));

        // Each piece is longer than the last, but for rank 1's of several, which is empty.
        let edge = |rank: usize| {
            length * (if rank == 2 && ranks > 2 { 1 } else { rank }).pow(2) / ranks.pow(2)
        };
        let piece = |rank| edge(rank)..edge(rank + 1);
        let counts: Vec<usize> = (0..ranks).map(|rank| piece(rank).len()).collect();
        if dtype != DType::Bool {
            let result = group.reduce_scatter(&mine, &counts, here())?;
            self.check("reduce-scatter", &result, folded(Combine::Sum, piece(me)));
        }
        let even = |rank: usize| rank * (length / ranks)..(rank + 1) * (length / ranks);
        let (whole, shares) = (mine.narrow(0, 0..even(ranks).start)?, vec![length / ranks; ranks]);
        if dtype != DType::Bool {
            let result = group.reduce_scatter(&whole, &shares, here())?;
            self.check("even reduce-scatter", &result, folded(Combine::Sum, even(me)));
        }
        let gathered = group.all_gather(&mine.narrow(0, even(me))?, &shares, here())?;
        for rank in 0..ranks {
            self.check("even all-gather", &gathered.narrow(0, even(rank))?, own(rank, even(rank)));
        }
        let gathered = group.all_gather(&mine.narrow(0, piece(me))?, &counts, here())?;
        assert_eq!(gathered.len(), length);
        for rank in 0..ranks {
            self.check("all-gather", &gathered.narrow(0, piece(rank))?, own(rank, piece(rank)));
        }

        let between = |from: usize, to: usize| piece((from + 2 * to) % ranks);
        let pieces: Vec<Array> = (0..ranks).map(|to| own(me, between(me, to))).collect();
        let counts: Vec<usize> = (0..ranks).map(|from| between(from, me).len()).collect();
        let received = group.all_to_all(&pieces, &counts, here())?;
        assert_eq!(received.len(), ranks);
        for (from, array) in received.iter().enumerate() {
            self.check("all-to-all", array, own(from, between(from, me)));
        }

        // A ring that the last of several ranks stays out of, with two messages on each edge.
        let ring = if ranks > 2 { ranks - 1 } else { ranks };
        if ring > 1 && me < ring {
            let (next, last) = ((me + 1) % ring, (me + ring - 1) % ring);
            let sends = [(next, mine), (next, own(me, 2..5))];
            let received = group.exchange(dtype, &sends, &[(last, length), (last, 3)], here())?;
            self.check("exchange", &received[0], own(last, 0..length));
            self.check("exchange", &received[1], own(last, 2..5));
        }
        Ok(())
    }

    fn vector(&self, range: Range<usize>, value: impl Fn(usize) -> i64) -> Array {
        let period = range.clone().take(PERIOD).map(|index| Scalar::Int(value(index)));
        with_element!(self.dtype, T => {
            let period: Vec<T> = period.map(T::from_scalar).collect();
            let values = period.repeat(range.len().div_ceil(PERIOD));
            Array::from_slice(self.device, &values[..range.len()], &[range.len()]).unwrap()
        })
    }

    #[track_caller]
    fn check(&self, what: &str, actual: &Array, expected: Array) {
        let (me, ranks) = (self.group.rank(), self.group.size());
        assert!(
            (actual.dtype(), actual.shape()) == (expected.dtype(), expected.shape())
                && are_equal(actual, &expected).unwrap(),
            "{what} gave rank {me} of {ranks} a wrong {actual:?}, in place of {expected:?}"
        );
    }
}

fn are_equal(a: &Array, b: &Array) -> Result<bool> {
    if a.device().is_host() {
        return Ok(a.host_bytes()? == b.host_bytes()?);
    }
    with_element!(a.dtype(), T => Ok(a.to_vec::<T>()? == b.to_vec::<T>()?))
}

/// Odd and even ranks in reverse order, and groups within those, between uses of the whole.
fn sub_groups(world: &World) -> Result<()> {
    let (all, me) = (world.communicator(), world.rank());
    let ranks_of = |group: &dyn Communicator| {
        let mine = Array::from_slice(world.device(), &[me as i64], &[1])?;
        let ranks = group.all_gather(&mine, &vec![1; group.size()], here())?.to_vec::<i64>()?;
        Result::<Vec<usize>>::Ok(ranks.into_iter().map(|rank| rank as usize).collect())
    };
    let mut members: Vec<usize> =
        (0..world.size()).rev().filter(|rank| rank % 2 == me % 2).collect();
    for _ in 0..1000 {
        all.split(&members, here())?;
    }
    let half = all.split(&members, here())?;
    assert_eq!((ranks_of(&*half)?, members[half.rank()]), (members.clone(), me));
    Suite { group: &*half, device: world.device(), dtype: DType::I32, length: 1031 }.run()?;
    assert_eq!(ranks_of(&**all)?, Vec::from_iter(0..world.size()));
    members.reverse();
    assert_eq!(ranks_of(&*half.split(&Vec::from_iter((0..half.size()).rev()), here())?)?, members);
    Ok(())
}

fn all_reduce<T: Element>(world: &World, values: &[T], combine: Combine) -> Result<Vec<T>> {
    let data = Array::from_slice(world.device(), values, &[values.len()])?;
    let address = data.address();
    let result = world.communicator().all_reduce(data, combine, here())?;
    assert_eq!(result.address(), address, "an array that nothing shares is reduced in place");
    Ok(result.to_vec()?)
}

fn special_values(world: &World) -> Result<()> {
    let (me, ranks) = (world.rank(), world.size());
    let one_nan: Vec<f32> =
        (0..ranks).map(|rank| if rank == me { f32::NAN } else { 1.0 }).collect();
    for combine in [Combine::Max, Combine::Min] {
        assert!(all_reduce(world, &one_nan, combine)?.iter().all(|value| value.is_nan()));
    }
    assert_eq!(
        all_reduce(world, &[i64::MAX], Combine::Sum)?,
        [i64::MAX.wrapping_mul(ranks as i64)]
    );
    assert_eq!(all_reduce(world, &[-(me as i32)], Combine::Min)?, [1 - ranks as i32]);
    Ok(())
}

/// On one host, this gives the same bits on every rank, run and back end of the CPU.
pub fn floats_add_in_rank_order(world: &World) -> Result<()> {
    let term = |rank: usize, index: usize| ((index * 4 + rank) as f32).sin() * 1e3;
    for length in [100, 20_011] {
        let mine: Vec<f32> = (0..length).map(|index| term(world.rank(), index)).collect();
        let sum = |index| (0..world.size()).map(|rank| term(rank, index)).sum::<f32>();
        assert!(all_reduce(world, &mine, Combine::Sum)? == Vec::from_iter((0..length).map(sum)));
    }
    // Rounding after each addition would lose every one of the ones.
    let term = bf16::from_f32(if world.rank() == 0 { 256.0 } else { 1.0 });
    let sum = bf16::from_f32(255.0 + world.size() as f32);
    assert_eq!(all_reduce(world, &[term], Combine::Sum)?, [sum]);
    Ok(())
}

fn bad_arguments_leave_the_group_usable(world: &World) -> Result<()> {
    let (group, me, ranks) = (world.communicator(), world.rank(), world.size());
    let flags = Array::from_slice(world.device(), &[true, false], &[2])?;
    let errors = [
        group.all_reduce(flags.clone(), Combine::Sum, here()).err(),
        group.broadcast(flags.clone(), ranks, here()).err(),
        group.all_gather(&flags, &vec![3; ranks], here()).err(),
        group.all_gather(&flags, &vec![2; ranks + 1], here()).err(),
        group.reduce_scatter(&flags.cast(DType::F32)?, &vec![usize::MAX; ranks], here()).err(),
        group.all_to_all(&[], &[], here()).err(),
        group.exchange(DType::Bool, &[(me, flags)], &[], here()).err(),
        group.exchange(DType::Bool, &[], &[(ranks, 1)], here()).err(),
        group.split(&[], here()).err(),
        group.split(&[me, me], here()).err(),
        group.split(&[me, ranks], here()).err(),
    ];
    assert_eq!(errors.map(|error| error.map(|error| error.kind())), [Some(ErrorKind::Invalid); 11]);
    group.barrier(here())
}
