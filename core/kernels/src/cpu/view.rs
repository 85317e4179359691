//! Bounds-checked lines and matrices of any dtype, and their conversion to and from slices.
//!
//! Reading is safe. Writing is not: the caller must have the elements to itself. That holds for
//! a kernel's results, by the contract of `Backend`, as long as its threads write disjoint parts.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;

use super::number::Number;
use super::simd::{self, vectorized};
use crate::{Array, DType, Element, bf16, f16, with_element};

/// The most elements that a kernel converts at a time. A few blocks fit the first-level cache.
pub(super) const BLOCK: usize = 1024;

/// Evenly spaced elements.
#[derive(Clone, Copy)]
pub(super) struct Line<'a> {
    address: usize,
    dtype: DType,
    len: usize,
    stride: isize,
    memory: PhantomData<&'a [u8]>,
}

/// Evenly spaced lines.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    first_row: Line<'a>,
    rows: usize,
    row_stride: isize,
}

/// Stack space for a block, initialised only as far as it is used.
#[repr(C, align(64))]
pub(super) struct Block<T> {
    values: [MaybeUninit<T>; BLOCK],
    initialised: usize,
}

impl<T: Pod> Block<T> {
    #[inline(always)]
    pub(super) fn new() -> Block<T> {
        Block { values: [MaybeUninit::uninit(); BLOCK], initialised: 0 }
    }

    pub(super) fn first(&mut self, len: usize) -> &mut [T] {
        if len > self.initialised {
            self.values[self.initialised..len].fill(MaybeUninit::zeroed());
            self.initialised = len;
        }
        // SAFETY: these values are initialised, and zero bits are a `Pod` value.
        unsafe { self.values[..len].assume_init_mut() }
    }
}

/// Makes values what they would be once stored as `dtype`, which widens to `T`.
pub(super) fn round<T: Number>(values: &mut [T], dtype: DType) {
    if dtype == T::DTYPE {
        return;
    }
    let floats: &mut [f32] = bytemuck::cast_slice_mut(values);
    if dtype == DType::BF16 {
        return vectorized!(
            floats.iter_mut().for_each(|x| *x = f32::from_bits(bf16_bits(*x) << 16))
        );
    }
    let mut block = Block::<f16>::new();
    for floats in floats.chunks_mut(BLOCK) {
        let halves = block.first(floats.len());
        halves.convert_from_f32_slice(floats);
        halves.convert_to_f32_slice(floats);
    }
}

/// The bits of [`bf16::from_f32`], in few enough vector instructions to keep up with memory.
#[inline(always)]
pub(super) fn bf16_bits(x: f32) -> u32 {
    let (bits, high) = (x.to_bits(), x.to_bits() >> 16);
    if x.is_nan() { high | 0x40 } else { bits.wrapping_add(0x7fff + (high & 1)) >> 16 }
}

/// All of a contiguous array of `T`.
pub(super) fn elements<T: Element + Pod>(array: &Array) -> &[T] {
    Line::of(array).as_slice().expect("the array has this dtype")
}

/// A range of a contiguous array of `T`.
///
/// # Safety
/// Nothing else reads or writes those elements while the slice is in use.
#[allow(clippy::mut_from_ref)]
pub(super) unsafe fn elements_mut<T: Element + Pod>(
    array: &Array,
    range: Range<usize>,
) -> &mut [T] {
    // SAFETY: as the caller promises.
    unsafe { Line::of(array).part(range).as_mut_slice() }.expect("the array has this dtype")
}

impl<'a> Line<'a> {
    /// # Safety
    /// The line's elements, from `offset` elements past the array's first, are in the array.
    pub(super) unsafe fn within(
        array: &'a Array,
        offset: isize,
        len: usize,
        stride: isize,
    ) -> Self {
        let (address, dtype) = (array.address(), array.dtype);
        Line { address, dtype, len, stride, memory: PhantomData }.shifted(offset)
    }

    /// All of a contiguous array.
    pub(super) fn of(array: &'a Array) -> Self {
        assert!(array.is_contiguous());
        // SAFETY: a contiguous array is one line.
        unsafe { Line::within(array, 0, array.len(), 1) }
    }

    pub(super) fn len(self) -> usize {
        self.len
    }

    pub(super) fn dtype(self) -> DType {
        self.dtype
    }

    pub(super) fn stride(self) -> isize {
        self.stride
    }

    pub(super) fn address(self) -> usize {
        self.address
    }

