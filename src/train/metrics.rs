//! The metrics file: a line of JSON for each step.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::IgnoredAny;

/// How each line starts.
const START: &[u8] = br#"{"step":"#;
/// More than any line has.
const LONGEST_LINE: u64 = 1 << 16;

pub(super) struct MetricsFile {
    path: PathBuf,
    file: File,
    /// A run that was killed, or a write that failed, may have left part of a line.
    may_be_torn: bool,
}

impl MetricsFile {
    pub fn open(path: &Path) -> io::Result<MetricsFile> {
        let file = File::options().create(true).append(true).open(path)?;
        Ok(MetricsFile { path: path.into(), file, may_be_torn: true })
    }

    pub fn append(&mut self, record: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_string(record)? + "\n";
        if self.may_be_torn && !self.mend().unwrap_or(true) {
            line.insert(0, '\n');
        }
        let written = self.file.write_all(line.as_bytes());
        self.may_be_torn = written.is_err();
        written.inspect_err(|_| drop(self.mend()))
    }

    /// Cuts off a torn record, which would stop a reader, and returns whether the file then ends
    /// with a whole line. Other text stays.
    fn mend(&self) -> io::Result<bool> {
        let found = self.file.metadata()?;
        if !found.is_file() {
            return Ok(true);
        }
        let start = found.len().saturating_sub(LONGEST_LINE);
        let mut tail = vec![0; (found.len() - start) as usize];
        File::open(&self.path)?.read_exact_at(&mut tail, start)?;
        let last = tail.rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
        // A loss of power leaves zeros for what was not written.
        let is_ours = last.iter().zip(START).all(|(byte, usual)| byte == usual || *byte == 0);
        let is_torn = is_ours && serde_json::from_slice::<IgnoredAny>(last).is_err();
        Ok(last.is_empty() || is_torn && self.file.set_len(found.len() - last.len() as u64).is_ok())
    }
}
