// Asks the server for its status every second, and shows it.
//
// Names and messages come from clients and backends. They enter the page only as text nodes.

const POLL_MS = 1000;
const PATIENCE_MS = 5000;
/** In seconds: what a large figure covers, and the least and the most that a chart does. */
const [RECENT, SHORTEST_CHART, LONGEST_CHART] = [10, 60, 3600];
/** A line has about this many points, so that a long chart is no noisier than a short one. */
const CHART_POINTS = 180;
const NONE = "–";

// Words and numbers

const count = (number) => number.toLocaleString("en-US");
const some = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const short = (number) => `${Number(number.toFixed(1))}`;
const percent = (share) => (Number.isFinite(share) ? `${(share * 100).toFixed(1)}%` : NONE);
const rate = (bytes) => (Number.isFinite(bytes) ? `${size(bytes)}/s` : NONE);
const sum = (items, key) => items.reduce((total, item) => total + item[key], 0);

function size(bytes) {
  const power = Math.floor(Math.log2(Math.max(bytes, 1)) / 10);
  return `${short(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power]}`;
}

function duration(seconds) {
  const units = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1], ["ms", 1e-3], ["µs", 1e-6]];
  const [unit, length] = units.find(([, length]) => seconds >= length) ?? units.at(-1);
  return `${short(seconds / length)} ${unit}`;
}

function moment(date) {
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString() : date.toLocaleString();
}

/** Spells out the characters that would hide or reorder text, as `kvrack status` does. */
function plain(text) {
  const unruly = /[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu;
  return text.replace(unruly, (char) => `\\u{${char.codePointAt(0).toString(16)}}`);
}

// Elements

/** `name` is a tag and its classes, as in "p.quiet". A child is an element, a text, or false. */
function html(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.filter(Boolean).map((it) => (it instanceof Node ? it : plain(it))));
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  element.append(...children);
  return element;
}

/** Fills the element with this id. What has not changed stays, so that it can be selected. */
function fill(id, ...children) {
  const update = (old, wanted) => {
    const [olds, news] = [[...old.childNodes], [...wanted]];
    if (olds.length !== news.length) return old.replaceChildren(...news);
    olds.forEach((node, at) => {
      const isAlike = node.cloneNode().isEqualNode(news[at].cloneNode());
      if (!isAlike) node.replaceWith(news[at]);
      else if (node.nodeType === Node.ELEMENT_NODE) update(node, news[at].childNodes);
    });
  };
  update(document.getElementById(id), html("div", ...children).childNodes);
}

function pill(state) {
  return html(`span.pill.${{ ready: "good", recovering: "warn" }[state] ?? "bad"}`, state);
}

function figure(name, value, caption) {
  return html("p", html(name, value), html("small", caption));
}

function table(headings, rows, whenEmpty) {
  if (!rows.length) return html("p.quiet", whenEmpty);
  const row = (tag, cells) => html("tr", ...cells.map((cell) => html(tag, cell)));
  return html("table", row("th", headings), ...rows.map((cells) => row("td", cells)));
}

// Traffic over time

/** The server's counters at each answer, the oldest first. `follows` is false after a gap. */
const samples = [];

const now = () => performance.now() / 1000;

/** Takes up the samples that the server has kept, from before the page was opened. */
function recall(report, history) {
  for (const sample of history.filter((it) => it.uptime_seconds < report.uptime_seconds)) {
    samples.push({
      at: now() - (report.uptime_seconds - sample.uptime_seconds),
      uptime: sample.uptime_seconds,
      follows: true,
      asked: sample.looked_up_tokens,
      hit: sample.loaded_tokens,
      loaded: sample.loaded_bytes,
      written: sample.written_bytes,
    });
  }
}

function record(report, askedAt, follows) {
  const [last, uptime] = [samples.at(-1), report.uptime_seconds];
  // A pid does not tell a new server, in a container or after a take-over. Its age does.
  const isNew = last && (uptime < Math.max(last.uptime, askedAt - last.at - 1));
  samples.push({
    at: now(),
    date: new Date(),
    uptime,
    follows: follows && !isNew,
    restart: isNew && new Date(Date.now() - uptime * 1000),
    asked: report.looked_up_tokens,
    hit: report.loaded_tokens,
    loaded: sum(report.tiers, "hit_bytes"),
    written: sum(report.tiers, "written_bytes"),
  });
  while (samples[0].at < samples.at(-1).at - LONGEST_CHART) samples.shift();
}

