//! Loads NVIDIA's shared libraries.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::search;
use crate::{Error, Result};

/// The major versions of CUDA that are supported, newest first.
const MAJORS: [u32; 2] = [13, 12];

/// Reads the GPUs' topology for NCCL. It comes with the driver.
const NVML: &str = "libnvidia-ml.so.1";

/// What NVIDIA's functions return, which is 0 for success. It is no enum, since a newer library may
/// return a code that the enum lacks, and that would be undefined behaviour.
pub type Status = c_uint;

/// One of NVIDIA's shared libraries.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Library {
    /// `libcuda`, which comes with the kernel's driver.
    Driver,
    /// Compiles kernels.
    Nvrtc,
    /// Multiplies matrices.
    CublasLt,
    /// Moves data between GPUs.
    Nccl,
}

/// A library that stays loaded until the process ends.
#[derive(Debug)]
pub struct Loaded {
    kind: Library,
    path: PathBuf,
    handle: libloading::Library,
}

impl Library {
    /// Every library.
    pub const ALL: &[Library] = &[Self::Driver, Self::Nvrtc, Self::CublasLt, Self::Nccl];

    /// Finds and loads the library, once. An error says what to install.
    ///
    /// The search goes through the directories in `OARLOCK_CUDA_PATH`, the dynamic loader's own,
    /// `CUDA_HOME`, `CUDA_PATH`, the active Python and conda environments, `/usr/local/cuda` and
    /// the packages of `python3`. It passes over versions that are too new for the driver.
    pub fn load(self) -> Result<&'static Loaded> {
        static LOADED: [OnceLock<Result<Loaded>>; Library::ALL.len()] =
            [const { OnceLock::new() }; _];
        LOADED[self as usize].get_or_init(|| self.find()).as_ref().map_err(Clone::clone)
    }

    /// The library's own words for a status, if it has any, and the number.
    pub fn explain(self, status: Status) -> String {
        type Returns = unsafe extern "C" fn(Status) -> *const c_char;
        type Stores = unsafe extern "C" fn(Status, &mut *const c_char) -> Status;
        let name = match self {
            Library::Driver => "cuGetErrorString",
            Library::Nvrtc => "nvrtcGetErrorString",
            Library::CublasLt => "cublasLtGetStatusName",
            Library::Nccl => "ncclGetErrorString",
        };
        // SAFETY: these are the functions' types. Each gives null, or a string that lives as long
        // as the library.
        let text = || unsafe {
            let (loaded, mut text) = (self.load().ok()?, std::ptr::null());
            match self {
                Library::Driver => _ = loaded.function::<Stores>(name).ok()?(status, &mut text),
                _ => text = loaded.function::<Returns>(name).ok()?(status),
            }
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
        };
        let (text, owner) = (text().unwrap_or("unknown error".into()), self.to_string());
        format!("{text} ({} error {status})", if self == Library::Driver { "CUDA" } else { &owner })
    }

    fn find(self) -> Result<Loaded> {
        #[cfg(all(feature = "emulator", not(test)))]
        if let Some(path) = search::emulator()? {
            return self.open(&path).map_err(Error::Device);
        }
        let majors = self.usable_majors();
        let names: Vec<String> = match self {
            Library::Driver => vec!["libcuda.so.1".into()],
            Library::Nvrtc => majors.iter().map(|v| format!("libnvrtc.so.{v}")).collect(),
            Library::CublasLt => majors.iter().map(|v| format!("libcublasLt.so.{v}")).collect(),
            Library::Nccl => vec!["libnccl.so.2".into()],
        };
        let mut refusal = String::new();
        // No Python package has the driver, so a host without one never starts Python.
        for path in search::candidates(&names, self != Library::Driver) {
            match self.open(&path) {
                Ok(loaded) => return Ok(loaded),
                Err(why) if search::is_file_path(&path) => refusal = format!(" ({why})"),
                Err(_) => {}
            }
        }
        let (names, remedy) = (names.join(" or "), self.remedy(majors[0]));
        Err(Error::Device(format!("{self} is missing: cannot load {names}{refusal}. {remedy}")))
    }

    fn open(self, path: &Path) -> Result<Loaded, String> {
        // SAFETY: loading runs the initialisers of NVIDIA's libraries, which need nothing of us.
        let open = |path: &Path| unsafe { libloading::Library::new(path) };
        let handle = open(path).map_err(|error| match std::error::Error::source(&error) {
            Some(cause) => cause.to_string(),
            None => error.to_string(),
        })?;
        if self == Library::Nvrtc {
            // NVRTC loads these by name, which fails off the loader's path unless they are loaded.
            for builtins in search::siblings(path, "libnvrtc-builtins.so.") {
                std::mem::forget(open(&builtins));
            }
        }
        if self == Library::Nccl {
            // NCCL does likewise. The copy beside the driver is sure to be of the driver's version.
            let driver = Library::Driver.load().ok();
            let beside = driver.map(|driver| driver.path.with_file_name(NVML));
            let names = [NVML.to_owned()];
            let mut places = beside.into_iter().chain(search::candidates(&names, false));
            std::mem::forget(places.find_map(|place| open(&place).ok()));
        }
        Ok(Loaded { kind: self, path: path.into(), handle })
    }

    fn usable_majors(self) -> Vec<u32> {
        let driver = (self != Library::Driver).then(|| Library::Driver.load().ok()?.version());
        let newest = driver.flatten().map_or(u32::MAX, |[major, _]| major.max(MAJORS[1]));
        MAJORS.into_iter().filter(|&major| major <= newest).collect()
    }

    fn remedy(self, major: u32) -> String {
        let suffix = if major == 12 { "-cu12" } else { "" };
        let package = match self {
            Library::Driver => {
                return "Install version 525 or later, or in a container, pass the GPUs in".into();
            }
            Library::Nvrtc => format!("nvidia-cuda-nvrtc{suffix}"),
            Library::CublasLt => format!("nvidia-cublas{suffix}"),
            Library::Nccl => format!("nvidia-nccl-cu{major}"),
        };
        format!("Run `pip install {package}`, or set {} to its directory", search::VARIABLE)
    }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Library::Driver => "NVIDIA's driver",
            Library::Nvrtc => "NVRTC",
            Library::CublasLt => "cuBLASLt",
            Library::Nccl => "NCCL",
        })
    }
}

