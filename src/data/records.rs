//! What one line of JSON Lines holds.

use serde_json::{Map, Value};

/// The fields of JSON Lines records that are trained on.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RecordFields {
    /// `text`, or `prompt` and `completion`, whichever the records have.
    #[default]
    Usual,
    /// This field, all of which counts toward the loss.
    Text(String),
    /// A prompt and a completion, of which only the second counts.
    Pair(String, String),
}

pub(super) enum Record {
    Text(String),
    Pair(String, String),
}

impl RecordFields {
    pub(super) fn read(&self, line: &str) -> Result<Record, String> {
        if line.trim_start().starts_with('[') {
            return Err("this is a JSON array; `jq -c '.[]'` puts each record on a line".to_owned());
        }
        let mut record: Map<String, Value> = serde_json::from_str(line).map_err(|error| {
            let (message, column) = (error.to_string(), error.column());
            let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
            format!("{cause} at column {column}; each line must be one whole JSON object")
        })?;
        let has = |name| record.contains_key(name);
        let (first, second) = match self {
            RecordFields::Text(name) => (&**name, None),
            RecordFields::Pair(prompt, completion) => (&**prompt, Some(&**completion)),
            RecordFields::Usual if has("text") && has("prompt") && has("completion") => {
                return Err(format!("it has `text`, and also `prompt` and `completion`; {ADVICE}"));
            }
            RecordFields::Usual if (has("prompt") || has("completion")) && !has("text") => {
                ("prompt", Some("completion"))
            }
            RecordFields::Usual => ("text", None),
        };
        if let Some(name) = [first].into_iter().chain(second).find(|name| !has(name)) {
            let found = Vec::from_iter(record.keys().take(12));
            return Err(format!("it has no field `{name}`, only {found:?}; {ADVICE}"));
        }
        let mut take = |name| match record.remove(name) {
            Some(Value::String(text)) => Ok(text),
            other => Err(format!(
                "`{name}` is {:.40}, not a string",
                other.unwrap_or_default().to_string()
            )),
        };
        Ok(match second {
            Some(second) => Record::Pair(take(first)?, take(second)?),
            None => Record::Text(take(first)?),
        })
    }
}

const ADVICE: &str = "name the fields with --text-field or --pair-fields";
