//! Printing rows of text as aligned columns.

use std::fmt;

/// The columns for which `is_text` holds are aligned left, and the others right.
pub(crate) fn write_table(
    f: &mut fmt::Formatter<'_>,
    lines: &[Vec<String>],
    is_text: impl Fn(usize) -> bool,
) -> fmt::Result {
    let width = |column| {
        let cells = lines.iter().filter_map(|line| line.get(column));
        cells.map(|cell: &String| cell.chars().count()).max().unwrap_or(0)
    };
    let widths = Vec::from_iter((0..lines.first().map_or(0, Vec::len)).map(width));
    lines.iter().try_for_each(|line| {
        let cells = line.iter().zip(&widths).enumerate().map(|(column, (cell, width))| {
            if is_text(column) { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
        });
        writeln!(f, "{}", Vec::from_iter(cells).join("  ").trim_end())
    })
}
