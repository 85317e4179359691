//! A shared library that stands in for NVIDIA's, so that CUDA code can be tested without a GPU.
//!
//! `oarlock-kernels` loads it if it has the feature `emulator` and `OARLOCK_EMULATED_GPUS` gives a
//! number of devices. It exports the C functions that Oarlock calls, and refuses arguments that
//! NVIDIA's documentation forbids. `g++` compiles the kernels' own source for the host.
//!
//! Each call finishes before it returns, and blocks run one after another. So this finds wrong
//! results, indices and barriers, and a missing wait between streams, but no race between blocks.

// The contract of each exported function is the one that NVIDIA documents.
#![allow(non_snake_case, clippy::missing_safety_doc)]

mod blas;
mod driver;
mod grid;
mod nccl;
mod nvrtc;
mod order;

/// What every function returns: 0, or the library's own code for the error.
type Status = std::ffi::c_int;

/// Exports C functions that return a [`Status`].
macro_rules! export {
    ($($name:ident($($parameter:tt)*) $body:block)+) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($parameter)*) -> Status {
            // SAFETY: pointers are as NVIDIA documents them, and device memory is checked first.
            unsafe { $body }
        }
    )+};
}
use export;

/// Stores a result through a C caller's pointer, and reports success.
unsafe fn give<T>(out: *mut T, value: T) -> Status {
    // SAFETY: the caller passed the pointer for this purpose.
    unsafe { out.write(value) };
    0
}

/// Gives a C caller an object, which it must hand back to [`destroy`].
unsafe fn create<T>(out: *mut *mut T, value: T) -> Status {
    // SAFETY: the caller passed the pointer for this purpose.
    unsafe { give(out, Box::into_raw(Box::new(value))) }
}

unsafe fn destroy<T>(object: *mut T) -> Status {
    // SAFETY: `create` made the object, and the caller has finished with it.
    drop(unsafe { Box::from_raw(object) });
    0
}

/// Says why a call is refused, since a code alone would not.
fn refuse(status: Status, why: impl std::fmt::Display) -> Status {
    eprintln!("emulated GPU: {why}");
    status
}
