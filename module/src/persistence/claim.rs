//! A recovery file that is this server's alone.

use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use fencepost_core::recovery::Ledger;
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

/// Starts a file whose server went on in another. The other's path and a NUL follow.
const FORWARD: &[u8] = b"moved to ";
/// Far more moves than one run of a server makes.
const FORWARDS: usize = 64;

pub struct Claim {
    file: File,
    /// Absolute, since `CONFIG SET dir` changes what a relative one means.
    pub path: PathBuf,
}

impl Claim {
    /// Opens and locks the file, and says whether it had to make it. An empty file counts as damaged.
    pub fn take(name: &Path) -> io::Result<(Self, bool)> {
        match Self::open(name, false) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Ok((Self::open(name, true)?, true))
            }
            opened => Ok((opened?, false)),
        }
    }

    pub fn open(name: &Path, makes_it: bool) -> io::Result<Self> {
        let claim = Self {
            path: std::path::absolute(name)?,
            file: (File::options().read(true).write(true))
                .create_new(makes_it)
                .open(name)?,
        };
        claim.lock()?;
        Ok(claim)
    }

    /// A forked child does not inherit this kind of lock, so one that outlives a killed server does
    /// not keep the next from starting. Closing any descriptor of the file drops it.
    pub fn lock(&self) -> io::Result<()> {
        match fcntl_lock(&self.file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN | Errno::ACCESS) => Err(io::Error::new(
                ErrorKind::ResourceBusy,
                "another server is using it; give each server its own `dir` or port",
            )),
            locked => Ok(locked?),
        }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn is_at(&self, name: &Path) -> bool {
        self.is(fs::metadata(name))
    }

    pub fn is_same_file(&self, other: &Self) -> bool {
        self.is(other.file.metadata())
    }

    fn is(&self, other: io::Result<fs::Metadata>) -> bool {
        let both = [self.file.metadata(), other].map(|it| it.map(|it| (it.dev(), it.ino())));
        matches!(both, [Ok(own), Ok(other)] if own == other)
    }

    pub fn has_full_size(&self) -> bool {
        (self.file.metadata()).is_ok_and(|it| it.len() == Ledger::BYTES as u64)
    }

    /// What cannot be read is left out, and so counts as damage.
    pub fn read(&self) -> Vec<u8> {
        read(&self.file)
    }

    /// Writes in place, so that a full disk is no obstacle.
    pub fn write(&self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, 0)?;
        self.file.set_len(bytes.len() as u64)
    }

    /// Leaves word for a restart from a configuration that was never rewritten. The file keeps its
    /// size, since that restart will need the space.
    pub fn forward_to(&self, next: &Self) -> io::Result<()> {
        let word = [FORWARD, next.path.as_os_str().as_bytes(), b"\0"].concat();
        // An empty file counts as damaged, where a stale one would be believed.
        (self.file.write_all_at(&word, 0)).or_else(|_| self.file.set_len(0))
    }

    /// Stores the file, and its name too.
    pub fn sync_with_name(&self) -> io::Result<()> {
        self.file.sync_data()?;
        // Its directory may have been renamed, or be one that cannot be listed.
        _ = (self.path.parent()).map(|dir| File::open(dir)?.sync_all());
        Ok(())
    }
}

/// The bytes of the file at the end of any forwards, and its path if there were any. `None` if that
/// is `own`, which is never opened a second time, since closing it would drop its lock.
pub fn follow_forwards(
    mut bytes: Vec<u8>,
    own: Option<&Claim>,
) -> Option<(Vec<u8>, Option<PathBuf>)> {
    let mut last = None;
    for _ in 0..FORWARDS {
        let forward = bytes.strip_prefix(FORWARD).map(CStr::from_bytes_until_nul);
        let Some(Ok(path)) = forward else {
            break;
        };
        let path = last.insert(PathBuf::from(OsStr::from_bytes(path.to_bytes())));
        if own.is_some_and(|own| own.is_at(path)) {
            return None;
        }
        bytes = File::open(path).map_or(Vec::new(), |file| read(&file));
    }
    Some((bytes, last))
}

/// One byte more than it should have shows that it is too long.
fn read(file: &File) -> Vec<u8> {
    let mut bytes = Vec::new();
    _ = file.take(Ledger::BYTES as u64 + 1).read_to_end(&mut bytes);
    bytes
}
