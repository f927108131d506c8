// The sortable tables.
"use strict";
const ROWS_AT_A_TIME = 200;

const decode = (column) => column.codes.map((code) => column.names[code]);
const textColumn = (name, column) => ({ name, names: column.names, value: decode(column) });

// A column has a `value` for each row. One with `names` is text and gets a filter; any other has
// a `format`, and may have `low` and `high`.
function sortableTable(holder, columns, chosen, tprs = []) {
  const filters = new Map(columns.filter((c) => c.names).map((c) => [c, chosen[c.name] ?? null]));
  const controls = element("div", { className: "controls" });
  const scroll = element("div", { className: "scroll" });
  const status = element("span", { className: "quiet" });
  const more = element("button", { onclick: () => draw((limit *= 2)) }, "Show more");
  let [tpr, sortedBy, descending, limit] = [tprs[0], null, false, ROWS_AT_A_TIME];

  function sort(column) {
    descending = column === sortedBy ? !descending : Boolean(column.higherIsBetter);
    sortedBy = column;
    draw();
  }

  function compare(first, second) {
    const [a, b] = [sortedBy.value[first], sortedBy.value[second]];
    if (a === null || b === null) return (a === null) - (b === null);
    const order = sortedBy.names ? a.localeCompare(b, undefined, { numeric: true }) : a - b;
    return descending ? -order : order;
  }

  function heading(column) {
    const arrow = { true: "\u00a0↑", false: "\u00a0↓" }[column.higherIsBetter] ?? "";
    const button = element("button", { onclick: () => sort(column) }, column.name + arrow);
    const cell = element("th", { className: column.names ? "" : "number" }, button);
    cell.classList.toggle("with-interval", Boolean(column.low));
    if (column === sortedBy) cell.setAttribute("aria-sort", descending ? "descending" : "ascending");
    return cell;
  }

  function cell({ names, value, low, high, format }, row) {
    if (names) return element("td", {}, value[row]);
    const node = element("td", { className: "number" }, value[row] === null ? "–" : format(value[row]));
    if (low) node.append(element("small", {}, low[row] === null ? "" : `[${format(low[row])}, ${format(high[row])}]`));
    return node;
  }

  function draw() {
    const active = [...filters].filter(([, name]) => name !== null);
    const rows = [...columns[0].value.keys()].filter((row) => active.every(([c, name]) => c.value[row] === name));
    if (sortedBy) rows.sort(compare);
    const shown = columns.filter(
      (c) => (c.tpr ?? tpr) === tpr && !filters.get(c) && rows.some((row) => c.value[row] !== null),
    );
    const lines = rows.slice(0, limit).map((row) => element("tr", {}, ...shown.map((c) => cell(c, row))));
    const head = element("thead", {}, element("tr", {}, ...shown.map(heading)));
    scroll.replaceChildren(element("table", {}, head, element("tbody", {}, ...lines)));
    more.hidden = lines.length === rows.length;
    status.textContent = `${more.hidden ? "" : `${lines.length} of `}${rows.length.toLocaleString("en")} rows`;
  }

  for (const [column, name] of filters) {
    controls.append(chooser(column.name, column.names, name, (to) => draw(filters.set(column, to)), "(any)"));
  }
  if (tprs.length > 1) controls.append(chooser("TPR", tprs, tpr, (to) => draw((tpr = to))));
  controls.append(status, more);
  holder.append(controls, scroll);
  draw();
}

function showRanking(ranking) {
  const percent = (share) => (100 * share).toFixed(2);
  const metricOfRow = decode(ranking.metric);
  const atThreshold = (metric) => ranking.at_threshold.map((v, row) => (metricOfRow[row] === metric ? v : null));
  sortableTable(
    document.getElementById("ranking"),
    [
      textColumn("Model", ranking.model),
      textColumn("Images", ranking.images),
      textColumn("Detector", ranking.detector),
      { name: "AUROC", value: ranking.auroc, low: ranking.auroc_low, high: ranking.auroc_high, format: percent, higherIsBetter: true },
      { name: "Behind the pick", value: ranking.behind, low: ranking.behind_low, high: ranking.behind_high, format: percent },
      { name: "p", value: ranking.p_value, format: (p) => (p < 0.001 ? "< 0.001" : p.toFixed(3)) },
      { name: "FPR", value: atThreshold("fpr"), format: percent, higherIsBetter: false },
      { name: "F1", value: atThreshold("f1"), format: percent, higherIsBetter: true },
    ],
    { Model: ranking.model.names[0] },
  );
}

function showMetrics({ rows, metrics, tprs }) {
  const count = (n) => n.toLocaleString("en");
  const protocols = rows.protocol.names;
  sortableTable(
    document.getElementById("metrics"),
    [
      textColumn("Model", rows.model),
      textColumn("Protocol", rows.protocol),
      textColumn("Set", rows.dataset),
      textColumn("Detector", rows.detector),
      ...metrics.map((column) => ({ ...column, format: (value) => (value / 100).toFixed(2) })),
      { name: "To accept", value: rows.n_accept, format: count },
      { name: "To reject", value: rows.n_reject, format: count },
    ],
    { Model: rows.model.names[0], Protocol: protocols.includes("ms-ood") ? "ms-ood" : protocols[0] },
    tprs,
  );
}
