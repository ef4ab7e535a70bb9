// Tables that sort by any column, and that make only the rows that they show.

const MORE_ROWS = 200;

/**
 * Each column is {title, value(row), show(value, row), style, hint}. A value that is null is blank
 * and sorts last. `sorted` is the column that starts out descending.
 */
function table(columns, rows, { limit = 12, sorted, onPick } = {}) {
  const holder = el("div", {});
  let [direction, shown, picked] = [-1, limit, null];

  const cell = (row) => ({ value, show, style = "" }) => {
    const content = value(row);
    const made = content === null ? "" : show ? show(content, row) : content;
    const isText = typeof made === "string";
    const title = isText && /name|short/.test(style) ? made : "";
    return el("td", { className: style, title }, style.includes("name") ? el("bdi", {}, made) : made);
  };

  const line = (row) => {
    const element = el("tr", {}, columns.map(cell(row)));
    if (!onPick) return element;
    const pick = () => {
      picked = picked === row ? null : row;
      onPick(picked);
      render();
    };
    return Object.assign(element, { className: row === picked ? "pickable picked" : "pickable", onclick: pick });
  };

  const heading = ({ title, style = "", hint = "" }, index) => {
    const isLeft = style.includes("left");
    const sort = () => {
      direction = index === sorted ? -direction : isLeft ? 1 : -1;
      sorted = index;
      render();
      holder.querySelectorAll("th")[index].firstChild.focus();
    };
    const button = title && el("button", { onclick: sort, title: hint }, title);
    const element = el("th", { className: isLeft ? "left" : "", scope: "col" }, button);
    if (index === sorted) element.ariaSort = direction < 0 ? "descending" : "ascending";
    return element;
  };

  const inOrder = () => {
    if (sorted === undefined) return rows;
    const collator = new Intl.Collator("en", { numeric: true });
    const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : a - b);
    const keyed = rows.map((row) => [columns[sorted].value(row), row]);
    keyed.sort(([a], [b]) => (a === null) - (b === null) || (a === null ? 0 : direction * compare(a, b)));
    return keyed.map(([, row]) => row);
  };

  function render() {
    const head = el("thead", {}, el("tr", {}, columns.map(heading)));
    const body = el("tbody", {}, inOrder().slice(0, shown).map(line));
    const left = rows.length - shown;
    const extend = () => {
      shown += MORE_ROWS;
      render();
    };
    const label = left > MORE_ROWS ? `Show ${MORE_ROWS} more of ${count(left)}` : `Show ${left} more`;
    holder.replaceChildren(el("div", "scroll", el("table", {}, head, body)));
    if (left > 0) holder.append(el("button", { className: "more", onclick: extend }, label));
  }

  render();
  return holder;
}

function tensorTable(tensors, limit) {
  const columns = [
    { title: "Tensor", value: (tensor) => tensor.name, style: "left name" },
    { title: "Type", value: (tensor) => tensor.ty, style: "left short mono soft" },
    { title: "Size", value: (tensor) => tensor.bytes, show: size },
  ];
  return tensors.length ? table(columns, tensors, { limit, sorted: 2 }) : el("p", "soft", "None.");
}

/** What planning again has shown. `figureColumns` come between the option and the outcome. */
function remedyTable(remedies, figureColumns, fits) {
  if (!remedies.length) return el("p", "soft", "No option that was tried helps.");
  const outcome = (yes) => el("span", yes ? "good" : "soft", yes ? "fits" : "still over");
  const columns = [
    { title: "Change", value: (remedy) => remedy.change, style: "left prose" },
    { title: "Option", value: (remedy) => remedy.option, style: "left mono" },
    ...figureColumns,
    { title: "Then", value: (remedy) => +fits(remedy), show: outcome },
  ];
  return table(columns, remedies);
}
