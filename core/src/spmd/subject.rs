//! What a transfer is about, beyond the flat vector that it moves.
//!
//! Ranks that take a tensor to have other shapes or placements may still pass equally many
//! elements. So each step that may communicate notes its tensors, and signatures carry a digest.

use std::sync::atomic::Ordering::Relaxed;

use super::Site;
use crate::spmd::layout::Spec;
use crate::{Placement, World};

/// A digest that is the same in every process, and quick enough for the smallest op.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Subject(u64);

/// Restores the world's earlier subject when dropped.
#[must_use]
pub(crate) struct SubjectGuard<'a> {
    world: &'a World,
    earlier: Subject,
}

impl Subject {
    pub fn and(self, number: usize) -> Subject {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        Subject((self.0.rotate_left(23) ^ number as u64).wrapping_add(1).wrapping_mul(ODD))
    }

    pub fn and_sizes(self, sizes: &[usize]) -> Subject {
        sizes.iter().copied().fold(self.and(sizes.len()), Subject::and)
    }

    pub fn and_placements(self, placements: &[Placement]) -> Subject {
        let number = |placement: &Placement| match *placement {
            Placement::Replicate => 0,
            Placement::Partial => 1,
            Placement::Shard(dim) => 2 + dim,
        };
        placements.iter().map(number).fold(self, Subject::and)
    }

    pub fn and_tensor(self, Spec { ty, layout }: &Spec) -> Subject {
        (self.and(ty.dtype as usize).and_sizes(&ty.shape))
            .and_sizes(layout.mesh.sizes())
            .and_placements(&layout.placements)
    }

    pub fn and_tensors<'a>(self, specs: impl IntoIterator<Item = &'a Spec>) -> Subject {
        specs.into_iter().fold(self, Subject::and_tensor)
    }

    /// The file is left out, since hosts may have built the program in different folders.
    pub fn and_line(self, site: Site) -> Subject {
        self.and(site.line() as usize).and(site.column() as usize)
    }

    pub fn and_subject(self, other: Subject) -> Subject {
        self.and(other.0 as usize)
    }

    pub(super) fn digest(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

impl World {
    /// Until the result is dropped, transfers are also about what `add` adds.
    pub(crate) fn concern(&self, add: impl FnOnce(Subject) -> Subject) -> SubjectGuard<'_> {
        let earlier = self.subject();
        self.state().subject.store(add(earlier).0, Relaxed);
        SubjectGuard { world: self, earlier }
    }

    pub(super) fn subject(&self) -> Subject {
        Subject(self.state().subject.load(Relaxed))
    }
}

impl Drop for SubjectGuard<'_> {
    fn drop(&mut self) {
        self.world.state().subject.store(self.earlier.0, Relaxed);
    }
}
