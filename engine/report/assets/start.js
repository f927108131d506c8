// Unpacks the page's data, and fills in what the template left to the browser.
"use strict";

async function unpack(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length).map((_, i) => text.charCodeAt(i));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function showGalleries(galleries) {
  if (!galleries.length) return;
  const models = [...new Set(galleries.map((gallery) => gallery.dataset.model))];
  const show = (model) => galleries.forEach((gallery) => (gallery.hidden = gallery.dataset.model !== model));
  document.querySelector("#mistakes .controls").append(chooser("Model", models, models[0], show));
  show(models[0]);
}

unpack(document.getElementById("data").textContent).then((data) => {
  showRanking(data.ranking);
  showMetrics(data);
  showGalleries([...document.querySelectorAll(".gallery")]);
  for (const section of document.querySelectorAll("section")) showFigures(section, data.figures);
  document.querySelector("main").removeAttribute("aria-busy");
});
