// One layer: its facts, its receptive field on the image, its filters and its feature maps.

const MAPS_AT_ONCE = 32;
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
  $("formula").textContent = [...new Set(layer.formula)].join("\n");
  $("field-figure").hidden = !state.pixels;
  if (state.pixels) drawField();
  showMaps(0);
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
  if (!box) {
    $("field-caption").textContent = size ? `Each output sees ${sizes(size)} px` : "Its receptive field is unknown";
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
  $("field-caption").textContent = `Position (${down.position}, ${across.position}) sees ${sizes(size)} px`;
}

function tile({ index, low, high, image }) {
  const text = `${index}: ${low.toPrecision(3)} to ${high.toPrecision(3)}`;
  return make("img", { src: image, alt: text, title: text });
}

const showMaps = latestOnly("layer", async (signal, first) => {
  const { layer } = state;
  const stage = layer.stage ? { stage: layer.stage } : {}; // a cascade's stages may have layers of the same names
  const siblings = state.report.layers.filter(other => other.stage === layer.stage);
  const hasFilters = layer === siblings.find(({ op, kernel }) => op === "Conv" && kernel?.length === 2);
  $("filters-part").hidden ||= !hasFilters;
  try {
    if (!state.pixels) throw new Error("Choose an image to see what this layer makes of it.");
    await pause(0.08); // a held arrow key should not ask for every layer on its way
    signal.throwIfAborted();
    const path = modelPath("/features", { ...stage, layer: layer.name, first, count: MAPS_AT_ONCE });
    const { maps, count } = await askFor(path, { method: "POST", body: state.upload, signal });
    if (hasFilters && !first) {
      const { filters } = await askFor(modelPath("/filters", stage), { signal });
      $("filters").replaceChildren(...filters.map(tile));
    }
    $("filters-part").hidden = !hasFilters;
    $("maps")[first ? "append" : "replaceChildren"](...maps.map(tile));
    $("maps-title").textContent = count > 1 ? `Feature maps, ${first + maps.length} of ${count}` : "Output";
    $("more").hidden = first + maps.length >= count;
  } catch (error) {
    signal.throwIfAborted();
    $("maps-title").textContent = "Feature maps";
    $("maps").replaceChildren(make("p", {}, error.message));
    $("filters-part").hidden = $("more").hidden = true;
  }
});

$("more").onclick = () => {
  if ($("layer").ariaBusy !== "true") showMaps($("maps").children.length);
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
