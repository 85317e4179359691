//! Tensor arrays, alone and in loops.

use oarlock::{DType, Result, Tensor, TensorArray, cond, grad, while_loop};

use super::check::{check, check_fails, counter, float, floats, int, ints};

fn array_of(items: &[&Tensor]) -> Result<TensorArray> {
    let mut array = TensorArray::new(items[0].mesh(), items[0].dtype());
    items.iter().try_for_each(|item| array.push(item))?;
    Ok(array)
}

#[test]
fn writing_past_the_end_grows_the_array() {
    check(
        [ints([10], [0]).of(DType::I32), ints([1], [10])],
        |[item, index]| {
            let mut array = TensorArray::new(item.mesh(), DType::I32);
            let before = array.clone();
            array.write(&index, &item)?;
            Ok((before.length()?, array.length()?, array.read(index)?))
        },
        &[int(0), int(11), ints([10], [0]).of(DType::I32)],
    );
}

#[test]
fn a_loop_appends_and_the_items_are_joined() {
    check(
        [floats([2, 3], 0..6), int(3).of(DType::I32)],
        |[x, count]| {
            let append = |(i, mut array): (Tensor, TensorArray)| {
                array.write(array.length()?, &x)?;
                Ok(((i + 1)?, array))
            };
            let first = ((&count * 0)?, TensorArray::new(x.mesh(), DType::F64));
            let (_, array) = while_loop(first, |(i, _)| i.lt(&count), append)?;
            Ok((array.length()?, array.read(0)?, array.concat(1)?, array.stack(0)?))
        },
        &[
            int(3),
            floats([2, 3], 0..6),
            floats([2, 9], [[0, 1, 2].repeat(3), [3, 4, 5].repeat(3)].concat()),
            floats([3, 2, 3], 0..6),
        ],
    );
}

#[test]
fn slices_clamp_their_bounds_and_pass_gradients_to_their_items() {
    let slices = [
        (0, 1, 0..1),
        (0, -1, 0..2),
        (0, 1 << 31, 0..3),
        (-2, i64::MAX, 1..3),
        (i64::MIN, 2, 0..2),
    ];
    for (start, stop, kept) in slices {
        let gradient = |item| floats([2], [u8::from(kept.contains(&item))]);
        let stacked = floats([kept.len(), 2], 2 * kept.start..2 * kept.end);
        check(
            [floats([2], [0, 1]), floats([2], [2, 3]), floats([2], [4, 5]), int(0)],
            |[a, b, c, zero]| {
                let stacked = array_of(&[&a, &b, &c])?.slice(start, (zero + stop)?)?.stack(0)?;
                Ok((grad(&stacked.sum_all()?, [&a, &b, &c])?, stacked))
            },
            &[gradient(0), gradient(1), gradient(2), stacked],
        );
    }
}

#[test]
fn pop_takes_out_any_item() {
    for (index, item, rest, gradient) in
        [(0, 2, [4, 8], 26), (1, 4, [2, 8], 53), (-1, 8, [2, 4], 125), (-3, 2, [4, 8], 26)]
    {
        check(
            [floats([1], [2]), int(index)],
            |[x, index]| {
                let mut powers = array_of(&[&x, &x.pow(2)?, &x.pow(3)?])?;
                let (item, rest) = (powers.pop(index)?, powers.concat(0)?);
                Ok((grad(&(&item * 10 + &rest.sum_all()?)?, [&x])?, item, rest))
            },
            &[floats([1], [gradient]), floats([1], [item]), floats([2], rest)],
        );
    }
}

#[test]
fn a_loop_copies_the_tail_of_one_array_to_a_slice_of_it() {
    check(
        [floats([1], [1]), floats([2], [2, 3]), floats([3], [4, 5, 6]), int(1)],
        |[a, b, c, skipped]| {
            let all = array_of(&[&a, &b, &c, &a])?;
            let copy = |(i, mut kept): (Tensor, TensorArray)| {
                kept.push(&all.read(&i)?)?;
                Ok(((i + 1)?, kept))
            };
            let first = ((&skipped + 1)?, all.slice(0, &skipped)?);
            while_loop(first, |(i, _)| i.lt(all.length()), copy)?.1.concat(0)
        },
        &[floats([5], [1, 4, 5, 6, 1])],
    );
}

