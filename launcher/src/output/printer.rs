//! Merging the ranks' output in whole lines, and saying a failure once.
//!
//! Rank 0's lines pass at once and as they are. The other ranks' get a prefix, and those on
//! standard error are held for a moment: if the job fails in that time, repeats are left out.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use crate::control::{Ending, Stream};
use crate::signals;

/// Longer than a rank takes from printing its error to exiting.
const HOLD: Duration = Duration::from_millis(500);
/// How long rank 0's unfinished line waits before it is shown on a terminal.
const UNFINISHED: Duration = Duration::from_millis(40);
/// Bytes after which output with no line ends is passed on anyway.
const LONGEST_LINE: usize = 4 << 20;
/// Lines held for one rank, and lines remembered to tell repeats by.
const REMEMBERED: usize = 256;
/// Lines of the failing rank that are shown again, once this many others have followed them.
const LAST_LINES: usize = 10;

pub(super) struct Printer<'a> {
    /// Indexed by [`Stream`].
    sinks: [Sink<'a>; 2],
    ranks: Vec<Rank>,
    /// The gist of the latest lines on standard error.
    said: VecDeque<String>,
    lines_shown: usize,
}

struct Sink<'a> {
    writer: &'a mut dyn Write,
    is_terminal: bool,
    /// Whether rank 0 has left the cursor within a line.
    mid_line: bool,
    closed: bool,
}

#[derive(Default)]
struct Rank {
    unfinished: [Unfinished; 2],
    held: VecDeque<(Instant, Vec<u8>)>,
    last_lines: VecDeque<Vec<u8>>,
    /// `lines_shown` when its latest line on standard error was shown or left out.
    last_heard: usize,
    ending: Option<Ending>,
}

#[derive(Default)]
struct Unfinished {
    bytes: Vec<u8>,
    /// How many of them have been shown already.
    shown: usize,
    since: Option<Instant>,
}

const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];

