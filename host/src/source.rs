//! Policies as they persist and replicate: bytes, never compiled code.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::LoadError;

/// The first byte of encoded [`Sources`].
const FORMAT: u8 = 1;
/// More than the tags and lengths of encoded [`Sources`] take.
const FRAMING_BYTES: usize = 64;

/// What becomes of a request whose `on_acquire` or `on_nest` faults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnFault {
    /// It fails with `POLICYFAULT`.
    #[default]
    Deny,
    /// It goes on as if there were no policy.
    Builtin,
}

impl OnFault {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Deny => "deny",
            Self::Builtin => "builtin",
        }
    }
}

/// All that is needed to load a policy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    /// WebAssembly, in the binary or the text format.
    pub module: Arc<[u8]>,
    /// Empty for none.
    pub config: Arc<[u8]>,
    pub on_fault: OnFault,
}

impl Source {
    /// A hash of module and config, in 16 hex digits. [`Loaded::id`](crate::Loaded::id) keeps it.
    pub fn id(&self) -> String {
        let hash = Sha256::new()
            .chain_update((self.module.len() as u64).to_le_bytes())
            .chain_update(&self.module)
            .chain_update(&self.config)
            .finalize();
        hash[..8].iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

/// The whole policy state of a server.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sources {
    pub active: Option<Source>,
    pub shadow: Option<Source>,
    pub previous: Option<Source>,
}

#[derive(Serialize, Deserialize)]
struct Stored<'a> {
    #[serde(with = "serde_bytes")]
    module: &'a [u8],
    #[serde(with = "serde_bytes")]
    config: &'a [u8],
    on_fault: OnFault,
}

impl Sources {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn encode(&self) -> Vec<u8> {
        let stored = [&self.active, &self.shadow, &self.previous].map(|slot| {
            slot.as_ref().map(|source| Stored {
                module: &source.module,
                config: &source.config,
                on_fault: source.on_fault,
            })
        });
        // Sized once, since a buffer that grows is copied, and this runs on the main thread.
        let bytes = (stored.iter().flatten()).map(|it| it.module.len() + it.config.len());
        let buffer = Vec::with_capacity(bytes.sum::<usize>() + FRAMING_BYTES);
        postcard::to_io(&(FORMAT, stored), buffer).expect("plain bytes always encode")
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, LoadError> {
        let damaged = || LoadError::new("the stored policies are damaged");
        let (&format, body) = bytes.split_first().ok_or_else(damaged)?;
        if format != FORMAT {
            return Err(LoadError::new(format_args!(
                "the stored policies have format {format}, and this version reads {FORMAT}"
            )));
        }
        let Ok((stored, [])) = postcard::take_from_bytes::<[Option<Stored<'_>>; 3]>(body) else {
            return Err(damaged());
        };
        let [active, shadow, previous] = stored.map(|slot| {
            slot.map(|stored| Source {
                module: stored.module.into(),
                config: stored.config.into(),
                on_fault: stored.on_fault,
            })
        });
        Ok(Self {
            active,
            shadow,
            previous,
        })
    }
}
