// The table of every test photo's answer: it is unpacked here, and shown a page at a time.
const ROWS = 15;
const byId = (id) => document.getElementById(id);

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function showAnswers({ classes, image, truth, given, probability }) {
  const orders = {
    name: (a, b) => a - b,
    surest: (a, b) => probability[b] - probability[a],
    doubtful: (a, b) => probability[a] - probability[b],
  };
  let kept = [], start = 0;

  function draw() {
    const body = byId("rows");
    body.replaceChildren();
    for (const n of kept.slice(start, start + ROWS)) {
      const row = body.insertRow();
      for (const text of [image[n], classes[truth[n]], classes[given[n]] || "none"]) {
        Object.assign(row.insertCell(), { className: "text", textContent: text });
      }
      row.cells[2].classList.add(truth[n] === given[n] ? "hit" : "miss");
      row.insertCell().textContent = probability[n].toFixed(3);
    }
    const [first, last, all] = [start + 1, Math.min(start + ROWS, kept.length), kept.length]
      .map((number) => number.toLocaleString("en"));
    byId("count").textContent = kept.length ? `${first} to ${last} of ${all}` : "No photo matches";
    // A disabled button would lose the keyboard's focus.
    byId("previous").ariaDisabled = start === 0;
    byId("next").ariaDisabled = start + ROWS >= kept.length;
  }

  function filter() {
    const wanted = byId("search").value.trim().toLowerCase(), onlyWrong = byId("wrong").checked;
    const named = classes.map((name) => name.toLowerCase().includes(wanted));
    kept = [...image.keys()]
      .filter((n) => !onlyWrong || truth[n] !== given[n])
      .filter((n) => named[truth[n]] || named[given[n]] || image[n].toLowerCase().includes(wanted))
      .sort(orders[byId("order").value]);
    start = 0;
    draw();
  }

  function turn(step) {
    if (start + step >= 0 && start + step < kept.length) start += step;
    draw();
  }

  for (const id of ["search", "wrong", "order"]) byId(id).oninput = filter;
  byId("previous").onclick = () => turn(-ROWS);
  byId("next").onclick = () => turn(ROWS);
  filter();
}

if (byId("packed")) unpack(byId("packed").textContent).then(showAnswers);