    pub(super) fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Line { len: range.len(), ..self.shifted(range.start as isize * self.stride) }
    }

    pub(super) fn get<T: Number>(self, index: usize) -> T {
        let element = self.part(index..index + 1);
        element.as_slice().map_or_else(
            || {
                let mut value = [T::ZERO];
                element.load(&mut value);
                value[0]
            },
            |values| values[0],
        )
    }

    /// The elements themselves, if they are adjacent and of this type.
    pub(super) fn as_slice<T: Element + Pod>(self) -> Option<&'a [T]> {
        // SAFETY: the line is that slice, and its memory lives for `'a`.
        let slice = || unsafe { std::slice::from_raw_parts(self.address as *const T, self.len) };
        self.is_slice::<T>().then(slice)
    }

    /// # Safety
    /// Nothing else reads or writes the elements while the slice is in use.
    pub(super) unsafe fn as_mut_slice<T: Element + Pod>(self) -> Option<&'a mut [T]> {
        // SAFETY: the line is that slice, and the caller has it alone.
        let slice = || unsafe { std::slice::from_raw_parts_mut(self.address as *mut T, self.len) };
        self.is_slice::<T>().then(slice)
    }

    /// The elements as a slice, converted into `buffer` only if they are not one already.
    pub(super) fn read<T: Number>(self, buffer: &'a mut [T]) -> &'a [T] {
        self.as_slice().unwrap_or_else(|| {
            self.load(&mut buffer[..self.len]);
            &buffer[..self.len]
        })
    }

    /// Lets `produce` fill the line, through `buffer` only if it is not a slice of `T`.
    ///
    /// # Safety
    /// Nothing else reads or writes the elements meanwhile.
    #[inline(always)]
    pub(super) unsafe fn write<T: Number>(self, buffer: &mut [T], produce: impl FnOnce(&mut [T])) {
        // SAFETY: the caller has the elements alone.
        let direct = unsafe { self.as_mut_slice() };
        let buffered = direct.is_none();
        produce(direct.unwrap_or(&mut buffer[..self.len]));
        if buffered {
            // SAFETY: the caller has the elements alone.
            unsafe { self.store(&buffer[..self.len]) };
        }
    }

    /// Converts the elements into `values`.
    #[inline(never)]
    pub(super) fn load<T: Number>(self, values: &mut [T]) {
        assert_eq!(values.len(), self.len);
        if let Some(slice) = self.as_slice() {
            return values.copy_from_slice(slice);
        }
        if self.stride == 0 && self.len > 1 {
            let value = self.get(0);
            return vectorized!(values.fill(value));
        }
        if T::DTYPE == DType::F32 {
            let floats: &mut [f32] = bytemuck::cast_slice_mut(values);
            if let Some(halves) = self.as_slice::<f16>() {
                return halves.convert_to_f32_slice(floats);
            }
            if let Some(halves) = self.as_slice::<bf16>() {
                let widen = |half: &bf16| f32::from_bits(u32::from(half.to_bits()) << 16);
                return vectorized!(floats.iter_mut().zip(halves).for_each(|(x, h)| *x = widen(h)));
            }
        }
        // SAFETY: each is read as its own type, but `bool` as a byte, which may hold anything.
        unsafe {
            match self.dtype {
                DType::Bool if self.stride == 1 => {
                    let bytes = std::slice::from_raw_parts(self.address as *const u8, self.len);
                    vectorized!(for (value, &byte) in values.iter_mut().zip(bytes) {
                        *value = if byte != 0 { T::ONE } else { T::ZERO };
                    })
                }
                DType::Bool => self.load_each(values, |byte: u8| T::of(byte != 0)),
                dtype => with_element!(dtype, E => self.load_each(values, |x: E| T::of(x))),
            }
        }
    }

    /// Converts `values` into the elements.
    ///
    /// # Safety
    /// Nothing else reads or writes the elements meanwhile.
    #[inline(never)]
    pub(super) unsafe fn store<T: Number>(self, values: &[T]) {
        assert_eq!(values.len(), self.len);
        // SAFETY: the caller has the elements alone, and each is written as its own type.
        unsafe {
            if let Some(slice) = self.as_mut_slice() {
                return slice.copy_from_slice(values);
            }
            if self.dtype == DType::Bool && self.stride == 1 {
                let bytes = std::slice::from_raw_parts_mut(self.address as *mut u8, self.len);
                return vectorized!(for (byte, &value) in bytes.iter_mut().zip(values) {
                    *byte = u8::from(value != T::ZERO);
                });
            }
            if T::DTYPE == DType::F32 {
                let floats: &[f32] = bytemuck::cast_slice(values);
                if let Some(halves) = self.as_mut_slice::<f16>() {
                    return halves.convert_from_f32_slice(floats);
                }
                if let Some(halves) = self.as_mut_slice::<bf16>() {
                    return vectorized!(for (half, &x) in halves.iter_mut().zip(floats) {
                        *half = bf16::from_bits(bf16_bits(x) as u16);
                    });
                }
                match self.dtype {
                    DType::F16 => return self.store_each(floats, f16::from_f32),
                    DType::BF16 => return self.store_each(floats, bf16::from_f32),
                    _ => {}
                }
            }
            with_element!(self.dtype, E => self.store_each(values, |x| E::from_scalar(x.to_scalar())))
        }
    }

    /// Copies the bits of a line of the same dtype and length.
    ///
    /// # Safety
    /// Nothing else reads or writes the elements meanwhile, and `source` has none of them.
    #[inline]
    pub(super) unsafe fn copy_from(self, source: Line) {
        assert!(self.dtype == source.dtype && self.len == source.len);
        // SAFETY: the caller has the elements alone, and each type has their size.
        unsafe {
            match self.dtype.size() {
                1 => self.copy_each::<u8>(source),
                2 => self.copy_each::<u16>(source),
                4 => self.copy_each::<u32>(source),
                _ => self.copy_each::<u64>(source),
            }
        }
    }

    fn is_slice<T: Element>(self) -> bool {
        self.dtype == T::DTYPE && (self.stride == 1 || self.len <= 1)
    }

    fn shifted(self, elements: isize) -> Self {
        let address = self.address.wrapping_add_signed(elements * self.dtype.size() as isize);
        Line { address, ..self }
    }

    fn pointer<E>(self, index: usize) -> *mut E {
        (self.address as *mut E).wrapping_offset(index as isize * self.stride)
    }

    #[inline(always)]
    unsafe fn load_each<E, T>(self, values: &mut [T], convert: impl Fn(E) -> T) {
        for (index, value) in values.iter_mut().enumerate() {
            // SAFETY: the caller gives the line's length and type.
            *value = convert(unsafe { self.pointer::<E>(index).read() });
        }
    }

    #[inline(always)]
    unsafe fn store_each<E, T: Copy>(self, values: &[T], convert: impl Fn(T) -> E) {
        for (index, &value) in values.iter().enumerate() {
            // SAFETY: the caller gives the line's length and type, and has it alone.
            unsafe { self.pointer::<E>(index).write(convert(value)) };
        }
    }

    #[inline(always)]
    unsafe fn copy_each<E: Copy>(self, source: Line) {
        let (from, to) = (source.pointer::<E>(0), self.pointer::<E>(0));
        // SAFETY: both lines have this length and element size, and the caller has `self` alone.
        unsafe {
            match (source.stride, self.stride) {
                (1, 1) if self.len > 1 => to.copy_from_nonoverlapping(from, self.len),
                (0, 1) => std::slice::from_raw_parts_mut(to, self.len).fill(from.read()),
                _ => (0..self.len).for_each(|i| *self.pointer::<E>(i) = *source.pointer::<E>(i)),
            }
        }
    }
}

