"use strict";
const $ = (selector) => document.querySelector(selector);
const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

// Changes only what differs, so that focus, selections and opened rows survive an update.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  // A button that now does something else is another button: a key press must not land on it.
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id || old.dataset?.post !== fresh.dataset?.post) {
    const hadFocus = old.contains(document.activeElement);
    old.replaceWith(fresh);
    if (hadFocus) $("#live").focus({preventScroll: true});
    return;
  }
  if (!old.attributes) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const {name} of [...old.attributes]) if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const {name, value} of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const olds = [...old.childNodes], freshes = [...fresh.childNodes];
  freshes.forEach((child, at) => (olds[at] ? patch(olds[at], child) : old.append(child)));
  olds.slice(freshes.length).forEach((child) => child.remove());
}

function filter(page) {
  const wanted = $("#filter")?.value.toLowerCase() ?? "";
  for (const row of page.querySelectorAll("[data-name]")) row.hidden = !row.dataset.name.toLowerCase().includes(wanted);
}

let updates = 0;
async function update() {
  const own = ++updates;
  try {
    const answer = await fetch(location.href, {signal: AbortSignal.timeout(15000)});
    if (answer.status === 401) return location.reload();
    const fresh = new DOMParser().parseFromString(await answer.text(), "text/html").querySelector("#live");
    filter(fresh);
    if (own === updates) patch($("#live"), fresh);
    $("#lost").hidden = true;
  } catch {
    $("#lost").hidden = false;
  }
}

async function keepUpdating() {
  if (!document.hidden) await update();
  setTimeout(keepUpdating, 2000);
}

async function call(url, body) {
  const posting = body && {method: "POST", headers: {"X-Requested-With": "console"}, body: JSON.stringify(body)};
  try {
    return await (await fetch(url, posting)).json();
  } catch {
    return {error: "The console does not answer. See how things stand before you try again."};
  }
}

let toastTimer;
function toast(text) {
  Object.assign($("#toast"), {textContent: text, hidden: false});
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("#toast").hidden = true), 8000);
}

let isActing = false;
// Returns the error, if any. A second press while the first is under way does nothing.
async function act(url, body) {
  isActing = true;
  const answer = await call(url, body);
  if (answer.message) toast(answer.message);
  await update();
  isActing = false;
  return answer.message ? undefined : answer.error;
}

function showRows(rows = []) {
  const table = document.createElement("table"), names = [...new Set(rows.flatMap(Object.keys))];
  for (const texts of [names, ...rows.map((row) => names.map((name) => JSON.stringify(row[name] ?? null)))]) {
    const line = table.insertRow();
    for (const text of texts) line.insertCell().textContent = text;
  }
  $("#rows").replaceChildren(...(rows.length ? [table] : []));
}

function ask(button) {
  const {post, ask: question, warn, preview, plan, fields = "[]", body = "{}"} = button.dataset;
  const dialog = $("dialog"), form = $("dialog form"), confirm = $("#confirm"), effect = $("#effect");
  const given = () => Object.fromEntries([...new FormData(form)].filter(([, value]) => value.trim()));
  const say = (text, kind) => Object.assign(effect, {textContent: text, className: `note ${kind}`});
  const label = button.textContent, isCounted = preview?.includes("?");
  $("#question").textContent = question;
  $("#fields").replaceChildren(...JSON.parse(fields).map(({name, label, needed}) => {
    const element = Object.assign(document.createElement("label"), {textContent: label});
    element.append(Object.assign(document.createElement("input"), {name, required: !!needed, autocomplete: "off"}));
    return element;
  }));
  Object.assign(confirm, {textContent: label, disabled: false});
  say(warn ?? "", "warn");
  showRows();

  // A change cannot be confirmed before its effect has been shown, and a count is kept fresh while it is shown.
  let looks = 0, timer, shown, planned, isWarned = false;
  async function look() {
    const own = looks, began = Date.now();
    const answer = await call(isCounted ? `${preview}&${new URLSearchParams(given())}` : preview);
    if (own !== looks) return;
    say((shown = answer.error ?? answer.text), answer.error ? "bad" : "warn");
    showRows(answer.rows);
    confirm.disabled = !!answer.error;
    clearTimeout(timer);
    if (isCounted) timer = setTimeout(look, Math.max(2000, 5 * (Date.now() - began)));
  }
  form.oninput = (event) => {
    if (plan) {
      looks++;
      planned = undefined;
      Object.assign(confirm, {textContent: "Count first", disabled: false});
      say("", "warn");
    } else if (preview && (isCounted || !event)) {
      looks++;
      confirm.disabled = true;
      clearTimeout(timer);
      say(isCounted && form.checkValidity() ? "Counting the rows…" : "", "warn");
      if (!isCounted || form.checkValidity()) timer = setTimeout(look, event ? 250 : 0);
    }
  };
  async function makePlan() {
    const own = looks;
    say("Counting the rows. A large table takes a while…", "warn");
    const answer = await call(plan, {...JSON.parse(body), ...given()});
    if (own !== looks) return;
    planned = answer.id;
    say(answer.error ?? answer.text, answer.error ? "bad" : "warn");
    Object.assign(confirm, {textContent: planned ? label : "Count first", disabled: false});
  }
  form.oninput();
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (confirm.disabled) return;
    confirm.disabled = true;
    if (plan && !planned) return makePlan();
    if (isCounted && !isWarned) {
      const before = shown, own = ++looks;
      await look();
      if (own !== looks) return;
      if (shown !== before) {
        isWarned = true;
        return say(`It has changed just now. ${shown}`, "bad");
      }
    }
    looks++;
    confirm.disabled = true;
    const error = await act(post, plan ? {plan: planned} : {...JSON.parse(body), ...given()});
    confirm.disabled = false;
    error ? say(error, "bad") : dialog.close();
  };
  dialog.onclose = () => looks++;
  dialog.showModal();
}

if ($("#live")) {
  // The second click of a double one would land on whatever has taken the first button's place.
  document.addEventListener("click", (event) => event.detail > 1 && event.target.closest("button") && (event.preventDefault(), event.stopPropagation()), true);
  document.addEventListener("click", async ({target}) => {
    const button = target.closest("[data-post]");
    if (!button || isActing) return;
    if (button.dataset.ask) return ask(button);
    const error = await act(button.dataset.post, JSON.parse(button.dataset.body ?? "{}"));
    if (error) toast(error);
  });
  document.addEventListener("input", ({target}) => target.id === "filter" && filter(document));
  $("#back").onclick = () => $("dialog").close();
  $("#theme").onclick = () => {
    const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    root.dataset.theme = localStorage.theme = isDark ? "light" : "dark";
  };
  setTimeout(keepUpdating, 2000);
}