impl<'a> Printer<'a> {
    pub(super) fn new(ranks: usize, writers: [&'a mut dyn Write; 2], terminals: [bool; 2]) -> Self {
        let sink =
            |writer, is_terminal| Sink { writer, is_terminal, mid_line: false, closed: false };
        let [stdout, stderr] = writers;
        Printer {
            sinks: [sink(stdout, terminals[0]), sink(stderr, terminals[1])],
            ranks: (0..ranks).map(|_| Rank::default()).collect(),
            said: VecDeque::new(),
            lines_shown: 0,
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.sinks[Stream::Stdout as usize].closed
    }

    pub(super) fn write(&mut self, rank: usize, stream: Stream, bytes: &[u8], now: Instant) {
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            let line = &mut self.ranks[rank].unfinished[stream as usize];
            line.bytes.extend_from_slice(part);
            line.since.get_or_insert(now);
            if part.ends_with(b"\n") || line.bytes.len() > LONGEST_LINE {
                self.end_line(rank, stream, now);
            } else if rank == 0 && (line.shown > 0 || part.contains(&b'\r')) {
                self.show_unfinished(stream);
            }
        }
    }

    pub(super) fn end(&mut self, rank: usize, ending: Ending) {
        self.end_lines(rank);
        self.ranks[rank].ending = Some(ending);
    }

    /// Shows what has waited long enough.
    pub(super) fn tick(&mut self, now: Instant) {
        for stream in STREAMS {
            let since = self.ranks[0].unfinished[stream as usize].since;
            if self.sinks[stream as usize].is_terminal
                && since.is_some_and(|since| now >= since + UNFINISHED)
            {
                self.show_unfinished(stream);
            }
        }
        if self.ranks.iter().flat_map(|rank| &rank.ending).all(Ending::is_success) {
            for rank in 0..self.ranks.len() {
                while self.ranks[rank].held.front().is_some_and(|(time, _)| now >= *time + HOLD) {
                    self.release(rank, false);
                }
            }
        }
    }

    /// Shows all that is left, and how the `culprit` rank failed.
    pub(super) fn finish(mut self, culprit: Option<usize>) {
        for rank in culprit.into_iter().chain(0..self.ranks.len()) {
            self.end_lines(rank);
            while !self.ranks[rank].held.is_empty() {
                self.release(rank, culprit.is_some());
            }
        }
        let Some(rank) = culprit else { return };
        let failed = std::mem::take(&mut self.ranks[rank]);
        let Some(ending) = &failed.ending else { return };
        let in_view = self.lines_shown - failed.last_heard <= LAST_LINES;
        let what = match ending {
            Ending::Status(status) => {
                // Where all ranks ended alike and have said why, which was first is of no interest.
                let alike = self.ranks.iter().filter(|other| other.ending == failed.ending).count();
                if alike + 1 == self.ranks.len() && in_view && !failed.last_lines.is_empty() {
                    return;
                }
                format!("rank {rank} exited with status {status}")
            }
            Ending::Signal(signal) => {
                format!("rank {rank} was killed by {}", signals::name(*signal))
            }
            Ending::Stalled { was_stopped: true } => {
                format!("rank {rank} timed out: it has been stopped for longer than --timeout")
            }
            Ending::Stalled { was_stopped: false } => {
                format!("rank {rank} timed out: others have finished, and it makes no progress")
            }
            Ending::NotStarted(cause) => format!("cannot start {cause}"),
            Ending::Lost(cause) => format!("lost rank {rank}: {cause}"),
        };
        if in_view || failed.last_lines.is_empty() {
            return self.show(Stream::Stderr, "launch: ", what.as_bytes());
        }
        self.show(Stream::Stderr, "launch: ", format!("{what}. Its last lines:").as_bytes());
        for line in &failed.last_lines {
            self.show(Stream::Stderr, &prefix(rank), line);
        }
    }

    fn end_lines(&mut self, rank: usize) {
        for stream in STREAMS {
            if !self.ranks[rank].unfinished[stream as usize].bytes.is_empty() {
                self.end_line(rank, stream, Instant::now());
            }
        }
    }

    fn end_line(&mut self, rank: usize, stream: Stream, now: Instant) {
        let state = &mut self.ranks[rank];
        let Unfinished { bytes, shown, .. } =
            std::mem::take(&mut state.unfinished[stream as usize]);
        if stream == Stream::Stderr {
            remember(&mut state.last_lines, bytes.clone(), LAST_LINES);
        }
        if rank == 0 {
            self.sinks[stream as usize].write(&bytes[shown..]);
            self.lines_shown += 1;
            if stream == Stream::Stderr {
                state.last_heard = self.lines_shown;
                remember(&mut self.said, gist(&bytes), REMEMBERED);
            }
        } else if stream == Stream::Stdout {
            self.show(stream, &prefix(rank), &bytes);
        } else {
            state.held.push_back((now, bytes));
            if state.held.len() > REMEMBERED {
                self.release(rank, false);
            }
        }
    }

    /// Shows rank 0's line so far, such as a progress bar.
    fn show_unfinished(&mut self, stream: Stream) {
        let line = &mut self.ranks[0].unfinished[stream as usize];
        self.sinks[stream as usize].write(&line.bytes[line.shown..]);
        let overwritten = line.bytes.iter().rposition(|&byte| byte == b'\r').unwrap_or(0);
        line.bytes.drain(..overwritten);
        line.shown = line.bytes.len();
    }

    fn release(&mut self, rank: usize, unless_said: bool) {
        let Some((_, line)) = self.ranks[rank].held.pop_front() else { return };
        let gist = gist(&line);
        if !(unless_said && self.said.contains(&gist)) {
            self.show(Stream::Stderr, &prefix(rank), &line);
            remember(&mut self.said, gist, REMEMBERED);
        }
        self.ranks[rank].last_heard = self.lines_shown;
    }

    /// Shows text on a line of its own.
    fn show(&mut self, stream: Stream, prefix: &str, text: &[u8]) {
        let on_terminal = self.sinks[stream as usize].is_terminal;
        for (sink, its_stream) in self.sinks.iter_mut().zip(STREAMS) {
            if sink.mid_line && (its_stream == stream || on_terminal && sink.is_terminal) {
                sink.write(b"\n");
            }
        }
        let text = text.strip_suffix(b"\n").unwrap_or(text);
        self.sinks[stream as usize].write(&[prefix.as_bytes(), text, b"\n"].concat());
        self.lines_shown += 1;
    }
}

impl Sink<'_> {
    fn write(&mut self, bytes: &[u8]) {
        let Some(&last) = bytes.last() else { return };
        self.mid_line = last != b'\n';
        if let Err(cause) = self.writer.write_all(bytes).and_then(|()| self.writer.flush()) {
            self.closed |= cause.kind() == io::ErrorKind::BrokenPipe;
        }
    }
}

