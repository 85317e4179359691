//! Checking a compiled graph's collectives once, where a check is a handshake of its own.
//!
//! A group records the calls that each graph makes in it. When the graph runs again, its first
//! handshake also compares a digest of the calls that followed last time. If all ranks expect the
//! same, a call that is as expected needs no handshake. Any other call gets one, so a loop may run
//! longer, sizes may change, and ranks may be in different graphs or in none.

use std::collections::VecDeque;

use super::signature::{Signature, digest};

/// Later calls of a run get a handshake each.
pub(super) const MOST_CALLS: usize = 8192;
const MOST_GRAPHS: usize = 16;

/// The runs of compiled graphs on this rank.
#[derive(Default)]
pub(super) struct Runs {
    /// A graph may call another, which counts as part of it.
    depth: usize,
    latest: Run,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Run {
    graph: usize,
    number: u64,
}

impl Runs {
    pub(super) fn enter(&mut self, graph: usize) {
        if self.depth == 0 {
            self.latest = Run { graph, number: self.latest.number + 1 };
        }
        self.depth += 1;
    }

    pub(super) fn leave(&mut self) {
        self.depth -= 1;
    }

    pub(super) fn current(&self) -> Option<Run> {
        (self.depth > 0).then_some(self.latest)
    }
}

/// What one group knows of its calls. Their signatures have no sequence numbers.
#[derive(Default)]
pub(super) struct Sequences {
    /// The calls of each graph's last run, with the most recent graph last.
    recorded: Vec<(usize, Vec<Recorded>)>,
    recording: (Run, Vec<Recorded>),
    /// The next calls, as all ranks expect them.
    agreed: VecDeque<Signature>,
}

struct Recorded {
    call: Signature,
    digest: u64,
}

pub(super) struct Handshake {
    /// The call that the ranks had agreed on in its place.
    pub displaced: Option<Signature>,
    /// Of the calls that this rank expects next. If the ranks' differ, call `forget`.
    pub digest: u64,
}

impl Sequences {
    /// The handshake that a call needs, if any.
    pub(super) fn check(&mut self, call: Signature, run: Option<Run>) -> Option<Handshake> {
        let displaced = self.agreed.pop_front();
        if let Some(run) = run {
            self.record(call, run);
        }
        if displaced == Some(call) {
            return None;
        }
        let last_run = self.recorded.iter().find(|it| run.is_some_and(|run| run.graph == it.0));
        let calls = last_run.map_or(&[][..], |(_, calls)| calls);
        let next =
            calls.iter().position(|it| it.call == call).map_or(&[][..], |it| &calls[it + 1..]);
        self.agreed = next.iter().map(|it| it.call).collect();
        let digest = digest(Vec::from_iter(next.iter().map(|it| it.digest)));
        Some(Handshake { displaced, digest })
    }

    pub(super) fn forget(&mut self) {
        self.agreed.clear();
    }

    fn record(&mut self, call: Signature, run: Run) {
        if self.recording.0 != run {
            let (Run { graph, .. }, calls) =
                std::mem::replace(&mut self.recording, (run, Vec::new()));
            self.recorded.retain(|it| it.0 != graph);
            self.recorded.drain(..self.recorded.len().saturating_sub(MOST_GRAPHS - 1));
            self.recorded.push((graph, calls));
        }
        if self.recording.1.len() < MOST_CALLS {
            self.recording.1.push(Recorded { call, digest: digest(bytemuck::bytes_of(&call)) });
        }
    }
}
