//! The `oarlock` command.

mod inputs;
mod memory;
mod options;
mod recovery;
mod report;
mod step;
mod train;

use std::process::ExitCode;

use clap::Parser;

/// Distributed auto-parallel training. Run it alone, or under `launch`, `mpirun` or `srun`.
#[derive(Parser)]
#[command(name = "oarlock", version)]
enum Command {
    /// Train a language model
    Train(Box<options::Options>),
    /// List the devices and libraries found, and what to install for those missing
    Doctor,
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Train(options) => train::run(&options),
        Command::Doctor => {
            report::say(oarlock_dist::doctor().trim_end());
            Ok(())
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
