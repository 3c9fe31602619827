//! Hides what looks like a key. An agent's titles and errors often quote a whole command line.

const MASK: &str = "***";
const SECRET_NAMES: [&str; 4] = ["key", "token", "secret", "password"];

pub fn mask(text: &str) -> String {
    let is_word = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '-');
    let (mut masked, mut rest, mut previous) = (String::new(), text, "");
    while let Some(start) = rest.find(is_word) {
        let (gap, tail) = rest.split_at(start);
        let announced = announces_secret(previous, gap);
        // A value that is known to be secret runs on through dots, slashes and the like.
        let ends = |c: char| match announced {
            true => c.is_whitespace() || matches!(c, '"' | '\'' | '&'),
            false => !is_word(c),
        };
        let (word, after) = tail.split_at(tail.find(ends).unwrap_or(tail.len()));
        masked.extend([gap, if announced || looks_random(word) { MASK } else { word }]);
        (rest, previous) = (after, word);
    }
    masked + rest
}

/// `Bearer …`, `API_KEY=…`, `x-api-key: …` or `--password …`.
fn announces_secret(word: &str, gap: &str) -> bool {
    let word = word.to_ascii_lowercase();
    let is_secret = SECRET_NAMES.iter().any(|name| word.ends_with(name));
    match gap.trim_matches([' ', '"', '\'']) {
        "" => word == "bearer" || is_secret && word.starts_with("--"),
        "=" | ":" => is_secret,
        _ => false,
    }
}

fn looks_random(word: &str) -> bool {
    let is_noise = |part: &str| part.len() >= 32 && part.contains(|c: char| c.is_ascii_digit());
    word.starts_with("sk-") && word.len() >= 12 || word.split(['-', '_']).any(is_noise)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_go_and_the_rest_stays() {
        for (text, expected) in [
            ("curl -H 'Authorization: Bearer a.b/c' é", "curl -H 'Authorization: Bearer ***' é"),
            ("MY_API_KEY=\"hunter2\" run --password x", "MY_API_KEY=\"***\" run --password ***"),
            ("bad key sk-proj-abcdefgh.", "bad key ***."),
            ("use ghp_0123456789abcdef0123456789abcdef0123", "use ***"),
            ("src/token.rs has the key to task-list", "src/token.rs has the key to task-list"),
        ] {
            assert_eq!(mask(text), expected);
        }
    }
}
