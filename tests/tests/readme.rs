//! The README's terminal sessions, typed into a shell against the server that `make run` starts.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::process::{Child, Command, Stdio};

use fencepost_tests::{Client, Flavor, Port, eventually, repo_root, target_dir};
use tempfile::TempDir;

fn readme() -> String {
    fs::read_to_string(repo_root().join("README.md")).unwrap()
}

/// The lines of every code block in this language.
fn code<'a>(text: &'a str, language: &str) -> Vec<&'a str> {
    let blocks = text.split("```").skip(1).step_by(2);
    blocks
        .filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'))
        .flat_map(str::lines)
        .collect()
}

/// The script behind `make run`, with its data in a directory of ours.
struct MakeRun {
    server: Child,
    port: Port,
    dir: TempDir,
}

impl MakeRun {
    fn start() -> Self {
        let (port, dir) = (Port::claim(), TempDir::new().unwrap());
        let target = dir.path().join("target");
        fs::create_dir(&target).unwrap();
        for built in ["release", "policies"] {
            symlink(target_dir().join(built), target.join(built)).unwrap();
        }
        let server = Command::new(repo_root().join("scripts/run.sh"))
            .arg(port.number().to_string())
            .env("CARGO_TARGET_DIR", target)
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let run = Self { server, port, dir };
        eventually("the server listens", || {
            Client::try_connect(run.port.number()).is_ok()
        });
        run
    }

    /// What a terminal would show for this line.
    fn type_line(&self, line: &str) -> String {
        let output = Command::new("bash")
            .arg("-c")
            .arg(format!(
                "redis-cli() {{ \"$CLI\" -p $PORT --no-raw \"$@\"; }}; {line} 2>&1"
            ))
            .env("CLI", Flavor::Redis88.program("cli"))
            .env("PORT", self.port.number().to_string())
            .current_dir(&self.dir)
            .output()
            .unwrap();
        String::from_utf8_lossy(&output.stdout).into_owned()
    }
}

impl Drop for MakeRun {
    fn drop(&mut self) {
        self.server.kill().unwrap();
        self.server.wait().unwrap();
    }
}

fn last_word(line: &str) -> &str {
    line.rsplit_once(' ').map_or(line, |(_, word)| word)
}

fn is_token(word: &str) -> bool {
    word.len() == 16 && word.parse::<u64>().is_ok()
}

fn is_policy_id(word: &str) -> bool {
    word.len() == 18 && u64::from_str_radix(word.trim_matches('"'), 16).is_ok()
}

#[test]
fn the_sessions_print_what_the_readme_shows() {
    let readme = readme();
    let sessions = format!("\n{}", code(&readme, "console").join("\n"));
    let steps: Vec<_> = sessions.split("\n$ ").skip(1).collect();
    assert!(steps.len() >= 4, "the README has lost its examples");

    let run = MakeRun::start();
    let mut real_tokens = HashMap::<&str, String>::new();
    for step in steps {
        let (line, shown) = step.split_once('\n').unwrap_or((step, ""));
        let words: Vec<_> = line
            .split(' ')
            .map(|word| real_tokens.get(word).map_or(word, String::as_str))
            .collect();
        let printed = run.type_line(&words.join(" "));
        let context = format!("$ {line}\n{printed}");
        assert_eq!(printed.lines().count(), shown.lines().count(), "{context}");

        for (printed, shown) in printed.lines().zip(shown.lines()) {
            let (real, sample) = (last_word(printed), last_word(shown));
            if is_token(sample) {
                assert!(
                    is_token(real) && real_tokens.values().all(|earlier| earlier.as_str() < real),
                    "{context}"
                );
                real_tokens.insert(sample, real.into());
            } else if is_policy_id(sample) {
                assert!(is_policy_id(real), "{context}");
            } else if shown.starts_with("3) (integer) ") && sample != "0" {
                // How long a waiter waits depends on how fast the reader types.
                assert!(
                    real.parse::<u64>().is_ok_and(|waited| waited > 0),
                    "{context}"
                );
            } else {
                assert_eq!(printed, shown, "{context}");
            }
        }
    }
}

#[test]
fn make_run_listens_on_loopback_only() {
    let run = MakeRun::start();
    let config = Client::connect(run.port.number()).ok("CONFIG GET bind");
    assert_eq!(*config.field("bind"), "127.0.0.1");
}

#[test]
fn the_make_targets_and_the_linked_pages_exist() {
    let readme = readme();
    let makefile = fs::read_to_string(repo_root().join("Makefile")).unwrap();
    for command in code(&readme, "sh")
        .iter()
        .filter_map(|line| line.strip_prefix("make "))
    {
        let target = command.split(' ').next().unwrap();
        assert!(
            makefile.contains(&format!("\n{target}:")),
            "no target {target}"
        );
    }
    for link in readme
        .split("](")
        .skip(1)
        .filter(|link| !link.starts_with("http"))
    {
        let path = link.split([')', '#']).next().unwrap();
        assert!(
            repo_root().join(path).exists(),
            "the README links to a missing {path}"
        );
    }
}
