//! Files that get their names only once they are whole.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::NamedTempFile;

/// What follows a file's name in those of its drafts.
pub(crate) const DRAFT: &str = ".draft-";

/// An empty file beside `path`, to be persisted there. It has the permissions of any new file.
pub(crate) fn draft_of(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().unwrap_or(path);
    let mut prefix = path.file_name().unwrap_or_default().to_owned();
    prefix.push(DRAFT);
    fs::create_dir_all(folder)?;
    tempfile::Builder::new()
        .prefix(&prefix)
        .suffix(".incomplete")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)
}
