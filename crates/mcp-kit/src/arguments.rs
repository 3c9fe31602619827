//! Reads a tool's arguments as hosts really send them, and says exactly what is wrong with them.
//!
//! The schema does the checking rather than serde, whose errors lose the argument's name inside a
//! flattened struct.

use std::fmt::{self, Display};

use llm_batcher_base::json::ValueAllowance;
use llm_batcher_base::text::{closest, excerpt};
use rmcp::model::JsonObject;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Number, Value};

use crate::{Refusal, schema};

/// The arguments of one call, as yet unchecked.
#[derive(Debug, Clone, Default, Hash)]
pub struct Arguments(JsonObject);

impl From<JsonObject> for Arguments {
    fn from(arguments: JsonObject) -> Self {
        Self(arguments)
    }
}

impl Arguments {
    /// One argument, unchecked, if it is a string that is not blank.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.as_str().filter(|text| !text.trim().is_empty())
    }

    /// Numbers, booleans, arrays and objects may come as strings, and an empty one means absent.
    pub fn parse<A: DeserializeOwned + JsonSchema>(self) -> Result<A, Refusal> {
        let mut arguments = Value::Object(self.0);
        conform(&mut arguments, &schema::of::<A>(), &Place::Top, &mut ValueAllowance::default())?;
        serde_path_to_error::deserialize(arguments).map_err(|error| {
            let problem = error.inner().to_string();
            let problem = excerpt(&problem, 300);
            match error.path().iter().next() {
                Some(_) => Refusal::new(format!("`{}`: {problem}", error.path())),
                None => Refusal::new(problem),
            }
        })
    }
}

/// Where a value stands among the arguments. It is spelled out only for a refusal.
enum Place<'a> {
    Top,
    Field(&'a Place<'a>, &'a str),
    Item(&'a Place<'a>, usize),
}

impl Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Top => Ok(()),
            Self::Field(Self::Top, name) => f.write_str(&excerpt(name, 60)),
            Self::Field(object, name) => write!(f, "{object}.{}", excerpt(name, 60)),
            Self::Item(array, index) => write!(f, "{array}[{index}]"),
        }
    }
}

/// Makes `value` what `schema` asks for, where that takes no guess.
fn conform(
    value: &mut Value,
    schema: &Value,
    place: &Place,
    room: &mut ValueAllowance,
) -> Result<(), Refusal> {
    let kind = schema["type"].as_str().unwrap_or_default();
    // Prose is no JSON, however many commas it has.
    if let Some(json) =
        value.as_str().filter(|it| kind != "string" && it.trim_start().starts_with(['[', '{']))
    {
        room.take(json.as_bytes()).map_err(Refusal::new)?;
    }
    if let Some(converted) = convert(value, kind) {
        *value = converted;
    }
    if schema["x-bare-item"] == true && !value.is_array() {
        *value = vec![value.take()].into();
    }
    if !fits(value, kind, schema) {
        return Err(mismatch(value, schema, place));
    }
    match (value, schema.get("items")) {
        (Value::Object(fields), _) => conform_fields(fields, schema, place, room),
        (Value::Array(items), Some(schema)) => (items.iter_mut().enumerate())
            .try_for_each(|(index, item)| conform(item, schema, &Place::Item(place, index), room)),
        _ => Ok(()),
    }
}

fn conform_fields(
    fields: &mut JsonObject,
    schema: &Value,
    place: &Place,
    room: &mut ValueAllowance,
) -> Result<(), Refusal> {
    let others = schema.get("additionalProperties");
    let Some(known) = schema["properties"].as_object() else {
        // A free-form object is the caller's data, so its nulls and strings stay as they are.
        let Some(schema) = others else { return Ok(()) };
        return (fields.iter_mut()).try_for_each(|(name, value)| {
            conform(value, schema, &Place::Field(place, name), room)
        });
    };
    let required = || schema["required"].as_array().into_iter().flatten().flat_map(Value::as_str);
    fields.retain(|name, value| match known.get(name) {
        Some(schema) if required().all(|it| it != name) => !is_unused(value, schema),
        _ => !value.is_null(),
    });
    for (name, value) in fields.iter_mut() {
        let place = Place::Field(place, name);
        let schema = known.get(name).or(others).ok_or_else(|| unknown(name, known, &place))?;
        conform(value, schema, &place, room)?;
    }
    match required().find(|name| !fields.contains_key(*name)) {
        Some(name) => {
            let wanted = describe(&schema["properties"][name]);
            Err(Refusal::new(format!("`{}` is missing; give {wanted}", Place::Field(place, name))))
        }
        None => Ok(()),
    }
}

