// The scripts are joined into one module, in the order that page.py lists them.

const state = { key: sessionStorage.getItem("key"), model: null, picture: null, pixels: null, report: null, layer: null };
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

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const sizes = shape => shape?.join("×") ?? "?";
const modelPath = rest => `models/${encodeURIComponent(state.model.name)}/${rest}`;

async function request(path, options = {}) {
  const headers = state.key ? { Authorization: `Bearer ${state.key}` } : {};
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) $("unlock").hidden = false;
  if (!response.ok) throw Object.assign(new Error((await response.json()).error), { status: response.status });
  return response;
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
