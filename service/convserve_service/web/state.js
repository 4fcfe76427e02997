// What the page at / is showing, and the work under way to bring it up to date.

const state = {
  model: null, // its card
  upload: null, // the image: { name, blob }, where `blob` is a promise; a sample has `fits` too
  pixels: null, // what this model was given of it
  report: null,
  layer: null,
  interrupted: false, // a request went unanswered, so what is shown may be half loaded
};

function modelPath(route, query = {}, { name, version } = state.model) {
  return `models/${encodeURIComponent(name)}${route}?${new URLSearchParams({ ...query, version })}`;
}

/** What a route of the chosen model makes of the chosen image. */
async function askAboutImage(route, query, signal) {
  const path = modelPath(route, query);
  return askFor(path, { method: "POST", body: await state.upload.blob, signal });
}

/**
 * Wraps `work(signal, ...)` so that a new call, or `cancel`, ends the one before, and `element` shows that it is busy.
 * `failed` gets the error of a call that is still wanted.
 */
function latestOnly(element, work, failed) {
  let controller;
  const cancel = () => {
    controller?.abort();
    $(element).ariaBusy = "false";
  };
  const start = async (...values) => {
    cancel();
    const { signal } = (controller = new AbortController());
    $(element).ariaBusy = "true";
    try {
      await work(signal, ...values);
    } catch (error) {
      if (signal.aborted) return;
      state.interrupted ||= error.status === 0;
      failed(error);
    }
    if (!signal.aborted) $(element).ariaBusy = "false";
  };
  return Object.assign(start, { cancel });
}

/** Fills `canvas` with the model's pixels, enlarged so that what is drawn on them is sharp. */
function drawPixels(canvas) {
  const { naturalWidth: width, naturalHeight: height } = state.pixels;
  const zoom = Math.ceil(448 / Math.max(width, height));
  Object.assign(canvas, { width: width * zoom, height: height * zoom });
  const context = canvas.getContext("2d");
  context.imageSmoothingEnabled = false;
  context.drawImage(state.pixels, 0, 0, canvas.width, canvas.height);
  return { context, zoom };
}
