// The scripts are joined into one module, in the order that web_page.py lists them.

const state = {
  key: sessionStorage.getItem("key"),
  model: null, // its card
  upload: null, // the last file that could be read
  pixels: null, // what this model was given of it
  report: null,
  layer: null,
  interrupted: false, // the server stopped answering, so what is shown may be half loaded
};
const $ = id => document.getElementById(id);

/** An element. Strings become text nodes, so labels and layer names are never read as HTML. */
function make(tag, attributes = {}, ...children) {
  const drawn = ["g", "path", "rect", "text", "title"].includes(tag);
  const element = drawn ? document.createElementNS($("diagram").namespaceURI, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

function showFacts(list, facts) {
  const known = Object.entries(facts).filter(([, value]) => value);
  list.replaceChildren(...known.map(([name, value]) => make("div", {}, make("dt", {}, name), make("dd", {}, value))));
}

const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const compact = number => short.format(number).replace("B", "G"); // as in GFLOPs
const exact = number => number && number.toLocaleString("en");
const percent = share => `${(100 * share).toFixed(1)}%`;
const product = numbers => numbers.reduce((a, b) => a * b, 1);
const sizes = shape => shape?.join("×") ?? "?";
const pause = seconds => new Promise(resolve => setTimeout(resolve, 1000 * seconds));

function modelPath(route, query = {}, { name, version } = state.model) {
  return `models/${encodeURIComponent(name)}${route}?${new URLSearchParams({ ...query, version })}`;
}

/** A successful response, or an error that has the server's words and status. */
async function request(path, options = {}, retries = 2) {
  const headers = state.key ? { Authorization: `Bearer ${state.key}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(cause => {
    throw new Error("The server does not answer.", { cause });
  });
  if (response.ok) return response;
  const { status } = response;
  if (status === 503 && retries) return pause(1).then(() => request(path, options, retries - 1));
  const { error = `The server answered with status ${status}.` } = await response.json().catch(() => ({})); // a proxy's
  throw Object.assign(new Error(error), { status });
}

const askFor = async (path, options) => (await request(path, options)).json();

function showProblem(error) {
  $("problem").textContent = error?.message ?? "";
  $("problem").hidden = !error;
}

/** Wraps `work(signal, ...)` so that a new call cancels the one before, and `section` shows that it is busy. */
function latestOnly(section, work) {
  let controller;
  return async (...values) => {
    controller?.abort();
    const { signal } = (controller = new AbortController());
    $(section).ariaBusy = "true";
    try {
      await work(signal, ...values);
    } catch (error) {
      if (!signal.aborted) showProblem(error);
    }
    if (!signal.aborted) $(section).ariaBusy = "false";
  };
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
