// The form that tries an operation: it sends the request, or for the HTTP port gives it as a curl
// line.

import { send } from "./api.js";
import { attempt, fill, html, onSubmit, setText } from "./dom.js";
import { onPress } from "./widgets.js";
import { resolve } from "./schema.js";

/** @import { Named } from "./schema.js" */
/** @import { Operation, Parameter, Server } from "./docs.js" */

/** @param {string} text */
const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/**
 * What tells curl where a path is. A listener on every address is taken to be on this page's host.
 * @param {Server} server
 * @param {string} path
 */
function curlTarget(server, path) {
  const socket = server["x-unix-socket"];
  const url = shellQuoted(server.url.replace("{host}", location.hostname) + path);
  return socket ? `--unix-socket ${shellQuoted(socket)} ${url}` : url;
}

/**
 * Indented, if it is JSON.
 * @param {Response} response
 */
async function bodyOf(response) {
  const isJson = response.headers.get("Content-Type")?.includes("json");
  return isJson ? JSON.stringify(await response.json(), null, 2) : response.text();
}

/**
 * @param {Parameter} parameter
 * @param {Named} named
 */
function parameterField(parameter, named) {
  const repeats = Boolean(resolve(parameter.schema ?? {}, named).items);
  const required = Boolean(parameter.required);
  const attributes = {
    name: parameter.name,
    class: "mono",
    required,
    spellcheck: "false",
    autocapitalize: "off",
  };
  const input = repeats ? html("textarea", { ...attributes, rows: 2 }) : html("input", attributes);
  if (parameter.example !== undefined)
    input[required ? "value" : "placeholder"] = String(parameter.example);
  return {
    parameter,
    repeats,
    label: html("label", {}, parameter.name + (repeats ? ", a line for each entry" : ""), input),
    values: () => (input.value ? input.value.replace(/\n$/, "").split("\n") : []),
  };
}

/**
 * @param {Operation} operation
 * @param {Named} named
 */
function bodyField({ requestBody }, named) {
  const media = requestBody?.content["application/json"];
  if (!media) return undefined;
  const text = JSON.stringify(resolve(media.schema ?? {}, named).examples?.[0] ?? {}, null, 2);
  return html(
    "textarea",
    { name: "body", rows: text.split("\n").length + 1, spellcheck: "false" },
    text,
  );
}

/**
 * @param {string} method
 * @param {string} path
 * @param {Operation} operation
 * @param {Named} named
 */
export function tryItView(method, path, operation, named) {
  const fields = (operation.parameters ?? []).map((parameter) => parameterField(parameter, named));
  const body = bodyField(operation, named);
  const form = html(
    "form",
    { class: "stack" },
    html("h3", {}, "Try it"),
    ...fields.map((field) => field.label),
  );
  if (body) form.append(html("label", {}, "Body", body));

  function target() {
    const query = new URLSearchParams();
    let filled = path;
    for (const { parameter, values } of fields.filter((field) => !field.repeats)) {
      if (parameter.in === "path") {
        filled = filled.replace(`{${parameter.name}}`, encodeURIComponent(values()[0] ?? ""));
      } else {
        for (const value of values()) query.append(parameter.name, value);
      }
    }
    // Lines with one number make one entry: a `key`, with its `value`, `cidr` or `any`.
    const lists = fields.filter((field) => field.repeats);
    const lineCount = Math.max(0, ...lists.map((field) => field.values().length));
    for (let line = 0; line < lineCount; line++) {
      const given = lists.filter((field) => field.values()[line]);
      for (const { parameter, values } of given) query.append(parameter.name, values()[line]);
      if (given.every(({ parameter }) => parameter.name === "key")) query.append("value", "");
    }
    return query.size ? `${filled}?${query}` : filled;
  }

  // The HTTP port is another origin, which this page may not call.
  const server = operation.servers?.[0];
  if (server) {
    const line = html("pre", { class: "curl", tabindex: 0 });
    const update = () => {
      const data = body
        ? ` \\\n  -H 'Content-Type: application/json' \\\n  -d ${shellQuoted(body.value)}`
        : "";
      setText(line, `curl -i -X ${method} ${curlTarget(server, target())}${data}`);
    };
    form.addEventListener("input", update);
    onSubmit(form, update);
    update();
    form.append(
      html(
        "p",
        { class: "hint" },
        "This route is on the HTTP port, at the address that weir listens on.",
      ),
      line,
    );
    return form;
  }

  const alert = html("p", { class: "notice", role: "alert" });
  const reply = html("div", { class: "stack reply", "aria-live": "polite" });
  const sender = html("button", { class: "primary", "data-once": true }, "Send");
  form.append(html("div", {}, sender), alert, reply);
  onPress(sender, () =>
    attempt(alert, async () => {
      fill(reply);
      const sent = target();
      const response = await send(method, sent, body?.value);
      const status = html(
        "span",
        { class: response.ok ? "tag admitted" : "tag denied" },
        String(response.status),
      );
      const text = html("pre", { tabindex: 0 }, await bodyOf(response));
      fill(reply, html("p", {}, status, " ", html("code", {}, `${method} ${sent}`)), text);
    }),
  );
  return form;
}
