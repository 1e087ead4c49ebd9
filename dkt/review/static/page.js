// What both review pages share: saving, undoing, notices, the classes, and the keys.
// Users' names reach the page as text alone: nothing here or in the jobs parses HTML.

const LOOK_MILLISECONDS = 4000;
const MOST_MATCHES = 50;
const COLOURS = ["#ffd43b", "#56c8ff", "#ff8fc7", "#4fe0a8", "#ff9a52", "#c4a7ff", "#d8f56a"];
const KEY_NAMES = { " ": "Space", Escape: "Esc", "Shift+Enter": "⇧ Enter" };

export const $ = (selector, within = document) => within.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** The server's last word on the file: its `classes` with their counts, and more. */
export let summary = { classes: [], aliases: [] };
let job;

/** Return the present name of a class, which any tab may have renamed. */
export function renamed(name) {
  const isClass = summary.classes.some(([other]) => other === name);
  return isClass ? name : (new Map(summary.aliases).get(name) ?? name);
}

export function colourOf(name) {
  const place = summary.classes.findIndex(([other]) => other === name);
  return COLOURS[Math.max(place, 0) % COLOURS.length];
}

// Talking to the server

let queue = Promise.resolve();
let unsaved = 0;

/** What this tab keeps through a reload. */
const memory = {
  get: (key, absent) => JSON.parse(sessionStorage.getItem(location.pathname + key)) ?? absent,
  set: (key, value) => sessionStorage.setItem(location.pathname + key, JSON.stringify(value)),
};

/**
 * Do an action after all earlier ones, and return its reply, or null if it is refused.
 * `details` may be a function, which is called when its turn has come.
 */
export function ask(action, details = {}) {
  const turn = queue.then(async () => {
    const body = JSON.stringify(typeof details === "function" ? details() : details);
    for (;;) {
      const { reply, refusal, failure } = await post(action, body);
      showFailure(failure);
      if (reply) return take(reply, action);
      if (refusal) notify(refusal);
      if (refusal || action === "look") return null;
      await new Promise((resume) => {
        $("#failure button").onclick = resume;
        setTimeout(resume, LOOK_MILLISECONDS);
      });
    }
  });
  // What awaits the reply has its turn before the next action does.
  queue = turn.catch(() => {}).then(() => {});
  return turn;
}

/** Ask for a change. It waits, and holds up all others, until it is on disk or refused. */
export async function save(action, details) {
  unsaved += 1;
  if ($("#failure").hidden) showSaved("saving", "Saving…");
  const reply = await ask(action, details);
  unsaved -= 1;
  if (!unsaved) showSaved(reply ? "saved" : "", reply ? "✓ Saved" : "");
  return reply;
}

async function post(action, body) {
  try {
    const response = await fetch(`actions/${action}`, { method: "POST", body });
    if (response.ok) return { reply: await response.json() };
    const message = await response.text();
    return [403, 507].includes(response.status) ? { failure: message } : { refusal: message };
  } catch {
    return {
      failure: "dkt does not answer. All that was shown as done is in the file. If the command " +
        "has ended, run it again and open its new address.",
    };
  }
}

function take(reply, action) {
  if (reply.change) memory.set("changes", [...memory.get("changes", []), reply.change]);
  const before = JSON.stringify(summary);
  summary = reply.summary;
  if (JSON.stringify(summary) !== before) showSummary(action);
  return reply;
}

async function undo() {
  if ($("#failure").hidden) showSaved("saving", "Saving…"); // a refit may hold up the queue
  await queue;
  const changes = memory.get("changes", []);
  const change = changes.pop();
  if (!change && !unsaved) showSaved("", "");
  if (!change) return notify("There is nothing to undo in this tab.");
  memory.set("changes", changes);
  const reply = await save("undo", { change });
  if (reply) job.undone(reply);
}

// Showing the state

function alertWith(id, text) {
  $(id).hidden = !text;
  $(`${id} span`).textContent = text || "";
}

