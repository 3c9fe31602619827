//! Builds prompts at the moment they are sent, from templates and closures. This blocks.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError};

use minijinja::value::{Enumerator, Object, Serde};
use minijinja::{AutoEscape, Environment, ErrorKind, UndefinedBehavior, Value, context};
use tokio::runtime::Handle;

use super::Engine;
use crate::operations::Store;
use crate::operations::lease::{Lease, Leased};
use crate::queue::job::PromptSource;
use crate::setup::Setup;
use crate::storage::{self, Sql, state};
use crate::task::{Cause, Code, TaskError};

const NAME: &str = "template";

/// Builds a prompt, or says why it cannot.
pub type PromptFn = Arc<dyn Fn() -> Result<String, String> + Send + Sync>;

/// A compiled template, with what it may see.
pub struct Template {
    environment: Environment<'static>,
    setup: Arc<Setup>,
    state: Value,
    vars: Value,
}

impl Template {
    fn new(
        setup: &Arc<Setup>,
        source: &str,
        vars: &serde_json::Value,
        state: Value,
    ) -> Result<Self, String> {
        let limits = setup.config.limits;
        let mut environment = Environment::new();
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(limits.template_fuel.get() as u64));
        environment.set_recursion_limit(100);
        // Release builds would otherwise not say which name is undefined.
        environment.set_debug(true);
        if setup.tenant.is_some() {
            // With it a value can hold itself, and overflow the stack of a server that others share.
            environment.remove_global("namespace");
        }
        super::nesting::check(source, &environment)?;
        let files = Arc::clone(setup);
        environment.add_function("file", move |path: &str| {
            let text = files.roots.read(path, limits.max_prompt_bytes.get());
            text.map_err(|problem| minijinja::Error::new(ErrorKind::InvalidOperation, problem))
        });
        environment
            .add_template_owned(NAME, source.to_owned())
            .map_err(|error| explain(&error, source))?;
        Ok(Self { environment, setup: Arc::clone(setup), state, vars: Serde(vars).into() })
    }

    /// The fields of `item` that it names.
    pub fn item_fields(&self) -> Vec<String> {
        let Ok(template) = self.environment.get_template(NAME) else { return Vec::new() };
        let names = template.undeclared_variables(true);
        let dotted = names.iter().filter_map(|name| name.strip_prefix("item.")?.split('.').next());
        let quoted = template.source().split("item[").skip(1).filter_map(|rest| {
            let quote = rest.trim_start().chars().next().filter(|c| matches!(c, '"' | '\''))?;
            rest.split(quote).nth(1)
        });
        dotted.chain(quoted).map(String::from).collect::<BTreeSet<_>>().into_iter().collect()
    }

    pub fn render(&self, item: Option<&serde_json::Value>) -> Result<String, String> {
        let limit = self.setup.config.limits.max_prompt_bytes.get();
        let template = self.environment.get_template(NAME).map_err(|error| error.to_string())?;
        let item = item.map_or(Value::UNDEFINED, |item| Serde(item).into());
        let context =
            context! { vars => self.vars.clone(), state => self.state.clone(), item => item };
        let mut output = Bounded { bytes: Vec::new(), limit };
        match template.render_captured_to(context, &mut output) {
            Ok(_) => usable(String::from_utf8_lossy(&output.bytes).into_owned(), limit),
            Err(error) if error.kind() == ErrorKind::WriteFailure => Err(too_long(limit)),
            Err(error) => Err(explain(&error, template.source())),
        }
    }

    /// The prompt for one input of a job with this `source`.
    pub fn render_input(&self, source: &PromptSource, input: &str) -> Result<String, String> {
        let PromptSource::Files { .. } = source else {
            return self.render(serde_json::from_str(input).ok().as_ref());
        };
        let text = self.setup.roots.read(input, self.setup.config.limits.max_prompt_bytes.get())?;
        self.render(Some(&serde_json::json!({"path": input, "text": text})))
    }
}

fn explain(error: &minijinja::Error, source: &str) -> String {
    let spot = error.range().and_then(|range| source.get(range)).unwrap_or_default();
    let spot = llm_batcher_base::text::excerpt(spot, 80);
    let remedy = match error.kind() {
        ErrorKind::OutOfFuel => {
            "it ran too long; shorten its loops, or raise `limits.templateFuel`"
        }
        ErrorKind::UndefinedError => {
            "a template sees `vars`, `state` and `item`; supply the value, or use `| default(…)`"
        }
        _ => "correct the template",
    };
    format!("{error} at `{spot}`; {remedy}")
}

