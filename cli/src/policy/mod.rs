//! `fencepost policy`: tries policies offline, and changes them on every primary.

mod fleet;
mod offline;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use fencepost_host::{Backend, Loaded, OnFault, Source};

use crate::connect::Target;

#[derive(clap::Subcommand)]
pub enum Policy {
    /// Load a policy offline, as a server would, and call each of its hooks once
    Check(Files),
    /// Show what a policy decides for made-up requests, offline
    Test(offline::Test),
    /// Load a policy on every primary, or on none
    Load {
        #[command(flatten)]
        files: Files,
        /// Run it beside the active policy, and only count where it would decide otherwise
        #[arg(long)]
        shadow: bool,
        /// What a request gets if the policy faults: POLICYFAULT, or the built-in behaviour
        #[arg(long, default_value = "deny", value_parser = ["deny", "builtin"])]
        on_fault: String,
    },
    /// Show each primary's policies. Fails if they differ
    Status,
    /// Make the shadow policy active on every primary
    Promote,
    /// Go back to the previous policy on every primary
    Rollback,
    /// Go back to the built-in behaviour on every primary
    Unload {
        /// Drop the shadow policy instead
        #[arg(long)]
        shadow: bool,
    },
}

#[derive(clap::Args)]
pub struct Files {
    /// The WebAssembly module, binary or text
    module: PathBuf,
    /// The policy's JSON config
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Try it on the interpreter, as a server that is refused executable memory would
    #[arg(long)]
    interpreted: bool,
}

impl Files {
    fn load(&self) -> Result<Loaded> {
        if self.interpreted {
            ensure!(
                Backend::Interpreter.select(),
                "the interpreter cannot start"
            );
        }
        let config = self.config.as_deref().map(read).transpose()?;
        // A failed export leaves an empty file, which must not pass for "no rules".
        ensure!(config.as_deref() != Some(&[]), "the config file is empty");
        Ok(Loaded::compile(Source {
            module: read(&self.module)?.into(),
            config: config.unwrap_or_default().into(),
            on_fault: OnFault::Deny,
        })?)
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

impl Policy {
    pub fn execute(self, target: &Target, json: bool) -> Result<ExitCode> {
        let change = |command| fleet::change(&target.connect()?, &command, json);
        let succeeded = match self {
            Self::Check(files) => offline::check(&files, json),
            Self::Test(test) => test.execute(json),
            Self::Load {
                files,
                shadow,
                on_fault,
            } => {
                // A mistake in the files is caught here, before any server hears of it.
                let policy = files.load()?;
                let Source { module, config, .. } = policy.source();
                change(fleet::load(module, config, &on_fault, shadow))
            }
            Self::Status => fleet::status(&target.connect()?, json),
            Self::Promote => change(fleet::command("PROMOTE", false)),
            Self::Rollback => change(fleet::command("ROLLBACK", false)),
            Self::Unload { shadow } => change(fleet::command("UNLOAD", shadow)),
        }?;
        Ok(ExitCode::from(u8::from(!succeeded)))
    }
}
