//! Every call into NVIDIA's libraries.

pub(super) mod blas;
pub(super) mod driver;
pub(super) mod library;
pub(super) mod nvrtc;
mod search;
pub(super) mod stream;

/// Declares `Api`, a table of functions from a [`Library`](crate::cuda::Library), and `api()`,
/// which loads it once.
///
/// The compiler checks each signature against the `cudarc` module that is named. `cudarc`'s own
/// loader goes unused: it searches fewer places, and panics if a library or a symbol is absent.
/// Each function returns a plain [`Status`](crate::cuda::Status) in place of `cudarc`'s enum.
#[doc(hidden)]
#[macro_export]
macro_rules! nvidia_api {
    ($library:ident, $sys:ident, $status:ty; $($name:ident($($parameter:ty),*);)+) => {
        #[allow(non_snake_case)]
        pub(super) struct Api {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> $crate::cuda::Status,)+
        }

        $(const _: unsafe fn($($parameter),*) -> $status = $sys::$name;)+
        const _: () = assert!(size_of::<$status>() == size_of::<$crate::cuda::Status>());

        fn api() -> $crate::Result<&'static Api> {
            static API: ::std::sync::OnceLock<$crate::Result<Api>> = ::std::sync::OnceLock::new();
            let load = || {
                let library = $crate::cuda::Library::$library.load()?;
                // SAFETY: each type is the one that `cudarc` generated from NVIDIA's header.
                unsafe { Ok(Api { $($name: library.function(stringify!($name))?,)+ }) }
            };
            API.get_or_init(load).as_ref().map_err(Clone::clone)
        }
    };
}
