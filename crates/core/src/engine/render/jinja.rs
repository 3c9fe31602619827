//! Compiles and renders a template. Only a worker may, as either can end the process.

use std::collections::{BTreeSet, HashMap};
use std::error::Error as _;
use std::io::{self, Write};
use std::sync::Arc;

use llm_batcher_base::text::excerpt;
use minijinja::value::{Enumerator, Kwargs, Object, Serde};
use minijinja::{AutoEscape, Environment, ErrorKind, UndefinedBehavior, Value, context};
use parking_lot::Mutex;

use super::limits::Limits;
use super::wire::{Fault, Form, ItemUse, Kind};
use super::{nesting, too_long, usable};
use crate::queue::job::PromptSource;

const NAME: &str = "template";
/// In characters: more than any key or path has.
const LONGEST_QUESTION: usize = 40_000;
/// In bytes of JSON.
const MOST_STATE_KEPT: usize = 32 << 20;

/// Puts a question to the parent, which alone has the store and the roots.
pub type Ask = fn(Kind, &str) -> Result<Vec<u8>, Vec<u8>>;
/// The text of the file at a path: as a document, or if the flag is set, as it is written.
pub type ReadFile = Arc<dyn Fn(&str, bool) -> Result<String, Fault> + Send + Sync>;

/// A compiled template, with what it may see.
pub struct Compiled {
    environment: Environment<'static>,
    state: Arc<State>,
    vars: Value,
    read: ReadFile,
    /// Its inputs are paths.
    is_of_files: bool,
    /// It reads those files.
    uses_text: bool,
    /// It may test for null, or write JSON.
    tells_null: bool,
    prompt_bytes: usize,
}

impl Compiled {
    pub fn new(
        form: &Form<'_>,
        limits: Limits,
        state: Arc<State>,
        read: ReadFile,
    ) -> Result<Self, String> {
        let (PromptSource::Template { source, vars } | PromptSource::Files { source, vars, .. }) =
            &*form.source
        else {
            return Err("there is no template; give one".into());
        };
        let mut environment = Environment::new();
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        // A model would take "None" for a part of the text.
        environment.set_formatter(|out, state, value| match value.is_none() {
            true => Ok(()),
            false => minijinja::escape_formatter(out, state, value),
        });
        environment.set_fuel(Some(limits.fuel));
        environment.set_recursion_limit(100);
        // Release builds would otherwise not say which name is undefined.
        environment.set_debug(true);
        if form.confined {
            // It is the short way to a value that holds itself, and so to a worker's end.
            environment.remove_global("namespace");
        }
        nesting::check(source, &environment)?;
        // Any other template may be rendered on another machine.
        if form.source.may_read_files() {
            let read = Arc::clone(&read);
            environment.add_function("file", move |path: &str, options: Kwargs| {
                let is_raw = options.get::<Option<bool>>("raw")?.unwrap_or(false);
                options.assert_all_used()?;
                read(&excerpt(path, LONGEST_QUESTION), is_raw).map_err(|fault| {
                    minijinja::Error::new(ErrorKind::InvalidOperation, fault.to_string())
                        .with_source(fault)
                })
            });
        }
        environment
            .add_template_owned(NAME, source.to_owned())
            .map_err(|error| explain(&error, source))?;
        let mut compiled = Self {
            environment,
            state,
            vars: Serde(vars).into(),
            read,
            is_of_files: matches!(*form.source, PromptSource::Files { .. }),
            uses_text: false,
            tells_null: ["none", "None", "tojson"].iter().any(|word| source.contains(word)),
            prompt_bytes: limits.prompt_bytes,
        };
        if compiled.is_of_files {
            let uses = compiled.item_use();
            compiled.uses_text = uses.is_whole || uses.fields.iter().any(|field| field == "text");
        }
        Ok(compiled)
    }

    pub fn item_use(&self) -> ItemUse {
        let Ok(template) = self.environment.get_template(NAME) else { return ItemUse::default() };
        // Jinja tells `item.a`, but takes `item["a b"]` for a use of the whole. So each of those is
        // noted, and then put out of its sight.
        let mut parts = template.source().split("item[");
        let (mut rest, mut fields) = (parts.next().unwrap_or_default().to_owned(), BTreeSet::new());
        for part in parts {
            let quote = part.trim_start().chars().next().filter(|c| matches!(c, '"' | '\''));
            let field = quote.and_then(|quote| part.split(quote).nth(1));
            rest.extend([if field.is_some() { "vars[" } else { "item[" }, part]);
            fields.extend(field.map(String::from));
        }
        let bare: String = rest.split_whitespace().collect();
        let is_only_shown =
            !["item[", "=item", "(item", ",item", "|attr"].iter().any(|it| bare.contains(it));
        let rest = without_slices(&rest);
        let rest = self.environment.template_from_str(&rest);
        let names = rest.map(|rest| rest.undeclared_variables(true)).unwrap_or_default();
        let dotted = names.iter().filter_map(|name| name.strip_prefix("item.")?.split('.').next());
        fields.extend(dotted.map(String::from));
        let unspaced =
            template.source().replace(|c: char| c.is_whitespace() || "\"']".contains(c), "");
        let is_optional = |field: &&String| {
            let field = field.replace(char::is_whitespace, "");
            let guards = ["|default", "|d(", "isdefined", "isnotdefined", "isundefined"];
            guards.iter().any(|guard| unspaced.contains(&format!("{field}{guard}")))
        };
        ItemUse {
            optional: fields.iter().filter(is_optional).cloned().collect(),
            fields: fields.into_iter().collect(),
            is_whole: names.contains("item"),
            is_only_shown,
        }
    }

