// Filters the gallery. It reads and sets attributes and text only, never markup.
const control = (id) => document.getElementById(id);

function filter() {
  const label = control("class").value;
  const least = control("score").valueAsNumber;
  const figures = [...control("gallery").querySelectorAll("figure")];
  for (const figure of figures) {
    const boxes = [...figure.querySelectorAll(".box")];
    for (const box of boxes) {
      box.hidden = box.dataset.score < least || (label !== "" && box.dataset.label !== label);
    }
    figure.hidden = label !== "" && boxes.every((box) => box.hidden);
  }
  const shown = figures.filter((figure) => !figure.hidden).length;
  control("shown").textContent = `${shown} of ${figures.length} sampled images; click to enlarge`;
  control("score-value").textContent = least.toFixed(2);
  control("gallery").classList.toggle("unnamed", !control("names").checked);
}

if (control("gallery")) {
  control("gallery").addEventListener("input", filter);
  filter();
}
for (const figure of document.querySelectorAll("figure")) {
  figure.querySelector(".mat").addEventListener("click", () => figure.classList.toggle("large"));
}
