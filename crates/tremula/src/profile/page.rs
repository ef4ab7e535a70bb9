//! The HTML page: the figures as JSON, with the style and the script that show them.

use tremula_base::Result;

use super::{Figures, json};

const SCRIPTS: [&str; 7] = [
    include_str!("page/common.js"),
    include_str!("page/table.js"),
    include_str!("page/timeline.js"),
    include_str!("page/costs.js"),
    include_str!("page/memory.js"),
    include_str!("page/ipu.js"),
    include_str!("page/main.js"),
];

pub(super) fn html(figures: &Figures) -> Result<String> {
    let page = include_str!("page/page.html")
        .replacen("/*style*/", include_str!("page/page.css"), 1)
        .replacen("/*scripts*/", &SCRIPTS.join("\n"), 1);
    // Last, so that nothing in the user's names is taken for a placeholder.
    Ok(page.replacen("/*figures*/", &json::inert(figures)?, 1))
}
