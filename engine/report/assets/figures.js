// Draws each figure's Vega-Lite specification, and turns its parameters into controls.
"use strict";
const LABELS = { model: "Model", dataset: "Set", measure: "Measure" };

class Drawing {
  constructor(node, figure) {
    Object.assign(this, figure, { node });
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
    const [names, chosen] = [first.options[key], first.choice[key]];
    if (key !== "detectors") return chooser(LABELS[key], names, chosen, onChange);
    // A matrix over every model and every detector would have too many cells to draw.
    return chips(names, chosen, first.spec.config.range.category, onChange, !first.options.measure);
  }

  holder.append(...keys.map(build));
}

function showFigures(section, figures) {
  const drawings = [...section.querySelectorAll("figure")].map((node) => new Drawing(node, figures[node.dataset.figure]));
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
