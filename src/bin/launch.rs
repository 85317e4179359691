//! The `launch` command.

fn main() -> std::process::ExitCode {
    oarlock_launcher::main(|ranks| oarlock_dist::gpus_for(ranks).map_err(|why| why.to_string()))
}
