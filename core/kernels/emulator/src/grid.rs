//! Runs a kernel. Each of a block's threads is a coroutine, which suspends at barriers and shuffles.
//!
//! A warp runs until all of its lanes wait at a barrier, and only then does the next one start. So
//! a missing barrier gives wrong results every time.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

use crate::order::{Access, RACE};

const WARP: usize = 32;
const STACK_BYTES: usize = 128 << 10;

/// Runs one thread of a kernel.
pub(crate) type Entry = unsafe extern "C" fn(*const Thread, *const *const c_void);

/// As in `cuda.hpp`, and the way back to the scheduler.
#[repr(C)]
pub(crate) struct Thread {
    index: [u32; 3],
    block: [u32; 3],
    block_size: [u32; 3],
    grid_size: [u32; 3],
    suspend: unsafe extern "C" fn(&Thread, u32, u32, u32) -> u32,
    rivals: *const Rivals,
    yielder: *const Yielder<u32, State>,
}

/// As in `cuda.hpp`.
#[repr(C)]
struct Rivals {
    accesses: *const Access,
    count: usize,
    has_raced: Cell<bool>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum State {
    Ready { received: u32 },
    AtBarrier,
    AtShuffle { value: u32, mask: u32 },
    Done,
}

struct Lane {
    coroutine: Coroutine<u32, State, (), DefaultStack>,
    state: State,
}

thread_local! {
    static STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

/// Runs every block, unless threads disagree on where to meet, or conflict with `concurrent` work.
pub(crate) unsafe fn run(
    entry: Entry,
    grid_size: [u32; 3],
    block_size: [u32; 3],
    parameters: *const *const c_void,
    concurrent: &[Access],
) -> Result<(), String> {
    let (accesses, count) = (concurrent.as_ptr(), concurrent.len());
    let watch = Rivals { accesses, count, has_raced: Cell::new(false) };
    let rivals = &raw const watch;
    STACKS.with_borrow_mut(|stacks| {
        for block in indices(grid_size) {
            let mut lanes = Vec::new();
            for index in indices(block_size) {
                let stack = stacks.pop().map_or_else(|| DefaultStack::new(STACK_BYTES), Ok);
                let body = move |yielder: &Yielder<u32, State>, _| {
                    let thread =
                        Thread { index, block, block_size, grid_size, suspend, rivals, yielder };
                    // SAFETY: the caller of the launch vouches for the parameters.
                    unsafe { entry(&thread, parameters) }
                };
                let coroutine = Coroutine::with_stack(stack.map_err(|e| e.to_string())?, body);
                lanes.push(Lane { coroutine, state: State::Ready { received: 0 } });
            }
            let outcome = run_block(&mut lanes);
            stacks.extend(lanes.into_iter().map(|mut lane| {
                // SAFETY: neither a kernel nor `body` has anything to drop.
                unsafe { lane.coroutine.force_reset() };
                lane.coroutine.into_stack()
            }));
            outcome.map_err(|why| format!("in block {block:?}, {why}"))?;
        }
        if watch.has_raced.get() { Err(RACE.into()) } else { Ok(()) }
    })
}

fn indices([x, y, z]: [u32; 3]) -> impl Iterator<Item = [u32; 3]> {
    (0..z).flat_map(move |k| (0..y).flat_map(move |j| (0..x).map(move |i| [i, j, k])))
}

fn run_block(lanes: &mut [Lane]) -> Result<(), &'static str> {
    loop {
        lanes.chunks_mut(WARP).try_for_each(run_warp)?;
        match lanes.iter().filter(|lane| lane.state == State::Done).count() {
            0 => lanes.iter_mut().for_each(|lane| lane.state = State::Ready { received: 0 }),
            done if done == lanes.len() => return Ok(()),
            _ => return Err("some threads returned while others waited at a barrier"),
        }
    }
}

/// Returns when each lane is done or at a barrier.
fn run_warp(lanes: &mut [Lane]) -> Result<(), &'static str> {
    loop {
        let mut offers = [None; WARP];
        for (lane, offer) in lanes.iter_mut().zip(&mut offers) {
            if let State::Ready { received } = lane.state {
                lane.state = match lane.coroutine.resume(received) {
                    CoroutineResult::Yield(state) => state,
                    CoroutineResult::Return(()) => State::Done,
                };
            }
            if let State::AtShuffle { value, mask } = lane.state {
                *offer = Some((value, mask as usize));
            }
        }
        if offers.iter().all(Option::is_none) {
            return Ok(());
        }
        for index in 0..WARP {
            let partner = offers[index].and_then(|(_, mask)| *offers.get(index ^ mask)?);
            let (received, _) = partner.ok_or("only part of a warp reached a shuffle")?;
            lanes[index].state = State::Ready { received };
        }
    }
}

unsafe extern "C" fn suspend(thread: &Thread, reason: u32, value: u32, mask: u32) -> u32 {
    let state = if reason == 0 { State::AtBarrier } else { State::AtShuffle { value, mask } };
    // SAFETY: a thread calls this from within its own coroutine.
    unsafe { &*thread.yielder }.suspend(state)
}