export const notify = (text) => alertWith("#notice", text);

function showFailure(failure) {
  alertWith("#failure", failure && (unsaved ? `Not saved. ${failure}` : failure));
  if (failure && unsaved) showSaved("failed", "Not saved");
}

function showSaved(state, text) {
  $("#saved").dataset.state = state;
  $("#saved").textContent = text;
}

function showSummary(action) {
  const { file, progress, classes, notices, missing, accuracy } = summary;
  document.title = `${file} · dkt review`;
  $("#file").textContent = file;
  $("#progress").textContent = progress;
  $("#classes").replaceChildren(...classes.map(classRow));
  $("#no-classes").hidden = classes.length > 0;
  $("#accuracy").hidden = !accuracy;
  [$("#accuracy b").textContent, $("#accuracy p").textContent] = accuracy ?? ["", ""];
  const lack = `${file} lacks work on ${missing} of the pictures, which an earlier review saved.`;
  alertWith("#missing", missing && lack);
  const told = memory.get("notices", 0);
  if (notices.length > told) notify(notices.slice(told).join(" "));
  memory.set("notices", notices.length);
  job.changed(action);
}

function classRow([name, count], place) {
  const key = element("kbd", {}, place < 9 ? String(place + 1) : "");
  const give = { className: "name", title: name, tabIndex: -1, onclick: () => job.give(name) };
  const row = element("li", {}, element("button", give, key, element("bdi", {}, name)));
  const show = job.showClass
    ? { title: "Show its photos", onclick: () => job.showClass(name) }
    : { disabled: true };
  const total = count.toLocaleString("en");
  row.append(element("button", { className: "count", tabIndex: -1, ...show }, total));
  if (job.hasColours) key.after(element("span", { className: "swatch" }));
  row.style.setProperty("--colour", COLOURS[place % COLOURS.length]);
  return row;
}

// Choosing a class by typing

const plain = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().trim();

/** Return the classes that hold every typed word: the very name first, then those that start so. */
function matching(typed) {
  const wanted = plain(typed);
  const rank = (name) => (plain(name) === wanted ? 0 : plain(name).startsWith(wanted) ? 1 : 2);
  const words = wanted.split(/\s+/);
  return summary.classes
    .filter(([name]) => words.every((word) => plain(name).includes(word)))
    .sort(([first], [second]) => rank(first) - rank(second))
    .slice(0, MOST_MATCHES)
    .map(([name, count]) => ({ name, note: count.toLocaleString("en") }));
}

/** Ask for a class, and pass it to `use`. A new name is offered "first", "last" or "never". */
export function chooseClass(question, use, newName = "last") {
  const [dialog, input, list] = [$("#chooser"), $("#typed"), $("#matches")];
  let options, current;

  function finish(option) {
    dialog.close();
    use(option.name);
  }
  function highlight(place) {
    current = (place + options.length) % options.length;
    [...list.children].forEach((row, other) => (row.ariaSelected = other === current));
    list.children[current]?.scrollIntoView({ block: "nearest" });
    input.setAttribute("aria-activedescendant", `match-${current}`);
  }
  input.oninput = () => {
    const name = input.value.trim();
    options = matching(name);
    if (name && newName !== "never" && !options.some((option) => option.name === name)) {
      options[newName === "first" ? "unshift" : "push"]({ name, note: "new name" });
    }
    list.replaceChildren(...options.map((option, place) => {
      const row = { id: `match-${place}`, role: "option", onclick: () => finish(option) };
      const note = element("small", {}, option.note);
      return element("li", row, element("bdi", {}, option.name), note);
    }));
    highlight(0);
  };
  input.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1, Enter: 0 }[event.key];
    if (step === undefined || event.isComposing || !options.length) return;
    event.preventDefault();
    if (step) highlight(current + step);
    else finish(options[current]);
  };
  $("#question").textContent = question;
  input.value = "";
  dialog.showModal();
  input.oninput();
}

function addClass() {
  chooseClass("Add a class", (name) => save("add_class", { name }), "first");
}

