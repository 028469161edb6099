"use strict";
// Text from the model, the server and the user enters the page only as text nodes.

const ALTERNATIVES = 5;
const DEEPEST_SHADE = Math.log(100); // A token at 1% or less gets the full colour.

const byId = (id) => document.getElementById(id);
const scoresOf = new WeakMap(); // A token's element -> the log-probability entries behind its text.
const lanes = []; // Each has a sampler and its own side of the conversation.
let running = null; // The AbortController of the answers being written.
let inspected = null;

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

async function request(path, body, signal) {
  const key = byId("key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  const message = reply?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended.");
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// Sampler controls

function control(name, field) {
  const row = (...inputs) => element("label", { className: "row", title: field.doc ?? "" }, element("span", {}, name), ...inputs);
  if (field.type === "bool") {
    const box = element("input", { type: "checkbox", name, checked: Boolean(field.default) });
    return { row: row(box), read: () => box.checked };
  }
  // Bounds such as a temperature of 1000 make a useless slider, so it covers the default's neighbourhood.
  const whole = field.type === "int";
  const reach = field.default ? 3 * Math.abs(field.default) : whole ? 100 : 10;
  const min = Math.max(field.low ?? -Infinity, field.default < 0 || field.low < 0 ? -reach : Math.min(field.low ?? 0, reach));
  const max = field.high <= min + 1 ? field.high : Math.min(field.high ?? Infinity, Math.max(reach, min + 1));
  const step = whole ? 1 : 10 ** Math.floor(Math.log10((max - min || 1) / 50));
  const value = field.default ?? (whole ? Math.floor((min + max) / 2) : (min + max) / 2);
  const slider = element("input", { type: "range", min, max, step, value, ariaLabel: name });
  const box = element("input", { type: "number", name, step: whole ? 1 : "any", value, ariaLabel: `${name} value` });
  const paint = () => slider.style.setProperty("--share", `${(100 * (slider.value - min)) / (max - min || 1)}%`);
  slider.oninput = () => {
    box.value = slider.value;
    paint();
  };
  box.oninput = () => {
    slider.value = box.value;
    paint();
  };
  paint();
  return { row: row(slider, box), read: () => (box.value === "" ? undefined : box.valueAsNumber) };
}

function addLane(letter, samplers, initial) {
  const options = Object.keys(samplers).map((name) => new Option(name, name, false, name === initial));
  const select = element("select", { ariaLabel: `Sampler ${letter}` }, ...options);
  const doc = element("p", { className: "doc" });
  const fields = element("div", { className: "fields" });
  let controls;
  select.onchange = () => {
    const sampler = samplers[select.value];
    controls = Object.entries(sampler.fields).map(([name, field]) => ({ name, ...control(name, field) }));
    doc.textContent = sampler.doc.split("\n\n")[0];
    fields.replaceChildren(...controls.map(({ row }) => row));
    fields.hidden = !controls.length;
  };
  select.onchange();
  const className = `lane-${letter.toLowerCase()}`;
  const badge = () => element("span", { className: "badge" }, letter);
  const panel = element("section", { className: `panel ${className}` },
    element("h2", {}, "Sampler"), element("div", { className: "choose" }, badge(), select), doc, fields);
  byId("lanes").append(panel);
  const choice = () => ({
    sampler: select.value,
    sampler_params: Object.fromEntries(controls.map(({ name, read }) => [name, read()])),
  });
  lanes.push({ className, badge, panel, choice, history: [] });
}

// Answers

function answerCard(lane, { sampler, sampler_params }) {
  const summary = (entries) => entries.map(([name, value]) => `${name} ${value ?? "default"}`).join(" · ");
  const settings = Object.entries(sampler_params);
  const parts = Object.fromEntries(["speed", "thought", "text", "stats"].map((className) => [className, element("div", { className })]));
  const top = element("div", { className: "top" }, lane.badge(), element("b", {}, sampler),
    element("span", { className: "settings", title: summary(settings) }, summary(settings.filter(([, value]) => value))), parts.speed);
  const card = element("article", { className: `answer ${lane.className}`, ariaBusy: "true" }, top, parts.thought, parts.text, parts.stats);
  return { card, ...parts };
}

function appendToken(parent, text, scores) {
  const word = text.replace(/^ (?=\S)/, ""); // A shaded leading space would leave slivers at the ends of lines.
  const token = element("span", { className: "token" }, word);
  const surprise = Math.max(0, ...scores.map((score) => -score.logprob));
  token.style.setProperty("--surprise", Math.min(1, surprise / DEEPEST_SHADE).toFixed(3));
  scoresOf.set(token, scores);
  parent.append(word === text ? "" : " ", token);
}

function keepingBottom(change) {
  const scroller = byId("scroller");
  const atBottom = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (atBottom) scroller.scrollTop = scroller.scrollHeight;
}

async function answer(lane, question, row, signal) {
  const choice = lane.choice();
  const view = answerCard(lane, choice);
  row.append(view.card);
  const system = byId("system").value.trim();
  const number = (id) => (byId(id).value === "" ? null : byId(id).valueAsNumber);
  const body = {
    messages: [...(system ? [{ role: "system", content: system }] : []), ...lane.history, question],
    ...choice,
    max_tokens: number("max-tokens"),
    seed: number("seed"),
    logprobs: true,
    top_logprobs: ALTERNATIVES,
    stream: true,
  };
  const sent = performance.now();
  let first, count = 0, total = 0, ending = "";
  let waiting = []; // Tokens whose text is still held back, such as the first bytes of a character.
  try {
    for await (const chunk of chunksOf(await request("v1/chat/completions", body, signal))) {
      const { delta, logprobs, finish_reason } = chunk.choices[0];
      const now = performance.now();
      first ??= now;
      for (const score of logprobs.content) {
        waiting.push(score);
        count += 1;
        total += score.logprob;
      }
      keepingBottom(() => {
        if (delta.reasoning) appendToken(view.thought, delta.reasoning, waiting);
        if (delta.content) appendToken(view.text, delta.content, waiting);
        if (delta.reasoning || delta.content) waiting = [];
        if (count > 1 && now > first) view.speed.textContent = `${((1000 * (count - 1)) / (now - first)).toFixed(1)} tokens/s`;
        const perplexity = Math.exp(-total / (count || 1)).toFixed(2);
        view.stats.textContent = `${count} tokens · first after ${Math.round(first - sent)} ms · perplexity ${perplexity}`;
      });
      if (finish_reason === "length") ending = "cut at the limit";
    }
  } catch (error) {
    if (signal.aborted) ending = "stopped";
    else view.text.after(element("p", { className: "error", role: "alert" }, error.message));
  }
  if (ending) view.stats.append(count ? ` · ${ending}` : ending);
  view.card.ariaBusy = "false";
  return count ? [question, { role: "assistant", content: view.text.textContent }] : [];
}

async function send(content) {
  const active = byId("compare").checked ? lanes : lanes.slice(0, 1);
  const row = element("div", { className: "answers" });
  byId("welcome").hidden = true;
  byId("chat").append(element("div", { className: "question" }, content), row);
  byId("send").textContent = "Stop";
  running = new AbortController();
  const histories = lanes.map((lane) => lane.history); // "New chat" replaces these, so late answers go nowhere.
  const answers = active.map((lane) => answer(lane, { role: "user", content }, row, running.signal));
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  const turns = await Promise.all(answers);
  // Each lane goes on from its own answers; one that sat a turn out takes the first lane's.
  histories.forEach((history, index) => history.push(...(turns[index] ?? turns[0])));
  running = null;
  byId("send").textContent = "Send";
}

// Alternatives

function optionRow({ token, logprob }, chosen) {
  const share = 100 * Math.exp(logprob);
  const bar = element("i");
  bar.style.setProperty("--share", `${share}%`);
  const label = token.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");
  return element("div", { className: chosen ? "option chosen" : "option" },
    element("code", {}, label), bar, element("span", {}, share < 0.1 ? "<0.1%" : `${share.toFixed(1)}%`));
}

function inspect(token) {
  const popover = byId("popover");
  inspected?.classList.remove("inspected");
  const scores = byId("shade").checked ? scoresOf.get(token) : undefined;
  popover.hidden = !scores?.length;
  if (popover.hidden) return;
  inspected = token;
  token.classList.add("inspected");
  const score = scores.reduce((rarest, next) => (next.logprob < rarest.logprob ? next : rarest));
  const listed = score.top_logprobs.some((option) => option.token === score.token);
  const rows = [...score.top_logprobs, ...(listed ? [] : [score])].map((option) => optionRow(option, option.token === score.token));
  popover.replaceChildren(element("div", {}, "The model's odds, before sampling"), ...rows);
  popover.className = token.closest(".lane-b") ? "lane-b" : "";
  const box = token.getBoundingClientRect();
  const fitsBelow = box.bottom + popover.offsetHeight + 16 < innerHeight;
  popover.style.left = `${Math.max(8, Math.min(box.left, innerWidth - popover.offsetWidth - 8))}px`;
  popover.style.top = `${fitsBelow ? box.bottom + 8 : box.top - popover.offsetHeight - 8}px`;
}

// Wiring

function applySwitches() {
  document.body.classList.toggle("shaded", byId("shade").checked);
  document.body.classList.toggle("comparing", byId("compare").checked);
  if (lanes.length) lanes[1].panel.hidden = !byId("compare").checked;
}

async function connect() {
  try {
    const [models, listing] = await Promise.all(["v1/models", "v1/samplers"].map(async (path) => (await request(path)).json()));
    if (lanes.length) return;
    byId("model").textContent = models.data[0].id;
    addLane("A", listing.samplers, listing.default);
    addLane("B", listing.samplers, listing.default === "standard" ? "greedy" : "standard");
    byId("unlock").hidden = byId("problem").hidden = true;
    byId("welcome").hidden = byId("send").disabled = false;
    applySwitches();
  } catch (error) {
    const locked = error.status === 401;
    byId("model").textContent = locked ? "locked" : "offline";
    if (locked) byId("unlock").hidden = false;
    byId("problem").hidden = locked && !byId("key").value;
    byId("problem").textContent = locked ? "That key was not accepted." : error.message;
  }
}

byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  connect();
};
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const content = byId("message").value;
  if (running) running.abort();
  else if (lanes.length && content.trim()) {
    byId("message").value = "";
    send(content);
  }
};
byId("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("composer").requestSubmit();
};
for (const example of byId("welcome").querySelectorAll("button")) example.onclick = () => running || send(example.textContent);
byId("clear").onclick = () => {
  running?.abort();
  for (const lane of lanes) lane.history = [];
  byId("chat").replaceChildren();
  byId("welcome").hidden = !lanes.length;
};
byId("theme").onclick = () => {
  const root = document.documentElement;
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
};
byId("shade").onchange = byId("compare").onchange = applySwitches;
document.onpointerover = (event) => inspect(event.target);
byId("scroller").onscroll = () => inspect(null);

connect();
