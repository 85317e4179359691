//! Seeing and forbidding transfers.
//!
//! Every rank meets the same transfers in the same order, even those in which it has no part. So
//! all ranks list the same rows, and strict mode stops them all at the same line.

use std::fmt;
use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;

use super::world::defer;
use crate::error::{ensure, origin};
use crate::tensor::shape::Type;
use crate::{DType, Placement, Result, Shape, World};

/// The transfers that [`World::explain`] saw, in order. It prints as a table.
#[derive(Debug, Clone)]
pub struct Explanation(Vec<Transfer>);

/// One collective, or one round of sends and receives.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Transfer {
    /// `all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all`, `broadcast` or `exchange`.
    pub kind: &'static str,
    /// What this rank received, counted as in [`World::bytes_received`].
    pub bytes: u64,
    /// The dtype of the tensor that was moved, or of the first operand of an op that communicated.
    pub dtype: DType,
    /// The global shape of that tensor.
    pub shape: Shape,
    /// Its placements.
    pub before: Vec<Placement>,
    /// Its new placements, or those of the op's result.
    pub after: Vec<Placement>,
    /// The op that the program called.
    pub op: &'static str,
    /// Whether the transfer was for the gradient of that op.
    pub gradient: bool,
    /// The line that called the op.
    pub location: &'static Location<'static>,
    /// If the op is part of an imported model, its line and module there.
    pub source: Option<&'static str>,
}

impl World {
    /// Runs `body`, and returns its result with a table of the transfers that it caused.
    pub fn explain<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<(T, Explanation)> {
        let scope = self.change_settings(|settings| settings.listing = true);
        let first = self.watch().transfers.len();
        let value = body()?;
        let transfers = self.watch().transfers[first..].to_vec();
        drop(scope);
        Ok((value, Explanation(transfers)))
    }

    /// Runs `body`, in which any transfer that the program did not ask for is an error on every
    /// rank, at the line that would cause it.
    ///
    /// These ask for one: `reshard`, `computed_as`, reading a value, the collectives of
    /// [`Shards`](crate::Shards), the move of a finished gradient to its tensor's placements, and
    /// [`allow_transfers`](World::allow_transfers).
    pub fn strict<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let _scope = self.change_settings(|settings| settings.policy = Policy::Strict);
        body()
    }

    /// Runs `body`, whose ops and their gradients may communicate even in
    /// [`strict`](World::strict) mode.
    pub fn allow_transfers<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let _scope = self.change_settings(|settings| settings.policy = Policy::Allowed);
        body()
    }
}

impl Explanation {
    /// The rows of the table. Only their bytes differ between ranks.
    pub fn transfers(&self) -> &[Transfer] {
        &self.0
    }

    /// What this rank received in all.
    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|transfer| transfer.bytes).sum()
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |it: &Transfer| {
            [
                it.kind.to_owned(),
                it.bytes.to_string(),
                format!("{}{}", it.dtype, it.shape),
                format!("{:?}", it.before),
                format!("{:?}", it.after),
                format!("{}{}", if it.gradient { "gradient of " } else { "" }, it.op),
                origin(it.location, it.source),
            ]
        };
        let heading = ["transfer", "bytes", "tensor", "before", "after", "op", "line"];
        let rows =
            Vec::from_iter([heading.map(String::from)].into_iter().chain(self.0.iter().map(row)));
        let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
        let widths: [usize; 6] = std::array::from_fn(width);
        for [cells @ .., line] in &rows {
            for (cell, width) in cells.iter().zip(widths) {
                write!(f, "{cell:width$}  ")?;
            }
            writeln!(f, "{line}")?;
        }
        write!(f, "this rank received {} bytes", self.bytes())
    }
}

/// What a world does about transfers, besides counting them.
#[derive(Default)]
pub(crate) struct Watch {
    settings: Settings,
    /// The kinds and bytes of the transfers of the step that is under way.
    pending: Vec<(&'static str, u64)>,
    transfers: Vec<Transfer>,
}

#[derive(Clone, Copy, Default)]
struct Settings {
    listing: bool,
    policy: Policy,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Policy {
    #[default]
    Free,
    Strict,
    /// The program has asked for whatever transfers its ops need.
    Allowed,
}

impl World {
    pub(crate) fn policy(&self) -> Policy {
        self.watch().settings.policy
    }

    /// Runs `body` under the policy that held when it was captured, if there was one.
    pub(crate) fn with_policy<T>(
        &self,
        policy: Policy,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        match policy {
            Policy::Free => body(),
            Policy::Strict => self.strict(body),
            Policy::Allowed => self.allow_transfers(body),
        }
    }

    /// Runs `body` under no policy. A graph takes that of the calls around it each time it runs.
    pub(crate) fn without_policy<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let _scope = self.change_settings(|settings| settings.policy = Policy::Free);
        body()
    }

    /// The change lasts until the result is dropped.
    fn change_settings(&self, change: fn(&mut Settings)) -> impl Drop {
        let mut watch = self.watch();
        let earlier = watch.settings;
        change(&mut watch.settings);
        defer(move || {
            let mut watch = self.watch();
            watch.settings = earlier;
            if !earlier.listing {
                watch.pending.clear();
                watch.transfers.clear();
            }
        })
    }

    /// Whether a rank must hear of the transfers in which it has no part.
    pub(crate) fn is_watched(&self) -> bool {
        let Settings { listing, policy } = self.watch().settings;
        listing || policy == Policy::Strict
    }

    /// Comes before each transfer. It counts its bytes, or fails if strict mode forbids it.
    pub(crate) fn admit(&self, kind: &'static str, bytes: usize) -> Result<()> {
        let allowed = self.current_call().is_some_and(|call| call.allowed);
        let mut watch = self.watch();
        ensure!(
            allowed || watch.settings.policy != Policy::Strict,
            "it needs an unrequested {kind}, which strict mode forbids"
        );
        if watch.settings.listing {
            watch.pending.push((kind, bytes as u64));
        }
        self.state().bytes_received.fetch_add(bytes as u64, Relaxed);
        Ok(())
    }

    /// Comes after each step that may communicate, and says what its transfers were for.
    pub(crate) fn list_transfers(&self, ty: &Type, before: &[Placement], after: &[Placement]) {
        let pending = std::mem::take(&mut self.watch().pending);
        for (kind, bytes) in pending {
            let call = self.current_call();
            let transfer = Transfer {
                kind,
                bytes,
                dtype: ty.dtype,
                shape: ty.shape.clone(),
                before: before.into(),
                after: after.into(),
                op: call.map_or(kind, |call| call.op),
                gradient: call.is_some_and(|call| call.gradient),
                location: self.site(),
                source: call.and_then(|call| call.source),
            };
            self.watch().transfers.push(transfer);
        }
    }
}
