use oarlock_kernels::{Array, DType, Device, Error, MemoryUse, Scalar, philox};

use crate::support::*;

fn filled(device: &Device, bytes: usize, byte: u8) -> Array {
    Array::full(device, DType::U8, &[bytes], Scalar::Int(byte.into())).unwrap()
}

/// Replaces buffers of all sizes at random, checking that each kept its contents.
fn churn(device: &Device, seed: u64) {
    let mut slots: Vec<(Array, Vec<u8>)> = Vec::new();
    for step in 0..300 {
        let [size, shift, slot, _] = philox(seed, step).map(|word| word as usize);
        if slots.len() == 12 {
            let (array, expected) = slots.swap_remove(slot % 12);
            assert!(array.host_bytes().unwrap() == expected);
        }
        let bytes = 1 + ((size % (16 << 20)) >> ((shift % 5) * (shift / 5 % 6)));
        let array = filled(device, bytes, step as u8);
        assert_eq!(array.address() % 64, 0);
        slots.push((array, vec![step as u8; bytes]));
    }
}

#[test]
fn buffers_never_overlap_whichever_thread_asks() {
    let device = &cpu();
    std::thread::scope(|scope| {
        for seed in 0..3 {
            scope.spawn(move || churn(device, seed));
        }
    });
    assert_eq!(device.memory_use().live_bytes, 0);
}

#[test]
fn freed_neighbours_merge_and_use_is_counted() {
    let device = cpu();
    let [first, second, third, _kept] = [(); 4].map(|()| filled(&device, 1 << 16, 0));
    let address = first.address();
    drop((first, third, second));
    assert_eq!(filled(&device, 3 << 16, 0).address(), address);
    let expected =
        MemoryUse { live_bytes: 1 << 16, peak_bytes: 4 << 16, largest_buffer_bytes: 3 << 16 };
    assert_eq!(device.memory_use(), expected);
}

#[test]
#[cfg(target_os = "linux")]
fn holes_give_up_their_pages() {
    const MIB: usize = 1 << 20;
    let device = cpu();
    let pairs = (0..8).map(|_| (filled(&device, 16 * MIB, 1), filled(&device, 8192, 2)));
    let (large, pins): (Vec<_>, Vec<_>) = pairs.unzip();
    let start = large[0].address();
    drop(large);
    let whole = filled(&device, 128 * MIB, 3);
    let span = whole.address() + whole.bytes() - start;
    // SAFETY: `sysconf` has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let mut pages = vec![0u8; span.div_ceil(page)];
    // SAFETY: `pages` has a byte for each page of the span.
    assert_eq!(unsafe { libc::mincore(start as *mut _, span, pages.as_mut_ptr()) }, 0);
    let resident = pages.iter().filter(|&flags| flags & 1 == 1).count() * page;
    assert!(span > 256 * MIB && resident <= 150 * MIB, "{resident} of {span} bytes are resident");
    assert!(pins.iter().all(|pin| pin.host_bytes().unwrap() == [2; 8192]));
}

#[test]
fn impossible_requests_are_errors() {
    let device = cpu();
    for bytes in [1 << 46, isize::MAX as usize] {
        let error = Array::scratch(&device, DType::U8, &[bytes]).unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { requested, .. } if requested == bytes));
    }
    assert_eq!(device.memory_use(), MemoryUse::default());
    assert!(Device::cpu(0).is_err() && Device::cpu(usize::MAX).is_err());
}
