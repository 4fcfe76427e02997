// The key, and the choice of model, kept in step with a server whose models come and go.

const LIST_EVERY_S = 3;
let asked = 0; // counts the calls of refreshModels, so that an answer which was overtaken is dropped

const chooseModel = latestOnly("inside", async (signal, model) => {
  Object.assign(state, { model, report: null, layer: null, pixels: null });
  $("inside").inert = true;
  const report = askFor(modelPath("/report"), { signal }); // first, or it would wait behind a slow heat map
  const explained = explain(state.upload);
  try {
    state.report = await report;
  } finally {
    if (!signal.aborted) Object.assign($("inside"), { inert: false, hidden: !state.report });
  }
  showNetwork();
  await explained;
  signal.throwIfAborted();
  const { layers } = state.report;
  if (!state.layer) chooseLayer(layers.find(kindOf) ?? layers[0]);
});

/** `choices` are [text, value]. A list that has not changed is left alone, as it may be open. */
function offer(select, choices, chosen) {
  const present = [...select.options].map(option => [option.textContent, option.value]);
  if (JSON.stringify(present) !== JSON.stringify(choices)) select.replaceChildren(...choices.map(each => new Option(...each)));
  if (select.value !== chosen) select.value = chosen;
}

/** Brings the two lists up to date, and gives the card of what they have chosen; none if there are no models. */
async function chosenCard({ models, default: usual }) {
  const called = name => models.find(model => model.name === name);
  const stays = called($("model").value), latest = stays ?? called(usual) ?? models[0];
  const { name, version, versions = [] } = latest ?? {};
  const pinned = stays && versions.includes($("version").value) ? $("version").value : "";
  offer($("model"), models.map(model => [model.name, model.name]), name);
  offer($("version"), [[`live version (${version})`, ""], ...versions.map(each => [`version ${each}`, each])], pinned);
  $("model").hidden = !latest;
  $("version").hidden = versions.length < 2;
  return pinned ? askFor(modelPath("", {}, { name, version: pinned })) : latest;
}

async function refreshModels() {
  const turn = ++asked;
  let status = "";
  try {
    const list = await askFor("models");
    if (!state.upload) await showSamples();
    if (turn !== asked) return;
    const model = await chosenCard(list);
    if (turn !== asked) return;
    $("unlock").hidden = true;
    $("links").hidden = Boolean(state.key); // a link cannot send the key
    $("main").hidden = !model;
    if (!model) [status, state.model] = ["This server has no models at the moment.", null];
    else if (JSON.stringify(model) !== JSON.stringify(state.model) || state.interrupted) chooseModel(model);
    state.interrupted = false;
  } catch (error) {
    if (turn !== asked) return;
    state.interrupted = true;
    status = error.status !== 401 ? error.message : state.key ? "That is not this server's key." : "";
    if (error.status === 401) askForKey();
  }
  if ($("status").textContent !== status) $("status").textContent = status;
  $("status").hidden = !status;
}

function askForKey() {
  $("main").hidden = true;
  $("unlock").hidden = false;
  $("key").select();
  $("key").focus();
}

async function watchModels() {
  if ($("unlock").hidden && !(document.hidden && state.model)) await refreshModels();
  setTimeout(watchModels, 1000 * LIST_EVERY_S);
}

$("version").onchange = refreshModels;
$("model").onchange = () => {
  $("version").value = "";
  refreshModels();
};
$("unlock").onsubmit = event => {
  event.preventDefault();
  sessionStorage.setItem("key", (state.key = $("key").value.trim()));
  refreshModels();
};
watchModels();
watchTraffic();
