//! Packets through shared memory, between threads or processes.
//!
//! Each ordered pair of ranks has a ring of a few slots, with one writer and one reader. All zeros
//! is the starting state, so ranks join in any order with no handshake.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::time::Duration;

use memmap2::MmapRaw;
use oarlock_core::Result;
use oarlock_launcher::rank::cores;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::thread::futex;

use super::signature::Signature;
use super::{Link, Properties, failure, status};

/// What the rings from one rank may take up together. Its resident share of the segment is twice
/// this, until there are so many peers that packets reach their least size.
const RINGS_BYTES: usize = 2 << 20;
/// Two slots keep ranks in step from ever waiting for room. With more, a slot has left the reader's
/// cache by the time that it is written again, which is faster.
const MIN_SLOTS: usize = 2;
const MAX_SLOTS: usize = 8;
const MIN_PACKET_BYTES: usize = 16 << 10;
const MAX_PACKET_BYTES: usize = 128 << 10;

/// Longer than a sleeping peer takes to wake, or two ranks would take turns to sleep.
const SPIN: Duration = Duration::from_micros(200);

/// How often a sleeping rank looks at the clock.
const NAP: futex::Timespec = futex::Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// Two cache lines, which processors fetch together. Each part of the segment starts on one.
const LINE: usize = 128;

/// A job's shared memory: a [`Doorbell`] for each rank, then a ring for each pair. A ring is a line
/// that counts the packets consumed, then a [`Header`] and a payload for each slot. Last
/// comes each rank's status.
#[derive(Clone)]
pub(crate) struct Segment {
    map: Arc<MmapRaw>,
    ranks: usize,
    slots: usize,
    packet_bytes: usize,
}

#[repr(C, align(128))]
struct Doorbell {
    /// A futex. Its rank sets it before sleeping; a peer that has news for it clears it.
    asleep: AtomicU32,
    gone: AtomicU32,
    /// Goes up before and after the rank rewrites its status.
    seqlock: AtomicU64,
}

#[repr(C)]
struct Header {
    /// The packets sent through the ring, up to and including this one. Written last.
    stamp: AtomicU64,
    bytes: usize,
    signature: Signature,
}

const _: () = assert!(size_of::<Header>() <= LINE && size_of::<Doorbell>() == LINE);

struct ShmLink {
    segment: Segment,
    rank: usize,
    spin: Duration,
    /// Packets so far, for each peer.
    sent: Vec<u64>,
    consumed: Vec<u64>,
}

impl Segment {
    /// A segment for ranks within this process.
    pub(crate) fn private(ranks: usize) -> Result<Segment> {
        let file = memfd_create("oarlock", MemfdFlags::CLOEXEC).map(File::from);
        Segment::map(file.map_err(io::Error::from), ranks)
    }

    /// The segment in a file that all the ranks' processes open.
    pub(crate) fn open(path: &Path, ranks: usize) -> Result<Segment> {
        Segment::map(File::options().read(true).write(true).open(path), ranks)
    }

    fn map(file: io::Result<File>, ranks: usize) -> Result<Segment> {
        let share = RINGS_BYTES / (ranks - 1).max(1);
        let packet_bytes =
            (share / MIN_SLOTS / LINE * LINE).clamp(MIN_PACKET_BYTES, MAX_PACKET_BYTES);
        let slots = (share / packet_bytes).clamp(MIN_SLOTS, MAX_SLOTS);
        let map = file.and_then(|file| {
            let bytes = (ranks.checked_mul(ranks))
                .and_then(|rings| rings.checked_mul(ring_bytes(slots, packet_bytes)))
                .and_then(|bytes| bytes.checked_add(ranks * LINE))
                .and_then(|bytes| {
                    bytes.checked_add(ranks * status::words(ranks) * size_of::<u64>())
                })
                .ok_or(io::ErrorKind::OutOfMemory)?;
            // Every rank sets the same length. Pages take up memory only once they are used.
            file.set_len(bytes as u64)?;
            MmapRaw::map_raw(&file)
        });
        match map {
            Ok(map) => Ok(Segment { map: Arc::new(map), ranks, slots, packet_bytes }),
            Err(cause) => Err(failure(format_args!("no shared memory for {ranks} ranks: {cause}"))),
        }
    }

    /// A rank's end of its rings. A job makes one for each rank, and no more.
    pub(crate) fn link(&self, rank: usize) -> Box<dyn Link> {
        Box::new(ShmLink {
            segment: self.clone(),
            rank,
            // With more ranks than cores, spinning only keeps the awaited rank from running.
            spin: if self.ranks <= cores() { SPIN } else { Duration::ZERO },
            sent: vec![0; self.ranks],
            consumed: vec![0; self.ranks],
        })
    }

    /// Tells all ranks that this one will send no more.
    pub(crate) fn mark_gone(&self, rank: usize) {
        self.doorbell(rank).gone.store(1, Release);
        (0..self.ranks).for_each(|peer| self.wake(peer));
    }

    fn wake(&self, rank: usize) {
        // Pairs with the fence in `idle`: either the sleeper sees the news, or this sees it asleep.
        fence(SeqCst);
        let asleep = &self.doorbell(rank).asleep;
        if asleep.load(Relaxed) == 1 && asleep.swap(0, SeqCst) == 1 {
            // It cannot fail on mapped memory, and a sleeper would wake after its nap anyway.
            let _ = futex::wake(asleep, futex::Flags::empty(), 1);
        }
    }

    fn doorbell(&self, rank: usize) -> &Doorbell {
        assert!(rank < self.ranks);
        // SAFETY: the page-aligned map starts with a doorbell for each rank, made only of atomics.
        unsafe { &*self.map.as_ptr().cast::<Doorbell>().add(rank) }
    }

