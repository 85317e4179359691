use std::process::Command;

use oarlock_kernels::cuda::{self, Gpu, Library};
use oarlock_kernels::{Array, Binary, DType, Device, Error, Fault, Reduction, Unary, Window};

use crate::support::gpu;

#[test]
fn an_absent_ordinal_is_named() {
    let Some(_) = gpu() else { return };
    let count = cuda::device_count().unwrap();
    let message = Device::cuda(count).unwrap_err().to_string();
    assert!(message.contains(&format!("no GPU {count}: this process sees {count}")), "{message}");
}

/// Libraries are loaded once in a process, so this runs itself again with every GPU hidden.
#[test]
fn a_host_without_gpus_gets_one_message() {
    if std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|visible| visible.is_empty()) {
        let message = Device::cuda(0).unwrap_err().to_string();
        let expected = match Library::Driver.load() {
            Ok(_) => "driver finds no GPU",
            Err(_) => "driver is missing: cannot load libcuda.so.1",
        };
        assert!(message.contains(expected), "{message}");
        for missing in Library::ALL[1..].iter().filter_map(|library| library.load().err()) {
            let message = missing.to_string();
            assert!(message.contains("is missing") && message.contains("pip install"), "{message}");
        }
        return assert_eq!(cuda::device_count().unwrap_err().to_string(), message);
    }
    let has_emulator = std::env::var("OARLOCK_EMULATED_GPUS").is_ok_and(|count| !count.is_empty());
    for emulated in std::iter::once("").chain(has_emulator.then_some("0")) {
        let output = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "device::a_host_without_gpus_gets_one_message"])
            .envs([("CUDA_VISIBLE_DEVICES", ""), ("OARLOCK_EMULATED_GPUS", emulated)])
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("1 passed"), "{report}");
    }
}

#[test]
fn the_gpu_and_the_libraries_in_use_are_described() {
    let Some(device) = gpu() else { return };
    assert_eq!(&cuda::describe(0).unwrap(), Gpu::of(&device).unwrap().info());
    assert!(Library::ALL[..3].iter().all(|library| library.load().unwrap().version().is_some()));
    assert!(Gpu::of(&Device::cpu(1).unwrap()).is_none());
}

#[test]
fn memory_is_reused_and_running_out_gives_the_sizes() {
    let Some(device) = gpu() else { return };
    let scratch = |bytes| Array::scratch(&device, DType::U8, &[bytes]);
    let address = scratch(100_000).unwrap().address();
    let kept = scratch(99_999).unwrap();
    assert_eq!(kept.address(), address);
    let total = Gpu::of(&device).unwrap().info().memory_bytes;
    let Err(Error::OutOfMemory { requested, in_use, capacity, .. }) = scratch(2 * total) else {
        panic!("{total} bytes held twice as many");
    };
    assert_eq!([requested, in_use, capacity], [2 * total, 99_999, total]);
    // The second fits only once the first's idle block has gone back to the driver.
    drop(scratch(total / 20 * 11).unwrap());
    drop(scratch(total / 20 * 13).unwrap());
    drop(kept);
    let usage = device.memory_use();
    assert_eq!([usage.live_bytes, usage.largest_buffer_bytes], [0, total / 20 * 13]);
}

/// It fills the GPU, so it runs itself again in a process of its own.
#[test]
fn a_kernel_loads_when_idle_blocks_fill_the_gpu() {
    let Some(device) = gpu() else { return };
    if std::env::var("OARLOCK_EMULATED_GPUS").unwrap_or_default().is_empty() {
        // A real GPU is shared with the other tests.
        return;
    }
    if std::env::var_os("OARLOCK_TEST_ALONE").is_none() {
        let output = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "device::a_kernel_loads_when_idle_blocks_fill_the_gpu"])
            .env("OARLOCK_TEST_ALONE", "1")
            .output()
            .unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    }
    let x = Array::from_slice(&device, &[1i32], &[]).unwrap();
    let free = device.free_bytes().unwrap();
    drop(Array::scratch(&device, DType::U8, &[free >> 21 << 21]).unwrap());
    assert_eq!(device.free_bytes().unwrap(), free);
    assert_eq!(x.unary(Unary::Neg).unwrap().to_vec::<i32>().unwrap(), [-1]);
}