    /// The prompt for one input of its job.
    pub fn render(&self, input: &str) -> Result<String, Fault> {
        let mut item = if self.is_of_files {
            // Reading a picture attaches it.
            let text = self.uses_text.then(|| (self.read)(input, false)).transpose();
            let text = text.map_err(|fault| Fault::File(fault.to_string()))?;
            Some(serde_json::json!({"path": input, "text": text}))
        } else {
            serde_json::from_str(input).ok()
        };
        item.iter_mut().filter(|_| !self.tells_null).for_each(blank_nulls);
        self.state.forget_if_large();
        let limit = self.prompt_bytes;
        let template = self
            .environment
            .get_template(NAME)
            .map_err(|error| Fault::Template(error.to_string()))?;
        let context = context! {
            vars => self.vars.clone(),
            state => Value::from_dyn_object(Arc::clone(&self.state)),
            item => item.map_or(Value::UNDEFINED, |item| Serde(&item).into()),
        };
        let mut output = Bounded { bytes: Vec::new(), limit };
        let prompt = match template.render_captured_to(context, &mut output) {
            Ok(_) => usable(String::from_utf8_lossy(&output.bytes).into_owned(), limit),
            Err(error) if error.kind() == ErrorKind::WriteFailure => Err(too_long(limit)),
            Err(error) => {
                return Err(match error.source().and_then(|source| source.downcast_ref()) {
                    Some(fault @ Fault::File(_)) => fault.clone(),
                    _ => Fault::Template(explain(&error, template.source())),
                });
            }
        };
        prompt.map_err(|problem| match self.is_of_files {
            true => Fault::File(format!("with `{input}`, {problem}")),
            false => Fault::Template(problem),
        })
    }
}

/// Jinja does not tell what a slice is taken of, as in `item.text[:500]`. So each becomes an index by a list of its bounds.
fn without_slices(source: &str) -> String {
    let indexed = |part: &str| match part.split_once(']') {
        Some((inside, after))
            if inside.contains(':') && !inside.contains(['"', '\'', '{', '}']) =>
        {
            let bounds: Vec<&str> =
                inside.split(':').filter(|bound| !bound.trim().is_empty()).collect();
            format!("[{}]]{after}", bounds.join(","))
        }
        _ => part.into(),
    };
    source.split('[').map(indexed).collect::<Vec<_>>().join("[")
}

/// Makes each null an empty text, so that filters such as `trim` do not spell it out either.
fn blank_nulls(value: &mut serde_json::Value) {
    match value {
        serde_json::Value::Null => *value = "".into(),
        serde_json::Value::Array(items) => items.iter_mut().for_each(blank_nulls),
        serde_json::Value::Object(fields) => fields.values_mut().for_each(blank_nulls),
        _ => {}
    }
}

fn explain(error: &minijinja::Error, source: &str) -> String {
    let spot = error.range().and_then(|range| source.get(range)).unwrap_or_default();
    let spot = excerpt(spot, 80);
    let remedy = match error.kind() {
        ErrorKind::OutOfFuel => {
            "it ran too long; shorten its loops, or raise `limits.templateFuel`"
        }
        ErrorKind::UndefinedError => {
            "a template sees `vars`, `state` and `item`; supply the value, or use `| default(…)`"
        }
        _ => "correct the template",
    };
    // It may quote a value of any size.
    let error = error.to_string();
    let error = excerpt(&error, 2_000);
    format!("{error} at `{spot}`; {remedy}")
}

struct Bounded {
    bytes: Vec<u8>,
    limit: usize,
}

impl Write for Bounded {
    fn write(&mut self, more: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + more.len() > self.limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(more)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A company's state. Each key is fetched when first used, then holds still for the whole batch.
#[derive(Debug)]
pub struct State {
    ask: Ask,
    seen: Mutex<Seen>,
}

#[derive(Debug, Default)]
struct Seen {
    values: HashMap<String, Option<Value>>,
    bytes: usize,
}

impl State {
    pub fn new(ask: Ask) -> Arc<Self> {
        Arc::new(Self { ask, seen: Mutex::default() })
    }

    /// So that prompts which each read another value do not add up.
    fn forget_if_large(&self) {
        let mut seen = self.seen.lock();
        if seen.bytes > MOST_STATE_KEPT {
            *seen = Seen::default();
        }
    }
}

impl Object for State {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        // Spelling out a list could take any amount of memory, and no fuel.
        let key = (key.as_str().is_some() || key.is_number()).then(|| key.to_string())?;
        let Seen { values, bytes } = &mut *self.seen.lock();
        let load = |key: &String| {
            let json = (self.ask)(Kind::State, &excerpt(key, LONGEST_QUESTION)).ok()?;
            *bytes += json.len();
            Some(Serde(serde_json::from_slice::<serde_json::Value>(&json).ok()?).into())
        };
        values.entry(key).or_insert_with_key(load).clone()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let json = (self.ask)(Kind::Keys, "").unwrap_or_default();
        let keys: Vec<String> = serde_json::from_slice(&json).unwrap_or_default();
        Enumerator::Values(keys.into_iter().map(Value::from).collect())
    }
}
