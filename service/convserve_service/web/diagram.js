// The network as a row of slabs: one for each layer that has weights or pools.

const MIDDLE = 76, FOOT = 152; // of the slabs, and the baseline of the labels
const LETTER_WIDTH = 7;

/** Each slab's size and place. A deep network gets thinner slabs before it gets a scroll bar. */
function layOut(layers, room) {
  const blocks = layers.map(layer => {
    const shape = layer.output_shape ?? [1], grid = (layer.spatial_axes ?? []).map(axis => shape[axis]);
    return { layer, side: grid[0] ?? 1, thickness: Math.min(30, 2 + 1.1 * Math.sqrt(product(shape) / product(grid))) };
  });
  const largest = Math.max(...blocks.map(block => block.side));
  for (const block of blocks) block.height = 10 + 88 * (block.side / largest) ** 0.65;
  const solid = blocks.reduce((sum, block) => sum + block.thickness + block.height / 5, 0);
  const squeeze = Math.max(0.3, Math.min(1, (room - 3 * blocks.length) / solid));
  const gap = Math.max(3, Math.min(70, (room - squeeze * solid) / Math.max(1, blocks.length - 1)));
  let x = 0;
  return blocks.map(({ layer, side, height, thickness }) => {
    const depth = (squeeze * height) / 5, width = squeeze * thickness, left = x;
    x += width + depth + gap;
    return { layer, side, height, depth, width, left, right: x - gap, top: MIDDLE - (height - depth) / 2 };
  });
}

function slab({ layer, left, top, width, height, depth }) {
  return make(
    "g", { class: kindOf(layer), "data-number": layer.number, onclick: () => chooseLayer(layer, true) },
    make("title", {}, `${layer.name}: ${sizes(layer.output_shape)}`),
    make("rect", { x: left, y: top, width, height }),
    make("path", { class: "lid", d: `M${left} ${top}l${depth} ${-depth}h${width}l${-depth} ${depth}z` }),
    make("path", { class: "face", d: `M${left + width} ${top}l${depth} ${-depth}v${height}l${-depth} ${depth}z` }),
  );
}

/** The output's shape once for each resolution, under the first slab that has room for it. */
function shapeLabels(blocks, room) {
  let side, end = -Infinity;
  return blocks.flatMap(block => {
    const text = sizes(block.layer.output_shape), width = LETTER_WIDTH * text.length;
    const x = Math.min(block.left, room - width);
    if (block !== blocks.at(-1) && (block.side === 1 || block.side === side)) return [];
    if (x < end) return [];
    [side, end] = [block.side, x + width + LETTER_WIDTH];
    return make("text", { x, y: FOOT }, text);
  });
}

/** An arc wherever data skips past its neighbour. */
function skipArcs(blocks) {
  const places = new Map(blocks.map((block, place) => [block.layer, place]));
  const latest = new Map(); // layer name -> the last slab that its data has passed through
  const arcs = new Map();
  for (const layer of state.report.layers) {
    const sources = layer.inputs.map(name => latest.get(name)).filter(place => place !== undefined);
    const here = places.get(layer) ?? Math.max(...sources, -1);
    latest.set(layer.name, here < 0 ? undefined : here);
    for (const source of sources.filter(place => here - place > 1)) {
      const [from, to] = [blocks[source], blocks[here]].map(({ left, right, top }) => ({ x: (left + right) / 2, top }));
      const peak = Math.min(...blocks.slice(source, here + 1).map(block => block.top - block.depth)) - 22;
      const d = `M${from.x} ${from.top}C${from.x} ${peak} ${to.x} ${peak} ${to.x} ${to.top}`;
      arcs.set(`${source} ${here}`, make("path", { d }));
    }
  }
  return arcs.values();
}

/** In a cascade, a heading over the first slab of each stage. */
function stageLabels(blocks) {
  const firsts = blocks.filter(({ layer }, place) => layer.stage !== blocks[place - 1]?.layer.stage);
  return firsts.map(({ layer, left }) => make("text", { x: left, y: 10 }, `Stage ${stageNumber(layer.stage, state.report)}`));
}

function showDiagram() {
  const room = $("diagram").parentNode.clientWidth - 1, blocks = layOut(state.report.layers.filter(kindOf), room);
  const width = Math.max(blocks.at(-1)?.right ?? 0, 120);
  const spine = make("path", { d: `M0 ${MIDDLE}H${blocks.at(-1)?.left ?? 0}` });
  $("diagram").replaceChildren(spine, ...skipArcs(blocks), ...blocks.map(slab), ...shapeLabels(blocks, width), ...stageLabels(blocks));
  $("diagram").setAttribute("width", width);
  $("diagram").setAttribute("height", FOOT + 6);
  markChosen();
}

window.onresize = () => state.report && showDiagram();
