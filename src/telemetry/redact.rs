//! Replaces the secret values in a JSON document with their short forms.
//!
//! Every subject, override and rule step is written as objects with `key` and `value`. The audit
//! log and the replies to `read` tokens pass through here whole, so a new field or route that holds
//! such objects is covered without knowing it.

use serde_json::Value;

use crate::model::ShownValue;

/// Returns whether anything was replaced. If so, an enclosing `values_hashed` becomes true.
pub(crate) fn redact(json: &mut Value) -> bool {
    let mut has_changed = false;
    match json {
        Value::Array(items) => {
            for item in items {
                has_changed |= redact(item);
            }
        }
        Value::Object(fields) => {
            if let Some(Value::String(key)) = fields.get("key")
                && let Some(Value::String(value)) = fields.get("value")
                && let short @ ShownValue::Secret(_) =
                    ShownValue::new(key.as_bytes(), value.as_bytes())
            {
                fields["value"] = short.to_string().into();
                has_changed = true;
            }
            for field in fields.values_mut() {
                has_changed |= redact(field);
            }
            if has_changed && let Some(flag) = fields.get_mut("values_hashed") {
                *flag = true.into();
            }
        }
        _ => {}
    }
    has_changed
}