/// Whether `value` is what hosts fill an optional argument with. A schema can say that 0 or `{}` has a meaning.
fn is_unused(value: &Value, schema: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(_) => false,
        Value::String(text) if schema["type"] == "string" => text.is_empty(),
        // Some hosts send everything as a string.
        Value::String(text) => match text.trim() {
            text @ ("null" | "[]" | "{}" | "0" | "0.0") => {
                is_unused(&text.parse().unwrap_or_default(), schema)
            }
            text => text.is_empty(),
        },
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty() && schema["minProperties"] != 0,
        Value::Number(number) => {
            let excludes_zero =
                schema["minimum"].as_f64() > Some(0.0) || schema["exclusiveMinimum"] == 0;
            number.as_f64() == Some(0.0) && excludes_zero
        }
    }
}

/// Another spelling of `value` that may be of this `kind`.
fn convert(value: &Value, kind: &str) -> Option<Value> {
    match (kind, value) {
        ("string", Value::Number(_) | Value::Bool(_)) => Some(value.to_string().into()),
        ("string", _) => None,
        ("boolean", Value::String(text)) => {
            text.trim().to_ascii_lowercase().parse().ok().map(Value::Bool)
        }
        (_, Value::String(text)) => {
            let inner =
                serde_json::from_str(text).ok().filter(|inner: &Value| !inner.is_string())?;
            Some(convert(&inner, kind).unwrap_or(inner))
        }
        ("integer", Value::Number(number)) if number.is_f64() => {
            let whole = number.as_f64().filter(|number| number.fract() == 0.0)?;
            Number::from_i128(whole as i128).map(Value::Number)
        }
        _ => None,
    }
}

fn fits(value: &Value, kind: &str, schema: &Value) -> bool {
    let right_kind = match (kind, value) {
        ("integer" | "number", Value::Number(number)) => {
            let (least, most) = (schema["minimum"].as_f64(), schema["maximum"].as_f64());
            let range = least.unwrap_or(f64::MIN)..=most.unwrap_or(f64::MAX);
            number.as_f64().is_some_and(|number| range.contains(&number))
                && (kind == "number" || !number.is_f64() && !overflows(number, schema))
        }
        ("string", Value::String(_))
        | ("boolean", Value::Bool(_))
        | ("array", Value::Array(_))
        | ("object", Value::Object(_)) => true,
        _ => false,
    };
    right_kind && schema["enum"].as_array().is_none_or(|allowed| allowed.contains(value))
}

/// Whether `number` is too large for its Rust type. Narrower types state their own range.
fn overflows(number: &Number, schema: &Value) -> bool {
    let number = number.as_i128().unwrap_or(number.as_f64().unwrap_or_default() as i128);
    match schema["format"].as_str() {
        Some("int32") => i32::try_from(number).is_err(),
        Some("uint32") => u32::try_from(number).is_err(),
        Some("int64" | "int") => i64::try_from(number).is_err(),
        _ => u64::try_from(number.unsigned_abs()).is_err(),
    }
}

fn mismatch(value: &Value, schema: &Value, place: &Place) -> Refusal {
    let found = match value {
        Value::Array(_) => "an array".into(),
        Value::Object(_) => "an object".into(),
        Value::String(text) => format!("the string {:?}", excerpt(text, 40)),
        Value::Number(number) if schema["type"] == "integer" && overflows(number, schema) => {
            format!("{number}, which is out of range")
        }
        other => other.to_string(),
    };
    Refusal::new(format!("`{place}` is {found}; give {}", describe(schema)))
}

fn unknown(name: &str, known: &JsonObject, place: &Place) -> Refusal {
    let names = || known.keys().map(String::as_str);
    let remedy = match closest(&excerpt(name, 60), names()) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None if known.is_empty() => "this tool takes none".into(),
        None => format!("leave it out, or use one of {}", names().collect::<Vec<_>>().join(", ")),
    };
    Refusal::new(format!("`{place}` is not an argument; {remedy}"))
}