impl Loaded {
    /// The file that was loaded. It is a bare name if the dynamic loader found it.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The major and minor version. The driver's is that of the newest CUDA that it supports.
    pub fn version(&self) -> Option<[u32; 2]> {
        type One = unsafe extern "C" fn(&mut c_int) -> c_int;
        type Two = unsafe extern "C" fn(&mut c_int, &mut c_int) -> c_int;
        type Property = unsafe extern "C" fn(c_int, &mut c_int) -> c_int;
        let (mut major, mut minor, mut both) = (0, 0, 0);
        // SAFETY: these are the functions' types, and each only writes its integers.
        let status = unsafe {
            match self.kind {
                Library::Driver => self.function::<One>("cuDriverGetVersion").ok()?(&mut both),
                Library::Nccl => self.function::<One>("ncclGetVersion").ok()?(&mut both),
                Library::Nvrtc => {
                    self.function::<Two>("nvrtcVersion").ok()?(&mut major, &mut minor)
                }
                Library::CublasLt => {
                    let property = self.function::<Property>("cublasLtGetProperty").ok()?;
                    property(0, &mut major) | property(1, &mut minor)
                }
            }
        };
        let version = match self.kind {
            Library::Driver => [both / 1000, both % 1000 / 10],
            Library::Nccl => [both / 10000, both % 10000 / 100],
            _ => [major, minor],
        };
        (status == 0).then_some(version.map(c_int::cast_unsigned))
    }

    /// Looks up a function.
    ///
    /// # Safety
    ///
    /// `F` must be the type of a pointer to that function.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        unsafe { self.handle.get::<F>(name) }.map(|symbol| *symbol).map_err(|_| {
            let (kind, path) = (self.kind, self.path.display());
            Error::Device(format!("{kind} is too old: {path} has no {name}. Install a newer one"))
        })
    }
}
