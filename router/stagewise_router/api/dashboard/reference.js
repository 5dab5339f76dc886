// The API reference at /docs: it shows the routes and objects of /openapi.json.

import { get } from "./api.js";
import { byId, html } from "./dom.js";
import { trialForm } from "./trial.js";

// The words for JSON Schema's keywords, each of which is followed by its value.
const RULES = {
  default: "Default:",
  minimum: "At least",
  exclusiveMinimum: "Over",
  maximum: "At most",
  exclusiveMaximum: "Under",
  minItems: "Fewest items:",
  maxItems: "Most items:",
  maxProperties: "Most entries:",
  minLength: "Fewest characters:",
  maxLength: "Most characters:",
  pattern: "Pattern:",
};

/** Returns a description's text, with its `quoted` parts as code. */
const prose = (text = "") => text.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));

const alternatives = (options) => options.flatMap((option, index) => (index ? [" or ", option] : [option]));

/** Names a schema's type, with a link to each object that it refers to. */
function typeOf(schema) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").at(-1);
    return html("a", { href: `#${name}` }, name);
  }
  const options = schema.anyOf ?? schema.oneOf;
  if (options) return html("span", {}, alternatives(options.map(typeOf)));
  if ("const" in schema) return JSON.stringify(schema.const);
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" or ");
  if (schema.items) return html("span", {}, "list of (", typeOf(schema.items), ")");
  const values = Object.values(schema.patternProperties ?? {})[0] ?? schema.additionalProperties;
  if (typeof values === "object") return html("span", {}, "map to (", typeOf(values), ")");
  return schema.type ?? "any JSON";
}

/** States a schema's default and its bounds, including those of its alternatives. */
function rulesOf(schema) {
  const keywords = Object.assign({}, ...(schema.anyOf ?? []), schema);
  return Object.entries(RULES)
    .filter(([keyword]) => keyword in keywords)
    .map(([keyword, words]) => ` ${words} ${JSON.stringify(keywords[keyword])}.`);
}

const row = (...cells) => html("tr", {}, cells.map((cell) => html("td", {}, cell)));

function fieldRow(name, schema, isRequired) {
  const notes = [isRequired && "Required. ", ...prose(schema.description), ...rulesOf(schema)];
  return row(html("code", {}, name), typeOf(schema), notes);
}

function objectPanel([name, schema]) {
  const fields = Object.entries(schema.properties ?? {});
  const rows = fields.map(([field, inner]) => fieldRow(field, inner, schema.required?.includes(field)));
  const description = html("p", { class: "quiet" }, prose(schema.description));
  return html("section", { id: name, class: "panel" }, html("h2", {}, name), description, html("table", {}, rows));
}

/** Lists the media types of a body or a reply, each with its schema. */
const mediaTypes = (content = {}) =>
  Object.entries(content).map(([type, { schema }]) => html("p", {}, html("code", {}, type), ": ", typeOf(schema)));

function routePanel(path, method, operation) {
  const parameters = (operation.parameters ?? []).map((each) => fieldRow(each.name, each.schema, each.required));
  const replies = Object.entries(operation.responses).map(([status, reply]) =>
    row(status, mediaTypes(reply.content), prose(reply.description)),
  );
  return html(
    "details",
    { class: "panel" },
    html("summary", {}, html("code", {}, `${method} ${path}`), prose(operation.description)),
    parameters.length > 0 && [html("h3", {}, "Parameters"), html("table", {}, parameters)],
    operation.requestBody && [html("h3", {}, "Body"), ...mediaTypes(operation.requestBody.content)],
    html("h3", {}, "Replies"),
    html("table", {}, replies),
    html("h3", {}, "Try it"),
    trialForm(method, path, () => byId("key").value),
  );
}

try {
  const { paths, components } = await get("openapi.json");
  byId("key-entry").hidden = !components.securitySchemes;
  for (const [path, operations] of Object.entries(paths)) {
    for (const [method, operation] of Object.entries(operations)) {
      byId("routes").append(routePanel(path, method.toUpperCase(), operation));
    }
  }
  const objects = Object.entries(components.schemas).sort(([first], [second]) => first.localeCompare(second));
  byId("objects").append(...objects.map(objectPanel));
  byId(location.hash.slice(1))?.scrollIntoView(); // The browser looked for it before it was there.
} catch (error) {
  byId("notice").textContent = error.message;
}
