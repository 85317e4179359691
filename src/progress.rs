//! What a run prints: lines, warnings and progress bars.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};

use console::Term;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle, TermLike};

use crate::World;

/// A reader that went away, as `head` does, is no reason to stop training.
pub(crate) fn say(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}

pub(crate) fn warn(message: impl Display) {
    let _ = writeln!(io::stderr(), "warning: {message}");
}

/// A line on standard error that every rank has, and only rank 0 prints.
pub(crate) fn note(world: &World, line: impl Display) {
    if world.rank() == 0 {
        let _ = writeln!(io::stderr(), "{line}");
    }
}

/// A warning that every rank has.
pub(crate) fn remark(world: &World, message: impl Display) {
    note(world, format_args!("warning: {message}"));
}

/// A bar on standard error. It is hidden unless both outputs end up on a terminal.
pub(crate) fn bar(length: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).ok().filter(|_| oarlock_dist::on_terminal());
    let Some(style) = style else { return ProgressBar::hidden() };
    let target = ProgressDrawTarget::term_like_with_hz(Box::new(Screen::new()), 10);
    let bar = ProgressBar::with_draw_target(Some(length), target);
    bar.with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear)
}

/// Standard error, with the width of the terminal. Under `launch` it is a pipe, which has none.
#[derive(Debug)]
struct Screen {
    stderr: Term,
    terminal: Option<Term>,
}

impl Screen {
    fn new() -> Screen {
        let terminal = File::open("/dev/tty").map(|tty| Term::read_write_pair(io::stdin(), tty));
        Screen { stderr: Term::buffered_stderr(), terminal: terminal.ok() }
    }
}

impl TermLike for Screen {
    fn width(&self) -> u16 {
        self.terminal.as_ref().unwrap_or(&self.stderr).width()
    }

    fn move_cursor_up(&self, lines: usize) -> io::Result<()> {
        self.stderr.move_cursor_up(lines)
    }

    fn move_cursor_down(&self, lines: usize) -> io::Result<()> {
        self.stderr.move_cursor_down(lines)
    }

    fn move_cursor_right(&self, columns: usize) -> io::Result<()> {
        self.stderr.move_cursor_right(columns)
    }

    fn move_cursor_left(&self, columns: usize) -> io::Result<()> {
        self.stderr.move_cursor_left(columns)
    }

    fn write_line(&self, text: &str) -> io::Result<()> {
        self.stderr.write_line(text)
    }

    fn write_str(&self, text: &str) -> io::Result<()> {
        self.stderr.write_str(text)
    }

    fn clear_line(&self) -> io::Result<()> {
        self.stderr.clear_line()
    }

    fn flush(&self) -> io::Result<()> {
        self.stderr.flush()
    }
}
