//! NVRTC, which turns CUDA C++ into machine code.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::{null, null_mut};

use cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};

use super::library::{Library, Status};
use crate::{Error, Result};

crate::nvidia_api! {
    Nvrtc, sys, nvrtcResult;
    nvrtcCreateProgram(
        *mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char,
        *const *const c_char
    );
    nvrtcDestroyProgram(*mut nvrtcProgram);
    nvrtcAddNameExpression(nvrtcProgram, *const c_char);
    nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char);
    nvrtcGetProgramLogSize(nvrtcProgram, *mut usize);
    nvrtcGetProgramLog(nvrtcProgram, *mut c_char);
    nvrtcGetCUBINSize(nvrtcProgram, *mut usize);
    nvrtcGetCUBIN(nvrtcProgram, *mut c_char);
    nvrtcGetLoweredName(nvrtcProgram, *const c_char, *mut *const c_char);
}

/// Machine code, and the symbol of each kernel that was asked for.
#[derive(Debug, PartialEq)]
pub(crate) struct Compiled {
    pub cubin: Vec<u8>,
    pub symbols: Vec<CString>,
}

/// Instantiates the kernels that C++ calls `names`.
pub(crate) fn compile(source: &str, names: &[&str], options: &[&str]) -> Result<Compiled> {
    let api = api()?;
    let (source, expressions, options) =
        (c_strings(&[source])?, c_strings(names)?, c_strings(options)?);
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    let mut program = Program { api, handle: null_mut() };
    // SAFETY: all strings end in a zero and outlive the program. Buffers have the size asked for.
    unsafe {
        let (text, file) = (source[0].as_ptr(), c"kernel.cu".as_ptr());
        check((api.nvrtcCreateProgram)(&mut program.handle, text, file, 0, null(), null()))?;
        for expression in &expressions {
            check((api.nvrtcAddNameExpression)(program.handle, expression.as_ptr()))?;
        }
        let status =
            (api.nvrtcCompileProgram)(program.handle, options.len() as _, options.as_ptr());
        if let Err(error) = check(status) {
            let log = program.read(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)?;
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            return Err(Error::Device(format!("{error} on {}:\n{log}", names.join(", "))));
        }
        let symbols = expressions.iter().map(|expression| {
            let mut symbol = null();
            check((api.nvrtcGetLoweredName)(program.handle, expression.as_ptr(), &mut symbol))?;
            Ok(CStr::from_ptr(symbol).to_owned())
        });
        Ok(Compiled {
            cubin: program.read(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)?,
            symbols: symbols.collect::<Result<_>>()?,
        })
    }
}

struct Program {
    api: &'static Api,
    handle: nvrtcProgram,
}

impl Program {
    /// # Safety
    ///
    /// `size` tells how many bytes `get` writes.
    unsafe fn read(
        &self,
        size: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> Status,
        get: unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> Status,
    ) -> Result<Vec<u8>> {
        let mut length = 0;
        // SAFETY: as the caller promises.
        unsafe {
            check(size(self.handle, &mut length))?;
            let mut bytes = vec![0; length];
            check(get(self.handle, bytes.as_mut_ptr().cast())).map(|()| bytes)
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again, and NVRTC refuses a null one.
        unsafe { (self.api.nvrtcDestroyProgram)(&mut self.handle) };
    }
}

fn c_strings(texts: &[&str]) -> Result<Vec<CString>> {
    let convert = |&text| CString::new(text).map_err(|error| Error::Invalid(error.to_string()));
    texts.iter().map(convert).collect()
}

fn check(status: Status) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error::Device(format!("NVRTC failed: {}", Library::Nvrtc.explain(status)))),
    }
}
