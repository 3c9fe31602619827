//! Turns texts into sparse vectors: hashed words and runs of characters, weighted by how few texts have them.

/// Features are hashed to so many bits.
pub const BITS: u32 = 18;
/// The lengths of the runs of characters, in bytes. That is three or four Latin letters, two or three Cyrillic ones,
/// and one or two Chinese characters, so no script needs to be told apart or split into words.
const RUN_BYTES: std::ops::RangeInclusive<usize> = 3..=6;
const LONGEST_RUN: usize = 4;
/// A word is far outnumbered by its runs, so it counts this many times.
const WORD_WEIGHT: f32 = 1.5;

/// A hash, and its weight.
pub type Feature = (u32, f32);

/// The texts of one job.
#[derive(Debug)]
pub struct Corpus<'a> {
    texts: Vec<&'a str>,
    /// The inverse document frequency of each hash.
    rarity: Vec<f32>,
}

impl<'a> Corpus<'a> {
    pub fn new(texts: impl IntoIterator<Item = &'a str>) -> Self {
        let texts = without_common_ends(texts.into_iter().collect());
        let mut counts = vec![0_u32; 1 << BITS];
        for text in &texts {
            for (hash, _) in hashes(text) {
                counts[hash as usize] += 1;
            }
        }
        let all = texts.len() as f32;
        let rarity = |count: u32| ((1.0 + all) / (1.0 + count as f32)).ln();
        Self { texts, rarity: counts.into_iter().map(rarity).collect() }
    }

    /// The features of the text `at` this place, as a vector of length 1.
    pub(crate) fn features(&self, at: usize) -> Vec<Feature> {
        let mut features = hashes(self.texts[at]);
        for (hash, weight) in &mut features {
            *weight *= self.rarity[*hash as usize];
        }
        let length = features.iter().map(|(_, weight)| weight * weight).sum::<f32>().sqrt();
        for (_, weight) in &mut features {
            *weight /= length.max(f32::EPSILON);
        }
        features
    }
}

/// Takes off the whole words with which all `texts` start and end, as those of one template do.
fn without_common_ends(texts: Vec<&str>) -> Vec<&str> {
    let Some(&first) = texts.first() else { return texts };
    let (mut start, mut end) = (first, first);
    for text in &texts {
        let same = start.bytes().zip(text.bytes()).take_while(|(a, b)| a == b).count();
        start = &start[..start.floor_char_boundary(same)];
        let same = end.bytes().rev().zip(text.bytes().rev()).take_while(|(a, b)| a == b).count();
        end = &end[end.ceil_char_boundary(end.len() - same)..];
    }
    let start = start.trim_end_matches(char::is_alphanumeric);
    let end = end.trim_start_matches(char::is_alphanumeric);
    let rests = texts.into_iter().map(|text| &text[start.len()..]);
    rests.map(|rest| rest.strip_suffix(end).unwrap_or(rest)).collect()
}

/// The distinct words, pairs of words and runs of characters of `text`.
fn hashes(text: &str) -> Vec<Feature> {
    let text = format!(" {} ", text.to_lowercase());
    let mut features = Vec::with_capacity(3 * text.len());
    let mut previous = 0;
    for word in text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()) {
        let own = word.chars().fold(1, mix);
        features.push((shorten(own), WORD_WEIGHT));
        features.push((shorten(word.chars().fold(previous, mix)), WORD_WEIGHT));
        previous = own;
    }
    for (start, _) in text.char_indices() {
        let (mut hash, mut bytes) = (2, 0);
        for character in text[start..].chars().take(LONGEST_RUN) {
            hash = mix(hash, character);
            bytes += character.len_utf8();
            if RUN_BYTES.contains(&bytes) {
                features.push((shorten(hash), 1.0));
            }
        }
    }
    features.sort_unstable_by_key(|(hash, _)| *hash);
    features.dedup_by_key(|(hash, _)| *hash);
    features
}

/// Multiplicative hashing. The standard library's hasher is several times slower, and a collision here is harmless.
fn mix(hash: u64, character: char) -> u64 {
    (hash.rotate_left(23) ^ (u64::from(character) << 2)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn shorten(hash: u64) -> u32 {
    (hash >> (u64::BITS - BITS)) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_templates_words_are_taken_off_but_no_part_of_a_word_or_a_character() {
        assert_eq!(without_common_ends(vec!["Sort: café. Go", "Sort: cafè. Go"]), ["café", "cafè"]);
        assert_eq!(without_common_ends(vec!["a b", "a b b"]), ["b", "b"]);
        assert_eq!(without_common_ends(vec!["same.", "same."]), ["", ""]);
    }
}
