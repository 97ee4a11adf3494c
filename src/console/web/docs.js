// The API page's entry: every operation of /openapi.json, grouped by its tag.

import { call } from "./api.js";
import { attempt, byId, fill, html, prose, setText } from "./dom.js";
import { fieldsView, kindOf, member, resolve } from "./schema.js";
import { tryItView } from "./try-it.js";

/** @import { Named, Schema } from "./schema.js" */
/** @typedef {{description?: string}} Described */
/** @typedef {{schema?: Schema, example?: unknown}} Value */
/**
 * @typedef {Value & {name: string, in: string, required?: boolean, description?: string}} Parameter
 */
/** @typedef {{url: string, "x-unix-socket"?: string}} Server */
/** @typedef {Record<string, Value>} Content By media type. */
/**
 * @typedef {object} Reply
 * @property {string} [description]
 * @property {Content} [content]
 * @property {Record<string, Described>} [headers]
 */
/**
 * @typedef {object} Operation
 * @property {string[]} [tags]
 * @property {Server[]} [servers] Only if it is not on the port of this page.
 * @property {string} [summary]
 * @property {string} [description]
 * @property {Parameter[]} [parameters]
 * @property {{content: Content}} [requestBody]
 * @property {Record<string, Reply>} responses
 */
/**
 * @typedef {object} OpenApi
 * @property {{version: string, description?: string}} info
 * @property {{name: string, description?: string}[]} [tags]
 * @property {Record<string, Record<string, Operation>>} paths
 * @property {{schemas?: Named, securitySchemes?: Record<string, Described>}} [components]
 */

/**
 * @param {Content | undefined} content
 * @param {Named} named
 */
function contentView(content, named) {
  const schema = content?.["application/json"]?.schema ?? {};
  const { description } = resolve(schema, named);
  const fields = fieldsView(schema, named);
  return (
    fields &&
    html("div", { class: "stack" }, description && html("p", {}, ...prose(description)), fields)
  );
}

/**
 * @param {string} status
 * @param {Reply} reply
 * @param {Named} named
 */
function replyView(status, { description, content, headers = {} }, named) {
  const lines = Object.entries(headers).map(([name, header]) =>
    member(name, "header", header.description),
  );
  const parts = [
    contentView(content, named),
    lines.length > 0 && html("ul", { class: "members" }, ...lines),
  ];
  const more =
    parts.some(Boolean) &&
    html("details", {}, html("summary", { class: "hint" }, "Fields"), ...parts);
  return member(status, "", description, more);
}

/**
 * @param {{method: string, path: string, operation: Operation}} route
 * @param {Named} named
 */
function operationView({ method, path, operation }, named) {
  const parameters = (operation.parameters ?? []).map((each) => {
    const kind = kindOf(each.schema ?? {}, named, Boolean(each.required));
    return member(each.name, `${kind}, in the ${each.in}`, each.description);
  });
  const replies = Object.entries(operation.responses).map(([status, reply]) =>
    replyView(status, reply, named),
  );
  const parts = Object.entries({
    Parameters: parameters.length > 0 && html("ul", { class: "members" }, ...parameters),
    Body: contentView(operation.requestBody?.content, named),
    Replies: html("ul", { class: "members" }, ...replies),
  });
  const reference = html(
    "div",
    { class: "stack" },
    operation.description && html("p", {}, ...prose(operation.description)),
    ...parts.flatMap(([title, list]) => (list ? [html("h3", {}, title), list] : [])),
  );
  const verb = method.toUpperCase();
  return html(
    "details",
    { "data-route": `${verb} ${path}` },
    html(
      "summary",
      { class: "padded" },
      html("span", { class: `tag method ${method}` }, verb),
      html("code", {}, path),
      html("span", { class: "quiet" }, ...prose(operation.summary ?? "")),
    ),
    html(
      "div",
      { class: "operation padded foot" },
      reference,
      tryItView(verb, path, operation, named),
    ),
  );
}

attempt(byId("docs-error"), async () => {
  /** @type {OpenApi} */
  const { info, tags = [], paths, components } = await call("GET", "/openapi.json");
  setText(byId("version"), info.version);
  fill(byId("about"), ...prose(info.description ?? ""));
  fill(byId("access"), ...prose(components?.securitySchemes?.token?.description ?? ""));
  const routes = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => ({ method, path, operation })),
  );
  const groups = [...Map.groupBy(routes, (route) => route.operation.tags?.[0] ?? "")].map(
    ([name, members]) => {
      const about = tags.find((tag) => tag.name === name)?.description ?? "";
      return html(
        "section",
        {},
        html("div", {}, html("h2", {}, name), html("p", { class: "lede" }, ...prose(about))),
        html(
          "div",
          { class: "card" },
          ...members.map((route) => operationView(route, components?.schemas ?? {})),
        ),
      );
    },
  );
  fill(byId("groups"), ...groups);
});
