//! One HTTP/2 connection of the gRPC listener, served with the `h2` crate.
//!
//! Its calls run inside the connection's own task. So a call costs no task, and the replies that
//! are ready together leave in one write. A call must therefore never compute for long.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::CatchUnwind;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use h2::server::{Builder, Connection, SendResponse};
use h2::{Ping, PingPong, Reason, RecvStream, SendStream};
use http::{Request, Response};
use http_body_util::BodyExt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::coop::unconstrained;
use tokio::time::{sleep, timeout};
use tonic::body::Body;

/// Envoy overfills new connections when it meets this limit, so it is well above its own 1,024
/// calls.
const MAX_STREAMS: u32 = 16_384;
/// After a stall, the socket holds every call that Envoy gave up on, each followed by its reset. By
/// default h2 takes more than 20 of those for an attack and closes the connection, which would fail
/// the calls that are still alive.
const MAX_PENDING_RESETS: usize = 131_072;
/// h2 can remember the streams that weir has reset, in case more of their requests arrive. Nearly
/// all are dropped calls, which have arrived whole, and it would read the clock twice for each.
const REMEMBERED_RESETS: usize = 0;
const WINDOW_BYTES: u32 = 1 << 20;
const MAX_HEADER_BYTES: u32 = 16 << 10;

/// The way back to the caller of one request.
pub(crate) type Responder = SendResponse<Bytes>;

/// Ends when the connection has closed. `serve_call` makes the future that answers one request,
/// or gives the responder back to have the request refused.
pub(crate) struct Http2Connection<S, F, Call> {
    connection: Connection<S, Bytes>,
    serve_call: F,
    /// A call that panics is reset, and takes no other with it.
    calls: FuturesUnordered<CatchUnwind<AssertUnwindSafe<Call>>>,
    /// They are reset together. h2 writes what it has before it hands over the next request.
    refused: Vec<Responder>,
}

impl<S, F, Call> Http2Connection<S, F, Call>
where
    S: AsyncRead + AsyncWrite + Unpin,
    F: Fn(Request<RecvStream>, Responder) -> Result<Call, Responder>,
    Call: Future<Output = ()>,
{
    pub(crate) async fn open(socket: S, serve_call: F) -> Result<Self, h2::Error> {
        let handshake = Builder::new()
            .initial_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .max_header_list_size(MAX_HEADER_BYTES)
            .max_concurrent_streams(MAX_STREAMS)
            .max_pending_accept_reset_streams(MAX_PENDING_RESETS)
            .max_concurrent_reset_streams(REMEMBERED_RESETS)
            .max_local_error_reset_streams(None)
            .handshake(socket);
        Ok(Self {
            connection: handshake.await?,
            serve_call,
            calls: FuturesUnordered::new(),
            refused: Vec::new(),
        })
    }

    /// Pings the client after each `interval`, and ends when it leaves one unanswered for as long
    /// again. With an interval of 0 it never ends.
    pub(crate) fn until_silent(
        &mut self,
        interval: Duration,
    ) -> impl Future<Output = ()> + use<S, F, Call> {
        let pings = self.connection.ping_pong();
        ping_until_silent(pings.filter(|_| !interval.is_zero()), interval)
    }

    /// Sends GOAWAY. The connection closes once its calls have ended.
    pub(crate) fn shut_down(&mut self) {
        self.connection.graceful_shutdown();
    }

    /// Writes what replies there are, and takes in every request that has been read.
    fn poll_socket(&mut self, context: &mut Context<'_>) -> Poll<Result<(), h2::Error>> {
        while let Some(accepted) = std::task::ready!(self.connection.poll_accept(context)) {
            let (request, responder) = accepted?;
            match (self.serve_call)(request, responder) {
                Ok(call) => self.calls.push(AssertUnwindSafe(call).catch_unwind()),
                Err(responder) => self.refused.push(responder),
            }
        }
        Poll::Ready(Ok(()))
    }

    /// tokio's budget is for one task's work. Spread over many calls, it would stop them midway.
    fn poll_calls(&mut self, context: &mut Context<'_>) {
        let poll_all = poll_fn(|context| {
            while let Poll::Ready(Some(_)) = self.calls.poll_next_unpin(context) {}
            Poll::Ready(())
        });
        _ = pin!(unconstrained(poll_all)).poll(context);
    }
}

impl<S, F, Call> Future for Http2Connection<S, F, Call>
where
    S: AsyncRead + AsyncWrite + Unpin,
    F: Fn(Request<RecvStream>, Responder) -> Result<Call, Responder> + Unpin,
    Call: Future<Output = ()>,
{
    type Output = Result<(), h2::Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_calls(context);
        let end = self.poll_socket(context);
        for responder in self.refused.drain(..) {
            refuse(responder);
        }
        // A reply that is made here wakes the task again, to write it.
        self.poll_calls(context);
        end
    }
}

async fn ping_until_silent(pings: Option<PingPong>, interval: Duration) {
    let Some(mut pings) = pings else {
        return std::future::pending().await;
    };
    loop {
        sleep(interval).await;
        if timeout(interval, pings.ping(Ping::opaque())).await.is_err() {
            return;
        }
    }
}

/// The cheapest way to end a call. A gRPC client sees UNAVAILABLE.
pub(crate) fn refuse(mut responder: Responder) {
    responder.send_reset(Reason::REFUSED_STREAM);
}

/// Runs `work`, unless the caller resets its stream first. `work` is always started.
pub(crate) fn unless_reset<T>(
    responder: &mut Responder,
    mut work: Pin<&mut impl Future<Output = T>>,
) -> impl Future<Output = Option<T>> {
    poll_fn(move |context| match work.as_mut().poll(context) {
        Poll::Ready(result) => Poll::Ready(Some(result)),
        Poll::Pending => responder.poll_reset(context).map(|_| None),
    })
}

/// Sends a response of any length, no faster than the caller reads it. An error means that the
/// caller has left.
pub(crate) async fn send_response(
    responder: &mut Responder,
    response: Response<Body>,
) -> Result<(), h2::Error> {
    let (head, mut body) = response.into_parts();
    let is_empty = http_body::Body::is_end_stream(&body);
    let mut stream = responder.send_response(Response::from_parts(head, ()), is_empty)?;
    if is_empty {
        return Ok(());
    }
    loop {
        let frame = tokio::select! {
            biased;
            reset = poll_fn(|context| stream.poll_reset(context)) => return Err(reset?.into()),
            frame = body.frame() => frame,
        };
        match frame.map(|frame| frame.map(http_body::Frame::into_data)) {
            None => return stream.send_data(Bytes::new(), true),
            Some(Ok(Ok(data))) => {
                wait_for_window(&mut stream).await?;
                stream.send_data(data, false)?;
            }
            Some(Ok(Err(frame))) => {
                return stream.send_trailers(frame.into_trailers().unwrap_or_default());
            }
            Some(Err(_)) => {
                stream.send_reset(Reason::INTERNAL_ERROR);
                return Ok(());
            }
        }
    }
}

/// h2 would buffer without limit for a caller that does not read.
async fn wait_for_window(stream: &mut SendStream<Bytes>) -> Result<(), h2::Error> {
    stream.reserve_capacity(1);
    while stream.capacity() == 0 {
        let capacity = poll_fn(|context| stream.poll_capacity(context)).await;
        capacity.ok_or(Reason::CANCEL)??;
    }
    Ok(())
}