#[test]
fn an_overwritten_item_has_a_gradient_only_where_it_was_read() {
    check(
        [float(2), float(3)],
        |[a, b]| {
            let mut array = array_of(&[&a, &a])?;
            array.write(0, &(array.read(0)? * &b)?)?;
            array.write(1, &b)?;
            grad(&array.stack(0)?.sum_all()?, [&a, &b])
        },
        &[float(3), float(3)],
    );
}

#[test]
fn nested_loops_read_and_write_one_array_with_a_gradient() {
    check(
        [floats([10], 0..10), floats([10], [2]), floats([10], [5]), floats([10], [1])],
        |[d0, d1, d2, x]| {
            let data = array_of(&[&d0, &d1, &d2])?;
            let step = |(i, mut memory): (Tensor, TensorArray)| {
                let next = (&i + 1)?;
                memory.write(&next, &(data.read(&i)? + memory.read(&i) + &x)?)?;
                Ok((next, memory))
            };
            let outer = |(i, j, memory): (Tensor, Tensor, TensorArray)| {
                let (i, memory) = step((i, memory))?;
                let (j, memory) = while_loop((j, memory), |(j, _)| j.lt(3), step)?;
                Ok((i, j, memory))
            };
            let first = (counter(&x, 0)?, counter(&x, 1)?, array_of(&[&(&d0 * 0)?])?);
            let (_, j, memory) = while_loop(first, |(i, ..)| i.lt(1), outer)?;
            let sum = memory.read(j)?;
            Ok((grad(&sum.mean_all()?, [&x])?, sum))
        },
        &[floats([10], [0.3]), floats([10], 10..20)],
    );
}

#[test]
fn a_body_may_read_what_only_earlier_iterations_have_written() {
    check(
        [floats([2], [2, 3])],
        |[x]| {
            let body = |(i, mut powers): (Tensor, TensorArray)| {
                let next = cond(&i.gt(0)?, || powers.read((&i - 1)?)? * &x, || Ok(x.clone()))?;
                // An inner loop has no iterations while the array is empty.
                let add = |(j, sum): (Tensor, Tensor)| Ok(((&j + 1)?, (sum + powers.read(j))?));
                let (_, sum) = while_loop((counter(&x, 0)?, next), |(j, _)| j.lt(&i), add)?;
                powers.push(&sum)?;
                Ok(((i + 1)?, powers))
            };
            let first = (counter(&x, 0)?, TensorArray::new(x.mesh(), DType::F64));
            let last = while_loop(first, |(i, _)| i.lt(3), body)?.1.read(2)?;
            Ok((grad(&last.sum_all()?, [&x])?, last))
        },
        // The items are x, x² + x, and x³ + 2x² + 2x.
        &[floats([2], [22, 41]), floats([2], [20, 51])],
    );
}

#[test]
fn a_missing_slot_is_an_error() {
    let inputs = || [floats([2], [1]), int(2)];
    let gapped = |[x, index]: [Tensor; 2]| {
        let mut array = array_of(&[&x])?;
        array.write(index, &x).map(|()| array)
    };
    check_fails(inputs(), |it| gapped(it)?.read(1), &["read: slot 1 was never written"]);
    check_fails(inputs(), |it| gapped(it)?.stack(0), &["stack: slot 1 was never written"]);
    check_fails(inputs(), |it| gapped(it)?.read(3), &["index 3 is out of range for 3 slots"]);
    check_fails(inputs(), |it| gapped(it)?.read(-1), &["index -1 is out of range"]);
    check_fails(inputs(), |it| gapped(it)?.slice(1, 1)?.pop(-1), &["out of range for 0 slots"]);
    check_fails(inputs(), |it| gapped(it)?.slice(2, 1)?.concat(0), &["no tensors to join"]);
}

#[test]
fn a_bad_index_or_item_is_an_error() {
    let write = |[index, item]: [Tensor; 2]| {
        let mut array = TensorArray::new(item.mesh(), DType::F64);
        array.write(index, &item)?;
        array.length()
    };
    check_fails([int(-1), float(1)], write, &["no array has a slot -1"]);
    check_fails([float(0), float(1)], write, &["expected one integer, not f64[]"]);
    check_fails([int(0), int(1)], write, &["an array of f64 cannot hold i64[]"]);
}
