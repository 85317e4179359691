use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

/// A bar on standard error, unless that does not end up on a terminal.
pub(crate) fn bar(length: u64, template: &str) -> Option<ProgressBar> {
    // Under `launch`, standard error is a pipe, to which the default target would not draw.
    let target =
        ProgressDrawTarget::term_like_with_hz(Box::new(console::Term::buffered_stderr()), 10);
    let style = ProgressStyle::with_template(template).ok()?.progress_chars("=> ");
    oarlock_dist::on_terminal().then(|| {
        let bar = ProgressBar::with_draw_target(Some(length), target);
        bar.with_style(style).with_finish(ProgressFinish::AndClear)
    })
}
