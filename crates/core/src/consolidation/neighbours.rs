//! Finds answers that a model has written under another task's ID, without a request.
//!
//! Text has no second opinion, but it has a source. An answer that belongs to a neighbour shares more rare words with
//! the neighbour's text than with its own.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

/// How many times better a neighbour's text must match.
const MARGIN: f64 = 1.5;
/// Words are known by their first letters, so that an ending makes no difference.
const STEM: usize = 6;
/// Shorter words without a digit are mostly grammar.
const SHORTEST_WORD: usize = 4;
/// The weight of a word that the model uses whatever the text.
const HABIT: f64 = 0.25;
/// If this share of a batch's answers have a word of some task, they are drawn from their texts, and a single word
/// tells whose. Otherwise one may be chance, as in a translation.
const DRAWN_FROM_TEXTS: f64 = 0.75;

/// A whole answer of free text, or one string of a JSON answer.
pub struct Passage<'a> {
    /// The position of the task whose answer it is said to be.
    pub task: usize,
    pub text: &'a str,
    pub is_field: bool,
}

#[derive(Clone, Copy)]
struct Word {
    stem: u64,
    /// The whole word. A copied value must match in that.
    spelling: u64,
    is_telling: bool,
}

/// Where a word occurs.
#[derive(Default)]
struct Occurrences {
    tasks: Vec<usize>,
    passages: usize,
}

/// What a passage has in common with one text.
#[derive(Clone, Copy, Default)]
struct Overlap {
    task: usize,
    /// The sum of the shared words' rarity.
    score: f64,
    /// The telling words that its own text lacks. One that many answers use counts for little.
    borrowed: f64,
    /// The words that are spelt the same.
    spelt: usize,
}

/// How a passage matches the texts of its batch.
struct Match {
    own: Overlap,
    best_other: Overlap,
    /// All its words are in one other text, and not all in its own.
    is_copied_from_other: bool,
}

impl Match {
    fn prefers_other(&self) -> bool {
        self.best_other.score > MARGIN * self.own.score
    }
}

