//! The contract on Lua 5.4, which Dragonfly runs. Unlike Redis's Lua 5.1, it tells integers from floats.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::{Rig, START, equivalence, holding, timelines};
use crate::algorithm::script::{Invocation, Skew};
use crate::model::{Algorithm, Key, Operation, Verdicts};
use crate::servers::program;
use crate::store::{Clock, Store, StoreError};

/// Runs lua54.lua, which ends when its input is closed.
struct Interpreter {
    /// With the scripts that it has been sent.
    process: Mutex<(Child, HashSet<&'static str>)>,
    clock: Clock,
}

fn quoted(bytes: &[u8]) -> String {
    format!("'{}'", bytes.escape_ascii())
}

impl Store for Interpreter {
    fn apply<'a>(
        &'a self,
        key: &'a Key,
        operations: &'a [Operation],
    ) -> BoxFuture<'a, Result<Verdicts, StoreError>> {
        let (process, sent) = &mut *self.process.lock();
        let skew = Skew::default();
        let invocation = Invocation::new(key.meter(), operations, self.clock.now(), false, &skew);
        let script = invocation.script();
        let source = if sent.insert(&script.sha) {
            script.source
        } else {
            ""
        };
        let texts = [script.sha.as_bytes(), source.as_bytes(), key.as_bytes()];
        let words: Vec<_> = texts
            .into_iter()
            .chain(invocation.arguments())
            .map(quoted)
            .collect();
        let line = format!("run({}, {})\n", self.clock.now(), words.join(", "));
        process
            .stdin
            .as_mut()
            .unwrap()
            .write_all(line.as_bytes())
            .unwrap();
        let reply = BufReader::new(process.stdout.as_mut().unwrap())
            .lines()
            .next()
            .expect("a reply")
            .unwrap();
        let verdicts = match reply.strip_prefix(':') {
            Some(number) => invocation.verdicts_from_number(number.parse().expect("an integer")),
            None => invocation.verdicts(
                &reply
                    .split(' ')
                    .map(|byte| byte.parse().unwrap())
                    .collect::<Vec<u8>>(),
            ),
        };
        Box::pin(async { Ok(verdicts.unwrap()) })
    }
}

#[test]
fn holds_on_lua_5_4() {
    let mut command = Command::new(program("lua5.4"));
    command
        .args(["-e", concat!("\n", include_str!("lua54.lua"))])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let clock = Clock::manual(START);
    let store = Arc::new(Interpreter {
        process: Mutex::new((command.spawn().unwrap(), [].into())),
        clock: clock.clone(),
    });
    let runtime = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap();
    let rig = Rig {
        store,
        clock,
        runtime,
        keys: AtomicU64::new(0),
    };
    timelines::all(&rig);
    equivalence::check(&rig, &Algorithm::ALL, |_, _| {});
    holding::check(&rig, |_, _| {});
}
