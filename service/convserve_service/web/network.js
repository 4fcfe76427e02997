// The layer report, as totals, a diagram and a table.

const COLUMNS = [
  { title: "#", value: layer => layer.number, numeric: true },
  { title: "Layer", value: layer => (layer.stage ? `${layer.stage}: ` : "") + layer.name },
  { title: "Operator", value: layer => layer.op },
  { title: "Output", value: layer => layer.output_shape?.reduce((a, b) => a * b, 1), text: layer => sizes(layer.output_shape) },
  { title: "Parameters", value: layer => layer.parameters, numeric: true, bar: true },
  { title: "MACs", value: layer => layer.macs, numeric: true, bar: true },
  { title: "Field", value: layer => layer.receptive_field?.[0], numeric: true },
];
let order = { column: COLUMNS[0], descending: false };

function kindOf({ op, macs }) {
  if (op.startsWith("Conv")) return "conv";
  if (op.endsWith("Pool") || op === "ReduceMean") return "pool";
  return macs === 0 ? null : "dense";
}

function showNetwork() {
  const { totals, layers, notes, stages = [], expected_macs } = state.report;
  const { resize, accuracy, labels, device } = state.model;
  layers.forEach((layer, index) => (layer.number = index + 1));
  showFacts($("totals"), {
    Input: sizes([resize.width, resize.height]),
    Classes: labels.length.toLocaleString("en"),
    Parameters: compact(totals.source_parameters ?? totals.parameters),
    MACs: compact(totals.macs),
    "Expected MACs": expected_macs && compact(expected_macs),
    FLOPs: compact(totals.flops),
    "Peak activations": `${compact(totals.peak_activation_bytes / 1e6)} MB`,
    "Top-1": accuracy && `${(100 * accuracy.top1).toFixed(1)}%`,
    Device: device.toUpperCase(),
  });
  const legend = "Height is resolution and thickness is channels. Blue: convolution. Green: pooling. Violet: dense.";
  const shares = stages.map(({ name, share }) => `${name} runs on ${Math.round(100 * share)}% of images.`);
  $("notes").textContent = [legend, ...notes, ...shares].join(" ");
  showDiagram();
  showTable();
}

/** One slab for each layer that has weights or pools, with an arc wherever data skips past its neighbour. */
function showDiagram() {
  const blocks = state.report.layers.filter(kindOf).map(layer => {
    const shape = layer.output_shape ?? [1];
    const grid = (layer.spatial_axes ?? []).map(axis => shape[axis]);
    const channels = shape.reduce((a, b) => a * b, 1) / grid.reduce((a, b) => a * b, 1);
    return { layer, side: grid[0] ?? 1, thickness: Math.min(30, 2 + 1.1 * Math.sqrt(channels)) };
  });
  const largest = Math.max(...blocks.map(block => block.side));
  for (const block of blocks) {
    block.height = 8 + 84 * (block.side / largest) ** 0.65;
    block.depth = block.height / 5;
  }
  const solid = blocks.reduce((sum, block) => sum + block.thickness + block.depth, 0);
  const gap = Math.max(5, Math.min(60, ($("diagram").parentNode.clientWidth - solid - 50) / blocks.length));
  const middle = 88;
  let x = 6, labelled = { text: "", end: -Infinity };
  const labels = [];
  const slabs = blocks.map(block => {
    const { layer, height, depth, thickness } = block;
    const top = middle - height / 2 + depth / 2, text = sizes(layer.output_shape);
    Object.assign(block, { x: x + (thickness + depth) / 2, top: top - depth });
    if (text !== labelled.text && x > labelled.end) {
      labels.push(make("text", { x, y: 160 }, text));
      labelled = { text, end: x + 6.6 * text.length };
    }
    const slab = make(
      "g", { class: kindOf(layer), "data-number": layer.number, onclick: () => chooseLayer(layer, true) },
      make("title", {}, `${layer.name}: ${text}`),
      make("rect", { x, y: top, width: thickness, height }),
      make("path", { d: `M${x} ${top}l${depth} ${-depth}h${thickness}l${-depth} ${depth}z`, opacity: 0.4 }),
      make("path", { d: `M${x + thickness} ${top}l${depth} ${-depth}v${height}l${-depth} ${depth}z`, opacity: 0.65 }),
    );
    x += thickness + depth + gap;
    return slab;
  });
  const spine = make("path", { d: `M${blocks[0]?.x ?? 0} ${middle}H${blocks.at(-1)?.x ?? 0}` });
  $("diagram").replaceChildren(spine, ...skipArcs(blocks), ...slabs, ...labels);
  $("diagram").setAttribute("width", Math.max(x - gap + 6, labelled.end));
  $("diagram").setAttribute("height", 168);
  markChosen();
}

function skipArcs(blocks) {
  const places = new Map(blocks.map((block, place) => [block.layer, place]));
  const latest = new Map(); // layer name -> the last slab that its data has passed through
  const arcs = new Map();
  for (const layer of state.report.layers) {
    const sources = layer.inputs.map(name => latest.get(name)).filter(place => place !== undefined);
    const here = places.get(layer) ?? Math.max(...sources, -1);
    if (here >= 0) latest.set(layer.name, here);
    for (const source of sources.filter(place => here - place > 1)) {
      const [from, to] = [blocks[source], blocks[here]];
      const peak = Math.min(...blocks.slice(source, here + 1).map(block => block.top)) - 22;
      arcs.set(`${source} ${here}`, make("path", { d: `M${from.x} ${from.top}C${from.x} ${peak} ${to.x} ${peak} ${to.x} ${to.top}` }));
    }
  }
  return arcs.values();
}

function showTable() {
  const { column, descending } = order;
  const layers = state.report.layers.filter(layer => $("every").checked || kindOf(layer));
  layers.sort((a, b) => {
    const [first, second] = [column.value(a) ?? -1, column.value(b) ?? -1];
    return (descending ? -1 : 1) * (first < second ? -1 : first > second ? 1 : 0);
  });
  const most = COLUMNS.map(({ value, bar }) => bar && Math.max(1, ...layers.map(layer => value(layer) ?? 0)));
  const cell = (layer, { title, value, text, numeric, bar }, place) => {
    const shown = text?.(layer) ?? (value(layer) == null ? "?" : bar ? value(layer) ? compact(value(layer)) : "" : `${value(layer)}`);
    const attributes = { class: bar ? "number bar" : numeric ? "number" : null };
    if (bar) Object.assign(attributes, { style: `--share: ${(100 * value(layer)) / most[place]}%`, title: value(layer) });
    return make("td", attributes, title === "Layer" ? make("button", { title: shown }, shown) : shown);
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

function markChosen() {
  for (const element of document.querySelectorAll("[data-number]")) {
    element.classList.toggle("chosen", element.dataset.number == state.layer?.number);
  }
}

$("columns").append(...COLUMNS.map(column => {
  const onclick = () => {
    order = { column, descending: order.column === column ? !order.descending : Boolean(column.bar) };
    showTable();
  };
  return make("th", { scope: "col", class: column.numeric ? "number" : null }, make("button", { onclick }, column.title));
}));
$("every").onchange = showTable;
window.onresize = () => state.report && showDiagram();
