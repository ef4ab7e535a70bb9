//! Sizes in bytes, as people write them.

use crate::{Error, Result};

/// Reads a size such as `500M`, `2GiB` or `1.5 GB`, in either case.
///
/// As for `du` and `dd`, `K` and `KiB` are 1024 bytes and `KB` is 1000.
pub fn parse_size(text: &str) -> Result<u64> {
    let lower = text.trim().to_ascii_lowercase();
    let number = lower.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let count = number.trim_end().parse::<f64>().ok().filter(|count| *count >= 0.0);
    match count.zip(unit_size(&lower[number.len()..])) {
        Some((count, unit)) => Ok((count * unit) as u64),
        None => Err(Error::input(format!("{text:?} is not a size such as 500M or 2GiB"))),
    }
}

fn unit_size(unit: &str) -> Option<f64> {
    if matches!(unit, "" | "b") {
        return Some(1.0);
    }
    let (prefix, rest) = unit.split_at(1);
    let power = "kmgt".find(prefix)? as i32 + 1;
    match rest {
        "" | "i" | "ib" => Some(1024f64.powi(power)),
        "b" => Some(1000f64.powi(power)),
        _ => None,
    }
}

/// A size such as `12 B` or `3.4 MiB`.
pub fn format_size(bytes: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|(shift, _)| bytes >> shift > 0) {
        Some((shift, unit)) => format!("{:.1} {unit}", bytes as f64 / (1u64 << shift) as f64),
        None => format!("{bytes} B"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_in_their_usual_spellings() {
        let sizes = [("0", 0), ("12b", 12), ("500M", 500 << 20), (" 2 gib\r\n", 2 << 30)];
        for (text, bytes) in sizes.into_iter().chain([("1.5KB", 1500), ("1Ti", 1 << 40)]) {
            assert_eq!(parse_size(text).unwrap(), bytes, "{text:?}");
        }
        for text in ["", "M", "-1", "1,5G", "5 parsecs", "inf", "nan", "1é"] {
            assert!(parse_size(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn sizes_are_written_in_the_largest_unit_that_fits() {
        assert_eq!([1023, 1536, 10 << 30].map(format_size), ["1023 B", "1.5 KiB", "10.0 GiB"]);
    }
}
