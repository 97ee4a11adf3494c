//! gRPC load. It writes HTTP/2 frames itself, so that on a small machine nearly all CPU is left to
//! the service.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::wire::{OK, OVER_LIMIT};
use crate::workload::{DOMAIN, Results, Workload};

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;

const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;

const FRAME_HEAD: usize = 9;
const INTERNAL_ERROR: u32 = 2;
const TIMEOUT: Duration = Duration::from_millis(20);
const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// Sends calls for `duration` or until the values run out, then waits for the last answers.
pub(crate) fn run(port: u16, workload: &Workload, duration: Duration) -> Results {
    run_with(port, workload, duration, false)
}

/// As `run`, but each call holds an estimate of 3, and once it is answered, another settles it at
/// 2.
pub(crate) fn run_holds(port: u16, workload: &Workload, duration: Duration) -> Results {
    run_with(port, workload, duration, true)
}

fn run_with(port: u16, workload: &Workload, duration: Duration, holds: bool) -> Results {
    let open = || {
        io::Result::Ok(Connection {
            holds: holds.then(Holds::default),
            ..Connection::open(port, workload)?
        })
    };
    let drive = |index| open()?.drive(workload.numbers(index), duration);
    thread::scope(|scope| {
        let threads: Vec<_> = (0..workload.connections)
            .map(|index| scope.spawn(move || drive(index)))
            .collect();
        Results::sum(
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap().expect("the connection failed")),
        )
    })
}

struct Connection<'a> {
    workload: &'a Workload,
    socket: TcpStream,
    output: Vec<u8>,
    sent: u32,
    /// All earlier streams have ended.
    oldest: u32,
    /// By stream: when the call was sent, and whether it was allowed once the reply has said so.
    open: HashMap<u32, (Instant, Option<bool>)>,
    /// Flow control: the bytes that we may still send, and those received that we have yet to
    /// credit.
    window: i64,
    unacknowledged: u32,
    results: Results,
    message: Vec<u8>,
    value: String,
    holds: Option<Holds>,
}

/// Each hold as the number of its value, and its id.
#[derive(Default)]
struct Holds {
    by_stream: HashMap<u32, (u64, u64)>,
    answered: Vec<(u64, u64)>,
}

