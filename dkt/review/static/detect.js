// The page of `dkt detect review`: one frame, with boxes to accept, reject, adjust and draw.
// Corners are x1, y1, x2, y2 in the pixels of the upright picture, whatever the zoom.

import {
  $, ask, chooseClass, colourOf, element, notify, renamed, save, start, summary,
} from "./page.js";

const MOST_ZOOM = 32;
const LEAST_DRAG = 4; // screen pixels, below which it is a click
const KEY_STEP = 3; // screen pixels
const STATUS = {
  new: "Not reviewed", begun: "Not yet confirmed", skipped: "Skipped", reviewed: "✓ Reviewed",
};

/** The frame on show, as the server has it but for the `boxes` that are `unsaved`. */
let frame = { id: 0, boxes: [] };
let currentId = null;
let pen = null; // the class of new boxes
let zoom = 1;
let scale = 1; // screen pixels to one of the picture's
let loading = 0;
let saving = 0;
let gesture = false; // whether a pointer or an arrow key is moving a box

const currentBox = () => frame.boxes.find(({ id }) => id === currentId);
const isGuess = (box) => box.decision === "guess";
const area = ({ corners: [x1, y1, x2, y2] }) => (x2 - x1) * (y2 - y1);
const penClass = () => renamed(pen ?? summary.classes[0][0]);
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const isReady = () => !loading && frame.width;

// Frames

async function whileBusy(work) {
  $("#stage").ariaBusy = ++loading > 0;
  await work();
  $("#stage").ariaBusy = --loading > 0;
}

function load(number = null) {
  return whileBusy(async () => show((await ask("frame", { number }))?.frame));
}

/** Show a frame. Its boxes appear with its picture, and never on the last one. */
async function show(next) {
  if (!next) return;
  if (next.id !== frame.id || !frame.width) {
    const image = element("img", { alt: next.name, draggable: false });
    if (!next.fault) image.src = `pictures/large/${next.id}`;
    await image.decode().catch(() => {
      notify(next.fault ?? `${next.name} cannot be shown. Skip it.`);
      next = { ...next, width: 0, boxes: [] };
    });
    $("#stage img").replaceWith(image);
    [currentId, zoom] = [null, 1];
  }
  frame = next;
  fit();
  if (frame.next !== null) new Image().src = `pictures/large/${frame.next}`;
}

function step(by) {
  if (!loading && frame.id + by >= 0 && frame.id + by < summary.frames) load(frame.id + by);
}

// Drawing the page

function fit() {
  const { offsetWidth, offsetHeight } = $("#viewport");
  const { width, height } = frame;
  scale = width ? zoom * Math.min(offsetWidth / width, offsetHeight / height) : 0;
  $("#viewport").style.overflow = zoom > 1 ? "auto" : "hidden";
  $("#stage").style.width = `${width * scale}px`;
  $("#stage").style.height = `${height * scale}px`;
  draw();
}

function draw() {
  if (!frame.status) return;
  $("#title").textContent = `Frame ${frame.id + 1} of ${summary.frames}`;
  $("#name").textContent = $("#name").title = [frame.note, frame.name].filter(Boolean).join(": ");
  $("#status").textContent = STATUS[frame.status];
  $("#status").dataset.state = frame.status;
  Object.assign($("#slider"), { max: summary.frames, value: frame.id + 1 });
  $("#hint").textContent = hint();
  // Small boxes lie on top of large ones, or they could not be reached.
  $("#boxes").replaceChildren(...frame.boxes.toSorted((a, b) => area(b) - area(a)).map(boxElement));
}

function hint() {
  const box = currentBox();
  if (box) {
    const [x1, y1, x2, y2] = box.corners.map(Math.round);
    const facts = [renamed(box.label), box.decision, box.ignore && "ignored"];
    facts.push(`${x2 - x1} × ${y2 - y1} pixels`, "arrows move it, and with ⇧ resize it");
    return facts.filter(Boolean).join(" · ");
  }
  if (frame.next === null && ["reviewed", "skipped"].includes(frame.status)) {
    return "No frame is left. End the command to see how to train, or run it again for more.";
  }
  const guesses = frame.boxes.some(isGuess) ? "Dashed boxes are guesses. " : "";
  return `${guesses}Box every object, then confirm. Drag to draw: ${penClass()}`;
}

