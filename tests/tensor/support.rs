use std::fmt::Debug;
use std::ops::{Range, RangeInclusive};

use oarlock::{
    DType, Error, Key, Layout, Mesh, Partial, Placement, Replicate, Result, Shape, Shard, Tensor,
    run_on_threads,
};

/// Runs `body` on every rank of a mesh whose axes are named `a`, `b` and `c`.
pub fn on_mesh<T: Send>(sizes: &[usize], body: impl Fn(&Mesh) -> Result<T> + Sync) -> Vec<T> {
    let axes = || ["a", "b", "c"].into_iter().zip(sizes.iter().copied());
    run_on_threads(sizes.iter().product(), |world| body(&world.mesh(axes())?))
        .unwrap_or_else(|error| panic!("on the mesh {sizes:?}: {error}"))
}

/// Runs `body` on two, three and two by two ranks, with each layout that fits `ndim` dimensions.
pub fn in_every_layout(ndim: usize, body: impl Fn(&Layout) -> Result<()> + Sync) {
    for sizes in [&[2][..], &[3], &[2, 2]] {
        on_mesh(sizes, |mesh| layouts(mesh, ndim).iter().try_for_each(&body));
    }
}

pub fn layouts(mesh: &Mesh, ndim: usize) -> Vec<Layout> {
    let extend = |all: Vec<Vec<Placement>>, _| {
        let choices = || (0..ndim).map(Shard).chain([Replicate, Partial]);
        all.iter().flat_map(|first| choices().map(move |it| [first, &[it][..]].concat())).collect()
    };
    mesh.sizes().iter().fold(vec![vec![]], extend).iter().map(|it| mesh.place(it)).collect()
}

/// `first`, `first + 1` and so on, in row-major order.
pub fn counting(layout: &Layout, shape: impl Into<Shape>, first: usize) -> Result<Tensor> {
    let shape = shape.into();
    place(
        layout,
        &shape,
        DType::F64,
        &Vec::from_iter((first..first + shape.numel()).map(|it| it as f64)),
    )
}

/// As `from_slice`, except that every term of a partial tensor is non-zero. The dtypes
/// without negative values are replicated instead.
pub fn place(layout: &Layout, shape: &[usize], dtype: DType, values: &[f64]) -> Result<Tensor> {
    let (mesh, placements) = (layout.mesh(), layout.placements());
    let summed =
        Vec::from_iter(placements.iter().map(|&it| if it == Partial { Replicate } else { it }));
    if summed == placements || matches!(dtype, DType::Bool | DType::U8) {
        return mesh.place(summed).from_slice(values, shape)?.cast(dtype);
    }
    let partial = || (0..summed.len()).filter(|&axis| placements[axis] == Partial);
    let others = partial().map(|axis| mesh.sizes()[axis]).product::<usize>() - 1;
    let is_first = partial().all(|axis| mesh.coordinates()[axis] == 0);
    let unit = if dtype.is_float() { 0.25 } else { 1.0 };
    let term = |(index, value): (usize, &f64)| {
        let noise = unit * [1.0, -2.0, 2.0, -1.0, 1.0][index % 5];
        if is_first { value - noise * others as f64 } else { noise }
    };
    let term = mesh
        .place(summed)
        .from_slice(&Vec::from_iter(values.iter().enumerate().map(term)), shape)?;
    layout.map_local(&[&term], |shards| shards[0].cast(dtype))
}

pub fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor.to_vec()
}

/// The result of `body`, and the bytes that this rank received for it.
pub fn metered<T>(mesh: &Mesh, body: impl FnOnce() -> Result<T>) -> Result<(T, u64)> {
    let before = mesh.world().bytes_received();
    Ok((body()?, mesh.world().bytes_received() - before))
}

/// The tolerance is relative to one more than the largest wanted value. NaN fails.
#[track_caller]
pub fn assert_close(got: &[f64], wanted: &[f64], tolerance: f64, what: impl Debug) {
    let scale = wanted.iter().fold(0.0, |largest, it| it.abs().max(largest)) + 1.0;
    let close = |(got, wanted): (&f64, &f64)| (got - wanted).abs() <= tolerance * scale;
    let all_close = got.len() == wanted.len() && got.iter().zip(wanted).all(close);
    assert!(all_close, "{what:?}:\n   got {got:?}\nwanted {wanted:?}");
}

/// Checks that an error points to the line of this call, and that its message has all `parts`.
#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T>, parts: &[&str]) -> Error {
    let (error, here) = (result.unwrap_err(), std::panic::Location::caller());
    let line = error.location().map(|it| (it.file(), it.line()));
    assert_eq!(line, Some((here.file(), here.line())), "{error}");
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
    error
}

/// A seeded source of small random choices.
pub struct Draw(pub Key);

impl Draw {
    pub fn int(&mut self, range: RangeInclusive<isize>) -> isize {
        self.0 = self.0.at(0);
        range.start() + (self.0.bits() % (range.end() - range.start() + 1) as u64) as isize
    }

    pub fn size(&mut self, range: RangeInclusive<usize>) -> usize {
        self.int(*range.start() as isize..=*range.end() as isize) as usize
    }

    pub fn flag(&mut self) -> bool {
        self.int(0..=1) == 1
    }

    /// Multiples of 2^-20, so that partial terms add up exactly.
    pub fn floats(&mut self, count: usize, range: Range<f64>) -> Vec<f64> {
        let unit = f64::from(1 << 20);
        let (low, high) = ((range.start * unit) as isize, (range.end * unit) as isize);
        (0..count).map(|_| self.int(low..=high) as f64 / unit).collect()
    }

    /// One to three dimensions, none empty.
    pub fn full_shape(&mut self) -> Vec<usize> {
        (0..self.size(1..=3)).map(|_| self.size(1..=5)).collect()
    }

    /// One to three dimensions, now and then with no elements.
    pub fn shape(&mut self) -> Vec<usize> {
        let mut shape = self.full_shape();
        if self.int(0..=7) == 0 {
            let dim = self.size(0..=shape.len() - 1);
            shape[dim] = 0;
        }
        shape
    }

    /// A dimension, and an axis that names it from either end.
    pub fn axis(&mut self, ndim: usize) -> (usize, isize) {
        let dim = self.size(0..=ndim - 1);
        (dim, dim as isize - if self.flag() { ndim as isize } else { 0 })
    }

    /// At least one axis, all distinct.
    pub fn axes(&mut self, ndim: usize) -> Vec<isize> {
        let (dim, axis) = self.axis(ndim);
        let others = (0..ndim).filter(|&other| other != dim && self.flag());
        others.map(|other| other as isize).chain([axis]).collect()
    }

    pub fn layout(&mut self, mesh: &Mesh, ndim: usize, partial: bool) -> Layout {
        let choices = (0..ndim).map(Shard).chain([Replicate]).chain(partial.then_some(Partial));
        let choices = Vec::from_iter(choices);
        let pick = |_| choices[self.size(0..=choices.len() - 1)];
        mesh.place(Vec::from_iter(mesh.sizes().iter().map(pick)))
    }
}
