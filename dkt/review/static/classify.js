// The page of `dkt classify review`: a grid of cards, each a photo with its guess or label.

import { $, ask, chooseClass, notify, renamed, save, start, summary } from "./page.js";

/** For so long a new batch takes no Enter, which was meant for the last one. */
const SETTLE_MILLISECONDS = 250;

/** The `action` and `details` that filled the grid, its `cards`, and the `total` that there are. */
let view = { action: "batch", cards: [] };
/** The last batch, to come back to from another view. */
let batch = view;
let planned = [];
let current = 0;
let loading = 0;
let shownAt = 0;
const selected = new Set();
/** The cards that were answered, by id, so that an undo brings back their guesses. */
const earlier = new Map();

const isBlank = (card) => !card.label && card.decision !== "skipped";
const isDoubted = (card) => card.reason === "doubted" && !card.answered;
const isOpen = (card) => !card.saving && (isBlank(card) || isDoubted(card));
const guessesLeft = () => view.cards.filter((card) => isOpen(card) && isBlank(card) && card.guess);
const percent = (share) => `${Math.min(99, Math.round(100 * share))}%`;

// Views

async function load(action, details = {}) {
  setBusy(+1);
  const reply = await ask(action, details);
  setBusy(-1);
  if (!reply) return;
  // The example keeps its own card, which may be a spot check.
  const example = action === "alike" && view.cards.find(({ id }) => id === details.photo);
  const cards = example ? [example, ...reply.cards.slice(1)] : reply.cards;
  shownAt = performance.now();
  show({ action, details, cards, total: reply.total });
}

/** Show the next batch. While it is labelled, the one after it is chosen and fetched. */
async function loadBatch() {
  await load("batch", () => ({ planned }));
  planned = (await ask("plan", { shown: batch.cards.map(({ id }) => id) }))?.planned ?? [];
  for (const [id] of planned) new Image().src = `pictures/small/${id}`;
}

function setBusy(change) {
  loading += change;
  $("#grid").ariaBusy = loading > 0;
}

function show(next) {
  view = next;
  if (view.action === "batch") batch = view;
  selected.clear();
  $("#grid").replaceChildren(...view.cards.map(cardElement));
  moveTo(Math.max(0, view.cards.findIndex(isOpen)));
}

function showBatch() {
  if (batch.cards.some(isOpen)) show(batch);
  else loadBatch();
}

function showNext() {
  const { action, details, cards, total } = view;
  const start = (details?.start ?? 0) + cards.length;
  if (action === "of_class") load(action, { ...details, start: start < total ? start : 0 });
  else if (action === "batch") loadBatch();
  else load(action, details);
}

const showClass = (name) => load("of_class", { name });

function words() {
  const { action, details, cards, total } = view;
  const some = `${cards.length} of ${total}`;
  if (action === "alike") return ["More like the first", "Select those of one class, and name it."];
  if (action === "of_class") {
    return [details.name ? renamed(details.name) : "Skipped", `${some}, the latest first.`];
  }
  if (action === "doubts") {
    const hint = `${some}. Without the label above, the model would guess the one below.`;
    return ["Labels in doubt", total ? hint : "None: the model agrees with the labels."];
  }
  if (!cards.length) return ["All done", "Every photo is labelled or skipped."];
  const hasGuesses = cards.some(({ guess }) => guess);
  return ["Most worth labelling", hasGuesses
    ? "Correct the guesses that are wrong, then accept the rest."
    : "Name what you see. Guesses begin with the next batch, once two classes have a photo."];
}

// Cards

function cardElement(card) {
  const figure = $("#card").content.firstElementChild.cloneNode(true);
  $("img", figure).src = `pictures/small/${card.id}`;
  $("img", figure).alt = card.name;
  figure.title = [card.name, card.reason].filter(Boolean).join("\n");
  figure.ondblclick = ({ target }) => target.matches("img") && enlarge();
  figure.onclick = ({ target, shiftKey }) => {
    const place = view.cards.indexOf(card);
    if (!target.closest(".answer")) return select(place, shiftKey);
    selected.clear();
    moveTo(place);
    if (card.guess && isBlank(card)) accept([card]);
    else askClass();
  };
  return figure;
}