function boxElement(box) {
  const [x1, y1, x2, y2] = box.corners.map((value) => value * scale);
  const label = renamed(box.label);
  const tag = element("bdi", {}, label + (isGuess(box) ? "?" : ""));
  const made = element("div", { className: "box" }, tag);
  const classes = {
    guess: isGuess(box), ignored: box.ignore, unsaved: box.unsaved, current: box.id === currentId,
    high: y1 < 18, late: x1 > frame.width * scale - 80, tiny: x2 - x1 < 30,
    quiet: x2 - x1 < 30 || summary.classes.length === 1,
  };
  made.classList.add(...Object.keys(classes).filter((name) => classes[name]));
  made.dataset.id = box.id;
  made.style.setProperty("--colour", colourOf(label));
  Object.assign(made.style, {
    left: `${x1}px`, top: `${y1}px`, width: `${x2 - x1}px`, height: `${y2 - y1}px`,
  });
  if (classes.current) made.append(...HANDLES.map(handleElement));
  return made;
}

/** Each handle's place in its box, in percent, and the corners' values that it moves. */
const HANDLES = [
  ["nw", 0, 0, [0, 1]], ["n", 50, 0, [1]], ["ne", 100, 0, [2, 1]], ["e", 100, 50, [2]],
  ["se", 100, 100, [2, 3]], ["s", 50, 100, [3]], ["sw", 0, 100, [0, 3]], ["w", 0, 50, [0]],
];

function handleElement([side, left, top, moves]) {
  const handle = element("div", { className: `handle ${side}`, moves });
  Object.assign(handle.style, { left: `${left}%`, top: `${top}%`, cursor: `${side}-resize` });
  return handle;
}

/** Zoom about a point on the screen: by default the current box, or else the middle. */
function zoomBy(factor, point) {
  const around = ($(".box.current") ?? $("#viewport")).getBoundingClientRect();
  const { x, y } = point ?? { x: around.x + around.width / 2, y: around.y + around.height / 2 };
  const [pixelX, pixelY] = pixelAt({ x, y });
  zoom = clamp(zoom * factor, 1, MOST_ZOOM);
  fit();
  const stage = $("#stage").getBoundingClientRect();
  $("#viewport").scrollBy(stage.x + pixelX * scale - x, stage.y + pixelY * scale - y);
}

function pixelAt({ x, y }) {
  const stage = $("#stage").getBoundingClientRect();
  return [(x - stage.x) / scale, (y - stage.y) / scale];
}

// Changing boxes

/** Save boxes to `put`, the ids to `remove`, and a `status`. Return the frame as it then is. */
async function edit({ put = [], remove = [], status = null }) {
  const own = frame;
  const boxes = put.map(({ id, label, corners }) => ({ id, label, corners }));
  for (const box of own.boxes) box.unsaved ||= put.includes(box) || remove.includes(box.id);
  saving += 1;
  draw();
  const details = () => ({ number: own.id, version: own.version, put: boxes, remove, status });
  const reply = await save("edit", details);
  saving -= 1;
  if (!reply) return void load(own.id);
  own.version = reply.frame.version;
  if (reply.clashes) {
    notify("This frame was changed elsewhere meanwhile. Those boxes are kept: check them.");
  }
  if (frame.id === own.id && !saving && !gesture) await show(reply.frame);
  return reply.clashes ? undefined : reply.frame;
}

/** End the work on this frame, and go to the next that needs some. */
function finish(changes) {
  if (loading || gesture) return;
  currentId = null;
  whileBusy(async () => {
    const done = await edit(changes);
    if (done && done.next !== null) await load(done.next);
  });
}

