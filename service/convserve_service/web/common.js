// What both pages use. A page's scripts are joined into one module, in the order that web_page.py lists them.

const QUICK_S = 4, SLOW_S = 120; // how long to wait for an answer that takes no work, and for one that does
const SILENT = "The server does not answer.";
let apiKey = sessionStorage.getItem("key");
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

/** Shows `text` in an element, or hides it. Unchanged text is left alone, or a screen reader would repeat it. */
function say(id, text = "") {
  if ($(id).textContent !== text) $(id).textContent = text;
  $(id).hidden = !text;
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

/** The response, whatever its status, with its whole `body` as a blob. An error means that no answer came in time. */
async function send(path, { seconds = SLOW_S, signal, headers, ...options } = {}) {
  const signals = [AbortSignal.timeout(1000 * seconds), signal].filter(Boolean);
  headers = { ...headers, ...(apiKey && { Authorization: `Bearer ${apiKey}` }) };
  try {
    const response = await fetch(path, { ...options, headers, cache: "no-store", signal: AbortSignal.any(signals) });
    return { ok: response.ok, status: response.status, headers: response.headers, body: await response.blob() };
  } catch (cause) {
    throw Object.assign(new Error(SILENT, { cause }), { status: 0 });
  }
}

/** The body of a successful response, or an error that has the server's words and status. */
async function request(path, options = {}, retries = 2) {
  const { ok, status, body } = await send(path, options);
  if (ok) return body;
  if (status === 503 && retries) return pause(1).then(() => request(path, options, retries - 1));
  const answer = await body.text().then(JSON.parse).catch(() => null); // a proxy's is not JSON
  throw Object.assign(new Error(answer?.error ?? `The server answered with status ${status}.`), { status });
}

async function askFor(path, options = {}) {
  const text = await (await request(path, options)).text();
  options.signal?.throwIfAborted();
  return JSON.parse(text);
}

/** Says why the page has nothing from the server, and asks for the key if that is why. `retry` runs once it is given. */
function showRefusal(error, retry) {
  if (error.status !== 401) return say("status", error.message);
  say("status", apiKey ? "That is not this server's key." : "");
  $("main").hidden = true;
  $("unlock").hidden = false;
  $("key").select();
  $("key").focus();
  $("unlock").onsubmit = event => {
    event.preventDefault();
    sessionStorage.setItem("key", (apiKey = $("key").value.trim()));
    retry();
  };
}
