// Lists and buttons. Names only ever become text nodes.
"use strict";

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// A labelled list. Its value is a name, or null for the entry `any`.
function chooser(label, names, chosen, onChange, any) {
  const values = any ? [null, ...names] : names;
  const select = element("select", { name: label }, ...values.map((name) => new Option(name ?? any)));
  select.selectedIndex = values.indexOf(chosen);
  select.onchange = () => onChange(values[select.selectedIndex]);
  return element("label", {}, label, select);
}

// A button for each detector, in the colour of its lines while it is shown.
function chips(names, chosen, colours, onChange, offerAll) {
  const buttons = names.map((name) => {
    const place = chosen.indexOf(name);
    const toggled = place < 0 ? [...chosen, name] : chosen.filter((other) => other !== name);
    const button = element("button", { onclick: () => onChange(toggled) }, name);
    button.setAttribute("aria-pressed", place >= 0);
    button.style.setProperty("--colour", colours[place % colours.length]);
    return button;
  });
  const all = element("button", { onclick: () => onChange(names), hidden: !offerAll }, "all");
  const none = element("button", { onclick: () => onChange([]) }, "none");
  return element("div", { className: "chips" }, ...buttons, all, none);
}