#[test]
fn a_status_from_a_newer_library_is_explained() {
    let Some(_) = gpu() else { return };
    for library in Library::ALL {
        assert!(library.explain(54321).ends_with(" error 54321)"), "{}", library.explain(54321));
    }
}

#[test]
fn uploads_keep_their_data_while_the_host_moves_on() {
    let Some(device) = gpu() else { return };
    let data =
        |seed: usize, count: usize| (seed..seed + count).map(|x| x as i32).collect::<Vec<_>>();
    let counts = [[5; 100].as_slice(), &[(2 << 20) + 3, 1 << 20]].concat();
    let upload = |(seed, &count)| Array::from_slice(&device, &data(seed, count), &[count]).unwrap();
    let arrays: Vec<_> = counts.iter().enumerate().map(upload).collect();
    for (seed, array) in arrays.iter().enumerate() {
        assert!(array.to_vec::<i32>().unwrap() == data(seed, array.len()), "upload {seed}");
    }
}

#[test]
fn only_the_first_fault_is_kept() {
    let Some(device) = gpu() else { return };
    for tag in [3, 4] {
        let zeros = Array::zeros(&device, DType::I32, &[5]).unwrap();
        zeros.clone().binary(Binary::Rem, zeros, &[5], tag).unwrap();
    }
    assert_eq!(device.take_fault().unwrap(), Some(Fault { tag: 3, value: 0 }));
    assert_eq!(device.take_fault().unwrap(), None);
}

#[test]
fn threads_share_every_gpu_and_order_streams() {
    let Some(_) = gpu() else { return };
    let devices: Vec<_> =
        (0..cuda::device_count().unwrap()).map(|x| Device::cuda(x).unwrap()).collect();
    let work = |seed: i32| {
        for device in &devices {
            let x = Array::from_slice(device, &[seed, 1], &[2]).unwrap().unary(Unary::Neg).unwrap();
            let gpu = Gpu::of(device).unwrap();
            let (side, event) = (gpu.new_stream().unwrap(), gpu.new_event().unwrap());
            gpu.stream().record(&event).unwrap();
            side.wait(&event).unwrap();
            side.synchronize().unwrap();
            assert!(event.is_complete().unwrap());
            assert_eq!(x.to_vec::<i32>().unwrap(), [-seed, -1]);
        }
    };
    std::thread::scope(|scope| (0..3).for_each(|seed| drop(scope.spawn(move || work(seed)))));
}

#[test]
fn indices_pass_32_bits() -> oarlock_kernels::Result<()> {
    let Some(device) = gpu() else { return Ok(()) };
    if Gpu::of(&device).unwrap().info().memory_bytes < 32 << 30 {
        oarlock_skip::skip_for_hardware("it needs a GPU with 32 GiB");
        return Ok(());
    }
    let (rows, width) = (65540, 65536);
    let seven = Array::from_slice(&device, &[7u8], &[])?;
    let x = Array::zeros(&device, DType::U8, &[rows, width])?;
    let x =
        x.write(&[rows - 1..rows, 9..10], &seven)?.binary(Binary::Add, seven, &[rows, width], 0)?;
    assert_eq!(x.reduce(Reduction::Min, &[0, 1])?.to_vec::<u8>()?, [7]);
    assert_eq!(x.reduce(Reduction::Max, &[0, 1])?.to_vec::<u8>()?, [14]);
    assert_eq!(x.reduce(Reduction::Max, &[0])?.to_vec::<u8>()?[8..11], [7, 14, 7]);
    let last = Array::from_slice(&device, &[rows as i64 - 1], &[])?.broadcast_to(&[1, width])?;
    let row = x.gather(0, &last, Window { start: 0, total: rows, tag: 0 })?;
    assert_eq!(row.to_vec::<u8>()?[8..11], [7, 14, 7]);
    Ok(())
}