/** The traffic in the `seconds` up to a sample. What cannot be known is NaN. */
function traffic(last, seconds) {
  let first = last;
  while (first > 0 && samples[first].follows && samples[last].at - samples[first].at < seconds) first--;
  const gain = (key) => samples[last][key] - samples[first][key];
  // A reload that removes a tier takes its counts away.
  const [loaded, written] = ["loaded", "written"].map((key) => Math.max(gain(key), 0) / gain("at"));
  // A load can end within these seconds though its lookup came before them.
  return { ratio: Math.min(gain("hit") / gain("asked"), 1), loaded, written };
}

/** Draws a line for each of `keys`, on a scale from 0 to `top`, and leaves gaps open. */
function chart(id, points, keys, top, label) {
  const end = points.at(-1).at;
  const span = SHORTEST_CHART * Math.max(1, Math.ceil((end - points[0].at) / SHORTEST_CHART));
  const lines = keys.map((key, number) => {
    const runs = [[]];
    for (const point of points) {
      const [x, y] = [(end - point.at) / span, point[key] / top].map((share) => 100 - 100 * share);
      if (Number.isFinite(y)) runs.at(-1).push([x, y]);
      else runs.push([]);
    }
    const path = (draw) => runs.filter((run) => run.length).map(draw).join("");
    return svg("g", { class: ["first", "second"][number] },
      svg("path", { class: "area", d: path((run) => `M${run[0][0]},100 L${run.join(" ")} V100`) }),
      svg("path", { class: "line", d: path((run) => `M${run[0]} L${run.join(" ")}`) }));
  });
  const rules = svg("path", { class: "rule", d: "M0,0 H100 M0,50 H100 M0,100 H100" });
  const labels = (name, texts) => html(name, ...texts.map((text) => html("small", text)));
  fill(id,
    svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, rules, ...lines),
    labels("div.scale", [label(top), label(top / 2), "0"]),
    labels("div.times", [`${duration(span)} ago`, "now"]));
}

function showTraffic({ loaded_tokens: hit, looked_up_tokens: asked }) {
  const { ratio, loaded, written } = traffic(samples.length - 1, RECENT);
  fill("ratio",
    figure("b", count(hit), `of ${count(asked)} looked up since the start`),
    figure("b.first", percent(ratio), `of those looked up, last ${RECENT} s`));
  fill("throughput",
    figure("b.first", rate(loaded), `loaded, last ${RECENT} s`),
    figure("b.second", rate(written), "written to all tiers"));

  const each = Math.max(RECENT / 4, (samples.at(-1).at - samples[0].at) / CHART_POINTS);
  const points = samples.map(({ at }, index) => ({ at, ...traffic(index, each) }));
  const peak = Math.max(2 ** 20, ...points.flatMap((it) => [it.loaded || 0, it.written || 0]));
  chart("ratio-chart", points, ["ratio"], 1, (share) => `${share * 100}%`);
  chart("throughput-chart", points, ["loaded", "written"], 2 ** Math.ceil(Math.log2(peak)), rate);
}

// How things stand now

function tierRow(tier) {
  const kind = [tier.type, tier.shared && "shared", tier.read_only && "read-only"].filter(Boolean);
  const title = html("p.title", html("b", tier.name), html("small", kind.join(" · ")), pill(tier.state));

  const [used, capacity] = [tier.used_bytes, tier.capacity_bytes];
  const full = percent(used / capacity);
  const bar = capacity && svg("svg", { class: "bar" }, svg("rect", { width: full, height: "100%" }));
  const room = capacity ? `${size(used)} of ${size(capacity)} · ${full} full` : `${size(used)} seen lately`;

  const mean = (latency) => (latency.count ? duration(latency.sum_seconds / latency.count) : NONE);
  const lost = tier.dropped_writes + tier.failed_writes + tier.damaged_chunks;
  const facts = [
    ["Chunks", count(tier.chunks)],
    ["Hits", count(tier.hit_chunks)],
    ["Evicted", count(tier.evicted_chunks)],
    ["Queued", size(tier.queued_bytes)],
    ["Mean read", mean(tier.read_latency)],
    ["Mean write", mean(tier.write_latency)],
    ["Lost", html(lost ? "b.bad" : "span", count(lost))],
  ];
  return html("div.tier",
    html("div", title, bar, html("small", room)),
    html("dl", ...facts.map(([name, value]) => html("div", html("dt", name), html("dd", value)))),
    tier.pinned_bytes > 0 && html("p.quiet", `Pins hold ${size(tier.pinned_bytes)} of the ${size(tier.pin_limit_bytes)} that they may.`),
    tier.write_budget && html("p.quiet", `It may write ${size(tier.write_budget.bytes_a_day)} a day, and has declined ${some(tier.declined_writes, "chunk")}.`),
    ...tier.notices.map((notice) => html("p.quiet", notice)),
    tier.state === "bypassed" && html("p.bad", tier.last_error));
}

