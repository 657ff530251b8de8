//! `spillfs completions`

use std::process::ExitCode;

use crate::base::error::Result;
use crate::base::terminal::say;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  spillfs completions bash > ~/.local/share/bash-completion/completions/spillfs")]
pub struct Arguments {
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

pub fn run(arguments: &Arguments, mut command: clap::Command) -> Result<ExitCode> {
    // The generator panics if it cannot write, so it gets memory to write to.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut command, "spillfs", &mut script);
    say(String::from_utf8_lossy(&script).trim_end());
    Ok(ExitCode::SUCCESS)
}
