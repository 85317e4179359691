//! Identifies the call that a rank is in. Every packet carries one, which its receiver checks.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use bytemuck::{Pod, Zeroable};
use oarlock_core::Error;
use oarlock_core::spmd::{Combine, Site};
use oarlock_kernels::DType;

use super::failure;

#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Signature {
    /// Counts the group's collectives from 1. Zero for send and receive.
    pub(super) sequence: u64,
    elements: u64,
    /// In a packet, the calls that its two ranks have shared without a handshake.
    pub(super) skipped: u64,
    /// Digest of the group's ranks.
    pub(super) group: u32,
    /// Digest of the root or the counts.
    layout: u32,
    /// Digest of the global shapes and placements of the tensors.
    pub(super) subject: u32,
    line: u32,
    column: u32,
    kind: u16,
    dtype: u16,
    /// The end of the file's name, padded with zeros. Its address means nothing to another process.
    file: [u8; FILE_BYTES],
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Barrier,
    Broadcast,
    AllReduceSum,
    AllReduceMax,
    AllReduceMin,
    ReduceScatter,
    AllGather,
    AllToAll,
    Exchange,
    Any,
}

/// In the order of [`Kind`].
const KIND_NAMES: [&str; 10] = [
    "barrier",
    "broadcast",
    "all-reduce (sum)",
    "all-reduce (max)",
    "all-reduce (min)",
    "reduce-scatter",
    "all-gather",
    "all-to-all",
    "send or receive",
    "a check for a request to stop",
];

/// With a link's own 16 bytes, a signature fills two cache lines.
const FILE_BYTES: usize = 64;

impl Kind {
    pub(crate) fn all_reduce(combine: Combine) -> Kind {
        match combine {
            Combine::Sum => Kind::AllReduceSum,
            Combine::Max => Kind::AllReduceMax,
            Combine::Min => Kind::AllReduceMin,
        }
    }
}

impl Signature {
    pub(super) fn new(kind: Kind, dtype: DType, site: Site) -> Signature {
        let (mut signature, file) = (Signature::zeroed(), site.file());
        let end = &file[file.ceil_char_boundary(file.len().saturating_sub(FILE_BYTES))..];
        signature.file[..end.len()].copy_from_slice(end.as_bytes());
        let dtype = DType::ALL.iter().take_while(|&&other| other != dtype).count() as u16;
        Signature {
            kind: kind as u16,
            dtype,
            line: site.line(),
            column: site.column(),
            ..signature
        }
    }

    /// Whether two ranks are in the same call. A send and its receive may be on different lines.
    pub(super) fn matches(&self, other: &Signature) -> bool {
        let what = |it: &Self| (it.sequence, it.elements, it.group, it.layout, it.kind, it.dtype);
        (what(self), self.subject, self.skipped) == (what(other), other.subject, other.skipped)
            && (self.sequence == 0 || self.site() == other.site())
    }

    fn site(&self) -> (u32, u32, &[u8]) {
        (self.line, self.column, &self.file)
    }

    pub(super) fn elements(&self) -> usize {
        self.elements as usize
    }

    /// The same in each run of a graph.
    pub(super) fn unnumbered(self) -> Signature {
        Signature { sequence: 0, ..self }
    }

    pub(super) fn with_elements(self, elements: usize) -> Signature {
        Signature { elements: elements as u64, ..self }
    }

    pub(super) fn with_layout(self, layout: &[usize]) -> Signature {
        Signature { layout: digest(layout) as u32, ..self }
    }

    /// The error for two ranks whose signatures differ, in the same words on both.
    pub(super) fn disagreement(mut sides: [(usize, &Signature); 2]) -> Error {
        sides.sort_by_key(|(rank, _)| *rank);
        let [(first, a), (second, b)] = sides;
        let unseen = if a.group != b.group {
            ", in another group of ranks"
        } else if a.sequence != b.sequence && a.sequence.min(b.sequence) > 0 {
            &format!(" (collectives {} and {} of their group)", a.sequence, b.sequence)
        } else if a.subject != b.subject && (a.kind, a.site()) == (b.kind, b.site()) {
            ", for tensors of other shapes or placements, or other parts of them"
        } else if a.layout != b.layout && (a.kind, a.elements) == (b.kind, b.elements) {
            if a.kind == Kind::Broadcast as u16 { ", from another root" } else { ", cut otherwise" }
        } else if a.skipped != b.skipped && a.site() == b.site() {
            ", after other collectives"
        } else {
            ""
        };
        failure(format_args!(
            "ranks disagree: rank {first} is in {a}, but rank {second} is in {b}{unseen}"
        ))
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(KIND_NAMES.get(usize::from(self.kind)).unwrap_or(&"an unknown call"))?;
        if ![Kind::Barrier as u16, Kind::Any as u16].contains(&self.kind)
            && let Some(dtype) = DType::ALL.get(usize::from(self.dtype))
        {
            write!(f, " of {dtype}[{}]", self.elements)?;
        }
        let file = String::from_utf8_lossy(&self.file);
        write!(f, " at {}:{}:{}", file.trim_end_matches('\0'), self.line, self.column)
    }
}

/// The same in every process of one build.
pub(super) fn digest(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}
