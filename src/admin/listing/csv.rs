//! The counters as one CSV file, sent a page at a time as the caller reads it.

use axum::BoxError;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};

use super::{CounterPage, CounterSearch, LiveCounter};

const HEADING: &str = "domain,subject,rule,name,algorithm,limit,burst,window_seconds,used,remaining,reset_after,overridden,guessed\n";

/// If the store fails after the first page, the transfer is broken off, so that no part passes for the whole.
pub(super) fn response(listing: CounterSearch, first: CounterPage) -> Response {
    let later = stream::try_unfold((listing, first.next.clone()), async |(listing, after)| {
        let Some(after) = after else { return Ok(None) };
        let page = listing.page(Some(after)).await?;
        Ok::<_, BoxError>(Some((rows(&page, Vec::new())?, (listing, page.next))))
    });
    let body = Body::from_stream(stream::iter([rows(&first, HEADING.into())]).chain(later));
    let headers = [
        (CONTENT_TYPE, "text/csv; charset=utf-8"),
        (CONTENT_DISPOSITION, "attachment; filename=counters.csv"),
    ];
    (headers, body).into_response()
}

fn rows(page: &CounterPage, start: Vec<u8>) -> Result<Vec<u8>, BoxError> {
    let mut writer = csv::Writer::from_writer(start);
    for counter in &page.counters {
        let LiveCounter {
            subject,
            algorithm,
            limit,
            burst,
            window_seconds,
            used,
            remaining,
            reset_after,
            ..
        } = counter;
        let entries: Vec<_> = subject
            .entries
            .iter()
            .map(|entry| format!("{}={}", entry.key, entry.value))
            .collect();
        let (rule, name) = (
            subject.rule.as_deref().unwrap_or_default(),
            counter.name.as_deref().unwrap_or_default(),
        );
        let texts = [&subject.domain, &entries.join(","), rule, name].map(as_text);
        let terms = (algorithm, limit, burst, window_seconds);
        writer.serialize((
            texts,
            terms,
            used,
            remaining,
            reset_after,
            counter.overridden,
            counter.guessed,
        ))?;
    }
    Ok(writer.into_inner()?)
}

/// A spreadsheet would run a cell that starts like a formula.
fn as_text(cell: &str) -> String {
    if cell.starts_with(['=', '+', '-', '@', '\t', '\r', '\n']) {
        format!("'{cell}")
    } else {
        cell.into()
    }
}
