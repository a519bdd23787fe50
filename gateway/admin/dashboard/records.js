// Recent decisions, and the state of the policy.

import { flagged, h } from "./dom.js";
import { SHEDS, clock, count, dateAndClock, duration, percent, plural, words } from "./format.js";

export function decisions(list, isFiltered) {
  if (list.length === 0) {
    const text = isFiltered
      ? "No recent decision matches. Older ones are in the access log."
      : "No request has ended yet";
    return h("p.nothing", text);
  }
  return h("ol.decisions", list.map(decision));
}

function decision(each) {
  const facts = [
    ["id", each.request_id],
    ["route", each.route],
    ["tenant", each.tenant],
    ["model", each.model],
    ["prompt", each.prompt_tokens == null ? null : count(each.prompt_tokens)],
    ["path", each.route ? null : each.path],
    ["trace", each.traceparent],
  ].filter(([, value]) => value);
  return h("li", { "data-key": `${each.time} ${each.request_id}` },
    h("time", clock(each.time)),
    outcome(each),
    h("div",
      h("p", each.explanation),
      h("p.facts", facts.map(([name, value]) => h("span", `${name} `, h("code", value)))),
    ),
  );
}

function outcome(each) {
  if (each.in_target === false) return flagged("critical", "missed target");
  if (each.outcome === "completed") return flagged("ok", "completed");
  if (SHEDS.includes(each.outcome)) return flagged("warning", words(each.outcome));
  return flagged(each.status >= 500 ? "critical" : "info", words(each.outcome));
}

export function policyState(status) {
  const { reloads, cluster } = status;
  const facts = [
    ["In force since", dateAndClock(reloads?.loaded_at ?? status.started_at)],
    ["Last reload", reloads ? lastReload(reloads) : "None: it does not run from a file"],
    ["Mode", mode(status.mode_override)],
    cluster && [
      "Redis",
      cluster.connected
        ? flagged("ok", `connected, ${plural(cluster.gateways.length, "gateway")}`)
        : flagged("warning", cluster.error ?? "not connected"),
    ],
    cluster && ["Gateways", cluster.gateways.map(gateway)],
    ["Event loop", `${percent(status.loop_busy)} busy, lags by up to ${duration(status.loop_lag_s)}`],
  ].filter(Boolean);
  return h("dl.state", facts.map(([name, value]) => h("div", h("dt", name), h("dd", value))));
}

function gateway({ name, own, running, waiting, share }) {
  const load = `${count(running)} running, ${count(waiting)} waiting, ${percent(share)} of the fleet`;
  return h("small", h("code", name), own ? " (this one): " : ": ", load);
}

function lastReload(reload) {
  if (reload.attempted_at == null) return "None";
  const when = dateAndClock(reload.attempted_at);
  if (reload.error) return [flagged("warning", `refused, ${when}`), h("small", reload.error)];
  const pending = reload.needs_restart.join(", ");
  return [flagged("ok", `applied, ${when}`), pending ? h("small", `Needs a restart: ${pending}`) : null];
}

function mode(override) {
  const button = (value, label) =>
    h("button", { type: "button", "data-action": "mode", "data-mode": value }, label);
  if (override) return [`Every route: ${override} `, button("", "Follow the policy")];
  return ["As in the policy ", button("observe", "Observe all"), " ", button("enforce", "Enforce all")];
}
