// The API reference, made from the OpenAPI document, with a form to try each route.

const LONGEST_ANSWER = 20_000; // characters that are shown
let schemas;

const resolve = schema => (schema.$ref ? { ...schemas[schema.$ref.split("/").at(-1)], ...schema, $ref: null } : schema);
const choicesOf = schema => schema.anyOf ?? (schema.items && [schema.items]) ?? [];

/** A description, in which `this` is code. */
const prose = (text = "") => text.split("`").map((part, at) => (at % 2 ? make("code", {}, part) : part));

function typeOf(schema) {
  const { type, anyOf, items, enum: values = "const" in schema ? [schema.const] : null } = resolve(schema);
  if (values) return values.map(value => JSON.stringify(value)).join(" or ");
  if (anyOf) return anyOf.map(typeOf).join(" or ");
  return items ? `list of ${typeOf(items)}` : (type ?? "anything");
}

/** The fields of a schema, as nested lists. `outer` holds the schemas around it, so that a circle ends. */
function fieldsOf(schema, outer = []) {
  if (outer.includes(schema.$ref)) return [];
  const resolved = resolve(schema), around = schema.$ref ? [...outer, schema.$ref] : outer;
  const fields = Object.entries(resolved.properties ?? {}).map(([name, field]) => make(
    "li", {}, make("code", {}, name), " ", make("small", {}, typeOf(field)), " ", ...prose(field.description), ...fieldsOf(field, around),
  ));
  return fields.length ? [make("ul", {}, ...fields)] : choicesOf(resolved).flatMap(choice => fieldsOf(choice, around));
}

function parameterInput({ name, required, description, schema }) {
  const input = make("input", { name, required: required ? "" : null, placeholder: schema.default });
  return make("label", {}, make("code", {}, name), input, make("small", {}, `${typeOf(schema)}. `, ...prose(description)));
}

/** Images go in a form, which every route for images takes. Any other body is JSON. */
function bodyInput({ content }) {
  const form = content["multipart/form-data"], types = make("p", { class: "quiet" }, `Body: ${Object.keys(content).join(", ")}`);
  if (!form) {
    const text = make("textarea", { rows: 4, required: "", "aria-label": "JSON body" });
    return [types, ...fieldsOf(content["application/json"].schema), text];
  }
  const [[name, { type }]] = Object.entries(form.schema.properties);
  const input = make("input", { name, type: "file", required: "", multiple: type === "array" ? "" : null });
  return [types, make("label", {}, make("code", {}, name), input)];
}

async function tryRoute(form, method, template, parameters) {
  const values = new FormData(form), query = new URLSearchParams(), output = form.querySelector("pre");
  let path = template;
  for (const { name, in: place } of parameters) {
    if (place === "path") path = path.replace(`{${name}}`, encodeURIComponent(values.get(name)));
    else if (values.get(name)) query.set(name, values.get(name));
    values.delete(name);
  }
  if (query.size) path += `?${query}`;
  const json = form.querySelector("textarea")?.value;
  const options = json ? { body: json, headers: { "Content-Type": "application/json" } } : method === "POST" && { body: values };
  Object.assign(output, { hidden: false, textContent: `${method} ${path}\n` });
  form.querySelector("button").disabled = true;
  try {
    await Promise.all([...values.values()].map(file => file.slice(0, 1).arrayBuffer())); // a moved file is not the server's fault
    const { status, headers, body } = await send(`.${path}`, { method, ...options });
    const text = await body.text(), isJson = text && headers.get("Content-Type")?.includes("json");
    const answer = isJson ? JSON.stringify(JSON.parse(text), null, 2) : text;
    output.append(`${status}\n\n${answer.slice(0, LONGEST_ANSWER)}${answer.length > LONGEST_ANSWER ? "…" : ""}`);
  } catch (error) {
    output.append(error.message);
  }
  form.querySelector("button").disabled = false;
}

function route({ method, path, summary = "", description, parameters = [], requestBody, responses }) {
  const form = make(
    "form", {}, ...parameters.map(parameterInput), ...(requestBody ? bodyInput(requestBody) : []),
    make("button", {}, "Send"), make("pre", { hidden: "", role: "status", tabindex: 0 }),
  );
  form.onsubmit = event => {
    event.preventDefault();
    tryRoute(form, method, path, parameters);
  };
  const answers = Object.entries(responses).map(([status, { description, content, headers = {} }]) => {
    const named = Object.entries(headers).map(([name, header]) => [`header ${name}`, { ...header.schema, ...header }]);
    const shapes = [content?.["application/json"]?.schema ?? {}, { properties: Object.fromEntries(named) }];
    const fields = shapes.flatMap(shape => fieldsOf(shape)), title = [make("code", {}, status), description];
    return make("details", { open: status === "200" ? "" : null }, make("summary", {}, ...title), ...fields);
  });
  return make(
    "details", { class: "card" },
    make("summary", {}, make("code", {}, `${method} ${path}`), " ", make("span", { class: "quiet" }, summary)),
    make("p", {}, ...prose(description)), form, make("h3", {}, "Answers"), ...answers,
  );
}

async function showReference() {
  try {
    const file = await request("openapi.json"), { paths, components } = JSON.parse(await file.text());
    ({ schemas } = components);
    const routes = Object.entries(paths).flatMap(([path, methods]) =>
      Object.entries(methods).map(([method, about]) => ({ ...about, path, method: method.toUpperCase() })));
    const groups = Map.groupBy(routes, ({ tags }) => tags?.[0] ?? "other");
    $("reference").replaceChildren(...[...groups].flatMap(([tag, some]) => [make("h2", {}, tag), ...some.map(route)]));
    Object.assign($("document"), { href: URL.createObjectURL(file), hidden: false }); // a plain link cannot send the key
    say("status");
    $("unlock").hidden = true;
    $("main").hidden = false;
  } catch (error) {
    showRefusal(error, showReference);
  }
}

showReference();
