//! Text for a terminal, which a model's names must not be able to control.

use std::fmt::{self, Display};
use std::io::{self, Write};

/// A longer cell overruns its column rather than widen it for every row.
const MAX_COLUMN_WIDTH: usize = 44;

/// `text` with control characters, line ends included, written as escapes.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders = matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}')
            || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Writes `text` as whole lines of [`printable`] characters.
pub(crate) fn write_lines(mut stream: impl Write, text: &str) -> io::Result<()> {
    let lines: String = text.split_terminator('\n').map(|line| printable(line) + "\n").collect();
    stream.write_all(lines.as_bytes())?;
    stream.flush()
}

/// Unlike `eprintln!`, this does not panic if nobody is reading.
pub(crate) fn print_to_stderr(text: &str) {
    _ = write_lines(io::stderr().lock(), text);
}

/// Prints Tremula's warnings, unless the process has a logger already.
pub fn log_warnings_to_stderr() {
    if log::set_logger(&WarningLogger).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}

struct WarningLogger;

impl log::Log for WarningLogger {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.level() <= log::Level::Warn
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            print_to_stderr(&format!("tremula: warning: {}", record.args()));
        }
    }

    fn flush(&self) {}
}

/// Rows of cells in aligned columns.
pub struct Table {
    alignments: &'static str,
    rows: Vec<Vec<String>>,
}

impl Table {
    /// A table with a column for each `<` (left-aligned) or `>` (right-aligned) in `alignments`.
    pub fn new(alignments: &'static str) -> Self {
        Self { alignments, rows: Vec::new() }
    }

    /// Appends a row.
    pub fn row(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) {
        self.rows.push(cells.into_iter().map(|cell| printable(cell.as_ref())).collect());
    }

    fn width(&self, column: usize) -> usize {
        let widths = self.rows.iter().filter_map(|row| Some(row.get(column)?.chars().count()));
        widths.max().unwrap_or(0).min(MAX_COLUMN_WIDTH)
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let alignments = self.alignments.chars().enumerate();
        let columns: Vec<_> = alignments.map(|(index, side)| (side, self.width(index))).collect();
        self.rows.iter().try_for_each(|row| {
            let cells = row.iter().zip(&columns).map(|(cell, &(side, width))| match side {
                '>' => format!("{cell:>width$}  "),
                _ => format!("{cell:<width$}  "),
            });
            writeln!(f, "{}", cells.collect::<String>().trim_end())
        })
    }
}