fn too_long(limit: usize) -> String {
    format!("the prompt came to over {limit} bytes; shorten it, or raise `limits.maxPromptBytes`")
}

fn usable(prompt: String, limit: usize) -> Result<String, String> {
    match prompt.trim().is_empty() {
        true => Err("the prompt came out blank; make it produce some text".into()),
        false if prompt.len() > limit => Err(too_long(limit)),
        false => Ok(prompt),
    }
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
struct State {
    store: Store,
    company: String,
    seen: Mutex<HashMap<String, Option<Value>>>,
}

impl State {
    fn fetch<T: Send + 'static>(
        &self,
        op: impl FnOnce(Sql<'_>, &str) -> storage::Result<T> + Send + 'static,
    ) -> Option<T> {
        let company = self.company.clone();
        Handle::current().block_on(self.store.read(move |tx| op(tx.sql, &company))).ok()
    }
}

impl Object for State {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        // Spelling out a list could take any amount of memory, and no fuel.
        let key = (key.as_str().is_some() || key.is_number()).then(|| key.to_string())?;
        let mut seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        let load = || {
            let key = key.clone();
            let json = self.fetch(move |sql, company| state::get(sql, company, &key))??;
            Some(Serde(serde_json::from_str::<serde_json::Value>(&json).ok()?).into())
        };
        seen.entry(key.clone()).or_insert_with(load).clone()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let keys = self.fetch(state::keys).unwrap_or_default();
        Enumerator::Values(keys.into_iter().map(Value::from).collect())
    }
}

impl Engine {
    /// Compiles a template for `company`. Render it only where blocking is allowed.
    pub fn template(
        &self,
        company: &str,
        source: &str,
        vars: &serde_json::Value,
    ) -> Result<Template, String> {
        let company = self.company(Some(company.into())).map_err(|error| error.to_string())?;
        Template::new(&self.setup, source, vars, self.state_of(&company))
    }

    fn state_of(&self, company: &str) -> Value {
        Value::from_object(State {
            store: self.store.clone(),
            company: company.into(),
            seen: Mutex::default(),
        })
    }

    /// The prompt of each task of `lease`. Whatever goes wrong fails that task alone.
    pub(super) fn render(&self, lease: &Lease) -> Vec<Result<String, TaskError>> {
        let state = self.state_of(&lease.company);
        let setup = match &lease.spec.tenant {
            Some(company) => self.setup.confined_to(company),
            None => Arc::clone(&self.setup),
        };
        let mut templates: HashMap<&str, Result<Template, String>> = HashMap::new();
        let mut prompts = Vec::new();
        for task in &lease.tasks {
            let Some(kind) = task.source.as_deref() else {
                prompts.push(Err(Cause::Damaged.into()));
                continue;
            };
            let prompt = catch_unwind(AssertUnwindSafe(|| match kind {
                PromptSource::Prompts => Ok(task.input.clone()),
                PromptSource::Closure => self.call_closure(task),
                PromptSource::Template { source, vars } | PromptSource::Files { source, vars } => {
                    let compile = || Template::new(&setup, source, vars, state.clone());
                    let template = templates
                        .entry(&task.job)
                        .or_insert_with(compile)
                        .as_ref()
                        .map_err(Clone::clone)?;
                    template.render_input(kind, &task.input)
                }
            }));
            let prompt = prompt.unwrap_or_else(|panic| {
                let message = panic
                    .downcast_ref::<String>()
                    .map(String::as_str)
                    .or(panic.downcast_ref::<&str>().copied());
                Err(format!("building it panicked: {}", message.unwrap_or("no message")))
            });
            prompts.push(prompt.map_err(|cause| {
                Code::RenderFailed.because(format!("the prompt could not be built: {cause}"))
            }));
        }
        prompts
    }

    fn call_closure(&self, task: &Leased) -> Result<String, String> {
        let closure = self.local_jobs().get(&task.job).and_then(|job| job.closure.clone());
        usable(
            closure.ok_or("its closure has gone")?()?,
            self.setup.config.limits.max_prompt_bytes.get(),
        )
    }
}