impl<'a> Connection<'a> {
    fn open(port: u16, workload: &'a Workload) -> io::Result<Self> {
        let socket = TcpStream::connect(("127.0.0.1", port))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(
            workload
                .pace
                .map_or(READ_TIMEOUT, |_| Duration::from_millis(1)),
        ))?;
        let mut output = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
        frame(&mut output, SETTINGS, 0, 0, &[]);
        frame(
            &mut output,
            WINDOW_UPDATE,
            0,
            0,
            &(1u32 << 24).to_be_bytes(),
        );
        Ok(Self {
            workload,
            socket,
            output,
            sent: 0,
            oldest: 1,
            open: HashMap::default(),
            window: 65_535,
            unacknowledged: 0,
            results: Results::default(),
            message: Vec::new(),
            value: String::new(),
            holds: None,
        })
    }

    fn drive(
        mut self,
        numbers: impl Iterator<Item = u64>,
        duration: Duration,
    ) -> io::Result<Results> {
        let start = Instant::now();
        let mut numbers = numbers.peekable();
        let mut input = Vec::new();
        let mut chunk = vec![0; 1 << 20];
        let mut last_read = start;
        loop {
            let now = Instant::now();
            if self.workload.resets_late_calls {
                self.reset_late_calls(now);
            }
            let running = now - start < duration && numbers.peek().is_some();
            // A slot that a round left taken would slow its key in later rounds.
            while !running
                && self.can_send()
                && self
                    .holds
                    .as_ref()
                    .is_some_and(|holds| !holds.answered.is_empty())
            {
                self.send([0].into_iter(), now);
            }
            if !running
                && self.open.is_empty()
                && self
                    .holds
                    .as_ref()
                    .is_none_or(|holds| holds.answered.is_empty())
            {
                return Ok(self.results);
            }
            let due = self
                .workload
                .pace
                .map_or(u32::MAX, |pace| ((now - start) * pace).as_secs() as u32);
            while running && self.sent < due && self.can_send() && numbers.peek().is_some() {
                self.send(&mut numbers, now);
            }
            self.socket.write_all(&self.output)?;
            self.output.clear();
            match self.socket.read(&mut chunk) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(count) => input.extend(&chunk[..count]),
                Err(error)
                    if error.kind() == ErrorKind::WouldBlock
                        && last_read.elapsed() < READ_TIMEOUT =>
                {
                    continue;
                }
                Err(error) => return Err(error),
            }
            last_read = Instant::now();
            let used = self.receive(&input, last_read)?;
            input.drain(..used);
        }
    }

    fn reset_late_calls(&mut self, now: Instant) {
        while self.oldest < self.sent * 2
            && self
                .open
                .get(&self.oldest)
                .is_none_or(|call| now - call.0 > TIMEOUT)
        {
            if let Some((sent, _)) = self.open.remove(&self.oldest) {
                frame(
                    &mut self.output,
                    RST_STREAM,
                    0,
                    self.oldest,
                    &INTERNAL_ERROR.to_be_bytes(),
                );
                self.results.record(None, now - sent);
            }
            self.oldest += 2;
        }
    }

    fn can_send(&self) -> bool {
        self.open.len() < self.workload.in_flight && self.window > 4096
    }

    fn send(&mut self, numbers: impl Iterator<Item = u64>, now: Instant) {
        let message = &mut self.message;
        message.clear();
        message.extend([0; 5]);
        field(message, 1, DOMAIN.as_bytes());
        for (key, mut number) in self.workload.entry_keys.iter().zip(numbers) {
            let mut marker = Vec::new();
            if let Some(holds) = &mut self.holds {
                let (name, cost, hold) = match holds.answered.pop() {
                    Some(hold) => ("weir.settle", 2, hold),
                    None => (
                        "weir.hold",
                        3,
                        *holds
                            .by_stream
                            .entry(self.sent * 2 + 1)
                            .or_insert((number, fastrand::u64(..))),
                    ),
                };
                number = hold.0;
                marker.extend(field_head(1, 4 + name.len() + 36));
                field(&mut marker, 1, name.as_bytes());
                // As long as a UUID.
                field(&mut marker, 2, format!("{:036x}", hold.1).as_bytes());
                // The request's `hits_addend`.
                message.extend([3 << 3, cost]);
            }
            self.value.clear();
            (self.workload.write_value)(number, &mut self.value);
            let entry = 4 + key.len() + self.value.len();
            message.extend(
                [
                    field_head(2, entry + 2 + marker.len()),
                    field_head(1, entry),
                ]
                .as_flattened(),
            );
            field(message, 1, key.as_bytes());
            field(message, 2, self.value.as_bytes());
            message.extend(marker);
        }
        let length = message.len() as u32 - 5;
        message[1..5].copy_from_slice(&length.to_be_bytes());

        let stream = self.sent * 2 + 1;
        let deadline = self.workload.pace.is_some();
        if self.sent == 0 {
            frame(
                &mut self.output,
                HEADERS,
                END_HEADERS,
                stream,
                &first_headers(deadline),
            );
        } else {
            frame(
                &mut self.output,
                HEADERS,
                END_HEADERS,
                stream,
                later_headers(deadline),
            );
        }
        frame(&mut self.output, DATA, END_STREAM, stream, message);
        self.window -= message.len() as i64;
        self.sent += 1;
        self.open.insert(stream, (now, None));
    }

    /// Handles the whole frames in `input`, and says how many bytes they took.
    fn receive(&mut self, input: &[u8], now: Instant) -> io::Result<usize> {
        let mut rest = input;
        while let Some((&[a, b, c, kind, flags, stream @ ..], tail)) =
            rest.split_first_chunk::<FRAME_HEAD>()
            && let Some((payload, tail)) =
                tail.split_at_checked(u32::from_be_bytes([0, a, b, c]) as usize)
        {
            rest = tail;
            let stream = u32::from_be_bytes(stream);
            match kind {
                DATA => {
                    self.unacknowledged += payload.len() as u32;
                    // After gRPC's five bytes comes `overall_code`, since encoders write fields in
                    // order.
                    if let (Some(call), Some(&[0x08, code])) =
                        (self.open.get_mut(&stream), payload.get(5..7))
                    {
                        call.1 =
                            matches!(code.into(), OK | OVER_LIMIT).then_some(i32::from(code) == OK);
                    }
                }
                HEADERS | RST_STREAM if kind == RST_STREAM || flags & END_STREAM != 0 => {
                    if let Some(holds) = &mut self.holds {
                        holds.answered.extend(holds.by_stream.remove(&stream));
                    }
                    if let Some((sent, allowed)) = self.open.remove(&stream) {
                        let is_late = self.workload.resets_late_calls && now - sent > TIMEOUT;
                        self.results
                            .record(allowed.filter(|_| !is_late), now - sent);
                    }
                }
                SETTINGS if flags & ACK == 0 => frame(&mut self.output, SETTINGS, ACK, 0, &[]),
                PING if flags & ACK == 0 => frame(&mut self.output, PING, ACK, 0, payload),
                WINDOW_UPDATE if stream == 0 => {
                    self.window += i64::from(u32::from_be_bytes(payload.try_into().unwrap()))
                }
                GOAWAY => return Err(io::Error::other("the service sent GOAWAY")),
                _ => {}
            }
        }
        if self.unacknowledged > 1 << 20 {
            frame(
                &mut self.output,
                WINDOW_UPDATE,
                0,
                0,
                &std::mem::take(&mut self.unacknowledged).to_be_bytes(),
            );
        }
        Ok(input.len() - rest.len())
    }
}

fn frame(output: &mut Vec<u8>, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
    output.extend(&(payload.len() as u32).to_be_bytes()[1..]);
    output.extend([kind, flags]);
    output.extend(stream.to_be_bytes());
    output.extend(payload);
}

fn field_head(number: u8, length: usize) -> [u8; 2] {
    assert!(
        length < 128,
        "a longer protobuf field needs a second length byte"
    );
    [number << 3 | 2, length as u8]
}

fn field(message: &mut Vec<u8>, number: u8, bytes: &[u8]) {
    message.extend(field_head(number, bytes.len()));
    message.extend(bytes);
}

/// The first call fills the HPACK table and later ones index into it, as Envoy's do.
fn first_headers(deadline: bool) -> Vec<u8> {
    // POST and http, then :path, :authority and content-type by their places in the static table.
    let mut block = vec![0x83, 0x86];
    let path = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
    for (name, value) in [(4, path), (1, "localhost"), (31, "application/grpc")] {
        block.extend([0x40 | name, value.len() as u8]);
        block.extend(value.bytes());
    }
    block.extend(b"\x40\x02te\x08trailers");
    if deadline {
        block.extend(b"\x40\x0cgrpc-timeout\x0320m");
    }
    block
}

fn later_headers(deadline: bool) -> &'static [u8] {
    if deadline {
        &[0x83, 0x86, 0xc2, 0xc1, 0xc0, 0xbf, 0xbe]
    } else {
        &[0x83, 0x86, 0xc1, 0xc0, 0xbf, 0xbe]
    }
}
