// Choosing an image, and showing its classes and heat map.

const SAMPLES = ["cat", "coffee", "rocket"];
const METHODS = { class_activation: "Class activation", occlusion: "Occlusion map" };
const DECISIONS = {
  accept: "The model is sure enough to act on.",
  review: "The model is not sure enough, so a person should look.",
  unknown: "This is unlike the training images, so the classes below may mean nothing.",
};
const HEAT_COLOURS = [[15, 15, 70, 150], [130, 25, 140, 140], [240, 70, 35, 150], [255, 225, 50, 175]];

const explain = latestOnly("classify", async (signal, upload, index) => {
  showProblem(null);
  const path = modelPath("/explain", index === undefined ? {} : { index });
  const answer = await askFor(path, { method: "POST", body: upload, signal }).catch(error => {
    if (!signal.aborted) $("result").hidden = !state.pixels; // what it shows may be another model's
    throw upload.name ? new Error(`${upload.name}: ${error.message}`) : error;
  });
  const pixels = make("img", { src: answer.pixels });
  await pixels.decode();
  signal.throwIfAborted();
  const isNew = index === undefined || !state.pixels;
  Object.assign(state, { upload, pixels });
  $("pixels").src = answer.pixels;
  $("pixels-caption").textContent = `What the model got, ${sizes([pixels.naturalWidth, pixels.naturalHeight])}`;
  $("heat-caption").textContent = `${METHODS[answer.method]} for “${answer.explained.label}”`;
  drawHeat(answer.heat_map);
  $("result").hidden = false;
  if (isNew) {
    $("classes").replaceChildren(...answer.predictions.map(classButton));
    showDecision(answer);
    showLayer();
  }
  for (const button of $("classes").children) button.ariaPressed = button.value == answer.explained.index;
});

/** A model without thresholds gives no decision, and only a multi-label model gives labels. */
function showDecision({ decision, labels }) {
  const [word, meaning] = $("decision").children;
  [word.textContent, meaning.textContent] = [decision, DECISIONS[decision]];
  $("decision").dataset.decision = decision;
  $("decision").hidden = !decision;
  $("labels").replaceChildren(labels?.length ? "Labels: " : "No label passes its threshold.");
  $("labels").append(...(labels ?? []).map(label => make("strong", {}, label)));
  $("labels").hidden = !labels;
}

function classButton({ index, label, probability }) {
  const share = percent(probability);
  const attributes = { value: index, style: `--share: ${share}`, onclick: () => explain(state.upload, index) };
  return make("button", attributes, make("span", {}, label), make("span", {}, share));
}

/** Enlarges the heat smoothly first and colours it after, so that the colours between cells are right. */
function drawHeat(rows) {
  const { context } = drawPixels($("heat"));
  const { width, height } = context.canvas;
  // On a grey image, all colour is heat.
  Object.assign(context, { globalCompositeOperation: "saturation", fillStyle: "grey" });
  context.fillRect(0, 0, width, height);
  context.globalCompositeOperation = "source-over";
  // The colours start at the lower quartile, or a single cold cell would make all the others look hot.
  const sorted = rows.flat().sort((a, b) => a - b), cold = Math.min(0.9, sorted[Math.floor(sorted.length / 4)]);
  const cells = new OffscreenCanvas(rows[0].length, rows.length).getContext("2d");
  const greys = Uint8ClampedArray.from(rows.flat().flatMap(heat => [(255 * (heat - cold)) / (1 - cold), 0, 0, 255]));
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

/** Fetched by script, because an img element could not send the key. The first is the image to start with. */
async function showSamples() {
  const uploads = await Promise.all(SAMPLES.map(async name => (await request(`samples/${name}.jpg`)).blob()));
  const buttons = uploads.map((upload, number) => {
    const image = make("img", { src: URL.createObjectURL(upload), alt: `Sample: ${SAMPLES[number]}` });
    return make("button", { onclick: () => explain(upload) }, image);
  });
  $("samples").replaceChildren(...buttons);
  state.upload ??= uploads[0];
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
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") take(event.dataTransfer.files);
  });
}