fn prefix(rank: usize) -> String {
    format!("[rank {rank}] ")
}

fn remember<T>(latest: &mut VecDeque<T>, item: T, limit: usize) {
    if latest.len() == limit {
        latest.pop_front();
    }
    latest.push_back(item);
}

/// A line without what differs between ranks that say the same: a progress bar that it replaced,
/// and the thread id in a panic's heading.
fn gist(line: &[u8]) -> String {
    let line = String::from_utf8_lossy(line);
    let line = line.trim_end().rsplit('\r').next().unwrap_or_default();
    let line = line.trim_start_matches("\x1b[2K").trim_start_matches("\x1b[K");
    let panic = line.strip_prefix("thread '").and_then(|rest| rest.split_once(" panicked at "));
    panic.map_or(line, |(_, place)| place).into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use Stream::{Stderr, Stdout};

    /// What three ranks put on standard output and standard error.
    fn printed(culprit: Option<usize>, script: impl FnOnce(&mut Printer, Instant)) -> [String; 2] {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let mut printer = Printer::new(3, [&mut stdout, &mut stderr], [false; 2]);
        script(&mut printer, Instant::now());
        printer.finish(culprit);
        [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap())
    }

    #[test]
    fn lines_stay_whole() {
        let [stdout, _] = printed(None, |printer, now| {
            for (rank, part) in [(0, "ze"), (1, "o"), (2, "two\n"), (0, "ro\nend"), (1, "ne\nx")] {
                printer.write(rank, Stdout, part.as_bytes(), now);
            }
        });
        assert_eq!(stdout, "[rank 2] two\nzero\n[rank 1] one\nend\n[rank 1] x\n");
    }

    #[test]
    fn a_progress_bar_passes_at_once_and_other_lines_start_below_it() {
        let [_, stderr] = printed(None, |printer, now| {
            printer.write(1, Stderr, b"note\n", now);
            printer.write(0, Stderr, b"\r1", now);
            printer.write(0, Stderr, b"0%", now);
            printer.tick(now + HOLD);
            printer.write(0, Stderr, b"\r20%\n", now);
        });
        assert_eq!(stderr, "\r10%\n[rank 1] note\n\r20%\n");
    }

    #[test]
    fn repeats_are_left_out_only_when_the_job_fails() {
        let all_say = |status| {
            move |printer: &mut Printer, now| {
                for rank in [2, 0, 1] {
                    let text = format!("thread 'main' (7{rank}) panicked at a.rs:1:1:\nbad\n");
                    printer.write(rank, Stderr, text.as_bytes(), now);
                    printer.end(rank, Ending::Status(status));
                }
            }
        };
        assert_eq!(printed(None, all_say(0))[1].matches("bad").count(), 3);
        assert_eq!(
            printed(Some(2), all_say(101))[1],
            "thread 'main' (70) panicked at a.rs:1:1:\nbad\n"
        );
    }

    #[test]
    fn last_lines_are_shown_again_only_when_buried() {
        let after = |chatter| {
            printed(Some(0), |printer, now| {
                printer.write(0, Stderr, b"cause\n", now);
                printer.end(0, Ending::Status(3));
                (0..chatter).for_each(|_| printer.write(1, Stdout, b"step\n", now));
            })
        };
        assert_eq!(after(1)[1], "cause\nlaunch: rank 0 exited with status 3\n");
        assert_eq!(
            after(50)[1],
            "cause\nlaunch: rank 0 exited with status 3. Its last lines:\n[rank 0] cause\n"
        );
    }
}
