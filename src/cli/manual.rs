//! `spillfs manual`

use std::process::ExitCode;

use clap_mangen::Man;

use crate::base::error::Result;
use crate::base::terminal::say;

fn roff(render: impl FnOnce(&mut Vec<u8>) -> std::io::Result<()>) -> Result<String> {
    let mut text = Vec::new();
    render(&mut text)?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}

/// A subcommand's own page, with its sections one level down.
fn section(command: &clap::Command) -> Result<String> {
    let man = Man::new(command.clone());
    let body = roff(|out| {
        man.render_synopsis_section(out)?;
        man.render_description_section(out)?;
        man.render_options_section(out)?;
        if command.get_after_help().is_some() { man.render_extra_section(out) } else { Ok(()) }
    })?;
    let body = body.replace(".SH EXTRA", ".SH NOTES").replace("\n.SH ", "\n.SS ");
    Ok(format!(".SH \"SPILLFS {}\"\n{body}", command.get_name().to_uppercase()))
}

pub fn run(command: clap::Command) -> Result<ExitCode> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    let man = Man::new(command.clone());
    let mut page = roff(|out| {
        man.render_title(out)?;
        man.render_name_section(out)?;
        man.render_synopsis_section(out)?;
        man.render_options_section(out)
    })?;
    for subcommand in command.get_subcommands() {
        page += &section(subcommand)?;
    }
    say(page.trim_end());
    Ok(ExitCode::SUCCESS)
}
