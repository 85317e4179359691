use std::cell::{Cell, RefCell};

use super::*;

const MIB: usize = 1 << 20;

/// Counts calls. Its segments touch, as the real driver's may.
#[derive(Default)]
struct Counter {
    segments: RefCell<BTreeMap<usize, usize>>,
    next_address: Cell<usize>,
    allocations: Cell<usize>,
    most_held: Cell<usize>,
    capacity: Option<usize>,
    awaited: Cell<u64>,
}

impl Driver for Counter {
    fn allocate(&self, bytes: usize) -> Result<Option<usize>> {
        let held = self.segments.borrow().values().sum::<usize>() + bytes;
        if self.capacity.is_some_and(|capacity| held > capacity) {
            return Ok(None);
        }
        let address = self.next_address.replace(self.next_address.get() + bytes);
        self.segments.borrow_mut().insert(address, bytes);
        self.allocations.update(|count| count + 1);
        self.most_held.update(|most| most.max(held));
        Ok(Some(address))
    }

    unsafe fn free(&self, address: usize) -> Result<()> {
        self.segments.borrow_mut().remove(&address).unwrap();
        Ok(())
    }

    fn last_awaited(&self) -> u64 {
        self.awaited.get()
    }

    fn await_transfer(&self, number: u64) {
        self.awaited.update(|last| last.max(number));
    }
}

/// A pool, with a check that each buffer is within one segment and overlaps nothing in use.
#[derive(Default)]
struct Checked {
    pool: Pool,
    driver: Counter,
    /// The size at each address, and the last transfer to use it once it is released.
    used: BTreeMap<usize, (usize, Option<u64>)>,
}

impl Checked {
    fn take(&mut self, bytes: usize) -> usize {
        let address = self.pool.take(bytes, &self.driver).unwrap().expect("there is room");
        let awaited = self.driver.last_awaited();
        self.used.retain(|_, (_, transfer)| transfer.is_none_or(|number| number > awaited));
        let before = self.used.range(..address + bytes).next_back();
        assert!(before.is_none_or(|(start, (size, _))| start + size <= address));
        let segments = self.driver.segments.borrow();
        let (start, size) = segments.range(..=address).next_back().unwrap();
        assert!(address + bytes <= start + size && address.is_multiple_of(ALIGNMENT));
        self.used.insert(address, (bytes, None));
        address
    }

    fn release(&mut self, address: usize, transfer: u64) {
        let (bytes, last) = self.used.get_mut(&address).unwrap();
        *last = Some(transfer);
        self.pool.give_back(address, *bytes, transfer);
    }

    /// Returns how often the driver was asked for memory.
    fn run(&mut self, plan: &MemoryPlan, body: impl FnOnce(&mut Checked)) -> usize {
        let before = self.driver.allocations.get();
        assert!(self.pool.begin_run(plan, &self.driver).unwrap());
        body(self);
        self.pool.end_run(plan);
        self.driver.allocations.get() - before
    }

    /// Layers of drawn sizes, forward and backward. Each gradient is the source of a transfer.
    fn step(&mut self, seed: u64, rows: usize) -> usize {
        let size = |layer: u64, which: u64| {
            let [drawn, ..] = crate::philox(seed, 8 * layer + which);
            rows * (1 + drawn as usize % (MIB >> (4 * (drawn >> 30))))
        };
        let mut kept = Vec::new();
        for layer in 0..40 {
            let scratch = self.take(size(layer, 0));
            kept.push([1, 2, 3].map(|which| self.take(size(layer, which))));
            self.release(scratch, 0);
        }
        let (result, first) = (self.take(8 * MIB), self.driver.last_awaited() + 1);
        for (layer, transfer) in (0..40).rev().zip(first..) {
            let gradient = self.take(size(layer, 4));
            self.release(gradient, transfer);
            kept.pop().unwrap().into_iter().for_each(|address| self.release(address, 0));
        }
        self.driver.await_transfer(first + 39);
        result
    }
}

#[test]
fn blocks_are_split_and_merged_within_a_segment() {
    let mut gpu = Checked::default();
    let whole = [64 * MIB; 2].map(|bytes| gpu.take(bytes));
    whole.into_iter().for_each(|address| gpu.release(address, 0));
    let parts = [16 * MIB; 8].map(|bytes| gpu.take(bytes));
    [1, 3, 0, 2, 7, 4, 5, 6].into_iter().for_each(|part| gpu.release(parts[part], 0));
    let again = gpu.take(64 * MIB);
    assert_eq!(gpu.driver.allocations.get(), 2);
    gpu.release(again, 0);
    gpu.take(128 * MIB);
    assert_eq!(gpu.driver.allocations.get(), 3);
}

#[test]
fn a_repeated_run_allocates_nothing_and_wastes_little() {
    for seed in 0..20 {
        let (mut gpu, plan) = (Checked::default(), MemoryPlan::default());
        let mut result = gpu.take(8 * MIB);
        for step in 1..=5 {
            // Like a batch, it is there for one run.
            let input = gpu.take(5 * MIB);
            let allocations = gpu.run(&plan, |gpu| {
                let old = std::mem::replace(&mut result, gpu.step(seed, 1000));
                gpu.release(old, 0);
            });
            gpu.release(input, 0);
            assert!(step < 3 || allocations == 0, "seed {seed}: {allocations} in step {step}");
        }
        let ratio = gpu.driver.most_held.get() as f64 / gpu.pool.usage.peak_bytes as f64;
        assert!(ratio < 1.03, "seed {seed}: {ratio}");
    }
}

#[test]
fn runs_of_other_sizes_and_other_functions_share_the_arena() {
    let (mut gpu, plans) = (Checked::default(), [(); 2].map(|()| MemoryPlan::default()));
    let mut round = || {
        let run = |(function, rows): (usize, usize)| {
            gpu.run(&plans[function], |gpu| {
                let result = gpu.step(function as u64, rows);
                gpu.release(result, 0);
            })
        };
        [(0, 300), (0, 1000), (1, 200), (0, 3), (0, 900), (1, 500)].map(run)
    };
    assert_ne!(round(), [0; 6]);
    round();
    assert_eq!(round(), [0; 6]);
}

#[test]
fn kernels_wait_for_a_transfer_only_to_keep_the_peak_down() {
    let mut gpu = Checked::default();
    let [source, other] = [1024 * MIB; 2].map(|bytes| gpu.take(bytes));
    gpu.release(source, 1);
    gpu.release(other, 0);
    let second = gpu.take(1024 * MIB);
    gpu.take(100 * MIB);
    gpu.release(second, 2);
    assert_eq!(gpu.driver.last_awaited(), 0);
    assert_eq!(gpu.take(1024 * MIB), source);
    assert_eq!(gpu.driver.last_awaited(), 1);
}

#[test]
fn a_full_gpu_uses_deferred_blocks_and_the_arena() {
    let driver = Counter { capacity: Some(100 * MIB), ..Counter::default() };
    let (mut gpu, plan) = (Checked { driver, ..Checked::default() }, MemoryPlan::default());
    for transfer in 1..=3 {
        gpu.run(&plan, |gpu| {
            let source = gpu.take(90 * MIB);
            gpu.release(source, transfer);
        });
    }
    gpu.take(100 * MIB);
    assert_eq!(gpu.pool.take(1, &gpu.driver).unwrap(), None);
    assert_eq!(gpu.pool.take(isize::MAX as usize, &gpu.driver).unwrap(), None);
}
