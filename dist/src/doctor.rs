//! A report of what this host can run.

use std::fmt::Display;
use std::process::{Command, Stdio};

use oarlock_kernels::Result;
use oarlock_kernels::cuda::{self, GpuInfo, Library};
use oarlock_launcher::rank;

/// Lists this host's processors and the libraries that Oarlock can use, one on each line. For
/// each that is missing, the line says what to install.
///
/// ```
/// assert!(oarlock_dist::doctor().starts_with("CPU"));
/// ```
pub fn doctor() -> String {
    let gpus: Result<Vec<_>> =
        cuda::device_count().and_then(|count| (0..count).map(cuda::describe).collect());
    let has_driver = Library::Driver.load().is_ok();
    let mut lines = vec![line("CPU", format_args!("{} cores", rank::cores()))];
    match gpus {
        Ok(gpus) => lines.extend(gpus.iter().map(gpu)),
        Err(why) if has_driver => lines.push(line("GPU", why)),
        Err(_) => lines.push(line("GPU", "none can be used without NVIDIA's driver")),
    }
    lines.extend(Library::ALL.iter().copied().map(library));
    lines.extend(mpi());
    lines.concat()
}

fn line(name: impl Display, text: impl Display) -> String {
    format!("{:<10}{text}\n", name.to_string())
}

fn gpu(info: &GpuInfo) -> String {
    let GpuInfo { ordinal, name, capability: [major, minor], memory_bytes, .. } = info;
    let gibibytes = *memory_bytes as f64 / f64::from(1 << 30);
    let remark = if *major < 8 { " (too old: 8.0 is needed)" } else { "" };
    let text = format!("{name}, {gibibytes:.1} GiB, compute capability {major}.{minor}{remark}");
    line(format_args!("GPU {ordinal}"), text)
}

fn library(kind: Library) -> String {
    let (name, prefix) = match kind {
        Library::Driver => ("Driver".into(), "for CUDA "),
        _ => (kind.to_string(), ""),
    };
    let text = match kind.load().map(|loaded| (loaded.version(), loaded.path().display())) {
        Ok((Some([major, minor]), path)) => format!("{prefix}{major}.{minor} ({path})"),
        Ok((None, path)) => format!("of an unknown version ({path})"),
        Err(why) => why.to_string().trim_start_matches(&format!("{kind} is ")).into(),
    };
    line(name, text)
}

fn mpi() -> [String; 2] {
    let build = match cfg!(feature = "mpi") {
        true => "built in",
        false => "missing from this build, and needed only for several hosts: use `--features mpi`",
    };
    let answer = Command::new("mpirun").arg("--version").stdin(Stdio::null()).output();
    let answer = answer.ok().filter(|answer| answer.status.success());
    let starter = answer.map_or(
        "missing. Install Open MPI, such as with `apt install openmpi-bin libopenmpi-dev`".into(),
        |answer| String::from_utf8_lossy(&answer.stdout).lines().take(1).collect::<String>(),
    );
    [line("MPI", build), line("mpirun", starter)]
}
