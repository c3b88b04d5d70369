//! The same as `tensortap compare`.

fn main() -> std::process::ExitCode {
    let command = ["tensortap".into(), "compare".into()];
    tensortap_compare::cli::main(command.into_iter().chain(std::env::args_os().skip(1)))
}
