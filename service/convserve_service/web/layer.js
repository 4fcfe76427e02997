// One layer: its facts, its receptive field on the picture, its filters and its feature maps.

const MAPS_AT_ONCE = 32;
let focus = [0.5, 0.5]; // the output position whose field is drawn, as shares of the picture's height and width

function chooseLayer(layer, reveal = false) {
  state.layer = layer;
  markChosen();
  showLayer();
  if (reveal) $("layer").scrollIntoView({ block: "nearest", behavior: "smooth" });
}

function showLayer() {
  const { layer } = state;
  if (!layer) return;
  const exact = value => value && value.toLocaleString("en");
  $("layer-title").replaceChildren(layer.name, make("small", {}, layer.op));
  showFacts($("layer-facts"), {
    Shape: `${sizes(layer.input_shape)} → ${sizes(layer.output_shape)}`,
    Kernel: layer.kernel && `${sizes(layer.kernel)}, stride ${sizes(layer.stride)}`,
    Groups: layer.groups > 1 && `${layer.groups}`,
    Size: [...new Set(layer.formula)].join("\n"),
    Parameters: exact(layer.parameters),
    "If dense": exact(layer.dense_parameters),
    MACs: exact(layer.macs),
    "Element-wise": exact(layer.elementwise),
    Note: layer.notes.join("; "),
  });
  $("field-figure").hidden = !state.pixels;
  if (state.pixels) drawField();
  showMaps(0);
}

/** For each of the picture's two axes: the first pixel that the focused position sees, how many, and the positions. */
function fieldBox() {
  const { receptive_field: size, receptive_field_start: start, cumulative_stride: stride, ...layer } = state.layer;
  if (!start) return null;
  const stage = state.report.stages?.find(({ name }) => name === layer.stage) ?? state.report;
  return [state.pixels.naturalHeight, state.pixels.naturalWidth].map((pixels, axis) => {
    const positions = layer.output_shape[layer.spatial_axes[axis]];
    const position = Math.min(positions - 1, Math.floor(focus[axis] * positions));
    const scale = pixels / stage.input_shape[axis]; // a cascade's first stage may see a smaller picture
    return { from: scale * (start[axis] + position * stride[axis]), length: scale * size[axis], position, positions };
  });
}

function drawField() {
  const { context, zoom } = drawPixels($("field"));
  const box = fieldBox(), size = state.layer.receptive_field;
  if (!box) {
    $("field-caption").textContent = size ? `Each output sees ${sizes(size)} pixels` : "Its receptive field is unknown";
    return;
  }
  const [down, across] = box;
  const rectangle = [across.from, down.from, across.length, down.length].map(value => zoom * value);
  context.fillStyle = "#0008";
  context.rect(0, 0, context.canvas.width, context.canvas.height);
  context.rect(...rectangle);
  context.fill("evenodd");
  Object.assign(context, { strokeStyle: "#ffa53d", lineWidth: 5 });
  context.strokeRect(...rectangle);
  $("field-caption").textContent = `Output (${down.position}, ${across.position}) sees ${sizes(size)} pixels`;
}

function tile({ index, low, high, image }) {
  const text = `${index}: ${low.toPrecision(3)} to ${high.toPrecision(3)}`;
  return make("img", { src: image, alt: text, title: text });
}

const showMaps = latestOnly("layer", async (signal, first) => {
  const { layer } = state;
  const isFirstConvolution = layer === state.report.layers.find(({ op }) => op === "Conv");
  $("more").hidden = true;
  $("filters-part").hidden ||= !isFirstConvolution;
  try {
    if (!state.picture) throw new Error("Choose a picture to see what this layer makes of it.");
    const query = new URLSearchParams({ layer: layer.name, first, count: MAPS_AT_ONCE });
    const { maps, count } = await askFor(modelPath(`features?${query}`), { method: "POST", body: state.picture, signal });
    $("maps")[first ? "append" : "replaceChildren"](...maps.map(tile));
    $("maps-title").textContent = `Feature maps, ${first + maps.length} of ${count}`;
    $("more").hidden = first + maps.length >= count;
    if (isFirstConvolution && !first) {
      $("filters").replaceChildren(...(await askFor(modelPath("filters"), { signal })).filters.map(tile));
      $("filters-part").hidden = false;
    }
  } catch (error) {
    signal.throwIfAborted();
    $("maps-title").textContent = "Feature maps";
    $("maps").replaceChildren(make("p", {}, error.message));
    $("filters-part").hidden = true;
  }
});

$("more").onclick = () => showMaps($("maps").children.length);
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
