"use strict";

const articles = document.querySelectorAll("article");
let chosen = 0;

function choose(n) {
  if (!(n >= 0 && n < articles.length)) return;
  chosen = n;
  articles.forEach((article, position) => (article.hidden = position !== n));
  for (const shape of document.querySelectorAll("svg [data-kernel]")) {
    shape.classList.toggle("chosen", Number(shape.dataset.kernel) === n);
  }
  for (const { classList, dataset } of document.querySelectorAll(".tensor")) {
    classList.toggle("live", Number(dataset.first) <= n && n <= Number(dataset.last));
  }
  // Scroll the graph alone: scrollIntoView would move the page from under the pointer.
  const pane = document.querySelector(".scroll");
  const box = pane.querySelector(".chosen").getBoundingClientRect();
  const view = pane.getBoundingClientRect();
  if (box.top < view.top || box.bottom > view.bottom) {
    pane.scrollTop += box.top - view.top - view.height / 2;
  }
  if (box.left < view.left || box.right > view.right) {
    pane.scrollLeft += box.left - view.left - (view.width - box.width) / 2;
  }
}

document.addEventListener("click", (event) => {
  const shape = event.target.closest("svg [data-kernel], .tensor");
  if (shape) choose(Number(shape.dataset.kernel ?? shape.dataset.first));
});

document.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step && !event.altKey && !event.metaKey) {
    event.preventDefault();
    choose(chosen + step);
  }
});

choose(0);
