//! A RESP2 or RESP3 reply, with accessors that panic when its shape is not the expected one.

use std::fmt;
use std::io::{self, BufRead};

#[derive(Clone, PartialEq)]
pub enum Reply {
    Nil,
    Int(i64),
    /// A simple, bulk or verbatim string, a double or a big number.
    Bytes(Vec<u8>),
    Error(String),
    /// An array, a set or a push.
    Array(Vec<Reply>),
    Map(Vec<(Reply, Reply)>),
}

impl Reply {
    pub fn read_from(input: &mut impl BufRead) -> io::Result<Self> {
        let mut line = Vec::new();
        input.read_until(b'\n', &mut line)?;
        let Some((&kind, rest)) = line.strip_suffix(b"\r\n").and_then(<[u8]>::split_first) else {
            return Err(io::ErrorKind::UnexpectedEof.into());
        };
        let text = String::from_utf8_lossy(rest);
        let number = || text.parse::<i64>().map_err(io::Error::other);
        Ok(match kind {
            b'_' => Self::Nil,
            b'$' | b'*' if number()? < 0 => Self::Nil,
            b':' => Self::Int(number()?),
            b'#' => Self::Int((rest == b"t").into()),
            b'+' | b',' | b'(' => Self::Bytes(rest.to_vec()),
            b'-' => Self::Error(text.into_owned()),
            b'$' | b'=' => {
                let length = number()? as usize;
                let mut body = vec![0; length + 2];
                input.read_exact(&mut body)?;
                let start = if kind == b'=' { "txt:".len() } else { 0 };
                Self::Bytes(body[start..length].to_vec())
            }
            b'*' | b'~' | b'>' => {
                let items = (0..number()?).map(|_| Self::read_from(input));
                Self::Array(items.collect::<io::Result<_>>()?)
            }
            b'%' => {
                let pairs =
                    (0..number()?).map(|_| Ok((Self::read_from(input)?, Self::read_from(input)?)));
                Self::Map(pairs.collect::<io::Result<_>>()?)
            }
            _ => {
                return Err(io::Error::other(format!(
                    "not RESP: {}",
                    line.escape_ascii()
                )));
            }
        })
    }

    pub fn is_nil(&self) -> bool {
        *self == Self::Nil
    }

    /// Whether this is an error whose first word is `code`.
    pub fn is_error(&self, code: &str) -> bool {
        matches!(self, Self::Error(text) if text.split(' ').next() == Some(code))
    }

    /// Asserts an error whose first word is `code`, and returns all its text.
    #[track_caller]
    pub fn error(&self, code: &str) -> String {
        match self {
            Self::Error(text) if self.is_error(code) => text.clone(),
            _ => panic!("expected a {code} error, got {self:?}"),
        }
    }

    #[track_caller]
    pub fn int(&self) -> i64 {
        match self {
            Self::Int(number) => *number,
            _ => panic!("expected an integer, got {self:?}"),
        }
    }

    #[track_caller]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            _ => panic!("expected a string, got {self:?}"),
        }
    }

    #[track_caller]
    pub fn text(&self) -> String {
        String::from_utf8_lossy(self.bytes()).into_owned()
    }

    #[track_caller]
    pub fn items(&self) -> &[Self] {
        match self {
            Self::Array(items) => items,
            _ => panic!("expected an array, got {self:?}"),
        }
    }

    /// The value under `key` in a map, or in the flat array that RESP2 makes of one.
    pub fn get(&self, key: &str) -> Option<&Self> {
        match self {
            Self::Map(pairs) => pairs.iter().find(|pair| pair.0 == key).map(|pair| &pair.1),
            Self::Array(items) => items
                .chunks_exact(2)
                .find(|pair| pair[0] == key)
                .map(|pair| &pair[1]),
            _ => None,
        }
    }

    #[track_caller]
    pub fn field(&self, key: &str) -> &Self {
        let Some(value) = self.get(key) else {
            panic!("expected a map with {key:?}, got {self:?}");
        };
        value
    }

    /// The `(token, ttl, waited)` of a grant.
    #[track_caller]
    pub fn grant(&self) -> (i64, i64, i64) {
        match self {
            Self::Array(items) if items.len() == 3 => {
                (items[0].int(), items[1].int(), items[2].int())
            }
            _ => panic!("expected a grant, got {self:?}"),
        }
    }

    #[track_caller]
    pub fn token(&self) -> i64 {
        self.grant().0
    }
}

impl PartialEq<i64> for Reply {
    fn eq(&self, other: &i64) -> bool {
        *self == Self::Int(*other)
    }
}

impl PartialEq<&str> for Reply {
    fn eq(&self, other: &&str) -> bool {
        matches!(self, Self::Bytes(bytes) if bytes == other.as_bytes())
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nil => write!(f, "nil"),
            Self::Int(number) => write!(f, "{number}"),
            Self::Bytes(bytes) => write!(f, "\"{}\"", bytes.escape_ascii()),
            Self::Error(text) => write!(f, "error {text:?}"),
            Self::Array(items) => items.fmt(f),
            Self::Map(pairs) => f
                .debug_map()
                .entries(pairs.iter().map(|(k, v)| (k, v)))
                .finish(),
        }
    }
}
