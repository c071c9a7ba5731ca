//! The source of fencing tokens.
//!
//! A token is the time in microseconds, or one more than the last if that is larger. So a freed
//! name needs no counter, and a server that lost everything still starts above its past.

use crate::bounds::CLOCK_SKEW;
use crate::{Instant, Token};

#[derive(Debug, Default)]
pub struct Tokens {
    last: u64,
    /// The newest token of a primary, and when it arrived.
    heard: Option<(Token, Instant)>,
}

impl Tokens {
    #[inline]
    pub fn next(&mut self, now: Instant) -> Token {
        self.last = (self.last + 1).max(now.0);
        Token(self.last)
    }

    /// No token so far is above this.
    pub fn reading(&self, now: Instant) -> Token {
        Token(self.last.max(now.0))
    }

    /// Stays above a token from elsewhere.
    pub fn observe(&mut self, now: Instant, token: Token) {
        self.last = self.last.max(token.0);
        if self.heard.is_none_or(|(newest, _)| newest < token) {
            self.heard = Some((token, now));
        }
    }

    /// The highest that it has issued or been told of.
    pub fn last(&self) -> Token {
        Token(self.last)
    }

    /// Rises above any token that the former primary issued and never passed on.
    pub fn take_over(&mut self, now: Instant) {
        let theirs = (self.heard.take()).map_or(0, |(token, at)| token.0 + now.micros_since(at));
        self.last = self.reading(now).0.max(theirs) + CLOCK_SKEW.micros();
    }
}
