//! Policies as a snapshot or a primary gives them.

#![no_main]
#![allow(dead_code, reason = "the included files have other uses")]

#[path = "../../../host/src/source.rs"]
mod source;
#[path = "../../../host/src/text.rs"]
mod text;

use source::Sources;
use text::LoadError;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match Sources::decode(bytes) {
    Ok(sources) => {
        let encoded = sources.encode();
        assert!(encoded.len() <= bytes.len());
        assert_eq!(Sources::decode(&encoded), Ok(sources));
        assert!(Sources::decode(&bytes[..bytes.len() - 1]).is_err());
        assert!(Sources::decode(&[bytes, &[0]].concat()).is_err());
    }
    Err(error) => fencepost_fuzz::assert_one_line(&error.to_string()),
});
