//! A comparison as one web page that loads nothing and runs no script.

use std::{io::Write, path::Path};

use anyhow::{Context, Result, ensure};
use burn_cubequant::Checkpoint;

use crate::{
    compare::{Comparison, Row, by_piece},
    print,
    signals::uninterrupted,
};

const CHARTED: usize = 20;
const WITH_HISTOGRAMS: usize = 6;
/// Odd, so that zero is in the middle of one.
const BINS: usize = 101;

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Error by tensor</title>
<style>
:root { color-scheme: light dark; --a: #888; --b: #2a7ad5; --error: #d9642b }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .1rem .6rem .1rem 0; text-align: left }
td:first-child, h3, p, li { overflow-wrap: anywhere }
.all :is(th, td):nth-child(n + 4), .chart td:last-child { text-align: right; white-space: nowrap }
.chart td:nth-child(2) { width: 45% }
svg { display: block; width: 100% }
figure { display: inline-block; width: 47%; margin: 0 2% 0 0 }
figcaption { display: flex; justify-content: space-between; font-size: 13px }
</style>
"#;

fn escaped(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities
        .iter()
        .fold(print::escaped(text), |text, (letter, entity)| text.replace(*letter, entity))
}

fn tagged(tag: &str, texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    texts.into_iter().map(|text| format!("<{tag}>{}</{tag}>", escaped(text.as_ref()))).collect()
}

pub fn write(
    comparison: &Comparison,
    files: &[Checkpoint; 2],
    names: [&Path; 2],
    path: &Path,
) -> Result<()> {
    let mut worst: Vec<_> = comparison.tensors.iter().collect();
    worst.sort_by(|a, b| b.relative_error.total_cmp(&a.relative_error));
    let [a, b] = names.map(|name| escaped(&name.to_string_lossy()));
    let mut page = format!("{HEAD}<h1>Error by tensor</h1>\n<p>A is {a}<br>B is {b}</p>\n");
    page += &format!("<ul>{}</ul>\n", tagged("li", comparison.remarks()));
    page += "<h2>The worst tensors</h2>\n<p>Relative error: ‖B − A‖ / ‖A‖.</p>\n";
    page += &chart(&worst[..worst.len().min(CHARTED)]);
    page += "<h2>Their histograms</h2>\n";
    for row in worst.iter().take(WITH_HISTOGRAMS) {
        page += &histograms(row, files)?;
    }
    page += &format!(
        "<h2>All tensors</h2>\n<table class=\"all\">\n<tr>{}</tr>\n",
        tagged("th", Row::TITLES)
    );
    page.extend(
        comparison.tensors.iter().map(|row| format!("<tr>{}</tr>\n", tagged("td", row.cells()))),
    );
    page += "</table>\n</html>\n";
    uninterrupted(|| replace(path, &page)).with_context(|| path.display().to_string())
}

/// An old page stays until the new one is whole.
fn replace(path: &Path, page: &str) -> Result<()> {
    ensure!(path.is_file() || !path.exists(), "expected a file, got a folder, a pipe or a device");
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    let mut file = builder.tempfile_in(Path::new(".").join(path).with_file_name(""))?;
    file.as_file_mut().write_all(page.as_bytes())?;
    Ok(file.persist(path).map(drop)?)
}

fn chart(rows: &[&Row]) -> String {
    let finite = rows.iter().map(|row| row.relative_error).filter(|error| error.is_finite());
    let top = finite.fold(f64::MIN_POSITIVE, f64::max);
    let bar = |row: &&Row| {
        let (name, error) = (escaped(&row.name), row.relative_error);
        let rect = format!(
            r#"<rect width="{:.1}%" height="14" style="fill: var(--error)"/>"#,
            100.0 * (error / top).min(1.0)
        );
        format!(
            "<tr><td>{name}</td><td><svg height=\"14\">{rect}</svg></td><td>{:.3}%</td></tr>\n",
            100.0 * error
        )
    };
    format!("<table class=\"chart\">\n{}</table>\n", rows.iter().map(bar).collect::<String>())
}

fn histograms(row: &Row, files: &[Checkpoint; 2]) -> Result<String> {
    let ends = [row.extent, row.extent, row.max_abs_error];
    let pieces = by_piece(files, &row.name, |a, b| {
        let mut counts = [[0u64; BINS]; 3];
        for (&a, &b) in a.iter().zip(b).filter(|(a, b)| a.is_finite() && b.is_finite()) {
            let values = [a.into(), b.into(), f64::from(b) - f64::from(a)];
            for ((counts, value), end) in counts.iter_mut().zip(values).zip(ends) {
                let place = (value / end.max(f64::MIN_POSITIVE) + 1.0) / 2.0;
                counts[((place * BINS as f64) as usize).min(BINS - 1)] += 1;
            }
        }
        counts
    })?;
    let [a, b, errors]: [[u64; BINS]; 3] = [0, 1, 2].map(|series| {
        std::array::from_fn(|bin| pieces.iter().map(|piece| piece[series][bin]).sum())
    });
    let values = figure(
        &[(&a, "fill: var(--a); opacity: .5"), (&b, "fill: none; stroke: var(--b)")],
        "A in grey, B in blue",
        ends[0],
    );
    let errors = figure(&[(&errors, "fill: var(--error)")], "B − A", ends[2]);
    Ok(format!("{}\n{values}{errors}\n", tagged("h3", [&row.name])))
}

/// Histograms, each with its style, from `-end` to `end`.
fn figure(series: &[(&[u64; BINS], &str)], label: &str, end: f64) -> String {
    let top =
        series.iter().flat_map(|(counts, _)| *counts).fold(1, |top, &count| count.max(top)) as f64;
    let path = |(counts, style): &(&[u64; BINS], &str)| {
        let steps: String = counts
            .iter()
            .map(|&count| format!("V{:.1}h1", 100.0 - 99.0 * count as f64 / top))
            .collect();
        format!(
            r#"<path d="M0 100{steps}V100" style="{style}" vector-effect="non-scaling-stroke"/>"#
        )
    };
    format!(
        "<figure><svg viewBox=\"0 0 {BINS} 100\" height=\"120\" preserveAspectRatio=\"none\" role=\"img\" aria-label=\"{label}\">{}</svg>\
         <figcaption><span>−{end:.2e}</span><span>{label}</span><span>{end:.2e}</span></figcaption></figure>",
        series.iter().map(path).collect::<String>()
    )
}
