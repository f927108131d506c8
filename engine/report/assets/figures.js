// Draws each figure's Vega-Lite specification, and turns its parameters into controls.
"use strict";
const LABELS = { model: "Model", dataset: "Set", measure: "Measure" };

class Drawing {
  constructor(node) {
    Object.assign(this, data.figures[node.dataset.figure], { node });
    this.suggested = new Map(this.suggested);
    this.choice = Object.fromEntries(this.spec.params.map((param) => [param.name, param.value]));
    this.queue = Promise.resolve();
    const buttons = ["svg", "png"].map((type) =>
      element("button", { onclick: () => this.save(type), title: "Save this figure" }, type.toUpperCase()),
    );
    node.append(element("div", { className: "saving" }, ...buttons));
  }

  // Drawings wait for each other, so that a slow one cannot replace a later one.
  draw() {
    this.node.setAttribute("aria-busy", "true");
    const turn = (this.queue = this.queue.then(async () => {
      const params = Object.entries(this.choice).map(([name, value]) => ({ name, value }));
      const holder = element("div", {});
      const view = await vegaEmbed(holder, { ...this.spec, params }, { actions: false, renderer: "svg" });
      this.drawn?.finalize();
      this.drawn = view;
      this.node.querySelector(".chart").replaceChildren(holder);
      if (turn === this.queue) this.node.removeAttribute("aria-busy");
    }).catch(console.error));
  }

  async save(type) {
    const href = await this.drawn.view.toImageURL(type, type === "png" ? 3 : 1);
    element("a", { href, download: `${this.node.dataset.figure}.${type}` }).click();
  }
}

// A button for each detector, in the colour of its lines while it is shown.
function chips(names, chosen, onChange) {
  const buttons = names.map((name) => {
    const place = chosen.indexOf(name);
    const toggled = place < 0 ? [...chosen, name] : chosen.filter((other) => other !== name);
    const button = element("button", { onclick: () => onChange(toggled) }, name);
    button.setAttribute("aria-pressed", place >= 0);
    button.style.setProperty("--colour", data.colours[place % data.colours.length]);
    return button;
  });
  const all = element("button", { onclick: () => onChange(names) }, "all");
  const none = element("button", { onclick: () => onChange([]) }, "none");
  return element("div", { className: "chips" }, ...buttons, all, none);
}

// Fills `holder` with a control for each of these parameters of these drawings.
function control(holder, keys, drawings) {
  const [first] = drawings;
  let followsModel = true;

  function choose(key, value) {
    if (key === "detectors") followsModel = false;
    const detectors = key === "model" && followsModel && first.suggested.get(value);
    for (const drawing of drawings) {
      Object.assign(drawing.choice, { [key]: value }, detectors && { detectors });
      drawing.draw();
    }
    holder.querySelector(".chips")?.replaceWith(build("detectors"));
  }

  function build(key) {
    const onChange = (value) => choose(key, value);
    if (key === "detectors") return chips(first.options[key], first.choice[key], onChange);
    return chooser(LABELS[key], first.options[key], first.choice[key], onChange);
  }

  holder.append(...keys.map(build));
}

for (const section of document.querySelectorAll("section:has(figure)")) {
  const drawings = [...section.querySelectorAll("figure")].map((node) => new Drawing(node));
  const bar = section.querySelector("[data-shares]");
  const shared = bar?.dataset.shares.split(" ") ?? [];
  if (bar) control(bar, shared, drawings);
  for (const drawing of drawings) {
    for (const key of shared) drawing.choice[key] = drawings[0].choice[key];
    const own = Object.keys(drawing.choice).filter((key) => !shared.includes(key));
    control(drawing.node.querySelector(".controls"), own, [drawing]);
    drawing.draw();
  }
}

const galleries = [...document.querySelectorAll(".gallery")];
if (galleries.length) {
  const models = [...new Set(galleries.map((gallery) => gallery.dataset.model))];
  const show = (model) => galleries.forEach((gallery) => (gallery.hidden = gallery.dataset.model !== model));
  document.querySelector("#mistakes .controls").append(chooser("Model", models, models[0], show));
  show(models[0]);
}
