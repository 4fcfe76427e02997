// The pixels that the model got, and the heat map of one class over them.

const METHODS = { class_activation: "Class activation", occlusion: "Occlusion map" };
const HEAT_COLOURS = [[15, 15, 70, 150], [130, 25, 140, 140], [240, 70, 35, 150], [255, 225, 50, 175]];

const explain = latestOnly("heat-figure", async (signal, { index, label }) => {
  for (const button of $("classes").children) button.ariaPressed = button.value == index;
  $("heat").hidden = true;
  $("heat-caption").textContent = `Making the heat map for “${label}”…`;
  const answer = await askAboutImage("/explain", { index }, signal);
  const pixels = make("img", { src: answer.pixels });
  await pixels.decode();
  signal.throwIfAborted();
  state.pixels = pixels;
  $("pixels").src = answer.pixels;
  $("pixels").classList.remove("preview");
  $("pixels-caption").textContent = `What the model got, ${sizes([pixels.naturalWidth, pixels.naturalHeight])}`;
  const stage = answer.stage ? ` (stage\u00a0${stageNumber(answer.stage, state.model)})` : "";
  $("heat-caption").textContent = `${METHODS[answer.method]} for “${label}”${stage}`;
  drawHeat(answer.heat_map);
  $("heat").hidden = false;
  showField();
}, error => ($("heat-caption").textContent = `No heat map: ${error.message}`));

/** The upload itself stands in until the model's pixels come with the heat map. */
function showPreview(blob) {
  URL.revokeObjectURL($("pixels").src);
  $("pixels").src = URL.createObjectURL(blob);
  $("pixels").classList.add("preview");
  $("pixels-caption").textContent = state.upload.name;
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

$("pixels").onload = $("pixels").onerror = ({ type, target }) => (target.hidden = type === "error"); // such as HEIC