function confirmWithout(boxes) {
  if (isReady()) finish({ remove: boxes.map(({ id }) => id), status: "reviewed" });
}

function withBox(use) {
  if (!isReady()) return;
  if (currentBox()) use(currentBox());
  else notify("Choose a box first: click it, or press b.");
}

function nextBox() {
  const boxes = frame.boxes.toSorted((a, b) => a.corners[0] - b.corners[0]);
  currentId = boxes[(boxes.indexOf(currentBox()) + 1) % boxes.length]?.id;
  draw();
  $(".box.current")?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

/** Accept or reject the current box, and go to the next guess. */
function decide(changesOf) {
  withBox((box) => {
    const guesses = frame.boxes.filter((other) => isGuess(other) && !other.unsaved);
    const others = guesses.filter((other) => other !== box);
    currentId = others.sort((a, b) => a.corners[0] - b.corners[0])[0]?.id;
    edit(changesOf(box));
  });
}

function give(name) {
  const box = isReady() && currentBox();
  if (box) edit({ put: [Object.assign(box, { label: name })] });
  else if (!summary.classes.some(([other]) => other === name)) save("add_class", { name });
  pen = name;
  draw();
}

function addBox(corners) {
  const box = { id: crypto.randomUUID().slice(0, 8), label: penClass(), corners, unsaved: true };
  frame.boxes.push(box);
  currentId = box.id;
  return box;
}

function addBoxInView() {
  if (!isReady()) return;
  const { x, y, width, height } = $("#viewport").getBoundingClientRect();
  const [across, down] = pixelAt({ x: x + width / 2, y: y + height / 2 });
  const half = Math.min(frame.width, frame.height) / zoom / 8;
  edit({ put: [addBox([across - half, down - half, across + half, down + half])] });
}

/** Set a box to `from`, with the values at the places `moves` shifted, within the picture. */
function shift(box, from, moves, by) {
  const size = [frame.width, frame.height];
  const whole = (way, axis) => clamp(way, -from[axis], size[axis] - from[axis + 2]);
  if (moves.length === 4) by = by.map(whole);
  const [x1, y1, x2, y2] = from.map((value, place) =>
    clamp(value + (moves.includes(place) ? by[place % 2] : 0), 0, size[place % 2]));
  const corners = [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)];
  if (corners[2] - corners[0] >= 1 && corners[3] - corners[1] >= 1) box.corners = corners;
  box.unsaved = gesture = true;
  draw();
}

/** Save the box that a gesture has moved. A held key is one change, and so is a drag. */
function endGesture() {
  if (!gesture) return;
  gesture = false;
  const box = currentBox();
  if (box && area(box)) edit({ put: [box] });
  else load(frame.id);
}

function nudge(key) {
  const way = { Left: [-1, 0], Right: [1, 0], Up: [0, -1], Down: [0, 1] }[key.split("Arrow")[1]];
  const box = isReady() && currentBox();
  if (!box) return $("#viewport").scrollBy(60 * way[0], 60 * way[1]);
  const by = way.map((sign) => sign * Math.max(1, Math.round(KEY_STEP / scale)));
  shift(box, box.corners, key.startsWith("Shift") ? [2, 3] : [0, 1, 2, 3], by);
}

function startDrag(down) {
  if (!isReady() || !down.isPrimary) return;
  const [stage, origin] = [$("#stage"), pixelAt(down)];
  const isPan = down.button !== 0;
  if (!isPan) currentId = down.shiftKey ? null : down.target.closest(".box")?.dataset.id;
  const moves = currentBox() ? (down.target.moves ?? [0, 1, 2, 3]) : [2, 3];
  const from = currentBox()?.corners ?? [...origin, ...origin];
  stage.setPointerCapture(down.pointerId);
  stage.onpointermove = (event) => {
    if (isPan) return $("#viewport").scrollBy(-event.movementX, -event.movementY);
    if (!gesture && Math.hypot(event.x - down.x, event.y - down.y) < LEAST_DRAG) return;
    const by = pixelAt(event).map((value, axis) => value - origin[axis]);
    shift(currentBox() ?? addBox(from), from, moves, by);
  };
  stage.onlostpointercapture = () => {
    stage.onpointermove = null;
    endGesture();
  };
  draw();
}