/// What `schema` asks for, in words.
fn describe(schema: &Value) -> String {
    if let Some(allowed) = schema["enum"].as_array() {
        let allowed: Vec<String> = allowed.iter().map(Value::to_string).collect();
        return format!("one of {}", allowed.join(", "));
    }
    let kind = match (schema["type"].as_str(), schema["items"]["type"].as_str()) {
        (Some("integer"), _) => "a whole number".into(),
        (Some("boolean"), _) => "true or false".into(),
        (Some("array"), Some(item)) => format!("a JSON array of {item}s"),
        (Some(kind @ ("array" | "object")), _) => format!("a JSON {kind}"),
        (kind, _) => format!("a {}", kind.unwrap_or("value")),
    };
    match (schema.get("minimum"), schema.get("maximum")) {
        (Some(least), Some(most)) => format!("{kind} from {least} to {most}"),
        (Some(least), None) => format!("{kind} of {least} or more"),
        (None, Some(most)) => format!("{kind} of {most} or less"),
        (None, None) => kind,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    #[derive(Debug, PartialEq, Deserialize, JsonSchema)]
    struct Submission {
        prompts: Vec<String>,
        #[serde(flatten)]
        options: Options,
    }

    #[derive(Debug, Default, PartialEq, Deserialize, JsonSchema)]
    #[serde(default)]
    struct Options {
        #[schemars(range(max = 10))]
        priority: Option<u8>,
        max_tokens: Option<u32>,
        wait_ms: Option<i64>,
        stream: bool,
        label: Option<String>,
        mode: Option<Mode>,
        vars: Option<JsonObject>,
    }

    #[derive(Debug, PartialEq, Deserialize, JsonSchema)]
    #[serde(rename_all = "snake_case")]
    enum Mode {
        Consolidate,
        Separate,
    }

    fn parse(arguments: Value) -> Result<Submission, String> {
        let arguments = Arguments::from(arguments.as_object().unwrap().clone());
        arguments.parse().map_err(|refusal| refusal.to_string())
    }

    #[test]
    fn other_spellings_mean_the_same() {
        let plain = json!({"prompts": ["a", "7"], "priority": 5, "max_tokens": 9, "stream": true,
                           "label": "12", "vars": {"n": "5", "none": null}});
        let loose = json!({"prompts": "[\"a\", 7]", "priority": "5.0", "max_tokens": 9.0,
                           "stream": "True", "label": 12, "vars": r#"{"n": "5", "none": null}"#,
                           "mode": null, "wait_ms": "", "unheard_of": null});
        let submission = parse(loose).unwrap();
        assert_eq!(submission, parse(plain).unwrap());
        assert_eq!(json!(submission.options.vars), json!({"n": "5", "none": null}));
    }

    #[test]
    fn text_that_looks_like_json_stays_text() {
        let submission = parse(json!({"prompts": ["[1]", "007"], "label": "null"})).unwrap();
        assert_eq!(submission.prompts, ["[1]", "007"]);
        assert_eq!(submission.options.label.as_deref(), Some("null"));
    }

    #[test]
    fn a_refusal_names_the_argument_and_the_remedy() {
        for (name, value, expected) in [
            ("prompts", json!(null), "`prompts` is missing; give a JSON array of strings"),
            (
                "prompts",
                json!("hi"),
                "`prompts` is the string \"hi\"; give a JSON array of strings",
            ),
            ("prompts", json!(["a", {}]), "`prompts[1]` is an object; give a string"),
            ("priority", json!(11), "`priority` is 11; give a whole number from 0 to 10"),
            ("wait_ms", json!("1.5"), "`wait_ms` is 1.5; give a whole number"),
            ("max_tokens", json!(1_u64 << 32), "`max_tokens` is 4294967296, which is out of range"),
            ("mode", json!("x"), "give one of \"consolidate\", \"separate\""),
            ("waitMs", json!(1), "`waitMs` is not an argument; did you mean `wait_ms`?"),
            ("colour", json!(1), "leave it out, or use one of prompts, priority"),
        ] {
            let mut arguments = json!({"prompts": []});
            arguments[name] = value;
            let message = parse(arguments).unwrap_err();
            assert!(message.contains(expected), "{message}");
        }
    }

    fn any_json() -> impl Strategy<Value = Value> {
        let scalar = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            any::<u64>().prop_map(Value::from),
            any::<f64>().prop_map(Value::from),
            ".{0,8}".prop_map(Value::from),
        ];
        scalar.prop_recursive(3, 12, 3, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
                inner.clone().prop_map(|value| json!({"key": value})),
                inner.prop_map(|value| value.to_string().into()),
            ]
        })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_value_is_accepted_or_refused_by_name(
            name in "prompts|priority|max_tokens|wait_ms|stream|label|mode|vars",
            value in any_json(),
        ) {
            let mut arguments = json!({"prompts": []});
            arguments[&name] = value;
            if let Err(message) = parse(arguments) {
                let named = message.starts_with(&format!("`{name}"));
                prop_assert!(named && message.contains("; give "), "{}", message);
            }
        }
    }
}