/// For each of the `texts` of a batch, whether one of its `passages` seems to be another's.
pub fn misplaced(texts: &[&str], passages: &[Passage<'_>], instructions: &str) -> Vec<bool> {
    let all_words: Vec<Vec<Word>> =
        passages.iter().map(|passage| distinct_words(passage.text)).collect();
    let mut index: HashMap<u64, Occurrences> = HashMap::new();
    for word in all_words.iter().flatten() {
        index.entry(word.spelling).or_default();
        index.entry(word.stem).or_default().passages += 1;
    }
    for (task, text) in texts.iter().enumerate() {
        for key in words(text).flat_map(|word| [word.stem, word.spelling]) {
            if let Some(found) = index.get_mut(&key).filter(|it| it.tasks.last() != Some(&task)) {
                found.tasks.push(task);
            }
        }
    }

    let compare = |(passage, words): (&Passage<'_>, &Vec<Word>)| {
        compare(passage.task, words, &index, texts.len())
    };
    let matches: Vec<Match> = passages.iter().zip(&all_words).map(compare).collect();
    let is_traced = |it: &&Match| {
        it.own.score > 0.0 || it.best_other.borrowed >= 1.0 || it.is_copied_from_other
    };
    let is_drawn_from_texts =
        matches.iter().filter(is_traced).count() as f64 >= DRAWN_FROM_TEXTS * matches.len() as f64;
    let mut fitting_answers = vec![Vec::new(); texts.len()];
    for (passage, found) in passages.iter().zip(&matches) {
        if found.own.score > 0.0 && !found.prefers_other() {
            fitting_answers[passage.task].push(passage.text);
        }
    }

    let (mut misplaced, mut offered) = (vec![false; texts.len()], None);
    for ((passage, own_words), found) in passages.iter().zip(&all_words).zip(matches) {
        let is_copied = found.is_copied_from_other && (passage.is_field || is_drawn_from_texts);
        // If the neighbour has a fitting answer of its own, and this is no copy of it, more is needed.
        let rivals = &fitting_answers[found.best_other.task];
        let is_rivalled = !rivals.is_empty() && !rivals.contains(&passage.text);
        let least_borrowed = 1 + u8::from(is_rivalled) + u8::from(!is_drawn_from_texts);
        if is_copied || found.prefers_other() && found.best_other.borrowed >= least_borrowed.into()
        {
            // A label that the instructions offer is not taken from any text.
            let offered: &HashSet<u64> = offered
                .get_or_insert_with(|| words(instructions).map(|word| word.spelling).collect());
            let is_label =
                own_words.len() <= 3 && own_words.iter().all(|it| offered.contains(&it.spelling));
            misplaced[passage.task] |= !is_label;
        }
    }
    misplaced
}

/// Whether so many answers of a batch are misplaced that the others cannot be trusted either.
pub fn is_muddled(misplaced: usize, answers: usize) -> bool {
    misplaced > 0 && 3 * misplaced >= answers
}

fn compare(task: usize, words: &[Word], index: &HashMap<u64, Occurrences>, tasks: usize) -> Match {
    let mut overlaps: Vec<Overlap> =
        (0..tasks).map(|task| Overlap { task, ..Overlap::default() }).collect();
    for word in words {
        let Occurrences { tasks: holders, passages } = &index[&word.stem];
        if word.is_telling && holders.len() < tasks {
            // A word that many answers use is the model's habit.
            let is_habit = *passages > (holders.len() + 1).max(tasks / 3) || *passages == tasks;
            let weight = if is_habit { HABIT } else { 1.0 };
            let borrowed = if holders.contains(&task) { 0.0 } else { weight };
            for holder in holders {
                overlaps[*holder].score += weight * (tasks as f64 / holders.len() as f64).ln();
                overlaps[*holder].borrowed += borrowed;
            }
        }
        for holder in &index[&word.spelling].tasks {
            overlaps[*holder].spelt += 1;
        }
    }
    let own = overlaps.swap_remove(task);
    let is_in_other = overlaps.iter().any(|other| other.spelt == words.len());
    Match {
        own,
        best_other: overlaps.into_iter().max_by(|a, b| a.score.total_cmp(&b.score)).unwrap_or(own),
        is_copied_from_other: is_in_other && own.spelt < words.len(),
    }
}

fn distinct_words(text: &str) -> Vec<Word> {
    let mut seen = HashSet::new();
    words(text).filter(|word| seen.insert(word.spelling)).collect()
}

/// Scripts that put no spaces between words, from Thai to Khmer and from kana to Han, are read in pairs of characters.
fn is_unspaced(c: char) -> bool {
    matches!(c, '\u{e00}'..='\u{109f}' | '\u{1780}'..='\u{17ff}' | '\u{3040}'..='\u{9fff}')
}

fn words(text: &str) -> impl Iterator<Item = Word> {
    let spaced =
        text.split(|c: char| !c.is_alphanumeric() || is_unspaced(c)).filter(|it| !it.is_empty());
    let spaced = spaced.map(|word| {
        let letters = || word.chars().flat_map(char::to_lowercase);
        let has_digit = word.contains(char::is_numeric);
        let stem = if has_digit { usize::MAX } else { STEM };
        Word {
            stem: hash(letters().take(stem), false),
            spelling: hash(letters(), true),
            is_telling: has_digit || letters().nth(SHORTEST_WORD - 1).is_some(),
        }
    });
    let pairs =
        text.chars().zip(text.chars().skip(1)).filter(|(a, b)| is_unspaced(*a) && is_unspaced(*b));
    spaced.chain(pairs.map(|(a, b)| Word {
        stem: hash([a, b].into_iter(), false),
        spelling: hash([a, b].into_iter(), true),
        is_telling: true,
    }))
}

/// Stems and spellings share one index, so a flag keeps them apart.
fn hash(letters: impl Iterator<Item = char>, is_spelling: bool) -> u64 {
    let mut hasher = DefaultHasher::new();
    is_spelling.hash(&mut hasher);
    letters.for_each(|letter| letter.hash(&mut hasher));
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn doubted(texts: &[&str], answers: &[&str], is_field: bool) -> Vec<usize> {
        let passage = |(task, text)| Passage { task, text, is_field };
        let passages: Vec<_> = answers.iter().copied().enumerate().map(passage).collect();
        let found = misplaced(texts, &passages, "Say `refund` or `other`.");
        (0..texts.len()).filter(|task| found[*task]).collect()
    }

    const NOTES: [&str; 4] = [
        "Anna Meier of Lyon asks where parcel K-17 has got to.",
        "Anna Roth of Ulm wants a refund for the broken kettle K-18.",
        "Ben Okafor of Lyon cannot log in since he changed his phone.",
        "Chloe Li of Oslo would like her money back.",
    ];

    #[test]
    fn a_value_that_stands_only_in_a_neighbours_text_is_doubted() {
        assert!(doubted(&NOTES, &["anna  meier", "Ulm", "Lyon", "refund"], true).is_empty());
        assert_eq!(doubted(&NOTES, &["Anna Roth", "K-17", "Ulm", "none"], true), [0, 1, 2]);
    }

    #[test]
    fn summaries_are_doubted_when_they_are_swapped() {
        let mut summaries = [
            "The customer is waiting for a parcel.",
            "The customer's kettle broke, and she asks to be refunded.",
            "The customer is locked out since he changed his phone.",
            "The customer asks for her money.",
        ];
        assert!(doubted(&NOTES, &summaries, false).is_empty());
        summaries.swap(1, 2);
        assert_eq!(doubted(&NOTES, &summaries, false), [1, 2]);
    }

    #[test]
    fn a_word_that_a_translation_shares_by_chance_is_no_doubt() {
        let texts = [
            "I would like some bread.",
            "The pain is gone.",
            "Good night.",
            "Where is the station?",
        ];
        let answers =
            ["Je voudrais du pain.", "La douleur a disparu.", "Bonne nuit.", "Où est la gare ?"];
        assert!(doubted(&texts, &answers, false).is_empty());
    }

    #[test]
    fn text_without_spaces_is_traced_too() {
        let texts = ["我的包裹还没有送到上海", "这个水壶坏了我想退款", "换了手机以后无法登录"];
        assert!(doubted(&texts, &["包裹未送到", "水壶损坏要求退款", "无法登录"], false).is_empty());
        assert_eq!(
            doubted(&texts, &["水壶损坏要求退款", "无法登录", "包裹未送到"], false),
            [0, 1, 2]
        );
    }
}