/** Return a card's state, its answer, and the remark below that. */
function caption(card) {
  const [guess, label] = [renamed(card.guess), renamed(card.label)];
  const sure = percent(card.probability);
  const check = card.reason.startsWith("spot check") ? " · spot check" : "";
  if (card.saving) return ["saving", "Saving…", ""];
  if (isDoubted(card)) return ["doubted", label, `${guess}? ${sure}`];
  if (label) return ["labelled", label, `✓ ${card.decision || card.name}`];
  if (!isBlank(card)) return ["skipped", "Skipped", guess && `${guess}?`];
  if (guess) return ["guessed", guess, sure + check];
  return ["blank", "Name it…", card.reason];
}

function draw() {
  view.cards.forEach((card, place) => {
    const figure = $("#grid").children[place];
    const [state, answer, remark] = caption(card);
    figure.dataset.state = state;
    $("bdi", figure).textContent = $(".answer", figure).title = answer;
    $(".remark", figure).textContent = remark;
    figure.ariaSelected = selected.has(card);
    figure.classList.toggle("current", place === current);
    figure.tabIndex = place === current ? 0 : -1;
  });
  if (view.details) [$("#title").textContent, $("#hint").textContent] = words();
  $("#to-label").ariaCurrent = view.action === "batch";
  $("#doubts").ariaCurrent = view.action === "doubts";
  $("#skipped").hidden = !summary.skipped;
  $("#skipped span").textContent = `${summary.skipped} skipped`;
  $("#accept span").textContent = view.action === "doubts" ? "Take guess" : "Accept";
  $("#rest").disabled = !guessesLeft().length;
  $("#skip span").textContent = view.cards[current]?.label ? "Keep label" : "Skip";
}

// Moving and selecting

function moveTo(place) {
  current = Math.max(0, Math.min(place, view.cards.length - 1));
  draw();
  if (!$("dialog[open]")) $("#grid").children[current]?.focus();
}

function move(key) {
  const columns = getComputedStyle($("#grid")).gridTemplateColumns.split(" ").length;
  const step = { Left: -1, Right: 1, Up: -columns, Down: columns }[key.split("Arrow")[1]];
  if (!view.cards[current + step]) return;
  if (key.startsWith("Shift")) select(current + step, true);
  else moveTo(current + step);
}

/** Toggle one card, or add all from the current one to it. */
function select(place, asRange = false) {
  const [first, last] = asRange ? [current, place].sort((a, b) => a - b) : [place, place];
  for (const card of view.cards.slice(first, last + 1)) {
    if (asRange || !selected.delete(card)) selected.add(card);
  }
  moveTo(place);
}

function selectAll() {
  const open = view.cards.filter(isOpen);
  for (const card of open.length ? open : view.cards) selected.add(card);
  draw();
}

function escape() {
  if (!selected.size && view.action !== "batch") return showBatch();
  selected.clear();
  draw();
}

function targets() {
  if (loading) return [];
  return selected.size ? [...selected] : view.cards.slice(current, current + 1);
}

function enlarge() {
  const card = view.cards[current];
  if (!card) return;
  $("#enlarged img").src = `pictures/large/${card.id}`;
  $("#enlarged p").textContent = card.name;
  $("#enlarged").showModal();
}

// Answering

/** Save what `answerOf` gives for each card: a class, or nothing to skip it or keep its label. */
async function answer(cards, answerOf) {
  if (!cards.length) return;
  const from = view;
  for (const card of cards) {
    card.saving = (card.saving ?? 0) + 1;
    earlier.set(card.id, card);
  }
  selected.clear();
  const next = view.cards.findIndex((card, place) => place >= current && isOpen(card));
  const first = view.cards.findIndex(isOpen);
  moveTo(next >= 0 ? next : first >= 0 ? first : current);
  const reply = await save("label", () => ({
    cards: cards.map((card) => {
      const { id, label, guess, reason } = card;
      return { id, label, guess, reason, answer: answerOf(card) };
    }),
  }));
  for (const card of cards) {
    card.saving -= 1;
    card.answered ||= Boolean(reply) && !reply.clashes;
  }
  update(reply?.cards ?? []);
  if (reply?.clashes) {
    notify(`${reply.clashes} of these got another label elsewhere meanwhile. It is kept, and ` +
      "shown here. To change it, answer again.");
  } else if (view === from && view.action === "batch" && !loading) {
    if (!view.cards.some((card) => card.saving || isOpen(card))) loadBatch();
  }
}

