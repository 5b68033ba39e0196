"use strict";
// A group's card: its repetitions side by side, with their turns in rows.

// The size at which a token is fully shaded. It is fixed, so that rounding never looks like a fault.
const SHADES = {
  entropy: { full: 3, about: "entropy, up to 3 nats" },
  mismatch: { full: 0.5, about: "the trainer's log-prob minus the engine's: orange above 0, blue below, up to 0.5" },
  gap: { full: 3, about: "the teacher's log-prob minus the student's: orange above 0, blue below, up to 3" },
};
const ENDINGS = { stop: "finished", length: "truncated", loop: "stopped for looping", max_turns: "out of turns" };
const ownLength = (sample) => sample.turns.reduce((sum, [, own, size]) => sum + (own ? size : 0), 0);
const orNone = (number) => (number === null ? "none" : brief(number));
const promptKey = ({ source, instance_id: id }) => JSON.stringify([source, id]);
const NO_FILTERS = { category: "", correctness: "", truncation: "", text: "", sort: "", prompt: "", example: "", groups: "" };

function promptLink(prompt, heldOut, ...children) {
  const step = heldOut ? "validations" : "training";
  return link({ ...NO_FILTERS, step, prompt: promptKey(prompt), at: "trajectories" }, ...children);
}

function tokenSpan(text, value, isLast, shade) {
  const span = element("span", !text && isLast ? "silent" : "", text);
  if (value !== undefined && !Number.isNaN(value)) {
    const strength = Math.sqrt(Math.min(1, Math.abs(value) / SHADES[shade].full));
    span.style.background = `rgb(var(${value < 0 ? "--down" : "--up"}) / ${(0.6 * strength).toFixed(2)})`;
    span.title = `${shade} ${brief(value)}`;
  }
  return span;
}

function turnCells(sample, shade) {
  const packed = sample.shades[shade], values = packed ? halves(packed) : [];
  const cells = [], many = sample.turns.length > 1;
  const prompts = new Map(sample.segments ?? []);
  let start = 0, segment = 0;
  for (const [turn, own, size] of sample.turns) {
    const begins = own && prompts.has(turn);
    if (begins) segment += 1;
    const label = `turn ${turn}${prompts.size ? `, segment ${segment}` : ""}`;
    const text = element("pre", own ? "" : "reply"), tokens = sample.tokens.slice(start, start + size);
    if (own) tokens.forEach((token, i) => text.append(tokenSpan(token, values[start + i], i === size - 1, shade)));
    else text.append(tokens.join(""));
    cells[turn] ??= element("div", "turn", many && element("p", "muted", label), begins && element("pre", "prompt", prompts.get(turn)));
    cells[turn].append(text);
    start += size;
  }
  return cells;
}

function sampleHead(sample) {
  const verdict = { true: "correct", false: "incorrect", null: "not judged" }[sample.correct];
  const own = ownLength(sample), replies = sample.tokens.length - own;
  const length = counted(own, "token") + (replies ? ` (and ${replies} from the environment)` : "");
  const facts = [`reward ${orNone(sample.reward)}`, `advantage ${orNone(sample.advantage)}`, length, ENDINGS[sample.finish_reason] ?? sample.finish_reason];
  const parts = (sample.parts ?? []).map(([name, score]) => `${name} ${orNone(score)}`);
  if (sample.score !== null && sample.reward !== null && sample.reward !== sample.score) parts.push(`penalty ${brief(sample.reward - sample.score)}`);
  return element(
    "div", "",
    element("strong", "", `#${sample.repetition_id} ${verdict}`),
    element("p", "facts muted", facts.join(", ")),
    parts.length && element("p", "parts", ...parts.map((part) => element("code", "", part))),
    sample.prompt && element("pre", "prompt", sample.prompt),
  );
}

function sampleColumn(sample, turns, shade, cited) {
  const notes = ["pred", "feedback", "error"].map((name) => sample[name] && element("pre", "muted", `${name}: ${sample[name]}`));
  const cells = turnCells(sample, shade), rows = Array.from({ length: turns }, (_, turn) => cells[turn] ?? element("div"));
  const tone = { true: "right", false: "wrong", null: "" }[sample.correct];
  return element("div", `sample ${tone} ${cited ? "cited" : ""}`, sampleHead(sample), ...rows, element("div", "", ...notes));
}

function groupCard({ step, group, samples }, shade) {
  const turns = 1 + Math.max(0, ...samples.flatMap((sample) => sample.turns.map(([turn]) => turn)));
  const cited = (sample) => chosen("example") === `${group.group_id} ${sample.repetition_id}`;
  const columns = element("div", "samples", ...samples.map((sample) => sampleColumn(sample, turns, shade, cited(sample))));
  columns.style.setProperty("--rows", turns + 2);
  const title = [
    `${step.held_out ? "Validation at step" : "Step"} ${step.step}`, `Row ${group.instance_id} of ${group.source}`,
    group.category, counted(samples.length, "sample"), group.discarded && "discarded",
  ];
  const others = !chosen("prompt") && promptLink(group, step.held_out, "This prompt at every step");
  const head = element("p", "title", element("strong", "", title.filter(Boolean).join(" · ")), others);
  const answer = group.answer !== null && element("pre", "", `Answer: ${group.answer}`);
  return element("article", "group", head, element("pre", "prompt", group.prompt), answer, columns);
}

// A phone has no pointer to hover with, so a tap shows the token's value.
document.addEventListener("click", ({ target }) => {
  const tip = byId("tip"), tapped = target.closest("span[title]");
  tip.hidden = !tapped;
  if (!tapped) return;
  tip.textContent = tapped.title;
  const { left, top } = tapped.getClientRects()[0], width = document.documentElement.clientWidth;
  tip.style.left = `${scrollX + Math.max(0, Math.min(left, width - tip.offsetWidth))}px`;
  tip.style.top = `${scrollY + top - tip.offsetHeight - 4}px`;
});
