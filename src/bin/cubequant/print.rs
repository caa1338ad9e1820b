//! Writing to the terminal. Names come from files, so their control characters are escaped.

use std::{
    io::{self, Write},
    time::{Duration, Instant},
};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

pub fn escaped(text: &str) -> String {
    let shown = |c: char| {
        if c.is_control() { c.escape_default().collect() } else { String::from(c) }
    };
    text.chars().map(shown).collect()
}

/// One line on the standard output.
pub fn line(text: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{}", escaped(text))
}

/// One line on the standard error.
pub fn aside(text: &str) {
    _ = writeln!(io::stderr(), "{}", escaped(text));
}

pub fn json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(value)?)?)
}

/// The first `left` columns are aligned left, and the others right.
pub fn table<const N: usize>(
    titles: [&str; N],
    left: usize,
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    /// A longer cell shifts the rest of its row, rather than widening the column.
    const WIDEST: usize = 120;
    let rows: Vec<_> = [titles.map(String::from)]
        .into_iter()
        .chain(rows)
        .map(|row| row.map(|cell| escaped(&cell)))
        .collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(WIDEST)
    });
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(widths).enumerate().map(|(column, (cell, width))| {
            if column < left { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
        });
        line(cells.collect::<Vec<_>>().join("  ").trim_end())
    })
}

/// Shown only on a terminal, and gone once it is dropped.
pub struct Bar {
    bar: ProgressBar,
    tensor: String,
}

impl Bar {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{bar:30} {percent:>3}% {eta:>4} {wide_msg}");
        let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
        Self { bar: bar.with_style(style.expect("the template is valid")), tensor: String::new() }
    }

    pub fn show(&mut self, tensor: &str, done: u64, total: u64) {
        if self.tensor != tensor {
            self.tensor = tensor.into();
            self.bar.set_length(total);
            self.bar.set_message(escaped(tensor));
        }
        self.bar.set_position(done);
    }
}

/// For work of minutes or hours, which may start partly done. Without a terminal it prints a line
/// now and then.
pub struct LongBar {
    bar: Bar,
    /// When it was first shown, and how much was done then.
    start: Option<(Instant, u64)>,
    logged: Instant,
}

impl LongBar {
    const LOG_EVERY: Duration = Duration::from_secs(30);

    pub fn new() -> Self {
        let (bar, style) = (Bar::new(), ProgressStyle::with_template("{bar:30} {wide_msg}"));
        bar.bar.set_style(style.expect("the template is valid"));
        Self { bar, start: None, logged: Instant::now() }
    }

    pub fn show(&mut self, stage: &str, done: u64, total: u64) {
        let percent = 100 * done / total.max(1);
        if self.start.is_none() && done > 0 {
            aside(&format!("note: resuming at {percent}%"));
        }
        let (since, first) = *self.start.get_or_insert((Instant::now(), done));
        let left = (done > first).then(|| {
            let left = since.elapsed().mul_f64((total - done) as f64 / (done - first) as f64);
            format!(", {} left", HumanDuration(left))
        });
        let status = format!("{percent:>3}%{}: {stage}", left.unwrap_or_default());
        self.bar.show(&status, done, total);
        if self.bar.bar.is_hidden() && self.logged.elapsed() > Self::LOG_EVERY {
            aside(&status);
            self.logged = Instant::now();
        }
    }
}
