//! Splits one line of an access log into named fields.
//!
//! A line is a JSON object, or is in the default text format of Envoy, Istio or nginx. The format
//! is recognised for each line, and text before its start is ignored, because `kubectl logs`,
//! Compose and container runtimes put a prefix there. The time taken is linear in a line's length.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use smallvec::SmallVec;

/// JSON objects that are nested deeper than this are not looked into.
const MAX_DEPTH: usize = 8;
/// Nor are those with a longer name, since the name of each inner field repeats it.
pub(super) const MAX_NAME_BYTES: usize = 200;

/// The fields that follow `[time] "` on a line of text, each with the text that ends it.
type Layout = [(&'static str, &'static str)];

/// What stands between two quoted fields.
const QUOTES: &str = "\" \"";

/// The names are those of Istio's and Envoy Gateway's JSON logs.
const ENVOY: &Layout = &[
    ("method", " "),
    ("path", " "),
    ("protocol", "\" "),
    ("response_code", " "),
    ("response_flags", " "),
    ("bytes_received", " "),
    ("bytes_sent", " "),
    ("duration", " "),
    ("upstream_service_time", " \""),
    ("x_forwarded_for", QUOTES),
    ("user_agent", QUOTES),
    ("request_id", QUOTES),
    ("authority", QUOTES),
    ("upstream_host", "\""),
];

const ISTIO: &Layout = &[
    ("method", " "),
    ("path", " "),
    ("protocol", "\" "),
    ("response_code", " "),
    ("response_flags", " "),
    ("response_code_details", " "),
    ("connection_termination_details", " \""),
    ("upstream_transport_failure_reason", "\" "),
    ("bytes_received", " "),
    ("bytes_sent", " "),
    ("duration", " "),
    ("upstream_service_time", " \""),
    ("x_forwarded_for", QUOTES),
    ("user_agent", QUOTES),
    ("request_id", QUOTES),
    ("authority", QUOTES),
    ("upstream_host", "\" "),
    ("upstream_cluster", " "),
    ("upstream_local_address", " "),
    ("downstream_local_address", " "),
    ("downstream_remote_address", " "),
    ("requested_server_name", " "),
    ("route_name", ""),
];

/// The `combined` format. The names are those of nginx's variables.
const NGINX: &Layout = &[
    ("request", "\" "),
    ("status", " "),
    ("body_bytes_sent", " \""),
    ("http_referer", QUOTES),
    ("http_user_agent", "\""),
];

pub(super) type Fields<'l> = SmallVec<[(Cow<'l, str>, Value<'l>); 32]>;

/// A field's value as the log spells it. It is decoded only if it is needed.
#[derive(Clone, Copy)]
pub(super) enum Value<'l> {
    Json(&'l RawValue),
    Plain(&'l str),
    /// Text in which `\xHH` stands for a byte.
    Nginx(&'l str),
}

impl<'l> Value<'l> {
    /// `None` for null, `-` and empty text, which are how logs write an absent value.
    pub(super) fn decode(self) -> Option<Cow<'l, str>> {
        let text = match self {
            Self::Json(json) => match json.get() {
                "null" => return None,
                text if text.starts_with('"') => serde_json::from_str::<JsonText>(text).ok()?.0,
                text => text.into(),
            },
            Self::Nginx(text) if text.contains('\\') => unescape_nginx(text).into(),
            Self::Plain(text) | Self::Nginx(text) => text.into(),
        };
        (!text.is_empty() && text != "-").then_some(text)
    }
}

/// Fills `fields` from a line. Returns `None` if the line is in no known format.
pub(super) fn parse<'l>(line: &'l str, fields: &mut Fields<'l>) -> Option<()> {
    [json, nginx, envoy, istio].iter().find_map(|format| {
        fields.clear();
        format(line, fields)
    })
}

fn envoy<'l>(line: &'l str, fields: &mut Fields<'l>) -> Option<()> {
    envoy_text(line, ENVOY, fields)
}

fn istio<'l>(line: &'l str, fields: &mut Fields<'l>) -> Option<()> {
    envoy_text(line, ISTIO, fields)
}

fn envoy_text<'l>(line: &'l str, layout: &Layout, fields: &mut Fields<'l>) -> Option<()> {
    let (_, time, rest) = split_at_time(line)?;
    fields.push(("start_time".into(), Value::Plain(time)));
    split_fields(rest, layout, Value::Plain, fields)?;
    Some(())
}

