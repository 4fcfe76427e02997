// The choice of model, which the address keeps, in step with a server whose models come and go.

const LIST_EVERY_S = 2;
let asked = 0; // counts the calls of refreshModels, so that an answer which was overtaken is dropped

const loadReport = latestOnly("loading", async signal => {
  state.report = await askFor(modelPath("/report"), { signal });
  say("loading");
  $("inside").hidden = false;
  showNetwork();
  chooseLayer(state.report.layers.find(kindOf) ?? state.report.layers[0]);
}, error => say("loading", `No layer report: ${error.message}`));

/** Leaves nothing of the model on the page that could be read or clicked. The image stays. */
function clearModel() {
  loadReport.cancel();
  clearAnswer();
  Object.assign(state, { model: null, report: null, layer: null, interrupted: false });
  for (const id of ["known", "model-name", "samples", "rows", "diagram"]) $(id).replaceChildren();
  $("inside").hidden = $("staged").hidden = true;
  say("loading", "Reading the layers…");
  $("loading").ariaBusy = "true";
}

function chooseModel(model) {
  clearModel();
  state.model = model;
  showClassList();
  showSamples();
  loadReport(); // first, or it would wait behind a slow heat map
  chooseImage(state.upload);
}

/** `choices` are [text, value]. A list that has not changed is left alone, as it may be open. */
function offer(select, choices, chosen) {
  const present = [...select.options].map(option => [option.textContent, option.value]);
  if (JSON.stringify(present) !== JSON.stringify(choices)) select.replaceChildren(...choices.map(each => new Option(...each)));
  if (select.value !== chosen) select.value = chosen;
}

/** Brings the two lists up to date, and gives the card of the model that the address names, or else of the default. */
async function chosenCard({ models, default: usual }, wanted) {
  const called = name => models.find(model => model.name === name);
  const live = called(wanted.model) ?? called(usual) ?? models[0];
  const { name, version, versions = [] } = live ?? {};
  const pinned = name === wanted.model && versions.includes(wanted.version) ? wanted.version : "";
  const each = versions.map(other => [`version ${other}${other === version ? "" : " (staged)"}`, other]);
  offer($("model"), models.map(model => [model.name, model.name]), name);
  offer($("version"), [[`live version (${version})`, ""], ...each], pinned);
  $("model").hidden = !live;
  $("version").hidden = versions.length < 2;
  return pinned ? askFor(modelPath("", {}, { name, version: pinned }), { seconds: QUICK_S }) : live;
}

/** What is amiss with the models, in sentences. */
function warnings({ failed }, wanted, model) {
  const files = failed.map(({ name, version }) => (version === "live" ? `the version that ${name}/live names` : `${name}, version ${version}`));
  const isOther = model && wanted.model && (wanted.model !== model.name || (wanted.version ?? model.version) !== model.version);
  const called = wanted.version ? `Version ${wanted.version} of ${wanted.model}` : wanted.model;
  return [
    !model && "This server has no models at the moment.",
    isOther && `${called} is not served, so this is ${model.name}, version ${model.version}.`,
    files.length && `Not loaded: ${files.join("; ")}. The server's log says why.`,
  ].filter(Boolean).join(" ");
}

async function refreshModels() {
  const turn = ++asked, wanted = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  try {
    const list = await askFor("models", { seconds: QUICK_S });
    if (turn !== asked) return;
    const model = await chosenCard(list, wanted);
    if (turn !== asked) return;
    const isBack = !$("status").hidden;
    say("status");
    say("warnings", warnings(list, wanted, model));
    $("unlock").hidden = true;
    $("metrics").hidden = Boolean(apiKey); // a link cannot send the key
    $("main").hidden = !model;
    // The card has the file's SHA-256, so other weights make it differ. Other versions may come and go unnoticed.
    const [next, shown] = [model, state.model].map(card => JSON.stringify({ ...card, versions: null }));
    if (!model) clearModel();
    else if (next !== shown || (isBack && state.interrupted)) chooseModel(model);
  } catch (error) {
    if (turn === asked) showRefusal(error, refreshModels);
  }
}

async function watchModels() {
  if ($("unlock").hidden && !(document.hidden && state.model)) await refreshModels();
  setTimeout(watchModels, 1000 * LIST_EVERY_S);
}

function switchModel() {
  clearModel();
  refreshModels();
}

function choose(model, version) {
  history.replaceState(null, "", `#${new URLSearchParams(version ? { model, version } : { model })}`);
  switchModel();
}

$("model").onchange = () => choose($("model").value);
$("version").onchange = () => choose($("model").value, $("version").value);
window.onhashchange = switchModel;
watchModels();
watchTraffic();