/** Follow what other tabs and programs have done to this frame. */
async function changed(action) {
  draw();
  if (action === "frame" || saving || gesture || loading) return;
  const reply = await ask("frame", { number: frame.id });
  if (!saving && !gesture && !loading && reply?.frame.id === frame.id) show(reply.frame);
}

const ARROWS = ["ArrowLeft", "ArrowRight", "ArrowUp", "ArrowDown"];

start({
  template: "#frames",
  hasColours: true,
  give,
  changed,
  undone: (reply) => (reply.frame ? whileBusy(() => show(reply.frame)) : load(frame.id)),
  mouse: "Drag to draw, with ⇧ inside another box. Drag a box to move it, and its handles to " +
    "resize it. The wheel zooms, and the right button pans.",
  commands: [
    { keys: ["Enter"], button: "Confirm", help: "Accept its boxes as all that there are",
      run: () => confirmWithout([]) },
    { keys: ["e"], button: "Empty", help: "Confirm that the frame has no object",
      run: () => confirmWithout(frame.boxes) },
    { keys: ["s"], button: "Skip", help: "Skip the frame",
      run: () => finish({ status: "skipped" }) },
    { keys: ["b"], button: "Next box", help: "Choose the next box", run: nextBox },
    { keys: ["a"], button: "Accept", help: "Accept the box",
      run: () => decide((box) => ({ put: [box] })) },
    { keys: ["x", "Delete", "Backspace"], button: "Reject", help: "Reject the box",
      run: () => decide((box) => ({ remove: [box.id] })) },
    { keys: ["c", "/"], button: "Class…", help: "Type the class of the box, and of new ones",
      run: () => chooseClass(`The class of ${currentBox() ? "this box" : "new boxes"}`, give) },
    { keys: ["d"], button: "Draw", help: "Put a new box in the middle", run: addBoxInView },
    { keys: ARROWS, shown: "← → ↑ ↓", help: "Move the box, or else the view", run: nudge,
      repeats: true },
    { keys: ARROWS.map((key) => `Shift+${key}`), shown: "⇧ ← → ↑ ↓", help: "Resize the box",
      run: nudge, repeats: true },
    { keys: ["Escape"], help: "Choose no box", run: () => draw((currentId = null)) },
    { keys: ["+", "="], button: "Zoom", help: "Zoom in", run: () => zoomBy(1.5), repeats: true },
    { keys: ["-"], help: "Zoom out", run: () => zoomBy(1 / 1.5), repeats: true },
    { keys: ["0"], button: "Fit", help: "Show the whole frame", run: () => zoomBy(0) },
    { keys: ["p", "PageUp"], button: "Previous", at: "#views", help: "Show the previous frame",
      run: () => step(-1), repeats: true },
    { keys: ["n", "PageDown"], button: "Next", at: "#views", help: "Show the next frame",
      run: () => step(+1), repeats: true },
  ],
});
$("#stage").onpointerdown = startDrag;
$("#stage").oncontextmenu = (event) => event.preventDefault();
$("#viewport").addEventListener("wheel", (event) => {
  event.preventDefault();
  zoomBy(Math.exp(-clamp(event.deltaY, -100, 100) / 400), event);
}, { passive: false });
$("#slider").onchange = ({ target }) => load(target.value - 1);
new ResizeObserver(fit).observe($("#viewport"), { box: "border-box" });
// Any other key, and the loss of the focus, end a move by the arrows as letting go does.
addEventListener("keyup", ({ key }) => key.startsWith("Arrow") && endGesture());
addEventListener("keydown", ({ key }) => /^(Arrow|Shift)/.test(key) || endGesture(), true);
addEventListener("blur", endGesture);
load();
