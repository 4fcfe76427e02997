// Choosing a picture, and showing its classes and heat map.

const SAMPLES = ["cat", "coffee", "rocket"];
const METHODS = { class_activation: "class activation", occlusion: "by occlusion" };
const HEAT_COLOURS = [[10, 8, 50, 190], [120, 25, 110, 140], [235, 90, 35, 120], [255, 235, 90, 150]];

const explain = latestOnly("classify", async (signal, picture, index) => {
  showProblem(null);
  const query = index === undefined ? "" : `?index=${index}`;
  const answer = await askFor(modelPath(`explain${query}`), { method: "POST", body: picture, signal });
  const pixels = make("img", { src: answer.pixels });
  await pixels.decode();
  signal.throwIfAborted();
  Object.assign(state, { picture, pixels });
  $("pixels").src = answer.pixels;
  $("pixels-caption").textContent = `What the model got, ${pixels.naturalWidth}×${pixels.naturalHeight}`;
  $("heat-caption").textContent = `Where it sees “${answer.explained.label}”, ${METHODS[answer.method]}`;
  drawHeat(answer.heat_map);
  $("result").hidden = false;
  if (index === undefined) {
    $("classes").replaceChildren(...answer.predictions.map(classButton));
    showLayer();
  }
  for (const button of $("classes").children) button.ariaPressed = button.value == answer.explained.index;
});

function classButton({ index, label, probability }) {
  const share = `${(100 * probability).toFixed(1)}%`;
  const attributes = { value: index, style: `--share: ${share}`, onclick: () => explain(state.picture, index) };
  return make("button", attributes, make("span", {}, label), make("span", {}, share));
}

/** Enlarges the heat smoothly first and colours it after, so that the colours between cells are right. */
function drawHeat(rows) {
  const { context } = drawPixels($("heat"));
  const { width, height } = context.canvas;
  const cells = new OffscreenCanvas(rows[0].length, rows.length).getContext("2d");
  const greys = Uint8ClampedArray.from(rows.flat().flatMap(heat => [255 * heat, 0, 0, 255]));
  cells.putImageData(new ImageData(greys, rows[0].length), 0, 0);
  const smooth = new OffscreenCanvas(width, height).getContext("2d");
  smooth.imageSmoothingQuality = "high";
  smooth.drawImage(cells.canvas, 0, 0, width, height);
  const overlay = smooth.getImageData(0, 0, width, height);
  for (let at = 0; at < overlay.data.length; at += 4) {
    const place = (overlay.data[at] / 256) * (HEAT_COLOURS.length - 1);
    const [low, high] = HEAT_COLOURS.slice(Math.floor(place));
    overlay.data.set(low.map((value, channel) => value + (high[channel] - value) * (place % 1)), at);
  }
  smooth.putImageData(overlay, 0, 0);
  context.drawImage(smooth.canvas, 0, 0);
}

/** Fetched by script, because an img element could not send the key. Gives the first. */
async function showSamples() {
  const pictures = await Promise.all(SAMPLES.map(async name => (await request(`samples/${name}.jpg`)).blob()));
  const buttons = pictures.map((picture, number) => {
    const image = make("img", { src: URL.createObjectURL(picture), alt: `Sample: ${SAMPLES[number]}` });
    return make("button", { onclick: () => explain(picture) }, image);
  });
  $("samples").replaceChildren(...buttons);
  return pictures[0];
}

function take([file]) {
  if (file && state.model) explain(file);
}

$("file").onchange = ({ target }) => {
  take(target.files);
  target.value = ""; // so that the same file can be chosen again
};
document.onpaste = event => take(event.clipboardData.files);
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, event => {
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") take(event.dataTransfer.files);
  });
}