fn nginx<'l>(line: &'l str, fields: &mut Fields<'l>) -> Option<()> {
    let (start, time, rest) = split_at_time(line)?;
    let (address, user) = start.split_once(" - ")?;
    let address = address.rsplit(' ').next()?;
    fields.push(("remote_addr".into(), Value::Plain(address)));
    fields.push(("remote_user".into(), Value::Nginx(user.trim_end())));
    fields.push(("time_local".into(), Value::Plain(time)));
    let extra = split_fields(rest, NGINX, Value::Nginx, fields)?;

    // The request line of a bad request may have fewer parts.
    let (request, _) = rest.split_once('"')?;
    let names = ["request_method", "request_uri", "server_protocol"];
    for (name, part) in names.into_iter().zip(request.split(' ')) {
        fields.push((name.into(), Value::Nginx(part)));
    }
    // The `main` format of nginx's own packages and images has this one more field.
    if let Some((forwarded, _)) = extra
        .strip_prefix(" \"")
        .and_then(|text| text.split_once('"'))
    {
        fields.push(("http_x_forwarded_for".into(), Value::Nginx(forwarded)));
    }
    Some(())
}

/// Every text format has `[time] "`. Returns the text before that, the time, and the text after.
fn split_at_time(line: &str) -> Option<(&str, &str, &str)> {
    let (start, rest) = line.split_once("] \"")?;
    let (start, time) = start.rsplit_once('[')?;
    Some((start, time, rest))
}

/// Reads the fields of a layout from the start of `text`, and returns what follows them.
fn split_fields<'l>(
    mut text: &'l str,
    layout: &Layout,
    value: fn(&'l str) -> Value<'l>,
    fields: &mut Fields<'l>,
) -> Option<&'l str> {
    for &(name, end) in layout {
        let length = if name == "user_agent" {
            // Envoy does not escape the quotes that a client puts there, so its end is found from
            // the right, past the three quoted fields that follow it.
            text.rmatch_indices(QUOTES).nth(2)?.0
        } else if end.is_empty() {
            text.len()
        } else if end.starts_with(' ') {
            text.find(' ')?
        } else {
            text.find(end)?
        };
        fields.push((name.into(), value(&text[..length])));
        text = text[length..].strip_prefix(end)?;
    }
    Some(text)
}

fn unescape_nginx(text: &str) -> String {
    let mut pieces = text.split("\\x");
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        match piece
            .get(..2)
            .and_then(|hex| u8::from_str_radix(hex, 16).ok())
        {
            Some(byte) => {
                bytes.push(byte);
                bytes.extend(piece[2..].bytes());
            }
            None => {
                bytes.extend(b"\\x");
                bytes.extend(piece.bytes());
            }
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The fields of a nested object follow it, as `outer.inner`.
fn json<'l>(line: &'l str, fields: &mut Fields<'l>) -> Option<()> {
    let mut reader = serde_json::Deserializer::from_str(&line[line.find('{')?..]);
    let visitor = JsonFields {
        outer: "",
        depth: 0,
        fields,
    };
    reader.deserialize_map(visitor).ok()?;
    // A second object on the line would otherwise be lost in silence.
    reader.end().ok()
}

/// A JSON string, borrowed from the line unless it has an escape.
#[derive(Deserialize)]
struct JsonText<'l>(#[serde(borrow)] Cow<'l, str>);

/// Collects an object's fields without parsing their values.
struct JsonFields<'a, 'l> {
    outer: &'a str,
    depth: usize,
    fields: &'a mut Fields<'l>,
}

