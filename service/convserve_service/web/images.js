// Where images come from: the samples, and files that are chosen, dropped or pasted.

// Each sample, and the labels that would be right for it. A model that has none of them is not offered that sample.
const SAMPLES = {
  cat: /^(cats?|tabby|tabby cat)$/i,
  deer: /^(deer|moose)$/i,
  ship: /^(ships?|liner|ocean liner)$/i,
  coffee: /^(coffee|espresso)$/i,
  rocket: /^rockets?$/i,
};

const knows = (model, fits) => model.labels.some(label => label.split(",").some(name => fits.test(name.trim())));

/** Fetched by script, because an img element could not send the key. The first is the image to start with. */
function showSamples() {
  const samples = Object.entries(SAMPLES).filter(([, fits]) => knows(state.model, fits))
    .map(([name, fits]) => ({ name: `Sample: ${name}`, fits, blob: request(`samples/${name}.jpg`) }));
  $("samples").replaceChildren(...samples.map(sample => {
    const image = make("img", { alt: sample.name, onload: () => URL.revokeObjectURL(image.src) });
    sample.blob.then(blob => (image.src = URL.createObjectURL(blob)), () => (state.interrupted = true));
    return make("button", { onclick: () => chooseImage(sample) }, image);
  }));
  $("samples").hidden = $("credits").hidden = !samples.length;
  if (!state.upload || state.upload.fits) state.upload = samples.find(({ name }) => name === state.upload?.name) ?? samples[0];
}

/** The file is read at once, so that it may move or change while the page still needs it. */
function take([file]) {
  if (!file) return;
  const blob = file.arrayBuffer().then(bytes => new Blob([bytes]), () => {
    throw new Error("this cannot be read. It may be a folder, or have been moved. Choose one image file.");
  });
  blob.catch(() => {}); // whoever needs the image says so
  chooseImage({ name: file.name, blob });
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
