"use strict";
// The trajectory browser: a group's repetitions side by side, with their turns in rows.

const PAGE = 8;
// The size at which a token is fully shaded. It is fixed, so that rounding never looks like a fault.
const SHADES = {
  entropy: { full: 3, about: "entropy, up to 3 nats" },
  mismatch: { full: 0.5, about: "the trainer's log-prob minus the engine's: orange above 0, blue below, up to 0.5" },
  gap: { full: 3, about: "the teacher's log-prob minus the student's: orange above 0, blue below, up to 3" },
};
const chosenRun = () => report.runs[byId("run").value];
const chosenStep = () => chosenRun().steps[byId("step").value] ?? { groups: [] };
let limit = PAGE;

function tokenSpan(text, value, isLast) {
  const span = element("span", !text && isLast ? "silent" : "", text), shade = byId("shade").value;
  if (value !== undefined && !Number.isNaN(value)) {
    const strength = Math.sqrt(Math.min(1, Math.abs(value) / SHADES[shade].full));
    span.style.background = `rgb(var(${value < 0 ? "--down" : "--up"}) / ${(0.6 * strength).toFixed(2)})`;
    span.title = `${shade} ${brief(value)}`;
  }
  return span;
}

function turnCells(sample) {
  const packed = sample.shades[byId("shade").value], values = packed ? halves(packed) : [];
  const cells = [], many = sample.turns.length > 1;
  let start = 0;
  for (const [turn, own, size] of sample.turns) {
    const text = element("pre", own ? "" : "reply"), tokens = sample.tokens.slice(start, start + size);
    if (own) tokens.forEach((token, i) => text.append(tokenSpan(token, values[start + i], i === size - 1)));
    else text.append(tokens.join(""));
    cells[turn] ??= element("div", "turn", many && element("p", "muted", `turn ${turn}`));
    cells[turn].append(text);
    start += size;
  }
  return cells;
}

function sampleColumn(sample, turns) {
  const verdict = { true: "correct", false: "incorrect", null: "not judged" }[sample.correct];
  const reward = sample.reward === null ? "none" : brief(sample.reward);
  const facts = `reward ${reward}, advantage ${brief(sample.advantage)}, ${sample.tokens.length} tokens, ${sample.finish_reason}`;
  const head = element("div", "", element("strong", "", `#${sample.repetition_id} ${verdict}`), element("p", "muted", facts));
  if (sample.prompt) head.append(element("pre", "prompt", sample.prompt));
  const notes = ["pred", "feedback", "error"].map((name) => sample[name] && element("pre", "muted", `${name}: ${sample[name]}`));
  const cells = turnCells(sample), rows = Array.from({ length: turns }, (_, turn) => cells[turn] ?? element("div"));
  const tone = { true: "right", false: "wrong", null: "" }[sample.correct];
  return element("div", `sample ${tone}`, head, ...rows, element("div", "", ...notes));
}

function groupCard({ group, samples }) {
  const turns = 1 + Math.max(0, ...samples.map((sample) => sample.turns.at(-1)?.[0] ?? 0));
  const columns = element("div", "samples", ...samples.map((sample) => sampleColumn(sample, turns)));
  columns.style.setProperty("--rows", turns + 2);
  const title = [`Row ${group.instance_id} of ${group.source}`, group.category, `${samples.length} samples`, group.discarded && "discarded"];
  const prompt = element("pre", "prompt", group.prompt);
  const answer = group.answer !== null && element("pre", "", `Answer: ${group.answer}`);
  return element("article", "group", element("strong", "", title.filter(Boolean).join(" · ")), prompt, answer, columns);
}

function showGroups() {
  const fits = (id, value) => ["", String(value)].includes(byId(id).value);
  const matching = chosenStep().groups
    .filter((group) => fits("category", JSON.stringify(group.category)))
    .map((group) => ({
      group,
      samples: group.samples.filter((s) => fits("correctness", s.correct) && fits("truncation", s.finish_reason === "length")),
    }))
    .filter(({ samples }) => samples.length);
  const count = matching.reduce((sum, { samples }) => sum + samples.length, 0), shade = SHADES[byId("shade").value];
  byId("matching").textContent = `${count} samples in ${matching.length} groups.${shade ? ` Shaded by ${shade.about}.` : ""}`;
  byId("groups").replaceChildren(...matching.slice(0, limit).map(groupCard));
  for (const prompt of byId("groups").querySelectorAll(".prompt")) prompt.scrollTop = prompt.scrollHeight;
  byId("more").hidden = matching.length <= limit;
}

function showStep() {
  const samples = chosenStep().groups.flatMap((group) => group.samples), shade = byId("shade");
  for (const option of shade.options) option.disabled = option.value && !samples.some((s) => s.shades[option.value]);
  if (shade.selectedOptions[0].disabled) shade.value = [...shade.options].find((option) => !option.disabled).value;
  limit = PAGE;
  showGroups();
}

function showRun() {
  const { steps, left_out: leftOut } = chosenRun();
  const label = (step) => `${step.held_out ? "validation at " : ""}${step.step}` +
    (step.groups.length < step.of ? ` (${step.groups.length} of ${step.of} groups)` : "");
  byId("step").replaceChildren(...steps.map((step, number) => new Option(label(step), number)));
  byId("step").value = Math.max(0, steps.findLastIndex((step) => !step.held_out));
  const categories = [...new Set(steps.flatMap((step) => step.groups.map((group) => group.category)))].sort();
  const options = categories.map((name) => new Option(clipped(name ?? "none"), JSON.stringify(name)));
  byId("category").replaceChildren(new Option("any", ""), ...options);
  byId("left-out").replaceChildren(...leftOut.split("`").map((part, i) => (i % 2 ? element("code", "", part) : part)));
  showStep();
}

byId("run").onchange = showRun;
for (const id of ["step", "category", "correctness", "truncation"]) byId(id).onchange = showStep;
byId("shade").onchange = showGroups;
byId("more").onclick = () => {
  limit += PAGE;
  showGroups();
};
showRun();
