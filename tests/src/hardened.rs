//! Runs a server under the rules of Debian 12's `redis-server.service` that need no mounts: a user
//! other than root, no new privileges, and the seccomp filters that systemd would install.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use seccompiler::SeccompCmpOp::{MaskedEq, Ne};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use syscalls::Sysno;

/// `@system-service` less `@privileged` and `@resources`, as `systemd-analyze syscall-filter` of
/// systemd 252 lists them for all architectures.
const ALLOWED_CALLS: &str = include_str!("hardened_syscalls.txt");
const NOBODY: u32 = 65_534;

/// Makes `command` run under the rules, and gives it `dir`. Its program must be one that any user
/// may run.
pub fn harden(command: &mut Command, dir: &Path) {
    if nix::unistd::geteuid().is_root() {
        let entries = fs::read_dir(dir).expect("list the directory");
        for path in entries.flatten().map(|it| it.path()).chain([dir.into()]) {
            chown(path, Some(NOBODY), Some(NOBODY)).expect("give the directory away");
        }
        command.uid(NOBODY).gid(NOBODY);
    }
    let filters = filters();
    let confine = move || {
        // This also sets `NoNewPrivileges`.
        (filters
            .iter()
            .try_for_each(|it| seccompiler::apply_filter(it)))
        .map_err(|_| io::Error::last_os_error())
    };
    #[allow(unsafe_code)]
    // SAFETY: between the fork and the exec, `confine` only makes system calls. It neither
    // allocates nor takes a lock.
    unsafe {
        command.pre_exec(confine)
    };
}

/// Copies a program or a module under `dir`, since the server's user may be unable to reach the
/// original. The libraries that it finds relative to itself, in `../lib`, go with it.
pub(crate) fn install(file: &Path, dir: &Path) -> PathBuf {
    let listing = Command::new("ldd").arg(file).output().expect("run ldd");
    let listing = String::from_utf8_lossy(&listing.stdout);
    let libraries = (listing.lines())
        .filter_map(|line| Some(line.split_once(" => ")?.1.rsplit_once(" (")?.0))
        .filter(|path| path.contains("/../lib/"));
    for library in libraries {
        copy(Path::new(library), &dir.join("lib"));
    }
    copy(file, &dir.join("bin"))
}

fn copy(file: &Path, dir: &Path) -> PathBuf {
    let copy = dir.join(file.file_name().expect("a file has a name"));
    // Not `fs::copy`: a process forked by another test meanwhile would hold the copy open for
    // writing, and the exec would fail with ETXTBSY.
    let mut install = Command::new("install");
    let status = install.arg("-D").args([file, &copy]).status();
    assert!(status.is_ok_and(|it| it.success()), "copy {file:?}");
    fs::set_permissions(dir, Permissions::from_mode(0o755)).expect("open the directory to all");
    copy
}

/// The allow-list is last, because it forbids installing a filter.
fn filters() -> [BpfProgram; 4] {
    let has = |argument, bits: i32| (argument, MaskedEq(bits as u64), bits);
    let any_of =
        |argument, bits: &[i32]| Vec::from_iter(bits.iter().map(|&bit| rule([has(argument, bit)])));
    let namespaces = [
        libc::CLONE_NEWCGROUP,
        libc::CLONE_NEWIPC,
        libc::CLONE_NEWNET,
        libc::CLONE_NEWNS,
        libc::CLONE_NEWPID,
        libc::CLONE_NEWUSER,
        libc::CLONE_NEWUTS,
    ];
    let set_ids = [libc::S_ISUID as i32, libc::S_ISGID as i32];
    let refused = [
        // MemoryDenyWriteExecute
        ("mmap", any_of(2, &[libc::PROT_WRITE | libc::PROT_EXEC])),
        ("mprotect", any_of(2, &[libc::PROT_EXEC])),
        ("shmat", any_of(2, &[libc::SHM_EXEC])),
        // RestrictNamespaces
        ("clone", any_of(0, &namespaces)),
        ("unshare", any_of(0, &namespaces)),
        ("setns", Vec::new()),
        // RestrictSUIDSGID
        ("chmod", any_of(1, &set_ids)),
        ("fchmod", any_of(1, &set_ids)),
        ("fchmodat", any_of(2, &set_ids)),
        // LockPersonality
        ("personality", vec![rule([(0, Ne, 0)])]),
    ];
    // A filter cannot read the flags of these two, so systemd makes libc fall back on older calls.
    let hidden = ["clone3", "openat2"].map(|call| (call, Vec::new()));
    // RestrictAddressFamilies
    let families = [libc::AF_INET, libc::AF_INET6, libc::AF_UNIX];
    let other_family = [("socket", vec![rule(families.map(|it| (0, Ne, it)))])];
    let allowed = (ALLOWED_CALLS.split_ascii_whitespace()).map(|call| (call, Vec::new()));

    let fail = |errno: i32| SeccompAction::Errno(errno as u32);
    [
        filter(refused, fail(libc::EPERM), SeccompAction::Allow),
        filter(hidden, fail(libc::ENOSYS), SeccompAction::Allow),
        filter(other_family, fail(libc::EAFNOSUPPORT), SeccompAction::Allow),
        filter(allowed, SeccompAction::Allow, SeccompAction::KillProcess),
    ]
}

/// Matches when every argument, given by its position, compares so with its value.
fn rule<const N: usize>(conditions: [(u8, SeccompCmpOp, i32); N]) -> SeccompRule {
    let conditions = conditions.map(|(argument, comparison, value)| {
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value as u64)
            .expect("a valid condition")
    });
    SeccompRule::new(conditions.into()).expect("a valid rule")
}

/// A call matches if any of its rules does, or if it has none. Calls that this architecture lacks
/// are left out.
fn filter(
    calls: impl IntoIterator<Item = (&'static str, Vec<SeccompRule>)>,
    matching: SeccompAction,
    otherwise: SeccompAction,
) -> BpfProgram {
    let number = |name: &str| match name {
        // The `syscalls` crate has its own name for this call outside x86.
        "newfstatat" => Some(libc::SYS_newfstatat),
        _ => Some(name.parse::<Sysno>().ok()?.id().into()),
    };
    let calls: BTreeMap<_, _> = (calls.into_iter())
        .filter_map(|(name, rules)| Some((number(name)?, rules)))
        .collect();
    let arch = ARCH.try_into().expect("an architecture that has seccomp");
    SeccompFilter::new(calls, otherwise, matching, arch)
        .and_then(BpfProgram::try_from)
        .expect("a valid filter")
}
