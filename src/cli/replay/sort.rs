//! Sorts calls by time, with a stable external merge sort.
//!
//! Envoy logs a request when it ends, and the logs of several pods may be joined, so lines can come
//! in any order. Calls are sorted in runs of a fixed size, which go to a temporary file and are
//! merged at the end. So memory holds one run, however long the log is.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Cursor, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use bytes::Bytes;

use crate::model::Millis;

const RUN_BYTES: usize = 4 << 20;

pub(super) struct Sorter {
    run_bytes: usize,
    /// The calls of the current run, and where each is in `packed`.
    calls: Vec<(Millis, Range<usize>)>,
    packed: Vec<u8>,
    /// It has no name, so the system deletes it when the process ends.
    file: Option<File>,
    runs: Vec<Range<u64>>,
}

impl Default for Sorter {
    fn default() -> Self {
        Self {
            run_bytes: RUN_BYTES,
            calls: Vec::new(),
            packed: Vec::new(),
            file: None,
            runs: Vec::new(),
        }
    }
}

impl Sorter {
    pub(super) fn push(&mut self, at: Millis, call: &[u8]) -> io::Result<()> {
        self.calls
            .push((at, self.packed.len()..self.packed.len() + call.len()));
        self.packed.extend_from_slice(call);
        if self.packed.len() + size_of_val(&self.calls[..]) >= self.run_bytes {
            let mut file = self.file.take().map_or_else(tempfile::tempfile, Ok)?;
            let start = file.stream_position()?;
            self.write_run(BufWriter::with_capacity(64 << 10, &file))?;
            self.runs.push(start..file.stream_position()?);
            self.file = Some(file);
        }
        Ok(())
    }

    /// Sorts the current run, and writes each call as its time, its length and its bytes.
    fn write_run(&mut self, mut out: impl Write) -> io::Result<()> {
        self.calls.sort_by_key(|(at, _)| *at);
        for (at, range) in self.calls.drain(..) {
            out.write_all(&at.to_le_bytes())?;
            out.write_all(&range.len().to_le_bytes())?;
            out.write_all(&self.packed[range])?;
        }
        self.packed.clear();
        out.flush()
    }

    pub(super) fn finish(mut self) -> io::Result<SortedCalls> {
        let mut last = Vec::new();
        self.write_run(&mut last)?;
        let mut runs: Vec<Box<dyn BufRead>> = Vec::new();
        if let Some(file) = self.file.map(Rc::new) {
            for unread in self.runs {
                let file = file.clone();
                runs.push(Box::new(BufReader::new(StoredRun { file, unread })));
            }
        }
        runs.push(Box::new(Cursor::new(last)));
        let mut sorted = SortedCalls {
            runs,
            heads: BinaryHeap::new(),
        };
        for run in 0..sorted.runs.len() {
            sorted.read_head(run)?;
        }
        Ok(sorted)
    }
}

/// One run's part of the file. All runs share one open file, so there may be any number.
struct StoredRun {
    file: Rc<File>,
    unread: Range<u64>,
}

impl Read for StoredRun {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let most = (self.unread.end - self.unread.start).min(buffer.len() as u64) as usize;
        let length = self.file.read_at(&mut buffer[..most], self.unread.start)?;
        self.unread.start += length as u64;
        Ok(length)
    }
}

pub(super) struct SortedCalls {
    runs: Vec<Box<dyn BufRead>>,
    /// The time of each run's next call, and the run.
    heads: BinaryHeap<Reverse<(Millis, usize)>>,
}

impl SortedCalls {
    pub(super) fn next(&mut self) -> io::Result<Option<(Millis, Bytes)>> {
        let Some(Reverse((at, run))) = self.heads.pop() else {
            return Ok(None);
        };
        let mut call = vec![0; usize::from_le_bytes(self.read(run)?)];
        self.runs[run].read_exact(&mut call)?;
        self.read_head(run)?;
        Ok(Some((at, call.into())))
    }

    fn read_head(&mut self, run: usize) -> io::Result<()> {
        if !self.runs[run].fill_buf()?.is_empty() {
            let at = Millis::from_le_bytes(self.read(run)?);
            self.heads.push(Reverse((at, run)));
        }
        Ok(())
    }

    fn read<const N: usize>(&mut self, run: usize) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.runs[run].read_exact(&mut bytes).map(|()| bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_is_that_of_a_stable_sort() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut calls: Vec<_> = (0..5000)
            .map(|line: u32| (random.u64(..300), Bytes::from(line.to_string())))
            .collect();
        let mut sorter = Sorter {
            run_bytes: 20_000,
            ..Sorter::default()
        };
        for (at, call) in &calls {
            sorter.push(*at, call).unwrap();
        }
        assert!(sorter.runs.len() > 3 && sorter.packed.len() < 20_000);
        let mut sorted = sorter.finish().unwrap();
        calls.sort_by_key(|(at, _)| *at);
        assert_eq!(
            Vec::from_iter(std::iter::from_fn(|| sorted.next().unwrap())),
            calls
        );
    }
}
