// The model's classes, and its answer for the chosen image.

const CLASSES_IN_SIGHT = 20;
const DECISIONS = {
  accept: "The model is sure enough to act on.",
  review: "The model is not sure enough, so a person should look.",
  unknown: "This is unlike the training images, so the classes below may mean nothing.",
};

function showClassList() {
  const { name, version, live, labels, multi_label } = state.model;
  const kind = multi_label ? "labels, of which any number may apply" : "classes";
  const heading = `${exact(labels.length)} ${kind}`, all = labels.map(label => make("li", {}, label));
  $("known").replaceChildren(labels.length > CLASSES_IN_SIGHT
    ? make("details", {}, make("summary", {}, heading), make("ul", { tabindex: 0 }, ...all))
    : make("div", {}, `${heading}: `, make("ul", {}, ...all)));
  $("model-name").textContent = `${name}, version ${version}`;
  say("staged", version === live ? "" : `Version ${version} is staged: it answers only requests that name it.`);
}

/** Takes away all that was made from one image by one model. */
function clearAnswer() {
  for (const work of [classify, explain, showMaps]) work.cancel();
  state.pixels = null;
  say("problem");
  for (const id of ["classes", "pixels-caption", "heat-caption", "maps"]) $(id).replaceChildren();
  for (const id of ["decision", "labels", "pixels", "heat", "field-figure", "more"]) $(id).hidden = true;
}

function chooseImage(upload) {
  state.upload = upload;
  clearAnswer();
  $("result").hidden = !upload;
  $("no-image").hidden = Boolean(upload);
  if (upload && state.model) classify();
  showLayer();
}

/** The classes come from /predict, which is quick, needs no model file and counts as traffic. The heat map follows. */
const classify = latestOnly("answer", async signal => {
  const { predictions, ...verdict } = await askAboutImage("/predict", {}, signal);
  const blob = await state.upload.blob;
  signal.throwIfAborted();
  showPreview(blob);
  $("classes").replaceChildren(...predictions.map(classButton));
  showDecision(verdict);
  explain(predictions[0]);
}, error => {
  say("problem", `${state.upload.name}: ${error.message}`);
  $("result").hidden = true;
});

/** A model without thresholds gives no decision, and only a multi-label model gives labels. */
function showDecision({ decision, labels }) {
  const [word, meaning] = $("decision").children, cut = state.model.thresholds?.accept;
  const reason = decision === "review" && cut && !labels ? ` It accepts from ${percent(cut)}.` : "";
  [word.textContent, meaning.textContent] = [decision, DECISIONS[decision] + reason];
  $("decision").dataset.decision = decision;
  $("decision").hidden = !decision;
  $("labels").replaceChildren(labels?.length ? "Labels: " : "No label passes its threshold.");
  $("labels").append(...(labels ?? []).map(label => make("strong", {}, label)));
  $("labels").hidden = !labels;
}

function classButton(prediction) {
  const share = percent(prediction.probability);
  const attributes = { value: prediction.index, style: `--share: ${share}`, onclick: () => explain(prediction) };
  return make("button", attributes, make("span", {}, prediction.label), make("span", {}, share));
}