function renameClass() {
  const askName = (old) => {
    const question = `A new name, or a class to merge it into, for “${old}”`;
    chooseClass(question, (name) => save("rename", { old, new: name }), "first");
  };
  chooseClass("Rename which class?", askName, "never");
}

// Commands: each has `keys`, words for the `help`, and what to `run`, which is given the key.
// With a `button`, it is also shown in the element `at`, by default the footer.

const SHARED_COMMANDS = [
  { keys: ["u", "Ctrl+z"], button: "Undo", help: "Undo", run: undo },
  { keys: [..."123456789"], shown: "1 to 9", help: "Give one of the first classes",
    run: (key) => summary.classes[key - 1] && job.give(summary.classes[key - 1][0]) },
  { keys: ["t"], button: "Add", at: "#class-tools", help: "Add a class", run: addClass },
  { keys: ["r"], button: "Rename", at: "#class-tools", help: "Rename or merge a class",
    run: renameClass },
  { keys: ["?"], button: "Keys", at: "#views", help: "Show this list",
    run: () => $("#help").showModal() },
];

function showCommand({ keys, shown, button, at = "#tools", id, help, run }) {
  const names = shown ? [shown] : keys.map((key) => KEY_NAMES[key] ?? key);
  const caps = names.flatMap((name) => [element("kbd", {}, name), " "]);
  $("#help dl").append(element("dt", {}, ...caps), element("dd", {}, help));
  if (!button) return;
  const made = element("button", { title: help, onclick: () => run(keys[0]) });
  made.append(element("span", {}, button), " ", element("kbd", {}, names[0]));
  made.classList.toggle("main", keys[0] === "Enter");
  if (id) made.id = id;
  $(at).append(made);
}

function pressed(event, commands) {
  const { target, ctrlKey, metaKey, shiftKey, altKey } = event;
  const isButtons = target.matches("button") && ["Enter", " "].includes(event.key);
  const isSliders = target.matches("input") && event.key.startsWith("Arrow");
  if (target.closest("dialog[open]") || event.defaultPrevented || isButtons || isSliders) return;
  const bare = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const shift = shiftKey && bare.length > 1 ? "Shift+" : "";
  const key = (ctrlKey || metaKey ? "Ctrl+" : "") + (altKey ? "Alt+" : "") + shift + bare;
  const command = commands.find(({ keys }) => keys.includes(key));
  if (key === "Escape" && !$("#notice").hidden) return notify("");
  if (!command) return;
  event.preventDefault();
  // A key that is held down must not answer for pictures that nobody has seen.
  if (!event.repeat || command.repeats) command.run(key);
}

/**
 * Set up the page for a job, which has: its `template`, `commands` and words on the `mouse`;
 * `give(name)` for a chosen class; `changed(action)` for a new summary; and `undone(reply)`.
 */
export function start(given) {
  job = given;
  const commands = [...job.commands, ...SHARED_COMMANDS];
  $("main").append($(job.template).content);
  commands.forEach(showCommand);
  $("#help p").textContent = job.mouse;
  $("#notice button").onclick = () => notify("");
  for (const button of document.querySelectorAll("#missing button")) {
    button.onclick = () => save("settle_missing", { put_back: Boolean(button.value) });
  }
  for (const dialog of document.querySelectorAll("dialog")) {
    dialog.onclick = (event) => {
      if (event.target === dialog || dialog.id !== "chooser") dialog.close();
    };
  }
  addEventListener("keydown", (event) => pressed(event, commands));
  // A click leaves the focus where it is, so that Enter keeps its meaning.
  addEventListener("mousedown", (event) => {
    if (event.target.closest("button")) event.preventDefault();
  });
  addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
  const look = async () => {
    if (!document.hidden) await ask("look");
    setTimeout(look, LOOK_MILLISECONDS);
  };
  setTimeout(look, LOOK_MILLISECONDS);
  addEventListener("focus", () => ask("look"));
}
