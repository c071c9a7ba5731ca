//! The parts of docs/performance.md that a run rewrites.

use std::process::Command;
use std::{fs, thread};

use anyhow::{Context, Result};
use fencepost_tests::{Flavor, repo_root};

/// Replaces what lies between `<!-- bench:NAME -->` and `<!-- /bench -->`.
pub fn rewrite(name: &str, text: &str) -> Result<()> {
    let path = repo_root().join("docs/performance.md");
    let (open, close) = (format!("<!-- bench:{name} -->"), "<!-- /bench -->");
    let page = fs::read_to_string(&path)?;
    let (before, after) = page
        .split_once(&open)
        .and_then(|(before, rest)| Some((before, rest.split_once(close)?.1)))
        .with_context(|| format!("{} has no {open} block", path.display()))?;
    let text = text.trim_end();
    Ok(fs::write(
        path,
        format!("{before}{open}\n\n{text}\n\n{close}{after}"),
    )?)
}

/// The server, the machine, and how busy it is.
pub fn hardware(flavor: Flavor) -> Result<String> {
    let field = |file: &str, name: &str| -> Result<String> {
        let text = fs::read_to_string(file)?;
        let line = text.lines().find(|line| line.starts_with(name));
        let value = line.and_then(|line| line.split_once(':'));
        Ok(value.map_or("unknown", |pair| pair.1.trim()).into())
    };
    let output = Command::new(flavor.program("server"))
        .arg("--version")
        .output();
    let banner = String::from_utf8(output.context("`make setup` installs the servers")?.stdout)?;
    let server = banner.split(" sha=").next().unwrap_or_default();
    let memory_kib: f64 = field("/proc/meminfo", "MemTotal")?
        .trim_end_matches(" kB")
        .parse()?;
    let in_guest = field("/proc/cpuinfo", "flags")?.contains("hypervisor");
    Ok(format!(
        "{} on {} {}cores of {}, with {:.0} GiB of memory and Linux {}.\n\
         The load average before the run was {}.",
        server.replace("server v=", ""),
        thread::available_parallelism()?,
        if in_guest { "virtual " } else { "" },
        field("/proc/cpuinfo", "model name")?,
        memory_kib / f64::from(1 << 20),
        first_word("/proc/sys/kernel/osrelease")?,
        first_word("/proc/loadavg")?,
    ))
}

fn first_word(file: &str) -> Result<String> {
    let text = fs::read_to_string(file)?;
    Ok(text
        .split([' ', '-', '\n'])
        .next()
        .unwrap_or_default()
        .into())
}
