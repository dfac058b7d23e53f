"use strict";
const $ = (selector) => document.querySelector(selector);
const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;
if ($("[name=then]")) $("[name=then]").value = location.pathname;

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
    const answer = await fetch(location.pathname, {signal: AbortSignal.timeout(15000)});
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

async function act(url, body) {
  const answer = await call(url, body);
  if (!answer.error || answer.state) toast(answer.message ?? `Done for the job ${answer.id}`);
  await update();
  return answer.state ? undefined : answer.error;
}

function ask(button) {
  const {post, ask: question, warn, preview, fields = "[]", body = "{}"} = button.dataset;
  const dialog = $("dialog"), form = $("dialog form"), confirm = $("#confirm"), effect = $("#effect");
  const given = () => Object.fromEntries([...new FormData(form)].filter(([, value]) => value.trim()));
  const say = (text, kind) => Object.assign(effect, {textContent: text, className: `note ${kind}`});
  $("#question").textContent = question;
  $("#fields").replaceChildren(...JSON.parse(fields).map(({name, label, needed}) => {
    const element = Object.assign(document.createElement("label"), {textContent: label});
    element.append(Object.assign(document.createElement("input"), {name, required: !!needed, autocomplete: "off"}));
    return element;
  }));
  Object.assign(confirm, {textContent: button.textContent, disabled: false});
  say(warn ?? "", "warn");

  // A change cannot be confirmed before its effect has been shown.
  let looks = 0, timer;
  async function look() {
    const own = looks;
    const query = new URLSearchParams({action: preview, ...given()});
    const answer = await call(`${post.replace(/[^/]*$/, "preview")}?${query}`);
    if (own !== looks) return;
    say(answer.error ?? answer.text, answer.error ? "bad" : "warn");
    confirm.disabled = !!answer.error;
  }
  form.oninput = () => {
    if (!preview) return;
    looks++;
    confirm.disabled = true;
    clearTimeout(timer);
    say(form.checkValidity() ? "Counting the rows…" : "", "warn");
    if (form.checkValidity()) timer = setTimeout(look, 250);
  };
  form.oninput();
  form.onsubmit = async (event) => {
    event.preventDefault();
    confirm.disabled = true;
    const error = await act(post, {...JSON.parse(body), ...given()});
    confirm.disabled = false;
    error ? say(error, "bad") : dialog.close();
  };
  dialog.onclose = () => looks++;
  dialog.showModal();
}

if ($("#live")) {
  document.addEventListener("click", async ({target}) => {
    const button = target.closest("[data-post]");
    if (!button) return;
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
