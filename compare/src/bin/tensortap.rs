fn main() -> std::process::ExitCode {
    tensortap_compare::cli::main(std::env::args_os())
}