impl<'a> Matrix<'a> {
    /// The last two dimensions of an array, at this index of the others.
    pub(super) fn of(array: &'a Array, index: &[usize]) -> Self {
        let dim = index.len();
        assert!(dim + 2 == array.ndim() && index.iter().zip(&array.shape).all(|(i, n)| i < n));
        let offset = index.iter().zip(&array.strides).map(|(&i, stride)| i as isize * stride).sum();
        // SAFETY: the index is in range. With no rows, the first is never used.
        let first_row =
            unsafe { Line::within(array, offset, array.shape[dim + 1], array.strides[dim + 1]) };
        Matrix { first_row, rows: array.shape[dim], row_stride: array.strides[dim] }
    }

    /// Rows that start `pitch` elements apart in a slice.
    pub(super) fn in_slice<T: Element>(
        values: &'a mut [T],
        [rows, columns]: [usize; 2],
        pitch: usize,
    ) -> Self {
        assert!(columns <= pitch && rows * pitch <= values.len());
        let address = values.as_mut_ptr() as usize;
        let first_row =
            Line { address, dtype: T::DTYPE, len: columns, stride: 1, memory: PhantomData };
        Matrix { first_row, rows, row_stride: pitch as isize }
    }

    pub(super) fn shape(self) -> [usize; 2] {
        [self.rows, self.first_row.len]
    }

    pub(super) fn strides(self) -> [isize; 2] {
        [self.row_stride, self.first_row.stride]
    }

    pub(super) fn dtype(self) -> DType {
        self.first_row.dtype
    }

    pub(super) fn address(self) -> usize {
        self.first_row.address
    }

    pub(super) fn row(self, index: usize) -> Line<'a> {
        assert!(index < self.rows);
        self.first_row.shifted(index as isize * self.row_stride)
    }

    /// Asks for a row ahead of its use, if there is one and its elements are adjacent.
    pub(super) fn fetch_row(self, index: usize) {
        if index < self.rows && self.first_row.stride == 1 {
            simd::fetch(self.row(index).address, self.first_row.len * self.dtype().size());
        }
    }

    pub(super) fn rows(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.rows);
        let first_row = self.first_row.shifted(range.start as isize * self.row_stride);
        Matrix { first_row, rows: range.len(), ..self }
    }

    pub(super) fn columns(self, range: Range<usize>) -> Self {
        Matrix { first_row: self.first_row.part(range), ..self }
    }

    pub(super) fn transposed(self) -> Self {
        let first_row = Line { len: self.rows, stride: self.row_stride, ..self.first_row };
        Matrix { first_row, rows: self.first_row.len, row_stride: self.first_row.stride }
    }
}
