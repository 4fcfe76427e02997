// The layer report, as totals and a table.

// `value` is what a column sorts by. A phone leaves out the `minor` ones.
const COLUMNS = [
  { title: "#", style: "number minor", value: layer => layer.number },
  { title: "Stage", style: "stage", value: layer => stageNumber(layer.stage, state.report) },
  { title: "Layer", value: layer => layer.name, show: ({ name }) => make("button", {}, ...name.split(/(?<=[./_])/).flatMap(part => [part, make("wbr")])) },
  { title: "Operator", style: "minor", value: layer => layer.op },
  { title: "Output", style: "minor", value: layer => product(layer.output_shape ?? [0]), show: layer => sizes(layer.output_shape) },
  { title: "Parameters", style: "number bar", value: layer => layer.parameters, isCost: true },
  { title: "MACs", style: "number bar", value: layer => layer.macs, isCost: true },
  { title: "Field", style: "number minor", value: layer => layer.receptive_field?.[0] },
];
let order = { column: COLUMNS[0], descending: false };

const stageNumber = (stage, { stages }) => 1 + stages?.findIndex(({ name }) => name === stage);

function kindOf({ op, macs }) {
  if (op.startsWith("Conv")) return "conv";
  if (op.endsWith("Pool") || ["ReduceMean", "ReduceMax"].includes(op)) return "pool";
  return macs === null ? "unknown" : macs ? "dense" : null;
}

function showNetwork() {
  const { totals, layers, notes, stages = [], expected_macs } = state.report;
  const { resize, accuracy, labels, multi_label, device } = state.model;
  layers.forEach((layer, index) => (layer.number = index + 1));
  showFacts($("totals"), {
    Input: sizes([resize.width, resize.height]),
    [multi_label ? "Labels" : "Classes"]: exact(labels.length),
    Parameters: compact(totals.source_parameters ?? totals.parameters),
    MACs: compact(totals.macs),
    "MACs on average": expected_macs && compact(expected_macs),
    FLOPs: compact(totals.flops),
    "Peak activations": `${compact(totals.peak_activation_bytes)}B`,
    "Top-1": accuracy && !multi_label && percent(accuracy.top1),
    mAP: accuracy?.map && percent(accuracy.map),
    Device: device.toUpperCase(),
  });
  const shares = stages.map(({ name, share }, at) => `Stage ${at + 1}, ${name}, runs on ${Math.round(100 * share)}% of images.`);
  $("notes").textContent = [...notes, ...shares].join(" ");
  $("table").classList.toggle("staged", stages.length > 0);
  showDiagram();
  showTable();
}

function showTable() {
  const { column, descending } = order;
  const layers = state.report.layers.filter(layer => $("every").checked || kindOf(layer) || layer === state.layer);
  layers.sort((a, b) => {
    const [first, second] = [column.value(a) ?? -1, column.value(b) ?? -1];
    return (descending ? -1 : 1) * (first < second ? -1 : first > second ? 1 : 0);
  });
  const most = COLUMNS.map(({ value, isCost }) => isCost && Math.max(1, ...layers.map(value)));
  const cell = (layer, { style, value, show, isCost }, place) => {
    const amount = value(layer);
    if (!isCost || amount === null) return make("td", { class: style }, show?.(layer) ?? amount ?? "?");
    const bar = { class: style, style: `--share: ${(100 * amount) / most[place]}%`, title: exact(amount) };
    return make("td", bar, amount ? compact(amount) : "");
  };
  $("rows").replaceChildren(...layers.map(layer => make(
    "tr", { "data-number": layer.number, onclick: () => chooseLayer(layer, true) },
    ...COLUMNS.map((each, place) => cell(layer, each, place)),
  )));
  COLUMNS.forEach((each, place) => {
    $("columns").children[place].ariaSort = each === column ? (descending ? "descending" : "ascending") : null;
  });
  markChosen();
}

/** The table is one stop for the Tab key, at the chosen row; the arrow keys move from there. */
function markChosen() {
  for (const element of document.querySelectorAll("[data-number]")) {
    element.classList.toggle("chosen", element.dataset.number == state.layer?.number);
  }
  const stop = $("rows").querySelector(".chosen") ?? $("rows").firstChild;
  for (const row of $("rows").children) {
    Object.assign(row.querySelector("button"), { tabIndex: row === stop ? 0 : -1, ariaCurrent: row.matches(".chosen") });
  }
}

/** Scrolls the table, and not the page, to the chosen row's place. Away from there, the row sticks to an edge. */
function revealRow() {
  const row = $("rows").querySelector(".chosen"), box = $("table");
  if (!row) return;
  row.style.position = "static";
  const below = row.offsetTop + row.offsetHeight - box.clientHeight, above = row.offsetTop - $("columns").offsetHeight;
  box.scrollTop = Math.min(above, Math.max(below, box.scrollTop));
  row.style.position = "";
}

$("rows").onkeydown = event => {
  const row = event.target.closest("tr"), { firstChild, lastChild } = $("rows");
  const next = { ArrowUp: row.previousSibling, ArrowDown: row.nextSibling, Home: firstChild, End: lastChild }[event.key];
  if (!next) return;
  event.preventDefault();
  next.querySelector("button").focus();
  chooseLayer(state.report.layers[next.dataset.number - 1]);
};
$("columns").append(...COLUMNS.map(column => {
  const onclick = () => {
    order = { column, descending: order.column === column ? !order.descending : Boolean(column.isCost) };
    showTable();
    $("table").scrollTop = 0;
  };
  return make("th", { scope: "col", class: column.style }, make("button", { onclick }, column.title));
}));
$("every").onchange = () => {
  showTable();
  revealRow();
};
