//! Refuses a template whose compiling would overflow the stack, with a message that names the line.
//!
//! The template compiler bounds brackets and blocks. But it also recurses once for each link of a
//! chain such as `a + b + …`, `a.b.…` or `elif … elif …`, and does not count those.

use minijinja::Environment;
use minijinja::machinery::{Token, tokenize};

const MOST_IN_A_TAG: usize = 300;
const MOST_ELIFS: usize = 100;

pub(super) fn check(source: &str, environment: &Environment<'_>) -> Result<(), String> {
    let (mut in_tag, mut elifs) = (0, 0);
    // The compiler stops at the same bad token, and explains it.
    for (token, span) in tokenize(source, false, environment.syntax().clone()).map_while(Result::ok)
    {
        match token {
            Token::VariableStart | Token::BlockStart => in_tag = 0,
            Token::Ident("elif") => elifs += 1,
            // A long list of plain values is flat.
            Token::Str(_) | Token::String(_) | Token::Int(_) | Token::Float(_) => {}
            Token::Comma | Token::Colon => {}
            Token::VariableEnd | Token::BlockEnd | Token::TemplateData(_) => {}
            _ => in_tag += 1,
        }
        let line = span.start_line;
        if in_tag > MOST_IN_A_TAG {
            return Err(format!(
                "a tag in line {line} holds over {MOST_IN_A_TAG} names and operators; split it, \
                 or pass its data in `vars`"
            ));
        }
        if elifs > MOST_ELIFS {
            return Err(format!(
                "it holds over {MOST_ELIFS} `elif` tags by line {line}; look the cases up in `vars`"
            ));
        }
    }
    Ok(())
}
