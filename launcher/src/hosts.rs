//! The names in `--hosts` and `--hostfile`.

use std::path::Path;
use std::{fs, io};

use crate::error::{context, invalid};

/// A name or an address, with a user before it if ssh needs one.
pub(crate) fn parse_name(text: &str) -> Result<String, String> {
    let name = text.trim();
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "._-@".contains(letter);
    if name.contains(':') {
        Err("expected a host's name alone: --nproc gives the ranks on each".into())
    } else if name.is_empty() || name.starts_with('-') || !name.chars().all(is_plain) {
        Err("expected a host's name or IPv4 address".into())
    } else {
        Ok(name.into())
    }
}

pub(crate) fn read_file(path: &Path) -> io::Result<Vec<String>> {
    let parse = |bytes: Vec<u8>| parse_file(&String::from_utf8_lossy(&bytes));
    (fs::read(path).and_then(|bytes| parse(bytes).map_err(invalid)))
        .map_err(context(format!("cannot read the hosts in {}", path.display())))
}

/// Schedulers list a host once for each core, and MPI's own files give slots after its name.
fn parse_file(text: &str) -> Result<Vec<String>, String> {
    let mut names = Vec::new();
    for (index, line) in text.trim_start_matches('\u{feff}').split('\n').enumerate() {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        let Some(first) = words.next() else { continue };
        let bare = first.split_once(':').filter(|(_, slots)| slots.parse::<u32>().is_ok());
        let name = parse_name(bare.map_or(first, |(name, _)| name));
        let is_slots = |word: &str| {
            let value = ["slots=", "max_slots=", "max-slots="].map(|key| word.strip_prefix(key));
            value.into_iter().flatten().next().unwrap_or(word).parse::<u32>().is_ok()
        };
        let name = match words.find(|word| !is_slots(word)) {
            Some(word) => Err(format!("expected one host and its slots, but found `{word}`")),
            None => name,
        };
        let name = name.map_err(|cause| format!("line {}: {cause}", index + 1))?;
        if !names.contains(&name) {
            names.push(name);
        }
    }
    if names.is_empty() { Err("it names none".into()) } else { Ok(names) }
}

pub(crate) fn is_this_one(name: &str) -> bool {
    ["localhost", "127.0.0.1", &own_name()].contains(&name)
}

/// The name by which other hosts know this one.
pub(crate) fn public_name(name: &str) -> String {
    if is_this_one(name) { own_name() } else { name.rsplit('@').next().unwrap_or(name).into() }
}

pub(crate) fn own_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_from_mpi_and_schedulers_are_read_in_order() {
        let text =
            "\u{feff}# rack 1\r\nb slots=4 max_slots=8\r\n\r\n a:2 # spare\nb\nme@10.0.0.3\t8";
        assert_eq!(parse_file(text).unwrap(), ["b", "a", "me@10.0.0.3"]);
    }

    #[test]
    fn a_line_that_is_not_one_host_is_named() {
        for (text, message) in [
            ("# none\n", "it names none"),
            ("a\nb c\n", "line 2: expected one host and its slots, but found `c`"),
            ("a,b", "line 1: expected a host's name or"),
            ("-v", "line 1: expected a host's name or"),
            ("a port=22", "found `port=22`"),
        ] {
            assert!(parse_file(text).unwrap_err().contains(message), "{text}");
        }
    }
}
