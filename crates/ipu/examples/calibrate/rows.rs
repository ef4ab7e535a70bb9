//! Reads the table, however a spreadsheet has saved it.

use std::rc::Rc;

use csv::{ReaderBuilder, StringRecord, Trim};
use tremula_ir::{Error, Result};

/// The header is the first line that has these columns.
const KEY_COLUMNS: [&str; 3] = ["op", "cycles", "total_memory_bytes"];

pub struct Row {
    pub line: u64,
    header: Rc<[String]>,
    cells: StringRecord,
}

pub fn read(bytes: &[u8]) -> Result<Vec<Row>> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let found = [b',', b';', b'\t', b'|'].into_iter().find_map(|x| rows_with(&text, x).transpose());
    found.unwrap_or_else(|| Err(Error::input(format!("no line has the columns {KEY_COLUMNS:?}"))))
}

/// The rows below the header, if `delimiter` gives one.
fn rows_with(text: &str, delimiter: u8) -> Result<Option<Vec<Row>>> {
    let mut reader = ReaderBuilder::new();
    reader.delimiter(delimiter).has_headers(false).flexible(true).trim(Trim::All);
    let mut records = reader.from_reader(text.as_bytes()).into_records().map_while(|x| x.ok());
    let names = |cells: &StringRecord| -> Rc<[String]> {
        cells.iter().map(|name| name.to_lowercase().replace(' ', "_")).collect()
    };
    let is_header =
        |names: &Rc<[String]>| KEY_COLUMNS.iter().all(|key| names.iter().any(|x| x == key));
    let Some(header) = records.by_ref().map(|x| names(&x)).find(is_header) else { return Ok(None) };
    let is_repeated = |at: &usize| !header[*at].is_empty() && header[..*at].contains(&header[*at]);
    if let Some(at) = (0..header.len()).find(is_repeated) {
        return Err(Error::input(format!("two columns are called {:?}", header[at])));
    }
    let width = header.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    let is_data =
        |cells: &StringRecord| cells.iter().any(|x| !x.is_empty()) && names(cells) != header;
    let row = |cells: StringRecord| {
        let line = cells.position().map_or(0, csv::Position::line);
        if cells.len() < width || cells.iter().skip(width).any(|cell| !cell.is_empty()) {
            let found = cells.len();
            return Err(Error::input(format!(
                "line {line} has {found} cells, and the header {width}"
            )));
        }
        Ok(Row { line, header: header.clone(), cells })
    };
    records.filter(is_data).map(row).collect::<Result<_>>().map(Some)
}

impl Row {
    /// The cell of `column` in lower case. It is empty if there is no such column.
    pub fn text(&self, column: &str) -> String {
        let position = self.header.iter().position(|name| name == column);
        position.and_then(|at| self.cells.get(at)).unwrap_or_default().to_lowercase()
    }

    /// The cell as `parse` reads it, or else an error that says what was `expected`.
    pub fn parsed<T>(
        &self,
        column: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<T> {
        if !self.header.iter().any(|name| name == column) {
            return Err(Error::input(format!("there is no column {column:?}")));
        }
        let text = self.text(column);
        parse(&text)
            .ok_or_else(|| Error::input(format!("{column} should be {expected}, not {text:?}")))
    }

    pub fn count(&self, column: &str) -> Result<usize> {
        let expected = "a positive whole number in plain digits";
        let read = |text: &str| whole(&self.ungrouped(text).unwrap_or_else(|| text.to_owned()));
        self.parsed(column, expected, |text| read(text).filter(|&number| number > 0))
    }

    /// `text` without its marks between thousands. The proportion shows which mark is the decimal.
    fn ungrouped(&self, text: &str) -> Option<String> {
        let decimal = self.text("available_memory_proportion").chars().find(|x| ".,".contains(*x));
        let is_mark =
            |x: char| x.is_whitespace() || (".,".contains(x) && decimal.is_some_and(|d| d != x));
        let groups: Vec<&str> = text.split(is_mark).collect();
        groups[1..].iter().all(|group| group.len() == 3).then(|| groups.concat())
    }

    /// Numbers such as `3x3`.
    pub fn sizes(&self, column: &str) -> Result<Vec<usize>> {
        self.parsed(column, "sizes such as 3x3", |text| text.split(['x', '×']).map(whole).collect())
    }

    /// The value that stands beside the cell's text in `choices`.
    pub fn choice<T: Copy>(&self, column: &str, choices: &[(&str, T)]) -> Result<T> {
        let names: Vec<_> = choices.iter().map(|choice| choice.0).collect();
        let find = |text: &str| choices.iter().find(|choice| choice.0 == text).map(|x| x.1);
        self.parsed(column, &format!("one of {names:?}"), find)
    }
}

/// `1.000` might be a thousand, and `6.7E+07` has lost digits, so only `.0` may follow the digits.
fn whole(text: &str) -> Option<usize> {
    let text = text.trim();
    text.strip_suffix(".0").or(text.strip_suffix(",0")).unwrap_or(text).parse().ok()
}
