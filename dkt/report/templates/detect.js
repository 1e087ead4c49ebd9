// The viewer of all boxes. A page on a disk may not fetch, so a class's boxes come as a script.
"use strict";
const PAGE = 24, CONTEXT = 1.3;
const dialog = document.querySelector("dialog"), part = id => document.getElementById(id);
const files = dialog.dataset.files, words = JSON.parse(dialog.dataset.words), classes = new Map();
// A box is [frame, x1, y1, x2, y2, score]. `at` is a place in the list, and `whole` shows its frame.
let data, list, at, whole, cameFromGrid;

window.loaded = (number, boxes) => classes.set(String(number), boxes);

async function load(number) {
  if (!classes.has(number)) {
    const script = Object.assign(document.createElement("script"), {src: `${files}/class-${number}.js`});
    await new Promise(done => document.head.append(Object.assign(script, {onload: done, onerror: done})));
  }
  return classes.get(number);
}

function shape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

const outline = ([, x1, y1, x2, y2], names) =>
  shape("rect", {x: x1, y: y1, width: Math.max(x2 - x1, 0), height: Math.max(y2 - y1, 0), class: names});

function picture(frame, view, outlines) {
  const [width, height] = data.frames[frame].size, svg = shape("svg", {viewBox: view.join(" ")});
  if (width) svg.append(shape("image", {href: `${files}/${frame}.jpg`, width, height}));
  svg.append(...outlines);
  return svg;
}

function tile(box, place) {
  const [frame, x1, y1, x2, y2, score] = box, side = CONTEXT * Math.max(x2 - x1, y2 - y1, 4);
  const button = document.createElement("button"), caption = document.createElement("span");
  const view = [(x1 + x2 - side) / 2, (y1 + y2 - side) / 2, side, side];
  caption.textContent = `no. ${(place + 1).toLocaleString("en")}${score === null ? "" : `: ${score.toFixed(2)}`}`;
  button.append(picture(frame, view, [outline(box, `box-${list}`)]), caption);
  button.title = data.frames[frame].name;
  button.onclick = () => { cameFromGrid = true; show(place, true); part("back").focus(); };
  return button;
}

function frameOf(box) {
  const {name, size} = data.frames[box[0]];
  const others = Object.entries(data.lists)
    .filter(([outcome]) => (outcome === "mined") === (list === "mined"))
    .flatMap(([outcome, boxes]) => boxes.filter(each => each[0] === box[0]).map(each => outline(each, `box-${outcome}`)));
  const score = box[5] === null ? "" : ` · score ${box[5].toFixed(2)}`;
  part("caption").textContent = name + score + (size[0] ? "" : " · This picture could not be read.");
  return size[0] ? [picture(box[0], [0, 0, ...size], [...others, outline(box, "edge"), outline(box, `box-${list} chosen`)])] : [];
}

function show(place, asWhole = whole) {
  const boxes = data.lists[list], step = asWhole ? 1 : PAGE, count = Math.ceil(boxes.length / step);
  [at, whole] = [Math.max(0, Math.min(place, boxes.length - 1)), asWhole];
  const page = Math.floor(at / step), first = page * step;
  part("title").textContent = `${data.label}: ${words[list]}`;
  part("unit").textContent = whole ? "Box" : "Page";
  part("count").textContent = count.toLocaleString("en");
  Object.assign(part("place"), {value: page + 1, max: count});
  part("grid").replaceChildren(...whole ? [] : boxes.slice(first, first + step).map((box, n) => tile(box, first + n)));
  part("frame").replaceChildren(...whole ? frameOf(boxes[at]) : []);
  for (const id of ["back", "caption", "hint"]) part(id).hidden = !whole;
  part("judged").hidden = !whole || list === "mined";
  part("unjudged").hidden = !whole || list !== "mined";
}

function move(by) {
  show(at + by * (whole ? 1 : PAGE));
  if (!dialog.contains(document.activeElement)) part(by > 0 ? "next" : "previous").focus();
}

function back() {
  show(at, false);
  part("grid").children[at % PAGE].focus();
}

async function open({dataset}) {
  data = await load(dataset.class);
  [list, cameFromGrid] = [dataset.list, false];
  part("absent").hidden = Boolean(data);
  part("browser").hidden = !data;
  part("title").textContent = "Not in this copy";
  if (data && "frame" in dataset) {
    const place = name => (data.lists[name] ?? []).findIndex(box => box[0] === Number(dataset.frame));
    list = place("missed") < 0 ? "false" : "missed";
    show(place(list), true);
  } else if (data) show(Number(dataset.at ?? 0), "at" in dataset);
  dialog.showModal();
}

for (const button of document.querySelectorAll("[data-list]")) button.onclick = () => open(button);
part("close").onclick = () => dialog.close();
part("previous").onclick = () => move(-1);
part("next").onclick = () => move(1);
part("back").onclick = back;
part("place").onchange = ({target}) => show((Math.floor(target.value) - 1) * (whole ? 1 : PAGE));
dialog.onkeydown = event => {
  const by = {ArrowLeft: -1, ArrowRight: 1}[event.key];
  if (by && data && event.target !== part("place") && !event.altKey) move(by);
  else if (event.key === "Escape" && data && whole && cameFromGrid) back();
  else return;
  event.preventDefault();
};
