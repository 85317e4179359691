//! From the name of a kernel to its machine code, through a cache on disk.

use std::env;
use std::ffi::CStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};

use super::Library;
use super::nvidia::nvrtc::{self, Compiled};
use crate::Result;

/// Source files that are compiled as one, in order.
#[derive(Debug)]
pub(super) struct Unit {
    /// Tells units apart.
    pub name: &'static str,
    pub text: &'static str,
}

/// The [`Unit`] of these files in `cu/`, after `common.cu`.
macro_rules! unit {
    ($($file:literal),+) => {
        $crate::cuda::compiler::unit!(@files "common", $($file),+)
    };
    (@files $($file:literal),+) => {
        $crate::cuda::compiler::Unit {
            name: concat!($($file, " "),+),
            text: concat!($(
                "#line 1 \"", $file, ".cu\"\n",
                include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/cuda/cu/", $file, ".cu")),
            )+),
        }
    };
}
pub(super) use unit;

impl PartialEq for Unit {
    fn eq(&self, other: &Unit) -> bool {
        self.name == other.name
    }
}

impl Eq for Unit {}

impl Hash for Unit {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

/// One instantiation of a kernel, which is compiled when it is first launched.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Kernel {
    pub unit: &'static Unit,
    /// Source to put before the unit's.
    pub defines: String,
    /// Source to add after the unit's.
    pub generated: String,
    /// As C++ writes it, with any template arguments.
    pub name: String,
}

impl Kernel {
    pub(super) fn new(unit: &'static Unit, name: String) -> Kernel {
        Kernel { unit, defines: String::new(), generated: String::new(), name }
    }

    pub(super) fn compiled(&self, [major, minor]: [u32; 2]) -> Result<Compiled> {
        let source = [&self.defines, self.unit.text, &self.generated].concat();
        // Hopper's own instructions need the suffix.
        let suffix = if [major, minor] == [9, 0] { "a" } else { "" };
        let target = format!("-arch=sm_{major}{minor}{suffix}");
        let options = options(&target);
        let key = (&source, &self.name, options, Library::Nvrtc.load()?.version());
        let name = format!("{:016x}{:016x}", digest((0, &key)), digest((1, &key)));
        let path = cache_directory().map(|directory| directory.join(name));
        if let Some(compiled) = path.as_deref().and_then(read) {
            return Ok(compiled);
        }
        let compiled = nvrtc::compile(&source, &[&self.name], &options)?;
        if let Some(path) = path {
            // A cache that cannot be written costs only time.
            let _ = write(&path, &compiled);
        }
        Ok(compiled)
    }
}

pub(super) fn options(target: &str) -> [&str; 3] {
    [target, "-std=c++17", "-default-device"]
}

fn cache_directory() -> Option<PathBuf> {
    let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    set("OARLOCK_KERNEL_CACHE").or_else(|| {
        let caches = set("XDG_CACHE_HOME").or_else(|| Some(set("HOME")?.join(".cache")))?;
        Some(caches.join("oarlock/kernels"))
    })
}

/// A file has a checksum, the symbol and the cubin. The driver would read past a damaged one.
fn read(path: &Path) -> Option<Compiled> {
    let file = std::fs::read(path).ok()?;
    let (checksum, body) = file.split_first_chunk()?;
    let symbol = CStr::from_bytes_until_nul(body).ok()?;
    let cubin = body[symbol.count_bytes() + 1..].to_vec();
    (*checksum == digest(body).to_le_bytes())
        .then(|| Compiled { cubin, symbols: vec![symbol.into()] })
}

/// Ranks race to write the same file, so it appears whole or not at all.
fn write(path: &Path, compiled: &Compiled) -> std::io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    std::fs::create_dir_all(directory)?;
    let body = [compiled.symbols[0].as_bytes_with_nul(), &compiled.cubin].concat();
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(&digest(&body).to_le_bytes())?;
    file.write_all(&body)?;
    file.persist(path)?;
    Ok(())
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_returns_whole_files_only() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("new/entry");
        let compiled = Compiled { cubin: vec![0, 1, 0, 2], symbols: vec![c"adamw".into()] };
        assert_eq!(read(&path), None);
        write(&path, &compiled).unwrap();
        assert_eq!(read(&path), Some(compiled));
        let whole = std::fs::read(&path).unwrap();
        for length in 0..whole.len() {
            std::fs::write(&path, &whole[..length]).unwrap();
            assert_eq!(read(&path), None, "{length} bytes");
        }
    }
}