    fn ring(&self, from: usize, to: usize) -> *mut u8 {
        assert!(from < self.ranks && to < self.ranks);
        let offset = self.ranks * LINE
            + (from * self.ranks + to) * ring_bytes(self.slots, self.packet_bytes);
        self.map.as_mut_ptr().wrapping_add(offset)
    }

    fn status(&self, rank: usize) -> &[AtomicU64] {
        assert!(rank < self.ranks);
        let words = status::words(self.ranks);
        // SAFETY: the map ends with this many aligned words for each rank, used only as atomics.
        unsafe {
            let end = self.map.as_ptr().add(self.map.len()).cast::<AtomicU64>();
            std::slice::from_raw_parts(end.sub((rank + 1) * words), words)
        }
    }

    fn consumed(&self, from: usize, to: usize) -> &AtomicU64 {
        // SAFETY: a ring lies within the map and starts with this aligned counter.
        unsafe { AtomicU64::from_ptr(self.ring(from, to).cast()) }
    }

    /// The header and payload of the slot that a ring's `index`-th packet goes through.
    fn slot(&self, from: usize, to: usize, index: u64) -> (*mut Header, *mut u8) {
        let offset = LINE + index as usize % self.slots * (LINE + self.packet_bytes);
        let header = self.ring(from, to).wrapping_add(offset);
        (header.cast(), header.wrapping_add(LINE))
    }
}

fn ring_bytes(slots: usize, packet_bytes: usize) -> usize {
    LINE + slots * (LINE + packet_bytes)
}

impl ShmLink {
    fn has_packet(&self, from: usize) -> bool {
        let index = self.consumed[from];
        let (header, _) = self.segment.slot(from, self.rank, index);
        // SAFETY: the header lies within the map, and only its atomic field is touched.
        unsafe { (*header).stamp.load(Acquire) == index + 1 }
    }
}

impl Link for ShmLink {
    fn properties(&self) -> Properties {
        Properties {
            backend: "shm",
            rank: self.rank,
            hosts: vec![0; self.segment.ranks],
            packet_bytes: self.segment.packet_bytes,
            // A packet is only a copy, but each step may have to wake its ranks.
            one_step_ranks: 8,
            depth: 1,
            window: self.segment.slots as u64,
        }
    }

    fn try_send(&mut self, to: usize, signature: &Signature, payload: &[u8]) -> Result<bool> {
        assert!(payload.len() <= self.segment.packet_bytes);
        let index = self.sent[to];
        if index - self.segment.consumed(self.rank, to).load(Acquire) == self.segment.slots as u64 {
            return Ok(false);
        }
        let (header, slot) = self.segment.slot(self.rank, to, index);
        // SAFETY: the payload fits the slot. The reader has consumed the slot's last packet, and
        // looks at nothing but the stamp until that changes.
        unsafe {
            slot.copy_from_nonoverlapping(payload.as_ptr(), payload.len());
            (*header).signature = *signature;
            (*header).bytes = payload.len();
            (*header).stamp.store(index + 1, Release);
        }
        self.sent[to] += 1;
        self.segment.wake(to);
        Ok(true)
    }

    fn is_flushed(&mut self, _to: usize) -> Result<bool> {
        Ok(true)
    }

    fn poll(&mut self, from: usize) -> Result<bool> {
        Ok(self.has_packet(from))
    }

    fn packet(&self, from: usize) -> (&Signature, &[u8]) {
        assert!(self.has_packet(from));
        let (header, payload) = self.segment.slot(from, self.rank, self.consumed[from]);
        // SAFETY: the stamp shows that the writer has filled the slot, and it leaves the slot alone
        // until `consume`, which ends this borrow. The length is kept within the slot.
        unsafe {
            let bytes = (*header).bytes.min(self.segment.packet_bytes);
            (&(*header).signature, std::slice::from_raw_parts(payload, bytes))
        }
    }

    fn consume(&mut self, from: usize) {
        self.consumed[from] += 1;
        self.segment.consumed(from, self.rank).store(self.consumed[from], Release);
        self.segment.wake(from);
    }

    fn is_gone(&mut self, peer: usize) -> Result<bool> {
        Ok(self.segment.doorbell(peer).gone.load(Acquire) == 1)
    }

    fn post_status(&mut self, words: &[u64]) -> Result<()> {
        let seqlock = &self.segment.doorbell(self.rank).seqlock;
        seqlock.fetch_add(1, SeqCst);
        for (place, &word) in self.segment.status(self.rank).iter().zip(words) {
            place.store(word, SeqCst);
        }
        seqlock.fetch_add(1, SeqCst);
        Ok(())
    }

    fn read_status(&mut self, peer: usize, words: &mut [u64]) -> Result<()> {
        let seqlock = &self.segment.doorbell(peer).seqlock;
        let before = seqlock.load(SeqCst);
        for (word, place) in words.iter_mut().zip(self.segment.status(peer)) {
            *word = place.load(SeqCst);
        }
        if before % 2 == 1 || seqlock.load(SeqCst) != before {
            words.fill(0);
        }
        Ok(())
    }

    fn idle(&mut self, waited: Duration) -> Result<()> {
        let asleep = &self.segment.doorbell(self.rank).asleep;
        if waited < self.spin {
            std::hint::spin_loop();
        } else if asleep.load(Acquire) == 0 {
            // The caller tries once more before the sleep, and so misses no news from before this.
            asleep.store(1, Relaxed);
            fence(SeqCst);
        } else {
            // However the sleep ends, the caller tries again.
            let _ = futex::wait(asleep, futex::Flags::empty(), 1, Some(&NAP));
        }
        Ok(())
    }
}
