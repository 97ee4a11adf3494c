//! The contract on Lua 5.4, which Dragonfly runs. Unlike Redis's Lua 5.1, it tells integers from
//! floats.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;

use super::{Rig, START, equivalence, other_states, timelines};
use crate::algorithm::script::{ClockOffset, Invocation};
use crate::model::{Algorithm, Key, Op, UnixTime};
use crate::servers::program;
use crate::store::{Applying, Clock, Store};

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
    fn apply<'a>(&'a self, key: &'a Key, operations: &'a [Op]) -> Applying<'a> {
        let (process, sent) = &mut *self.process.lock();
        let offset = ClockOffset::default();
        let now = UnixTime(self.clock.now());
        let invocation = Invocation::new(key, operations, now, false, &offset);
        let script = invocation.script();
        let source = if sent.insert(&script.sha) {
            script.source
        } else {
            ""
        };
        let texts = [script.sha.as_bytes(), source.as_bytes(), key.as_bytes()];
        let arguments = invocation.arguments();
        let words: Vec<_> = texts
            .into_iter()
            .chain(arguments.iter().map(Vec::as_slice))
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
        let replies = match reply.strip_prefix(':') {
            Some(number) => invocation.read_number(number.parse().expect("an integer"), now),
            None => {
                let bytes: Vec<u8> = reply.split(' ').map(|byte| byte.parse().unwrap()).collect();
                invocation.read_string(&bytes, now)
            }
        };
        Box::pin(async { Ok(replies.unwrap()) })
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
    equivalence::check(&rig, &Algorithm::NAMED, |_, _| {});
    other_states::check(&rig, |_, _| {});
}
