//! Philox on eight counters to a vector.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::LANES;
use super::transpose::transpose_quads;
use crate::ops::{PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS};

/// Fills a prefix of `blocks` with those from `first` on, and returns its length.
#[target_feature(enable = "avx2")]
pub(in crate::cpu) fn philox_blocks(key: u64, first: u64, blocks: &mut [[u32; 4]]) -> usize {
    // The counters of one call share their high half.
    let len = blocks.len().min(!(first as u32) as usize);
    let multipliers = PHILOX_MULTIPLIERS.map(|multiplier| _mm256_set1_epi32(multiplier as i32));
    // Two vectors at once hide the latency of the multiplications.
    for (pair, start) in blocks[..len].chunks_mut(2 * LANES).zip((first..).step_by(2 * LANES)) {
        let counters = |start: u64| {
            // In this order, the final transposition leaves the blocks in sequence.
            let steps = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
            let low = _mm256_add_epi32(_mm256_set1_epi32(start as i32), steps);
            let zero = _mm256_setzero_si256();
            [low, _mm256_set1_epi32((first >> 32) as i32), zero, zero]
        };
        let mut states = [counters(start), counters(start + LANES as u64)];
        let mut key = [key as u32, (key >> 32) as u32];
        for _ in 0..PHILOX_ROUNDS {
            let keys = [_mm256_set1_epi32(key[0] as i32), _mm256_set1_epi32(key[1] as i32)];
            states = [round(states[0], multipliers, keys), round(states[1], multipliers, keys)];
            key = [0, 1].map(|half| key[half].wrapping_add(PHILOX_KEY_STEPS[half]));
        }
        let words = [transpose_quads(cast(states[0])), transpose_quads(cast(states[1]))];
        let words: [[u32; 4]; 2 * LANES] = cast(words);
        match pair.first_chunk_mut() {
            Some(whole) => *whole = words,
            None => pair.copy_from_slice(&words[..pair.len()]),
        }
    }
    len
}

#[inline]
#[target_feature(enable = "avx2")]
fn round(words: [__m256i; 4], multipliers: [__m256i; 2], keys: [__m256i; 2]) -> [__m256i; 4] {
    let [first_low, first_high] = multiply(words[0], multipliers[0]);
    let [second_low, second_high] = multiply(words[2], multipliers[1]);
    [
        _mm256_xor_si256(second_high, _mm256_xor_si256(words[1], keys[0])),
        second_low,
        _mm256_xor_si256(first_high, _mm256_xor_si256(words[3], keys[1])),
        first_low,
    ]
}

/// The low and high halves of eight 64-bit products.
#[inline]
#[target_feature(enable = "avx2")]
fn multiply(x: __m256i, factor: __m256i) -> [__m256i; 2] {
    const ODD: i32 = 0b1010_1010;
    let even = _mm256_mul_epu32(x, factor);
    let odd = _mm256_mul_epu32(_mm256_srli_epi64::<32>(x), factor);
    [
        _mm256_blend_epi32::<ODD>(even, _mm256_slli_epi64::<32>(odd)),
        _mm256_blend_epi32::<ODD>(_mm256_srli_epi64::<32>(even), odd),
    ]
}
