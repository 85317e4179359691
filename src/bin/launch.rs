//! The `launch` command.

fn main() -> std::process::ExitCode {
    oarlock_launcher::main()
}
