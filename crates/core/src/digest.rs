//! Names, from content or from chance.

use std::hash::{BuildHasher, RandomState};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use sha2::{Digest, Sha256};

pub const DIGEST_LENGTH: usize = 22;

/// 128 bits of a hash of `parts`. Lengths are hashed too, so that no two lists run together.
pub fn digest<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    of_bytes(parts.into_iter().map(str::as_bytes))
}

pub fn of_bytes<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    URL_SAFE_NO_PAD.encode(&hash.finalize()[..16])
}

/// The standard library seeds its hashers from the operating system.
pub fn random() -> u64 {
    RandomState::new().hash_one(())
}

/// An ID that is never used again, as a row's own would be once it is deleted.
pub fn random_id() -> i64 {
    (random() >> 1) as i64 | 1
}

/// A new name that is short, and easy for a model to copy.
pub fn random_name() -> String {
    const SIGNS: &[u8; 31] = b"abcdefghjkmnpqrstuvwxyz23456789";
    let number = random();
    (0..12).map(|place| char::from(SIGNS[(number / 31u64.pow(place) % 31) as usize])).collect()
}
