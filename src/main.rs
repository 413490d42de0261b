//! The `brood` executable.

fn main() -> std::process::ExitCode {
    slurm_brood::cli::main()
}
