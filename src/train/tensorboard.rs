//! Event files for TensorBoard: protocol buffers in checksummed records.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

pub(super) struct Events {
    file: File,
    /// The length of the whole records. Readers stop at a torn one, so the next goes over it.
    end: u64,
}

/// The numbers of the fields that are used, each with the message that it is in.
mod field {
    pub const EVENT_WALL_TIME: u8 = 1;
    pub const EVENT_STEP: u8 = 2;
    pub const EVENT_FILE_VERSION: u8 = 3;
    pub const EVENT_SUMMARY: u8 = 5;
    pub const EVENT_SESSION_LOG: u8 = 7;
    pub const SESSION_LOG_STATUS: u8 = 1;
    pub const SUMMARY_VALUE: u8 = 1;
    pub const VALUE_TAG: u8 = 1;
    pub const VALUE_SIMPLE_VALUE: u8 = 2;
}
const STATUS_START: u64 = 1;

impl Events {
    /// A new file in `folder`.
    pub fn create(folder: &Path) -> io::Result<Events> {
        fs::create_dir_all(folder)?;
        // Readers take the files in the order of their names.
        let name = format!("events.out.tfevents.{:.6}.oarlock", now());
        Ok(Events { file: File::create_new(folder.join(name))?, end: 0 })
    }

    /// Tells readers to forget what earlier files have from this step on, since it is done again.
    pub fn start_at(&mut self, step: u64) -> io::Result<()> {
        let start = integer(field::SESSION_LOG_STATUS, STATUS_START);
        self.write(step, nested(field::EVENT_SESSION_LOG, &start))
    }

    pub fn scalars(
        &mut self,
        step: u64,
        scalars: impl Iterator<Item = (String, f64)>,
    ) -> io::Result<()> {
        let value = |(tag, value): (String, f64)| {
            let number = fixed(field::VALUE_SIMPLE_VALUE, &(value as f32).to_le_bytes());
            nested(
                field::SUMMARY_VALUE,
                &[nested(field::VALUE_TAG, tag.as_bytes()), number].concat(),
            )
        };
        self.write(step, nested(field::EVENT_SUMMARY, &Vec::from_iter(scalars.flat_map(value))))
    }

    fn write(&mut self, step: u64, content: Vec<u8>) -> io::Result<()> {
        if self.end == 0 {
            self.append(0, nested(field::EVENT_FILE_VERSION, b"brain.Event:2"))?;
        }
        self.append(step, content)
    }

    fn append(&mut self, step: u64, content: Vec<u8>) -> io::Result<()> {
        let time = fixed(field::EVENT_WALL_TIME, &now().to_le_bytes());
        let event = [time, integer(field::EVENT_STEP, step), content].concat();
        let length = (event.len() as u64).to_le_bytes();
        let record = [&length[..], &checksum(&length), &event, &checksum(&event)].concat();
        let written = self.file.write_all_at(&record, self.end);
        written.inspect_err(|_| drop(self.file.set_len(self.end)))?;
        self.end += record.len() as u64;
        Ok(())
    }
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// A field starts with its number and, in the low three bits, how its value is written.
fn integer(field: u8, value: u64) -> Vec<u8> {
    [vec![field << 3], varint(value)].concat()
}

fn fixed(field: u8, bytes: &[u8]) -> Vec<u8> {
    [&[field << 3 | if bytes.len() == 8 { 1 } else { 5 }], bytes].concat()
}

fn nested(field: u8, bytes: &[u8]) -> Vec<u8> {
    [&[field << 3 | 2], &*varint(bytes.len() as u64), bytes].concat()
}

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}
