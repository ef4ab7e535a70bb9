//! JSON in which the user's names stay text, wherever it is put and whatever shows it.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{CharEscape, CompactFormatter, Formatter, Serializer};
use tremula_base::{Error, Result};

use crate::terminal::printable;

/// `value` as JSON that holds no markup, and whose strings are [`printable`].
pub(super) fn inert(value: &impl Serialize) -> Result<String> {
    let mut bytes = Vec::new();
    value.serialize(&mut Serializer::with_formatter(&mut bytes, Inert)).map_err(Error::internal)?;
    String::from_utf8(bytes).map_err(Error::internal)
}

struct Inert;

impl Formatter for Inert {
    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        to: &mut W,
        text: &str,
    ) -> io::Result<()> {
        printable(text).chars().try_for_each(|character| match character {
            '<' | '>' | '&' | '\\' => write!(to, "\\u{:04x}", character as u32),
            _ => to.write_all(character.encode_utf8(&mut [0; 4]).as_bytes()),
        })
    }

    fn write_char_escape<W: Write + ?Sized>(
        &mut self,
        to: &mut W,
        escape: CharEscape,
    ) -> io::Result<()> {
        let control = match escape {
            CharEscape::Backspace => '\u{8}',
            CharEscape::FormFeed => '\u{c}',
            CharEscape::LineFeed => '\n',
            CharEscape::CarriageReturn => '\r',
            CharEscape::Tab => '\t',
            CharEscape::AsciiControl(byte) => char::from(byte),
            CharEscape::Quote | CharEscape::ReverseSolidus | CharEscape::Solidus => {
                return CompactFormatter.write_char_escape(to, escape);
            }
        };
        self.write_string_fragment(to, control.encode_utf8(&mut [0; 4]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_reads_back_as_a_terminal_would_show_it() {
        let name = "</script><!--&amp;\"\\\n\u{1b}[2J\u{7f}\u{9b}\u{202e}é";
        let json = inert(&name).unwrap();
        assert!(!json.contains(['<', '>', '&']), "{json}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), printable(name));
    }
}