function update(changed) {
  for (const { id, label, decision } of changed) {
    const same = [...view.cards, ...batch.cards].filter((card) => card.id === id);
    for (const card of same) Object.assign(card, { label, decision });
  }
  draw();
}

function accept(cards) {
  if (loading || performance.now() - shownAt < SETTLE_MILLISECONDS) return;
  // A label is replaced by a guess only where that is on show beside it.
  const guessed = cards.filter((card) => card.guess && (!card.label || isDoubted(card)));
  if (guessed.length) answer(guessed, (card) => card.guess);
  else if (cards.length) askClass();
}

const give = (name) => answer(targets(), () => name);

function askClass() {
  const cards = targets(); // these, even if the next batch arrives meanwhile
  const question = `The class of ${cards.length > 1 ? `${cards.length} photos` : "this photo"}`;
  if (cards.length) chooseClass(question, (name) => answer(cards, () => name));
}

function undone({ cards }) {
  const ids = new Set(cards.map(({ id }) => id));
  const shown = new Set(view.cards.map(({ id }) => id));
  if (cards.some((card) => isBlank(card) && !shown.has(card.id))) {
    const again = cards.map((card) => earlier.get(card.id) ?? card);
    show({ action: "batch", details: {}, cards: again });
  }
  for (const card of view.cards) card.answered &&= !ids.has(card.id);
  update(cards);
  const place = view.cards.findIndex(({ id }) => ids.has(id));
  if (place >= 0) moveTo(place);
}

const ARROWS = ["ArrowLeft", "ArrowRight", "ArrowUp", "ArrowDown"];

start({
  template: "#photos",
  give,
  showClass,
  undone,
  changed: draw,
  mouse: "Click a photo to select it, a guess to accept it, and a class to give it. " +
    "A double click enlarges.",
  commands: [
    { keys: ["Enter"], button: "Accept", id: "accept", help: "Accept the guess",
      run: () => accept(targets()) },
    { keys: ["Shift+Enter"], button: "Accept the rest", id: "rest",
      help: "Accept every guess that is left",
      run: () => accept(guessesLeft()) },
    { keys: ["c", "/"], button: "Class…", help: "Type a class, old or new", run: askClass },
    { keys: ["s"], button: "Skip", id: "skip", help: "Skip the photo, or keep its label",
      run: () => answer(targets(), () => "") },
    { keys: ARROWS, shown: "← → ↑ ↓", help: "Move", run: move, repeats: true },
    { keys: ARROWS.map((key) => `Shift+${key}`), shown: "⇧ ← → ↑ ↓", help: "Move and select",
      run: move, repeats: true },
    { keys: [" "], help: "Select, or unselect", run: () => select(current) },
    { keys: ["a", "Ctrl+a"], button: "Select all", help: "Select all that are left",
      run: selectAll },
    { keys: ["Escape"], help: "Select none, or go back", run: escape },
    { keys: ["m"], button: "More like it", help: "Find more photos like this one",
      run: () => view.cards.length && load("alike", { photo: view.cards[current].id }) },
    { keys: ["z"], button: "Enlarge", help: "Enlarge the photo", run: enlarge },
    { keys: ["n"], button: "Next", help: "Refit, and show the next photos", run: showNext },
    { keys: ["l"], button: "To label", at: "#views", id: "to-label",
      help: "Show the photos to label", run: showBatch },
    { keys: ["d"], button: "In doubt", at: "#views", id: "doubts",
      help: "Show the labels that the model doubts", run: () => load("doubts") },
    { keys: ["k"], button: "Skipped", at: "#views", id: "skipped",
      help: "Show the skipped photos", run: () => showClass("") },
    { keys: ["v"], button: "View", at: "#class-tools", help: "View the photos of a class",
      run: () => chooseClass("View which class?", showClass, "never") },
  ],
});
$("#enlarged").onkeydown = (event) => {
  if (event.key !== "z") return;
  event.preventDefault();
  $("#enlarged").close();
};
loadBatch();
