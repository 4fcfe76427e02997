// The key, the choice of model, and the first picture.

const chooseModel = latestOnly("network", async (signal, model, picture) => {
  Object.assign(state, { model, report: null, layer: null, pixels: null, picture: null });
  const explained = explain(picture);
  state.report = await askFor(modelPath("report"), { signal });
  showNetwork();
  await explained;
  signal.throwIfAborted();
  const { layers } = state.report;
  chooseLayer(layers.find(kindOf) ?? layers[0]);
});

async function start() {
  try {
    const { models, default: name } = await askFor("models");
    const sample = await showSamples();
    $("model").replaceChildren(...models.map(model => new Option(model.name, model.name, false, model.name === name)));
    $("model").onchange = () => chooseModel(models[$("model").selectedIndex], state.picture ?? sample);
    $("unlock").hidden = true;
    $("model").hidden = document.querySelector("main").hidden = false;
    $("model").onchange();
  } catch (error) {
    if (error.status !== 401) showProblem(error);
    else if (state.key) showProblem(new Error("That is not this server's key."));
    $("key").focus();
  }
}

$("unlock").onsubmit = event => {
  event.preventDefault();
  sessionStorage.setItem("key", (state.key = $("key").value.trim()));
  start();
};
start();
watchTraffic();
