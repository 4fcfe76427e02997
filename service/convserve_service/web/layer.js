// One layer: its facts, its receptive field on the image, its filters and its feature maps.

const MAPS_AT_ONCE = 32;
const LAYOUTS = {
  grid: "A map for each channel, from its least value (black) to its greatest (white).",
  tokens: "A map for each channel, with each token at the place of its patch. A class token has no place, and is left out.",
  attention: "Each map is what one token takes from every patch, in one head. The first token's maps come first, a head each.",
};
let focus = [0.5, 0.5]; // the output position whose field is drawn, as shares of the image's height and width

function chooseLayer(layer, reveal = false) {
  state.layer = layer;
  markChosen();
  revealRow();
  showLayer();
  if (reveal) $("layer").scrollIntoView({ block: "nearest", behavior: "smooth" });
}

function showLayer() {
  const { layer } = state;
  if (!layer) return;
  $("layer-title").replaceChildren(layer.name, make("small", {}, layer.op));
  showFacts($("layer-facts"), {
    Stage: layer.stage,
    Input: sizes(layer.input_shape),
    Output: sizes(layer.output_shape),
    Kernel: layer.kernel && `${sizes(layer.kernel)}, stride ${sizes(layer.stride)}`,
    Groups: layer.groups > 1 && `${layer.groups}`,
    Parameters: exact(layer.parameters),
    "If dense": exact(layer.dense_parameters),
    MACs: exact(layer.macs),
    "Element-wise": exact(layer.elementwise),
    Note: layer.notes.join("; "),
  });
  const [formula, meaning] = formulaOf(layer);
  say("formula", formula);
  say("formula-meaning", meaning);
  say("dense-meaning", layer.dense_parameters ? "“If dense” is the parameters that a fully connected layer would need between the same input and output." : "");
  showField();
  showMaps(0);
}

/** The arithmetic behind a layer's size or cost, and what its terms are. */
function formulaOf({ op, formula, macs, output_shape: shape }) {
  if (formula) return [[...new Set(formula)].join("\n"), "(input − kernel + 2 × padding) / stride + 1 = output, along each side"];
  if (op === "Attention") return ["softmax(Q Kᵀ / √d) V", "Each query meets each key, and each output each value."];
  if (!macs || !shape) return [];
  const terms = [product(shape.slice(0, -1)), macs / product(shape), shape.at(-1)];
  return [`${terms.map(exact).join(" × ")} = ${exact(macs)} MACs`, "rows × inputs of a row × outputs of a row, in a matrix product"];
}

function showField() {
  $("field-figure").hidden = !(state.pixels && state.layer);
  if (!$("field-figure").hidden) drawField();
}

/** For each of the image's two axes: the first pixel that the focused position sees, how many, and the positions. */
function fieldBox() {
  const { receptive_field: size, receptive_field_start: start, cumulative_stride: stride, ...layer } = state.layer;
  const { input_shape: seen } = state.report.stages?.find(({ name }) => name === layer.stage) ?? state.report;
  // A cascade's first stage may see a cropped or shrunk image, and the report does not say which.
  if (!start || seen[0] !== state.pixels.naturalHeight || seen[1] !== state.pixels.naturalWidth) return null;
  return layer.spatial_axes.map((place, axis) => {
    const positions = layer.output_shape[place];
    const position = Math.min(positions - 1, Math.floor(focus[axis] * positions));
    return { from: start[axis] + position * stride[axis], length: size[axis], position, positions };
  });
}

function drawField() {
  const { context, zoom } = drawPixels($("field"));
  const box = fieldBox(), size = state.layer.receptive_field;
  const isLarger = size?.[0] > state.pixels.naturalHeight || size?.[1] > state.pixels.naturalWidth;
  const larger = isLarger ? " That is more than the image: the rest of the field lies in the padding around it." : "";
  if (!box) {
    $("field-caption").textContent = size ? `Each output sees ${sizes(size)} px.${larger}` : "Its receptive field is unknown.";
    return;
  }
  const [down, across] = box;
  const rectangle = [across.from, down.from, across.length, down.length].map(value => zoom * value);
  context.fillStyle = "#0007";
  context.rect(0, 0, context.canvas.width, context.canvas.height);
  context.rect(...rectangle);
  context.fill("evenodd");
  Object.assign(context, { strokeStyle: "#ffa53d", lineWidth: 5 });
  context.strokeRect(...rectangle);
  $("field-caption").textContent = `Position (${down.position}, ${across.position}) sees ${sizes(size)} px.${larger}`;
}

function tile({ index, low, high, image }) {
  const text = `${index}: ${low.toPrecision(3)} to ${high.toPrecision(3)}`;
  return make("img", { src: image, alt: text, title: text });
}

/** Why an output is one strip or table, and how to read it. */
function tableCaption({ output_shape: shape }, { low, high }, { naturalHeight: rows, naturalWidth: columns }) {
  const range = `from ${low.toPrecision(3)} (black) to ${high.toPrecision(3)} (white)`;
  if (rows > 1) return `This output does not lie over the image, so it has no maps. These are its ${rows}×${columns} values, ${range}.`;
  const part = shape && columns < product(shape) ? "The optimised model computes only part of this output. It is" : "This output is";
  return `${part} one vector for the whole image, so it has no maps. These are its ${exact(columns)} values, ${range}.`;
}

const showMaps = latestOnly("maps", async (signal, first) => {
  const { layer } = state;
  const stage = layer.stage ? { stage: layer.stage } : {}; // a cascade's stages may have layers of the same names
  const siblings = state.report.layers.filter(other => other.stage === layer.stage);
  const hasFilters = layer === siblings.find(({ op, kernel }) => op === "Conv" && kernel?.length === 2);
  if (!first) {
    $("filters-part").hidden = $("more").hidden = true;
    $("maps-title").textContent = "Feature maps";
    $("maps").replaceChildren();
    say("maps-caption", state.upload ? "Running the model up to this layer…" : "Choose an image to see what this layer makes of it.");
    await pause(0.08); // a held arrow key should not ask for every layer on its way
    signal.throwIfAborted();
    if (hasFilters) {
      const { filters } = await askFor(modelPath("/filters", stage), { signal });
      $("filters").replaceChildren(...filters.map(tile));
      $("filters-part").hidden = false;
    }
  }
  if (!state.upload) return;
  const query = { ...stage, layer: layer.name, first, count: MAPS_AT_ONCE, patches: true };
  const { maps, count, layout } = await askAboutImage("/features", query, signal);
  const tiles = maps.map(tile);
  await tiles[0]?.decode();
  signal.throwIfAborted();
  $("maps").append(...tiles);
  $("maps").dataset.layout = layout;
  $("maps-title").textContent = layout === "table" ? "Output" : `Feature maps, ${first + maps.length} of ${exact(count)}`;
  say("maps-caption", LAYOUTS[layout] ?? tableCaption(layer, maps[0], tiles[0]));
  $("more").hidden = first + maps.length >= count;
}, error => say("maps-caption", `No maps: ${error.message}`));

$("more").onclick = () => {
  if ($("maps").ariaBusy !== "true") showMaps($("maps").children.length);
};
$("field").onclick = ({ offsetX, offsetY, target }) => {
  focus = [offsetY / target.clientHeight, offsetX / target.clientWidth].map(share => Math.max(0, share));
  drawField();
};
$("field").onkeydown = event => {
  const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  const box = fieldBox();
  if (!move || !box) return;
  event.preventDefault();
  focus = box.map(({ position, positions }, axis) => (Math.max(0, position + move[axis]) + 0.5) / positions);
  drawField();
};