impl<'l> Visitor<'l> for JsonFields<'_, 'l> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'l>>(self, mut object: A) -> Result<(), A::Error> {
        while let Some((JsonText(key), value)) = object.next_entry::<JsonText, &RawValue>()? {
            let name = match self.depth {
                0 => key,
                _ => format!("{}.{key}", self.outer).into(),
            };
            self.fields.push((name.clone(), Value::Json(value)));
            let is_object = value.get().starts_with('{');
            if is_object && self.depth < MAX_DEPTH && name.len() <= MAX_NAME_BYTES {
                let inner = JsonFields {
                    outer: &name,
                    depth: self.depth + 1,
                    fields: self.fields,
                };
                value
                    .deserialize_map(inner)
                    .map_err(serde::de::Error::custom)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The fields that have a value, each as `name=value`.
    fn fields_of(line: &str) -> Option<Vec<String>> {
        let mut fields = Fields::new();
        parse(line, &mut fields)?;
        let decoded = fields
            .iter()
            .filter_map(|(name, value)| Some(format!("{name}={}", value.decode()?)));
        Some(decoded.collect())
    }

    #[test]
    fn quotes_in_a_user_agent_do_not_shift_envoys_other_fields() {
        let line = concat!(
            r#"[pod/a/envoy] [2024-01-01T00:00:01.000Z] "GET /a?{b} HTTP/2" 429 RL 0 5 3 - "#,
            r#""192.0.2.1, 10.0.0.1" "say "a" "b"" "id" "shop.example" "-""#,
        );
        let expected = [
            "start_time=2024-01-01T00:00:01.000Z",
            "method=GET",
            "path=/a?{b}",
            "protocol=HTTP/2",
            "response_code=429",
            "response_flags=RL",
            "bytes_received=0",
            "bytes_sent=5",
            "duration=3",
            "x_forwarded_for=192.0.2.1, 10.0.0.1",
            r#"user_agent=say "a" "b""#,
            "request_id=id",
            "authority=shop.example",
        ];
        assert_eq!(fields_of(line).unwrap(), expected);
        let plain = line.replace(r#"say "a" "b""#, "curl");
        for length in 0..plain.len() {
            assert_eq!(fields_of(&plain[..length]), None, "a line cut at {length}");
        }
    }

    #[test]
    fn istios_line_has_its_extra_fields() {
        let line = concat!(
            r#"[2024-01-01T00:00:01.000Z] "PUT /a HTTP/1.1" 503 UF reset - "TLS error: x" "#,
            r#"1 2 3 4 "-" "curl" "id" "shop" "10.0.0.9:80" outbound|80||shop - 10.0.0.1:80 "#,
            "192.0.2.1:5000 - my route",
        );
        let expected = [
            "start_time=2024-01-01T00:00:01.000Z",
            "method=PUT",
            "path=/a",
            "protocol=HTTP/1.1",
            "response_code=503",
            "response_flags=UF",
            "response_code_details=reset",
            "upstream_transport_failure_reason=TLS error: x",
            "bytes_received=1",
            "bytes_sent=2",
            "duration=3",
            "upstream_service_time=4",
            "user_agent=curl",
            "request_id=id",
            "authority=shop",
            "upstream_host=10.0.0.9:80",
            "upstream_cluster=outbound|80||shop",
            "downstream_local_address=10.0.0.1:80",
            "downstream_remote_address=192.0.2.1:5000",
            "route_name=my route",
        ];
        assert_eq!(fields_of(line).unwrap(), expected);
    }

    #[test]
    fn nginxs_line_is_unescaped_and_may_name_the_forwarded_address() {
        let line = concat!(
            r#"web-1  | 10.0.0.1 - ann lee [01/Jan/2024:09:00:01 +0900] "#,
            r#""GET /caf\xC3\xA9 HTTP/1.1" 200 5 "" "a\x22b\xZZ""#,
        );
        let expected = [
            "remote_addr=10.0.0.1",
            "remote_user=ann lee",
            "time_local=01/Jan/2024:09:00:01 +0900",
            "request=GET /café HTTP/1.1",
            "status=200",
            "body_bytes_sent=5",
            r#"http_user_agent=a"b\xZZ"#,
            "request_method=GET",
            "request_uri=/café",
            "server_protocol=HTTP/1.1",
        ];
        assert_eq!(fields_of(line).unwrap(), expected);
        let main = fields_of(&format!(r#"{line} "192.0.2.1""#)).unwrap();
        assert_eq!(main.last().unwrap(), "http_x_forwarded_for=192.0.2.1");
    }

    #[test]
    fn a_long_name_is_not_repeated_for_each_inner_field() {
        let line = format!(
            r#"{{"{}":{{{}"a":1}}}}"#,
            "n".repeat(5000),
            r#""a":1,"#.repeat(1000)
        );
        let mut fields = Fields::new();
        parse(&line, &mut fields).unwrap();
        assert!(fields.iter().map(|(name, _)| name.len()).sum::<usize>() < line.len());
    }
}
