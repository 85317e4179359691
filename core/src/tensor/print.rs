//! Printing never communicates, so one rank may do it alone.

use std::fmt;

use oarlock_kernels::{Array, Element, with_element};

use crate::{Placement, Tensor};

/// How many entries to show at each end of a long dimension.
const EDGE: usize = 3;

/// The type and layout, then the values that this rank holds.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.spec)?;
        let Ok(piece) = self.piece() else { return Ok(()) };
        if self.placements().iter().any(|&placement| placement != Placement::Replicate) {
            let term =
                if self.placements().contains(&Placement::Partial) { "a term of " } else { "" };
            let (rank, region) = (self.mesh().world().rank(), self.spec.region());
            write!(f, "; rank {rank} holds {term}{region:?}")?;
        }
        write!(f, "\n{}", elements(&piece, f.precision()))
    }
}

pub(super) fn elements(array: &Array, precision: Option<usize>) -> String {
    let text = with_element!(array.dtype(), T => render::<T>(array, 0, precision));
    text.unwrap_or_else(|error| format!("<{error}>"))
}

fn render<T: Element>(
    array: &Array,
    depth: usize,
    precision: Option<usize>,
) -> oarlock_kernels::Result<String> {
    let Some((&size, rest)) = array.shape().split_first() else {
        let value = array.to_vec::<T>()?[0];
        return Ok(match precision {
            Some(digits) if T::DTYPE.is_float() => {
                format!("{:.digits$}", value.to_scalar().to_f64())
            }
            _ => format!("{value:?}"),
        });
    };
    let entry = |index: usize| {
        render::<T>(&array.narrow(0, index..index + 1)?.reshape(rest)?, depth + 1, precision)
    };
    let entries = if size > 2 * EDGE + 2 {
        let (head, tail) = ((0..EDGE).map(entry), (size - EDGE..size).map(entry));
        head.chain([Ok("...".to_owned())]).chain(tail).collect::<Result<Vec<_>, _>>()?
    } else {
        (0..size).map(entry).collect::<Result<_, _>>()?
    };
    let gap =
        if rest.is_empty() { ", ".to_owned() } else { format!(",\n{}", " ".repeat(depth + 1)) };
    Ok(format!("[{}]", entries.join(&gap)))
}
