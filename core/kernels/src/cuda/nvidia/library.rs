//! Loads NVIDIA's shared libraries.

use std::ffi::c_int;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::search;
use crate::{Error, Result};

/// The major versions of CUDA that are supported, newest first.
const MAJORS: [u32; 2] = [13, 12];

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
