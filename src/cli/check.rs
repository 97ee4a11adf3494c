//! `weir check`: ask a running service over gRPC, as Envoy does.

mod answer;
mod question;

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use tonic::transport::Endpoint;

use self::answer::ShownReply;
pub(super) use self::question::{Question, parse_descriptor};
use super::{ERROR, fail};
use crate::net::Address;
use crate::proto::rate_limit_service_client::RateLimitServiceClient;
use crate::proto::{
    RateLimitDescriptor, RateLimitRequest, RateLimitResponse, rate_limit_descriptor,
};
use crate::rules::escape;

const DENIED: u8 = 1;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// The service's gRPC address: host:port or unix:PATH
    #[arg(long, env = "WEIR_GRPC_ADDR", default_value = "127.0.0.1:8081")]
    addr: Address,
    /// The cost of each descriptor; 0 reads what is left and records nothing
    #[arg(long, value_name = "N")]
    cost: Option<u64>,
    /// The limit for connecting and calling together
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    question: Question,
}

pub(super) fn run(args: Args) -> ExitCode {
    match ask(&args).and_then(|reply| Ok(ShownReply::new(&args.question, reply)?)) {
        Ok(answer) => {
            // The exit code still gives the decision if the reader has gone.
            let _ = if args.json {
                writeln!(io::stdout(), "{:#}", serde_json::json!(answer))
            } else {
                writeln!(io::stdout(), "{answer}")
            };
            if answer.allowed {
                ExitCode::SUCCESS
            } else {
                DENIED.into()
            }
        }
        Err(error) => {
            // The outer errors of a failed connection say only "transport error".
            let cause = std::iter::successors(Some(&*error), |&error| error.source())
                .last()
                .unwrap_or(&*error);
            fail(
                ERROR,
                format!("{}: {}", args.addr, escape(cause.to_string().as_bytes())),
            )
        }
    }
}

fn ask(args: &Args) -> Result<RateLimitResponse, Box<dyn Error>> {
    let endpoint = Endpoint::from_shared(match &args.addr {
        Address::Tcp(address) => format!("http://{address}"),
        Address::Unix(path) => format!("unix:{}", path.display()),
    })?;
    let call = async {
        let mut client = RateLimitServiceClient::new(endpoint.connect().await?);
        let reply = client.should_rate_limit(request(args)).await;
        Ok(reply
            .map_err(|status| format!("{:?}: {}", status.code(), status.message()))?
            .into_inner())
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let reply = runtime.block_on(async { tokio::time::timeout(args.timeout, call).await });
    // Dropping the runtime would wait for a name lookup that has timed out.
    runtime.shutdown_background();
    reply.map_err(|_| {
        format!(
            "no answer within {}",
            humantime::format_duration(args.timeout)
        )
    })?
}

fn request(Args { question, cost, .. }: &Args) -> RateLimitRequest {
    let descriptors = question.descriptors.iter().map(|entries| {
        let entries = entries.iter().cloned();
        RateLimitDescriptor {
            entries: entries
                .map(|entry| rate_limit_descriptor::Entry {
                    key: entry.key,
                    value: entry.value,
                })
                .collect(),
            hits_addend: *cost,
            ..RateLimitDescriptor::default()
        }
    });
    RateLimitRequest {
        domain: question.domain.clone().into(),
        descriptors: descriptors.collect(),
        hits_addend: 0,
    }
}