function usageRow({ name, bytes, hit_tokens, looked_up_tokens, loaded_tokens }) {
  return [html("b", name), size(bytes), percent(hit_tokens / looked_up_tokens), count(loaded_tokens)];
}

function pinRow({ id, model, tenant, tokens, held_tokens, expires }) {
  const name = html("div", html("b", model), html("p.quiet", `${id} · tenant ${tenant}`));
  const held = held_tokens < tokens ? html("span.warn", `${count(held_tokens)} of ${count(tokens)}`) : count(tokens);
  return [name, held, expires === null ? NONE : `${duration(Math.max(1, expires - Date.now() / 1000))} from now`];
}

function showPeers(tier) {
  document.getElementById("peers").parentElement.hidden = !tier;
  if (!tier) return;
  const { members = 0, unreachable_members: away = 0, served_bytes_total: served = 0 } = tier.metrics;
  fill("peers",
    figure(away ? "b.bad" : "b", `${count(members - away)} of ${count(members)}`, "other hosts answer"),
    figure("b.first", size(tier.hit_bytes), "loaded from them"),
    figure("b.second", size(served), "served to them"));
}

function clientRow({ pid, connected, user, leases, granted_bytes }) {
  const name = pid === null ? "in another container" : `pid ${pid}`;
  return [connected ? name : html("span.warn", `${name}, disconnected`), user, count(leases), size(granted_bytes)];
}

function errorRow(error) {
  const origin = html("p.quiet", `${error.tier} · last at ${moment(new Date(error.time * 1000))}`);
  return [html("div", error.message, origin), count(error.count)];
}

function show(report) {
  const { server, pool, tiers, clients } = report;
  const up = duration(Math.max(1, Math.round(report.uptime_seconds)));
  fill("about", [`version ${server.version}`, `pid ${server.pid}`, `up ${up}`].join(" · "));
  showTraffic(report);
  fill("tiers", ...tiers.map(tierRow));
  fill("pool",
    `Pool: ${size(pool.used_bytes)} of ${size(pool.capacity_bytes)} in use. `,
    `${some(report.stored_chunks, "chunk")} stored, ${count(report.dropped_chunks)} dropped.`);
  showPeers(tiers.find((tier) => tier.type === "peers"));
  const headings = ["Name", "Size", "Hits", "Tokens saved"];
  fill("models", table(headings, report.by_model.map(usageRow), "No model has chunks."));
  fill("tenants", table(headings, report.by_tenant.map(usageRow), "No tenant has chunks."));
  fill("pins", table(["Model", "Tokens held", "Until"], report.pins.map(pinRow), "No prompt is pinned."));
  fill("clients", table(["Process", "User", "Leases", "Granted"], clients.map(clientRow), "There are none."));
  fill("errors", table(["Error", "Times"], report.recent_errors.map(errorRow), "None since the start."));
}

function health(tiers) {
  const has = (state) => tiers.some((tier) => tier.state === state);
  return has("bypassed") ? "degraded" : has("recovering") ? "recovering" : "ready";
}

function showState(word, notice) {
  document.title = `kvrack · ${word} · ${location.host}`;
  fill("state", pill(word));
  fill("notice", notice && html("p.notice", notice));
}

// Polling

/** The server's answer, or null if it is away. */
async function ask(path) {
  try {
    const response = await fetch(path, { cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

const main = document.querySelector("main");
for (let follows = false; ; await new Promise((resolve) => setTimeout(resolve, POLL_MS))) {
  const history = samples.length ? null : await ask("history");
  const askedAt = now();
  const report = await ask("status");
  if (report) {
    if (history) recall(report, history);
    record(report, askedAt, follows || Boolean(history));
    show(report);
    const restart = samples.findLast((sample) => sample.restart)?.restart;
    showState(health(report.tiers), restart && `The server restarted at ${moment(restart)}. Its counts begin there.`);
  } else {
    const figures = samples.length ? `These figures are from ${moment(samples.at(-1).date)}. ` : "";
    showState("away", `The server does not answer. ${figures}This page keeps asking.`);
  }
  follows = Boolean(report);
  main.hidden = !samples.length;
  main.classList.toggle("stale", !report);
}
