//! Steps through several arrays of one shape together, in as few and long lines as possible.

use std::ops::Range;

use smallvec::SmallVec;

use super::view::Line;
use crate::Array;

/// The dimensions that `N` strided layouts have in common, merged where all of them allow.
pub(super) struct Walk<const N: usize> {
    /// The size and strides of each dimension, innermost first. Never empty.
    dims: SmallVec<[(usize, [isize; N]); 6]>,
}

impl<const N: usize> Walk<N> {
    pub(super) fn new(shape: &[usize], strides: [&[isize]; N]) -> Self {
        let mut dims = SmallVec::<[(usize, [isize; N]); 6]>::new();
        for (dim, &size) in shape.iter().enumerate().rev().filter(|(_, size)| **size != 1) {
            let outer = strides.map(|strides| strides[dim]);
            match dims.last_mut() {
                Some((len, inner)) if inner.map(|stride| stride * *len as isize) == outer => {
                    *len *= size;
                }
                _ => dims.push((size, outer)),
            }
        }
        if dims.is_empty() {
            dims.push((1, [1; N]));
        }
        Walk { dims }
    }

    /// The strides along a line.
    pub(super) fn strides(&self) -> [isize; N] {
        self.dims[0].1
    }

    /// [`Walk::for_each_inlined`], compiled once for all its callers.
    #[inline(never)]
    pub(super) fn for_each(
        &self,
        range: Range<usize>,
        longest: usize,
        visit: &mut dyn FnMut([isize; N], usize),
    ) {
        self.for_each_inlined(range, longest, visit);
    }

    /// Visits the elements in `range`, counted in row-major order, in lines of at most `longest`.
    /// `visit` gets the offset of a line in each layout, and its length.
    #[inline(always)]
    pub(super) fn for_each_inlined(
        &self,
        range: Range<usize>,
        longest: usize,
        mut visit: impl FnMut([isize; N], usize),
    ) {
        let mut index = SmallVec::<[usize; 6]>::new();
        let (mut offsets, mut rest) = ([0; N], range.start);
        for &(size, strides) in &self.dims {
            index.push(rest % size);
            advance(&mut offsets, strides, (rest % size) as isize);
            rest /= size;
        }
        let (dims, index, mut left) = (&self.dims[..], &mut index[..], range.len());
        while left > 0 {
            let len = (dims[0].0 - index[0]).min(left).min(longest);
            visit(offsets, len);
            left -= len;
            let mut step = len;
            for (at, &(size, strides)) in index.iter_mut().zip(dims) {
                *at += step;
                advance(&mut offsets, strides, step as isize);
                if *at < size {
                    break;
                }
                advance(&mut offsets, strides, -(size as isize));
                (*at, step) = (0, 1);
            }
        }
    }
}

#[inline(always)]
fn advance<const N: usize>(offsets: &mut [isize; N], strides: [isize; N], steps: isize) {
    offsets.iter_mut().zip(strides).for_each(|(offset, stride)| *offset += steps * stride);
}

/// Visits matching lines, of at most `longest` elements, that cover `range` of arrays of one shape.
pub(super) fn for_each_line<'a, const N: usize>(
    arrays: [&'a Array; N],
    range: Range<usize>,
    longest: usize,
    mut visit: impl FnMut([Line<'a>; N]),
) {
    let shape = arrays[0].shape();
    assert!(arrays.iter().all(|array| array.shape() == shape) && range.end <= arrays[0].len());
    let walk = Walk::new(shape, arrays.map(|array| &array.strides[..]));
    let strides = walk.strides();
    walk.for_each(range, longest, &mut |offsets, len| {
        // SAFETY: the walk stays within the shape, by each array's own strides.
        let line = |i: usize| unsafe { Line::within(arrays[i], offsets[i], len, strides[i]) };
        visit(std::array::from_fn(line));
    });
}
